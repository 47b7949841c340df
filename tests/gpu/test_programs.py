"""Ordinary programs in shares, many at once on one card, against the same with no limiter."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from gpuallot.nvml import handle_of
from gpuallot.nvml.processes import memory_by_pid
from gpuallot.selftest import FailedError
from gpuallot.selftest.processes import output_of, started

HERE = Path(__file__).parent
PYTHON = os.environ.get("GPUALLOT_TEST_PYTHON", sys.executable)
ALLOCATORS = {"expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}
# By the compute that they reserve.
SHARES = {"memory alone": 0, "capped": 30}


class Program(NamedTuple):
    """A function of programs.py and what it imports, or a word of runtime.cu and nvcc's flags."""

    name: str
    modules: tuple[str, ...] = ()
    settings: tuple[tuple[str, str], ...] = ()
    flags: tuple[str, ...] = ()


# The slowest come first.
PROGRAMS = {
    "torch.compile": Program("compiled", ("torch", "triton")),
    "transformers": Program("generation", ("torch", "transformers")),
    "JAX": Program("jax_training", ("jax",)),
    **{name: Program(name, ("torch",)) for name in ("processes", "training", "graphs", "loader")},
    **{
        f"{name}, {allocator}": Program(name, ("torch",), (("PYTORCH_CUDA_ALLOC_CONF", setting),))
        for name in ("training", "graphs")
        for allocator, setting in ALLOCATORS.items()
    },
    "NCCL": Program("nccl", ("torch",)),
    "Triton": Program("triton_tuned", ("torch", "triton")),
    "CuPy": Program("cupy_arrays", ("cupy",)),
    "Numba": Program("numba_kernel", ("numba",)),
    **{f"nvcc, {name}": Program(name) for name in ("large", "small", "mixed", "ordered", "arrays")},
    "nvcc, per thread": Program("large", flags=("--default-stream=per-thread",)),
}


def has(modules):
    code = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    return not subprocess.call([PYTHON, "-c", code, *modules])


def commands(folder):
    """Of the programs that this machine can run. nvcc links the runtime statically."""
    found, nvcc = {}, shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    built = {each.flags: folder / f"runtime{len(each.flags)}" for each in PROGRAMS.values()}
    with ThreadPoolExecutor() as pool:
        builds = ([nvcc, *flags, HERE / "runtime.cu", "-o", file] for flags, file in built.items())
        list(pool.map(subprocess.check_call, builds if nvcc else ()))
    for label, program in PROGRAMS.items():
        if program.modules and has(program.modules):
            found[label] = [PYTHON, HERE / "programs.py", program.name]
        elif nvcc and not program.modules:
            found[label] = [built[program.flags], program.name]
    return found


def host_pids(env):
    """NVML's names for a share's processes, which differ from ours in a container."""
    usage = Path(env["LD_PRELOAD"]).with_name("usage").read_bytes()
    return set(struct.unpack_from(f"{struct.unpack_from('I', usage, 12)[0]}I", usage, 16))


@contextmanager
def peaks_of(uuid, shares):
    """The most MiB that NVML shows for each share at one moment."""
    peaks, done, handle = dict.fromkeys(shares, 0), threading.Event(), handle_of(uuid, None)

    def watch():
        while not done.wait(0.02):
            held = memory_by_pid(handle)
            for key, env in shares.items():
                peaks[key] = max(peaks[key], sum(held.get(pid, 0) for pid in host_pids(env)))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield peaks
        finally:
            done.set()
        watching.result()


@pytest.fixture(scope="module")
def real(rig):
    return pytest.skip("NVIDIA's runtime can't work on simulated cards") if rig.simulated else rig


@pytest.fixture(scope="module")
def runs(real, request):
    """By program and share, its report or its failure; and its peak."""
    chosen = {
        item.callspec.params["label"]
        for item in request.session.items
        if "runs" in item.fixturenames
    }
    found = {label: words for label, words in commands(real.scratch).items() if label in chosen}
    shares = {(label, kind): real.share(cap) for label in found for kind, cap in SHARES.items()}
    # Else JAX would take most of the card from the others.
    bare = real.bare | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def run(key):
        label, kind = key
        env = shares.get(key, bare) | dict(PROGRAMS[label].settings)
        env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        with started([*found[label], *[str(real.share_mib)] * bool(kind)], env) as program:
            try:
                report = json.loads(program.finish().splitlines()[-1])
                program.heed_warnings()
            except FailedError as error:
                return FailedError("\n".join([*program.error_lines()[-30:], str(error)]))
        return report

    keys = [(label, kind) for label in found for kind in (None, *SHARES)]
    # A share's worth stays free, so that it is never the card that refuses.
    at_once = max(1, min(os.cpu_count(), real.card.memory_mib // real.share_mib - 2))
    with peaks_of(real.card.uuid, shares) as peaks, ThreadPoolExecutor(at_once) as pool:
        return dict(zip(keys, pool.map(run, keys), strict=True)), peaks


@pytest.mark.parametrize("kind", SHARES)
@pytest.mark.parametrize("label", PROGRAMS)
def test_a_program_computes_the_same_and_stays_in_its_share(real, runs, label, kind):
    reports, peaks = runs
    if (label, kind) not in reports:
        pytest.skip("not installed")
    unlimited, limited, peak = reports[label, None], reports[label, kind], peaks[label, kind]
    for report in (unlimited, limited):
        if isinstance(report, FailedError):
            pytest.fail(f"{'with no limiter, ' * (report is unlimited)}{report}", pytrace=False)
    share_mib = real.share_mib
    print(f"NVML showed at most {peak} MiB of {share_mib}")
    assert limited["results"] == unlimited["results"]
    assert re.search("out.?of.?memory|RESOURCE_EXHAUSTED", limited["refusal"], re.IGNORECASE)
    # JAX keeps to three quarters of a card.
    assert (0.7 if label == "JAX" else 0.95) <= peak / share_mib <= 1


def test_nvidia_smi_shows_the_share_in_each_of_its_forms(real):
    def smi(*words):
        return output_of(["nvidia-smi", "-i", real.card.uuid, *words], real.share())

    if real.card.mig or real.card.unified:
        pytest.skip("nvidia-smi doesn't give this card's size")
    assert f"<total>{real.share_mib} MiB</total>" in smi("-q", "-x")
    assert re.search(rf"/ +{real.share_mib}MiB", smi())


@pytest.fixture(scope="module")
def rates(real):
    """Gives the rates of programs with these caps, all busy at once. A letter has no limiter."""
    if not has(["torch"]):
        pytest.skip("not installed")
    with ExitStack() as stack:
        programs = {
            key: stack.enter_context(
                started([PYTHON, HERE / "steady.py"], real.share(cap) if cap else real.bare)
            )
            for key, cap in {**dict.fromkeys("abc", 0), 20: 20, 30: 30, 50: 50, 70: 70}.items()
        }
        for program in programs.values():
            program.line()

        def race(load, seconds, *caps):
            for cap in caps:
                programs[cap].go_on(f"{load} {seconds}")
            return [float(programs[cap].line()) for cap in caps]

        yield race


@pytest.mark.parametrize(
    ("load", "caps"),
    [("large", [30]), ("large", [30, 70]), ("large", [20, 30, 50]), ("graph", [20, 50])],
    ids=str,
)
def test_programs_side_by_side_get_their_caps(rates, load, caps):
    """Switching between programs costs a card time, so a full one is judged by unlimited ones."""
    (alone,) = rates(load, 1, "a")
    whole = sum(rates(load, 2, *"abc"[: len(caps)])) if sum(caps) == 100 else alone
    got = rates(load, 8, *caps)
    print(*(f"{100 * rate / alone:.1f}%" for rate in got), f"of {100 * whole / alone:.1f}%")
    assert [100 * rate / whole for rate in got] == pytest.approx(caps, abs=5)
