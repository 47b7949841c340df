"""Move the shares off a node, so that an autoscaler can remove it."""

from collections.abc import Collection, Iterable
from typing import Final

from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.consolidation.moves import Move, Rehoming, Scope, Steps, largest_first
from gpuallot.scheduling.consolidation.rules import autoscalers_veto
from gpuallot.scheduling.holdings import PodInfo

_TRIED: Final = 32
_KARPENTERS: Final = "karpenter.sh/nodepool"
_SAFE_TO_EVICT: Final = "cluster-autoscaler.kubernetes.io/safe-to-evict"


def nodes_that_stay(cache: Cache, pods: Iterable[Pod], *, is_karpenters: bool) -> Steps[set[str]]:
    """The nodes that the autoscaler would keep even with no GPU pod. `pods` are all of them."""
    hosts = cache.hosting.nodes
    staying = {
        n for n, host in hosts.items() if is_karpenters and _KARPENTERS not in host.metadata.labels
    }
    for pod in pods:
        is_safe = is_karpenters or pod.metadata.annotations.get(_SAFE_TO_EVICT) == "true"
        if autoscalers_veto(pod) or not (is_safe or pod.controller or pod.belongs_to_its_node):
            staying.add(pod.spec.node_name)
        yield
    return staying


def empty_a_node(scope: Scope, *, staying: Collection[str]) -> Steps[list[Move]]:
    """The moves that empty the node with the fewest pods, or none. No node in `staying` goes.

    Pods go only to nodes that are in use, so each plan leaves one node fewer in use, and no later
    one can undo it.
    """
    in_use, candidates = [], []
    for name in scope.cache.nodes():
        node = scope.cache.node(name)
        pods = [i for i in node.pods.values() if not i.pod.belongs_to_its_node] if node else []
        if node and (node.claims or not all(map(_is_leaving, pods))):
            in_use.append(name)
            if name not in staying and not node.claims and _can_all_go(scope, pods):
                candidates.append(pods)
        yield
    for pods in sorted(candidates, key=_size)[:_TRIED]:
        rehoming, others = Rehoming(scope), [name for name in in_use if name != pods[0].node]
        for info in largest_first(pods):
            rehoming.lift(info)
            if not rehoming.place_among(info, others):
                break
            yield
        else:
            return rehoming.moves
        yield
    return []


def _is_leaving(info: PodInfo) -> bool:
    return bool(info.pod.metadata.deletion_timestamp)


def _can_all_go(scope: Scope, pods: list[PodInfo]) -> bool:
    """An autoscaler moves whole-card pods by itself, so only a node with a share needs us."""
    if len(pods) > scope.most_moves or any(scope.why_stays(info.pod) for info in pods):
        return False
    return any(info.holding and not info.holding.total().whole for info in pods)


def _size(pods: list[PodInfo]) -> tuple[int, int]:
    return len(pods), sum(info.holding.total().memory_mib for info in pods if info.holding)
