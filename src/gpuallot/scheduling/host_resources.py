"""The CPU and RAM that are free on each node, which the `fit` policy weighs."""

from collections import Counter
from typing import NamedTuple

from gpuallot.model.node import Node
from gpuallot.placement.hosts import NO_HOST, UNLIMITED, Host, host_offered


class _Guest(NamedTuple):
    node: str
    host: Host
    # Whether it is there for as long as its node is, as a DaemonSet's pod.
    stays: bool


class Hosting:
    """What each node offers, less what its pods ask for."""

    def __init__(self, changed: set[str]) -> None:
        """Adds to `changed` each node whose figures move."""
        self._changed = changed
        self.nodes: dict[str, Node] = {}
        # The first rises when a Node changes, and the second when `room_when_idle` may have.
        self.version = 0
        self.idle_version = 0
        # How many pods each node has.
        self.pods: Counter[str] = Counter()
        self._offered: dict[str, Host] = {}
        self._taken: dict[str, Host] = {}
        self._taken_for_good: dict[str, Host] = {}
        self._guests: dict[str, _Guest] = {}

    def room(self, node: str) -> Host:
        return self._offered.get(node, UNLIMITED) - self._taken.get(node, NO_HOST)

    def room_when_idle(self, node: str) -> Host:
        """What would be free once every pod that can end had ended."""
        return self._offered.get(node, UNLIMITED) - self._taken_for_good.get(node, NO_HOST)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        self.version += 1
        self.idle_version += 1
        if old:
            self.nodes.pop(old.name, None)
            self._offered.pop(old.name, None)
            self._changed.add(old.name)
        if new:
            self.nodes[new.name] = new
            self.offer(new.name, host_offered(new))

    def offer(self, node: str, room: Host) -> None:
        self._offered[node] = room
        self._changed.add(node)
        self.idle_version += 1

    def admit(self, uid: str, node: str, host: Host, *, stays: bool = False) -> None:
        if self._guests.get(uid) != (node, host, stays):
            self.dismiss(uid)
            self._guests[uid] = _Guest(node, host, stays)
            self._taken[node] = self._taken.get(node, NO_HOST) + host
            self.pods[node] += 1
            if stays:
                self._taken_for_good[node] = self._taken_for_good.get(node, NO_HOST) + host
                self.idle_version += 1
            self._changed.add(node)

    def dismiss(self, uid: str) -> None:
        if guest := self._guests.pop(uid, None):
            _give_back(self._taken, guest)
            self.pods[guest.node] -= 1
            if not self.pods[guest.node]:
                del self.pods[guest.node]
            if guest.stays:
                _give_back(self._taken_for_good, guest)
                self.idle_version += 1
            self._changed.add(guest.node)


def _give_back(taken: dict[str, Host], guest: _Guest) -> None:
    left = taken.pop(guest.node, NO_HOST) - guest.host
    if left != NO_HOST:
        taken[guest.node] = left
