"""Cards as queues count them: in whole millionths, so that sums are exact."""

from collections.abc import Mapping, Sequence
from typing import Final

from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.demand import PodDemand
from gpuallot.model.ledger import Charge, Holding
from gpuallot.model.mig import memory_slices
from gpuallot.model.objects import Value
from gpuallot.model.partitions import every_card, slots_of

# One whole card. It is fine enough that a share of 1 MiB counts.
CARD: Final = 1_000_000
_MOST_SLICES: Final = 7


class Usage(Value, frozen=True):
    """An amount of cards, in millionths."""

    total: int = 0
    # By the GPU's model, with no zeros. Cards of an unknown model are only in `total`.
    by_model: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self.total)

    def __add__(self, other: "Usage") -> "Usage":
        return self._plus(other, 1)

    def __sub__(self, other: "Usage") -> "Usage":
        return self._plus(other, -1)

    def __mul__(self, count: int) -> "Usage":
        return NO_USAGE._plus(self, count)

    def _plus(self, other: "Usage", times: int) -> "Usage":
        by_model = dict(self.by_model)
        for model, amount in other.by_model.items():
            by_model[model] = by_model.get(model, 0) + times * amount
            if not by_model[model]:
                del by_model[model]
        return Usage(self.total + times * other.total, by_model)


NO_USAGE: Final = Usage()


def millionths(cards: float) -> int:
    """A number of cards as a manifest has it, as an exact amount."""
    return round(cards * CARD)


def in_cards(amount: float) -> float:
    """An amount as a number of cards for people, to three places."""
    return round(amount / CARD, 3)


def cards_text(amount: float, places: int = 3) -> str:
    """An amount in words, as in `1 card` or `2.5 cards`."""
    number = f"{amount / CARD:.{places}f}".rstrip("0").rstrip(".")
    return f"{number} card{'' if number == '1' else 's'}"


def usage_of(holding: Holding, node: GPUNodeSpec | None) -> Usage:
    """What the holding counts as on that node.

    Parts are rounded down, so that three thirds fit in one card.
    """
    charges, by_model = dict(holding.charges), dict[str, int]()
    if node:
        for card in every_card(node) if node.on_demand else node.cards:
            charge = charges.pop(card.uuid, None)
            if charge is None:
                continue
            model, size = _size(card, node)
            if amount := size * part_of(card, charge) // CARD:
                by_model[model] = by_model.get(model, 0) + amount
    # Of a card that is no longer listed, only the grant's own words are known.
    unlisted = sum(min(charge.compute, 100) * CARD // 100 for charge in charges.values())
    return Usage(sum(by_model.values()) + unlisted, by_model)


def part_of(card: Card, charge: Charge) -> int:
    """The larger of the charge's memory and compute parts of the card, in millionths."""
    if charge.whole:
        return CARD
    memory = CARD * charge.memory_mib // max(card.bookable_mib, 1)
    return min(CARD, max(memory, CARD * charge.compute // card.bookable_compute))


def usage_range(demand: PodDemand, kinds: Mapping[str, Sequence[Card]]) -> tuple[Usage, Usage]:
    """The least and the most that the pod could count as, in all and of each model.

    `kinds` has, for each container, the cards that could suit it.
    """
    least, most, models = {}, 0, set[str]()
    for name, wanted in demand.containers.items():
        parts = [(card, part_of(card, Charge.of(wanted.on(card)))) for card in kinds[name]]
        smallest = (
            part * (CARD * card.mig.slices[0] // _MOST_SLICES) // CARD if card.mig else part
            for card, part in parts
        )
        least[name] = wanted.cards * min(smallest, default=0)
        # One more, since containers that share a card are rounded down together.
        most += wanted.cards * max((min(part + 1, CARD) for _, part in parts), default=0)
        models.update(card.model.partition(" MIG ")[0] for card in kinds[name])
    # On one card, one container's memory and another's compute don't add up.
    adds_up = all(wanted.whole for wanted in demand.containers.values())
    stages = ([least.get(name, 0) for name in stage] for stage in demand.stages)
    peak = max((sum(each) if adds_up else max(each, default=0) for each in stages), default=0)
    certain = dict.fromkeys(models, peak) if peak and len(models) == 1 else {}
    return Usage(peak, certain), Usage(most, dict.fromkeys(models, most))


def capacity_of(node: GPUNodeSpec) -> Usage:
    """The node's GPUs, whether or not they are healthy or partitioned."""
    return sum((Usage(CARD, {gpu.model: CARD}) for gpu in node.gpus()), NO_USAGE)


def _size(card: Card, node: GPUNodeSpec) -> tuple[str, int]:
    """The model of the card's GPU, and how much of that GPU the card is."""
    if not card.mig:
        return card.model, CARD
    gpu = next(gpu for gpu in node.gpus() if gpu.uuid == card.gpu_uuid)
    own, of_instance = card.mig.slices
    compute = CARD * own // max(slot.profile.slices for slot in slots_of(gpu))
    eighths = memory_slices(card.memory_mib + card.reserved_mib, gpu.memory_mib + gpu.reserved_mib)
    model = card.model.partition(" MIG ")[0]
    return model, min(CARD, max(compute, CARD * eighths * own // (8 * of_instance)))
