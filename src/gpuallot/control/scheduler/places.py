"""Hold each moved pod's new place, and give it to the next pod of that pod's controller."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from gpuallot.daemon import Changes
from gpuallot.dialects import demand_or_none
from gpuallot.model import names
from gpuallot.model.ledger import Charge, Holding
from gpuallot.model.moves import MoveRecord, Stage
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod
from gpuallot.model.timestamps import epoch_seconds
from gpuallot.placement.hosts import Host, refuse_node
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.consolidation.moves import offer_on
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import created
from gpuallot.scheduling.reservations import WITH_ITS_JOB

_log = logging.getLogger(__name__)

# How long a place is held once the old pod is due to have gone. A Job pauses before it retries.
HELD_SECONDS: Final = 180.0
# The stock filters take a moment to notice that the old pod has gone.
_FILTER_SECONDS: Final = 10.0
# Between control's clock and the API server's, which stamps whole seconds.
_SKEW_SECONDS: Final = 2.0


class Steer(NamedTuple):
    """The filter's answer for a replacement: its node, or why it has to wait."""

    node: str = ""
    why: str = ""


class Places:
    """The moves by their pods' UIDs, and the room that they hold in the cache.

    Until the replacement exists, a pod that only the cache knows holds its cards and quota.
    """

    def __init__(self, *, cache: Cache, pods: Mapping[str, Pod], changes: Changes) -> None:
        self._cache = cache
        self._pods = pods
        self._changes = changes
        self.moves: dict[str, MoveRecord] = {}
        # Tells of each move that has come a step further.
        self.news = Changes()
        # The UIDs of the old pods that are evicted and not yet replaced, by their controller's.
        self._awaited: dict[str, list[str]] = {}
        # By the old pod's UID: since when the stock filters have refused the place for no reason.
        self._refused_at: dict[str, float] = {}

    def __bool__(self) -> bool:
        """Whether some new pod may be a replacement."""
        return bool(self._awaited)

    def may_replace(self, pod: Pod) -> bool:
        return bool(self._moves_for(pod))

    def under_way(self) -> Iterator[MoveRecord]:
        return iter([move for move in self.moves.values() if not move.is_over])

    def add(self, move: MoveRecord) -> None:
        """Hold the move's place."""
        self.moves[move.uid] = move
        self.update(move.uid)

    def update(self, uid: str, **changed: Any) -> MoveRecord:
        """Change some fields of a move, and bring what it holds in line."""
        before = self.moves[uid]
        move = self.moves[uid] = replace(before, **changed)
        awaited = [each for each in self._awaited.pop(move.owner, ()) if each != uid]
        if move.stage is Stage.EVICTED:
            awaited.append(uid)
        if awaited:
            self._awaited[move.owner] = awaited
        is_open = move.stage in (Stage.PLANNED, Stage.EVICTED)
        was_held = before.replacement and before.stage is Stage.EVICTED
        if was_held and not (is_open and move.replacement):
            self._cache.release(before.replacement)
        if is_open and not move.replacement:
            self._hold_until_replaced(move)
        else:
            self._cache.remove(_stand_in_uid(move))
        if move.is_over:
            self._cache.remove(_closure(move).pod.uid)
        elif move.frees:
            self._cache.add(_closure(move))
        if not is_open:
            self._refused_at.pop(uid, None)
            self._changes.notify()
        self.news.notify()
        return move

    def fail(self, uid: str, why: str) -> None:
        """Give the place up. A replacement then goes wherever its own policy sends it."""
        move = self.update(uid, stage=Stage.FAILED, problem=why)
        _log.info("not moved pod=%s: %s", move.full_name, why)

    def clear(self) -> None:
        """At the end of a term. The next leader goes on from the record."""
        for move in self.under_way():
            self.update(move.uid, stage=Stage.FAILED)
        self.moves.clear()

    def restore(self, moves: Collection[MoveRecord]) -> None:
        """Hold the last leader's places again. Its record may lag behind what the pods show."""
        for move in moves:
            self.add(replace(move, replacement="") if move.stage is Stage.EVICTED else move)
        siblings = (pod for pod in self._pods.values() if self and self._moves_for(pod))
        # Those that have landed go first, so that each is matched with the place that it is in.
        for pod in sorted(siblings, key=lambda pod: not pod.spec.node_name):
            if not pod.spec.node_name:
                self._adopt(pod)
            elif done := next((m for m in self._moves_for(pod) if self._has_landed(m, pod)), None):
                self.update(done.uid, stage=Stage.PLACED, replacement=pod.uid)

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Call this after the cache has heard of the pod."""
        pod = new or old
        if pod is None or not self.moves:
            return
        if pod.uid in self.moves:
            self.update(pod.uid)
        move = next((m for m in self._moves_for(pod) if m.replacement == pod.uid), None)
        if move is None:
            if new and old is None and not new.spec.node_name:
                self._adopt(new)
        elif new is None:
            self.update(move.uid, replacement="")
        elif self._is_in_place(move, new):
            self.update(move.uid, stage=Stage.PLACED, problem="")
        elif new.spec.node_name:
            self.fail(move.uid, f"its replacement got other cards, on {new.spec.node_name}")

    def steer(self, pod: Pod, nodes: Collection[str]) -> Steer | None:
        """Answer for a replacement, given the nodes that the stock filters pass. Else None."""
        move = None if self._cache.is_placed(pod.uid) else self._adopt(pod)
        if move is None or not self.hold(move, pod):
            return None
        if move.node in nodes and self._cache.still_held(pod, move.node):
            return Steer(node=move.node)
        if leaving := self.leaving_in(move.namespace):
            return Steer(why=f"the pod's place on {move.node} waits for pod {leaving} to leave")
        if time.time() < self._refused_at.setdefault(move.uid, time.time()) + _FILTER_SECONDS:
            return Steer(why=f"the pod's place on {move.node} is not ready for it")
        self.fail(move.uid, f"kube-scheduler or a quota keeps its replacement off {move.node}")
        return None

    def leaving_in(self, namespace: str) -> str | None:
        """The name of a moved pod that still counts against quotas, and for the stock filters."""
        moves = (move for move in self.under_way() if move.namespace == namespace)
        return next((m.pod for m in moves if m.evicted_at and m.uid in self._pods), None)

    def hold(self, move: MoveRecord, pod: Pod) -> bool:
        """Reserve the very cards of the place for the replacement. If they won't do, give up."""
        demand = self._cache.read(pod).demand
        view = self._cache.seen_by(pod)
        offer = demand and offer_on(view, demand, move.node, move.holding.charges, allowed=())
        if offer:
            self._cache.hold(pod, offer, WITH_ITS_JOB)
        else:
            self.fail(move.uid, f"its place on {move.node} doesn't fit its replacement")
        return bool(offer)

    def is_sound(self, move: MoveRecord, pod: Pod) -> bool:
        """Whether the place would still take the replacement of this running pod."""
        demand, host = demand_or_none(pod), self._cache.host(move.node)
        if demand is None or host is None or refuse_node(pod, host):
            return False
        view = self._cache.without(_stand_in_uid(move), move.uid)
        left = view.room(move.node) - Host(move.cpu_milli, move.ram_mib)
        cards, allowed = move.holding.charges, view.allowed(pod)
        offer = offer_on(view, demand, move.node, cards, allowed=allowed)
        return bool(offer) and min(left.cpu_milli, left.ram_mib) >= 0

    def update_deadline(self, move: MoveRecord) -> float:
        """Count it from the old pod's grace period, only after which a StatefulSet replaces it."""
        old = self._pods.get(move.uid)
        gone_by = epoch_seconds(old.metadata.deletion_timestamp) if old else None
        if gone_by and gone_by + HELD_SECONDS > move.until:
            return self.update(move.uid, until=gone_by + HELD_SECONDS).until
        return move.until

    def _moves_for(self, pod: Pod) -> list[MoveRecord]:
        """Those whose replacement the pod may be."""
        owner = pod.controller
        if owner is None or owner.uid not in self._awaited:
            return []
        moves = (self.moves[uid] for uid in self._awaited[owner.uid] if uid != pod.uid)
        # A tenant can name any controller as its pod's owner, also one of another namespace.
        moves = (move for move in moves if move.namespace == pod.namespace)
        return [move for move in moves if owner.kind != "StatefulSet" or move.pod == pod.name]

    def _adopt(self, pod: Pod) -> MoveRecord | None:
        moves = self._moves_for(pod)
        if known := next((move for move in moves if move.replacement == pod.uid), None):
            return known
        move = next((move for move in moves if not move.replacement), None)
        if move is None or pod.spec.scheduler_name != names.SCHEDULER:
            return None
        # The watch may bring a pod's creation after its Binding has been sent.
        if pod.metadata.deletion_timestamp or self._cache.is_placed(pod.uid):
            return None
        move = self.update(move.uid, replacement=pod.uid)
        return move if self.hold(move, pod) else None

    def _has_landed(self, move: MoveRecord, pod: Pod) -> bool:
        is_taken = any(other.replacement == pod.uid for other in self.moves.values())
        is_new = created(pod) > move.evicted_at - _SKEW_SECONDS
        return is_new and not is_taken and self._is_in_place(move, pod)

    def _is_in_place(self, move: MoveRecord, pod: Pod) -> bool:
        info = self._cache.holder(pod.uid) if pod.spec.node_name == move.node else None
        cards = info.holding.charges.keys() if info and info.holding else None
        return cards is not None and cards <= move.holding.charges.keys()

    def _stand_in(self, move: MoveRecord) -> PodInfo:
        """It takes the old pod's quota over once that has gone, and until then is under none.

        It has the old pod's labels and spec, where those are known, for quotas' scopes and queues.
        """
        uid, old = _stand_in_uid(move), self._pods.get(move.uid)
        known = self._cache.holder(uid)
        like = old or (known.pod if known else Pod())
        metadata = Metadata(
            f"after-{move.pod}",
            namespace="" if old else move.namespace,
            uid=uid,
            labels=like.metadata.labels,
        )
        pod = Pod(replace(like.spec, node_name=""), metadata=metadata)
        return PodInfo(pod, move.node, move.holding, Host(move.cpu_milli, move.ram_mib))

    def _hold_until_replaced(self, move: MoveRecord) -> None:
        stand_in = self._stand_in(move)
        if stand_in != self._cache.holder(stand_in.pod.uid):
            self._cache.remove(stand_in.pod.uid)
            self._cache.add(stand_in)


def _closure(move: MoveRecord) -> PodInfo:
    """Keeps new shares off the cards that are to come free. No quota pays for it."""
    nobody = Pod(metadata=Metadata(namespace="", uid=f"freed/{move.uid}"))
    holding = Holding(dict.fromkeys(move.frees, Charge(shares=1, whole=True)))
    return PodInfo(nobody, move.source.node, holding)


def _stand_in_uid(move: MoveRecord) -> str:
    return f"after/{move.uid}"
