"""What the Lease `gpuallot-consolidation` stores: an operator's request, and control's moves.

Times are seconds of the epoch.
"""

from enum import StrEnum
from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta

from gpuallot.model import names
from gpuallot.model.ledger import Holding
from gpuallot.model.objects import Value

LEASE: Final = "gpuallot-consolidation"
REQUEST: Final = f"{names.GROUP}/defrag"
RECORD: Final = f"{names.GROUP}/moves"
# An object's annotations have 256 KiB in all.
MOST_MOVES: Final = 200
MOST_LEFT: Final = 100
MAX_REQUEST_SECONDS: Final = 86400


class Request(Value, frozen=True):
    """An operator asks control to free whole cards. No pod is evicted for it after `expires`."""

    version: Literal[1]
    id: Annotated[str, Meta(pattern="^[0-9a-f]{1,32}$")]
    expires: float


class Purpose(StrEnum):
    """What a move is for."""

    JOB = "job"
    SCALE_DOWN = "scale-down"
    REQUEST = "request"


class Stage(StrEnum):
    """How far a move has come."""

    # Its new place is held, and the pod runs on.
    PLANNED = "planned"
    # This is stored before the eviction is sent.
    EVICTED = "evicted"
    # The replacement is bound to the new place.
    PLACED = "placed"
    # And the old pod has gone.
    MOVED = "moved"
    FAILED = "failed"


class Spot(Value, frozen=True):
    """Some cards of one node, by UUID."""

    node: str
    cards: tuple[str, ...]


class MoveRecord(Value, frozen=True, kw_only=True):
    """One move, with all that a new leader needs to finish it."""

    uid: str
    namespace: str
    pod: str
    # The UID of its controller.
    owner: str
    source: Spot
    # Those of its cards that are to come free, and so take no new pod meanwhile.
    frees: tuple[str, ...] = ()
    # The new place, with the CPU and RAM that it takes.
    node: str
    holding: Holding
    cpu_milli: int = 0
    ram_mib: int = 0
    purpose: Purpose
    stage: Stage = Stage.PLANNED
    # Until when the pod may be evicted; and once it is, until when its place is held.
    until: float
    evicted_at: float = 0
    # The UID of the pod that has the place.
    replacement: str = ""
    # Why it waits or has failed, as a clause.
    problem: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.pod}"

    @property
    def is_over(self) -> bool:
        return self.stage in (Stage.MOVED, Stage.FAILED)


class LeftPod(Value, frozen=True):
    """A share that keeps its card in use, and why it stays."""

    namespace: str
    pod: str
    node: str
    reason: str


class Answer(Value, frozen=True):
    """Control's plan for a request. Its moves are those with the purpose `request`."""

    id: str
    # The cards that come free.
    frees: tuple[Spot, ...] = ()
    left: tuple[LeftPod, ...] = ()
    # How many more were left than are listed.
    more_left: int = 0


class Record(Value, frozen=True):
    """What the leader passes on to the next, and shows to `defrag`."""

    version: Literal[1]
    moves: tuple[MoveRecord, ...] = ()
    answer: Answer | None = None
    # When each move of the last hour began, of those that count against the rate limit.
    times: tuple[float, ...] = ()
    # Until when some pods and controllers, by UID, and some nodes, by name, are left alone.
    resting: dict[str, float] = {}


NO_RECORD: Final = Record(version=1)


def read_request(annotations: dict[str, str]) -> Request | None:
    """Raises ValueError for one that this release can't read."""
    text = annotations.get(REQUEST)
    return None if text is None else msgspec.json.decode(text, type=Request)


def read_record(annotations: dict[str, str]) -> Record:
    """Raises ValueError for one that this release can't read."""
    text = annotations.get(RECORD)
    return NO_RECORD if text is None else msgspec.json.decode(text, type=Record)


def as_text(value: Request | Record) -> str:
    return msgspec.json.encode(value).decode()
