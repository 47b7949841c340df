"""Ask "what if" of a cluster, without changing the cache and without copying it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.demand import PodDemand
from gpuallot.model.ledger import NOTHING, Charge, Ledger
from gpuallot.model.pod import Pod
from gpuallot.model.usage import NO_USAGE, Usage
from gpuallot.placement.fleet import Ints
from gpuallot.placement.hosts import Host
from gpuallot.placement.nodes import Decision, Memo, Offer, decide
from gpuallot.placement.placer import Placer
from gpuallot.placement.quota import Account, Allowance, allowances, charged, refunded
from gpuallot.placement.refusal import Refusal
from gpuallot.scheduling.arrivals import Arrivals
from gpuallot.scheduling.holdings import NodeInfo, PodInfo
from gpuallot.scheduling.queues.tree import Balance, Membership, QueueTree
from gpuallot.scheduling.queues.usage import QueueUsage


class View(ABC):
    """The questions that the cache and its snapshots both answer."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    @abstractmethod
    def node(self, name: str) -> NodeInfo | None:
        """For reading only."""

    @abstractmethod
    def holder(self, uid: str) -> PodInfo | None:
        """The pod or claim that is counted under this UID."""

    @abstractmethod
    def room(self, node: str) -> Host:
        """The CPU and RAM that are free on it."""

    @abstractmethod
    def accounts(self, namespace: str) -> list[Account]:
        """Its quotas, with what is used of each."""

    @abstractmethod
    def placer(self) -> Placer:
        """Ranks many nodes at once. Ask anew after any change, or any use of another view."""

    @property
    @abstractmethod
    def balance(self) -> Balance:
        """What each queue holds, reservations included. For reading only."""

    def snapshot(self) -> "Snapshot":
        return Snapshot(self, self._engine)

    @property
    def queues(self) -> QueueTree:
        return self.balance.tree

    def membership(self, pod: Pod) -> Membership | None:
        return self._engine.teams.membership(pod)

    def queue_of(self, pod: Pod) -> str | None:
        """The queue that the pod counts against. None with no Queue, and for a pod of Kueue's."""
        found = self.membership(pod)
        return found.queue if found else None

    def barred(self, pod: Pod) -> str | None:
        """Why the pod is in no queue that it may use, and so gets no cards."""
        found = self.membership(pod)
        return found.barred if found else None

    def usage(self, queue: str) -> Usage:
        """What the queue and those below it hold."""
        return self.balance.used(queue)

    def usage_of(self, info: PodInfo) -> Usage:
        """What a holding on its node counts as, whether or not it is counted yet."""
        return self._engine.teams.usage_of(info, self.spec(info.node))

    def least_usage(self, demand: PodDemand) -> Usage:
        """The least that the demand could count as, whatever its cards."""
        return self.placer().least(demand)[1]

    def refuse_together(
        self, wanted: Sequence[tuple[Pod, PodDemand, int]], *, idle: bool = False
    ) -> Refusal | None:
        """The quota or limit that refuses so many of each of these pods, whatever their cards.

        With `idle`, nothing else is taken to be used.
        """
        sums: dict[Allowance, tuple[Charge, Usage]] = {}
        for pod, demand, count in wanted:
            for each in self.allowed(pod):
                total, parts = self.placer().least(demand)
                # What a key leaves out of one pod, it leaves out of each.
                shares = max(0, total.shares - each.exempt)
                total = Charge(total.memory_mib * count, total.compute * count, shares * count)
                key = replace(each, exempt=0, used=0 if idle else each.used)
                before = sums.get(key, (NOTHING, NO_USAGE))
                sums[key] = before[0] + total, before[1] + parts * count
        return next(filter(None, (each.excess(*asked) for each, asked in sums.items())), None)

    def spec(self, node: str) -> GPUNodeSpec | None:
        info = self.node(node)
        return info.spec if info else None

    def ledger(self, node: str) -> Ledger | None:
        """What is taken of the node's cards; None where it has no GPUNode."""
        info = self.node(node)
        return info.ledger() if info else None

    def tenants_on(self, node: str) -> Collection[PodInfo]:
        info = self.node(node)
        return info.pods.values() if info else ()

    def allowed(self, pod: Pod) -> list[Allowance]:
        """The limits of the quotas that cover the pod, and of its queue and those above."""
        accounts, member = self.accounts(pod.namespace), self.membership(pod)
        allowed = allowances(pod, accounts) if accounts else []
        return allowed + self.balance.allowances(member) if member else allowed

    def try_out(
        self, demand: PodDemand, nodes: Iterable[str], allowed: Sequence[Allowance]
    ) -> Decision:
        """Try the demand on each node, with every refusal in full."""
        ledgers = {node: self.ledger(node) for node in nodes}
        return decide(demand, ledgers, allowed, self._engine.memo)

    def fit(self, pod: Pod, demand: PodDemand, node: str) -> Offer | None:
        """The node's cards for the pod, if they and its quota have room."""
        offers = decide(demand, {node: self.ledger(node)}, self.allowed(pod)).offers
        return offers[0] if offers else None


class Engine:
    """What a cache shares with its snapshots: arrays, remembered answers, and pods' queues."""

    def __init__(self) -> None:
        self.memo = Memo()
        self.arrivals = Arrivals()
        self.teams = QueueUsage()
        # The nodes whose rows are out of date.
        self.stale: set[str] = set()
        self._placer = Placer()
        # The nodes whose rows show a snapshot, and not the cache.
        self._overlaid: Collection[str] = ()
        self._fleet: tuple[list[str], Ints] | None = None

    def show(self, view: View, overlaid: Collection[str] = ()) -> Placer:
        """Bring the arrays to that view. A snapshot passes the same `overlaid` each time."""
        if overlaid is not self._overlaid:
            self.stale.update(self._overlaid, overlaid)
            self._overlaid = overlaid
        for node in self.stale:
            ledger = view.ledger(node)
            if bool(ledger) != bool(self._placer.fleet.row(node)):
                self._fleet = None
            if ledger:
                self._placer.put(node, ledger, view.room(node))
            else:
                self._placer.fleet.drop(node)
        self.stale.clear()
        self.arrivals.teach(self._placer)
        return self._placer

    def fleet(self) -> tuple[list[str], Ints]:
        """Every GPU node that was last shown, by name, and its row."""
        if self._fleet is None:
            names = sorted(self._placer.fleet.names())
            self._fleet = names, self._placer.fleet.rows(names)
        return self._fleet


class Snapshot(View):
    """The cache, or another snapshot, with some pods added or removed.

    It copies a node, a namespace's quotas or the queues' sums when it first changes them, and reads
    all else from below. So a snapshot that is kept while that changes sees only part of the news.
    """

    def __init__(self, cache: View, engine: Engine) -> None:
        super().__init__(engine)
        self._cache = cache
        self._nodes: dict[str, NodeInfo] = {}
        self._rooms: dict[str, Host] = {}
        self._accounts: dict[str, list[Account]] = {}
        # By UID. None for one that was removed.
        self._holders: dict[str, PodInfo | None] = {}
        # The nodes that have changed since the placer was last asked for.
        self._stale: set[str] = set()
        self._balance: Balance | None = None
        # The nodes that differ from the cache, here or in a snapshot below.
        self._overlaid: set[str] = set()
        # Counts its changes, by which a snapshot above knows to show them.
        self._edits = 0
        self._edits_seen: dict[int, int] = {}

    @property
    def balance(self) -> Balance:
        return self._balance or self._cache.balance

    @property
    def changed_nodes(self) -> Collection[str]:
        return self._nodes.keys()

    def node(self, name: str) -> NodeInfo | None:
        return self._nodes.get(name) or self._cache.node(name)

    def holder(self, uid: str) -> PodInfo | None:
        return self._holders[uid] if uid in self._holders else self._cache.holder(uid)

    def room(self, node: str) -> Host:
        return self._rooms.get(node) or self._cache.room(node)

    def accounts(self, namespace: str) -> list[Account]:
        return self._accounts.get(namespace) or self._cache.accounts(namespace)

    def placer(self) -> Placer:
        below = self._cache
        while isinstance(below, Snapshot):
            if self._edits_seen.get(id(below)) != below._edits:
                self._edits_seen[id(below)] = below._edits
                self._stale.update(below._nodes)
            below = below._cache
        self._overlaid |= self._stale
        self._engine.stale |= self._stale
        self._stale.clear()
        return self._engine.show(self, self._overlaid)

    def add(self, info: PodInfo) -> None:
        """Count the pod on its node and against its quotas, in place of any with its UID."""
        pod = info.pod
        self.remove(pod.uid)
        self._holders[pod.uid] = self._edit(info.node).pods[pod.uid] = info
        self._rooms[info.node] = self.room(info.node) - info.host
        accounts = self.accounts(pod.namespace)
        if info.holding and accounts:
            self._accounts[pod.namespace] = charged(accounts, [(pod, info.holding)])
        if queue := self.queue_of(pod):
            self._own_balance().add(queue, self.usage_of(info))

    def add_node(self, name: str, spec: GPUNodeSpec, room: Host) -> None:
        """Imagine an empty node, whose agent is alive."""
        node = self._edit(name)
        node.spec, node.alive, self._rooms[name] = spec, True, room

    def add_room(self, node: str, host: Host) -> None:
        """Free CPU and RAM, such as those of a pod that has no GPU."""
        self._edit(node)
        self._rooms[node] = self.room(node) + host

    def remove(self, uid: str) -> None:
        """Free all that the pod or claim with this UID holds, if there is one."""
        info = self.holder(uid)
        if info is None:
            return
        self._holders[uid] = None
        node = self._edit(info.node)
        node.pods.pop(uid, None)
        node.claims.pop(uid, None)
        self._rooms[info.node] = self.room(info.node) + info.host
        accounts = self.accounts(info.pod.namespace)
        if info.holding and accounts:
            self._accounts[info.pod.namespace] = refunded(accounts, info.pod, info.holding)
        if queue := self.queue_of(info.pod):
            self._own_balance().remove(queue, self.usage_of(info))

    def _own_balance(self) -> Balance:
        self._balance = self._balance or self._cache.balance.copy()
        return self._balance

    def _edit(self, name: str) -> NodeInfo:
        if name not in self._nodes:
            known = self._cache.node(name)
            self._nodes[name] = known.copy() if known else NodeInfo()
        self._nodes[name].forget_ledger()
        self._stale.add(name)
        self._edits += 1
        return self._nodes[name]
