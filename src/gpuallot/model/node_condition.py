"""The condition by which a Node tells remediation tools that one of its GPUs needs mending."""

from typing import Final

from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.health import REMEDIES, Recovery
from gpuallot.model.node import Node, NodeStatus
from gpuallot.model.objects import Value

# As with node-problem-detector's conditions, `True` is the problem.
UNHEALTHY: Final = "GPUUnhealthy"
_NAMED_CARDS: Final = 8
_REASONS: Final = {
    Recovery.RESET: "GPUNeedsReset",
    Recovery.REBOOT: "GPUNeedsReboot",
    Recovery.SERVICE: "GPUNeedsService",
}


class NodeCondition(Value, frozen=True):
    """An entry of a Node's `status.conditions`, without its times."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class _Status(NodeStatus, frozen=True):
    conditions: tuple[NodeCondition, ...] = ()


class ConditionedNode(Node, frozen=True):
    """A Node with its conditions, which a scheduler has no use for."""

    status: _Status = _Status()

    @property
    def gpu_condition(self) -> NodeCondition | None:
        return next((each for each in self.status.conditions if each.type == UNHEALTHY), None)


def condition_of(node: GPUNodeSpec) -> NodeCondition:
    """The condition for these cards. Its reason is the gravest need among them."""
    faulty = [
        (index, card, Recovery(card.recovery))
        for index, card in enumerate(node.cards)
        if card.recovery
    ]
    if not faulty:
        return NodeCondition(
            UNHEALTHY, "False", "GPUsAreSound", "No card needs a reset, a reboot or a repair."
        )
    gravest = max((need for *_, need in faulty), key=lambda need: need.rank)
    lines = [
        f"Card {index}, {card.uuid}, needs {REMEDIES[need]}: {card.fault}."
        for index, card, need in faulty[:_NAMED_CARDS]
    ]
    if len(faulty) > _NAMED_CARDS:
        lines.append(f"So do {len(faulty) - _NAMED_CARDS} more.")
    return NodeCondition(UNHEALTHY, "True", _REASONS[gravest], " ".join(lines))
