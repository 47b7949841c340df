"""Small clusters of running pods that consolidation may move."""

from math import inf

import msgspec
from msgspec.structs import replace

from builders import GRANT, uuid
from gpuallot.model import names
from gpuallot.model.objects import OwnerReference
from gpuallot.model.pod import PodStatus
from gpuallot.placement.cards import avoiding
from gpuallot.scheduling.consolidation.for_cards import free_cards
from gpuallot.scheduling.consolidation.for_jobs import make_room
from gpuallot.scheduling.consolidation.for_nodes import empty_a_node
from gpuallot.scheduling.consolidation.moves import Scope, finish
from gpuallot.scheduling.consolidation.rules import Rules
from planning import Cluster, member

OPTED_IN = {names.MOVABLE: "true"}


def replica(name, limits, *, owner="ReplicaSet", of=None, notes=OPTED_IN, **spec):
    """An unbound pod. `of` names its controller, which is otherwise its own."""
    made = member(name, limits, annotations=dict(notes), **spec)
    owners = (OwnerReference(owner, of or f"of-{name}", controller=True),) if owner else ()
    return replace(made, metadata=replace(made.metadata, owner_references=owners))


def bound(pod, offer):
    notes = pod.metadata.annotations | {GRANT: msgspec.json.encode(offer.placement.grant).decode()}
    return replace(
        pod,
        spec=replace(pod.spec, node_name=offer.node),
        status=PodStatus("Running"),
        metadata=replace(pod.metadata, annotations=notes),
    )


def card_of(info):
    (card,) = info.holding.charges
    return info.node, int(card[-12:])


class Scattered(Cluster):
    def __init__(self):
        super().__init__()
        self.pods = {}

    def put(self, node, card, limits, name=None, **fields):
        """Run a pod on that card, or with None on any. Returns None if it has no room."""
        pod = replica(name or f"p{len(self.pods)}", limits, **fields)
        others = () if card is None else tuple(uuid(n) for n in range(16) if n != card)
        offer = self.cache.fit(pod, avoiding(self.cache.read(pod).demand, others), node)
        if offer is None:
            return None
        self.pods[pod.uid] = pod = bound(pod, offer)
        self.cache.on_pod(None, pod)
        self.jobs.on_pod(None, pod)
        return pod

    def scope(self, *, on_demand=False, bound_by=inf, resting=(), most_moves=100, **fields):
        rules = Rules(
            cache=self.cache,
            disruptions=self.preemption,
            on_demand=on_demand,
            bound_by=bound_by,
            resting=resting,
        )
        return Scope(
            cache=self.cache, planner=self.planner, rules=rules, most_moves=most_moves, **fields
        )

    def freed(self, **scope):
        return finish(free_cards(self.scope(on_demand=True, **scope)))

    def room_for(self, job, **scope):
        return finish(make_room(self.scope(**scope), job))

    def emptied(self, staying=(), **scope):
        return finish(empty_a_node(self.scope(**scope), staying=staying))

    def carry_out(self, moves):
        for move in moves:
            old = self.pods[move.old.pod.uid]
            self.pods[old.uid] = bound(old, move.offer)
            self.cache.on_pod(old, self.pods[old.uid])
