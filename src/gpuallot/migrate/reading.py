"""Read a cluster's objects from files or from the cluster itself. Nothing here writes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final, TypeVar
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from gpuallot.files.documents import Document
from gpuallot.files.manifests import read_objects, refuse_misspelt_kind, to_gpu_node
from gpuallot.files.text import InputError, name_of
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.informer import Informer
from gpuallot.migrate import queues
from gpuallot.migrate.estate import ConfigMap, Estate, FullPod, FullWorkload
from gpuallot.migrate.installs import find_installs
from gpuallot.model.cards import GPUNode
from gpuallot.model.node import Node
from gpuallot.model.objects import Object
from gpuallot.model.text import quoted

_O = TypeVar("_O", bound=Object)

_WORKLOADS: Final = {
    "DaemonSet": "/apis/apps/v1/daemonsets",
    "Deployment": "/apis/apps/v1/deployments",
    "StatefulSet": "/apis/apps/v1/statefulsets",
    "CronJob": "/apis/batch/v1/cronjobs",
}
_KINDS: Final = ("Node", "GPUNode", "Pod", "ConfigMap", *_WORKLOADS)
DUMP: Final = (
    "kubectl get -A -o json nodes,pods,daemonsets,deployments,statefulsets,cronjobs,configmaps"
)


def read_dump(files: Iterable[Path]) -> Estate:
    """Read the objects of saved files. One that is given twice counts once. Raises InputError."""
    estate = Estate()
    pods: dict[str, FullPod] = {}
    workloads: dict[str, FullWorkload] = {}
    peer_queues: dict[tuple[str, str], queues.PeerQueue] = {}
    others: set[str] = set()
    for document in (document for file in files for document in _objects_of(file)):
        match document.value["kind"]:
            case "Node":
                node = _named(document, Node)
                estate.nodes[node.name] = node
            case "GPUNode":
                gpu_node = to_gpu_node(document)
                estate.gpu_nodes[gpu_node.name] = gpu_node
            case "Pod":
                pod = document.to(FullPod)
                pods[pod.uid or document.place] = pod
            case "ConfigMap":
                config_map = document.to(ConfigMap)
                estate.config_maps[config_map.metadata.namespace, config_map.name] = config_map
            case "Queue" if queues.is_peer_queue(document.value):
                queue = _named(document, queues.PeerQueue)
                peer_queues[queue.api_version, queue.name] = queue
            case kind if kind in _WORKLOADS:
                workload = document.to(FullWorkload)
                workloads[workload.title] = workload
            case kind:
                refuse_misspelt_kind(document, _KINDS)
                others.add(kind)
    if others:
        estate.gaps.append(f"passed over objects of kind {', '.join(map(quoted, sorted(others)))}")
    estate.pods = [pod for pod in pods.values() if not pod.finished]
    estate.workloads = list(workloads.values())
    estate.queues = list(peer_queues.values())
    plugins = [workload for workload in estate.workloads if workload.kind == "DaemonSet"]
    needed = {"Nodes": estate.nodes, "Pods": pods, "DaemonSets": plugins}
    if missing := [kind for kind, found in needed.items() if not found]:
        estate.gaps.append(f"the input has no {' or '.join(missing)}; a full dump is: {DUMP}")
    return estate


def _named(document: Document, kind: type[_O]) -> _O:
    read = document.to(kind)
    if not read.name:
        raise document.error("metadata.name is missing")
    return read


def _objects_of(file: Path) -> Iterator[Document]:
    """An export that failed leaves an empty file, which must not pass for an empty cluster."""
    objects = read_objects(file)
    first = next(objects, None)
    if first is None:
        raise InputError(f"{name_of(file)}: it has no objects; a full dump is: {DUMP}")
    yield first
    yield from objects


async def read_live(client: Client) -> Estate:
    """Read a cluster's objects; of ConfigMaps, only those of the managers. Raises KubeError."""
    estate = Estate()

    async def listed(kind: type[_O], path: str, selector: str = "") -> list[_O]:
        informer = Informer(client, path, kind, lambda *_: None, {"fieldSelector": selector})
        try:
            await informer.read()
        except KubeError as error:
            if error.status == 403:
                estate.gaps.append(f"you may not list {path.rpartition('/')[2]}")
            elif error.status != 404:
                raise
        return list(informer.items.values())

    await client.server_time()
    estate.nodes = {node.name: node for node in await listed(Node, paths.NODES)}
    estate.gpu_nodes = {node.name: node for node in await listed(GPUNode, paths.GPU_NODES)}
    estate.pods = await listed(FullPod, paths.PODS, paths.UNFINISHED)
    for kind, path in _WORKLOADS.items():
        estate.workloads += (replace(each, kind=kind) for each in await listed(FullWorkload, path))
    for path in queues.PATHS:
        estate.queues += await listed(queues.PeerQueue, path)
    wanted = {key for install in find_installs(estate.workloads) for key in install.config_maps()}
    estate.config_maps = await _config_maps(client, wanted)
    return estate


async def _config_maps(
    client: Client, wanted: Iterable[tuple[str, str]]
) -> dict[tuple[str, str], ConfigMap]:
    read = {}
    for namespace, name in sorted(wanted):
        path = f"/api/v1/namespaces/{namespace}/configmaps/{quote(name, safe='')}"
        try:
            found = await client.get(path)
        except KubeError as error:
            # The report names each one that is missing.
            if not error.refused:
                raise
        else:
            read[namespace, name] = msgspec.json.decode(found, type=ConfigMap)
    return read
