"""Turn files into the nodes, quotas and pods of an imagined cluster."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, TypeVar

import msgspec
from msgspec.structs import replace

from gpuallot.dialects.gangs import read_groups
from gpuallot.dialects.terms import environments
from gpuallot.dialects.unread import left_outside
from gpuallot.files.documents import Document
from gpuallot.files.manifests import (
    is_our_queue,
    read_objects,
    refuse_misspelt_kind,
    to_gpu_node,
    to_queue,
)
from gpuallot.model.ledger import Holding
from gpuallot.model.limit_range import LimitRange
from gpuallot.model.node import Node
from gpuallot.model.objects import Metadata, Object
from gpuallot.model.partitions import every_card
from gpuallot.model.pod import Pod
from gpuallot.model.quantity import parse_quantity
from gpuallot.model.quota import ResourceQuota
from gpuallot.model.text import counted, quoted
from gpuallot.model.workloads import MAX_PODS
from gpuallot.placement.hosts import host_requests, host_room
from gpuallot.plan import requests
from gpuallot.plan.cluster import Cluster
from gpuallot.plan.operators import Operator
from gpuallot.plan.unread import gpu_request_in
from gpuallot.workloads import (
    BUILDS_ON,
    KINDS,
    Kind,
    Raw,
    Reading,
    WorkloadError,
    has_ended,
    kind_of,
    read_workload,
)

_O = TypeVar("_O", bound=Object)
_SETTINGS: Final = ("GPUNode", "Node", "ResourceQuota", "LimitRange")
_CONTAINERS: Final = ("containers", "initContainers")
_RUNTIMES: Final = {kind for kinds in BUILDS_ON.values() for kind in kinds} - {
    kind.name for kind in KINDS
}
_NOT_PODS: Final = (*_SETTINGS, *requests.KINDS, *sorted(_RUNTIMES))
_KINDS: Final = (*_NOT_PODS, "Pod", "Queue", *(kind.name for kind in KINDS))


def read_cluster(paths: Iterable[Path]) -> Cluster:
    """The cluster that the files describe. Raises InputError."""
    cluster = Cluster()
    fill(cluster, read_files(paths, cluster))
    return cluster


def read_files(paths: Iterable[Path], cluster: Cluster) -> list[Document]:
    """The files' objects. An empty file gets a remark. Raises InputError."""
    documents: list[Document] = []
    for path in paths:
        found = list(read_objects(path))
        documents += found
        if not found:
            cluster.remarks.add(f"{path} has no objects")
    return documents


def in_namespace(documents: list[Document], namespace: str) -> list[Document]:
    """Put the objects that name no namespace into this one, as kubectl's `-n` does."""

    def moved(value: dict[str, Any]) -> dict[str, Any]:
        own = value.get("metadata")
        if not isinstance(own, dict) or own.get("namespace"):
            return value
        return value | {"metadata": own | {"namespace": namespace}}

    return [Document(each.place, moved(each.value)) for each in documents]


def fill(cluster: Cluster, documents: list[Document], known: Sequence[Document] = ()) -> None:
    """Add the documents' objects to the cluster.

    `known` are a live cluster's objects, to which the documents may refer.

    What the cluster has already gives way to an object of its name. Raises InputError.
    """
    # Nodes come first, since a DaemonSet has a pod for each.
    _read_settings(cluster, documents)
    for document in (*known, *documents):
        if document.value["kind"] in requests.KINDS:
            cluster.requests.read(document)
    arrivals = _Arrivals(cluster, documents, known)
    for document in documents:
        if document.value["kind"] == "Pod":
            arrivals.add_pod(document)
        elif kind := kind_of(document.value):
            arrivals.add_workload(document, kind)
        elif groups := read_groups(document.value):
            cluster.groups |= groups
        elif document.value["kind"] not in _NOT_PODS and not is_our_queue(document):
            arrivals.pass_over(document)
        if len(cluster.pods) > MAX_PODS:
            raise document.error(f"more than the limit of {MAX_PODS} pods")
    arrivals.finish()
    for remark in _loose_ends(cluster):
        cluster.remarks.add(remark)


def _read_settings(cluster: Cluster, documents: list[Document]) -> None:
    given = Cluster()
    for document in documents:
        kind = document.value["kind"]
        try:
            if kind == "GPUNode":
                _add(document, given.gpu_nodes, to_gpu_node(document))
            elif kind == "Node":
                node = document.to(Node)
                # For the ValueError of a figure that is no quantity.
                host_room(node)
                _add(document, given.nodes, node)
            elif is_our_queue(document):
                _add(document, given.queues, to_queue(document))
            elif kind == "LimitRange":
                source = document.to(LimitRange)
                cluster.limit_ranges[source.metadata.namespace, source.name] = source
            elif kind == "ResourceQuota":
                quota = document.to(ResourceQuota)
                given.quotas.append(quota)
                for quantity in quota.spec.hard.values():
                    parse_quantity(quantity)
        except ValueError as error:
            raise document.error(str(error)) from None
    cluster.gpu_nodes |= given.gpu_nodes
    cluster.nodes |= given.nodes
    cluster.queues |= given.queues
    replaced = {(each.metadata.namespace, each.name) for each in given.quotas}
    kept = (each for each in cluster.quotas if (each.metadata.namespace, each.name) not in replaced)
    cluster.quotas = [*kept, *given.quotas]


def _add(document: Document, known: dict[str, _O], item: _O) -> None:
    if not item.name:
        raise document.error("metadata.name is missing")
    if known.setdefault(item.name, item) != item:
        raise document.error("given twice, with different contents")


class _Arrivals:
    """Adds pods and workloads to a cluster, so that each pod counts once."""

    def __init__(
        self, cluster: Cluster, documents: list[Document], known: Sequence[Document]
    ) -> None:
        self._cluster = cluster
        self._by_kind: defaultdict[str, list[Raw]] = defaultdict(list)
        # Of a dump: what some controller has made, and those controllers' UIDs.
        self._made: list[Metadata] = []
        for document in (*documents, *known):
            self._by_kind[document.value["kind"]].append(document.value)
        for document in documents:
            if document.value["kind"] == "Pod" or kind_of(document.value):
                own = document.to(Object).metadata
                if own.owner_references:
                    self._made.append(own)
        self._owners = {owner.uid for each in self._made for owner in each.owner_references}
        self._makers: dict[Kind, set[tuple[str, str]]] = {}
        # The workloads whose pods were added, and the pods that were given by themselves.
        self._added: defaultdict[Kind, set[tuple[str, str]]] = defaultdict(set)
        self._given: set[str] = set()

    def add_pod(self, document: Document) -> None:
        _refuse_misplaced(document)
        pod = _checked(document, document.to(Pod))
        self._cluster.pods.append(pod)
        self._keep_variables(document, pod)
        self._given.add(pod.full_name)

    def add_workload(self, document: Document, kind: Kind) -> None:
        _refuse_misplaced(document)
        own = document.to(Object).metadata
        title = _title(kind.name, own)
        try:
            if has_ended(document.value):
                self._remark_unless_made("it has ended, and is passed over", title, own)
                return
            reading = read_workload(kind, document.value, self._by_kind)
        except WorkloadError as error:
            raise document.error(str(error)) from None
        operator = Operator(kind, reading)
        for each_object in operator.objects():
            self._cluster.groups |= read_groups(each_object)
        if own.uid and self._has_made(kind, reading):
            self._remark_unless_made(
                "what it has made is given too, and counts instead", title, own
            )
            return
        for note in reading.notes:
            self._remark_unless_made(note, title, own)
        self._added[kind].add((own.namespace, own.name))
        self._add_pods(document, reading, operator)
        for text in left_outside(own, [each.sample(own) for each in reading.sets]):
            self._remark_unless_made(text, title, own)
        if not any(_asks(each.sample(own)) for each in reading.sets):
            self._call_out(document, title, "which gives none of its pods a GPU")

    def _remark_unless_made(self, text: str, title: str, own: Metadata) -> None:
        """A dump is full of old ReplicaSets and Jobs, for which their owners speak."""
        if not own.owner_references:
            self._cluster.remarks.add(text, title)

    def _has_made(self, kind: Kind, reading: Reading) -> bool:
        """A workload may own its pods through others, which a dump may lack."""
        own = reading.metadata
        if kind not in self._makers:
            made = ((m.namespace, name) for m in self._made for name in kind.makers_of(m))
            self._makers[kind] = set(made)
        if own.uid in self._owners or (own.namespace, own.name) in self._makers[kind]:
            return True
        first = next((each for each in reading.sets if each.count != 0), None)
        labels = first.template.metadata.labels.items() if first else {}.items()
        alike = (m for m in self._made if m.namespace == own.namespace and m.uid != own.uid)
        return bool(labels) and any(labels <= each.labels.items() for each in alike)

    def _add_pods(self, document: Document, reading: Reading, operator: Operator) -> None:
        cluster, steps = self._cluster, defaultdict[str, list[int]](list)
        for each in reading.sets:
            start, nodes = len(cluster.pods), cluster.node_names() if each.count is None else []
            self._keep_variables(document, _checked(document, each.sample(reading.metadata)))
            cluster.pods += each.pods(reading.metadata, len(nodes))
            cluster.meant_for.update(enumerate(nodes, start))
            for number in range(each.count or 0):
                if marks := operator.marks(each, each.first + number):
                    cluster.marks[start + number] = marks
            if ended := [index for step in each.after for index in steps.pop(step, ())]:
                cluster.follows.setdefault(start, []).extend(ended)
            steps[each.step] += range(start, len(cluster.pods))

    def _keep_variables(self, document: Document, pod: Pod) -> None:
        self._cluster.variables[id(pod.spec)] = environments(_containers(document))

    def pass_over(self, document: Document) -> None:
        kind = document.value["kind"]
        if kind not in _KINDS:
            refuse_misspelt_kind(document, _KINDS)
        given = _map_at(document.value, "metadata")
        name = str(given.get("name", ""))
        # One that has pods here, or that a controller made, repeats what is counted already.
        counted_already = "ownerReferences" in given or str(given.get("uid")) in self._owners
        why = "and plan can't read that kind, so its pods are not counted"
        if counted_already or not self._call_out(document, f"{kind} {name}".strip(), why):
            self._cluster.remarks.add(f"passed over objects of kind {kind}:", name)

    def _call_out(self, document: Document, title: str, why: str) -> bool:
        if path := gpu_request_in(document.value):
            self._cluster.remarks.add(f"{title} has a GPU request at {path}, {why}")
        return bool(path)

    def finish(self) -> None:
        """A workload that is there already is taken as replaced by the one that is given."""
        cluster, replaced = self._cluster, defaultdict[str, int](int)

        def stays(pod: Pod) -> bool:
            for kind, added in self._added.items():
                for name in kind.makers_of(pod.metadata):
                    if (pod.namespace, name) in added:
                        replaced[f"{kind.name} {pod.namespace}/{name}"] += 1
                        return False
            return True

        for pod in (pod for pod in cluster.residents if pod.full_name in self._given):
            cluster.remarks.add("it is there already, and is taken as replaced", pod.full_name)
        before = {pod.uid for pod in (*cluster.residents, *cluster.pods) if not pod.finished}
        cluster.residents = [
            pod for pod in cluster.residents if pod.full_name not in self._given and stays(pod)
        ]
        for index, pod in enumerate(cluster.pods):
            if pod.metadata.owner_references and not (pod.finished or stays(pod)):
                cluster.pods[index] = replace(pod, status=replace(pod.status, phase="Succeeded"))
        after = {pod.uid for pod in (*cluster.residents, *cluster.pods) if not pod.finished}
        cluster.requests.free_of(before - after)
        for title, count in replaced.items():
            cluster.remarks.add(
                f"it is there already, and is taken as replacing its {counted(count, 'pod')}; "
                "a rolling update needs room for some of both",
                title,
            )


def _title(kind: str, own: Metadata) -> str:
    return f"{kind} {own.namespace}/{own.name or own.generate_name}"


def _map_at(raw: Raw, key: str) -> Raw:
    """The map under a key; an empty one, where something else is there."""
    value = raw.get(key)
    return value if isinstance(value, dict) else {}


def _asks(pod: Pod) -> bool:
    return gpu_request_in({"spec": msgspec.to_builtins(pod)}) is not None


def _entries(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each key with its value, at any depth."""
    for item in value if isinstance(value, list) else ():
        yield from _entries(item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield key, item
        if isinstance(item, dict | list) and key not in _CONTAINERS:
            yield from _entries(item)


def _containers(document: Document) -> Iterator[Raw]:
    for key, listed in _entries(document.value.get("spec")):
        if key in _CONTAINERS and isinstance(listed, list):
            yield from (each for each in listed if isinstance(each, dict))


def _refuse_misplaced(document: Document) -> None:
    """A slip of indentation must not turn a GPU pod into a plain one."""
    for container in _containers(document):
        name = quoted(str(container.get("name")))
        resources = _map_at(container, "resources")
        odd = container.keys() & {"limits", "requests", "resource"}
        odd |= resources.keys() - {"limits", "requests", "claims"}
        if odd:
            raise document.error(
                f"container {name} has the key {quoted(min(map(str, odd)))} out of place; "
                "write resources: {limits: ...}"
            )
        if "annotations" in container:
            raise document.error(
                f"container {name} has annotations; move them to the pod's metadata"
            )
    for key, value in _entries(document.value):
        if key == "metadata" and isinstance(value, dict) and "annotation" in value:
            raise document.error('metadata has the key "annotation"; write annotations')


def _loose_ends(cluster: Cluster) -> Iterator[str]:
    for name in cluster.gpu_nodes.keys() - cluster.nodes.keys() if cluster.nodes else ():
        yield f"GPUNode {name} has no Node, so no CPU, memory or taint applies to it"
    for pod in cluster.pods:
        node = cluster.gpu_nodes.get(pod.spec.node_name)
        held = Holding.of_pod(pod)
        if node and held:
            for uuid in held.charges.keys() - {card.uuid for card in every_card(node.spec)}:
                yield f"the grant of {pod.full_name} names {uuid}, which {node.name} doesn't have"


def _checked(document: Document, pod: Pod) -> Pod:
    containers = [container.name for _, _, container in pod.containers()]
    if not pod.spec.containers:
        raise document.error("the pod has no containers")
    if len(set(containers)) != len(containers):
        raise document.error("two containers have the same name")
    name = pod.name or pod.metadata.generate_name
    if not name:
        raise document.error("metadata.name is missing")
    try:
        host_requests(pod)
    except ValueError as error:
        raise document.error(f"cpu or memory: {error}") from None
    namespace = pod.namespace or "default"
    return replace(pod, metadata=replace(pod.metadata, name=name, namespace=namespace))
