"""Give up on a pod that can't start on this node, so that its controller makes a new one."""

import asyncio
import logging
import time

from gpuallot.agent.context import AgentContext
from gpuallot.kube import paths
from gpuallot.kube.client import KubeError
from gpuallot.kube.pods import evict, warn
from gpuallot.model.pod import Pod

_log = logging.getLogger(__name__)


class Evictor:
    """Evicts a pod that has been refused for too long, or that can never start."""

    def __init__(self, context: AgentContext) -> None:
        self._client = context.client
        self._node = context.node_name
        self._pods = context.pods
        self._after_seconds = context.config.agent.evict_after_seconds
        self._since: dict[str, float] = {}
        self._due: asyncio.Queue[tuple[Pod, str]] = asyncio.Queue()

    def note(self, pod: Pod, reason: str, *, hopeless: bool = False) -> None:
        """Called at each refusal, so a pod is evicted only for a reason that still holds."""
        # A DaemonSet's pod or a static one would only come back to this node.
        controllers = {owner.kind for owner in pod.metadata.owner_references if owner.controller}
        if not controllers - {"DaemonSet", "Node"} or pod.metadata.deletion_timestamp:
            return
        self._since = {uid: at for uid, at in self._since.items() if uid in self._pods.by_uid}
        waited = time.monotonic() - self._since.setdefault(pod.uid, time.monotonic())
        if hopeless or waited >= self._after_seconds:
            self._since[pod.uid] = time.monotonic()
            self._due.put_nowait((pod, reason))

    async def run(self) -> None:
        while True:
            pod, reason = await self._due.get()
            await self.evict(pod, f"Evicted so that a new pod can be placed: {reason}")

    async def evict(self, pod: Pod, message: str, *, past_budget: bool = False) -> None:
        """Evict the pod now, with an event. A failure is only logged."""
        try:
            await self._remove(pod, past_budget=past_budget)
        except KubeError as error:
            _log.warning("not evicted pod=%s: %s", pod.full_name, error)
        else:
            await warn(self._client, pod, self._node, "GPUEvicted", message)

    async def _remove(self, pod: Pod, *, past_budget: bool) -> None:
        try:
            await evict(self._client, pod)
        except KubeError as error:
            if not (past_budget and "disruptionbudget" in str(error).lower().replace(" ", "")):
                raise
            options = {"preconditions": {"uid": pod.uid}}
            await self._client.send("DELETE", paths.pod(pod), options)
