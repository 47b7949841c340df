"""The sandbox from outside: prepare, start the inner process, and leave the host as it was."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.sandbox import SandboxError, cgroups
from gpuallot.sandbox.driver import NATIVE
from gpuallot.sandbox.isolation import exit_status
from gpuallot.sandbox.programs import find_programs
from gpuallot.sandbox.settings import Settings

_CAP_SYS_ADMIN: Final = 21
# What the kubelet and our scripts call, and the Debian package of each.
_TOOLS: Final = {"mount": "mount", "umount": "mount", "setsid": "util-linux", "sh": "dash"}


def missing_privilege() -> str | None:
    """Why this process can't start a sandbox, or None if it can."""
    if sys.platform != "linux":
        return "a real cluster needs Linux"
    if os.geteuid() != 0:
        return "a real cluster needs root, as in `sudo make demo`"
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    if not int(status["CapEff"], 16) >> _CAP_SYS_ADMIN & 1:
        return "a real cluster needs root with all its capabilities, as in a privileged container"
    return None


def launch(settings: Settings, containerd_major: int | None) -> int:
    """Run the command or the tour in a new sandbox, and give its status. Raises SandboxError."""
    if missing := {tool: package for tool, package in _TOOLS.items() if not shutil.which(tool)}:
        packages = " ".join(sorted(set(missing.values())))
        raise SandboxError(f"not on PATH: {', '.join(missing)}; install {packages}")
    if not NATIVE.is_dir():
        raise SandboxError("the simulated driver is not built; install gpuallot again")
    programs = find_programs(containerd_major)
    inner: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def stop(number: int, _frame: object) -> None:
        # A terminal sends Ctrl-C to the command too, which may want to clean up or carry on.
        if number == signal.SIGINT and inner and _in_foreground():
            return
        received.append(number)
        for process in inner:
            process.terminate()

    # From here on a signal must not cut the clean-up short.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, stop)
    with cgroups.new_groups() as groups:
        settings = replace(settings, programs=programs, cgroups=tuple(map(str, groups)))
        argument = msgspec.json.encode(settings).decode()
        command = [sys.executable, "-P", "-m", "gpuallot.sandbox.inside", argument]
        sockets = [] if settings.page_socket is None else [settings.page_socket]
        inner.append(subprocess.Popen(command, pass_fds=sockets))
        if received:
            inner[0].terminate()
        status = inner[0].wait()
    return 128 + received[0] if received else exit_status(status)


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
