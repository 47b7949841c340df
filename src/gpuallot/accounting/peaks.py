"""The most that each workload's containers have used, which outlives their pods."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Final

from msgspec.structs import replace

from gpuallot.accounting.head import DAY
from gpuallot.accounting.workloads import workload_of
from gpuallot.model.objects import Value
from gpuallot.model.tally import ContainerTally, PodTally

_KEPT_SECONDS: Final = 30 * DAY
_MAX_PEAKS: Final = 10_000
# A container can write its own count, and a sum must fit the format's 64 bits.
_MAX_REFUSALS: Final = 2**53


class Peak(Value, frozen=True):
    """One container of a workload, over all the pods in which it had one size."""

    namespace: str
    workload: str
    container: str
    # The largest of the pods' peaks, and the sums of their refusals and seconds.
    tally: ContainerTally
    pods: int
    last_seen: float


def peaks_of(tallies: Iterable[PodTally], earlier: Iterable[Peak] = ()) -> tuple[Peak, ...]:
    """The peaks of these pods, joined with earlier ones. The last seen come first."""
    found = {_identity(peak): peak for peak in earlier}
    for pod in tallies:
        workload = workload_of(name=pod.name, labels=pod.labels, owner=pod.owner)
        for container, tally in pod.containers.items():
            peak = Peak(pod.namespace, workload, container, tally, 1, pod.counted_at)
            known = found.get(_identity(peak))
            found[_identity(peak)] = _joined(known, peak) if known else peak
    return tuple(sorted(found.values(), key=lambda peak: peak.last_seen, reverse=True))


def worth_keeping(peaks: Iterable[Peak], now: float) -> tuple[Peak, ...]:
    """Those of the last 30 days. Past the bound, the namespaces with most lose their oldest."""
    counts: dict[str, int] = {}
    ranked = []
    for peak in peaks:
        if peak.last_seen > now - _KEPT_SECONDS:
            counts[peak.namespace] = counts.get(peak.namespace, 0) + 1
            ranked.append((counts[peak.namespace], peak))
    ranked.sort(key=lambda entry: entry[0])
    return tuple(peak for _, peak in ranked[:_MAX_PEAKS])


def _identity(peak: Peak) -> tuple[object, ...]:
    tally = peak.tally
    size = tally.cards, tally.model, tally.granted_mib, tally.granted_compute, tally.whole
    return peak.namespace, peak.workload, peak.container, *size


def _joined(one: Peak, other: Peak) -> Peak:
    first, second = one.tally, other.tally
    measured = (each.peak_mib for each in (first, second) if each.peak_mib is not None)
    bins = zip_longest(first.compute_seconds, second.compute_seconds, fillvalue=0.0)
    tally = replace(
        first,
        peak_mib=max(measured, default=None),
        compute_seconds=tuple(round(a + b, 1) for a, b in bins),
        refusals=min(first.refusals + second.refusals, _MAX_REFUSALS),
        wanted_mib=max(first.wanted_mib, second.wanted_mib),
    )
    last_seen = max(one.last_seen, other.last_seen)
    return replace(one, tally=tally, pods=one.pods + other.pods, last_seen=last_seen)
