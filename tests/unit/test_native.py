"""The C tests, under each sanitizer."""

import platform
import shutil
import subprocess
from importlib.metadata import files
from pathlib import Path

import pytest

from builders import typed_node, uuid
from gpuallot.limiter.layout import Settings, empty_usage
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.bare import simulated_driver, with_share
from gpuallot.sandbox.driver import install_driver

NATIVE = Path(__file__).parents[2] / "native"
COMMON = ["simulated/cards.c", "simulated/state.c"]


def sources(pattern):
    return sorted(NATIVE.glob(pattern))


@pytest.fixture(params=["address,undefined", "thread"])
def gcc(request, unavailable):
    if not shutil.which("gcc"):
        unavailable("the sanitizers need gcc")
    headers = [
        next(file for file in files(package) if file.name == name).locate().parent
        for package, name in (("nvidia-nvml-dev", "nvml.h"), ("nvidia-cuda-runtime", "cuda.h"))
    ]
    flags = ["-g", "-Wall", "-Wextra", "-Werror", *(f"-isystem{folder}" for folder in headers)]
    flags += [f"-fsanitize={request.param}", "-fno-sanitize-recover=all"]
    return lambda *arguments: subprocess.run(["gcc", *flags, *arguments], cwd=NATIVE, check=True)


def run(program, env=None):
    # Older ThreadSanitizers can't place their shadow memory among fully random addresses.
    return subprocess.check_output(["setarch", "-R", program], env=env, text=True)


def test_the_simulated_driver(tmp_path, gcc):
    lost = {"memoryMiB": 1, "healthy": False, "fault": "lost"}
    install_driver(typed_node({"memoryMiB": 143360, "reservedMiB": 450}, lost).spec, tmp_path)
    gcc("tests/simulated_test.c", *sources("simulated/nvml*.c"), *COMMON, "-o", tmp_path / "test")
    assert run(tmp_path / "test") == "ok\n"


def test_the_limiter_and_simulated_cuda(tmp_path, gcc):
    with simulated_driver(typed_node(16384, 16384).spec, tmp_path) as bare:
        granted = [GrantedCard(uuid(0), 4096, 0, background=True), GrantedCard(uuid(1), 4096, 50)]
        env = with_share(bare, tmp_path / "state", granted, 60)
        program = Path(env.pop("LD_PRELOAD")).with_name("test")
        libraries = []
        for name, pattern in (("libcuda.so.1", "cuda*.c"), ("libnvidia-ml.so.1", "nvml*.c")):
            libraries.append(Path(env["LD_LIBRARY_PATH"], name))
            flags = ("-shared", "-fPIC", "-fvisibility=hidden", f"-Wl,-Bsymbolic,-soname,{name}")
            gcc(*flags, *sources(f"simulated/{pattern}"), *COMMON, "-o", libraries[-1])
        # The reason is at the top of the file.
        gcc("-c", "-O2", "-fno-sanitize=all", "limiter/loader.c", "-o", tmp_path / "loader.o")
        limiter = [file for file in sources("limiter/*.c") if file.name != "loader.c"]
        gcc(
            *("tests/limiter_test.c", *limiter, tmp_path / "loader.o", "-Wl,--no-as-needed"),
            *(
                *libraries,
                f"-Wl,--version-script=limiter/{platform.machine()}.map",
                "-lm",
                "-o",
                program,
            ),
        )
        # A simulated context doesn't free the streams and events that die with it.
        (tmp_path / "leaks").write_text("leak:cuEventCreate\nleak:cuStreamCreate\n")
        env["LSAN_OPTIONS"] = f"suppressions={tmp_path / 'leaks'}:print_suppressions=0"
        settings = Settings()
        assert run(program, env).splitlines() == [
            " ".join(map(str, settings)),
            f"{settings.tick_ns} {settings.bank_ns} {settings.patience_ns} {settings.measure_ns}",
            f"{uuid(1)} 1 {4096 * 2**20} 50 60",
            str(len(empty_usage(2))),
            "ok",
        ]
