"""A pod's claims at its bind: do the cards that the scheduler chose still fit, and if not, undo it.

kube-scheduler allocates claims from the agents' slices, which lag behind the grants that we make.
So the cache has the last word, and an allocation that collides is taken back.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from gpuallot.daemon import Changes
from gpuallot.dialects import demand_or_none
from gpuallot.dialects.claims import refusal, tangle_of, with_claims
from gpuallot.kube.claims import deallocate, get_claim, reallocate
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import get_pod
from gpuallot.model.claims import (
    ResourceClaim,
    has_our_names,
    has_own_claims,
    lacks_claim_names,
    names_some_claims,
    own_claims,
)
from gpuallot.model.ledger import Ledger
from gpuallot.model.pod import Pod
from gpuallot.model.tickets import TICKET_PREFIX, is_ticket
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.claims import Use, moves
from gpuallot.scheduling.waiting import TooSmall, find_too_small

_log = logging.getLogger(__name__)

_WATCH_SECONDS: Final = 2.0
_POLL_SECONDS: Final = 0.005
# Far longer than the scheduler's copy of a claim can lag.
_DOUBTED_SECONDS: Final = 300.0
_UNSEEN: Final = "control has not seen its allocation yet"


class _Undone(NamedTuple):
    at: float
    # Where the scheduler's choice of cards collided.
    nodes: set[str]


class ClaimChecker:
    """Checks a pod's own claims before its bind, and deallocates those that collide."""

    def __init__(
        self,
        client: Client,
        cache: Cache,
        pods: Mapping[str, Pod],
        changes: Changes,
        follows_claims: Callable[[], bool],
    ) -> None:
        self._client = client
        self._cache = cache
        self._pods = pods
        self._changes = changes
        # Not where the API server has only an earlier version of DRA, or we may not read claims.
        self._follows_claims = follows_claims
        # By namespace and name: two pods that share a claim must get one answer.
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        # Of two claims that collide, the second must find the first gone, or both would go.
        self._resolving = asyncio.Lock()
        # When each pod's claims were deallocated, oldest first. The scheduler may not know yet.
        self._undone: dict[str, _Undone] = {}

    async def problem(self, pod: Pod) -> str | None:
        """Why the pod can't be bound with its claims as they are. Raises KubeError.

        The answer holds until the caller next waits.
        """
        # No webhook has seen such a pod, and a template of that name may be for anything.
        if any(map(is_ticket, pod.spec.resource_claims)) and not demand_or_none(pod):
            return f"it asks for no GPU, and the name {TICKET_PREFIX} is for gpuallot's own claims"
        if not (has_own_claims(pod) and self._follows_claims()):
            return None
        if lacks_claim_names(pod) and names_some_claims(pod):
            return "its status has lost the name of a claim"
        on_cards: list[ResourceClaim] = []
        for name in own_claims(pod):
            claim = await self._reserved(pod, name)
            if claim is None:
                return f"claim {name} is no longer reserved for the pod"
            # A node without a GPUNode is another driver's.
            if self._cache.ledger(claim.node):
                on_cards.append(claim)
        # Bound, it would hold its cards for as long as it waited there.
        if why := await self.never_starts(pod, on_cards):
            return why
        for claim in on_cards:
            if not await self._is_counted(claim):
                return f"claim {claim.name}: {_UNSEEN}"
        return await self._check_each(pod, [claim.name for claim in on_cards]) if on_cards else None

    async def unready(self, pod: Pod) -> str | None:
        """Why a pod that is on its node could not use a grant yet. Raises KubeError."""
        if not (has_own_claims(pod) and self._follows_claims()):
            return None
        # Our own copy has lost the names of its claims.
        pod = await get_pod(self._client, pod.namespace, pod.name, pod.uid) or pod
        claims = await self.claims_of(pod)
        if why := await self.never_starts(pod, claims):
            return why
        reserved = {claim.name for claim in claims if claim.is_reserved_for(pod)}
        if lacks_claim_names(pod) or not reserved.issuperset(own_claims(pod)):
            return (
                "not all of its claims are allocated and reserved for it; only a scheduler "
                "allocates a claim"
            )
        return None

    async def never_starts(self, pod: Pod, claims: Iterable[ResourceClaim]) -> str | None:
        """With these claims of its own, as they are allocated. Raises KubeError."""
        ledgers = ((claim, self._cache.ledger(claim.node)) for claim in claims)
        ours = [(c, each.node) for c, each in ledgers if each and has_our_names(c, each.node)]
        for claim, node in ours:
            if why := refusal(pod, claim, node):
                return why
        if not ours:
            return None
        every = {claim.name: claim for claim, _ in ours}
        sharers = await self._sharers(pod, every.values())
        for sharer in sharers:
            every = {claim.name: claim for claim in await self.claims_of(sharer)} | every
        return tangle_of(pod, sharers, every.values(), ours[0][1])

    async def claims_of(self, pod: Pod) -> list[ResourceClaim]:
        """Those of its own that exist, as they are now. Raises KubeError."""
        found = [await get_claim(self._client, pod.namespace, name) for name in own_claims(pod)]
        return [claim for claim in found if claim]

    async def _sharers(self, pod: Pod, claims: Iterable[ResourceClaim]) -> list[Pod]:
        """Other users of the claims that may have limits: one for each way of using them."""
        limited = (
            c
            for c in claims
            if c.status.allocation.devices.config or any(d.consumed_capacity for d in c.cards)
        )
        users = {u.uid: u.name for c in limited for u in c.status.reserved_for if u.uid != pod.uid}
        # Replicas are alike, and a claim can have hundreds.
        ways = {}
        for uid, name in users.items():
            known = self._pods.get(uid)
            entries = known and [e for e in known.spec.resource_claims if not is_ticket(e)]
            uses = known and [c.resources.claims for _, _, c in known.containers()]
            ways[repr((entries, uses)) if known else uid] = name, uid
        found = [await get_pod(self._client, pod.namespace, *each) for each in ways.values()]
        return [each for each in found if each]

    async def too_small(self, pod: Pod, nodes: Sequence[str]) -> TooSmall | None:
        """Find the nodes on which a pod's limits and its claims don't fit together.

        The scheduler sees each alone, and would allocate the claims there again and again.
        """
        cache = self._cache
        if not (has_own_claims(pod) and self._follows_claims()) or cache.is_placed(pod.uid):
            return None
        demand = cache.read(pod).demand
        if demand is None:
            return None
        try:
            claims = await self.claims_of(pod)
        except KubeError:
            # The bind checks it too.
            return None
        return find_too_small(cache, pod, demand, with_claims(demand, claims), nodes)

    async def closed_to(self, pod: Pod, nodes: Sequence[str]) -> str | None:
        """Why the pod may not join other pods in a claim: its card has been closed since.

        The claim is allocated anew once they have gone. With a stream of new pods, as when a
        Deployment replaces those that are evicted, that would never be.
        """
        # A claim that is allocated leaves the scheduler one node.
        spec = self._cache.spec(nodes[0]) if len(nodes) == 1 and has_own_claims(pod) else None
        closed = {card.uuid for card in spec.cards if not card.takes_pods} if spec else set()
        for counted, holding in self._cache.claimed.on(nodes[0]) if closed else ():
            is_own = counted.metadata.namespace == pod.namespace and counted.name in own_claims(pod)
            if not is_own or closed.isdisjoint(holding.charges):
                continue
            # The cache doesn't follow a claim's users.
            with suppress(KubeError):
                claim = await get_claim(self._client, pod.namespace, counted.name)
                if not claim or all(user.uid == pod.uid for user in claim.status.reserved_for):
                    continue
            return (
                f"claim {counted.name} has a card that is cordoned or unhealthy, and gets another "
                "once the pods that use it have ended"
            )
        return None

    async def _check_each(self, pod: Pod, on_cards: list[str]) -> str | None:
        async with AsyncExitStack() as held:
            # In one order, so that pods with the same claims can't wait for each other.
            for name in sorted(set(on_cards)):
                await held.enter_async_context(self._lock(pod, name))
            for name in on_cards:
                claim = await self._reserved(pod, name)
                if claim is None:
                    return f"claim {name} is no longer reserved for the pod"
                if problem := await self._check(pod, claim):
                    return f"claim {name}: {problem}"
        return None

    def _lock(self, pod: Pod, claim_name: str) -> asyncio.Lock:
        return self._locks.setdefault((pod.namespace, claim_name), asyncio.Lock())

    async def deallocate(self, pod: Pod) -> bool:
        """Free the devices of ours that were allocated for a bind that failed. True if any were.

        They would tie the pod to that node, where it might then preempt while others have room.
        And Kubernetes never frees a claim that has lost its pod before it was bound.
        """
        if not (has_own_claims(pod) and self._follows_claims()):
            return False
        freed = False
        try:
            found = await get_pod(self._client, pod.namespace, pod.name, pod.uid)
            if found and found.spec.node_name:
                return False
            for name in own_claims(found or pod):
                async with self._lock(pod, name):
                    claim = await get_claim(self._client, pod.namespace, name)
                    if claim and self._is_idle(pod, claim):
                        self.note_undone(pod)
                        await self._deallocate(claim)
                        freed = True
        except KubeError as error:
            _log.warning("claims not given back pod=%s: %s", pod.full_name, error)
        return freed

    def untried(self, pod: Pod, nodes: list[str]) -> list[str]:
        """Each node has its turn, or the scheduler would choose the same cards again and again."""
        undone = self._undone.get(pod.uid)
        if undone is None:
            return nodes
        if undone.nodes.issuperset(nodes):
            undone.nodes.clear()
        return [node for node in nodes if node not in undone.nodes]

    def _is_idle(self, pod: Pod, claim: ResourceClaim) -> bool:
        cache = self._cache
        ours = cache.ledger(claim.node)
        alone = all(consumer.uid == pod.uid for consumer in claim.status.reserved_for)
        unused = cache.claimed.use(claim, pod, self._pods) is Use.NONE
        return bool(ours) and alone and unused and not cache.is_placed(pod.uid)

    def note_undone(self, pod: Pod, *collided_on: str) -> None:
        undone, now = self._undone, time.monotonic()
        earlier = undone.pop(pod.uid).nodes if pod.uid in undone else ()
        undone[pod.uid] = _Undone(now, {*earlier, *collided_on})
        while next(iter(undone.values())).at < now - _DOUBTED_SECONDS:
            del undone[next(iter(undone))]

    async def _reserved(self, pod: Pod, name: str) -> ResourceClaim | None:
        claim = await get_claim(self._client, pod.namespace, name)
        return claim if claim and claim.is_reserved_for(pod) else None

    async def _check(self, pod: Pod, claim: ResourceClaim) -> str | None:
        others = await self._ledger_beside(claim)
        if others is None:
            return _UNSEEN
        if not self._cache.claimed.collision(claim, others):
            return None
        async with self._resolving:
            return await self._resolve(pod, claim)

    async def _resolve(
        self, pod: Pod, claim: ResourceClaim, *, may_move: bool = True
    ) -> str | None:
        """Move or take back a claim that still collides, unless a pod may be bound with it."""
        cache = self._cache
        others = await self._ledger_beside(claim)
        if others is None:
            return _UNSEEN
        use = cache.claimed.use(claim, pod, self._pods)
        collision = cache.claimed.collision(claim, others)
        if use is Use.CERTAIN or not collision:
            return None
        if use is Use.POSSIBLE:
            return f"{collision}; a pod may be bound with it already"
        better = moves(claim, others) if may_move else None
        if better:
            moved = await reallocate(self._client, claim, better)
            return await self._resolve(pod, moved, may_move=False)
        self.note_undone(pod, claim.node)
        await self._deallocate(claim)
        _log.info("allocation taken back claim=%s: %s", claim.full_name, collision)
        return f"{collision}; the scheduler will choose again"

    async def _deallocate(self, claim: ResourceClaim) -> None:
        await deallocate(self._client, claim)
        # Not left to the watch: a claim that collided with this one is looked at next.
        if self._cache.claimed.get(claim) is not None:
            self._cache.on_claim(claim, None)
            self._changes.notify()

    async def _ledger_beside(self, claim: ResourceClaim) -> Ledger | None:
        return self._cache.ledger_beside(claim) if await self._is_counted(claim) else None

    async def _is_counted(self, claim: ResourceClaim) -> bool:
        deadline = time.monotonic() + _WATCH_SECONDS
        while self._cache.claimed.get(claim) is None:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True
