"""Shares with no cluster and no root: plain processes under the limiter, on any driver."""

import os
import re
import secrets
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from gpuallot.limiter.folders import LIBRARY, ShareFolders
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.driver import NATIVE, STANDARD_LAYOUT, install_driver, start_kernel

CUDA_TRY: Final = NATIVE / "cuda-try"
# A new background process launches nothing for about this long.
ARRIVAL_SECONDS: Final = 0.3


@contextmanager
def simulated_driver(node: GPUNodeSpec, root: Path) -> Iterator[dict[str, str]]:
    """Run a simulated driver, and yield the environment of a process that is to use it."""
    install_driver(node, root)
    with start_kernel(root) as kernel:
        try:
            yield dict(os.environ, LD_LIBRARY_PATH=str(root / STANDARD_LAYOUT[0]))
        finally:
            kernel.kill()


def with_share(
    env: Mapping[str, str], state_dir: Path, granted: Sequence[GrantedCard], burst: int = 0
) -> dict[str, str]:
    """The environment of a new container. All processes that are given it have one share."""
    folder = ShareFolders(state_dir).provide(secrets.token_hex(8), "main", granted, burst)
    visible = ",".join(part.uuid for part in granted)
    return {**env, "LD_PRELOAD": str(folder / LIBRARY), "CUDA_VISIBLE_DEVICES": visible}


def start_try(env: Mapping[str, str], steps: str) -> subprocess.Popen[str]:
    """Start `cuda-try` with these steps. Its `wait` step reads a line from the pipe."""
    pipe = subprocess.PIPE
    return subprocess.Popen([CUDA_TRY, *steps.split()], env=env, stdin=pipe, stdout=pipe, text=True)


def kernel_rates(output: str) -> list[float]:
    """Kernels a second, for each card that a `busy` step reported."""
    found = re.findall(r"card \d+: (\d+) kernels in ([\d.]+) s", output)
    return [int(kernels) / float(seconds) for kernels, seconds in found]


def request_milliseconds(output: str) -> list[float]:
    """How long each request of a `serve` step took."""
    return [float(figure) for figure in re.findall(r"served in ([\d.]+) ms", output)]


def together(*entrants: tuple[Mapping[str, str], str], after_seconds: float = 0) -> list[str]:
    """Start each one's steps that long after all have contexts, and give what they printed."""
    processes = [start_try(env, f"info wait {steps}") for env, steps in entrants]
    for process in processes:
        assert process.stdout
        process.stdout.readline()
    time.sleep(after_seconds)
    for process in processes:
        assert process.stdin
        process.stdin.write("\n")
        process.stdin.flush()
    return [process.communicate()[0] for process in processes]


def race(*entrants: tuple[Mapping[str, str], str]) -> list[list[float]]:
    """Start each one's `busy` step at the same moment, and give their kernel rates."""
    outputs = together(*((env, f"busy {words}") for env, words in entrants))
    return [kernel_rates(output) for output in outputs]
