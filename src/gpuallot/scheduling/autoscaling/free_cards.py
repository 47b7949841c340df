"""What other programs take to be free on a node, and the label that sets them right.

A Node counts a card that holds shares as a free `nvidia.com/gpu`. Its count has to stay: the
kubelet fails a pod that exceeds it, Cluster Autoscaler takes a GPU node with none for broken, and
it copies a node's count to the nodes that it imagines. So a GPU pod of the node carries the true
figure as a label, and pods that others place keep away from that label by an anti-affinity.
"""

from collections import Counter
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import Final

from gpuallot.model import names
from gpuallot.model.autoscaling import AS_COUNTED, FREE_CARDS_LABEL
from gpuallot.model.ledger import Ledger
from gpuallot.model.pod import Pod, Resources
from gpuallot.model.quantity import parse_quantity
from gpuallot.model.tickets import is_counted
from gpuallot.scheduling.cache import Cache

# A scheduler tries again the moment that a pod goes, so the label must outlast any one pod.
_BEARERS: Final = 2


def counted_cards(pod: Pod) -> Counter[str]:
    """The cards that the pod asks for under names of which Nodes have a count."""

    def amount(resources: Resources, name: str) -> Fraction:
        return parse_quantity(resources.spelled.get(name, 0))

    asked = Counter[str]()
    for name in pod.resources_asked():
        if is_counted(name) and name != names.TICKET:
            with suppress(ValueError):
                asked[name] = int(pod.peak(partial(amount, name=name)))
    return asked


def seemingly_free(cache: Cache, node: str) -> Counter[str]:
    """The cards that a scheduler or an autoscaler takes to be free there."""
    host, free = cache.host(node), Counter[str]()
    for name, amount in host.status.allocatable.items() if host else ():
        if is_counted(name) and name != names.TICKET:
            with suppress(ValueError):
                free[name] = int(parse_quantity(amount))
    for info in cache.tenants_on(node):
        free -= counted_cards(info.pod)
    return +free


def label_bearers(cache: Cache, node: str) -> list[Pod]:
    """The pods that can carry the node's label, those on their way out last.

    A DaemonSet's can't, since autoscalers copy those to the nodes that they imagine.
    """
    pods = (info.pod for info in cache.tenants_on(node) if info.pod.spec.node_name)
    own = (pod for pod in pods if not pod.belongs_to_its_node)
    return sorted(own, key=lambda pod: bool(pod.metadata.deletion_timestamp))


class FreeCardLabels:
    """Knows which pods have the label, and which have to be given it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # By node, and then by UID.
        self._labelled: dict[str, dict[str, Pod]] = {}
        # Each node's label, which is good while its ledger and Node are the same objects.
        self._values: dict[str, tuple[Ledger, object, str | None]] = {}

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and FREE_CARDS_LABEL in old.metadata.labels:
            pods = self._labelled.get(old.spec.node_name, {})
            pods.pop(old.uid, None)
            if not pods:
                self._labelled.pop(old.spec.node_name, None)
        if new and new.spec.node_name and FREE_CARDS_LABEL in new.metadata.labels:
            self._labelled.setdefault(new.spec.node_name, {})[new.uid] = new

    def due_for_stand_ins(self) -> list[tuple[Pod, str]]:
        """The pods to label, each with its value, so that every node in use has some label."""
        due = []
        for node in self._nodes():
            value = None if node in self._labelled else self._value(node)
            if value:
                due += [(pod, value) for pod in label_bearers(self._cache, node)[:1]]
        return due

    def due_for_schedulers(self) -> list[tuple[Pod, str]]:
        """The pods to label, so that every label is true and every misleading count has one."""
        due = []
        for node in self._nodes():
            value = self._value(node) or AS_COUNTED
            labelled = self._labelled.get(node, {})
            pods = list(labelled.values())
            lacking = _BEARERS - sum(not pod.metadata.deletion_timestamp for pod in pods)
            if lacking > 0 and value != AS_COUNTED:
                others = [p for p in label_bearers(self._cache, node) if p.uid not in labelled]
                pods += others[:lacking]
            due += [(p, value) for p in pods if p.metadata.labels.get(FREE_CARDS_LABEL) != value]
        return due

    def _nodes(self) -> list[str]:
        nodes = self._cache.nodes()
        self._values = {node: self._values[node] for node in nodes if node in self._values}
        return nodes

    def _value(self, node: str) -> str | None:
        """None for a node that seems full, and so needs no label."""
        ledger, host = self._cache.ledger(node), self._cache.host(node)
        if ledger is None:
            return None
        known = self._values.get(node)
        if known is None or known[0] is not ledger or known[1] is not host:
            seeming = seemingly_free(self._cache, node)
            cards = (card for card in ledger.node.cards if card.resource == names.NVIDIA_GPU)
            free = sum(card.takes_pods and not ledger.use_of(card).shares for card in cards)
            value = str(free) if free < seeming[names.NVIDIA_GPU] else AS_COUNTED
            known = self._values[node] = ledger, host, value if seeming else None
        return known[2]
