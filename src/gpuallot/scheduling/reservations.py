"""Room that the cache counts as taken before the API server shows it."""

import math
from enum import Enum, auto
from typing import Final, NamedTuple

from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.claims import ResourceClaim
from gpuallot.model.ledger import Ledger
from gpuallot.model.pod import Pod
from gpuallot.placement.fitting import no_room
from gpuallot.placement.nodes import Offer

# The `until` of a reservation that is part of a job's plan, which ends all of them together.
WITH_ITS_JOB: Final = math.inf


class State(Enum):
    """How far a pod with a reservation has come."""

    # The filter has chosen its cards, and the scheduler is about to bind it.
    HELD = auto()
    # It waits for its victims to go.
    NOMINATED = auto()
    # Its Binding or grant has been sent, and the watch has yet to show that.
    BINDING = auto()


class Reservation(NamedTuple):
    """A pod's cards and quota, from their choice until the watch shows the pod with them."""

    pod: Pod
    offer: Offer
    state: State
    # When it lapses. For BINDING: from this time on, no write for it can still be on its way.
    until: float
    # The node as it was when the cards were chosen.
    spec: GPUNodeSpec | None

    @property
    def node(self) -> str:
        return self.offer.node

    @property
    def is_planned(self) -> bool:
        """Whether it is part of a job's plan, so that nothing else may end or displace it."""
        return self.until == WITH_ITS_JOB

    def still_fits(self, ledger: Ledger) -> bool:
        """Whether its cards are as good as they were. `ledger` counts the reservation itself."""
        if ledger.blocked or ledger.node is not self.spec:
            return False
        # Pods that came by another way didn't heed it.
        charges, most = self.offer.placement.holding.charges, ledger.node.max_shares
        for card in ledger.node.cards:
            wanted = charges.get(card.uuid)
            if wanted and no_room(wanted, ledger.use_of(card) - wanted, card, most):
                return False
        return True


class Expected(NamedTuple):
    """A claim whose allocation we have let another scheduler write, until the watch shows it."""

    # With the version that the write replaces.
    claim: ResourceClaim
    # From this time on, the write can't still be on its way.
    settled_at: float
