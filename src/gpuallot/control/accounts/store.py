"""Write the accounts so that a kill or a second leader can neither lose time nor count it twice.

A commit makes new parts under new names, replaces the head if it is still the one that was read,
and then deletes the parts that the head no longer names. So only the head's one write matters.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from math import ceil, inf
from typing import Any, Final, TypeVar

import msgspec

from gpuallot.accounting.head import Head, StoredPeriod
from gpuallot.accounting.packing import VERSION, pack
from gpuallot.accounting.periods import Period
from gpuallot.kube import paths
from gpuallot.kube.accounts import HEAD, NEEDED_UNTIL, PART, opened
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.kinds import listed
from gpuallot.model import names
from gpuallot.model.objects import Object
from gpuallot.model.stored_use import GPUAccount, GPUAccountSpec

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

# For `needed_until`, of what every reader needs.
ALWAYS: Final = 10**11
_PERIOD: Final = "period"
_FORMAT: Final = f"{names.GROUP}/format"
_GENERATION: Final = f"{names.GROUP}/generation"
# The API server gives up on a write long before this.
_LANDS_WITHIN_SECONDS: Final = 120


class Store:
    """The GPUAccounts. Every method raises KubeError, and those that read UnreadableError too."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # Of the head that was last read or written; empty while there is none.
        self._version = ""
        # The parts made here that no head can come to name, unless `commit` sends one.
        self._unnamed: set[str] = set()
        # Those of heads that got no answer and may still land, with when each was sent.
        self._in_doubt: dict[str, float] = {}

    async def load(self, now: float) -> Head:
        """The head to go on from, which is a new one in a cluster that has none."""
        self._end_doubt(sent_before=time.monotonic() - _LANDS_WITHIN_SECONDS)
        stored = await self._find(HEAD)
        head = opened(stored, HEAD, Head) if stored else None
        # Or else a commit that keeps failing would fill etcd.
        await self.tidy(head)
        if stored is None or head is None:
            self._version = ""
            return await self._new_head(now)
        self._version = stored.metadata.resource_version
        # What a killed leader left. No later head can name a part that this one doesn't.
        strays = (
            f"{_FORMAT}={VERSION},{_GENERATION}<{head.generation + 1},"
            f"{PART} notin ({','.join(sorted({HEAD, *head.parts}))})"
        )
        await self._client.send("DELETE", paths.GPU_ACCOUNTS, params={"labelSelector": strays})
        return head

    async def read(self, name: str, form: type[_T]) -> _T:
        """One part."""
        return await asyncio.to_thread(opened, await self._find(name), name, form)

    async def write(self, kind: str, data: bytes, *, after: Head, needed_until: float) -> str:
        """Make a part for the head that is to follow `after`. Returns its name."""
        name = f"{kind}-{after.generation + 1}-{secrets.token_hex(4)}"
        body = _body(name, data, generation=after.generation + 1, needed_until=needed_until)
        self._unnamed.add(name)
        await self._client.post(paths.GPU_ACCOUNTS, body)
        return name

    async def write_period(self, period: Period, data: bytes, *, after: Head) -> StoredPeriod:
        """Likewise, for a period that has been packed as `data`."""
        name = await self.write(_PERIOD, data, after=after, needed_until=period.end)
        return StoredPeriod(name, period.start, period.end)

    async def commit(self, head: Head) -> None:
        """Replace the head. The status is 409 if someone else has since it was read."""
        body = _body(HEAD, pack(head), generation=head.generation, needed_until=ALWAYS)
        parts, self._unnamed = self._unnamed, set()
        try:
            if self._version:
                body["metadata"]["resourceVersion"] = self._version
                answer = await self._client.put(f"{paths.GPU_ACCOUNTS}/{HEAD}", body)
            else:
                answer = await self._client.post(paths.GPU_ACCOUNTS, body)
        except KubeError as error:
            if error.refused:
                self._unnamed = parts
            else:
                self._in_doubt |= dict.fromkeys(parts, time.monotonic())
            raise
        # They were to replace the head that this one has replaced.
        self._end_doubt(sent_before=inf)
        self._version = msgspec.json.decode(answer, type=Object).metadata.resource_version

    async def tidy(self, head: Head | None, earlier: Iterable[str] = ()) -> None:
        """Delete the `earlier` parts, and those made here, that the head doesn't name."""
        self._unnamed = self._unnamed.union(earlier) - (head.parts if head else set())
        for name in list(self._unnamed):
            try:
                await self._client.delete(f"{paths.GPU_ACCOUNTS}/{name}")
            except KubeError as error:
                if error.status != 404:
                    raise
            self._unnamed.remove(name)

    def _end_doubt(self, *, sent_before: float) -> None:
        for name in [name for name, at in self._in_doubt.items() if at < sent_before]:
            self._unnamed.add(name)
            del self._in_doubt[name]

    async def _find(self, name: str) -> GPUAccount | None:
        body = await self._client.find(f"{paths.GPU_ACCOUNTS}/{name}")
        return msgspec.json.decode(body, type=GPUAccount) if body else None

    async def _new_head(self, now: float) -> Head:
        """It takes over the periods of a head that was deleted, so that those are not lost."""
        found, generation = [], 0
        for stored in await listed(self._client, paths.GPU_ACCOUNTS, GPUAccount) or ():
            with suppress(ValueError):
                generation = max(generation, int(stored.metadata.labels.get(_GENERATION, "")))
            if stored.name.startswith(_PERIOD):
                period = await asyncio.to_thread(opened, stored, stored.name, Period)
                found.append(StoredPeriod(stored.name, period.start, period.end))
        periods: list[StoredPeriod] = []
        for each in sorted(found, key=lambda each: (each.start, -each.end)):
            if not periods or each.start >= periods[-1].end:
                periods.append(each)
        if periods:
            _log.warning("the accounts had no head, and were recovered periods=%d", len(periods))
        began = max(now, periods[-1].end) if periods else now
        return Head(generation=generation, began=began, through=began, periods=tuple(periods))


def _body(name: str, data: bytes, *, generation: int, needed_until: float) -> dict[str, Any]:
    labels = {
        _FORMAT: VERSION,
        _GENERATION: generation,
        PART: name,
        NEEDED_UNTIL: ceil(needed_until),
    }
    return {
        "apiVersion": names.API_VERSION,
        "kind": "GPUAccount",
        "metadata": {"name": name, "labels": {key: str(value) for key, value in labels.items()}},
        "spec": GPUAccountSpec(VERSION, data),
    }
