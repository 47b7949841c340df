"""Equal nodes of whole cards, with who runs on each."""

from collections.abc import Iterator
from typing import TypeAlias

from gpuallot.replay.jobs.trace import CARDS_PER_NODE

# The numbers of the nodes that a job runs on. It has as many cards on each.
Spot: TypeAlias = tuple[int, ...]


def node_name(number: int) -> str:
    """The name of a node in the output."""
    return f"node{number}"


def pods_of(cards: int) -> tuple[int, int]:
    """How many pods a job of this size has, and the cards of each."""
    return (1, cards) if cards <= CARDS_PER_NODE else (cards // CARDS_PER_NODE, CARDS_PER_NODE)


class Nodes:
    """A set of nodes is an integer with a bit for each, which makes a fit a few operations."""

    def __init__(self, count: int) -> None:
        self.free = [CARDS_PER_NODE] * count
        # For each node: the cards that each job has there, in the order in which they started.
        self.tenants: list[dict[str, int]] = [{} for _ in range(count)]
        self._with_free = [0] * CARDS_PER_NODE + [(1 << count) - 1]

    def has_room(self, cards: int) -> bool:
        if cards <= CARDS_PER_NODE:
            return any(self._with_free[cards:])
        return self._with_free[-1].bit_count() * CARDS_PER_NODE >= cards

    def fit(self, cards: int, avoid: int = 0) -> Spot | None:
        """The fullest node that has room, then the lowest; or the lowest empty ones."""
        pods, each = pods_of(cards)
        for nodes in self._with_free[each:]:
            allowed = nodes & ~avoid
            if allowed.bit_count() >= pods:
                return tuple(_lowest(allowed, pods))
        return None

    def take(self, key: str, cards: int, spot: Spot) -> None:
        each = cards // len(spot)
        for node in spot:
            self.tenants[node][key] = each
            self._change(node, -each)

    def give_back(self, key: str, spot: Spot) -> None:
        for node in spot:
            self._change(node, self.tenants[node].pop(key))

    def _change(self, node: int, cards: int) -> None:
        self._with_free[self.free[node]] ^= 1 << node
        self.free[node] += cards
        self._with_free[self.free[node]] ^= 1 << node


def _lowest(nodes: int, count: int) -> Iterator[int]:
    for _ in range(count):
        bit = nodes & -nodes
        nodes ^= bit
        yield bit.bit_length() - 1
