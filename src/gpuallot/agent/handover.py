"""From the kubelet's two calls to a CDI spec: find the owner, check its grant, write it down."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from gpuallot.agent import devices
from gpuallot.agent.edits import DriverSearch
from gpuallot.agent.eviction import Evictor
from gpuallot.agent.injecting import Injector
from gpuallot.agent.inventory import Inventory
from gpuallot.agent.ledger import NodeLedger
from gpuallot.agent.outfitting import Outfitter
from gpuallot.agent.pods import NodePods
from gpuallot.agent.switches import switch_edits
from gpuallot.cdi import store
from gpuallot.cdi.driver import DriverError
from gpuallot.cri import CriError, Runtime
from gpuallot.dialects import FOREIGN_RESOURCES, BadDemandError, demand_or_none, read_demand
from gpuallot.dialects.injector import read_injections
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import annotate
from gpuallot.kube.quotas import read_allowances
from gpuallot.kubelet.checkpoint import CheckpointError, Holder, read_checkpoint
from gpuallot.kubelet.plugin import NotYetError, Reply
from gpuallot.model import names
from gpuallot.model.config import Config
from gpuallot.model.demand import PodDemand
from gpuallot.model.grant import Grant, UnreadableGrantError, read_grant
from gpuallot.model.ledger import Holding
from gpuallot.model.nvidia import CDI_PREFIX, PluginSettings
from gpuallot.model.pod import Pod
from gpuallot.placement.cards import choose_cards
from gpuallot.placement.check import check_grant
from gpuallot.placement.quota import over_quota
from gpuallot.placement.refusal import Refusal

_log = logging.getLogger(__name__)

# The kubelet waits 10 s or more before it asks again, so a short wait here is the faster way.
_PATIENCE_SECONDS: Final = 5.0
_POLL_SECONDS: Final = 0.1
# Such a call is made under the mutex, where it holds up every other container.
_WRITE_SECONDS: Final = 3.0
# The reply for a resource of another manager's, which only has to be counted.
STAND_IN: Final = Reply({names.VISIBLE_DEVICES: "void"}, ())


class _SoonError(NotYetError):
    """Likely to clear within moments."""


async def _nothing_to_adopt() -> str | None:
    return None


class Handover:
    def __init__(
        self,
        config: Config,
        plugin_dir: Path,
        client: Client,
        runtime: Runtime,
        inventory: Inventory,
        pods: NodePods,
        ledger: NodeLedger,
        evictor: Evictor,
        injector: Injector | None = None,
        settings: Callable[[], PluginSettings] = PluginSettings,
        adopt: Callable[[], Awaitable[str | None]] = _nothing_to_adopt,
        on_record: Callable[[], None] = lambda: None,
    ) -> None:
        """`adopt` accounts for other managers' pods, and gives the reason where it can't."""
        self._settings = settings
        self._adopt = adopt
        self._on_record = on_record
        self._config = config
        self._plugin_dir = plugin_dir
        self._client = client
        self._runtime = runtime
        self._inventory = inventory
        self._pods = pods
        self._ledger = ledger
        self._store = ledger.store
        self._evictor = evictor
        self._outfitter = Outfitter(config.agent, injector or Injector(), ledger.folders)
        self._search = DriverSearch()

    def allocate(self) -> Reply:
        """Decides nothing, and so can't fail."""
        if driver := self._inventory.driver:
            # The kubelet is about to spend half a second on volumes and the sandbox.
            self._search.begin(driver, self._inventory.node)
        return Reply({names.VISIBLE_DEVICES: "void"}, (store.fresh_name(), store.DRIVER_NAME))

    async def before_start(self, resource: str, tickets: frozenset[str]) -> None:
        """Returns once the container's spec is in place. Raises NotYetError."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + _PATIENCE_SECONDS
        while True:
            try:
                return await self._prepare(resource, tickets)
            except (NotYetError, CheckpointError, CriError, DriverError, OSError) as error:
                if not isinstance(error, _SoonError) or clock() > deadline:
                    _log.warning("container waits: %s", error)
                    raise NotYetError(str(error)) from error
            await asyncio.sleep(_POLL_SECONDS)

    async def _prepare(self, resource: str, tickets: frozenset[str]) -> None:
        every = read_checkpoint(self._plugin_dir).holders
        # An init container and a later one of its pod may hold the very same tickets.
        holders = [h for h in every if (h.resource, h.tickets) == (resource, tickets)]
        if not holders:
            raise _SoonError("the kubelet's checkpoint doesn't say whose tickets these are")
        if resource in FOREIGN_RESOURCES and holders[0].env == STAND_IN.env:
            return
        if any(map(_needs_cdi, holders)) and (
            problem := await self._runtime.cdi_problem(self._store.folder)
        ):
            raise NotYetError(problem)
        async with self._ledger.mutex():
            for holder in holders:
                if devices.is_ours(holder):
                    await self._hand_over(holder, every)
                # The kubelet gives it the old plugin's reply again, which the guard must know of.
                elif not self._store.records(holder.pod_uid):
                    problem = await self._adopt()
                    if problem and not self._store.records(holder.pod_uid):
                        raise _SoonError(problem)
        self._on_record()

    async def _hand_over(self, holder: Holder, every: Sequence[Holder]) -> None:
        driver, node = self._inventory.driver, self._inventory.node
        if driver is None:
            raise _SoonError(self._inventory.problem)
        of_pod = [h for h in every if h.pod_uid == holder.pod_uid and devices.is_ours(h)]
        if other := devices.second_giver(holder.pod_uid, every):
            raise NotYetError(
                f"another device plugin gave this pod cards as {other}; "
                "remove that plugin from the node, and create the pod again"
            )
        chosen = devices.CHOSEN in holder.env
        record = await self._record(holder, of_pod)
        own = [h for h in of_pod if h.container == holder.container]
        granted = {part.uuid for part in record.grant.containers.get(holder.container, ())}
        record = replace(
            record,
            carried=devices.carried_by(own),
            unlimited=chosen and devices.has_replicas(holder.tickets),
            # A pod that came with its grant may hold the IDs of other cards.
            chosen=chosen and granted == {devices.uuid_in(id_) for h in own for id_ in h.tickets},
        )
        if name := devices.grant_name(holder):
            # Shielded, since other containers wait for the same search.
            files = await asyncio.shield(self._search.begin(driver, node))
            record, edits = self._outfitter.outfit(
                holder.pod_uid, record, node, driver, files.toolkit_spec
            )
            if record.holder in record.grant.containers:
                edits = switch_edits(self._settings(), driver) + edits
            self._store.write_driver(files.edits)
            self._store.write_grant(name, holder.pod_uid, record, edits)
        else:
            self._store.write_record(holder.pod_uid, record)
        cards = ",".join(part.uuid for part in record.grant.containers.get(record.holder, ()))
        _log.info("handed over pod=%s container=%s cards=%s", record.pod, record.container, cards)

    async def _record(self, holder: Holder, of_pod: Sequence[Holder]) -> store.Record:
        # A pod that passed the check once holds its cards, and needs no API server to restart.
        for known in self._store.records(holder.pod_uid):
            return replace(known, container=holder.container)
        if (pod := self._pods.by_uid.get(holder.pod_uid)) is None:
            raise _SoonError("the API server has not told the agent of this pod yet")
        if problem := await self._adopt():
            raise _SoonError(problem)
        lingering = await self._ledger.release_gone()
        grant: Grant | Refusal | str
        try:
            if all(devices.CHOSEN in each.env for each in of_pod):
                demand = demand_or_none(pod)
                grant = self._chosen(pod, demand, of_pod)
            elif demand := read_demand(pod, self._config.policy):
                grant = await self._grant(pod, demand)
            else:
                raise NotYetError(f"the pod holds {holder.resource} but asks for no card")
        except (BadDemandError, UnreadableGrantError) as error:
            raise NotYetError(str(error)) from error
        if not isinstance(grant, Grant):
            self._evictor.note(pod, str(grant))
            note = "; a deleted pod's containers are still running" if lingering else ""
            raise (_SoonError if lingering else NotYetError)(f"{grant}{note}")
        return store.Record(
            *(1, pod.full_name, holder.container, grant, pod.stages()),
            bursts=demand.bursts if demand else {},
            fabric=demand.fabric if demand else (),
            injections=read_injections(pod),
        )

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


def _needs_cdi(holder: Holder) -> bool:
    """NVIDIA's runtime may be the one to serve annotations of another prefix."""
    asks = holder.cdi_names or any(key.startswith(CDI_PREFIX) for key in holder.annotations)
    return bool(asks) and devices.is_ours(holder)
