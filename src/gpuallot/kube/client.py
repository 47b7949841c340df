"""Requests to the API server, in plain JSON."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Final, Self
from urllib.parse import quote

import aiohttp
import msgspec

from gpuallot import __version__
from gpuallot.kube.login import Login, LoginError, read_login
from gpuallot.kube.poster import Poster

TIMEOUT_SECONDS: Final = 10.0

_USER_AGENT: Final = f"gpuallot/{__version__}"
_JSON: Final = "application/json"
_MERGE: Final = "application/merge-patch+json"
_MERGE_LISTS: Final = "application/strategic-merge-patch+json"
_APPLY: Final = "application/apply-patch+yaml"
# kube-scheduler, the API server's admission or the kubelet waits while one object is read.
_OBJECT_SECONDS: Final = 5.0
# A connection outlives the gap between two renewals of a Lease, which saves a TLS handshake each.
_KEEP_ALIVE_SECONDS: Final = 8
# Half a second of rounding, and the rest for API servers that differ among themselves.
_CLOCK_SLACK_SECONDS: Final = 2.0
_MAX_CONNECTIONS: Final = 200
# Each admission warning is a header.
_MAX_HEADERS: Final = 1024


class KubeError(Exception):
    """`status` is the HTTP status, or 0 where no answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def refused(self) -> bool:
        """Whether the request certainly had no effect."""
        return 400 <= self.status < 500


class Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class Client:
    """Every method raises KubeError."""

    def __init__(self, login: Login) -> None:
        self.server = login.server
        # That of the kubeconfig's context.
        self.namespace = login.namespace
        self._login = login
        # The API server's time less the monotonic clock, if this machine's own time is wrong.
        self._offset: float | None = None
        # Made at the first request, since it belongs to an event loop.
        self._session: aiohttp.ClientSession | None = None
        self._poster: Poster | None = None
        is_plain = not (login.proxy or login.impersonation)
        if is_plain and login.server.startswith(("https://", "http://")):
            self._poster = Poster(login, user_agent=_USER_AGENT, idle_seconds=_KEEP_ALIVE_SECONDS)

    @classmethod
    def connect(cls, kubeconfig: Path | None, context: str | None = None) -> Self:
        """From `kubeconfig`, else $KUBECONFIG, else the pod's service account or ~/.kube/config."""
        with _as_kube_error():
            return cls(read_login(kubeconfig, context))

    async def close(self) -> None:
        if self._poster:
            self._poster.close()
        if self._session:
            await self._session.close()

    def now(self) -> float:
        """The time that all parts of the cluster agree on: the API server's, as last heard."""
        return time.time() if self._offset is None else time.monotonic() + self._offset

    async def server_time(self) -> float:
        """By the API server's clock, which a laptop's needn't agree with. Also tries the login."""
        timeout, sent = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS), time.monotonic()
        with _as_kube_error():
            async with await self._open("GET", "/version", timeout=timeout) as response:
                self._set_clock(response, sent)
                await response.read()
        if response.status == HTTPStatus.UNAUTHORIZED:
            raise KubeError(401, "the API server doesn't accept the kubeconfig's credentials")
        return self.now()

    async def get(self, path: str, params: Mapping[str, str] | None = None) -> bytes:
        return await self.send("GET", path, params=params, seconds=6 * TIMEOUT_SECONDS)

    async def find(self, path: str) -> bytes | None:
        """Read one object, with little patience. None if there is none."""
        try:
            return await self.send("GET", path, seconds=_OBJECT_SECONDS)
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def post(self, path: str, body: Any, params: Mapping[str, str] | None = None) -> bytes:
        return await self.send("POST", path, body, params=params)

    async def post_cheaply(self, path: str, body: Any) -> bytes:
        """As `post`, for less processor time. Only `post` knows proxies, and renews a token."""
        if not self._poster:
            return await self.post(path, body)
        credentials = self._login.credentials
        with _as_kube_error():
            async with asyncio.timeout(TIMEOUT_SECONDS):
                answer = await self._poster.post(
                    f"{quote(path)}?timeout={TIMEOUT_SECONDS:g}s",
                    content=msgspec.json.encode(body),
                    authorization=await credentials.header() if credentials else None,
                )
        if answer.status == HTTPStatus.UNAUTHORIZED:
            return await self.post(path, body)
        if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise _error_of(answer.status, answer.body)
        return answer.body

    async def put(self, path: str, body: Any) -> bytes:
        return await self.send("PUT", path, body)

    async def delete(self, path: str) -> bytes:
        return await self.send("DELETE", path)

    async def merge(self, path: str, body: Any, seconds: float = TIMEOUT_SECONDS) -> bytes:
        return await self.send("PATCH", path, body, content_type=_MERGE, seconds=seconds)

    async def merge_lists(self, path: str, body: Any) -> bytes:
        """Like `merge`, but a list keeps the entries that the body doesn't name."""
        return await self.send("PATCH", path, body, content_type=_MERGE_LISTS)

    async def apply(self, path: str, body: Any) -> bytes:
        """Create or update, dropping the fields that we set before and no longer do."""
        params = {"fieldManager": "gpuallot", "force": "true"}
        return await self.send("PATCH", path, body, content_type=_APPLY, params=params)

    async def lines(
        self,
        path: str,
        params: Mapping[str, str],
        silence_seconds: float,
        on_open: Callable[[], None] = lambda: None,
    ) -> AsyncGenerator[bytes, None]:
        """The lines of a streamed answer. A silent stream raises: it may be a dead one."""
        timeout = aiohttp.ClientTimeout(connect=TIMEOUT_SECONDS, sock_read=silence_seconds)
        with _as_kube_error():
            async with await self._open("GET", path, params=params, timeout=timeout) as response:
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise _error_of(response.status, await response.read())
                on_open()
                # Split here, since aiohttp's own lines are limited to less than an object's size.
                rest = b""
                while chunk := await _next_chunk(response, silence_seconds):
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        yield line

    async def send(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        content_type: str = _JSON,
        params: Mapping[str, str] | None = None,
        seconds: float = TIMEOUT_SECONDS,
    ) -> bytes:
        """Make one request, and return its answer. `seconds` includes the wait for a connection."""
        sent = time.monotonic()
        with _as_kube_error():
            async with await self._open(
                method,
                path,
                content=None if body is None else msgspec.json.encode(body),
                content_type=content_type,
                # The server gives up when we do, which bounds how late a write can land.
                params={**(params or {}), "timeout": f"{seconds:g}s"},
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=TIMEOUT_SECONDS),
            ) as response:
                self._set_clock(response, sent)
                answer = await response.read()
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise _error_of(response.status, answer)
        return answer

    def _set_clock(self, response: aiohttp.ClientResponse, sent: float) -> None:
        """Keep this machine's clock, or the correction in force, unless the answer refutes it."""
        with suppress(KeyError, ValueError):
            # The header has whole seconds, and was written while the request was under way.
            since = (time.monotonic() - sent) / 2
            theirs = parsedate_to_datetime(response.headers["Date"]).timestamp() + 0.5 + since
            if abs(time.time() - theirs) <= _CLOCK_SLACK_SECONDS + since:
                self._offset = None
            elif abs(self.now() - theirs) > _CLOCK_SLACK_SECONDS + since:
                self._offset = theirs - time.monotonic()

    async def _open(
        self,
        method: str,
        path: str,
        *,
        timeout: aiohttp.ClientTimeout,  # noqa: ASYNC109
        content: bytes | None = None,
        content_type: str = _JSON,
        params: Mapping[str, str] | None = None,
    ) -> aiohttp.ClientResponse:
        """Send the request, and send it again if its credentials are refused and can be renewed."""
        if self._session is None:
            self._session = _new_session(self._login)
        request = partial(
            self._session.request,
            method,
            self.server + path,
            params=params,
            data=content,
            timeout=timeout,
            allow_redirects=False,
            server_hostname=self._login.server_name,
        )
        headers, credentials = {"Content-Type": content_type}, self._login.credentials
        if credentials is None:
            return await request(headers=headers)
        first = await credentials.header()
        response = await request(headers=headers | {"Authorization": first})
        if response.status != HTTPStatus.UNAUTHORIZED:
            return response
        await response.read()
        renewed = await credentials.header(refused=first)
        if renewed == first:
            return response
        return await request(headers=headers | {"Authorization": renewed})


async def _next_chunk(response: aiohttp.ClientResponse, seconds: float) -> bytes:
    """aiohttp's own timeout never ends a body whose framing a proxy has broken."""
    async with asyncio.timeout(seconds):
        return await response.content.readany()


def _new_session(login: Login) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            ssl=login.tls or True,
            limit=_MAX_CONNECTIONS,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
        ),
        headers=[("User-Agent", _USER_AGENT), *login.impersonation],
        max_headers=_MAX_HEADERS,
        proxy=login.proxy,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


@contextmanager
def _as_kube_error() -> Iterator[None]:
    try:
        yield
    except LoginError as error:
        raise KubeError(0, str(error)) from error
    except (aiohttp.ClientError, OSError) as error:
        raise KubeError(0, f"the API server can't be reached ({_reason(error)})") from error


def _reason(error: Exception) -> str:
    """In one line, and without the request's address, which may hold a proxy's password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"its proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientResponseError):
        return "its answer is not HTTP"
    if isinstance(error, aiohttp.InvalidURL | aiohttp.NonHttpUrlClientError):
        return "its address is not an HTTP one"
    if isinstance(error, TimeoutError):
        return "it timed out"
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error.__cause__ or error)
    return str(error) or type(error).__name__


def _error_of(status: int, body: bytes) -> KubeError:
    with suppress(msgspec.DecodeError):
        return KubeError(status, msgspec.json.decode(body, type=Status).message)
    return KubeError(status, f"the API server answered {status}")
