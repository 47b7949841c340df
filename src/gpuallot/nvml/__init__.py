"""The driver's own account of its cards, through nvidia-ml-py. Every call blocks."""

import ctypes
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple

import pynvml
from msgspec.structs import replace

from gpuallot.model.cards import Card, in_host_memory
from gpuallot.model.mig import IN_MIG_MODE
from gpuallot.model.quantity import MIB

_log = logging.getLogger(__name__)

# As under WSL, which has no such nodes. A guess could give a container another's card.
_NO_MINOR: Final = "the driver doesn't say which /dev/nvidiaN it is"


class NvmlError(Exception):
    """A call into the driver has failed."""


class DriverReplacedError(NvmlError):
    """A process can't unload NVML, so only a new one can read the new driver."""


class Scan(NamedTuple):
    """Every card that the driver describes."""

    driver_version: str
    cards: tuple[Card, ...]
    # How many more the driver counts but can't describe.
    silent: int


class Listing(NamedTuple):
    """The driver's versions, and how many cards it counts."""

    driver_version: str
    # As in 12040, for 12.4.
    cuda_version: int | None
    cards: int


class Nvml:
    """Opens and closes the library, and lists its cards."""

    def __init__(self) -> None:
        self._open = False
        self._loaded: Path | None = None
        self._silent: set[int] = set()

    def scan(self, library: Path) -> Scan:
        try:
            version, _, count = self.listing(library)
        except DriverReplacedError:
            raise
        except NvmlError:
            self.close()
            raise
        cards = tuple(filter(None, map(self._card, range(count))))
        return Scan(version, cards, count - len(cards))

    def listing(self, library: Path, *, attach: bool = True) -> Listing:
        """Asks no card anything. Without `attach` it opens none, and may then count none."""
        if self._loaded not in (None, library):
            raise DriverReplacedError(f"the driver changed from {self._loaded} to {library}")
        try:
            if not self._open:
                # pynvml asks the loader for the bare name, which then resolves to this copy.
                ctypes.CDLL(str(library))
                self._loaded = library
                pynvml.nvmlInitWithFlags(0 if attach else pynvml.NVML_INIT_FLAG_NO_ATTACH)
                self._open = True
            count = pynvml.nvmlDeviceGetCount()
            cuda = optional(pynvml.nvmlSystemGetCudaDriverVersion)
            return Listing(pynvml.nvmlSystemGetDriverVersion(), cuda, count)
        except (pynvml.NVMLError, OSError) as error:
            raise NvmlError(f"NVML at {library} failed: {error}") from error

    def close(self) -> None:
        if self._open:
            self._open = False
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _card(self, index: int) -> Card | None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            card = describe(handle, _fault(handle))
        except pynvml.NVMLError as error:
            if index not in self._silent:
                _log.warning("card doesn't answer index=%d: %s", index, error)
            self._silent.add(index)
            return None
        self._silent.discard(index)
        return card


def memory_of(handle: Any) -> Any:
    """None for a GPU that has no memory of its own, such as a GB10 or a Jetson's."""
    # Only version 2 says how much the driver keeps; drivers before 510 lack it.
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    try:
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        # A card that only keeps its size from us must not be given the host's.
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
    return memory if memory and memory.total else None


def handle_of(uuid: str, index: int | None = None) -> Any:
    """A search by UUID may open other cards on its way, so give the index where it is known."""
    if index is not None:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        if pynvml.nvmlDeviceGetUUID(handle) == uuid:
            return handle
        for _, instance in instance_handles(handle):
            if reading(pynvml.nvmlDeviceGetUUID, instance) == uuid:
                return instance
        if uuid.startswith("MIG-"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def instance_handles(handle: Any) -> Iterator[tuple[int, Any]]:
    """Of a GPU's MIG instances, by their indices, which may have gaps."""
    for index in range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        if instance := reading(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            yield index, instance


def describe(handle: Any, fault: str | None) -> Card:
    """Of all these calls, a card has to support only the one for its UUID."""
    pci = optional(pynvml.nvmlDeviceGetPciInfo, handle)
    minor = optional(pynvml.nvmlDeviceGetMinorNumber, handle)
    fault = fault or (_NO_MINOR if minor is None else None)
    card = Card(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        model=optional(pynvml.nvmlDeviceGetName, handle) or "unknown",
        memory_mib=0,
        healthy=fault is None,
        fault=fault,
        minor=minor,
        pci_address=pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
    )
    memory = memory_of(handle)
    if not memory:
        return in_host_memory(card, _host_mib())
    usable_mib = (memory.total - getattr(memory, "reserved", 0)) // MIB
    return replace(card, memory_mib=usable_mib, reserved_mib=memory.total // MIB - usable_mib)


def _host_mib() -> int:
    """From the kernel itself: a container's /proc/meminfo may be made to show its own limit."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB


def mode_fault(handle: Any) -> str | None:
    mig = optional(pynvml.nvmlDeviceGetMigMode, handle)
    in_mig = mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    return IN_MIG_MODE if in_mig else None


def _fault(handle: Any) -> str | None:
    if fault := mode_fault(handle):
        return fault
    rows = optional(pynvml.nvmlDeviceGetRemappedRows, handle)
    return "row remapping failed" if rows and rows[3] else None


def optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """None where this card or driver doesn't have the call."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
            pynvml.NVML_ERROR_NO_PERMISSION,
        ):
            return None
        raise
    except UnicodeDecodeError:
        # Some of WSL's drivers answer with bytes that are no text.
        return None


def reading(call: Callable[..., Any], *arguments: Any) -> Any:
    """None for any failure but the card's own: a broken sensor must not cost the card."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None
    except UnicodeDecodeError:
        return None
