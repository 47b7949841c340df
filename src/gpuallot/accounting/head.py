"""The head of the accounts: it names all their parts, and says when old periods are merged."""

from collections.abc import Sequence
from itertools import groupby
from typing import Final

from gpuallot.model.objects import Value

MINUTE: Final = 60
HOUR: Final = 60 * MINUTE
DAY: Final = 24 * HOUR
KEPT_SECONDS: Final = 90 * DAY
# The width of a period, and the age from which periods are that wide. Days are those of UTC.
_WIDTHS: Final = (
    (DAY, 3 * DAY),
    (6 * HOUR, DAY),
    (HOUR, HOUR),
    (10 * MINUTE, 10 * MINUTE),
    (MINUTE, 2 * MINUTE),
)


class StoredPeriod(Value, frozen=True):
    """The name of the object that holds a period."""

    name: str
    start: float
    end: float


class Head(Value, frozen=True):
    """One state of the accounts. Parts never change, so replacing the head changes all or none."""

    # Counts the heads.
    generation: int
    # Time is counted from the first of these, and has been up to the second.
    began: float
    through: float
    # By model, the GPUs that the cluster had then.
    cards: dict[str, int] = {}
    # Oldest first.
    periods: tuple[StoredPeriod, ...] = ()
    cursors: tuple[str, ...] = ()
    peaks: tuple[str, ...] = ()
    # Periods that end by then are in the namespaces' histories.
    copied_until: float = 0

    @property
    def parts(self) -> set[str]:
        return {*(period.name for period in self.periods), *self.cursors, *self.peaks}


def regrouped(periods: Sequence[StoredPeriod], now: float) -> list[list[StoredPeriod]]:
    """The periods that are still to be kept, in groups that are each to become one."""
    kept = (period for period in periods if period.end > now - KEPT_SECONDS)
    return [list(group) for _, group in groupby(kept, lambda period: _slot(period, now))]


def settled_until(periods: Sequence[StoredPeriod], now: float) -> float:
    """The end of the last period that is old enough to have been merged into its hour."""
    return max((each.end for each in periods if _slot(each, now)[0] >= HOUR), default=0)


def _slot(period: StoredPeriod, now: float) -> tuple[int, float]:
    """The width and number of the widest slot that the period's middle is in, and that is due."""
    middle = (period.start + period.end) / 2
    for width, age in _WIDTHS:
        number = middle // width
        if (number + 1) * width <= now - age:
            return width, number
    return 0, middle
