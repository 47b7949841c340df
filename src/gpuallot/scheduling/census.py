"""Count a cluster's cards. Control's metrics and `top` share this, so they agree."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum
from functools import cache
from typing import Final

from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.cards import Card
from gpuallot.model.demand import Demand, PodDemand
from gpuallot.model.ledger import Charge, Ledger
from gpuallot.model.pod import Pod
from gpuallot.model.tickets import TICKET_GATE
from gpuallot.placement.fitting import kind_of, obstacle

_COMMONEST: Final = 64


class State(StrEnum):
    FREE = "free"
    SHARED = "shared"
    WHOLE = "whole"
    UNHEALTHY = "unhealthy"
    CORDONED = "cordoned"
    CLOSED = "closed"

    @property
    def takes_pods(self) -> bool:
        return self in (State.FREE, State.SHARED)


def state_of(card: Card, ledger: Ledger) -> State:
    if not card.healthy:
        return State.UNHEALTHY
    if card.cordon is not None:
        return State.CORDONED
    if ledger.node.closed or ledger.blocked:
        return State.CLOSED
    used = ledger.use_of(card)
    if used.whole:
        return State.WHOLE
    return State.SHARED if used.shares or card.foreign_mib else State.FREE


def free_mib(card: Card, used: Charge) -> int:
    return 0 if used.whole else max(0, card.bookable_mib - card.foreign_mib - used.memory_mib)


def is_gated(pod: Pod) -> bool:
    """By another program. Behind our own gates a pod waits for us."""
    return any(gate not in (TICKET_GATE, *names.GATES) for gate in pod.gates)


def _is_smaller(one: Demand, other: Demand) -> bool:
    """Then it fits wherever the other does."""
    return (
        one != other
        and bool(one.memory_mib) == bool(other.memory_mib)
        and one.memory_mib <= other.memory_mib
        and one.compute <= other.compute
        and replace(one, memory_mib=other.memory_mib, compute=other.compute) == other
    )


class Stranding:
    """What is free on a shared card, but takes none of the demands that run or wait here."""

    def __init__(self, demands: Iterable[PodDemand]) -> None:
        counts = Counter(d for demand in demands for d in demand.containers.values())
        shapes: Counter[Demand] = Counter()
        for d, count in counts.items():
            # Without UUIDs, cards that are alike have one answer.
            constraints = replace(d.constraints, uuids=(), not_uuids=())
            shapes[replace(d, cards=1, constraints=constraints)] += count
        common = [shape for shape, _ in shapes.most_common(_COMMONEST)]
        self._shapes = [d for d in common if not any(_is_smaller(other, d) for other in common)]
        self._takes_any = cache(self._try_all)

    def of(self, card: Card, ledger: Ledger) -> Charge:
        used = ledger.use_of(card)
        if state_of(card, ledger) is not State.SHARED or not self._shapes:
            return Charge()
        alike = replace(kind_of(card), foreign_mib=card.foreign_mib)
        if self._takes_any(alike, used, ledger.node.max_shares):
            return Charge()
        return Charge(free_mib(card, used), max(0, card.bookable_compute - used.compute))

    def _try_all(self, card: Card, used: Charge, max_shares: int) -> bool:
        return any(obstacle(shape, card, used, max_shares) is None for shape in self._shapes)
