"""What every long-running part needs: the reconcile loop, logging, and stopping on a signal."""

import asyncio
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gpuallot.model.text import printable


class StartError(Exception):
    """A daemon can't start, for a reason that the operator has to mend."""


async def wait_for(event: asyncio.Event, seconds: float | None) -> None:
    """Return when the event is set or the time is up, whichever comes first."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def in_step(seconds: float) -> float:
    """About that long, to end on a whole second of the clock. For periods of a second or more.

    Waking is most of what an idle daemon costs, so its rounds are made to fall due together.
    """
    now = time.monotonic()
    return round(now + seconds) - now if seconds >= 1 else seconds


class Changes:
    """Tells every listener that the state moved. Each then reads the state, not the news."""

    def __init__(self) -> None:
        self._events: list[asyncio.Event] = []

    def notify(self, *_: object) -> None:
        for event in self._events:
            event.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """Return once the condition holds. It is looked at now, and after each change."""
        changed = asyncio.Event()
        with self.setting(changed):
            while not condition():
                await changed.wait()
                changed.clear()

    @contextmanager
    def setting(self, event: asyncio.Event) -> Iterator[None]:
        """Set the event at every change, until the block ends."""
        self._events.append(event)
        try:
            yield
        finally:
            self._events.remove(event)


class Heartbeat:
    """Tells `/healthz` of a loop that should keep coming round, and has stopped."""

    def __init__(self, name: str, seconds: float) -> None:
        self._name = name
        self._seconds = seconds
        self.beat()

    def beat(self) -> None:
        self._last = time.monotonic()

    def problem(self) -> str | None:
        silence = time.monotonic() - self._last
        return f"{self._name} has stalled for {silence:.0f} s" if silence > self._seconds else None


@dataclass(frozen=True, kw_only=True)
class Retry:
    """Which errors of a step `reconcile` outlives, what it logs, and when it tries again."""

    errors: tuple[type[Exception], ...]
    log: logging.Logger
    # With one `%s` for the error. It is logged once for as long as the same error repeats.
    message: str
    seconds: float
    # Otherwise the pause is kept in full, so that a busy cluster can't hurry a failing call.
    sooner_on_change: bool = False


async def reconcile(
    step: Callable[[], Awaitable[float | None]],
    *,
    on: Changes | asyncio.Event | None = None,
    every: float | None = None,
    rest: float = 0,
    gather: float = 0,
    wait_first: bool = False,
    retry: Retry | None = None,
    heartbeat: Heartbeat | None = None,
) -> None:
    """Run `step` again and again until cancelled: after each change, and when its time is up.

    A step acts on the present state, so changes that come while it runs make one more round. It
    may return the seconds to wait in place of `every`; with neither, only a change wakes it.
    Those waits end on a whole second (see `in_step`). An error that `retry` doesn't name is raised.

    A round is: beat `heartbeat`, step, sleep `rest`, wait, sleep `gather`. So `rest` limits how
    often a step runs, and `gather` lets a burst of changes end before it does. An event given as
    `on` becomes this loop's, which sets and clears it.
    """
    woken = on if isinstance(on, asyncio.Event) else asyncio.Event()
    changes = on if isinstance(on, Changes) else Changes()
    errors = retry.errors if retry else ()
    last_error = None

    with changes.setting(woken):
        if wait_first:
            await _next_round(woken, every, rest=0, gather=gather)
        while True:
            woken.clear()
            if heartbeat:
                heartbeat.beat()
            try:
                seconds = await step()
                last_error = None
            except errors as error:
                assert retry
                if str(error) != last_error:
                    retry.log.warning(retry.message, error)
                last_error, seconds = str(error), retry.seconds
                if not retry.sooner_on_change:
                    await asyncio.sleep(in_step(seconds))
                    continue
            await _next_round(woken, every if seconds is None else seconds, rest, gather)


async def _next_round(
    woken: asyncio.Event, seconds: float | None, rest: float, gather: float
) -> None:
    """The rest is slept only where a change cuts the wait short, so an idle round wakes once."""
    loop = asyncio.get_running_loop()
    rested_at, timer = loop.time() + rest, None
    if seconds is not None:
        delay = in_step(rest + seconds) if seconds >= 1 else rest + seconds
        timer = loop.call_later(delay, woken.set)
    try:
        await woken.wait()
    finally:
        if timer:
            timer.cancel()
    if pause := max(0, rested_at - loop.time()) + gather:
        await asyncio.sleep(pause)


class Watchdog:
    """Has this process woken or ended from outside, if its event loop stands still that long."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._start()

    def _start(self) -> None:
        program = Path(__file__).with_name("watchdog.py")
        command = [sys.executable, "-I", "-S", str(program), str(os.getpid()), str(self._seconds)]
        reading, self._beats = os.pipe()
        os.set_blocking(self._beats, False)
        # In a session of its own, so that what stops our group doesn't stop it.
        self._process = subprocess.Popen(command, stdin=reading, start_new_session=True)
        os.close(reading)

    async def run(self) -> None:
        """It goes on watching after this has been cancelled, since an exit can hang too."""
        await reconcile(self._beat, every=self._seconds / 10)

    async def _beat(self) -> None:
        if self._process.poll() is not None:
            os.close(self._beats)
            self._start()
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(self._beats, b".")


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


class _JsonLine(logging.Formatter):
    """Messages are written as `fixed words key=%s key=%d: %s`, so the fields can be read back."""

    _SLOT = re.compile(r"%%|(?: (\w+)=|(: )(?=%[sr]$))?(%[-#0 +]*[\d.]*[a-z])")

    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        try:
            message, fields = self._split(record)
        except (TypeError, ValueError, IndexError):
            message, fields = record.getMessage(), {}
        line = {"time": at, "level": record.levelname, "logger": record.name, "message": message}
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | {f"{k}_" if k in line else k: v for k, v in fields.items()})

    def _split(self, record: logging.LogRecord) -> tuple[str, dict[str, object]]:
        if not record.args or not isinstance(record.args, tuple):
            return record.getMessage(), {}
        values, fields = list(record.args), dict[str, object]()

        def take(slot: re.Match[str]) -> str:
            key, colon, conversion = slot.groups()
            if not conversion:
                return "%"
            value = values.pop(0)
            text: str = conversion % (value,)
            if not key and not colon:
                return text
            fields[key or "detail"] = value if isinstance(value, int) else text
            return ""

        return self._SLOT.sub(take, str(record.msg)), fields


def start_logging(form: str = "text") -> None:
    """`form` is `text` or `json`. A later call replaces an earlier one."""
    # No line shows its caller, thread or process, and finding them costs a twentieth of a bind.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    handler = logging.StreamHandler()
    text = _OneLine("%(asctime)s %(levelname)s %(name)s %(message)s")
    handler.setFormatter(_JsonLine() if form == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gpuallot").setLevel(logging.INFO)
