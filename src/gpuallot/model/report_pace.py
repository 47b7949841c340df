"""When pods' tallies are worth a write of the GPUReport.

News goes out at once, but only a burst of it: a node whose pods keep pausing, or keep ending, comes
down to one write in each period. Figures that merely grow are written ever more rarely.
"""

from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from gpuallot.model.metering import PodCount
from gpuallot.model.tally import REPORT_SECONDS, PodTally

_BURST: Final = 12
# A pod that has been idle this long may be evicted for it, so its waking never waits.
_LONG_IDLE_SECONDS: Final = 60.0
# A write would compete with the pod's own start, and its time is counted all the same.
_STARTING_SECONDS: Final = 2.0
# A young pod's figures are behind by this part of its age at most.
_LAG: Final = 0.25


class _Outline(NamedTuple):
    """What a reader must not be wrong about for long."""

    # None while it isn't known.
    idle: bool | None
    refused: bool


class Pace:
    """Compares the counts with what was last written."""

    def __init__(self, seconds: float) -> None:
        """`seconds` is the period."""
        self._seconds = seconds
        self._outlines: dict[str, _Outline] = {}
        # By pod UID, for those that were written as idle.
        self._idle_since: dict[str, float] = {}
        self._last_ended: PodTally | None = None
        self._written_at = 0.0
        self._due_at = float("inf")
        # How many writes may still be made at once, as of the last.
        self._allowance = float(_BURST)

    def is_due(self, counts: Collection[PodCount], ended: Sequence[PodTally], now: float) -> bool:
        if not self._written_at <= now < self._due_at:
            return True
        news = bool(ended) and ended[-1] is not self._last_ended
        for count in counts:
            uid, idle = count.identity.uid, count.idle_seconds
            if now - count.identity.started_at < _STARTING_SECONDS:
                continue
            # It may have woken and paused again since, so how long it has been idle is compared.
            since = self._idle_since.get(uid)
            if since is not None and (idle or 0) < (count.counted_at - since) / 2:
                if now - since >= _LONG_IDLE_SECONDS:
                    return True
                news = True
            news = news or self._outlines.get(uid) != _outline(idle, refused=count.was_refused)
        return news and self._allowed(now) >= 1

    def wrote(self, tallies: Sequence[PodTally], now: float, *, haste: float) -> None:
        """`haste`, a little under 1 and at random, keeps the nodes from all writing at once."""
        live = [tally for tally in tallies if not tally.ended]
        self._outlines = {
            t.uid: _outline(t.idle_seconds, refused=any(c.refusals for c in t.containers.values()))
            for t in live
        }
        self._idle_since = {t.uid: t.counted_at - t.idle_seconds for t in live if t.idle_seconds}
        self._last_ended = next((tally for tally in reversed(tallies) if tally.ended), None)
        self._allowance, self._written_at = max(0, self._allowed(now) - 1), now
        age = min((now - tally.started_at for tally in live), default=None)
        self._due_at = float("inf")
        if age is not None:
            self._due_at = now + min(REPORT_SECONDS * haste, max(self._seconds, age * _LAG))

    def _allowed(self, now: float) -> float:
        return min(_BURST, self._allowance + max(0, now - self._written_at) / self._seconds)


def _outline(idle_seconds: float | None, *, refused: bool) -> _Outline:
    return _Outline(None if idle_seconds is None else idle_seconds > 0, refused)
