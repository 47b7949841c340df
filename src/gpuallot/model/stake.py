"""What a pod is charged for on its node: its part of each card, and its containers' sizes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.grant import Grant, GrantedCard
from gpuallot.model.ledger import Charge, Holding
from gpuallot.model.objects import Value
from gpuallot.model.partitions import every_card
from gpuallot.model.pod import Stages
from gpuallot.model.tally import ContainerTally
from gpuallot.model.usage import CARD, usage_of


class CardStake(Value, frozen=True):
    """A pod's hold on one card. Amounts are millionths of the GPU."""

    model: str
    # The card itself, which is less than the GPU where it is a MIG instance.
    size: int
    held: int


class Stake(Value, frozen=True):
    """All that a pod holds."""

    # By UUID.
    cards: dict[str, CardStake] = {}
    # With nothing counted yet.
    containers: dict[str, ContainerTally] = {}
    # For each borrower, and then by card UUID: the container whose limits it shares there.
    lenders: dict[str, dict[str, str]] = {}
    # By container: the millionths of a card that it holds, if it is of the pod's steady state.
    steady: dict[str, int] = {}
    # Whether every part is a background share.
    background: bool = False


class Source(NamedTuple):
    """A pod's grant, or a claim that it names."""

    holding: Holding
    # By the pod's containers.
    grant: Grant
    # How many pods have it, and so divide its cost.
    pods: int = 1


def stake_of(sources: Sequence[Source], stages: Stages, node: GPUNodeSpec) -> Stake:
    """Cards that the node doesn't list are left out."""
    listed = {card.uuid: card for card in every_card(node)}
    cards: dict[str, CardStake] = {}
    parts: dict[str, list[GrantedCard]] = {}
    steady: dict[str, int] = {}
    lenders: dict[str, dict[str, str]] = {}
    for holding, grant, pods in sources:
        for uuid in holding.charges.keys() & listed.keys():
            model, size = _counted(listed[uuid], Charge(whole=True, shares=1), node)
            held = _held(listed[uuid], holding.charges[uuid], node) // pods
            held += cards[uuid].held if uuid in cards else 0
            cards[uuid] = CardStake(model, size, min(size, held))
        for name, granted in grant.containers.items():
            for part in (part for part in granted if part.uuid in cards):
                parts.setdefault(name, []).append(part)
                if not stages or name in stages[-1]:
                    held = _held(listed[part.uuid], Charge.of(part), node) // pods
                    steady[name] = steady.get(name, 0) + held
        for borrower, names in grant.borrowers.items():
            lenders[borrower] = {p.uuid: n for n in names for p in grant.containers.get(n, ())}
    containers = {name: _sized(own, listed) for name, own in parts.items()}
    steady = _within(steady, sum(card.held for card in cards.values()))
    background = all(source.grant.is_background for source in sources)
    return Stake(cards, containers, lenders, steady, background)


def _counted(card: Card, charge: Charge, node: GPUNodeSpec) -> tuple[str, int]:
    by_model = usage_of(Holding({card.uuid: charge}), node).by_model
    return next(iter(by_model.items()), (card.model, 0))


def _held(card: Card, charge: Charge, node: GPUNodeSpec) -> int:
    """As queues count it, except that the replicas of a time-sliced card divide it."""
    _, amount = _counted(card, charge, node)
    replicas = next((each.replicas for each in node.sharing if each.resource == card.resource), 1)
    part = min(CARD, CARD * charge.shares // replicas) if charge.whole else CARD
    return amount * part // CARD


def _sized(parts: Sequence[GrantedCard], listed: Mapping[str, Card]) -> ContainerTally:
    largest = max(parts, key=lambda part: part.memory_mib)
    card = listed[largest.uuid]
    return ContainerTally(
        cards=len({part.uuid for part in parts}),
        model=card.model,
        card_mib=card.memory_mib,
        granted_mib=largest.memory_mib,
        granted_compute=largest.compute,
        whole=largest.whole,
    )


def _within(amounts: dict[str, int], most: int) -> dict[str, int]:
    """Containers that have one claim, or one card, must not add up to more than their pod."""
    total = sum(amounts.values())
    return amounts if total <= most else {k: v * most // total for k, v in amounts.items()}
