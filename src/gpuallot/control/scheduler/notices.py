"""What the pods that the scheduler evicts are told: for whom, why, and how to avoid it."""

from typing import Final

from gpuallot.kube.eviction import Notice
from gpuallot.model import names
from gpuallot.model.opt_ins import NEVER
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import TORN_SECONDS, Job
from gpuallot.scheduling.line.types import Cause
from gpuallot.scheduling.planning.plan import Victim

# The reasons of the events.
PREEMPTED: Final = "Preempted"
IDLE: Final = "GPUIdle"
IDLE_EVICTED: Final = "IdleEvicted"

_TWO_MINUTES: Final = 120
_AVOID_IDLE: Final = (
    f"To avoid this, use the GPU, or set the pod's annotation {names.IDLE_TIMEOUT} to a longer "
    f'time or to "{NEVER}".'
)


def outranked_by_pod(victim: Pod, pod: Pod, node: str) -> Notice:
    """For a pod that makes way for a single pod of higher priority."""
    return _outranked(
        f"Evicted from its cards on {node} for pod {pod.full_name}",
        theirs=pod.spec.priority,
        own=victim.spec.priority,
    )


def for_job(cache: Cache, *, job: Job, victim: Victim, cause: Cause, is_idle: bool) -> Notice:
    """For the pods that make way for a job of the line."""
    other = victim.job
    who = f"Evicted with its {other.title}" if other.gang and victim.whole else "Evicted"
    if is_idle:
        return _idle(cache, other.pod, f"{who} for {job.title}, which waits for its room")
    if all(info.is_background for info in victim.pods):
        return Notice(
            reason=PREEMPTED,
            why=f"{who} for {job.title}, which needs its room: a background share is the first "
            "to go.",
            avoid="To avoid this, don't ask for a background share, or give it a higher "
            "priorityClassName or a PodDisruptionBudget.",
            makes_room=True,
        )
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


def idle_warning(cache: Cache, pod: Pod, seconds: float) -> str:
    """For a pod that has been idle for most of its timeout, or more."""
    idle = f"{seconds:.0f} s" if seconds < _TWO_MINUTES else f"{seconds / 60:.0f} min"
    return (
        f"It has been idle on its GPUs for {idle}. Past {_timeout_of(cache, pod)}, it "
        f"will be evicted if another pod waits for its room. {_AVOID_IDLE}"
    )


def heir(pod: Pod, forerunner: str) -> str:
    """For the waiting replacement of a pod that was evicted as idle."""
    return (
        f"It replaces pod {forerunner}, which was evicted as idle, so it waits for free room and "
        "evicts nobody. If it has work to do, run: kubectl annotate pod "
        f"-n {pod.namespace} {pod.name} {names.REPLACES_IDLE}-"
    )


def _idle(cache: Cache, victim: Pod, evicted_for: str) -> Notice:
    return Notice(
        reason=IDLE_EVICTED,
        why=f"{evicted_for}, after it had been idle on its GPUs for {_timeout_of(cache, victim)}.",
        avoid=_AVOID_IDLE,
        makes_room=True,
    )


def _timeout_of(cache: Cache, pod: Pod) -> str:
    whose = "its" if names.IDLE_TIMEOUT in pod.metadata.annotations else "its Namespace's"
    return f"{whose} idle timeout of {cache.opt_ins.value(pod, names.IDLE_TIMEOUT)}"


def _outranked(evicted_for: str, *, theirs: int, own: int) -> Notice:
    return Notice(
        reason=PREEMPTED,
        why=f"{evicted_for}, whose priority is {theirs}; this pod's is {own}.",
        avoid="To avoid this, give it a higher priorityClassName, or a PodDisruptionBudget.",
        makes_room=True,
    )
