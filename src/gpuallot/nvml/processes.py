"""What processes use of a card, and the driver's own limits on cgroups. Every call blocks.

NVML must be open already.
"""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Final

import pynvml

from gpuallot.model.quantity import MIB
from gpuallot.model.use import Totals, Use
from gpuallot.nvml import NvmlError, handle_of, memory_of, optional, reading

_USUAL_PROCESSES: Final = 64
_NOT_AVAILABLE: Final = 2**64 - 1
# A sample may show only a while after its time stamp.
_LATE_MICROSECONDS: Final = 500_000
# The second came with driver 550. On some Blackwell cards only that one has samples.
_SAMPLERS: Final = (
    pynvml.nvmlDeviceGetProcessUtilization,
    pynvml.nvmlDeviceGetProcessesUtilizationInfo,
)


class ProcessReader:
    """Reads each process's memory and compute on a card."""

    def __init__(self) -> None:
        # For each card, the driver's time stamp of the last sample that has been counted.
        self._counted: dict[str, int] = {}
        # The cards whose driver didn't say, at their last reading, which process computes; and
        # those where it didn't say how much each holds. Their processes' zeros mean nothing.
        self.unsampled: set[str] = set()
        self.unsized: set[str] = set()

    def read(self, uuid: str, index: int | None = None) -> dict[int, Use]:
        """By host PID. Compute is the mean since the last call. Raises NvmlError."""
        try:
            handle = handle_of(uuid, index)
            (memory, sized), compute = _held(handle), self._compute(uuid, handle)
        except pynvml.NVMLError as error:
            raise NvmlError(f"card {uuid} doesn't list its processes: {error}") from error
        (self.unsized.discard if sized else self.unsized.add)(uuid)
        return {pid: Use(memory.get(pid, 0), compute.get(pid, 0)) for pid in memory | compute}

    def _compute(self, uuid: str, handle: Any) -> dict[int, float]:
        settled = time.time_ns() // 1000 - _LATE_MICROSECONDS
        since = self._counted.get(uuid, settled)
        # Asked first, so that work which starts meanwhile isn't taken for work with no samples.
        rates = reading(pynvml.nvmlDeviceGetUtilizationRates, handle)
        samples = _samples(handle, since)
        # Having none is how a driver says that nothing ran, but also how some say nothing at all.
        idle = samples is not None and rates is not None and not rates.gpu
        (self.unsampled.discard if idle or _show_work(samples) else self.unsampled.add)(uuid)
        stamps = (sample.timeStamp for sample in samples or ())
        self._counted[uuid] = max(stamps, default=max(since, settled))
        return compute_by_pid(samples or ())


def compute_by_pid(samples: Iterable[Any]) -> dict[int, float]:
    """Each process's mean percent. Work on the video engines alone counts as 1, so isn't idle."""
    by_pid = defaultdict(list)
    for sample in filter(_is_sound, samples):
        has_video = 0 < sample.encUtil <= 100 or 0 < sample.decUtil <= 100
        by_pid[sample.pid].append(sample.smUtil or int(has_video))
    return {pid: sum(values) / len(values) for pid, values in by_pid.items()}


def _samples(handle: Any, since: int) -> list[Any] | None:
    """None where no call for them works, as on a MIG instance."""
    found = None
    for call in _SAMPLERS:
        answer = reading(_or_empty, call, handle, since)
        found = answer if answer or found is None else found
        if _show_work(found):
            break
    return found


def _or_empty(call: Callable[..., Any], handle: Any, since: int) -> Any:
    try:
        return call(handle, since)
    except pynvml.NVMLError as error:
        # The binding raises success when it is given no samples.
        if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
            return []
        raise


def _is_sound(sample: Any) -> bool:
    """One impossible figure would spoil a whole window's mean."""
    return bool(sample.pid and sample.smUtil <= 100)


def _show_work(samples: list[Any] | None) -> bool:
    return any(sample.smUtil for sample in filter(_is_sound, samples or ()))


def read_totals(uuid: str, index: int | None = None) -> Totals:
    """Raises NvmlError."""
    try:
        handle = handle_of(uuid, index)
        memory, rates = memory_of(handle), reading(pynvml.nvmlDeviceGetUtilizationRates, handle)
    except pynvml.NVMLError as error:
        raise NvmlError(f"card {uuid} doesn't say what is used: {error}") from error
    return Totals(memory and memory.used // MIB, memory and memory.free // MIB, rates and rates.gpu)


def memory_by_pid(handle: Any) -> dict[int, int]:
    """MiB, and 0 where the driver doesn't say."""
    return _held(handle)[0]


def _held(handle: Any) -> tuple[dict[int, int], bool]:
    """MiB by PID, and whether those are all the processes and their true figures.

    A process that both computes and draws is in each list, with all of its memory. A client of
    MPS is in a list of its own.
    """
    compute, *others = (_listed(kind, handle) for kind in ("Compute", "Graphics", "MPSCompute"))
    sizes = {pid: size for each in (compute, *others) for pid, size in (each or {}).items()}
    # WSL says that it has no figures, and some Jetsons give 0 for every process.
    blank = _NOT_AVAILABLE in sizes.values() or set(sizes.values()) == {0}
    mib = {pid: 0 if size == _NOT_AVAILABLE else size // MIB for pid, size in sizes.items()}
    return mib, compute is not None and not blank


def _listed(kind: str, handle: Any) -> dict[int, int] | None:
    # Version 3 came with driver 510, and has version 2's layout.
    names = (f"nvmlDeviceGet{kind}RunningProcesses_v{version}" for version in (3, 2))
    lists = (optional(_processes, name, handle) for name in names)
    return next((each for each in lists if each is not None), None)


def _processes(name: str, handle: Any) -> dict[int, int]:
    """The binding first asks for the size, and reads a library's success at that as no process."""
    call, room = pynvml._nvmlGetFunctionPointer(name), _USUAL_PROCESSES
    while True:
        count, entries = ctypes.c_uint(room), (pynvml.c_nvmlProcessInfo_v3_t * room)()
        result = call(handle, ctypes.byref(count), entries)
        if result == pynvml.NVML_SUCCESS:
            return {each.pid: each.usedGpuMemory for each in entries[: count.value]}
        if result != pynvml.NVML_ERROR_INSUFFICIENT_SIZE or count.value <= room:
            raise pynvml.NVMLError(result)
        room = 2 * count.value


def limit_cgroup(uuid: str, cgroup: Path, memory_mib: int, index: int | None = None) -> bool:
    """False where the driver has no such limits. They go with the cgroup. Raises NvmlError."""
    size = memory_mib * MIB
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t(bytes(cgroup), size, size)
    try:
        pynvml.nvmlDeviceSetMemoryLimits_v1(handle_of(uuid, index), limits)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            return False
        raise NvmlError(f"the driver set no limit on {cgroup}: {error}") from error
    return True
