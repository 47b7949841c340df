"""The figures of `top`: what is granted against what is used, from the cluster down to a pod."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Literal, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from gpuallot.dialects import demand_or_none
from gpuallot.model.accounts import granted_of
from gpuallot.model.cards import Card
from gpuallot.model.grant import GrantedCard, UnreadableGrantError, read_grant
from gpuallot.model.ledger import Ledger
from gpuallot.model.pod import Pod
from gpuallot.model.queue import UNLISTED
from gpuallot.model.report import CardUse, ContainerUse
from gpuallot.model.text import counted
from gpuallot.model.topology import Mig
from gpuallot.model.usage import in_cards
from gpuallot.placement.hosts import out_of_service
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.census import State, is_gated, state_of
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.jobs import Jobs
from gpuallot.views.gangs import GangRow, gang_row
from gpuallot.views.queue_row import QueueRow
from gpuallot.views.queues import queue_rows, with_ancestors
from gpuallot.views.quotas import QuotaRow, rows_of
from gpuallot.views.state import ClusterState, is_idle, ledgers_of
from gpuallot.views.times import age_text

_Uses: TypeAlias = list[tuple[str, ContainerUse]]


class Amounts(Struct, frozen=True):
    """How much there is of memory or compute, how much is granted, and how much is used.

    None is not known. Compute is in percent of one card, so eight cards have 800.
    """

    total: int
    granted: int | None
    used: int | None


class Row(Struct, frozen=True, rename="camel", kw_only=True):
    """What every row of `top` has."""

    memory: Amounts = field(name="memoryMiB")
    compute: Amounts
    note: str | None = None


class CardRow(Row, frozen=True):
    """One card."""

    node: str
    index: int
    uuid: str
    model: str
    # None where other namespaces' pods may not be read.
    state: State | None
    shares: int | None
    mig: Mig | None = None


class GroupRow(Row, frozen=True):
    """A node, a model or the whole cluster."""

    name: str
    cards: int
    states: dict[State, int]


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


class NamespaceRow(Struct, frozen=True):
    """One namespace's pods, and what they hold, in cards."""

    name: str
    pods: int
    waiting: int
    granted: float
    # None where none of its pods has a reading.
    busy: float | None
    # Held by pods that are idle.
    idle: float


class Top(Struct, frozen=True):
    """All the rows of `top`. This is also the form of its JSON."""

    cluster: GroupRow
    models: list[GroupRow]
    nodes: list[GroupRow]
    cards: list[CardRow]
    pods: list[PodRow]
    quotas: list[QuotaRow]
    gangs: list[GangRow]
    queues: list[QueueRow]
    gaps: list[str]
    namespaces: list[NamespaceRow] = []


def top(cluster: ClusterState, namespace: str | None, node: str | None) -> Top:
    """Work out every row.

    `namespace` narrows the pods, quotas, gangs and queues. `node`, a pattern, narrows all but the
    quotas and queues.
    """
    cache = cluster.cache()
    shown = [name for name in sorted(cache.nodes()) if fnmatchcase(name, node or "*")]
    ledgers = ledgers_of(cache, shown)
    uses = {
        (report.name, use.uuid): use
        for report in cluster.live_reports
        if fnmatchcase(report.name, node or "*")
        for use in report.spec.cards
    }
    away = {host.name: out_of_service(host) for host in cluster.nodes or ()}
    nodes, cards, by_model = [], [], defaultdict(list)
    for name, ledger in ledgers.items():
        rows = [
            _card(name, index, ledger, uses.get((name, card.uuid)), known=cluster.all_pods)
            for index, card in enumerate(ledger.node.cards)
        ]
        if state := away.get(name):
            rows = [_taken_away(row, state) for row in rows]
        cards += rows
        nodes.append(_group(name, rows, _node_note(ledger, rows, state)))
    for row in cards:
        by_model[row.model].append(row)
    jobs = cluster.jobs(cache)
    by_name = {pod.full_name: pod for pod in cluster.pods}
    pods = [
        _with_job(row, by_name.get(f"{row.namespace}/{row.name}"), cache, jobs)
        for row in _pods(cluster, cache, uses)
        if namespace in (None, row.namespace) and (not node or fnmatchcase(row.node or "", node))
    ]
    pods.sort(key=lambda row: (row.namespace, row.name))
    models = [_group(model, rows) for model, rows in sorted(by_model.items())]
    quotas = [
        row
        for account in cache.all_accounts()
        for row in rows_of(account, known=cluster.all_pods or not cluster.all_quotas)
        if namespace in (None, row.namespace)
    ]
    quotas.sort(key=lambda row: (row.namespace, row.name, row.key))
    gangs = [
        row
        for row in (gang_row(job, cache, cluster) for job in jobs.gangs())
        if namespace in (None, row.namespace)
        and (not node or any(fnmatchcase(name, node) for name in row.nodes))
    ]
    gangs.sort(key=lambda row: (row.namespace, row.name))
    queues = queue_rows(cluster, cache)
    if namespace:
        own = {row.name for row in queues if namespace in row.namespaces}
        queues = with_ancestors(queues, own or {UNLISTED})
    return Top(
        cluster=_group("all", cards),
        models=models,
        nodes=nodes,
        cards=cards,
        pods=pods,
        quotas=quotas,
        gangs=gangs,
        queues=queues,
        gaps=cluster.gaps,
        namespaces=_namespaces(pods),
    )


def _namespaces(pods: Sequence[PodRow]) -> list[NamespaceRow]:
    """`pods` are in the order of their namespaces."""
    rows = []
    for name, group in groupby(pods, key=lambda row: row.namespace):
        own = list(group)
        waiting = sum(row.state == "waits" for row in own)
        percent = _known_sum(row.compute.used for row in own)
        rows.append(
            NamespaceRow(
                name=name,
                pods=len({row.name for row in own}) - waiting,
                waiting=waiting,
                granted=round(sum(row.fraction for row in own), 3),
                busy=None if percent is None else percent / 100,
                idle=round(sum(row.fraction for row in own if row.idle), 3),
            )
        )
    return rows


def _with_job(row: PodRow, pod: Pod | None, cache: Cache, jobs: Jobs) -> PodRow:
    if pod is None:
        return row
    job = jobs.job_of(pod.uid)
    note = f"{row.note}, in gang {job.name}" if job and row.state == "waits" else row.note
    return replace(row, gang=job.name if job else None, queue=cache.queue_of(pod), note=note)


def _taken_away(card: CardRow, node_state: str) -> CardRow:
    """No card of such a node is free, whatever is granted of it."""
    if card.state is State.UNHEALTHY:
        return card
    return replace(card, state=State.CORDONED if node_state == "cordoned" else State.CLOSED)


def _card(node: str, index: int, ledger: Ledger, use: CardUse | None, *, known: bool) -> CardRow:
    card = ledger.node.cards[index]
    used, state = ledger.use_of(card), state_of(card, ledger)
    memory, compute = granted_of(card, used) if known else (None, None)
    return CardRow(
        node,
        index,
        card.uuid,
        card.model,
        state if known or not state.takes_pods else None,
        used.shares if known else None,
        memory=Amounts(card.memory_mib, memory, use.memory_mib if use else None),
        compute=Amounts(100, compute, use.compute if use else None),
        note=_card_note(card),
        mig=card.mig,
    )


def _card_note(card: Card) -> str | None:
    notes = []
    if not card.healthy:
        needs = f" (needs {card.recovery})" if card.recovery else ""
        notes.append(f"unhealthy{needs}" + (f": {card.fault}" if card.fault else ""))
    if card.cordon is not None:
        notes.append(f"cordoned: {card.cordon}" if card.cordon else "cordoned")
    if card.foreign_mib:
        notes.append(f"{card.foreign_mib} MiB held with no grant")
    if card.unified:
        notes.append("its memory is the host's")
    return "; ".join(notes) or None


def _node_note(ledger: Ledger, cards: Sequence[CardRow], state: str | None) -> str | None:
    notes = [f"card {card.index}: {card.note}" for card in cards if card.note]
    if closed := ledger.node.closed or ledger.blocked:
        notes = [f"closed: {closed}"]
    if state:
        notes.insert(0, f"the node is {state}")
    return "; ".join(notes) or None


def _group(name: str, cards: Sequence[CardRow], note: str | None = None) -> GroupRow:
    return GroupRow(
        name,
        len(cards),
        dict(Counter(card.state for card in cards if card.state)),
        memory=_added([card.memory for card in cards]),
        compute=_added([card.compute for card in cards]),
        note=note,
    )


def _added(parts: Sequence[Amounts]) -> Amounts:
    return Amounts(
        sum(part.total for part in parts),
        _known_sum(part.granted for part in parts),
        _known_sum(part.used for part in parts),
    )


def _known_sum(figures: Iterable[int | None]) -> int | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None


def _pods(
    cluster: ClusterState, cache: Cache, uses: dict[tuple[str, str], CardUse]
) -> Iterator[PodRow]:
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
                memory=Amounts(0, 0, _known_sum(use.memory_mib for _, use in stray)),
                compute=Amounts(0, 0, _known_sum(use.compute for _, use in stray)),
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
        background=_is_background(tenant.pod),
    )


def _is_background(pod: Pod) -> bool:
    try:
        return pod.grant_text is not None and read_grant(pod.grant_text).is_background
    except UnreadableGrantError:
        return False


def amounts_used(
    own: Sequence[ContainerUse], cards: Sequence[CardUse]
) -> tuple[int | None, int | None]:
    """MiB and percent. A container that uses nothing is left out of its card's report."""
    if own:
        return _known_sum(use.memory_mib for use in own), _known_sum(use.compute for use in own)
    measures_compute = any(card.compute is not None for card in cards)
    return 0 if cards else None, 0 if measures_compute else None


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
