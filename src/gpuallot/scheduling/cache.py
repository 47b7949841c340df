"""The scheduler's one view of the cluster. No I/O and no clock: it is told things, and asked.

Informers call the `on_` methods, so all of it is rebuilt from the API server after a restart,
except reservations and expected claims, which are soon over. Ask "what if" of a `snapshot()`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from gpuallot.dialects import demand_or_none, read_demand
from gpuallot.model.cards import GPUNode
from gpuallot.model.claims import ResourceClaim
from gpuallot.model.demand import PodDemand, Policy
from gpuallot.model.gang import GangKey
from gpuallot.model.ledger import Holding, Ledger
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.model.queue import Queue
from gpuallot.model.quota import ResourceQuota
from gpuallot.model.usage import CARD, NO_USAGE, Usage, capacity_of
from gpuallot.placement.cards import Placement
from gpuallot.placement.hosts import Host, host_of
from gpuallot.placement.nodes import Decision, Offer
from gpuallot.placement.placer import Placer
from gpuallot.placement.quota import Account
from gpuallot.placement.ranking import Ranking
from gpuallot.placement.refusal import Cause, Refusal, Unavailable
from gpuallot.scheduling.claims import Claimed, as_expected, is_later
from gpuallot.scheduling.holdings import NodeInfo, PodInfo
from gpuallot.scheduling.host_resources import Hosting
from gpuallot.scheduling.idleness import Idleness
from gpuallot.scheduling.opt_ins import OptIns
from gpuallot.scheduling.queues.tree import Balance, QueueTree
from gpuallot.scheduling.quota_usage import Accounts
from gpuallot.scheduling.reservations import Expected, Reservation, State
from gpuallot.scheduling.snapshot import Engine, Snapshot, View


def concerns_gpus(pod: Pod) -> bool:
    return pod.grant_text is not None or demand_or_none(pod) is not None


class Cache(View):
    """Who has which cards, and what that leaves of each node and quota."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(Engine())
        self.policy = policy
        # Counts the changes that could let a waiting pod fit.
        self.version = 1
        # By queue: the mean of its use, in millionths of a card, in which older use counts less.
        self.history: dict[str, float] = {}
        # Counts the changes to GPUNodes.
        self.specs_version = 0
        # How many tenants have each priority.
        self.priorities: Counter[int] = Counter()
        # By the pod's UID, and by the claim's. Only the cache writes these.
        self.reservations: dict[str, Reservation] = {}
        self.expected: dict[str, Expected] = {}
        self._nodes: dict[str, NodeInfo] = {}
        # By UID: the GPU pods that are counted on a node, and those that the watch shows unbound.
        self._tenants: dict[str, PodInfo] = {}
        self._unbound: dict[str, PodInfo] = {}
        # Those of the first that came to their node without us, and wait there for a grant.
        self._ungranted: dict[str, Pod] = {}
        # The UIDs of the bound pods whose shares, or claims, are background ones.
        self._background: set[str] = set()
        self.hosting = Hosting(self._engine.stale)
        self.opt_ins = OptIns()
        self.idle = Idleness(self.opt_ins)
        self._accounts = Accounts()
        self._queues: dict[str, Queue] = {}
        self._teams = self._engine.teams
        self.claimed = Claimed(self._accounts, self._teams)
        self._capacity: Usage | None = None
        # The version at which each GPU node last changed for the better; they stand in that order.
        self._node_versions: dict[str, int] = {}

    # News from the informers.

    def on_gpu_node(self, old: GPUNode | None, new: GPUNode | None) -> None:
        self.specs_version += 1
        self._capacity = None
        if old:
            self._edit(old.name).spec = None
            self._tidy(old.name)
            self.improved(old.name)
        if new:
            self._edit(new.name).spec = new.spec.with_cordons()
            self.claimed.on_gpu_node(new.name, new.spec)
            self._count_claims(new.name)
            self.improved(new.name)
            node = self._nodes[new.name]
            for uid in (*node.pods, *node.claims) if self._queues else ():
                self._teams.resize(uid, new.spec, self.version)

    def on_agent(self, node: str, *, alive: bool) -> None:
        if alive != (node in self._nodes and self._nodes[node].alive):
            self._edit(node).alive = alive
            self._tidy(node)
            self.improved(node)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        self.hosting.on_node(old, new)

    def set_room(self, node: str, room: Host) -> None:
        """State the CPU and RAM of an empty node for which there is no Node."""
        self.hosting.offer(node, room)

    def on_quota(self, old: ResourceQuota | None, new: ResourceQuota | None) -> None:
        if old and new and old.spec == new.spec:
            return
        if old:
            self.version += 1
        self._accounts.on_quota(old, new, self.version)

    def set_queues(self, queues: Iterable[Queue]) -> None:
        """Replace all Queues. Pods that hold cards keep them, and may count against others."""
        had_queues = bool(self._queues)
        self._queues = {queue.name: queue for queue in queues}
        self.version += 1
        for name, queue in self._queues.items():
            if queue.status.history:
                self.history.setdefault(name, queue.status.history.cards * CARD)
        self._teams.set_tree(QueueTree(self._queues.values()), self.version)
        if self._queues and not had_queues:
            for name, node in list(self._nodes.items()):
                for info in node.pods.values():
                    self._teams.charge(info, node.spec)
                if node.claims:
                    self._count_claims(name)

    def set_kueue(self, *, installed: bool) -> None:
        """Say whether the cluster has Kueue. Until told, the cache believes its labels."""
        if installed != self._teams.has_kueue:
            self._teams.has_kueue = installed
            if self._queues:
                self.set_queues(self._queues.values())

    def set_group_queue(self, group: GangKey, queue: str | None) -> None:
        """Note the queue that a group's object names, for those of its pods that name none."""
        self._teams.set_group_queue(group, queue or "")

    def on_pod(self, old: Pod | None, new: Pod | None) -> bool:
        """Count any pod as it now is. Returns whether it concerns GPUs, or did."""
        pod = new or old
        if pod is None:
            return False
        info = self.read(new) if new and not new.finished else None
        if self.claimed.on_pod(pod.uid, info) and info:
            self._count_claims_of(info)
        if info and info.node and info.is_background:
            self._background.add(pod.uid)
        else:
            self._background.discard(pod.uid)
        was_unbound = self._unbound.pop(pod.uid, None) is not None
        if info and (info.holding or info.demand):
            self._on_gpu_pod(info, is_new=old is None)
            return True
        # An unbound pod may be older news than the copy for which room was reserved.
        if info and not info.node and not was_unbound:
            return False
        had_gpus = was_unbound or pod.uid in self._tenants
        self.remove(pod.uid)
        if info and info.node:
            # A pod without GPUs takes CPU and RAM that cards need.
            self.hosting.admit(pod.uid, info.node, info.host, stays=pod.belongs_to_its_node)
            if not (old and old.spec.node_name):
                self._engine.arrivals.add(info)
        else:
            self.hosting.dismiss(pod.uid)
        return had_gpus

    def _on_gpu_pod(self, info: PodInfo, *, is_new: bool) -> None:
        pod = info.pod
        if is_new:
            self._engine.arrivals.add(info)
        if not info.node:
            # It may be older news than its reservation, which therefore stays.
            self._unbound[pod.uid] = info
            return
        # Of a pod that was on its node before it was reserved, only the grant shows the write.
        sent = self.reservation(pod.uid, State.BINDING)
        if not (sent and sent.pod.spec.node_name and pod.grant_text is None):
            self.reservations.pop(pod.uid, None)
            self.add(info)

    def on_claim(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        """Count a user's own claim, while it has cards."""
        self._recount(old, new)
        # A later version is either the write that was expected, or one that has forestalled it.
        due = self.expected.get(new.uid) if new else None
        if new and due and is_later(new, due.claim):
            self.forget_expected(new.uid)

    def improved(self, node: str) -> None:
        """Note that a pod which this node refused might now fit."""
        self.version += 1
        self._node_versions.pop(node, None)
        if node in self._nodes and self._nodes[node].spec:
            self._node_versions[node] = self.version

    # Pods, parsed once.

    def read(self, pod: Pod) -> PodInfo:
        """Parse the pod, unless the watch has brought one that asks the same."""
        node, holding = pod.spec.node_name, Holding.of_pod(pod)
        if known := self._parsed(pod):
            return known if known.pod is pod else replace(known, pod=pod)
        demand = None if node and holding else demand_or_none(pod, self.policy)
        return PodInfo(pod, node, holding, host_of(pod), demand)

    def demand_of(self, pod: Pod) -> PodDemand | None:
        """What the pod asks of cards. Raises BadDemandError."""
        known = self._parsed(pod)
        return known.demand if known and known.demand else read_demand(pod, self.policy)

    def _parsed(self, pod: Pod) -> PodInfo | None:
        known = self._unbound.get(pod.uid)
        if known is None or known.pod is pod:
            return known
        was, now = known.pod.metadata, pod.metadata
        same = was.annotations == now.annotations and was.labels == now.labels
        same = same and known.pod.status.phase == pod.status.phase
        return known if same and known.pod.spec == pod.spec else None

    # Questions.

    @property
    def balance(self) -> Balance:
        return self._teams.balance

    def holders_in(self, queue: str) -> list[PodInfo]:
        """The pods and claims that count against the queue itself, reserved ones included."""
        return list(self._teams.holders_in(queue))

    def capacity(self) -> Usage:
        """All GPUs that the GPUNodes list."""
        if self._capacity is None:
            specs = filter(None, (node.spec for node in self._nodes.values()))
            self._capacity = sum(map(capacity_of, specs), NO_USAGE)
        return self._capacity

    def is_limited(self, namespace: str) -> bool:
        """Whether a quota or a queue's limit may stop the namespace's pods."""
        return bool(self.accounts(namespace) or self.queues.limits_on(namespace))

    def without(self, *uids: str) -> Snapshot:
        """A snapshot in which these pods and claims have gone."""
        snapshot = self.snapshot()
        for uid in uids:
            snapshot.remove(uid)
        return snapshot

    def seen_by(self, pod: Pod) -> View:
        """The cluster as an unplaced pod finds it: its own hold is no obstacle to it."""
        return self.without(pod.uid) if self.held(pod.uid) else self

    def node(self, name: str) -> NodeInfo | None:
        return self._nodes.get(name)

    def nodes(self) -> list[str]:
        """Those that have a GPUNode."""
        return [name for name, node in self._nodes.items() if node.spec]

    def count_nodes(self) -> int:
        """How many have a GPUNode."""
        return len(self._node_versions)

    def holder(self, uid: str) -> PodInfo | None:
        return self._tenants.get(uid) or self.claimed.holder(uid)

    def tenants(self) -> list[PodInfo]:
        """Every GPU pod that is counted on a node."""
        return list(self._tenants.values())

    def running(self, uid: str) -> PodInfo | None:
        """The pod with this UID if it is bound and has cards, by a grant or by claims."""
        info = self._tenants.get(uid)
        if info and info.holding and info.pod.spec.node_name:
            return info
        user = self.claimed.user(uid)
        return user if user and self.claimed.used_by(user) else None

    def background(self) -> Iterator[PodInfo]:
        """The bound pods that hold only background shares."""
        return filter(None, map(self.running, self._background))

    @property
    def may_have_spare_work(self) -> bool:
        """Whether any pod is in the background or idle. See `spare`."""
        return bool(self._background or self.idle.seconds)

    def unplaced(self) -> Iterator[Pod]:
        """The pods that ask for cards and have none yet, on a node or not."""
        for uid, info in self._unbound.items():
            if not self.is_placed(uid):
                yield info.pod
        yield from self._ungranted.values()

    def host(self, name: str) -> Node | None:
        return self.hosting.nodes.get(name)

    def room(self, node: str) -> Host:
        return self.hosting.room(node)

    def accounts(self, namespace: str) -> list[Account]:
        return self._accounts.of(namespace)

    def all_accounts(self) -> list[Account]:
        return self._accounts.all()

    def placer(self) -> Placer:
        return self._engine.show(self)

    def ledger_beside(self, claim: ResourceClaim) -> Ledger | None:
        """What a claim has to fit in. Pods that are only about to be bound can choose again."""
        uids = (info.pod.uid for info in self.tenants_on(claim.node))
        passing = [uid for uid in uids if self.reservation(uid, State.HELD)]
        return self.without(*self.claimed.counted_as(claim), *passing).ledger(claim.node)

    def rank(self, pod: Pod, demand: PodDemand | None, nodes: Sequence[str]) -> Ranking:
        """Order many nodes for a pod that is not placed."""
        view = self.seen_by(pod)
        return view.placer().rank(demand, host_of(pod), nodes, view.allowed(pod))

    def rank_all(self, pod: Pod, demand: PodDemand) -> Ranking:
        """Order every GPU node, with no names to look up."""
        view = self.seen_by(pod)
        placer = view.placer()
        names, rows = self._engine.fleet()
        return placer.rank(demand, host_of(pod), names, view.allowed(pod), rows=rows)

    def offer(self, pod: Pod, demand: PodDemand, node: str) -> Offer | Refusal:
        """The node's best cards for the pod, or why it has none."""
        if self.is_placed(pod.uid):
            return _only(self.decide(pod, demand, [node]), node)
        view = self.seen_by(pod)
        return view.placer().offer(demand, node, view.allowed(pod))

    def offer_without(
        self, pod: Pod, demand: PodDemand, node: str, victims: Collection[str] = ()
    ) -> Offer | None:
        """What the node would offer once the pods with these UIDs had gone."""
        return self.without(pod.uid, *victims).fit(pod, demand, node)

    def decide(self, pod: Pod, demand: PodDemand, nodes: Iterable[str]) -> Decision:
        """Try node by node, with every refusal in full. `rank` is for many nodes."""
        if sent := self.reservation(pod.uid, State.BINDING):
            # That Binding may yet land, so the pod can have no other cards meanwhile.
            elsewhere = Unavailable(Cause.CLOSED, f"the pod is booked on {sent.node}")
            names = set(nodes)
            offers = [sent.offer] if sent.node in names else []
            return Decision(offers, dict.fromkeys(names - {sent.node}, elsewhere))
        if self.is_placed(pod.uid):
            bound = Unavailable(Cause.CLOSED, "the pod is already bound")
            return Decision([], dict.fromkeys(nodes, bound))
        view = self.seen_by(pod)
        return view.try_out(demand, nodes, view.allowed(pod))

    def exceeds_quota(self, pod: Pod, demand: PodDemand) -> bool:
        """Whether the pod's quota or queue refuses it on any cards."""
        allowed = self.seen_by(pod).allowed(pod)
        return bool(allowed and self.placer().least_excess(demand, allowed))

    def improved_since(self, version: int, namespace: str) -> list[str]:
        """The nodes on which a pod of that namespace, refused at `version`, might now fit."""
        if self._eased_since(namespace, version):
            return self.nodes()
        recent = reversed(self._node_versions)
        return list(takewhile(lambda node: self._node_versions[node] > version, recent))

    def has_improved(self, node: str, version: int, namespace: str) -> bool:
        """Whether the node is among those of `improved_since`."""
        return self._eased_since(namespace, version) or self._node_versions.get(node, 0) > version

    def _eased_since(self, namespace: str, version: int) -> bool:
        by_quota = self._accounts.eased_since(namespace, version)
        return by_quota or self._teams.eased_since(namespace, version)

    # Reservations.

    def reservation(self, uid: str, state: State) -> Reservation | None:
        """The pod's reservation, if it is in that state."""
        found = self.reservations.get(uid)
        return found if found and found.state is state else None

    def held(self, uid: str) -> Reservation | None:
        """The pod's reservation, if nothing has been sent for it yet."""
        found = self.reservations.get(uid)
        return found if found and found.state is not State.BINDING else None

    def is_placed(self, uid: str) -> bool:
        """Whether the pod is bound, or its Binding has been sent."""
        return uid in self._tenants and not self.held(uid)

    def hold(self, pod: Pod, offer: Offer, until: float, *, nominated: bool = False) -> None:
        """Keep room for a pod that is not placed, in place of any that was kept for it."""
        if self.is_placed(pod.uid):
            return
        if earlier := self.held(pod.uid):
            # Room that cost evictions must outlast a slow bind, or it would cost them again.
            until = max(until, earlier.until)
        self._take(pod, offer, State.NOMINATED if nominated else State.HELD, until)

    def hold_host(self, pod: Pod, node: str) -> None:
        """Keep CPU and RAM for a member of a gang that has no GPU, until it is bound or gone."""
        self.hosting.admit(pod.uid, node, host_of(pod))

    def release_host(self, uid: str) -> None:
        """Undo `hold_host`, for a pod that is not bound."""
        self.hosting.dismiss(uid)

    def reserve(
        self, pod: Pod, demand: PodDemand, node: str, settled_at: float
    ) -> Placement | Refusal:
        """Choose cards for a write and take them, in one step, so that no pod can come between."""
        if pod.spec.node_name and not self.reservation(pod.uid, State.BINDING):
            offer = _only(self.try_out(demand, [node], self.allowed(pod)), node)
        else:
            offer = self.still_held(pod, node) or self.offer(pod, demand, node)
        if isinstance(offer, Refusal):
            return offer
        self._take(pod, offer, State.BINDING, settled_at)
        return offer.placement

    def renew(self, reservation: Reservation, until: float) -> None:
        """Give it a new deadline. One that was made again since then stays as it is."""
        if self.reservations.get(reservation.pod.uid) is reservation:
            self.reservations[reservation.pod.uid] = reservation._replace(until=until)

    def cancel(self, reservation: Reservation) -> None:
        """Undo one that is known to hold nothing. One that was made again since then stays."""
        pod = reservation.pod
        if self.reservations.get(pod.uid) is reservation:
            self.remove(pod.uid)
            if pod.spec.node_name:
                self.add(self.read(pod))

    def release(self, uid: str) -> None:
        """Give up the room that is kept for the pod, unless its Binding has been sent."""
        if self.held(uid):
            self.remove(uid)

    def expect(self, claim: ResourceClaim, settled_at: float) -> None:
        """Count an allocation that is about to be written."""
        self.forget_expected(claim.uid)
        self.expected[claim.uid] = Expected(claim, settled_at)
        self._recount(None, as_expected(claim))

    def forget_expected(self, uid: str) -> None:
        if due := self.expected.pop(uid, None):
            self._recount(as_expected(due.claim), None)

    def _take(self, pod: Pod, offer: Offer, state: State, until: float) -> None:
        spec = self._nodes[offer.node].spec if offer.node in self._nodes else None
        self.reservations[pod.uid] = Reservation(pod, offer, state, until, spec)
        self.add(PodInfo(pod, offer.node, offer.placement.holding, host_of(pod)))

    def still_held(self, pod: Pod, node: str) -> Offer | None:
        """The cards that the filter chose a moment ago, if they are as good as they were."""
        hold, ledger = self.reservation(pod.uid, State.HELD), self.ledger(node)
        if not (hold and hold.node == node and ledger and hold.still_fits(ledger)):
            return None
        return None if any(a.used > a.limit for a in self.allowed(pod)) else hold.offer

    # Counting.

    def add(self, info: PodInfo) -> None:
        """Count the pod on its node and against its quotas, in place of any with its UID."""
        pod, known = info.pod, self._tenants.get(info.pod.uid)
        if known and not _counts_alike(known, info):
            self._uncount(known)
            known = None
        # With `known`, only the copy is newer: the usual case, as a reservation becomes a binding.
        node = self._nodes[info.node] if known else self._edit(info.node)
        self._tenants[pod.uid] = node.pods[pod.uid] = info
        self.hosting.admit(pod.uid, info.node, info.host, stays=pod.belongs_to_its_node)
        if not known:
            self.priorities[pod.spec.priority] += 1
        if info.holding:
            self._accounts.charge(pod, info.holding)
            self._teams.charge(info, node.spec)
        elif pod.status.phase == "Pending":
            self._ungranted[pod.uid] = pod
        else:
            self._ungranted.pop(pod.uid, None)

    def remove(self, uid: str) -> None:
        """Free all that the pod holds or has reserved."""
        self.reservations.pop(uid, None)
        if known := self._tenants.get(uid):
            self._uncount(known)

    def _uncount(self, info: PodInfo) -> None:
        pod = info.pod
        del self._tenants[pod.uid], self._edit(info.node).pods[pod.uid]
        self._ungranted.pop(pod.uid, None)
        self._tidy(info.node)
        self.priorities[pod.spec.priority] -= 1
        if not self.priorities[pod.spec.priority]:
            del self.priorities[pod.spec.priority]
        self.hosting.dismiss(pod.uid)
        if info.holding:
            self._accounts.refund(pod)
        self.improved(info.node)
        self._accounts.ease(pod.namespace, self.version)
        self._teams.refund(pod.uid, self.version)

    def _recount(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if new and self.claimed.get(new) is not None:
            return
        if old:
            self.claimed.remove(old)
            self._count_claims(old.node)
            self.improved(old.node)
            self._accounts.ease(old.metadata.namespace, self.version)
        if new:
            self.claimed.add(new, self._edit(new.node).spec)
            self._count_claims(new.node)

    def _count_claims(self, node: str) -> None:
        info = self._edit(node)
        before, info.claims = info.claims, {claim.uid: of for claim, of in self.claimed.on(node)}
        if self._queues:
            for uid, holding in before.items():
                if info.claims.get(uid) != holding:
                    self._teams.refund(uid, self.version + 1)
            for holder in filter(None, map(self.claimed.holder, info.claims)):
                self._teams.charge(holder, info.spec)
        self._tidy(node)

    def _count_claims_of(self, owner: PodInfo) -> None:
        """After a restart, claims may be counted before the pod whose queue they are in."""
        for claim in self.claimed.owned_by(owner) if self._queues else ():
            self.version += 1
            self._teams.refund(claim.pod.uid, self.version)
            self._teams.charge(claim, self.spec(claim.node))

    def _edit(self, name: str) -> NodeInfo:
        node = self._nodes.get(name) or self._nodes.setdefault(name, NodeInfo())
        node.forget_ledger()
        self._engine.stale.add(name)
        return node

    def _tidy(self, name: str) -> None:
        if self._nodes[name].is_empty:
            del self._nodes[name]


def _only(decision: Decision, node: str) -> Offer | Refusal:
    return decision.offers[0] if decision.offers else decision.refusals[node]


def _counts_alike(one: PodInfo, other: PodInfo) -> bool:
    """Whether two copies of a pod take the same of cards and of quota."""
    return (
        one.node == other.node
        and one.holding == other.holding
        and (one.holding is not None or one.demand == other.demand)
        # Of what quota scopes look at, only the deadline can change.
        and one.pod.spec.active_deadline_seconds == other.pod.spec.active_deadline_seconds
    )
