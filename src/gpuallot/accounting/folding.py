"""Count what the agents' tallies have gained since they were last counted, exactly once.

A cursor says how much of one pod's time is in the accounts. Cursors are stored together with the
rows that they were counted into, so whoever goes on from a stored state counts only the rest.
"""

from collections.abc import Mapping
from enum import IntEnum
from hashlib import blake2b
from typing import Final, NamedTuple

from gpuallot.accounting.head import MINUTE, Head
from gpuallot.accounting.periods import Key, Rows, add, label_text
from gpuallot.accounting.workloads import lasting_labels, workload_of
from gpuallot.model.objects import Value
from gpuallot.model.tally import REPORT_SECONDS, CardSeconds, PodTally
from gpuallot.model.usage import CARD

# A cursor outlives its tally by this long, in case the report was only deleted.
REMEMBERED_SECONDS: Final = 15 * MINUTE
# With no word of a pod for this long, a command no longer takes it to be running.
TRUSTED_SECONDS: Final = REPORT_SECONDS + MINUTE
_NEGLIGIBLE: Final = 0.001
# Five centuries. Sums of one node's absurd figures must still fit the format's 64 bits.
_MAX_MS: Final = 2**44
_NO_TIME: Final = CardSeconds()


class State(IntEnum):
    """What is known of a pod's end."""

    HOLDING = 0
    # It has gone, and its agent has yet to say when.
    MISSING = 1
    # All its granted time is counted.
    ENDED = 2
    # And its peaks are stored.
    CLOSED = 3


class Cursor(Value, frozen=True, array_like=True):
    """The milliseconds that have been counted of one pod, on one model."""

    granted: int
    busy: int
    state: State = State.HOLDING
    queue: str = ""
    # Since when no report has had the pod.
    absent_since: int = 0


Cursors = dict[int, Cursor]


class Sighting(NamedTuple):
    """What control itself knows of a pod, which is what counts while the pod's agent is away."""

    holding: bool = False
    # When it saw the pod end.
    ended_at: float | None = None
    queue: str | None = None


class Folding:
    """One count, of the time from a head's `through` up to `now`."""

    def __init__(self, head: Head, cursors: Mapping[int, Cursor], now: float) -> None:
        self.rows: Rows = {}
        # The pods whose peaks are now final.
        self.closed: list[PodTally] = []
        self._through = head.through
        # A pod with no cursor may have had one, and been counted, up to then.
        self._floor = max(head.began, head.through - REMEMBERED_SECONDS)
        self._now = now
        self._before = cursors
        self._after: Cursors = {}

    def add(
        self, tally: PodTally, *, queue: str, seen: Sighting | None, is_last: bool = False
    ) -> None:
        """Count one pod. Adding it again counts nothing twice.

        `queue` is the one by its labels, for want of better. `seen` is None in a command, which
        watches no pods. `is_last` says that its node's report has been deleted.
        """
        workload = workload_of(name=tally.name, labels=tally.labels, owner=tally.owner)
        closes = False
        for model in tally.seconds.keys() | tally.held.keys():
            id_ = _cursor_id(tally.uid, model)
            old = self._after.get(id_) or self._before.get(id_) or self._first(tally, model, queue)
            end, state = self._end(tally, old, seen, is_known=id_ in self._before)
            if tally.ended or (is_last and state is not State.HOLDING):
                closes |= old.state is not State.CLOSED
                state = State.CLOSED
            is_final = old.state >= State.ENDED and state is not State.HOLDING
            busy = _ms(tally.seconds.get(model, _NO_TIME).busy)
            # Less in a newer tally means that its agent has lost its count, and begun again.
            is_newer = tally.counted_at > self._through
            new = Cursor(
                granted=max(old.granted, 0 if is_final else _granted(tally, model, end)),
                busy=busy if is_newer else max(old.busy, busy),
                state=max(state, old.state) if is_final else state,
                queue=old.queue if seen is None or seen.queue is None else seen.queue,
            )
            self._after[id_] = new
            if new.granted > old.granted or new.busy > old.busy:
                labels = label_text(lasting_labels(tally.labels, workload))
                key = Key(tally.namespace, new.queue, workload, model, labels)
                add(self.rows, key, new.granted - old.granted, max(0, new.busy - old.busy))
        if closes:
            self.closed.append(tally)

    def cursors(self) -> Cursors:
        """The cursors to store, once every pod has been added."""
        cursors = dict(self._after)
        for id_ in self._before.keys() - self._after.keys():
            old = self._before[id_]
            since = old.absent_since or int(self._now) + 1
            if self._now - since < REMEMBERED_SECONDS:
                cursors[id_] = Cursor(old.granted, old.busy, old.state, old.queue, since)
        return cursors

    def _first(self, tally: PodTally, model: str, queue: str) -> Cursor:
        """The cursor of a pod that has none. It skips what came before the accounts can count."""
        if tally.started_at >= self._floor:
            return Cursor(0, 0, queue=queue)
        end = min(self._floor, tally.counted_at) if tally.ended else self._floor
        granted, own = _granted(tally, model, end), tally.seconds.get(model, _NO_TIME)
        part = min(1, granted / _ms(own.granted)) if _ms(own.granted) else 1
        return Cursor(granted, _ms(own.busy * part), queue=queue)

    def _end(
        self, tally: PodTally, old: Cursor, seen: Sighting | None, *, is_known: bool
    ) -> tuple[float, State]:
        """Up to when the pod has held its cards."""
        if seen and seen.ended_at is not None:
            return seen.ended_at, State.ENDED
        if tally.ended:
            return tally.counted_at, State.ENDED
        if seen and seen.holding:
            return self._now, State.HOLDING
        if seen or old.state is not State.HOLDING:
            return tally.counted_at, State.MISSING
        heard_at = max(tally.counted_at, self._through if is_known else 0)
        return min(self._now, heard_at + TRUSTED_SECONDS), State.HOLDING


def is_nearly_all(head: Head, *, since: float, now: float) -> bool:
    """Whether the time that is not stored yet is too short to matter beside that from `since`."""
    stored = head.through - max(since, head.periods[0].start) if head.periods else 0
    return 0 <= now - head.through < min(TRUSTED_SECONDS, stored * _NEGLIGIBLE)


def is_closed(tally: PodTally, cursors: Mapping[int, Cursor]) -> bool:
    """Whether the pod's peaks are among the stored ones."""
    found = (cursors.get(_cursor_id(tally.uid, model)) for model in tally.seconds)
    return any(cursor and cursor.state is State.CLOSED for cursor in found)


def _granted(tally: PodTally, model: str, end: float) -> int:
    """The pod's granted time up to `end`, which may be before or after its agent counted it."""
    more = tally.held.get(model, 0) / CARD * (end - tally.counted_at)
    return _ms(tally.seconds.get(model, _NO_TIME).granted + more)


def _ms(seconds: float) -> int:
    return round(min(max(0, seconds * 1000), _MAX_MS))


def _cursor_id(uid: str, model: str) -> int:
    return int.from_bytes(blake2b(f"{uid} {model}".encode(), digest_size=8).digest())
