"""A period's account: a row for each kind of use, in bounded space however many kinds there are.

Times on cards are whole milliseconds, so that no merge loses or gains any.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Final, NamedTuple

from msgspec import Meta

from gpuallot.accounting.packing import MAX_BYTES, pack, unpack
from gpuallot.model.objects import Value

# The name of a row with no queue or label, and of the rows that were too small to keep apart.
NONE: Final = "(none)"
OTHER: Final = "(other)"
MAX_ROWS: Final = 6000
# One pod's labels can be larger than a whole period may be.
_MAX_LABEL_CHARACTERS: Final = 4000


class Key(NamedTuple):
    """All that tells one row from another."""

    namespace: str
    queue: str
    workload: str
    model: str
    # As `label_text` writes them, or OTHER.
    labels: str


_COLUMNS: Final = len(Key._fields) + 2
# Milliseconds granted and busy.
Rows = dict[Key, tuple[int, int]]


class Period(Value, frozen=True):
    """The time on cards between two moments.

    Each column of its rows stays packed until it is asked for, since a question needs few of them.
    """

    start: float
    end: float
    # By model, the time of all cards. Empty in a namespace's copy.
    capacity: dict[str, int]
    size: int
    # One for each field of a Key, and then the times granted and busy.
    columns: Annotated[tuple[bytes, ...], Meta(min_length=_COLUMNS, max_length=_COLUMNS)]

    def names(self, field: str) -> list[str]:
        """Each row's value of this field of its key."""
        return unpack(self.columns[Key._fields.index(field)], list[str])

    @property
    def granted(self) -> list[int]:
        return unpack(self.columns[-2], list[int])

    @property
    def busy(self) -> list[int]:
        return unpack(self.columns[-1], list[int])

    def rows(self) -> Iterator[tuple[Key, tuple[int, int]]]:
        keys = map(Key, *map(self.names, Key._fields))
        return zip(keys, zip(self.granted, self.busy, strict=True), strict=True)

    def with_rows(self, rows: Rows) -> "Period":
        return period_of(rows, start=self.start, end=self.end, capacity=self.capacity)


def label_text(labels: Mapping[str, str]) -> str:
    """Labels as one string. Kubernetes allows neither `,` nor `=` in them."""
    text = "".join([f",{key}={value}" for key, value in sorted(labels.items())])
    return text if len(text) <= _MAX_LABEL_CHARACTERS else OTHER


def label_values(texts: Iterable[str], key: str) -> list[str]:
    """The names of the rows with these labels, when use is told by this one."""
    mark = f",{key}="
    return [
        text.partition(mark)[2].partition(",")[0] or (OTHER if text == OTHER else NONE)
        for text in texts
    ]


def add(rows: Rows, key: Key, granted: int, busy: int) -> None:
    """Add time to a row."""
    before = rows.get(key)
    rows[key] = (before[0] + granted, before[1] + busy) if before else (granted, busy)


def period_of(rows: Rows, *, start: float, end: float, capacity: Mapping[str, int]) -> Period:
    """The period that has these rows."""
    keys = sorted(rows)
    columns = zip(*((*key, *rows[key]) for key in keys), strict=True) if keys else [()] * _COLUMNS
    return Period(start, end, dict(capacity), len(keys), tuple(map(pack, columns)))


def merged(periods: Sequence[Period]) -> Period:
    """One period in place of several that follow each other."""
    rows: Rows = {}
    capacity: Counter[str] = Counter()
    for period in periods:
        capacity.update(period.capacity)
        for key, times in period.rows():
            add(rows, key, *times)
    return period_of(rows, start=periods[0].start, end=periods[-1].end, capacity=capacity)


def summary_of(period: Period) -> Period:
    """The same sums by namespace, queue and model, with no workloads or labels."""
    kinds = zip(*map(period.names, ("namespace", "queue", "model")), strict=True)
    granted, busy = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for kind, own_granted, own_busy in zip(kinds, period.granted, period.busy, strict=True):
        granted[kind] += own_granted
        busy[kind] += own_busy
    rows = {
        Key(namespace, queue, OTHER, model, OTHER): (ms, busy[namespace, queue, model])
        for (namespace, queue, model), ms in granted.items()
    }
    return period.with_rows(rows)


def by_namespace(period: Period) -> dict[str, Period]:
    """Each namespace's own rows, with nothing of the cluster's."""
    split = _split(dict(period.rows()))
    split.pop(OTHER, None)
    return {
        namespace: period_of(rows, start=period.start, end=period.end, capacity={})
        for namespace, rows in split.items()
    }


def packed(period: Period, *, max_rows: int = MAX_ROWS, max_bytes: int = MAX_BYTES) -> bytes:
    """The period as it is stored, with its smallest rows folded together until it fits."""
    if period.size > max_rows:
        period = period.with_rows(bounded(dict(period.rows()), max_rows))
    while len(data := pack(period)) > max_bytes and period.size > 1:
        rows, part = dict(period.rows()), 0.9 * max_bytes / len(data)
        fewer = _lighter(rows, part)
        if fewer == rows:
            fewer = bounded(rows, max(1, int(len(rows) * part)))
        period = period.with_rows(fewer)
    return data


def bounded(rows: Rows, max_rows: int = MAX_ROWS) -> Rows:
    """At most so many rows with the same sums. The smallest lose as few of their names as can be.

    Labels that vary within a workload go first, then the workload, then labels that vary within
    a namespace, then all labels. Only the namespaces with the most rows lose those. Namespace,
    queue and model, by which bills are split, go last.
    """
    if len(rows) <= max_rows:
        return rows
    ranked = sorted(rows.items(), key=lambda row: row[1], reverse=True)
    kept = max_rows * 3 // 4
    rest, room = dict(ranked[kept:]), max_rows - kept
    for_crowded: tuple[Callable[[Rows], Rows], ...] = (
        partial(_without_varied_labels, most_values=4),
        partial(_without, workload=OTHER),
        partial(_without_varied_labels, most_values=16),
        partial(_without_varied_labels, most_values=4),
        partial(_without_varied_labels, most_values=1),
        partial(_without, labels=OTHER),
    )
    for step in (
        *(partial(_in_crowded, step=each, room=room) for each in for_crowded),
        partial(_without, workload=OTHER, labels=OTHER),
        partial(_without, namespace=OTHER),
        partial(_without, queue=OTHER),
        partial(_without, model=OTHER),
    ):
        if len(rest) <= room:
            break
        rest = step(rest)
    return _summed([*ranked[:kept], *rest.items()])


def _in_crowded(rows: Rows, *, step: Callable[[Rows], Rows], room: int) -> Rows:
    """Take the step in the namespaces that have more than their part of `room` rows."""
    split = _split(rows).values()
    most = _fair_share([len(own) for own in split], room)
    return _summed(row for own in split for row in (step(own) if len(own) > most else own).items())


def _lighter(rows: Rows, part: float) -> Rows:
    """About that part of the bytes, at the cost of the namespaces that have the most.

    Tenants choose their labels, and one's must not push out the names in another's bill.
    """
    weighed = [(own, len(pack(list(own)))) for own in _split(rows).values()]
    sizes = [size for _, size in weighed]
    most = _fair_share(sizes, sum(sizes) * part)
    lighter: Rows = {}
    for own, size in weighed:
        # With fewer rows than this, folding could take a queue or a model.
        least = 4 * len({(key.queue, key.model) for key in own})
        if size <= most:
            lighter |= own
        elif len(own) > least:
            lighter |= bounded(own, max(least, int(len(own) * most / size)))
        else:
            lighter |= _without(own, workload=OTHER, labels=OTHER)
    return lighter


def _fair_share(amounts: Collection[int], room: float) -> float:
    """The bound to which the largest must be cut, so that all add up to `room`."""
    for number, amount in enumerate(sorted(amounts)):
        share = room / (len(amounts) - number)
        if amount > share:
            return share
        room -= amount
    return float("inf")


def _split(rows: Rows) -> dict[str, Rows]:
    split: defaultdict[str, Rows] = defaultdict(dict)
    for key, times in rows.items():
        split[key.namespace][key] = times
    return split


def _summed(entries: Iterable[tuple[Key, tuple[int, int]]]) -> Rows:
    rows: Rows = {}
    for key, times in entries:
        add(rows, key, *times)
    return rows


def _without(rows: Rows, **names: str) -> Rows:
    return _summed((key._replace(**names), times) for key, times in rows.items())


def _without_varied_labels(rows: Rows, *, most_values: int) -> Rows:
    """Put OTHER for each label that has more values than that among the rows of one workload."""
    labels = {
        key: dict(pair.partition("=")[::2] for pair in key.labels.split(",")[1:]) for key in rows
    }
    values: defaultdict[tuple[str, str, str], set[str]] = defaultdict(set)
    for key, own in labels.items():
        for label, value in own.items():
            values[key.namespace, key.workload, label].add(value)

    def plainer(key: Key) -> Key:
        own = labels[key]
        varied = [k for k in own if len(values[key.namespace, key.workload, k]) > most_values]
        if not varied:
            return key
        return key._replace(labels=label_text(own | dict.fromkeys(varied, OTHER)))

    return _summed((plainer(key), times) for key, times in rows.items())
