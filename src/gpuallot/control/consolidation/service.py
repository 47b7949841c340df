"""Decide when pods move: for an operator, for a job that waits, or for an autoscaler."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Final

import msgspec

from gpuallot.control.autoscaling.detection import Autoscalers
from gpuallot.control.consolidation.checks import ROUNDS, Checks, Pacer, plan_to_free_cards
from gpuallot.control.consolidation.mover import Mover, as_evicted, moved_notice, planned
from gpuallot.control.consolidation.store import Store
from gpuallot.control.jobs.service import JobService
from gpuallot.control.scheduler.places import Places
from gpuallot.daemon import Retry, reconcile
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.eviction import Evictor, Notice
from gpuallot.model.config import Config
from gpuallot.model.moves import MOST_LEFT, MOST_MOVES, Answer, Purpose, Request, Stage
from gpuallot.model.objects import Object, Value
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.consolidation.for_jobs import (
    RETRY_SECONDS,
    SETTLE_SECONDS,
    RoomMade,
    is_worth_moves,
    kept_from,
    make_room,
)
from gpuallot.scheduling.consolidation.for_nodes import empty_a_node, nodes_that_stay
from gpuallot.scheduling.consolidation.moves import Scope, Steps, still_possible
from gpuallot.scheduling.consolidation.rules import HOUR
from gpuallot.scheduling.disruptions import Disruptions
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.types import Why
from gpuallot.scheduling.planning.plan import Victim
from gpuallot.scheduling.waiting import Waiting

_log = logging.getLogger(__name__)

_ROUND_SECONDS: Final = 1.0
_GATHER_SECONDS: Final = 0.05
# The next search waits this many times as long as one took, so that binding isn't slowed.
_REST: Final = 30
# So many kinds of job are tried in one round.
_JOBS_A_ROUND: Final = 4
_NODE_SECONDS: Final = 15.0
_EMPTYING_SECONDS: Final = HOUR / 2
# A node that is still there by then is at its pool's minimum, or stays for some other reason.
_NODE_REST_SECONDS: Final = 6 * HOUR
_KEEPS_NODE: Final = {
    "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true",
    "karpenter.sh/do-not-disrupt": "true",
}
# Jobs that wait for these reasons lack something other than room.
_NOT_FOR_ROOM: Final = Why.UNTRIED, Why.LIMIT, Why.LIMIT_KEPT


class _Nodes(Value, frozen=True):
    items: tuple[Object, ...] = ()


class Consolidation:
    """The leader's loop that plans moves, and hands them to the mover."""

    def __init__(
        self,
        *,
        client: Client,
        config: Config,
        cache: Cache,
        jobs: Jobs,
        waiting: Waiting,
        pods: Mapping[str, Pod],
        places: Places,
        job_service: JobService,
        disruptions: Disruptions,
        evictor: Evictor,
        autoscalers: Autoscalers,
        not_ready: Callable[[], str | None],
    ) -> None:
        self._client = client
        self._cache = cache
        self._jobs = jobs
        self._waiting = waiting
        self._pods = pods
        self._places = places
        self._job_service = job_service
        self._autoscalers = autoscalers
        self._not_ready = not_ready
        self.store = Store(client, config.namespace, places.news)
        self._mover = Mover(
            client=client,
            settings=config.consolidation,
            cache=cache,
            pods=pods,
            places=places,
            store=self.store,
            disruptions=disruptions,
            evictor=evictor,
            not_ready=not_ready,
        )
        # All by time.monotonic().
        self._search_at = 0.0
        self._nodes_at = 0.0
        self._tried_at: dict[Hashable, float] = {}

    def resume(self) -> None:
        """Call this after loading the store, and after the jobs have taken up their evictions."""
        self._mover.resume()

    async def run(self) -> None:
        retry = Retry(errors=(KubeError,), log=_log, message="pods not moved: %s", seconds=2)
        news = self._places.news
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self.store.informer.run())
                # Without the request, its moves would be taken for withdrawn.
                await self.store.informer.catch_up()
                await reconcile(
                    self._step, on=news, every=_ROUND_SECONDS, gather=_GATHER_SECONDS, retry=retry
                )
        finally:
            self._places.clear()

    async def _step(self) -> None:
        mover, request = self._mover, self.store.request
        await mover.step()
        if self._not_ready():
            return
        is_answered = request and mover.answer and mover.answer.id == request.id
        stages = {m.stage for m in self._places.under_way() if m.purpose is Purpose.REQUEST}
        # A pod whose replacement has its place may still take its whole grace period to end.
        if request and not is_answered and stages <= {Stage.PLACED}:
            await self._answer(request)
        elif time.monotonic() >= self._search_at and mover.allowance.left(time.time()):
            pacer = Pacer()
            pause = await self._search(pacer)
            self._search_at = time.monotonic() + max(_REST * pacer.worked, pause)

    def _scope(self, job: Job | None = None, *, on_demand: bool = False) -> Scope:
        kept, moves = self._job_service.line.kept, list(self._places.under_way())
        shut = kept_from(job, kept) if job else kept.nodes if kept else frozenset()
        emptying = {move.source.node for move in moves if move.purpose is Purpose.SCALE_DOWN}
        most = MOST_MOVES if on_demand else self._mover.allowance.left(time.time())
        return Scope(
            cache=self._cache,
            planner=self._job_service.planner,
            rules=self._mover.rules(on_demand=on_demand),
            most_moves=min(most, MOST_MOVES - len(moves)),
            shut=shut | emptying,
            stuck={move.uid: "it is being moved already" for move in moves},
        )

    async def _answer(self, request: Request) -> None:
        scope = self._scope(on_demand=True)
        freed = await plan_to_free_cards(self._client, scope, list(self._pods.values()))
        # Pods have come and gone during the search. The mover looks at each place again, too.
        taken = (move for move in freed.moves if not still_possible(scope, [move]))
        freed = freed.without({move.old.pod.uid: "its place was taken meanwhile" for move in taken})
        left = freed.left_pods()
        answer = Answer(request.id, freed.spots(), left[:MOST_LEFT], max(len(left) - MOST_LEFT, 0))
        moves = [planned(move, Purpose.REQUEST, until=request.expires) for move in freed.moves]
        _log.info("defragmenting moves=%d cards=%d", len(moves), len(freed.cards))
        self._mover.begin_request(answer, moves)
        await self._mover.save()

    async def _search(self, pacer: Pacer) -> float:
        """Returns the least pause before the next search."""
        uids = [waiter.pod.uid for waiter in self._waiting.all() if waiter.pod.turned_down]
        uids += (job.pod.uid for job in self._jobs.waiting() if job.gang)
        has_autoscaler = self._autoscalers.karpenter or self._autoscalers.cluster_autoscaler
        nodes_are_due = has_autoscaler and time.monotonic() >= self._nodes_at
        if not (uids or nodes_are_due):
            return _ROUND_SECONDS / 2
        if not await pacer.run(self._has_movable()):
            return RETRY_SECONDS
        for job in await pacer.run(self._jobs_to_try(uids)):
            await self._make_room(job, pacer)
        if nodes_are_due and not any(self._places.under_way()):
            self._nodes_at = time.monotonic() + _NODE_SECONDS
            await self._empty_a_node(pacer)
        return _ROUND_SECONDS / 2

    def _has_movable(self) -> Steps[bool]:
        """In most clusters no pod has opted in, and this is all that a search costs."""
        for node in self._cache.nodes():
            if any(self._cache.opt_ins.is_movable(i.pod) for i in self._cache.tenants_on(node)):
                return True
            yield
        return False

    def _jobs_to_try(self, uids: list[str]) -> Steps[list[Job]]:
        """The most urgent job of each kind, of the kinds that have gone longest untried."""
        service, settled, now = self._job_service, time.time() - SETTLE_SECONDS, time.monotonic()
        firsts: dict[Hashable, Job] = {}
        for uid in uids:
            yield
            job = service.waiting_job(uid)
            if job is None or job.since > settled or service.line.why(job.key) in _NOT_FOR_ROOM:
                continue
            # The replacement of an idle pod evicts nobody.
            is_barred = self._cache.barred(job.pod) or self._cache.idle.is_heir(job.pod)
            if is_worth_moves(self._cache, job) and not is_barred:
                kind = service.planner.shape(job), job.priority, self._cache.queue_of(job.pod)
                firsts[kind] = min(firsts.get(kind, job), job, key=lambda each: each.since)
        self._tried_at = tried_at = {kind: self._tried_at.get(kind, 0.0) for kind in firsts}
        due = sorted(
            (kind for kind in firsts if tried_at[kind] < now - RETRY_SECONDS),
            key=lambda kind: (tried_at[kind], -firsts[kind].priority, firsts[kind].since),
        )[:_JOBS_A_ROUND]
        tried_at.update(dict.fromkeys(due, now))
        return sorted(map(firsts.__getitem__, due), key=lambda job: (-job.priority, job.since))

    async def _make_room(self, job: Job, pacer: Pacer) -> None:
        scope = self._scope(job)
        checks = Checks(self._client, scope, self._pods.values())
        for _ in range(ROUNDS):
            made = await pacer.run(make_room(scope, job))
            if made is None:
                return
            if not await checks.hindered(made.moves):
                await self._start(job, made, scope)
                return

    async def _start(self, job: Job, made: RoomMade, scope: Scope) -> None:
        """Record the moves first. From then to the holding of all room there must be no pause."""
        moves = [as_evicted(planned(move, Purpose.JOB, until=0)) for move in made.moves]
        await self._mover.save(coming=moves)
        now = self._job_service.waiting_job(job.pod.uid)
        demands = {info.pod.uid: info.demand for info in now.waiting} if now else {}
        if now is None or demands.keys() != {info.pod.uid for info in job.waiting}:
            return
        members = [(each.info, demands[each.info.pod.uid]) for each in made.plan.members]
        if self._not_ready() or not still_possible(scope, made.moves, members):
            return
        nodes = {move.uid: move.node for move in moves}
        if self._job_service.make_room(now, made.plan, partial(_notice, job, nodes)):
            _log.info("making room job=%s/%s moves=%d", job.namespace, job.name, len(moves))
            self._mover.begin(moves)

    async def _empty_a_node(self, pacer: Pacer) -> None:
        scope, resting = self._scope(), self._mover.resting
        checks = Checks(self._client, scope, self._pods.values())
        needs_pool = not self._autoscalers.cluster_autoscaler
        staying = await pacer.run(
            nodes_that_stay(self._cache, list(self._pods.values()), is_karpenters=needs_pool)
        )
        for _ in range(ROUNDS):
            moves = await pacer.run(empty_a_node(scope, staying=staying | resting.keys()))
            if not moves:
                return
            node = moves[0].old.node
            if await self._is_kept_by_annotation(node):
                resting[node] = round(time.time() + HOUR)
            elif not await checks.hindered(moves) and still_possible(scope, moves):
                _log.info("emptying node=%s moves=%d", node, len(moves))
                resting[node] = round(time.time() + _NODE_REST_SECONDS)
                until = time.time() + _EMPTYING_SECONDS
                self._mover.begin([planned(m, Purpose.SCALE_DOWN, until=until) for m in moves])
                return

    async def _is_kept_by_annotation(self, node: str) -> bool:
        """The cache keeps no Node's annotations."""
        # From the API server's cache: it would otherwise read every Node to find this one.
        query = {"fieldSelector": f"metadata.name={node}", "resourceVersion": "0"}
        found = msgspec.json.decode(await self._client.get(paths.NODES, query), type=_Nodes).items
        return any(each.metadata.annotations.items() & _KEEPS_NODE.items() for each in found)


def _notice(job: Job, nodes: Mapping[str, str], victim: Victim) -> Notice:
    pod = victim.pods[0].pod
    purpose = f"to make room for {job.title}, since this pod has opted in"
    return moved_notice(purpose, nodes[pod.uid], makes_room=True)
