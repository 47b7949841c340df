"""Answer questions about the accounts. A period that is asked for in part counts in proportion."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from operator import mul
from typing import Final, TypeVar

from msgspec import Struct

from gpuallot.accounting.periods import NONE, OTHER, Period, label_values
from gpuallot.model.objects import Value
from gpuallot.model.tally import REPORT_SECONDS

_N = TypeVar("_N", bound=Hashable)

LABEL_PREFIX: Final = "label:"
_MS: Final = 1000
# Agents report a new pod's use, or use that moves, about twice as often as this.
_LEAST_REACH_SECONDS: Final = 30


class CardTime(Struct, gc=False):
    """Seconds on cards. A share counts as its part of a card."""

    granted: float
    busy: float


class Series(Value, frozen=True):
    """Mean numbers of cards, for each of some equal steps of time."""

    starts: list[float]
    step_seconds: float
    # By name.
    granted: dict[str, list[float]]
    busy: dict[str, list[float]]
    # None for one namespace's accounts.
    capacity: list[float] | None


class Accounts(Value, frozen=True):
    """The accounts up to `now`.

    `by` is `namespace`, `queue`, `workload`, `model` or `label:KEY`.
    """

    periods: tuple[Period, ...]
    # From when there are accounts, if there are any.
    began: float | None
    now: float
    # Set where they cover only that one.
    namespace: str | None = None
    # What is missing from them, in sentences.
    gaps: tuple[str, ...] = ()

    def totals(self, by: str, since: float, until: float) -> dict[str, CardTime]:
        """Each name's time."""
        return _sums((each, part, _names(each, by)) for each, part in self._within(since, until))

    def totals_by_model(
        self, by: str, since: float, until: float
    ) -> dict[tuple[str, str], CardTime]:
        """Each name's time on each model."""
        return _sums(
            (each, part, zip(_names(each, by), each.names("model"), strict=True))
            for each, part in self._within(since, until)
        )

    def capacity(self, since: float, until: float) -> dict[str, float] | None:
        """By model, the seconds of all cards, granted or free. None for one namespace."""
        if self.namespace is not None:
            return None
        seconds: defaultdict[str, float] = defaultdict(float)
        for period, part in self._within(since, until):
            for model, ms in period.capacity.items():
                seconds[model] += ms * part / _MS
        return dict(seconds)

    def series(self, by: str, since: float, until: float, steps: int) -> Series:
        """Each name's use over time."""
        step = max(until - since, 1) / steps
        starts = [since + step * number for number in range(steps)]
        granted: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * steps)
        busy: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * steps)
        capacity = [0.0] * steps
        for period, _ in self._within(since, until):
            totals = _sums([(period, 1, _names(period, by))])
            for number, start in enumerate(starts):
                rate = _part(period, start, start + step) / step
                if not rate:
                    continue
                capacity[number] += sum(period.capacity.values()) / _MS * rate
                for name, time in totals.items():
                    granted[name][number] += time.granted * rate
                    busy[name][number] += time.busy * rate
        reach = int(min(max((until - since) / 8, _LEAST_REACH_SECONDS), REPORT_SECONDS) / step)
        # Once leaves a ripple, as the reach takes in now two reports and now three.
        even = {
            name: _evened(_evened(busy[name], own, reach), own, reach)
            for name, own in granted.items()
        }
        if self.namespace is not None:
            return Series(starts, step, dict(granted), even, None)
        return Series(starts, step, dict(granted), _capped(even, capacity), capacity)

    def _within(self, since: float, until: float) -> Iterator[tuple[Period, float]]:
        # Control's clock may be a little ahead of the one that `now` is by.
        until = float("inf") if until >= self.now else until
        parts = ((period, _part(period, since, until)) for period in self.periods)
        return ((period, part) for period, part in parts if part)


def _evened(busy: list[float], granted: list[float], reach: int) -> list[float]:
    """Each step's busy cards by their part of the granted ones, over the steps within reach.

    Busy time is stored when an agent reports it, so in a short step it is nothing or too much.
    """
    if not reach:
        return busy
    evened = []
    for number, own in enumerate(granted):
        near = slice(max(0, number - reach), number + reach + 1)
        evened.append(own * sum(busy[near]) / sum(granted[near]) if own else 0.0)
    return evened


def _capped(busy: dict[str, list[float]], capacity: list[float]) -> dict[str, list[float]]:
    """Within the cards' time in each step. What is beyond it was reported late, of earlier ones."""
    totals = map(sum, zip(*busy.values(), strict=True))
    scales = [
        cards / total if 0 < cards < total else 1.0
        for total, cards in zip(totals, capacity, strict=False)
    ]
    return {name: list(map(mul, own, scales)) for name, own in busy.items()}


def _part(period: Period, since: float, until: float) -> float:
    if period.end == period.start:
        return float(since <= period.start < until)
    return max(0, min(period.end, until) - max(period.start, since)) / (period.end - period.start)


def _names(period: Period, by: str) -> list[str]:
    if by.startswith(LABEL_PREFIX):
        return label_values(period.names("labels"), by.removeprefix(LABEL_PREFIX))
    if by == "workload":
        spaces = period.names("namespace")
        names = list(map("/".join, zip(spaces, period.names("workload"), strict=True)))
        if OTHER not in spaces:
            return names
        return [OTHER if space == OTHER else n for space, n in zip(spaces, names, strict=True)]
    names = period.names(by)
    return [name or NONE for name in names] if by == "queue" else names


def _sums(named: Iterable[tuple[Period, float, Iterable[_N]]]) -> dict[_N, CardTime]:
    sums: dict[_N, CardTime] = {}
    for period, part, names in named:
        scale = part / _MS
        for name, granted, busy in zip(names, period.granted, period.busy, strict=True):
            known = sums.get(name)
            if known is None:
                sums[name] = CardTime(granted * scale, busy * scale)
            else:
                known.granted += granted * scale
                known.busy += busy * scale
    return sums
