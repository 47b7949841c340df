"""Find running pods new places, one by one, on a snapshot."""

from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final, NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace

from gpuallot.dialects import demand_or_none
from gpuallot.model.demand import PodDemand, Policy
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod
from gpuallot.placement.cards import avoiding
from gpuallot.placement.fleet import FITS, Flags
from gpuallot.placement.hosts import NO_HOST
from gpuallot.placement.nodes import Offer
from gpuallot.placement.quota import Allowance
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.consolidation.rules import Rules
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.planning.request import Request
from gpuallot.scheduling.planning.trial import Setting, Trial, settled
from gpuallot.scheduling.snapshot import View

_T = TypeVar("_T")
# A search that pauses after each small step, so that control can serve the scheduler meanwhile.
Steps: TypeAlias = Generator[None, None, _T]

# So many nodes that have the cards and the CPU are tried for one pod.
TRIED_NODES: Final = 16


def finish(steps: Steps[_T]) -> _T:
    """Run a search with no pause."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: _T = end.value
        return result


class Move(NamedTuple):
    """A running pod, and the place for its replacement."""

    old: PodInfo
    offer: Offer

    @property
    def new(self) -> PodInfo:
        """The pod as it would count in that place."""
        return settled(self.old, self.offer.node, self.offer)


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The cluster, and what one search has to leave alone."""

    cache: Cache
    planner: Planner
    rules: Rules
    most_moves: int
    # Nodes that take no moved pod, such as those that are kept for a job.
    shut: frozenset[str] = frozenset()
    # By a pod's UID: the nodes that it can't use, and why it can't move at all. Both come from
    # checks that need more than the cache, such as those of volumes.
    refused: dict[str, frozenset[str]] = field(default_factory=dict)
    stuck: dict[str, str] = field(default_factory=dict)

    @cached_property
    def setting(self) -> Setting:
        return self.planner.setting()

    def why_stays(self, pod: Pod) -> str | None:
        return self.stuck.get(pod.uid) or self.rules.why_stays(pod)


def demand_to_move(pod: Pod) -> PodDemand | None:
    """What the pod's replacement will ask for. Its own policy gives way, or `spread` would undo."""
    demand = demand_or_none(pod)
    return demand and replace(demand, policy=Policy.FIT, card_policy=None)


def largest_first(pods: Iterable[PodInfo]) -> list[PodInfo]:
    def size(info: PodInfo) -> int:
        return info.holding.total().memory_mib if info.holding else 0

    return sorted(pods, key=size, reverse=True)


class Rehoming:
    """A set of moves in the making.

    A new place is free before any pod has gone, since a pod that leaves goes on holding its cards
    here. So no move depends on another, and they can be made in any order, or only in part.
    """

    def __init__(self, scope: Scope) -> None:
        self.view = scope.cache.snapshot()
        self.moves: list[Move] = []
        self._scope = scope
        self._lifted: list[PodInfo] = []

    def lift(self, info: PodInfo) -> None:
        """Free the pod's quota, CPU and RAM for its replacement, but not its cards."""
        self.view.remove(info.pod.uid)
        self.view.add(_leaving(info))
        self._lifted.append(info)

    def undo(self, kept: int) -> None:
        """Put back all pods but the first so many that were lifted."""
        del self.moves[kept:]
        while len(self._lifted) > kept:
            info = self._lifted.pop()
            self.view.remove(_leaving(info).pod.uid)
            self.view.add(info)

    def open_to(self, info: PodInfo, demand: PodDemand) -> Flags:
        """For each of the sites, whether its labels and taints let the pod's replacement in."""
        scope, sites = self._scope, self._scope.setting.sites
        shut = scope.shut | scope.refused.get(info.pod.uid, frozenset())
        passes: Flags = sites.filtered(self._request(info, demand).shapes[0]).causes == FITS
        return passes & ~sites.flags(shut)

    def place_among(self, info: PodInfo, nodes: Sequence[str]) -> bool:
        """Give a lifted pod the place on these nodes that strands the least."""
        demand, view, positions = demand_to_move(info.pod), self.view, self._positions
        if demand is None:
            return False
        is_open = self.open_to(info, demand)
        nodes = [node for node in nodes if node in positions and is_open[positions[node]]]
        if not nodes:
            return False
        ranking = view.placer().rank(demand, info.host, nodes, view.allowed(info.pod))
        roomy = (node for node in ranking.best(len(nodes)) if has_host_room(view, info, node))
        tried = zip(range(TRIED_NODES), roomy, strict=False)
        return any(self.place(info, demand, node) for _, node in tried)

    def place(
        self, info: PodInfo, demand: PodDemand, node: str, not_on: Collection[str] = ()
    ) -> bool:
        """Give a lifted pod a place on the node, on none of the cards with these UUIDs."""
        request = self._request(info, avoiding(demand, tuple(not_on)) if not_on else demand)
        offer = Trial(self.view, self._scope.setting, request).offer(0, self._positions[node])
        if not isinstance(offer, Offer):
            return False
        self.moves.append(Move(info, offer))
        self.view.add(self.moves[-1].new)
        return True

    def keep_host(self, move: Move) -> None:
        """For moves that are made in turn: no later one may count on this pod's CPU and RAM."""
        if move.offer.node != move.old.node:
            self.view.add(replace(_leaving(move.old), host=move.old.host))

    @property
    def _positions(self) -> Mapping[str, int]:
        return self._scope.setting.sites.positions

    def _request(self, info: PodInfo, demand: PodDemand) -> Request:
        unbound = replace(info.pod, spec=replace(info.pod.spec, node_name=""))
        job = Job.of_one(PodInfo(unbound, "", None, info.host, demand))
        return Request(job, self._scope.setting.channels)


def _leaving(info: PodInfo) -> PodInfo:
    """A pod's cards alone. It is in no namespace, and so under no quota."""
    nobody = Pod(metadata=Metadata(namespace="", uid=f"leaving/{info.pod.uid}"))
    return PodInfo(nobody, info.node, info.holding, NO_HOST)


def offer_on(
    view: View,
    demand: PodDemand,
    node: str,
    cards: Collection[str],
    *,
    allowed: Sequence[Allowance],
) -> Offer | None:
    """What these very cards of the node offer, if they have room."""
    ledger = view.ledger(node)
    if ledger is None:
        return None
    others = tuple(card.uuid for card in ledger.node.cards if card.uuid not in cards)
    return next(iter(view.try_out(avoiding(demand, others), [node], allowed).offers), None)


def still_possible(
    scope: Scope, moves: Sequence[Move], members: Sequence[tuple[PodInfo, PodDemand | None]] = ()
) -> bool:
    """Whether a plan holds in the cache as it now is. It makes room for `members`."""
    cache, view = scope.cache, scope.cache.snapshot()
    for move in moves:
        now = cache.holder(move.old.pod.uid)
        if now is None or scope.why_stays(now.pod):
            return False
        view.remove(now.pod.uid)

    def takes(info: PodInfo, demand: PodDemand | None) -> bool:
        cards, allowed = info.holding.charges if info.holding else {}, view.allowed(info.pod)
        if cards and not (demand and offer_on(view, demand, info.node, cards, allowed=allowed)):
            return False
        has_room = has_host_room(view, info, info.node)
        view.add(info)
        return has_room

    if not all(takes(member, demand) for member, demand in members):
        return False
    for move in moves:
        view.add(_leaving(move.old))
    return all(takes(move.new, demand_to_move(move.old.pod)) for move in moves)


def has_host_room(view: View, info: PodInfo, node: str) -> bool:
    """Whether the node has the CPU and RAM for the pod."""
    asks, room = info.host, view.room(node)
    return asks.cpu_milli <= max(room.cpu_milli, 0) and asks.ram_mib <= max(room.ram_mib, 0)
