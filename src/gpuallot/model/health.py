"""Faults, classed by the recovery that they need, and when a card that had one is well again."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Final, Self

from msgspec import Meta
from msgspec.structs import replace

from gpuallot.model.objects import Value

Xid = Annotated[int, Meta(ge=1, le=9999)]


class Recovery(StrEnum):
    """From least to most. The last three close the card."""

    NONE = "none"
    RESTART = "restart"
    RESET = "reset"
    REBOOT = "reboot"
    SERVICE = "service"

    @property
    def rank(self) -> int:
        return list(Recovery).index(self)

    @property
    def closes(self) -> bool:
        return self.rank >= Recovery.RESET.rank


# What a closed card needs, as in "it needs a reset".
REMEDIES: Final[dict[str, str]] = {
    Recovery.RESET: "a reset",
    Recovery.REBOOT: "a reboot of its node",
    Recovery.SERVICE: "a repair",
}


class Condition(StrEnum):
    """What the driver goes on reporting for as long as it is so."""

    ECC_UNCORRECTED = "ecc-uncorrected"
    REMAP_PENDING = "remap-pending"
    REMAP_FAILED = "remap-failed"
    RETIREMENT_PENDING = "retirement-pending"
    WANTS_RESET = "wants-reset"
    WANTS_REBOOT = "wants-reboot"


LOST: Final = "lost"
HUNG: Final = "hung"

CONDITIONS: Final = {
    # Cards since Ampere contain most such errors, and say by an Xid when they could not.
    Condition.ECC_UNCORRECTED: (Recovery.RESTART, "uncorrected ECC errors"),
    Condition.REMAP_PENDING: (Recovery.RESET, "a row remapping is pending"),
    Condition.REMAP_FAILED: (Recovery.SERVICE, "row remapping failed"),
    Condition.RETIREMENT_PENDING: (Recovery.RESET, "a page retirement is pending"),
    Condition.WANTS_RESET: (Recovery.RESET, "the driver asks for a reset"),
    Condition.WANTS_REBOOT: (Recovery.REBOOT, "the driver asks for a reboot"),
}
# By the immediate action in NVIDIA's Xid catalogue of October 2025, except where a comment says.
_XIDS_BY_NEED: Final[dict[Recovery, dict[str, tuple[int, ...]]]] = {
    Recovery.NONE: {
        "a test message": (14, 106, 107),
        "firmware error": (37, 38),
        "graphics engine fault in a context switch": (44,),
        # What killed the program has an Xid of its own, if it was a fault at all.
        "clean-up after a program was killed": (45,),
        # The card is closed by `remap-pending`, which also tells when that is over.
        "a row was marked for remapping": (63,),
        "illegal access by the driver": (66, 67),
        "many single-bit ECC errors": (92,),
        "the InfoROM is past its wear limit": (93,),
        "bad access to a peer over NVLink": (108, 137),
        "corrected C2C link error": (121,),
        "CUDA fast path error": (141,),
        "deep learning accelerator error": (152, 153),
        # It only announces `wants-reset` or `wants-reboot`, or their end.
        "the recovery action changed": (154,),
        "a part could not be retired": (157, 161),
        "a memory channel was retired": (160,),
        # The catalogue has no action for these notices.
        "power smoothing changed": (162, 163, 164, 165),
    },
    Recovery.RESTART: {
        "the GPU stopped processing": (8,),
        "a corrupt push buffer": (11, 25, 32, 80),
        "graphics engine exception": (13, 69),
        "memory page fault": (31,),
        "copy engine exception": (39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)),
        # The catalogue ignores it, but the program's owner will want to know.
        "a program's channel was stopped": (43,),
        # The catalogue sends these to support. Like a decoder's, they end one program's channel.
        "video encoder exception": (47, 65, 73, 142),
        "video processor exception": (60,),
        "video decoder exception": (68, 83, 84, 88, 89, 96, 97, 98),
        "JPEG decoder exception": (82, *range(99, 106)),
        "optical flow engine exception": (86, 139),
        "contained memory error": (94,),
        # The catalogue wants a reset, but a program can cause it. `wants-reset` tells them apart.
        "context switch timeout": (109,),
        # Most of these are harmless or a program's own, by details that only the kernel's log has.
        # The fatal ones are left to `wants-reset`, which every driver for these links has.
        "NVLink packet error": (144, 145, 146, 147, 148),
    },
    Recovery.RESET: {
        "the GPU timed out": (46, 158),
        "double-bit ECC error": (48, 171, 172),
        "a microcontroller halted": (62, 169),
        "a row could not be remapped": (64,),
        "NVLink error": (74, 136, 149, 150, 155),
        "uncontained memory error": (95,),
        "security fault": (110,),
        "GSP timeout": (119,),
        "GSP error": (120,),
        "unrecovered ECC error": (140,),
        "the GPU failed to start": (143,),
        "a part was retired": (156,),
    },
    Recovery.REBOOT: {"fallen off the bus": (79,), "key rotation error": (151,)},
    Recovery.SERVICE: {"a power cable is not connected": (54,)},
}
XIDS: Final = {
    number: (recovery, words)
    for recovery, kinds in _XIDS_BY_NEED.items()
    for words, numbers in kinds.items()
    for number in numbers
}


class Fault(Value, frozen=True):
    """Something that is wrong with a card, and the recovery that it needs."""

    # A condition, `lost`, `hung` or `xid-N`.
    name: str
    recovery: Recovery
    words: str


LOST_FAULT: Final = Fault(LOST, Recovery.REBOOT, "it doesn't answer the driver")
HUNG_FAULT: Final = Fault(HUNG, Recovery.RESET, "the driver's calls about it don't return")


class Table(Value, frozen=True):
    """The recovery that each Xid and each condition needs."""

    xids: dict[int, Recovery] = {}
    conditions: dict[Condition, Recovery] = {}
    # As in NVIDIA's device plugin, an Xid that nobody has classed closes the card.
    other_xids: Recovery = Recovery.RESET

    @classmethod
    def of(
        cls, own: Mapping[int | Condition, Recovery], disable: str = "", enable: str = ""
    ) -> Self:
        """The built-in table, under NVIDIA's two variables, under the operator's own entries."""
        built_in = {number: recovery for number, (recovery, _) in XIDS.items()}
        (all_off, off), (all_on, on) = _listed(disable), _listed(enable)
        table = dict(built_in)
        for number in off | (built_in.keys() if all_off else set()):
            table[number] = Recovery.NONE
        for number in on | (built_in.keys() if all_on else set()):
            usual = built_in.get(number, Recovery.RESET)
            table[number] = usual if usual.closes else Recovery.RESET
        polled = {name: own.get(name, recovery) for name, (recovery, _) in CONDITIONS.items()}
        others = Recovery.NONE if all_off and not all_on else Recovery.RESET
        table |= {key: recovery for key, recovery in own.items() if isinstance(key, int)}
        return cls(table, polled, others)

    def xid(self, number: int) -> Fault:
        meaning = f" ({XIDS[number][1]})" if number in XIDS else ""
        recovery = self.xids.get(number, self.other_xids)
        return Fault(f"xid-{number}", recovery, f"Xid {number}{meaning}")

    def condition(self, name: Condition) -> Fault:
        return Fault(name.value, self.conditions[name], CONDITIONS[name][1])


def unreadable_items(text: str) -> list[str]:
    """What `Table.of` skips in one of NVIDIA's variables."""
    return [item for item in _items(text) if not re.fullmatch(r"all|xids|[0-9]{1,9}", item)]


def _items(text: str) -> list[str]:
    return [item.strip().lower() for item in text.split(",") if item.strip()]


def _listed(text: str) -> tuple[bool, set[int]]:
    items, words = set(_items(text)).difference(unreadable_items(text)), {"all", "xids"}
    return bool(items & words), set(map(int, items - words))


class Vitals(Value, frozen=True):
    """What one look at a card shows of its health."""

    conditions: tuple[Condition, ...] = ()
    # Counts up from when the driver was loaded.
    energy_mj: int | None = None


class History(Value, frozen=True):
    """A card's Xids that still stand.

    An Xid is said once, so the agent has to remember it until there is proof of a recovery.
    """

    xids: tuple[int, ...] = ()
    # Whether the driver has shown the trouble too. If so, its ceasing to is that proof.
    confirmed: bool = False
    energy_mj: int | None = None

    def after_xid(self, number: int) -> "History":
        return replace(self, xids=tuple(dict.fromkeys((*self.xids, number))), confirmed=False)

    def after(self, vitals: Vitals | None) -> "History":
        """`vitals` is None for a card that is lost."""
        if not self.xids:
            return self
        if vitals is None:
            return replace(self, confirmed=True)
        energy = vitals.energy_mj
        reloaded = energy is not None and energy < (self.energy_mj or 0)
        if reloaded or (self.confirmed and not vitals.conditions):
            return History()
        # The first figure is kept, so that the history isn't written again at each look.
        return History(self.xids, bool(vitals.conditions), self.energy_mj or energy)


def faults_of(table: Table, history: History, vitals: Vitals) -> tuple[Fault, ...]:
    """A card's faults, the gravest first; among equals an Xid, since it says the most."""
    # An Xid that was saved under another table may not close a card now, and then it is over.
    xids = (fault for fault in map(table.xid, history.xids) if fault.recovery.closes)
    faults = (*xids, *map(table.condition, vitals.conditions))
    counted = (fault for fault in faults if fault.recovery is not Recovery.NONE)
    return tuple(sorted(counted, key=lambda fault: -fault.recovery.rank))
