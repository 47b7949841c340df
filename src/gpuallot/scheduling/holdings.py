"""A pod and a node as the cache keeps them: parsed once, and summed when asked."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuallot.dialects.claims import is_background
from gpuallot.model import names
from gpuallot.model.cards import Decider, GPUNodeSpec
from gpuallot.model.claims import has_own_claims
from gpuallot.model.demand import PodDemand
from gpuallot.model.ledger import Holding, Ledger
from gpuallot.model.objects import Value
from gpuallot.model.pod import Pod
from gpuallot.placement.cards import Placement, choose_cards
from gpuallot.placement.hosts import NO_HOST, Host


class PodInfo(Value, frozen=True):
    """A pod, what it asks for and what it holds. A user's claim counts as a pod of its own."""

    pod: Pod
    # Empty while it waits for one.
    node: str
    # None until it has cards.
    holding: Holding | None
    # Its CPU and RAM.
    host: Host = NO_HOST
    # Not read for a pod that already has its grant: a restart meets 100,000 of those.
    demand: PodDemand | None = None

    @property
    def is_background(self) -> bool:
        """Whether it holds, or asks for, background shares alone."""
        if names.BACKGROUND in self.pod.metadata.annotations and has_own_claims(self.pod):
            return is_background(self.pod)
        if self.holding:
            return self.holding.background
        return self.demand is not None and self.demand.is_background


@dataclass(slots=True)
class NodeInfo:
    """One node's cards and all who hold them, whether bound or only reserved."""

    # None where it has no GPUNode.
    spec: GPUNodeSpec | None = None
    # Whether its agent renews its Lease.
    alive: bool = False
    # Both by UID.
    pods: dict[str, PodInfo] = field(default_factory=dict)
    claims: dict[str, Holding] = field(default_factory=dict)
    _ledger: Ledger | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.spec or self.alive or self.pods or self.claims)

    def copy(self) -> "NodeInfo":
        return NodeInfo(self.spec, self.alive, dict(self.pods), dict(self.claims), self._ledger)

    def forget_ledger(self) -> None:
        """Call this after any change to who holds what."""
        self._ledger = None

    def ledger(self) -> Ledger | None:
        """What is taken of each card. It is the same object until something changes."""
        if self._ledger is None and self.spec:
            self._ledger = self._sum(self.spec)
        return self._ledger

    def _sum(self, spec: GPUNodeSpec) -> Ledger:
        if not self.alive:
            spec = replace(spec, closed=spec.closed or "its agent has stopped renewing its Lease")
        pods = self.pods.values()
        held = [info.holding for info in pods if info.holding]
        ledger = Ledger(spec).plus(*held, *self.claims.values())
        # The node itself is about to place these, so keep their room.
        for info in pods:
            if info.holding or not info.demand:
                continue
            if info.pod.is_mirror or spec.decider is Decider.KUBELET:
                placed = choose_cards(info.demand, ledger)
                if isinstance(placed, Placement):
                    ledger = ledger.plus(placed.holding)
        return ledger
