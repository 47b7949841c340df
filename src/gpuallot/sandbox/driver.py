"""Lay out a simulated driver as a real one is laid out: files, device nodes and sysfs."""

import fcntl
import os
import platform
import re
import shutil
import stat
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Final, Literal

from gpuallot.files.atomic import write_atomically
from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.health import HUNG, LOST, Condition
from gpuallot.model.text import printable, quoted
from gpuallot.sandbox import kernel_log
from gpuallot.sandbox.mig import (
    CAPABILITY_MAJOR,
    capabilities,
    has_capabilities,
    instance_rows,
    write_capabilities,
)
from gpuallot.sandbox.sysfs import card_address, verbs_names, write_links

NATIVE: Final = Path(__file__).parent / "native"
DEFAULT_VERSION: Final = "580.65.06"
# SIM_MAJOR of native/simulated/cards.h, and the next one.
_MAJOR: Final = 120
_CONTROL_NODES: Final = {
    "nvidiactl": (_MAJOR, 255),
    "nvidia-uvm": (_MAJOR + 1, 0),
    "nvidia-uvm-tools": (_MAJOR + 1, 1),
}
# The folders of libraries, tools and firmware.
STANDARD_LAYOUT: Final = (f"usr/lib/{platform.machine()}-linux-gnu", "usr/bin", "lib/firmware")
GKE_LAYOUT: Final = ("lib64", "bin", "firmware")
# NVML's errors.
NOT_SUPPORTED: Final = 3
NOT_FOUND: Final = 6
# By a word of a card's model: how NVML's calls fail on real ones, as their users report.
_REFUSALS: Final = {
    "GB10": {
        f"nvmlDeviceGet{name}": NOT_SUPPORTED
        for name in ("MemoryInfo", "RemappedRows", "TotalEccErrors", "RetiredPagesPendingStatus")
    },
    "Blackwell": {"nvmlDeviceGetProcessUtilization": NOT_FOUND},
}
_FAULT: Final = re.compile("|".join([r"xid [1-9]\d{0,3}", LOST, HUNG, "answers", *Condition]))


def install_driver(
    node: GPUNodeSpec,
    root: Path,
    layout: tuple[str, str, str] = STANDARD_LAYOUT,
    *,
    cgroup_limits: bool = False,
    all_or_none: bool = False,
    refusals: Mapping[str, int] | None = None,
) -> None:
    """Write the simulated driver's files for these cards. Raises InputError.

    Doing this again changes the cards under a running program.
    With `all_or_none`, NVML can't open only some cards, as NVIDIA's driver 580 can't.
    `refusals` has the errors of NVML's calls that fail on every card, beside its model's own.
    """
    stated = node.driver_version or ""
    version = stated if re.fullmatch(r"\d{1,4}(\.\d{1,4}){1,2}", stated) else DEFAULT_VERSION
    libraries, tools, firmware = (root / folder for folder in layout)
    if not (libraries / f"libnvidia-ml.so.{version}").exists():
        _install("nvidia-smi", tools / "nvidia-smi")
        for name in ("libcuda.so", "libnvidia-ml.so"):
            _install(f"{name}.1", libraries / f"{name}.{version}")
            (libraries / f"{name}.1").symlink_to(f"{name}.{version}")
            (libraries / name).symlink_to(f"{name}.1")
    header = f"gpuallot-simulated 1 {version}" + (" cgroup-limits" if cgroup_limits else "")
    lines = [header + (" all-or-none" if all_or_none else "")]
    for minor, gpu in enumerate(node.gpus()):
        lines += [
            _row(minor, gpu),
            *_refusal_rows(gpu, refusals or {}),
            *instance_rows(node, minor, gpu),
        ]
    write_capabilities(node, root)
    kernel_log.start(root)
    table = firmware / "nvidia" / version / "gsp_simulated.bin"
    write_links(node, table.parent)
    table.parent.mkdir(parents=True, exist_ok=True)
    table.with_name("faults").open("a").close()
    with _locked(table):
        write_atomically(table, "".join(f"{line}\n" for line in lines).encode())


def inject_fault(root: Path, uuid: str, *faults: str) -> None:
    """Make a simulated card fail.

    A fault is `xid N`, `lost`, `hung`, its end `answers`, or a condition of the health table.
    An Xid of a MIG instance is put down to it. Its other faults are its GPU's.
    """
    for fault in faults:
        if not _FAULT.fullmatch(fault):
            raise ValueError(f"{quoted(fault)} is not xid N, lost, hung, answers or a condition")
    gpu, address, instance = _place_of(root, uuid)
    ids = "".join(f" {id_}" for id_ in instance)
    xids = [fault for fault in faults if fault.startswith("xid")]
    with _faults_file(root).open("a") as file:
        file.write("".join(f"{gpu} {fault}{ids if fault in xids else ''}\n" for fault in faults))
    for fault in xids:
        kernel_log.log_xid(root, address, instance, int(fault.split()[1]))


def reset_card(
    root: Path, index: int, uuid: str, how: Literal["reset", "reload", "repair"] = "reset"
) -> None:
    """Reset a simulated card, as `nvidia-smi --gpu-reset` does.

    Raises BlockingIOError while the card is attached.
    A `reload` of the driver also restarts its counters, and a `repair` mends its memory too.
    """
    with _faults_file(root).open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
        file.write(f"{uuid} {how} {time.monotonic_ns() // 10**6}\n")
    if how != "reset":
        kernel_log.log_load(root)
    _rewrite_gpus(root, lambda rows: _with_pending_mode(rows) if uuid in rows[0].split() else rows)


def wipe_instances(root: Path) -> None:
    """As a reboot does: every MIG instance goes, and after Ampere the mode goes with them."""

    def booted(rows: list[str]) -> list[str]:
        lost = ("partition ", "instance ", *(() if re.search("A100|A30", rows[0]) else ["mig"]))
        return [row for row in _with_pending_mode(rows) if not row.startswith(lost)]

    _rewrite_gpus(root, booted)


def instances_made(root: Path) -> list[tuple[int, str, int]]:
    """The GPU, profile and first memory slice of each MIG device that exists."""
    found = []
    for index, rows in enumerate(_gpus(_table_file(root))[1:]):
        words = [row.split() for row in rows]
        starts = {each[1]: int(each[3]) for each in words if each[0] == "partition"}
        found += [(index, each[-1], starts[each[2]]) for each in words if each[0] == "instance"]
    return sorted(found)


def _with_pending_mode(rows: list[str]) -> list[str]:
    if "pending" not in rows:
        return rows
    rest = (row for row in rows[1:] if row not in ("mig", "pending"))
    return [rows[0], *(() if "mig" in rows else ["mig"]), *rest]


def _rewrite_gpus(root: Path, change: Callable[[list[str]], list[str]]) -> None:
    with _locked(table := _table_file(root)):
        header, *gpus = _gpus(table)
        if (changed := list(map(change, gpus))) != gpus:
            rows = (f"{row}\n" for each in (header, *changed) for row in each)
            write_atomically(table, "".join(rows).encode())


def _gpus(table: Path) -> list[list[str]]:
    """The header, and then each GPU's rows."""
    return [part.strip("\n").split("\n") for part in re.split(r"\n(?=\d)", table.read_text())]


def _table_file(root: Path) -> Path:
    return _faults_file(root).with_name("gsp_simulated.bin")


@contextmanager
def _locked(table: Path) -> Iterator[None]:
    """The driver takes this lock too when it changes the table."""
    with table.with_name("faults").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _place_of(root: Path, uuid: str) -> tuple[str, str, tuple[int, ...]]:
    """The UUID and the address of a card's GPU, and an instance's two IDs."""
    gpu, addresses = uuid, {}
    table = _table_file(root).read_bytes()
    for row in (line.split() for line in table.splitlines()):
        if row[0].isdigit():
            gpu = row[5].decode()
            addresses[gpu] = row[4].decode()
        elif row[0] == b"instance" and row[-2].decode() == uuid:
            return gpu, addresses[gpu], (int(row[2]), int(row[3]))
    return uuid, addresses.get(uuid, ""), ()


def _faults_file(root: Path) -> Path:
    for layout in (STANDARD_LAYOUT, GKE_LAYOUT):
        for file in sorted((root / layout[2]).glob("nvidia/*/faults"), reverse=True):
            return file
    raise FileNotFoundError(f"no simulated driver in {root}")


def start_kernel(root: Path) -> subprocess.Popen[bytes]:
    """The process that holds the cards' memory and work. CUDA needs it, and NVML doesn't."""
    socket = root / "run/nvidia-persistenced/socket"
    socket.unlink(missing_ok=True)
    command, nowhere = [NATIVE / "simulated-kernel", root], subprocess.DEVNULL
    kernel = subprocess.Popen(command, stdout=nowhere, stderr=nowhere, start_new_session=True)
    while not socket.exists():
        if kernel.poll() is not None:
            raise OSError(f"the simulated driver did not start in {root}")
        time.sleep(0.005)
    return kernel


def make_device_nodes(node: GPUNodeSpec, folder: Path) -> None:
    """Make the node's device files, in which GPU N is nvidiaN. Needs root."""
    nodes = _CONTROL_NODES | {f"nvidia{n}": (_MAJOR, n) for n in range(len(node.gpus()))}
    if has_capabilities(node):
        (folder / "nvidia-caps").mkdir(exist_ok=True)
        minors = capabilities(node).values()
        nodes |= {f"nvidia-caps/nvidia-cap{n}": (CAPABILITY_MAJOR, n) for n in minors}
    if verbs := verbs_names(node):
        (folder / "infiniband").mkdir(exist_ok=True)
        nodes |= {f"infiniband/{n}": (_MAJOR + 3, i) for i, n in enumerate(["rdma_cm", *verbs])}
    for name, numbers in nodes.items():
        if not (folder / name).exists():
            os.mknod(folder / name, stat.S_IFCHR, os.makedev(*numbers))
            (folder / name).chmod(0o666)


def _install(name: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(NATIVE / name, target)
    target.chmod(0o755)


def _refusal_rows(card: Card, more: Mapping[str, int]) -> list[str]:
    own = next((calls for word, calls in _REFUSALS.items() if word in card.model.split()), {})
    return [f"refuses {call} {error}" for call, error in {**own, **more}.items()]


def _row(index: int, card: Card) -> str:
    state = "ok" if card.healthy else "lost" if card.fault == "lost" else "faulty"
    model = printable(card.model).encode()[:95].decode(errors="ignore")
    figures = f"{index} {card.memory_mib} {card.reserved_mib}"
    return f"{figures} {state} {card_address(index, card)} {card.uuid} {model}"
