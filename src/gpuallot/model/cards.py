"""Cards, and the GPUNode that lists one machine's."""

from collections import Counter
from enum import StrEnum
from typing import Annotated, Final

from msgspec import Meta, field
from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.objects import Object, Value
from gpuallot.model.text import quoted
from gpuallot.model.topology import MAX_NICS, NOWHERE, Gpu, LinkCount, Nic, Place, Topology
from gpuallot.model.topology import Natural as Natural
from gpuallot.model.topology import PciAddress as PciAddress

DEFAULT_SHARES_PER_CARD: Final = 32
MAX_CARDS: Final = 128

# A UUID ends up in comma lists and environment variables, so it can't be just any text.
Uuid = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9/._-]*\Z", max_length=95)]
SharesPerCard = Annotated[int, Meta(ge=1, le=256)]
Scaling = Annotated[float, Meta(ge=0.01, le=100)]


class Decider(StrEnum):
    """Who chooses a node's cards."""

    SCHEDULER = "scheduler"
    KUBELET = "kubelet"


class MigStrategy(StrEnum):
    NONE = "none"
    SINGLE = "single"
    MIXED = "mixed"


class Mig(Value, frozen=True):
    """Where on its GPU a MIG instance is."""

    parent: Uuid
    # As NVIDIA's tools spell it: `1g.10gb`, `1g.10gb+me`.
    profile: str
    gpu_instance: Natural = 0
    compute_instance: Natural = 0
    # Whether pods ask for it by its profile, as under the `mixed` strategy.
    by_profile: bool = False


class Sharing(Value, frozen=True):
    """Replicas of each card of one resource, on a node whose kubelet decides."""

    resource: str
    replicas: int
    # `time-slicing` or `mps`.
    strategy: str
    # Whether they are offered with `.shared` after the resource's name.
    renamed: bool = False


class Card(Value, frozen=True):
    uuid: Uuid
    model: Annotated[str, Meta(max_length=95)]
    # What tenants can use: the card's size less `reserved_mib`, which the driver keeps.
    memory_mib: Annotated[int, Meta(ge=1, le=2**31 - 1)] = field(name="memoryMiB")
    reserved_mib: Natural = field(default=0, name="reservedMiB")
    numa: Natural | None = None
    healthy: bool = True
    fault: str | None = None
    # The N of /dev/nvidiaN.
    minor: Natural | None = None
    pci_address: PciAddress | None = None
    place: Place = NOWHERE
    # NVLinks to the machine's NVSwitches, which join every card that has some.
    nvswitch_links: LinkCount = 0
    # What an unhealthy card needs, where that is known: `reset`, `reboot` or `service`.
    recovery: str | None = None
    # Held by processes that have no grant on this card.
    foreign_mib: Natural = field(default=0, name="foreignMiB")
    # Why an operator closed it. Filled in from `cordons` by `GPUNodeSpec.with_cordons`.
    cordon: str | None = None
    mig: Mig | None = None
    # Shares may add up to this times the card's memory and compute.
    memory_scaling: Scaling = 1.0
    compute_scaling: Scaling = 1.0

    @property
    def resource(self) -> str:
        """The name under which the kubelet counts it."""
        if self.mig and self.mig.by_profile:
            return names.MIG_PREFIX + self.mig.profile.replace("+", ".")
        return names.NVIDIA_GPU

    @property
    def bookable_mib(self) -> int:
        return int(self.memory_mib * self.memory_scaling)

    @property
    def bookable_compute(self) -> int:
        return round(100 * self.compute_scaling)

    @property
    def takes_pods(self) -> bool:
        return self.healthy and self.cordon is None


class NVLink(Value, frozen=True):
    cards: Annotated[tuple[Uuid, ...], Meta(min_length=2, max_length=2)]
    count: Annotated[int, Meta(ge=1)] = 1


class GPUNodeSpec(Value, frozen=True):
    cards: Annotated[tuple[Card, ...], Meta(max_length=MAX_CARDS)] = ()
    nvlinks: tuple[NVLink, ...] = ()
    driver_version: str | None = None
    shares_per_card: SharesPerCard | None = None
    # Why the node takes no new pods, while it takes none.
    closed: str | None = None
    # Resources of another GPU manager that this node's kubelet would still try to serve.
    leftovers: tuple[str, ...] = ()
    nics: Annotated[tuple[Nic, ...], Meta(max_length=MAX_NICS)] = ()
    # How its networks miss its GPUs' NICs, where the Node's annotations show that they do.
    miswired: str | None = None
    # Reasons, by card UUID. Operators write this and the agent never does, so its server-side
    # applies leave it alone.
    cordons: dict[str, str] = {}
    decider: Decider = Decider.SCHEDULER
    mig_strategy: MigStrategy = MigStrategy.NONE
    sharing: tuple[Sharing, ...] = ()

    def __post_init__(self) -> None:
        uuids = Counter(card.uuid for card in self.cards)
        for uuid, count in uuids.items():
            if count > 1:
                raise ValueError(f"card {quoted(uuid)} is listed {count} times")
        for link in self.nvlinks:
            for uuid in link.cards:
                if uuid not in uuids:
                    raise ValueError(f"nvlinks names {quoted(uuid)}, which is not in cards")
        for name, count in Counter(nic.name for nic in self.nics).items():
            if count > 1:
                raise ValueError(f"NIC {quoted(name)} is listed {count} times")

    @property
    def max_shares(self) -> int:
        return self.shares_per_card or DEFAULT_SHARES_PER_CARD

    def with_cordons(self) -> "GPUNodeSpec":
        if not self.cordons:
            return self
        cards = (replace(c, cordon=self.cordons.get(c.uuid, c.cordon)) for c in self.cards)
        return replace(self, cards=tuple(cards))

    def topology(self) -> Topology:
        """GPU N is card N."""
        gpus = tuple(
            Gpu(
                *(card.pci_address, f"GPU{index}", card.numa, card.place, card.nvswitch_links),
                *(card.uuid, card.model, card.memory_mib),
                fault=None if card.healthy else card.fault or "unhealthy",
            )
            for index, card in enumerate(self.cards)
        )
        positions = {card.uuid: index for index, card in enumerate(self.cards)}
        nvlinks: dict[tuple[int, int], int] = {}
        for link in self.nvlinks:
            low, high = sorted(positions[uuid] for uuid in link.cards)
            # A link that is listed from both of its ends is still one.
            if low != high:
                nvlinks[low, high] = max(link.count, nvlinks.get((low, high), 0))
        return Topology(gpus, self.nics, nvlinks)


class GPUNodeStatus(Value, frozen=True, omit_defaults=False):
    """Counts for `kubectl get`, whose columns can't count."""

    cards: int = 0
    healthy: int = 0
    cordoned: int = 0

    @classmethod
    def of(cls, spec: GPUNodeSpec) -> "GPUNodeStatus":
        cards = spec.with_cordons().cards
        cordoned = sum(card.cordon is not None for card in cards)
        return cls(len(cards), sum(card.healthy for card in cards), cordoned)


class GPUNode(Object, frozen=True):
    spec: GPUNodeSpec = GPUNodeSpec()
    status: GPUNodeStatus = GPUNodeStatus()
