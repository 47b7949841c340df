"""The cluster's nodes as the planner indexes them. The index is good until a node changes."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Final, NamedTuple

import numpy as np

from gpuallot.model.node import Node
from gpuallot.model.quantity import parse_quantity
from gpuallot.placement.counts import MANY
from gpuallot.placement.domains import Domains, Level
from gpuallot.placement.fleet import FITS, RANK, Flags, Fleet, Ints
from gpuallot.placement.hosts import refuse_node
from gpuallot.placement.refusal import Cause
from gpuallot.scheduling.planning.request import Shape

_REMEMBERED: Final = 512


class Filtered(NamedTuple):
    """What the stock filters say of one shape on each node, whatever runs there."""

    # The rank of the cause that rules the node out, or FITS.
    causes: Ints
    # The most members that it could take.
    most: Ints


class Levels(NamedTuple):
    """The domains in which to look for room, for one pair of required and preferred labels."""

    # What is required: one domain for all nodes if nothing is.
    required: Level
    # From the widest down to single nodes, each within the one before it.
    chain: list[Level]
    # Known levels that are wider than the preferred one, widest first.
    wider: list[Level]


class Sites:
    """Knows nodes by position, with their labels, taints and domains."""

    def __init__(self, hosts: Mapping[str, Node], with_cards: Collection[str]) -> None:
        self.hosts = dict(hosts)
        self.with_cards = frozenset(with_cards)
        labels = {name: host.metadata.labels for name, host in hosts.items()}
        self.domains = Domains({name: {} for name in with_cards} | labels)
        self.names = self.domains.names
        self.positions = {name: position for position, name in enumerate(self.names)}
        self._advertised = {name for host in hosts.values() for name in host.status.allocatable}
        self._filtered: dict[bytes, Filtered] = {}
        self._levels: dict[tuple[tuple[str, ...], str], Levels] = {}
        self._rows: dict[Fleet, tuple[int, Ints]] = {}

    def rows(self, fleet: Fleet) -> Ints:
        """Each node's row in the fleet's arrays."""
        if fleet not in self._rows or self._rows[fleet][0] != fleet.rows_version:
            self._rows[fleet] = fleet.rows_version, fleet.rows(self.names)
        return self._rows[fleet][1]

    def flags(self, nodes: Collection[str]) -> Flags:
        """For each node, whether it is among these."""
        flags = np.zeros(len(self.names), bool)
        flags[[self.positions[name] for name in nodes if name in self.positions]] = True
        return flags

    def offered(self, node: str, resource: str) -> int:
        """What the node has of it. A resource that no node advertises is not counted."""
        host = self.hosts.get(node)
        if host and resource in self._advertised:
            with suppress(ValueError):
                unstated = MANY if resource == "pods" else 0
                return min(
                    int(parse_quantity(host.status.allocatable.get(resource, unstated))), MANY
                )
        return MANY

    def filtered(self, shape: Shape) -> Filtered:
        if shape.selectors not in self._filtered:
            if len(self._filtered) >= _REMEMBERED:
                self._filtered.clear()
            self._filtered[shape.selectors] = self._filter(shape)
        return self._filtered[shape.selectors]

    def levels(self, required: tuple[str, ...], preferred: str) -> Levels:
        if (required, preferred) not in self._levels:
            domains = self.domains
            joint = domains.whole
            for level in map(domains.level, required):
                joint = level.within(joint)._replace(labelled=level.labelled & joint.labelled)
            usable = preferred if preferred and domains.level(preferred).labelled.any() else ""
            chain = domains.chain(usable)
            wider = [e for e in domains.chain()[:-1] if usable and e.size() > chain[0].size()]
            self._levels[required, preferred] = Levels(
                required=joint,
                chain=[level.within(joint) for level in chain],
                wider=[level.within(joint) for level in wider],
            )
        return self._levels[required, preferred]

    def _filter(self, shape: Shape) -> Filtered:
        causes, most = np.full(len(self.names), FITS), np.full(len(self.names), MANY)
        pinned = shape.pod.spec.node_name
        for at, name in enumerate(self.names):
            host = self.hosts.get(name)
            refusal = refuse_node(shape.pod, host) if host else None
            if refusal or (pinned and name != pinned):
                causes[at], most[at] = RANK[refusal.cause if refusal else Cause.SELECTOR], 0
            elif shape.extras:
                most[at] = min(self.offered(name, r) // asked for r, asked in shape.extras.items())
                causes[at] = FITS if most[at] else RANK[Cause.RESOURCE]
        return Filtered(causes, most)
