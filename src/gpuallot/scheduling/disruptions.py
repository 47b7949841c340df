"""Which pods can be evicted now: budgets, refusals, and those that are on their way out."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from gpuallot.model.budget import Budget
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache


class Disruptions:
    """Follows the disruption budgets, and remembers who is being evicted."""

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

    def leaving(self, node: str) -> set[str]:
        """The UIDs of the node's pods that are on their way out, and of their claims."""
        claimed, tenants = self._cache.claimed, self._cache.tenants_on(node)
        pods = {
            pod.uid
            for pod in chain((tenant.pod for tenant in tenants), claimed.users_on(node))
            if pod.uid in self._evicted
            or (pod.metadata.deletion_timestamp or "") > self._stuck_before
        }
        return pods.union(claimed.ending_on(node, pods))

    def is_evicted(self, pod: Pod) -> bool:
        return pod.uid in self._evicted

    def may_evict(self, pod: Pod) -> bool:
        """Whether it could be evicted, should its budget have room."""
        # A pod of its node would come back.
        if not pod.spec.node_name or pod.belongs_to_its_node:
            return False
        if pod.metadata.deletion_timestamp or pod.uid in self._spared:
            return False
        # The API server evicts no pod that two budgets guard.
        return len(self._guards(pod)) <= 1

    def budget_of(self, pod: Pod) -> str | None:
        """The UID of the budget that guards it."""
        return next((budget.metadata.uid for budget in self._guards(pod)), None)

    def allowances(self, pods: Iterable[Pod], going: Iterable[Pod] = ()) -> dict[str, int]:
        """How many more evictions each of these pods' budgets allows, beside those of `going`."""
        spent = Counter(budget.metadata.uid for pod in going for budget in self._guards(pod))
        budgets = {budget.metadata.uid: budget for pod in pods for budget in self._guards(pod)}
        return {uid: self._allows(budget) - spent[uid] for uid, budget in budgets.items()}

    def beyond_budget(self, pods: Iterable[Pod]) -> str | None:
        """Why these pods can't go together. Of a single one, the API server is the judge."""
        staying = [pod for pod in pods if not self.is_evicted(pod)]
        budgets = [budget for pod in staying for budget in self._guards(pod)]
        spent = Counter(budget.full_name for budget in budgets)
        for budget in budgets:
            count, allowed = spent[budget.full_name], max(self._allows(budget), 0)
            if count > max(allowed, 1):
                return (
                    f"the PodDisruptionBudget {budget.full_name} allows {allowed} of the {count} "
                    "evictions that have to be made together"
                )
        return None

    def note_in_the_way(self, budgets: Iterable[str]) -> None:
        """`on_budget` will tell when one of these eases."""
        self._in_the_way.update(budgets)

    def _allows(self, budget: Budget) -> int:
        uncounted = self._evicted.keys() & self._uncounted.get(budget.metadata.uid, ())
        return budget.status.disruptions_allowed - len(uncounted)

    def _guards(self, pod: Pod) -> list[Budget]:
        return [b for b in self._budgets.get(pod.namespace, {}).values() if b.guards(pod)]
