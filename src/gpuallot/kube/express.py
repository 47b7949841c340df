"""Bindings, by a lighter HTTP client. Under httpx they take a third of control's time for a pod."""

import ssl
from typing import Any, Final

import aiohttp
import msgspec

from gpuallot.kube.client import KEEP_ALIVE_SECONDS, TIMEOUT_SECONDS, Client, KubeError, error_of

_TIMEOUT: Final = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)


class Express:
    """It borrows the client's latest credentials, and leaves renewing them to the client."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._session: aiohttp.ClientSession | None = None

    async def post(self, path: str, body: Any) -> bytes:
        """As `Client.post`."""
        if (route := self._client.route) is None:
            return await self._client.post(path, body)
        if self._session is None:
            connector = aiohttp.TCPConnector(ssl=route.tls, keepalive_timeout=KEEP_ALIVE_SECONDS)
            self._session = aiohttp.ClientSession(
                connector=connector, timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()
            )
        try:
            async with self._session.post(
                f"{route.server}{path}?timeout={TIMEOUT_SECONDS:g}s",
                data=msgspec.json.encode(body),
                headers=route.headers | {"Content-Type": "application/json"},
                allow_redirects=False,
            ) as response:
                answer = await response.read()
        except (aiohttp.ClientError, ssl.SSLError, OSError) as error:
            reason = str(error) or type(error).__name__
            raise KubeError(0, f"the API server can't be reached ({reason})") from error
        if response.status == 401:
            return await self._client.post(path, body)
        if response.status >= 300:
            raise error_of(response.status, answer)
        return answer

    async def close(self) -> None:
        if self._session:
            await self._session.close()
