"""The accounts as counters: what this control has stored of them since it started."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Final

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from gpuallot.accounting.periods import Period

_BY_TEAM: Final = ["namespace", "queue", "model"]
# Namespaces come and go, and a series that has not moved for this long is dropped.
_KEPT_SECONDS: Final = 24 * 3600


class AccountCounters:
    """Sums the periods that have been stored."""

    def __init__(self) -> None:
        # In milliseconds, by the values of the series' labels.
        self._granted: Counter[tuple[str, ...]] = Counter()
        self._busy: Counter[tuple[str, ...]] = Counter()
        self._capacity: Counter[tuple[str, ...]] = Counter()
        self._moved_at: dict[tuple[str, ...], float] = {}

    def add(self, period: Period) -> None:
        teams = zip(*map(period.names, _BY_TEAM), strict=True)
        for team, granted, busy in zip(teams, period.granted, period.busy, strict=True):
            self._granted[team] += granted
            self._busy[team] += busy
            self._moved_at[team] = period.end
        for model, ms in period.capacity.items():
            self._capacity[model,] += ms
        for key in [k for k, at in self._moved_at.items() if at < period.end - _KEPT_SECONDS]:
            del self._granted[key], self._busy[key], self._moved_at[key]

    def collect(self) -> Iterator[Metric]:
        yield _family("granted", "Time on cards that was granted.", _BY_TEAM, self._granted)
        yield _family("busy", "Time for which pods kept cards busy.", _BY_TEAM, self._busy)
        yield _family("capacity", "Time of all GPUs, granted or free.", ["model"], self._capacity)


def _family(
    name: str, text: str, labels: list[str], counts: Mapping[tuple[str, ...], int]
) -> Metric:
    family = CounterMetricFamily(f"gpuallot_account_{name}_card_seconds", text, labels=labels)
    for values, ms in counts.items():
        family.add_metric(values, ms / 1000)
    return family
