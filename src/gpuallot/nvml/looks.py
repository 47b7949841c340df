"""All that the agent asks of one card, except its processes' use. Every call blocks.

As a program, `LIBRARY INDEX FIELD...` prints one look and exits. A process can let go of a card
only by shutting NVML down, so that is how the agent watches a card without holding it open.
"""

import ctypes
import logging
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, Final
from uuid import UUID

import msgspec
import pynvml
from msgspec.structs import replace

from gpuallot.model.cards import Card
from gpuallot.model.health import Condition, Vitals
from gpuallot.model.labels import Traits
from gpuallot.model.mig import IN_MIG_MODE
from gpuallot.model.objects import Value
from gpuallot.model.topology import Profile
from gpuallot.nvml import Nvml, NvmlError, describe, mode_fault, optional, reading
from gpuallot.nvml.events import XidListener
from gpuallot.nvml.fields import FieldReader
from gpuallot.nvml.links import link_ends
from gpuallot.nvml.mig import InstanceReader, place_of
from gpuallot.nvml.partitions import read_profiles
from gpuallot.nvml.processes import memory_by_pid
from gpuallot.nvml.sensors import field_value

_log = logging.getLogger(__name__)

# Links take dozens of calls, and rarely change.
_LINKS_SECONDS: Final = 60.0
_PROBE_SECONDS: Final = 60.0
# The other actions concern a fabric, and leave the card itself usable.
_ACTIONS: Final = {
    pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET: Condition.WANTS_RESET,
    pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET: Condition.WANTS_RESET,
    pynvml.NVML_GPU_RECOVERY_ACTION_BUS_RESET: Condition.WANTS_RESET,
    pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT: Condition.WANTS_REBOOT,
    pynvml.NVML_GPU_RECOVERY_ACTION_SYSTEM_REBOOT: Condition.WANTS_REBOOT,
}
_ADDRESSING_MODES: Final = {
    pynvml.NVML_DEVICE_ADDRESSING_MODE_NONE: "None",
    pynvml.NVML_DEVICE_ADDRESSING_MODE_HMM: "HMM",
    pynvml.NVML_DEVICE_ADDRESSING_MODE_ATS: "ATS",
}
_BRANDS: Final = {
    getattr(pynvml, f"NVML_BRAND_{name.upper()}"): name.replace("_", "")
    for name in (
        *("Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "Nvidia", "Nvidia_Cloud_Gaming"),
        *("Nvidia_VApps", "Nvidia_VPC", "Nvidia_VCS", "Nvidia_VWS"),
        *("Quadro_RTX", "Nvidia_RTX", "GeForce_RTX", "Titan_RTX"),
    )
}


class CardReading(Value, frozen=True, tag=True):
    """All that one card answered at one time."""

    card: Card
    vitals: Vitals
    has_processes: bool
    traits: Traits = Traits()
    link_ends: tuple[str, ...] = ()
    fields: dict[str, float | str] = {}
    # None unless the GPU is in MIG mode. Each has the GPU's vitals, and only its own fields.
    instances: "tuple[CardReading, ...] | None" = None
    # What a GPU in MIG mode can make, and an instance's first memory slice and their number.
    profiles: tuple[Profile, ...] = ()
    place: tuple[int, int] | None = None


class Silence(Value, frozen=True, tag=True):
    """Why a card gave no reading."""

    error: str
    # Whether the driver blames the card. Other errors prove nothing about it.
    lost: bool = False
    needs_reset: bool = False


class Looker:
    """For the card at one of NVML's indices."""

    def __init__(
        self, index: int, fields: Collection[str], seconds: float, xids: XidListener | None = None
    ) -> None:
        self._index = index
        self._names = fields
        self._fields = FieldReader(fields)
        self._instances = InstanceReader()
        self._instance_fields: dict[Card, FieldReader] = {}
        self._seconds = seconds
        self._xids = xids
        self._last: CardReading | None = None
        self._links_due = self._fields_due = 0.0
        self._has_named_gaps = False

    def look(self) -> CardReading | Silence:
        try:
            self._last = self._look(pynvml.nvmlDeviceGetHandleByIndex(self._index))
        except pynvml.NVMLError as error:
            self._last = None
            lost = error.value == pynvml.NVML_ERROR_GPU_IS_LOST
            return Silence(str(error), lost, error.value == pynvml.NVML_ERROR_RESET_REQUIRED)
        return self._last

    def probe(self, library: Path) -> CardReading | Silence:
        """The same, from a process of its own."""
        command = [sys.executable, "-P", "-m", __name__, str(library), str(self._index)]
        try:
            output = subprocess.check_output([*command, *self._names], timeout=_PROBE_SECONDS)
            found: CardReading | Silence = msgspec.json.decode(output, type=CardReading | Silence)
        except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
            return Silence(f"the probe failed ({type(error).__name__})")
        return found

    def close(self) -> None:
        for reader in (self._fields, *self._instance_fields.values()):
            reader.close()

    def _look(self, handle: Any) -> CardReading:
        card, now = describe(handle, mode_fault(handle)), time.monotonic()
        if self._xids:
            self._xids.add(handle, card.uuid)
        vitals, busy = _vitals(handle), bool(reading(memory_by_pid, handle))
        last = self._last
        if last is None or (last.card, last.vitals.conditions) != (card, vitals.conditions):
            last, self._links_due, self._fields_due = CardReading(card, vitals, busy), 0, 0
        look = replace(last, vitals=vitals, has_processes=busy)
        if now >= self._links_due:
            look = replace(look, traits=_traits(handle), link_ends=tuple(link_ends(handle)))
            self._links_due = now + _LINKS_SECONDS
        if due := now >= self._fields_due:
            look = replace(look, fields=self._fields.read(handle, unified=card.unified))
            if self._fields_due:
                self._name_gaps(look)
            # Rates take two readings, so the second comes with the next look.
            self._fields_due = now + (self._seconds if self._fields_due else 0)
        return self._with_instances(handle, look, due=due) if card.fault == IN_MIG_MODE else look

    def _name_gaps(self, look: CardReading) -> None:
        names = "" if self._has_named_gaps else ",".join(self._fields.lacking(look.fields))
        if names:
            _log.info("fields that the card doesn't give uuid=%s names=%s", look.card.uuid, names)
        self._has_named_gaps = True

    def _with_instances(self, handle: Any, look: CardReading, *, due: bool) -> CardReading:
        known = {} if due else {each.card: each.fields for each in look.instances or ()}
        before, readers, instances = self._instance_fields, {}, []
        for own, card in self._instances.read(handle, look.card):
            reader = readers[card] = before.get(card) or FieldReader(self._names, card)
            fields = known[card] if card in known else reader.read(own, handle)
            busy = bool(reading(memory_by_pid, own))
            place = reading(place_of, handle, card.mig.gpu_instance) if card.mig else None
            instances.append(
                CardReading(card, look.vitals, busy, look.traits, fields=fields, place=place)
            )
        self._instance_fields = readers
        for card in before.keys() - readers.keys():
            before[card].close()
        busy = look.has_processes or any(each.has_processes for each in instances)
        profiles = look.profiles or reading(read_profiles, handle, look.card) or ()
        return replace(look, has_processes=busy, instances=tuple(instances), profiles=profiles)


def _vitals(handle: Any) -> Vitals:
    _, _, pending, failed = optional(pynvml.nvmlDeviceGetRemappedRows, handle) or [0] * 4
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    signs = {
        Condition.ECC_UNCORRECTED: reading(
            pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected
        ),
        Condition.REMAP_PENDING: pending,
        Condition.REMAP_FAILED: failed,
        Condition.RETIREMENT_PENDING: reading(
            pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle
        ),
    }
    if action := _ACTIONS.get(field_value(pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, handle)):
        signs[action] = True
    energy = reading(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
    return Vitals(tuple(name for name, shown in signs.items() if shown), energy)


def _traits(handle: Any) -> Traits:
    return Traits(
        reading(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        reading(pynvml.nvmlDeviceGetMigMode, handle) is not None,
        reading(_clique, handle),
        _BRANDS.get(reading(pynvml.nvmlDeviceGetBrand, handle)),
        _ADDRESSING_MODES.get(reading(pynvml.nvmlDeviceGetAddressingMode, handle)),
    )


def _clique(handle: Any) -> str | None:
    fabric = pynvml.c_nvmlGpuFabricInfo_t()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(fabric))
    cluster = UUID(bytes=bytes(fabric.clusterUuid))
    joined = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not fabric.status
    return f"{cluster}.{fabric.cliqueId}" if joined and cluster.int else None


def _main(library: str, index: str, *fields: str) -> None:
    # This may outlive an agent that is killed, and Python would put a traceback in its log.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    found: CardReading | Silence
    try:
        Nvml().listing(Path(library))
        found = Looker(int(index), fields, 0).look()
    except NvmlError as error:
        found = Silence(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(found))


if __name__ == "__main__":
    _main(*sys.argv[1:])
