"""The answer for many nodes at once. Names and words are made only for those that are asked for."""

from collections import Counter
from collections.abc import Callable, Sequence
from heapq import nsmallest
from itertools import compress
from typing import Final

import numpy as np

from gpuallot.model.text import printable
from gpuallot.placement.fleet import CAUSES, FITS, Flags, Floats, Ints
from gpuallot.placement.refusal import NODES_IN_FULL, Cause

# The cost, to a pod without GPUs, of a node that has none to strand.
NO_CARDS: Final = -1

_WORDS: Final = np.array([cause.value for cause in CAUSES], object)
# Sums of the same fractions in another order must still tie.
_DECIMALS: Final = 12


def count_causes(ranks: Ints) -> Counter[Cause]:
    counts = np.bincount(ranks, minlength=FITS).tolist()
    return Counter({cause: count for cause, count in zip(CAUSES, counts, strict=True) if count})


class Ranking:
    """Which of some nodes take a pod, at what cost, and why the others don't."""

    def __init__(
        self, names: Sequence[str], causes: Ints, costs: Floats, apart: Ints | None = None
    ) -> None:
        """Where no node fits, `costs` say how near each came. `apart` outweighs them."""
        self.names = names
        self.fits: Flags = causes == FITS
        self.causes = causes
        self.costs = costs
        self._apart = apart

    def fitting(self) -> list[str]:
        return list(compress(self.names, self.fits.tolist()))

    def best(self, count: int = 1) -> list[str]:
        """Of the nodes that fit. Equals keep the order in which they were given."""
        at = self.fits.nonzero()[0]
        if count == 1 and at.size and self._apart is not None:
            apart = self._apart.take(at)
            at = at[apart == apart.min()]
        costs = self.costs.take(at).round(_DECIMALS)
        if count == 1 and at.size:
            return [self.names[at.item(costs.argmin())]]
        if self._apart is not None:
            at = at[np.lexsort((costs, self._apart[at]))[:count]]
        else:
            if count < at.size:
                among = costs <= np.partition(costs, count - 1)[count - 1]
                at, costs = at[among], costs[among]
            at = at[costs.argsort(kind="stable")[:count]]
        return [self.names[index] for index in at.tolist()]

    def standing(self) -> Ints:
        """Each node's place among all, from 0 for the best. Those that don't fit come last."""
        apart = () if self._apart is None else (self._apart,)
        order = np.lexsort((self.costs.round(_DECIMALS), *apart, ~self.fits))
        places = np.empty(len(order), np.intp)
        places[order] = np.arange(len(order))
        return places

    def without_cards(self) -> list[str]:
        """Of a pod without GPUs."""
        return list(compress(self.names, (self.costs == NO_CARDS).tolist()))

    def nearest_cause(self) -> Cause:
        """Of a pod that no node takes."""
        return CAUSES[int(self.causes.min(initial=FITS - 1))]

    def nearest(self, among: Flags) -> tuple[list[str], Counter[Cause]]:
        """Of some nodes that refuse the pod: the few nearest, and how many more have each cause."""
        at = np.flatnonzero(among)
        at = at[np.lexsort((self.costs[at], self.causes[at]))]
        near = [self.names[index] for index in at[:NODES_IN_FULL].tolist()]
        return near, count_causes(self.causes[at[NODES_IN_FULL:]])

    def reasons(self, exactly: Callable[[str], object]) -> dict[str, str]:
        """Of a pod that no node takes: the nearest nodes in full, and the rest by cause."""
        reasons = dict(zip(self.names, _WORDS.take(self.causes).tolist(), strict=True))
        if not reasons:
            return {}
        # By name among equals, so that the message stays the same from one try to the next.
        distance = self.causes * 2.0**32 + self.costs
        last = min(NODES_IN_FULL, len(distance)) - 1
        near = np.flatnonzero(distance <= np.partition(distance, last)[last])
        keys = zip(distance[near].tolist(), map(self.names.__getitem__, near.tolist()), strict=True)
        for _, node in nsmallest(NODES_IN_FULL, keys):
            reasons[node] = f"{printable(node)}: {exactly(node)}"
        return reasons
