"""Memory and compute as the views show them: there, granted and used."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, field

from gpuallot.model.report import CardUse, ContainerUse


class Amounts(Struct, frozen=True):
    """How much there is of memory or compute, how much is granted, and how much is used.

    None is not known. Compute is in percent of one card, so eight cards have 800.
    """

    total: int
    granted: int | None
    used: int | None


class Row(Struct, frozen=True, rename="camel", kw_only=True):
    """What every row of `top` has."""

    memory: Amounts = field(name="memoryMiB")
    compute: Amounts
    note: str | None = None


def added(parts: Sequence[Amounts]) -> Amounts:
    """Their sum."""
    return Amounts(
        sum(part.total for part in parts),
        known_sum(part.granted for part in parts),
        known_sum(part.used for part in parts),
    )


def known_sum(figures: Iterable[int | None]) -> int | None:
    """The sum of those that are known; None if none is."""
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None


def amounts_used(
    own: Sequence[ContainerUse], cards: Sequence[CardUse]
) -> tuple[int | None, int | None]:
    """MiB and percent. A container that uses nothing is left out of its card's report."""
    if own:
        return known_sum(use.memory_mib for use in own), known_sum(use.compute for use in own)
    measures_compute = any(card.compute is not None for card in cards)
    return 0 if cards else None, 0 if measures_compute else None
