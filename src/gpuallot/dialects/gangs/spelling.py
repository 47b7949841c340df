"""The other programs' names for gangs, and the dialects as a `GangKey` calls them."""

import re
from typing import Final

from gpuallot.model import names
from gpuallot.model.workloads import MAX_PODS

OURS: Final = "gpuallot"
COSCHEDULING: Final = "coscheduling"
VOLCANO: Final = "Volcano"
KAI: Final = "KAI"
KUEUE: Final = "Kueue"
KUBERNETES: Final = "Kubernetes"
# Kubernetes 1.35. This and the owners' dialects are called by their kind.
WORKLOAD: Final = "Workload"
JOB: Final = "Job"
VOLCANO_JOB: Final = "Volcano Job"
JOB_SET: Final = "JobSet"
LEADER_WORKER_SET: Final = "LeaderWorkerSet"
RAY_CLUSTER: Final = "RayCluster"
MPI_JOB: Final = "MPIJob"
KUBEFLOW_JOBS: Final = ("PyTorchJob", "TFJob", "XGBoostJob", "JAXJob", "PaddleJob", MPI_JOB)

COSCHEDULING_GROUP: Final = "scheduling.x-k8s.io/pod-group"

VOLCANO_SCHEDULER: Final = "volcano"
VOLCANO_GROUPS: Final = ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name")
VOLCANO_TASK: Final = "volcano.sh/task-spec"
VOLCANO_INDEX: Final = "volcano.sh/task-index"
VOLCANO_MINIMUM: Final = "scheduling.volcano.sh/group-min-member"

KAI_GROUP: Final = "pod-group-name"
KAI_SUBGROUP: Final = "kai.scheduler/subgroup-name"
KAI_MINIMUM: Final = "kai.scheduler/batch-min-member"
KAI_REQUIRED: Final = "kai.scheduler/topology-required-placement"
KAI_PREFERRED: Final = "kai.scheduler/topology-preferred-placement"
KAI_SEGMENT: Final = "kai.scheduler/segment-topology-required-placement"

KUEUE_GROUP: Final = "kueue.x-k8s.io/pod-group-name"
KUEUE_SIZE: Final = "kueue.x-k8s.io/pod-group-total-count"
KUEUE_INDEX: Final = "kueue.x-k8s.io/pod-group-pod-index"
KUEUE_ROLE: Final = "kueue.x-k8s.io/role-hash"
KUEUE_FAST: Final = "kueue.x-k8s.io/pod-group-fast-admission"
KUEUE_PARENT: Final = "kueue.x-k8s.io/pod-suspending-parent"
KUEUE_REQUIRED: Final = "kueue.x-k8s.io/podset-required-topology"
KUEUE_PREFERRED: Final = "kueue.x-k8s.io/podset-preferred-topology"
KUEUE_TOGETHER: Final = "kueue.x-k8s.io/podset-group-name"
KUEUE_SLICE: Final = "kueue.x-k8s.io/podset-slice-required-topology"
KUEUE_SECONDS: Final = "kueue.x-k8s.io/max-exec-time-seconds"

JOB_INDEX: Final = "batch.kubernetes.io/job-completion-index"
STATEFUL_INDEX: Final = "apps.kubernetes.io/pod-index"

JOB_SET_NAME: Final = "jobset.sigs.k8s.io/jobset-name"
JOB_SET_UID: Final = "jobset.sigs.k8s.io/jobset-uid"
JOB_SET_ATTEMPT: Final = "jobset.sigs.k8s.io/restart-attempt"
JOB_SET_ROLE: Final = "jobset.sigs.k8s.io/replicatedjob-name"
JOB_SET_INDEX: Final = "jobset.sigs.k8s.io/job-index"
JOB_SET_EXCLUSIVE: Final = "alpha.jobset.sigs.k8s.io/exclusive-topology"
JOB_SET_SELECTS: Final = "alpha.jobset.sigs.k8s.io/node-selector"

LWS_NAME: Final = "leaderworkerset.sigs.k8s.io/name"
LWS_GROUP: Final = "leaderworkerset.sigs.k8s.io/group-index"
LWS_INDEX: Final = "leaderworkerset.sigs.k8s.io/worker-index"
LWS_SIZE: Final = "leaderworkerset.sigs.k8s.io/size"
LWS_EXCLUSIVE: Final = "leaderworkerset.sigs.k8s.io/exclusive-topology"
LEADER: Final = "leader"
WORKER: Final = "worker"

KUBEFLOW_NAME: Final = "training.kubeflow.org/job-name"
KUBEFLOW_OPERATOR: Final = "training.kubeflow.org/operator-name"
KUBEFLOW_ROLES: Final = ("training.kubeflow.org/replica-type", "training.kubeflow.org/job-role")
KUBEFLOW_INDEX: Final = "training.kubeflow.org/replica-index"

RAY_NAME: Final = "ray.io/cluster"
RAY_ROLE: Final = "ray.io/group"
RAY_HEAD: Final = "headgroup"
RAY_REPLICA: Final = "ray.io/worker-group-replica-index"
RAY_HOST: Final = "ray.io/replica-host-index"
RAY_ASKS: Final = "ray.io/gang-scheduling-enabled"

# In the order in which they are read. Pods inherit the first few from their owner, but not
# Kueue's, for which Kueue would queue each pod by itself.
INHERITED_QUEUE_LABELS: Final = (
    names.QUEUE,
    "kai.scheduler/queue",
    "runai/queue",
    "volcano.sh/queue-name",
)
QUEUE_LABELS: Final = (*INHERITED_QUEUE_LABELS, "kueue.x-k8s.io/queue-name")
QUEUE_ANNOTATIONS: Final = ("scheduling.volcano.sh/queue-name",)
# Volcano fills it in, so nobody chose it.
VOLCANO_DEFAULT_QUEUE: Final = "default"

# Among a group's resources, it stands for claims, which may be for cards or for other devices.
CLAIMS: Final = "resourceClaims"

_NUMBER: Final = re.compile(r"\s*\+?([0-9]{1,9})\s*")


def number(text: str | None) -> int | None:
    """A whole number from 0 up, as a label or an annotation has it. None for anything else."""
    match = _NUMBER.fullmatch(text) if text else None
    return int(match[1]) if match else None


def size(text: str | None) -> int | None:
    """As `number`, if a gang can have that many members."""
    count = number(text)
    return count if count and count <= MAX_PODS else None
