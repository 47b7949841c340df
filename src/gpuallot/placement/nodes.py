"""Try a pod on nodes one by one. Exact, and the measure of the arrays that do it in bulk."""

from collections.abc import Mapping, Sequence
from typing import Final

import msgspec

from gpuallot.model.cards import Decider
from gpuallot.model.demand import PodDemand, Policy
from gpuallot.model.ledger import Ledger
from gpuallot.model.objects import Value
from gpuallot.placement.cards import Placement, choose_cards
from gpuallot.placement.kubelet import left_to_kubelet
from gpuallot.placement.quota import Allowance, over_quota
from gpuallot.placement.refusal import Cause, Refusal, Unavailable
from gpuallot.placement.search import CardCosts

_REMEMBERED_DEMANDS: Final = 64
NO_GPU_NODE: Final = Unavailable(Cause.NO_CARDS, "it has no GPUNode")


class Offer(Value, frozen=True):
    """The cards that one node would give a pod."""

    node: str
    placement: Placement
    # Lower is better; equal costs are a true tie.
    cost: tuple[float, ...]
    # Then `placement` is only a forecast, and the pod is bound with no grant.
    by_kubelet: bool = False


class Decision(Value, frozen=True):
    """The nodes that take a pod, best first, and why the others don't."""

    offers: list[Offer]
    refusals: dict[str, Refusal]


class Memo:
    """Each node's last answer to the demands asked lately, good while its ledger is the same.

    A placement changes one node, so the next pod of that shape costs one search, not a thousand.
    """

    def __init__(self) -> None:
        self._by_demand: dict[bytes, dict[str, tuple[Ledger, Offer | Refusal]]] = {}

    def of(self, demand: PodDemand) -> dict[str, tuple[Ledger, Offer | Refusal]]:
        key = msgspec.msgpack.encode(demand)
        self._by_demand[key] = answers = self._by_demand.pop(key, {})
        if len(self._by_demand) > _REMEMBERED_DEMANDS:
            del self._by_demand[next(iter(self._by_demand))]
        return answers


def decide(
    demand: PodDemand,
    ledgers: Mapping[str, Ledger | None],
    allowed: Sequence[Allowance] = (),
    memo: Memo | None = None,
) -> Decision:
    """Offers come best first, by cards alone. A node whose ledger is None has no GPUNode."""
    answers = memo.of(demand) if memo else {}
    offers = []
    refusals: dict[str, Refusal] = {}
    for node, ledger in ledgers.items():
        if ledger is None:
            refusals[node] = NO_GPU_NODE
            continue
        if node not in answers or answers[node][0] is not ledger:
            answers[node] = ledger, try_node(demand, node, ledger)
        answer = answers[node][1]
        if isinstance(answer, Refusal):
            refusals[node] = answer
        elif excess := over_quota(answer.placement.holding, allowed, ledger.node):
            refusals[node] = excess
        else:
            offers.append(answer)
    return Decision(sorted(offers, key=lambda offer: (offer.cost, offer.node)), refusals)


def try_node(
    demand: PodDemand, node: str, ledger: Ledger, costs: CardCosts | None = None
) -> Offer | Refusal:
    if ledger.node.closed:
        return Unavailable(Cause.CLOSED, f"it is closed to GPU pods: {ledger.node.closed}")
    if leftovers := demand.resources.intersection(ledger.node.leftovers):
        return Unavailable(
            Cause.LEFTOVER,
            f"its kubelet still knows {min(leftovers)} from a device plugin that has stopped, "
            "and for five minutes would fail the pod",
        )
    by_kubelet = ledger.node.decider is Decider.KUBELET
    outcome = left_to_kubelet(demand, ledger) if by_kubelet else choose_cards(demand, ledger, costs)
    if isinstance(outcome, Refusal):
        return outcome
    return Offer(node, outcome, _cost(demand.policy, ledger, outcome), by_kubelet)


def coarse_loss(policy: Policy, placement: Placement) -> int:
    """Under 64. Nodes are compared by the largest instances that the pod would rule out."""
    return 0 if policy is Policy.SPREAD else placement.loss.bit_length()


def _cost(policy: Policy, ledger: Ledger, placement: Placement) -> tuple[float, ...]:
    charges = placement.holding.charges
    cards = [card for card in ledger.node.cards if card.takes_pods]
    chosen = [card for card in cards if card.uuid in charges]
    used_cards = sum(ledger.use_of(card).fullness(card) for card in cards)
    node_fullness, free_cards = used_cards / len(cards), len(cards) - used_cards
    left_on_chosen = sum(
        1 - (ledger.use_of(card) + charges[card.uuid]).fullness(card) for card in chosen
    )
    if policy is Policy.SPREAD:
        cost = node_fullness, -free_cards, -left_on_chosen
    elif policy is Policy.PACK:
        cost = -node_fullness, left_on_chosen, free_cards
    else:
        cost = left_on_chosen, free_cards, sum(card.memory_mib for card in chosen)
    # Sums of the same fractions in another order must still tie.
    rounded = (round(part, 9) for part in cost)
    return (
        *placement.unmet,
        placement.pairs_without_nvlink,
        coarse_loss(policy, placement),
        *rounded,
    )
