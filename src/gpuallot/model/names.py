"""The spellings that users' manifests and stored objects rely on."""

from typing import Final

GROUP: Final = "gpuallot.io"
API_VERSION: Final = f"{GROUP}/v1alpha1"
SCHEDULER: Final = "gpuallot"
# No scheduler has this name, so a pod that names it is never placed.
STAND_IN_SCHEDULER: Final = "gpuallot-stand-in"

# Resources.
MEMORY: Final = f"{GROUP}/memory"
COMPUTE: Final = f"{GROUP}/compute"
CARDS: Final = f"{GROUP}/cards"
TICKET: Final = f"{GROUP}/ticket"
NVIDIA_GPU: Final = "nvidia.com/gpu"
MIG_PREFIX: Final = "nvidia.com/mig-"
SHARED_SUFFIX: Final = ".shared"
# The webhook adds 0 of it, by which NVIDIA's operator knows a GPU pod. It can't be nvidia.com/gpu:
# the kubelet fails a pod even for 0 of a resource whose device plugin is away.
GPU_MARK: Final = f"{NVIDIA_GPU}.via-gpuallot"
# What Kueue's rules count too little of a pod, and too much. Earlier releases had Kueue exclude the
# ticket's name as a prefix. There the second are passed over, and only the first hold a pod back.
UNCOUNTED_PREFIX: Final = f"{GROUP}/uncounted-"
OVERCOUNTED_PREFIX: Final = f"{TICKET}.overcounted-"

# Annotations that users write.
MODELS: Final = f"{GROUP}/models"
POLICY: Final = f"{GROUP}/policy"
BURST: Final = f"{GROUP}/burst"
BACKGROUND: Final = f"{GROUP}/background"
REQUIRE_LINKS: Final = f"{GROUP}/require-links"
PREFER_LINKS: Final = f"{GROUP}/prefer-links"
FABRIC: Final = f"{GROUP}/fabric"
GANG_SIZE: Final = f"{GROUP}/gang-size"
REQUIRE_DOMAIN: Final = f"{GROUP}/require-domain"
PREFER_DOMAIN: Final = f"{GROUP}/prefer-domain"
CHECKPOINTED_AT: Final = f"{GROUP}/checkpointed-at"
# Also on a Namespace, as its pods' default.
IDLE_TIMEOUT: Final = f"{GROUP}/idle-timeout"
MOVABLE: Final = f"{GROUP}/movable"

# Labels that users write.
GANG: Final = f"{GROUP}/gang"
QUEUE: Final = f"{GROUP}/queue"

# Scheduling gates: of a gang's member, and of a single pod that has no room yet.
JOB_GATE: Final = f"{GROUP}/job"
ROOM_GATE: Final = f"{GROUP}/room"
# Of another scheduler's whole-card pod, until the labels that it goes by are true.
FREE_CARDS_GATE: Final = f"{GROUP}/free-cards"
GATES: Final = (JOB_GATE, ROOM_GATE, FREE_CARDS_GATE)

# Annotations that gpuallot writes.
GRANT: Final = f"{GROUP}/grant"
TERMS: Final = f"{GROUP}/terms"
WOKEN: Final = f"{GROUP}/woken-at"
ROOM_FOR: Final = f"{GROUP}/evicting"
PLANNED: Final = f"{GROUP}/planned-at"
REPLACES_IDLE: Final = f"{GROUP}/replaces-idle-pod"
GANG_OF: Final = f"{GROUP}/gang-of"
ENDS_WITHIN: Final = f"{GROUP}/ends-within"
LEADER_SINCE: Final = f"{GROUP}/leader-since"

AGENT_LABEL: Final = f"{GROUP}/agent"
MIG_ON_DEMAND_LABEL: Final = f"{GROUP}/mig-on-demand"
MIRROR: Final = "kubernetes.io/config.mirror"
VISIBLE_DEVICES: Final = "NVIDIA_VISIBLE_DEVICES"


def is_mig(name: str) -> bool:
    """Whether this resource counts whole instances of a profile."""
    return name.startswith(MIG_PREFIX) and not name.endswith(SHARED_SUFFIX)
