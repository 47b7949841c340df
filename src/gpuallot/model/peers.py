"""Settings for a cluster that had, or still has, another GPU manager."""

import re
from collections.abc import Mapping
from typing import Annotated, Final, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.cards import MAX_CARDS
from gpuallot.model.objects import Value
from gpuallot.model.text import closest, quoted

CARD_POLICIES: Final = ("binpack", "spread", "topology-aware", "numa", "mutex")
# The resources that a cluster may know by names of its own.
RENAMABLE: Final = (
    names.NVIDIA_GPU,
    "nvidia.com/gpumem",
    "nvidia.com/gpumem-percentage",
    "nvidia.com/gpucores",
    "nvidia.com/priority",
    "volcano.sh/vgpu-number",
    "volcano.sh/vgpu-memory",
    "volcano.sh/vgpu-memory-percentage",
    "volcano.sh/vgpu-cores",
    "volcano.sh/gpu-number",
    "volcano.sh/gpu-memory",
    "aliyun.com/gpu-mem",
    "tencent.com/vcuda-core",
    "tencent.com/vcuda-memory",
)

_NAME: Final = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DOMAIN: Final = "[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_LABEL: Final = re.compile(f"({_DOMAIN}/)?{_NAME}=({_NAME})?")
_LABEL_KEY: Final = re.compile(f"({_DOMAIN}/)?{_NAME}")
_RESOURCE: Final = re.compile(f"{_DOMAIN}/{_NAME}")
_RESERVED: Final = re.compile(rf"{re.escape(names.GROUP)}/|{names.MIG_PREFIX}|.*kubernetes\.io/")

_Factor = Annotated[int, Meta(ge=1, le=2**20)]
_Mib = Annotated[int, Meta(ge=0, le=2**20)]
_Percent = Annotated[int, Meta(ge=0, le=100)]
_Cards = Annotated[int, Meta(ge=1, le=MAX_CARDS)]


class HamiConfig(Value, frozen=True, forbid_unknown_fields=True):
    default_memory: Annotated[
        _Mib,
        Meta(
            description="MiB for a container of HAMi's that names no memory; 0 is all of the card. "
            "Once set, it makes a share of a plain `nvidia.com/gpu` too, as in HAMi."
        ),
    ] = 0
    default_cores: Annotated[
        _Percent, Meta(description="`nvidia.com/gpucores` for a share that names none.")
    ] = 0
    default_cards: Annotated[
        _Cards, Meta(description="Cards for a container that names memory or cores, but no count.")
    ] = field(default=1, name="defaultGPUNum")
    memory_factor: Annotated[_Factor, Meta(description="MiB in one `nvidia.com/gpumem`.")] = 1
    gpu_core_policy: Annotated[
        Literal["default", "force"],
        Meta(description="`force` holds HAMi's shares to their cores even on an idle card."),
    ] = "default"
    gpu_scheduler_policy: Annotated[
        str,
        Meta(
            description="`hami.io/gpu-scheduler-policy` for HAMi's shares that name none. "
            "Empty: cards follow `policy`."
        ),
    ] = ""

    def __post_init__(self) -> None:
        for word in filter(None, map(str.strip, self.gpu_scheduler_policy.split(","))):
            if word not in CARD_POLICIES:
                raise ValueError(
                    f"gpuSchedulerPolicy: {quoted(word)} is not one of {', '.join(CARD_POLICIES)}"
                )


class VolcanoConfig(Value, frozen=True, forbid_unknown_fields=True):
    memory_factor: Annotated[
        _Factor,
        Meta(description="MiB in one `volcano.sh/vgpu-memory` or `volcano.sh/gpu-memory`."),
    ] = 1


class AliyunConfig(Value, frozen=True, forbid_unknown_fields=True):
    memory_unit: Annotated[
        Literal["GiB", "MiB"], Meta(description="What `aliyun.com/gpu-mem` counts: `GiB` or `MiB`.")
    ] = "GiB"


class PeersConfig(Value, frozen=True, forbid_unknown_fields=True):
    keep_nodes: Annotated[
        dict[str, str],
        Meta(description="Nodes with any of these labels stay with the old manager."),
    ] = {}
    memory_scaling: Annotated[
        float, Meta(ge=0.01, le=100, description="Shares may add up to this times a card's memory.")
    ] = 1.0
    compute_scaling: Annotated[
        float, Meta(ge=0.01, le=100, description="The same for its compute.")
    ] = 1.0
    scheduler_names: Annotated[
        tuple[Annotated[str, Meta(pattern=rf"^{_DOMAIN}\Z")], ...],
        Meta(description="Schedulers, such as `hami-scheduler`, whose GPU pods ours takes over."),
    ] = ()
    resource_names: Annotated[
        dict[str, str],
        Meta(
            description="For each resource that was renamed, the usual name by which it is read, "
            "as in `nvidia.com/vgpu: nvidia.com/gpu`. The usual names keep working."
        ),
    ] = {}
    hami: HamiConfig = HamiConfig()
    volcano: VolcanoConfig = VolcanoConfig()
    aliyun: AliyunConfig = AliyunConfig()

    def __post_init__(self) -> None:
        for key, value in self.keep_nodes.items():
            label = f"{key}={value}"
            if not _LABEL.fullmatch(label):
                raise ValueError(f"keepNodes: {quoted(label)} is not a label")
        for name, usual in self.resource_names.items():
            if problem := _why_not_renamed(name, usual):
                raise ValueError(f"resourceNames: {problem}")

    def keeps(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels stays with the old manager."""
        return not self.keep_nodes.items().isdisjoint(labels.items())


def is_label_key(text: str) -> bool:
    return _LABEL_KEY.fullmatch(text) is not None


def _why_not_renamed(name: str, usual: str) -> str | None:
    if not _RESOURCE.fullmatch(name):
        return f"{quoted(name)} is not the name of a resource, such as example.com/gpu"
    if name == names.NVIDIA_GPU or name.endswith(names.SHARED_SUFFIX) or _RESERVED.match(name):
        return f"{name} can't be given another meaning; the cluster's own name comes first"
    if usual not in RENAMABLE:
        advice = closest(usual, RENAMABLE, 0.8) or f"one of {', '.join(RENAMABLE)}"
        return f"{name} can't stand for {quoted(usual)}; write {advice}"
    return None


class DefaultShare(Value, frozen=True):
    """Of a namespace. 0 is none."""

    memory_mib: Annotated[int, Meta(ge=0)] = field(default=0, name="memoryMiB")
    compute: _Percent = 0


class Terms(Value, frozen=True):
    """The settings that a pod was created under, by which its demand is read for good."""

    version: Literal[1, 2, 3]
    # MiB in one of a resource, where that is not its dialect's usual unit.
    memory_units: dict[str, _Factor] = {}
    default_memory_mib: _Mib = field(default=0, name="defaultMemoryMiB")
    default_cores: _Percent = 0
    default_cards: _Cards = 1
    card_policy: str = ""
    # Containers of HAMi's dialect that may not use idle compute.
    hard_caps: tuple[str, ...] = ()
    # Those of `peers.resourceNames` that the pod spells.
    resource_names: dict[str, str] = {}
    default_share: DefaultShare | None = None
    # Names under which a zero stands in for a LimitRange's default, and so says nothing.
    unset_by_zero: tuple[str, ...] = ()
    # Containers whose shares compute only while the card's other shares don't.
    background: tuple[str, ...] = ()

    def with_lowest_version(self) -> "Terms":
        """These terms, marked with the lowest version whose readers know all that they say.

        A reader of an earlier version would pass over a field, and so read another demand.
        """
        if self.background:
            return replace(self, version=3)
        needs_second = self.resource_names or self.default_share or self.unset_by_zero
        return replace(self, version=2 if needs_second else 1)


USUAL_TERMS: Final = Terms(1)
