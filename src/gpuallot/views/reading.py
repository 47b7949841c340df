"""Read as much of a cluster as the user may, once or for as long as a view is open."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Final, TypeVar

import msgspec

from gpuallot.dialects.gangs import member_of
from gpuallot.kube import paths
from gpuallot.kube.accounts import CURRENT
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.groups import list_groups
from gpuallot.kube.informer import Informer
from gpuallot.kube.kinds import listed
from gpuallot.kube.queues import QUEUES, has_kueue
from gpuallot.model import names
from gpuallot.model.budget import Budget
from gpuallot.model.cards import GPUNode
from gpuallot.model.claims import ResourceClaim, own_claims
from gpuallot.model.config import Config
from gpuallot.model.gang import GangKey, Group, Member
from gpuallot.model.limit_range import LimitRange
from gpuallot.model.node import Node
from gpuallot.model.objects import Metadata, Object
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.pod import Pod
from gpuallot.model.published import CONTROL_LEASE, SETTINGS, read_settings
from gpuallot.model.queue import Queue
from gpuallot.model.quota import ResourceQuota
from gpuallot.model.report import GPUReport
from gpuallot.model.stored_use import GPUUsage
from gpuallot.model.tickets import TICKET_LABEL
from gpuallot.scheduling.cache import concerns_gpus
from gpuallot.views.members import Event
from gpuallot.views.own_use import UseOpener, reports_of
from gpuallot.views.pod_events import Words
from gpuallot.views.quotas import names_gpus
from gpuallot.views.state import ClusterState, Lease

_O = TypeVar("_O", bound=Object)

_PAGE: Final = 2000
_WATCH_SECONDS: Final = 10
_FEW: Final = 8
_SUCCEEDED: Final = {"fieldSelector": "status.phase=Succeeded"}
_JOB_WAITING: Final = {"fieldSelector": "reason=JobWaiting"}
NOT_INSTALLED: Final = "the cluster has no GPUNodes: gpuallot is not installed there"


class Extra(Enum):
    """What a view needs besides GPUNodes, GPU pods, gangs, Queues, claims and Leases."""

    # The nodes' own, or else what the user's namespaces have of them.
    REPORTS = auto()
    # What `suggest` goes by.
    PEAKS = auto()
    NODES = auto()
    QUOTAS = auto()
    # Of every namespace.
    ALL_QUOTAS = auto()
    # Of every namespace, or else of the user's.
    LIMIT_RANGES = auto()
    # Pods without GPUs too, which take CPU and RAM.
    EVERY_POD = auto()
    # Of those, the names alone.
    PLAIN_NAMES = auto()
    # What the schedulers have said of the pods that wait.
    WORDS = auto()
    # The disruption budgets, which say who can be evicted for a job.
    BUDGETS = auto()
    # What control has said of the jobs that wait in the user's namespace.
    JOB_EVENTS = auto()
    # They say whose idle pods can be evicted.
    NAMESPACES = auto()


class _ControlLease(Lease, frozen=True):
    """A type of its own, to be kept apart from the agents'."""


class Reader:
    """Lists a cluster's objects, and notes each kind that the user may not read."""

    def __init__(self, client: Client, namespace: str, given: Config | None = None) -> None:
        """`namespace` is the user's. `given` stands in where control's settings can't be read."""
        self._client = client
        self._namespace = namespace
        self._given = given
        self._informers: dict[type, Informer[Any]] = {}
        self._all_pods = self._all_quotas_seen = True
        self._gaps: dict[type, str] = {}
        self._clock_offset = 0.0
        self._unknown: set[type] = set()
        self._has_kueue = False
        self._succeeded: dict[str, Pod] = {}
        self._groups_sought: set[GangKey] = set()
        self._groups: dict[GangKey, Group] = {}
        self._opener = UseOpener()

    @property
    def installed(self) -> bool:
        return GPUNode not in self._unknown

    async def read(self, extras: Collection[Extra] = ()) -> ClusterState:
        """List everything once. Raises KubeError where the server can't be used at all."""
        # Alone at first, so that a credential plugin runs once.
        self._clock_offset = await self._client.server_time() - time.time()
        reads = [self._list(GPUNode, paths.GPU_NODES), self._pods_and_gangs(extras)]
        reads.append(self._leases(Lease, {"labelSelector": names.AGENT_LABEL}))
        reads += [self._claims(), self._control(), self._queues()]
        events = f"/api/v1/namespaces/{self._namespace}/events"
        optional: dict[Extra, Callable[[], Coroutine[Any, Any, Any]]] = {
            Extra.REPORTS: lambda: self._reports(with_peaks=Extra.PEAKS in extras),
            Extra.NODES: lambda: self._list(Node, paths.NODES),
            Extra.QUOTAS: lambda: self._list(ResourceQuota, paths.quotas(self._namespace)),
            Extra.ALL_QUOTAS: self._all_quotas,
            Extra.LIMIT_RANGES: self._limit_ranges,
            Extra.WORDS: self._words,
            Extra.BUDGETS: lambda: self._list_if_allowed(Budget, paths.BUDGETS),
            Extra.JOB_EVENTS: lambda: self._list_if_allowed(Event, events, _JOB_WAITING),
            Extra.NAMESPACES: lambda: self._list_if_allowed(Namespace, paths.NAMESPACES),
        }
        reads += (read() for extra, read in optional.items() if extra in extras)
        for outcome in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        return self.snapshot()

    async def read_reports(self) -> ClusterState:
        """After `read`, for a view that only then knows that it needs Extra.REPORTS."""
        await self._reports(with_peaks=False)
        return self.snapshot()

    async def follow(self) -> None:
        """After `read`: keep `snapshot` current by watches, which cost the server little."""
        watches = [informer.run() for informer in self._informers.values()]
        await asyncio.gather(*watches, self._follow_groups(), self._follow_succeeded())

    def snapshot(self) -> ClusterState:
        gaps = sorted(self._gaps.values())
        if ResourceClaim not in self._informers and any(map(own_claims, self._items(Pod) or ())):
            gaps.append("you may not list ResourceClaims, so the cards that they hold look free")
        now = time.time() + self._clock_offset
        heard = [informer.heard_at for informer in self._informers.values()]
        silence = time.monotonic() - min(heard, default=time.monotonic())
        is_silent = silence > _WATCH_SECONDS + 3
        if is_silent:
            gaps.insert(0, f"no news from the API server for {silence:.0f} s")
        if leases := self._informers.get(Lease):
            # Our own deafness is no sign that the agents have died.
            now -= time.monotonic() - leases.heard_at
        pods = self._items(Pod) or []
        control, settings = self._published(gaps)
        uses, unread = self._opener.open_all(self._items(GPUUsage) or ())
        reports = self._items(GPUReport)
        if reports is None and GPUUsage in self._informers:
            reports, omitted = reports_of(uses, now)
            unread += omitted
        return ClusterState(
            now=now,
            gpu_nodes=self._items(GPUNode),
            pods=[pod for pod in pods if pod.spec.containers],
            all_pods=self._all_pods,
            leases=self._items(Lease),
            reports=reports,
            nodes=self._items(Node),
            quotas=self._quotas(settings or self._given or Config()),
            gaps=gaps + unread,
            claims=self._items(ResourceClaim) or [],
            settings=settings or self._given,
            control=control,
            all_quotas=self._all_quotas_seen,
            all_claims=ResourceClaim in self._informers,
            limit_ranges=self._items(LimitRange) or [],
            said={words.metadata.uid: words.last() for words in self._items(Words) or ()},
            plain_pods={pod.full_name for pod in pods if not pod.spec.containers},
            queues=None if Queue in self._gaps else self._items(Queue) or [],
            has_kueue=self._has_kueue,
            groups=self._groups,
            all_groups=Group not in self._gaps and self._groups_named() <= self._groups_sought,
            succeeded=list(self._succeeded.values()),
            budgets=self._items(Budget) or [],
            job_events=self._items(Event) or [],
            silence_seconds=silence if is_silent else 0,
            peaks=[peak for use in uses for peak in use.peaks],
            namespaces=self._items(Namespace) or [],
        )

    def _quotas(self, config: Config) -> list[ResourceQuota] | None:
        quotas = self._items(ResourceQuota)
        if quotas is None:
            return None
        named = (quota.with_names(config.peers.resource_names) for quota in quotas)
        return list(filter(names_gpus, named))

    def _published(self, gaps: list[str]) -> tuple[Lease | None, Config | None]:
        match [each for each in self._items(_ControlLease) or () if each.spec.renew_time]:
            case [lease]:
                try:
                    return lease, read_settings(lease.metadata.annotations.get(SETTINGS, ""))
                except msgspec.DecodeError as error:
                    gaps.append(f"this release can't read control's settings ({error})")
                    return lease, None
            case [_, *_]:
                gaps.append(f"several Leases are named {CONTROL_LEASE}; --config says which counts")
        return None, None

    def _items(self, kind: type[_O]) -> list[_O] | None:
        informer = self._informers.get(kind)
        return list(informer.items.values()) if informer else None

    async def _pods_and_gangs(self, extras: Collection[Extra]) -> None:
        """With no gang, no more than the pods is read."""
        await self._pods(extras)
        # A cluster may keep thousands of Jobs' pods, so only the gangs' namespaces are asked.
        namespaces = sorted({member.key.namespace for member in self._members()})
        addresses = [paths.PODS] if len(namespaces) > _FEW else map(paths.pods, namespaces)
        lists = (listed(self._client, each, Pod, _SUCCEEDED, _is_member) for each in addresses)
        found = await asyncio.gather(*lists)
        self._succeeded = {pod.uid: pod for pods in found for pod in pods or ()}
        await self._read_groups()

    def _members(self) -> list[Member]:
        pods = (pod for pod in self._items(Pod) or () if pod.spec.scheduler_name == names.SCHEDULER)
        return list(filter(None, map(member_of, pods)))

    def _groups_named(self) -> set[GangKey]:
        return {member.group for member in self._members() if member.group}

    async def _read_groups(self) -> None:
        named = self._groups_named()
        namespace = None if self._all_pods else self._namespace
        dialects = {key.dialect for key in named}
        self._groups, unread = await list_groups(self._client, dialects, namespace)
        self._groups_sought = named
        self._gaps.pop(Group, None)
        if unread:
            self._gaps[Group] = f"you may not list the gangs' objects of {', '.join(unread)}"

    async def _follow_groups(self) -> None:
        """They are of a dozen kinds, most of which a cluster lacks, so they are not watched."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            # `snapshot` tells of a server that is away.
            with suppress(KubeError):
                await self._read_groups()

    async def _follow_succeeded(self) -> None:
        def note(old: Pod | None, new: Pod | None) -> None:
            if new:
                self._succeeded[new.uid] = new
            elif old:
                self._succeeded.pop(old.uid, None)

        # Not before there is a gang, for the sake of the server.
        while not self._members():  # noqa: ASYNC110
            await asyncio.sleep(_WATCH_SECONDS)
        path = paths.PODS if self._all_pods else paths.pods(self._namespace)
        await Informer(self._client, path, Pod, note, _SUCCEEDED, _is_member).run()

    async def _reports(self, *, with_peaks: bool) -> None:
        has_reports = await self._list(GPUReport, paths.GPU_REPORTS)
        if has_reports and not with_peaks:
            return
        for namespace in (None, self._namespace):
            if await self._list(GPUUsage, paths.gpu_usages(namespace), CURRENT):
                # The pods that such a user can see have their use there.
                self._gaps.pop(GPUReport, None)
                return

    async def _queues(self) -> None:
        if await self._list(Queue, QUEUES):
            self._has_kueue = bool(self._items(Queue)) and await has_kueue(self._client)
        elif Queue in self._unknown:
            # As in a cluster whose CRDs are those of an earlier release.
            del self._gaps[Queue]

    async def _list_if_allowed(
        self, kind: type[_O], path: str, selectors: dict[str, str] | None = None
    ) -> None:
        await self._list(kind, path, selectors)
        self._gaps.pop(kind, None)

    async def _pods(self, extras: Collection[Extra]) -> None:
        selectors = {"fieldSelector": paths.UNFINISHED}
        every = Extra.EVERY_POD in extras or Extra.PLAIN_NAMES in extras
        keep = (lambda _: True) if every else _may_have_cards
        slim = (lambda pod: pod) if Extra.EVERY_POD in extras else _slim
        if not await self._list(Pod, paths.PODS, selectors, keep, slim):
            self._all_pods = False
            if await self._list(Pod, paths.pods(self._namespace), selectors, keep, slim):
                self._gaps[Pod] = f"you may list the pods of {self._namespace} only"
            else:
                self._gaps[Pod] = f"you may not list the pods of {self._namespace}; try -n"

    async def _all_quotas(self) -> None:
        if await self._list(ResourceQuota, paths.QUOTAS):
            return
        if await self._list(ResourceQuota, paths.quotas(self._namespace)):
            self._all_quotas_seen = False
            self._gaps[ResourceQuota] = f"you may list the quotas of {self._namespace} only"

    async def _limit_ranges(self) -> None:
        if not await self._list(LimitRange, paths.LIMIT_RANGES):
            await self._list(LimitRange, paths.limit_ranges(self._namespace))

    async def _words(self) -> None:
        unbound = {"fieldSelector": "spec.nodeName="}
        if not await self._list(Words, paths.PODS, unbound):
            await self._list(Words, paths.pods(self._namespace), unbound)
        # `_pods` tells of it.
        self._gaps.pop(Words, None)

    async def _claims(self) -> None:
        not_tickets = {"labelSelector": f"!{TICKET_LABEL}"}
        await self._list(ResourceClaim, paths.CLAIMS, not_tickets)
        # A cluster without DRA lacks nothing. One who may not list claims is told in `snapshot`.
        self._gaps.pop(ResourceClaim, None)

    async def _control(self) -> None:
        await self._leases(_ControlLease, {"fieldSelector": f"metadata.name={CONTROL_LEASE}"})
        if self._gaps.pop(_ControlLease, None) and not self._given:
            self._gaps[_ControlLease] = "you may not read control's settings; --config stands in"

    async def _leases(self, kind: type[Lease], selectors: dict[str, str]) -> None:
        await self._list(kind, paths.leases((self._given or Config()).namespace), selectors)
        # Then gpuallot may be installed in a namespace that we weren't told of.
        if not self._items(kind) and not await self._list(kind, paths.LEASES, selectors):
            self._informers.pop(kind, None)

    async def _list(
        self,
        kind: type[_O],
        path: str,
        selectors: dict[str, str] | None = None,
        keep: Callable[[_O], bool] = lambda _: True,
        slim: Callable[[_O], _O] = lambda item: item,
    ) -> bool:
        informer = Informer(
            self._client, path, kind, lambda *_: None, selectors, keep, _WATCH_SECONDS, slim
        )
        try:
            await informer.read(_PAGE)
        except KubeError as error:
            if error.status not in (403, 404):
                raise
            if error.status == 403:
                self._gaps[kind] = f"you may not list {kind.__name__}s"
            else:
                self._gaps[kind] = f"the cluster doesn't know {kind.__name__}s"
                self._unknown.add(kind)
            return False
        self._gaps.pop(kind, None)
        self._informers[kind] = informer
        return True


def _slim(pod: Pod) -> Pod:
    if _may_have_cards(pod):
        return pod
    return Pod(metadata=Metadata(pod.name, namespace=pod.namespace, uid=pod.uid))


def _may_have_cards(pod: Pod) -> bool:
    """Or belongs with pods that do."""
    ours = any(gate in names.GATES for gate in pod.gates)
    return bool(pod.spec.resource_claims) or concerns_gpus(pod) or _is_member(pod) or ours


def _is_member(pod: Pod) -> bool:
    return member_of(pod) is not None
