"""Post one event for each job that waits, and another only when its reason changes."""

import asyncio
import re
import time
from collections.abc import Iterator
from typing import Final, NamedTuple

from gpuallot.control.jobs.attempt import Stage
from gpuallot.control.jobs.attempts import Attempts
from gpuallot.control.jobs.dispatcher import Dispatcher
from gpuallot.daemon import reconcile
from gpuallot.kube.client import Client
from gpuallot.kube.pods import CONTROL, tell
from gpuallot.model.text import counted
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.line.types import Why
from gpuallot.scheduling.planning.plan import NoRoom
from gpuallot.scheduling.planning.planner import Planner

# A reason must stand for two rounds, so that a gang whose pods are being made says nothing.
_ROUND_SECONDS: Final = 1.0
# Rest this many times as long as the work took. An event's write is taken for this much work.
_REST: Final = 99
_WRITE_SECONDS: Final = 0.002
_EVENTS_A_ROUND: Final = 10
# For a reason of which only the numbers have changed, and before the API server drops the event.
_UPDATE_SECONDS: Final = 30.0
_REPEAT_SECONDS: Final = 3000.0
_LACKS_ROOM: Final = (
    Why.NO_ROOM,
    Why.BORROWS,
    Why.NO_VICTIMS,
    Why.LIMIT,
    Why.EMPTYING,
    Why.REPLACES_IDLE,
)
_NUMBERS: Final = re.compile(r"\d+")


class _Told(NamedTuple):
    why: str
    at: float


class Announcer:
    """Tells the first waiting member of each job why the job waits."""

    def __init__(
        self,
        *,
        client: Client,
        cache: Cache,
        jobs: Jobs,
        line: Line,
        planner: Planner,
        attempts: Attempts,
        dispatcher: Dispatcher,
    ) -> None:
        self._client = client
        self._cache = cache
        self._jobs = jobs
        self._line = line
        self._planner = planner
        self._attempts = attempts
        self._dispatcher = dispatcher
        # Both by key: each job's reason at the last round, and its last event.
        self._seen: dict[str, str] = {}
        self._told: dict[str, _Told] = {}

    async def run(self) -> None:
        await reconcile(self._step, every=_ROUND_SECONDS)

    async def _step(self) -> None:
        began, now = time.perf_counter(), time.monotonic()
        seen, self._seen = self._seen, dict(self._reasons())
        self._told = {key: told for key, told in self._told.items() if self._jobs.exists(key)}
        standing = (key for key, why in self._seen.items() if seen.get(key) == why)
        due = [key for key in standing if self._is_news(key, now)]
        # The newest first, since somebody is likely to be watching those.
        jobs = filter(None, map(self._jobs.get, reversed(due[-_EVENTS_A_ROUND:])))
        worked = time.perf_counter() - began
        for job in list(jobs):
            began, why = time.perf_counter(), self._seen[job.key]
            message = f"The {job.title} waits: {self._in_full(job, why)}."
            worked += time.perf_counter() - began + _WRITE_SECONDS
            if await tell(self._client, job.pod, "", "JobWaiting", message, True, CONTROL):
                self._told[job.key] = _Told(why, now)
        await asyncio.sleep(max(_REST * worked - _ROUND_SECONDS, 0))

    def _reasons(self) -> Iterator[tuple[str, str]]:
        for job in self._line:
            why = self._line.why(job.key)
            if why and why is not Why.UNTRIED:
                yield job.key, why
        yield from self._dispatcher.aside.items()
        for attempt in self._attempts:
            if attempt.stage is Stage.CLEARING:
                pods = counted(len(attempt.victims), "pod")
                until = f"{pods} must leave it first" if attempt.victims else "not yet free"
                yield attempt.job.key, f"its room is reserved, and {until}"

    def _is_news(self, key: str, now: float) -> bool:
        told, why = self._told.get(key), self._seen[key]
        if told is None or now > told.at + _REPEAT_SECONDS:
            return True
        if told.why == why:
            return False
        return now > told.at + _UPDATE_SECONDS or _NUMBERS.sub("", told.why) != _NUMBERS.sub(
            "", why
        )

    def _in_full(self, job: Job, why: str) -> str:
        if why not in _LACKS_ROOM or job.problem:
            return why
        if never := self._planner.never_fits(job):
            return f"it would not fit even in an empty cluster: {never}"
        lack = self._planner.plan_job(self._cache, job)
        return f"{why}: {lack}" if isinstance(lack, NoRoom) else why
