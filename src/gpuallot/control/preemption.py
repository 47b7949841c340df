"""Whose eviction would make room for a pod. No I/O and no clock, like the book that it reads."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpuallot.control.book import Book, Tenant
from gpuallot.model.budget import Budget, BudgetStatus
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.placement.nodes import Offer
from gpuallot.placement.quota import over_quota
from gpuallot.placement.victims import Candidate, choose_victims, harm


class Clearance(NamedTuple):
    """How one node could take the pod."""

    offer: Offer
    victims: list[Pod]
    # Waiting pods of lower priority that would lose the room held for them, by UID.
    displaced: list[str]

    @property
    def harm(self) -> tuple[float, ...]:
        return *harm([victim.spec.priority for victim in self.victims]), len(self.displaced)


class Preemption:
    def __init__(self, book: Book) -> None:
        self._book = book
        self._budgets: defaultdict[str, dict[str, Budget]] = defaultdict(dict)
        # Pods that are evicted, though the watch may not say so yet, and when to stop assuming it.
        self.evicted: dict[str, float] = {}

    def see_budget(self, old: Budget | None, new: Budget | None) -> None:
        if old:
            self._budgets[old.metadata.namespace].pop(old.name, None)
        if new:
            self._budgets[new.metadata.namespace][new.name] = new

    def note_evicted(self, pod: Pod, until: float) -> None:
        """Its budget's own count follows a moment later, which the next pod must not wait for."""
        self.evicted[pod.uid] = until
        for budget in self._guards(pod):
            status = BudgetStatus(budget.status.disruptions_allowed - 1)
            self.see_budget(None, replace(budget, status=status))

    def outranks_any(self, pod: Pod) -> bool:
        lowest = min(self._book.priorities, default=pod.spec.priority)
        return pod.spec.preemption_policy != "Never" and pod.spec.priority > lowest

    def promising(self, pod: Pod, nodes: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Each node that has a pod of lower priority, after the lowest priority that it has."""
        for node in nodes:
            priorities = [tenant.pod.spec.priority for tenant in self._book.tenants_on(node)]
            if (lowest := min(priorities, default=pod.spec.priority)) < pod.spec.priority:
                yield lowest, node

    def leaving(self, node: str) -> set[str]:
        pods = (tenant.pod for tenant in self._book.tenants_on(node))
        return {p.uid for p in pods if p.metadata.deletion_timestamp or p.uid in self.evicted}

    def clear(
        self, pod: Pod, demand: PodDemand, node: str, going: Collection[str] = ()
    ) -> Clearance | None:
        """`going` are pods that someone else will evict."""
        book = self._book
        gone = {pod.uid, *going, *self.leaving(node)}
        lower = [
            tenant
            for tenant in book.tenants_on(node)
            if tenant.pod.spec.priority < pod.spec.priority and tenant.pod.uid not in gone
        ]
        held = [t.pod.uid for t in lower if (h := book.holds.get(t.pod.uid)) and h.nominated]
        # The youngest have the least work to lose.
        lower.sort(key=lambda t: t.pod.metadata.creation_timestamp or "", reverse=True)
        candidates = list(filter(None, map(self._candidate, lower)))
        gone.update(held)
        if (staying := book.ledger_without(node, gone | {c.uid for c in candidates})) is None:
            return None
        budgets = (b for tenant in lower for b in self._guards(tenant.pod))
        disruptions = {b.metadata.uid: b.status.disruptions_allowed for b in budgets}
        if (chosen := choose_victims(demand, staying, candidates, disruptions)) is None:
            return None
        uids = {candidate.uid for candidate in chosen}
        if (offer := book.offer_without(pod, demand, node, gone | uids)) is None:
            return None
        # A pod over quota waits: it doesn't evict its own team to get under it.
        with book.setting_aside(pod.uid):
            if uids and not going and over_quota(offer.placement.holding, book.allowed(pod)):
                return None
        beside = book.offer_without(pod, demand, node, gone.difference(held) | uids)
        victims = [tenant.pod for tenant in lower if tenant.pod.uid in uids]
        return Clearance(beside or offer, victims, [] if beside else held)

    def _candidate(self, tenant: Tenant) -> Candidate | None:
        pod, _, holding = tenant
        guards = self._guards(pod)
        # The API server evicts no pod that two budgets guard. A pod of its node would come back.
        if not holding or not pod.spec.node_name or pod.belongs_to_its_node or len(guards) > 1:
            return None
        budget = guards[0].metadata.uid if guards else None
        return Candidate(pod.uid, pod.spec.priority, holding, budget)

    def _guards(self, pod: Pod) -> list[Budget]:
        return [b for b in self._budgets.get(pod.namespace, {}).values() if b.guards(pod)]
