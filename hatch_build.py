"""Compile the simulated driver into the package. zig is the compiler, so a user needs none."""

import platform
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeBuild(BuildHookInterface):
    def initialize(self, version, build_data):
        machine = platform.machine()
        source = Path(self.root, "native/simulated")
        output = Path(self.root, "src/gpuallot/sandbox/native")
        output.mkdir(exist_ok=True)
        # NVIDIA's header is compiled against and never shipped.
        header = next(file for file in files("nvidia-nvml-dev") if file.name == "nvml.h").locate()
        compiler = [
            *(sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.2.17"),
            *("-O2", "-s", "-Wall", "-Wextra", "-Werror", "-isystem", Path(header).parent),
        ]
        library = "libnvidia-ml.so.1"
        for arguments in (
            [
                *("-shared", "-fPIC", "-fvisibility=hidden", f"-Wl,-soname,{library}"),
                *(source / "nvml.c", source / "cards.c", "-o", library),
            ],
            [source / "smi.c", library, "-o", "nvidia-smi"],
        ):
            subprocess.run([*compiler, *arguments], cwd=output, check=True)
        # An editable install reads both from the checkout.
        if version == "standard":
            build_data["artifacts"].append("/src/gpuallot/sandbox/native/")
            build_data["force_include"]["examples"] = "gpuallot/sandbox/examples"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_17_{machine}"
