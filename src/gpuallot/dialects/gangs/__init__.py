"""Read which gang a pod belongs to, and what that gang needs, in any dialect."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from gpuallot.model import names
from gpuallot.model.gang import BadGang, Gang, GangKey, Group, Groups, Member
from gpuallot.model.pod import Pod

_COUNT = re.compile("[0-9]{1,9}")


def member_of(pod: Pod) -> Member | None:
    """The pod's place in a gang, or None if it spells none. It may be another scheduler's pod."""
    name = pod.metadata.labels.get(names.GANG)
    if not name:
        return None
    index = pod.metadata.annotations.get("batch.kubernetes.io/job-completion-index", "")
    rank = int(index) if _COUNT.fullmatch(index) else None
    return Member(GangKey(pod.namespace, name), rank=rank)


def resolve(key: GangKey, pods: Collection[Pod], groups: Groups) -> Gang | BadGang:
    """What the gang needs, by its members, of which there is at least one, and its object."""
    sizes = sorted({pod.metadata.annotations.get(names.GANG_SIZE, "") for pod in pods})
    if len(sizes) > 1 or not _COUNT.fullmatch(sizes[0]) or not int(sizes[0]):
        return BadGang(key, f"its members give {names.GANG_SIZE} as {' and '.join(sizes)}")
    group = groups.get(key, Group(int(sizes[0])))
    annotations = [pod.metadata.annotations for pod in pods]
    return Gang(
        key,
        minimum=group.minimum,
        required_domain=max(each.get(names.REQUIRE_DOMAIN, "") for each in annotations),
        preferred_domain=max(each.get(names.PREFER_DOMAIN, "") for each in annotations),
        queue=max(map(queue_name, pods)),
    )


def read_groups(_document: Mapping[str, Any]) -> dict[GangKey, Group]:
    """What an object says of gangs. Nothing, if it is of a kind that no dialect reads."""
    return {}


def queue_name(pod: Pod) -> str:
    """The queue that the pod itself names, in any dialect. Empty for none."""
    return pod.metadata.labels.get(names.QUEUE, "")


def declared_seconds(pod: Pod) -> int | None:
    """How long the pod can run at most, if something will end it then."""
    return pod.spec.active_deadline_seconds
