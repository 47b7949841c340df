"""Turn files into the nodes, quotas and pods of an imagined cluster."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Final, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from gpuallot.files.documents import Document
from gpuallot.files.manifests import read_objects, to_gpu_node
from gpuallot.model.cards import GPUNode
from gpuallot.model.node import Node
from gpuallot.model.objects import Metadata, Object, Value
from gpuallot.model.pod import Pod, PodSpec
from gpuallot.model.quantity import parse_quantity
from gpuallot.model.quota import ResourceQuota
from gpuallot.model.text import closest
from gpuallot.placement.hosts import host_requests, host_room

MAX_PODS: Final = 150_000

_Count = Annotated[int, Meta(ge=0, le=MAX_PODS)]
_O = TypeVar("_O", bound=Object)
_WORKLOADS: Final = (
    *("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet"),
    *("Job", "CronJob", "DaemonSet"),
)
_KINDS: Final = ("GPUNode", "Node", "ResourceQuota", "Pod", *_WORKLOADS)


class _Template(Value, frozen=True):
    spec: PodSpec
    metadata: Metadata = Metadata()


class _WorkloadSpec(Value, frozen=True):
    template: _Template | None = None
    replicas: _Count | None = None
    parallelism: _Count = 1
    completions: int | None = None
    job_template: "_Workload | None" = None


class _Workload(Object, frozen=True):
    spec: _WorkloadSpec = _WorkloadSpec()


@dataclass
class Cluster:
    gpu_nodes: dict[str, GPUNode] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    quotas: list[ResourceQuota] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    # The DaemonSet pods among `pods`, by index, and the node that each is meant for.
    meant_for: dict[int, str] = field(default_factory=dict)
    # What was passed over, so that the user can be told.
    remarks: set[str] = field(default_factory=set)

    def node_names(self) -> list[str]:
        return sorted(self.gpu_nodes.keys() | self.nodes.keys())


def read_cluster(paths: Iterable[Path]) -> Cluster:
    """Raises InputError."""
    cluster = Cluster()
    documents: list[Document] = []
    for path in paths:
        documents += (found := list(read_objects(path)))
        if not found:
            cluster.remarks.add(f"{path} has no objects")
    # Nodes come first, since a DaemonSet has a pod for each.
    for document in documents:
        _read_setting(document, cluster)
    makers = [d for d in documents if d.value["kind"] in ("Pod", *_WORKLOADS)]
    # A dump holds both a workload and the pods that it made, which must count once.
    owners = {o.uid for d in makers for o in d.to(Object).metadata.owner_references if o.uid}
    for document in makers:
        if document.value["kind"] == "Pod":
            cluster.pods.append(_checked(document, document.to(Pod)))
        elif document.to(Object).metadata.uid not in owners:
            cluster.pods.extend(_replicas(document, cluster))
        if len(cluster.pods) > MAX_PODS:
            raise document.error(f"more than the limit of {MAX_PODS} pods")
    return cluster


def _read_setting(document: Document, cluster: Cluster) -> None:
    kind = document.value["kind"]
    try:
        if kind == "GPUNode":
            _add(document, cluster.gpu_nodes, to_gpu_node(document))
        elif kind == "Node":
            host_room(node := document.to(Node))
            _add(document, cluster.nodes, node)
        elif kind == "ResourceQuota":
            cluster.quotas.append(quota := document.to(ResourceQuota))
            for quantity in quota.spec.hard.values():
                parse_quantity(quantity)
        elif kind not in _KINDS:
            if meant := closest(kind, _KINDS, cutoff=0.93):
                raise document.error(f"unknown kind; did you mean {meant}?")
            if not (kind.isascii() and kind.isalnum()):
                raise document.error("a kind has only ASCII letters and digits")
            cluster.remarks.add(f"passed over objects of kind {kind}")
    except ValueError as error:
        raise document.error(str(error)) from None


def _add(document: Document, known: dict[str, _O], item: _O) -> None:
    if not item.name:
        raise document.error("metadata.name is missing")
    if known.setdefault(item.name, item) != item:
        raise document.error("given twice, with different contents")


def _checked(document: Document, pod: Pod) -> Pod:
    containers = [container.name for _, _, container in pod.containers()]
    if not pod.spec.containers:
        raise document.error("the pod has no containers")
    if len(set(containers)) != len(containers):
        raise document.error("two containers have the same name")
    if not (name := pod.name or pod.metadata.generate_name):
        raise document.error("metadata.name is missing")
    try:
        host_requests(pod)
    except ValueError as error:
        raise document.error(f"cpu or memory: {error}") from None
    namespace = pod.namespace or "default"
    return replace(pod, metadata=replace(pod.metadata, name=name, namespace=namespace))


def _replicas(document: Document, cluster: Cluster) -> Iterator[Pod]:
    workload = document.to(_Workload)
    spec = (workload.spec.job_template or workload).spec
    if spec.template is None:
        raise document.error("it has no pod template")
    metadata = replace(
        spec.template.metadata,
        name=workload.name or workload.metadata.generate_name.rstrip("-"),
        namespace=workload.metadata.namespace,
    )
    pod = _checked(document, Pod(metadata=metadata, spec=spec.template.spec))
    count = spec.replicas
    if document.value["kind"] == "DaemonSet":
        nodes = cluster.node_names()
        count = len(nodes)
        cluster.meant_for.update(enumerate(nodes, len(cluster.pods)))
    elif count is None:
        count = min(spec.parallelism, MAX_PODS if spec.completions is None else spec.completions)
    for index in range(count):
        yield replace(pod, metadata=replace(pod.metadata, name=f"{pod.name}-{index}"))
