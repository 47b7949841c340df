"""Our container hook (native/hook): its copy on the host, and how a spec names it."""

import logging
import os
import select
import stat
import subprocess
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from gpuallot.cdi.host import Host
from gpuallot.cdi.spec import Hook
from gpuallot.files.atomic import write_atomically

_log = logging.getLogger(__name__)

BUILT: Final = Path(__file__).parent / "native" / "gpuallot-hook"

_MODE: Final = 0o755
_TRIAL_SECONDS: Final = 5.0
# A host that lacks glibc will lack it at the next container too.
_RETRY_SECONDS: Final = 300.0
_FAILS: Final = "it fails when run; a build without musl needs glibc 2.17 or later on the host"
# In the order of NVML's numbers, from 1. A forward-compatible libcuda lists those that it serves.
_BRANDS: Final = (
    *("Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan"),
    *("NvidiaVApps", "NvidiaVPC", "NvidiaVCS", "NvidiaVWS", "NvidiaCloudGaming"),
    *("QuadroRTX", "NvidiaRTX", "Nvidia", "GeForceRTX", "TitanRTX"),
)


def container_hook(
    program: str,
    *,
    driver_version: str,
    brands: Iterable[str | None],
    limiter: str,
    libraries: Iterable[str],
) -> Hook:
    """`limiter` and `libraries` are paths in the container. With no library, its cache stays."""
    numbers = sorted({_BRANDS.index(brand) + 1 for brand in brands if brand in _BRANDS})
    arguments = (
        BUILT.name,
        f"driver={driver_version}",
        *(f"brand={number}" for number in numbers),
        f"limiter={limiter}",
        *(f"library={path}" for path in libraries),
    )
    # Never empty: some runtimes then pass on the container's variables, and its LD_PRELOAD would
    # run the image's code as root on the node.
    return Hook("createContainer", program, arguments, env=("LC_ALL=C",))


class HookProgram:
    """The runtime runs hooks from the host's file system, and fails a container if it can't.

    So the program keeps one path through upgrades, is never removed, and is replaced only by a
    copy that has been seen to run. One idle process of it is kept, since the kernel lets nobody
    write to a program that is running.
    """

    def __init__(self, host: Host, folders: Sequence[Path], limiter: bytes = b"") -> None:
        """The host has each folder under the same path as we do. The first that works is used.

        `limiter` is appended to the program, for a share whose own copy is damaged.
        """
        self._host = host
        self._folders = folders
        self._content = BUILT.read_bytes() + limiter
        self._idle: _Idle | None = None
        self._next_trial: dict[Path, float] = {}
        # Why there is no hook, as of the last `provide`.
        self.problem: str | None = None
        # Where it last put the program.
        self.folder: Path | None = None

    def provide(self) -> str | None:
        """Install or mend the program, and give its path. None if no folder will do."""
        causes = []
        for folder in self._folders:
            try:
                self._install(folder / BUILT.name)
            except (OSError, subprocess.SubprocessError) as error:
                # Without the draft's name, which differs each time.
                cause = error.strerror if isinstance(error, OSError) else _FAILS
                causes.append(f"{folder} ({cause})")
            else:
                self.problem, self.folder = None, folder
                return str(folder / BUILT.name)
        problem = f"the container hook can't be run from {' or '.join(causes)}"
        if problem != self.problem:
            _log.warning("containers get the driver's files alone: %s", problem)
        self.problem = problem
        return None

    def _install(self, program: Path) -> None:
        folder = program.parent
        folder.mkdir(exist_ok=True)
        # In a pod with its own user namespace, the hook is not run by the host's root.
        if stat.S_IMODE(folder.stat().st_mode) != _MODE:
            folder.chmod(_MODE)
        # The runtime may drop `noexec` from our own mount of a folder, but not from the host's.
        on_host = self._host.resolve(str(folder))
        if os.statvfs(self._host.local(on_host) if on_host else folder).f_flag & os.ST_NOEXEC:
            raise PermissionError(None, "it is mounted noexec")
        # In the host's root, since the program may need the host's glibc.
        root = self._host.local("/") if on_host else Path("/")
        launcher = [] if root == Path("/") else ["chroot", str(root)]
        if not self._is_whole(program):
            self._replace(program, launcher)
        elif not (self._idle and self._idle.holds(program)):
            # With no process to spare, the hook works all the same.
            with suppress(OSError, subprocess.SubprocessError):
                self._idle = _Idle(launcher, program)

    def _is_whole(self, program: Path) -> bool:
        with suppress(FileNotFoundError):
            mode = stat.S_IMODE(program.stat().st_mode)
            return mode == _MODE and program.read_bytes() == self._content
        return False

    def _replace(self, program: Path, launcher: Sequence[str]) -> None:
        if time.monotonic() < self._next_trial.get(program.parent, 0):
            raise subprocess.SubprocessError
        with TemporaryDirectory(dir=program.parent) as drafts:
            draft = Path(drafts, program.name)
            write_atomically(draft, self._content, _MODE)
            try:
                idle = _Idle(launcher, draft)
            except subprocess.CalledProcessError:
                self._next_trial[program.parent] = time.monotonic() + _RETRY_SECONDS
                raise
            draft.replace(program)
            self._idle = idle


class _Idle:
    """A process of the program, which ends with this object or with the agent."""

    def __init__(self, launcher: Sequence[str], program: Path) -> None:
        """Raises OSError or SubprocessError if it doesn't run."""
        self._file = program.stat()
        its_end, self._our_end = os.pipe()
        weakref.finalize(self, os.close, self._our_end)
        try:
            subprocess.run(
                [*launcher, str(program)],
                stdin=its_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                check=True,
                timeout=_TRIAL_SECONDS,
            )
        finally:
            os.close(its_end)

    def holds(self, program: Path) -> bool:
        # A pipe that has lost its reader reports an error, whatever is asked of it.
        poll = select.poll()
        poll.register(self._our_end, 0)
        return not poll.poll(0) and os.path.samestat(self._file, program.stat())
