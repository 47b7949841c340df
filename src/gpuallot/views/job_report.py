"""Why a job waits: which members exist, what it lacks, its place in line, and who is in its way."""

from collections.abc import Iterable
from typing import Final

from msgspec.structs import replace

from gpuallot.model.text import counted
from gpuallot.model.usage import in_cards
from gpuallot.placement.refusal import Cause
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.line.types import Why
from gpuallot.scheduling.planning.plan import NoRoom
from gpuallot.views.explanation import InLine, JobReport, Members, Obstacle, Occupant
from gpuallot.views.gangs import GangRow, gang_row
from gpuallot.views.lineup import Lineup, leavers_of
from gpuallot.views.obstacles import CONTROL_IS_DOWN
from gpuallot.views.queues import MEND_QUEUE

MEND_GROUP: Final = "Mend the gang's object, or create its pods again with the right annotations."
AWAIT_MEMBERS: Final = (
    "Create the other members, or lower the gang's size. If a controller makes them, "
    "`gpuallot explain` of that workload says why it hasn't."
)
REPLACE_MEMBERS: Final = "Create the lost members again, or delete the rest to free their cards."
_SHRINK: Final = "Add nodes that suit it, or change its size, its requests or its domain."
_RAISE: Final = "Raise that quota or limit, or ask for less."
# For these, the planner's figures say more than the line's own words.
_FOR_WANT_OF_ROOM: Final = (Why.NO_ROOM, Why.BORROWS, Why.NO_VICTIMS, Why.MIN_RUN, Why.LIMIT)


def report_job(job: Job, lineup: Lineup) -> JobReport:
    """Explain a gang, or a single pod that is in the line."""
    cluster = lineup.cluster
    row = gang_row(job, lineup.cache, cluster)
    report = JobReport(
        kind="gang" if job.gang else "pod",
        name=job.name,
        state=row.state,
        reason=f"{counted(row.bound, 'member')} bound, on {counted(len(row.nodes), 'node')}",
        members=Members(row.minimum, exist=row.pods, bound=row.bound),
    )
    if job.waiting or job.gated:
        report = replace(report, waited_seconds=row.age_seconds, said=_last_event(job, lineup))
        report = _why_it_waits(report, job, row, lineup)
    elif row.state == "partial":
        report = _stopped_by(report, Obstacle("no other member exists", REPLACE_MEMBERS))
    if row.state == "partial":
        return replace(report, state="partial", reason=f"{row.note}; {report.reason}")
    return report


def _why_it_waits(report: JobReport, job: Job, row: GangRow, lineup: Lineup) -> JobReport:
    cluster = lineup.cluster
    report = replace(report, state="bad" if row.state == "bad" else "waits")
    if obstacle := own_obstacle(job, row, lineup):
        return _stopped_by(report, obstacle)
    if row.minimum is None:
        return replace(report, reason="you may not read the object that describes it")
    if job.problem:
        return replace(report, reason=job.problem)
    if not cluster.sees_all:
        return replace(report, reason="it has its members, and you may not see what is free")
    report = _in_line(report, job, lineup)
    return _stopped_by(report, CONTROL_IS_DOWN) if cluster.control_is_down else report


def own_obstacle(job: Job, row: GangRow, lineup: Lineup) -> Obstacle | None:
    """What keeps a job with unbound members waiting, however many other pods end."""
    if row.state == "bad":
        return Obstacle(row.note or "", MEND_GROUP)
    if row.minimum is None or (job.problem and job.gated):
        return None
    if job.problem:
        return Obstacle(job.problem, REPLACE_MEMBERS if job.bound else AWAIT_MEMBERS)
    if barred := lineup.cache.barred(job.pod):
        return Obstacle(barred, MEND_QUEUE)
    never = lineup.never_fits(job) if lineup.cluster.sees_all else None
    return _of_never(never) if never else None


def _of_never(never: NoRoom) -> Obstacle:
    fix = _RAISE if never.cause is Cause.QUOTA else _SHRINK
    return Obstacle(f"it would not fit even with no other pod running: {never}", fix)


def _stopped_by(report: JobReport, obstacle: Obstacle) -> JobReport:
    state = "waits" if report.state == "starts" else report.state
    return replace(report, state=state, reason=obstacle.cause, obstacles=[obstacle])


def _in_line(report: JobReport, job: Job, lineup: Lineup) -> JobReport:
    if eviction := lineup.evictions.get(job.key):
        victims = _occupants(lineup.victims_of(eviction), lineup)
        reason = f"it has room, and starts after the end of {counted(len(victims), 'evicted pod')}"
        return replace(report, state="evicts", reason=reason, in_the_way=victims)
    if start := lineup.starts.get(job.key):
        plan = start.room.plan
        where = " ".join(filter(None, (f"on {counted(len(plan.nodes), 'node')}", plan.domain)))
        leavers = _occupants(leavers_of(plan), lineup)
        if not leavers:
            return replace(report, state="starts", reason=f"it has its turn, and room {where}")
        reason = (
            f"it has its turn, and room {where} after the end of {counted(len(leavers), 'pod')}"
        )
        return replace(report, state="evicts", reason=reason, in_the_way=leavers)
    place = lineup.places.get(job.key)
    if place is None:
        return replace(report, state="evicts", reason="pods of lower priority are evicted for it")
    lacks = lineup.lacks(job)
    missing = str(lacks) if lacks else None
    kept = sorted(lineup.kept.nodes) if lineup.kept and lineup.kept.job.key == job.key else []
    if kept:
        tenants = (info for node in kept for info in lineup.cache.tenants_on(node))
        in_the_way = [info for info in tenants if info.holding and info.pod.spec.node_name]
    else:
        in_the_way = lineup.in_the_way(job) if lacks else []
    return replace(
        report,
        reason=missing if missing and place.why in _FOR_WANT_OF_ROOM else place.why.value,
        line=InLine(place.number, place.of, place.why.value),
        missing=missing,
        in_the_way=_occupants(in_the_way, lineup),
        kept=kept,
    )


def _occupants(pods: Iterable[PodInfo], lineup: Lineup) -> list[Occupant]:
    found = []
    for info in sorted(pods, key=lambda info: (info.node, info.pod.full_name)):
        pod, job = info.pod, lineup.jobs.job_of(info.pod.uid)
        found.append(
            Occupant(
                pod=pod.full_name,
                node=info.node,
                cards=in_cards(lineup.cache.usage_of(info).total) if info.holding else 0,
                priority=pod.spec.priority,
                queue=lineup.cache.queue_of(pod),
                gang=job.name if job and job.gang else None,
            )
        )
    return found


def _last_event(job: Job, lineup: Lineup) -> str | None:
    uids = {info.pod.uid for info in (*job.waiting, *job.gated)}
    events = (each for each in lineup.cluster.job_events if each.involved_object.uid in uids)
    last = max(events, key=lambda event: event.time, default=None)
    return last.message if last else None
