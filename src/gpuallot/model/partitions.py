"""The instances that can be made on a GPU that is partitioned on demand.

Each has an ID of ours, which outlasts the driver's UUID for it. A node's cards never list them all,
only a tiling: the instances that exist or are held, and in the rest of the GPU the largest that
fit. So whatever adds cards up counts no slice twice, and every possible instance overlaps a listed
card, whose health, cordon and foreign use it takes on.
"""

import re
from collections.abc import Collection, Container, Iterable, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.cards import MAX_CARDS, Card, GPUNodeSpec
from gpuallot.model.mig import instance_card, profile_name
from gpuallot.model.text import quoted
from gpuallot.model.topology import MAX_INSTANCE_SLICES, Engines, Mig, Profile, slice_mask

NEEDS_RESET: Final = "MIG mode is pending, and comes with the next reset or reboot"

_MARK: Final = re.compile(r"([0-9]{1,3})(?:-([0-9]{1,3}))?")
_ID: Final = re.compile(r"MIG-(.+)-([1-9]g\.[0-9]+gb)-([0-9]{1,2})")
# Of an A100 and its successors: compute slices, memory slices, and where those may start.
_USUAL: Final = (
    (1, 1, (0, 1, 2, 3, 4, 5, 6)),
    (1, 2, (0, 2, 4, 6)),
    (2, 2, (0, 2, 4)),
    (3, 4, (0, 4)),
    (4, 4, (0,)),
    (7, 8, (0,)),
)
# The same of the models that have four slices, and of those that have two.
_SMALLER: Final = (
    (re.compile(r"\bA30X?\b|RTX.PRO.6000"), ((1, 1, (0, 1, 2, 3)), (2, 2, (0, 2)), (4, 4, (0,)))),
    (re.compile(r"RTX.PRO.(5000|4500)"), ((1, 1, (0, 1)), (2, 2, (0,)))),
)


class Slot(NamedTuple):
    """One profile at one place."""

    profile: Profile
    start: int
    mask: int

    def id_on(self, gpu: Card) -> str:
        return instance_id(gpu.uuid, self.profile.name, self.start)


def instance_id(gpu_uuid: str, profile: str, start: int) -> str:
    """Our ID of the instance with this profile at this place, whether or not it exists."""
    return f"MIG-{gpu_uuid}-{profile}-{start}"


def parse_id(text: str) -> tuple[str, str, int] | None:
    """The GPU, profile and start in an ID of ours. None for a UUID of the driver's."""
    found = _ID.fullmatch(text)
    return (found[1], found[2], int(found[3])) if found else None


def gpus_named(uuids: Iterable[str]) -> set[str]:
    """The GPUs of those that are IDs of ours."""
    return {found[0] for found in map(parse_id, uuids) if found}


def lies_within(held: str, uuid: str, node: GPUNodeSpec) -> bool:
    """Whether the card `held` is that card, or an instance of that GPU."""
    instances = (card.uuid for card in node.instances_of(uuid))
    return held == uuid or uuid in gpus_named([held]) or held in instances


def read_marks(label: str) -> set[int]:
    """The indices of the GPUs that the Node's label marks. Raises ValueError."""
    if label == "all":
        return set(range(MAX_CARDS))
    if label in ("none", ""):
        return set()
    marks: set[int] = set()
    for part in label.split("."):
        found = _MARK.fullmatch(part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
        if not span:
            raise ValueError(
                f"the label {names.MIG_ON_DEMAND_LABEL} is {quoted(label)}, "
                "not all, none or indices like 0.2.4-7"
            )
        marks.update(span)
    return marks


def as_made(card: Card, start: int, size: int) -> Card:
    """An instance that the driver lists, under our ID."""
    assert card.mig
    mig = replace(card.mig, by_profile=True, start=start, size=size, driver_uuid=card.uuid)
    return replace(card, uuid=instance_id(mig.parent, mig.profile, start), mig=mig)


def usual_profiles(model: str, gpu_mib: int) -> tuple[Profile, ...]:
    """A model's usual profiles, for a file that gives none. Memory and engines are estimates."""
    profiles: dict[str, Profile] = {}
    shapes = next((shapes for models, shapes in _SMALLER if models.search(model)), _USUAL)
    whole = max(size for _, size, _ in shapes)
    for slices, size, starts in shapes:
        mib = max(1, gpu_mib * size // whole - gpu_mib // 160)
        name = profile_name((slices, slices), mib, gpu_mib)
        profiles.setdefault(name, Profile(name, mib, size, starts, Engines(14 * slices, slices)))
    return tuple(profiles.values())


def slots_of(gpu: Card) -> tuple[Slot, ...]:
    """Every profile of a GPU at each of its places, the largest first."""
    return _slots(gpu.profiles, gpu.model, gpu.memory_mib + gpu.reserved_mib)


@lru_cache(maxsize=64)
def _slots(profiles: tuple[Profile, ...], model: str, gpu_mib: int) -> tuple[Slot, ...]:
    ordered = sorted(profiles or usual_profiles(model, gpu_mib), key=lambda p: (-p.size, -p.slices))
    return tuple(Slot(p, start, slice_mask(start, p.size)) for p in ordered for start in p.starts)


def mask_of(cards: Iterable[Card]) -> int:
    """The memory slices of these instances of one GPU."""
    mask = 0
    for card in cards:
        mask |= card.mig.mask if card.mig else 0
    return mask


def overlap(one: Card, other: Card) -> bool:
    """Whether these are two instances that can't exist at once."""
    if not (one.mig and other.mig and one.mig.parent == other.mig.parent):
        return False
    return bool(one.mig.mask & other.mig.mask) and one.uuid != other.uuid


def stands(card: Card) -> bool:
    """Whether an instance keeps its place although no pod holds it."""
    return bool(card.foreign_mib) or not card.takes_pods


def every_card(node: GPUNodeSpec, resources: Container[str] | None = None) -> tuple[Card, ...]:
    """The node's cards, then its other possible instances, or those of some resources."""
    cards = list(node.cards)
    for gpu in node.on_demand:
        listed = node.instances_of(gpu.uuid)
        known = {card.uuid for card in listed}
        cards += (
            _card(node, gpu, slot, listed)
            for slot in slots_of(gpu)
            if (resources is None or slot.profile.resource in resources)
            and slot.id_on(gpu) not in known
        )
    return tuple(cards)


def most_tenants(node: GPUNodeSpec) -> int:
    """How many containers its cards can take. It doesn't change as instances come and go."""
    fixed = sum(not mask_of([card]) for card in node.cards)
    return fixed * node.max_shares + len(node.on_demand) * MAX_INSTANCE_SLICES


def tiled(node: GPUNodeSpec, held: Collection[str] = ()) -> GPUNodeSpec:
    """The node with the held instances among its cards, and the largest that fit around them."""
    if not node.on_demand:
        return node
    cards: list[Card] = []
    for gpu in node.gpus():
        own = [card for card in node.cards if card.gpu_uuid == gpu.uuid]
        cards += _tiles(node, gpu, own, held) if gpu.on_demand else own
    return node if tuple(cards) == node.cards else replace(node, cards=tuple(cards))


def _tiles(node: GPUNodeSpec, gpu: Card, listed: list[Card], held: Collection[str]) -> list[Card]:
    known = {card.uuid for card in listed}
    cards = [card for card in listed if card.uuid in held]
    for slot in slots_of(gpu):
        id_ = slot.id_on(gpu)
        if id_ not in known and (id_ in held or id_ in node.cordons):
            cards.append(_card(node, gpu, slot, listed))
    taken = mask_of(cards)
    cards += (c for c in listed if c.uuid not in held and (stands(c) or not mask_of([c]) & taken))
    taken = mask_of(cards)
    for slot in slots_of(gpu):
        if not slot.mask & taken:
            cards.append(_card(node, gpu, slot, listed))
            taken |= slot.mask
    return sorted(cards, key=lambda card: card.mig.start if card.mig else 0)


def _card(node: GPUNodeSpec, gpu: Card, slot: Slot, listed: Sequence[Card]) -> Card:
    profile, id_ = slot.profile, slot.id_on(gpu)
    mig = Mig(
        gpu.uuid,
        profile.name,
        by_profile=True,
        engines=profile.engines,
        start=slot.start,
        size=profile.size,
    )
    card = instance_card(gpu, id_, mig, profile.memory_mib)
    under = [c for c in (gpu, *listed) if stands(c) and (c is gpu or mask_of([c]) & slot.mask)]
    reasons = (node.cordons.get(id_), node.cordons.get(gpu.uuid), *(c.cordon for c in under))
    cordon = next((each for each in reasons if each is not None), None)
    if cordon is not None or under:
        ill = next((each for each in under if not each.healthy), card)
        card = replace(card, healthy=ill.healthy, fault=ill.fault, recovery=ill.recovery)
        card = replace(card, cordon=cordon, foreign_mib=sum(each.foreign_mib for each in under))
    return card
