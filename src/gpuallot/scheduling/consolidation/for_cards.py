"""Free whole cards by moving the fewest shares onto cards that are in use anyway."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from operator import itemgetter
from typing import Final, NamedTuple

import numpy as np

from gpuallot.model.cards import Card, Decider
from gpuallot.model.demand import PodDemand
from gpuallot.model.ledger import Charge
from gpuallot.model.moves import LeftPod, Spot
from gpuallot.placement.fitting import unsuitable
from gpuallot.placement.mix import running_together
from gpuallot.scheduling.consolidation.moves import (
    TRIED_NODES,
    Move,
    Rehoming,
    Scope,
    Steps,
    demand_to_move,
    has_host_room,
    largest_first,
)
from gpuallot.scheduling.holdings import PodInfo

# The score of a card that stays in use whatever else moves: more than any number of pods.
_STAYS: Final = 2.0**20
_NO_PLACE: Final = "no other card that is in use has room for it"


class Left(NamedTuple):
    """A share that keeps its card in use, and why it wasn't moved."""

    info: PodInfo
    why: str


class Freed(NamedTuple):
    """The moves, in the order of the cards that they free, and what they leave."""

    moves: list[Move]
    # Each by its node and its UUID.
    cards: list[tuple[str, str]]
    left: list[Left]

    def without(self, hindered: Mapping[str, str]) -> "Freed":
        """Leave these pods, given by UID with a reason, and those that would then free nothing."""
        stuck = [move.old for move in self.moves if move.old.pod.uid in hindered]
        freed = set(self.cards).difference(*map(_cards_of, stuck))
        useful = (move for move in self.moves if not freed.isdisjoint(_cards_of(move.old)))
        left = [Left(info, hindered[info.pod.uid]) for info in stuck]
        return Freed(list(useful), [card for card in self.cards if card in freed], left + self.left)

    def spots(self) -> tuple[Spot, ...]:
        """The cards that come free, node by node."""
        by_node = groupby(self.cards, key=itemgetter(0))
        return tuple(Spot(node, tuple(uuid for _, uuid in cards)) for node, cards in by_node)

    def left_pods(self) -> tuple[LeftPod, ...]:
        """Those for which there was merely no place come last, since nobody can change that."""
        ordered = sorted(
            self.left, key=lambda each: (each.why == _NO_PLACE, each.info.pod.full_name)
        )
        return tuple(LeftPod(i.pod.namespace, i.pod.name, i.node, why) for i, why in ordered)


def _cards_of(info: PodInfo) -> set[tuple[str, str]]:
    return {(info.node, uuid) for uuid in (info.holding.charges if info.holding else ())}


@dataclass(slots=True)
class _Shared:
    """A card that has shares."""

    node: str
    card: Card
    used: Charge
    # By UID, those that have yet to be given another place.
    pods: dict[str, PodInfo]
    stays: bool

    @property
    def score(self) -> float:
        """The lowest are emptied first, and the highest filled first."""
        return (_STAYS if self.stays else len(self.pods)) + self.used.fullness(self.card) / 2


def free_cards(scope: Scope) -> Steps[Freed]:
    """Empty the cards with the fewest pods first. No pod moves unless its card comes free."""
    shared: list[_Shared] = []
    left: dict[str, Left] = {}
    for node in scope.setting.sites.names:
        shared += _shared_on(scope, node, left)
        yield
    packing = _Packing(scope, shared)
    for at in sorted(range(len(shared)), key=lambda at: shared[at].score):
        if not shared[at].stays and shared[at].pods:
            if stayer := packing.empty(at):
                left[stayer.info.pod.uid] = stayer
            yield
    moves = packing.rehoming.moves
    for move in moves:
        left.pop(move.old.pod.uid, None)
    freed = [(each.node, each.card.uuid) for each in shared if not (each.pods or each.stays)]
    return Freed(moves, freed, list(left.values()))


def _shared_on(scope: Scope, name: str, left: dict[str, Left]) -> Iterator[_Shared]:
    """The node's shared cards that take pods. Adds to `left` the pods on them that must stay."""
    node, ledger = scope.cache.node(name), scope.cache.ledger(name)
    if not (node and ledger) or ledger.blocked or ledger.node.closed:
        return
    if ledger.node.decider is not Decider.SCHEDULER:
        return
    host = scope.cache.host(name)
    if host and host.spec.unschedulable:
        return
    claimed = {uuid for holding in node.claims.values() for uuid in holding.charges}
    for card in ledger.node.cards:
        used = ledger.use_of(card)
        if used.whole or not (used.shares and card.takes_pods):
            continue
        pods = {u: i for u, i in node.pods.items() if i.holding and card.uuid in i.holding.charges}
        stays = card.uuid in claimed or bool(card.foreign_mib)
        for uid, info in pods.items():
            why = scope.why_stays(info.pod)
            if why is None and card.uuid in claimed:
                why = "a ResourceClaim has a share of its card"
            elif why is None and card.foreign_mib:
                why = "a process with no grant uses its card"
            stays = stays or bool(why)
            if why and info.pod.spec.node_name:
                left[uid] = Left(info, why)
        yield _Shared(name, card, used, pods, stays)


class _Packing:
    """The shared cards as the moves so far leave them, with arrays to find room quickly."""

    def __init__(self, scope: Scope, shared: list[_Shared]) -> None:
        self.rehoming = Rehoming(scope)
        self._scope = scope
        self._shared = shared
        self._places = {(each.node, each.card.uuid): at for at, each in enumerate(shared)}
        positions = scope.setting.sites.positions
        self._sites = np.array([positions[each.node] for each in shared], np.intp)
        self._size = np.array([each.card.memory_mib for each in shared], np.int64)
        self._free_mib = np.zeros(len(shared), np.int64)
        self._free_compute = np.zeros(len(shared), np.int64)
        self._scores = np.zeros(len(shared))
        self._is_open = np.ones(len(shared), bool)
        for at in range(len(shared)):
            self._refresh(at)

    def empty(self, at: int) -> Left | None:
        """Move all pods off the card, or none. Returns the one that had to stay."""
        rehoming, source = self.rehoming, self._shared[at]
        kept, pods = len(rehoming.moves), largest_first(source.pods.values())
        if kept + len(pods) > self._scope.most_moves:
            return Left(pods[0], f"one run moves at most {self._scope.most_moves} pods")
        self._is_open[at] = False
        before: dict[int, tuple[Charge, bool]] = {}
        for info in pods:
            if not self._move(info):
                rehoming.undo(kept)
                for other, (used, stays) in before.items():
                    self._shared[other].used, self._shared[other].stays = used, stays
                    self._refresh(other)
                self._is_open[at] = source.stays = True
                self._refresh(at)
                return Left(info, _NO_PLACE)
            move = rehoming.moves[-1]
            rehoming.keep_host(move)
            for uuid, charge in move.offer.placement.holding.charges.items():
                other = self._places[move.offer.node, uuid]
                target = self._shared[other]
                before.setdefault(other, (target.used, target.stays))
                target.used, target.stays = target.used + charge, True
                self._refresh(other)
        for info in pods:
            self._leave(info)
        return None

    def _leave(self, info: PodInfo) -> None:
        """A pod with shares of several cards may be the last to leave those too."""
        for uuid in info.holding.charges if info.holding else ():
            at = self._places.get((info.node, uuid))
            if at is not None:
                shared = self._shared[at]
                del shared.pods[info.pod.uid]
                self._is_open[at] = bool(shared.pods or shared.stays)
                self._refresh(at)

    def _move(self, info: PodInfo) -> bool:
        demand = demand_to_move(info.pod)
        targets = self._targets(info, demand) if demand else ()
        is_lifted = False
        for target in islice(targets, TRIED_NODES):
            if not is_lifted:
                self.rehoming.lift(info)
                is_lifted = True
            if demand and self._place(info, demand, target):
                return True
        return False

    def _targets(self, info: PodInfo, demand: PodDemand) -> Iterator[_Shared]:
        """The cards that may take the pod's first share, best first."""
        wanted = next(iter(running_together(demand)), None)
        if wanted is None or wanted.whole:
            return
        mib = wanted.memory_mib or self._size * wanted.memory_percent // 100
        fits = self._is_open & (self._free_mib >= mib) & (self._free_compute >= wanted.compute)
        if fits.any():
            fits &= self.rehoming.open_to(info, demand).take(self._sites)
        found = fits.nonzero()[0]
        for at in found[(-self._scores[found]).argsort(kind="stable")].tolist():
            target = self._shared[at]
            has_host = target.node == info.node or has_host_room(
                self.rehoming.view, info, target.node
            )
            if has_host and not unsuitable(wanted, target.card):
                yield target

    def _place(self, info: PodInfo, demand: PodDemand, target: _Shared) -> bool:
        ledger, node = self.rehoming.view.ledger(target.node), target.node
        uuids = [card.uuid for card in ledger.node.cards] if ledger else []
        others = [uuid for uuid in uuids if uuid != target.card.uuid]
        if self.rehoming.place(info, demand, node, others):
            return True
        if sum(each.cards for each in demand.containers.values()) == 1:
            return False
        places = ((uuid, self._places.get((node, uuid))) for uuid in uuids)
        shut = [uuid for uuid, at in places if at is None or not self._is_open[at]]
        return self.rehoming.place(info, demand, node, shut)

    def _refresh(self, at: int) -> None:
        shared = self._shared[at]
        card, used = shared.card, shared.used
        self._free_mib[at] = card.bookable_mib - card.foreign_mib - used.memory_mib
        self._free_compute[at] = card.bookable_compute - used.compute
        self._scores[at] = shared.score
