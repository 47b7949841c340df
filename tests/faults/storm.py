"""Carry out a schedule on a cluster under the checker's eye, and see that nothing is left."""

import json
import re
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from math import inf
from statistics import median

import httpx2

from builders import gpu_node
from faults import workload
from faults.checker import Checker
from faults.checker.jobs import GANG, GANG_SIZE
from faults.footprint import Footprint
from faults.harm import Harm, exposed
from faults.schedule import DAEMONS, FAULTS, IN_MID_MOVE, Arrival, Fault
from gpuallot.watchdog import ENDING
from harness import PATHS, RefusedError, eventually, is_running, sandbox

_PODS_A_SECOND = 5
# With the residents, still below the kubelet's 110.
_MOST_PODS = 100
# The kubelet's slowest retry takes 90 s, and a second fault may meet it.
_STUCK_SECONDS = 200
_HURRIED_SECONDS = 10
# The checker's own times are late by as long as the API server is away.
_ACCOUNTS_ERROR = 0.05
_CLAIMS = "/apis/resource.k8s.io/v1/resourceclaims"
_DEPLOYMENTS = PATHS["Deployment"].format("default")
AWAY = (RefusedError, httpx2.HTTPError, json.JSONDecodeError)


@contextmanager
def stormy_cluster(folder, cards, **settings):
    """Yields the cluster, and the relays that `Storm` needs."""
    config = {"apiVersion": "gpuallot.io/v1alpha1", **settings}
    fit = {"name": "NodeResourcesFit", "args": {"ignoredResources": ["gpuallot.io/memory"]}}
    other = {"schedulerName": workload.OTHER_SCHEDULER, "pluginConfig": [fit]}
    scheduler = {"profiles": [{"schedulerName": "default-scheduler"}, other]}
    options = ["--containerd", "2"]
    for name, content in (("config", config), ("scheduler-config", scheduler)):
        (file := folder / f"{name}.json").write_text(json.dumps(content))
        options += [f"--{name}", file]
    node = gpu_node(*((16384, 24576)[number % 2] for number in range(cards)))
    with sandbox(folder, *options, node=node) as cluster, exposed(cluster) as relays:
        yield cluster, relays


def checker_of(cluster, note=print, other_cards=(), **of_jobs):
    socket = cluster.path("/run/cluster/api.sock")
    cards = [*cluster.node["spec"]["cards"], *other_cards]
    return Checker(cluster.path(""), socket, cards, note, **of_jobs)


def noting_to(log):
    def note(words):
        print(f"{datetime.now().astimezone():%T.%f} {words}\n", end="", file=log, flush=True)

    return note


def report_crashes(cluster, checker):
    for daemon in DAEMONS:
        log = cluster.log(daemon)
        if found := re.search(rf"^ *(\+ .*)?Traceback|{ENDING}", log, re.MULTILINE):
            checker.report("crash", f"{daemon}'s log", log[found.start() :][:3000])


def _name_of(body):
    return body["metadata"]["name"]


class Storm:
    def __init__(self, cluster, relays, log=None):
        note = noting_to(log)
        self._cluster = cluster
        self._hurried = False
        self._note = note
        self._checker = checker = checker_of(cluster, note)
        self._harm = Harm(cluster, relays, checker, note)
        self._footprint = Footprint()
        self._arrived = set()
        self._refusal = "no room"
        # By name: each pod that has yet to leave, with when it was made, and when it is to go.
        self._present = {}
        self._due = {}
        self._deleted = set()
        self._waits = []
        self._deployments = []
        self._of_long_form = {}
        self._progress_at = self._tended_at = time.monotonic()

    def run(self, schedule, *, hurried=False):
        """The figures and violations. If `hurried`, waiting pods are nudged, and then given up.

        Only a run that isn't has Deployments, and compares the accounts.
        """
        checker, began = self._checker, time.monotonic()
        self._hurried = hurried
        footprint = {}
        with checker:
            with checker.surviving():
                for daemon in DAEMONS:
                    self._footprint.note_rest(daemon, self._harm.process(daemon))
                self._weather(schedule)
            with checker.surviving():
                self._settle()
            with checker.surviving():
                footprint = self._footprint.conclude(checker.report)
        report_crashes(self._cluster, checker)
        seen = [pod for pod in checker.pods.all() if pod.name in self._arrived]
        figures = {
            "seconds": round(time.monotonic() - began),
            "pods": len(seen),
            "pods that ran": len(self._waits),
            "pods with GPUs": sum(pod.has_cards for pod in seen),
            "pods on claims": sum("resourceClaims" in pod.latest["spec"] for pod in seen),
            "seconds until a pod had run": {
                "median": round(median(self._waits or [0]), 1),
                "most": round(max(self._waits, default=0), 1),
            },
            "faults": dict(sorted(self._harm.struck.items())),
            **checker.conclude(self._harm.kills, self._harm.plugin_outages),
            **footprint,
            **self._of_long_form,
        }
        return figures, checker.violations

    def _weather(self, schedule):
        residents = [Arrival(each, inf, False, False) for each in workload.residents()]
        self._play(residents)
        self._until("the residents run", lambda: len(self._due) == len(residents))
        if not self._hurried:
            self._deployments = workload.deployments(len(self._cluster.node["spec"]["cards"]))
            self._cluster.create(*self._deployments)
            self._until("the Deployments run", self._deployments_run)
        self._play(schedule)
        limit = time.monotonic() + (_HURRIED_SECONDS if self._hurried else inf)
        self._until(
            "every pod has run",
            lambda: (
                time.monotonic() > limit
                or all(arrival.seconds == inf for arrival, _ in self._present.values())
            ),
        )

    def _play(self, schedule):
        steps, next_pod = deque(schedule), 0
        with ThreadPoolExecutor(32) as pool:
            strikes = []
            while steps or not all(strike.done() for strike in strikes):
                self._tend()
                if steps and isinstance(steps[0], Fault):
                    strikes.append(pool.submit(self._harm.strike, steps.popleft()))
                elif steps and time.monotonic() - self._progress_at > 2 * _STUCK_SECONDS:
                    self._checker.report("stuck", steps[0].name, f"not made: {self._refusal}")
                    steps.clear()
                elif steps and len(self._present) < _MOST_PODS and time.monotonic() > next_pod:
                    next_pod = time.monotonic() + 1 / _PODS_A_SECOND
                    if self._create(steps[0]):
                        steps.popleft()

    def _create(self, arrival):
        try:
            self._cluster.create(arrival.manifest)
        except AWAY as error:
            self._refusal = str(error)
            if "already exists" not in self._refusal:
                return False
        self._present[arrival.name] = arrival, time.monotonic()
        self._progress_at = time.monotonic()
        if arrival.seconds < inf:
            self._arrived.add(arrival.name)
            if len(self._arrived) % 100 == 0:
                self._note(f"{len(self._arrived)} pods have come")
        return True

    def _tend(self):
        time.sleep(0.05)
        with self._checker.surviving():
            self._harm.supervise()
        with self._checker.surviving():
            self._tend_pods(time.monotonic())

    def _tend_pods(self, now):
        if now - self._tended_at > 1:
            self._tended_at = now
            for daemon in DAEMONS:
                self._footprint.sample(daemon, self._harm.process(daemon), len(self._arrived))
            if self._hurried:
                self._nudge()
        stuck = now - self._progress_at > _STUCK_SECONDS - 10
        for name, (arrival, made_at) in list(self._present.items()):
            if not (pod := self._checker.pods.named(name)):
                continue
            if name not in self._due and workload.has_run(pod.latest):
                self._due[name] = now + arrival.seconds
                self._waits += [now - made_at] * (not pod.failure and arrival.seconds < inf)
                self._note(f"{name} {pod.failure or 'has run'}")
            due = made_at + arrival.seconds if arrival.impatient else self._due_of(arrival)
            if pod.gone_at < inf:
                del self._present[name]
                self._progress_at = now
            elif stuck and arrival.seconds < inf:
                self._checker.report("stuck", name, json.dumps(pod.latest["status"]))
                self._delete(name, forced=True)
            elif now > due and name not in self._deleted:
                self._delete(name, forced=arrival.forced)

    def _due_of(self, arrival):
        """A gang's members leave together, once all have run."""
        metadata = arrival.manifest["metadata"]
        if not (gang := metadata.get("labels", {}).get(GANG)):
            return self._due.get(arrival.name, inf)
        ranks = range(int(metadata["annotations"][GANG_SIZE]))
        return max(self._due.get(f"{gang}-{rank}", inf) for rank in ranks)

    def _nudge(self):
        for name in self._present.keys() - self._due.keys():
            if (pod := self._checker.pods.named(name)) and "nodeName" in pod.latest["spec"]:
                with suppress(*AWAY):
                    self._cluster.nudge(name)

    def _delete(self, name, *, forced):
        self._checker.pods.dismiss(name)
        with suppress(*AWAY):
            self._cluster.delete(name, **({"gracePeriodSeconds": 0} if forced else {}))
            self._deleted.add(name)

    def _until(self, what, check, kind="no recovery"):
        """`check` gives True, or raises what is amiss."""
        self._note(f"waiting until {what}")
        self._progress_at, problem = time.monotonic(), ""
        while time.monotonic() - self._progress_at < _STUCK_SECONDS:
            self._tend()
            try:
                if check():
                    return
            except (AssertionError, *AWAY) as error:
                problem = str(error)
        self._checker.report(kind, f"not true that {what}", problem)

    def _settle(self):
        cluster, checker = self._cluster, self._checker
        self._until("the agent is registered", lambda: self._harm.registered)
        with checker.surviving():
            self._check_churner()
        self._clear()
        self._until("the cards are well", self._cards_are_well)
        if self._deployments:
            self._end_deployments()
        # A grant that control or the node still counts would keep this pod from running.
        last = workload.all_cards("last-whole", len(cluster.node["spec"]["cards"]))
        self._play([Arrival(last, inf, False, False)])
        self._until("one pod has all the cards", lambda: "last-whole" in self._due, "leak")
        self._until("it has been read", lambda: checker.running("last-whole"))
        self._clear()
        self._until("the node keeps nothing", self._nothing_is_left, "leak")
        self._until("the daemons have closed what they opened", self._all_is_closed, "growth")
        if self._deployments:
            self._until("the accounts agree", self._accounts_agree, "wrong accounts")

    def _controlled(self):
        return [p for p in self._checker.pods.all() if p.has_controller and p.gone_at == inf]

    def _deployments_run(self):
        pods = [pod.latest for pod in self._controlled()]
        wanted = sum(each["spec"]["replicas"] for each in self._deployments)
        assert len(pods) == wanted, [pod["metadata"]["name"] for pod in pods]
        assert all(map(is_running, pods)), [pod["status"] for pod in pods if not is_running(pod)]
        return True

    def _end_deployments(self):
        pods, crashed = self._checker.pods, self._harm.crashed
        self._until("the Deployments run again", self._deployments_run)
        replaced = sum(pod.gone_at < inf for pod in crashed)
        self._strike_moves()
        self._of_long_form |= {
            "pods moved by their own leave": Counter(p.name.split("-")[0] for p in pods.moved),
            "pods that a card's fault ended": len(crashed),
            "of those, replaced": replaced,
            "of those, started again before the reset": len(self._harm.restarted),
        }
        pods.dismiss_controlled()
        self._cluster.request("DELETE", _DEPLOYMENTS)
        self._until("the Deployments' pods are gone", lambda: not self._controlled())

    def _strike_moves(self):
        """Among the other pods no move would free a card, so here only a move can."""
        spare = [each for each in self._deployments if _name_of(each) in ("idle", "background")]
        for pod in self._controlled():
            if pod.name.startswith(tuple(map(_name_of, spare))):
                self._checker.pods.dismiss(pod.name)
        for each in spare:
            self._deployments.remove(each)
            self._cluster.request("DELETE", f"{_DEPLOYMENTS}/{_name_of(each)}")
        for number, (verb, target) in enumerate(IN_MID_MOVE):
            self._strike_a_move(Fault(verb, target, FAULTS[verb, target][1], 0, number))

    def _strike_a_move(self, fault):
        moved = self._checker.pods.moved
        # New ones spread over the empty cards, and have not been moved yet.
        leaving = [pod for pod in self._controlled() if not pod.name.startswith("fixed")]
        for pod in leaving:
            self._delete(pod.name, forced=False)
        self._until("they are gone", lambda: all(pod.gone_at < inf for pod in leaving))
        self._until("the Deployments run again", self._deployments_run)
        fixed = [pod for pod in self._controlled() if pod.name.startswith("fixed")]
        kept = {part["uuid"] for pod in fixed for part in pod.grant["main"]}
        cards = len(self._cluster.node["spec"]["cards"]) - len(kept)
        crowd = [Arrival(p, inf, False, False) for p in workload.crowd(f"c{fault.seed}", cards)]
        before = len(moved)
        self._play(crowd)
        self._until("a pod is being moved", lambda: len(moved) > before)
        self._play([fault])
        self._until("the crowd runs", lambda: all(each.name in self._due for each in crowd))
        self._until("the moved pods run", self._deployments_run)
        self._clear()

    def _accounts_agree(self):
        rows = json.loads(self._cluster.sh("gpuallot usage -o json"))["rows"]
        booked, seen = (
            sum(row["granted_card_hours"] for row in rows),
            self._checker.pods.card_hours(),
        )
        self._of_long_form["card-hours granted"] = {"accounts": booked, "checker": seen}
        if abs(booked - seen) > _ACCOUNTS_ERROR * seen:
            time.sleep(2)
            raise AssertionError(f"they have {booked:.3f} card-hours, and the checker {seen:.3f}")
        return True

    def _all_is_closed(self):
        for daemon in DAEMONS:
            process = self._harm.process(daemon)
            self._footprint.sample(daemon, process, len(self._arrived))
            assert not (left := self._footprint.surplus(daemon, process)), (daemon, left)
        return True

    def _clear(self):
        def gone():
            for name in self._present.keys() - self._deleted:
                if self._checker.pods.named(name):
                    self._delete(name, forced=True)
            assert not self._present, list(self._present)
            return True

        self._until("all pods are gone", gone)

    def _check_churner(self):
        """It stops at the first call that fails, so it answers only if none did."""
        if not (churner := self._checker.running(workload.CHURNER)):
            return
        self._cluster.sh(f"kill -USR1 {churner.pid}")
        (log,) = self._cluster.path("/var/log/pods").glob(f"*{churner.pod_uid}/main/0.log")
        said = eventually(lambda: "5000 MiB: " in (text := log.read_text()) and text)
        self._note(said)
        if "5000 MiB: out of memory" not in said:
            self._checker.report("unlimited share", workload.CHURNER, said)

    def _cards_are_well(self):
        """An Xid whose reset the agent missed stands until an operator says that it was reset."""
        spec = self._cluster.gpu_node()
        faults = {card["uuid"]: card["fault"] for card in spec["cards"] if "fault" in card}
        if cards := [card for card, words in faults.items() if words.startswith("Xid")]:
            self._cluster.sh(f"gpuallot uncordon node1 {' '.join(cards)} --was-reset", check=False)
        amiss = faults, spec.get("closed")
        assert not any(amiss), amiss
        return True

    def _nothing_is_left(self):
        left = self._checker.leftovers()
        assert not left, left
        with suppress(RefusedError):
            claims = [claim["metadata"]["name"] for claim in self._cluster.get(_CLAIMS)["items"]]
            assert not claims, claims
        return True
