"""Choose a pod's cards on one node: all of its containers, or none."""

from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from gpuallot.injector import NotAllowedError, borrow, cards_named
from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.demand import Closeness, Demand, Fabric, PodDemand
from gpuallot.model.grant import GRANT_VERSION, Grant
from gpuallot.model.ledger import Holding, Ledger
from gpuallot.model.objects import Value
from gpuallot.placement.fitting import closure, obstacle
from gpuallot.placement.links import Links, links_of, of_pairs
from gpuallot.placement.partitions import Space, in_listed_cards, resources_of, widened
from gpuallot.placement.refusal import (
    CardsShort,
    Cause,
    NotTogether,
    Refusal,
    Shortfall,
    TooFarApart,
    Unavailable,
)
from gpuallot.placement.search import CardCosts, Search


class Placement(Value, frozen=True):
    """A pod's cards on one node."""

    grant: Grant
    holding: Holding
    # For each closeness that the pod prefers, whether it goes without.
    unmet: tuple[bool, ...] = ()
    pairs_without_nvlink: int = 0
    # What its instances rule out on GPUs that are partitioned on demand.
    loss: int = 0


def choose_cards(
    demand: PodDemand, ledger: Ledger, costs: CardCosts | None = None
) -> Placement | Refusal:
    """With no `costs`, the `fit` policy takes the cards that it leaves fullest."""
    if ledger.blocked:
        return Unavailable(Cause.BLOCKED, ledger.blocked)
    if not ledger.node.on_demand:
        return _lending(demand, ledger, costs, None)
    wide = widened(ledger, resources_of(demand))
    outcome = _lending(demand, wide, costs, Space(ledger))
    return in_listed_cards(outcome, wide, ledger) if isinstance(outcome, Refusal) else outcome


def _lending(
    demand: PodDemand, ledger: Ledger, costs: CardCosts | None, space: Space | None
) -> Placement | Refusal:
    """With cards that don't suit its injector annotations, a pod would hold them and never run."""
    outcome, cards = _preferring(demand, ledger, costs, space), ledger.node.cards
    if isinstance(outcome, Refusal):
        return outcome
    refusal = _refuse_loans(demand, outcome.grant, cards)
    if refusal is None:
        return outcome
    named = cards_named(chain(*demand.named_cards.values()), cards)
    if not named:
        return refusal
    others = tuple(card.uuid for card in cards if card.uuid not in named)
    outcome = _preferring(avoiding(demand, others), ledger, costs, space)
    if isinstance(outcome, Refusal):
        words = f"of the cards that its injector annotations name, {outcome}"
        return Unavailable(outcome.cause, words)
    return _refuse_loans(demand, outcome.grant, cards) or outcome


def avoiding(demand: PodDemand, uuids: tuple[str, ...]) -> PodDemand:
    """The demand, with these cards ruled out for all of its containers."""

    def narrowed(wanted: Demand) -> Demand:
        before = wanted.constraints
        return replace(wanted, constraints=replace(before, not_uuids=before.not_uuids + uuids))

    return replace(demand, containers={n: narrowed(d) for n, d in demand.containers.items()})


def _refuse_loans(demand: PodDemand, grant: Grant, cards: tuple[Card, ...]) -> Refusal | None:
    try:
        for container, wishes in demand.named_cards.items():
            borrow(container, wishes, grant, demand.stages, cards)
    except NotAllowedError as error:
        return Unavailable(Cause.INJECTOR, f"with the cards that it would get, {error}")
    return None


def _preferring(
    demand: PodDemand, ledger: Ledger, costs: CardCosts | None, space: Space | None
) -> Placement | Refusal:
    links = links_of(ledger.node)
    outcome = _refuse_fabric(demand, ledger.node) or _choose(demand, ledger, links, costs, space)
    if isinstance(outcome, Refusal) or not demand.preferred:
        return outcome
    # Each preference becomes a requirement if it can be met beside the ones before it.
    unmet = []
    for closeness in demand.preferred:
        stricter = replace(demand, required=(*demand.required, closeness))
        attempt = _choose(stricter, ledger, links, costs, space)
        unmet.append(isinstance(attempt, Refusal))
        if isinstance(attempt, Placement):
            demand, outcome = stricter, attempt
    return replace(outcome, unmet=tuple(unmet))


def _choose(
    demand: PodDemand, ledger: Ledger, links: Links, costs: CardCosts | None, space: Space | None
) -> Placement | Refusal:
    cards, containers = ledger.node.cards, demand.containers.items()
    alone = (_refuse_alone(name, d, ledger, links, demand.required) for name, d in containers)
    # For one container the search is as quick as the check, which then serves only to say why.
    refusal = next(filter(None, alone), None) if len(containers) > 1 or not cards else None
    if refusal:
        return refusal
    chosen = Search(demand, ledger, links, costs, space).run()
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
    loss = space.loss(cards[index] for each in chosen.values() for index in each) if space else 0
    return Placement(grant, Holding.of(grant, demand.stages), (), unlinked, loss)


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
    shortfalls = tuple(_shortfalls(demand, ledger, links, required))
    if len(cards) - len(shortfalls) < demand.cards:
        found = {shortfall.cause for shortfall in shortfalls}
        nearest = next(cause for cause in Cause if cause in found)
        return CardsShort(nearest, name, demand, len(cards), shortfalls)
    between = of_pairs(required)
    if demand.cards == 1 or not between:
        return None
    fitting = tuple(sorted(set(range(len(cards))) - {shortfall.index for shortfall in shortfalls}))
    sizes = range(demand.cards, 0, -1)
    closest = next(found for size in sizes for found in links.sets(fitting, size, between))
    if len(closest) == demand.cards:
        return None
    return TooFarApart(Cause.APART, name, demand, between, fitting, closest, shortfalls)


def _shortfalls(
    demand: Demand, ledger: Ledger, links: Links, required: tuple[Closeness, ...]
) -> Iterator[Shortfall]:
    for index, card in enumerate(ledger.node.cards):
        used = ledger.use_of(card)
        lack = links.lacks(index, required) if required else None
        if cause := lack or obstacle(demand, card, used, ledger.node.max_shares):
            yield Shortfall(cause, index, card, used)
