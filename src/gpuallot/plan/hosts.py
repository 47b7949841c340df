"""The stock scheduler's filters, which a plan has to run itself, for all nodes at once."""

from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from functools import cache, lru_cache
from typing import Final, NamedTuple

import msgspec
import numpy as np

from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted
from gpuallot.placement.fleet import FITS, RANK, Flags, Floats, Ints
from gpuallot.placement.hosts import host_requests, host_room, refuse_node, refuse_room
from gpuallot.placement.ranking import count_causes
from gpuallot.placement.refusal import NODES_IN_FULL, Cause, Refusal, Unavailable, summarise
from gpuallot.plan.cluster import Cluster
from gpuallot.plan.labels import Labelled, selected_by
from gpuallot.plan.replicas import Replicas

_REMEMBERED_SELECTORS: Final = 256
_UNTRIED: Final = -1


class Filtered(NamedTuple):
    """What the filters say of one pod. Nodes are known by their positions in `Hosts.names`."""

    # With the tolerations that admission gives it.
    pod: Pod
    nodes: Ints
    # For each of those, the rank of the cause that rules it out, or FITS.
    causes: Ints
    passed: Ints


class Hosts:
    """Selectors, taints, and what each node has left of CPU, RAM, pod slots and replicas.

    Sums are exact. A copy of them in floats lets one comparison cover every node.
    """

    def __init__(self, cluster: Cluster, replicas: Replicas) -> None:
        self.names = cluster.node_names()
        self.positions = {name: position for position, name in enumerate(self.names)}
        self._names = np.array(self.names, object)
        self._cluster = cluster
        self._replicas = replicas
        self._room = {name: host_room(node) for name, node in cluster.nodes.items()}
        self._replicas_left = {name: replicas.offered(name) for name in self.names}
        self.advertised = {name for n in cluster.nodes.values() for name in n.status.allocatable}
        self.advertised.update(*self._replicas_left.values())
        without_node = cluster.gpu_nodes.keys() - cluster.nodes.keys()
        self._labelled = {name: Labelled(cluster.gpu_nodes[name]) for name in without_node}
        # By resource. A figure that a Node doesn't state is no limit.
        self._free: dict[str, Floats] = {
            resource: np.full(len(self.names), np.inf) for resource in ("cpu", "memory", "pods")
        }
        for name in self.names:
            self._copy_sums(name)
        # By the pod's selectors and tolerations: each node's cause, filled in as it is asked for.
        self._selected = lru_cache(_REMEMBERED_SELECTORS)(
            lambda _selectors: np.full(len(self.names), _UNTRIED)
        )
        self._unsettled = cache(self._find_unsettled)

    def named(self, nodes: Ints) -> list[str]:
        names: list[str] = self._names.take(nodes).tolist()
        return names

    def filter(self, pod: Pod, only: str = "") -> Filtered:
        """Try the pod on every node, or on the one that `only` names."""
        nodes = np.array([self.positions[only]]) if only else np.arange(len(self.names))
        short = np.zeros(len(nodes), bool)
        for resource, amount in (host_requests(pod) | self._replicas.asked(pod)).items():
            if amount:
                short |= self._free_of(resource).take(nodes) < float(amount)
        causes = self._by_selectors(pod, nodes)
        causes[short & (causes == FITS)] = RANK[Cause.HOST]
        self._remark_on_selectors(pod, nodes)
        return Filtered(pod, nodes, causes, passed=nodes[causes == FITS])

    def unseen(self, pod: Pod) -> frozenset[str]:
        """Of the nodes for which no Node is given, those that the pod's selectors rule out."""
        if not (self._labelled and selected_by(pod)):
            return frozenset()
        nodes = np.array([self.positions[name] for name in self._labelled])
        return frozenset(self.named(nodes[self._by_selectors(pod, nodes) != FITS]))

    def why_none(
        self,
        filtered: Filtered,
        refusals: Mapping[str, Refusal] | None = None,
        further: Counter[Cause] | None = None,
    ) -> str:
        """One sentence for a pod that no node takes.

        `refusals` and `further` are about the nodes that passed the filters, as in `summarise`.
        """
        pod, worded = filtered.pod, dict(refusals or {})
        ruled_out = np.flatnonzero(filtered.causes != FITS)
        ruled_out = ruled_out[filtered.causes[ruled_out].argsort(kind="stable")]
        for name in self.named(filtered.nodes[ruled_out[:NODES_IN_FULL]]):
            worded[name] = (
                self.refusal_by_selectors(pod, name)
                or refuse_room(host_requests(pod), self._room.get(name, {}))
                or self._refusal_by_replicas(pod, name)
            )
        rest = count_causes(filtered.causes[ruled_out[NODES_IN_FULL:]])
        return summarise(worded, rest + Counter(further))

    def refusal_by_selectors(self, pod: Pod, name: str) -> Refusal | None:
        """Why the pod's selectors or the node's taints rule the node out."""
        if node := self._cluster.nodes.get(name):
            return refuse_node(pod, node)
        return self._labelled[name].refuse(pod)

    def with_most_cpu(self, nodes: Ints) -> str:
        """The stock scheduler's choice. A node that states no CPU counts as having none."""
        spare = np.nan_to_num(self._free["cpu"].take(nodes), posinf=0)
        return self.names[int(nodes[spare.argmax()])]

    def add(self, pod: Pod, name: str) -> None:
        """Count a pod on a node, which need not be among those given."""
        if name in self.positions:
            self._replicas_left[name] -= self._replicas.asked(pod)
            self._change_room(pod, name, sign=-1)

    def remove(self, pod: Pod, name: str) -> None:
        if name in self.positions:
            self._replicas_left[name] += self._replicas.asked(pod)
            self._change_room(pod, name, sign=1)

    def _refusal_by_replicas(self, pod: Pod, name: str) -> Refusal:
        """Of a node that has too few."""
        asked, left = self._replicas.asked(pod), self._replicas_left[name]
        resource = next(each for each in asked if left[each] < asked[each])
        return Unavailable(Cause.HOST, f"it has {left[resource]} of {resource} left")

    def _change_room(self, pod: Pod, name: str, *, sign: int) -> None:
        if room := self._room.get(name):
            requests = host_requests(pod)
            for resource in room:
                room[resource] += sign * requests[resource]
        self._copy_sums(name)

    def _copy_sums(self, name: str) -> None:
        position, replicas = self.positions[name], self._replicas_left[name]
        room: Mapping[str, Fraction] = self._room.get(name, {})
        for resource, free in self._free.items():
            if resource in room:
                free[position] = room[resource]
            elif self._replicas.is_counted(resource):
                free[position] = replicas[resource]

    def _free_of(self, resource: str) -> Floats:
        if resource not in self._free:
            left = [self._replicas_left[name][resource] for name in self.names]
            self._free[resource] = np.array(left, float)
        return self._free[resource]

    def _by_selectors(self, pod: Pod, nodes: Ints) -> Ints:
        spec = pod.spec
        required = spec.affinity.node_affinity.required
        selectors = bool(spec.node_name), spec.node_selector, required, spec.tolerations
        causes: Ints = self._selected(msgspec.json.encode(selectors))
        for position in nodes[causes.take(nodes) == _UNTRIED].tolist():
            refusal = self.refusal_by_selectors(pod, self.names[position])
            causes[position] = RANK[refusal.cause] if refusal else FITS
        return causes.take(nodes)

    def _remark_on_selectors(self, pod: Pod, nodes: Ints) -> None:
        for label in selected_by(pod):
            if self._unsettled(label).take(nodes).any():
                self._cluster.remarks.add(
                    f"its selector on the label {quoted(label)} is taken to match wherever no "
                    "Node is given",
                    pod.full_name,
                )

    def _find_unsettled(self, label: str) -> Flags:
        """The nodes of which the files don't tell whether they have the label."""
        unsettled = np.zeros(len(self.names), bool)
        for name, labelled in self._labelled.items():
            unsettled[self.positions[name]] = not labelled.settles(label)
        return unsettled
