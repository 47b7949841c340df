"""`doctor`: judge what was read of a cluster. Nodes with the same trouble share one finding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final, Literal

from msgspec import Struct

from gpuallot.dialects import demand_or_none
from gpuallot.model import names
from gpuallot.model.cards import GPUNode, GPUNodeSpec
from gpuallot.model.finding import Finding, Level
from gpuallot.model.ledger import Holding
from gpuallot.model.nvidia import KEPT
from gpuallot.model.pod import Pod
from gpuallot.model.text import counted
from gpuallot.model.tickets import awaits_claim, is_counted
from gpuallot.views import ranges
from gpuallot.views.claims import NO_TICKETS_YET
from gpuallot.views.job_checks import job_findings
from gpuallot.views.lineup import Lineup
from gpuallot.views.members import refusal_of
from gpuallot.views.obstacles import (
    CONTROL_IS_DOWN,
    SEE_SCHEDULER,
    of_claims,
    of_idle_scheduler,
    of_other_scheduler,
)
from gpuallot.views.queues import queue_findings
from gpuallot.views.quotas import findings_of
from gpuallot.views.state import ClusterState
from gpuallot.views.workload import is_for_gpus

CHECKS: Final = (
    "install",
    "webhook",
    "certificate",
    "scheduler",
    "agents",
    "driver",
    "cards",
    "cdi",
    "nri",
    "runtime",
    "leftovers",
    "wiring",
    "quota",
    "queues",
    "jobs",
    "workloads",
)
_FROM_AGENTS: Final = ("driver", "cdi", "nri", "runtime", "leftovers")
_FROM_GPU_NODES: Final = ("agents", "cards", "wiring", "queues", "jobs", *_FROM_AGENTS)
_GPU_LABELS: Final = (
    "nvidia.com/gpu.present",
    "cloud.google.com/gke-accelerator",
    "feature.node.kubernetes.io/pci-10de.present",
)
_PATIENCE_SECONDS: Final = 30
_RECOVERIES: Final = {
    "reset": "Run `gpuallot drain NODE`, since the driver may let cards go only all together, and "
    "reset it with `nvidia-smi --gpu-reset -i UUID`. Then run "
    "`gpuallot uncordon NODE UUID --was-reset` and `gpuallot uncordon NODE`.",
    "reboot": "Run `gpuallot drain NODE` and `kubectl drain NODE`, and reboot the node.",
    "service": "Run `gpuallot drain NODE UUID`, keep `nvidia-bug-report.sh`'s output, and have the "
    "card serviced.",
}
_LOOK_AT_CARD: Final = (
    "See `kubectl describe node`, and `dmesg` there. It reopens once it is sound."
)


class Entry(Struct, frozen=True):
    """One problem, its fix, and every place that has it."""

    check: str
    level: str
    problem: str
    fix: str
    # Nodes, or objects as `explain` takes them. Empty for the cluster as a whole.
    where: list[str]


class Check(Struct, frozen=True):
    """The result of one of `CHECKS`."""

    name: str
    result: Literal["ok", "fault", "warning", "skipped"]
    # Why some or all of it wasn't checked.
    skipped: str | None = None


class Diagnosis(Struct, frozen=True):
    """All that `doctor` found. This is also the form of its JSON."""

    nodes: int
    checks: list[Check]
    findings: list[Entry]

    @property
    def has_fault(self) -> bool:
        return any(entry.level == Level.FAULT for entry in self.findings)


def diagnose(
    cluster: ClusterState, probed: Iterable[Finding], unprobed: dict[str, str]
) -> Diagnosis:
    """Run every check.

    `probed` is about admission, and `unprobed` says which of its checks couldn't be made.
    """
    places: defaultdict[Finding, list[str]] = defaultdict(list, {found: [] for found in probed})
    lineup = Lineup(cluster)
    for place, found in (
        *_of_nodes(cluster),
        *_of_pods(cluster),
        *_of_quotas(cluster),
        *queue_findings(cluster, lineup.cache),
        *job_findings(lineup),
        *_of_workloads(cluster),
    ):
        places[found].append(place)
    if cluster.control_is_down and cluster.needs_control:
        places[Finding("scheduler", Level.FAULT, CONTROL_IS_DOWN.cause, CONTROL_IS_DOWN.fix)] = []
    if cluster.gpu_nodes == [] and not any(found.check == "agents" for found in places):
        fix = "Run the agent's DaemonSet on the GPU nodes, and read its log."
        places[Finding("agents", Level.FAULT, "no agent has published a GPUNode", fix)] = []
    order = {name: n for n, name in enumerate(dict.fromkeys((*CHECKS, *(f.check for f in places))))}
    entries = sorted(
        (
            Entry(f.check, f.level, f.problem, f.fix, sorted(set(where)))
            for f, where in places.items()
        ),
        key=lambda e: (e.level != Level.FAULT, order[e.check], -len(e.where), e.where),
    )
    skipped = unprobed | _unseen(cluster)
    checks = []
    for name in order:
        levels = {entry.level for entry in entries if entry.check == name}
        if levels:
            checks.append(
                Check(name, "fault" if Level.FAULT in levels else "warning", skipped.get(name))
            )
        else:
            checks.append(Check(name, "skipped" if name in skipped else "ok", skipped.get(name)))
    return Diagnosis(len(cluster.gpu_nodes or ()), checks, entries)


def _unseen(cluster: ClusterState) -> dict[str, str]:
    skipped: dict[str, str] = {}
    if not cluster.all_pods:
        skipped |= dict.fromkeys(("scheduler", "jobs"), "other namespaces' pods can't be read")
    elif not cluster.all_groups:
        skipped["jobs"] = "some gangs' objects can't be read"
    if cluster.queues is None:
        skipped["queues"] = "Queues can't be read"
    if cluster.failures is None:
        skipped["workloads"] = "other namespaces' events can't be read"
    if cluster.quotas is None or not cluster.all_quotas:
        skipped["quota"] = "other namespaces' quotas can't be read"
    if cluster.leases is None or cluster.nodes is None:
        skipped["agents"] = "Leases or Nodes can't be read"
    heard = cluster.alive() & {report.name for report in cluster.reports or ()}
    if cluster.reports is None:
        skipped |= dict.fromkeys(_FROM_AGENTS, "GPUReports can't be read")
    elif silent := sum(node.name not in heard for node in cluster.gpu_nodes or ()):
        skipped |= dict.fromkeys(_FROM_AGENTS, f"no current report from {counted(silent, 'node')}")
    if not cluster.gpu_nodes:
        why = "GPUNodes can't be read" if cluster.gpu_nodes is None else "there is no GPUNode"
        skipped |= dict.fromkeys(_FROM_GPU_NODES, why)
    return skipped


def _of_nodes(cluster: ClusterState) -> Iterator[tuple[str, Finding]]:
    alive = cluster.alive()
    reported = {report.name: report.spec.findings for report in cluster.reports or ()}
    read_log = "Read the log of the node's agent, and see that its pod runs."
    for node in cluster.gpu_nodes or ():
        found = list(reported.get(node.name, ()))
        if node.spec.closed == KEPT and node.name in alive:
            yield from ((node.name, each) for each in found)
            continue
        if node.name not in alive:
            found = [Finding("agents", Level.FAULT, "the agent's Lease has lapsed", read_log)]
        elif node.spec.closed and node.spec.closed not in (each.problem for each in found):
            problem = f"closed to GPU pods: {node.spec.closed}"
            found.append(Finding("agents", Level.FAULT, problem, read_log))
        yield from ((node.name, each) for each in (*found, *_of_spec(node)))
    if cluster.gpu_nodes is None:
        return
    served = {node.name for node in cluster.gpu_nodes}
    for host in cluster.nodes or ():
        offers = str(host.status.allocatable.get(names.NVIDIA_GPU, 0)) != "0"
        labelled = any(host.metadata.labels.get(key, "false") != "false" for key in _GPU_LABELS)
        if host.name not in served and (offers or labelled):
            problem = "it has GPUs, but no agent has published its GPUNode"
            fix = "Let the agent's DaemonSet select the node and tolerate its taints."
            yield host.name, Finding("agents", Level.WARNING, problem, fix)


def _of_spec(node: GPUNode) -> Iterator[Finding]:
    spec = node.spec.with_cordons()
    for index, card in enumerate(spec.cards):
        if not card.healthy:
            # Whoever cordoned it knows.
            level = Level.FAULT if card.cordon is None else Level.WARNING
            problem = f"card {index} is unhealthy" + (f": {card.fault}" if card.fault else "")
            fix = _RECOVERIES.get(card.recovery or "", _LOOK_AT_CARD).replace("UUID", card.uuid)
            yield Finding("cards", level, problem, fix)
        if card.cordon is not None:
            problem = f"card {index} is cordoned" + (f": {card.cordon}" if card.cordon else "")
            fix = f"When it is fit for use, run `gpuallot uncordon NODE {index}`."
            yield Finding("cards", Level.WARNING, problem, fix)
        if card.foreign_mib:
            problem = f"processes with no grant hold memory of card {index}"
            fix = "Find them with `gpuallot top pods`, or `nvidia-smi` on the node, and end them."
            yield Finding("cards", Level.WARNING, problem, fix)
    yield from _of_plugins(spec)
    if spec.miswired:
        problem, _, remedy = spec.miswired.rpartition("; ")
        fix = f"{remedy[:1].upper()}{remedy[1:]}." if problem else "Mend the node's networks."
        yield Finding("wiring", Level.FAULT, problem or remedy, fix)


def _of_plugins(spec: GPUNodeSpec) -> Iterator[Finding]:
    if others := [name for name in spec.leftovers if not is_counted(name)]:
        problem = f"the kubelet still knows another plugin's {', '.join(others)}"
        fix = "Remove that plugin's DaemonSet. The agent clears the names five minutes later."
        yield Finding("leftovers", Level.FAULT, problem, fix)
    if stopped := [name for name in spec.leftovers if is_counted(name)]:
        problem = (
            f"the device plugin has stopped, and no pod with {', '.join(stopped)} can start yet"
        )
        yield Finding("leftovers", Level.WARNING, problem, "Wait: that takes five minutes, once.")
    if spec.plugin_resources:
        problem = (
            f"the device plugin still serves {', '.join(spec.plugin_resources)}, so such pods fail "
            "if the kubelet restarts while the agent is away"
        )
        fix = "It stops by itself after its last pod. To hasten that, run `gpuallot drain NODE`."
        yield Finding("leftovers", Level.WARNING, problem, fix)


def _of_quotas(cluster: ClusterState) -> Iterator[tuple[str, Finding]]:
    for quota in cluster.quotas or ():
        place = f"{quota.metadata.namespace}/{quota.name}"
        yield from ((place, finding) for finding in findings_of(quota))
    for source in cluster.limit_ranges:
        found = ranges.findings_of(source, cluster.config.peers.resource_names)
        yield from ((f"{source.metadata.namespace}/{source.name}", finding) for finding in found)


def _of_workloads(cluster: ClusterState) -> Iterator[tuple[str, Finding]]:
    made = defaultdict(list)
    for pod in cluster.pods:
        for owner in pod.metadata.owner_references:
            made[owner.uid].append(pod)
    for maker, event in cluster.failures or ():
        refusal = refusal_of(maker, event, made[maker.metadata.uid])
        if refusal and is_for_gpus(maker, refusal.cause):
            # People know a ReplicaSet or a CronJob's Job by what made it.
            known = next((o for o in maker.metadata.owner_references if o.controller), maker)
            problem = f"GPU pods are refused at creation: {refusal.cause}"
            place = f"{maker.metadata.namespace}/{known.kind.lower()}/{known.name}"
            yield place, Finding("workloads", Level.WARNING, problem, refusal.fix)


def _of_unbound(pod: Pod, cluster: ClusterState) -> Iterator[Finding]:
    old, said = cluster.age_of(pod) > _PATIENCE_SECONDS, cluster.said.get(pod.uid)
    if old and awaits_claim(pod):
        problem = f"pods older than {_PATIENCE_SECONDS} s have no ticket claims yet"
        yield Finding("scheduler", Level.FAULT, problem, NO_TICKETS_YET)
    elif pod.metadata.deletion_timestamp or pod.spec.scheduling_gates:
        return
    elif other := of_other_scheduler(pod, said, cluster):
        level = Level.FAULT if old or pod.was_tried else Level.WARNING
        yield Finding("scheduler", level, f"a pod waits, since {other.cause}", other.fix)
    # No scheduler looks at a pod until its own claims exist.
    elif old and not pod.was_tried and not any(of_claims(pod, cluster)):
        if pod.spec.scheduler_name == names.SCHEDULER:
            problem = f"the scheduler has not looked at pods older than {_PATIENCE_SECONDS} s"
            yield Finding("scheduler", Level.FAULT, problem, SEE_SCHEDULER)
            return
        idle = of_idle_scheduler(pod, said, cluster)
        if idle and demand_or_none(pod):
            yield Finding("scheduler", Level.WARNING, f"a pod waits, since {idle.cause}", idle.fix)


def _of_pods(cluster: ClusterState) -> Iterator[tuple[str, Finding]]:
    served = {node.name for node in cluster.gpu_nodes or () if node.spec.closed != KEPT}
    for pod in cluster.pods:
        holding = Holding.of_pod(pod)
        runs_here = pod.status.phase == "Running" and pod.spec.node_name in served
        if not pod.spec.node_name:
            yield from ((pod.full_name, found) for found in _of_unbound(pod, cluster))
        elif holding and holding.unknown:
            problem = "a grant can't be read by this release, and blocks its node"
            fix = "Run the release that wrote it, or delete the pod."
            yield pod.full_name, Finding("scheduler", Level.FAULT, problem, fix)
        elif not holding and runs_here and not pod.is_mirror and demand_or_none(pod):
            problem = "running with a GPU request and no grant, and not adopted"
            fix = "Create these pods again: gpuallot doesn't know which cards they hold."
            yield pod.full_name, Finding("leftovers", Level.FAULT, problem, fix)
