"""How well a node's cards are connected, and which of them best go together."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import Final, NamedTuple

from gpuallot.model.cards import MAX_CARDS, Card, GPUNodeSpec, NVLink
from gpuallot.model.demand import Closeness
from gpuallot.model.partitions import mask_of
from gpuallot.model.topology import MAX_NVLINKS, Distance, Nic, distance
from gpuallot.placement.refusal import Cause
from gpuallot.placement.subsets import Part, cliques, heaviest, split

# A set is judged by one integer, in fields wide enough that no sum reaches the next one.
# From the least: a bit for each card, the harm to what stays free, the set's own links, cards
# that the pod holds anyway, and a requirement that is broken.
_FIELD: Final = 16
_LINKED: Final = 1 << _FIELD
_NVLINK: Final = 1 << 2 * _FIELD
_SUM: Final = 4 * _FIELD
_HARM_SHIFT: Final = MAX_CARDS
_LINKS_SHIFT: Final = _HARM_SHIFT + _SUM + _FIELD
_REUSED: Final = 1 << _LINKS_SHIFT + _SUM
_BROKEN: Final = -_REUSED << _FIELD

_OF_PAIRS: Final = frozenset({Closeness.NVLINK, Closeness.SWITCH, Closeness.NUMA})
_REMEMBERED_NODES: Final = 8192


class _Rules(NamedTuple):
    weights: list[list[int]]
    whole: Part
    # For each card, a bit for each card that may be in a set with it.
    allowed: list[int]


class Links:
    """What follows from one node's topology. Cards are known by their positions."""

    def __init__(self, node: GPUNodeSpec) -> None:
        cards, topology = node.cards, node.topology()
        self._count = len(cards)
        self._distances = [[Distance.PIX] * len(cards) for _ in cards]
        self._strengths = [[0] * len(cards) for _ in cards]
        strengths = set()
        # Instances that are made on demand are many, and each is where its GPU is.
        firsts: dict[str, int] = {}
        owners = (card.gpu_uuid if mask_of([card]) else card.uuid for card in cards)
        first = [firsts.setdefault(owner, index) for index, owner in enumerate(owners)]
        between = cache(lambda a, b: (distance(cards[a], cards[b]), topology.nvlinks_between(a, b)))
        for a, b in combinations(range(len(cards)), 2):
            apart, nvlinks = between(first[a], first[b])
            strength = Distance.SYS - apart
            if nvlinks:
                strength += _LINKED + min(nvlinks, MAX_NVLINKS) * _NVLINK
            self._distances[a][b] = self._distances[b][a] = apart
            self._strengths[a][b] = self._strengths[b][a] = strength
            strengths.add(strength)
        beside = [[n for n in node.nics if distance(card, n) <= Distance.PXB] for card in cards]
        self._has_nic = [bool(nics) for nics in beside]
        self._has_rdma = [any(nic.rdma for nic in nics) for nics in beside]
        # Then links give no reason to choose one card over another.
        self.uniform = len(strengths) < 2 and len(set(self._has_nic)) < 2
        self._rules: dict[frozenset[Closeness], _Rules] = {}

    def lacks(self, card: int, required: Collection[Closeness]) -> Cause | None:
        if Closeness.RDMA in required and not self._has_rdma[card]:
            return Cause.NO_RDMA
        return Cause.NO_NIC if Closeness.NIC in required and not self._has_nic[card] else None

    def meets(self, one: int, other: int, wanted: Closeness) -> bool:
        if wanted is Closeness.NVLINK:
            return self._strengths[one][other] >= _LINKED
        limit = {Closeness.SWITCH: Distance.PXB, Closeness.NUMA: Distance.NODE}
        return self._distances[one][other] <= limit.get(wanted, Distance.SYS)

    def pairs_without_nvlink(self, cards: Sequence[int]) -> int:
        return sum(self._strengths[a][b] < _LINKED for a, b in combinations(cards, 2))

    def harm(self, card: int, idle: Collection[int]) -> tuple[bool, int]:
        """What taking this card costs later pods: whether an NVLink, and how much in all."""
        if card not in idle:
            return False, 0
        lost = sum(map(self._strengths[card].__getitem__, idle))
        return lost >= _LINKED, 2 * lost + self._has_nic[card]

    def sets(
        self,
        ranked: Sequence[int],
        size: int,
        required: Collection[Closeness] = (),
        idle: Collection[int] = (),
        reused: Collection[int] = (),
    ) -> Iterator[tuple[int, ...]]:
        """Sets of the ranked cards that are as close as required, the best-connected first.

        Of equally good ones, that which leaves the idle cards best connected; then by rank.
        """
        if len(ranked) < size:
            return
        rules = self._rules_for(_OF_PAIRS.intersection(required))
        bits = {card: 1 << len(ranked) - 1 - rank for rank, card in enumerate(ranked)}
        own = {
            card: bit - (self.harm(card, idle)[1] << _HARM_SHIFT) + (card in reused) * _REUSED
            for card, bit in bits.items()
        }
        weight = heaviest(rules.whole, rules.weights, own, size)[size]
        best = tuple(card for card, bit in bits.items() if weight & bit)
        if weight > _BROKEN // 2:
            yield best
        # For a pod whose other containers don't fit beside the best.
        yield from (other for other in cliques(ranked, rules.allowed, size) if other != best)

    def _rules_for(self, required: frozenset[Closeness]) -> _Rules:
        if required not in self._rules:
            cards = range(self._count)
            weights = [[strength << _LINKS_SHIFT for strength in row] for row in self._strengths]
            allowed = [-1] * self._count
            for a, b in combinations(cards, 2) if required else ():
                if not all(self.meets(a, b, wanted) for wanted in required):
                    weights[a][b] = weights[b][a] = _BROKEN
                    allowed[a] &= ~(1 << b)
                    allowed[b] &= ~(1 << a)
            self._rules[required] = _Rules(weights, split(weights, cards), allowed)
        return self._rules[required]


def links_of(node: GPUNodeSpec) -> Links:
    # Its cards change with each pod, so remembering them would only fill the memory.
    return Links(node) if node.on_demand else _links(node.cards, node.nvlinks, node.nics)


def of_pairs(wanted: Sequence[Closeness]) -> tuple[Closeness, ...]:
    """Those that are about two cards, not about a card and a NIC."""
    return tuple(closeness for closeness in wanted if closeness in _OF_PAIRS)


@lru_cache(maxsize=_REMEMBERED_NODES)
def _links(cards: tuple[Card, ...], nvlinks: tuple[NVLink, ...], nics: tuple[Nic, ...]) -> Links:
    return Links(GPUNodeSpec(cards, nvlinks, nics=nics))
