"""The client against a server on loopback: credentials, proxies, names and broken answers."""

import asyncio
import json
import os
import ssl
import time
from contextlib import AsyncExitStack, aclosing, suppress
from email.utils import formatdate

import pytest
import trustme
from aiohttp import test_utils, web

from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.login import Login, read_login

POSTS = (Client.post, Client.post_cheaply)


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def write_kubeconfig(folder, cluster, user):
    content = {
        "current-context": "it",
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    }
    (folder / "config").write_text(json.dumps(content))
    return folder / "config"


class Cluster(AsyncExitStack):
    """A TLS server that takes one token, and a proxy that tunnels to it."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.accepted = "Bearer good"
        self.shown, self.tunnels = [], []

    async def start(self, name="127.0.0.1"):
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(tls)
        authority.cert_pem.write_to_path(self.folder / "ca.crt")
        self.server = test_utils.RawTestServer(self._answer)
        await self.server.start_server(ssl=tls)
        self.push_async_callback(self.server.close)
        proxy = await asyncio.start_server(self._tunnel, "127.0.0.1", 0)
        self.callback(proxy.close)
        self.proxy = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"

    def client(self, user=None, **cluster):
        place = {"server": f"https://127.0.0.1:{self.server.port}"}
        place["certificate-authority"] = "ca.crt"
        file = write_kubeconfig(self.folder, place | cluster, user or {"token": "good"})
        client = Client.connect(file)
        self.push_async_callback(client.close)
        return client

    async def _answer(self, request):
        self.shown.append(request.headers.get("Authorization"))
        if self.shown[-1] != self.accepted:
            return web.json_response({"message": "Unauthorized"}, status=401)
        if request.path == "/moved":
            return web.Response(status=302, headers={"Location": "/"})
        if request.path == "/who":
            return web.json_response([h for h in request.headers.items() if "Imperson" in h[0]])
        if request.path == "/ahead":
            ahead = time.time() + int(request.query["seconds"])
            return web.Response(headers={"Date": formatdate(ahead, usegmt=True)})
        if request.path not in ("/silent", "/cut"):
            return web.Response(body=await request.read() or b"ok")
        stream = web.StreamResponse()
        await stream.prepare(request)
        await stream.write(b"x" * 2**21 + "\u2028\nhalf".encode())
        if request.path == "/cut":
            request.transport.close()
        return await asyncio.Future()

    async def _tunnel(self, reader, writer):
        async def copy(source, sink):
            with suppress(OSError):
                while data := await source.read(2**16):
                    sink.write(data)
            sink.close()

        self.tunnels.append((await reader.readuntil(b"\r\n\r\n")).decode())
        answers, onward = await asyncio.open_connection("127.0.0.1", self.server.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, onward), copy(answers, writer))


@pytest.fixture
def play(tmp_path):
    async def run(scenario, **server):
        async with asyncio.timeout(60), Cluster(tmp_path) as cluster:
            await cluster.start(**server)
            await scenario(cluster)

    return lambda scenario, **server: asyncio.run(run(scenario, **server))


def plugin(script):
    command = {"command": "sh", "args": ["-c", script]}
    return {"exec": command | {"apiVersion": "client.authentication.k8s.io/v1"}}


@pytest.mark.parametrize("post", POSTS)
def test_a_rotated_token_is_read_again_and_the_write_is_repeated(play, tmp_path, post):
    async def scenario(cluster):
        (tmp_path / "token").write_text("good\n")
        client = cluster.client({"tokenFile": "token"})
        assert await client.get("/") == b"ok"
        (tmp_path / "token").write_text("better\n")
        cluster.accepted = "Bearer better"
        assert await post(client, "/", {"a": 1}) == b'{"a":1}'
        assert await client.get("/") == b"ok"
        assert cluster.shown[-2:] == ["Bearer better"] * 2
        assert set(cluster.shown[:-2]) == {"Bearer good"}

    play(scenario)


def test_a_credential_plugin_runs_once_for_each_token_however_many_ask(play, tmp_path):
    async def scenario(cluster):
        runs = tmp_path / "runs"
        script = f'echo >>{runs}; printf \'{{"status": {{"token": "%s"}}}}\' $(wc -l <{runs})'
        client = cluster.client(plugin(script))
        for token in (1, 2):
            cluster.accepted = f"Bearer {token}"
            assert await asyncio.gather(*(client.get("/") for _ in range(5))) == [b"ok"] * 5
            assert len(runs.read_text()) == token

    play(scenario)


@pytest.mark.parametrize("output", ["", "{}", "[]", r'{"status": {"token": "a\nb"}}'])
def test_a_plugin_that_gives_no_token_is_an_error_of_ours(play, output):
    async def scenario(cluster):
        with pytest.raises(KubeError, match="gave no usable token"):
            await cluster.client(plugin(f"printf %s '{output}'")).get("/")

    play(scenario)


def test_the_time_is_the_servers_where_this_machines_clock_disagrees(play):
    async def scenario(cluster):
        client = cluster.client()
        for seconds in (300, -7200, 0):
            await client.get("/ahead", {"seconds": str(seconds)})
            assert client.now() - time.time() == pytest.approx(seconds, abs=30)
        assert time.time() <= client.now() <= time.time()

    play(scenario)


@pytest.mark.parametrize("post", POSTS)
def test_a_kubeconfig_that_acts_as_someone_else_does_so_in_every_request(play, post):
    async def scenario(cluster):
        user = {"as": "tenant", "as-groups": ["a", "b"], "as-user-extra": {"x/y": ["z"]}}
        assert json.loads(await post(cluster.client({"token": "good"} | user), "/who", 1)) == [
            ["Impersonate-User", "tenant"],
            ["Impersonate-Group", "a"],
            ["Impersonate-Group", "b"],
            ["Impersonate-Extra-x%2Fy", "z"],
        ]

    play(scenario)


def test_a_token_that_cannot_be_renewed_is_shown_once(play):
    async def scenario(cluster):
        with pytest.raises(KubeError, match="Unauthorized") as raised:
            await cluster.client({"token": "bad"}).get("/")
        assert (raised.value.status, cluster.shown) == (401, ["Bearer bad"])

    play(scenario)


def test_a_password_in_the_address_is_sent_and_never_shown(play):
    async def scenario(cluster):
        cluster.accepted = "Basic bWU6c2VjcmV0"
        server = f"https://me:secret@127.0.0.1:{cluster.server.port}"
        client = cluster.client({"token": ""}, server=server)
        assert await client.get("/") == b"ok"
        assert "secret" not in client.server

    play(scenario)


@pytest.mark.parametrize("source", ["proxy-url", "HTTPS_PROXY", "all_proxy"])
@pytest.mark.parametrize("post", POSTS)
def test_a_proxy_carries_requests_and_never_sees_the_token(play, monkeypatch, source, post):
    async def scenario(cluster):
        settings = {"tls-server-name": "api.test"}
        if source == "proxy-url":
            settings[source] = f"http://me:secret@{cluster.proxy}"
        else:
            monkeypatch.setenv(source, f"me:secret@{cluster.proxy}")
        assert await post(cluster.client(**settings), "/", 1) == b"1"
        (tunnel,) = cluster.tunnels
        assert tunnel.startswith(f"CONNECT 127.0.0.1:{cluster.server.port} ")
        assert "Proxy-Authorization: Basic bWU6c2VjcmV0" in tunnel
        assert "good" not in tunnel

    play(scenario, name="api.test")


@pytest.mark.parametrize(
    ("host", "no_proxy", "exempt"),
    [
        ("api.test", "", False),
        ("api.test", "other, *", True),
        ("api.test", "API.test:443", True),
        ("api.test", "api.test:80", False),
        ("api.test", ".test", True),
        ("api.test", "*.test", True),
        ("api.test", "pi.test", False),
        ("127.0.0.1", "127.0.0.0/8", True),
        ("127.0.0.1", "127.1.0.0/16", False),
        ("[::1]", "::1", True),
        ("[::1]", "[::1]:443", True),
    ],
)
def test_no_proxy_exempts_names_domains_and_ranges(tmp_path, monkeypatch, host, no_proxy, exempt):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    login = read_login(write_kubeconfig(tmp_path, {"server": f"https://{host}"}, {"token": "t"}))
    assert (login.proxy is None) == exempt


@pytest.mark.parametrize("post", POSTS)
def test_a_certificate_for_another_name_is_refused_unless_the_kubeconfig_names_it(play, post):
    async def scenario(cluster):
        with pytest.raises(KubeError, match="certificate verify failed"):
            await post(cluster.client(), "/", 1)
        assert not cluster.shown
        assert await post(cluster.client(**{"tls-server-name": "api.test"}), "/", 1) == b"1"

    play(scenario, name="api.test")


@pytest.mark.parametrize("post", POSTS)
def test_a_redirect_is_not_followed(play, post):
    async def scenario(cluster):
        with pytest.raises(KubeError, match="answered 302"):
            await post(cluster.client(), "/moved", 1)
        assert len(cluster.shown) == 1

    play(scenario)


@pytest.mark.parametrize("path", ["/silent", "/cut"])
def test_a_stream_that_breaks_gives_its_whole_lines_and_then_no_answer(play, path):
    async def scenario(cluster):
        async with aclosing(cluster.client().lines(path, {}, silence_seconds=2)) as lines:
            assert await anext(lines) == b"x" * 2**21 + "\u2028".encode()
            with pytest.raises(KubeError, match="can't be reached") as raised:
                await anext(lines)
        assert raised.value.status == 0

    play(scenario)


def test_a_write_with_no_end_to_its_answer_may_have_landed(play):
    async def scenario(cluster):
        with pytest.raises(KubeError, match="timed out") as raised:
            await cluster.client().merge("/silent", {}, seconds=0.2)
        assert not raised.value.refused

    play(scenario)


async def answered_with(answer, request):
    """What the request gives on a server that sends these parts, each once the last was read."""
    has_read = asyncio.Event()

    async def converse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for number, part in enumerate(answer):
            if number:
                await has_read.wait()
            writer.write(part)
        writer.close()

    async with await asyncio.start_server(converse, "127.0.0.1", 0) as server:
        client = Client(Login(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"))
        try:
            return await asyncio.wait_for(request(client, has_read.set), 30)
        finally:
            await client.close()


def test_a_watch_fails_if_a_proxy_breaks_its_framing():
    async def watch(client, on_line):
        async for _ in client.lines("/", {}, silence_seconds=1):
            on_line()

    good = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\n{}\n\r\n"
    with pytest.raises(KubeError, match="can't be reached"):
        asyncio.run(answered_with([good, b"HTTP/1.1 502 Bad Gateway\r\n\r\n"], watch))


def test_an_answer_may_have_hundreds_of_warnings():
    head = b"HTTP/1.1 200 OK\r\n" + b'Warning: 299 - "w"\r\n' * 300
    answer = head + b"Content-Length: 2\r\n\r\n{}"
    assert asyncio.run(answered_with([answer], lambda client, _: client.get("/"))) == b"{}"
