"""The figures of `top`: what is granted against what is used, from the cluster down to a pod."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from gpuallot.model.accounts import granted_of
from gpuallot.model.cards import Card
from gpuallot.model.ledger import Ledger
from gpuallot.model.pod import Pod
from gpuallot.model.queue import UNLISTED
from gpuallot.model.report import CardUse
from gpuallot.model.topology import Mig
from gpuallot.placement.hosts import out_of_service
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.census import State, state_of
from gpuallot.scheduling.jobs import Jobs
from gpuallot.views.amounts import Amounts, Row, added, known_sum
from gpuallot.views.gangs import GangRow, gang_row
from gpuallot.views.pod_rows import PodRow, pod_rows
from gpuallot.views.queue_row import QueueRow
from gpuallot.views.queues import queue_rows, with_ancestors
from gpuallot.views.quotas import QuotaRow, rows_of
from gpuallot.views.state import ClusterState, ledgers_of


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
        for row in pod_rows(cluster, cache, uses)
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
        percent = known_sum(row.compute.used for row in own)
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
        memory=added([card.memory for card in cards]),
        compute=added([card.compute for card in cards]),
        note=note,
    )
