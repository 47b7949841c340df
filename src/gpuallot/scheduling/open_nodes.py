"""The nodes that a pod's selectors and tolerations leave it, before any scheduler has seen it."""

from typing import Final

import msgspec

from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import refuse_node

_REMEMBERED: Final = 256


class OpenNodes:
    """Keeps one answer for all pods that select alike, and mends it as nodes change."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        # By what the pods select: one of them, and their nodes. The least recently asked is first.
        self._answers: dict[bytes, tuple[Pod, frozenset[str]]] = {}

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if new:
            self._nodes[new.name] = new
            self._mend(new.name)
        elif old:
            self._nodes.pop(old.name, None)
            self._mend(old.name)

    def _mend(self, name: str) -> None:
        node = self._nodes.get(name)
        for key, (pod, nodes) in self._answers.items():
            is_open = node is not None and not refuse_node(pod, node)
            if is_open != (name in nodes):
                self._answers[key] = pod, nodes ^ {name}

    def of(self, pod: Pod) -> frozenset[str]:
        spec = pod.spec
        selects = spec.node_selector, spec.affinity.node_affinity.required, spec.tolerations
        key = msgspec.msgpack.encode(selects)
        answer = self._answers.pop(key, None)
        if answer is None:
            nodes = (name for name, node in self._nodes.items() if not refuse_node(pod, node))
            answer = pod, frozenset(nodes)
        self._answers[key] = answer
        if len(self._answers) > _REMEMBERED:
            del self._answers[next(iter(self._answers))]
        return answer[1]
