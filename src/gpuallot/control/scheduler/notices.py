"""What the pods that the scheduler evicts are told: for whom, why, and how to avoid it."""

from typing import Final

from gpuallot.kube.eviction import Notice
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import TORN_SECONDS, Job
from gpuallot.scheduling.line.types import Cause
from gpuallot.scheduling.planning.plan import Victim

PREEMPTED: Final = "Preempted"


def outranked_by_pod(victim: Pod, pod: Pod, node: str) -> Notice:
    """For a pod that makes way for a single pod of higher priority."""
    return _outranked(
        f"Evicted from its cards on {node} for pod {pod.full_name}",
        theirs=pod.spec.priority,
        own=victim.spec.priority,
    )


def for_job(cache: Cache, *, job: Job, victim: Victim, cause: Cause) -> Notice:
    """For the pods that make way for a job of the line."""
    other = victim.job
    who = f"Evicted with its {other.title}" if other.gang and victim.whole else "Evicted"
    if cause is not Cause.RECLAIM:
        return _outranked(f"{who} for {job.title}", theirs=job.priority, own=other.priority)
    queue = cache.queue_of(other.pod)
    return Notice(
        reason=PREEMPTED,
        why=f"{who} for {job.title} of queue {cache.queue_of(job.pod)}, which takes back its "
        f"quota from the cards that queue {queue} had borrowed.",
        avoid=f"To avoid this, keep queue {queue} within its quota, or have its quota or its "
        "minRunSeconds raised.",
        makes_room=True,
    )


def torn(job: Job) -> Notice:
    """For the bound members of a gang that could not be completed."""
    return Notice(
        reason=PREEMPTED,
        why=f"Evicted because only {len(job.bound)} of the {len(job.bound) + job.needed} members "
        f"of its {job.title} were bound, and the others could not follow in {TORN_SECONDS:.0f} s.",
        avoid="To avoid this, mend what the events of the other members say held them back.",
        makes_room=True,
    )


def _outranked(evicted_for: str, *, theirs: int, own: int) -> Notice:
    return Notice(
        reason=PREEMPTED,
        why=f"{evicted_for}, whose priority is {theirs}; this pod's is {own}.",
        avoid="To avoid this, give it a higher priorityClassName, or a PodDisruptionBudget.",
        makes_room=True,
    )
