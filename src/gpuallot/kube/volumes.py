"""Where a pod's persistent volumes let it run, as kube-scheduler will judge that."""

from typing import NamedTuple, TypeVar

import msgspec

from gpuallot.kube import paths
from gpuallot.kube.client import Client
from gpuallot.model.objects import Object, Value
from gpuallot.model.pod import NodeSelector, Pod
from gpuallot.model.text import quoted

_O = TypeVar("_O", bound=Object)


class _ClaimName(Value, frozen=True):
    claim_name: str = ""


class _PodVolume(Value, frozen=True):
    persistent_volume_claim: _ClaimName | None = None


class _PodSpec(Value, frozen=True):
    volumes: tuple[_PodVolume, ...] = ()


class _Pod(Object, frozen=True):
    spec: _PodSpec = _PodSpec()


class _ClaimSpec(Value, frozen=True):
    volume_name: str = ""
    storage_class_name: str = ""


class _Claim(Object, frozen=True):
    spec: _ClaimSpec = _ClaimSpec()


class _Affinity(Value, frozen=True):
    required: NodeSelector | None = None


class _VolumeSpec(Value, frozen=True):
    node_affinity: _Affinity = _Affinity()


class _Volume(Object, frozen=True):
    spec: _VolumeSpec = _VolumeSpec()


class _Class(Object, frozen=True):
    volume_binding_mode: str = ""


class Reach(NamedTuple):
    """What one claim for a volume leaves of the nodes."""

    # Why it leaves none, as a clause.
    problem: str = ""
    # None for all.
    nodes: NodeSelector | None = None


async def volume_claims_of(client: Client, pod: Pod) -> list[str]:
    """The names, which no watch of ours keeps. Raises KubeError."""
    found = await _find(client, paths.pod(pod), _Pod)
    claims = (volume.persistent_volume_claim for volume in found.spec.volumes) if found else ()
    return [claim.claim_name for claim in claims if claim]


async def reach_of(client: Client, namespace: str, name: str) -> Reach:
    """Of a PersistentVolumeClaim. Raises KubeError."""
    title = f"the PersistentVolumeClaim {quoted(name)}"
    path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
    claim = await _named(client, path, name, _Claim)
    if claim is None or claim.metadata.deletion_timestamp:
        return Reach(f"{title} doesn't exist")
    if claim.spec.volume_name:
        volume = await _named(client, "/api/v1/persistentvolumes", claim.spec.volume_name, _Volume)
        if volume is None:
            return Reach(f"the volume of {title} doesn't exist")
        return Reach(nodes=volume.spec.node_affinity.required)
    classes = "/apis/storage.k8s.io/v1/storageclasses"
    kind = await _named(client, classes, claim.spec.storage_class_name, _Class)
    is_lazy = kind and kind.volume_binding_mode == "WaitForFirstConsumer"
    return Reach() if is_lazy else Reach(f"{title} is not bound")


async def _named(client: Client, collection: str, name: str, kind: type[_O]) -> _O | None:
    """The name is a tenant's, and the API server doesn't check that of a pod's claim."""
    return await _find(client, f"{collection}/{name}", kind) if paths.is_name(name) else None


async def _find(client: Client, path: str, kind: type[_O]) -> _O | None:
    raw = await client.find(path)
    return None if raw is None else msgspec.json.decode(raw, type=kind)
