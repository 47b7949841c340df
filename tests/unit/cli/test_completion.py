"""Tab, through a real shell and a real kubectl. tests/cluster has the live names."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from viewing import tab_in_bash


@pytest.fixture
def api_server():
    """It refuses connections; once it listens, it takes them and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield port


@pytest.fixture
def run(api_server, tmp_path):
    server = {"server": f"http://127.0.0.1:{api_server.getsockname()[1]}"}
    config = {"current-context": "c", "clusters": [{"name": "c", "cluster": server}]}
    config["contexts"] = [{"name": "c", "context": {"cluster": "c"}}]
    (tmp_path / "config").write_text(json.dumps(config))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"PATH": path, "HOME": str(tmp_path), "KUBECONFIG": str(tmp_path / "config")}

    def run(*command):
        return subprocess.run(
            command,
            env=env,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
            timeout=60,
        )

    return run


def test_bash_completes_commands_flags_and_choices_and_waits_for_no_cluster(run, api_server):
    api_server.listen()
    result = run("bash", "-c", tab_in_bash("exp", "top --so", "top q", "doctor -o j", "cordon n"))
    assert result.stdout.splitlines() == ["explain", "--sort", "quotas queues", "json", ""]
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        (["unc"], ["uncordon", ":4"]),
        (["top", "--sort=i"], ["idle", ":4"]),
        (["usage", "--by", "wo"], ["workload", ":4"]),
        (["plan", "no"], [":0"]),
        (["explain", "--context", "none", ""], [":4"]),
    ],
)
def test_kubectl_completes_the_plugin(run, words, answer):
    if not shutil.which("kubectl"):
        pytest.skip("this needs kubectl")
    lines = run("kubectl", "__complete", "gpuallot", *words).stdout.splitlines()
    assert [line.partition("\t")[0] for line in lines] == answer


def test_zsh_takes_the_script_when_it_is_sourced(run):
    if not shutil.which("zsh"):
        pytest.skip("this needs zsh")
    script = "autoload -U compinit; compinit -uD; source <(gpuallot completion zsh)"
    found = run("zsh", "-fc", f"{script}; whence -w $_comps[gpuallot]").stdout
    assert found.endswith(": function\n")


def test_help_loads_nothing_that_only_a_cluster_needs(run):
    loaded = run(sys.executable, "-X", "importtime", "-m", "gpuallot", "--help").stderr
    assert [name for name in ("lightkube", "numpy", "yaml") if f" {name}\n" in loaded] == []
