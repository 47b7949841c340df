"""The namespaces' own records of use, which tenants may read where the GPUReports are closed."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from gpuallot.accounting.packing import UnreadableError
from gpuallot.accounting.tenants import NamespaceUse, use_of
from gpuallot.model.objects import Metadata
from gpuallot.model.report import CardUse, ContainerUse, GPUReport, GPUReportSpec
from gpuallot.model.stored_use import GPUUsage
from gpuallot.model.tally import REPORT_SECONDS
from gpuallot.model.text import counted

# A tenant can't see the agents' Leases, so only a report's age tells of a dead agent.
_STALE_SECONDS: Final = 2 * REPORT_SECONDS


class UseOpener:
    """Unpacks GPUUsages, each version of one only once."""

    def __init__(self) -> None:
        self._opened: dict[tuple[str, str], NamespaceUse | str] = {}

    def open_all(self, stored: Iterable[GPUUsage]) -> tuple[list[NamespaceUse], list[str]]:
        """Those that can be read, and what is missing."""
        versions = {(each.metadata.uid, each.metadata.resource_version): each for each in stored}
        self._opened = {key: self._opened.get(key) or _open(each) for key, each in versions.items()}
        uses = [each for each in self._opened.values() if isinstance(each, NamespaceUse)]
        return uses, [each for each in self._opened.values() if isinstance(each, str)]


def _open(stored: GPUUsage) -> NamespaceUse | str:
    try:
        return use_of(stored)
    except UnreadableError as error:
        return f"the GPUUsage of {stored.metadata.namespace} can't be read: {error}"


def reports_of(uses: Iterable[NamespaceUse], now: float) -> tuple[list[GPUReport], list[str]]:
    """The nodes' reports, as far as these namespaces have them, and what is missing."""
    by_node = defaultdict(list)
    gaps = []
    for use in uses:
        if use.omitted_pods:
            pods = counted(use.omitted_pods, "pod")
            gaps.append(f"the use of {pods} of {use.namespace}, which has too many to record")
        for node, part in use.reports.items():
            if any(now - tally.counted_at < _STALE_SECONDS for tally in part.pods):
                by_node[node].append(part)
    reports = [
        GPUReport(metadata=Metadata(node), spec=_joined(parts)) for node, parts in by_node.items()
    ]
    return reports, gaps


def _joined(parts: list[GPUReportSpec]) -> GPUReportSpec:
    containers: defaultdict[str, list[ContainerUse]] = defaultdict(list)
    for part in parts:
        for card in part.cards:
            containers[card.uuid] += card.containers
    return GPUReportSpec(
        cards=tuple(CardUse(uuid, containers=tuple(own)) for uuid, own in containers.items()),
        pods=tuple(tally for part in parts for tally in part.pods),
    )
