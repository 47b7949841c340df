"""Read the accounts and the namespaces' use, as fresh as the user's rights allow."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from gpuallot.accounting import tenants
from gpuallot.accounting.folding import TRUSTED_SECONDS, Cursors, Folding, is_nearly_all
from gpuallot.accounting.head import KEPT_SECONDS, Head
from gpuallot.accounting.packing import UnreadableError, check_version, unpack
from gpuallot.accounting.periods import Period, by_namespace, period_of, summary_of
from gpuallot.accounting.query import Accounts
from gpuallot.accounting.queues import queue_by_labels
from gpuallot.accounting.tenants import NamespaceUse, periods_of, use_of
from gpuallot.accounting.workloads import workload_of
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.kinds import listed
from gpuallot.kube.queues import QUEUES
from gpuallot.model import names
from gpuallot.model.cards import GPUNode
from gpuallot.model.objects import Value
from gpuallot.model.queue import Queue
from gpuallot.model.stored_use import GPUAccount, GPUUsage
from gpuallot.model.tally import PodTally
from gpuallot.scheduling.queues.tree import QueueTree

_T = TypeVar("_T")

HEAD: Final = "head"
# The last second for which a reader needs the GPUAccount.
NEEDED_UNTIL: Final = f"{names.GROUP}/needed-until"
# Its name again, since only a label can be selected against a list.
PART: Final = f"{names.GROUP}/part"
CURRENT: Final = {"fieldSelector": f"metadata.name={tenants.CURRENT}"}
_NO_CONTROL: Final = (
    "Control keeps the accounts, and has stored none. "
    "These figures are only of the pods that run now or ended lately."
)
_UNINSTALLED: Final = "gpuallot has been uninstalled, so the accounts end there."


class _List(Value, Generic[_T], frozen=True):
    items: list[_T]


class _Tallies(Value, frozen=True):
    pods: tuple[PodTally, ...] = ()


class _Report(Value, frozen=True):
    spec: _Tallies = _Tallies()


class Summaries:
    """The stored periods that a reader has met, without their workloads and labels.

    A stored period never changes, so one who asks again and again fetches each only once.
    """

    def __init__(self) -> None:
        # By the GPUAccount's name. It is replaced and never changed, since readings overlap.
        self.periods: Mapping[str, Period] = {}

    async def learn(self, head: Head, periods: Mapping[str, Period]) -> list[Period]:
        """The summaries of these periods. It forgets those that the head no longer names."""
        known = self.periods
        found = await asyncio.to_thread(
            lambda: {name: known.get(name) or summary_of(each) for name, each in periods.items()}
        )
        parts = head.parts
        self.periods = {name: each for name, each in self.periods.items() if name in parts} | found
        return list(found.values())


def opened(stored: GPUAccount | None, name: str, form: type[_T]) -> _T:
    """What the GPUAccount of this name holds. Raises UnreadableError."""
    try:
        if stored is None:
            raise UnreadableError("it has been deleted")
        check_version(stored.spec.version)
        return unpack(stored.spec.data, form)
    except UnreadableError as error:
        raise UnreadableError(f"GPUAccount {name} can't be read: {error}") from error


async def read_accounts(
    client: Client,
    *,
    since: float,
    now: float,
    namespace: str | None = None,
    summaries: Summaries | None = None,
) -> Accounts:
    """The accounts from `since` on, of the cluster or of one namespace. Raises KubeError.

    Someone who may not read the cluster's gets those of `namespace`, or else of their own. With
    `summaries`, they are right only by namespace, queue and model.
    """
    try:
        accounts = await _read_cluster(client, since, now, summaries)
    except KubeError as error:
        if error.status != 403:
            raise
        return await _read_namespace(client, namespace or client.namespace, now)
    if namespace is None:
        return accounts
    own = (by_namespace(period).get(namespace) for period in accounts.periods)
    return replace(accounts, periods=tuple(filter(None, own)), namespace=namespace)


async def read_use(client: Client, namespace: str | None) -> list[NamespaceUse] | None:
    """Of one namespace or all; None where the user may not. Raises KubeError, UnreadableError."""
    stored = await listed(client, paths.gpu_usages(namespace), GPUUsage, CURRENT)
    return None if stored is None else [use_of(each) for each in stored]


async def _list(client: Client, path: str, form: type[_T], **params: str) -> list[_T]:
    """All at one moment, in one request."""
    body = await client.get(path, params)
    try:
        return msgspec.json.decode(body, type=_List[form]).items  # type: ignore[valid-type]
    except msgspec.DecodeError as error:
        raise KubeError(0, f"the answer from {path} can't be read: {error}") from error


async def _read_cluster(
    client: Client, since: float, now: float, summaries: Summaries | None
) -> Accounts:
    known = summaries.periods if summaries else {}
    needed = f"{NEEDED_UNTIL}>{max(0, int(since))}"
    needed += f",{PART} notin ({','.join(known)})" if known else ""
    found = await _list(client, paths.GPU_ACCOUNTS, GPUAccount, labelSelector=needed)
    head, cursors, named, gaps = _open_all({each.name: each for each in found}, known, since)
    periods = await summaries.learn(head, named) if summaries and head else list(named.values())
    # In a large cluster the reports take as long as all the rest.
    if head and is_nearly_all(head, since=since, now=now):
        return _as_stored(head, periods, gaps)
    # The reports may be ahead of the head or behind it. The cursors keep time from counting twice.
    try:
        reports = await _list(client, paths.GPU_REPORTS, _Report)
    except KubeError as error:
        if error.status != 404 or head is None:
            raise
        return _as_stored(head, periods, [*gaps, _UNINSTALLED])
    tallies = [tally for report in reports for tally in report.spec.pods]
    if head is None:
        head = await _head_without_control(client, tallies, since, now)
    else:
        gaps += _lateness(head.through, now)
    end = max(now, head.through)
    folding = Folding(head, cursors, end)
    tree = QueueTree(await listed(client, QUEUES, Queue) or ())
    for tally in tallies:
        folding.add(tally, queue=queue_by_labels(tally, tree), seen=None)
    capacity = {model: round(n * (end - head.through) * 1000) for model, n in head.cards.items()}
    periods.append(period_of(folding.rows, start=head.through, end=end, capacity=capacity))
    return replace(_as_stored(head, periods, gaps), now=now)


def _as_stored(head: Head, periods: Iterable[Period], gaps: Iterable[str]) -> Accounts:
    began = head.periods[0].start if head.periods else head.began
    return Accounts(tuple(periods), began, head.through, gaps=tuple(gaps))


def _open_all(
    stored: Mapping[str, GPUAccount], known: Mapping[str, Period], since: float
) -> tuple[Head | None, Cursors, dict[str, Period], list[str]]:
    """The head, its cursors and its periods, with a sentence for each that can't be read."""
    if HEAD not in stored:
        return None, {}, {}, [_NO_CONTROL]
    try:
        head = opened(stored[HEAD], HEAD, Head)
    except UnreadableError as error:
        return None, {}, {}, [f"{error}. Only pods that run now or ended lately are counted."]
    cursors: Cursors = {}
    periods, gaps = {}, []
    for period in head.periods:
        name = period.name
        try:
            if period.end > since:
                periods[name] = known.get(name) or opened(stored.get(name), name, Period)
        except UnreadableError as error:
            gaps.append(f"{error}. Its {(period.end - period.start) / 3600:.1f} hours are missing.")
    try:
        for name in head.cursors:
            cursors |= opened(stored.get(name), name, Cursors)
    except UnreadableError as error:
        gaps.append(f"{error}. The last minute's busy time is an estimate.")
        head = replace(head, began=head.through)
    return head, cursors, periods, gaps


async def _head_without_control(
    client: Client, tallies: Iterable[PodTally], since: float, now: float
) -> Head:
    """Empty accounts, from when the first of the reported pods started."""
    nodes = await listed(client, paths.GPU_NODES, GPUNode) or ()
    cards = Counter(gpu.model for node in nodes for gpu in node.spec.gpus())
    began = max(since, min((tally.started_at for tally in tallies), default=now))
    return Head(generation=0, began=began, through=began, cards=dict(cards))


async def _read_namespace(client: Client, namespace: str, now: float) -> Accounts:
    found = await _list(client, paths.gpu_usages(namespace), GPUUsage)
    stored = {each.name: each for each in found}
    periods: list[Period] = []
    gaps = [] if stored else [f"Control has recorded no use of GPUs in {namespace}."]
    for name in filter(stored.__contains__, (tenants.HISTORY, tenants.CURRENT)):
        try:
            # The history is written first, so for a while both have some periods.
            until = periods[-1].end if periods else now - KEPT_SECONDS
            periods += [period for period in periods_of(stored[name]) if period.end > until]
            if name == tenants.CURRENT:
                use = use_of(stored[name])
                periods.append(_since_written(use, periods, now))
                gaps += _lateness(use.written_at, now) if use.reports else ()
        except UnreadableError as error:
            gaps.append(f"GPUUsage {name} can't be read: {error}.")
    began = periods[0].start if periods else None
    return Accounts(tuple(periods), began, now, namespace, tuple(gaps))


def _lateness(written_at: float, now: float) -> Iterator[str]:
    if now - written_at > TRUSTED_SECONDS:
        minutes = (now - written_at) / 60
        yield f"Control has stored nothing for {minutes:.0f} minutes, so later use may be missing."


def _since_written(use: NamespaceUse, periods: list[Period], now: float) -> Period:
    """What the pods that were running have been granted since control wrote the copy."""
    start, end = use.written_at, max(use.written_at, min(now, use.written_at + TRUSTED_SECONDS))
    folding = Folding(Head(generation=0, began=start, through=start), {}, end)
    queues = {key.workload: key.queue for key, _ in periods[-1].rows()} if periods else {}
    for tally in (tally for report in use.reports.values() for tally in report.pods):
        if not tally.ended:
            workload = workload_of(name=tally.name, labels=tally.labels, owner=tally.owner)
            folding.add(tally, queue=queues.get(workload, ""), seen=None)
    return period_of(folding.rows, start=start, end=end, capacity={})
