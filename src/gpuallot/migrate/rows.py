"""Each name of each other manager, and what becomes of it here. A test tries every row."""

from collections.abc import Iterator
from typing import Final

from gpuallot.dialects.kai import NO_GROWTH
from gpuallot.dialects.records import Manager
from gpuallot.migrate.draft import RENAMING
from gpuallot.migrate.table import Kind, Row, Verdict
from gpuallot.model.nvidia_settings import FILE_VARIABLES, SETTINGS

_SAME, _DIFFERENT, _UNSUPPORTED = Verdict
_RESOURCE, _ANNOTATION, _LABEL, _VARIABLE, _RECORD, _NODE, _QUOTA, _SETTING, _BEHAVIOUR = Kind

MIG_LAYOUTS: Final = (
    "a GPU in MIG mode is never offered whole, and a layout that would stop NVIDIA's plugin gives "
    "unhealthy cards with the cause"
)

_QUEUE_NAME: Final = "it chooses the Queue of that name, if that lists the pod's namespace"
_QUEUES: Final = (
    "`migrate -o queues` converts them to Queues, which count only GPUs and list their namespaces"
)
_SHOWN: Final = "shown by `migrate`, and never written; adoption goes by the container's devices"
_UNWRITTEN: Final = "neither read nor written: the grant and the GPUNode take their place"
_NO_REPARTITION: Final = (
    "label the node `gpuallot.io/mig-on-demand=all`, and ask for `nvidia.com/mig-<profile>`; "
    "instances are then made as pods need them"
)
_ONLY_SHARES: Final = "only `hami-core` is accepted; a pod with `mig` or `mps` is refused"
_OVERCOMMIT: Final = (
    "each share keeps its own limit, but nothing is swapped: when a card is really full, an "
    "allocation fails"
)
_ALWAYS_CAPPED: Final = "a share is always capped while a neighbour wants its own"
_CARD_POLICIES: Final = (
    "`binpack`, `spread` and `mutex` are the same; `topology-aware` and `numa` prefer NVLink and "
    "one NUMA node, ahead of the other words"
)
_GUARD: Final = "the guard always hides cards from containers with no grant"
_PER_NODE: Final = "one file serves all nodes; run such nodes' agents with a file of their own"
_FILTERED: Final = "every card is published; close one with `gpuallot cordon`"
_ENFORCED: Final = "the limit is enforced, and a CUDA context's few hundred MiB count towards it"
_NO_MPS: Final = "shares take turns on a card, without MPS"
_BY_FILE: Final = "the limiter always has its limits from a file that the container can't change"
_NOT_NEEDED: Final = "gpuallot has no such part to configure"


def _renaming(spellings: str, usual: str) -> Row:
    return Row(_SETTING, spellings, _SAME, "", RENAMING, usual)


def _plugin_settings() -> Iterator[Row]:
    for each in SETTINGS:
        spellings = f"{each.key or ''} {each.variables}".strip()
        if each.kind is None:
            yield Row(_SETTING, spellings, _UNSUPPORTED, each.refusal)
        elif each.key == "flags.migStrategy":
            yield Row(_SETTING, spellings, _DIFFERENT, MIG_LAYOUTS)
        elif each.key == "flags.deviceDiscoveryStrategy":
            yield Row(_SETTING, spellings, _DIFFERENT, each.refusal)
        else:
            yield Row(
                _SETTING, spellings, _DIFFERENT if each.note else _SAME, each.note or each.refusal
            )


# fmt: off
_NVIDIA: Final = (
    Row(_RESOURCE, "nvidia.com/gpu", _SAME, "whole cards; beside memory or compute, the count"),
    Row(_RESOURCE, "nvidia.com/*.shared", _SAME, "on nodes whose kubelet decides"),
    Row(_RESOURCE, "nvidia.com/mig-*", _DIFFERENT,
        "our webhook refuses a container that has a second profile, or a GPU, beside it"),
    Row(_VARIABLE, "NVIDIA_VISIBLE_DEVICES", _DIFFERENT,
        "it gives a container no card: ask for one, or list the namespace in "
        "`guard.exemptNamespaces`; under `envvar` or `volume-mounts`, and once adopted, a "
        "container that has cards and names others, or `all`, doesn't start again", usual="void"),
    Row(_NODE, "nvidia.com/device-plugin.config", _SAME, "the agent follows it with no sidecar"),
    Row(_NODE, "nvidia.com/gpu.* nvidia.com/cuda.* nvidia.com/mig.* nvidia.com/mps.* "
        "nvidia.com/gfd.*", _SAME, "feature discovery's labels, which the agent writes"),
    *_plugin_settings(),
    Row(_SETTING, " ".join(FILE_VARIABLES), _SAME, "which file is read"),
    Row(_SETTING, "sharing.timeSlicing sharing.mps", _SAME,
        "with `renameByDefault` and `failRequestsGreaterThanOne`, on nodes whose kubelet decides; "
        "MPS's daemon is NVIDIA's, or `gpuallot mps`"),
    Row(_SETTING, "sharing.*.resources.rename sharing.*.resources.devices", _SAME,
        "they have no effect, and the agent logs that"),
    Row(_SETTING, "DP_DISABLE_HEALTHCHECKS DP_ENABLE_HEALTHCHECKS DCGM_EXPORTER_COLLECTORS", _SAME,
        "set it on the agent's container"),
    Row(_SETTING, "DCGM_EXPORTER_USE_OLD_NAMESPACE", _SAME, key="metrics.oldLabels"),
    Row(_BEHAVIOUR, "unknown keys", _DIFFERENT, "one that the plugin passes over is an error"),
    Row(_BEHAVIOUR, "health", _DIFFERENT, "a card opens again once it has recovered"),
    Row(_BEHAVIOUR, "restarts", _DIFFERENT,
        "while the agent is down, running containers go on, and restart if their tickets are "
        "claims; no new pod with cards starts"),
)

_HAMI: Final = (
    Row(_RESOURCE, "nvidia.com/gpumem nvidia.com/gpumem-percentage nvidia.com/gpucores", _SAME),
    Row(_RESOURCE, "nvidia.com/priority", _DIFFERENT,
        "1 or more makes a new pod's share background: it reserves no compute, may be evicted "
        "for its memory, and waits for all other shares, also those that name no priority, which "
        "HAMi counts as 1. It has no effect on whole cards, 100 cores, several cards, or a gang"),
    Row(_ANNOTATION, "nvidia.com/use-gputype nvidia.com/nouse-gputype", _SAME,
        "with or without the `NVIDIA-` that HAMi and Volcano put before a card's model"),
    Row(_ANNOTATION, "nvidia.com/use-gpuuuid nvidia.com/nouse-gpuuuid nvidia.com/numa-bind", _SAME),
    Row(_ANNOTATION, "nvidia.com/mig-profile-preference", _UNSUPPORTED, _NO_REPARTITION),
    Row(_ANNOTATION, "hami.io/limit-delivery", _UNSUPPORTED, _BY_FILE),
    Row(_ANNOTATION, "hami.io/node-scheduler-policy", _SAME, "`gpuallot.io/policy` overrides it"),
    Row(_ANNOTATION, "hami.io/gpu-scheduler-policy", _DIFFERENT, _CARD_POLICIES),
    Row(_ANNOTATION, "hami.io/device-scoring-weights", _UNSUPPORTED,
        "a card's fullness is that of its memory or its compute, whichever is greater"),
    Row(_ANNOTATION, "nvidia.com/vgpu-mode", _DIFFERENT, _ONLY_SHARES, usual="hami-core"),
    Row(_LABEL, "hami.io/webhook", _DIFFERENT,
        "`ignore`, on a pod or its namespace, leaves the pod with its own scheduler; it is still "
        "checked, booked and limited"),
    Row(_VARIABLE, "GPU_CORE_UTILIZATION_POLICY", _DIFFERENT,
        f"`force` in the pod's `env` is the same; `disable` acts as `default`: {_ALWAYS_CAPPED}",
        usual="force"),
    Row(_VARIABLE, "CUDA_DISABLE_CONTROL CUDA_DEVICE_MEMORY_LIMIT* CUDA_DEVICE_SM_LIMIT "
        "CUDA_OVERSUBSCRIBE", _UNSUPPORTED,
        "no variable changes a limit; ask for a whole card to run without the limiter"),
    Row(_RECORD, "hami.io/vgpu-devices-allocated hami.io/vgpu-mig-allocations", _DIFFERENT, _SHOWN),
    Row(_RECORD, "hami.io/vgpu-devices-to-allocate hami.io/vgpu-node hami.io/bind-phase",
        _UNSUPPORTED, _UNWRITTEN),
    Row(_NODE, "hami.io/device-cordon", _SAME),
    Row(_NODE, "hami.io/node-nvidia-register", _DIFFERENT,
        "only `migrate` and `replay` read it; the GPUNode lists the cards"),
    Row(_QUOTA, "limits.nvidia.com/gpumem limits.nvidia.com/gpucores", _DIFFERENT,
        "a pod over quota waits instead of being refused; scopes apply; memory counts MiB "
        "whatever `memoryFactor` is"),
    Row(_SETTING, "defaultMemory --default-mem", _DIFFERENT,
        "unlike before HAMi 2.7, a plain `nvidia.com/gpu` also takes all of the card's compute, "
        "unless `defaultCores` is set", "peers.hami.defaultMemory", "0"),
    Row(_SETTING, "defaultCores --default-cores", _DIFFERENT,
        "with `defaultMemory` it also applies to a plain `nvidia.com/gpu`, as before HAMi 2.7",
        "peers.hami.defaultCores", "0"),
    Row(_SETTING, "defaultGPUNum --default-gpu", _SAME, "from 1 up", "peers.hami.defaultGPUNum",
        "1"),
    Row(_SETTING, "memoryFactor", _DIFFERENT,
        "it scales pods' figures but not quotas: multiply each `limits.nvidia.com/gpumem` by it "
        "when you install control", "peers.hami.memoryFactor", "1"),
    Row(_SETTING, "deviceSplitCount --device-split-count", _SAME, "up to 256", "sharesPerCard",
        "10"),
    Row(_SETTING, "deviceMemoryScaling --device-memory-scaling", _DIFFERENT, _OVERCOMMIT,
        "peers.memoryScaling", "1"),
    Row(_SETTING, "deviceCoreScaling --device-cores-scaling", _SAME, "", "peers.computeScaling",
        "1"),
    Row(_SETTING, "gpuCorePolicy", _DIFFERENT, f"`disable` acts as `default`: {_ALWAYS_CAPPED}",
        "peers.hami.gpuCorePolicy", "default", {"disable": "default"}, alike=("force",)),
    Row(_SETTING, "overwriteEnv", _DIFFERENT, _GUARD, "guard.visibility", "false",
        {"true": "none", "false": "void"}),
    Row(_SETTING, "--scheduler-name", _SAME, "", "peers.schedulerNames", "hami-scheduler"),
    Row(_SETTING, "--node-scheduler-policy", _SAME, "", "policy", "binpack",
        {"binpack": "pack", "spread": "spread"}),
    Row(_SETTING, "--gpu-scheduler-policy", _DIFFERENT,
        f"{_CARD_POLICIES}; a plain `nvidia.com/gpu` doesn't follow it",
        "peers.hami.gpuSchedulerPolicy", "spread", alike=("binpack", "mutex")),
    Row(_SETTING, "--legacy-metrics", _SAME, "", "metrics.also", "false",
        {"true": "hami-legacy", "false": "hami"}),
    Row(_SETTING, "--force-overwrite-default-scheduler", _UNSUPPORTED,
        "a GPU pod of the default scheduler is always routed, unless it opts out", usual="true"),
    Row(_SETTING, "--node-label-selector", _UNSUPPORTED,
        "our scheduler uses every node that has an agent, less `peers.keepNodes`", usual=""),
    Row(_SETTING, "disableCoreLimit --disable-core-limit", _UNSUPPORTED, _ALWAYS_CAPPED,
        usual="false"),
    _renaming("resourceCountName --resource-name", "nvidia.com/gpu"),
    _renaming("resourceMemoryName --resource-mem", "nvidia.com/gpumem"),
    _renaming("resourceMemoryPercentageName --resource-mem-percentage",
        "nvidia.com/gpumem-percentage"),
    _renaming("resourceCoreName --resource-cores", "nvidia.com/gpucores"),
    _renaming("resourcePriorityName --resource-priority", "nvidia.com/priority"),
    Row(_SETTING, "preConfiguredDeviceMemory", _UNSUPPORTED, "a card's size comes from NVML",
        usual="0"),
    Row(_SETTING, "enableNumaTopology enableGetPreferredAllocation", _UNSUPPORTED,
        "the kubelet has no say in shares; use `gpuallot.io/require-links`", usual="false"),
    Row(_SETTING, "runtimeClassName", _UNSUPPORTED,
        "cards come by CDI under any runtime class, so none is added", usual=""),
    Row(_SETTING, "limitDelivery", _UNSUPPORTED, _BY_FILE, usual="file"),
    Row(_SETTING, "reportNodeCapacity", _UNSUPPORTED,
        "a Node counts whole cards; its GPUNode has their memory", usual="false"),
    Row(_SETTING, "adoptExistingMIGInstances", _UNSUPPORTED, _NO_REPARTITION, usual="false"),
    Row(_SETTING, "libCudaLogLevel", _UNSUPPORTED, "the limiter reports refusals only", usual="1"),
    Row(_SETTING, "migProfileAllowlist knownMigGeometries", _UNSUPPORTED, _NO_REPARTITION),
    Row(_SETTING, "operatingmode", _UNSUPPORTED, f"only `hami-core`: {_NO_REPARTITION}",
        usual="hami-core"),
    Row(_SETTING, "filterdevices", _UNSUPPORTED, _FILTERED),
    Row(_SETTING, "nodeconfig", _UNSUPPORTED, _PER_NODE),
    Row(_BEHAVIOUR, "counting", _DIFFERENT,
        "a node's `nvidia.com/gpu` is its whole cards, not cards times `deviceSplitCount`; on a "
        "share the count is stored as `gpuallot.io/cards`"),
    Row(_BEHAVIOUR, "sidecars", _DIFFERENT, "a sidecar's share adds to those of the containers"),
)

_TKESTACK: Final = (
    Row(_RESOURCE, "tencent.com/vcuda-core tencent.com/vcuda-memory", _SAME,
        "what gpu-manager would fail on the node, such as 150 cores, is refused at creation"),
    Row(_ANNOTATION, "tencent.com/vcuda-core-limit", _SAME),
    Row(_RECORD, "tencent.com/predicate-gpu-idx-*", _DIFFERENT,
        f"it can name the wrong card: {_SHOWN}"),
    Row(_RECORD, "tencent.com/predicate-node tencent.com/predicate-time tencent.com/gpu-assigned",
        _UNSUPPORTED, _UNWRITTEN),
    Row(_SETTING, "--share-mode", _UNSUPPORTED, "shares are always offered", usual="true"),
    Row(_SETTING, "--query-port", _SAME, "with `tkestack` in `metrics.also`", "agent.metricsPort"),
    Row(_SETTING, "--sample-period", _SAME, key="metrics.intervalSeconds"),
    Row(_SETTING, "--node-labels", _UNSUPPORTED,
        "select on `nvidia.com/gpu.product`, which also replaces `gaia.tencent.com/gpu-model`",
        usual=""),
    Row(_SETTING, "--extra-config --volume-config --virtual-manager-path --checkpoint-path "
        "--allocation-check-period", _UNSUPPORTED, _NOT_NEEDED),
    Row(_BEHAVIOUR, "driver files", _DIFFERENT,
        "the driver is on the loader's path; /usr/local/nvidia isn't mounted, and "
        "`LD_LIBRARY_PATH` is left alone"),
)

_VOLCANO: Final = (
    Row(_RESOURCE, "volcano.sh/vgpu-number volcano.sh/vgpu-memory "
        "volcano.sh/vgpu-memory-percentage volcano.sh/vgpu-cores volcano.sh/gpu-number", _SAME),
    Row(_RESOURCE, "volcano.sh/gpu-memory", _DIFFERENT, _ENFORCED),
    Row(_ANNOTATION, "volcano.sh/vgpu-use-gpuuuid volcano.sh/vgpu-nouse-gpuuuid", _SAME),
    Row(_ANNOTATION, "volcano.sh/vgpu-mode", _DIFFERENT, _ONLY_SHARES, usual="hami-core"),
    Row(_ANNOTATION, "volcano.sh/vgpu-podgroup-policy", _UNSUPPORTED,
        "a gang's shares may be on one card; `gpuallot.io/policy: spread` comes nearest"),
    Row(_ANNOTATION, "scheduling.k8s.io/group-name scheduling.volcano.sh/group-name "
        "volcano.sh/task-spec volcano.sh/task-index", _SAME),
    Row(_ANNOTATION, "scheduling.volcano.sh/group-min-member", _DIFFERENT,
        "it is read on a Job, and not on a Deployment or StatefulSet; give those pods "
        "`gpuallot.io/gang` and `gpuallot.io/gang-size`"),
    Row(_ANNOTATION, "scheduling.volcano.sh/queue-name", _SAME, _QUEUE_NAME),
    Row(_LABEL, "volcano.sh/queue-name", _SAME, _QUEUE_NAME),
    Row(_RECORD, "volcano.sh/vgpu-ids-new", _DIFFERENT, _SHOWN),
    Row(_RECORD, "volcano.sh/gpu-index", _DIFFERENT, _SHOWN),
    Row(_NODE, "volcano.sh/node-vgpu-register", _DIFFERENT,
        "only `replay` reads it; the GPUNode lists the cards"),
    Row(_SETTING, "gpuMemoryFactor --gpu-memory-factor", _SAME, "", "peers.volcano.memoryFactor",
        "1"),
    Row(_SETTING, "deviceSplitCount --device-split-count", _SAME, "up to 256", "sharesPerCard"),
    Row(_SETTING, "deviceMemoryScaling", _DIFFERENT, _OVERCOMMIT, "peers.memoryScaling", "1"),
    Row(_SETTING, "deviceCoreScaling --device-cores-scaling", _SAME, "", "peers.computeScaling",
        "1"),
    Row(_SETTING, "defaultMemory defaultCores", _UNSUPPORTED,
        "Volcano's scheduler doesn't act on it either", usual="0"),
    Row(_SETTING, "defaultGPUNum", _UNSUPPORTED, "the default is one card", usual="1"),
    Row(_SETTING, "overwriteEnv", _DIFFERENT, _GUARD, usual="false"),
    Row(_SETTING, "disableCoreLimit", _UNSUPPORTED, _ALWAYS_CAPPED, usual="false"),
    Row(_SETTING, "passDeviceSpecs", _UNSUPPORTED, "device nodes always come by CDI"),
    _renaming("resourceCountName", "volcano.sh/vgpu-number"),
    _renaming("resourceMemoryName", "volcano.sh/vgpu-memory"),
    _renaming("resourceMemoryPercentageName", "volcano.sh/vgpu-memory-percentage"),
    _renaming("resourceCoreName", "volcano.sh/vgpu-cores"),
    Row(_SETTING, "knownMigGeometries", _UNSUPPORTED, _NO_REPARTITION),
    Row(_SETTING, "operatingmode", _UNSUPPORTED, f"only `hami-core`: {_NO_REPARTITION}",
        usual="hami-core"),
    Row(_SETTING, "filterdevices", _UNSUPPORTED, _FILTERED),
    Row(_SETTING, "nodeconfig", _UNSUPPORTED, _PER_NODE),
    Row(_BEHAVIOUR, "gangs", _DIFFERENT,
        "with `volcano` in `peers.schedulerNames`, gpuallot places the gangs that have GPUs, by "
        "`minMember` and `minTaskMember`, and Volcano keeps the others; a hard `networkTopology` "
        "needs `gpuallot.io/require-domain` in its place; without that name, pods that spell its "
        "resources wait"),
    Row(_BEHAVIOUR, "queues", _DIFFERENT, _QUEUES),
)

_ALIYUN: Final = (
    Row(_RESOURCE, "aliyun.com/gpu-mem", _DIFFERENT,
        f"{_ENFORCED}; two containers of a pod may get different cards"),
    Row(_RESOURCE, "aliyun.com/gpu-count", _UNSUPPORTED,
        "it only tells Aliyun's extender a node's size; ask for `nvidia.com/gpu`"),
    Row(_VARIABLE, "ALIYUN_COM_GPU_MEM_CONTAINER ALIYUN_COM_GPU_MEM_POD ALIYUN_COM_GPU_MEM_DEV",
        _DIFFERENT, "all three are the container's own amount, which is the card that it sees"),
    Row(_RECORD, "ALIYUN_COM_GPU_MEM_IDX", _DIFFERENT, _SHOWN),
    Row(_SETTING, "--memory-unit", _SAME, "", "peers.aliyun.memoryUnit", "GiB"),
    Row(_SETTING, "--mps", _UNSUPPORTED, _NO_MPS, usual="false"),
    Row(_SETTING, "--health-check", _DIFFERENT, "health is always watched", usual="true"),
    Row(_SETTING, "--query-kubelet", _UNSUPPORTED, _NOT_NEEDED, usual="false"),
)

_KAI: Final = (
    Row(_ANNOTATION, "gpu-fraction", _DIFFERENT,
        f"{_ENFORCED}; it is read whichever scheduler a new pod names"),
    Row(_ANNOTATION, "gpu-memory", _DIFFERENT,
        f"{_ENFORCED}; under another scheduler it is read too, if it is a plain number and the pod "
        "has no GPU resource"),
    Row(_ANNOTATION, "gpu-fraction-num-devices gpu-fraction-container-name", _SAME),
    Row(_ANNOTATION, "nvidia.com/container.*.gpu-memory.request", _SAME,
        "several containers may have one; beside `gpu-fraction` or `gpu-memory`, those count"),
    Row(_ANNOTATION, "nvidia.com/container.*.gpu-memory.limit", _DIFFERENT,
        f"alone, it is the request; beside one, it has no effect: {NO_GROWTH}"),
    Row(_ANNOTATION, "kai.scheduler/container.*.gpu-memory.portion.limit", _UNSUPPORTED, NO_GROWTH),
    Row(_ANNOTATION, "nvidia.com/container.*.gpu-compute.min-guaranteed "
        "nvidia.com/container.*.gpu-compute.max-allowed nvidia.com/container.*.gpu-compute.fixed",
        _DIFFERENT, "a part of the card's time in any mode, rounded up to a whole percent"),
    Row(_ANNOTATION, "nvidia.com/container.*.gpu-compute.mode", _UNSUPPORTED, _NO_MPS,
        usual="time-slicing"),
    Row(_ANNOTATION, "mps", _UNSUPPORTED, _NO_MPS, usual="false"),
    Row(_VARIABLE, "GPU_PORTION", _DIFFERENT, "1.00, since a container sees its share as the card"),
    Row(_VARIABLE, "RUNAI_GPU_MEMORY_LIMIT RUNAI_GPU_PORTION_LIMIT", _UNSUPPORTED, NO_GROWTH),
    Row(_RECORD, "runai-gpu-group run.ai/reserve_for_gpu_index", _DIFFERENT,
        f"{_SHOWN}; a share needs no reservation pod"),
    Row(_ANNOTATION, "pod-group-name kai.scheduler/batch-min-member "
        "kai.scheduler/topology-required-placement kai.scheduler/topology-preferred-placement",
        _SAME, "a placement is the key of a node label, and needs no Topology object"),
    Row(_ANNOTATION, "kai.scheduler/segment-topology-required-placement", _UNSUPPORTED,
        "a domain is for a whole gang or subgroup"),
    Row(_LABEL, "kai.scheduler/subgroup-name", _SAME),
    Row(_LABEL, "kai.scheduler/queue runai/queue", _SAME, _QUEUE_NAME),
    Row(_BEHAVIOUR, "gangs", _DIFFERENT,
        "with `kai-scheduler` in `peers.schedulerNames`, gpuallot places the gangs that have GPUs, "
        "from a PodGroup, Job, JobSet, LeaderWorkerSet, RayCluster or Kubeflow job, and KAI keeps "
        "the others; `minSubGroup` means the first so many; without that name, KAI and the agent "
        "would each choose a card for a fraction"),
    Row(_BEHAVIOUR, "queues", _DIFFERENT, _QUEUES),
)
# fmt: on

ROWS: Final = {
    Manager.NVIDIA: _NVIDIA,
    Manager.HAMI: _HAMI,
    Manager.TKESTACK: _TKESTACK,
    Manager.VOLCANO: _VOLCANO,
    Manager.ALIYUN: _ALIYUN,
    Manager.KAI: _KAI,
}
