"""Choose a pod's cards on one node: all of its containers, or none."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import combinations
from operator import or_
from typing import Final, TypeAlias

from msgspec.structs import replace

from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.demand import Closeness, Demand, Fabric, PodDemand, Policy
from gpuallot.model.grant import GRANT_VERSION, Grant
from gpuallot.model.ledger import NOTHING, Charge, Holding, Ledger
from gpuallot.model.objects import Value
from gpuallot.placement.fitting import closure, obstacle, unsuitable
from gpuallot.placement.links import Links, links_of, of_pairs
from gpuallot.placement.refusal import (
    CardsShort,
    Cause,
    NotTogether,
    Refusal,
    Shortfall,
    TooFarApart,
    Unavailable,
)

# Packing is NP-hard, and one pod with dozens of containers must not stall the scheduler.
# A pod that fits is nearly always placed in one step for each container.
SEARCH_STEPS: Final = 500

# What the pod being placed takes so far: for each card, a charge for each stage.
_Taken: TypeAlias = tuple[tuple[Charge, ...], ...]
# For each container, what it would cost on each of the node's cards. Lower is better.
CardCosts: TypeAlias = Mapping[str, Sequence[float]]


class Placement(Value, frozen=True):
    grant: Grant
    holding: Holding
    # For each closeness that the pod prefers, whether it goes without.
    unmet: tuple[bool, ...] = ()
    pairs_without_nvlink: int = 0


def choose_cards(
    demand: PodDemand, ledger: Ledger, costs: CardCosts | None = None
) -> Placement | Refusal:
    """With no `costs`, the `fit` policy takes the cards that it leaves fullest."""
    if ledger.blocked:
        return Unavailable(Cause.BLOCKED, ledger.blocked)
    links = links_of(ledger.node)
    outcome = _refuse_fabric(demand, ledger.node) or _choose(demand, ledger, links, costs)
    if isinstance(outcome, Refusal) or not demand.preferred:
        return outcome
    # Each preference becomes a requirement if it can be met beside the ones before it.
    unmet = []
    for closeness in demand.preferred:
        stricter = replace(demand, required=(*demand.required, closeness))
        attempt = _choose(stricter, ledger, links, costs)
        unmet.append(isinstance(attempt, Refusal))
        if isinstance(attempt, Placement):
            demand, outcome = stricter, attempt
    return replace(outcome, unmet=tuple(unmet))


def _choose(
    demand: PodDemand, ledger: Ledger, links: Links, costs: CardCosts | None
) -> Placement | Refusal:
    cards, containers = ledger.node.cards, demand.containers.items()
    alone = (_refuse_alone(name, d, ledger, links, demand.required) for name, d in containers)
    # For one container the search is as quick as the check, which then serves only to say why.
    if (len(containers) > 1 or not cards) and (refusal := next(filter(None, alone), None)):
        return refusal
    chosen = _Search(demand, ledger, links, costs).run()
    if chosen is None:
        if refusal := next(filter(None, alone), None):
            return refusal
        states = (
            Shortfall(closure(card) or Cause.TOGETHER, i, card, used)
            for i, (card, used) in enumerate(zip(cards, map(ledger.use_of, cards), strict=True))
        )
        return NotTogether(Cause.TOGETHER, demand.containers, tuple(states), demand.required)
    grant = Grant(
        GRANT_VERSION,
        {
            name: tuple(container.on(cards[index]) for index in sorted(chosen[name]))
            for name, container in demand.containers.items()
        },
        demand.borrowers,
    )
    unlinked = sum(map(links.pairs_without_nvlink, chosen.values()))
    return Placement(grant, Holding.of(grant, demand.stages), (), unlinked)


def _refuse_fabric(demand: PodDemand, node: GPUNodeSpec) -> Refusal | None:
    """On such a node the container would wait for good."""
    for wanted in demand.fabric:
        if wanted in (Fabric.RDMA, Fabric.NCCL_HCAS) and not any(nic.rdma for nic in node.nics):
            return Unavailable(Cause.NO_RDMA, f"the pod asks for {wanted}, and no NIC has RDMA")
        if wanted is Fabric.NCCL_INTERFACES and not any(nic.interfaces for nic in node.nics):
            return Unavailable(Cause.NO_NIC, f"the pod asks for {wanted}, and no NIC has a name")
    return None


def _refuse_alone(
    name: str, demand: Demand, ledger: Ledger, links: Links, required: tuple[Closeness, ...]
) -> Refusal | None:
    cards = ledger.node.cards
    if len(cards) < demand.cards:
        return CardsShort(Cause.TOO_FEW if cards else Cause.NO_CARDS, name, demand, len(cards), ())
    shortfalls = tuple(
        Shortfall(cause, index, card, ledger.use_of(card))
        for index, card in enumerate(cards)
        if (
            cause := (links.lacks(index, required) if required else None)
            or obstacle(demand, card, ledger.use_of(card), ledger.node.max_shares)
        )
    )
    if len(cards) - len(shortfalls) < demand.cards:
        found = {shortfall.cause for shortfall in shortfalls}
        nearest = next(cause for cause in Cause if cause in found)
        return CardsShort(nearest, name, demand, len(cards), shortfalls)
    if demand.cards == 1 or not (between := of_pairs(required)):
        return None
    fitting = tuple(sorted(set(range(len(cards))) - {shortfall.index for shortfall in shortfalls}))
    sizes = range(demand.cards, 0, -1)
    closest = next(found for size in sizes for found in links.sets(fitting, size, between))
    if len(closest) == demand.cards:
        return None
    return TooFarApart(Cause.APART, name, demand, between, fitting, closest, shortfalls)


class _Search:
    """Depth first, largest container first, each container's cards by links, then by policy."""

    def __init__(
        self, demand: PodDemand, ledger: Ledger, links: Links, costs: CardCosts | None
    ) -> None:
        self._demand = demand
        self._policy = demand.card_policy or demand.policy
        self._costs = costs
        self._links = links
        self._cards = ledger.node.cards
        self._used = [ledger.use_of(card) for card in self._cards]
        self._max_shares = ledger.node.max_shares
        self._order = list(demand.containers)
        if len(self._order) > 1:
            self._order.sort(key=self._size, reverse=True)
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
        required = self._demand.required
        for index, card in enumerate(self._cards):
            if required and self._links.lacks(index, required):
                continue
            staged = zip(self._stages, taken[index], strict=True)
            beside = reduce(or_, (charge for stage, charge in staged if name in stage))
            if not obstacle(demand, card, self._used[index] + beside, self._max_shares):
                before = reduce(or_, taken[index])
                wanted = Charge.of(demand.on(card))
                rank = self._rank(index, wanted, before, before | beside + wanted)
                if self._costs:
                    # The costs know nothing of the pod's other containers, so join them first.
                    rank = rank[0], not before.shares, self._costs[name][index], *rank[1:]
                ranked.append((rank, index))
        ranked.sort()
        if self._links.uniform and not required:
            return combinations([index for _, index in ranked], demand.cards)
        idle = self._idle(taken)
        if demand.cards == 1:
            opens = bool(self._costs and ranked) and ranked[0][1] in idle
            ranked.sort(key=lambda entry: self._rank_alone(entry[0], entry[1], idle, opens))
            return ((index,) for _, index in ranked)
        reused = {index for rank, index in ranked if rank[0]}
        return self._links.sets([i for _, i in ranked], demand.cards, required, idle, reused)

    def _idle(self, taken: _Taken) -> set[int]:
        return {
            index
            for index, card in enumerate(self._cards)
            if card.takes_pods
            and not card.foreign_mib
            and not any(c.shares for c in (self._used[index], *taken[index]))
        }

    def _rank_alone(
        self, rank: tuple[float, ...], index: int, idle: set[int], opens: bool
    ) -> tuple[float, ...]:
        """One card has no links of its own to gain, so it should cost later pods the fewest.

        `opens` says that an idle card is better than one in use.
        """
        if self._links.uniform:
            return rank
        cuts_nvlink, harm = self._links.harm(index, idle)
        # The model's size counts for more than a place on the PCIe tree; a few MiB do not.
        size = self._model_mib[self._cards[index].model]
        if self._policy is Policy.SPREAD:
            return *rank[:3], *((cuts_nvlink, -size, harm) if index in idle else ())
        if index not in idle:
            return rank[0], opens
        return rank[0], not opens, cuts_nvlink, size, harm

    @cached_property
    def _model_mib(self) -> dict[str, int]:
        largest_first = sorted(self._cards, key=lambda card: -card.memory_mib)
        return {card.model: card.memory_mib for card in largest_first}

    def _rank(self, index: int, wanted: Charge, before: Charge, after: Charge) -> tuple[float, ...]:
        """Lower is better. `before` and `after` are the pod's own peak on the card."""
        card, used = self._cards[index], self._used[index]
        # Room that the pod holds anyway, for a container of another stage, costs nothing.
        reused_mib = before.memory_mib + wanted.memory_mib - after.memory_mib
        reused = -reused_mib / wanted.memory_mib
        free_mib = card.bookable_mib - card.foreign_mib - used.memory_mib - after.memory_mib
        if self._policy is Policy.SPREAD:
            return reused, (used + before).fullness(card), used.shares + before.shares, -free_mib
        if self._policy is Policy.PACK:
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
        if self._demand.required:
            # Each card has neighbours of its own, so no two are alike.
            return [(index,) for index in range(len(self._cards))]
        return [
            (card.memory_mib, card.foreign_mib, *(unsuitable(d, card) is None for d in demands))
            for card in self._cards
        ]
