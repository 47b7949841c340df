"""Which single pods stand in the line of jobs. The others are placed as the scheduler asks."""

from typing import Final

from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import created
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.cluster import is_large
from gpuallot.scheduling.waiting import Waiting

_LOOK_SECONDS: Final = 1.0
_REMEMBERED_EARLY: Final = 1024


def joins_line_at(cache: Cache, pod: Pod, *, hold_after_seconds: float) -> float | None:
    """From when on a pod that is in no gang is a job of one, in seconds of the epoch.

    One that has been turned down joins at once if it has a queue. With none, only a large one has
    anything to gain, once room may be kept for it.
    """
    spec = pod.spec
    if spec.node_name or spec.scheduler_name != names.SCHEDULER or not pod.turned_down:
        return None
    if pod.metadata.deletion_timestamp or any(gate != names.ROOM_GATE for gate in pod.gates):
        return None
    demand = cache.read(pod).demand
    if demand is None:
        return None
    if cache.queue_of(pod):
        return 0.0
    return created(pod) + hold_after_seconds if is_large(cache, demand) else None


def joins_line(cache: Cache, pod: Pod, *, now: float, hold_after_seconds: float) -> bool:
    """Whether that time has come."""
    at = joins_line_at(cache, pod, hold_after_seconds=hold_after_seconds)
    return at is not None and at <= now


class Enlister:
    """Moves single pods between the scheduler's own retries and the line. Times are the epoch's."""

    def __init__(
        self, *, cache: Cache, jobs: Jobs, waiting: Waiting, hold_after_seconds: float
    ) -> None:
        self.jobs = jobs
        self._cache = cache
        self._waiting = waiting
        self._hold_after_seconds = hold_after_seconds
        # By UID: when each of the pods that are yet to join does so.
        self._due: dict[str, float] = {}
        # Those that only the line can make room for, and those of them that the watch lacks.
        self._urgent: set[str] = set()
        self._early: dict[str, None] = {}
        self._looked_at = 0.0
        # What `joins_line_at` went by. Which pods are large depends on the cards.
        self._queues = cache.queues
        self._specs_version = cache.specs_version

    def on_pod(self, old: Pod | None, new: Pod | None, *, now: float) -> None:
        """Call this after the jobs and the waiting pods have heard of it."""
        if new is None or new.spec.node_name:
            if old:
                self._due.pop(old.uid, None)
                self._urgent.discard(old.uid)
        elif new.uid in self._early:
            del self._early[new.uid]
            self.insist(new.uid)
        elif new.turned_down and not self.jobs.key_of(new.uid):
            self._consider(new, now)

    def enlist(self, pod: Pod) -> None:
        """Put a pod in line until it is bound, since only the line evicts gangs and spare work."""
        self._urgent.add(pod.uid)
        self._consider(pod, 0.0)

    def insist(self, uid: str) -> None:
        """As `enlist`, for a pod that the watch may not have brought yet."""
        if waiter := self._waiting.get(uid):
            self.enlist(waiter.pod)
            return
        self._early[uid] = None
        if len(self._early) > _REMEMBERED_EARLY:
            del self._early[next(iter(self._early))]

    def refresh(self, now: float) -> None:
        cache = self._cache
        if cache.queues is not self._queues:
            uids = [waiter.pod.uid for waiter in self._waiting.all()]
        elif abs(now - self._looked_at) < _LOOK_SECONDS:
            return
        elif cache.specs_version != self._specs_version:
            uids = [w.pod.uid for w in self._waiting.all() if not self.jobs.key_of(w.pod.uid)]
        else:
            uids = [uid for uid, at in self._due.items() if at <= now]
        self._looked_at, self._queues, self._specs_version = now, cache.queues, cache.specs_version
        for waiter in filter(None, map(self._waiting.get, uids)):
            self._consider(waiter.pod, now)

    def _consider(self, pod: Pod, now: float) -> None:
        at = joins_line_at(self._cache, pod, hold_after_seconds=self._hold_after_seconds)
        joins = pod.uid in self._urgent or (at is not None and at <= now)
        self._due.pop(pod.uid, None)
        if joins and not pod.metadata.deletion_timestamp:
            self.jobs.enlist(pod)
        else:
            self.jobs.dismiss(pod.uid)
            if at is not None:
                self._due[pod.uid] = at
        self._waiting.set_apart(pod.uid, apart=joins)
