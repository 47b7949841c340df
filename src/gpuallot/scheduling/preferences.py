"""Whether kube-scheduler's own scores could favour another node than the one that we rank first.

For most pods they can't. Such a pod is then offered that node alone, which spares the scheduler
scoring thousands of others to the same end. A pod that only prefers some labels of nodes is offered
our best node for each value of those.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from sys import intern
from typing import Final, TypeAlias

import msgspec

from gpuallot.model.node import Node
from gpuallot.model.objects import LabelSelector
from gpuallot.model.pod import Pod

_Label: TypeAlias = tuple[str, str]

_REMEMBERED_KEYS: Final = 16


class Preferences:
    """The taints and pod affinities by which kube-scheduler scores nodes."""

    def __init__(self) -> None:
        # Those by which pods draw other pods to them, or keep them away. A cluster may have one
        # for each workload, so they are filed under a label that they need.
        self._selectors: dict[_Label | None, dict[bytes, LabelSelector]] = {}
        self._uses: Counter[bytes] = Counter()
        self._shunned: set[str] = set()
        self._nodes: dict[str, Node] = {}
        # For the label keys that some pod prefers by: a text that nodes share if they score alike.
        self._looks: dict[frozenset[str], dict[str, str]] = {}

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for selector in _scored_selectors(new) if new else ():
            key = msgspec.msgpack.encode(selector)
            self._uses[key] += 1
            self._selectors.setdefault(_needed(selector), {})[key] = selector
        for selector in _scored_selectors(old) if old else ():
            key, label = msgspec.msgpack.encode(selector), _needed(selector)
            self._uses[key] -= 1
            if not self._uses[key]:
                del self._uses[key], self._selectors[label][key]
                if not self._selectors[label]:
                    del self._selectors[label]

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old:
            self._shunned.discard(old.name)
            self._nodes.pop(old.name, None)
            for looks in self._looks.values():
                looks.pop(old.name, None)
        if new:
            self._nodes[new.name] = new
            for keys, looks in self._looks.items():
                looks[new.name] = _look(new, keys)
        if new and any(taint.effect == "PreferNoSchedule" for taint in new.spec.taints):
            self._shunned.add(new.name)

    def shuns(self, node: str) -> bool:
        """Whether a taint lowers the node's score. Tolerations are not looked at."""
        return node in self._shunned

    def sway(self, pod: Pod) -> bool:
        """Whether its affinities, or other pods', score nodes. Namespaces are not looked at."""
        return bool(pod.spec.affinity.node_affinity.preferred) or self._sway_by_pods(pod)

    def contenders(self, pod: Pod, ranked: Sequence[str]) -> list[str] | None:
        """Of the nodes that the scheduler scores alike, only our first can win.

        None where we can't tell which those are.
        """
        terms = [each.preference for each in pod.spec.affinity.node_affinity.preferred]
        if not terms or any(term.match_fields for term in terms) or self._sway_by_pods(pod):
            return None
        keys = frozenset(each.key for term in terms for each in term.match_expressions)
        if keys not in self._looks:
            if len(self._looks) >= _REMEMBERED_KEYS:
                self._looks.clear()
            self._looks[keys] = {name: _look(node, keys) for name, node in self._nodes.items()}
        last_first = ranked[::-1]
        firsts = dict(zip(map(self._looks[keys].get, last_first), last_first, strict=True))
        # Our watch may be behind the scheduler's.
        return None if None in firsts else list(firsts.values())

    def _sway_by_pods(self, pod: Pod) -> bool:
        spec, affinity, labels = pod.spec, pod.spec.affinity, pod.metadata.labels
        return bool(
            affinity.pod_affinity.preferred
            or affinity.pod_anti_affinity.preferred
            or any(
                c.when_unsatisfiable == "ScheduleAnyway" for c in spec.topology_spread_constraints
            )
            or any(
                selector.selects(labels)
                for label in (None, *labels.items())
                for selector in self._selectors.get(label, {}).values()
            )
        )


def _look(node: Node, keys: frozenset[str]) -> str:
    values = [node.metadata.labels.get(key) for key in sorted(keys)]
    taints = [taint for taint in node.spec.taints if taint.effect == "PreferNoSchedule"]
    return intern(repr((values, taints)))


def _needed(selector: LabelSelector) -> _Label | None:
    terms = selector.match_expressions
    single = ((t.key, t.values[0]) for t in terms if t.operator == "In" and len(t.values) == 1)
    return min((*selector.match_labels.items(), *single), default=None)


def _scored_selectors(pod: Pod) -> Iterator[LabelSelector]:
    """A required affinity also scores in favour of the pods that it selects."""
    towards, away = pod.spec.affinity.pod_affinity, pod.spec.affinity.pod_anti_affinity
    preferred = (each.pod_affinity_term for each in (*towards.preferred, *away.preferred))
    return (term.label_selector for term in (*towards.required, *preferred) if term.label_selector)
