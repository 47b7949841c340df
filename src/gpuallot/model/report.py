"""The GPUReport: what one node's cards are really used for, and what its agent finds amiss.

It is kept apart from the GPUNode because it changes all the time, and every change of a GPUNode
makes control try its waiting pods again. People's commands and control's accounts read it.
"""

from typing import Final

from msgspec import field

from gpuallot.model.finding import Finding
from gpuallot.model.objects import Object, Value
from gpuallot.model.tally import PodTally

# Smaller moves are not worth a write.
_MEMORY_STEP_MIB: Final = 128
_COMPUTE_STEP: Final = 5


class ContainerUse(Value, frozen=True):
    namespace: str
    pod: str
    container: str
    # This and the percent of the card are None where the driver doesn't say.
    memory_mib: int | None = field(default=None, name="memoryMiB")
    compute: int | None = None
    ungranted: bool = False


class CardUse(Value, frozen=True):
    uuid: str
    memory_mib: int | None = field(default=None, name="memoryMiB")
    compute: int | None = None
    # What processes outside any pod hold.
    host_mib: int = field(default=0, name="hostMiB")
    containers: tuple[ContainerUse, ...] = ()


class GPUReportSpec(Value, frozen=True):
    written_at: str = ""
    cards: tuple[CardUse, ...] = ()
    findings: tuple[Finding, ...] = ()
    # The pods that hold cards, and those that did until lately.
    pods: tuple[PodTally, ...] = ()


class GPUReport(Object, frozen=True):
    """One node's use of its cards and its agent's findings, for people's commands."""

    spec: GPUReportSpec = GPUReportSpec()


def has_moved(old: tuple[CardUse, ...], new: tuple[CardUse, ...]) -> bool:
    """Whether someone who reads `old` would be misled."""
    before, after = _figures(old), _figures(new)
    return before.keys() != after.keys() or any(
        _differ(before[key][0], memory, _MEMORY_STEP_MIB)
        or _differ(before[key][1], compute, _COMPUTE_STEP)
        for key, (memory, compute) in after.items()
    )


def _figures(cards: tuple[CardUse, ...]) -> dict[object, tuple[int | None, int | None]]:
    figures: dict[object, tuple[int | None, int | None]] = {}
    for card in cards:
        figures[card.uuid] = card.memory_mib, card.compute
        for use in card.containers:
            key = card.uuid, use.namespace, use.pod, use.container, use.ungranted
            figures[key] = use.memory_mib, use.compute
    return figures


def _differ(old: int | None, new: int | None, step: int) -> bool:
    if old and new:
        return abs(old - new) >= step
    return old != new
