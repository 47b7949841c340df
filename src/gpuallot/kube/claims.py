"""Reading and changing ResourceClaims, and whether the API server has them at all."""

import msgspec

from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.claims import ResourceClaim


async def serves_claims(client: Client) -> bool:
    """Raises KubeError where the server doesn't say."""
    return await found(client, paths.DRA) is not None


async def get_claim(client: Client, namespace: str, name: str) -> ResourceClaim | None:
    raw = await found(client, paths.claim_named(namespace, name))
    return None if raw is None else msgspec.json.decode(raw, type=ResourceClaim)


async def deallocate(client: Client, claim: ResourceClaim) -> None:
    """Only if it has not changed since it was read."""
    metadata = {"resourceVersion": claim.metadata.resource_version}
    patch = {"metadata": metadata, "status": {"allocation": None, "reservedFor": None}}
    await client.merge(f"{paths.claim_named(claim.metadata.namespace, claim.name)}/status", patch)


async def found(client: Client, path: str) -> bytes | None:
    try:
        return await client.get(path)
    except KubeError as error:
        if error.status == 404:
            return None
        raise
