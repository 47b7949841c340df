"""The figures of `usage`: card-hours granted and busy, and what they cost."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from operator import attrgetter
from typing import Final, NamedTuple

from msgspec import UNSET, Struct, UnsetType

from gpuallot.accounting.query import LABEL_PREFIX, Accounts, CardTime
from gpuallot.files.text import InputError
from gpuallot.model.objects import LABEL_KEY
from gpuallot.model.text import quoted
from gpuallot.views.prices import Price, price_of
from gpuallot.views.times import age_text, moment_text, read_moment

_GROUPINGS: Final = ("namespace", "queue", "workload", "model")
_HOUR: Final = 3600
_DEFAULT_SECONDS: Final = 7 * 24 * _HOUR
# A minute of a small share still has three digits.
_STEPS_AN_HOUR: Final = 10**7
_GRANTED: Final = attrgetter("granted")
_BUSY: Final = attrgetter("busy")
_OVER_CAPACITY: Final = (
    "More was granted than the cards had. A share counts as the larger of its memory and its "
    "compute, so the shares of one card can add up to over 1, as they can with overcommit."
)


class Query(NamedTuple):
    """What `usage` is asked. Times are seconds since 1970."""

    since: float
    until: float
    by: str
    prices: Sequence[Price] = ()
    # Past so many, the smaller rows are summed into one.
    most_rows: int | None = None


class _Bill(Struct, gc=False):
    """What one name's granted time comes to."""

    # In seconds times the price of an hour. None while no model with a price was used.
    cost: float | None = None
    unpriced_seconds: float = 0


class UsageRow(Struct, frozen=True):
    """One name's time on cards. A share counts as its part of a card."""

    name: str
    granted_card_hours: float
    busy_card_hours: float
    # Only with prices. The cost is of the granted hours whose model has one; None if none has.
    cost: float | UnsetType | None = UNSET
    unpriced_card_hours: float | UnsetType = UNSET


class UsageReport(Struct, frozen=True, kw_only=True):
    """The answer of `usage`. This is also the form of its JSON."""

    by: str
    since: str
    until: str
    # Set where it covers only that one.
    namespace: str | None
    # The most granted come first.
    rows: list[UsageRow]
    total: UsageRow
    # The time of all cards, and the part of it that was granted to nobody. None for one namespace.
    capacity_card_hours: float | None
    free_card_hours: float | None
    # What a reader must know to trust the figures.
    notes: list[str]


def read_grouping(by: str) -> str:
    """The word after `--by`, checked. Raises InputError."""
    key = by.removeprefix(LABEL_PREFIX)
    if by in _GROUPINGS or (key != by and LABEL_KEY.fullmatch(key)):
        return by
    if key != by:
        raise InputError(f"--by: {quoted(key)} can't be a label's key; write as in label:team")
    raise InputError(f"--by: {quoted(by)} is not {', '.join(_GROUPINGS)} or {LABEL_PREFIX}KEY")


def read_span(since: str | None, until: str | None, *, now: float) -> tuple[float, float]:
    """The moments of `--since` and `--until`, which is never after `now`. Raises InputError."""
    end = now if until is None else min(now, read_moment(until, "--until", now=now))
    if since is None:
        return max(0.0, end - _DEFAULT_SECONDS), end
    start = read_moment(since, "--since", now=now)
    if start >= end:
        limit = "now" if end == now else "--until"
        raise InputError(
            f"--since is {moment_text(start)}, which is not before {limit}, {moment_text(end)}"
        )
    return start, end


def usage(accounts: Accounts, query: Query) -> UsageReport:
    """Sum the accounts. Raises InputError for prices that contradict each other."""
    if query.prices:
        times, bills, prices = _bills(accounts, query)
    else:
        times, bills, prices = accounts.totals(query.by, query.since, query.until), None, {}
    listed = _largest(times, query.most_rows)
    total = _sum("total", times, bills)
    granted = sum(map(_GRANTED, times.values()))
    rows = [_row(name, times.pop(name), bills[name] if bills else None) for name in listed]
    if len(listed) == query.most_rows and times:
        rows.append(_sum(f"({len(times)} more)", times, bills))
    capacity = accounts.capacity(query.since, query.until)
    seconds = None if capacity is None else sum(capacity.values())
    notes = [*accounts.gaps, *_of_span(accounts, query), *_of_prices(prices, query.prices)]
    # A full cluster's sums differ by their rounding.
    if seconds is not None and granted > seconds * 1.001:
        notes.append(_OVER_CAPACITY)
    return UsageReport(
        by=query.by,
        since=moment_text(query.since),
        until=moment_text(min(query.until, accounts.now)),
        namespace=accounts.namespace,
        rows=rows,
        total=total,
        capacity_card_hours=None if seconds is None else _hours(seconds),
        free_card_hours=None if seconds is None else _hours(seconds - granted),
        notes=notes,
    )


def _hours(seconds: float) -> float:
    # Rounding to places goes through text, which tells with a quarter's workloads.
    return round(seconds / _HOUR * _STEPS_AN_HOUR) / _STEPS_AN_HOUR


def _bills(
    accounts: Accounts, query: Query
) -> tuple[dict[str, CardTime], dict[str, _Bill], dict[str, Price | None]]:
    """Each name's time and bill, and each model's price."""
    times: dict[str, CardTime] = {}
    bills: defaultdict[str, _Bill] = defaultdict(_Bill)
    prices: dict[str, Price | None] = {}
    for (name, model), time in accounts.totals_by_model(query.by, query.since, query.until).items():
        bill, other = bills[name], times.get(name)
        times[name] = (
            CardTime(other.granted + time.granted, other.busy + time.busy) if other else time
        )
        if not (time.granted or time.busy):
            continue
        if model not in prices:
            prices[model] = price_of(model, query.prices)
        if price := prices[model]:
            bill.cost = (bill.cost or 0) + time.granted * price.per_hour
        else:
            bill.unpriced_seconds += time.granted
    return times, bills, dict(sorted(prices.items()))


def _row(name: str, time: CardTime, bill: _Bill | None) -> UsageRow:
    granted, busy = _hours(time.granted), _hours(time.busy)
    if bill is None:
        return UsageRow(name, granted, busy)
    cost = None if bill.cost is None else _hours(bill.cost)
    return UsageRow(name, granted, busy, cost, _hours(bill.unpriced_seconds))


def _sum(name: str, times: Mapping[str, CardTime], bills: Mapping[str, _Bill] | None) -> UsageRow:
    """One row for all these names."""
    time = CardTime(sum(map(_GRANTED, times.values())), sum(map(_BUSY, times.values())))
    if bills is None:
        return _row(name, time, None)
    costs = [cost for each in times if (cost := bills[each].cost) is not None]
    unpriced = sum(bills[each].unpriced_seconds for each in times)
    return _row(name, time, _Bill(sum(costs) if costs or not unpriced else None, unpriced))


def _largest(times: Mapping[str, CardTime], most: int | None) -> list[str]:
    """So many names that have any time, the most granted first."""
    least = nlargest(most, map(_GRANTED, times.values()))[-1] if most and times else 0
    ranks = [
        (-time.granted, name)
        for name, time in times.items()
        if time.granted >= least and (time.granted or time.busy)
    ]
    return [name for _, name in sorted(ranks)[:most]]


def _of_span(accounts: Accounts, query: Query) -> Iterator[str]:
    if accounts.began is not None and accounts.began > query.since:
        yield f"The accounts begin at {moment_text(accounts.began)}."
    for period in accounts.periods:
        length = period.end - period.start
        for moment in (query.since, query.until):
            # Only a period that is long beside the span can move the figures much.
            if period.start < moment < period.end and length > (query.until - query.since) / 50:
                yield (
                    f"{moment_text(moment)} is within {age_text(length)} that are stored as one "
                    "sum, which counts in proportion."
                )


def _of_prices(used: Mapping[str, Price | None], given: Sequence[Price]) -> Iterator[str]:
    has_named = any(price.spelling for price in given)
    for model, price in used.items():
        if price is None:
            yield f"The model {quoted(model)} has no price, so its hours are in no cost."
        # Its own price may be there, and misspelt.
        elif has_named and not price.spelling:
            yield f"The model {quoted(model)} is charged the price for all others."
