"""Why a pod waits, or why it has its cards."""

from collections.abc import Callable

from msgspec.structs import replace

from gpuallot.dialects import BadDemandError, read_demand
from gpuallot.dialects.claims import with_claims
from gpuallot.dialects.unread import unread
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.ledger import Holding
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.views.claims import (
    NOT_ALL_CHECKED,
    claimed_grant,
    claims_of,
    named_by,
    sharing_remarks,
)
from gpuallot.views.explanation import Explanation, JobReport
from gpuallot.views.filters import hosts_refusing, scarce_resources
from gpuallot.views.job_report import report_job
from gpuallot.views.lineup import Lineup
from gpuallot.views.obstacles import STRAY_GATE, obstacles
from gpuallot.views.placed import placed, with_cards
from gpuallot.views.queues import queues_of
from gpuallot.views.state import ClusterState
from gpuallot.views.waiting import blocked, grouped, waiting


def explain(pod: Pod, said: str | None, cluster: ClusterState) -> Explanation:
    """Explain one pod. `said` is the last word on it of its scheduler or kubelet."""
    lineup = Lineup(cluster)
    job = lineup.jobs.job_of(pod.uid)
    report = report_job(job, lineup) if job else None
    return with_job(explain_alone(pod, said, lineup), pod, report, lineup)


def with_job(about: Explanation, pod: Pod, job: JobReport | None, lineup: Lineup) -> Explanation:
    """Add the pod's queue and job. While it is unbound, its job decides when it starts."""
    if about.outcome in ("refused", "finished"):
        return about
    if job or about.outcome != "no-gpu":
        about = replace(about, job=job, queues=queues_of(pod, lineup.cluster, lineup.cache))
    if pod.spec.node_name:
        return about
    if job is None:
        return _with_gates(about, pod)
    if job.kind == "pod":
        return _in_line(about, job)
    # These hold for the pod whatever its gang does, as Kueue's gate or a missing volume does.
    own = [each for each in about.obstacles if each not in job.obstacles]
    starts = job.state == "starts" and not own
    reason = own[0].cause if own and job.state == "starts" else job.reason
    return replace(
        about,
        outcome="fits" if starts else "waits",
        reason=f"it is in the gang {job.name}: {reason}",
        obstacles=own,
        alternatives=[],
        causes=[] if about.outcome == "fits" else about.causes,
    )


def _in_line(about: Explanation, job: JobReport) -> Explanation:
    """Room that is free may be for a job that goes first."""
    if about.obstacles:
        return replace(about, job=replace(job, obstacles=[]))
    if job.state == "starts":
        return replace(about, outcome="fits", reason=job.reason)
    if about.outcome == "fits" or job.state == "evicts" or job.kept:
        return replace(about, outcome="waits", reason=job.reason)
    return about


def _with_gates(about: Explanation, pod: Pod) -> Explanation:
    """No scheduler has looked at such a pod, so no event tells of it."""
    if pod.has_gate(names.JOB_GATE) and not pod.metadata.deletion_timestamp:
        return blocked(about, [STRAY_GATE])
    if not pod.has_gate(names.ROOM_GATE):
        return about
    remark = (
        f"It came when many pods waited already, so it waits behind the gate {names.ROOM_GATE}. "
        "Control lifts that once it fits."
    )
    return replace(about, remarks=[remark, *about.remarks])


def explain_alone(pod: Pod, said: str | None, lineup: Lineup) -> Explanation:
    """Explain the pod as if it were in no gang and no line."""
    return explain_on(lineup.cluster.cache, pod, said, lineup)


def explain_on(
    get_cache: Callable[[], Cache], pod: Pod, said: str | None, lineup: Lineup
) -> Explanation:
    """As `explain_alone`, on a cache that this changes. Pods that have no node can share one."""
    cluster = lineup.cluster
    base = Explanation(pod.name, pod.namespace, "waits", "", said=said, gaps=cluster.gaps)
    base = replace(base, node=pod.spec.node_name or None)
    try:
        demand = read_demand(pod, cluster.config.policy)
    except BadDemandError as error:
        return replace(base, outcome="refused", reason=f"its request can't be granted: {error}")
    if demand is None and pod.spec.resource_claims and not pod.finished:
        return _by_claims(base, pod, cluster)
    if demand is None:
        about = _without_gpus(base, pod, cluster)
        is_held = lineup.jobs.is_member(pod.uid) and not pod.spec.node_name
        return blocked(about, list(obstacles(pod, said, cluster))) if is_held else about
    base = replace(base, request={name: str(d) for name, d in demand.containers.items()})
    if pod.finished:
        reason = f"it has {pod.status.phase.lower()}, and holds no card"
        return replace(base, outcome="finished", reason=reason, gaps=[])
    cache = get_cache()
    # It then holds nothing, and still counts among the pods that have arrived.
    cache.remove(pod.uid)
    if pod.spec.node_name and pod.grant_text is not None:
        return placed(base, pod, demand, cache, cluster)
    claims = named_by(pod, cluster)
    lacking = [claim.name for claim in claims if not claim.is_reserved_for(pod)]
    if pod.spec.node_name and lacking:
        reason = f"it is granted nothing while its claim {min(lacking)} is not reserved for it"
        return replace(base, reason=reason)
    demand = with_claims(demand, claims)
    request = {name: str(d) for name, d in demand.containers.items()}
    base = replace(base, request=request, remarks=[NOT_ALL_CHECKED] if has_own_claims(pod) else [])
    return waiting(base, pod, demand, cache, lineup)


def _without_gpus(base: Explanation, pod: Pod, cluster: ClusterState) -> Explanation:
    """It may have been meant to ask for one."""
    if pod.is_stand_in:
        reason = "it stands in for waiting work, so that an autoscaler adds a node, and never runs"
        return replace(base, outcome="no-gpu", reason=reason, gaps=[])
    offered = {name for node in cluster.nodes or () for name in node.status.allocatable}
    remarks = list(unread(pod, False, cluster.config.peers.resource_names, offered.__contains__))
    reason = "it asks for no GPU in a way that gpuallot reads" if remarks else "it asks for no GPU"
    return replace(base, outcome="no-gpu", reason=reason, remarks=remarks, gaps=[])


def _by_claims(base: Explanation, pod: Pod, cluster: ClusterState) -> Explanation:
    node, claims = pod.spec.node_name, claims_of(pod, cluster)
    if not node:
        gpu_nodes = {each.name for each in cluster.gpu_nodes or ()}
        refusals = hosts_refusing(pod, cluster, gpu_nodes, scarce_resources(base.said))
        reason = "its claims have no devices that it can be bound with yet"
        if gpu_nodes and refusals.keys() == gpu_nodes:
            reason = f"no GPU node takes it now ({len(gpu_nodes)} tried)"
        about = replace(base, reason=reason, causes=grouped(refusals))
        return blocked(about, list(obstacles(pod, base.said, cluster)))
    if not claims:
        return replace(base, outcome="no-gpu", reason="its claims hold no card of gpuallot's")
    grant, cache = claimed_grant(claims, cluster), cluster.cache()
    others = cache.without(*(claim.uid for claim in claims)).ledger(node)
    base = replace(base, remarks=list(sharing_remarks(claims, cluster)))
    return with_cards(base, pod, grant, Holding.of(grant, ()), others, cache, cluster)
