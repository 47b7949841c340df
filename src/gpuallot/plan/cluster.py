"""An imagined cluster: what is there, what arrives, and what its user should be told."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

from gpuallot.dialects.terms import Environments
from gpuallot.model.cards import GPUNode
from gpuallot.model.gang import GangKey, Group
from gpuallot.model.limit_range import LimitRange
from gpuallot.model.node import Node
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod
from gpuallot.model.queue import Queue
from gpuallot.model.quota import ResourceQuota
from gpuallot.plan.requests import Requests

_NAMED: Final = 10


class Remarks:
    """Notes for the user. Each is said once, with the objects of which it holds."""

    def __init__(self) -> None:
        self._about: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def add(self, text: str, about: str = "") -> None:
        """The objects stand before the text, or after one that ends in a colon."""
        objects = self._about[text]
        if about:
            objects[about] = None

    def __iter__(self) -> Iterator[str]:
        for text, about in sorted(self._about.items()):
            titles = list(about)
            more = f" and {len(titles) - _NAMED} more" if len(titles) > _NAMED else ""
            named = ", ".join(titles[:_NAMED]) + more
            if text.endswith(":"):
                yield f"{text} {named}" if titles else text[:-1]
            else:
                yield f"{named}: {text}" if titles else text


@dataclass
class Cluster:
    """The input of a plan: nodes, quotas, and the pods that are there or to be placed."""

    gpu_nodes: dict[str, GPUNode] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    quotas: list[ResourceQuota] = field(default_factory=list)
    queues: dict[str, Queue] = field(default_factory=dict)
    # What pod groups and workloads say of gangs.
    groups: dict[GangKey, Group] = field(default_factory=dict)
    # By namespace and name.
    limit_ranges: dict[tuple[str, str], LimitRange] = field(default_factory=dict)
    # A live cluster's pods, which hold what they have and are not placed.
    residents: list[Pod] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    # The DaemonSet pods among `pods`, by index, and the node that each is meant for.
    meant_for: dict[int, str] = field(default_factory=dict)
    # By index too: the pods of a workload's earlier steps, which have ended when this one comes.
    follows: dict[int, list[int]] = field(default_factory=dict)
    # By index too: what a workload's operator would add to the pod's metadata.
    marks: dict[int, Metadata] = field(default_factory=dict)
    # By the identity of a pod's spec, which has no room for them.
    variables: dict[int, Environments] = field(default_factory=dict)
    requests: Requests = field(default_factory=Requests)
    remarks: Remarks = field(default_factory=Remarks)

    def node_names(self) -> list[str]:
        return sorted(self.gpu_nodes.keys() | self.nodes.keys())
