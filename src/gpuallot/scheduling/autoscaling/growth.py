"""Seat waiting pods on a snapshot that gains a node whenever one is needed. No I/O and no clock."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from enum import Enum, auto
from typing import Final, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuallot.dialects import is_resource
from gpuallot.model import names
from gpuallot.model.autoscaling import HOSTNAME
from gpuallot.model.demand import Constraints, PodDemand, Policy
from gpuallot.model.ledger import Ledger
from gpuallot.model.objects import LabelSelector
from gpuallot.model.pod import Affinity, NodeAffinity, Pod, PodSpec
from gpuallot.placement.cards import Placement
from gpuallot.placement.hosts import Host, refuse_node
from gpuallot.placement.nodes import Offer, try_node
from gpuallot.scheduling.autoscaling.pools import Pool, plain_spec
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo

# The size of a card of which nothing is known. It decides only what the pod counts for in a limit.
_GUESSED_MIB: Final = 16 * 1024


class Wanted(NamedTuple):
    """A waiting pod, with the keys by which it is like others."""

    info: PodInfo
    # Only its selectors, required node affinity and tolerations.
    nodes: PodSpec
    # The pods beside which it won't run.
    shuns: tuple[LabelSelector, ...]
    # Its gang's key and the label of the domain, for a gang that has to start in one.
    domain: tuple[str, str] | None
    # Equal for pods that may share an imagined node.
    where: Hashable
    # Equal for pods that fit in the same places.
    shape: Hashable

    @classmethod
    def of(cls, info: PodInfo, domain: tuple[str, str] | None = None) -> "Wanted":
        spec = info.pod.spec
        # Admission adds a toleration for each resource, which would set the dialects apart.
        tolerations = tuple(each for each in spec.tolerations if not is_amount(each.key))
        affinity = Affinity(NodeAffinity(required=spec.affinity.node_affinity.required))
        nodes = PodSpec(
            node_selector=spec.node_selector, affinity=affinity, tolerations=tolerations
        )
        shuns = tuple(
            term.label_selector
            for term in spec.affinity.pod_anti_affinity.required
            if term.topology_key == HOSTNAME and term.label_selector
        )
        where = msgspec.json.encode((nodes, shuns, domain), order="sorted")
        asks = msgspec.json.encode(info.demand, order="sorted")
        shape = where, asks, info.host, info.pod.namespace if shuns else ""
        return cls(info, nodes, shuns, domain, where, shape)

    @property
    def has_shares(self) -> bool:
        demand = self.info.demand
        return demand is not None and not all(each.whole for each in demand.containers.values())


class Seat(NamedTuple):
    """Where a waiting pod was put."""

    wanted: Wanted
    node: str
    placement: Placement
    # What the node was made from. None for one that exists.
    pool: Pool | None

    @property
    def is_guess(self) -> bool:
        """Whether its node is of no pool that is known."""
        return self.pool is not None and _is_guess(self.pool)


class NoSeat(Enum):
    OVER_LIMIT = auto()
    NO_POOL = auto()


class Growth:
    """The cluster as it would have to grow. It only fills, so no refusal is tried again."""

    def __init__(self, cache: Cache, pools: Sequence[Pool]) -> None:
        """`pools` are tried in turn."""
        self.view = cache.snapshot()
        self._cache = cache
        self._pools = pools
        # The imagined nodes: by `Wanted.where`, and each one's pool.
        self._added: dict[Hashable, list[str]] = {}
        self._made_from: dict[str, Pool] = {}
        self._selected: dict[Hashable, list[Pool]] = {}
        # All by `Wanted.shape`: the nodes still worth a try, and how many imagined ones it has had.
        self._open: dict[Hashable, deque[str]] = {}
        self._offered: dict[Hashable, int] = {}
        self._fitting: dict[Hashable, list[Pool]] = {}

    def seat(self, wanted: Wanted) -> Seat | NoSeat:
        """Put a pod that has a demand on the first node with room, or else on a new one."""
        nodes, is_over = self._worth_trying(wanted), False
        while nodes:
            outcome = self._try(wanted, nodes[0])
            if isinstance(outcome, Seat):
                return outcome
            if outcome is NoSeat.OVER_LIMIT:
                # A limit may allow it a part of a larger card, or a card of another model.
                is_over = True
                break
            nodes.popleft()
        for pool in self.pools_for(wanted) or self._guess(wanted):
            # No Node can have such a name.
            node = f"new node {len(self._made_from)}"
            self.view.add_node(node, pool.spec, pool.room)
            self._made_from[node] = pool
            outcome = self._try(wanted, node)
            if isinstance(outcome, Seat):
                self._added.setdefault(wanted.where, []).append(node)
                return outcome
            del self._made_from[node]
            is_over = is_over or outcome is NoSeat.OVER_LIMIT
        return NoSeat.OVER_LIMIT if is_over else NoSeat.NO_POOL

    def unseat(self, seats: Iterable[Seat]) -> None:
        for seat in seats:
            self.view.remove(seat.wanted.info.pod.uid)
            self._open.clear()
            self._offered.clear()

    def selected_by(self, wanted: Wanted) -> list[Pool]:
        """The pools that the pod's selectors and tolerations allow."""
        if wanted.where not in self._selected:
            pod = wanted.info.pod
            self._selected[wanted.where] = [p for p in self._pools if not refuse_node(pod, p.node)]
        return self._selected[wanted.where]

    def pools_for(self, wanted: Wanted) -> list[Pool]:
        """The known pools of which an empty node would take the pod."""
        if wanted.shape not in self._fitting:
            demand, host = wanted.info.demand, wanted.info.host
            self._fitting[wanted.shape] = [
                pool
                for pool in self.selected_by(wanted)
                if demand and _holds(pool.room, host) and _takes(pool, demand)
            ]
        return self._fitting[wanted.shape]

    def _guess(self, wanted: Wanted) -> list[Pool]:
        """A pool made to measure, unless the pod is known to want other cards than it would get.

        Otherwise a misspelt model would have an autoscaler buy one node of every type.
        """
        demand, selected = wanted.info.demand, self.selected_by(wanted)
        if demand is None:
            return []
        each = demand.containers
        one_card = replace(demand, containers={n: replace(d, cards=1) for n, d in each.items()})
        if selected and not any(_takes(pool, one_card) for pool in selected):
            return []
        spec = plain_spec(
            model="",
            cards=sum(d.cards for d in each.values()),
            memory_mib=max(_GUESSED_MIB, *(d.memory_mib for d in each.values())),
        )
        return [Pool(labels={}, taints=(), spec=spec, room=wanted.info.host)]

    def _worth_trying(self, wanted: Wanted) -> deque[str]:
        shape, info = wanted.shape, wanted.info
        if shape not in self._open:
            # A gang that must be in one domain, and still waits, has no use for what is scattered.
            nodes = [] if wanted.domain else self._cache.nodes()
            ranking = self._cache.placer().rank(info.demand, info.host, nodes) if nodes else None
            self._open[shape] = deque(ranking.best(len(nodes)) if ranking else ())
        added = self._added.get(wanted.where, [])
        self._open[shape].extend(added[self._offered.get(shape, 0) :])
        self._offered[shape] = len(added)
        return self._open[shape]

    def _try(self, wanted: Wanted, node: str) -> Seat | NoSeat:
        view, info, pool = self.view, wanted.info, self._made_from.get(node)
        pod, ledger, host = info.pod, view.ledger(node), self._cache.host(node)
        if not (info.demand and ledger and _holds(view.room(node), info.host)):
            return NoSeat.NO_POOL
        if not pool and (host is None or refuse_node(pod, host)):
            return NoSeat.NO_POOL
        if wanted.shuns and any(_shuns(wanted, each.pod) for each in view.tenants_on(node)):
            return NoSeat.NO_POOL
        # Whatever its policy, a pod that fits beside others needs no new card.
        demand = replace(info.demand, policy=Policy.PACK, card_policy=None)
        if pool and _is_guess(pool):
            demand = _on_any_cards(demand)
        offer = try_node(demand, node, ledger)
        if not isinstance(offer, Offer):
            return NoSeat.NO_POOL
        if view.allowed(pod) and not view.fit(pod, demand, node):
            return NoSeat.OVER_LIMIT
        view.add(PodInfo(pod, node, offer.placement.holding, info.host))
        return Seat(wanted, node, offer.placement, pool)


def is_amount(resource: str) -> bool:
    """Whether it is part of a demand, or of our edits to one, and no count of whole cards."""
    if resource == names.NVIDIA_GPU or names.is_mig(resource):
        return False
    return is_resource(resource) or resource.startswith((f"{names.GROUP}/", names.GPU_MARK))


def _holds(room: Host, host: Host) -> bool:
    left = room - host
    return (left.cpu_milli >= 0 or not host.cpu_milli) and (left.ram_mib >= 0 or not host.ram_mib)


def _is_guess(pool: Pool) -> bool:
    return not pool.spec.cards[0].model


def _takes(pool: Pool, demand: PodDemand) -> bool:
    return isinstance(try_node(demand, "", Ledger.of(pool.spec, ())), Offer)


def _shuns(wanted: Wanted, other: Pod) -> bool:
    is_neighbour = other.namespace == wanted.info.pod.namespace
    return is_neighbour and any(each.selects(other.metadata.labels) for each in wanted.shuns)


def _on_any_cards(demand: PodDemand) -> PodDemand:
    containers = {n: replace(d, constraints=Constraints()) for n, d in demand.containers.items()}
    return replace(demand, containers=containers, required=(), preferred=(), fabric=())
