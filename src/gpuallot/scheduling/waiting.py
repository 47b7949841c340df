"""The pods that wait for cards, and which of them would fit now. No I/O and no clock."""

import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Final, NamedTuple

from gpuallot.model import names
from gpuallot.model.cards import Decider
from gpuallot.model.demand import PodDemand
from gpuallot.model.ledger import Ledger
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import host_of, refuse_node
from gpuallot.placement.nodes import decide
from gpuallot.placement.refusal import Refusal, Unavailable
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.headroom import Headroom
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.open_nodes import OpenNodes
from gpuallot.scheduling.reservations import State

_TRIED_ONE_BY_ONE: Final = 8
# Finding the headroom of more nodes than this costs about as much as ranking them this often.
_FEW_NODES: Final = 32
_RANKINGS: Final = 16
_REMEMBERED_EARLY: Final = 1024
_REMEMBERED_LISTS: Final = 64


class TooSmall(NamedTuple):
    """The nodes on which a pod's limits and its own claims don't fit together."""

    # The limits and the claims as one demand.
    together: PodDemand
    refusals: dict[str, Refusal]


def find_too_small(
    cache: Cache, pod: Pod, demand: PodDemand, together: PodDemand, nodes: Iterable[str]
) -> TooSmall | None:
    """Find where `together` doesn't fit, unless evicting pods for `demand` alone might mend it."""
    if together is demand:
        return None
    specs = {}
    for name in nodes:
        node = cache.node(name)
        if node and node.spec and node.spec.decider is Decider.SCHEDULER:
            specs[name] = node.spec
    refusals = cache.decide(pod, together, specs).refusals
    crowded = cache.decide(pod, demand, refusals).refusals
    for offer in decide(together, {name: Ledger(specs[name]) for name in crowded}).offers:
        del refusals[offer.node]
    explained: dict[str, Refusal] = {
        name: Unavailable(why.cause, f"its limits and its claims don't fit together: {why}")
        for name, why in refusals.items()
    }
    return TooSmall(together, explained) if explained else None


class _Crowded(NamedTuple):
    """Nodes that the stock filters let through, and that take the pod only once `together` fits.

    They are kept apart, since no eviction for the pod's demand alone would help there.
    """

    together: PodDemand
    nodes: frozenset[str]


@dataclass
class Waiter:
    """An unbound pod, and what it has been refused so far."""

    pod: Pod
    demand: PodDemand
    # The cache's version when the pod last had its chance.
    tried_at: int = 0
    # The nodes that the stock filters last let through, if we know. The others are none of our
    # business until they change.
    nodes: frozenset[str] | None = None
    # The cache's version when those filters last looked. 0 if that was before our time.
    filtered_at: int = 0
    crowded: _Crowded | None = None
    # No scheduler has seen the pod, so `nodes` are only those that its selectors leave it.
    is_guessed: bool = False

    def refuse(self, version: int, nodes: frozenset[str], crowded: _Crowded | None) -> None:
        """Note a try that found no node, at that version of the cache."""
        self.tried_at = self.filtered_at = version
        self.nodes, self.crowded, self.is_guessed = nodes, crowded, False


class Waiting:
    """The unbound pods of our scheduler."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._waiters: dict[str, Waiter] = {}
        # Apart, so that a burst of new pods isn't walked at each change.
        self._turned_down: dict[str, Waiter] = {}
        # All of them again, by whether they have the room gate.
        self._gated: dict[str, Waiter] = {}
        self._ungated: dict[str, Waiter] = {}
        self.open_nodes = OpenNodes()
        # The UIDs of those that the line of jobs starts, and that are neither woken nor preempt.
        self._apart: set[str] = set()
        # Those for which preemption has not been tried since their last refusal, by UID.
        self.refused: set[str] = set()
        self._lists: dict[int, frozenset[str]] = {}
        self._changed_at: dict[str, int] = {}
        # By UID, the refusals of pods that the scheduler asked about before our watch brought them.
        self._early: dict[str, tuple[int, frozenset[str], _Crowded | None]] = {}

    def on_node(self, old: Node | None, new: Node | None) -> None:
        """Call this after the cache has heard of the Node."""
        self.open_nodes.on_node(old, new)
        if old:
            self._changed_at.pop(old.name, None)
        if new:
            self.reconsider(new.name)

    def reconsider(self, node: str) -> None:
        """Pods that were kept off that node may no longer be."""
        if self._cache.host(node):
            self._cache.improved(node)
            self._changed_at[node] = self._cache.version

    def has_changed(self, node: str, waiter: Waiter) -> bool:
        return self._changed_at.get(node, 0) > waiter.filtered_at

    def may_have_opened(self, node: str, waiter: Waiter) -> bool:
        """Whether the commonest stock filters now let the pod by, which spares most vain tries."""
        host = self._cache.host(node) if self.has_changed(node, waiter) else None
        if host is None or refuse_node(waiter.pod, host):
            return False
        left = self._cache.room(node) - host_of(waiter.pod)
        return min(left.cpu_milli, left.ram_mib) >= 0

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Call this after the cache has heard of the pod, which then needn't be parsed again."""
        is_ours = new and not new.spec.node_name and new.spec.scheduler_name == names.SCHEDULER
        demand = self._cache.read(new).demand if new and is_ours else None
        if new and demand:
            filtered_at = 0 if new.turned_down else self._cache.version
            waiter = self._waiters.setdefault(new.uid, Waiter(new, demand, filtered_at=filtered_at))
            waiter.pod, waiter.demand = new, demand
            if early := self._early.pop(new.uid, None):
                waiter.refuse(*early)
                self.refused.add(new.uid)
            self._sort_by_gate(waiter)
            if new.turned_down:
                self._turned_down[new.uid] = waiter
            else:
                self._turned_down.pop(new.uid, None)
        elif old:
            self._waiters.pop(old.uid, None)
            self._turned_down.pop(old.uid, None)
            self._apart.discard(old.uid)
            self._gated.pop(old.uid, None)
            self._ungated.pop(old.uid, None)
            self.refused.discard(old.uid)

    def _sort_by_gate(self, waiter: Waiter) -> None:
        pod = waiter.pod
        if names.ROOM_GATE in pod.gates:
            if pod.uid not in self._gated and pod.uid not in self.refused:
                waiter.nodes, waiter.is_guessed = self.open_nodes.of(pod), True
            self._gated[pod.uid] = waiter
            return
        self._gated.pop(pod.uid, None)
        self._ungated[pod.uid] = waiter
        if waiter.is_guessed:
            waiter.is_guessed = False
            self.untried(pod.uid)

    def tried(self, uid: str, nodes: Collection[str], too_small: TooSmall | None = None) -> None:
        """Note that none of these nodes took the pod."""
        crowded = too_small and _Crowded(too_small.together, self._shared(too_small.refusals))
        refusal = self._cache.version, self._shared(nodes), crowded
        if waiter := self._waiters.get(uid):
            waiter.refuse(*refusal)
            self.refused.add(uid)
            return
        self._early[uid] = refusal
        # The watch never brings a pod that it has already shown as deleted.
        if len(self._early) > _REMEMBERED_EARLY:
            del self._early[next(iter(self._early))]

    def _shared(self, nodes: Collection[str]) -> frozenset[str]:
        """One copy for all who wait for these nodes, which the scheduler lists in any order."""
        key = sum(map(hash, nodes))
        if key not in self._lists:
            if len(self._lists) >= _REMEMBERED_LISTS:
                self._lists.clear()
            self._lists[key] = frozenset(map(sys.intern, nodes))
        return self._lists[key]

    def untried(self, uid: str) -> None:
        """Forget the pod's refusals, so that every node is tried again."""
        if waiter := self._waiters.get(uid):
            waiter.tried_at, waiter.filtered_at, waiter.nodes = 0, 0, None

    def set_apart(self, uid: str, *, apart: bool) -> None:
        """Leave the pod to the line of jobs, or take it back."""
        if apart and uid in self._waiters:
            self._apart.add(uid)
        elif uid in self._apart:
            self._apart.remove(uid)
            self.untried(uid)

    def is_apart(self, uid: str) -> bool:
        return uid in self._apart

    def get(self, uid: str) -> Waiter | None:
        return self._waiters.get(uid)

    def take_refused(self) -> list[Waiter]:
        """Hand over the pods to preempt for, once the scheduler has tried its own preemption."""
        ready = [w for w in map(self._waiters.__getitem__, self.refused) if w.pod.turned_down]
        self.refused.difference_update(waiter.pod.uid for waiter in ready)
        return sorted((w for w in ready if w.pod.uid not in self._apart), key=_urgency)

    def all(self) -> list[Waiter]:
        return list(self._waiters.values())

    def gated(self) -> Collection[Waiter]:
        return self._gated.values()

    def ungated(self) -> Collection[Waiter]:
        return self._ungated.values()

    def line(self) -> list[Waiter]:
        """The refused pods for which something may have changed, most urgent first."""
        cache = self._cache
        line = [
            waiter
            for uid, waiter in self._turned_down.items()
            if waiter.tried_at < cache.version
            and uid not in self._apart
            and not cache.reservation(uid, State.BINDING)
        ]
        return sorted(line, key=_urgency)


def urgency(pod: Pod) -> tuple[int, str]:
    return -pod.spec.priority, pod.metadata.creation_timestamp or ""


def _urgency(waiter: Waiter) -> tuple[int, str]:
    return urgency(waiter.pod)


@dataclass
class _Improved:
    """The nodes that have gained room since some pods were last tried."""

    nodes: list[str]
    # The cache's version when they were listed.
    version: int
    headroom: Headroom | None = None
    # How many pods have been tried on them.
    tries: int = 0


class Round:
    """One pass down the line. Cards and quota promised to one pod are not offered to the next."""

    def __init__(self, cache: Cache, waiting: Waiting) -> None:
        self._cache = cache
        self._waiting = waiting
        self._promised = cache.snapshot()
        # By the version of a pod's last try, and its namespace if that has a quota.
        self._improved: dict[tuple[int, str], _Improved] = {}
        # The most urgent pod that is woken for a changed node, for which a touch may not do.
        self.to_requeue: tuple[Pod, str] | None = None

    def wakes(self, waiter: Waiter) -> bool:
        """Whether the pod would now be placed. If so, its room is promised to it."""
        cache, waiting, pod = self._cache, self._waiting, waiter.pod
        improved = self._improved_for(waiter)
        nodes = self._worth_trying(waiter, improved)
        hold = cache.held(pod.uid)
        if hold and hold.state is State.HELD:
            waiter.tried_at = cache.version
            return False
        if hold and cache.offer_without(pod, waiter.demand, hold.node):
            # Its room is its own, so it competes with nobody in this round.
            waiter.tried_at = cache.version
        elif not self._promise(waiter, nodes, improved.version):
            return False
        # A real nomination has to stay, and losing its gate is enough to have a pod tried.
        if not (self.to_requeue or pod.status.nominated_node_name or pod.gates):
            changed = next((node for node in nodes if waiting.has_changed(node, waiter)), None)
            self.to_requeue = (pod, changed) if changed else None
        waiter.filtered_at = cache.version
        return True

    def _improved_for(self, waiter: Waiter) -> _Improved:
        """Most of a line was last tried at one version, and so shares this answer."""
        cache, namespace = self._cache, waiter.pod.namespace
        key = waiter.tried_at, namespace if cache.is_limited(namespace) else ""
        if key not in self._improved:
            nodes = cache.improved_since(waiter.tried_at, namespace)
            self._improved[key] = _Improved(nodes, cache.version)
        improved = self._improved[key]
        pays = len(improved.nodes) <= _FEW_NODES or improved.tries >= _RANKINGS
        if pays and improved.headroom is None:
            improved.headroom = Headroom(filter(None, map(cache.ledger, improved.nodes)))
        return improved

    def _worth_trying(self, waiter: Waiter, improved: _Improved) -> list[str]:
        """Those of the nodes that cheap tests don't rule out."""
        cache, waiting, pod, nodes = self._cache, self._waiting, waiter.pod, improved.nodes
        # The headroom counts a pod's own hold as taken.
        headroom = None if cache.held(pod.uid) else improved.headroom
        if not nodes or (headroom and not headroom.may_take(waiter.demand)):
            return []
        if cache.exceeds_quota(pod, waiter.demand):
            return []
        improved.tries += 1
        if waiter.is_guessed:
            waiter.nodes = waiting.open_nodes.of(pod)
        if waiter.nodes is None:
            return nodes
        passed = [n for n in nodes if n in waiter.nodes or waiting.may_have_opened(n, waiter)]
        if crowded := waiter.crowded:
            small = [node for node in nodes if node in crowded.nodes]
            passed += [offer.node for offer in cache.decide(pod, crowded.together, small).offers]
        return passed

    def _promise(self, waiter: Waiter, nodes: list[str], version: int) -> bool:
        """Keep room for the pod on one of these nodes, which had improved by `version`."""
        cache, promised, pod, demand = self._cache, self._promised, waiter.pod, waiter.demand
        if len(nodes) > _TRIED_ONE_BY_ONE:
            # Enough to have one of which nothing is promised yet.
            nodes = cache.rank(pod, demand, nodes).best(len(promised.changed_nodes) + 1)
        fitting = [offer.node for offer in cache.decide(pod, demand, nodes).offers] if nodes else []
        if not fitting:
            waiter.tried_at = version
            return False
        offers = promised.try_out(demand, fitting, promised.allowed(pod)).offers
        if not offers:
            # It stays in line, since the pod that was promised its room may be stuck on CPU.
            return False
        # If the stock filters stop it now we won't hear, and needn't wake it again.
        waiter.tried_at, waiter.nodes, waiter.crowded = cache.version, frozenset(), None
        promised.add(PodInfo(pod, offers[0].node, offers[0].placement.holding, host_of(pod)))
        return True
