"""What the cluster learns of this node: its GPUNode, and the Lease that says we are alive."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from typing import Any, Final

from msgspec.structs import asdict, replace

from gpuallot.agent.context import AgentContext
from gpuallot.agent.plugin.devices import counts_cards
from gpuallot.daemon import Heartbeat, Retry, reconcile
from gpuallot.dialects import foreign_resources
from gpuallot.kube import paths
from gpuallot.kube.client import KubeError
from gpuallot.kube.informer import Informer
from gpuallot.kube.pods import tell_node, timestamp
from gpuallot.kubelet.checkpoint import CheckpointError, read_checkpoint
from gpuallot.model import names
from gpuallot.model.cards import GPUNode, GPUNodeSpec, GPUNodeStatus
from gpuallot.model.labels import TIMESTAMP_LABEL, with_removals
from gpuallot.model.node import Node
from gpuallot.model.node_condition import ConditionedNode, condition_of
from gpuallot.model.nvidia import KEPT
from gpuallot.model.wiring import MISWIRED_LABEL, UnreadableWiringError, miswiring

_log = logging.getLogger(__name__)

_RENEW_SECONDS: Final = 5.0
_LEASE_SECONDS: Final = 15
_HEARTBEAT_SECONDS: Final = 15.0
_RETRY_SECONDS: Final = 1.0
_STALLED_SECONDS: Final = 60.0
_RECHECK_SECONDS: Final = 10.0
# Two agents that overlap and disagree must not write in a tight loop.
_PAUSE_SECONDS: Final = 0.2


class Publisher:
    """Writes the GPUNode and the Node's labels and condition, and renews the Lease."""

    def __init__(
        self,
        context: AgentContext,
        *,
        describe: Callable[[], GPUNodeSpec],
        offered: Callable[[], Collection[str]],
    ) -> None:
        """`offered` are the resources that the agent has a plugin for, or counts itself."""
        self._client = context.client
        self._name = context.node_name
        self._namespace = context.config.namespace
        self._foreign = foreign_resources(context.config.peers)
        self._plugin_dir = context.plugin_dir
        self._inventory = context.inventory
        self._setup = context.setup
        self._changes = context.changes
        self._describe = describe
        self._offered = offered
        self._writing = asyncio.Lock()
        self._written: GPUNodeSpec | None = None
        self._stopping = False
        self._node_told_at = 0.0
        self.heartbeat = Heartbeat("the renewal of the Lease", _STALLED_SECONDS)
        self._wiring_problem: str | None = None
        own = {"fieldSelector": f"metadata.name={self._name}"}
        self._nodes = Informer(self._client, paths.NODES, ConditionedNode, self._see_node, own)
        self._gpu_nodes = Informer(self._client, paths.GPU_NODES, GPUNode, self._see_gpu_node, own)

    @property
    def is_open(self) -> bool:
        return any(not gpu_node.spec.closed for gpu_node in self._gpu_nodes.items.values())

    @property
    def published(self) -> GPUNodeSpec | None:
        return next((gpu_node.spec for gpu_node in self._gpu_nodes.items.values()), None)

    def gpu_node(self) -> GPUNode | None:
        return next(iter(self._gpu_nodes.items.values()), None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self._nodes.run, self._gpu_nodes.run, self._publish, self._keep_renewing):
                tasks.create_task(part())

    async def close(self) -> None:
        """Written once, so that a new agent that is already running can open the node again."""
        self._stopping = True
        async with self._writing:
            # Not over a record of Xids that has yet to be read.
            node = self._node()
            if node and self._gpu_nodes.synced.is_set():
                await self._write(node, replace(self._describe(), closed="its agent is stopping"))

    def ownership(self) -> dict[str, Any] | None:
        """The metadata of an object that is to go with this Node."""
        node = self._node()
        return _owned_by(node) if node else None

    def _see_node(self, old: Node | None, new: Node | None) -> None:
        self._setup.on_node(old, new)
        # Every part of the agent looks again, and a kubelet may report each second.
        is_heartbeat = old and new and _unversioned(old) == _unversioned(new)
        if not is_heartbeat or time.monotonic() - self._node_told_at >= _HEARTBEAT_SECONDS:
            self._node_told_at = time.monotonic()
            self._changes.notify()

    def _see_gpu_node(self, _old: GPUNode | None, new: GPUNode | None) -> None:
        self._inventory.on_gpu_node(new)
        self._changes.notify()

    def _node(self) -> ConditionedNode | None:
        return next(iter(self._nodes.items.values()), None)

    async def _publish(self) -> None:
        await self._nodes.synced.wait()
        await self._gpu_nodes.synced.wait()
        if not self._gpu_nodes.items:
            self._see_gpu_node(None, None)
        if self._node() is None:
            _log.warning("waiting for the Node to exist name=%s", self._name)
        retry = _retry("GPUNode not published: %s")
        await reconcile(self._sync, on=self._changes, every=_RECHECK_SECONDS, retry=retry)

    async def _sync(self) -> None:
        async with self._writing:
            node = self._node()
            if node and not self._stopping:
                await self._update(node)

    async def _update(self, node: ConditionedNode) -> None:
        # A name that an uninstalled plugin left behind makes the kubelet fail pods that spell it.
        try:
            served = read_checkpoint(self._plugin_dir).resources
            spec = self._describe()
        except CheckpointError as error:
            served, spec = frozenset(), replace(self._describe(), closed=str(error))
        emptied = {n for n, amount in node.status.allocatable.items() if str(amount) == "0"}
        unserved = set() if spec.closed == KEPT else (served | emptied) - set(self._offered())
        leftovers = tuple(name for name in self._foreign if name in unserved)
        if spec.closed != KEPT:
            every = *spec.leftovers, *leftovers
            spec = replace(spec, leftovers=every, miswired=self._miswiring(node, spec))
        seen = self.gpu_node()
        owners = [owner.uid for owner in seen.metadata.owner_references] if seen else []
        current = (
            seen
            and (seen.spec, seen.status) == (spec, GPUNodeStatus.of(spec))
            and self._inventory.annotations().items() <= seen.metadata.annotations.items()
        )
        # A watch that is cut may still show what a later write of ours has replaced.
        if not current or spec != self._written or node.metadata.uid not in owners:
            await self._write(node, spec)
            if spec.cordons and not seen:
                cards = ", ".join(spec.cordons)
                why = f"The GPUNode was deleted, and with it the cordons of {cards}."
                await tell_node(self._client, self._name, "GPUCordonsLost", why, warning=True)
            await asyncio.sleep(_PAUSE_SECONDS)
        # While the kubelet still expects the old plugin it would only put the name back.
        # A closed node may not have found the cards yet that one of NVIDIA's names is to count.
        counted = (name for name in sorted(unserved) if counts_cards(name, self._foreign))
        known = leftovers if spec.closed else tuple(counted)
        if stale := dict.fromkeys(name for name in known if name not in served):
            patch = {"status": {"capacity": stale, "allocatable": stale}}
            await self._client.merge(f"{paths.NODES}/{self._name}/status", patch)
            _log.info("removed leftover resources names=%s", ",".join(stale))
        await self._label(node, self._setup.labels(), spec.miswired)
        await self._set_condition(node, spec)

    async def _set_condition(self, node: ConditionedNode, spec: GPUNodeSpec) -> None:
        """While the cards can't be judged, it stays as it was."""
        if self._inventory.problem or self._inventory.health.lost:
            return
        have, wanted = node.gpu_condition, condition_of(self._inventory.node)
        if have == wanted or (have is None and spec.closed == KEPT):
            return
        now = timestamp()
        condition = asdict(wanted) | {"lastHeartbeatTime": now}
        # Remediation tools time a problem from this.
        if have is None or have.status != wanted.status:
            condition["lastTransitionTime"] = now
        patch = {"status": {"conditions": [condition]}}
        await self._client.merge_lists(f"{paths.NODES}/{self._name}/status", patch)
        _log.info("node condition set reason=%s", wanted.reason)
        await asyncio.sleep(_PAUSE_SECONDS)

    async def _label(self, node: Node, wanted: dict[str, str | None], miswired: str | None) -> None:
        """Every write of a Node makes the schedulers try their waiting pods again."""
        have = node.metadata.labels
        wanted = with_removals(wanted, have)
        changed = {name: value for name, value in wanted.items() if have.get(name) != value}
        if TIMESTAMP_LABEL not in wanted and (changed or (wanted and TIMESTAMP_LABEL not in have)):
            changed[TIMESTAMP_LABEL] = str(int(time.time()))
        label = "true" if miswired else None
        if have.get(MISWIRED_LABEL) != label:
            changed[MISWIRED_LABEL] = label
            _log.info("wiring label changed state=%s", miswired or "sound")
        if changed:
            patch = {"metadata": {"labels": changed}}
            await self._client.merge(f"{paths.NODES}/{self._name}/status", patch)
            _log.info("node labelled count=%d", len(changed))
            await asyncio.sleep(_PAUSE_SECONDS)

    def _miswiring(self, node: Node, spec: GPUNodeSpec) -> str | None:
        """An annotation that can't be read is no proof of a fault, so it labels nothing."""
        found, problem = None, None
        try:
            found = miswiring(node.metadata.annotations, spec.machine())
        except UnreadableWiringError as error:
            problem = str(error)
        if problem and problem != self._wiring_problem:
            _log.warning("the node's wiring was not checked: %s", problem)
        self._wiring_problem = problem
        return found

    async def _write(self, node: Node, spec: GPUNodeSpec) -> None:
        # The cordons are the operators', and naming them would take them over.
        ours = {"spec": replace(spec, cordons={}), "status": GPUNodeStatus.of(spec)}
        body = {"apiVersion": names.API_VERSION, "kind": "GPUNode", **ours}
        annotations = self._inventory.annotations()
        body["metadata"] = _owned_by(node)["metadata"] | {"annotations": annotations}
        self._written = None
        await self._client.apply(f"{paths.GPU_NODES}/{self._name}", body)
        self._written = spec
        _log.info("GPUNode published state=%s", spec.closed or "open")

    async def _keep_renewing(self) -> None:
        retry = _retry("Lease not renewed: %s")
        await reconcile(self._renew, retry=retry, heartbeat=self.heartbeat)

    async def _renew(self) -> float:
        node = self._node()
        if node is None:
            return _RETRY_SECONDS
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "spec": {
                "holderIdentity": self._name,
                "leaseDurationSeconds": _LEASE_SECONDS,
                "renewTime": timestamp(),
            },
        }
        path = f"{paths.leases(self._namespace)}/{self._name}"
        await self._client.apply(path, lease | _owned_by(node))
        return _RENEW_SECONDS


def _retry(message: str) -> Retry:
    return Retry(errors=(KubeError,), log=_log, message=message, seconds=_RETRY_SECONDS)


def _owned_by(node: Node) -> dict[str, Any]:
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.metadata.uid}
    labels = {names.AGENT_LABEL: "true"}
    return {"metadata": {"name": node.name, "labels": labels, "ownerReferences": [owner]}}


def _unversioned(node: Node) -> Node:
    return replace(node, metadata=replace(node.metadata, resource_version=""))
