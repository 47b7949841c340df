"""A live cluster as the one that `plan` places pods in. Nothing here writes."""

from collections.abc import Iterator
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from gpuallot.files.documents import Document
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.claims import CLASS_PREFIX, DeviceClass
from gpuallot.model.config import Config
from gpuallot.model.quota import ResourceQuota
from gpuallot.model.text import counted
from gpuallot.plan.cluster import Cluster
from gpuallot.plan.inputs import fill
from gpuallot.scheduling.cache import concerns_gpus
from gpuallot.views.reading import NOT_INSTALLED, Extra, Reader
from gpuallot.views.state import ClusterState
from gpuallot.workloads import BUILDS_ON, kind_of

_PAGE: Final = "500"


class _Continued(msgspec.Struct):
    token: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct):
    items: list[dict[str, Any]] | None = None
    metadata: _Continued = msgspec.field(default_factory=_Continued)


async def fill_from(
    client: Client, cluster: Cluster, documents: list[Document], given: Config | None
) -> Config:
    """Fill `cluster` from a live one, and then from the documents.

    Returns the cluster's settings. Raises KubeError and InputError.
    """
    reader = Reader(client, client.namespace, given)
    seen = await reader.read([Extra.NODES, Extra.EVERY_POD, Extra.LIMIT_RANGES])
    if not reader.installed:
        raise KubeError(404, NOT_INSTALLED)
    if seen.gpu_nodes is None or not seen.all_pods:
        gaps = "; ".join(seen.gaps)
        raise KubeError(403, f"{gaps}; so no card can be called free. Ask for gpuallot-viewer")
    _take_over(seen, cluster)
    known: list[Document] = []
    asked: set[tuple[str, str]] = set()
    # What one round finds, such as a runtime whose pods have claims, may call for another.
    while lists := sorted(set(lists_for(documents, known)) - asked):
        asked.update(lists)
        for kind, path in lists:
            found = await _listed(client, kind, path, cluster)
            cluster.requests.has_every_class |= kind == "DeviceClass" and found is not None
            known += found or ()
    cluster.quotas = [each.to(ResourceQuota) for each in known if _kind(each) == "ResourceQuota"]
    fill(cluster, documents, known)
    if waiting := [p for p in cluster.residents if not p.spec.node_name and concerns_gpus(p)]:
        cluster.remarks.add(
            f"the cluster has {counted(len(waiting), 'pod')} waiting for cards already, which may "
            "take room first"
        )
    return seen.config


def _take_over(seen: ClusterState, cluster: Cluster) -> None:
    alive = seen.alive()
    for node in seen.gpu_nodes or ():
        silent = None if node.name in alive else "its agent has stopped renewing its Lease"
        spec = replace(node.spec, closed=node.spec.closed or silent)
        cluster.gpu_nodes[node.name] = replace(node, spec=spec)
    cluster.nodes = {node.name: node for node in seen.nodes or ()}
    cluster.residents = seen.pods
    cluster.queues = {queue.name: queue for queue in seen.queues or ()}
    cluster.groups = dict(seen.groups)
    cluster.limit_ranges = {(r.metadata.namespace, r.name): r for r in seen.limit_ranges}
    cluster.requests.allocated = {
        claim.full_name: claim for claim in seen.claims if claim.status.allocation.devices.results
    }
    for gap in seen.gaps:
        cluster.remarks.add(gap)
    if seen.control_is_down:
        cluster.remarks.add("control is down, and no GPU pod can be created until it is back")


def _kind(document: Document) -> str:
    return str(document.value["kind"])


def lists_for(documents: list[Document], known: list[Document]) -> Iterator[tuple[str, str]]:
    """The kinds and addresses of what these objects' pods depend on, as far as is `known`."""
    given = [*documents, *known]
    classes = (each.to(DeviceClass) for each in given if _kind(each) == "DeviceClass")
    resources = [each.spec.extended_resource_name for each in classes]
    signs = ["resourceClaims", CLASS_PREFIX, *filter(None, resources)]
    lenders = {kind for kinds in BUILDS_ON.values() for kind in kinds}
    with_claims = {_kind(each) for each in given if _kind(each) in lenders and _has(each, signs)}
    for document in documents:
        workload, own = kind_of(document.value), document.value.get("metadata")
        if not (workload or _kind(document) == "Pod") or not isinstance(own, dict):
            continue
        namespace = str(own.get("namespace"))
        if not paths.is_name(namespace):
            raise document.error("metadata.namespace can't be the name of a namespace")
        yield "ResourceQuota", paths.quotas(namespace)
        # Only a class can tell that a resource stands for it.
        yield "DeviceClass", paths.CLASSES
        bases = BUILDS_ON.get(_kind(document), {}) if workload else {}
        if _has(document, signs) or with_claims & bases.keys():
            yield "ResourceClaim", paths.claims_in(namespace)
            yield "ResourceClaimTemplate", paths.claim_templates(namespace)
            yield "ResourceSlice", paths.SLICES
        for kind, version in bases.items():
            scope = "" if kind.startswith("Cluster") else f"/namespaces/{namespace}"
            root = "apis" if "/" in version else "api"
            yield kind, f"/{root}/{version}{scope}/{kind.lower()}s"


def _has(document: Document, words: list[str]) -> bool:
    text = str(document.value.get("spec") or document.value.get("template"))
    return any(word in text for word in words)


async def _listed(client: Client, kind: str, path: str, cluster: Cluster) -> list[Document] | None:
    """None where the user may not list them."""
    items: list[dict[str, Any]] = []
    token = ""
    try:
        while True:
            body = await client.get(path, {"limit": _PAGE, "continue": token})
            page = msgspec.json.decode(body, type=_Page)
            items += page.items or ()
            token = page.metadata.token
            if not token:
                break
    except KubeError as error:
        if error.status not in (403, 404):
            raise
        if error.status == 403:
            cluster.remarks.add(f"you may not list {kind}s, so only those in the files count")
            return None
    return [Document(f"the cluster's {kind}", item | {"kind": kind}) for item in items]
