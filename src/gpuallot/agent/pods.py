"""This node's unfinished pods, by the UID that the kubelet and the runtime use."""

import asyncio
from contextlib import suppress

from gpuallot.daemon import Changes
from gpuallot.kube import paths
from gpuallot.kube.client import Client
from gpuallot.kube.informer import Informer
from gpuallot.model.pod import Pod
from gpuallot.model.restarts import NodePod


class NodePods:
    """Watches the pods that are bound to this node."""

    def __init__(self, client: Client, node: str, changes: Changes) -> None:
        self.by_uid: dict[str, Pod] = {}
        self._changes = changes
        selectors = {"fieldSelector": f"spec.nodeName={node},{paths.UNFINISHED}"}
        self.informer: Informer[NodePod] = Informer(
            client, paths.PODS, NodePod, self._see, selectors
        )

    def is_over(self, uid: str) -> bool:
        """Whether the API server has said that this pod is finished or deleted."""
        return self.informer.synced.is_set() and uid not in self.by_uid

    def running(self) -> set[str]:
        return {uid for uid, pod in self.by_uid.items() if pod.status.phase == "Running"}

    async def await_admission(self, seconds: float) -> None:
        """A busy kubelet would fail the granted pods that it gets to after we have gone."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changes.until(
                    lambda: not any(map(_awaits_admission, self.by_uid.values()))
                )

    def _see(self, old: Pod | None, new: Pod | None) -> None:
        if old and self.by_uid.get(old.kubelet_uid) is old:
            del self.by_uid[old.kubelet_uid]
        # Anyone can write the mirror annotation, so it never displaces the pod of that UID.
        if new and not (new.is_mirror and new.kubelet_uid in self.informer.items):
            self.by_uid[new.kubelet_uid] = new
        self._changes.notify()


def _awaits_admission(pod: Pod) -> bool:
    reported = any(condition.type == "Initialized" for condition in pod.status.conditions)
    return bool(pod.grant_text) and not reported and not pod.metadata.deletion_timestamp
