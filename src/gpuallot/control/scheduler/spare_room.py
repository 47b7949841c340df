"""Send to the line the single pods that would fit but for idle pods or background shares."""

import asyncio
import time
from collections.abc import Collection, Hashable
from typing import Final

import msgspec

from gpuallot.control.jobs.pacing import REST, Pace
from gpuallot.control.scheduler.claim_checks import ClaimChecker
from gpuallot.daemon import Changes, reconcile
from gpuallot.dialects.claims import with_claims
from gpuallot.kube.client import KubeError
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims, lacks_claim_names
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import host_of
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.line.enlisting import Enlister
from gpuallot.scheduling.preemption import Preemption
from gpuallot.scheduling.spare import Prospects
from gpuallot.scheduling.waiting import Waiting

_ROUND_SECONDS: Final = 1.0
_MAX_REST_SECONDS: Final = 10.0
# Spare work also appears with no sign, as when a spared pod's time is up.
_LOOK_AGAIN_SECONDS: Final = 30.0
_NO_DEMAND: Final = PodDemand(containers={}, stages=((),))


class SpareRoom:
    """Looks for such pods. The line then chooses the victims, and holds their room."""

    def __init__(
        self,
        *,
        cache: Cache,
        waiting: Waiting,
        enlister: Enlister,
        preemption: Preemption,
        claim_checker: ClaimChecker,
        changes: Changes,
        preempt: bool,
    ) -> None:
        self._cache = cache
        self._waiting = waiting
        self._enlister = enlister
        self._preemption = preemption
        self._claim_checker = claim_checker
        self._changes = changes
        self._preempt = preempt
        # All by UID: the pods that were turned down, the cache's version when each was last looked
        # at, and what those with claims of their own ask in all.
        self._refused: dict[str, Pod] = {}
        self._looked_at: dict[str, int] = {}
        self._with_claims: dict[str, PodDemand] = {}
        self._look_again_at = 0.0
        self._prospects: tuple[int, float, Prospects] | None = None

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and _waits_for_room(new):
            self._refused[new.uid] = new
        elif old and self._refused.pop(old.uid, None):
            self._looked_at.pop(old.uid, None)
            self._with_claims.pop(old.uid, None)

    async def takes(self, pod: Pod, demand: PodDemand) -> bool:
        """Send the pod to the line now if spare work is in its way, and say whether it went."""
        if self._is_in_line(pod) or not self._cache.may_have_spare_work:
            return False
        nodes = self._waiting.open_nodes.of(pod)
        helps = await self._helps(self._current_prospects(), pod, demand, nodes, Pace())
        if helps:
            self._enlister.insist(pod.uid)
            self._changes.notify()
        return helps

    async def run(self) -> None:
        await reconcile(self._step, every=_ROUND_SECONDS)

    async def _step(self) -> None:
        cache = self._cache
        if time.monotonic() >= self._look_again_at:
            self._look_again_at = time.monotonic() + _LOOK_AGAIN_SECONDS
            self._looked_at.clear()
        if not cache.may_have_spare_work:
            return
        version, pace = cache.version, Pace()
        due = [p for uid, p in self._refused.items() if self._looked_at.get(uid, 0) < version]
        due = [pod for pod in due if not self._is_in_line(pod)]
        if due:
            await self._look_at(due, version, pace)
        await asyncio.sleep(min(REST * pace.wasted, _MAX_REST_SECONDS))

    async def _look_at(self, pods: list[Pod], version: int, pace: Pace) -> None:
        cache, prospects = self._cache, self._current_prospects()
        # Most pods were last looked at together, and a job's replicas have one answer.
        improved: dict[tuple[int, str], frozenset[str]] = {}
        answers: dict[Hashable, bool] = {}
        for pod in pods:
            since = self._looked_at.get(pod.uid, 0), pod.namespace
            if since not in improved:
                improved[since] = frozenset(cache.improved_since(*since)).intersection(
                    prospects.nodes
                )
            if improved[since]:
                demand = await self._demand_of(pod)
                if demand is None:
                    continue
                nodes = improved[since] & self._waiting.open_nodes.of(pod)
                shape = self._shape(pod, demand), nodes
                if shape not in answers:
                    answers[shape] = await self._helps(prospects, pod, demand, nodes, pace)
                if answers[shape] and pod.uid in self._refused:
                    self._enlister.enlist(self._refused[pod.uid])
                    self._changes.notify()
            if pod.uid in self._refused:
                self._looked_at[pod.uid] = version
            await pace.step()

    def _is_in_line(self, pod: Pod) -> bool:
        """Or has its room already."""
        return bool(self._enlister.jobs.key_of(pod.uid) or self._cache.holder(pod.uid))

    def _current_prospects(self) -> Prospects:
        """A burst of refusals shares one walk over the spare work."""
        version, now = self._cache.version, time.monotonic()
        if not (self._prospects and self._prospects[0] == version and now < self._prospects[1]):
            made = Prospects(self._cache, self._preemption, preempt=self._preempt)
            self._prospects = version, now + _ROUND_SECONDS, made
        return self._prospects[2]

    async def _helps(
        self, prospects: Prospects, pod: Pod, demand: PodDemand, nodes: Collection[str], pace: Pace
    ) -> bool:
        for helps in prospects.tries(pod, demand, nodes):
            if helps:
                return True
            await pace.step()
        return False

    def _shape(self, pod: Pod, demand: PodDemand) -> bytes:
        cache, spec = self._cache, pod.spec
        rights = spec.priority, spec.preemption_policy, cache.idle.is_heir(pod)
        is_background = cache.read(pod).is_background
        return msgspec.msgpack.encode(
            (demand, host_of(pod), cache.allowed(pod), rights, is_background)
        )

    async def _demand_of(self, pod: Pod) -> PodDemand | None:
        """With its own claims. None for no GPU, and while those can't be read."""
        limits = self._cache.read(pod).demand
        if not has_own_claims(pod):
            return limits
        demand = self._with_claims.get(pod.uid)
        if demand is None:
            try:
                claims = [] if lacks_claim_names(pod) else await self._claim_checker.claims_of(pod)
            except KubeError:
                return None
            demand = with_claims(limits or _NO_DEMAND, claims)
            if claims and pod.uid in self._refused:
                self._with_claims[pod.uid] = demand
        return demand if demand.containers else None


def _waits_for_room(pod: Pod) -> bool:
    spec = pod.spec
    if spec.node_name or spec.scheduler_name != names.SCHEDULER or not pod.turned_down:
        return False
    return not pod.metadata.deletion_timestamp and set(pod.gates) <= {names.ROOM_GATE}
