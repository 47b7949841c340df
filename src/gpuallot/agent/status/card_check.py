"""Tell `gpuallot drain` what is still on the cordoned cards."""

import logging
import time
from collections.abc import Callable, Iterator
from typing import Final

from gpuallot.agent.context import AgentContext
from gpuallot.agent.usage.sampler import UsageSampler
from gpuallot.cdi.store import is_claim
from gpuallot.daemon import Retry, reconcile
from gpuallot.kube import paths
from gpuallot.kube.client import KubeError
from gpuallot.model.card_check import QUESTION, CardCheck, answer_in
from gpuallot.model.cards import GPUNode
from gpuallot.model.partitions import lies_within

_log = logging.getLogger(__name__)

_POLL_SECONDS: Final = 0.2


class CardChecks:
    """Answers each question on the GPUNode, from the ledger and a new look at the cards."""

    def __init__(
        self,
        context: AgentContext,
        *,
        gpu_node: Callable[[], GPUNode | None],
        usage: UsageSampler,
    ) -> None:
        self._client = context.client
        self._path = f"{paths.GPU_NODES}/{context.node_name}"
        self._inventory = context.inventory
        self._watch = context.inventory.watch
        self._ledger = context.ledger
        self._pods = context.pods
        self._changes = context.changes
        self._gpu_node = gpu_node
        self._usage = usage
        # For a look that was under way, and then a new one. After that a card is unknown.
        self._patience_seconds = 2 * context.config.health.hung_seconds
        # The latest question, and when it was first seen.
        self._asked = "", 0.0
        self._answered = ""

    async def run(self) -> None:
        await self._pods.informer.synced.wait()
        retry = Retry(errors=(KubeError,), log=_log, message="drain not answered: %s", seconds=1)
        await reconcile(self._answer, on=self._changes, retry=retry)

    async def _answer(self) -> float | None:
        node = self._gpu_node()
        question = node.metadata.annotations.get(QUESTION) if node else None
        if not (node and question) or question == self._answered:
            return None
        if answer_in(node.metadata.annotations):
            self._answered = question
            return None
        if question != self._asked[0]:
            self._asked = question, time.monotonic()
        is_unknown = any(map(self._why_unknown, node.spec.cordons))
        if is_unknown and time.monotonic() < self._asked[1] + self._patience_seconds:
            self._watch.probe_soon()
            self._inventory.hurry()
            return _POLL_SECONDS
        users = {uuid: (*self._holders(uuid), *self._processes(uuid)) for uuid in node.spec.cordons}
        annotations = CardCheck(1, question, users).annotations()
        await self._client.merge(self._path, {"metadata": {"annotations": annotations}})
        self._answered = question
        return None

    def _why_unknown(self, uuid: str) -> str | None:
        """Why the card's processes can't be told from a reading that is newer than the question."""
        node, watch = self._inventory.node, self._watch
        gpu = next((c.gpu_uuid for c in (*node.cards, *node.gpus()) if c.uuid == uuid), None)
        # Nothing runs on a card that the driver doesn't list.
        if self._inventory.problem or gpu is None:
            return self._inventory.problem
        # One that has been silent since the agent started is any of the silent ones.
        indices = [watch.indices[gpu]] if gpu in watch.indices else list(watch.silences)
        if any(watch.read_at.get(index, 0) < self._asked[1] for index in indices):
            return "the driver doesn't answer"
        silence = None if gpu in watch.looks else watch.silence_of(gpu)
        return silence.error if silence and not (silence.lost or silence.needs_reset) else None

    def _holders(self, uuid: str) -> Iterator[str]:
        """A deleted pod stays in the ledger for as long as it has a process or a sandbox."""
        records, node = self._ledger.store.by_pod(), self._inventory.node
        for owner, holding in self._ledger.holdings(promised=True).items():
            if holding.unknown:
                yield holding.unknown
            elif any(lies_within(held, uuid, node) for held in holding.charges):
                record, pod = records.get(owner), self._pods.by_uid.get(owner)
                name = record.pod if record else pod.full_name if pod else owner
                yield f"{'claim' if is_claim(owner) else 'pod'} {name} is still on the node"

    def _processes(self, uuid: str) -> Iterator[str]:
        inventory, look = self._inventory, self._watch.looks.get(uuid)
        if why := self._why_unknown(uuid):
            yield f"its processes are unknown: {why}"
        elif look and look.has_processes:
            cards = [uuid, *(card.uuid for card in inventory.node.instances_of(uuid))]
            snapshot = self._usage.latest
            ids = {id_ for card in cards for id_ in snapshot.cards.get(card, ())}
            found = filter(None, map(snapshot.containers.get, ids))
            pods = sorted({f"{each.namespace}/{each.pod}" for each in found if each.pod})
            yield from (f"a process of pod {pod} uses it" for pod in pods)
            if "" in ids or not pods:
                yield "a process uses it; `nvidia-smi` on the node shows which"
