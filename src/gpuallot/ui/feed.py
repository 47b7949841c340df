"""Follow a cluster for the page, and say so when that fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Final, NamedTuple
from uuid import uuid4

import msgspec
from msgspec import Raw, Struct

from gpuallot.kube.accounts import Summaries
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.config import Config
from gpuallot.views.history import read_history
from gpuallot.views.overview import EXTRAS, outline, with_advice
from gpuallot.views.reading import NOT_INSTALLED, Reader

_PROBE_SECONDS: Final = 2
_OVERVIEW_SECONDS: Final = 1
_HISTORY_SECONDS: Final = 10
# A large cluster's figures take a while. They are kept this many times as long.
_REST: Final = 4
# With no page open too, though rarely, so that one that opens need not wait for them.
_UNWATCHED_REST: Final = 30
_PATIENCE_SECONDS: Final = 0.4
# Rights and CRDs that were missing may come. Listing again is far dearer than watching.
_RELIST_SECONDS: Final = 20
_RELIST_REST: Final = 100


class Update(Struct, frozen=True, rename="camel", kw_only=True):
    """What the page gets each time that it asks."""

    server: str
    namespace: str | None
    # Why the cluster can't be read now.
    problem: str | None
    # Of the figures.
    age_seconds: float
    # None before the first reading.
    revision: str | None
    # Null where the page has this revision already.
    overview: Raw = Raw(b"null")


class _Result(NamedTuple):
    json: bytes
    revision: str
    began: float


class _Recent:
    """The last result of some work, which is never done twice at once."""

    def __init__(self, work: Callable[[], Awaitable[bytes]], *, seconds: float) -> None:
        """A result is kept for at least `seconds`."""
        self._work = work
        self._seconds = seconds
        self._task: asyncio.Task[_Result] | None = None
        self._last: _Result | None = None
        self._ended = self._cost = 0.0

    @property
    def has_run(self) -> bool:
        return self._ended > 0

    def refresh(self, rest: float) -> asyncio.Task[_Result]:
        """Start the work again, if it has rested `rest` times as long as it took."""
        is_due = time.monotonic() >= self._ended + max(self._seconds, rest * self._cost)
        if self._task is None or (self._task.done() and is_due):
            self._task = asyncio.create_task(self._run())
        return self._task

    async def fresh(self) -> _Result:
        # Other pages may wait for the same result.
        return await asyncio.shield(self.refresh(_REST))

    async def soon(self) -> _Result:
        """As `fresh`, but the last result stands in while slow work is under way."""
        if self._last and self._cost > _PATIENCE_SECONDS and not self.refresh(_REST).done():
            return self._last
        return await self.fresh()

    async def _run(self) -> _Result:
        began = time.monotonic()
        try:
            self._last = _Result(await self._work(), uuid4().hex, began)
            return self._last
        finally:
            self._ended = time.monotonic()
            self._cost = self._ended - began


class Feed:
    """One set of watches, however many pages are open."""

    def __init__(self, client: Client, *, namespace: str | None, given: Config | None) -> None:
        """`namespace` narrows the figures, as it does for `top`."""
        self._client = client
        self._namespace = namespace
        self._given = given
        self._reader: Reader | None = None
        self._problem: str | None = None
        self._heard_at = time.monotonic()
        self._silence_seconds = 0.0
        self._overview = _Recent(self._encode_overview, seconds=_OVERVIEW_SECONDS)
        # Stands in until the first overview is whole.
        self._outline: _Result | None = None
        self._histories: dict[tuple[int, str], _Recent] = {}
        self._summaries = Summaries()

    async def run(self) -> None:
        """Read the cluster and follow it, and start again whenever that fails."""
        while True:
            try:
                await self._read_and_follow()
            except KubeError as error:
                self._problem = str(error)
            except msgspec.DecodeError:
                self._problem = "it doesn't answer as Kubernetes does"
            await asyncio.sleep(_PROBE_SECONDS if self._problem else 0)

    async def _read_and_follow(self) -> None:
        """Returns when it is time to list again. Raises KubeError."""
        began = time.monotonic()
        reader = Reader(self._client, self._namespace or self._client.namespace, self._given)
        first = await reader.read(EXTRAS)
        if not reader.installed:
            raise KubeError(404, NOT_INSTALLED)
        self._reader, self._problem, self._heard_at = reader, None, time.monotonic()
        self._silence_seconds = 0
        relist_at = self._heard_at + max(_RELIST_SECONDS, _RELIST_REST * (self._heard_at - began))
        following = asyncio.create_task(reader.follow())
        try:
            # Silent watches beside a server that answers have lost their rights.
            while not (self._silence_seconds or (first.gaps and time.monotonic() > relist_at)):
                self._overview.refresh(_UNWATCHED_REST)
                await asyncio.wait([following], timeout=_PROBE_SECONDS)
                if following.done():
                    following.result()
                # The watches would take a quarter of a minute to notice a loss.
                await self._client.server_time()
                self._heard_at = time.monotonic()
        finally:
            following.cancel()
            await asyncio.wait([following])

    async def update(self, known: str | None) -> Update:
        """The present figures, unless they are of the revision `known`."""
        result = await self._overview.soon() if self._overview.has_run else self._outline
        is_news = result and result.revision != known
        as_of = min(self._heard_at, result.began) if result else self._heard_at
        return Update(
            server=self._client.server,
            namespace=self._namespace,
            problem=self._problem,
            age_seconds=max(time.monotonic() - as_of, self._silence_seconds),
            revision=result.revision if result else None,
            overview=Raw(result.json if result and is_news else b"null"),
        )

    async def _encode_overview(self) -> bytes:
        assert self._reader
        began, cluster = time.monotonic(), self._reader.snapshot()
        self._silence_seconds = cluster.silence_seconds
        # In a thread, so that the watches go on and the page's files are served meanwhile.
        outlined = await asyncio.to_thread(outline, cluster, self._namespace)
        if not self._overview.has_run:
            self._outline = _Result(msgspec.json.encode(outlined), uuid4().hex, began)
        whole = await asyncio.to_thread(with_advice, outlined, cluster, self._namespace)
        self._outline = None
        return msgspec.json.encode(whole)

    async def history(self, *, since_seconds: int, by: str) -> bytes:
        """Use over time, as JSON. Raises KubeError."""

        async def read() -> bytes:
            history = await read_history(
                self._client,
                self._summaries,
                namespace=self._namespace,
                since_seconds=since_seconds,
                by=by,
            )
            return msgspec.json.encode(history)

        recent = _Recent(read, seconds=_HISTORY_SECONDS)
        return (await self._histories.setdefault((since_seconds, by), recent).fresh()).json
