"""Keep in each namespace what its tenants may read, at a bounded rate of writes."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from math import inf
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from gpuallot.accounting.folding import Folding, is_closed
from gpuallot.accounting.head import settled_until
from gpuallot.accounting.packing import VERSION
from gpuallot.accounting.peaks import peaks_of
from gpuallot.accounting.periods import Period, period_of
from gpuallot.accounting.tenants import (
    CURRENT,
    HISTORY,
    NamespaceUse,
    as_of,
    packed_copies,
    packed_copy,
    packed_use,
)
from gpuallot.control.accounts.keeper import Books, Keeper
from gpuallot.control.accounts.reports import Reports
from gpuallot.control.accounts.witness import Witness
from gpuallot.daemon import Retry, reconcile
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import timestamp
from gpuallot.model import names
from gpuallot.model.objects import Object
from gpuallot.model.stored_use import GPUUsage, GPUUsageSpec
from gpuallot.model.timestamps import epoch_seconds

_log = logging.getLogger(__name__)

_ROUND_SECONDS: Final = 0.5
_HISTORY_ROUND_SECONDS: Final = 2.0
# Each of the two loops rests after a write, so that it stays under both of these.
BYTES_A_SECOND: Final = 200_000
WRITES_A_SECOND: Final = 10
# The least time between two writes of a namespace's present use, by what has changed.
_URGENT_SECONDS: Final = 1.0
_NEWS_SECONDS: Final = 5.0
_QUIET_SECONDS: Final = 30.0


class Schedule:
    """When each namespace's present use is next to be written."""

    def __init__(self) -> None:
        self._due: dict[str, float] = {}
        self._written: dict[str, float] = {}

    def on_news(self, namespace: str, is_urgent: bool) -> None:
        self._ask(namespace, _URGENT_SECONDS if is_urgent else _NEWS_SECONDS)

    def on_use(self, namespaces: set[str]) -> None:
        for namespace in namespaces:
            self._ask(namespace, _QUIET_SECONDS)

    def take(self) -> str | None:
        """The namespace that has been due the longest, which then no longer is."""
        now = time.monotonic()
        namespace = min(self._due, key=self._due.__getitem__, default=None)
        if namespace is None or self._due[namespace] > now:
            return None
        del self._due[namespace]
        self._written = {n: at for n, at in self._written.items() if at > now - _QUIET_SECONDS}
        self._written[namespace] = now
        return namespace

    def _ask(self, namespace: str, seconds: float) -> None:
        due = max(time.monotonic(), self._written.get(namespace, -seconds) + seconds)
        self._due[namespace] = min(due, self._due.get(namespace, due))


class Tenants:
    """The namespaces that can have copies, and the copies that this leader has written there."""

    def __init__(self) -> None:
        self._created: dict[str, float] = {}
        # By namespace and name, the resourceVersion that we last wrote.
        self._versions: dict[tuple[str, str], str] = {}

    def on_namespace(self, old: Object | None, new: Object | None) -> None:
        if old:
            self._created.pop(old.name, None)
            for name in (CURRENT, HISTORY):
                self._versions.pop((old.name, name), None)
        if new and not new.metadata.deletion_timestamp:
            self._created[new.name] = epoch_seconds(new.metadata.creation_timestamp) or 0

    def created(self, namespace: str) -> float:
        """Use from before then may be someone else's. Infinite for one that takes no copies."""
        return self._created.get(namespace, inf)

    def note_version(self, namespace: str, name: str, version: str) -> None:
        self._versions[namespace, name] = version

    def take_version(self, namespace: str, name: str) -> str | None:
        """It is good for one write, since that may land and give no answer."""
        return self._versions.pop((namespace, name), None)

    def forget_versions(self) -> None:
        self._versions.clear()


class Copies:
    """Writes the GPUUsages for one term of leadership. They are made from the accounts alone."""

    def __init__(
        self,
        *,
        client: Client,
        keeper: Keeper,
        reports: Reports,
        witness: Witness,
        schedule: Schedule,
        tenants: Tenants,
        may_write: Callable[[], bool],
    ) -> None:
        self._client = client
        self._keeper = keeper
        self._reports = reports
        self._witness = witness
        self._schedule = schedule
        self._may_write = may_write
        self._tenants = tenants

    async def run(self) -> None:
        errors = KubeError, msgspec.DecodeError
        retry = Retry(errors=errors, log=_log, message="use not copied: %s", seconds=5)
        # Another leader may have written since.
        self._tenants.forget_versions()
        async with asyncio.TaskGroup() as group:
            group.create_task(reconcile(self._write_due, every=_ROUND_SECONDS, retry=retry))
            await reconcile(self._write_histories, every=_HISTORY_ROUND_SECONDS, retry=retry)

    async def _write_due(self) -> None:
        while self._may_write() and (books := self._keeper.books):
            namespace = self._schedule.take()
            if namespace is None:
                return
            if self._tenants.created(namespace) == inf:
                continue
            try:
                await self._write(namespace, CURRENT, await self._current(namespace, books))
            except KubeError:
                self._schedule.on_news(namespace, is_urgent=False)
                raise

    async def _current(self, namespace: str, books: Books) -> GPUUsageSpec:
        created = self._tenants.created(namespace)
        now = max(self._client.now(), books.head.through)
        folding, reports, unclosed = Folding(books.head, books.cursors, now), {}, []
        for node, part in self._reports.of_namespace(namespace):
            own = [tally for tally in part.pods if tally.counted_at >= created or not tally.ended]
            for tally in own:
                self._witness.count(folding, tally)
            unclosed += [tally for tally in own if not is_closed(tally, books.cursors)]
            running = tuple(as_of(tally, now) for tally in own if self._witness.is_holding(tally))
            if running or part.cards:
                reports[node] = replace(part, pods=running)
            await asyncio.sleep(0)
        stored = [
            books.copies[each.name][namespace]
            for each in books.head.periods
            if each.end > created and namespace in books.copies.get(each.name, ())
        ]
        earlier = [peak for peak in books.peaks.get(namespace, ()) if peak.last_seen >= created]

        def finish() -> GPUUsageSpec:
            since = period_of(folding.rows, start=books.head.through, end=now, capacity={})
            use = NamespaceUse(namespace, now, reports, peaks_of(unclosed, earlier))
            return GPUUsageSpec(
                VERSION, timestamp(), (*stored, packed_copy(since)), packed_use(use)
            )

        return await asyncio.to_thread(finish)

    async def _write_histories(self) -> None:
        """Once an hour, when one more has been merged."""
        books = self._keeper.books
        until = settled_until(books.head.periods, books.head.through) if books else 0
        if not (books and self._may_write()) or until <= self._keeper.copied_until:
            return
        histories: defaultdict[str, list[bytes]] = defaultdict(list)
        for each in books.head.periods:
            period = await self._keeper.read(each.name, Period) if each.end <= until else None
            copies = await asyncio.to_thread(packed_copies, period) if period else {}
            for namespace, data in copies.items():
                if each.end > self._tenants.created(namespace):
                    histories[namespace].append(data)
        for namespace, periods in histories.items():
            await self._write(
                namespace, HISTORY, GPUUsageSpec(VERSION, timestamp(), tuple(periods))
            )
        self._keeper.copied_until = until

    async def _write(self, namespace: str, name: str, spec: GPUUsageSpec) -> None:
        """A namespace that refuses its copy, as one that is being deleted does, stops no other."""
        try:
            await self._replace(namespace, name, spec)
        except KubeError as error:
            if not error.refused or error.status in (401, 409, 429):
                raise
            _log.warning("GPUUsage not written namespace=%s: %s", namespace, error)
        size = (len(spec.use) + sum(map(len, spec.periods))) * 4 / 3
        await asyncio.sleep(max(size / BYTES_A_SECOND, 1 / WRITES_A_SECOND))

    async def _replace(self, namespace: str, name: str, spec: GPUUsageSpec) -> None:
        """Write only over what was read, so that a later release's object is left as it is."""
        path = paths.gpu_usages(namespace)
        metadata = {"name": name}
        body: dict[str, Any] = {"apiVersion": names.API_VERSION, "kind": "GPUUsage", "spec": spec}
        version = self._tenants.take_version(namespace, name)
        if version is None and (found := await self._client.find(f"{path}/{name}")):
            stored = msgspec.json.decode(found, type=GPUUsage)
            if stored.spec.version > VERSION:
                raise KubeError(422, f"{name} is of a later release, and is left as it is")
            version = stored.metadata.resource_version
        if version is None:
            answer = await self._client.post(path, body | {"metadata": metadata})
        else:
            metadata["resourceVersion"] = version
            try:
                answer = await self._client.put(f"{path}/{name}", body | {"metadata": metadata})
            except KubeError as error:
                if error.status != 404:
                    raise
                answer = await self._client.post(path, body | {"metadata": {"name": name}})
        written = msgspec.json.decode(answer, type=Object)
        self._tenants.note_version(namespace, name, written.metadata.resource_version)
