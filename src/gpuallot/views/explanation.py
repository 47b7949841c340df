"""What `explain` finds out about a pod. This is also the form of its JSON."""

from typing import Literal, TypeAlias

from msgspec import Struct, field

from gpuallot.model.grant import Grant
from gpuallot.views.fit_report import Choice
from gpuallot.views.queue_row import QueueRow
from gpuallot.views.suggestions import Alternative

Outcome: TypeAlias = Literal["placed", "held", "waits", "fits", "refused", "finished", "no-gpu"]
JobState: TypeAlias = Literal["runs", "starts", "evicts", "waits", "partial", "bad"]


class Obstacle(Struct, frozen=True):
    """A cause that doesn't pass when other pods end."""

    cause: str
    fix: str


class Group(Struct, frozen=True):
    """The nodes that refuse a pod for one cause."""

    cause: str
    # The nearest to taking the pod comes first, and `reason` is its own.
    nodes: list[str]
    reason: str


class HeldCard(Struct, frozen=True, rename="camel"):
    """One card of a container's grant, with what is known of its use."""

    container: str
    uuid: str
    amount: str
    index: int | None = None
    model: str | None = None
    other_shares: int | None = None
    free_mib: int | None = field(default=None, name="freeMiB")
    trouble: str | None = None
    used_mib: int | None = field(default=None, name="usedMiB")
    used_compute: int | None = None
    # The other pods on the card, as `namespace/name`.
    neighbours: list[str] = []


class Members(Struct, frozen=True):
    """A job's pods in numbers. Those that have succeeded count as existing and bound."""

    # How many must be bound together. None is not known.
    minimum: int | None
    exist: int
    bound: int


class InLine(Struct, frozen=True):
    """Where a job stands among those that wait, counted from 1."""

    place: int
    of: int
    # Why it is passed over.
    why: str


class Occupant(Struct, frozen=True):
    """A pod that has room which a job needs."""

    # As `namespace/name`.
    pod: str
    node: str
    cards: float
    priority: int
    queue: str | None
    gang: str | None


class JobReport(Struct, frozen=True, rename="camel"):
    """Where a gang stands, or a single pod that is in the line."""

    kind: Literal["gang", "pod"]
    name: str
    state: JobState
    reason: str
    members: Members
    waited_seconds: int | None = None
    line: InLine | None = None
    # What it lacks of room.
    missing: str | None = None
    # The fewest whose end would let it start; or those that are evicted, or waited for.
    in_the_way: list[Occupant] = []
    # The nodes that are left to empty for it.
    kept: list[str] = []
    obstacles: list[Obstacle] = []
    # Control's last event about it.
    said: str | None = None


class Explanation(Struct, frozen=True):
    """Where a pod stands, why, and what would change that."""

    name: str
    namespace: str
    outcome: Outcome
    reason: str
    request: dict[str, str] = {}
    node: str | None = None
    grant: Grant | None = None
    cards: list[HeldCard] = []
    obstacles: list[Obstacle] = []
    causes: list[Group] = []
    alternatives: list[Alternative] = []
    remarks: list[str] = []
    # The last word of the scheduler or the kubelet.
    said: str | None = None
    gaps: list[str] = []
    # For the `fit` policy: the granted cards first, then the best other choices.
    strands: list[Choice] = []
    job: JobReport | None = None
    # Its queue comes last, after those above it.
    queues: list[QueueRow] = []
    # Since its last work on a card. 0 while it works, and None where that isn't known.
    idle_seconds: int | None = field(default=None, name="idleSeconds")
    # After how much of that it has agreed to be evicted for a pod that waits.
    idle_timeout_seconds: float | None = field(default=None, name="idleTimeoutSeconds")
