"""What the API server has said of each pod, and whether its grants add up."""

import json
import time
from dataclasses import dataclass, field
from math import inf

from . import rules
from .jobs import Jobs

GRANT = "gpuallot.io/grant"
# The test's own word of what a pod asks for, as container: [cards, MiB or null, compute].
ASKS = "example.com/asks"
# On a pod that may be evicted for another. Any other is lost if it is.
EVICTABLE = "example.com/evictable"
# On a Deployment's pod that has agreed to be moved from a sound card.
OPTED_IN = "example.com/opted-in"
# The most that the long form's faults and the barrier can take together.
PARTIAL_SECONDS = 180


@dataclass
class Pod:
    uid: str
    name: str
    latest: dict
    # By container. None while a pod that asks for cards has no grant.
    grant: dict | None = None
    # The IDs of the containers that the kubelet has reported as running.
    ran: set[str] = field(default_factory=set)
    # The kubelet's reason and message.
    failure: tuple[str, str] | None = None
    # The ID and the `terminated` state of the container whose end failed it.
    ending: tuple[str, dict] | None = None
    # Times by this machine's clock. It reached its node no sooner than `unbound_at`.
    unbound_at: float = 0
    bound_at: float = inf
    granted_at: float = inf
    admitted_at: float = inf
    failed_at: float = inf
    finished_at: float = inf
    dismissed_at: float = inf
    evicted_at: float = inf
    gone_at: float = inf

    @property
    def has_controller(self):
        return "ownerReferences" in self.latest["metadata"]

    @property
    def has_cards(self):
        return self.latest["metadata"].get("annotations", {}).get(ASKS, "{}") != "{}"


class Pods:
    def __init__(self, cards, report, queues=(), partial_seconds=PARTIAL_SECONDS):
        self.jobs = Jobs(cards, queues, report, partial_seconds=partial_seconds)
        # The pods with a controller that left a sound card by their own leave.
        self.moved = []
        self._has_controllers = True
        self._cards = cards
        self._report = report
        self._by_uid = {}
        self._by_name = {}
        self._holdings = {}

    def all(self):
        return list(self._by_uid.values())

    def named(self, name):
        return self._by_name.get(name)

    def grant_of(self, uid):
        return pod.grant if (pod := self._by_uid.get(uid)) else None

    def card_hours(self):
        """Granted to the pods that have ended. A share counts as the larger of its two parts."""
        seconds = 0
        for pod in self.all():
            if pod.grant and (ended := min(pod.finished_at, pod.gone_at)) < inf:
                _, peak = rules.peak_of(pod.latest, pod.grant, self._cards)
                parts = (
                    max(u.mib / self._cards[n]["memoryMiB"], u.compute / 100)
                    for n, u in peak.items()
                )
                seconds += sum(parts) * (ended - pod.granted_at)
        return seconds / 3600

    def dismiss(self, name):
        """From now on its containers may end. A deletion that seemed to fail may have landed."""
        pod = self._by_name[name]
        pod.dismissed_at = min(pod.dismissed_at, time.time())

    def dismiss_controlled(self):
        """From now on every pod with a controller may go, also those that are yet to be made."""
        self._has_controllers = False
        for pod in self.all():
            if pod.has_controller:
                self.dismiss(pod.name)

    def on_list(self, bodies):
        listed = {body["metadata"]["uid"] for body in bodies}
        for pod in self.all():
            if pod.uid not in listed and pod.gone_at == inf:
                self._forget(pod)
        for body in bodies:
            self._note(body)
        self._add_up()

    def see(self, body, gone):
        pod = self._note(body)
        if gone:
            if pod.grant is None:
                pod.grant = {}
            self._forget(pod)
        self._add_up()

    def _forget(self, pod):
        pod.gone_at = time.time()
        self._holdings.pop(pod.uid, None)
        self._note_leaving(pod, pod.gone_at)
        self.jobs.see(pod, pod.gone_at)
        if pod.dismissed_at == pod.evicted_at == inf:
            self._report("lost job", pod.name, "the pod was deleted unasked")

    def _note_leaving(self, pod, now):
        annotations = pod.latest["metadata"].get("annotations", {})
        unasked = pod.bound_at < inf and pod.dismissed_at == inf
        if unasked and EVICTABLE in annotations:
            pod.evicted_at = min(pod.evicted_at, now)
        if not pod.has_controller:
            return
        pod.dismissed_at = min(pod.dismissed_at, now)
        if unasked and self._has_controllers and OPTED_IN in annotations:
            self.moved.append(pod)
        elif unasked and self._has_controllers:
            self._report("moved unasked", pod.name, "it didn't opt in, and its card was sound")

    def _add(self, body):
        metadata = body["metadata"]
        pod = Pod(metadata["uid"], metadata["name"], body)
        pod.unbound_at = rules.seconds(metadata["creationTimestamp"])
        self._by_uid[pod.uid] = self._by_name[pod.name] = pod
        return pod

    def _note(self, body):
        metadata, status, now = body["metadata"], body["status"], time.time()
        if not (pod := self._by_uid.get(metadata["uid"])):
            pod = self._add(body)
        elif "nodeName" in body["spec"] and "nodeName" not in pod.latest["spec"]:
            # Only now, since the kubelet dates the condition anew when it fails the pod.
            conditions = (c for c in status.get("conditions", ()) if c["type"] == "PodScheduled")
            for condition in conditions if "reason" not in status else ():
                pod.unbound_at = rules.seconds(condition["lastTransitionTime"])
        pod.latest = body
        if "nodeName" in body["spec"]:
            pod.bound_at = min(pod.bound_at, now)
        if "deletionTimestamp" in metadata:
            self._note_leaving(pod, now)
        statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        pod.ran |= {s["containerID"].split("//")[1] for s in statuses if "running" in s["state"]}
        self._note_starts(pod, statuses)
        # A deleted pod's containers are killed, which also makes it Failed, but gives no reason.
        if status["phase"] == "Failed" and ("reason" in status or pod.dismissed_at == inf):
            pod.failure = pod.failure or (status.get("reason", ""), status.get("message", ""))
            pod.failed_at = min(pod.failed_at, now)
            pod.ending = pod.ending or _first_failure(statuses)
        elif "startTime" in status:
            pod.admitted_at = min(pod.admitted_at, rules.seconds(status["startTime"]))
        self._note_grant(pod, metadata.get("annotations", {}))
        if status["phase"] in ("Succeeded", "Failed"):
            self._holdings.pop(pod.uid, None)
            pod.finished_at = min(pod.finished_at, now)
        elif pod.grant and pod.uid not in self._holdings:
            self._holdings[pod.uid] = rules.peak_of(body, pod.grant, self._cards)
        self.jobs.see(pod, now)
        return pod

    def _note_starts(self, pod, statuses):
        """Also where the container is tried again, since the same would end a pod with Never."""
        states = (each.get(key, {}) for each in statuses for key in ("state", "lastState"))
        for ending in (state.get("terminated", {}) for state in states):
            if pod.dismissed_at == inf and rules.blames_us(ending):
                self._report("failed start", pod.name, ending["message"])

    def _note_grant(self, pod, annotations):
        asks = json.loads(annotations.get(ASKS, "{}"))
        grant = json.loads(annotations[GRANT])["containers"] if GRANT in annotations else None
        if grant:
            pod.granted_at = min(pod.granted_at, time.time())
        if pod.grant:
            if grant != pod.grant:
                self._report("wrong card", pod.name, f"its grant {pod.grant} became {grant}")
        elif grant or not asks:
            pod.grant = grant or {}
            if rules.amounts(pod.grant) != asks:
                self._report("wrong card", pod.name, f"it asks {asks} and is granted {grant}")

    def _add_up(self):
        for card, words in rules.overbooked(self._cards, self._holdings.values()):
            self._report("overbooking", f"the grants of card {card}", words)
        self.jobs.add_up()


def _first_failure(statuses):
    for status in statuses:
        if (ending := status["state"].get("terminated", {})).get("exitCode"):
            return status.get("containerID", "").rpartition("/")[2], ending
    return None
