"""The limiter's two files, as native/limiter/layout.h defines them, and every setting in them."""

import re
import struct
from collections.abc import Sequence
from typing import Final, NamedTuple

from gpuallot.model.grant import GrantedCard
from gpuallot.model.quantity import MIB

LAYOUT_VERSION: Final = 3
TENANT_BITS: Final = 28
# `refusals` and `throttled_ns`.
COUNTERS: Final = struct.Struct("=2Q")
# `peak_bytes`, `wanted_bytes` and `launches`.
MARKS: Final = struct.Struct("=3Q")

_SLOTS: Final = 1024
_LIMITS: Final = struct.Struct("=8s4I15Q")
# How the limits of every version begin. Their usage has its counters in the same place too.
_LIMITS_START: Final = struct.Struct("=8s3I")
_LIMITS_CARD: Final = struct.Struct("=16s96sQ2IQ")
_USAGE: Final = struct.Struct(f"=8s2I{_SLOTS}I")
_USAGE_CARD: Final = struct.Struct(f"=5Q{_SLOTS}Q")
_PROGRESS: Final = struct.Struct("=4Q")
_MILLISECOND: Final = 10**6


class Settings(NamedTuple):
    """In the order of `struct limits`."""

    # A stream may have two batches of launches in flight. A batch has at most this many, which
    # bounds the overshoot when a program's kernels suddenly grow, and is cut to about a third of
    # this much time on the card.
    batch_launches: int = 64
    batch_ns: int = 12 * _MILLISECOND
    # How often, on average, a busy process's work is sampled.
    tick_ns: int = 1 * _MILLISECOND
    # Unused time on the card that a container may save up. Over 10 s it is one point.
    bank_ns: int = 100 * _MILLISECOND
    # Launches are held once a container is this far in debt, and until it has none. Shorter spells
    # of work would be measured less well.
    overdraft_ns: int = 30 * _MILLISECOND
    # Debt beyond this is forgiven, so that no launch waits longer.
    max_debt_ns: int = 15_000 * _MILLISECOND
    # How long after its last work a container still counts as wanting the card.
    claim_ns: int = 20 * _MILLISECOND
    # How long a launch waits with no sign of progress.
    patience_ns: int = 2000 * _MILLISECOND
    # How much a container may make good of the time that it lost to others while it had work.
    lost_ns: int = 1000 * _MILLISECOND
    # A container with several capped cards has no overdraft, but may be this far ahead on each.
    joint_lead_ns: int = 100 * _MILLISECOND
    # While no reservation wants the card, the two batches of a stream that never runs empty take
    # about this long, and each has at most this many launches: well within a driver's own queue.
    loose_batch_ns: int = 130 * _MILLISECOND
    loose_launches: int = 256
    # A background process has one batch in flight, of about this much time or of one kernel. It
    # is the longest that a foreground share waits for that process.
    background_batch_ns: int = 4 * _MILLISECOND
    # How often a process asks NVML what the driver has taken for it.
    measure_ns: int = 1000 * _MILLISECOND
    # How long a process waits for another to make its context.
    start_patience_ns: int = 10_000 * _MILLISECOND
    # What a context is charged where NVML doesn't show the process.
    context_bytes: int = 400 * MIB


def encode_limits(granted: Sequence[GrantedCard], burst: int, tenant: int) -> bytes:
    """`burst` is the percent that compute may rise to on an idle card; 0 for a hard cap.

    For a background share, which has no compute of its own, it is the cap, and 0 is none.
    """
    header = _LIMITS.pack(b"GPUALLOT", LAYOUT_VERSION, len(granted), tenant, *Settings())
    return header + b"".join(
        _LIMITS_CARD.pack(
            _uuid_bytes(part.uuid),
            part.uuid.encode()[:95],
            part.memory_mib * MIB,
            part.compute,
            max(part.compute, burst),
            part.background,
        )
        for part in granted
    )


def empty_usage(cards: int) -> bytes:
    header = _USAGE.pack(b"GPUUSAGE", LAYOUT_VERSION, 0, *[0] * _SLOTS)
    return header + bytes(cards * (_USAGE_CARD.size + _PROGRESS.size + MARKS.size))


def tenant_of(limits: bytes) -> int | None:
    """None for a file that neither this release wrote nor an earlier one."""
    if len(limits) < _LIMITS_START.size:
        return None
    magic, version, _, tenant = _LIMITS_START.unpack_from(limits)
    return int(tenant) if magic == b"GPUALLOT" and 1 <= version <= LAYOUT_VERSION else None


def counters_offset(card: int) -> int:
    """Where that card's COUNTERS are in a usage file."""
    return _USAGE.size + card * _USAGE_CARD.size + 3 * 8


def marks_offset(card: int, cards: int) -> int:
    """Where that card's MARKS are in a usage file. One of an earlier version ends before them."""
    return _USAGE.size + cards * (_USAGE_CARD.size + _PROGRESS.size) + card * MARKS.size


def _uuid_bytes(uuid: str) -> bytes:
    """As CUDA gives it, with no `GPU-` or `MIG-`."""
    digits = re.sub(r"[^0-9a-fA-F]", "", uuid.partition("-")[2])
    return bytes.fromhex(digits[:32].ljust(32, "0"))
