"""Hand a planned job's members to the scheduler, and give up on those that don't come back."""

import asyncio
import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import Final

from msgspec.structs import replace

from gpuallot.control.jobs.attempt import Attempt, Seat, Stage
from gpuallot.control.jobs.attempts import Attempts
from gpuallot.daemon import reconcile
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import CONTROL, lift_gates, mark_planned, requeue, tell, timestamp
from gpuallot.model import names
from gpuallot.model.text import counted
from gpuallot.placement.nodes import Offer
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.planning.plan import Placed

_log = logging.getLogger(__name__)

_GATES_AT_ONCE: Final = 16
_ROUND_SECONDS: Final = 1.0
# With no step by any member. The scheduler's own back-off lasts up to 10 s.
_PATIENCE_SECONDS: Final = 15.0
# For room that cost evictions, for a scheduler that is busy with others, and for new volumes.
_MORE_PATIENCE_SECONDS: Final = 60.0
_VOLUME_SECONDS: Final = 300.0
_IDLE_SECONDS: Final = 2.0
_LOOK_SECONDS: Final = 0.05
_CLAIMS_SECONDS: Final = 0.2


class Launcher:
    """Lifts the gates of each attempt whose room is free, and watches over it from then on."""

    def __init__(self, *, client: Client, cache: Cache, attempts: Attempts) -> None:
        self._client = client
        self._cache = cache
        self._attempts = attempts
        self._lifting = asyncio.Semaphore(_GATES_AT_ONCE)
        # When the scheduler last asked about any pod. By time.monotonic().
        self.asked_at = 0.0

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                step = partial(self._step, tasks)
                await reconcile(step, on=self._attempts.news, every=_ROUND_SECONDS)
        finally:
            self._attempts.abandon_all()

    async def _step(self, tasks: asyncio.TaskGroup) -> float | None:
        again = None
        for attempt in self._attempts:
            if attempt.stage is not Stage.CLEARING:
                if seat := self._unheard(attempt):
                    tasks.create_task(self._requeue(seat))
                self._review(attempt, time.monotonic())
            elif attempt.victims:
                continue
            elif self._take_room(attempt):
                tasks.create_task(self._launch(attempt))
            else:
                again = _CLAIMS_SECONDS
        return again

    def _take_room(self, attempt: Attempt) -> bool:
        """Whether its room is free, now that its victims have gone.

        Their claims go a moment later. Or a card has failed, or a pod has come by `nodeName`.
        """
        is_late = time.monotonic() > attempt.moved_at + _PATIENCE_SECONDS
        for uid, seat in list(attempt.seats.items()) if attempt.is_paid else ():
            info, demand = seat.info, seat.demand
            if attempt.is_over or demand is None:
                continue
            offer = self._cache.offer(info.pod, demand, info.node)
            if isinstance(offer, Offer):
                info = replace(info, holding=offer.placement.holding)
                self._attempts.hold(attempt, Placed(info, offer))
            elif is_late:
                self._attempts.drop(attempt, uid, f"{info.node} no longer fits: {offer}")
            else:
                return False
        attempt.stage = Stage.GATHERING
        attempt.moved()
        return not attempt.is_over

    async def _launch(self, attempt: Attempt) -> None:
        """A member that must be near other pods goes last, since those may be its fellows."""
        job, seats, now = attempt.job, list(attempt.seats.values()), timestamp()
        first = [seat for seat in seats if not seat.info.pod.spec.affinity.pod_affinity.required]
        await self._release(attempt, iter(first), now)
        if len(first) < len(seats):
            while not attempt.is_over and any(s.is_needed and not s.is_filtered for s in first):  # noqa: ASYNC110
                await asyncio.sleep(_LOOK_SECONDS)
            await self._release(attempt, (seat for seat in seats if not seat.is_released), now)
        if job.gang and not job.bound:
            await self._attempts.news.until(lambda: attempt.is_over)
            await self._tell_start(attempt)

    async def _tell_start(self, attempt: Attempt) -> None:
        job, bound = attempt.job, attempt.bound
        if job.suffices([seat.info.pod for seat in bound]):
            nodes = counted(len({seat.info.node for seat in bound}), "node")
            where = f"{nodes} {attempt.domain}".strip()
            message = f"The {job.title} was bound, with {counted(len(bound), 'member')} on {where}."
            await tell(self._client, job.pod, "", "JobStarted", message, False, CONTROL)

    async def _release(self, attempt: Attempt, seats: Iterator[Seat], now: str) -> None:
        async def work() -> None:
            for seat in seats:
                async with self._lifting:
                    if seat.info.pod.uid in attempt.seats:
                        await self._release_one(attempt, seat, now)

        await asyncio.gather(*(work() for _ in range(min(len(attempt.seats), _GATES_AT_ONCE))))

    async def _release_one(self, attempt: Attempt, seat: Seat, now: str) -> None:
        pod, job = seat.info.pod, attempt.job
        seat.is_released = True
        # The scheduler retries a pod that it has turned down when the pod changes.
        annotations = {} if seat.was_gated else {names.WOKEN: now}
        if job.gang and not job.bound and seat.is_needed:
            annotations[names.PLANNED] = now
        try:
            if job.gang and pod.turned_down and not (seat.was_gated or seat.is_filtered):
                await mark_planned(self._client, pod, annotations)
            else:
                await lift_gates(self._client, pod, names.GATES, annotations)
        except KubeError as error:
            self._attempts.drop(attempt, pod.uid, f"pod {pod.name} can't be changed: {error}")
        attempt.moved()

    def _unheard(self, attempt: Attempt) -> Seat | None:
        """A member that the idle scheduler has not retried, the first time that there is one."""
        quiet_since = max(attempt.moved_at, self.asked_at)
        if attempt.is_requeued or time.monotonic() < quiet_since + _IDLE_SECONDS:
            return None
        attempt.is_requeued = True
        seats = (seat for seat in attempt.seats.values() if seat.is_released)
        return next((seat for seat in seats if not (seat.is_filtered or seat.was_gated)), None)

    async def _requeue(self, seat: Seat) -> None:
        """It ignores the touch of a pod that lacked some resource."""
        pod = seat.info.pod
        try:
            if not pod.status.nominated_node_name:
                await requeue(self._client, pod, seat.info.node)
        except KubeError as error:
            _log.info("not requeued pod=%s: %s", pod.full_name, error)

    def _review(self, attempt: Attempt, now: float) -> None:
        """The scheduler never says that it has given up on a pod."""
        quiet = now - attempt.moved_at
        is_busy = now - self.asked_at < _IDLE_SECONDS
        if quiet < (_MORE_PATIENCE_SECONDS if attempt.is_paid or is_busy else _PATIENCE_SECONDS):
            return
        cache = self._cache
        late = [s for uid, s in attempt.seats.items() if not (s.turn or cache.is_placed(uid))]
        # The scheduler makes and binds a pod's volumes before it calls us.
        is_gathering = attempt.stage is Stage.GATHERING and attempt.job.gang
        if is_gathering and all(seat.is_filtered for seat in late) and quiet < _VOLUME_SECONDS:
            return
        for seat in sorted(late, key=lambda seat: seat.is_filtered or not seat.is_released):
            pod = seat.info.pod
            why = f"kube-scheduler did not bind pod {pod.name} in {quiet:.0f} s"
            drop = self._attempts.drop if seat.is_filtered else self._attempts.drop_stuck
            drop(attempt, pod.uid, why)
