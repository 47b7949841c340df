"""Where the API server is, and how we prove who we are. lightkube supplies the credentials."""

import asyncio
import os
import ssl
from contextlib import suppress
from http import HTTPStatus
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote
from urllib.request import getproxies

import httpx2
import msgspec
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, KubeConfig, SingleConfig
from lightkube.config.models import Cluster, Context, User
from lightkube.core.exceptions import ConfigError

from gpuallot.files.kubeconfig import Access, read_kubeconfig
from gpuallot.files.text import InputError


class LoginError(Exception):
    """The kubeconfig can't be used, or gives no credentials."""


class Credentials:
    """Keeps the `Authorization` header, and renews it when the API server has refused it."""

    def __init__(self, source: httpx2.Auth) -> None:
        self._source = source
        self._header: str | None = None
        # So that a plugin runs once, however many requests wait for it.
        self._renewing = asyncio.Lock()

    async def header(self, refused: str | None = None) -> str:
        """It gives `refused` again where there is nothing better. Raises LoginError."""
        if self._header and self._header != refused:
            return self._header
        async with self._renewing:
            if not self._header or self._header == refused:
                self._header = await self._ask(refused)
            return self._header

    async def _ask(self, refused: str | None) -> str:
        # lightkube signs a request, and signs it anew when it is shown a 401. Nothing is sent.
        flow = self._source.async_auth_flow(httpx2.Request("GET", "/"))
        try:
            request = await anext(flow)
            if request.headers["Authorization"] == refused:
                with suppress(StopAsyncIteration):
                    request = await flow.asend(httpx2.Response(HTTPStatus.UNAUTHORIZED))
        except (ConfigError, OSError) as error:
            raise LoginError(f"the kubeconfig gave no usable token ({error})") from error
        except (ValueError, LookupError, TypeError) as error:
            raise LoginError(f"the kubeconfig gave no usable token ({error!r})") from error
        finally:
            await flow.aclose()
        header = request.headers["Authorization"]
        if not header.isprintable():
            raise LoginError("the kubeconfig gave no usable token (it has a control character)")
        return header


class Login(NamedTuple):
    """A kubeconfig's context, ready for use."""

    server: str
    namespace: str = "default"
    tls: ssl.SSLContext | None = None
    # The name in the server's certificate, where that is not the one in its address.
    server_name: str | None = None
    proxy: str | None = None
    credentials: Credentials | None = None
    # The headers by which a kubeconfig acts as someone else, who may have fewer rights.
    impersonation: tuple[tuple[str, str], ...] = ()


class _ActingAs(msgspec.Struct, rename="kebab"):
    user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}

    def headers(self) -> tuple[tuple[str, str], ...]:
        pairs = [("User", self.user), ("Uid", self.as_uid)]
        pairs += [("Group", group) for group in self.as_groups]
        for key, values in self.as_user_extra.items():
            pairs += [(f"Extra-{quote(key, safe='')}", value) for value in values]
        if not all(value.isprintable() for _, value in pairs):
            raise ConfigError("whom it acts as has a control character")
        return tuple((f"Impersonate-{name}", value) for name, value in pairs if value)


def read_login(kubeconfig: Path | None, context: str | None = None) -> Login:
    """From `kubeconfig`, else $KUBECONFIG, else the pod's service account or ~/.kube/config."""
    listed = os.environ.get("KUBECONFIG", "").split(os.pathsep)
    files = [kubeconfig] if kubeconfig else [Path(name) for name in listed if name]
    try:
        return _login(*_settings(files, context))
    except InputError as error:
        raise LoginError(f"can't use {error}") from error
    # lightkube checks little, so a damaged file can raise nearly anything.
    except Exception as error:
        problem = error if isinstance(error, ConfigError | OSError | ValueError) else repr(error)
        place = ", ".join(map(str, files)) or "the default kubeconfig"
        raise LoginError(f"can't use {place}: {problem}") from error


def _settings(files: list[Path], context: str | None) -> tuple[SingleConfig, Access]:
    """What lightkube needs, and all of the context's keys, some of which it doesn't know."""
    if not files and not context:
        with suppress(ConfigError, KeyError):
            if in_pod := KubeConfig.from_service_account().get():
                return in_pod, Access({}, {}, in_pod.namespace)
    files = [file.expanduser() for file in files or [Path(DEFAULT_KUBECONFIG)]]
    access = read_kubeconfig(files, context)
    for key in ("certificate-authority", "client-certificate", "client-key"):
        path = (access.cluster | access.user).get(key)
        # OpenSSL's own error doesn't name the file.
        if path and not Path(path).is_file():
            raise ConfigError(f"its {key}, {path}, doesn't exist")
    cluster, user = msgspec.convert(access.cluster, Cluster), msgspec.convert(access.user, User)
    return SingleConfig("", Context("", None, access.namespace), cluster, user), access


def _login(config: SingleConfig, access: Access) -> Login:
    address, user = httpx2.URL(config.cluster.server), config.user or User()
    if address.port is not None and not 0 < address.port < 2**16:
        raise ConfigError(f"its server's port, {address.port}, is out of range")
    source = client_adapter.user_auth(user)
    if not source and address.userinfo:
        source = httpx2.BasicAuth(address.username, address.password)
    return Login(
        server=str(address.copy_with(userinfo=b"")).rstrip("/"),
        namespace=config.namespace,
        tls=client_adapter.verify_cluster(config.cluster, user, config.abs_file),
        server_name=msgspec.convert(access.cluster.get("tls-server-name"), str | None),
        proxy=_proxy(address, access.cluster.get("proxy-url")),
        credentials=Credentials(source) if source else None,
        impersonation=msgspec.convert(access.user, _ActingAs).headers(),
    )


def _proxy(server: httpx2.URL, proxy_url: str | None) -> str | None:
    """The kubeconfig's, else the environment's."""
    environment = getproxies()
    if not proxy_url and _is_exempt(server, environment.get("no", "")):
        return None
    proxy = proxy_url or environment.get(server.scheme) or environment.get("all")
    if not proxy:
        return None
    address = httpx2.URL(proxy if "://" in proxy else f"http://{proxy}")
    if address.scheme not in ("http", "https"):
        raise ConfigError(f"its proxy is a {address.scheme} one, and only HTTP proxies will do")
    return str(address)


def _is_exempt(server: httpx2.URL, no_proxy: str) -> bool:
    """By NO_PROXY as kubectl reads it: names, domains, addresses and ranges."""
    port = server.port or (443 if server.scheme == "https" else 80)
    for written in no_proxy.lower().split(","):
        entry = written.strip().rpartition("://")[2].removesuffix(f":{port}").strip("[]")
        domain = entry.removeprefix("*").removeprefix(".")
        if entry in ("*", server.host) or (domain and server.host.endswith(f".{domain}")):
            return True
        with suppress(ValueError):
            if ip_address(server.host) in ip_network(entry, strict=False):
                return True
    return False
