"""`gpuallot ui` with no API server: whom it answers, and what it says."""

import json
import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx2
import psutil
import pytest

from harness import GPUALLOT, eventually
from manual import ROOT


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    """Of a server that refuses every connection."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{closed.getsockname()[1]}"
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "u", "user": {"token": "secret"}}],
        }
        file = tmp_path_factory.mktemp("ui") / "kubeconfig"
        file.write_text(json.dumps(config))
        yield file


@contextmanager
def running(kubeconfig):
    command = [*GPUALLOT, "ui", "--port", "0", "--kubeconfig", kubeconfig]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1]
            with httpx2.Client(base_url=address, trust_env=False) as client:
                yield process, client
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@pytest.fixture(scope="module")
def served(kubeconfig):
    with running(kubeconfig) as both:
        yield both


@pytest.fixture
def http(served):
    return served[1]


def test_it_listens_on_loopback_alone(served):
    process, http = served
    sockets = psutil.Process(process.pid).net_connections()
    listening = [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", http.base_url.port)]


def test_a_server_that_was_never_reached_is_said(http):
    update = eventually(lambda: (found := http.get("/api/overview").json())["problem"] and found)
    assert (update["overview"], update["revision"]) == (None, None)
    assert "secret" not in json.dumps(update)
    assert http.get("/api/history").status_code == 502


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9", "127.0.0.1:9000", "[::1]:9000"])
def test_it_answers_to_loopbacks_names_at_any_port(http, host):
    assert http.get("/api/overview", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Host": "127.0.0.1.other.example:80"},
        {"Host": "other.example", "X-Forwarded-Host": "localhost"},
        {"Host": ""},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
@pytest.mark.parametrize("path", ["/", "/api/overview"])
def test_other_names_and_origins_are_refused(http, path, headers):
    assert http.get(path, headers=headers).status_code == 403


@pytest.mark.parametrize("site", ["cross-site", "same-site"])
def test_another_site_may_link_to_the_page_and_fetch_nothing(http, site):
    def status(path):
        return http.get(path, headers={"Sec-Fetch-Site": site}).status_code

    assert [status(path) for path in ("/", "/api/overview", "/main.js")] == [200, 403, 403]


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
def test_it_only_reads(http, method):
    assert http.request(method, "/api/overview").status_code == 405


@pytest.mark.parametrize("path", ["/feed.py", "/..%2ffeed.py", "/page/main.js", "/api/v1/pods"])
def test_it_serves_nothing_but_the_page(http, path):
    answer = http.get(path)
    assert answer.status_code == 404
    assert answer.headers["Content-Security-Policy"].startswith("default-src 'none'")


@pytest.mark.parametrize("name", ["since", "by"])
def test_a_bad_query_is_refused_with_the_choices(http, name):
    answer = http.get("/api/history", params={name: "<b>"})
    assert (answer.status_code, answer.text.split(" one of ")[0]) == (400, f"{name} must be")


def test_every_file_of_the_page_is_served_and_names_no_other_host(http):
    for file in (ROOT / "src/gpuallot/ui/page").iterdir():
        text = http.get("/" if file.name == "index.html" else f"/{file.name}").text
        assert text == file.read_text()
        assert set(re.findall(r"https?://[^\s\"]+", text)) <= {"http://www.w3.org/2000/svg"}


@pytest.mark.parametrize("command", [["ui"], ["demo", "--ui"]], ids=" ".join)
def test_a_port_in_use_is_named(http, command):
    port = str(http.base_url.port)
    result = subprocess.run(
        [*GPUALLOT, *command, "--port", port], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"gpuallot: can't listen on 127.0.0.1:{port}: the port is in")
