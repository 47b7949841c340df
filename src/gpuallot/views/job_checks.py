"""`doctor`'s check of jobs: gangs that run in part or can't start, and pods stuck behind gates."""

from collections.abc import Iterator
from typing import Final

from gpuallot.dialects import demand_or_none
from gpuallot.model import names
from gpuallot.model.finding import Finding, Level
from gpuallot.model.pod import Pod
from gpuallot.scheduling.job import TORN_SECONDS, Job
from gpuallot.views.filters import hosts_refusing
from gpuallot.views.gangs import gang_row
from gpuallot.views.job_report import own_obstacle
from gpuallot.views.lineup import Lineup, leavers_of
from gpuallot.views.obstacles import CONTROL_IS_DOWN, STRAY_GATE

# Members and their group's object come one by one, and control needs a moment too.
_PATIENCE_SECONDS: Final = 30
_SEE_CONTROL: Final = (
    "If it is still so in a moment, see the event JobWaiting in `gpuallot explain`, and the log of "
    "control."
)


def job_findings(lineup: Lineup) -> Iterator[tuple[str, Finding]]:
    """Each with its place, as `explain` takes it."""
    for job in lineup.jobs.gangs():
        place = f"{job.namespace}/gang/{job.name}"
        yield from ((place, finding) for finding in _of_gang(job, lineup))
    for pod in lineup.cluster.pods:
        is_old = lineup.cluster.age_of(pod) > _PATIENCE_SECONDS
        if is_old and not pod.metadata.deletion_timestamp:
            yield from ((pod.full_name, finding) for finding in _of_gates(pod, lineup))


def _of_gang(job: Job, lineup: Lineup) -> Iterator[Finding]:
    cluster = lineup.cluster
    row = gang_row(job, lineup.cache, cluster)
    torn_seconds = cluster.now - job.started if row.state == "partial" and job.is_torn else None
    if torn_seconds is not None and torn_seconds < _PATIENCE_SECONDS:
        # Its other Bindings are on their way.
        return
    if torn_seconds is not None and torn_seconds > TORN_SECONDS + _PATIENCE_SECONDS:
        problem = "a gang was bound in part, and control has neither completed nor undone that"
        fix = "See that control has a leader and may evict the members, or delete them."
        yield Finding("jobs", Level.FAULT, problem, fix)
    elif row.state == "partial":
        problem = "a gang runs in part: it holds cards with fewer members than it needs"
        fix = "`gpuallot explain` says what the others lack. Or delete the gang, to free its cards."
        yield Finding("jobs", Level.WARNING, problem, fix)
    elif (job.waiting or job.gated) and not job.bound and row.age_seconds > _PATIENCE_SECONDS:
        obstacle = own_obstacle(job, row, lineup)
        # The check of queues tells of that.
        if obstacle and not lineup.cache.barred(job.pod):
            problem = f"a gang can't start: {obstacle.cause}"
            yield Finding("jobs", Level.WARNING, problem, obstacle.fix)


def _of_gates(pod: Pod, lineup: Lineup) -> Iterator[Finding]:
    gate = next((gate for gate in names.GATES if pod.has_gate(gate)), None)
    if gate is None:
        return
    if lineup.cluster.control_is_down:
        problem = f"pods wait behind the gate {gate}, which only control lifts"
        yield Finding("jobs", Level.FAULT, problem, CONTROL_IS_DOWN.fix)
    elif gate == names.FREE_CARDS_GATE:
        problem = f"control has not lifted the gate {gate}, which takes it a moment"
        yield Finding("jobs", Level.FAULT, problem, "Read the log of control.")
    elif gate == names.JOB_GATE and not lineup.jobs.is_member(pod.uid):
        yield Finding("jobs", Level.FAULT, f"a pod waits, since {STRAY_GATE.cause}", STRAY_GATE.fix)
    elif lineup.cluster.sees_all and _has_room(pod, lineup):
        problem = f"pods that have room are still behind the gate {gate}"
        yield Finding("jobs", Level.WARNING, problem, _SEE_CONTROL)


def _has_room(pod: Pod, lineup: Lineup) -> bool:
    if any(gate not in (names.JOB_GATE, names.ROOM_GATE) for gate in pod.gates):
        return False
    if key := lineup.jobs.key_of(pod.uid):
        start = lineup.starts.get(key)
        if start is None or leavers_of(start.room.plan):
            return False
        return any(each.info.pod.uid == pod.uid for each in start.room.plan.members)
    demand = demand_or_none(pod, lineup.cache.policy)
    if demand is None:
        return True
    nodes = set(lineup.cache.rank_all(pod, demand).fitting()) - lineup.shut_to(pod)
    return bool(nodes) and bool(nodes - hosts_refusing(pod, lineup.cluster, nodes).keys())
