"""Compile the limiter, the container hook and the simulated driver into the package, with zig."""

import platform
import subprocess
import sys
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIMITER = "src/gpuallot/limiter/native"
HOOK = "src/gpuallot/cdi/native"
SIMULATED = "src/gpuallot/sandbox/native"


def compiler(machine):
    # NVIDIA's headers are compiled against and never shipped.
    headers = [
        Path(next(file for file in files(package) if file.name == name).locate()).parent
        for package, name in (("nvidia-nvml-dev", "nvml.h"), ("nvidia-cuda-runtime", "cuda.h"))
    ]
    return [
        *(sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.2.17"),
        *("-O2", "-s", "-Wall", "-Wextra", "-Werror", *(f"-isystem{folder}" for folder in headers)),
    ]


def library(name, *inputs):
    # Symbolic, so that a library's calls to itself don't go through the limiter, or round it.
    flags = ("-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}")
    return [*flags, *inputs, "-o", name]


def build_limiter(root, output, machine):
    source = Path(root, "native/limiter")
    versions = f"-Wl,--version-script={source / machine}.map"
    # Its thread, and pointers to its functions, outlive any dlclose.
    arguments = library("libgpuallot.so", versions, "-Wl,-z,nodelete", *sorted(source.glob("*.c")))
    subprocess.run([*compiler(machine), *arguments], cwd=output, check=True)


def build_hook(root, output, machine):
    arguments = [*sorted(Path(root, "native/hook").glob("*.c")), "-o", "gpuallot-hook"]
    # It runs on the host, which may have no glibc, so it is static where Debian's musl-dev is at
    # hand, as it is for the image. zig would compile all of its own musl for each build, with
    # more open files than buildah allows.
    musl = Path(f"/usr/lib/{machine}-linux-musl")
    if (musl / "libc.a").exists():
        kernel = Path(find_spec("ziglang").origin).with_name("lib") / "libc/include"
        family = "x86" if machine == "x86_64" else machine
        headers = [Path("/usr/include", musl.name)]
        headers += [kernel / f"{name}-linux-any" for name in (family, "any")]
        arguments += ["-target", f"{machine}-linux-none", "-static", "-nostdlib"]
        arguments += [f"-isystem{folder}" for folder in headers]
        arguments += [musl / name for name in ("crt1.o", "crti.o", "libc.a", "crtn.o")]
        if machine == "aarch64":
            # Its long double is done in software, which printf needs.
            arguments.append("-rtlib=compiler-rt")
    subprocess.run([*compiler(machine), *arguments], cwd=output, check=True)


def build_simulated(root, output, machine):
    source = Path(root, "native/simulated")
    common = source / "cards.c", source / "state.c"
    nvml, cuda = "libnvidia-ml.so.1", "libcuda.so.1"
    for arguments in (
        library(nvml, *common, *sorted(source.glob("nvml*.c"))),
        library(cuda, *common, *sorted(source.glob("cuda*.c"))),
        [source / "smi.c", nvml, "-o", "nvidia-smi"],
        [source / "try.c", nvml, cuda, "-o", "cuda-try"],
        [source / "kernel.c", *common, "-o", "simulated-kernel"],
    ):
        subprocess.run([*compiler(machine), *arguments], cwd=output, check=True)


class NativeBuild(BuildHookInterface):
    def initialize(self, version, build_data):
        machine = platform.machine()
        builds = {LIMITER: build_limiter, HOOK: build_hook, SIMULATED: build_simulated}
        for folder, build in builds.items():
            (output := Path(self.root, folder)).mkdir(exist_ok=True)
            build(self.root, output, machine)
        # An editable install reads these from the checkout.
        if version == "standard":
            build_data["artifacts"] += [f"/{folder}/" for folder in builds]
            for folder in ("examples", "chart"):
                build_data["force_include"][folder] = f"gpuallot/sandbox/{folder}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_17_{machine}"
