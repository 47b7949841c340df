"""Follow the Queues into the cache, and keep their status and their history of use."""

import asyncio
import logging
import time
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.daemon import Changes, Retry, reconcile
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.informer import Informer
from gpuallot.kube.queues import QUEUES, has_kueue
from gpuallot.model.queue import VALID, Condition, History, Queue, QueueStatus, decayed
from gpuallot.model.timestamps import epoch_seconds
from gpuallot.model.usage import CARD, in_cards
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.queues.standings import Standing, standings

_log = logging.getLogger(__name__)

_RETRY_SECONDS: Final = 1.0
# An upgrade brings the CRD and the right to read it, in any order.
_LOOK_AGAIN_SECONDS: Final = 5.0
_KUEUE_SECONDS: Final = 15.0
_ROUND_SECONDS: Final = 1.0
# Rest this many times as long as it took to count the waiting pods.
_REST: Final = 99
# Status competes with Bindings for the API server. So a round has few writes while the
# figures of more than a few queues move, and catches up once they have come to rest.
_QUIET_WRITES: Final = 20
_BUSY_WRITES: Final = 2
_FEW_QUEUES: Final = 4
# A history that alone has changed is written this seldom. A new leader works out the rest.
_HISTORY_SECONDS: Final = 300.0


class QueueWatch:
    """Keeps the cache's Queues current, on every replica. The CRD may be absent."""

    def __init__(self, client: Client, cache: Cache, changes: Changes) -> None:
        self._client = client
        self._cache = cache
        self._changes = changes
        self._informer = Informer(client, QUEUES, Queue, self._on_queue, watch_seconds=15)
        # By UID.
        self.items = self._informer.items
        # Set once the cache has every Queue, or there are known to be none.
        self.synced = asyncio.Event()
        self._is_behind = False

    async def run(self) -> None:
        retry = Retry(errors=(KubeError,), log=_log, message="Kueue not looked for: %s", seconds=5)
        await self._read_first()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._informer.run())
            await reconcile(self._look_for_kueue, every=_KUEUE_SECONDS, retry=retry)

    async def _read_first(self) -> None:
        """Returns once the Queues could be listed."""
        last_error = None
        while True:
            try:
                await self._informer.read()
                await self._look_for_kueue()
                break
            except (KubeError, msgspec.DecodeError) as error:
                status = error.status if isinstance(error, KubeError) else 0
                if str(error) != last_error:
                    _log.log(
                        logging.INFO if status == 404 else logging.WARNING,
                        "queues not read: %s",
                        error,
                    )
                last_error = str(error)
                # After any other answer there may be limits that we don't know.
                if status in (403, 404):
                    self.synced.set()
                await asyncio.sleep(_LOOK_AGAIN_SECONDS if self.synced.is_set() else _RETRY_SECONDS)
        self._tell_cache()
        self.synced.set()

    async def _look_for_kueue(self) -> None:
        installed = await has_kueue(self._client)
        before = self._cache.version
        self._cache.set_kueue(installed=installed)
        if self._cache.version != before:
            self._changes.notify()

    def _on_queue(self, old: Queue | None, new: Queue | None) -> None:
        if self._is_behind or (old and new and old.spec == new.spec):
            return
        # One tree for a whole listing, and not one for each of its Queues.
        self._is_behind = True
        asyncio.get_running_loop().call_soon(self._tell_cache)

    def _tell_cache(self) -> None:
        if self._is_behind:
            self._is_behind = False
            self._cache.set_queues(self.items.values())
            self._changes.notify()


class StatusKeeper:
    """The leader's part: sums each queue's history, and writes its status now and then."""

    def __init__(self, client: Client, cache: Cache, watch: QueueWatch) -> None:
        """It goes on from the history that an earlier leader wrote."""
        self._client = client
        self._cache = cache
        self._watch = watch
        self._summed_at = time.time()
        # All by name: what each held and its status at the last round, and when it was written.
        self._held: dict[str, int] = {}
        self._last: dict[str, QueueStatus] = {}
        self._written_at: dict[str, float] = {}
        cache.history = {q.name: _resumed(q.status, self._summed_at) for q in watch.items.values()}

    async def run(self) -> None:
        retry = Retry(
            errors=(KubeError,), log=_log, message="a queue's status not written: %s", seconds=5
        )
        await reconcile(self._round, retry=retry)

    async def _round(self) -> float:
        began = time.thread_time()
        self._sum_history()
        queues = {queue.name: queue for queue in self._watch.items.values()}
        wanted = {
            each.team.name: _status_of(each, queues[each.team.name].status)
            for each in standings(self._cache)
            if each.team.name in queues
        }
        self._written_at = {name: self._written_at.get(name, 0.0) for name in wanted}
        due = [name for name in wanted if self._is_due(queues[name], wanted[name])]
        due.sort(key=self._written_at.__getitem__)
        moving = sum(_figures(was) != _figures(wanted.get(n, was)) for n, was in self._last.items())
        self._last = wanted
        pause = max(_ROUND_SECONDS, _REST * (time.thread_time() - began))
        for name in due[: _BUSY_WRITES if moving > _FEW_QUEUES else _QUIET_WRITES]:
            await self._write(name, wanted[name])
        return pause

    def _sum_history(self) -> None:
        cache, now = self._cache, time.time()
        seconds, self._summed_at = now - self._summed_at, now
        cache.history = {
            name: decayed(cache.history.get(name, 0), self._held.get(name, 0), seconds)
            for name in cache.queues.teams
        }
        self._held = {name: cache.usage(name).total for name in cache.queues.teams}

    def _is_due(self, queue: Queue, wanted: QueueStatus) -> bool:
        stored = queue.status.history
        if stored is None or replace(queue.status, history=None) != wanted:
            return True
        is_old = _age(stored, self._summed_at) > _HISTORY_SECONDS
        return is_old and round(stored.cards, 3) != in_cards(self._cache.history[queue.name])

    async def _write(self, name: str, status: QueueStatus) -> None:
        self._written_at[name] = time.monotonic()
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        status = replace(
            status,
            history=History(round(self._cache.history.get(name, 0) / CARD, 6), now),
            conditions=tuple(
                replace(each, last_transition_time=each.last_transition_time or now)
                for each in status.conditions
            ),
        )
        try:
            await self._client.merge(f"{QUEUES}/{name}/status", {"status": status})
        except KubeError as error:
            if error.status != 404:
                raise


def _status_of(standing: Standing, stored: QueueStatus) -> QueueStatus:
    """Without its history, and with no time on a condition that has just changed."""
    problem = standing.problem
    valid = Condition(VALID, "False", *problem) if problem else Condition(VALID, "True", VALID)
    since = (c.last_transition_time for c in stored.conditions if c.status == valid.status)
    return QueueStatus(
        quota=standing.team.quota.owed / CARD,
        granted=in_cards(standing.granted.total),
        borrowed=in_cards(standing.borrowed),
        waiting=standing.waiting,
        conditions=(replace(valid, last_transition_time=next(since, "")),),
    )


def _figures(status: QueueStatus) -> tuple[float, int]:
    return status.granted, status.waiting


def _resumed(status: QueueStatus, now: float) -> float:
    """The history now. What a queue holds has not changed for long without being written."""
    if status.history is None:
        return 0
    return CARD * decayed(status.history.cards, status.granted, _age(status.history, now))


def _age(history: History, now: float) -> float:
    return now - (epoch_seconds(history.at) or 0)
