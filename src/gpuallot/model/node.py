"""A Kubernetes Node, as far as gpuallot reads it."""

from gpuallot.model.objects import Object, Value
from gpuallot.model.quantity import Quantity


class Taint(Value, frozen=True):
    key: str
    effect: str
    value: str = ""


class NodeSpec(Value, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeStatus(Value, frozen=True):
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}


class Node(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()
