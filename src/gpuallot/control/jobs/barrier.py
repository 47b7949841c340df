"""Steer each member of a gang to its planned node, and bind none until all have come that far.

kube-scheduler binds each pod in a goroutine of its own, and counts the pod on its node meanwhile.
So when the last needed member's bind call arrives, all have passed every stock filter together.
"""

import asyncio
import dataclasses
from collections.abc import Collection
from typing import Final

from msgspec.structs import replace

from gpuallot.control.jobs.attempt import Attempt, Seat, Stage
from gpuallot.control.jobs.attempts import Attempts
from gpuallot.control.scheduler.binder import Binder, Choice, NotBoundError
from gpuallot.dialects import BadDemandError
from gpuallot.dialects.gangs import member_of
from gpuallot.kube.client import KubeError
from gpuallot.model.claims import has_own_claims
from gpuallot.model.pod import Pod
from gpuallot.placement.nodes import Offer
from gpuallot.placement.refusal import Refusal
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.planning.plan import JobPlan, Placed
from gpuallot.scheduling.planning.planner import Planner

# More would wait for a connection, and use up the time in which a Binding may land.
_BINDINGS_AT_ONCE: Final = 32


class NoSeatError(Exception):
    """A member can go to no node just now. The message is for its user."""


class _SupersededError(NotBoundError):
    """A later bind call speaks for the member, which keeps its seat."""


class Barrier:
    """Answers the scheduler's filter and bind calls for the members of gangs."""

    def __init__(
        self, *, cache: Cache, jobs: Jobs, attempts: Attempts, planner: Planner, binder: Binder
    ) -> None:
        self._cache = cache
        self._jobs = jobs
        self._attempts = attempts
        self._planner = planner
        self._binder = binder
        self._sending = asyncio.Semaphore(_BINDINGS_AT_ONCE)

    def holds_back(self, pod: Pod) -> bool:
        """Whether the pod is a member that has yet to pass. Our watch may not have brought it."""
        is_member = self._jobs.is_member(pod.uid) or member_of(pod) is not None
        return is_member and not self._cache.is_placed(pod.uid)

    def planned_node(self, pod: Pod) -> str:
        """Raises NoSeatError."""
        return self._seat_of(pod)[1].info.node

    def pin(self, pod: Pod, nodes: Collection[str]) -> str:
        """The member's node among those that the stock filters passed. Raises NoSeatError."""
        attempt, seat = self._seat_of(pod)
        if seat.info.node not in nodes:
            self._replan(attempt, seat, nodes)
        if seat.turn and not seat.turn.done():
            # The scheduler has started again, and counts the pod on no node.
            seat.turn.set_exception(_SupersededError("the scheduler has chosen again"))
            if seat.is_needed:
                attempt.awaited.add(pod.uid)
        if not seat.is_filtered:
            seat.is_filtered = True
            attempt.moved()
        return seat.info.node

    def _seat_of(self, pod: Pod) -> tuple[Attempt, Seat]:
        attempt = self._attempts.of(pod.uid)
        if attempt is None:
            self._attempts.heard_of(pod.uid)
            raise NoSeatError("the pod waits with its gang; see the gang's event JobWaiting")
        if attempt.stage is Stage.CLEARING:
            raise NoSeatError("its gang waits for evicted pods to leave")
        return attempt, attempt.seats[pod.uid]

    def _replan(self, attempt: Attempt, seat: Seat, nodes: Collection[str]) -> None:
        """Find the member another node beside the others, or end its part. Raises NoSeatError."""
        cache, pod = self._cache, seat.info.pod
        job = self._jobs.get(attempt.job.key) or attempt.job
        others = tuple(each.info for each in attempt.seats.values() if each is not seat)
        asks = tuple(info for info in attempt.job.waiting if info.pod.uid == pod.uid)
        alone = dataclasses.replace(job, waiting=asks, bound=job.bound + others, needed=1)
        view = cache.without(pod.uid)
        plan = self._planner.plan_job(view, alone, among=nodes)
        if isinstance(plan, JobPlan) and plan.members:
            seat.demand = asks[0].demand
            self._attempts.hold(attempt, plan.members[0])
            return
        why = self._attempts.turn_away(attempt, pod, nodes)
        raise NoSeatError(f"its gang can't start: {why}")

    async def bind(self, choice: Choice) -> None:
        """Wait for the others, and then bind. Raises NotBoundError, BadDemandError or KubeError."""
        pod = choice.pod
        try:
            attempt, seat = self._seat_of(pod)
        except NoSeatError as error:
            await self._binder.give_claims_back(pod)
            raise NotBoundError(str(error)) from None
        try:
            await self._prepare(attempt, seat, choice)
            await self._gather(attempt, seat)
            async with self._sending:
                await self._binder.bind(choice, has_ticket=True)
        except _SupersededError:
            raise
        except (NotBoundError, BadDemandError, KubeError) as error:
            await self._withdraw(attempt, pod, error)
            raise
        attempt.moved()

    async def _withdraw(self, attempt: Attempt, pod: Pod, error: Exception) -> None:
        # A Binding that got no answer may yet land, and until then the member is not planned again.
        if self._cache.is_placed(pod.uid) or self._keeps_seat(attempt, pod):
            return
        self._attempts.drop(attempt, pod.uid, f"its member {pod.name} was not bound: {error}")
        if has_own_claims(pod):
            await self._binder.give_claims_back(pod)

    def _keeps_seat(self, attempt: Attempt, pod: Pod) -> bool:
        """Once others are bound, a needed member's room waits for the scheduler's next try."""
        seat = attempt.seats.get(pod.uid)
        if not (seat and seat.is_needed and attempt.stage is Stage.BINDING):
            return False
        demand = seat.demand
        offer = self._cache.offer(pod, demand, seat.info.node) if demand else None
        if isinstance(offer, Offer):
            self._attempts.hold(attempt, Placed(seat.info, offer))
        return demand is None or isinstance(offer, Offer)

    async def _prepare(self, attempt: Attempt, seat: Seat, choice: Choice) -> None:
        """Do all that can fail for one member alone, while that still undoes nothing."""
        pod, node = choice
        if node != seat.info.node or not seat.is_filtered:
            await self._binder.give_claims_back(pod)
            raise _SupersededError(f"the scheduler chose {node} for an earlier plan")
        if attempt.stage is Stage.GATHERING:
            attempt.moved()
        if has_own_claims(pod):
            self._hold_limits_only(attempt, seat, pod)
            await self._binder.check(pod)
        await self._binder.write_ticket(choice)
        if attempt.seats.get(pod.uid) is not seat:
            raise NotBoundError("its gang's plan has failed")
        # This copy has the names of its claims.
        seat.info = replace(seat.info, pod=pod)

    def _hold_limits_only(self, attempt: Attempt, seat: Seat, pod: Pod) -> None:
        """The scheduler has allocated its claims, which from now on hold their own cards."""
        cache, node = self._cache, seat.info.node
        demand = cache.demand_of(pod)
        offer = cache.offer(pod, demand, node) if demand else None
        if isinstance(offer, Refusal):
            raise NotBoundError(f"{node} no longer fits: beside what its claims have, {offer}")
        holding = offer.placement.holding if offer else None
        seat.demand = demand
        self._attempts.hold(attempt, Placed(replace(seat.info, holding=holding), offer))

    async def _gather(self, attempt: Attempt, seat: Seat) -> None:
        if attempt.stage is Stage.BINDING:
            return
        turn = seat.turn = asyncio.get_running_loop().create_future()
        was_awaited = seat.info.pod.uid in attempt.awaited
        attempt.awaited.discard(seat.info.pod.uid)
        if was_awaited and not attempt.awaited:
            await self._open(attempt)
        try:
            why = await turn
        finally:
            if seat.turn is turn:
                seat.turn = None
        if why:
            raise NotBoundError(why)

    async def _open(self, attempt: Attempt) -> None:
        """Look at everything once more, since the first members may have waited for minutes."""
        needed = [seat.info for seat in attempt.seats.values() if seat.is_needed]
        try:
            await self._binder.check_all([Choice(info.pod, info.node) for info in needed])
        except (NotBoundError, BadDemandError, KubeError) as error:
            self._attempts.fail(attempt, str(error))
        if attempt.is_over or attempt.awaited or attempt.stage is Stage.BINDING:
            return
        job = self._jobs.get(attempt.job.key)
        if job is None or job.problem or not job.suffices([info.pod for info in needed]):
            self._attempts.fail(attempt, "it has changed since its plan", pauses=False)
            return
        attempt.stage = Stage.BINDING
        self._attempts.news.notify()
        for seat in attempt.seats.values():
            if seat.turn and not seat.turn.done():
                seat.turn.set_result("")
