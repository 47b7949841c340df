"""What the leader has decided for jobs and can't work out again, as its Lease carries it.

It is not on the pods, where a tenant could name victims of its own choice.
"""

from collections.abc import Mapping
from typing import Final

import msgspec

from gpuallot.model import names
from gpuallot.model.objects import Value

_VERSION: Final = 1


class Eviction(Value, frozen=True):
    """A plan for which pods are being evicted."""

    # The job's key.
    job: str
    # Each member's node, by its UID.
    members: dict[str, str]
    # For each victim's UID, which of `reasons` it is told.
    victims: dict[str, int]
    reasons: tuple[str, ...] = ()
    # The event's reason that goes with each of those. Where it is missing, that is `Preempted`.
    events: tuple[str, ...] = ()


class KeptRoom(Value, frozen=True):
    """Nodes that are left to empty for one job."""

    job: str
    nodes: tuple[str, ...]
    # Pods that declare an end before this time of the epoch may use them.
    until: float


class LineRecord(Value, frozen=True):
    """The value of the annotation."""

    version: int
    evictions: tuple[Eviction, ...] = ()
    kept: KeptRoom | None = None


NO_RECORD: Final = LineRecord(_VERSION)


def write_record(evictions: tuple[Eviction, ...], kept: KeptRoom | None) -> str | None:
    """The annotation's text. None where there is nothing to say."""
    record = LineRecord(_VERSION, evictions, kept)
    return None if record == NO_RECORD else msgspec.json.encode(record).decode()


def read_record(annotations: Mapping[str, str]) -> LineRecord:
    """Of control's Lease. Raises ValueError for a damaged one, or that of a later release."""
    text = annotations.get(names.ROOM_FOR)
    if text is None:
        return NO_RECORD
    try:
        record = msgspec.json.decode(text, type=LineRecord)
    except msgspec.DecodeError as error:
        raise ValueError(f"{names.ROOM_FOR} can't be read: {error}") from error
    if record.version != _VERSION:
        raise ValueError(f"{names.ROOM_FOR} has the unknown version {record.version}")
    for each in record.evictions:
        if not all(0 <= reason < len(each.reasons) for reason in each.victims.values()):
            raise ValueError(f"{names.ROOM_FOR} lacks the reason for a victim")
    return record
