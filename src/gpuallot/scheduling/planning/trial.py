"""Put a job's members on nodes one by one, exactly, in a snapshot of their own."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gpuallot.model.cards import Decider
from gpuallot.model.demand import PodDemand, Policy
from gpuallot.placement.cards import avoiding
from gpuallot.placement.domains import HOSTNAME
from gpuallot.placement.fitting import kind_of
from gpuallot.placement.nodes import Offer
from gpuallot.placement.refusal import Cause, Refusal, Unavailable
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.planning.channels import Channels
from gpuallot.scheduling.planning.request import (
    Request,
    Shape,
    anti_terms,
    extra_of,
    host_ports,
    shun_each_other,
)
from gpuallot.scheduling.planning.sites import Sites
from gpuallot.scheduling.snapshot import View


class Setting(NamedTuple):
    """What every trial in one cluster shares."""

    # The cache below all views, which alone knows the pods that have no GPU.
    cache: Cache
    sites: Sites
    channels: Channels


class Slot(NamedTuple):
    """Room for any one member of a shape. Both are given by position."""

    shape: int
    node: int
    offer: Offer | None


class Trial:
    """A placement in the making. It never overbooks cards, CPU, RAM or quota."""

    def __init__(self, view: View, setting: Setting, request: Request) -> None:
        self.view = view.snapshot()
        self.slots: list[Slot] = []
        # How often it has tried a node, which is the measure of its effort.
        self.tries = 0
        self._below = view
        self._cache, self._sites, self._channels = setting
        self._request = request
        # For each shape, its nodes.
        self._nodes: list[list[int]] = [[] for _ in request.shapes]

    def count(self, shape: int) -> int:
        return len(self._nodes[shape])

    def put(self, shape: int, node: int) -> Refusal | None:
        """Add one member on the node's best cards, or say why not."""
        found = self.offer(shape, node)
        if isinstance(found, Refusal):
            return found
        self.take(Slot(shape, node, found))
        return None

    def offer(self, shape: int, node: int) -> Offer | Refusal | None:
        """The node's cards for one more member. None is room for a member that wants no cards."""
        self.tries += 1
        wanted, name = self._request.shapes[shape], self._sites.names[node]
        if refusal := self._refuse_room(wanted, name) or self._refuse_company(shape, node):
            return refusal
        if wanted.demand is None:
            return None
        if len(self._request.job.waiting) == 1 and not self.view.changed_nodes:
            # The very cards that the filter gives a single pod, which weigh the pods to come.
            return self._below.placer().offer(wanted.demand, name, self._below.allowed(wanted.pod))
        return self._cards(wanted, wanted.demand, name)

    def offers(self, shape: int, node: int) -> Iterator[Offer | None]:
        """The best cards, and then others that may leave room for a different member."""
        best, wanted = self.offer(shape, node), self._request.shapes[shape]
        if isinstance(best, Refusal):
            return
        yield best
        if best is None or wanted.demand is None:
            return
        seen = [best.placement.holding]
        for demand in self._variants(wanted.demand, best.node):
            self.tries += 1
            other = self._cards(wanted, demand, best.node)
            if isinstance(other, Offer) and other.placement.holding not in seen:
                seen.append(other.placement.holding)
                yield other

    def take(self, slot: Slot) -> None:
        member = self._request.shapes[slot.shape].members[self.count(slot.shape)]
        self.view.add(settled(member, self._sites.names[slot.node], slot.offer))
        self._nodes[slot.shape].append(slot.node)
        self.slots.append(slot)

    def undo(self, kept: int) -> None:
        """Take back all but the first slots."""
        while len(self.slots) > kept:
            shape = self.slots.pop().shape
            self._nodes[shape].pop()
            self.view.remove(self._request.shapes[shape].members[self.count(shape)].pod.uid)

    def _cards(self, wanted: Shape, demand: PodDemand, node: str) -> Offer | Refusal:
        decision = self.view.try_out(demand, [node], self.view.allowed(wanted.pod))
        return decision.offers[0] if decision.offers else decision.refusals[node]

    def _variants(self, demand: PodDemand, node: str) -> Iterator[PodDemand]:
        """The demand, steered off each kind and state of card in turn, and onto it."""
        ledger = self.view.ledger(node)
        if ledger is None or ledger.node.on_demand or ledger.node.decider is Decider.KUBELET:
            return
        yield replace(demand, card_policy=Policy.SPREAD)
        alike: dict[object, list[str]] = {}
        for card in ledger.node.cards:
            key = kind_of(card), ledger.use_of(card), card.foreign_mib
            alike.setdefault(key, []).append(card.uuid)
        every = [card.uuid for card in ledger.node.cards]
        for uuids in alike.values() if len(alike) > 1 else ():
            yield avoiding(demand, tuple(uuid for uuid in every if uuid not in uuids))
            yield avoiding(demand, tuple(uuids))

    def _refuse_room(self, wanted: Shape, node: str) -> Refusal | None:
        asks, room = wanted.host, self.view.room(node)
        if asks.cpu_milli > max(room.cpu_milli, 0) or asks.ram_mib > max(room.ram_mib, 0):
            return Refusal(Cause.HOST)
        tenants = self.view.tenants_on(node)
        pods = self._cache.hosting.pods[node] + len(tenants) - len(self._cache.tenants_on(node))
        if pods >= self._sites.offered(node, "pods"):
            return Unavailable(Cause.HOST, "the node has as many pods as it takes")
        for resource, asked in wanted.extras.items():
            taken = sum(extra_of(tenant.pod, resource) for tenant in tenants)
            if taken + asked > self._sites.offered(node, resource):
                return Unavailable(Cause.RESOURCE, f"too little of {resource} is free")
        return None

    def _refuse_company(self, shape: int, node: int) -> Refusal | None:
        """By the pods that are on the node or near it."""
        request, sites, name = self._request, self._sites, self._sites.names[node]
        wanted, tenants = request.shapes[shape], self.view.tenants_on(name)
        rivals = tenants if anti_terms(wanted.pod) else (t for t in tenants if anti_terms(t.pod))
        wider = (each for each in request.shuns[shape] if each.label != HOSTNAME)
        if any(shun_each_other(wanted.pod, rival.pod) for rival in rivals) or any(
            self._is_near(node, label, shapes, ()) for label, shapes, _ in wider
        ):
            return Unavailable(Cause.SELECTOR, "pod anti-affinity rules the node out")
        if wanted.ports and any(wanted.ports & host_ports(each.pod) for each in tenants):
            return Unavailable(Cause.RESOURCE, "another pod has one of its host ports")
        if not all(self._is_near(node, *each) for each in request.seeks[shape]):
            return Unavailable(Cause.SELECTOR, "the node isn't near the pods of its affinity")
        channel = wanted.channel
        if channel and self._channels.serves_another(channel, sites.hosts.get(name), tenants):
            return Unavailable(Cause.RESOURCE, "the node serves another ComputeDomain")
        return None

    def _is_near(
        self, node: int, label: str, shapes: Collection[int], bound: Collection[str]
    ) -> bool:
        """Whether the node's domain has a member of these shapes, or one of these nodes."""
        level, positions = self._sites.domains.level(label), self._sites.positions
        others = [positions[name] for name in bound if name in positions]
        others += (at for shape in shapes for at in self._nodes[shape])
        return bool(level.labelled[node] and level.ids[node] in level.ids[others])


def settled(member: PodInfo, node: str, offer: Offer | None) -> PodInfo:
    """The member as it counts once it has that node and those cards."""
    return PodInfo(member.pod, node, offer.placement.holding if offer else None, member.host)


def renamed(offer: Offer, member: PodInfo) -> Offer:
    """The offer for another member of the shape, whose own claims have other names."""
    grant, names = offer.placement.grant, member.demand.containers if member.demand else {}
    if grant.containers.keys() == names.keys():
        return offer
    grant = replace(grant, containers=dict(zip(names, grant.containers.values(), strict=True)))
    return replace(offer, placement=replace(offer.placement, grant=grant))
