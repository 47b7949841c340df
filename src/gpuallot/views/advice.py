"""What `suggest` says of a workload, and which workloads waste the most."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Final

from msgspec import Struct
from msgspec.structs import asdict

from gpuallot.accounting.peaks import Peak, peaks_of
from gpuallot.accounting.workloads import workload_of_pod
from gpuallot.model.pod import Pod
from gpuallot.model.tally import ContainerTally, PodTally
from gpuallot.model.usage import CARD
from gpuallot.views.pod_rows import PodRow
from gpuallot.views.sizing import ENOUGH_SECONDS, Sizing, size
from gpuallot.views.state import ClusterState

_MOST_WASTEFUL: Final = 100
# A workload within this part of its right size, and within a card of it, is not called wasteful.
_SLACK: Final = 0.15

# A container's name, and what it is granted.
_Size = tuple[str, int, bool, int, int]


class Advice(Struct, frozen=True, rename="camel", kw_only=True):
    """The sizes that a workload should ask for. This is also the form of `suggest`'s JSON."""

    namespace: str
    workload: str
    # Those that hold cards now, and what they hold, in cards.
    pods: int
    granted: float
    # What the limits would free of that. Negative where they take more.
    frees: float
    seen_seconds: int
    # False while too little has been seen to trust the limits.
    enough: bool
    # One for each size that a container has now; with no pods, for its last.
    containers: list[Sizing]
    gaps: list[str] = []


class WasteRow(Advice, frozen=True, kw_only=True):
    """A workload that holds more than it uses."""

    # In cards. None where it has no readings.
    busy: float | None
    # What its idle pods hold, or what its limits would free, whichever is more.
    wasted: float
    # Of its pod that worked last.
    idle_seconds: int | None
    # Whether all of its pods are.
    idle: bool


def advise(
    *,
    namespace: str,
    workload: str,
    pods: Iterable[Pod],
    tallies: Mapping[str, PodTally],
    peaks: Iterable[Peak],
) -> Advice:
    """Size a workload's containers, from its pods' tallies by UID and from its stored peaks."""
    seen = [(pod, tallies[pod.uid]) for pod in pods if pod.uid in tallies]
    running = [(pod, tally) for pod, tally in seen if not tally.ended]
    staying = [tally for pod, tally in running if not pod.metadata.deletion_timestamp]
    # The stored peaks have these pods too, but may be a minute behind.
    every = [*peaks, *peaks_of(tally for _, tally in seen)]
    present = {_size_of(*each) for tally in staying for each in tally.containers.items()}
    sizings = _sizings(every, present)
    seconds = max((each.seen_seconds for each in sizings.values()), default=0)
    has_figures = all(each.limits or each.peak_mib for each in sizings.values())
    return Advice(
        namespace=namespace,
        workload=workload,
        pods=len(running),
        granted=round(sum(_held(tally) for _, tally in running), 3),
        frees=round(sum(_freed(pod, tally, sizings) for pod, tally in running), 3),
        seen_seconds=seconds // max(1, len(running)),
        # A hundred replicas that have run for a minute have shown only that minute.
        enough=has_figures and seconds >= ENOUGH_SECONDS * max(1, len(running)),
        containers=list(sizings.values()),
    )


def _size_of(container: str, tally: ContainerTally) -> _Size:
    memory = 0 if tally.whole else tally.granted_mib
    return container, tally.cards, tally.whole, memory, tally.granted_compute


def _sizings(peaks: Sequence[Peak], present: set[_Size]) -> dict[_Size, Sizing]:
    by_container = defaultdict(list)
    for peak in sorted(peaks, key=lambda peak: peak.last_seen):
        by_container[peak.container].append(peak.tally)
    # A container that the pods no longer have needs no size.
    wanted = present or {_size_of(name, tallies[-1]) for name, tallies in by_container.items()}
    sizings = {}
    for key in sorted(wanted):
        name = key[0]
        tallies = by_container[name]
        alike = (tally for tally in tallies if _size_of(name, tally) == key)
        fullest = max(alike, key=lambda tally: (tally.refusals, sum(tally.compute_seconds)))
        sizings[key] = size(name, fullest, tallies)
    return sizings


def _held(tally: PodTally) -> float:
    return sum(tally.held.values()) / CARD


def _freed(pod: Pod, tally: PodTally, sizings: Mapping[_Size, Sizing]) -> float:
    """A pod is charged its peak, and its init containers run in turn."""
    own = {name: sizings.get(_size_of(name, each)) for name, each in tally.containers.items()}
    stages = [[each for name in stage if (each := own.get(name))] for stage in pod.stages()]
    before = max((sum(each.granted_cards for each in stage) for stage in stages), default=0)
    after = max((sum(each.suggested_cards for each in stage) for stage in stages), default=0)
    return min(before - after, _held(tally))


def waste_rows(cluster: ClusterState, rows: Iterable[PodRow]) -> list[WasteRow]:
    """The workloads of these rows of `top` that waste the most, the largest waste first."""
    pods = {pod.full_name: pod for pod in cluster.pods}
    by_workload: defaultdict[tuple[str, str], list[tuple[Pod, PodRow]]] = defaultdict(list)
    for row in rows:
        pod = pods.get(f"{row.namespace}/{row.name}")
        if pod and row.state == "granted":
            by_workload[row.namespace, workload_of_pod(pod)].append((pod, row))
    peaks = defaultdict(list)
    for peak in cluster.peaks:
        peaks[peak.namespace, peak.workload].append(peak)
    found = []
    for (namespace, workload), own in by_workload.items():
        advice = advise(
            namespace=namespace,
            workload=workload,
            pods={pod.uid: pod for pod, _ in own}.values(),
            tallies=cluster.tallies,
            peaks=peaks[namespace, workload],
        )
        found.append(_waste(advice, [row for _, row in own]))
    found.sort(key=lambda row: (-row.wasted, row.namespace, row.workload))
    notable = (row for row in found if row.wasted > min(1, row.granted * _SLACK))
    return list(islice(notable, _MOST_WASTEFUL))


def _waste(advice: Advice, rows: Sequence[PodRow]) -> WasteRow:
    percents = [row.compute.used for row in rows if row.compute.used is not None]
    idle = [row.idle_seconds for row in rows if row.idle_seconds is not None]
    return WasteRow(
        **asdict(advice),
        busy=sum(percents) / 100 if percents else None,
        wasted=round(max(advice.frees, sum(row.fraction for row in rows if row.idle)), 3),
        idle_seconds=min(idle) if len(idle) == len(rows) else None,
        idle=all(row.idle for row in rows),
    )
