"""Hold a plan against its members' spread constraints and host ports, before it costs an eviction.

The planner knows no spread constraint, and only the ports of GPU pods.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec.msgpack import encode
from msgspec.structs import replace

from gpuallot.model.node import Node
from gpuallot.model.pod import Affinity, Pod, SpreadConstraint, Toleration
from gpuallot.placement.hosts import refuse_node
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.planning.plan import Hindrance
from gpuallot.scheduling.planning.request import host_ports


def check_ports(members: Sequence[PodInfo], *, staying: Collection[Pod]) -> Hindrance | None:
    """Each member has its planned node. `staying` are all pods but the victims."""
    wanted = {info.pod.uid: host_ports(info.pod) for info in members}
    bound = [pod for pod in staying if pod.spec.node_name] if any(wanted.values()) else []
    taken = [(pod.spec.node_name, ports) for pod in bound if (ports := host_ports(pod))]
    shut = {
        ports: frozenset(node for node, others in taken if ports & others)
        for ports in set(wanted.values())
    }
    for info in members:
        if info.node in shut[wanted[info.pod.uid]]:
            why = f"a host port of pod {info.pod.name} is taken on {info.node}"
            return Hindrance(why, {uid: shut[ports] for uid, ports in wanted.items()})
    return None


def check_spread(
    members: Sequence[PodInfo], *, staying: Collection[Pod], nodes: Mapping[str, Node]
) -> Hindrance | None:
    """Keeps the members that would skew a domain out of it, so that the next plan is more even."""
    sharing: dict[bytes, tuple[SpreadConstraint, list[PodInfo]]] = {}
    for info in members:
        for rule in info.pod.spec.topology_spread_constraints:
            if rule.when_unsatisfiable == "DoNotSchedule":
                sharing.setdefault(encode(rule), (rule, []))[1].append(info)
    for rule, bound_by_it in sharing.values():
        if hindrance := _check_rule(rule, bound_by_it, members, staying=staying, nodes=nodes):
            return hindrance
    return None


def _check_rule(
    rule: SpreadConstraint,
    bound_by_it: Sequence[PodInfo],
    members: Sequence[PodInfo],
    *,
    staying: Collection[Pod],
    nodes: Mapping[str, Node],
) -> Hindrance | None:
    owner = bound_by_it[0].pod
    domains = _domains(rule, owner, nodes)
    placed = [(pod, pod.spec.node_name) for pod in staying if not pod.metadata.deletion_timestamp]
    placed += [(info.pod, info.node) for info in members]
    counts = Counter(dict.fromkeys(domains.values(), 0))
    counts.update(domains[n] for pod, n in placed if n in domains and _counts(rule, owner, pod))
    has_too_few = len(counts) < (rule.min_domains or 1)
    refused: dict[str, frozenset[str]] = {}
    for info in reversed(bound_by_it):
        most = rule.max_skew + (0 if has_too_few else min(counts.values()))
        domain = domains.get(info.node)
        if domain is not None and counts[domain] <= most:
            continue
        roomy = (node for node, value in domains.items() if counts[value] < most)
        refused[info.pod.uid] = frozenset(nodes.keys() - roomy)
        if domain is not None:
            # As if it had moved, so that no more members are turned away than must be.
            counts[domain] -= 1
            counts[min(counts, key=counts.__getitem__)] += 1
    if not refused:
        return None
    return Hindrance(f"its plan would not spread it evenly by {rule.topology_key}", refused)


def _domains(rule: SpreadConstraint, owner: Pod, nodes: Mapping[str, Node]) -> dict[str, str]:
    """The domain of each node that the rule counts."""
    spec = owner.spec
    if rule.node_taints_policy != "Honor":
        spec = replace(spec, tolerations=(Toleration(operator="Exists"),))
    if rule.node_affinity_policy == "Ignore":
        spec = replace(spec, node_selector={}, affinity=Affinity())
    asking = replace(owner, spec=spec)
    return {
        name: node.metadata.labels[rule.topology_key]
        for name, node in nodes.items()
        if rule.topology_key in node.metadata.labels and not refuse_node(asking, node)
    }


def _counts(rule: SpreadConstraint, owner: Pod, pod: Pod) -> bool:
    own, labels = owner.metadata.labels, pod.metadata.labels
    if pod.namespace != owner.namespace or rule.label_selector is None:
        return False
    is_alike = all(labels.get(key) == own[key] for key in rule.match_label_keys if key in own)
    return is_alike and rule.label_selector.selects(labels)
