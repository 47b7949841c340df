"""Sets of nodes that share a label's value, such as racks, and the order in which to fill them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from gpuallot.placement.fleet import Flags, Ints

CLIQUE: Final = "nvidia.com/gpu.clique"
HOSTNAME: Final = "kubernetes.io/hostname"

# Each from the widest to the narrowest. A value need be unique only under the ones before it.
_FAMILIES: Final = (
    ("topology.kubernetes.io/region", "topology.kubernetes.io/zone"),
    ("kubernetes.azure.com/agentpool",),
    tuple(f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")),
    tuple(f"topology.k8s.aws/network-node-layer-{layer}" for layer in range(1, 5)),
    tuple(f"fabric.topograph.run/tier-{tier}" for tier in reversed(range(8))),
    tuple(f"network.topology.nvidia.com/{level}" for level in ("core", "spine", "leaf")),
    ("topology.k8s.aws/ultraserver-id",),
    ("accelerator.topograph.run/domain",),
    ("network.topology.nvidia.com/accelerator",),
    ("ds.coreweave.com/nvlink.domain",),
    (CLIQUE,),
)
_PATHS: Final = {label: family[: at + 1] for family in _FAMILIES for at, label in enumerate(family)}
_NUMBER: Final = re.compile(r"(\d{1,18})")


class Level(NamedTuple):
    """One way to divide the nodes. The arrays have an entry for each node."""

    label: str
    # The number of the node's domain.
    ids: Ints
    # The nodes without the label have domains too, in which nothing is known to be near.
    labelled: Flags

    def within(self, wider: "Level") -> "Level":
        """The same level, with its domains cut at the borders of the other's."""
        pairs = wider.ids * (len(self.ids) + 1) + self.ids
        return self._replace(ids=np.unique(pairs, return_inverse=True)[1])

    def sums(self, counts: Ints) -> Ints:
        """For each domain, the sum over its nodes."""
        return np.bincount(self.ids, counts, minlength=1).astype(np.intp)

    def fewest(self, counts: Ints, wanted: int) -> int:
        """How many domains it takes to reach that sum."""
        largest_first = np.sort(self.sums(counts))[::-1]
        return int(np.searchsorted(largest_first.cumsum(), wanted)) + 1

    def size(self) -> float:
        """The mean number of nodes in a labelled domain."""
        ids = self.ids[self.labelled]
        return len(ids) / max(1, len(np.unique(ids)))


class Domains:
    """The domains of some nodes, which it knows by their positions in `names`."""

    def __init__(self, labels: Mapping[str, Mapping[str, str]]) -> None:
        """`labels` are each node's."""
        self.names = sorted(labels, key=_naturally)
        self._labels = [labels[name] for name in self.names]
        self._levels: dict[str, Level] = {}
        self._chains: dict[str, list[Level]] = {}
        everywhere = np.ones(len(self.names), bool)
        self.whole = Level("", np.zeros(len(self.names), np.intp), everywhere)
        self.nodes = self._levels[HOSTNAME] = Level(HOSTNAME, np.arange(len(labels)), everywhere)
        present = _PATHS.keys() & {label for each in self._labels for label in each}
        known = [self.level(label) for label in _PATHS if label in present]
        self._known = sorted(known, key=Level.size, reverse=True)

    def level(self, label: str) -> Level:
        """The domains of any label. Of a known one, a domain is its whole path."""
        if label not in self._levels:
            paths = [self._path(label, node) for node in range(len(self.names))]
            numbers = {path: n for n, path in enumerate(sorted(set(paths), key=_naturally))}
            ids = np.array([numbers[path] for path in paths], np.intp)
            labelled = np.array([label in each for each in self._labels], bool)
            self._levels[label] = Level(label, ids, labelled)
        return self._levels[label]

    def chain(self, preferred: str = "") -> list[Level]:
        """The levels that tell nodes apart, each within the one before it, down to single nodes.

        A preferred level comes first, followed only by those that are narrower.
        """
        if preferred not in self._chains:
            chain, levels = [], self._known
            if preferred:
                first = self.level(preferred)
                alone = np.where(first.labelled, first.ids, len(first.ids) + self.nodes.ids)
                chain.append(first._replace(ids=np.unique(alone, return_inverse=True)[1]))
                levels = [level for level in levels if level.size() < first.size()]
            for level in levels:
                wider = chain[-1] if chain else self.whole
                cut = level.within(wider)
                if cut.ids.max() > wider.ids.max():
                    chain.append(cut)
            self._chains[preferred] = [*chain, self.nodes]
        return self._chains[preferred]

    def name(self, label: str, node: int) -> str:
        """The domain that the node is in, as `label=value`."""
        return f"{label}={self.names[node] if label == HOSTNAME else self._path(label, node)}"

    def _path(self, label: str, node: int) -> str:
        labels = self._labels[node]
        if label not in labels:
            return "/"
        return "/".join(labels[step] for step in _PATHS.get(label, (label,)) if step in labels)


def filling_order(
    chain: Sequence[Level], counts: Ints, standing: Ints, wanted: int
) -> Iterator[int]:
    """The nodes that have room, in the order in which to fill them with `wanted` members.

    At each level it takes the tightest domain that holds all that are left, or else the largest.
    Lower `standing` breaks ties. Should the counts prove too high, the other nodes follow.
    """

    def descend(depth: int, nodes: Ints, left: int) -> Iterator[int]:
        if depth == len(chain) or len(nodes) == 1:
            yield from nodes.tolist()
            return
        _, first, inverse = np.unique(
            chain[depth].ids.take(nodes), return_index=True, return_inverse=True
        )
        sums = np.bincount(inverse, counts.take(nodes)).astype(np.intp)
        largest_first = np.lexsort((first, -sums))
        # The large ones go whole, until one domain can hold the rest.
        whole = int(np.searchsorted(sums.take(largest_first).cumsum(), left))
        for domain in largest_first[:whole].tolist():
            yield from descend(depth + 1, nodes[inverse == domain], int(sums[domain]))
            left -= int(sums[domain])
        rest = largest_first[whole:]
        size = sums.take(rest)
        for domain in rest[np.lexsort((np.abs(size - left), size < left))].tolist():
            yield from descend(depth + 1, nodes[inverse == domain], left)

    nodes = counts.nonzero()[0]
    if nodes.size:
        yield from descend(0, nodes[standing.take(nodes).argsort(kind="stable")], wanted)


def _naturally(text: str) -> tuple[list[str | int], str]:
    """A key by which node2 comes before node10."""
    parts = enumerate(_NUMBER.split(text))
    return [int(part) if at % 2 else part for at, part in parts], text
