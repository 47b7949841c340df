"""The simulated driver's MIG instances: their rows in its table, and their capabilities."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

from msgspec.structs import astuple, replace

from gpuallot.cdi.driver import CAPABILITY_MINORS, capability_names
from gpuallot.files.atomic import write_atomically
from gpuallot.files.documents import InputError
from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.topology import Mig

# SIM_MIG_GPUS and SIM_MAX_INSTANCES of native/simulated/cards.h.
_GPUS: Final = 16
_INSTANCES: Final = 8
_GPU_INSTANCE_IDS: Final = 15
_OF_THE_MACHINE: Final = ("config", "monitor")
# NVML's GPU_INSTANCE_PROFILE constants, by the end of a profile's name and then by its slices.
_KINDS: Final = {
    "": {1: 0, 2: 1, 3: 2, 4: 3, 7: 4, 8: 5, 6: 6},
    "+me": {1: 7, 2: 8},
    "+gfx": {1: 10, 2: 11, 4: 12, 3: 17},
    "-me": {1: 13, 2: 14},
    "+me.all": {1: 15, 2: 16},
}


def instance_rows(node: GPUNodeSpec, minor: int, gpu: Card) -> Iterator[str]:
    """What follows that GPU's own row. Raises InputError."""
    if gpu.uuid in node.in_mig_mode():
        yield "mig"
    for card, mig in _numbered(node, minor, gpu):
        compute, slices = mig.slices
        if (kind := _KINDS.get(mig.profile.partition("gb")[2], {}).get(slices)) is None:
            raise InputError(f"card {card.uuid}: the driver has no profile like {mig.profile}")
        numbers = mig.index, mig.gpu_instance, mig.compute_instance, kind, slices, compute
        figures = *numbers, *astuple(mig.engines), card.memory_mib + card.reserved_mib
        yield f"instance {' '.join(map(str, figures))} {card.uuid} {mig.profile}"


def check_instances(node: GPUNodeSpec) -> None:
    """Raises InputError for those that can't be simulated."""
    for minor, gpu in enumerate(node.gpus()):
        list(instance_rows(node, minor, gpu))


def write_capabilities(node: GPUNodeSpec, root: Path) -> None:
    """The driver's /proc, under its root as in a driver container."""
    # The root may be /, whose /proc takes no file. An old list opens nothing without instances.
    if not node.in_mig_mode():
        return
    lines = (f"{name} {minor}\n" for name, minor in capabilities(node).items())
    write_atomically(root / CAPABILITY_MINORS.lstrip("/"), "".join(lines).encode())


def capabilities(node: GPUNodeSpec) -> dict[str, int]:
    """The minor of each one's device node, numbered as a real driver numbers them."""
    found = {name: number for number, name in enumerate(_OF_THE_MACHINE, 1)}
    for minor, gpu in enumerate(node.gpus()):
        for _, mig in _numbered(node, minor, gpu):
            access = 3 + (minor * _GPU_INSTANCE_IDS + mig.gpu_instance) * (1 + _INSTANCES)
            numbers = access, access + 1 + mig.compute_instance
            found |= zip(capability_names(minor, mig), numbers, strict=True)
    return found


def _numbered(node: GPUNodeSpec, minor: int, gpu: Card) -> list[tuple[Card, Mig]]:
    """Where a file leaves the instances' numbers out, their order gives them."""
    cards = node.instances_of(gpu.uuid)
    migs = [card.mig for card in cards if card.mig]
    if len({mig.index for mig in migs}) < len(migs):
        migs = [replace(mig, index=n) for n, mig in enumerate(migs)]
    if len({(mig.gpu_instance, mig.compute_instance) for mig in migs}) < len(migs):
        migs = [replace(mig, gpu_instance=n + 1) for n, mig in enumerate(migs)]
    for card, mig in zip(cards, migs, strict=True):
        for what, number, limit in (
            ("its GPU's number", minor, _GPUS),
            ("mig.index", mig.index, _INSTANCES),
            ("mig.gpuInstance", mig.gpu_instance, _GPU_INSTANCE_IDS),
            ("mig.computeInstance", mig.compute_instance, _INSTANCES),
        ):
            if number >= limit:
                raise InputError(
                    f"card {card.uuid}: {what} is {number}, and the simulated driver's last "
                    f"is {limit - 1}"
                )
    return list(zip(cards, migs, strict=True))
