"""The number of cards: `nvidia.com/gpu`, or `gpuallot.io/cards`. Either joins any dialect."""

from gpuallot.dialects.fields import Limits
from gpuallot.model import names
from gpuallot.model.cards import MAX_CARDS


def read_cards(limits: Limits) -> int | None:
    """None where the container names no number, and 0 where it asks for no card."""
    meaning = f"cards; for part of one write {names.COMPUTE} or {names.MEMORY}"
    counts = {
        name: count
        for name in (names.NVIDIA_GPU, names.CARDS)
        if (count := limits.integer(name, meaning)) is not None
    }
    for name, count in counts.items():
        if count > MAX_CARDS:
            limits.refuse(name, f"{count} cards is more than the {MAX_CARDS} that a node can have")
    if len(set(counts.values()) - {0}) > 1:
        limits.refuse(
            names.CARDS,
            f"{counts[names.CARDS]} contradicts {names.NVIDIA_GPU}: {counts[names.NVIDIA_GPU]}; "
            "write one of them",
        )
    return max(counts.values(), default=None)
