"""Events, and what we do to pods. Each act names the UID, so a namesake is never touched."""

import logging
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Final

import msgspec

from gpuallot.kube import paths
from gpuallot.kube.client import TIMEOUT_SECONDS, Client, KubeError
from gpuallot.model import names
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.pod import Pod

NOMINATED: Final = f"{names.GROUP}/nominated-node"
CONTROL: Final = "gpuallot-control"

_log = logging.getLogger(__name__)
_MAX_EVENT_CHARACTERS: Final = 1000
_AGENT: Final = "gpuallot-agent"
_LEVELS: Final = {True: logging.WARNING, False: logging.INFO}


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


async def get_pod(client: Client, namespace: str, name: str, uid: str) -> Pod | None:
    raw = await client.find(paths.pod_named(namespace, name))
    pod = None if raw is None else msgspec.json.decode(raw, type=Pod)
    return pod if pod and pod.uid == uid else None


async def bind(client: Client, pod: Pod, node: str, annotations: dict[str, str]) -> None:
    """The API server copies the annotations to the pod in the same write that sets its node."""
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod.name, "uid": pod.uid, "annotations": annotations},
        "target": {"kind": "Node", "name": node},
    }
    await client.post_cheaply(f"{paths.pod(pod)}/binding", binding)


async def add_annotations(client: Client, pod: Pod, annotations: dict[str, str]) -> None:
    """It lands within the client's timeout or never, however many others are on their way."""
    await client.merge(paths.pod(pod), {"metadata": {"uid": pod.uid, "annotations": annotations}})


async def annotate(
    client: Client, pod: Pod, key: str, value: str, seconds: float = TIMEOUT_SECONDS
) -> None:
    patch = {"metadata": {"uid": pod.uid, "annotations": {key: value}}}
    await client.merge(paths.pod(pod), patch, seconds)


async def lift_gates(
    client: Client, pod: Pod, gates: Iterable[str], annotations: Mapping[str, str] | None = None
) -> None:
    """Remove these scheduling gates, if the pod has them, and no other writer's. Also annotate."""
    metadata = {"uid": pod.uid, "annotations": annotations or {}}
    lifted = [{"$patch": "delete", "name": gate} for gate in gates]
    spec = {"schedulingGates": lifted} if lifted and pod.gates else {}
    await client.merge_lists(paths.pod(pod), {"metadata": metadata, "spec": spec})


async def nominate(client: Client, pod: Pod, node: str) -> None:
    """kube-scheduler then keeps the pod's CPU and RAM free there, and tries that node first.

    It clears the field whenever control is away, so an annotation keeps a copy.
    """
    metadata = {"uid": pod.uid, "annotations": {NOMINATED: node}}
    patch = {"metadata": metadata, "status": {"nominatedNodeName": node}}
    await client.merge(f"{paths.pod(pod)}/status", patch)


async def mark_planned(client: Client, pod: Pod, annotations: Mapping[str, str]) -> None:
    """Annotate a pod that was turned down, and withdraw that verdict.

    kube-scheduler writes a verdict only if it is news, so its next refusal wouldn't show otherwise.
    """
    condition = {"type": "PodScheduled", "reason": "Planned", "message": "gpuallot has room for it"}
    metadata = {"uid": pod.uid, "annotations": annotations}
    patch = {"metadata": metadata, "status": {"conditions": [condition]}}
    await client.merge_lists(f"{paths.pod(pod)}/status", patch)


async def requeue(client: Client, pod: Pod, node: str) -> None:
    """Have kube-scheduler retry the pods, up to this one's priority, that lacked some resource.

    It does so when a nomination is withdrawn, whereas it ignores a touch of such a pod.
    """
    for nominated in (node, None):
        patch = {"metadata": {"uid": pod.uid}, "status": {"nominatedNodeName": nominated}}
        await client.merge(f"{paths.pod(pod)}/status", patch)


def nominated_node(pod: Pod) -> str:
    return pod.status.nominated_node_name or pod.metadata.annotations.get(NOMINATED, "")


async def mark_preempted(client: Client, pod: Pod, message: str) -> None:
    """kube-scheduler keeps a nomination only while a pod with this reason leaves the node."""
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    patch = {
        "metadata": {"uid": pod.uid},
        "status": {"conditions": [condition | {"message": message}]},
    }
    await client.merge_lists(f"{paths.pod(pod)}/status", patch)


async def evict(client: Client, pod: Pod, *, dry_run: bool = False, by_agent: bool = True) -> None:
    # The policy that keeps an agent to its own node's pods looks them up only for this label.
    labels = {names.AGENT_LABEL: "true"} if by_agent else {}
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace, "labels": labels},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "dryRun": ["All"] if dry_run else []},
    }
    await client.post(f"{paths.pod(pod)}/eviction", eviction)


async def warn(client: Client, pod: Pod, node: str, reason: str, message: str) -> bool:
    """Post an event on the pod. False if that failed; the log has the message either way."""
    return await tell(client, pod, node, reason, message, True)


async def tell(
    client: Client,
    pod: Pod,
    node: str,
    reason: str,
    message: str,
    warning: bool,
    source: str = _AGENT,
) -> bool:
    _log.log(_LEVELS[warning], "%s pod=%s: %s", reason, pod.full_name, message)
    about = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
    return await _post_event(client, about, node, reason, message, warning, source)


async def tell_node(client: Client, node: str, reason: str, message: str, warning: bool) -> bool:
    _log.log(_LEVELS[warning], "%s node=%s: %s", reason, node, message)
    # As the kubelet does: `kubectl describe` looks for a node's events with its name as the UID.
    about = {"kind": "Node", "name": node, "uid": node}
    return await _post_event(client, about, node, reason, message, warning)


async def warn_namespace(client: Client, namespace: Namespace, reason: str, message: str) -> bool:
    """The event goes in the Namespace itself, where its tenants can read it."""
    name = namespace.name
    _log.warning("%s namespace=%s: %s", reason, name, message)
    about = {"kind": "Namespace", "namespace": name, "name": name, "uid": namespace.metadata.uid}
    return await _post_event(client, about, "", reason, message, True, CONTROL)


async def _post_event(
    client: Client,
    about: dict[str, str],
    node: str,
    reason: str,
    message: str,
    warning: bool,
    source: str = _AGENT,
) -> bool:
    now = timestamp()
    event = {
        "metadata": {"generateName": f"{about['name'][:200].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": "v1", **about},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:_MAX_EVENT_CHARACTERS],
        "source": {"component": source, "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await client.post(f"/api/v1/namespaces/{about.get('namespace', 'default')}/events", event)
    except KubeError as error:
        _log.warning("event not posted kind=%s name=%s: %s", about["kind"], about["name"], error)
        return False
    return True
