"""Whether the cluster has a node autoscaler, and which."""

import time
from typing import Final

from gpuallot.kube.client import Client
from gpuallot.kube.informer import Informer
from gpuallot.model.objects import Object

# Cluster Autoscaler keeps one of this name in its own namespace, also where a cloud runs it.
_STATUS: Final = {"fieldSelector": "metadata.name=cluster-autoscaler-status"}
_KARPENTER: Final = "/apis/karpenter.sh"
_ASK_SECONDS: Final = 30


class Autoscalers:
    """Looks for the marks that Cluster Autoscaler and Karpenter leave in the API."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._ask_at = 0.0
        self.karpenter = False
        self.statuses = Informer(
            client, "/api/v1/configmaps", Object, lambda _old, _new: None, selectors=_STATUS
        )

    @property
    def cluster_autoscaler(self) -> bool:
        return bool(self.statuses.items)

    async def ask_if_due(self) -> None:
        """Raises KubeError."""
        if time.monotonic() >= self._ask_at:
            self.karpenter = await self._client.find(_KARPENTER) is not None
            self._ask_at = time.monotonic() + _ASK_SECONDS
