"""What a namespace's tenants may read: all that concerns their pods, and nothing of anyone else."""

from collections import defaultdict
from typing import Final

from msgspec.structs import replace

from gpuallot.accounting.packing import check_version, pack, unpack
from gpuallot.accounting.peaks import Peak
from gpuallot.accounting.periods import Period, by_namespace, packed
from gpuallot.model.objects import Value
from gpuallot.model.report import CardUse, ContainerUse, GPUReportSpec
from gpuallot.model.stored_use import GPUUsage
from gpuallot.model.tally import PodTally
from gpuallot.model.usage import CARD

# The names of a namespace's two GPUUsages. The second has the periods that are over an hour old.
CURRENT: Final = "current"
HISTORY: Final = "history"
# A history has up to 140 periods, and the other up to 50.
_PERIOD_BYTES: Final = 4500
_PERIOD_ROWS: Final = 400
_USE_BYTES: Final = 400_000


class NamespaceUse(Value, frozen=True):
    """A namespace's pods as their agents last reported them, and its workloads' peaks."""

    namespace: str
    written_at: float
    # By node, the namespace's part of the GPUReport.
    reports: dict[str, GPUReportSpec] = {}
    peaks: tuple[Peak, ...] = ()
    # How many pods there was no room for.
    omitted_pods: int = 0


def split_report(report: GPUReportSpec) -> dict[str, GPUReportSpec]:
    """Each namespace's part. A card's totals are left out, since they tell of the neighbours."""
    pods: defaultdict[str, list[PodTally]] = defaultdict(list)
    for tally in report.pods:
        pods[tally.namespace].append(tally)
    cards: defaultdict[str, dict[str, list[ContainerUse]]] = defaultdict(dict)
    for card in report.cards:
        for use in card.containers:
            cards[use.namespace].setdefault(card.uuid, []).append(use)
    return {
        namespace: GPUReportSpec(
            written_at=report.written_at,
            cards=tuple(CardUse(uuid, containers=tuple(u)) for uuid, u in cards[namespace].items()),
            pods=tuple(pods[namespace]),
        )
        for namespace in pods.keys() | cards.keys()
        if namespace
    }


def as_of(tally: PodTally, now: float) -> PodTally:
    """A running pod's tally brought up to `now`, so that a copy is not stale when it is made."""
    # Its age is all that tells a tenant of a dead agent.
    if tally.is_stale(now):
        return tally
    more = (now - tally.counted_at) / CARD
    seconds = {
        model: replace(own, granted=round(own.granted + tally.held.get(model, 0) * more, 3))
        for model, own in tally.seconds.items()
    }
    return replace(tally, counted_at=now, seconds=seconds, idle_seconds=tally.idle_at(now))


def packed_copy(period: Period) -> bytes:
    """One namespace's period, as it is stored there."""
    return packed(period, max_rows=_PERIOD_ROWS, max_bytes=_PERIOD_BYTES)


def packed_copies(period: Period) -> dict[str, bytes]:
    """The cluster's period, as each namespace stores it."""
    return {namespace: packed_copy(own) for namespace, own in by_namespace(period).items()}


def packed_use(use: NamespaceUse) -> bytes:
    """As it is stored. Where that is too much, the oldest peaks and the last nodes are left out."""
    data = pack(use)
    while len(data) > _USE_BYTES:
        reports = list(use.reports.items())
        kept = len(reports) * 3 // 4
        use = replace(
            use,
            reports=dict(reports[:kept]),
            peaks=use.peaks[: len(use.peaks) * 3 // 4],
            omitted_pods=use.omitted_pods + sum(len(report.pods) for _, report in reports[kept:]),
        )
        data = pack(use)
    return data


def use_of(stored: GPUUsage) -> NamespaceUse:
    """Read the GPUUsage named CURRENT. Raises UnreadableError."""
    check_version(stored.spec.version)
    return unpack(stored.spec.use, NamespaceUse)


def periods_of(stored: GPUUsage) -> list[Period]:
    """Raises UnreadableError."""
    check_version(stored.spec.version)
    return [unpack(data, Period) for data in stored.spec.periods]
