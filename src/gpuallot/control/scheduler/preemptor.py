"""Preempt for pods that only we turned down, since kube-scheduler won't do so for an extender."""

import asyncio
import logging
import time
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Final, NamedTuple

import msgspec

from gpuallot.control.metrics.collector import Decisions
from gpuallot.control.scheduler.notices import outranked_by_pod
from gpuallot.control.scheduler.spare_room import SpareRoom
from gpuallot.control.scheduler.wake import wake
from gpuallot.daemon import Changes, reconcile
from gpuallot.dialects.gangs import member_of
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.eviction import Evictor
from gpuallot.kube.pods import nominate, nominated_node
from gpuallot.model.budget import Budget
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import host_of
from gpuallot.placement.victims import harm
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.line.enlisting import Enlister
from gpuallot.scheduling.preemption import Preemption, PreemptionPlan
from gpuallot.scheduling.reservations import State
from gpuallot.scheduling.waiting import Waiter, Waiting

_log = logging.getLogger(__name__)

# Of the nodes whose pods have the lowest priority, this many that would do are compared.
_COMPARED: Final = 256
# How long the room stays held once it is free.
_GRACE_SECONDS: Final = 30.0
# Once some victims have gone for a pod, the rest are tried again this often, for this long.
_RETRY_SECONDS: Final = 5.0
_FINISH_SECONDS: Final = 60.0
# Victims also appear with no sign to the scheduler: a card recovers, or a spared pod's time is up.
_LOOK_AGAIN_SECONDS: Final = 30.0
_NODES_AT_A_TIME: Final = 128
_ROUND_SECONDS: Final = 1.0
_GATHER_SECONDS: Final = 0.05


class Proposal(NamedTuple):
    """What kube-scheduler would evict from one node, for CPU, RAM or a count of devices."""

    victims: list[str]
    broken_budgets: int


class Preemptor:
    """Evicts pods of lower priority, and holds their room for the pod that needs it."""

    def __init__(
        self,
        *,
        client: Client,
        cache: Cache,
        waiting: Waiting,
        enlister: Enlister,
        preemption: Preemption,
        evictor: Evictor,
        spare_room: SpareRoom,
        pods: Mapping[str, Pod],
        changes: Changes,
        decisions: Decisions,
        enabled: bool,
    ) -> None:
        self._client = client
        self._cache = cache
        self._waiting = waiting
        self._enlister = enlister
        self._pods = pods
        self._changes = changes
        self._decisions = decisions
        self._enabled = enabled
        self._preemption = preemption
        self._evictor = evictor
        self._spare_room = spare_room
        self._look_again_at = 0.0
        self._reviewed_at = 0.0
        # The pods for which only some victims have gone, by UID, and when to give their room up.
        self._unfinished: dict[str, float] = {}

    def on_budget(self, old: Budget | None, new: Budget | None) -> None:
        if self._preemption.on_budget(old, new):
            self._look_again_at = 0.0
            self._changes.notify()

    async def amend(
        self, pod: Pod, demand: PodDemand | None, proposals: Mapping[str, Proposal]
    ) -> dict[str, list[str]]:
        """The scheduler's proposals that may be carried out, each with all its victims."""
        hold = self._cache.held(pod.uid)
        # A member alone would evict for a placement that may never be complete.
        if member_of(pod) or (hold and hold.is_planned) or self._cache.idle.is_heir(pod):
            return {}
        if demand and not hold and await self._spare_room.takes(pod, demand):
            return {}
        left = {node: each for node, each in proposals.items() if not self._is_the_lines(pod, each)}
        if demand is None:
            return {node: each.victims for node, each in left.items()}
        chosen = await self._least_harmful_of(pod, demand, left)
        victims = (info.pod for node in proposals for info in self._cache.tenants_on(node))
        if not chosen and (len(left) < len(proposals) or self._has_member(victims)):
            self._leave_to_the_line(pod)
        return chosen

    def _is_the_lines(self, pod: Pod, proposal: Proposal) -> bool:
        """Only the line evicts a gang whole, and knows whether a queue has cards to reclaim."""
        if any(map(self._enlister.jobs.is_member, proposal.victims)):
            return True
        return bool(self._cache.queue_of(pod)) and any(map(self._cache.holder, proposal.victims))

    def _has_member(self, pods: Iterable[Pod]) -> bool:
        return any(self._enlister.jobs.is_member(pod.uid) for pod in pods)

    def _leave_to_the_line(self, pod: Pod) -> None:
        if self._enabled:
            self._enlister.insist(pod.uid)
            self._changes.notify()

    async def _least_harmful_of(
        self, pod: Pod, demand: PodDemand, proposals: Mapping[str, Proposal]
    ) -> dict[str, list[str]]:
        """The one proposal that does least harm once it frees cards too, or none that would."""
        options = []
        for node, proposal in proposals.items():
            if amended := self._amended(pod, demand, node, proposal):
                _, victims = amended
                harmed = harm([victim.spec.priority for victim in victims])
                options.append((proposal.broken_budgets, harmed, node))
            await asyncio.sleep(0)
        if not options:
            return {}
        broken, harmed, node = min(options)
        # The scheduler doesn't look at the nodes that only we turned down, which we are about to.
        waiter = self._waiting.get(pod.uid) if pod.uid in self._waiting.refused else None
        own = await self._least_harmful(waiter) if waiter and self._may_preempt(waiter) else None
        if own and (broken or own.harm[:2] < harmed[:2]):
            return {}
        amended = self._amended(pod, demand, node, proposals[node])
        if amended is None:
            return {}
        found, victims = amended
        self._hold(pod, found)
        self._decisions.preemptions.inc(len(found.victims))
        self._evictor.expect(victims)
        return {node: [*proposals[node].victims, *(victim.uid for victim in found.victims)]}

    def _amended(
        self, pod: Pod, demand: PodDemand, node: str, proposal: Proposal
    ) -> tuple[PreemptionPlan, list[Pod]] | None:
        """With all the victims, the scheduler's and ours."""
        hold = self._cache.reservation(pod.uid, State.NOMINATED)
        if hold and hold.node != node:
            return None
        going = list(filter(None, map(self._pods.get, proposal.victims)))
        found = self._preemption.clear(pod, demand, node, going)
        if (
            found is None
            or (found.victims and not self._enabled)
            or self._has_member(found.victims)
        ):
            return None
        return found, [*going, *found.victims]

    def resume(self) -> None:
        """After a restart: hold again the room that victims are leaving for a nominated pod."""
        self._evictor.expire()
        for waiter in sorted(self._waiting.all(), key=lambda waiter: -waiter.pod.spec.priority):
            pod = waiter.pod
            node = nominated_node(pod)
            leaving = self._preemption.leaving(node)
            offer = self._cache.offer_without(pod, waiter.demand, node, leaving) if node else None
            if offer:
                self._hold(pod, PreemptionPlan(offer, [], []))

    async def run(self) -> None:
        await reconcile(self._step, on=self._changes, every=_ROUND_SECONDS, gather=_GATHER_SECONDS)

    async def _step(self) -> None:
        await self._review_holds()
        await self.finish(time.monotonic())
        hopeless: set[Hashable] = set()
        for waiter in self._waiting.take_refused():
            if node := await self._choose_node(waiter, hopeless):
                await self._preempt(waiter, node)
        if time.monotonic() >= self._look_again_at:
            await self._look_again(hopeless)

    async def _look_again(self, hopeless: set[Hashable]) -> None:
        self._look_again_at = time.monotonic() + _LOOK_AGAIN_SECONDS
        for waiter in self._waiting.all():
            # The stock filters may have shut its nodes since, and we would evict in vain.
            if await self._choose_node(waiter, hopeless):
                await wake(self._client, waiter.pod)

    async def _choose_node(self, waiter: Waiter, hopeless: set[Hashable]) -> str | None:
        # A round of many pods can take longer than a hold lasts.
        await self._review_holds()
        await asyncio.sleep(0)
        if not self._may_preempt(waiter):
            return None
        # A job's replicas have one answer.
        pod, spec = waiter.pod, waiter.pod.spec
        asks = waiter.demand, spec.priority, host_of(pod), spec.affinity, self._cache.allowed(pod)
        shape = msgspec.msgpack.encode(asks), waiter.nodes
        if shape in hopeless or await self._spare_room.takes(pod, waiter.demand):
            return None
        found = await self._least_harmful(waiter)
        if found is None:
            hopeless.add(shape)
        return found.offer.node if found else None

    async def _preempt(self, waiter: Waiter, node: str) -> None:
        """The search let other pods come and go, so everything is looked at again."""
        pod, demand = waiter.pod, waiter.demand
        if (
            not self._may_preempt(waiter)
            or self._cache.rank(pod, demand, list(waiter.nodes or ())).best()
        ):
            return
        found = self._preemption.clear(pod, demand, node)
        if found and self._has_member(found.victims):
            self._leave_to_the_line(pod)
        elif not (found and await self._carry_out(pod, found)):
            # Other victims may do. The scheduler's back-off sets the pace of these tries.
            await wake(self._client, pod)

    async def finish(self, now: float) -> None:
        """Go on with the preemptions that failed halfway, with the same victims or others."""
        for uid, until in list(self._unfinished.items()):
            hold, waiter = self._cache.reservation(uid, State.NOMINATED), self._waiting.get(uid)
            if not (hold and waiter):
                del self._unfinished[uid]
            elif now > until:
                del self._unfinished[uid]
                await self._give_up(waiter.pod)
            elif found := self._preemption.clear(waiter.pod, waiter.demand, hold.node):
                await self._carry_out(waiter.pod, found)

    async def _carry_out(self, pod: Pod, plan: PreemptionPlan) -> bool:
        """Hold the room and evict the victims. False if that failed before it had cost any."""
        self._hold(pod, plan)
        node = plan.offer.node
        try:
            is_paid = await self._evict(pod, plan)
        except KubeError as error:
            _log.warning("not preempted pod=%s node=%s: %s", pod.full_name, node, error)
            is_paid = pod.uid in self._unfinished
            if not is_paid:
                self._release(pod)
                return False
            for victim in plan.victims:
                self._preemption.spare(victim, time.monotonic() + _RETRY_SECONDS)
        else:
            self._unfinished.pop(pod.uid, None)
        # The room is paid for by now, so it stays held even if this fails.
        with suppress(KubeError):
            if is_paid:
                await nominate(self._client, pod, node)
        return True

    def _may_preempt(self, waiter: Waiter) -> bool:
        pod, cache, preemption = waiter.pod, self._cache, self._preemption
        if not (self._enabled and waiter.nodes and preemption.outranks_any(pod)):
            return False
        if cache.held(pod.uid) or cache.is_placed(pod.uid) or self._waiting.is_apart(pod.uid):
            return False
        if cache.idle.is_heir(pod):
            return False
        return self._is_wanted(pod) and not cache.exceeds_quota(pod, waiter.demand)

    def _is_wanted(self, pod: Pod) -> bool:
        known = self._pods.get(pod.uid)
        return known is not None and not known.metadata.deletion_timestamp

    async def _least_harmful(self, waiter: Waiter) -> PreemptionPlan | None:
        """The scheduler and the webhook must not wait for the search, so it pauses often."""
        pod, nodes, best, compared = waiter.pod, list(waiter.nodes or ()), None, 0
        promising: list[tuple[float, str]] = []
        for start in range(0, len(nodes), _NODES_AT_A_TIME):
            promising += self._preemption.promising(pod, nodes[start : start + _NODES_AT_A_TIME])
            await asyncio.sleep(0)
        for lowest, node in sorted(promising):
            # No later node can do with less than one pod of its lowest priority.
            if best and (
                best.harm[:2] <= (lowest, 1) or (compared >= _COMPARED and best.harm[0] <= lowest)
            ):
                break
            if found := self._preemption.clear(pod, waiter.demand, node):
                best, compared = min(best or found, found, key=lambda c: c.harm), compared + 1
            await asyncio.sleep(0)
        return best

    def _hold(self, pod: Pod, plan: PreemptionPlan) -> None:
        for uid in plan.displaced:
            self._release(self._cache.reservations[uid].pod)
        self._cache.hold(pod, plan.offer, time.monotonic() + _GRACE_SECONDS, nominated=True)

    def _release(self, pod: Pod) -> None:
        self._cache.release(pod.uid)
        self._changes.notify()

    async def _give_up(self, pod: Pod) -> None:
        self._release(pod)
        self._waiting.untried(pod.uid)
        # Other victims may do.
        if self._is_wanted(pod):
            await wake(self._client, pod)

    async def _evict(self, pod: Pod, plan: PreemptionPlan) -> bool:
        """Evict the victims in turn. Returns whether any was there. Raises KubeError."""
        there = await self._evictor.rehearse(plan.victims)
        # Meanwhile the pod may have been deleted, or have found room.
        if not (self._cache.reservation(pod.uid, State.NOMINATED) and self._is_wanted(pod)):
            return False
        has_evicted = False
        for victim in there:
            if await self._evictor.evict(victim, outranked_by_pod(victim, pod, plan.offer.node)):
                has_evicted = True
                self._decisions.preemptions.inc()
                # Until the last has gone, a failure must leave the room held.
                self._unfinished.setdefault(pod.uid, time.monotonic() + _FINISH_SECONDS)
        return has_evicted

    async def _review_holds(self) -> None:
        """A nomination lasts while its victims are on their way out, and a little longer."""
        if time.monotonic() < self._reviewed_at + _ROUND_SECONDS:
            return
        cache = self._cache
        self._evictor.expire()
        for uid in list(cache.reservations):
            hold = cache.reservation(uid, State.NOMINATED)
            if hold is None or hold.is_planned:
                continue
            pod, node = hold.pod, hold.node
            waiter = self._waiting.get(uid) if self._is_wanted(pod) else None
            leaving = self._preemption.leaving(node)
            unfinished = uid in self._unfinished
            if not (
                waiter and (unfinished or cache.offer_without(pod, waiter.demand, node, leaving))
            ):
                await self._give_up(pod)
            elif not cache.offer_without(pod, waiter.demand, node):
                cache.renew(hold, time.monotonic() + _GRACE_SECONDS)
            await asyncio.sleep(0)
        self._reviewed_at = time.monotonic()
