"""Why a pod has no cards yet. The extender's own cache and placement code answer."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Final

from msgspec.structs import replace

from gpuallot.dialects import is_resource, renamed_in
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.model.text import counted
from gpuallot.model.tickets import is_counted
from gpuallot.placement.hosts import refuse_node
from gpuallot.placement.quota import QueueAllowance
from gpuallot.placement.refusal import NODES_IN_FULL, Refusal
from gpuallot.scheduling.cache import Cache
from gpuallot.views.explanation import Explanation, Group, Obstacle
from gpuallot.views.filters import hosts_refusing, scarce_resources
from gpuallot.views.lineup import Lineup, hold_promised
from gpuallot.views.obstacles import obstacles, of_idle_scheduler
from gpuallot.views.outlook import outlook
from gpuallot.views.queues import MEND_QUEUE
from gpuallot.views.state import ClusterState, ledgers_of
from gpuallot.views.suggestions import alternatives
from gpuallot.views.times import age_text

_RUN_AGENT: Final = "Let the agent's DaemonSet run on the GPU nodes; see `gpuallot doctor`."
_AWAITS_TIMEOUTS: Final = (
    "Idle pods have room that it fits in. They are evicted for it if they stay idle for their "
    "timeouts; `gpuallot top --sort idle` lists them."
)


def waiting(
    base: Explanation, pod: Pod, demand: PodDemand, cache: Cache, lineup: Lineup
) -> Explanation:
    """Explain a pod that has no cards yet, by itself. `cache` is without it."""
    cluster = lineup.cluster
    if pod.spec.node_name:
        base = _noted(base, f"It was sent to {pod.spec.node_name} with no grant, and waits there.")
    elif node := pod.status.nominated_node_name:
        base = _noted(base, f"Pods of lower priority are being evicted from {node}, to make room.")
    found = list(obstacles(pod, base.said, cluster))
    if barred := cache.barred(pod):
        return blocked(base, [*found, Obstacle(barred, MEND_QUEUE)])
    if not cluster.sees_all:
        # A queue may have pods in other namespaces, and its own figures are given.
        for each in cache.allowed(pod):
            base = base if isinstance(each, QueueAllowance) else _noted(base, str(each))
        reason = "it has no cards yet, and you may not see what is free"
        return blocked(replace(base, reason=reason), found)
    if held := hold_promised(cache, lineup.jobs, cluster, pod.uid):
        where = ", ".join(held[:NODES_IN_FULL])
        if len(held) > NODES_IN_FULL:
            where += " and more"
        remark = f"Room on {where} counts as taken: it is held for pods that evicted others."
        base = _noted(base, remark)
    about = _on_nodes(base, pod, demand, cache, lineup)
    if about.outcome == "fits" and not found:
        found += filter(None, [of_idle_scheduler(pod, base.said, cluster)])
    if about.outcome == "fits" and found:
        about = _noted(about, "Cards are not what it lacks: a GPU node has room for it.")
    return blocked(about, found)


def blocked(about: Explanation, found: list[Obstacle]) -> Explanation:
    """Put obstacles at the head of an explanation.

    With these in the way, no other request would be placed either.
    """
    if not found:
        return about
    every = found + about.obstacles
    return replace(about, outcome="waits", reason=every[0].cause, obstacles=every, alternatives=[])


def _noted(about: Explanation, remark: str) -> Explanation:
    return replace(about, remarks=[*about.remarks, remark])


def _kept_among(nodes: Collection[str], pod: Pod, lineup: Lineup) -> Group | None:
    """Those that are left to empty for another job. A pod that is on its node is past that."""
    kept = lineup.kept
    shut = [] if pod.spec.node_name else sorted(lineup.shut_to(pod).intersection(nodes))
    holder = lineup.jobs.get(kept.job.key) if kept else None
    if not (shut and kept and holder):
        return None
    now = lineup.cluster.now
    reason = f"it is kept for {holder.title}, which has waited {age_text(now - holder.since)}"
    if kept.until > now:
        reason += f"; a pod with activeDeadlineSeconds up to {kept.until - now:.0f} may use it"
    return Group("kept for a large job", shut, reason)


def _on_nodes(
    base: Explanation, pod: Pod, demand: PodDemand, cache: Cache, lineup: Lineup
) -> Explanation:
    cluster = lineup.cluster
    names = [pod.spec.node_name] if pod.spec.node_name else sorted(cache.nodes())
    ledgers = ledgers_of(cache, names)
    if not ledgers:
        cause = f"its node, {names[0]}, has no GPUNode" if names else "the cluster has no GPU node"
        return blocked(base, [Obstacle(cause, _RUN_AGENT)])
    scarce = scarce_resources(base.said)
    plain = {name for name in scarce if not is_resource(name, renamed_in(pod))}
    refusals = hosts_refusing(pod, cluster, ledgers, plain)
    hosts = [name for name in ledgers if name not in refusals]
    decision = cache.decide(pod, demand, hosts)
    roomy = {offer.node for offer in decision.offers}
    # The Node's own count of cards matters only where it is lower than ours.
    counted_out = hosts_refusing(pod, cluster, roomy, list(filter(is_counted, scarce)))
    base = replace(base, causes=grouped(refusals | decision.refusals | counted_out))
    fitting = sorted(roomy - counted_out.keys())
    if kept := _kept_among(fitting, pod, lineup):
        base = replace(base, causes=[kept, *base.causes])
        fitting = sorted(set(fitting).difference(kept.nodes))
    if kept and not fitting:
        return replace(base, reason=f"the room that it fits in is {kept.cause}")
    for best in cache.rank(pod, demand, fitting).best():
        reason = f"{counted(len(fitting), 'node')} could take it now, at best {best}"
        return replace(base, outcome="fits", reason=reason)
    lasting = hosts_refusing(pod, cluster, ledgers, plain, emptied=True) | counted_out
    allowed = cache.allowed(pod)
    remark, found = outlook(demand, {n: each.node for n, each in ledgers.items()}, lasting, allowed)
    reason = f"no GPU node takes it now ({len(ledgers)} tried)"
    usable = {name: ledgers[name] for name in hosts if name not in counted_out}
    hopes = [_AWAITS_TIMEOUTS] if lineup.awaits_timeouts(pod) else []
    return replace(
        base,
        reason=f"{reason}; {found[0].cause}" if found else reason,
        obstacles=found,
        alternatives=alternatives(demand, usable, allowed),
        remarks=[*base.remarks, *_of_unserved(pod, cluster, ledgers), remark, *hopes],
    )


def _of_unserved(pod: Pod, cluster: ClusterState, served: Collection[str]) -> Iterator[str]:
    """A pod may select just the nodes that have GPUs and no agent."""
    selects = pod.spec.node_selector or pod.spec.affinity.node_affinity.required
    chosen = [node.name for node in cluster.nodes or () if selects and not refuse_node(pod, node)]
    if chosen and not pod.spec.node_name and not any(name in served for name in chosen):
        yield f"It selects {counted(len(chosen), 'node')} with no GPUNode, such as {chosen[0]}."


def grouped(refusals: Mapping[str, Refusal]) -> list[Group]:
    """Group nodes by their causes, the nearest first."""
    by_cause = defaultdict(list)
    for node in sorted(refusals, key=lambda node: (refusals[node].distance(), node)):
        by_cause[refusals[node].cause].append(node)
    return [Group(cause, nodes, str(refusals[nodes[0]])) for cause, nodes in by_cause.items()]
