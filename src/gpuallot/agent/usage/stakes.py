"""What each pod of this node holds, by its grant or its claims, and what its limiters count."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from gpuallot.agent.context import AgentContext
from gpuallot.agent.dra.claims import CardClaim
from gpuallot.limiter.folders import Counts
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.claims import claim_grant, claim_holding, uses_of
from gpuallot.model.grant import GRANT_VERSION, Grant, GrantedCard, UnreadableGrantError, read_grant
from gpuallot.model.ledger import Holding
from gpuallot.model.metering import LimiterCount
from gpuallot.model.pod import Pod
from gpuallot.model.stake import Source, Stake, stake_of


class Stakes:
    """Works a pod's stake out again only when its grant, its claims or the cards have changed."""

    def __init__(self, context: AgentContext) -> None:
        self._setup = context.setup
        self._pods = context.pods
        self._claims = context.claims
        self._ledger = context.ledger
        self._node = GPUNodeSpec()
        # By pod UID: what its stake was last made from.
        self._made_from: dict[str, object] = {}

    def changed(self) -> Iterator[tuple[str, Pod, Stake]]:
        """The pods, by the kubelet's UID, whose stake may not be what it was at the last call."""
        node, records = self._setup.node, self._ledger.store.by_pod()
        before = self._made_from if node == self._node else {}
        self._node, self._made_from = node, {}
        claims: dict[str, list[CardClaim]] = defaultdict(list)
        for held in self._claims.on_cards().values():
            for pod in held.pods:
                claims[pod.uid].append(held)
        for uid, pod in self._pods.by_uid.items():
            # Adopted pods, and those whose cards the kubelet chose, may have only a record.
            grant, own = records[uid].grant if uid in records else None, claims.get(uid, [])
            made_from = grant, pod.grant_text, [(c.claim.uid, len(c.pods)) for c in own]
            self._made_from[uid] = made_from
            if made_from != before.get(uid) and (sources := _sources(pod, grant, own, node)):
                yield uid, pod, stake_of(sources, pod.stages(), node)

    def owners(self, uid: str, containers: Iterable[str]) -> set[str]:
        """The keys in the ledger under which these containers of the pod have cards."""
        serving = self._ledger.store.serving
        return {owner for name in containers for owner, _ in serving(uid, name)}

    def limiter_counts(self, uid: str, containers: Iterable[str]) -> dict[str, LimiterCount]:
        """Of those of the pod's containers that have a limiter."""
        shares: dict[str, dict[str, Sequence[GrantedCard]]] = defaultdict(dict)
        users: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in containers:
            for owner, record in self._ledger.store.serving(uid, name):
                if limits := record.shares:
                    shares[owner][record.holder] = limits
                    users[owner, record.holder].append(name)
        found: dict[str, Counts] = {}
        for owner, holders in shares.items():
            for (holder, _), counted in self._ledger.folders.counters(owner, holders).items():
                for name in users[owner, holder]:
                    found[name] = counted.joined(found.get(name, Counts()))
        return {name: LimiterCount(**counts._asdict()) for name, counts in found.items()}


def _sources(
    pod: Pod, recorded: Grant | None, claims: Sequence[CardClaim], node: GPUNodeSpec
) -> list[Source]:
    grant, sources = recorded, []
    if not grant and pod.grant_text:
        # The ledger reports such a grant, and closes the node's cards.
        with suppress(UnreadableGrantError):
            grant = read_grant(pod.grant_text)
    if grant:
        sources.append(Source(Holding.of(grant, pod.stages()), grant))
    for claim, pods in claims:
        requests, containers = (
            claim_grant(claim, node).containers,
            dict[str, tuple[GrantedCard, ...]](),
        )
        for name, request in uses_of(pod, claim.name):
            for key in sorted(requests.keys() - set(claim.admin_requests)):
                if request in ("", key):
                    containers[name] = (*containers.get(name, ()), *requests[key])
        sources.append(
            Source(claim_holding(claim, node), Grant(GRANT_VERSION, containers), len(pods))
        )
    return sources
