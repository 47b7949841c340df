"""Writing a pod's ticket claim. Each step can be repeated."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, Final

import msgspec

from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.claims import API_VERSION, ResourceClaim
from gpuallot.model.pod import ExtendedResourceClaim, Pod
from gpuallot.model.tickets import TICKET_CLASS, TICKET_DRIVER, TICKET_LABEL

# Kubernetes' own, which its controller takes off once the pod is over. A pod that had lost its
# claim could not start again.
_PROTECTION: Final = "resource.kubernetes.io/delete-protection"
_POOL: Final = "tickets"


async def write_claim(client: Client, pod: Pod, name: str, requests: Sequence[str]) -> None:
    """Create the claim, and allocate it for the pod. It names no node."""
    path = paths.claim_named(pod.namespace, name)
    try:
        answer = await client.post(paths.claims_in(pod.namespace), _claim(pod, name, requests))
    except KubeError as error:
        # A quota of claims is checked before the name is.
        may_exist = error.status in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN)
        found = await client.find(path) if may_exist else None
        if found is None:
            raise
        answer = found
    claim = msgspec.json.decode(answer, type=ResourceClaim)
    if all(owner.uid != pod.uid for owner in claim.metadata.owner_references):
        raise KubeError(HTTPStatus.CONFLICT, f"claim {name} is another pod's")
    status: dict[str, Any] = {}
    if not claim.devices_of(TICKET_DRIVER):
        results = [
            {"request": request, "driver": TICKET_DRIVER, "pool": _POOL, "device": request}
            for request in requests
        ]
        status["allocation"] = {"devices": {"results": results}}
    if not claim.is_reserved_for(pod):
        status["reservedFor"] = [{"resource": "pods", "name": pod.name, "uid": pod.uid}]
    if status:
        await client.merge(f"{path}/status", {"metadata": {"uid": claim.uid}, "status": status})


async def name_in_status(client: Client, pod: Pod, claim: ExtendedResourceClaim | None) -> bool:
    """False where the API server drops the field, as it does with its gate off."""
    patch = {"metadata": {"uid": pod.uid}, "status": {"extendedResourceClaimStatus": claim}}
    answer = await client.merge(f"{paths.pod(pod)}/status", patch)
    return msgspec.json.decode(answer, type=Pod).status.extended_resource_claim_status == claim


def _claim(pod: Pod, name: str, requests: Sequence[str]) -> dict[str, Any]:
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
    wanted = [{"name": each, "exactly": {"deviceClassName": TICKET_CLASS}} for each in requests]
    return {
        "apiVersion": API_VERSION,
        "kind": "ResourceClaim",
        "metadata": {
            "name": name,
            "labels": {TICKET_LABEL: "true"},
            "finalizers": [_PROTECTION],
            "ownerReferences": [owner | {"controller": True}],
        },
        "spec": {"devices": {"requests": wanted}},
    }
