"""All that the browser's page shows of the present, from the values that the commands compute."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from gpuallot.model.report import ContainerUse
from gpuallot.views.advice import WasteRow, waste_rows
from gpuallot.views.amounts import Amounts, amounts_used
from gpuallot.views.pod_rows import PodRow
from gpuallot.views.reading import Extra
from gpuallot.views.state import ClusterState
from gpuallot.views.top import Top, top
from gpuallot.views.waits import WaitRow, waiting_rows

# What an Overview needs a Reader to read.
EXTRAS: Final = (
    Extra.REPORTS,
    Extra.PEAKS,
    Extra.NODES,
    Extra.ALL_QUOTAS,
    Extra.EVERY_POD,
    Extra.WORDS,
    Extra.BUDGETS,
    Extra.NAMESPACES,
)


class ShareRow(Struct, frozen=True, rename="camel", kw_only=True):
    """What one pod has of one card."""

    uuid: str
    node: str
    namespace: str
    pod: str
    memory: Amounts = field(name="memoryMiB")
    compute: Amounts
    whole: bool
    background: bool
    idle_seconds: int | None
    idle: bool
    queue: str | None


class Overview(Struct, frozen=True):
    """A cluster at one moment."""

    top: Top
    shares: list[ShareRow]
    # Both are None in an outline.
    waiting: list[WaitRow] | None = None
    waste: list[WasteRow] | None = None


def outline(cluster: ClusterState, namespace: str | None) -> Overview:
    """What the map and the tables need, for one namespace's pods or for all."""
    figures = top(cluster, namespace, None)
    return Overview(figures, list(share_rows(cluster, figures.pods)))


def with_advice(outlined: Overview, cluster: ClusterState, namespace: str | None) -> Overview:
    """Add the reasons for waiting and the waste, which take three times as long as the rest."""
    waste = waste_rows(cluster, outlined.top.pods)
    return replace(outlined, waiting=waiting_rows(cluster, namespace), waste=waste)


def share_rows(cluster: ClusterState, rows: Sequence[PodRow]) -> Iterator[ShareRow]:
    """Split these rows of `top` by card."""
    cards = {(r.name, card.uuid): card for r in cluster.live_reports for card in r.spec.cards}
    uses: defaultdict[tuple[str, str, str, str], list[ContainerUse]] = defaultdict(list)
    for (node, uuid), card in cards.items():
        for use in card.containers:
            uses[node, uuid, use.namespace, use.pod].append(use)
    for row in rows:
        node = row.node or ""
        for part in row.parts:
            uuid = part.uuid
            reported = [cards[node, uuid]] if (node, uuid) in cards else []
            memory, compute = amounts_used(uses[node, uuid, row.namespace, row.name], reported)
            yield ShareRow(
                uuid=uuid,
                node=node,
                namespace=row.namespace,
                pod=row.name,
                memory=Amounts(part.memory_mib, part.memory_mib, memory),
                compute=Amounts(part.compute or 100, part.compute, compute),
                whole=part.whole,
                background=row.background,
                idle_seconds=row.idle_seconds,
                idle=row.idle,
                queue=row.queue,
            )
