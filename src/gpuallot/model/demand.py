"""What containers ask for, in one form whatever the dialect."""

import re
from enum import StrEnum

from gpuallot.model import names
from gpuallot.model.cards import Card
from gpuallot.model.grant import GrantedCard
from gpuallot.model.injection import Wish
from gpuallot.model.objects import Value
from gpuallot.model.pod import Stages
from gpuallot.model.text import counted


class Policy(StrEnum):
    FIT = "fit"
    PACK = "pack"
    SPREAD = "spread"


class Closeness(StrEnum):
    """How close the cards of one container are to each other, or to a NIC."""

    NVLINK = "nvlink"
    SWITCH = "switch"
    NUMA = "numa"
    NIC = "nic"
    RDMA = "rdma"


class Fabric(StrEnum):
    """What a container may be given for the NICs nearest to its cards."""

    NCCL_TOPOLOGY = "nccl-topology"
    NCCL_INTERFACES = "nccl-interfaces"
    NCCL_HCAS = "nccl-hcas"
    RDMA = "rdma"


def words(text: str) -> str:
    """Lower-case words between single spaces, so that `in` matches whole words only."""
    return " " + " ".join(re.findall(r"[^\W_]+", text.lower())) + " "


class Constraints(Value, frozen=True):
    """Which cards will do. An empty list constrains nothing."""

    models: tuple[str, ...] = ()
    model_parts: tuple[str, ...] = ()
    not_model_parts: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    not_uuids: tuple[str, ...] = ()
    # Only cards that are offered under this name will do.
    resource: str = names.NVIDIA_GPU

    def allows_model(self, model: str) -> bool:
        """Whether a card of this model will do."""
        if self.models and not any(words(wanted) in words(model) for wanted in self.models):
            return False
        # HAMi's and Volcano's name for a card. Later releases don't repeat the vendor's, and any
        # part of their name is a part of this one too.
        branded = f"NVIDIA-{model}".lower()
        if self.model_parts and not any(part.lower() in branded for part in self.model_parts):
            return False
        return not any(part.lower() in branded for part in self.not_model_parts)

    def allows_uuid(self, card: Card) -> bool:
        """Whether the lists of UUIDs allow this card.

        HAMi knows a MIG instance by the UUID of its GPU, and `nvidia-smi` by its own.
        """
        if not (self.uuids or self.not_uuids):
            return True
        known_as = {card.uuid, card.driver_uuid, card.gpu_uuid}
        wanted = not self.uuids or not known_as.isdisjoint(self.uuids)
        return wanted and known_as.isdisjoint(self.not_uuids)


class Demand(Value, frozen=True):
    """One container's demand. Amounts are for each of its distinct cards.

    A share has either `memory_mib` or `memory_percent`. Compute 0 is neither reserved nor capped.
    """

    cards: int = 1
    whole: bool = False
    memory_mib: int = 0
    memory_percent: float = 0
    compute: int = 0
    # Two rules of HAMi's: keep off a card that has any tenant, or one with no compute left.
    needs_idle_card: bool = False
    needs_spare_compute: bool = False
    constraints: Constraints = Constraints()
    # A share that computes only while the card's other shares don't. Its compute is 0, and any cap
    # on it is among the pod's `bursts`.
    background: bool = False

    def on(self, card: Card) -> GrantedCard:
        """What this demand comes to on one card."""
        if self.whole:
            return GrantedCard(card.uuid, card.memory_mib, 100, whole=True)
        memory_mib = self.memory_mib or max(1, int(card.memory_mib * self.memory_percent // 100))
        return GrantedCard(card.uuid, memory_mib, self.compute, background=self.background)

    def __str__(self) -> str:
        if self.whole:
            return counted(self.cards, "whole card")
        memory = f"{self.memory_mib} MiB" if self.memory_mib else f"{self.memory_percent:g}% memory"
        compute = f" and {self.compute}% compute" if self.compute else ""
        cards = "1 card" if self.cards == 1 else f"each of {self.cards} cards"
        background = " in the background" if self.background else ""
        return f"{memory}{compute} on {cards}{background}"


class PodDemand(Value, frozen=True):
    """The demands of one pod, which is placed whole or not at all."""

    containers: dict[str, Demand]
    stages: Stages
    policy: Policy = Policy.FIT
    # The GPU resource names that the pod spells, in any dialect.
    resources: frozenset[str] = frozenset()
    # For each container that may use idle time beyond its share: the percent it may rise to.
    bursts: dict[str, int] = {}
    required: tuple[Closeness, ...] = ()
    # The first matters most.
    preferred: tuple[Closeness, ...] = ()
    fabric: tuple[Fabric, ...] = ()
    # For each container with an injector annotation: those whose cards it may borrow.
    borrowers: dict[str, tuple[str, ...]] = {}
    # For the cards within a node, where that differs from `policy`.
    card_policy: Policy | None = None
    # For each container whose injector annotations name cards: those names.
    named_cards: dict[str, tuple[Wish, ...]] = {}

    @property
    def is_background(self) -> bool:
        """Whether every container's demand is a background share."""
        return bool(self.containers) and all(each.background for each in self.containers.values())
