"""Requests to the API server. lightkube supplies the credentials, and the rest is plain JSON."""

import os
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Final, Self

import httpx2
import msgspec
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import KubeConfig
from lightkube.core.exceptions import ConfigError

from gpuallot import __version__

TIMEOUT_SECONDS: Final = 10.0
# A connection outlives the gap between two renewals of a Lease, which saves a TLS handshake each.
_LIMITS: Final = httpx2.Limits(
    max_connections=100, max_keepalive_connections=20, keepalive_expiry=8
)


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
    def __init__(self, http: httpx2.AsyncClient) -> None:
        self._http = http

    @classmethod
    def connect(cls, kubeconfig: Path | None) -> Self:
        """From `kubeconfig`, else $KUBECONFIG, else the pod's service account or ~/.kube/config."""
        path = kubeconfig or os.environ.get("KUBECONFIG")
        try:
            config = (KubeConfig.from_file(path) if path else KubeConfig.from_env()).get()
            if config is None or config.user is None:
                raise ConfigError("the current context names no user")
            settings = client_adapter.ConnectionParams().httpx_params(config)
            http = httpx2.AsyncClient(**settings, limits=_LIMITS)
        # lightkube checks little, so a damaged file can raise nearly anything.
        except Exception as error:
            problem = error if isinstance(error, ConfigError | OSError) else repr(error)
            raise KubeError(
                0, f"can't use {path or 'the default kubeconfig'}: {problem}"
            ) from error
        http.headers["User-Agent"] = f"gpuallot/{__version__}"
        return cls(http)

    async def close(self) -> None:
        await self._http.aclose()

    async def get(self, path: str, params: Mapping[str, str] | None = None) -> bytes:
        return await self._send("GET", path, params=params, seconds=6 * TIMEOUT_SECONDS)

    async def post(self, path: str, body: Any) -> bytes:
        return await self._send("POST", path, body, "application/json")

    async def merge(self, path: str, body: Any, seconds: float = TIMEOUT_SECONDS) -> bytes:
        return await self._send("PATCH", path, body, "application/merge-patch+json", None, seconds)

    async def apply(self, path: str, body: Any) -> bytes:
        """Create or update, dropping the fields that we set before and no longer do."""
        params = {"fieldManager": "gpuallot", "force": "true"}
        return await self._send("PATCH", path, body, "application/apply-patch+yaml", params)

    async def lines(
        self, path: str, params: Mapping[str, str], silence_seconds: float
    ) -> AsyncIterator[bytes]:
        """The lines of a streamed answer. A silent stream raises: it may be a dead one."""
        timeout = httpx2.Timeout(TIMEOUT_SECONDS, read=silence_seconds)
        with _unreachable_as_error():
            async with self._http.stream("GET", path, params=params, timeout=timeout) as response:
                if response.is_error:
                    raise _error(response.status_code, await response.aread())
                # Split bytes ourselves: text lines also break at U+2028, which annotations hold.
                rest = b""
                async for chunk in response.aiter_bytes():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        yield line

    async def _send(
        self,
        method: str,
        path: str,
        body: Any = None,
        content_type: str = "application/json",
        params: Mapping[str, str] | None = None,
        seconds: float = TIMEOUT_SECONDS,
    ) -> bytes:
        with _unreachable_as_error():
            response = await self._http.request(
                method,
                path,
                content=None if body is None else msgspec.json.encode(body),
                headers={"Content-Type": content_type},
                # The server gives up when we do, which bounds how late a write can land.
                params={**(params or {}), "timeout": f"{seconds:g}s"},
                timeout=seconds,
            )
        if response.is_error:
            raise _error(response.status_code, response.content)
        return response.content


@contextmanager
def _unreachable_as_error() -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, ssl.SSLError, OSError, ConfigError) as error:
        reason = str(error) or type(error).__name__
        raise KubeError(0, f"the API server can't be reached ({reason})") from error


def _error(status: int, body: bytes) -> KubeError:
    with suppress(msgspec.DecodeError):
        return KubeError(status, msgspec.json.decode(body, type=Status).message)
    return KubeError(status, f"the API server answered {status}")
