"""The settings and names by which gpuallot speaks to node autoscalers and other schedulers."""

from typing import Annotated, Final, Literal

from msgspec import Meta, field

from gpuallot.model import names
from gpuallot.model.cards import MAX_CARDS, MAX_MODEL
from gpuallot.model.objects import Value

# On every stand-in pod.
STAND_IN_LABEL: Final = f"{names.GROUP}/stand-in"
# On a GPU pod of a node: how many whole cards are free there, or `AS_COUNTED`.
FREE_CARDS_LABEL: Final = f"{names.GROUP}/free-cards"
# The Node's own count is right.
AS_COUNTED: Final = "as-counted"
HOSTNAME: Final = "kubernetes.io/hostname"


class PoolTaint(Value, frozen=True, forbid_unknown_fields=True):
    key: str
    effect: Literal["NoSchedule", "NoExecute"] = "NoSchedule"
    value: str = ""


class PoolConfig(Value, frozen=True, forbid_unknown_fields=True):
    """A kind of node that an autoscaler can add, and that gpuallot may never have seen."""

    labels: Annotated[dict[str, str], Meta(min_length=1)]
    model: Annotated[str, Meta(min_length=1, max_length=MAX_MODEL)]
    cards: Annotated[int, Meta(ge=1, le=MAX_CARDS)]
    memory_mib: Annotated[int, Meta(ge=1, le=2**31 - 1)] = field(name="memoryMiB")
    # What is left for pods. 0 is no limit.
    cpu: Annotated[int, Meta(ge=0, le=2**20)] = 0
    ram_gib: Annotated[int, Meta(ge=0, le=2**20)] = field(default=0, name="ramGiB")
    taints: tuple[PoolTaint, ...] = ()


class AutoscalingConfig(Value, frozen=True, forbid_unknown_fields=True):
    stand_ins: Annotated[
        Literal["auto", "always", "never"],
        Meta(
            description="When to make [stand-in pods](../autoscaling.md) for work that waits. "
            "`auto`: where Cluster Autoscaler or Karpenter is found."
        ),
    ] = "auto"
    pools: Annotated[
        tuple[PoolConfig, ...],
        Meta(description="[Node pools](../autoscaling.md#from-zero) that have had no node yet."),
    ] = ()
