"""Threads for calls that may never return: one for each card, so that one card holds up no other.

They are daemon threads and not an executor's, which the interpreter would wait for at its exit.
"""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Final, Generic, TypeVar

_T = TypeVar("_T")
# Longer than one wait for events.
_QUIET_SECONDS: Final = 2.0
# Lanes that run at once spend as much on passing the interpreter's lock about as on their calls.
# So in a round they go one by one, but wait only this long for one that is slow.
_TURN_SECONDS: Final = 0.02


class Lanes:
    """Runs the calls of each lane in order, on a thread of the lane's own."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]] = {}
        self._turns = threading.Condition()
        self._busy_since: dict[Hashable, float] = {}
        self._held = False

    def submit(
        self, lane: Hashable, call: Callable[..., _T], *arguments: Any
    ) -> asyncio.Future[_T]:
        future: Future[_T] = Future()
        self.put(lane, partial(call, *arguments), future)
        return asyncio.wrap_future(future)

    def poll(
        self, lane: Hashable, call: Callable[[], _T | None], *, as_long_as: Callable[[], bool]
    ) -> asyncio.Future[_T | None]:
        """Make the call until it gives something. Between calls, the event loop stays asleep."""
        answer: Future[_T | None] = Future()

        def attempt() -> None:
            try:
                found = call()
            except Exception as error:  # noqa: BLE001
                if answer.set_running_or_notify_cancel():
                    answer.set_exception(error)
                return
            if found is None and as_long_as() and not answer.cancelled():
                self.put(lane, attempt, Future())
            elif answer.set_running_or_notify_cancel():
                answer.set_result(found)

        self.put(lane, attempt, Future())
        return asyncio.wrap_future(answer)

    def put(self, lane: Hashable, call: Callable[[], _T], future: Future[_T]) -> None:
        """From any thread: make the call in its turn, and give `future` its outcome."""
        with self._turns:
            if lane not in self._queues:
                self._queues[lane] = queue.SimpleQueue()
                threading.Thread(target=self._work, args=[lane], daemon=True).start()
        self._queues[lane].put((call, future))

    def busy_seconds(self, lane: Hashable) -> float:
        since = self._busy_since.get(lane)
        return 0 if since is None else time.monotonic() - since

    def alone(self, call: Callable[[], object]) -> bool:
        """From within a lane: make the call while no other lane is in one. False if one stays."""
        with self._turns:
            if any(self.busy_seconds(lane) > _QUIET_SECONDS for lane in self._busy_since):
                return False
            self._held = True
            quiet = self._turns.wait_for(lambda: len(self._busy_since) == 1, _QUIET_SECONDS)
        try:
            if quiet:
                call()
            return quiet
        finally:
            with self._turns:
                self._held = False
                self._turns.notify_all()

    def _work(self, lane: Hashable) -> None:
        while True:
            call, future = self._queues[lane].get()
            if not future.set_running_or_notify_cancel():
                continue
            with self._turns:
                self._turns.wait_for(lambda: not self._held)
                self._busy_since[lane] = time.monotonic()
            try:
                future.set_result(call())
            except Exception as error:  # noqa: BLE001
                future.set_exception(error)
            with self._turns:
                del self._busy_since[lane]
                self._turns.notify_all()


class Rounds(Generic[_T]):
    """Asks each card the same thing again and again. A late answer counts for a later round."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._pending: dict[int, Future[_T]] = {}

    async def ask(self, calls: Mapping[int, Callable[[], _T]], seconds: float) -> dict[int, _T]:
        fresh = {index: Future[_T]() for index in calls if index not in self._pending}
        self._pending |= fresh
        if fresh:
            await self._relay(calls, fresh, seconds)
        done = [index for index, future in self._pending.items() if future.done()]
        return {index: self._pending.pop(index).result() for index in done}

    async def _relay(
        self, calls: Mapping[int, Callable[[], _T]], futures: dict[int, Future[_T]], seconds: float
    ) -> None:
        """Each lane that has answered starts the next, and only the last wakes the event loop."""
        loop, answered, waiting = asyncio.get_running_loop(), asyncio.Event(), deque(futures)

        def start_next() -> None:
            # Another thread may have just taken the last.
            with suppress(IndexError):
                index = waiting.popleft()
                self._lanes.put(index, calls[index], futures[index])

        def start_all() -> None:
            while waiting:
                start_next()

        def pass_on(_: object) -> None:
            start_next()
            if all(future.done() for future in futures.values()):
                # A late answer may find the loop closed.
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(answered.set)

        for future in futures.values():
            future.add_done_callback(pass_on)
        timers = loop.call_later(_TURN_SECONDS, start_all), loop.call_later(seconds, answered.set)
        start_next()
        try:
            await answered.wait()
        finally:
            for timer in timers:
                timer.cancel()
            start_all()
