"""Before a pod with claims of its own is bound: do the cards that the scheduler chose still fit?

kube-scheduler allocates claims from the agents' slices, which lag behind the grants that we make.
So the book has the last word, and an allocation that collides is taken back.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import Final

from gpuallot.control.book import Book
from gpuallot.control.claimed import moves
from gpuallot.daemon import Changes
from gpuallot.kube.claims import deallocate, get_claim, reallocate
from gpuallot.kube.client import Client
from gpuallot.model import names
from gpuallot.model.claims import ResourceClaim, own_claims
from gpuallot.model.pod import Pod

_log = logging.getLogger(__name__)

_WATCH_SECONDS: Final = 2.0
_POLL_SECONDS: Final = 0.005


class Vetter:
    def __init__(
        self,
        client: Client,
        book: Book,
        pods: Mapping[str, Pod],
        changes: Changes,
    ) -> None:
        self._client = client
        self._book = book
        self._pods = pods
        self._changes = changes
        # Two pods that share a claim must get one answer.
        self._one_at_a_time = asyncio.Lock()

    async def problem(self, pod: Pod) -> str | None:
        """Why the pod can't be bound with its claims as they are. Raises KubeError."""
        for name in own_claims(pod):
            async with self._one_at_a_time:
                claim = await get_claim(self._client, pod.namespace, name)
                if claim is None or pod.uid not in {c.uid for c in claim.status.reserved_for}:
                    return f"claim {name} is no longer reserved for the pod"
                if claim.node and (problem := await self._vet(claim)):
                    return f"claim {name}: {problem}"
        return None

    async def _vet(self, claim: ResourceClaim, *, may_move: bool = True) -> str | None:
        book = self._book
        if not await self._is_counted(claim) or not (others := book.ledger_beside(claim)):
            return "control has not seen its allocation, or its node's GPUNode, yet"
        if not self._may_change(claim) or not (refusal := book.claimed.collision(claim, others)):
            return None
        if may_move and (better := moves(claim, others)):
            return await self._vet(await reallocate(self._client, claim, better), may_move=False)
        await deallocate(self._client, claim)
        # Not left to the watch: a claim that collided with this one is looked at next.
        book.see_claim(claim, None)
        self._changes.notify()
        _log.info("allocation taken back claim=%s: %s", claim.full_name, refusal)
        return f"{refusal}; the scheduler will choose again"

    async def _is_counted(self, claim: ResourceClaim) -> bool:
        deadline = time.monotonic() + _WATCH_SECONDS
        while self._book.claimed.get(claim) is None:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    def _may_change(self, claim: ResourceClaim) -> bool:
        """Not under a pod that is bound, or that another scheduler is about to bind."""
        users = [self._pods.get(consumer.uid) for consumer in claim.status.reserved_for]
        return all(
            pod and not pod.spec.node_name and pod.spec.scheduler_name == names.SCHEDULER
            for pod in users
        )
