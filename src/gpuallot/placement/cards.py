"""Choose a pod's cards on one node: all of its containers, or none."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property, reduce
from itertools import combinations
from operator import or_
from typing import Final, TypeAlias

from msgspec.structs import replace

from gpuallot.model.cards import Card
from gpuallot.model.demand import Demand, PodDemand, Policy
from gpuallot.model.grant import GRANT_VERSION, Grant
from gpuallot.model.ledger import NOTHING, Charge, Holding, Ledger
from gpuallot.model.objects import Value
from gpuallot.placement.fitting import obstacle, unsuitable
from gpuallot.placement.refusal import (
    CardsShort,
    Cause,
    NotTogether,
    Refusal,
    Shortfall,
    Unavailable,
)

# Packing is NP-hard, and one pod with dozens of containers must not stall the scheduler.
# A pod that fits is nearly always placed in one step for each container.
SEARCH_STEPS: Final = 500

# What the pod being placed takes so far: for each card, a charge for each stage.
_Taken: TypeAlias = tuple[tuple[Charge, ...], ...]


class Placement(Value, frozen=True):
    grant: Grant
    holding: Holding


def choose_cards(demand: PodDemand, ledger: Ledger) -> Placement | Refusal:
    if ledger.blocked:
        return Unavailable(Cause.BLOCKED, ledger.blocked)
    for name, container in demand.containers.items():
        if refusal := _refuse_alone(name, container, ledger):
            return refusal
    cards = ledger.node.cards
    chosen = _Search(demand, ledger).run()
    if chosen is None:
        states = (
            Shortfall(Cause.TOGETHER if card.healthy else Cause.UNHEALTHY, i, card, used)
            for i, (card, used) in enumerate(zip(cards, map(ledger.use_of, cards), strict=True))
        )
        return NotTogether(Cause.TOGETHER, demand.containers, tuple(states))
    grant = Grant(
        GRANT_VERSION,
        {
            name: tuple(container.on(cards[index]) for index in sorted(chosen[name]))
            for name, container in demand.containers.items()
        },
    )
    return Placement(grant, Holding.of(grant, demand.stages))


def _refuse_alone(name: str, demand: Demand, ledger: Ledger) -> Refusal | None:
    cards = ledger.node.cards
    if len(cards) < demand.cards:
        return CardsShort(Cause.TOO_FEW if cards else Cause.NO_CARDS, name, demand, len(cards), ())
    shortfalls = tuple(
        Shortfall(cause, index, card, ledger.use_of(card))
        for index, card in enumerate(cards)
        if (cause := obstacle(demand, card, ledger.use_of(card), ledger.node.max_shares))
    )
    if len(cards) - len(shortfalls) >= demand.cards:
        return None
    found = {shortfall.cause for shortfall in shortfalls}
    nearest = next(cause for cause in Cause if cause in found)
    return CardsShort(nearest, name, demand, len(cards), shortfalls)


class _Search:
    """Depth first, largest container first, each container's cards in the policy's order."""

    def __init__(self, demand: PodDemand, ledger: Ledger) -> None:
        self._demand = demand
        self._cards = ledger.node.cards
        self._used = [ledger.use_of(card) for card in self._cards]
        self._max_shares = ledger.node.max_shares
        self._order = sorted(demand.containers, key=self._size, reverse=True)
        self._stages = [s for s in demand.stages if not demand.containers.keys().isdisjoint(s)]
        self._dead_ends: set[Hashable] = set()

    def run(self) -> dict[str, tuple[int, ...]] | None:
        if len(self._order) > 1 and self._too_many_alike():
            return None
        empty: _Taken = ((NOTHING,) * len(self._stages),) * len(self._cards)
        path: list[tuple[_Taken, Iterator[tuple[int, ...]]]] = [(empty, self._options(0, empty))]
        chosen: dict[str, tuple[int, ...]] = {}
        for _ in range(SEARCH_STEPS + len(self._order)):
            depth = len(path) - 1
            taken, options = path[-1]
            if (indices := next(options, None)) is None:
                self._dead_ends.add(self._shape(depth, taken))
                path.pop()
                if not path:
                    break
                continue
            chosen[self._order[depth]] = indices
            if depth + 1 == len(self._order):
                return chosen
            after = self._take(self._order[depth], indices, taken)
            if not self._dead_ends or self._shape(depth + 1, after) not in self._dead_ends:
                path.append((after, self._options(depth + 1, after)))
        return None

    def _too_many_alike(self) -> bool:
        """The usual reason for a long search, N+1 workers for N places, takes only counting."""
        for stage in self._stages:
            wanted: Counter[Demand] = Counter()
            for demand in filter(None, map(self._demand.containers.get, stage)):
                wanted[replace(demand, cards=1)] += demand.cards
            for demand, count in wanted.items():
                places = (
                    self._places(demand, *pair)
                    for pair in zip(self._cards, self._used, strict=True)
                )
                if sum(places) < count:
                    return True
        return False

    def _places(self, demand: Demand, card: Card, used: Charge) -> int:
        places = 0
        while not obstacle(demand, card, used, self._max_shares):
            used, places = used + Charge.of(demand.on(card)), places + 1
        return places

    def _size(self, name: str) -> tuple[bool, bool, float, int]:
        demand = self._demand.containers[name]
        fullness = max(Charge.of(demand.on(card)).fullness(card) for card in self._cards)
        return demand.whole, demand.needs_idle_card, fullness, demand.cards

    def _options(self, depth: int, taken: _Taken) -> Iterator[tuple[int, ...]]:
        name = self._order[depth]
        demand = self._demand.containers[name]
        ranked = []
        for index, card in enumerate(self._cards):
            staged = zip(self._stages, taken[index], strict=True)
            beside = reduce(or_, (charge for stage, charge in staged if name in stage))
            if not obstacle(demand, card, self._used[index] + beside, self._max_shares):
                before = reduce(or_, taken[index])
                wanted = Charge.of(demand.on(card))
                ranked.append((self._rank(index, wanted, before, before | beside + wanted), index))
        return combinations([index for _, index in sorted(ranked)], demand.cards)

    def _rank(self, index: int, wanted: Charge, before: Charge, after: Charge) -> tuple[float, ...]:
        """Lower is better. `before` and `after` are the pod's own peak on the card."""
        card, used = self._cards[index], self._used[index]
        # Room that the pod holds anyway, for a container of another stage, costs nothing.
        reused_mib = before.memory_mib + wanted.memory_mib - after.memory_mib
        reused = -reused_mib / wanted.memory_mib
        free_mib = card.memory_mib - used.memory_mib - after.memory_mib
        if self._demand.policy is Policy.SPREAD:
            return reused, (used + before).fullness(card), used.shares + before.shares, -free_mib
        if self._demand.policy is Policy.PACK:
            return reused, -(used + before).fullness(card), free_mib, card.memory_mib
        return reused, -(used + after).fullness(card), free_mib, card.memory_mib

    def _take(self, name: str, indices: tuple[int, ...], taken: _Taken) -> _Taken:
        after = list(taken)
        for index in indices:
            wanted = Charge.of(self._demand.containers[name].on(self._cards[index]))
            after[index] = tuple(
                charge + wanted if name in stage else charge
                for stage, charge in zip(self._stages, taken[index], strict=True)
            )
        return tuple(after)

    def _shape(self, depth: int, taken: _Taken) -> Hashable:
        """Equal for two states that differ only by swapping cards that are alike."""
        return depth, tuple(sorted(zip(self._kinds, self._used, taken, strict=True)))

    @cached_property
    def _kinds(self) -> list[tuple[int, ...]]:
        demands = {d.constraints: d for d in self._demand.containers.values()}.values()
        return [
            (card.memory_mib, *(unsuitable(demand, card) is None for demand in demands))
            for card in self._cards
        ]
