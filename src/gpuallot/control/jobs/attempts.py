"""The attempts that are under way, with the room that each holds, and the jobs that back off."""

import logging
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Final, NamedTuple

from gpuallot.control.jobs.attempt import Attempt, Seat, Stage, needed_among
from gpuallot.daemon import Changes
from gpuallot.kube.eviction import Notice
from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.planning.plan import JobPlan, Placed
from gpuallot.scheduling.reservations import WITH_ITS_JOB

_log = logging.getLogger(__name__)

# After a first failure, at most, and at least if the stock filters left a member no node at all.
_PAUSES: Final = 1.0, 120.0, 120.0
# Another try may cost evictions again.
_PAID_PAUSES: Final = 30.0, 3600.0, 600.0
# What a stock filter refused may have changed by then, as when a pod has given up a host's port.
_REFUSED_SECONDS: Final = 20.0


class Setback(NamedTuple):
    """A job's last attempt failed. Times are by time.monotonic()."""

    why: str
    failures: int
    failed_at: float
    retry_at: float
    forgive_at: float
    # The UID of a member that didn't reach our filter, and when to retry if it does after all.
    stuck: str = ""
    sooner_at: float = 0.0


class Attempts:
    """Reserves each plan in the cache, and undoes all of it if a needed member fails."""

    def __init__(self, *, cache: Cache, jobs: Jobs, changes: Changes) -> None:
        self._cache = cache
        self._jobs = jobs
        self._changes = changes
        # Tells of each attempt that has begun, ended or lost a victim.
        self.news = Changes()
        # Both by the job's key.
        self._attempts: dict[str, Attempt] = {}
        self.setbacks: dict[str, Setback] = {}
        # By the UID of each member, and of each victim.
        self._seated: dict[str, Attempt] = {}
        self._waiting_for: dict[str, list[Attempt]] = {}

    def __iter__(self) -> Iterator[Attempt]:
        return iter(list(self._attempts.values()))

    def __len__(self) -> int:
        return len(self._attempts)

    def get(self, key: str) -> Attempt | None:
        return self._attempts.get(key)

    def of(self, uid: str) -> Attempt | None:
        """The one that has a seat for this pod."""
        return self._seated.get(uid)

    def begin(
        self, job: Job, plan: JobPlan, *, victims: Iterable[Pod], reasons: Mapping[str, Notice]
    ) -> Attempt:
        """Take the plan's room. `reasons` has, by UID, what the victims that we evict are told."""
        needed = needed_among(job, (each.info.pod for each in plan.members))
        demands = {info.pod.uid: info.demand for info in job.waiting}
        seats = {
            info.pod.uid: Seat(
                info=info,
                demand=demands[info.pod.uid],
                is_needed=info.pod.uid in needed,
                was_gated=_is_gated(info.pod),
            )
            for info, _ in plan.members
        }
        attempt = Attempt(
            job=job,
            seats=seats,
            victims={pod.uid: pod for pod in victims},
            reasons=dict(reasons),
            domain=plan.domain,
        )
        self._attempts[job.key] = attempt
        self._seated.update(dict.fromkeys(seats, attempt))
        for uid in attempt.victims:
            self._waiting_for.setdefault(uid, []).append(attempt)
        for placed in plan.members:
            self.hold(attempt, placed)
        self.news.notify()
        return attempt

    def hold(self, attempt: Attempt, placed: Placed) -> None:
        """Keep that room for the member, in place of any that it had."""
        info, offer = placed
        attempt.seats[info.pod.uid].info = info
        if offer:
            self._cache.hold(info.pod, offer, WITH_ITS_JOB, nominated=bool(attempt.victims))
        else:
            self._cache.release(info.pod.uid)
            self._cache.hold_host(info.pod, info.node)

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Call this after the jobs have heard of the pod."""
        if old is None or not self._attempts:
            return
        if new is None:
            for each in self._waiting_for.pop(old.uid, ()):
                del each.victims[old.uid]
                each.moved()
                self.news.notify()
        attempt = self._seated.get(old.uid)
        if attempt is None:
            return
        if new and new.spec.node_name:
            self._on_bound(attempt, new)
        elif new is None or self._jobs.key_of(old.uid) != attempt.job.key:
            self.drop(attempt, old.uid, f"its member {old.name} has left it", pauses=False)
        elif _is_turned_away(attempt, old, new):
            self.drop_stuck(attempt, new.uid, f"kube-scheduler found no node for pod {new.name}")

    def _on_bound(self, attempt: Attempt, pod: Pod) -> None:
        seat = attempt.seats.pop(pod.uid)
        del self._seated[pod.uid]
        _answer(seat, "the pod is already bound")
        attempt.bound.append(seat)
        attempt.moved()
        if not attempt.seats:
            if attempt.lost:
                self.fail(attempt, attempt.lost)
            else:
                self._end(attempt)
                self.setbacks.pop(attempt.job.key, None)
                self._jobs.forgive(attempt.job.key)
        elif pod.uid in attempt.awaited:
            # By a Binding of an earlier attempt, which has landed late.
            self.fail(attempt, f"its member {pod.name} was bound meanwhile", pauses=False)

    def drop(self, attempt: Attempt, uid: str, why: str, *, pauses: bool = True) -> None:
        """Go on without this member if the job can, and otherwise fail."""
        seat = attempt.seats.get(uid)
        if seat is None or attempt.is_over:
            return
        is_decided = attempt.stage is Stage.BINDING
        if len(attempt.seats) == 1 or (seat.is_needed and not is_decided):
            self.fail(attempt, why, pauses=pauses)
        else:
            self._unseat(attempt, uid, why)
            attempt.lost = why

    def drop_stuck(self, attempt: Attempt, uid: str, why: str) -> None:
        """For a member that the stock filters hold up. Room would stand idle in each new try."""
        if uid not in attempt.seats:
            return
        job, key = attempt.job, attempt.job.key
        # It must not be chosen again and again where another member would do.
        has_spares = len(job.waiting) > job.needed
        nodes = self._cache.hosting.nodes if has_spares else [attempt.seats[uid].info.node]
        if has_spares or attempt.is_paid:
            self._jobs.refuse(uid, nodes)
        self.drop(attempt, uid, why)
        if attempt.is_over and not has_spares:
            setback, until = self.setbacks[key], time.monotonic() + _pauses(attempt)[2]
            self.setbacks[key] = setback._replace(
                retry_at=max(setback.retry_at, until), stuck=uid, sooner_at=setback.retry_at
            )

    def turn_away(self, attempt: Attempt, pod: Pod, passed: Collection[str]) -> str:
        """For a member with no room on the nodes that the stock filters passed. Returns why."""
        cache, seat = self._cache, attempt.seats[pod.uid]
        why = f"kube-scheduler's own filters keep pod {pod.name} off {seat.info.node}"
        seat.is_filtered = False
        # After evictions a Node's count of cards takes a moment to rise, and the scheduler retries.
        if not (attempt.is_paid and seat.is_needed):
            # A node that is full now may have been dropped only for that.
            dropped = sorted(set(cache.nodes()).difference(passed))
            with_room = cache.rank(pod, seat.demand, dropped).fitting()
            self._jobs.refuse(pod.uid, [seat.info.node, *with_room])
            self.drop(attempt, pod.uid, why)
        return why

    def note_refusal(self, key: str) -> None:
        """Have the job forgiven, in time, for a node that was refused before any attempt."""
        now, known = time.monotonic(), self.setbacks.get(key)
        setback = known or Setback("", 0, now, now, now)
        self.setbacks[key] = setback._replace(forgive_at=now + _PAID_PAUSES[2])

    def heard_of(self, uid: str) -> None:
        """The stock filters have passed some node for this pod, which has no seat."""
        key = self._jobs.key_of(uid) or ""
        setback = self.setbacks.get(key)
        if setback and setback.stuck == uid:
            self.setbacks[key] = setback._replace(retry_at=setback.sooner_at, stuck="")
            self.news.notify()

    def fail(self, attempt: Attempt, why: str, *, pauses: bool = True) -> None:
        """Give up all its room. Each bind call that waits ends with an error."""
        if attempt.is_over:
            return
        job, now = attempt.job, time.monotonic()
        _log.info("not started job=%s/%s: %s", job.namespace, job.name, why)
        for uid in list(attempt.seats):
            self._unseat(attempt, uid, f"{job.title} can't start: {why}")
        if pauses:
            failures = self.setbacks[job.key].failures if job.key in self.setbacks else 0
            first, last, _ = _pauses(attempt)
            pause = min(first * 2 ** min(failures, 20), last)
            forgive_at = now + _REFUSED_SECONDS + 2 * pause
            self.setbacks[job.key] = Setback(why, failures + 1, now, now + pause, forgive_at)
        self._end(attempt)

    def abandon_all(self) -> None:
        """At the end of a term."""
        for attempt in self:
            self.fail(attempt, "this control no longer leads", pauses=False)
        self.setbacks.clear()

    def _unseat(self, attempt: Attempt, uid: str, why: str) -> None:
        seat = attempt.seats.pop(uid)
        del self._seated[uid]
        _answer(seat, why)
        if seat.info.holding:
            self._cache.release(uid)
        else:
            self._cache.release_host(uid)
            self._cache.improved(seat.info.node)
        self._changes.notify()

    def _end(self, attempt: Attempt) -> None:
        attempt.is_over = True
        del self._attempts[attempt.job.key]
        for uid in attempt.victims:
            self._waiting_for[uid].remove(attempt)
            if not self._waiting_for[uid]:
                del self._waiting_for[uid]
        self._jobs.touch(attempt.job.key)
        self.news.notify()


def _answer(seat: Seat, why: str) -> None:
    if seat.turn and not seat.turn.done():
        seat.turn.set_result(why)


def _pauses(attempt: Attempt) -> tuple[float, float, float]:
    return _PAID_PAUSES if attempt.evicted_at and attempt.reasons else _PAUSES


def _is_gated(pod: Pod) -> bool:
    return any(map(pod.has_gate, names.GATES))


def _is_turned_away(attempt: Attempt, old: Pod, new: Pod) -> bool:
    """Whether the stock filters left no node, in which case the scheduler doesn't ask us.

    After evictions that may soon be over, since a Node's count of cards takes a moment to rise.
    """
    seat = attempt.seats[new.uid]
    if not seat.is_released or seat.is_filtered or attempt.is_paid:
        return False
    return new.scheduled.reason == "Unschedulable" != old.scheduled.reason
