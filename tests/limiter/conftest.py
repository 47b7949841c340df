import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from builders import typed_node, uuid
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.bare import simulated_driver, with_share


@pytest.fixture
def ahead_of_other_work():
    """A program that waits for a processor leaves its card idle, which would read as throttling."""
    before = os.getpriority(os.PRIO_PROCESS, 0)
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, -10)
    yield
    os.setpriority(os.PRIO_PROCESS, 0, before)


@pytest.fixture
def bare(tmp_path):
    """The environment of a process with four simulated cards and no limiter."""
    with simulated_driver(typed_node(*[16384] * 4).spec, tmp_path / "driver") as env:
        yield env


@pytest.fixture
def container(bare, tmp_path):
    def make(mib=4096, compute=0, burst=0, cards=(0,), background=False):
        granted = [GrantedCard(uuid(n), mib, compute, background=background) for n in cards]
        return with_share(bare, tmp_path / "state", granted, burst)

    return make


@pytest.fixture
def gcc(unavailable):
    return shutil.which("gcc") or unavailable("this needs gcc")


def player(file):
    """Runs one function of that file in a process of its own, and gives its output."""

    def run(env, *words):
        command = [sys.executable, Path(__file__).with_name(file), *map(str, words)]
        result = subprocess.run(
            command, env=env, capture_output=True, text=True, check=False, timeout=100
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def play():
    return player("scenarios.py")


@pytest.fixture
def work():
    return player("workloads.py")
