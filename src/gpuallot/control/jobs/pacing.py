"""Keep the line's searches from taking the time that the scheduler and the webhook need."""

import asyncio
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import inf
from typing import Any, Final, TypeVar

from gpuallot.scheduling.line.cluster import ViewCluster
from gpuallot.scheduling.line.types import Emptying, Offered, Permits, Room, Waiting
from gpuallot.scheduling.planning.plan import JobPlan

_T = TypeVar("_T")

# Work that started nothing is followed by a rest this many times as long.
REST: Final = 29
# The scheduler and the webhook wait at most about this long for a pass to pause.
SLICE_SECONDS: Final = 0.001

_MAX_PAUSE_SECONDS: Final = 300.0
_REMEMBERED: Final = 4096


class Pace:
    """Lets the event loop have a turn now and then, and sums the work that started no job."""

    def __init__(self) -> None:
        self.wasted = 0.0
        self._at = self._resumed_at = time.thread_time()

    async def step(self, *, is_useful: bool = False) -> None:
        now = time.thread_time()
        if not is_useful:
            self.wasted += now - self._at
        self._at = now
        if now > self._resumed_at + SLICE_SECONDS:
            await asyncio.sleep(0)
            self._at = self._resumed_at = time.thread_time()


class Failures:
    """The searches that found nothing. They are repeated in turn, with a rest after each.

    One can take a second in a large cluster, and every pod that ends would bring it on again.
    """

    def __init__(self, version: Callable[[], int]) -> None:
        """`version` changes whenever a search might do better."""
        self._version = version
        # For each question: when it may be asked again, and the version at which it failed.
        self._failed: dict[Hashable, tuple[float, int]] = {}
        self._rested_at = 0.0
        self._due = inf

    def search(self, question: Hashable, search: Callable[[], _T | None]) -> _T | None:
        not_before, version = self._failed.get(question, (0.0, 0))
        if time.monotonic() < not_before:
            if version != self._version():
                self._due = min(self._due, not_before)
            return None
        self._failed.pop(question, None)
        began = time.thread_time()
        found = search()
        if found is None:
            now, rest = time.monotonic(), REST * (time.thread_time() - began)
            self._rested_at = min(max(self._rested_at, now) + rest, now + _MAX_PAUSE_SECONDS)
            self._failed[question] = self._rested_at, self._version()
            if len(self._failed) > _REMEMBERED:
                del self._failed[next(iter(self._failed))]
        return found

    def take_due(self) -> float:
        """In how many seconds the first search that was put off since the last call may run."""
        due, self._due = self._due, inf
        return due - time.monotonic()


class PacedCluster(ViewCluster):
    """Puts off the searches for victims, and for nodes to keep, that have just failed."""

    def __init__(self, failures: Failures, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._failures = failures

    def clear(
        self, job: Waiting, offered: Sequence[Offered], avoid: frozenset[str], permits: Permits
    ) -> Room[JobPlan] | None:
        kinds = frozenset((each.job.queue, each.tier) for each in offered)
        question = job.shape, job.queue, job.priority, kinds, avoid
        return self._failures.search(question, partial(super().clear, job, offered, avoid, permits))

    def keep(self, job: Waiting, stays_before: float) -> Emptying | None:
        question = job.shape, job.queue, stays_before
        return self._failures.search(question, partial(super().keep, job, stays_before))
