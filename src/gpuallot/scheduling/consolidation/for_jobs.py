"""Make room for a large pod or a gang that waits, by moving the fewest pods."""

from bisect import bisect_left, insort
from collections.abc import Collection
from math import inf
from typing import Final, NamedTuple

import numpy as np

from gpuallot.model.cards import Card
from gpuallot.model.demand import Demand
from gpuallot.model.ledger import NOTHING, Charge
from gpuallot.placement.fitting import obstacle
from gpuallot.placement.fleet import FITS
from gpuallot.placement.hosts import Host
from gpuallot.placement.mix import running_together
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.consolidation.moves import Move, Rehoming, Scope, Steps, largest_first
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job, bound_at
from gpuallot.scheduling.line.cluster import is_large
from gpuallot.scheduling.line.types import Kept
from gpuallot.scheduling.planning.plan import Candidate, JobPlan
from gpuallot.scheduling.planning.request import Request
from gpuallot.scheduling.snapshot import View

# A job that has only just come is often about to start anyway.
SETTLE_SECONDS: Final = 5.0
# Between two searches for one kind of job.
RETRY_SECONDS: Final = 5.0

# Victims are sought on so many of the nodes that look cheapest, and then on that many times more.
_NODES: Final = 8
_NODES_PER_MEMBER: Final = 2
_WIDER: Final = 6
# So often the search begins again, without a pod for which there was no place.
_ROUNDS: Final = 12
_HOLES: Final = 64


class RoomMade(NamedTuple):
    """A complete placement of a job, whose victims all have a new place."""

    plan: JobPlan
    moves: list[Move]


def is_worth_moves(view: View, job: Job) -> bool:
    """Whether it is a gang or a large pod. A small one soon finds room as others end."""
    demands = [info.demand for info in job.waiting if info.demand]
    return bool(demands) and (job.needed > 1 or is_large(view, demands[0]))


def kept_from(job: Job, kept: Kept | None) -> frozenset[str]:
    """The nodes that are left to empty for another job."""
    return kept.nodes if kept and kept.job.key != job.key else frozenset()


def make_room(scope: Scope, job: Job) -> Steps[RoomMade | None]:
    """The moves after which the job fits. None if there are none, or if it fits already."""
    if scope.most_moves < 1 or scope.planner.never_fits(job):
        return None
    request, free = Request(job, scope.planner.channels), _Free(scope.cache, scope.shut)
    if not _has_total_room(scope.cache, request, free):
        return None
    cheapest = yield from _cheapest_nodes(scope, request, free)
    count = _NODES + _NODES_PER_MEMBER * job.needed
    for _ in range(_ROUNDS):
        # Of equals the youngest go first, which have the least to lose.
        pods = sorted((info for each in cheapest[:count] for info in each), key=_youth)
        candidates = [Candidate(Job.of_one(info), cost=1) for info in pods]
        plan = None
        if candidates:
            plan = scope.planner.choose_victims(scope.cache, job, candidates, avoid=scope.shut)
        yield
        if plan is None:
            if count >= min(len(cheapest), _WIDER * _NODES + _NODES_PER_MEMBER * job.needed):
                return None
            count += (_WIDER - 1) * _NODES
            continue
        victims = [info for victim in plan.victims for info in victim.pods]
        if not 0 < len(victims) <= scope.most_moves:
            return None
        found = yield from _rehome(scope, plan, victims)
        if not isinstance(found, PodInfo):
            return RoomMade(plan, found)
        cheapest = [[info for info in each if info is not found] for each in cheapest]
        cheapest = [each for each in cheapest if _clearing_cost(scope, request, each, free) < inf]
    return None


def _youth(info: PodInfo) -> float:
    return -bound_at(info.pod)


class _Free:
    """What is free on the open nodes. Moves add nothing to it, which rules out most searches."""

    def __init__(self, cache: Cache, shut: Collection[str]) -> None:
        fleet, nodes = cache.placer().fleet, [node for node in cache.nodes() if node not in shut]
        states, cards = fleet.cards(fleet.rows(nodes))
        size, used = fleet.kinds.bookable_mib.take(states.kind), states.used_mib
        free, idle = (size - used).clip(min=0).take(cards), ((used == 0) & (size > 0)).take(cards)
        self.mib = int(free.sum())
        # Cards with no tenant.
        self.cards = int(idle.sum())
        # The free MiB of the cards that have the most, the least first.
        self.holes: list[int] = np.sort(free, axis=None)[-_HOLES:].tolist()
        # For each node.
        self._positions = {node: at for at, node in enumerate(nodes)}
        self._largest, self._idle = free.max(1, initial=0), idle.sum(1)
        rooms = list(map(cache.room, nodes))
        self._cpu = np.array([max(room.cpu_milli, 0) for room in rooms])
        self._ram = np.array([max(room.ram_mib, 0) for room in rooms])
        self._answers: dict[tuple[int, int, Host], bool] = {}

    def may_take(self, info: PodInfo) -> bool:
        """Whether some node may have the cards, the CPU and the RAM for this pod alone."""
        charges = info.holding.charges.values() if info.holding else ()
        whole = sum(each.whole for each in charges)
        mib = max((each.memory_mib for each in charges if not each.whole), default=0)
        # On its own node it brings its CPU and RAM along.
        own = self._positions.get(info.node)
        if not charges or (own is not None and not whole and self._largest[own] >= mib):
            return bool(charges)
        key, host = (whole, mib, info.host), info.host
        if key not in self._answers:
            has_cards = (self._idle >= whole) & (self._largest >= mib)
            has_host = (self._cpu >= host.cpu_milli) & (self._ram >= host.ram_mib)
            self._answers[key] = bool((has_cards & has_host).any())
        return self._answers[key]

    def taken_of(self, charges: Collection[Charge], *, own_hole: int = 0) -> list[Charge]:
        """Those of one card's charges that other cards may take. It has `own_hole` MiB free."""
        holes = list(self.holes)
        if own_hole in holes:
            holes.remove(own_hole)
        taken = [each for each in charges if each.whole][: self.cards]
        for share in sorted((each for each in charges if not each.whole), reverse=True):
            at = bisect_left(holes, share.memory_mib)
            if at < len(holes):
                insort(holes, holes.pop(at) - share.memory_mib)
                taken.append(share)
        return taken


def _has_total_room(cache: Cache, request: Request, free: _Free) -> bool:
    counts = zip(request.shapes, request.minimum, strict=True)
    wanted = [(shape.pod, shape.demand, count) for shape, count in counts if shape.demand and count]
    needed = sum(cache.placer().least(demand)[0].memory_mib * count for _, demand, count in wanted)
    return free.mib >= needed and not cache.refuse_together(wanted)


def _cheapest_nodes(scope: Scope, request: Request, free: _Free) -> Steps[list[list[PodInfo]]]:
    """The movable pods of each node that moves could open to a member, the likeliest first."""
    sites, priority = scope.setting.sites, request.job.priority
    passes = [sites.filtered(shape).causes == FITS for shape in request.shapes if shape.demand]
    costs = []
    for at, node in enumerate(sites.names):
        if node in scope.shut or not any(each[at] for each in passes):
            continue
        movable = [
            info
            for info in scope.cache.tenants_on(node)
            if free.may_take(info)
            if info.pod.spec.priority <= priority and not scope.why_stays(info.pod)
        ]
        if (cost := _clearing_cost(scope, request, movable, free)) < inf:
            costs.append((cost, at, movable))
        yield
    return [movable for _, _, movable in sorted(costs)]


def _clearing_cost(scope: Scope, request: Request, movable: list[PodInfo], free: _Free) -> float:
    """About how many of one node's movable pods have to go for one more member."""
    ledger = scope.cache.ledger(movable[0].node) if movable else None
    if ledger is None or ledger.node.closed:
        return inf
    # Which instances its GPUs could make is beyond such a guess.
    if ledger.node.on_demand:
        return len(movable)
    leaving: dict[str, list[Charge]] = {}
    for info in movable:
        for uuid, charge in info.holding.charges.items() if info.holding else ():
            leaving.setdefault(uuid, []).append(charge)

    def can_open(card: Card, wanted: Demand) -> bool:
        used = ledger.use_of(card)
        gone = free.taken_of(
            leaving.get(card.uuid, ()), own_hole=card.bookable_mib - used.memory_mib
        )
        return not obstacle(wanted, card, used - sum(gone, NOTHING), ledger.node.max_shares)

    def cost_of(wanted: Demand) -> float:
        cards = [leaving.get(card.uuid, []) for card in ledger.node.cards if can_open(card, wanted)]
        shared = sum(1 for charges in cards if charges and not charges[0].whole)
        # Moving a whole-card pod fills one card for each that it frees.
        if len(cards) < wanted.cards or (wanted.whole and free.cards + shared < wanted.cards):
            return inf
        # A node that takes a member as it is may still be cleared for a second one.
        return sum(sorted(map(len, cards))[: wanted.cards]) or min(map(len, leaving.values()))

    demands = (shape.demand for shape in request.shapes if shape.demand)
    return min(max(map(cost_of, running_together(demand)), default=inf) for demand in demands)


def _rehome(scope: Scope, plan: JobPlan, victims: list[PodInfo]) -> Steps[list[Move] | PodInfo]:
    """A move for each victim, or else the first for which there is no place."""
    rehoming, nodes = Rehoming(scope), scope.cache.nodes()
    for info in victims:
        rehoming.lift(info)
    for member in plan.members:
        rehoming.view.add(member.info)
    for info in largest_first(victims):
        if not rehoming.place_among(info, nodes):
            return info
        yield
    return rehoming.moves
