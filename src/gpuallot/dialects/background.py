"""Which containers of a new pod have background shares, by our annotation or HAMi's priority.

The answer goes into the pod's terms. So it never changes, and a pod from an earlier release, for
which the priority meant nothing, stays as it is.
"""

from collections.abc import Iterator
from typing import Final

from gpuallot.dialects import hami, native, read_demand, terms_of
from gpuallot.dialects.fields import BadDemandError, annotation_field, limits_by_container
from gpuallot.dialects.gangs import spelling
from gpuallot.dialects.gangs.members import member_of, owner_of
from gpuallot.model import names
from gpuallot.model.demand import Demand, PodDemand
from gpuallot.model.gang import Member
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted

_FIELD: Final = annotation_field(names.BACKGROUND)


def background_containers(pod: Pod) -> tuple[str, ...]:
    """For a new pod that has the rest of its terms. Raises BadDemandError."""
    low = _low_priorities(pod)
    if not low and names.BACKGROUND not in pod.metadata.annotations:
        return ()
    demand = read_demand(pod)
    if demand is None:
        return ()
    asked = native.read_background(pod.metadata.annotations)
    if asked is None:
        wanted = demand.containers
        return tuple(n for n in low if n in wanted and not _why_foreground(pod, wanted[n]))
    if not asked:
        return ()
    if member := member_of(pod):
        refuse_member(pod, member)
    for name, each in demand.containers.items():
        if each.whole:
            raise BadDemandError(
                _FIELD,
                f"container {quoted(name)} asks for {each}, and only a share can be background; "
                f"ask for part of a card by {names.MEMORY}, or remove the annotation",
            )
    return tuple(demand.containers)


def refuse_member(pod: Pod, member: Member) -> None:
    """Raise BadDemandError if this member of a gang has the annotation."""
    if native.read_background(pod.metadata.annotations):
        raise BadDemandError(
            _FIELD,
            f"a member of the gang {quoted(member.key.name)} can't be background, since the "
            "others would wait for it on their cards; remove the annotation",
        )


def remarks(pod: Pod, demand: PodDemand) -> Iterator[str]:
    """A sentence for each thing about a priority or a background share that may surprise."""
    by_annotation = native.read_background(pod.metadata.annotations) is not None
    low = () if by_annotation else _low_priorities(pod)
    for name, wanted in demand.containers.items():
        start = f"container {quoted(name)}:"
        if name in low and wanted.background:
            yield (
                f"{start} {hami.PRIORITY} above 0 makes it a background share: it also waits for "
                "shares that name no priority, and may be evicted for its memory; remove the "
                "limit to be their equal"
            )
        elif name in low:
            yield f"{start} {hami.PRIORITY} has no effect: {_why_foreground(pod, wanted)}"
        elif wanted.background and wanted.cards > 1:
            yield (
                f"{start} each card of a background share is held back by itself, so kernels that "
                "wait for another card, as a collective's do, will slow their card's other shares"
            )


def _low_priorities(pod: Pod) -> list[str]:
    """HAMi's 0 is high. Its default of 1 isn't applied, or every share would be background."""
    terms = terms_of(pod)
    spelled = {terms.resource_names.get(name, name) for name in pod.resources_spelled()}
    if hami.PRIORITY not in spelled:
        return []
    each = limits_by_container(pod, terms)
    return [name for name, limits in each.items() if limits.amount(hami.PRIORITY)]


def _why_foreground(pod: Pod, wanted: Demand) -> str | None:
    """Why a low priority is passed over. HAMi runs such a pod, so it isn't refused."""
    owner = owner_of(pod)
    if wanted.whole or wanted.compute == 100:
        return "it asks for all of a card's compute"
    # Whether a Job is a gang can't be told from its pod, and the rule for members sees to it.
    if member_of(pod) or (owner and owner.dialect != spelling.JOB):
        return "the pods of one job would wait for each other"
    if wanted.cards > 1:
        return "its cards might wait for each other"
    return None
