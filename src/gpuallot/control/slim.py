"""What control keeps of pods and nodes. A large cluster's would otherwise fill gigabytes.

What is dropped includes all that changes while a pod runs, so most updates cost nothing more.
"""

from functools import lru_cache
from sys import intern
from typing import Final, TypeAlias

import msgspec
from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.claims import names_some_claims
from gpuallot.model.node import Node, NodeStatus
from gpuallot.model.objects import Metadata, OwnerReference
from gpuallot.model.opt_ins import KEYS, Namespace
from gpuallot.model.pod import (
    Affinity,
    NodeAffinity,
    Pod,
    PodCondition,
    PodSpec,
    PodStatus,
    Toleration,
)

_LAST_APPLIED: Final = "kubectl.kubernetes.io/last-applied-configuration"
_NO_AFFINITY: Final = Affinity()
_Rules: TypeAlias = tuple[dict[str, str], Affinity, tuple[Toleration, ...]]
_RULES: Final = msgspec.msgpack.Decoder(_Rules)


def slim_pod(pod: Pod) -> Pod:
    spec, metadata = pod.spec, pod.metadata
    if not spec.node_name:
        return pod
    # Consolidation has to know where the replacement of a GPU pod may go.
    may_move = pod.grant_text is not None and not pod.belongs_to_its_node
    affinity = spec.affinity if may_move else replace(spec.affinity, node_affinity=NodeAffinity())
    rules = (spec.node_selector, affinity, spec.tolerations) if may_move else ({}, affinity, ())
    selector, affinity, tolerations = _shared_rules(msgspec.msgpack.encode(rules))
    # Each replica has a claim of its own name.
    anywhere = replace(
        spec,
        node_name="",
        resource_claims=(),
        node_selector={},
        affinity=_NO_AFFINITY,
        tolerations=(),
    )
    alike = anywhere, metadata.labels, metadata.owner_references
    anywhere, labels, owners = _shared(msgspec.msgpack.encode(alike))
    kept = Metadata(
        metadata.name,
        namespace=intern(metadata.namespace),
        uid=metadata.uid,
        creation_timestamp=metadata.creation_timestamp,
        deletion_timestamp=metadata.deletion_timestamp,
        labels=labels,
        annotations={k: v for k, v in metadata.annotations.items() if k != _LAST_APPLIED},
        owner_references=owners,
    )
    spec = replace(
        anywhere,
        node_name=intern(spec.node_name),
        resource_claims=spec.resource_claims,
        node_selector=selector,
        affinity=affinity,
        tolerations=tolerations,
    )
    named = pod.status.resource_claim_statuses if names_some_claims(pod) else ()
    # Reclaim weighs the work that a pod would lose.
    bound_at = (
        pod.scheduled.last_transition_time if spec.scheduler_name == names.SCHEDULER else None
    )
    status = PodStatus(intern(pod.status.phase), _bound(bound_at), resource_claim_statuses=named)
    return Pod(spec, status, metadata=kept)


@lru_cache(maxsize=4096)
def _shared(encoded: bytes) -> tuple[PodSpec, dict[str, str], tuple[OwnerReference, ...]]:
    """One copy for all the replicas of a workload."""
    return msgspec.msgpack.decode(
        encoded, type=tuple[PodSpec, dict[str, str], tuple[OwnerReference, ...]]
    )


@lru_cache(maxsize=4096)
def _shared_rules(encoded: bytes) -> _Rules:
    """One copy for all the workloads that may go to the same nodes."""
    return _RULES.decode(encoded)


@lru_cache(maxsize=4096)
def _bound(time: str | None) -> tuple[PodCondition, ...]:
    return (PodCondition("PodScheduled", last_transition_time=time),) if time else ()


def slim_node(node: Node) -> Node:
    metadata = node.metadata
    allocatable = {intern(name): amount for name, amount in node.status.allocatable.items()}
    status = NodeStatus(allocatable=allocatable, node_info=node.status.node_info)
    return Node(
        node.spec, status, metadata=Metadata(node.name, uid=metadata.uid, labels=metadata.labels)
    )


def slim_namespace(namespace: Namespace) -> Namespace:
    metadata = namespace.metadata
    annotations = {key: metadata.annotations[key] for key in KEYS if key in metadata.annotations}
    kept = Metadata(
        metadata.name,
        uid=metadata.uid,
        creation_timestamp=metadata.creation_timestamp,
        deletion_timestamp=metadata.deletion_timestamp,
        annotations=annotations,
    )
    return Namespace(metadata=kept)
