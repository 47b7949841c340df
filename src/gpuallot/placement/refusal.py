"""Why a pod can't have a node's cards: values that carry their numbers, worded on demand."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from typing import Final

from gpuallot.model import names
from gpuallot.model.cards import Card
from gpuallot.model.demand import Closeness, Demand
from gpuallot.model.ledger import Charge
from gpuallot.model.objects import Value
from gpuallot.model.text import counted, printable, quoted
from gpuallot.model.usage import CARD, cards_text

NODES_IN_FULL: Final = 3
_CLOSENESS: Final = {
    Closeness.NVLINK: "joined by NVLink",
    Closeness.SWITCH: "under one PCIe switch",
    Closeness.NUMA: "on one NUMA node",
    Closeness.NIC: "beside a NIC",
    Closeness.RDMA: "beside an RDMA NIC",
}


class Cause(StrEnum):
    """A few words without numbers, by which the refusals of many nodes add up."""

    MEMORY = "too little free GPU memory"
    COMPUTE = "too little free GPU compute"
    SHARES = "no room for another share"
    IN_USE = "cards in use"
    FOREIGN = "GPU memory held with no grant"
    TOGETHER = "containers don't fit together"
    APART = "free cards are too far apart"
    QUOTA = "over GPU quota"
    UNHEALTHY = "unhealthy cards"
    CORDONED = "cordoned cards"
    MODEL = "no card of a wanted model"
    UUID = "no card with a wanted UUID"
    INJECTOR = "not the cards that an injector annotation names"
    PROFILE = "no card of the wanted MIG profile, or only MIG instances"
    NO_NIC = "no NIC beside a card"
    NO_RDMA = "no RDMA NIC beside a card"
    TOO_FEW = "too few cards"
    BLOCKED = "a grant can't be read"
    AGENT_ONLY = "agent-only nodes take plain whole cards only"
    CLOSED = "closed to GPU pods"
    LEFTOVER = "a stopped device plugin's resources remain"
    MISMATCH = "the grant doesn't match"
    HOST = "too little CPU or RAM"
    RESOURCE = "too little of another resource"
    OUT_OF_SERVICE = "cordoned, draining or not ready"
    SELECTOR = "not selected or not tolerated"
    NO_CARDS = "no cards"


# The order above is also how near a node came to taking the pod.
_DISTANCE: Final = {cause: rank for rank, cause in enumerate(Cause)}


class Shortfall(Value, frozen=True):
    """Why one card won't do."""

    cause: Cause
    index: int
    card: Card
    used: Charge

    @property
    def free_mib(self) -> int:
        return max(0, self.card.bookable_mib - self.used.memory_mib - self.card.foreign_mib)

    @property
    def free_compute(self) -> int:
        return max(0, self.card.bookable_compute - self.used.compute)

    def state(self) -> str:
        return self._ruled_out() or self._room()

    def _ruled_out(self) -> str | None:
        if self.cause is Cause.UNHEALTHY:
            return f"unhealthy ({printable(self.card.fault)})" if self.card.fault else "unhealthy"
        if self.cause is Cause.CORDONED:
            return f"cordoned ({quoted(self.card.cordon)})" if self.card.cordon else "cordoned"
        if self.cause is Cause.MODEL:
            return f"model {quoted(self.card.model)} is not wanted"
        if self.cause is Cause.PROFILE:
            return f"offered as {printable(self.card.resource)}"
        if self.cause is Cause.UUID:
            return "excluded by UUID"
        if self.cause in (Cause.NO_NIC, Cause.NO_RDMA):
            nic = "RDMA NIC" if self.cause is Cause.NO_RDMA else "NIC"
            return f"no {nic} under its PCIe switch"
        return None

    def _room(self) -> str:
        if self.used.whole:
            mig = self.card.mig
            return f"granted as {mig.profile}" if mig and mig.size else "granted whole"
        free = f"{self.free_mib} MiB and {self.free_compute}% compute free"
        if self.card.foreign_mib:
            free += f", {self.card.foreign_mib} MiB held by processes with no grant"
        if self.cause is Cause.SHARES:
            return f"at the limit of {counted(self.used.shares, 'share')}"
        if self.cause is Cause.IN_USE:
            return f"in use by {counted(self.used.shares, 'share')}, {free}"
        return free


class Refusal(Value, frozen=True):
    """Why a node doesn't take a pod."""

    cause: Cause

    def __str__(self) -> str:
        return self.cause.value

    def distance(self) -> tuple[int, int]:
        return _DISTANCE[self.cause], 0


class Unavailable(Refusal, frozen=True):
    """The node is out of the question, whatever is free on its cards."""

    detail: str

    def __str__(self) -> str:
        return printable(self.detail)


class CardsShort(Refusal, frozen=True):
    """One container needs more cards than fit it."""

    container: str
    demand: Demand
    cards: int
    shortfalls: tuple[Shortfall, ...]

    def __str__(self) -> str:
        fitting = self.cards - len(self.shortfalls)
        need = f"container {quoted(self.container)} needs {self.demand}{_wanted(self.demand)}"
        if not self.shortfalls:
            return f"{need}, and the node has {counted(self.cards, 'card')}"
        verb = "fits" if fitting == 1 else "fit"
        found = f"{fitting} of {counted(self.cards, 'card')} {verb}"
        return f"{need}, and {found} ({describe_cards(self.shortfalls)})"

    def distance(self) -> tuple[int, int]:
        return _DISTANCE[self.cause], -max((s.free_mib for s in self.shortfalls), default=0)


class TooFarApart(Refusal, frozen=True):
    """Enough cards fit one container, but not enough that are as close as it requires."""

    container: str
    demand: Demand
    required: tuple[Closeness, ...]
    fitting: tuple[int, ...]
    # The largest set of those that is close enough.
    closest: tuple[int, ...]
    shortfalls: tuple[Shortfall, ...]

    def __str__(self) -> str:
        need = f"container {quoted(self.container)} needs {self.demand}{_close(self.required)}"
        found = "no two are" if len(self.closest) < 2 else f"only {_listed(self.closest)} are"
        others = f" ({describe_cards(self.shortfalls)})" if self.shortfalls else ""
        return f"{need}; cards {_listed(self.fitting)} fit, and of those {found} that close{others}"


class NoPlace(Refusal, frozen=True):
    """Too few instances of one container's profile are free, or can be made."""

    container: str
    demand: Demand
    room: int
    # The cards that are in the way.
    shortfalls: tuple[Shortfall, ...]
    required: tuple[Closeness, ...] = ()

    def __str__(self) -> str:
        need = f"container {quoted(self.container)} needs {self.demand}{_wanted(self.demand)}"
        close = _close(self.required) if self.required else ""
        others = f" ({describe_cards(self.shortfalls)})" if self.shortfalls else ""
        idle = " even when idle" if self.cause is Cause.TOO_FEW else ""
        return f"{need}{close}, and the GPUs have room for {self.room}{idle}{others}"


class NotTogether(Refusal, frozen=True):
    """Each container would fit alone, but no arrangement holds them all."""

    demands: dict[str, Demand]
    cards: tuple[Shortfall, ...]
    required: tuple[Closeness, ...] = ()

    def __str__(self) -> str:
        each = self.demands.items()
        needs = ", ".join(f"{quoted(name)} needs {d}{_wanted(d)}" for name, d in each)
        needs += f", each with its cards{_close(self.required)}" if self.required else ""
        return f"the containers don't fit together: {needs} ({describe_cards(self.cards)})"


class OverQuota(Refusal, frozen=True):
    """The node has room, and one key of a quota has not."""

    quota: str
    key: str
    unit: str
    wanted: int
    used: int
    limit: int

    def __str__(self) -> str:
        return (
            f"the pod needs {self.wanted}{self.unit} of {self.key}, and quota "
            f"{quoted(self.quota)} allows {self.limit}{self.unit} with {self.used}{self.unit} used"
        )


class OverLimit(Refusal, frozen=True):
    """The node has room, and the limit of the pod's queue, or of one above it, has not."""

    queue: str
    # Empty for cards of any model.
    model: str
    # In millionths of a card.
    wanted: int
    used: int
    limit: int

    def __str__(self) -> str:
        # To three places, a pod that is over by less would seem to fit.
        places = 3 if self.used + self.wanted - self.limit >= CARD // 500 else 6
        wanted, used, limit = (cards_text(n, places) for n in (self.wanted, self.used, self.limit))
        kind = f" of {printable(self.model)}" if self.model else ""
        return (
            f"the pod needs {wanted}{kind}, and queue {quoted(self.queue)} "
            f"has a limit of {limit}{kind} with {used} used"
        )


def describe_cards(shortfalls: tuple[Shortfall, ...]) -> str:
    """Cards in the same state share one clause."""
    groups: dict[str, list[str]] = {}
    for shortfall in shortfalls:
        groups.setdefault(shortfall.state(), []).append(str(shortfall.index))
    return "; ".join(
        f"card{'s' if len(indices) > 1 else ''} {', '.join(indices)}: {state}"
        for state, indices in groups.items()
    )


def reasons_by_node(refusals: Mapping[str, Refusal]) -> dict[str, str]:
    """The nearest nodes in full and the rest by cause, so that a thousand stay readable."""
    return {
        node: f"{printable(node)}: {refusals[node]}"
        if rank < NODES_IN_FULL
        else refusals[node].cause.value
        for rank, node in enumerate(_nearest_first(refusals))
    }


def summarise(refusals: Mapping[str, Refusal], further: Mapping[Cause, int] | None = None) -> str:
    """One sentence for a pod that no node takes.

    `further` counts, by cause, more nodes that are no nearer than the nearest of `refusals`.
    """
    if not refusals:
        return "there are no nodes"
    ranked = _nearest_first(refusals)
    clauses = [f"{printable(node)}: {refusals[node]}" for node in ranked[:NODES_IN_FULL]]
    rest = Counter(refusals[node].cause for node in ranked[NODES_IN_FULL:]) + Counter(further)
    clauses += (f"{counted(rest[cause], 'more node')}: {cause}" for cause in Cause if cause in rest)
    return "; ".join(clauses)


def _nearest_first(refusals: Mapping[str, Refusal]) -> list[str]:
    return sorted(refusals, key=lambda node: (refusals[node].distance(), node))


def _close(required: tuple[Closeness, ...]) -> str:
    return " " + " and ".join(_CLOSENESS[closeness] for closeness in required)


def _listed(indices: tuple[int, ...]) -> str:
    return ", ".join(map(str, indices))


def _wanted(demand: Demand) -> str:
    models = demand.constraints.models or demand.constraints.model_parts
    resource = demand.constraints.resource
    profile = "" if resource == names.NVIDIA_GPU else f" of {printable(resource)}"
    return profile + (f" of model {quoted(', '.join(models))}" if models else "")
