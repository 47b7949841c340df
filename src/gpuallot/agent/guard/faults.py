"""Keep containers from starting on a card that needs a reset, and replace the pods that wait so.

The kubelet starts a container again without a word to us. So its CDI spec is withheld, which holds
while the agent is away, and the guard refuses one that gets its cards by other means.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Final

from gpuallot.agent.context import AgentContext
from gpuallot.agent.dra.wake import Waker
from gpuallot.agent.prepare.eviction import Evictor
from gpuallot.cri import CriError
from gpuallot.daemon import Retry, reconcile
from gpuallot.kube.pods import warn
from gpuallot.model.health import REMEDIES
from gpuallot.model.restarts import NodePod, Stall, stall_of
from gpuallot.model.text import quoted

_log = logging.getLogger(__name__)

# A container's exit shows in its pod's status, which wakes the loop. This is for what then fails.
_RETRY_SECONDS: Final = 5.0
_REST_SECONDS: Final = 0.1


class FaultHold:
    """Holds back the containers of cards that need a reset, a reboot or a repair."""

    def __init__(self, context: AgentContext, *, evictor: Evictor, waker: Waker) -> None:
        self._client = context.client
        self._node = context.node_name
        self._runtime = context.runtime
        self._inventory = context.inventory
        self._pods = context.pods
        self._ledger = context.ledger
        self._store = context.ledger.store
        self._changes = context.changes
        self._evictor = evictor
        self._waker = waker
        # By pod UID: what each stalled pod was last told, and when its eviction may be tried again.
        self._told: dict[str, str] = {}
        self._retry_at: dict[str, float] = {}

    def refusal(self, pod_uid: str, container: str) -> str | None:
        """Why the container may not start, if it may not."""
        own = {uuid for _, r in self._store.serving(pod_uid, container) for uuid in r.works_on}
        for index, card in enumerate(self._inventory.node.cards):
            if card.recovery and card.uuid in own:
                need = REMEDIES.get(card.recovery, "")
                return f"its card {index}, {card.uuid}, needs {need}: {card.fault}"
        return None

    async def run(self) -> None:
        retry = Retry(
            errors=(CriError, OSError),
            log=_log,
            message="containers on faulty cards not dealt with: %s",
            seconds=1,
        )
        await reconcile(self._sync, on=self._changes, rest=_REST_SECONDS, retry=retry)

    async def _sync(self) -> float | None:
        inventory = self._inventory
        # The faults are then those of the agent's last run, which a reboot may have ended.
        if inventory.problem or inventory.health.lost:
            return None
        faulty = {card.uuid for card in inventory.node.cards if card.recovery}
        try:
            if not self._store.withholds_just(faulty):
                async with self._ledger.mutex():
                    self._store.withhold(faulty)
        finally:
            # Also with a disk that takes no writes, where the guard alone holds containers back.
            has_held = await self._attend(faulty)
        return _RETRY_SECONDS if has_held else None

    async def _attend(self, faulty: Collection[str]) -> bool:
        """Wake the pods whose cards are sound again, and judge the others. True if any are."""
        held: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for uid, pod in self._pods.by_uid.items() if faulty else ():
            for _, _, container in pod.containers():
                if why := self.refusal(uid, container.name):
                    held[uid][container.name] = why
        for uid in self._told.keys() - held.keys():
            self._waker.wake_container(uid)
        self._told = {uid: told for uid, told in self._told.items() if uid in held}
        self._retry_at = {uid: at for uid, at in self._retry_at.items() if uid in held}
        if held:
            await self._judge(held)
        return bool(held)

    async def _judge(self, held: Mapping[str, Mapping[str, str]]) -> None:
        """`held` has, by pod UID and container, why each may not start."""
        running = await self._runtime.running()
        for uid, reasons in held.items():
            known = self._pods.by_uid.get(uid)
            pod = self._pods.informer.items.get(known.uid) if known else None
            if pod is None:
                continue
            stall = stall_of(
                pod,
                held=reasons,
                with_cards=self._with_cards(pod),
                running={each.name for each in running if each.pod_uid == uid},
            )
            if stall:
                await self._deal_with(pod, stall, reasons[stall.container])

    def _with_cards(self, pod: NodePod) -> Collection[str]:
        names = (container.name for _, _, container in pod.containers())
        return {name for name in names if self._store.serving(pod.kubelet_uid, name)}

    async def _deal_with(self, pod: NodePod, stall: Stall, why: str) -> None:
        cause = f"container {quoted(stall.container)} can't start, since {why}"
        if pod.is_mirror:
            advice = "For another card, take its manifest away and put it back."
        elif pod.belongs_to_its_node:
            advice = "For another card, delete the pod."
        elif not pod.controller:
            advice = "It has no controller, so for another card, create it again."
        elif stall.spared_for:
            advice = f"It will be replaced once container {quoted(stall.spared_for)} has ended."
        elif stall.has_exited:
            await self._replace(pod, cause)
            return
        else:
            # Not at once: its replacement may name the same claim, and come straight back.
            self._evictor.note(pod, cause)
            advice = "If that takes long, the pod will be replaced."
        message = f"The pod waits: {cause}. It starts by itself once the card is sound. {advice}"
        if self._told.get(pod.kubelet_uid) != message and await warn(
            self._client, pod, self._node, "GPUWaiting", message
        ):
            self._told[pod.kubelet_uid] = message

    async def _replace(self, pod: NodePod, cause: str) -> None:
        now = time.monotonic()
        if now < self._retry_at.get(pod.uid, 0):
            return
        self._retry_at[pod.uid] = now + _RETRY_SECONDS
        message = (
            f"Evicted by gpuallot's agent, so that a new pod gets another card: {cause}. To move "
            f"pods before they fail, run `gpuallot drain {self._node} CARD`."
        )
        # A budget that is short shields even a pod that isn't ready, in the hope that it will be.
        # This one can't, so only its replacement can bring the budget back.
        await self._evictor.evict(pod, message, past_budget=True)
