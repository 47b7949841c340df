"""Whether gangs start whole, evictions serve someone, and queues keep within their limits."""

from collections import Counter, defaultdict
from fractions import Fraction
from math import inf
from typing import NamedTuple

GANG = "gpuallot.io/gang"
GANG_SIZE = "gpuallot.io/gang-size"


class Queue(NamedTuple):
    """The test's own word of a Queue. `namespaces` includes those of the queues below it."""

    name: str
    namespaces: tuple[str, ...]
    quota: Fraction
    limit: Fraction | None


class Eviction(NamedTuple):
    """A job's first eviction, and the jobs that were waiting then with a right to its room."""

    at: float
    claimants: list[str]


def job_of(body):
    """A pod that is in no gang is a job by itself."""
    metadata = body["metadata"]
    name = metadata.get("labels", {}).get(GANG, metadata["name"])
    return f"{metadata.get('namespace', 'default')}/{name}"


def size_of(pod):
    return int(pod.latest["metadata"].get("annotations", {}).get(GANG_SIZE, 1))


class Jobs:
    def __init__(self, cards, queues, report, *, partial_seconds):
        """A gang may be bound in part for `partial_seconds`, as it is while a leader is away."""
        self._cards = {card["uuid"]: card for card in cards}
        self._queues = queues
        self._report = report
        self._partial_seconds = partial_seconds
        self._members = defaultdict(dict)
        self._charges = {}
        self._used = Counter()
        self._partial_since = {}
        self._whole_at = {}
        self._evictions = {}
        self._rolled_back = set()
        self._longest_partial = 0

    def see(self, pod, now):
        """Call it with each change of a pod, in the API server's order."""
        job = job_of(pod.latest)
        self._members[job][pod.uid] = pod
        self._charge(pod)
        if pod.evicted_at < inf and job not in self._evictions:
            self._note_eviction(job, pod)
        members = self._members[job].values()
        staying = [m for m in members if m.bound_at < inf and m.evicted_at == inf]
        if len(staying) >= size_of(pod):
            self._whole_at.setdefault(job, now)
        ending = any(m.dismissed_at < inf and m.evicted_at == inf for m in members)
        if 0 < len(staying) < size_of(pod) and not ending:
            self._partial_since.setdefault(job, now)
        elif (since := self._partial_since.pop(job, None)) is not None:
            self._judge_partial(job, now - since)

    def add_up(self):
        for queue in self._queues:
            if queue.limit is not None and (used := self._used_by(queue)) > queue.limit:
                words = f"it holds {float(used)} cards, and its limit is {float(queue.limit)}"
                self._report("past its limit", f"queue {queue.name}", words)

    def look(self, now):
        for job, since in list(self._partial_since.items()):
            self._judge_partial(job, now - since)

    def is_partial(self, job):
        return job in self._partial_since

    def conclude(self):
        """Judges what needed hindsight, and gives the counts."""
        for job in list(self._partial_since):
            self._report("partly bound", job, "it is still so at the end")
        for job, eviction in list(self._evictions.items()):
            if job not in self._rolled_back and (words := self._why_in_vain(job, eviction)):
                self._report("evicted for nothing", job, words)
        gangs = [job for job, pods in self._members.items() if size_of(_first(pods)) > 1]
        return {
            "gangs": len(gangs),
            "gangs bound whole": sum(job in self._whole_at for job in gangs),
            "gangs rolled back": len(self._rolled_back),
            "jobs evicted": len(self._evictions) - len(self._rolled_back),
            "most seconds that a gang was bound in part": round(self._longest_partial, 1),
        }

    def _judge_partial(self, job, seconds):
        self._longest_partial = max(self._longest_partial, seconds)
        if seconds > self._partial_seconds:
            self._report("partly bound", job, f"it has been so for {seconds:.0f} s")

    def _charge(self, pod):
        """A share counts as the larger of its parts of a card's memory and compute."""
        namespace = pod.latest["metadata"].get("namespace", "default")
        self._used[namespace] -= self._charges.pop(pod.uid, 0)
        if pod.gone_at < inf or pod.latest["status"]["phase"] in ("Succeeded", "Failed"):
            return
        charge = sum(
            max(
                Fraction(part["memoryMiB"], self._cards[part["uuid"]]["memoryMiB"]),
                Fraction(part["compute"], 100),
            )
            for part in _parts(pod)
            if part["uuid"] in self._cards
        )
        self._charges[pod.uid] = charge
        self._used[namespace] += charge

    def _used_by(self, queue):
        return sum(self._used[namespace] for namespace in queue.namespaces)

    def _note_eviction(self, job, victim):
        if job not in self._whole_at:
            # The one way to end a start that can't be completed.
            self._rolled_back.add(job)
        waiting = (
            (other, _first(pods))
            for other, pods in self._members.items()
            if other != job and any(m.bound_at == m.gone_at == inf for m in pods.values())
        )
        claimants = [other for other, pod in waiting if self._may_evict(pod, victim)]
        self._evictions[job] = Eviction(victim.evicted_at, claimants)

    def _may_evict(self, pod, victim):
        """Priority counts within a team. Between teams, only a borrower may be evicted."""
        own, theirs = (each.latest["metadata"].get("namespace") for each in (pod, victim))
        if own == theirs:
            return pod.latest["spec"].get("priority", 0) > victim.latest["spec"].get("priority", 0)
        apart = (q for q in self._queues if theirs in q.namespaces and own not in q.namespaces)
        return any(self._used_by(queue) > queue.quota for queue in apart)

    def _why_in_vain(self, job, eviction):
        if not eviction.claimants:
            return "no job that may evict it was waiting"
        freed = self._cards_of(job)
        started = [other for other in eviction.claimants if other in self._whole_at]
        if not started:
            return f"none of {eviction.claimants} was ever bound whole"
        # Room that came free by itself meanwhile may have served a job sooner.
        latest = max(self._whole_at[other] for other in started)
        pods = (pod for members in self._members.values() for pod in members.values())
        others_ended = any(
            pod.evicted_at == inf and pod.dismissed_at < latest and pod.gone_at > eviction.at
            for pod in pods
        )
        if others_ended or any(freed & self._cards_of(other) for other in started):
            return None
        return f"{started} were bound on none of its cards"

    def _cards_of(self, job):
        return {part["uuid"] for pod in self._members[job].values() for part in _parts(pod)}


def _first(pods):
    return next(iter(pods.values()))


def _parts(pod):
    return [part for parts in (pod.grant or {}).values() for part in parts]
