"""A node's cards minus its grants. Always derived, never stored."""

from collections.abc import Iterable
from typing import Final, Self

from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.grant import Grant, GrantedCard, UnreadableGrantError, read_grant
from gpuallot.model.objects import Value
from gpuallot.model.partitions import tiled
from gpuallot.model.pod import Pod, Stages


class Charge(Value, frozen=True, order=True):
    """What is taken of one card. A whole card counts as one of `shares`."""

    memory_mib: int = 0
    compute: int = 0
    shares: int = 0
    whole: bool = False

    @classmethod
    def of(cls, granted: GrantedCard) -> Self:
        return cls(granted.memory_mib, granted.compute, 1, granted.whole)

    def __add__(self, other: "Charge") -> "Charge":
        return Charge(
            self.memory_mib + other.memory_mib,
            self.compute + other.compute,
            self.shares + other.shares,
            self.whole or other.whole,
        )

    def __sub__(self, other: "Charge") -> "Charge":
        """A card that was granted whole is no longer, once its last tenant is taken off."""
        return Charge(
            self.memory_mib - other.memory_mib,
            self.compute - other.compute,
            self.shares - other.shares,
            self.whole and self.shares > other.shares,
        )

    def __or__(self, other: "Charge") -> "Charge":
        """The peak of two charges that are never held at the same time."""
        return Charge(
            max(self.memory_mib, other.memory_mib),
            max(self.compute, other.compute),
            max(self.shares, other.shares),
            self.whole or other.whole,
        )

    def fullness(self, card: Card) -> float:
        """How full the card is, from 0 to 1, by whichever of memory and compute is scarcer."""
        if self.whole:
            return 1.0
        memory = self.memory_mib / card.memory_mib / card.memory_scaling
        return min(1.0, max(memory, self.compute / 100 / card.compute_scaling))


NOTHING: Final = Charge()


class Holding(Value, frozen=True):
    """What one pod holds, by card UUID; or why that can't be known."""

    charges: dict[str, Charge] = {}
    unknown: str | None = None
    # All of it is background shares.
    background: bool = False

    @classmethod
    def of(cls, grant: Grant, stages: Stages) -> Self:
        """What a grant holds. Each card is charged the pod's peak over its stages."""
        # A container that no stage names is charged throughout: too much beats too little.
        strays = grant.containers.keys() - {name for stage in stages for name in stage}
        peak: dict[str, Charge] = {}
        for stage in stages or ((),):
            together: dict[str, Charge] = {}
            for name in (*stage, *strays):
                for granted in grant.containers.get(name, ()):
                    before = together.get(granted.uuid, NOTHING)
                    together[granted.uuid] = before + Charge.of(granted)
            for uuid, charge in together.items():
                peak[uuid] = peak.get(uuid, NOTHING) | charge
        return cls(peak, background=grant.is_background)

    @classmethod
    def of_pod(cls, pod: Pod) -> Self | None:
        """What the pod's grant annotation holds, or None where it has none."""
        if pod.grant_text is None:
            return None
        try:
            return cls.of(read_grant(pod.grant_text), pod.stages())
        except UnreadableGrantError as error:
            return cls(unknown=f"pod {pod.full_name} may hold any card: {error}")

    def total(self) -> Charge:
        """The sum over all of its cards."""
        return sum(self.charges.values(), NOTHING)


class Ledger(Value, frozen=True):
    """One node's cards, and what is taken of each, by UUID."""

    node: GPUNodeSpec
    used: dict[str, Charge] = {}
    # Set while some holding is unknown: then no card can be called free.
    blocked: str | None = None

    @classmethod
    def of(cls, node: GPUNodeSpec, holdings: Iterable[Holding]) -> "Ledger":
        """The ledger of a node, with its cordons, on which these holdings stand."""
        return cls(node.with_cordons()).plus(*holdings)

    def plus(self, *holdings: Holding) -> "Ledger":
        """A new ledger that has these holdings too."""
        used, blocked = dict(self.used), self.blocked
        for holding in holdings:
            blocked = blocked or holding.unknown
            for uuid, charge in holding.charges.items():
                used[uuid] = used.get(uuid, NOTHING) + charge
        return Ledger(tiled(self.node, used), used, blocked)

    def use_of(self, card: Card) -> Charge:
        return self.used.get(card.uuid, NOTHING)
