"""`cordon`, `uncordon` and `drain`: connect, act and print."""

import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Final

from rich.text import Text

from gpuallot.cli.options import Target
from gpuallot.cli.terminal import checked_name, connected, show
from gpuallot.files.text import InputError
from gpuallot.model.opt_ins import BadOptInError, read_idle_timeout
from gpuallot.model.text import counted, printable, quoted
from gpuallot.views import cordons
from gpuallot.views.drain.run import Drain, Request, Result
from gpuallot.views.wrapping import wrapped

_NAMED_PODS: Final = 5


def show_cordons(
    target: Target, node: str, cards: Sequence[str], reason: str | None, *, was_reset: bool = False
) -> None:
    """Cordon the cards, or with no reason uncordon them, and print what changed."""
    if not cards and was_reset:
        raise InputError("name the cards that were reset, by index or UUID")
    if not cards and reason is not None:
        raise InputError("name a card too, by index or UUID; `kubectl cordon` closes a whole node")
    checked_name(node, "node")
    changes = connected(
        target, lambda client: cordons.set_cordons(client, node, cards, reason, was_reset=was_reset)
    )
    told = [_told(each, was_reset) for each in changes] or [f"{node} has no cordon"]
    show(
        target,
        {"cards": changes},
        lambda width: (line for each in told for line in wrapped(each, width)),
    )


def _told(change: cordons.Change, was_reset: bool) -> str:
    card = change.uuid if change.index is None else f"{change.index} ({change.uuid})"
    state = "cordoned" if change.cordoned else "uncordoned"
    text = f"{change.node} card {card} {'' if change.changed else 'was already '}{state}"
    if change.cordoned and change.pods:
        more = ", ..." if len(change.pods) > _NAMED_PODS else ""
        held = f"{counted(len(change.pods), 'pod')}: {', '.join(change.pods[:_NAMED_PODS])}{more}"
        return f"{text}; still held by {held}"
    if change.fault and not (change.cordoned or was_reset):
        advice = "if it is still closed after a reset, repeat this with --was-reset"
        return f"{text}, but has a fault: {change.fault}; {advice}"
    if change.fault and not change.cordoned:
        return f"{text}; it opens once its agent finds it sound (last fault: {change.fault})"
    return text


def read_timeout(text: str) -> float | None:
    """In seconds, or None for no limit. Raises InputError."""
    if text in ("0", "0s"):
        return None
    try:
        return read_idle_timeout(f"{text}s" if text.isdigit() else text)
    except BadOptInError:
        raise InputError(
            f"--timeout is {quoted(text)}, but must be a time such as 90s, 10m or 1h30m, or 0 for "
            "no limit"
        ) from None


def show_drain(target: Target, request: Request) -> int:
    """`gpuallot drain`. It gives the exit status: 1 where something remains."""
    checked_name(request.node, "node")
    cordons.check_reason(request.reason)
    progress = sys.stderr if target.output == "json" else sys.stdout

    def say(line: str) -> None:
        # Whoever reads the progress may go away, and a gang must still be evicted whole.
        with suppress(OSError):
            print(printable(line), file=progress, flush=True)

    # All that matters of it is in the progress.
    logging.disable()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        result = connected(target, lambda client: Drain(client, request, say).run())
    except KeyboardInterrupt:
        if not request.dry_run:
            undo = " ".join(("gpuallot uncordon", request.node, *request.cards))
            say(f"stopped; run it again to go on, or `{undo}` to open the cards")
        raise
    show(target, result, lambda _: (Text(printable(line)) for line in _summary(result)))
    if result.dry_run:
        return int(any(each.is_final for each in result.remaining))
    return int(not result.free)


def _summary(result: Result) -> Iterator[str]:
    cards, pods = counted(len(result.cards), "card"), counted(len(result.evicted), "pod")
    if result.dry_run:
        yield f"dry run: {pods} could be evicted now" + (", and not:" if result.remaining else "")
    elif result.free:
        yield f"{result.node}: {cards} free and cordoned, {pods} evicted"
    else:
        when = "" if all(each.is_final for each in result.remaining) else " in time"
        yield f"{result.node}: not drained{when}, {pods} evicted. These remain:"
    yield from (f"  {each.what}: {each.why}" for each in result.remaining)
