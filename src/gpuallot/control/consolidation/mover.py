"""Take each move from its plan to its end: evict in turn, wake the replacement, and give up."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.control.consolidation.store import Store
from gpuallot.control.scheduler.places import HELD_SECONDS, Places
from gpuallot.control.scheduler.wake import wake
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.eviction import Evictor, Notice
from gpuallot.model import names
from gpuallot.model.config import ConsolidationConfig
from gpuallot.model.moves import Answer, MoveRecord, Purpose, Record, Spot, Stage
from gpuallot.model.objects import Value
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.consolidation.moves import Move
from gpuallot.scheduling.consolidation.rules import HOUR, Allowance, Rules
from gpuallot.scheduling.disruptions import Disruptions

_log = logging.getLogger(__name__)

# So many pods at most, each of another controller, are between their eviction and their new place.
_AT_ONCE: Final = 8
_WAKE_SECONDS: Final = 2.0
_READ_SECONDS: Final = 60.0
_MAX_PROBLEM: Final = 200


class _Condition(Value, frozen=True):
    type: str = ""
    status: str = ""


class _Status(Value, frozen=True):
    conditions: tuple[_Condition, ...] = ()


class _Pod(Value, frozen=True):
    status: _Status = _Status()


def moved_notice(purpose: str, node: str, *, makes_room: bool = False) -> Notice:
    """`purpose` ends the sentence "Moved by gpuallot"."""
    return Notice(
        reason="Moved",
        why=f"Moved by gpuallot {purpose}. Its replacement has a place on {node}.",
        avoid=f'To keep a pod where it is, annotate it {names.MOVABLE}: "false".',
        makes_room=makes_room,
    )


def planned(move: Move, purpose: Purpose, *, until: float) -> MoveRecord:
    """The record of a move that has yet to begin."""
    old, pod = move.old, move.old.pod
    return MoveRecord(
        uid=pod.uid,
        namespace=pod.namespace,
        pod=pod.name,
        owner=pod.controller.uid if pod.controller else "",
        source=Spot(old.node, tuple(old.holding.charges if old.holding else ())),
        node=move.offer.node,
        holding=move.offer.placement.holding,
        cpu_milli=old.host.cpu_milli,
        ram_mib=old.host.ram_mib,
        purpose=purpose,
        until=until,
    )


def as_evicted(move: MoveRecord) -> MoveRecord:
    now = time.time()
    return replace(move, stage=Stage.EVICTED, evicted_at=now, until=now + HELD_SECONDS, problem="")


class Mover:
    """Owns the record. The line evicts for a job; for all else this does, one replica at a time."""

    def __init__(
        self,
        *,
        client: Client,
        settings: ConsolidationConfig,
        cache: Cache,
        pods: Mapping[str, Pod],
        places: Places,
        store: Store,
        disruptions: Disruptions,
        evictor: Evictor,
        not_ready: Callable[[], str | None],
    ) -> None:
        self._client = client
        self._settings = settings
        self._cache = cache
        self._pods = pods
        self._places = places
        self._store = store
        self._disruptions = disruptions
        self._evictor = evictor
        self._not_ready = not_ready
        self.allowance = Allowance(settings)
        self.answer: Answer | None = None
        self.resting: dict[str, float] = {}
        # By the old pod's UID: the moves whose end has been dealt with, those whose replacement
        # has been seen ready, and when each replacement was last woken.
        self._closed: set[str] = set()
        self._ready: set[str] = set()
        self._woken_at: dict[str, float] = {}
        # Those whose replacement's readiness has been asked for in this step.
        self._asked: set[str] = set()
        # When a request last stood, by time.monotonic().
        self._asked_at = 0.0

    def resume(self) -> None:
        """Take up the last leader's moves, before any other pod can take their places."""
        found = self._store.found
        self.allowance = Allowance(self._settings, found.times)
        self.answer, self.resting = found.answer, dict(found.resting)
        self._closed = {move.uid for move in found.moves if move.is_over}
        self._asked_at = time.monotonic()
        self._places.clear()
        self._places.restore(found.moves)

    def rules(self, *, on_demand: bool) -> Rules:
        """An operator who asks waits for no pod's minimum time, and for no rest."""
        now = time.time()
        return Rules(
            cache=self._cache,
            disruptions=self._disruptions,
            on_demand=on_demand,
            bound_by=float("inf") if on_demand else now - self._settings.min_run_seconds,
            resting=() if on_demand else self.resting,
        )

    def begin_request(self, answer: Answer, moves: Sequence[MoveRecord]) -> None:
        """The last request's moves, whose replacements need no more help, make way for these."""
        earlier = [move for move in self._places.moves.values() if move.purpose is Purpose.REQUEST]
        for move in earlier:
            if not move.is_over:
                self._places.fail(move.uid, "the old pod had not ended by the next request")
        self._forget([move.uid for move in earlier])
        self.answer = answer
        frees = {spot.node: spot.cards for spot in answer.frees}

        def closing(move: MoveRecord) -> MoveRecord:
            node, cards = move.source.node, move.source.cards
            return replace(move, frees=tuple(uuid for uuid in cards if uuid in frees.get(node, ())))

        self.begin(list(map(closing, moves)))

    def begin(self, moves: Sequence[MoveRecord]) -> None:
        self._forget([move.uid for move in moves if move.uid in self._places.moves])
        for move in moves:
            self._places.add(move)
        self.allowance.spend(sum(m.purpose is not Purpose.REQUEST for m in moves), time.time())

    async def save(self, coming: Sequence[MoveRecord] = ()) -> None:
        """Store all moves, and these that are about to begin. Raises KubeError."""
        now = time.time()
        self.resting = {key: until for key, until in self.resting.items() if until > now}
        self.allowance.left(now)
        record = Record(
            version=1,
            moves=(*self._places.moves.values(), *coming),
            answer=self.answer,
            times=tuple(self.allowance.times),
            resting=self.resting,
        )
        await self._store.save(record)

    async def step(self) -> None:
        """Bring every move as far as it can come now. Raises KubeError."""
        self._asked.clear()
        for uid in list(self._places.moves):
            move = self._places.moves[uid]
            if move.stage is Stage.EVICTED:
                await self._follow_evicted(move)
            elif move.stage is Stage.PLACED:
                self._follow_placed(move)
        self._close_ended()
        for uid in list(self._places.moves):
            # An earlier one's failure may have ended it.
            due = self._places.moves.get(uid)
            if due and due.stage is Stage.PLANNED:
                await self._try_to_evict(due)
                self._close_ended()
        await self.save()

    async def _try_to_evict(self, move: MoveRecord) -> None:
        waits = await self._waits_for_others(move)
        pod, places, request = self._pods.get(move.uid), self._places, self._store.request
        is_asked = move.purpose is Purpose.REQUEST
        if pod is None:
            places.update(move.uid, stage=Stage.MOVED, problem="it has ended by itself")
        elif time.time() > move.until:
            places.fail(move.uid, move.problem or "the time was up")
        elif is_asked and not (request and self.answer and request.id == self.answer.id):
            places.fail(move.uid, move.problem or "the request was withdrawn")
        elif not is_asked and self._has_newcomer(move.source.node):
            places.fail(move.uid, f"another pod has come to {move.source.node}")
        elif why := waits or self.rules(on_demand=is_asked).why_stays(pod):
            if why != move.problem:
                places.update(move.uid, problem=why)
        elif places.is_sound(move, pod):
            await self._evict(move, pod)
        # Until another has gone, its replacement takes the same quota a second time.
        elif not places.leaving_in(move.namespace):
            places.fail(move.uid, f"its place on {move.node} no longer fits")

    def _has_newcomer(self, node: str) -> bool:
        pods = (info.pod for info in self._cache.tenants_on(node))
        return any(
            pod.uid not in self._places.moves and not pod.belongs_to_its_node for pod in pods
        )

    async def _waits_for_others(self, move: MoveRecord) -> str | None:
        """A workload loses one replica at a time, even if it has no disruption budget."""
        moves = [each for each in self._places.moves.values() if each.purpose is move.purpose]
        for other in moves:
            is_sibling = other.owner == move.owner and other.evicted_at
            if is_sibling and other.stage is not Stage.FAILED and not await self._is_ready(other):
                return f"the replacement of pod {other.pod} is not ready"
        if sum(each.stage is Stage.EVICTED for each in moves) >= _AT_ONCE:
            return "other pods are being moved"
        return None

    async def _is_ready(self, move: MoveRecord) -> bool:
        """The cache keeps no pod's readiness, so this asks."""
        new = self._pods.get(move.replacement)
        if move.uid in self._ready or (new is None and move.stage is not Stage.EVICTED):
            return True
        if new is None or new.status.phase != "Running" or move.uid in self._asked:
            return False
        self._asked.add(move.uid)
        raw = await self._client.find(paths.pod(new))
        conditions = msgspec.json.decode(raw, type=_Pod).status.conditions if raw else ()
        if _Condition("Ready", "True") in conditions:
            self._ready.add(move.uid)
        return move.uid in self._ready

    async def _evict(self, move: MoveRecord, pod: Pod) -> None:
        purpose = f"off {move.source.node}, so that the autoscaler can remove that node"
        if move.purpose is Purpose.REQUEST:
            purpose = "to free whole cards, as an operator asked with `gpuallot defrag`"
        self._places.add(as_evicted(move))
        try:
            await self.save()
            if problem := self._not_ready():
                raise KubeError(409, problem)
        except KubeError as error:
            self._not_evicted(move, f"its move could not begin: {error}"[:_MAX_PROBLEM])
            raise
        try:
            await self._evictor.evict(pod, moved_notice(purpose, move.node))
        except KubeError as error:
            _log.warning("not evicted pod=%s: %s", pod.full_name, error)
            # With no answer it may have landed, which the watch will show.
            if error.refused:
                self._not_evicted(move, f"its eviction was refused: {error}"[:_MAX_PROBLEM])
            else:
                self._evictor.expect([pod])

    def _not_evicted(self, move: MoveRecord, why: str) -> None:
        if self._places.moves[move.uid].stage is not Stage.EVICTED:
            return
        if move.purpose is Purpose.JOB:
            self._places.fail(move.uid, why)
            return
        again = {"stage": Stage.PLANNED, "evicted_at": 0, "replacement": "", "until": move.until}
        self._places.update(move.uid, problem=why, **again)

    async def _follow_evicted(self, move: MoveRecord) -> None:
        places, now = self._places, time.time()
        old, new = self._pods.get(move.uid), self._pods.get(move.replacement)
        if old and not (old.metadata.deletion_timestamp or self._disruptions.is_evicted(old)):
            self._not_evicted(move, "it could not be evicted")
        elif now > places.update_deadline(move):
            why = "its replacement was not scheduled" if new else "its controller made no new pod"
            places.fail(move.uid, why)
        # The line, or a Binding that was refused, may have ended the replacement's hold.
        elif new and not self._cache.is_placed(new.uid) and places.hold(move, new):
            is_due = now > self._woken_at.get(move.uid, 0) + _WAKE_SECONDS
            if new.turned_down and is_due and (old is None or new.has_gate(names.ROOM_GATE)):
                self._woken_at[move.uid] = now
                await wake(self._client, new)

    def _follow_placed(self, move: MoveRecord) -> None:
        if move.purpose is not Purpose.REQUEST:
            self.resting.setdefault(move.replacement, round(time.time() + HOUR))
        if move.uid not in self._pods:
            self._places.update(move.uid, stage=Stage.MOVED)
        elif time.time() > self._places.update_deadline(move):
            self._places.fail(move.uid, "the old pod doesn't end")

    def _close_ended(self) -> None:
        """After a failure, spare the pods whose moves would now gain nothing, or fail alike."""
        places = self._places
        for move in [m for m in places.moves.values() if m.is_over and m.uid not in self._closed]:
            self._closed.add(move.uid)
            if move.stage is not Stage.FAILED:
                continue
            # It ends the moves of all of a controller's pods only if it has cost a restart.
            has_cost = bool(move.evicted_at) and not self._runs_on(move)
            if has_cost:
                self.resting[move.owner] = round(time.time() + HOUR)
            elif move.purpose is not Purpose.REQUEST:
                self.allowance.refund()
            for other in places.under_way():
                is_alike = has_cost and other.owner == move.owner
                if other.stage is Stage.PLANNED and (is_alike or _frees_the_same(other, move)):
                    places.fail(other.uid, f"pod {move.full_name} could not be moved")
        # A move stays until its siblings have had their turn, and until `defrag` has read its end.
        busy = {move.purpose for move in places.under_way() if not move.evicted_at}
        if self._store.request:
            self._asked_at = time.monotonic()
        if time.monotonic() < self._asked_at + _READ_SECONDS:
            busy.add(Purpose.REQUEST)
        self._forget([uid for uid in self._closed if places.moves[uid].purpose not in busy])

    def _runs_on(self, move: MoveRecord) -> bool:
        old = self._pods.get(move.uid)
        return old is not None and not old.metadata.deletion_timestamp

    def _forget(self, uids: Sequence[str]) -> None:
        for uid in uids:
            del self._places.moves[uid]
            self._closed.discard(uid)
            self._ready.discard(uid)
            self._woken_at.pop(uid, None)


def _frees_the_same(one: MoveRecord, other: MoveRecord) -> bool:
    if one.purpose is not other.purpose or one.source.node != other.source.node:
        return False
    is_one_card = not set(one.source.cards).isdisjoint(other.source.cards)
    return is_one_card or one.purpose is Purpose.SCALE_DOWN
