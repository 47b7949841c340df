"""Place an imagined cluster's pods one after another."""

import re
from collections import defaultdict
from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuallot.dialects import RESOURCES, BadDemandError, demand_or_none, is_resource, read_demand
from gpuallot.dialects.routing import stays
from gpuallot.dialects.terms import with_terms
from gpuallot.model.config import Config
from gpuallot.model.grant import Grant
from gpuallot.model.ledger import Holding, Ledger
from gpuallot.model.pod import Pod
from gpuallot.model.text import closest, quoted
from gpuallot.placement.hosts import host_requests, host_room, refuse_node, refuse_room
from gpuallot.placement.nodes import Memo, decide
from gpuallot.placement.quota import Account, allowances, charged
from gpuallot.placement.refusal import Refusal, summarise
from gpuallot.plan.inputs import Cluster

_GPU_RESOURCE: Final = re.compile(r"gpu|cuda|^nvidia\.com/", re.IGNORECASE)


class Outcome(Struct, frozen=True):
    name: str
    namespace: str
    outcome: Literal["placed", "waits", "refused"]
    node: str | None = None
    grant: Grant | None = None
    reason: str | None = None


def plan(cluster: Cluster, config: Config) -> list[Outcome]:
    """One outcome for each pod that is neither a resident nor finished, in order."""
    planner = _Planner(cluster, config)
    arrivals = []
    for index, pod in enumerate(cluster.pods):
        target = cluster.meant_for.get(index)
        if pod.finished or (target in cluster.nodes and refuse_node(pod, cluster.nodes[target])):
            continue
        holding = Holding.of_pod(pod)
        running_without_gpus = pod.status.phase == "Running" and not demand_or_none(pod)
        if pod.spec.node_name and (holding or running_without_gpus):
            planner.settle(pod, pod.spec.node_name, holding)
        else:
            arrivals.append((pod, target or pod.spec.node_name))
    return [planner.place(pod, target) for pod, target in arrivals]


class _Planner:
    def __init__(self, cluster: Cluster, config: Config) -> None:
        self._cluster = cluster
        self._config = config
        self._memo = Memo()
        self._names = cluster.node_names()
        self._room = {name: host_room(node) for name, node in cluster.nodes.items()}
        self._accounts: defaultdict[str, list[Account]] = defaultdict(list)
        for quota in cluster.quotas:
            self._accounts[quota.metadata.namespace].append(Account(quota))
        self._advertised = {name for n in cluster.nodes.values() for name in n.status.allocatable}
        self._ledgers = {
            name: Ledger(
                replace(n.spec, shares_per_card=n.spec.shares_per_card or config.shares_per_card)
            )
            for name, n in cluster.gpu_nodes.items()
        }

    def settle(self, pod: Pod, node: str, holding: Holding | None) -> None:
        if room := self._room.get(node):
            requests = host_requests(pod)
            for name in room:
                room[name] -= requests[name]
        if holding:
            self._accounts[pod.namespace] = charged(self._accounts[pod.namespace], [(pod, holding)])
            if node in self._ledgers:
                self._ledgers[node] = self._ledgers[node].plus(holding)

    def place(self, pod: Pod, target: str) -> Outcome:
        waits = Outcome(pod.name, pod.namespace, "waits")
        peers, named = self._config.peers, self._cluster.nodes.get(target)
        if stays(pod, peers, named.metadata.labels if named else None) and demand_or_none(pod):
            return replace(waits, reason="peers.keepNodes leaves it to the old manager")
        try:
            demand = read_demand(with_terms(pod, peers), self._config.policy)
        except BadDemandError as error:
            return replace(waits, outcome="refused", reason=str(error))
        if target and target not in self._names:
            return replace(waits, reason=f"its nodeName, {quoted(target)}, is not among the nodes")
        if unserved := self._unserved(pod):
            return replace(waits, reason=unserved)
        hosts, refusals = self._hosts(pod, [target] if target else self._names)
        if demand is None and hosts:
            # As the stock scheduler does, prefer the node with the most CPU to spare.
            node = max(hosts, key=lambda name: self._room.get(name, {}).get("cpu", 0))
            self.settle(pod, node, None)
            return replace(waits, outcome="placed", node=node)
        if demand is not None:
            allowed = allowances(pod, self._accounts[pod.namespace])
            ledgers = {name: self._ledgers.get(name) for name in hosts}
            decision = decide(demand, ledgers, allowed, self._memo)
            for best in decision.offers[:1]:
                self.settle(pod, best.node, best.placement.holding)
                return replace(waits, outcome="placed", node=best.node, grant=best.placement.grant)
            refusals |= decision.refusals
        return replace(waits, reason=summarise(refusals))

    def _unserved(self, pod: Pod) -> str | None:
        """A GPU resource that is neither ours nor on any Node leaves a pod Pending for good."""
        for _, _, container in pod.containers():
            for name, amount in container.resources.spelled.items():
                known = is_resource(name) or name in self._advertised
                if _GPU_RESOURCE.search(name) and not known and str(amount) != "0":
                    meant = closest(name, RESOURCES, cutoff=0.9)
                    hint = f"; did you mean {meant}?" if meant else ""
                    return f"no node offers the resource {quoted(name)}{hint}"
        return None

    def _hosts(self, pod: Pod, names: list[str]) -> tuple[list[str], dict[str, Refusal]]:
        requests = host_requests(pod)
        refusals = {
            name: refusal
            for name in names
            if (node := self._cluster.nodes.get(name))
            and (refusal := refuse_node(pod, node) or refuse_room(requests, self._room[name]))
        }
        return [name for name in names if name not in refusals], refusals
