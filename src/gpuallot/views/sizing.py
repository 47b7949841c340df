"""The share that a container should ask for, from what it was seen to use."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from typing import Final

from msgspec import Struct, field

from gpuallot.model import names
from gpuallot.model.tally import COMPUTE_BINS, ContainerTally

# Less than this may have missed a part of a program's cycle, such as an evaluation or a checkpoint.
ENOUGH_SECONDS: Final = 3600
_USUAL: Final = 0.95
# The limiter keeps a share's own high-water mark. A whole card has only the driver's samples,
# which miss spikes and managed memory.
_SHARE_MARGIN: Final = 1.15
_WHOLE_MARGIN: Final = 1.3
# For the limiter's rounding to pages and to pools' steps, and for code that is loaded late.
_SHARE_SPARE_MIB: Final = 128
# And for a context that the limiter has to guess.
_WHOLE_SPARE_MIB: Final = 512
_STEP_MIB: Final = 256
# A refusal this early may be of the CUDA context, and tells nothing of the program's own needs.
_CONTEXT_MIB: Final = 1024
_FIRST_TRY_MIB: Final = 4096
_SPARE_COMPUTE: Final = 10
# A share this large leaves nothing that another pod could use.
_NEARLY_ALL: Final = 0.9


class Sizing(Struct, frozen=True, rename="camel", kw_only=True):
    """One container: what it has, what it used, and what it should ask for.

    Memory and compute are of each of its cards. None is not known.
    """

    name: str
    model: str
    cards: int
    whole: bool
    granted_mib: int = field(name="grantedMiB")
    granted_compute: int
    peak_mib: int | None = field(name="peakMiB")
    # The percent that it stayed within for 95% of the time, and for half of it.
    usual_compute: int | None
    median_compute: int | None
    refused: int
    seen_seconds: int
    # To paste. None where nothing can be said.
    limits: dict[str, str] | None
    # Whether they differ from what it has.
    changes: bool
    # What the grant and the limits count as, in cards.
    granted_cards: float
    suggested_cards: float
    notes: list[str]


def size(name: str, present: ContainerTally, earlier: Sequence[ContainerTally] = ()) -> Sizing:
    """Size a container from its tally at its present size, and those at others."""
    tallies = (present, *earlier)
    peak = max((each.peak_mib for each in tallies if each.peak_mib is not None), default=None)
    usual = _percentile(present.compute_seconds, _USUAL)
    granted = _part(present, present.granted_mib, present.granted_compute)
    memory, memory_notes = _memory(present, earlier, peak)
    compute, compute_notes = _compute(present, usual)
    now = _limits(present.cards, present.granted_mib, present.granted_compute, whole=present.whole)
    limits, suggested, notes = None, granted, memory_notes
    if " MIG " in present.model and present.whole:
        needs = f" of at least {memory} MiB" if memory else ""
        notes = [f"It has a MIG instance, so choose a profile{needs}."]
    elif memory:
        suggested = _part(present, memory, compute)
        is_whole = present.whole and suggested >= _NEARLY_ALL
        suggested = 1 if is_whole else suggested
        limits = _limits(present.cards, memory, compute, whole=is_whole)
        notes = ["It needs whole cards."] if is_whole else [*memory_notes, *compute_notes]
    return Sizing(
        name=name,
        model=present.model,
        cards=present.cards,
        whole=present.whole,
        granted_mib=present.granted_mib,
        granted_compute=present.granted_compute,
        peak_mib=peak,
        usual_compute=usual,
        median_compute=_percentile(present.compute_seconds, 0.5),
        refused=present.refusals,
        seen_seconds=int(sum(present.compute_seconds)),
        limits=limits,
        changes=limits not in (None, now),
        granted_cards=round(present.cards * granted, 3),
        suggested_cards=round(present.cards * suggested, 3),
        notes=notes,
    )


def _memory(
    present: ContainerTally, earlier: Sequence[ContainerTally], peak: int | None
) -> tuple[int | None, list[str]]:
    if present.refusals:
        return _after_refusals(present, peak or 0)
    if not peak:
        return None, ["It has not been seen to hold any memory of a card."]
    needs = [_with_margin(each) for each in (present, *earlier)]
    # The present size has been refused nothing, so it is enough.
    memory = min(_rounded(max(needs)), present.granted_mib)
    if present.whole:
        return memory, [
            "A whole card's peak is sampled, and can miss a spike. In a share it is exact, so "
            "ask again after the change."
        ]
    if (most := max(map(_most_needed, earlier), default=0)) > memory:
        return memory, [
            f"It has taken or asked for {most} MiB, which is more than it has now. If "
            "that load can come again, give it more."
        ]
    if memory == present.granted_mib:
        return memory, [
            "It uses most of its memory. vLLM, TensorFlow and JAX do so whatever their share."
        ]
    return memory, []


def _most_needed(tally: ContainerTally) -> int:
    refused_at = max(tally.wanted_mib, tally.granted_mib) if tally.refusals else 0
    return max(tally.peak_mib or 0, refused_at)


def _with_margin(tally: ContainerTally) -> float:
    """What this tally shows to be needed, with room to spare."""
    most = _most_needed(tally)
    if tally.whole:
        return most * _WHOLE_MARGIN + _WHOLE_SPARE_MIB
    return most * _SHARE_MARGIN + _SHARE_SPARE_MIB


def _after_refusals(tally: ContainerTally, peak: int) -> tuple[int, list[str]]:
    """A program mostly stops at its first refusal, so what it would have gone on to is unknown."""
    least = max(tally.wanted_mib, tally.granted_mib, peak)
    memory = _rounded(max(2 * least, _FIRST_TRY_MIB if least <= _CONTEXT_MIB else 0))
    most = tally.card_mib or memory
    if least >= most:
        return most, [f"It wanted more than the card's {most} MiB, so it needs a larger model."]
    needs = f"at least {least}" if least > tally.granted_mib else f"more than {least}"
    return min(memory, most), [
        f"It needs {needs} MiB, and may have stopped short of its real peak. So this size is "
        "generous: ask again once it has run with it."
    ]


def _compute(tally: ContainerTally, usual: int | None) -> tuple[int, list[str]]:
    """The percent to reserve; 0 for none, which is no cap either."""
    granted = tally.granted_compute
    # A program that is short of memory hasn't shown how it works.
    if not granted or usual is None or tally.refusals:
        return granted, []
    if not usual:
        return 0, ["It seldom works, so it reserves no compute, and uses what others leave."]
    if usual >= granted and not tally.whole:
        return granted, ["It uses all of its compute, and may run faster with more."]
    return min(granted, usual + _SPARE_COMPUTE), []


def _percentile(seconds: Sequence[float], part: float) -> int | None:
    """The upper bound of the bin that it falls in."""
    total = sum(seconds)
    reached = zip(COMPUTE_BINS, accumulate(seconds), strict=False)
    return next((bound for bound, so_far in reached if total and so_far >= part * total), None)


def _rounded(mib: float) -> int:
    return ceil(mib / _STEP_MIB) * _STEP_MIB


def _part(tally: ContainerTally, memory_mib: int, compute: int) -> float:
    """The larger of the memory and compute parts of one card, as queues count."""
    return min(1.0, max(memory_mib / (tally.card_mib or memory_mib or 1), compute / 100))


def _limits(cards: int, memory_mib: int, compute: int, *, whole: bool) -> dict[str, str]:
    limits = {names.CARDS: str(cards)} if whole or cards > 1 else {}
    if not whole:
        gib, rest = divmod(memory_mib, 1024)
        limits[names.MEMORY] = f"{memory_mib}Mi" if rest else f"{gib}Gi"
    if compute and not whole:
        limits[names.COMPUTE] = str(compute)
    return limits
