"""Compares what containers really have with their grants, for as long as it runs.

It uses the standard library alone, and knows of gpuallot only what the manual tells its users.
"""

import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from . import rules
from .api import follow_pods
from .containers import Node
from .pods import Pods

_SCAN_SECONDS = 0.2
# A container is read when it appears, and again this often.
_AGAIN_SECONDS = 3
# The kubelet clears up after a killed runtime once a minute, and a fault may delay that.
_LEAK_SECONDS = 180


class Checker:
    def __init__(self, root: Path, api_socket: Path, cards: list[dict], note=print, **of_jobs):
        """`root` is the node's file system. Card N of `cards` is /dev/nvidiaN.

        `of_jobs` are the `queues` and `partial_seconds` of `Pods`.
        """
        self.pods = Pods(cards, self.report, **of_jobs)
        self.readings = 0
        # By (kind, subject), so that what lasts is told once.
        self.violations = {}
        self._api_socket = api_socket
        self._note = note
        self._cards = cards
        self._node = Node(root)
        self._idle_files = self._node.agents_files()
        self._containers = {}
        self._live = {}
        self._unjudged = set()
        self._ended = {}
        self._last_seen = {}
        self._stop = threading.Event()
        self._scanner = threading.Thread(target=self._keep_scanning)

    def __enter__(self):
        threading.Thread(target=self._keep_following, daemon=True).start()
        self._scanner.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._scanner.join()

    def report(self, kind, subject, words):
        if (kind, subject) not in self.violations:
            self.violations[kind, subject] = words
            self._note(f"VIOLATION {kind}: {subject}: {words}")

    def running(self, pod):
        """One of that pod's containers, if it has been read and was alive at the last look."""
        return next((each for each in list(self._live.values()) if each.pod == pod), None)

    def leftovers(self):
        """Files that the node didn't have while it was idle, and may not keep."""
        return sorted(self._node.agents_files() - self._idle_files)

    def conclude(self, kills=(), plugin_outages=()):
        """Judges what needed hindsight, and gives the counts.

        `plugin_outages` are only for a run with the plugin's tickets: see `rules.known_exception`.
        """
        excused, cancelled, exposed = Counter(), Counter(), Counter()
        for pod in self.pods.all():
            group = "with GPUs" if pod.has_cards else "without GPUs"
            exposed[group] += pod.latest["spec"].get("restartPolicy") == "Never"
            if cause := pod.failure and rules.known_exception(pod, plugin_outages):
                excused[cause] += 1
                continue
            if pod.failure and pod.failure[0]:
                self.report("rejected pod", pod.name, ": ".join(pod.failure))
            elif pod.failure and (part := rules.cancelled_by(pod, kills)):
                cancelled[group] += 1
                self._note(f"{pod.name}'s start was cancelled by a kill of {part}: {pod.ending}")
            elif pod.failure:
                self.report("lost job", pod.name, f"it failed with {pod.ending}")
            for id_ in pod.ran & self._ended.keys():
                container = self._containers[id_]
                if container.lasts and self._ended[id_] < pod.dismissed_at:
                    self.report("lost job", pod.name, f"its container {container.name} ended")
        for container in map(self._containers.get, self._unjudged):
            if container.nodes | container.allowed:
                self.report("wrong card", container.label, "it has cards, and no grant was seen")
        started = {id_ for pod in self.pods.all() for id_ in pod.ran}
        return {
            "containers seen running by the kubelet": len(started),
            "of those, not compared": len(started - (self._containers.keys() - self._unjudged)),
            "containers compared": len(self._containers) - len(self._unjudged),
            "readings": self.readings,
            "failed under the known exception": dict(excused),
            "pods that may not restart": dict(exposed),
            "of those, failed by a cancelled start": dict(cancelled),
            **self.pods.jobs.conclude(),
        }

    def _keep_scanning(self):
        due = 0
        while not self._stop.wait(_SCAN_SECONDS):
            with self.surviving():
                if again := time.monotonic() > due:
                    due = time.monotonic() + _AGAIN_SECONDS
                    self._look_for_leaks()
                    self.pods.jobs.look(time.time())
                self._scan(again)

    def _keep_following(self):
        while not self._stop.is_set():
            with self.surviving():
                follow_pods(self._api_socket, self.pods.on_list, self.pods.see, self._stop)

    @contextmanager
    def surviving(self):
        """A mistake of the test's own fails the run, and doesn't end it."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.report("test failed", repr(error)[:200], traceback.format_exc())

    def _scan(self, again):
        for id_ in self._node.task_ids():
            if (again or id_ not in self._containers) and (container := self._node.read(id_)):
                self._containers[id_] = self._live[id_] = container
                self._unjudged.add(id_)
                self.readings += 1
        # Each was alive before this line. Those that are alive after it ran at the same moment.
        for id_, container in list(self._live.items()):
            if self._node.is_alive(container):
                self._last_seen[container.pod_uid] = time.time()
            else:
                self._ended[id_] = time.time()
                del self._live[id_]
                self._note(f"{container.label} has ended")
        holdings = [rules.held_by(container, self._cards) for container in self._live.values()]
        for card, words in rules.overbooked(self._cards, holdings):
            self.report("overbooking", f"card {card}", words)
        for id_ in list(self._unjudged):
            container = self._containers[id_]
            # The watch may lag behind the node. A grant never changes, so a later word will do.
            if (grant := self.pods.grant_of(container.pod_uid)) is not None:
                self._unjudged.remove(id_)
                parts = grant.get(container.name, [])
                for kind, words in rules.against_grant(container, parts, self._cards):
                    self.report(kind, container.label, words)

    def _look_for_leaks(self):
        before = time.time() - _LEAK_SECONDS
        gone = (pod for pod in self.pods.all() if pod.gone_at < before)
        over = {pod.uid: pod.name for pod in gone if self._last_seen.get(pod.uid, 0) < before}
        for file in self.leftovers():
            for uid in over.keys() & set(file.replace("_", "/").split("/")):
                self.report("leak", over[uid], f"{file} has outlived its pod")
