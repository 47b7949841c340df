"""The node's own check of what a pod or a claim is to hold. All of it runs under the mutex."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Final, NoReturn

from msgspec.structs import replace

from gpuallot.agent import devices
from gpuallot.agent.eviction import Evictor
from gpuallot.agent.ledger import NodeLedger
from gpuallot.agent.patience import SoonError
from gpuallot.agent.pods import NodePods
from gpuallot.cdi.store import Record
from gpuallot.dialects import BadDemandError, demand_or_none, read_demand
from gpuallot.dialects.injector import read_injections
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import annotate
from gpuallot.kube.quotas import read_allowances
from gpuallot.kubelet.checkpoint import Holder
from gpuallot.kubelet.plugin import NotYetError
from gpuallot.model import names
from gpuallot.model.demand import PodDemand, Policy
from gpuallot.model.grant import Grant, UnreadableGrantError, read_grant
from gpuallot.model.ledger import Holding
from gpuallot.model.pod import Pod
from gpuallot.placement.cards import choose_cards
from gpuallot.placement.check import check_grant
from gpuallot.placement.quota import over_quota
from gpuallot.placement.refusal import Refusal

# Such a call is made under the mutex, where it holds up every other container.
_WRITE_SECONDS: Final = 3.0
NOT_TOLD: Final = "the API server has not told the agent of this pod yet"


class Granting:
    def __init__(
        self,
        policy: Policy,
        client: Client,
        pods: NodePods,
        ledger: NodeLedger,
        evictor: Evictor,
        adopt: Callable[[], Awaitable[str | None]],
    ) -> None:
        self._policy = policy
        self._client = client
        self._pods = pods
        self._ledger = ledger
        self._evictor = evictor
        self._adopt = adopt

    async def record(
        self, pod_uid: str, container: str, holders: Sequence[Holder] = (), *, evicts: bool = True
    ) -> Record:
        """`holders` are the pod's devices of our plugins. Raises NotYetError."""
        # A pod that passed the check once holds its cards, and needs no API server to restart.
        for known in self._ledger.store.records(pod_uid):
            return replace(known, container=container, ticket="")
        if (pod := self._pods.by_uid.get(pod_uid)) is None:
            raise SoonError(NOT_TOLD)
        lingering = await self.settle()
        grant: Grant | Refusal | str
        try:
            if holders and all(devices.CHOSEN in each.env for each in holders):
                demand = demand_or_none(pod)
                grant = self._chosen(pod, demand, holders)
            elif demand := read_demand(pod, self._policy):
                grant = await self._grant(pod, demand)
            else:
                held = holders[0].resource if holders else "a ticket"
                raise NotYetError(f"the pod holds {held} but asks for no card")
        except (BadDemandError, UnreadableGrantError) as error:
            raise NotYetError(str(error)) from error
        if not isinstance(grant, Grant):
            self.refuse([pod] if evicts else [], str(grant), lingering=lingering)
        return Record(
            *(1, pod.full_name, container, grant, pod.stages()),
            bursts=demand.bursts if demand else {},
            fabric=demand.fabric if demand else (),
            injections=read_injections(pod),
        )

    async def settle(self) -> bool:
        """Bring the ledger up to date. True if a deleted pod lingers. Raises NotYetError."""
        if problem := await self._adopt() or self._ledger.unread:
            raise SoonError(problem)
        return await self._ledger.release_gone()

    def refuse(self, pods: Sequence[Pod], reason: str, *, lingering: bool) -> NoReturn:
        """Those pods are evicted if this goes on."""
        for pod in pods:
            self._evictor.note(pod, reason)
        note = "; a deleted pod's containers are still running" if lingering else ""
        raise (SoonError if lingering else NotYetError)(f"{reason}{note}")

    def _chosen(self, pod: Pod, demand: PodDemand | None, of_pod: Sequence[Holder]) -> Grant | str:
        ledger = self._ledger.without(pod.kubelet_uid)
        # Bound by our scheduler just before the kubelet took over, it keeps its grant if it can.
        by_cdi = all(h.env.get(names.VISIBLE_DEVICES) == "void" for h in of_pod)
        if demand and pod.grant_text and by_cdi:
            with suppress(UnreadableGrantError):
                if not check_grant(demand, grant := read_grant(pod.grant_text), ledger):
                    return grant
        return devices.chosen_grant(of_pod, ledger)

    async def _grant(self, pod: Pod, demand: PodDemand) -> Grant | Refusal:
        if pod.grant_text is None:
            return await self._place(pod, demand)
        grant = read_grant(pod.grant_text)
        return check_grant(demand, grant, self._ledger.without(pod.kubelet_uid)) or grant

    async def _place(self, pod: Pod, demand: PodDemand) -> Grant | Refusal:
        """For a pod that didn't come through our scheduler."""
        outcome = choose_cards(demand, self._ledger.without(pod.kubelet_uid, promised=True))
        if isinstance(outcome, Refusal):
            return outcome
        if not pod.is_mirror:
            await self._check_quota(pod, outcome.holding)
        try:
            await annotate(self._client, pod, names.GRANT, outcome.grant.to_text(), _WRITE_SECONDS)
        except KubeError as error:
            raise NotYetError(f"the grant can't be recorded on the pod: {error}") from error
        return outcome.grant

    async def _check_quota(self, pod: Pod, holding: Holding) -> None:
        """Another pod would be over it too, so this is no reason to evict."""
        try:
            async with asyncio.timeout(_WRITE_SECONDS):
                allowed = await read_allowances(self._client, pod)
        except (KubeError, TimeoutError) as error:
            cause = str(error) or "the API server is slow"
            raise NotYetError(f"the namespace's quota can't be read: {cause}") from error
        if over := over_quota(holding, allowed):
            raise NotYetError(str(over))
