"""What every long-running part needs: waiting, logging, and stopping on a signal."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from gpuallot.model.text import printable


class StartError(Exception):
    """A daemon can't start, for a reason that the operator has to mend."""


async def wait_for(event: asyncio.Event, seconds: float | None) -> None:
    """Return when the event is set or the time is up, whichever comes first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class Changes:
    """Tells every listener that the state moved. Each then reads the state, not the news."""

    def __init__(self) -> None:
        self._events: list[asyncio.Event] = []

    def notify(self, *_: object) -> None:
        for event in self._events:
            event.set()

    def listen(self) -> Callable[[float | None], Awaitable[None]]:
        """A function that waits for a change since its last call, or for that many seconds."""
        event = asyncio.Event()
        self._events.append(event)

        async def wait(seconds: float | None) -> None:
            await wait_for(event, seconds)
            event.clear()

        return wait


async def run_until_signalled(
    parts: Iterable[Coroutine[Any, Any, None]],
    before_stop: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """A part that fails takes the process with it: a restart rebuilds everything."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(part) for part in parts]
        await stop.wait()
        if before_stop:
            await before_stop()
        for task in tasks:
            task.cancel()


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(name)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("gpuallot").setLevel(logging.INFO)
