"""`top` on a terminal: redrawn from watches, with keys to switch, sort and scroll."""

import asyncio
import os
import re
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Final, get_args

from rich.console import Console, Group
from rich.text import Text

from gpuallot.daemon import wait_for
from gpuallot.views.bars import Drawing, View
from gpuallot.views.selection import Order
from gpuallot.views.top import Top

_VIEWS: Final[dict[str, View]] = dict(zip("ancpugt", get_args(View), strict=True))
_VIEW_KEYS: Final = "  ".join(f"{key} {view}" for key, view in _VIEWS.items())
_ORDERS: Final[tuple[Order, ...]] = get_args(Order)
_KEY: Final = re.compile(r"\x1b[\[O]\d*[A-Z~]|.", re.DOTALL)
_ROWS: Final = {"j": 1, "\x1b[B": 1, "\x1bOB": 1, "k": -1, "\x1b[A": -1, "\x1bOA": -1}
_PAGES: Final = {" ": 1, "\x1b[6~": 1, "b": -1, "\x1b[5~": -1}
# A large cluster's figures take a while. Rest this many times as long.
_REST: Final = 4


class Screen:
    """Keeps `top` on the terminal, and handles its keys, until the user quits."""

    def __init__(self, console: Console, drawing: Drawing, figures: Callable[[], Top]) -> None:
        self._console = console
        self._drawing = drawing
        self._figures = figures
        self._first_row = 0
        self._page = 1
        self._open = True
        self._redraw = asyncio.Event()

    async def run(self, interval: float) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGWINCH, self._redraw.set)
        loop.add_signal_handler(signal.SIGTERM, self._press, "q")
        with self._console.screen() as screen, self._keyboard():
            due = 0.0
            while self._open:
                began = time.monotonic()
                if began >= due:
                    top = self._figures()
                    due = began + max(interval, _REST * (time.monotonic() - began))
                self._redraw.clear()
                screen.update(Group(*self._frame(top)))
                await wait_for(self._redraw, due - time.monotonic())

    def _frame(self, top: Top) -> list[Text]:
        drawing = self._drawing
        drawing.width, height = self._console.size
        # The keys take the last two lines.
        height -= 2
        count = 0 if drawing.view == "all" else len(getattr(top, drawing.view))
        # The overview is short, and scrolls by lines. A long table scrolls by rows.
        lines = list(drawing.lines(top)) if not count else []
        last = count - 1 if count else len(lines) - height
        first = self._first_row = max(0, min(self._first_row, last))
        if count:
            lines = list(islice(drawing.lines(top, slice(first, first + height)), height))
        lines = lines[0 if count else first :][:height]
        # A row with a note takes more than a line, and paging must not skip any.
        self._page = max(1, sum(not line.plain.startswith(" ") for line in lines) - 6)
        place = f"  {first + 1}/{count}" if count else ""
        keys = f"s {drawing.order}  j k scroll  q quit{place}"
        blank_lines = [Text()] * (height - len(lines))
        lines += [*blank_lines, Text(_VIEW_KEYS, "reverse"), Text(keys, "reverse")]
        for line in lines:
            line.no_wrap, line.overflow = True, "crop"
        return lines

    def _press(self, key: str) -> None:
        drawing = self._drawing
        self._first_row += _ROWS.get(key, 0) + _PAGES.get(key, 0) * self._page
        if key in _VIEWS:
            drawing.view, self._first_row = _VIEWS[key], 0
        elif key == "s":
            drawing.order = _ORDERS[(_ORDERS.index(drawing.order) + 1) % len(_ORDERS)]
            self._first_row = 0
        elif key == "q":
            self._open = False
        self._redraw.set()

    @contextmanager
    def _keyboard(self) -> Iterator[None]:
        if not sys.stdin.isatty():
            yield
            return
        loop, descriptor = asyncio.get_running_loop(), sys.stdin.fileno()

        def read() -> None:
            # Nothing to read means that the terminal has gone.
            for key in _KEY.findall(os.read(descriptor, 256).decode(errors="replace") or "q"):
                self._press(key)

        before = termios.tcgetattr(descriptor)
        tty.setcbreak(descriptor, termios.TCSANOW)
        loop.add_reader(descriptor, read)
        try:
            yield
        finally:
            loop.remove_reader(descriptor)
            termios.tcsetattr(descriptor, termios.TCSANOW, before)
