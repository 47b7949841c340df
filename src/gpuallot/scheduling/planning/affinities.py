"""Hold a plan against its members' affinities to other pods, before it costs an eviction.

The planner knows only those among the members, and to the GPU pods on the same node.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.msgpack import encode

from gpuallot.model.node import Node
from gpuallot.model.pod import Pod, PodAffinityTerm
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.planning.plan import Hindrance
from gpuallot.scheduling.planning.request import anti_terms, selects


def check_affinities(
    members: Sequence[PodInfo], *, staying: Collection[Pod], nodes: Mapping[str, Node]
) -> Hindrance | None:
    """Each member has its planned node. `staying` are all pods but the victims."""
    # By a term and whether it attracts. The members of a gang are in one namespace.
    known: dict[tuple[bytes, bool], frozenset[str]] = {}

    def shut_by(term: PodAffinityTerm, owner: Pod, *, attracts: bool) -> frozenset[str]:
        key = encode(term), attracts
        if key not in known:
            near = _near((pod for pod in staying if selects(term, owner, pod)), term, nodes)
            if not attracts:
                known[key] = near
            elif any(selects(term, owner, info.pod) for info in members):
                known[key] = frozenset()
            else:
                known[key] = frozenset(nodes.keys() - near)
        return known[key]

    refused = {}
    for pod in (info.pod for info in members):
        sought = (shut_by(t, pod, attracts=True) for t in pod.spec.affinity.pod_affinity.required)
        shunned = (shut_by(term, pod, attracts=False) for term in anti_terms(pod))
        refused[pod.uid] = frozenset[str]().union(*sought, *shunned)
    for info in members:
        if info.node in (shut := refused[info.pod.uid]):
            is_all = len(shut) == len(nodes)
            where = "every node" if is_all else info.node
            why = f"the affinity of pod {info.pod.name} to other pods rules out {where}"
            return Hindrance(why, {} if is_all else refused)
    return None


def _near(pods: Iterable[Pod], term: PodAffinityTerm, nodes: Mapping[str, Node]) -> frozenset[str]:
    """The nodes that are in one of the term's domains with any of these pods."""
    domains = {name: node.metadata.labels.get(term.topology_key) for name, node in nodes.items()}
    taken = {domains.get(pod.spec.node_name) for pod in pods} - {None}
    return frozenset(name for name, domain in domains.items() if domain in taken)
