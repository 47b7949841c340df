"""What every check needs: an idle card, and environments that have it whole or in a share."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

from gpuallot.cdi.driver import Driver
from gpuallot.limiter.folders import LIBRARY
from gpuallot.model.cards import Card
from gpuallot.model.grant import GrantedCard
from gpuallot.nvml import Listing, Nvml, NvmlError, Scan
from gpuallot.sandbox.bare import CUDA_TRY, with_share
from gpuallot.selftest import CannotRunError, FailedError
from gpuallot.selftest.choice import NumberedCard, candidates, first_idle
from gpuallot.selftest.driver import driver_environment, find_driver, is_simulated, mapped_file
from gpuallot.selftest.processes import Program, output_of, started

# Sizes are multiples of this many MiB, which every route's pages, granules and rows divide.
STEP_MIB: Final = 64
_SHARE_MIB: Final = 4096
# Room for the largest context, and for some blocks beside it.
_SMALLEST_SHARE_MIB: Final = 1024
# Where the driver and the frameworks would otherwise leave files.
_CACHES: Final = (
    "TMPDIR",
    "XDG_CACHE_HOME",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "KERAS_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
)


class Memory(NamedTuple):
    """What cuda-try's `info` step says, in MiB."""

    free: int
    total: int
    # None for a card that NVML has no figures of.
    nvml_total: int | None

    @classmethod
    def read(cls, line: str) -> "Memory":
        found = re.match(r"CUDA: (\d+) of (\d+) MiB free; NVML: (?:\d+ of (\d+))?", line)
        if not found:
            raise FailedError(f"cuda-try said: {line}")
        return cls(int(found[1]), int(found[2]), int(found[3]) if found[3] else None)


@dataclass
class Rig:
    """The card under test, and the means to run programs on it."""

    driver: Driver
    listing: Listing
    scan: Scan
    simulated: bool
    number: int
    card: Card
    # At most half of what is free, so that it is never the card itself that refuses a block.
    share_mib: int
    # The environment of a process that has the whole card, and no limiter.
    bare: dict[str, str]
    scratch: Path
    # The interpreter that has the frameworks, if the user has named one.
    python: str | None
    # The steps of cuda-try's kernel that take a millisecond, once a check has timed them.
    steps_a_millisecond: int | None = field(default=None, init=False)

    def share(self, compute: int = 0, *, background: bool = False) -> dict[str, str]:
        """The environment of a new container. All processes that are given it have one share."""
        granted = [GrantedCard(self.card.uuid, self.share_mib, compute, background=background)]
        return with_share(self.bare, self.scratch / "state", granted)


def trying(env: Mapping[str, str], steps: str) -> AbstractContextManager[Program]:
    """Start cuda-try with these steps, for a check that talks to it as it runs."""
    return started([CUDA_TRY, *steps.split()], env)


def tried(env: Mapping[str, str], steps: str) -> list[str]:
    """Run cuda-try with these steps, and give its lines of output."""
    return output_of([CUDA_TRY, *steps.split()], env).splitlines()


def whole_steps(mib: float) -> int:
    """The size, rounded down to a multiple of STEP_MIB."""
    return int(mib) // STEP_MIB * STEP_MIB


@contextmanager
def open_rig(wanted: str | None = None, python: str | None = None) -> Iterator[Rig]:
    """Choose an idle card, or the one whose number or UUID is `wanted`. Raises CannotRunError."""
    if mapped_file(LIBRARY):
        raise CannotRunError("this container has a share, and the self-test needs a whole card")
    driver = find_driver()
    with (
        closing(Nvml()) as nvml,
        tempfile.TemporaryDirectory(prefix="gpuallot-selftest-", dir=_place_for_code()) as name,
    ):
        scratch = Path(name)
        caches = scratch / "caches"
        caches.mkdir()
        env = driver_environment(driver, scratch) | dict.fromkeys(_CACHES, str(caches))
        try:
            scan, listing = nvml.scan(driver.nvml), nvml.listing(driver.nvml)
            among = candidates(scan, wanted)
        except NvmlError as error:
            raise CannotRunError(str(error)) from None
        chosen = first_idle(among if wanted else _visible(among, env))
        bare = env | {"CUDA_VISIBLE_DEVICES": chosen.card.uuid}
        yield Rig(
            driver=driver,
            listing=listing,
            scan=scan,
            simulated=is_simulated(driver),
            number=chosen.number,
            card=chosen.card,
            share_mib=_share_size(chosen, bare),
            bare=bare,
            scratch=scratch,
            python=python,
        )


def _place_for_code() -> str:
    """A loader that can't preload the limiter from there would go on without it."""
    for folder in (os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm"):
        usable = re.fullmatch(r"/[^\s:]*", folder) and os.access(folder, os.W_OK | os.X_OK)
        if usable and Path(folder).is_dir() and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    raise CannotRunError(
        "no temporary folder lets this user write and run code; name one in TMPDIR, with no space "
        "or colon in its path"
    )


def cuda_uuids(env: Mapping[str, str]) -> list[str]:
    """Of CUDA's devices, without `GPU-` or `MIG-`."""
    return tried(env, "cards")


def _visible(among: list[NumberedCard], env: Mapping[str, str]) -> list[NumberedCard]:
    """The others may be someone else's. Only CUDA knows which card a number in that list means."""
    if "CUDA_VISIBLE_DEVICES" not in env:
        return among
    try:
        seen = cuda_uuids(env)
    except FailedError as error:
        raise CannotRunError(f"CUDA finds no card under CUDA_VISIBLE_DEVICES: {error}") from None
    if visible := [each for each in among if each.card.uuid.partition("-")[2] in seen]:
        return visible
    raise CannotRunError("CUDA_VISIBLE_DEVICES names no card that NVML describes; give --card")


def _share_size(chosen: NumberedCard, bare: Mapping[str, str]) -> int:
    try:
        free = Memory.read(tried(bare, "info")[0]).free
    except FailedError as error:
        raise CannotRunError(f"CUDA doesn't work on {chosen}, with no limiter: {error}") from None
    if free < 2 * _SMALLEST_SHARE_MIB:
        raise CannotRunError(
            f"{chosen} has {free} MiB free, and the self-test needs {2 * _SMALLEST_SHARE_MIB}"
        )
    return min(_SHARE_MIB, whole_steps(free / 2))
