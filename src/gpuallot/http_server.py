"""HTTP servers that last for a block: aiohttp's, and a smaller one for kube-scheduler's calls."""

import asyncio
import logging
import re
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from typing import Final, NamedTuple, TypeAlias

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuallot.daemon import StartError, wait_for

_log = logging.getLogger(__name__)

# For the requests that are being answered when a server stops.
_SHUTDOWN_SECONDS: Final = 5
_REQUEST_LINE: Final = re.compile(rb"([A-Z]+ /[^ ?]*)\S* HTTP/1\.([01])\r\n")
_LENGTH: Final = re.compile(rb"\r\ncontent-length:([^\r]*)")
_LAST: Final = re.compile(rb"\r\nconnection:[^\r]*close")


@asynccontextmanager
async def serving(
    app: web.Application,
    address: str,
    port: int,
    tls: ssl.SSLContext | None = None,
    drain_seconds: float = 0,
) -> AsyncIterator[None]:
    """For `drain_seconds` after the block, it goes on answering and asks each caller to hang up.

    The API server keeps its connections to a pod that has left its Service, and doesn't repeat a
    review that crosses with the end of one.
    """
    draining = False

    @web.middleware
    async def last_answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await handler(request)
        if draining:
            response.force_close()
        return response

    if drain_seconds:
        app.middlewares.append(last_answer)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        with _listening(address, port):
            await web.TCPSite(runner, address or None, port, ssl_context=tls).start()
        yield
        draining = True
        await asyncio.sleep(drain_seconds)
    finally:
        await runner.cleanup()


@asynccontextmanager
async def serving_socket(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    """Serve on a socket that listens already. Requests under way at the end are dropped."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


def readiness(problem: Callable[[], str | None]) -> web.RouteDef:
    """`/readyz`: 200, or 503 with the reason."""
    return _probe("/readyz", problem)


def liveness(problem: Callable[[], str | None], path: str = "/healthz") -> web.RouteDef:
    """503 only for what a restart would mend. An API server or a driver that is away is not."""
    return _probe(path, problem)


def _probe(path: str, problem: Callable[[], str | None]) -> web.RouteDef:
    async def answer(_request: web.Request) -> web.Response:
        reply = _health(problem())
        return web.Response(status=reply.status, text=reply.body.decode())

    return web.get(path, answer)


@contextmanager
def _listening(address: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"can't listen on {address or '*'}:{port}: {error}") from None


class Reply(NamedTuple):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: bytes = b"application/json"

    @classmethod
    def text(cls, status: HTTPStatus, text: str = "") -> "Reply":
        line = f"{text or status.phrase}\n".encode(errors="replace")
        return cls(line, status, b"text/plain; charset=utf-8")


# From a request's body to its reply.
Call: TypeAlias = Callable[[bytes], Awaitable[Reply]]


def probe_call(problem: Callable[[], str | None]) -> Call:
    """As `readiness` and `liveness`, for `serving_calls`."""

    async def answer(_body: bytes) -> Reply:
        return _health(problem())

    return answer


def _health(problem: str | None) -> Reply:
    return Reply.text(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK, problem or "ok")


@asynccontextmanager
async def serving_calls(
    calls: Mapping[str, Call], *, port: int, max_bytes: int
) -> AsyncIterator[None]:
    """Serve `calls`, whose keys read like "POST /bind", on loopback.

    kube-scheduler makes two or three calls for each pod, and aiohttp's requests and responses took
    a tenth of control's time. This reads only what such a caller sends: a body of a stated length.
    """
    server = _CallServer(calls, max_bytes)
    with _listening("127.0.0.1", port):
        listener = await asyncio.start_server(server.converse, "127.0.0.1", port)
    try:
        yield
    finally:
        listener.close()
        await server.finish()


class _CallServer:
    def __init__(self, calls: Mapping[str, Call], max_bytes: int) -> None:
        self._calls = {name.encode(): call for name, call in calls.items()}
        self._max_bytes = max_bytes
        self._connections: set[asyncio.StreamWriter] = set()
        self._busy: set[asyncio.StreamWriter] = set()
        self._finishing = False
        self._all_closed = asyncio.Event()

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one connection's requests in turn. A call goes on if its caller hangs up."""
        self._connections.add(writer)
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
                is_last = False
                while not is_last and not self._finishing:
                    head = await reader.readuntil(b"\r\n\r\n")
                    self._busy.add(writer)
                    reply, is_last = await self._answer(head, reader)
                    writer.write(_encoded(reply, is_last=is_last or self._finishing))
                    await writer.drain()
                    self._busy.remove(writer)
        finally:
            writer.close()
            self._connections.remove(writer)
            self._busy.discard(writer)
            if self._finishing and not self._connections:
                self._all_closed.set()

    async def _answer(self, head: bytes, reader: asyncio.StreamReader) -> tuple[Reply, bool]:
        """The reply, and whether the connection ends with it, as it must after an unread body."""
        line, headers = _REQUEST_LINE.match(head), head.lower()
        length, *others = _LENGTH.findall(headers) or [b"0"]
        if not line or others or len(length) > 20 or not length.strip().isdigit():
            return Reply.text(HTTPStatus.BAD_REQUEST), True
        if b"\r\ntransfer-encoding:" in headers:
            return Reply.text(HTTPStatus.LENGTH_REQUIRED), True
        if int(length) > self._max_bytes:
            return Reply.text(HTTPStatus.REQUEST_ENTITY_TOO_LARGE), True
        body = await reader.readexactly(int(length))
        call = self._calls.get(line[1])
        if call is None:
            return Reply.text(HTTPStatus.NOT_FOUND), True
        try:
            return await call(body), line[2] == b"0" or bool(_LAST.search(headers))
        except Exception:  # noqa: BLE001
            _log.exception("call failed call=%s", line[1].decode())
            return Reply.text(HTTPStatus.INTERNAL_SERVER_ERROR), True

    async def finish(self) -> None:
        """Hang up on idle callers, and give the others time for their answers."""
        self._finishing = True
        for writer in self._connections - self._busy:
            writer.close()
        if self._connections:
            await wait_for(self._all_closed, _SHUTDOWN_SECONDS)


def _encoded(reply: Reply, *, is_last: bool) -> bytes:
    return b"HTTP/1.1 %d %b\r\nContent-Type: %b\r\nContent-Length: %d\r\n%b\r\n%b" % (
        reply.status,
        reply.status.phrase.encode(),
        reply.content_type,
        len(reply.body),
        b"Connection: close\r\n" if is_last else b"",
        reply.body,
    )
