"""A stand-in as a pod."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, Final, TypeAlias

import msgspec

from gpuallot.model import names
from gpuallot.model.autoscaling import FREE_CARDS_LABEL, HOSTNAME, STAND_IN_LABEL
from gpuallot.scheduling.autoscaling.stand_ins import Need, StandIn

Json: TypeAlias = dict[str, Any]

_FOR: Final = f"{names.GROUP}/stands-for"
_APART: Final = f"{names.GROUP}/apart"
_TOGETHER: Final = f"{names.GROUP}/together"
_REQUIRED: Final = "requiredDuringSchedulingIgnoredDuringExecution"
_PODS_NAMED: Final = 5
# What Pod Security's strictest level asks for.
_HARMLESS: Final = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def by_name(needs: Iterable[Need]) -> dict[str, Need]:
    """Name each by what it asks for, so that it stays while pods of one shape come and go.

    Cluster Autoscaler waits half a minute before it acts on a new GPU pod.
    """
    named, counts = {}, Counter[str]()
    for need in needs:
        digest = _digest(need.stand_in)
        named[f"stand-in-{digest}-{counts[digest]}"] = need
        counts[digest] += 1
    return named


def stand_in_pod(name: str, need: Need, *, owner: Json) -> Json:
    """No scheduler serves its scheduler's name, so it never runs, preempts or is retried."""
    stand_in, nodes = need.stand_in, need.stand_in.nodes
    labels = {STAND_IN_LABEL: "true"}
    if stand_in.apart:
        labels[_APART] = _digest(stand_in.apart)
    if stand_in.domain:
        labels[_TOGETHER] = _digest(stand_in.domain)
    limits = {resource: str(amount) for resource, amount in stand_in.resources.items()}
    host = {"cpu": f"{stand_in.host.cpu_milli}m", "memory": f"{stand_in.host.ram_mib}Mi"}
    container = {
        "name": "stand-in",
        "image": "gpuallot.invalid/never-pulled:0",
        "resources": {"limits": limits, "requests": limits | host},
        "securityContext": _HARMLESS,
    }
    shown = [pod.full_name for pod in need.pods[:_PODS_NAMED]]
    more = f" and {len(need.pods) - len(shown)} more" if need.pods[_PODS_NAMED:] else ""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": {_FOR: ", ".join(shown) + more},
            "ownerReferences": [owner],
        },
        "spec": {
            "schedulerName": names.STAND_IN_SCHEDULER,
            "automountServiceAccountToken": False,
            "containers": [container],
            "nodeSelector": nodes.node_selector,
            "tolerations": msgspec.to_builtins(nodes.tolerations),
            "affinity": _affinity(stand_in, labels),
        },
    }


def _affinity(stand_in: StandIn, labels: dict[str, str]) -> Json:
    affinity: Json = {}
    required = stand_in.nodes.affinity.node_affinity.required
    terms: list[Json] = msgspec.to_builtins(required.node_selector_terms) if required else []
    avoided = [{"key": k, "operator": "NotIn", "values": v} for k, v in stand_in.avoids.items()]
    if avoided:
        terms = [
            term | {"matchExpressions": [*term.get("matchExpressions", ()), *avoided]}
            for term in terms or [{}]
        ]
    if terms:
        affinity["nodeAffinity"] = {_REQUIRED: {"nodeSelectorTerms": terms}}
    shunned = []
    if any(name == names.NVIDIA_GPU or names.is_mig(name) for name in stand_in.resources):
        in_use = {"matchExpressions": [{"key": FREE_CARDS_LABEL, "operator": "Exists"}]}
        shunned.append({"labelSelector": in_use, "namespaceSelector": {}, "topologyKey": HOSTNAME})
    if stand_in.apart:
        shunned.append(_like_it(labels, _APART, HOSTNAME))
    if shunned:
        affinity["podAntiAffinity"] = {_REQUIRED: shunned}
    if stand_in.domain:
        affinity["podAffinity"] = {_REQUIRED: [_like_it(labels, _TOGETHER, stand_in.domain[1])]}
    return affinity


def _like_it(labels: dict[str, str], key: str, topology_key: str) -> Json:
    return {"labelSelector": {"matchLabels": {key: labels[key]}}, "topologyKey": topology_key}


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]
