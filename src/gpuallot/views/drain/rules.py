"""Which pods a drain has to evict, which go together, and which it may not take. No I/O."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from gpuallot.dialects.gangs import member_of
from gpuallot.model.budget import Budget
from gpuallot.model.cards import GPUNode
from gpuallot.model.claims import ResourceClaim, claim_holding, own_claims
from gpuallot.model.gang import GangKey
from gpuallot.model.ledger import Holding
from gpuallot.model.partitions import lies_within
from gpuallot.model.pod import Pod


class Batch(NamedTuple):
    """Pods that are evicted together or not at all: one pod, or a gang."""

    gang: GangKey | None
    # Those on the drained cards come first.
    pods: tuple[Pod, ...]

    @property
    def title(self) -> str:
        return f"gang {self.gang}" if self.gang else f"pod {self.pods[0].full_name}"

    @property
    def company(self) -> str:
        """What follows a pod's name where its eviction is told."""
        return f" with its {self.title}" if self.gang else ""


def holders(
    node: GPUNode, uuids: Collection[str], pods: Iterable[Pod], claims: Mapping[str, ResourceClaim]
) -> list[Pod]:
    """Those of the node's pods that hold any of these cards. `claims` are by their full names."""
    spec = node.spec
    is_whole_node = all(gpu.uuid in uuids for gpu in spec.gpus())

    def is_on_them(holding: Holding) -> bool:
        # A grant that can't be read is for some card of the node. The agent names such a pod.
        return (is_whole_node and holding.unknown is not None) or any(
            lies_within(held, uuid, spec) for held in holding.charges for uuid in uuids
        )

    def holds(pod: Pod) -> bool:
        named = (claims.get(f"{pod.namespace}/{name}") for name in own_claims(pod))
        claimed = (claim_holding(c, spec) for c in named if c and c.node == node.name)
        return any(map(is_on_them, (Holding.of_pod(pod) or Holding(), *claimed)))

    return sorted(filter(holds, pods), key=lambda pod: pod.full_name)


def batches(on_cards: Iterable[Pod], others: Iterable[Pod] = ()) -> list[Batch]:
    """Group the pods that have yet to be evicted. `others` may have more members of their gangs."""
    found: list[Batch] = []
    gangs: dict[GangKey, dict[str, Pod]] = {}
    for pod in filter(_stays, on_cards):
        if member := member_of(pod):
            gangs.setdefault(member.key, {})[pod.uid] = pod
        else:
            found.append(Batch(None, (pod,)))
    for pod in filter(_stays, others):
        member = member_of(pod)
        if member and member.key in gangs:
            gangs[member.key].setdefault(pod.uid, pod)
    return found + [Batch(key, tuple(members.values())) for key, members in gangs.items()]


def _stays(pod: Pod) -> bool:
    return bool(pod.spec.node_name) and not (pod.finished or pod.metadata.deletion_timestamp)


def obstacle(batch: Batch, *, force: bool) -> str | None:
    """Why a drain leaves these pods alone, and what to do."""
    for pod in batch.pods:
        who = f"its member {pod.name}" if batch.gang else "it"
        if pod.is_mirror:
            return f"{who} is a static pod; take its manifest from the kubelet's folder"
        if pod.belongs_to_its_node:
            return (
                f"{who} is a DaemonSet's; delete it, and its replacement takes another card or "
                "waits"
            )
        if not (pod.controller or force):
            return f"{who} has no controller to make it again; --force evicts it for good"
    return None


def budget_refusal(pod: Pod, budgets: Iterable[Budget]) -> str | None:
    """Name the budgets for which the API server keeps a pod."""
    guards = [budget for budget in budgets if budget.guards(pod)]
    named = " and ".join(budget.full_name for budget in guards)
    if len(guards) > 1:
        return f"the PodDisruptionBudgets {named} guard one pod, which Kubernetes never evicts"
    if guards and guards[0].status.disruptions_allowed < 1:
        return f"the PodDisruptionBudget {named} allows no eviction now"
    return None


def is_of_a_job(pod: Pod) -> bool:
    """Whether Kubernetes' own Job controller would count its eviction as a failure."""
    owner = pod.controller
    return owner is not None and (owner.api_version, owner.kind) == ("batch/v1", "Job")
