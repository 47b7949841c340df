"""The pods of `top`: those that have cards, wait for them, or use them with no grant."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, TypeAlias

from msgspec.structs import replace

from gpuallot.dialects import demand_or_none
from gpuallot.model.grant import GrantedCard
from gpuallot.model.pod import Pod
from gpuallot.model.report import CardUse, ContainerUse
from gpuallot.model.text import counted
from gpuallot.model.usage import in_cards
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.census import is_gated
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.views.amounts import Amounts, Row, amounts_used, known_sum
from gpuallot.views.state import ClusterState, is_idle, ledgers_of
from gpuallot.views.times import age_text

_Uses: TypeAlias = list[tuple[str, ContainerUse]]


class PodRow(Row, frozen=True):
    """A pod that has cards, waits for them, or uses them with no grant."""

    namespace: str
    name: str
    state: Literal["granted", "waits", "ungranted"]
    node: str | None = None
    cards: list[str] = []
    indices: list[int] = []
    gang: str | None = None
    queue: str | None = None
    # The cards that it holds, with a share as its part of one.
    fraction: float = 0
    # Since its last work on a card. 0 while it works, and None where that isn't known.
    idle_seconds: int | None = None
    idle: bool = False
    background: bool = False
    # What it holds of each card, all its containers together.
    parts: list[GrantedCard] = []


def pod_rows(
    cluster: ClusterState, cache: Cache, uses: dict[tuple[str, str], CardUse]
) -> Iterator[PodRow]:
    """`uses` are the agents' readings, by node and card."""
    by_pod: defaultdict[tuple[str, str, str], _Uses] = defaultdict(list)
    for (node, uuid), card in uses.items():
        for use in card.containers:
            by_pod[node, use.namespace, use.pod].append((uuid, use))
    indices = {
        (node, card.uuid): index
        for node, ledger in ledgers_of(cache, cache.nodes()).items()
        for index, card in enumerate(ledger.node.cards)
    }
    for tenant in cache.tenants():
        if tenant.holding:
            own = by_pod.pop((tenant.node, tenant.pod.namespace, tenant.pod.name), [])
            yield _with_tally(_granted(tenant, own, uses, indices), tenant, cache, cluster)
    yield from _by_claims(cluster, cache, by_pod, uses, indices)
    staying = cluster.plain_pods | {pod.full_name for pod in cluster.pods if _stays(pod)}
    foreign = {c.uuid for n in cluster.gpu_nodes or () for c in n.spec.cards if c.foreign_mib}
    for (node, namespace, name), own in by_pod.items():
        # A report can catch a pod as it ends, with its grant gone and its last reading not. What
        # outlasts its pod soon shows on the card too.
        stray = [
            (uuid, use)
            for uuid, use in own
            if use.ungranted and (f"{namespace}/{name}" in staying or uuid in foreign)
        ]
        if stray:
            cards = list(dict.fromkeys(uuid for uuid, _ in stray))
            yield PodRow(
                namespace,
                name,
                "ungranted",
                node,
                cards,
                [indices[node, uuid] for uuid in cards if (node, uuid) in indices],
                memory=Amounts(0, 0, known_sum(use.memory_mib for _, use in stray)),
                compute=Amounts(0, 0, known_sum(use.compute for _, use in stray)),
                note="uses cards with no grant",
            )
    for pod in cluster.pods:
        if not (pod.spec.node_name and pod.grant_text is not None):
            yield from _waiting(pod, cluster.age_of(pod))


def _stays(pod: Pod) -> bool:
    """On its node. A waiting pod may only have the name of one that has ended."""
    return bool(pod.spec.node_name) and not pod.metadata.deletion_timestamp


def _by_claims(
    cluster: ClusterState,
    cache: Cache,
    by_pod: dict[tuple[str, str, str], _Uses],
    uses: dict[tuple[str, str], CardUse],
    indices: dict[tuple[str, str], int],
) -> Iterator[PodRow]:
    """A row for each claim of each pod."""
    pods = {pod.uid: pod for pod in cluster.pods}
    for node in cache.nodes():
        for claim, holding in cache.claimed.on(node):
            for pod in filter(None, (pods.get(user.uid) for user in claim.status.reserved_for)):
                used = by_pod.get((node, pod.namespace, pod.name), [])
                own = [(uuid, use) for uuid, use in used if uuid in holding.charges]
                tenant = PodInfo(pod, node, holding)
                row = _with_tally(_granted(tenant, own, uses, indices), tenant, cache, cluster)
                yield replace(row, note=row.note or f"by claim {claim.name}")


def _granted(
    tenant: PodInfo,
    own: _Uses,
    uses: dict[tuple[str, str], CardUse],
    indices: dict[tuple[str, str], int],
) -> PodRow:
    pod, node, holding = tenant.pod, tenant.node, tenant.holding
    assert holding
    total, cards = holding.total(), list(holding.charges)
    reported = [uses[node, uuid] for uuid in cards if (node, uuid) in uses]
    memory, compute = amounts_used([use for _, use in own], reported)
    note = holding.unknown or ("has not started" if pod.status.phase == "Pending" else None)
    stray = {uuid for uuid, use in own if use.ungranted}
    if pod.metadata.deletion_timestamp:
        note = "terminating"
    elif stray and not note:
        note = f"uses {counted(len(stray), 'card')} with no grant"
    return PodRow(
        pod.namespace,
        pod.name,
        "granted",
        node,
        cards,
        sorted(indices[node, uuid] for uuid in cards if (node, uuid) in indices),
        memory=Amounts(total.memory_mib, total.memory_mib, memory),
        compute=Amounts(total.compute or 100 * len(cards), total.compute, compute),
        note=note,
        parts=[
            GrantedCard(uuid, charge.memory_mib, charge.compute, whole=charge.whole)
            for uuid, charge in holding.charges.items()
        ],
    )


def _with_tally(row: PodRow, tenant: PodInfo, cache: Cache, cluster: ClusterState) -> PodRow:
    tally = cluster.tallies.get(tenant.pod.uid)
    held = cache.usage_of(tenant).total
    # Without the GPUNodes, only the node can say how much of a card a grant is.
    if tally and cache.spec(tenant.node) is None:
        held = sum(tally.held.values())
    idle_seconds = cluster.idle_seconds(tenant.pod)
    # A namespace's record leaves out the cards on which it uses nothing.
    if idle_seconds is not None and row.memory.used is None and row.compute.used is None:
        row = replace(row, memory=replace(row.memory, used=0), compute=replace(row.compute, used=0))
    return replace(
        row,
        fraction=in_cards(held),
        idle_seconds=idle_seconds,
        idle=is_idle(idle_seconds),
        background=tenant.is_background,
    )


def _waiting(pod: Pod, seconds: float) -> Iterator[PodRow]:
    if demand := demand_or_none(pod):
        wanted = " + ".join(map(str, demand.containers.values()))
        nothing = Amounts(0, 0, None)
        yield PodRow(
            pod.namespace,
            pod.name,
            "waits",
            pod.spec.node_name or None,
            memory=nothing,
            compute=nothing,
            note=f"{'gated' if is_gated(pod) else 'waits'} {age_text(seconds)} for {wanted}",
        )
