"""Count the time since the last commit into a new period, merge old ones, and store the result."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from gpuallot.accounting.folding import Cursors, Folding
from gpuallot.accounting.head import HOUR, Head, StoredPeriod, regrouped
from gpuallot.accounting.packing import UnreadableError, pack, pack_in_parts, unpack
from gpuallot.accounting.peaks import Peak, peaks_of, worth_keeping
from gpuallot.accounting.periods import Period, Rows, bounded, merged, packed, period_of
from gpuallot.accounting.tenants import packed_copies
from gpuallot.control.accounts.reports import Reports
from gpuallot.control.accounts.store import ALWAYS, Store
from gpuallot.control.accounts.witness import Witness
from gpuallot.control.metrics.accounts import AccountCounters
from gpuallot.daemon import Retry, reconcile
from gpuallot.kube.client import KubeError
from gpuallot.model.tally import PodTally

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_ROUND_SECONDS: Final = 1.0
_COMMIT_SECONDS: Final = 60
# A small cluster can afford finer periods, and whoever tries gpuallot sees a curve at once.
_SMALL_CLUSTER_GPUS: Final = 64
_SMALL_COMMIT_SECONDS: Final = 10
_CURSORS_IN_A_PART: Final = 20_000
_PEAKS_IN_A_PART: Final = 2500
_PODS_AT_ONCE: Final = 100
# Periods are in the namespaces' histories after two hours, unless those can't be written.
_RECENT_SECONDS: Final = 4 * HOUR


class Books(NamedTuple):
    """The accounts as they were last stored, less the periods that are in namespaces' histories."""

    head: Head
    cursors: Cursors
    # By namespace.
    peaks: dict[str, list[Peak]]
    # By the period's name, and then by namespace.
    copies: dict[str, dict[str, bytes]]


class Keeper:
    """Keeps the cluster's accounts for one term of leadership."""

    def __init__(
        self,
        *,
        store: Store,
        reports: Reports,
        witness: Witness,
        counters: AccountCounters,
        may_write: Callable[[], bool],
        on_use: Callable[[set[str]], None],
    ) -> None:
        """`on_use` gets the namespaces that have time in a period that was just stored."""
        self._store = store
        self._reports = reports
        self._witness = witness
        self._counters = counters
        self._may_write = may_write
        self._on_use = on_use
        self.books: Books | None = None
        # Whoever writes the namespaces' histories sets this, and the next head keeps it.
        self.copied_until = 0.0
        self._is_loaded = False
        self._unreadable: set[str] = set()

    async def run(self) -> None:
        await self._reports.changes.until(lambda: self._reports.is_synced)
        errors = KubeError, UnreadableError, msgspec.DecodeError
        retry = Retry(errors=errors, log=_log, message="accounts not stored: %s", seconds=5)
        await reconcile(self._step, every=_ROUND_SECONDS, retry=retry)

    async def _step(self) -> None:
        if not self._may_write():
            return
        if not self._is_loaded:
            await self._load()
        if self.books and (end := self._due_end(self.books.head, self._witness.now())):
            # After a failure, only the API server knows which head stands.
            self._is_loaded = False
            await self._commit(self.books, end)
            self._is_loaded = True

    def _due_end(self, head: Head, now: float) -> float | None:
        """The end of the period that is due. A round time keeps days, and so bills, exact."""
        cards = self._witness.cards
        is_small = sum(cards.values()) <= _SMALL_CLUSTER_GPUS
        seconds = _SMALL_COMMIT_SECONDS if is_small else _COMMIT_SECONDS
        if now // seconds * seconds > head.through:
            return now // seconds * seconds
        # Commands need a head, and go by its count of cards for the time since.
        is_wrong = cards != head.cards and now > head.through + seconds / 5
        return max(now, head.through) if is_wrong or not head.generation else None

    async def _load(self) -> None:
        now = self._witness.now()
        try:
            head = await self._store.load(now)
        except UnreadableError:
            # Tenants still get their pods' present use.
            self.books = self.books or Books(Head(0, began=now, through=now), {}, {}, {})
            raise
        cursors: Cursors = {}
        for name in head.cursors:
            found = await self.read(name, Cursors)
            cursors |= found or {}
            if found is None:
                head = replace(head, began=head.through)
        peaks = [peak for name in head.peaks for peak in await self.read(name, list[Peak]) or ()]
        copies = await self._copies(head, {})
        self.books = Books(head, cursors, _by_namespace(peaks), copies)
        self.copied_until = max(self.copied_until, head.copied_until)
        self._is_loaded = True

    async def read(self, name: str, form: type[_T]) -> _T | None:
        """One part; None where it can't be read, which is logged once. Raises KubeError."""
        if name not in self._unreadable:
            try:
                return await self._store.read(name, form)
            except UnreadableError as error:
                _log.warning("part of the accounts is left out: %s", error)
                self._unreadable.add(name)
        return None

    async def _commit(self, books: Books, now: float) -> None:
        before = books.head
        cards, capacity = self._witness.cards, self._witness.capacity(before.through, now)
        deleted = self._reports.deleted()
        folding = await self._fold(Folding(before, books.cursors, now), list(deleted.values()))
        period, data = await asyncio.to_thread(_period, folding.rows, before.through, now, capacity)
        added = await self._store.write_period(period, data, after=before)
        periods = [
            each
            for group in regrouped(before.periods, now)
            for each in await self._merge(group, before)
        ]
        cursors = await asyncio.to_thread(folding.cursors)
        cursor_parts, peaks, peak_parts = before.cursors, books.peaks, before.peaks
        if cursors != books.cursors:
            cursor_parts = await self._write_cursors(cursors, before)
        if folding.closed:
            earlier = [peak for own in peaks.values() for peak in own]
            kept = worth_keeping(await asyncio.to_thread(peaks_of, folding.closed, earlier), now)
            peaks, peak_parts = _by_namespace(kept), await self._write_peaks(kept, before)
        head = replace(
            before,
            generation=before.generation + 1,
            through=now,
            cards=cards,
            periods=(*periods, added),
            cursors=cursor_parts,
            peaks=peak_parts,
            copied_until=self.copied_until,
        )
        known = books.copies | {added.name: await asyncio.to_thread(packed_copies, period)}
        copies = await self._copies(head, known)
        await self._store.commit(head)
        self.books = Books(head, cursors, peaks, copies)
        self._reports.forget(deleted)
        self._counters.add(period)
        self._on_use(set(period.names("namespace")))
        await self._store.tidy(head, before.parts)

    async def _fold(self, folding: Folding, deleted: list[list[PodTally]]) -> Folding:
        """Gives way after each node, since the webhook and the extender share the event loop."""
        reported: set[str] = set()
        for is_last, nodes in ((True, deleted), (False, self._reports.standing())):
            for tallies in nodes:
                for tally in tallies:
                    self._witness.count(folding, tally, is_last=is_last)
                    reported.add(tally.uid)
                await asyncio.sleep(0)
        for number, tally in enumerate(self._witness.unreported(reported)):
            self._witness.count(folding, tally)
            if not number % _PODS_AT_ONCE:
                await asyncio.sleep(0)
        return folding

    async def _merge(self, group: list[StoredPeriod], after: Head) -> list[StoredPeriod]:
        """One period in place of the group. If one of them can't be read, all stay as they are."""
        if len(group) == 1 or any(each.name in self._unreadable for each in group):
            return group
        whole: Period | None = None
        for each in group:
            period = await self.read(each.name, Period)
            if period is None:
                return group
            whole = await asyncio.to_thread(merged, [whole, period]) if whole else period
        assert whole
        data = await asyncio.to_thread(packed, whole)
        return [await self._store.write_period(whole, data, after=after)]

    async def _copies(
        self, head: Head, known: dict[str, dict[str, bytes]]
    ) -> dict[str, dict[str, bytes]]:
        """Each namespace's part of the periods that are not in its history."""
        copies = {}
        for each in head.periods:
            if each.end <= max(head.copied_until, head.through - _RECENT_SECONDS):
                continue
            if each.name in known:
                copies[each.name] = known[each.name]
            elif period := await self.read(each.name, Period):
                copies[each.name] = await asyncio.to_thread(packed_copies, period)
        return copies

    async def _write_cursors(self, cursors: Cursors, after: Head) -> tuple[str, ...]:
        names = []
        for ids in _slices(list(cursors), _CURSORS_IN_A_PART):
            data = await asyncio.to_thread(pack, {id_: cursors[id_] for id_ in ids})
            names.append(await self._store.write("cursors", data, after=after, needed_until=ALWAYS))
        return tuple(names)

    async def _write_peaks(self, peaks: Sequence[Peak], after: Head) -> tuple[str, ...]:
        names = []
        for some in _slices(peaks, _PEAKS_IN_A_PART):
            names += [
                await self._store.write("peaks", data, after=after, needed_until=0)
                for data in await asyncio.to_thread(pack_in_parts, some)
            ]
        return tuple(names)


def _period(rows: Rows, start: float, end: float, capacity: dict[str, int]) -> tuple[Period, bytes]:
    """The period as it is stored, both unpacked and packed."""
    data = packed(period_of(bounded(rows), start=start, end=end, capacity=capacity))
    return unpack(data, Period), data


def _slices(items: Sequence[_T], size: int) -> list[Sequence[_T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _by_namespace(peaks: Sequence[Peak]) -> dict[str, list[Peak]]:
    found: dict[str, list[Peak]] = {}
    for peak in peaks:
        found.setdefault(peak.namespace, []).append(peak)
    return found
