"""What a container really has, read from the kernel and from containerd's bundles."""

import json
import os
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

AGENTS_FOLDERS = ("/run/cdi", "/var/lib/gpuallot")
# A container that sets this variable may end by itself.
ENDS = "ENDS"

_TASKS = "run/containerd/io.containerd.runtime.v2.task/k8s.io"
_LIMITER = "/usr/lib/gpuallot/libgpuallot.so"
# As native/limiter/layout.h has them.
_LIMITS_HEAD = struct.Struct("=8sII128x")
_LIMITS_CARD = struct.Struct("=16x96sQI12x")
_CONTROL_MINOR = 255
# What any node may have, whatever pods it has run.
_LASTING = re.compile(
    r"/var/lib/gpuallot/(shares|cards(/\w+)?|hook(/gpuallot-hook)?|mutex|[a-z-]+\.json)"
    r"|/run/cdi/gpuallot-(driver|guard)\.json"
)


@dataclass(frozen=True)
class Container:
    pod_uid: str
    pod: str
    name: str
    pid: int
    began: str
    lasts: bool
    # Card numbers: those with a device node, and those that the cgroup lets it open.
    nodes: frozenset[int]
    allowed: frozenset[int]
    visible: str
    # What the limiter will enforce, as UUID: (MiB, compute). None if a process would escape it.
    limits: dict[str, tuple[int, int]] | None
    # What its own program says that it was given.
    taken_mib: int

    @property
    def label(self):
        return f"{self.pod}/{self.name}"


class Node:
    def __init__(self, root: Path):
        self._root = root
        self._major = os.major((root / "dev/nvidiactl").stat().st_rdev)
        self._all = self._card_nodes(root)
        self._sandboxes = set()

    def task_ids(self):
        with suppress(FileNotFoundError):
            return {task.name for task in (self._root / _TASKS).iterdir()} - self._sandboxes
        return set()

    def agents_files(self):
        found = set()
        for top in AGENTS_FOLDERS:
            for folder, folders, files in os.walk(f"{self._root}{top}"):
                inside = folder.removeprefix(str(self._root))
                found.update(f"{inside}/{name}" for name in folders + files)
        return {file for file in found if not _LASTING.fullmatch(file)}

    def is_alive(self, container):
        return self._began(container.pid) == container.began

    def read(self, id_):
        """None unless it ran its own program from before the first read until after the last."""
        bundle = self._root / _TASKS / id_
        try:
            spec = json.loads((bundle / "config.json").read_text())
            if spec["annotations"]["io.kubernetes.cri.container-type"] == "sandbox":
                self._sandboxes.add(id_)
                return None
            pid = int((bundle / "init.pid").read_text())
        except (OSError, ValueError):
            return None
        if not (began := self._began(pid)):
            return None
        # What is missing from a process that turns out to be alive is really missing.
        with suppress(OSError):
            if id_ in (self._root / f"proc/{pid}/cgroup").read_text():
                container = self._inspect(spec, pid, began)
                return container if self.is_alive(container) else None
        return None

    def _began(self, pid):
        with suppress(OSError):
            stat = (self._root / f"proc/{pid}/stat").read_text()
            fields = stat.rpartition(")")[2].split()
            exiting = fields[0] in "ZX" or int(fields[6]) & 0x4
            if not exiting and "(runc:" not in stat:
                return fields[19]
        return None

    def _inspect(self, spec, pid, began):
        process, names = self._root / f"proc/{pid}", spec["annotations"]
        pod, uid, namespace, name = (
            names[f"io.kubernetes.cri.{key}"]
            for key in ("sandbox-name", "sandbox-uid", "sandbox-namespace", "container-name")
        )
        env = dict(entry.split("=", 1) for entry in spec["process"]["env"])
        logs = sorted((self._root / f"var/log/pods/{namespace}_{pod}_{uid}/{name}").glob("*.log"))
        said = _content(logs[-1]) if logs else b""
        nodes = self._card_nodes(process / "root")
        return Container(
            *(uid, pod, name, pid, began, ENDS not in env),
            nodes=nodes,
            allowed=self._allowed(spec["linux"]["cgroupsPath"], nodes),
            visible=env.get("NVIDIA_VISIBLE_DEVICES", ""),
            limits=_limits(process),
            taken_mib=sum(map(int, re.findall(rb"(\d+) MiB: allocated", said))),
        )

    def _card_nodes(self, root):
        numbers = (node.lstat().st_rdev for node in (root / "dev").iterdir())
        minors = {os.minor(number) for number in numbers if os.major(number) == self._major}
        return frozenset(minors - {_CONTROL_MINOR})

    def _allowed(self, cgroup, nodes):
        # Version 2 keeps the rules in a BPF program, where they can't be read back.
        if not (tree := self._root / "sys/fs/cgroup/devices").exists():
            return nodes
        allowed = set()
        for rule in Path(f"{tree}{cgroup}/devices.list").read_text().splitlines():
            kind, major, minor, access = re.split("[ :]", rule)
            if kind != "b" and major in ("*", str(self._major)) and access != "m":
                allowed |= self._all if minor == "*" else {int(minor)}
        return frozenset(allowed - {_CONTROL_MINOR})


def _limits(process):
    limiter = Path(f"{process}/root{_LIMITER}")
    if _LIMITER.encode() not in _content(process / "root/etc/ld.so.preload").split():
        return None
    if not _is_whole_library(_content(limiter)):
        return None
    mapped = (process / "maps").read_text()
    if "libcuda" in mapped and limiter.name not in mapped:
        return None
    return limits_in(_content(limiter.with_name("limits")))


def limits_in(raw):
    try:
        _, _, count = _LIMITS_HEAD.unpack_from(raw)
        cards = list(_LIMITS_CARD.iter_unpack(raw[_LIMITS_HEAD.size :]))[:count]
    except struct.error:
        return {}
    return {uuid.rstrip(b"\0").decode(): (size >> 20, compute) for uuid, size, compute in cards}


def _is_whole_library(raw):
    """An ELF file ends with its table of sections."""
    if len(raw) < 64 or not raw.startswith(b"\x7fELF"):
        return False
    table, size, count = struct.unpack_from("=40xQ10xHH", raw)
    return len(raw) >= table + size * count


def _content(file):
    with suppress(FileNotFoundError):
        return file.read_bytes()
    return b""
