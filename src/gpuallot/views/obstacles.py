"""What keeps a pod from every node, however many cards are free."""

import re
from collections.abc import Iterator
from typing import Final

from gpuallot.dialects import demand_or_none
from gpuallot.dialects.devices import unadvertised
from gpuallot.dialects.routing import is_kueues_workload, opts_out, takes_over
from gpuallot.model import names
from gpuallot.model.claims import claim_names
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted
from gpuallot.model.tickets import awaits_claim, is_ticket
from gpuallot.placement.refusal import Cause
from gpuallot.views.claims import NO_TICKETS_YET
from gpuallot.views.explanation import Obstacle
from gpuallot.views.state import ClusterState

CONTROL_IS_DOWN: Final = Obstacle(
    "control, the part of gpuallot that grants cards, is down or has no leader",
    "See that the pods of gpuallot-control run, and read their logs.",
)
STRAY_GATE: Final = Obstacle(
    f"it has the gate {names.JOB_GATE}, and is in no gang that gpuallot's scheduler places",
    "Control lifts it if the pod is for gpuallot's scheduler. Else create the pod without it.",
)
SEE_SCHEDULER: Final = "See that the kube-scheduler beside control runs, and read its log."

# A scheduler that runs has looked at a new pod by then, unless a burst of others came first.
_PROMPT_SECONDS: Final = 5
# kube-scheduler's words for the filters that we don't run ourselves. It joins its reasons with
# commas, and ends them with a full stop.
_CLAUSE: Final = r"(?:(?![,.] |\.$).)*"
_UNCHECKED: Final = {
    r'persistentvolumeclaim "|pod has unbound immediate|waiting for ephemeral volume'
    rf"|node\(s\) {_CLAUSE}(?i:volume|pvc\(s\)|storage|available disk)"
    r"|node has pod using PersistentVolumeClaim": (
        "See `kubectl describe pvc`: each volume must exist, and be usable from a GPU node."
    ),
    r"node\(s\) didn't have free ports": "Drop its hostPort, or end the pod that has that port.",
    r"node\(s\) didn't (?:match pod|satisfy existing pods) (?:anti-)?affinity": (
        "Loosen the required pod affinity or anti-affinity, or add a GPU node that meets it."
    ),
    r"node\(s\) didn't match pod topology spread": (
        "Loosen its topologySpreadConstraints; nodes without GPUs count as places to spread to."
    ),
    r"cannot allocate all claims|resourceclaim not available|request \S+: device class": (
        "See `kubectl describe resourceclaim`: a device of its class must be free, and match."
    ),
}
# Reasons that we work out ourselves, so that we know when they are out of date.
_CHECKED: Final = re.compile(
    r"Insufficient |Too many pods|had untolerated|were unschedulable|didn't match Pod's node"
    r"|didn't satisfy plugin|container \"|the containers don't|the pod needs|it has no GPUNode"
    r"|its kubelet still knows|may hold any card|" + "|".join(map(re.escape, Cause))
)


def obstacles(pod: Pod, said: str | None, cluster: ClusterState) -> Iterator[Obstacle]:
    """What keeps a pod with no cards yet from every node. The first is the one to mend first."""
    if pod.metadata.deletion_timestamp:
        yield Obstacle("it is being deleted", "If it stays, look at its finalizers and its node.")
        return
    yield from _of_gates(pod)
    if cluster.control_is_down and _needs_control(pod, cluster):
        yield CONTROL_IS_DOWN
    elif awaits_claim(pod):
        yield Obstacle("its ticket claim has not been made yet", NO_TICKETS_YET)
    yield from of_claims(pod, cluster)
    if not pod.spec.node_name:
        if other := of_other_scheduler(pod, said, cluster):
            yield other
        yield from _of_words(pod, said or "")


def _needs_control(pod: Pod, cluster: ClusterState) -> bool:
    ours = pod.spec.scheduler_name == names.SCHEDULER
    ours |= any(gate in names.GATES for gate in pod.gates)
    return ours or awaits_claim(pod) or (bool(pod.spec.node_name) and cluster.needs_control)


def _of_gates(pod: Pod) -> Iterator[Obstacle]:
    if gates := [quoted(g.name) for g in pod.spec.scheduling_gates if g.name not in names.GATES]:
        fix = "Whoever set a gate must remove it from spec.schedulingGates."
        if is_kueues_workload(pod):
            fix = "Kueue has not admitted it; `kubectl describe workloads` says why."
        yield Obstacle(f"no scheduler looks at it while it has the gate {', '.join(gates)}", fix)


def of_claims(pod: Pod, cluster: ClusterState) -> Iterator[Obstacle]:
    existing = {c.name for c in cluster.claims if c.metadata.namespace == pod.namespace}
    made = claim_names(pod)
    for entry in (entry for entry in pod.spec.resource_claims if not is_ticket(entry)):
        if entry.name in made and made[entry.name] not in existing and cluster.all_claims:
            cause = f"its ResourceClaim {quoted(made[entry.name])} doesn't exist"
            yield Obstacle(cause, f"Create it in namespace {pod.namespace}.")
        elif entry.name not in made and entry.template_name and pod.uid:
            cause = f"no claim has been made for it from the template {quoted(entry.template_name)}"
            fix = f"See that namespace {pod.namespace} has that ResourceClaimTemplate, and quota."
            yield Obstacle(cause, fix)


def of_other_scheduler(pod: Pod, said: str | None, cluster: ClusterState) -> Obstacle | None:
    """Unless it is told to ignore them, it waits for resources that no node will ever have."""
    scheduler, demand = pod.spec.scheduler_name, demand_or_none(pod)
    if scheduler == names.SCHEDULER or demand is None:
        return None
    unknown = sorted(unadvertised(pod, demand))
    # One that has turned the pod down for something else may be set to ignore them.
    missed = [name for name in unknown if not pod.was_tried or name in (said or "")]
    if not missed:
        return None
    cause = (
        f"its scheduler, {quoted(scheduler)}, is not gpuallot's, and won't place it: "
        f"no node advertises {missed[0]}"
    )
    return Obstacle(cause, _to_our_scheduler(pod, cluster))


def _to_our_scheduler(pod: Pod, cluster: ClusterState) -> str:
    if opts_out(pod) or takes_over(pod, cluster.config.peers):
        return (
            "Create the pod again, with no label hami.io/webhook on it or its namespace, and "
            "gpuallot's scheduler takes it over."
        )
    return (
        f"List {quoted(pod.spec.scheduler_name)} in gpuallot's setting peers.schedulerNames, or "
        "remove the pod's schedulerName. Then create the pod again."
    )


def _of_words(pod: Pod, said: str) -> Iterator[Obstacle]:
    if pod.scheduled.reason == "SchedulerError" and "127.0.0.1" in said:
        # Only our extender is called on loopback. Control's Lease shows this later.
        yield Obstacle("its scheduler can't reach control", CONTROL_IS_DOWN.fix)
    for words, fix in _UNCHECKED.items():
        if found := re.search(f"(?:{words}){_CLAUSE}", said.partition(" preemption: ")[0]):
            yield Obstacle(f"its scheduler found: {found[0]}", fix)


def of_idle_scheduler(pod: Pod, said: str | None, cluster: ClusterState) -> Obstacle | None:
    """For a pod that fits by all that we check, and is not placed all the same."""
    if pod.spec.node_name or (not pod.was_tried and cluster.age_of(pod) < _PROMPT_SECONDS):
        return None
    if pod.gates:
        return None
    scheduler = pod.spec.scheduler_name
    if scheduler == names.SCHEDULER:
        if pod.scheduled.reason == "SchedulerError":
            return Obstacle(f"its scheduler failed: {said}", SEE_SCHEDULER)
        if not pod.was_tried:
            return Obstacle("gpuallot's scheduler has not looked at it", SEE_SCHEDULER)
        if other := _unknown_reason(said or ""):
            return Obstacle(f"its scheduler found: {other}", "Mend that; the pod is tried again.")
        return None
    did = "has turned it down" if pod.was_tried else "has not looked at it"
    cause = f"its scheduler, {quoted(scheduler)}, is not gpuallot's, and {did}"
    return Obstacle(cause, f"Ask that scheduler why. Or: {_to_our_scheduler(pod, cluster)}")


def _unknown_reason(said: str) -> str | None:
    """Of a message such as "0/3 nodes are available: 1 Too many pods, 2 ..."."""
    reasons = re.split(r"\. [^.]*preemption: ", said.partition(" are available: ")[2])[0]
    # Each begins with its count of nodes. Our own have such figures too, within brackets.
    clauses = re.split(r"(?:^|, )\d+ (?![^(]*\))", reasons.removesuffix("."))
    return next((each for each in clauses if each and not _CHECKED.search(each)), None)
