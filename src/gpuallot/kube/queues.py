"""Where Queues are, and whether the cluster has Kueue's too."""

from typing import Final

from gpuallot.kube.client import Client
from gpuallot.model import names

QUEUES: Final = f"/apis/{names.API_VERSION}/queues"


async def has_kueue(client: Client) -> bool:
    """Whether Kueue's API is served. Every user may ask that. Raises KubeError."""
    return await client.find("/apis/kueue.x-k8s.io") is not None
