"""Place an imagined cluster's pods and gangs in turn, in a scheduler cache of their own."""

from collections import defaultdict
from itertools import count
from typing import Final, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gpuallot.dialects import BadDemandError, demand_or_none
from gpuallot.dialects.classes import with_plain_names
from gpuallot.model import names
from gpuallot.model.cards import Decider
from gpuallot.model.claims import ResourceClaim, claim_holding
from gpuallot.model.config import Config
from gpuallot.model.demand import PodDemand
from gpuallot.model.gang import GangKey
from gpuallot.model.grant import GRANT_VERSION, Grant
from gpuallot.model.ledger import Holding
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted
from gpuallot.placement.fleet import Ints
from gpuallot.placement.hosts import crowds_cards, host_of
from gpuallot.placement.nodes import NO_GPU_NODE, Offer, try_node
from gpuallot.placement.quota import over_quota
from gpuallot.placement.ranking import NO_CARDS
from gpuallot.placement.refusal import Cause, Refusal, Unavailable
from gpuallot.plan.admission import Admission
from gpuallot.plan.claims import Allocated, Claims, Needs, NoClaimError, cards_by_container
from gpuallot.plan.cluster import Cluster
from gpuallot.plan.gangs import Gangs, with_its_claims
from gpuallot.plan.hosts import Filtered, Hosts
from gpuallot.plan.replicas import Replicas
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.planning.plan import Placed

_BY_KUBELET: Final = "its kubelet chooses the cards"
_NO_NODES: Final = (
    "there are no nodes; add a file with a GPUNode, such as `gpuallot topology -o gpunode` prints, "
    "or give --cluster"
)


class Outcome(Struct, frozen=True):
    """What becomes of one pod. This is also the form of its JSON."""

    name: str
    namespace: str
    outcome: Literal["placed", "waits", "refused"]
    node: str | None = None
    grant: Grant | None = None
    reason: str | None = None


def plan(cluster: Cluster, config: Config) -> list[Outcome]:
    """One outcome for each pod that is neither a resident nor finished, in order."""
    planner, pods = _Planner(cluster, config), list(cluster.pods)
    outcomes: dict[int, Outcome] = {}
    # Each turn is of one pod, or of a whole gang where its first member stands.
    turns: dict[int | GangKey, list[int]] = {}
    for index in _arrivals(cluster, planner):
        try:
            pods[index], key = planner.gangs.admit(pods[index], cluster.marks.get(index))
        except BadDemandError as error:
            outcomes[index] = _refused(pods[index], str(error))
        else:
            turns.setdefault(key or index, []).append(index)
    for turn, indices in turns.items():
        for ended in (each for index in indices for each in cluster.follows.get(index, ())):
            planner.release(pods[ended])
        if isinstance(turn, GangKey):
            members = [(pods[index], cluster.meant_for.get(index, "")) for index in indices]
            outcomes.update(zip(indices, planner.place_gang(turn, members), strict=True))
        else:
            target = cluster.meant_for.get(turn) or pods[turn].spec.node_name
            outcomes[turn] = planner.place(pods[turn], target)
    return [outcomes[index] for index in sorted(outcomes)]


def _arrivals(cluster: Cluster, planner: "_Planner") -> list[int]:
    """Count the pods that are there already, and return the indices of those to be placed."""
    for pod in cluster.residents:
        planner.admit(pod)
    arrivals = []
    for index, pod in enumerate(cluster.pods):
        target = cluster.meant_for.get(index)
        if pod.finished:
            planner.gangs.note(pod)
        if pod.finished or (target and planner.hosts.refusal_by_selectors(pod, target)):
            continue
        running_without_gpus = pod.status.phase == "Running" and not demand_or_none(pod)
        if pod.spec.node_name and (pod.grant_text is not None or running_without_gpus):
            planner.admit(pod)
        else:
            arrivals.append(index)
    return arrivals


def _cache_of(cluster: Cluster, config: Config) -> Cache:
    """The cluster's nodes, quotas and queues, with no pods yet."""
    cache = Cache(config.policy)
    for host in cluster.nodes.values():
        cache.on_node(None, host)
    for quota in cluster.quotas:
        cache.on_quota(None, quota.with_names(config.peers.resource_names))
    for node in cluster.gpu_nodes.values():
        shares = node.spec.shares_per_card or config.shares_per_card
        cache.on_gpu_node(None, replace(node, spec=replace(node.spec, shares_per_card=shares)))
        cache.on_agent(node.name, alive=True)
        # One by one, so that the arrays have the same order, and the same sums, in every run.
        cache.placer()
    cache.set_queues(cluster.queues.values())
    for key, group in cluster.groups.items():
        cache.set_group_queue(key, group.queue)
    for name, problem in cache.queues.problems(cache.capacity()).items():
        cluster.remarks.add(problem.message, f"Queue {name}")
    return cache


class _Asking(NamedTuple):
    """A pod that has passed admission."""

    pod: Pod
    demand: PodDemand | None
    needs: Needs
    # With the tolerations that admission gives it.
    admitted: Pod
    # The one node that it is for, or empty.
    target: str

    @property
    def has_claims(self) -> bool:
        return bool(self.needs.open or self.needs.allocated)


class _Planner:
    """Takes each pod through admission, the stock filters and our own choice of cards."""

    def __init__(self, cluster: Cluster, config: Config) -> None:
        self._cluster = cluster
        self._config = config
        self._replicas = Replicas(cluster)
        self.hosts = Hosts(cluster, self._replicas)
        self._admission = Admission(cluster, config, self.hosts.advertised)
        self._claims = Claims(cluster, config)
        self._cache = _cache_of(cluster, config)
        self.gangs = Gangs(cluster, config, self._cache)
        # For each of the hosts' nodes, its row in the placer's arrays.
        self._rows = self._cache.placer().fleet.rows(self.hosts.names)
        # Manifests have no UIDs, and two may have one name. So the cache gets made-up UIDs.
        self._uids = map(str, count())
        # By the pod's identity: what the cache counts for it, and the claims that it was given.
        self._placed: dict[int, PodInfo] = {}
        self._own_claims: defaultdict[int, list[tuple[ResourceClaim, PodInfo]]] = defaultdict(list)
        for claim in cluster.requests.allocated.values():
            if ledger := self._cache.ledger(claim.node):
                self._hold(claim, claim_holding(claim, ledger.node))

    def admit(self, resident: Pod) -> None:
        """Count a pod that is there already."""
        self.gangs.note(resident)
        node, holding = resident.spec.node_name, Holding.of_pod(resident)
        if demand := demand_or_none(resident):
            self._cache.placer().on_arrival(demand, host_of(resident))
            # The node chooses for such a pod, and may not have recorded its choice yet.
            ledger = None if holding else self._cache.ledger(node)
            if ledger and (resident.is_mirror or ledger.node.decider is Decider.KUBELET):
                offer = try_node(demand, node, ledger)
                holding = offer.placement.holding if isinstance(offer, Offer) else None
        if node:
            self._settle(resident, node, holding)
            self._claims.remark_on_unseen(resident)

    def release(self, pod: Pod, *, with_shared_claims: bool = False) -> None:
        """Free what a pod held, now that it has ended. One that was never placed held nothing."""
        placed = self._placed.pop(id(pod), None)
        if placed is None:
            return
        self.hosts.remove(pod, placed.node)
        shared = {entry.claim_name for entry in pod.spec.resource_claims}
        for claim, counted in self._own_claims.pop(id(pod), ()):
            if with_shared_claims or claim.name not in shared:
                self._claims.free(claim)
                self._remove(counted)
        self._remove(placed)

    def place(self, pod: Pod, target: str) -> Outcome:
        """Place a new pod: on `target` if that names a node, and else on the best."""
        asking = self._ask(pod, target)
        if isinstance(asking, Outcome):
            return asking
        filtered = self.hosts.filter(asking.admitted, only=target)
        if asking.has_claims:
            return self._place_with_claims(pod, asking.demand, asking.needs, filtered)
        if asking.demand:
            return self._place_with_cards(pod, asking.demand, filtered)
        return self._place_without_cards(pod, filtered)

    def place_gang(self, key: GangKey, members: list[tuple[Pod, str]]) -> list[Outcome]:
        """Place the gang's minimum or none of it. Each member comes with its `target`."""
        asked = [self._ask(pod, target) for pod, target in members]
        outcomes = {at: each for at, each in enumerate(asked) if isinstance(each, Outcome)}
        passed = [(at, each) for at, each in enumerate(asked) if isinstance(each, _Asking)]
        infos = [self._as_member(asking) for _, asking in passed]
        by_uid = {info.pod.uid: entry for info, entry in zip(infos, passed, strict=True)}

        def take(member: Placed) -> bool:
            at, asking = by_uid[member.info.pod.uid]
            if outcome := self._settle_member(asking, member):
                outcomes[at] = outcome
            return outcome is not None

        refused = {uid: self._shut_to(asking) for uid, (_, asking) in by_uid.items()}
        why = self.gangs.settle(key, infos, refused=refused, take=take) if infos else ""
        verdict = f"waits: {why}" if why else "has its minimum, and there is no room for more"
        for at, asking in passed:
            if why:
                self.release(asking.pod, with_shared_claims=True)
            if why or at not in outcomes:
                outcomes[at] = _waits(asking.pod, f"its gang {quoted(key.name)} {verdict}")
        return [outcomes[at] for at in range(len(asked))]

    def _as_member(self, asking: _Asking) -> PodInfo:
        demand = with_its_claims(asking.pod, asking.demand, asking.needs, self._config)
        return PodInfo(self.gangs.as_member(asking.admitted), "", None, host_of(asking.pod), demand)

    def _shut_to(self, asking: _Asking) -> frozenset[str]:
        """The nodes that are ruled out by what the planner can't see."""
        only = asking.needs.nodes | ({asking.target} - {""})
        others = self.hosts.positions.keys() - only if only else ()
        unseen = self.hosts.unseen(asking.admitted)
        return unseen.union(others) if others else unseen

    def _settle_member(self, asking: _Asking, member: Placed) -> Outcome | None:
        """Count it on its planned node, unless the stock filters or its claims refuse that."""
        pod, node, offer = asking.pod, member.info.node, member.offer
        if not self.hosts.filter(asking.admitted, only=node).passed.size:
            return None
        if asking.has_claims:
            # An earlier member may have been given a claim that they share.
            needs = self._claims.needs(with_plain_names(pod, self._config.claims))
            found = self._try_claims(pod, asking.demand, needs, node)
            return (
                None
                if isinstance(found, Refusal)
                else self._settle_with_claims(pod, needs, node, *found)
            )
        if offer is None:
            self._settle(pod, node, None)
            return _placed(pod, node, reason=_BY_KUBELET if self._replicas.asked(pod) else None)
        self._cache.placer().on_arrival(asking.demand, member.info.host)
        return self._settle_with_cards(pod, offer)

    def _ask(self, pod: Pod, target: str) -> _Asking | Outcome:
        """Take the pod through admission, which may be the end of it."""
        if self._admission.leaves_to_old_manager(pod, target):
            return _waits(pod, "peers.keepNodes leaves it to the old manager")
        self._admission.warn(pod)
        try:
            plain = with_plain_names(pod, self._config.claims)
            only_replicas = self._replicas.are_all_it_asks(plain)
            demand = None if only_replicas else self._admission.demand(plain)
            needs = self._claims.needs(plain)
        except BadDemandError as error:
            return _refused(pod, str(error))
        except NoClaimError as error:
            return _refused(pod, str(error)) if error.refused else _waits(pod, str(error))
        if target and target not in self.hosts.positions:
            return _waits(pod, f"its nodeName, {quoted(target)}, is not among the nodes")
        if unserved := self._admission.unserved(needs.pod):
            return _waits(pod, unserved)
        if not self.hosts.names:
            return _waits(pod, _NO_NODES)
        admitted = self._admission.with_tolerations(pod, has_cards=demand is not None)
        return _Asking(pod, demand, needs, admitted, target)

    def _place_with_cards(self, pod: Pod, demand: PodDemand, filtered: Filtered) -> Outcome:
        placer, allowed, host = self._cache.placer(), self._cache.allowed(pod), host_of(pod)
        placer.on_arrival(demand, host)
        nodes, rows = self.hosts.named(filtered.passed), self._rows.take(filtered.passed)
        ranking = placer.rank(demand, host, nodes, allowed, rows)
        for node in ranking.best():
            offer = placer.offer(demand, node, allowed)
            if isinstance(offer, Offer):
                return self._settle_with_cards(pod, offer)
        # Only the nearest nodes are worded, so the arrays' causes will do for most of the others.
        exact = placer.exact_causes(demand, rows, ranking, allowed)
        tried, further = ranking.nearest(among=exact)
        tried += self.hosts.named(filtered.passed[~exact])
        refusals = self._cache.try_out(demand, tried, allowed).refusals
        return _waits(pod, self.hosts.why_none(filtered, refusals, further))

    def _settle_with_cards(self, pod: Pod, offer: Offer) -> Outcome:
        self._settle(pod, offer.node, offer.placement.holding)
        if offer.by_kubelet:
            return _placed(pod, offer.node, reason=_BY_KUBELET)
        return _placed(pod, offer.node, grant=offer.placement.grant)

    def _place_without_cards(self, pod: Pod, filtered: Filtered) -> Outcome:
        if not filtered.passed.size:
            return _waits(pod, self.hosts.why_none(filtered))
        node = self.hosts.with_most_cpu(self._open_to_plain_pod(pod, filtered.passed))
        self._settle(pod, node, None)
        return _placed(pod, node, reason=_BY_KUBELET if self._replicas.asked(pod) else None)

    def _open_to_plain_pod(self, pod: Pod, nodes: Ints) -> Ints:
        """Our extender leaves it the nodes without cards, or else the one where it harms least."""
        if not (self._config.control.route_all_pods or pod.spec.scheduler_name == names.SCHEDULER):
            return nodes
        ranking = self._cache.placer().rank(
            None, host_of(pod), self.hosts.named(nodes), rows=self._rows.take(nodes)
        )
        without_cards: Ints = nodes[ranking.costs == NO_CARDS]
        if without_cards.size:
            return without_cards
        return np.array([self.hosts.positions[name] for name in ranking.best()])

    def _place_with_claims(
        self, pod: Pod, demand: PodDemand | None, needs: Needs, filtered: Filtered
    ) -> Outcome:
        """Place it on the first node that takes it."""
        refusals = {}
        for node in self.hosts.named(filtered.passed):
            found = self._try_claims(pod, demand, needs, node)
            if not isinstance(found, Refusal):
                return self._settle_with_claims(pod, needs, node, *found)
            refusals[node] = found
        return _waits(pod, self.hosts.why_none(filtered, refusals))

    def _try_claims(
        self, pod: Pod, demand: PodDemand | None, needs: Needs, node: str
    ) -> tuple[Allocated, Offer | None] | Refusal:
        """The node's cards for the pod's claims, and then for its limits. It changes nothing."""
        if elsewhere := needs.nodes - {node}:
            return Unavailable(Cause.SELECTOR, f"the pod's claim has its cards on {min(elsewhere)}")
        ledger = self._cache.ledger(node)
        if ledger is None:
            return NO_GPU_NODE
        made = self._claims.allocate(needs, node, ledger)
        if isinstance(made, Refusal):
            return made
        trial = self._cache.snapshot()
        for claim, holding in made.claims:
            counted = self._as_counted(Pod(metadata=claim.metadata), node, holding)
            if excess := over_quota(holding, trial.allowed(counted.pod), ledger.node):
                return excess
            trial.add(counted)
        if demand is None:
            return made, None
        decision = trial.try_out(demand, [node], trial.allowed(pod))
        return (made, decision.offers[0]) if decision.offers else decision.refusals[node]

    def _settle_with_claims(
        self, pod: Pod, needs: Needs, node: str, made: Allocated, offer: Offer | None
    ) -> Outcome:
        for claim, holding in made.claims:
            self._own_claims[id(pod)].append((claim, self._hold(claim, holding)))
        self._settle(pod, node, offer.placement.holding if offer else Holding())
        for doubt in made.doubts:
            self._cluster.remarks.add(doubt, pod.full_name)
        grant = offer.placement.grant if offer else Grant(GRANT_VERSION, {})
        cards, ledger = dict(grant.containers), self._cache.ledger(node)
        assert ledger
        for claim in (*needs.allocated.values(), *(claim for claim, _ in made.claims)):
            for name, parts in cards_by_container(needs.pod, claim, ledger.node):
                cards[name] = (*cards.get(name, ()), *parts)
        if not cards:
            why = "it holds its claim's cards, and no container names that claim"
            return _placed(pod, node, reason=why)
        return _placed(pod, node, grant=replace(grant, containers=cards))

    def _settle(self, pod: Pod, node: str, holding: Holding | None) -> None:
        """Count the pod on its node."""
        self.hosts.add(pod, node)
        counted = self._placed[id(pod)] = self._as_counted(pod, node, holding)
        self._add(counted)
        is_stray = not holding and crowds_cards(pod) and not self._config.control.route_all_pods
        if is_stray and node in self._cluster.gpu_nodes:
            self._cache.placer().on_arrival(None, counted.host)

    def _hold(self, claim: ResourceClaim, holding: Holding) -> PodInfo:
        """Count a claim. Quota sees it as a pod with no class or deadline."""
        counted = self._as_counted(Pod(metadata=claim.metadata), claim.node, holding)
        self._claims.hold(claim, holding)
        self._add(counted)
        return counted

    def _add(self, counted: PodInfo) -> None:
        self._cache.add(counted)
        # The placer sees each change by itself, since it learns anew after a number of them.
        self._cache.placer()

    def _remove(self, counted: PodInfo) -> None:
        self._cache.remove(counted.pod.uid)
        self._cache.placer()

    def _as_counted(self, pod: Pod, node: str, holding: Holding | None) -> PodInfo:
        unique = replace(pod, metadata=replace(pod.metadata, uid=next(self._uids)))
        return PodInfo(unique, node, holding, host_of(pod))


def _placed(pod: Pod, node: str, grant: Grant | None = None, reason: str | None = None) -> Outcome:
    return Outcome(pod.name, pod.namespace, "placed", node, grant, reason)


def _waits(pod: Pod, reason: str) -> Outcome:
    return Outcome(pod.name, pod.namespace, "waits", reason=reason)


def _refused(pod: Pod, reason: str) -> Outcome:
    return Outcome(pod.name, pod.namespace, "refused", reason=reason)
