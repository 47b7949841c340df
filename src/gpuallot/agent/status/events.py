"""Events about a card, on the Node and on each pod that holds some of it."""

import time
from collections.abc import Iterator
from typing import Final, NamedTuple

from gpuallot.agent.context import AgentContext
from gpuallot.daemon import reconcile
from gpuallot.kube.pods import tell, tell_node
from gpuallot.model.cards import Card
from gpuallot.model.health import Recovery
from gpuallot.model.ledger import Holding
from gpuallot.model.partitions import parse_id
from gpuallot.model.pod import Pod
from gpuallot.model.text import counted

_RETRY_SECONDS: Final = 5.0
# A program that crashes in a loop raises its Xid each time.
_REPEAT_SECONDS: Final = 600.0
_NEEDS: Final[dict[str | None, str]] = {
    Recovery.RESET: " It needs a reset.",
    Recovery.REBOOT: " The node needs a reboot.",
    Recovery.SERVICE: " It needs a repair.",
}


class _News(NamedTuple):
    reason: str
    words: str
    warning: bool = True


class CardEvents:
    """Posts an event when a card fails, recovers, goes missing or is used with no grant."""

    def __init__(self, context: AgentContext) -> None:
        self._client = context.client
        self._node = context.node_name
        self._inventory = context.inventory
        self._pods = context.pods
        self._store = context.ledger.store
        self._changes = context.changes
        # From the last run's cards, so that a restart repeats nothing.
        self._told = {card.uuid: card for card in context.inventory.node.cards}
        self._quiet_until: dict[tuple[str, _News], float] = {}

    async def run(self) -> None:
        await self._pods.informer.synced.wait()
        await reconcile(self._announce, on=self._changes, every=_RETRY_SECONDS)

    async def _announce(self) -> None:
        if self._inventory.problem:
            return
        notices, now = self._inventory.health.notices, time.monotonic()
        minor = [notices.popleft() for _ in range(len(notices))]
        self._quiet_until = {key: at for key, at in self._quiet_until.items() if at > now}
        await self._announce_missing()
        for index, card in enumerate(self._inventory.node.cards):
            posted = [await self._post(index, card, news) for news in self._news_of(card)]
            if all(posted):
                await self._advise_drain(index, card)
                self._told[card.uuid] = card
            standing = self._inventory.health.faults_on(card)
            passing = [fault for uuid, fault in minor if uuid in (card.uuid, card.gpu_uuid)]
            for fault in (*passing, *standing):
                if not card.healthy or fault.recovery is not Recovery.RESTART:
                    continue
                words = f"reports {fault.words}. It stays open; a program that failed can restart."
                key = card.uuid, _News("GPUFault", words)
                due = key not in self._quiet_until and await self._post(index, card, key[1])
                # A condition that lasts is announced once.
                if due or (fault in standing and key in self._quiet_until):
                    self._quiet_until[key] = now + _REPEAT_SECONDS

    async def _advise_drain(self, index: int, card: Card) -> None:
        """On the Node alone, since it isn't for a pod's owner to do."""
        before = self._told.get(card.uuid)
        pods = self._holders(card) if card.recovery and not (before and before.recovery) else ()
        if pods:
            message = (
                f"Card {index}, {card.uuid}, is faulty and has {counted(len(pods), 'pod')}. "
                f"To move what still runs there, run `gpuallot drain {self._node} {index}`."
            )
            await tell_node(self._client, self._node, "GPUNeedsDrain", message, warning=True)

    async def _announce_missing(self) -> None:
        """A card that is off the bus when NVML opens may not be counted at all."""
        present = {card.uuid for card in self._inventory.node.cards}
        gpus = {card.gpu_uuid for card in self._inventory.node.cards}
        for card in [card for uuid, card in self._told.items() if uuid not in present]:
            if parse_id(card.uuid) and card.gpu_uuid in self._inventory.on_demand:
                # These come and go with their pods.
                del self._told[card.uuid]
                continue
            news = _News("GPUMissing", "is no longer listed by the driver.")
            if card.gpu_uuid in gpus:
                words = (
                    "is no longer a card: its GPU's MIG instances, or the MIG strategy, changed."
                )
                news = _News("GPURepartitioned", words, warning=bool(self._holders(card)))
            if await self._post(card.minor or 0, card, news):
                del self._told[card.uuid]

    def _news_of(self, card: Card) -> Iterator[_News]:
        before = self._told.get(card.uuid)
        if card.fault and card.fault != (before and before.fault):
            needs = _NEEDS.get(card.recovery, "")
            yield _News("GPUUnhealthy", f"takes no new pods: {card.fault}.{needs}")
        elif before and before.fault and not card.fault:
            yield _News("GPURecovered", "is healthy again.", warning=False)
        if card.foreign_mib and not (before and before.foreign_mib):
            words = f"has {card.foreign_mib} MiB held by processes with no grant."
            yield _News("GPUForeignUse", words)

    async def _post(self, index: int, card: Card, news: _News) -> bool:
        message = f"Card {index}, {card.uuid}, {news.words}"
        if not await tell_node(self._client, self._node, news.reason, message, news.warning):
            return False
        for pod in self._holders(card):
            await tell(self._client, pod, self._node, news.reason, message, news.warning)
        return True

    def _holders(self, card: Card) -> list[Pod]:
        by_claim = {
            user.pod_uid
            for record in self._store.by_container().values()
            if record.claimed and card.uuid in record.holding.charges
            for user in record.claimed.users
        }
        return [
            pod
            for pod in self._pods.by_uid.values()
            if pod.uid in by_claim or card.uuid in (Holding.of_pod(pod) or Holding()).charges
        ]
