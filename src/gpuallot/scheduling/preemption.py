"""Whose eviction would make room for a pod. No I/O and no clock, like the cache that it reads."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gpuallot.model.budget import Budget
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import host_of
from gpuallot.placement.nodes import Offer
from gpuallot.placement.quota import over_quota
from gpuallot.placement.victims import Candidate, choose_victims, harm
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.reservations import State


class PreemptionPlan(NamedTuple):
    """How one node could take the pod."""

    offer: Offer
    victims: list[Pod]
    # Waiting pods of lower priority that would lose the room held for them, by UID.
    displaced: list[str]

    @property
    def harm(self) -> tuple[float, ...]:
        return *harm([victim.spec.priority for victim in self.victims]), len(self.displaced)


class Preemption:
    """Chooses victims within their disruption budgets, and remembers who is being evicted."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._budgets: dict[str, dict[str, Budget]] = {}
        # Pods that are evicted, though the watch may not say so yet, and when to stop assuming it.
        self._evicted: dict[str, float] = {}
        # For each budget's UID: those of them that its status doesn't count yet.
        self._uncounted: dict[str, set[str]] = {}
        # Pods that the API server would not evict, and when to ask again.
        self._spared: dict[str, float] = {}
        # The UIDs of the budgets that may be why a node couldn't be cleared.
        self._in_the_way: set[str] = set()
        self._stuck_before = ""

    def on_time(self, now: float, stuck_before: str) -> None:
        """A pod that was due to be gone before that timestamp is not waited for."""
        self._evicted = {uid: until for uid, until in self._evicted.items() if until > now}
        self._spared = {uid: until for uid, until in self._spared.items() if until > now}
        self._stuck_before = stuck_before

    def on_budget(self, old: Budget | None, new: Budget | None) -> bool:
        """Whether some node that couldn't be cleared may be now."""
        if new:
            self._budgets.setdefault(new.metadata.namespace, {})[new.name] = new
        if old is None:
            return False
        uid, namespace, allowed = old.metadata.uid, old.metadata.namespace, self._allows(old)
        self._uncounted.pop(uid, None)
        if new is None:
            del self._budgets[namespace][old.name]
            if not self._budgets[namespace]:
                del self._budgets[namespace]
        eased = uid in self._in_the_way and (new is None or self._allows(new) > allowed)
        if eased:
            self._in_the_way.remove(uid)
        return eased

    def note_evicted(self, pod: Pod, until: float) -> None:
        """Its budget's own count follows a moment later, which the next pod must not wait for."""
        self._evicted[pod.uid] = until
        for budget in self._guards(pod):
            self._uncounted.setdefault(budget.metadata.uid, set()).add(pod.uid)

    def spare(self, pod: Pod, until: float) -> None:
        self._spared[pod.uid] = until

    def outranks_any(self, pod: Pod) -> bool:
        lowest = min(self._cache.priorities, default=pod.spec.priority)
        return pod.spec.preemption_policy != "Never" and pod.spec.priority > lowest

    def promising(self, pod: Pod, nodes: Iterable[str]) -> Iterator[tuple[float, str]]:
        """Each node that might be cleared, after the least that its highest victim could be."""
        for node in nodes:
            priorities = [tenant.pod.spec.priority for tenant in self._cache.tenants_on(node)]
            lowest = min(priorities, default=pod.spec.priority)
            if self.leaving(node):
                yield harm(())[0], node
            elif lowest < pod.spec.priority:
                yield lowest, node

    def leaving(self, node: str) -> set[str]:
        """The UIDs of the node's pods that are on their way out."""
        pods = (tenant.pod for tenant in self._cache.tenants_on(node))
        return {
            pod.uid
            for pod in pods
            if pod.uid in self._evicted
            or (pod.metadata.deletion_timestamp or "") > self._stuck_before
        }

    def clear(
        self, pod: Pod, demand: PodDemand, node: str, going: Collection[Pod] = ()
    ) -> PreemptionPlan | None:
        """Find the least harmful way to make room. `going` are pods that another will evict."""
        cache = self._cache
        gone = {pod.uid, *(other.uid for other in going), *self.leaving(node)}
        lower = [
            tenant
            for tenant in cache.tenants_on(node)
            if tenant.pod.spec.priority < pod.spec.priority and tenant.pod.uid not in gone
        ]
        held = [t.pod.uid for t in lower if cache.reservation(t.pod.uid, State.NOMINATED)]
        # The youngest have the least work to lose.
        lower.sort(key=lambda t: t.pod.metadata.creation_timestamp or "", reverse=True)
        candidates = list(filter(None, map(self._candidate, lower)))
        gone.update(held)
        staying = cache.without(*gone, *(each.uid for each in candidates)).ledger(node)
        if staying is None:
            return None
        disruptions = self._disruptions(lower, going)
        chosen = choose_victims(demand, staying, candidates, disruptions)
        if chosen is None:
            self._in_the_way.update(disruptions)
            return None
        uids = {candidate.uid for candidate in chosen}
        offer = cache.offer_without(pod, demand, node, gone | uids)
        if offer is None or (not going and self._crowded_out(pod, node, gone | uids)):
            return None
        # A pod over quota waits: it doesn't evict its own team to get under it.
        allowed = cache.seen_by(pod).allowed(pod)
        if uids and not going and over_quota(offer.placement.holding, allowed, staying.node):
            return None
        evicted = gone.difference(held) | uids
        beside = cache.offer_without(pod, demand, node, evicted) if held else offer
        victims = [tenant.pod for tenant in lower if tenant.pod.uid in uids]
        return PreemptionPlan(beside or offer, victims, [] if beside else held)

    def _crowded_out(self, pod: Pod, node: str, gone: Collection[str]) -> bool:
        """By pods that were promised the node, maybe after the stock filters let this one by."""
        cache, asks = self._cache, host_of(pod)
        pods = [tenant.pod for tenant in cache.tenants_on(node)]
        rivals = [other for other in pods if cache.held(other.uid) and other.uid not in gone]
        if not rivals:
            return False
        room = cache.without(*gone).room(node)
        short = asks.cpu_milli > max(room.cpu_milli, 0) or asks.ram_mib > max(room.ram_mib, 0)
        return short or any(_shuns(pod, rival) or _shuns(rival, pod) for rival in rivals)

    def _candidate(self, tenant: PodInfo) -> Candidate | None:
        pod, holding = tenant.pod, tenant.holding
        guards = self._guards(pod)
        # The API server evicts no pod that two budgets guard. A pod of its node would come back.
        if not holding or not pod.spec.node_name or pod.belongs_to_its_node or len(guards) > 1:
            return None
        if pod.metadata.deletion_timestamp or pod.uid in self._spared:
            return None
        budget = guards[0].metadata.uid if guards else None
        return Candidate(pod.uid, pod.spec.priority, holding, budget)

    def _disruptions(self, tenants: Iterable[PodInfo], going: Iterable[Pod]) -> dict[str, int]:
        spent = Counter(budget.metadata.uid for pod in going for budget in self._guards(pod))
        budgets = {b.metadata.uid: b for tenant in tenants for b in self._guards(tenant.pod)}
        return {uid: self._allows(budget) - spent[uid] for uid, budget in budgets.items()}

    def _allows(self, budget: Budget) -> int:
        uncounted = self._evicted.keys() & self._uncounted.get(budget.metadata.uid, ())
        return budget.status.disruptions_allowed - len(uncounted)

    def _guards(self, pod: Pod) -> list[Budget]:
        return [b for b in self._budgets.get(pod.namespace, {}).values() if b.guards(pod)]


def _shuns(pod: Pod, other: Pod) -> bool:
    """Errs towards yes: namespaces are not looked at."""
    selectors = (term.label_selector for term in pod.spec.affinity.pod_anti_affinity.required)
    return any(selector.selects(other.metadata.labels) for selector in selectors if selector)
