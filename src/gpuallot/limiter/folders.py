"""One folder for each container with a share: the limiter, its limits, and its usage.

A folder is named by all that it holds, appears whole, and is written again only to mend it. So a
running container keeps what it started with, and one that starts after an upgrade gets a new one.
"""

import hashlib
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from gpuallot.limiter.layout import (
    COUNTERS,
    MARKS,
    TENANT_BITS,
    counters_offset,
    empty_usage,
    encode_limits,
    marks_offset,
    tenant_of,
)
from gpuallot.model.grant import GrantedCard
from gpuallot.model.quantity import MIB

LIBRARY: Final = "libgpuallot.so"
USAGE: Final = "usage"
# The text of /etc/ld.so.preload.
PRELOAD: Final = "preload"
# An empty file. It tells the hook that no other container has this share.
ALONE: Final = "alone"
# Where the container sees its folder.
INSIDE: Final = "/usr/lib/gpuallot"

BUILT: Final = Path(__file__).parent / "native" / LIBRARY

# The folder's attribute, from which the hook takes limits that have been cut short.
_SPARE_LIMITS: Final = "user.gpuallot.limits"
# Past its magic and version, the usage is the container's to write.
_FIXED_USAGE_BYTES: Final = 12
_BOOT_ID: Final = Path("/proc/sys/kernel/random/boot_id")


class Counts(NamedTuple):
    """What a container's limiter has counted on one card. The container can write any of it.

    The last three are 0 under the limiter of an earlier release.
    """

    refusals: int = 0
    throttled_seconds: float = 0
    # The most that it has held, and the most that a refusal kept it from holding.
    peak_mib: int = 0
    wanted_mib: int = 0
    # Near the true number. It rises with every process that launches a kernel.
    launches: int = 0

    def joined(self, other: "Counts") -> "Counts":
        """The counts of two folders of one container."""
        return Counts(
            refusals=self.refusals + other.refusals,
            throttled_seconds=self.throttled_seconds + other.throttled_seconds,
            peak_mib=max(self.peak_mib, other.peak_mib),
            wanted_mib=max(self.wanted_mib, other.wanted_mib),
            launches=self.launches + other.launches,
        )


class ShareFolders:
    """Makes, repairs and removes those folders, and reads the limiter's counters in them."""

    def __init__(self, state_dir: Path, library: Path = BUILT) -> None:
        self._shares = state_dir / "shares"
        self._cards = state_dir / "cards"
        self._library = library

    def provide(
        self,
        pod_uid: str,
        container: str,
        granted: Sequence[GrantedCard],
        burst: int = 0,
        *,
        alone: bool = False,
    ) -> Path:
        """Doing this again mends the folder, also for a running container. Raises OSError."""
        library = self._library.read_bytes()
        limits = encode_limits(granted, burst, _tenant(pod_uid, container))
        # The usage holds times that mean nothing after a reboot.
        name = _digest(container.encode(), library, limits, _BOOT_ID.read_bytes())
        folder = self._shares / pod_uid / name
        files = {LIBRARY: library, "limits": limits, PRELOAD: f"{INSIDE}/{LIBRARY}\n".encode()}
        files[USAGE] = empty_usage(len(granted))
        if alone:
            files[ALONE] = b""
        if folder.exists():
            self._fill(folder, files, granted)
            return folder
        draft = folder.with_name("draft")
        shutil.rmtree(draft, ignore_errors=True)
        # Only containers, through their mounts, may reach a file that anyone can write.
        self._shares.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.mkdir(parents=True)
        draft.chmod(0o755)
        self._fill(draft, files, granted)
        # Not every file system has attributes, or room in them for dozens of cards.
        with suppress(OSError):
            os.setxattr(draft, _SPARE_LIMITS, limits)
        return draft.rename(folder)

    def counters(
        self, pod_uid: str, containers: Mapping[str, Sequence[GrantedCard]]
    ) -> dict[tuple[str, str], Counts]:
        """What the limiters have counted, by container and card UUID.

        A container that started again after an upgrade has several folders, which add up.
        """
        found: dict[tuple[str, str], Counts] = {}
        names = {_tenant(pod_uid, name): name for name in containers}
        for folder in _listing(f"{self._shares}/{pod_uid}"):
            name = names.get(tenant_of(_read(f"{folder}/limits", 256, 0)) or -1)
            if name is None:
                continue
            shares = [part for part in containers[name] if not part.whole]
            for index, part in enumerate(shares):
                if counts := _read_counts(f"{folder}/{USAGE}", index, len(shares)):
                    found[name, part.uuid] = counts.joined(found.get((name, part.uuid), Counts()))
        return found

    def pod_uids(self) -> set[str]:
        with suppress(FileNotFoundError):
            return {entry.name for entry in self._shares.iterdir()}
        return set()

    def release(self, pod_uid: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._shares / pod_uid)

    def _fill(self, folder: Path, files: dict[str, bytes], granted: Sequence[GrantedCard]) -> None:
        """A loader that can't read its preload runs the program without it, so damage is mended."""
        for name, content in files.items():
            if not ((folder / name).exists() and _is_whole(folder / name, content)):
                _write_in_place(folder / name, content, 0o666 if name == USAGE else 0o444)
        for index, part in enumerate(granted):
            link = folder / f"card{index}"
            if link.exists():
                continue
            self._cards.mkdir(mode=0o700, exist_ok=True)
            board = self._cards / _digest(part.uuid.encode())
            if not board.exists():
                board.touch()
            board.chmod(0o444)
            os.link(board, link)


def stamp(folder: Path) -> object:
    """What any damage to a share's folder changes. It costs far less than to read the files."""
    try:
        with os.scandir(folder) as files:
            stats = {file.name: file.stat() for file in files}
    except OSError:
        return None
    # The usage and the cards' files change all the time.
    times = [stats[name].st_ctime_ns for name in (LIBRARY, "limits", PRELOAD) if name in stats]
    usage = _read(f"{folder}/{USAGE}", _FIXED_USAGE_BYTES, 0)
    return {name: stat.st_size for name, stat in stats.items()}, times, usage


def _read_counts(usage: str, card: int, cards: int) -> Counts | None:
    counters = _read(usage, COUNTERS.size, counters_offset(card))
    if len(counters) < COUNTERS.size:
        return None
    refusals, throttled_ns = COUNTERS.unpack(counters)
    marks = _read(usage, MARKS.size, marks_offset(card, cards))
    peak, wanted, launches = MARKS.unpack(marks.ljust(MARKS.size, b"\0"))
    return Counts(
        refusals=refusals,
        throttled_seconds=throttled_ns / 1e9,
        peak_mib=-(-peak // MIB),
        wanted_mib=-(-wanted // MIB),
        launches=launches,
    )


def _is_whole(file: Path, content: bytes) -> bool:
    found = _read(str(file), len(content) + 1, 0)
    fixed = _FIXED_USAGE_BYTES if file.name == USAGE else len(content)
    return len(found) == len(content) and found[:fixed] == content[:fixed]


def _write_in_place(file: Path, content: bytes, mode: int) -> None:
    """A running container's mounts lead to this very file, and would not follow a new one."""
    with suppress(FileNotFoundError):
        file.chmod(mode | 0o200)
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode), "wb") as opened:
        opened.write(content)
        opened.truncate()
    file.chmod(mode)


def _listing(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]  # noqa: PTH208
    except OSError:
        return []


def _read(file: str, size: int, offset: int) -> bytes:
    """A tenant can cut its usage short or make it huge, so it is never mapped or read whole."""
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _tenant(pod_uid: str, container: str) -> int:
    return int(_digest(pod_uid.encode(), container.encode()), 16) % (1 << TENANT_BITS)


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]
