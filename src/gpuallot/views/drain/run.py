"""Cordon cards, evict their pods, and wait for the agent's word that the cards are free.

A drain keeps nothing but the cordons, and each round reads the cluster anew. So it can be stopped,
repeated, or run twice at once.
"""

import asyncio
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

import msgspec

from gpuallot.dialects.gangs import member_of
from gpuallot.files.text import InputError
from gpuallot.kube import paths
from gpuallot.kube.claims import get_claim
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.card_check import QUESTION, answer_in
from gpuallot.model.cards import GPUNode
from gpuallot.model.claims import ResourceClaim, own_claims
from gpuallot.model.nvidia import KEPT
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted
from gpuallot.views.cordons import card_title, find_card, read_gpu_node, read_pods, set_cordons
from gpuallot.views.drain.evictions import BatchEvictor
from gpuallot.views.drain.rules import Batch, batches, holders, obstacle

_ROUND_SECONDS: Final = 0.5
# Of rounds in which nothing moves, and between two tries at one batch or questions to the agent.
_SLOW_SECONDS: Final = 3.0
# For control and the agent to learn of the cordon, and for the last Bindings to land. A pod that
# was evicted sooner could be replaced on the same card.
_SETTLE_SECONDS: Final = 2.0
# As a rule an agent answers well within this.
_SILENT_SECONDS: Final = 10.0
_MOST_RETURNS: Final = 3
_RETURNING: Final = (
    "its controller's new pods keep coming back to the card, as when they share a ResourceClaim; "
    "scale that down"
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `gpuallot drain`."""

    node: str
    # As `cordon` takes them. With none, it is all of the node's GPUs.
    cards: Sequence[str]
    reason: str
    force: bool
    dry_run: bool
    # None for no limit.
    seconds: float | None


class Remainder(msgspec.Struct, frozen=True, rename="camel"):
    """A pod, a gang or a card that keeps the drain from ending."""

    what: str
    why: str
    # Whether waiting won't change it.
    is_final: bool = False


_SETTLING: Final = Remainder("the cordon", "control and the agent need a moment to learn of it")


class Result(msgspec.Struct, frozen=True, rename="camel"):
    """How a drain ended. This is also the form of its JSON."""

    node: str
    cards: list[str]
    dry_run: bool
    free: bool
    # In a dry run, those that would be.
    evicted: list[str]
    remaining: list[Remainder]


class Drain:
    """One run of the command."""

    def __init__(self, client: Client, request: Request, say: Callable[[str], None]) -> None:
        """`say` takes each line of progress."""
        self._client = client
        self._request = request
        self._say = say
        self._uuids: list[str] = []
        self._evicted: list[Pod] = []
        self._settled_at = 0.0
        # By a batch's title: why it was last refused, and when to try again.
        self._refused: dict[str, tuple[Remainder, float]] = {}
        # By UID: the members that are left of a gang that has lost others.
        self._torn: dict[str, Pod] = {}
        # The UIDs of all pods that have been on the cards.
        self._seen: set[str] = set()
        # By a controller's UID: how often a new pod came after one of its pods was evicted.
        self._returns = Counter[str]()
        # By pod UID and name. An allocation can't change while a pod has the claim.
        self._claims: dict[tuple[str, str], ResourceClaim] = {}
        # When the agent was asked, while its answer would still count; and what it last said.
        self._asked_at: float | None = None
        self._on_cards: list[Remainder] = []

    async def run(self) -> Result:
        """Raises InputError and KubeError."""
        request = self._request
        evictor = BatchEvictor(self._client, cause=await self._cordon(), say=self._say)
        told: list[Remainder] = []
        moved_at = time.monotonic()
        deadline = max(moved_at, self._settled_at) + (request.seconds or math.inf)
        while True:
            try:
                remaining = await self._round(evictor)
            except KubeError as error:
                if error.refused or request.dry_run:
                    raise
                remaining = [Remainder("the API server", str(error))]
            now = time.monotonic()
            if request.dry_run or all(each.is_final for each in remaining) or now > deadline:
                break
            for each in (each for each in remaining if each not in told):
                lead = "can't evict" if each.is_final else "waiting for"
                self._say(f"{lead} {each.what}: {each.why}")
            if remaining != told:
                told, moved_at = remaining, now
            pause = min(max(_ROUND_SECONDS, (now - moved_at) / 10), _SLOW_SECONDS)
            await asyncio.sleep(min(pause, deadline - now))
        return Result(
            node=request.node,
            cards=self._uuids,
            dry_run=request.dry_run,
            free=not (remaining or request.dry_run),
            evicted=[pod.full_name for pod in self._evicted],
            remaining=remaining,
        )

    async def _cordon(self) -> str:
        """Returns what the pods' events are to say of the cause."""
        request, client = self._request, self._client
        await client.server_time()
        node = await read_gpu_node(client, request.node)
        if node.spec.closed == KEPT:
            raise InputError(f"{node.name} is still its old GPU manager's; use `kubectl drain`")
        named = [find_card(node, card) for card in request.cards]
        self._uuids = list(dict.fromkeys(named or (gpu.uuid for gpu in node.spec.gpus())))
        if not self._uuids:
            raise InputError(f"the GPUNode {node.name} lists no card; use `kubectl drain`")
        if not request.dry_run:
            await set_cordons(client, node.name, self._uuids, request.reason)
            self._settled_at = time.monotonic() + _SETTLE_SECONDS
        for uuid in self._uuids:
            verb = "would cordon" if request.dry_run else "cordoned"
            self._say(f"{verb} {node.name} {card_title(node, uuid)}")
        cards = ", ".join(card_title(node, uuid) for uuid in self._uuids[:2])
        cards += ", ..." if len(self._uuids) > 2 else ""
        reason = f" for {quoted(request.reason)}" if request.reason else ""
        return f"since an operator empties {cards if named else 'all cards'} of {node.name}{reason}"

    async def _round(self, evictor: BatchEvictor) -> list[Remainder]:
        """The node is read before its pods, so an answer of the agent's is never the later news."""
        request, began = self._request, time.monotonic()
        has_settled = began >= self._settled_at
        node = await read_gpu_node(self._client, request.node)
        lifted = [uuid for uuid in self._uuids if uuid not in node.spec.cordons]
        if lifted and not request.dry_run:
            titles = (card_title(node, uuid) for uuid in lifted)
            return [Remainder(title, "it was uncordoned meanwhile", True) for title in titles]
        pods = await read_pods(self._client, paths.PODS, node=node.name)
        on_cards = holders(node, self._uuids, pods, await self._claims_of(pods))
        self._count_returns(on_cards)
        remaining = []
        for batch in await self._batches(on_cards, began):
            if why := obstacle(batch, force=request.force) or self._keeps_returning(batch):
                remaining.append(Remainder(batch.title, why, is_final=True))
            elif not has_settled:
                remaining.append(_SETTLING)
            elif left := self._refusal(batch, began) or await self._evict(evictor, batch):
                remaining.append(left)
        gone = {pod.uid for pod in self._evicted if not request.dry_run}
        for pod in on_cards:
            if pod.metadata.deletion_timestamp or pod.uid in gone:
                remaining.append(Remainder(f"pod {pod.full_name}", "it is terminating"))
        if remaining or request.dry_run:
            self._asked_at, self._on_cards = None, []
            return list(dict.fromkeys(remaining))
        return await self._ask_agent(node) if has_settled else [_SETTLING]

    async def _claims_of(self, pods: Sequence[Pod]) -> dict[str, ResourceClaim]:
        found = {}
        for pod in pods:
            for name in own_claims(pod):
                claim = self._claims.get((pod.uid, name))
                claim = claim or await get_claim(self._client, pod.namespace, name)
                if claim:
                    found[claim.full_name] = claim
                if claim and claim.is_reserved_for(pod):
                    self._claims[pod.uid, name] = claim
        return found

    async def _batches(self, on_cards: list[Pod], now: float) -> list[Batch]:
        """A namespace's pods are listed only for a gang that is about to be tried."""
        due = [*on_cards, *self._torn.values()]
        namespaces = {
            batch.gang.namespace
            for batch in batches(due)
            if batch.gang and not self._refusal(batch, now)
        }
        others = [
            pod
            for namespace in sorted(namespaces)
            for pod in await read_pods(self._client, paths.pods(namespace))
            if member_of(pod)
        ]
        return batches(due, others)

    def _refusal(self, batch: Batch, now: float) -> Remainder | None:
        """The last one, while it is too soon to try again."""
        refusal, retry_at = self._refused.get(batch.title, (None, 0.0))
        return refusal if now < retry_at else None

    async def _evict(self, evictor: BatchEvictor, batch: Batch) -> Remainder | None:
        attempt = await evictor.attempt(batch, dry_run=self._request.dry_run)
        self._evicted += attempt.evicted
        was_torn = [self._torn.pop(pod.uid) for pod in batch.pods if pod.uid in self._torn]
        if not attempt.left:
            return None
        if attempt.evicted or was_torn:
            self._torn.update((pod.uid, pod) for pod in attempt.left)
        refusal = Remainder(batch.title, attempt.refusal, attempt.is_final)
        self._refused[batch.title] = refusal, time.monotonic() + _SLOW_SECONDS
        return refusal

    def _count_returns(self, on_cards: Sequence[Pod]) -> None:
        new = {
            pod.controller.uid for pod in on_cards if pod.controller and pod.uid not in self._seen
        }
        self._returns.update(new & {pod.controller.uid for pod in self._evicted if pod.controller})
        self._seen.update(pod.uid for pod in on_cards)

    def _keeps_returning(self, batch: Batch) -> str | None:
        owner = batch.pods[0].controller
        return _RETURNING if owner and self._returns[owner.uid] >= _MOST_RETURNS else None

    async def _ask_agent(self, node: GPUNode) -> list[Remainder]:
        """What is on the cards, once no pod holds them. Another drain's later question will do."""
        now, asked_at = time.monotonic(), self._asked_at
        answer = answer_in(node.metadata.annotations) if asked_at else None
        if answer and answer.users.keys() >= set(self._uuids):
            self._on_cards = [
                Remainder(card_title(node, uuid), user)
                for uuid in self._uuids
                for user in answer.users[uuid]
            ]
            if not self._on_cards:
                return []
        if asked_at is None or (answer and now > asked_at + _SLOW_SECONDS):
            patch = {"metadata": {"annotations": {QUESTION: secrets.token_hex(8)}}}
            await self._client.merge(f"{paths.GPU_NODES}/{node.name}", patch)
            self._asked_at = now
        elif not answer and now > asked_at + _SILENT_SECONDS:
            return [Remainder(f"the agent of {node.name}", "no answer yet; see that it runs")]
        unheard = Remainder(f"the agent of {node.name}", "it has to find no process on the cards")
        return self._on_cards or [unheard]
