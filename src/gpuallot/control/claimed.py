"""Users' own claims in the book. Each is one holding, however many pods share it."""

from collections import defaultdict
from collections.abc import Iterable

from gpuallot.control.accounts import Accounts
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.claims import ResourceClaim, claim_holding
from gpuallot.model.ledger import Holding, Ledger
from gpuallot.model.pod import Pod
from gpuallot.placement.fitting import no_room
from gpuallot.placement.refusal import Refusal, Shortfall, Unavailable


class Claimed:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._by_node: defaultdict[str, dict[str, ResourceClaim]] = defaultdict(dict)
        self._holdings: dict[str, Holding] = {}

    def get(self, claim: ResourceClaim) -> Holding | None:
        """What it is counted with; None unless it is counted with these very devices."""
        known = self._by_node.get(claim.node, {}).get(claim.uid)
        same = known and known.status.allocation.devices == claim.status.allocation.devices
        return self._holdings.get(claim.uid) if same else None

    def on(self, node: str) -> Iterable[tuple[ResourceClaim, Holding]]:
        claims = self._by_node.get(node, {}).items()
        return [(claim, self._holdings[uid]) for uid, claim in claims if uid in self._holdings]

    def add(self, claim: ResourceClaim, spec: GPUNodeSpec | None) -> None:
        self._by_node[claim.node][claim.uid] = claim
        if spec:
            self._holdings[claim.uid] = holding = claim_holding(claim, spec)
            self._accounts.charge(stand_in(claim), holding)

    def remove(self, claim: ResourceClaim) -> None:
        if (claims := self._by_node.get(claim.node)) and claims.pop(claim.uid, None):
            if not claims:
                del self._by_node[claim.node]
            if self._holdings.pop(claim.uid, None):
                self._accounts.refund(stand_in(claim))

    def see_node(self, node: str, spec: GPUNodeSpec) -> None:
        """A claim names devices, and only the node knows their sizes."""
        for claim in list(self._by_node.get(node, {}).values()):
            self.remove(claim)
            self.add(claim, spec)


def stand_in(claim: ResourceClaim) -> Pod:
    """For quota, whose scopes are of pods: one with no class, deadline, CPU or RAM."""
    return Pod(metadata=claim.metadata)


def check_holding(holding: Holding, ledger: Ledger) -> Refusal | None:
    for index, card in enumerate(ledger.node.cards):
        wanted, used = holding.charges.get(card.uuid), ledger.use_of(card)
        if wanted and (cause := no_room(wanted, used, card, ledger.node.max_shares)):
            return Unavailable(
                cause, f"card {index}: {Shortfall(cause, index, card, used).state()}"
            )
    return None
