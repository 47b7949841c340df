"""Build control's parts, and run them until a signal."""

import asyncio
import socket
import time
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, Final

from aiohttp import web

from gpuallot.control.accounts.reports import Reports
from gpuallot.control.accounts.service import AccountService
from gpuallot.control.agent_leases import Liveness
from gpuallot.control.autoscaling.keeper import Autoscaling
from gpuallot.control.consolidation.service import Consolidation
from gpuallot.control.dra.claim_status import ClaimStatusKeeper
from gpuallot.control.dra.discovery import DRADiscovery
from gpuallot.control.dra.tickets import TicketWriter
from gpuallot.control.groups import GroupWatch
from gpuallot.control.jobs.service import JobService
from gpuallot.control.leader import Leadership
from gpuallot.control.memory import keep_trimming
from gpuallot.control.metrics.collector import ControlMetrics, Decisions
from gpuallot.control.metrics.wait_reasons import Reasons
from gpuallot.control.pauses import shorten_pauses
from gpuallot.control.queues import QueueWatch, StatusKeeper
from gpuallot.control.scheduler.annotation_checks import AnnotationChecks
from gpuallot.control.scheduler.binder import Binder
from gpuallot.control.scheduler.claim_checks import ClaimChecker
from gpuallot.control.scheduler.extender import Extender
from gpuallot.control.scheduler.idle_watch import IdleWatch
from gpuallot.control.scheduler.overflow import Gatekeeper
from gpuallot.control.scheduler.places import Places
from gpuallot.control.scheduler.preemptor import Preemptor
from gpuallot.control.scheduler.quota_status import keep_quotas_current
from gpuallot.control.scheduler.spare_room import SpareRoom
from gpuallot.control.scheduler.ungranted import Ungranted
from gpuallot.control.scheduler.wake import keep_waking
from gpuallot.control.slim import slim_namespace, slim_node, slim_pod
from gpuallot.control.status import keep_publishing
from gpuallot.control.webhook import server
from gpuallot.control.webhook.allocations import Allocations
from gpuallot.control.webhook.certificate import Certificate
from gpuallot.control.webhook.issuer import Issuer
from gpuallot.control.webhook.kubelets import Kubelets
from gpuallot.control.webhook.limit_ranges import Ranges
from gpuallot.daemon import Changes, run_until_signalled, start_logging
from gpuallot.dialects.gangs import member_of
from gpuallot.http_server import liveness, probe_call, readiness, serving, serving_calls
from gpuallot.kube import paths
from gpuallot.kube.client import Client
from gpuallot.kube.eviction import Evictor
from gpuallot.kube.informer import Informer
from gpuallot.model import names
from gpuallot.model.budget import Budget
from gpuallot.model.cards import GPUNode
from gpuallot.model.claims import ResourceClaim
from gpuallot.model.config import Config
from gpuallot.model.finding import About
from gpuallot.model.gang import GangKey
from gpuallot.model.limit_range import LimitRange
from gpuallot.model.node import Node
from gpuallot.model.objects import Lease
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.pod import Pod
from gpuallot.model.quota import ResourceQuota
from gpuallot.model.tickets import TICKET_LABEL, awaits_claim
from gpuallot.placement.quota import limits_gpus
from gpuallot.scheduling.cache import Cache, concerns_gpus
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.enlisting import Enlister
from gpuallot.scheduling.overflow import Overflow
from gpuallot.scheduling.preemption import Preemption
from gpuallot.scheduling.preferences import Preferences
from gpuallot.scheduling.waiting import Waiting

# A review holds a pod twice, and the API server takes objects of up to 3 MiB.
MAX_REQUEST_BYTES: Final = 8 * 2**20
# Short, since a watch that has died in silence keeps cards booked. There are only a few of us.
_WATCH_SECONDS: Final = 15
# Even an idle watch ends, and so is heard from, that often.
_SILENT_SECONDS: Final = 3 * _WATCH_SECONDS
_STALLED_SECONDS: Final = 180
_DRAIN_SECONDS: Final = 2.0
_LAG_SECONDS: Final = 5.0


class Control:
    """Wires the informers to the cache, and the cache to the extender, webhook and loops."""

    def __init__(self, config: Config, client: Client) -> None:
        self._config = config
        self._client = client
        self._ready = asyncio.Event()
        self._changes = Changes()
        self._cache = Cache(config.policy)
        # The cache's version when a pod's event last woke the loops.
        self._told_version = 0
        self._waiting = Waiting(self._cache)
        self._overflow = Overflow(self._cache, self._waiting)
        self._reasons = Reasons(self._cache, self._waiting)
        self._preferences = Preferences()
        self._ranges = Ranges()
        self._kubelets = Kubelets(config.claims)
        self._decisions = Decisions()
        self._liveness = Liveness(self._on_agent)
        self._leadership = Leadership(socket.gethostname() if config.control.leader_lease else None)
        self._queues = QueueWatch(client, self._cache, self._changes)
        self._groups = GroupWatch(client, peers=config.peers, on_change=self._on_group)
        self._jobs = Jobs(self._cache, self._groups.groups)
        self._preemption = Preemption(self._cache, self._jobs)
        self._evictor = Evictor(client, self._preemption)
        self._build_informers()
        self._reports = Reports(client)
        self._accounts = AccountService(
            client=client,
            cache=self._cache,
            pods=self._pods.items,
            reports=self._reports,
            counters=self._decisions.accounts,
            may_write=lambda: not self._leadership.problem(),
        )
        self._discovery = DRADiscovery(client, config.claims, self._claims)
        self._tickets = TicketWriter(
            client, self._kubelets, lambda: self._discovery.carries_tickets
        )
        self._claim_status = ClaimStatusKeeper(client)
        self._places = Places(cache=self._cache, pods=self._pods.items, changes=self._changes)
        self._build_scheduling()
        self._autoscaling = Autoscaling(
            client=client,
            config=config,
            cache=self._cache,
            waiting=self._waiting,
            jobs=self._jobs,
            pods=self._pods.items,
        )
        self._consolidation = Consolidation(
            client=client,
            config=config,
            cache=self._cache,
            jobs=self._jobs,
            waiting=self._waiting,
            pods=self._pods.items,
            places=self._places,
            job_service=self._job_service,
            disruptions=self._preemption,
            evictor=self._evictor,
            autoscalers=self._autoscaling.autoscalers,
            not_ready=self._may_not_place,
        )

    def _build_informers(self) -> None:
        config, leases = self._config, paths.leases(self._config.namespace)
        follow = partial(Informer, self._client, watch_seconds=_WATCH_SECONDS)
        named = partial(ResourceQuota.with_names, renamed=config.peers.resource_names)
        self._pods: Informer[Pod] = follow(
            paths.PODS,
            Pod,
            self._on_pod,
            selectors={"fieldSelector": paths.UNFINISHED},
            keep=_matters,
            slim=slim_pod,
        )
        self._quotas: Informer[ResourceQuota] = follow(
            paths.QUOTAS,
            ResourceQuota,
            self._on_quota,
            keep=lambda quota: limits_gpus(named(quota)),
            slim=named,
        )
        self._hosts: Informer[Node] = follow(paths.NODES, Node, self._on_node, slim=slim_node)
        # Not among the others, since it runs only where the API server has DRA.
        self._claims: Informer[ResourceClaim] = follow(
            paths.CLAIMS,
            ResourceClaim,
            self._on_claim,
            selectors={"labelSelector": f"!{TICKET_LABEL}"},
            keep=lambda claim: bool(claim.node),
        )
        agents = {"labelSelector": names.AGENT_LABEL}
        self._informers: list[Informer[Any]] = [
            self._pods,
            follow(paths.GPU_NODES, GPUNode, self._on_gpu_node),
            self._quotas,
            follow(leases, Lease, self._liveness.on_lease, selectors=agents),
            self._hosts,
            follow(paths.LIMIT_RANGES, LimitRange, self._ranges.on_range),
            follow(paths.BUDGETS, Budget, self._on_budget),
            follow(paths.NAMESPACES, Namespace, self._on_namespace, slim=slim_namespace),
            # A gang's member that has succeeded still counts, so that a replacement goes alone.
            follow(
                paths.PODS,
                Pod,
                self._on_succeeded,
                selectors={"fieldSelector": paths.OURS_SUCCEEDED},
                keep=lambda pod: member_of(pod) is not None,
                slim=slim_pod,
            ),
        ]
        if config.control.leader_lease:
            own = {"fieldSelector": f"metadata.name={config.control.leader_lease}"}
            self._informers.append(follow(leases, Lease, self._leadership.on_lease, selectors=own))

    def _build_scheduling(self) -> None:
        client, cache, changes = self._client, self._cache, self._changes
        enlister = Enlister(
            cache=cache,
            jobs=self._jobs,
            waiting=self._waiting,
            hold_after_seconds=self._config.control.hold_after_seconds,
        )
        claim_checker = ClaimChecker(client, cache, self._pods.items, changes, self._follows_claims)
        self._annotation_checks = AnnotationChecks(client)
        self._idle_watch = IdleWatch(
            client=client,
            cache=cache,
            pods=self._pods.items,
            reports=self._reports,
            silence_of=self._liveness.silence_of,
            changes=changes,
        )
        self._spare_room = SpareRoom(
            cache=cache,
            waiting=self._waiting,
            enlister=enlister,
            preemption=self._preemption,
            claim_checker=claim_checker,
            changes=changes,
            preempt=self._config.control.preempt,
        )
        self._preemptor = Preemptor(
            client=client,
            cache=cache,
            waiting=self._waiting,
            enlister=enlister,
            preemption=self._preemption,
            evictor=self._evictor,
            spare_room=self._spare_room,
            pods=self._pods.items,
            changes=changes,
            decisions=self._decisions,
            enabled=self._config.control.preempt,
        )
        self._binder = Binder(
            client=client,
            cache=cache,
            waiting=self._waiting,
            claim_checker=claim_checker,
            tickets=self._tickets,
            leadership=self._leadership,
            not_ready=self._may_not_place,
            changes=changes,
        )
        self._job_service = JobService(
            client=client,
            config=self._config,
            cache=cache,
            jobs=self._jobs,
            waiting=self._waiting,
            enlister=enlister,
            pods=self._pods.items,
            binder=self._binder,
            claim_checker=claim_checker,
            preemption=self._preemption,
            evictor=self._evictor,
            decisions=self._decisions,
            not_ready=self._may_not_place,
            has_woken=self._idle_watch.has_woken,
            changes=changes,
        )
        self._gatekeeper = Gatekeeper(
            client=client,
            overflow=self._overflow,
            waiting=self._waiting,
            jobs=self._jobs,
            changes=changes,
        )
        self._ungranted = Ungranted(client, cache, self._binder, changes)
        self._allocations = Allocations(
            client, cache, self._pods.items, claim_checker, self._may_not_place, changes
        )
        self._extender = Extender(
            client=client,
            cache=cache,
            waiting=self._waiting,
            pods=self._pods.items,
            kubelets=self._kubelets,
            preferences=self._preferences,
            binder=self._binder,
            claim_checker=claim_checker,
            preemptor=self._preemptor,
            jobs=self._job_service,
            places=self._places,
            leadership=self._leadership,
            not_ready=self._may_not_place,
            decisions=self._decisions,
            changes=changes,
        )

    async def run(self) -> None:
        settings = self._config.control
        issuer = Issuer(self._client, self._config) if settings.certificate_secret else None
        if issuer:
            await issuer.start()
        certificate = Certificate(Path(settings.cert_file), Path(settings.key_file))
        problem = partial(self._problem, certificate)
        metrics = ControlMetrics(
            cache=self._cache,
            waiting=self._waiting,
            jobs=self._jobs,
            why=self._reasons,
            decisions=self._decisions,
            problem=problem,
            certificate_expiry=lambda: certificate.expires,
            also=self._config.metrics.also,
            leads=lambda: self._leadership.leads,
        )
        reviews = server.routes(
            config=self._config,
            claiming=self._discovery,
            allocations=self._allocations,
            groups=self._groups,
            kubelets=self._kubelets,
            ranges=self._ranges,
            node_labels=self._labels_of,
            offered=self._is_offered,
            overflow=self._overflow,
            ready=self._ready,
            about=lambda: About(certificate.expires, problem()),
            decisions=self._decisions,
        )

        def app(routes: list[web.RouteDef]) -> web.Application:
            made = web.Application(client_max_size=MAX_REQUEST_BYTES)
            made.add_routes([*routes, readiness(problem), liveness(self._stalled)])
            return made

        probes = {"GET /readyz": probe_call(problem), "GET /healthz": probe_call(self._stalled)}
        async with (
            serving(
                app(reviews),
                settings.webhook_address,
                settings.webhook_port,
                certificate.context,
                # Only a replica has another to which the API server could turn.
                _DRAIN_SECONDS if settings.leader_lease else 0,
            ),
            # Whoever can call the extender can bind pods, so only our own pod may.
            serving_calls(
                self._extender.calls() | probes,
                port=settings.extender_port,
                max_bytes=MAX_REQUEST_BYTES,
            ),
            serving(app([metrics.route()]), settings.metrics_address, settings.metrics_port),
        ):
            await run_until_signalled(
                [
                    *(informer.run() for informer in self._informers),
                    self._discovery.run(),
                    self._queues.run(),
                    self._groups.run(),
                    self._liveness.run(),
                    self._binder.keep_settling(),
                    self._extender.keep_releasing(),
                    self._act(),
                    keep_trimming(),
                    certificate.keep_current(),
                    *([issuer.keep_current()] if issuer else []),
                ]
            )

    def _problem(self, certificate: Certificate) -> str | None:
        """Why GPU pods can't be admitted and placed just now."""
        if certificate.expires < time.time():
            return "the webhook's certificate has expired"
        silence = time.monotonic() - min(informer.heard_at for informer in self._watches())
        if silence > _SILENT_SECONDS:
            return f"control has not heard from the API server for {silence:.0f} s"
        return self._not_ready()

    def _stalled(self) -> str | None:
        """A watch that fails asks again, so only one that does neither needs a restart."""
        idle = time.monotonic() - min(max(i.heard_at, i.asked_at) for i in self._watches())
        return f"a watch has stalled for {idle:.0f} s" if idle > _STALLED_SECONDS else None

    def _watches(self) -> list[Informer[Any]]:
        return [*self._informers, self._claims] if self._follows_claims() else self._informers

    def _labels_of(self, node: str) -> dict[str, str]:
        host = self._cache.host(node)
        return host.metadata.labels if host else {}

    def _is_offered(self, resource: str) -> bool:
        return any(resource in node.status.allocatable for node in self._hosts.items.values())

    def _not_ready(self) -> str | None:
        return None if self._ready.is_set() else "control is still reading the cluster"

    def _follows_claims(self) -> bool:
        return bool(self._discovery.served)

    def _may_not_place(self) -> str | None:
        return self._not_ready() or self._leadership.problem()

    async def _act(self) -> None:
        """What must not be done on half a cache."""
        for informer in self._informers:
            await informer.synced.wait()
        await self._discovery.settled.wait()
        await self._queues.synced.wait()
        await self._groups.synced.wait()
        # Otherwise the first pod would wait for this.
        self._cache.placer().prices()
        shorten_pauses()
        if self._config.control.leader_lease:
            # A follower is ready too: it serves the webhook.
            self._ready.set()
        else:
            await self._job_service.record.load()
            await self._consolidation.store.load()
        await self._leadership.run(self._catch_up, self._take_over)

    async def _catch_up(self) -> None:
        """With all that another leader may have booked."""
        await self._pods.catch_up()
        if self._discovery.served:
            await self._claims.catch_up()
        await self._job_service.record.load()
        await self._consolidation.store.load()

    def _take_over(self) -> list[Coroutine[Any, Any, None]]:
        """What only the leader does."""
        self._preemptor.resume()
        for_jobs = self._job_service.take_over()
        self._consolidation.resume()
        self._ready.set()
        client, cache, changes = self._client, self._cache, self._changes
        return [
            keep_publishing(client, self._config),
            keep_waking(client, cache, self._waiting, changes),
            keep_quotas_current(client, cache, self._quotas.items, changes),
            StatusKeeper(client, cache, self._queues).run(),
            self._preemptor.run(),
            self._spare_room.run(),
            self._idle_watch.run(),
            self._annotation_checks.run(),
            *for_jobs,
            self._reasons.run(),
            self._gatekeeper.run(),
            self._tickets.run(),
            self._ungranted.run(),
            self._allocations.resume(),
            self._claim_status.run(),
            self._groups.keep_enqueuing(),
            self._autoscaling.run(),
            self._consolidation.run(),
            self._accounts.run(),
        ]

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        self._preferences.on_pod(old, new)
        self._annotation_checks.on_pod(old, new)
        self._idle_watch.on_pod(old, new)
        self._spare_room.on_pod(old, new)
        self._tickets.on_pod(old, new)
        self._ungranted.on_pod(old, new)
        self._claim_status.on_pod(old, new)
        self._autoscaling.on_pod(old, new)
        self._accounts.on_pod(old, new)
        has_gpus = self._cache.on_pod(old, new)
        self._jobs.on_pod(old, new)
        if has_gpus:
            # A gang's member is neither woken nor preempted for alone.
            self._waiting.on_pod(old, None if new and self._jobs.is_member(new.uid) else new)
            # Its bind may have freed room too, by going elsewhere than its hold.
            if self._cache.version != self._told_version or (new and self._leaves_work(new)):
                self._told_version = self._cache.version
                self._changes.notify()
        self._gatekeeper.on_pod(old, new)
        self._job_service.on_pod(old, new)
        self._places.on_pod(old, new)

    def _on_succeeded(self, old: Pod | None, new: Pod | None) -> None:
        self._jobs.on_succeeded(old, new)
        self._job_service.on_jobs()

    def _leaves_work(self, pod: Pod) -> bool:
        """Whether some loop has to act on it. None has for a pod that is simply made and bound."""
        if not pod.spec.node_name:
            return pod.turned_down
        return pod.grant_text is None or bool(self._cache.accounts(pod.namespace))

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        self._cache.on_node(old, new)
        self._preferences.on_node(old, new)
        self._kubelets.on_node(old, new)
        if new:
            # The scheduler may hear of it later than we do.
            asyncio.get_running_loop().call_later(_LAG_SECONDS, self._reconsider, new.name)
            self._job_service.on_node(new.name)
        self._waiting.on_node(old, new)
        self._changes.notify()

    def _reconsider(self, node: str) -> None:
        self._waiting.reconsider(node)
        self._changes.notify()

    def _on_gpu_node(self, old: GPUNode | None, new: GPUNode | None) -> None:
        self._cache.on_gpu_node(old, new)
        self._accounts.on_gpu_node(old, new)
        self._kubelets.on_gpu_node(old, new)
        self._ranges.on_gpu_node(old, new)
        if old and new and new.spec.serves_claims != old.spec.serves_claims:
            self._waiting.reconsider(new.name)
        self._changes.notify()

    def _on_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        self._cache.on_claim(old, new)
        self._changes.notify()

    def _on_group(self, key: GangKey) -> None:
        group = self._groups.groups.get(key)
        self._cache.set_group_queue(key, (group and group.queue) or None)
        self._jobs.on_group(key)
        self._changes.notify()

    def _on_budget(self, old: Budget | None, new: Budget | None) -> None:
        self._preemptor.on_budget(old, new)

    def _on_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        self._cache.opt_ins.on_namespace(old, new)
        self._annotation_checks.on_namespace(old, new)
        self._idle_watch.on_namespace(old, new)
        self._accounts.on_namespace(old, new)

    def _on_quota(self, old: ResourceQuota | None, new: ResourceQuota | None) -> None:
        self._cache.on_quota(old, new)
        self._changes.notify()

    def _on_agent(self, node: str, alive: bool) -> None:
        before = self._cache.version
        self._cache.on_agent(node, alive=alive)
        # A thousand agents renew two hundred times a second, nearly always changing nothing.
        if self._cache.version != before:
            self._changes.notify()


def _matters(pod: Pod) -> bool:
    """Whether control keeps the pod. Only another scheduler's has to be parsed to tell."""
    spec = pod.spec
    if spec.node_name or spec.resource_claims or spec.scheduler_name == names.SCHEDULER:
        return True
    return awaits_claim(pod) or concerns_gpus(pod)


async def run_control(config: Config, kubeconfig: Path | None) -> None:
    start_logging(config.log_format)
    client = Client.connect(kubeconfig)
    try:
        await Control(config, client).run()
    finally:
        await client.close()
