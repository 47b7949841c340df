"""A gang in figures, as far as its own pods tell. `views.job_report` adds its place in line."""

from typing import Literal, TypeAlias

from msgspec import Struct

from gpuallot.dialects.gangs import member_of, resolve
from gpuallot.model.gang import BadGang
from gpuallot.model.usage import in_cards
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import Job
from gpuallot.views.state import ClusterState

GangState: TypeAlias = Literal["runs", "waits", "partial", "bad"]


class GangRow(Struct, frozen=True, rename="camel"):
    """One gang, as `top` shows it."""

    namespace: str
    name: str
    state: GangState
    # Members: how many must be bound together, exist, and are bound. All count those that have
    # succeeded. None is not known.
    minimum: int | None
    pods: int
    bound: int
    # What it holds.
    cards: float
    nodes: list[str]
    queue: str | None
    age_seconds: int
    note: str | None = None


def gang_row(job: Job, cache: Cache, cluster: ClusterState) -> GangRow:
    """Count a gang's members and cards."""
    minimum, bad = minimum_of(job, cluster)
    unbound = len(job.waiting) + len(job.gated)
    bound = len(job.bound) + job.succeeded
    state: GangState = "runs" if job.bound else "waits"
    note = job.problem if minimum else bad
    if bad and unbound:
        state = "bad"
    elif minimum and job.runs_in_part:
        state, note = "partial", f"it holds cards with {bound} of the {minimum} members it needs"
    return GangRow(
        namespace=job.namespace,
        name=job.name,
        state=state,
        minimum=minimum,
        pods=bound + unbound,
        bound=bound,
        cards=in_cards(sum(cache.usage_of(info).total for info in job.bound if info.holding)),
        nodes=sorted({info.node for info in job.bound}),
        queue=cache.queue_of(job.pod),
        age_seconds=max(0, int(cluster.now - job.since)),
        note=note or None,
    )


def minimum_of(job: Job, cluster: ClusterState) -> tuple[int | None, str]:
    """A gang's minimum as it is stated, or else None and why its group is bad.

    The cause is empty too where the user may not read the group's object.
    """
    if job.gang is None:
        return 1, ""
    pods = [info.pod for info in (*job.waiting, *job.gated, *job.bound)]
    found = resolve(job.gang.key, pods, cluster.groups)
    if not isinstance(found, BadGang):
        return found.minimum, ""
    member = member_of(job.pod)
    unseen = member and member.group and member.group not in cluster.groups
    return None, "" if unseen and not cluster.all_groups else found.cause
