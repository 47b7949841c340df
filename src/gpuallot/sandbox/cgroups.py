"""The sandbox's cgroups, under version 1 or 2.

The kubelet expects to own the whole tree, so it gets a new group as the root of its namespace.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

from gpuallot.sandbox import SandboxError
from gpuallot.sandbox.mounts import mount

ROOT: Final = Path("/sys/fs/cgroup")

_PREFIX: Final = "gpuallot-demo-"
_NEEDED: Final = ("cpu", "cpuset", "memory", "pids")
_REMOVAL_SECONDS: Final = 10.0


def is_version_2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


@contextmanager
def new_groups() -> Iterator[list[Path]]:
    """One empty group in each hierarchy, removed afterwards with all that was made in it."""
    with ExitStack() as stack:
        try:
            if is_version_2():
                groups = [stack.enter_context(unified_group(ROOT, _NEEDED))]
            else:
                groups = [stack.enter_context(_group(parent)) for parent in _own_v1_groups()]
        except OSError as error:
            raise SandboxError(
                f"can't make a cgroup at {error.filename}: {error.strerror}"
            ) from None
        yield groups


@contextmanager
def unified_group(root: Path, needed: Sequence[str]) -> Iterator[Path]:
    """At the top, because a group that holds processes, as ours does, can't share controllers."""
    if missing := set(needed) - _words(root / "cgroup.controllers"):
        raise SandboxError(f"the kubelet needs the cgroup controllers {', '.join(sorted(missing))}")
    control = root / "cgroup.subtree_control"
    added = sorted(set(needed) - _words(control))
    _switch(control, "+", added)
    try:
        with _group(root) as group:
            yield group
    finally:
        # Another sandbox may be relying on them.
        if not any(root.glob(f"{_PREFIX}*")):
            with suppress(OSError):
                _switch(control, "-", added)


def join(groups: Sequence[str]) -> None:
    for group in groups:
        Path(group, "cgroup.procs").write_text("0")


def mount_own_tree(*, version_2: bool) -> None:
    """In a new cgroup namespace, over a new /sys: show the joined groups as the whole tree."""
    if version_2:
        mount_unified(ROOT)
        return
    mount("tmpfs", ROOT, "tmpfs")
    for controllers, _ in _v1_hierarchies():
        name = controllers.removeprefix("name=")
        (ROOT / name).mkdir()
        options = controllers if name == controllers else f"none,{controllers}"
        mount("cgroup", ROOT / name, "cgroup", options=options)
        for alias in set(name.split(",")) - {name}:
            (ROOT / alias).symlink_to(name)


def mount_unified(root: Path) -> None:
    mount("cgroup2", root, "cgroup2")
    # We move down a level, so that the root can pass its controllers on to the pods.
    (leaf := root / "init").mkdir()
    join([str(leaf)])
    _switch(root / "cgroup.subtree_control", "+", sorted(_words(root / "cgroup.controllers")))


def _v1_hierarchies() -> Iterator[tuple[str, str]]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers:
            yield controllers, path


def _own_v1_groups() -> Iterator[Path]:
    for controllers, path in _v1_hierarchies():
        top = ROOT / controllers.removeprefix("name=").split(",")[0]
        # A container may have just its own part of the tree mounted.
        if (own := top / path.lstrip("/")).is_dir() or (own := top).is_dir():
            yield own


@contextmanager
def _group(parent: Path) -> Iterator[Path]:
    for old in parent.glob(f"{_PREFIX}*"):
        # Left by a sandbox that was killed outright.
        if not Path("/proc", old.name.removeprefix(_PREFIX)).exists():
            _remove(old, 0)
    group = parent / f"{_PREFIX}{os.getpid()}"
    group.mkdir()
    try:
        # A new version 1 cpuset has no CPUs, and so takes no processes.
        if (group / "tasks").exists():
            for file in (group / "cpuset.cpus", group / "cpuset.mems"):
                if file.exists():
                    file.write_text((parent / file.name).read_text())
        yield group
    finally:
        _remove(group, _REMOVAL_SECONDS)


def _remove(group: Path, seconds: float) -> None:
    """A group stays busy for a moment after its last process has been killed."""
    deadline = time.monotonic() + seconds
    while True:
        for folder, _, _ in os.walk(group, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()
        if not group.exists() or time.monotonic() > deadline:
            return
        time.sleep(0.05)


def _words(file: Path) -> set[str]:
    return set(file.read_text().split())


def _switch(control: Path, sign: str, controllers: Sequence[str]) -> None:
    if controllers:
        control.write_text(" ".join(sign + name for name in controllers))
