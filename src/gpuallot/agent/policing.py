"""The node's own hold on shares, for containers that get round the limiter."""

import asyncio
import logging
import time
from collections import defaultdict
from functools import partial
from math import ceil
from pathlib import Path
from typing import Final

from gpuallot.agent.inventory import Inventory
from gpuallot.agent.pods import NodePods
from gpuallot.agent.usage import READ_SECONDS, Usage
from gpuallot.agent.watching import PATIENCE_SECONDS
from gpuallot.cdi.store import Record, SpecStore
from gpuallot.cri import CriError, RunningContainer, Runtime
from gpuallot.daemon import Changes
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import evict, warn
from gpuallot.model.config import AgentConfig, Overuse
from gpuallot.model.grant import GrantedCard
from gpuallot.model.text import quoted
from gpuallot.model.use import Reading, Use, overuse
from gpuallot.nvml import NvmlError
from gpuallot.nvml.processes import limit_cgroup
from gpuallot.sysfs.cgroups import cgroup_folder

_log = logging.getLogger(__name__)

_REPEAT_SECONDS: Final = 600.0
# A disruption budget may refuse an eviction now and allow it soon.
_RETRY_SECONDS: Final = 30.0


class OveruseCheck:
    """Compares each container's use with its grant, and reports or evicts."""

    def __init__(
        self,
        config: AgentConfig,
        usage: Usage,
        store: SpecStore,
        client: Client,
        node: str,
        pods: NodePods,
    ) -> None:
        self._config = config
        self._usage = usage
        self._store = store
        self._client = client
        self._node = node
        self._pods = pods
        # By pod UID and container name, or by claim and request; and by card UUID.
        self._readings: dict[tuple[str, str, str], tuple[Reading, ...]] = {}
        self._quiet_until: dict[str, float] = {}

    async def run(self) -> None:
        changed = self._usage.changes.listen()
        while True:
            await changed(None)
            now = time.monotonic()
            self._quiet_until = {id_: at for id_, at in self._quiet_until.items() if at > now}
            for container, finding in self._findings():
                if container.id not in self._quiet_until:
                    self._quiet_until[container.id] = now + await self._act(container, finding)

    def _findings(self) -> list[tuple[RunningContainer, str]]:
        snapshot, window = self._usage.latest, self._config.overuse_seconds
        earlier, self._readings, findings = self._readings, {}, []
        kept = ceil(window / READ_SECONDS)
        # A borrower's use counts towards its lender's share, and that of a claim's users adds up.
        groups: dict[tuple[str, str], list[tuple[Record, RunningContainer]]] = defaultdict(list)
        for container in snapshot.containers.values():
            held = self._store.serving(container.pod_uid, container.name)
            for group, record in {(owner, r.holder): r for owner, r in held if r.shares}.items():
                groups[group].append((record, container))
        for (pod_uid, holder), members in groups.items():
            record, container = min(members, key=lambda member: member[0].lender)
            for part in record.shares:
                key, uses = (pod_uid, holder, part.uuid), snapshot.cards.get(part.uuid, {})
                use = sum((uses.get(member.id, Use()) for _, member in members), Use())
                readings = (*earlier.get(key, ()), Reading(use, snapshot.seconds))
                self._readings[key] = readings[-kept:]
                # Most containers are within their share just now, and then cost no more.
                if use.memory_mib <= part.memory_mib and use.compute <= (part.compute or 100):
                    continue
                if finding := overuse(readings, part, record.bursts.get(holder, 0), window):
                    findings.append((container, finding))
        return findings

    async def _act(self, container: RunningContainer, finding: str) -> float:
        """Gives the seconds before this container is dealt with again."""
        pod = self._pods.by_uid.get(container.pod_uid)
        if pod is None or pod.metadata.deletion_timestamp:
            return 0
        message, pause = f"Container {quoted(container.name)} {finding}.", _REPEAT_SECONDS
        if self._config.overuse is Overuse.EVICT:
            try:
                await evict(self._client, pod)
                message += " The pod is evicted."
            except KubeError as error:
                message, pause = f"{message} The pod could not be evicted: {error}", _RETRY_SECONDS
        return pause if await warn(self._client, pod, self._node, "GPUOveruse", message) else 0


class DriverLimits:
    """Gives each share's memory limit to the driver too, where that can limit a cgroup."""

    def __init__(
        self, config: AgentConfig, inventory: Inventory, store: SpecStore, runtime: Runtime
    ) -> None:
        self._root = Path(config.cgroup_root)
        self._inventory = inventory
        self._store = store
        self._runtime = runtime
        self._done: set[str] = set()
        # Cards that have no such limits. A new driver brings a new agent.
        self._unable: set[str] = set()

    async def run(self, changes: Changes) -> None:
        """A container's start changes its pod's status, and that is heard of here."""
        changed = changes.listen()
        while True:
            try:
                # The driver limits no cgroup on a MIG instance.
                self._unable.update(card.uuid for card in self._inventory.node.cards if card.mig)
                shared = {p.uuid for r in self._store.by_container().values() for p in r.shares}
                if shared - self._unable and self._inventory.driver:
                    await self._limit_new_containers()
            except CriError as error:
                _log.warning("driver limits not set: %s", error)
            await changed(_RETRY_SECONDS)

    async def _limit_new_containers(self) -> None:
        running = await self._runtime.running()
        self._done &= {container.id for container in running}
        for container in running:
            held = self._store.serving(container.pod_uid, container.name)
            shares = tuple(p for _, r in held for p in r.shares if p.uuid not in self._unable)
            if shares and container.id not in self._done:
                try:
                    if await self._limit(container, shares):
                        self._done.add(container.id)
                except (CriError, NvmlError) as error:
                    _log.warning("driver limits not set id=%s: %s", container.id, error)

    async def _limit(self, container: RunningContainer, shares: tuple[GrantedCard, ...]) -> bool:
        """False where a card can't be asked just now."""
        path = await self._runtime.cgroups_path(container)
        # Where there is no such folder, a driver that has these limits says so.
        folder = cgroup_folder(self._root, path)
        watch = self._inventory.watch
        for part in shares:
            if part.uuid not in watch.looks:
                return False
            limit = partial(limit_cgroup, part.uuid, folder, part.memory_mib)
            call = watch.lanes.submit(watch.indices[part.uuid], watch.if_held, part.uuid, limit)
            try:
                supported = await asyncio.wait_for(call, PATIENCE_SECONDS)
            except TimeoutError:
                return False
            if supported is None:
                return False
            if not supported:
                self._unable.add(part.uuid)
        return True
