"""Jobs of other programs: each one's objects, and its pods as its operator would make them."""

from typing import NamedTuple

from builders import GPU, pod

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
CARD = {GPU: "1"}
CPU = {"cpu": "100m"}
KAI = "kai-scheduler"
JOB_INDEX = "batch.kubernetes.io/job-completion-index"


class Made(NamedTuple):
    objects: list
    pods: list


def thing(api_version, kind, spec, name="train", **metadata):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def member(name, limits=CARD, *, labels=None, annotations=None, owner=None, **spec):
    made = pod(name, dict(limits), annotations=annotations, **spec)
    made["metadata"]["labels"] = labels or {}
    if owner:
        reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": True}
        name = owner["metadata"]["name"]
        uid = owner["metadata"].get("uid", f"uid-{name}")
        made["metadata"]["ownerReferences"] = [reference | {"name": name, "uid": uid}]
    return made


def template(limits, **metadata):
    return {"metadata": metadata, "spec": pod("", dict(limits), restartPolicy="Never")["spec"]}


def ours(name, size="3", limits=CARD, annotations=None, **spec):
    annotations = {"gpuallot.io/gang-size": size} | (annotations or {})
    labels = {"gpuallot.io/gang": "train"}
    return member(name, limits, labels=labels, annotations=annotations, **spec)


def _launched(limits, **fields):
    """A launcher and two workers."""
    return [member("launcher", CPU, **fields)] + [
        member(f"worker-{n}", limits, **fields) for n in range(2)
    ]


def coscheduling(limits=CARD, scheduler="default-scheduler"):
    spec = {"minMember": 3, "minResources": limits, "scheduleTimeoutSeconds": 60}
    labels = {"scheduling.x-k8s.io/pod-group": "train"}
    pods = _launched(limits, labels=labels, schedulerName=scheduler)
    return Made([thing("scheduling.x-k8s.io/v1alpha1", "PodGroup", spec)], pods)


def volcano(limits=CARD, **changes):
    tasks = {"launcher": (1, CPU), "worker": (2, limits)}
    listed = [{"name": k, "replicas": n, "template": template(r)} for k, (n, r) in tasks.items()]
    job = thing("batch.volcano.sh/v1alpha1", "Job", {"minAvailable": 3, "tasks": listed})
    spec = {
        "minMember": 3,
        "minTaskMember": {"launcher": 1, "worker": 2},
        "minResources": {f"requests.{name}": amount for name, amount in limits.items()},
        "queue": "default",
    }
    group = thing("scheduling.volcano.sh/v1beta1", "PodGroup", spec | changes, name="train-1")
    pods = [
        member(
            f"train-{task}-{n}",
            resources,
            annotations={
                "scheduling.k8s.io/group-name": "train-1",
                "scheduling.volcano.sh/queue-name": "default",
                "volcano.sh/task-spec": task,
                "volcano.sh/task-index": str(n),
            },
            owner=job,
            schedulerName="volcano",
        )
        for task, (count, resources) in tasks.items()
        for n in range(count)
    ]
    return Made([job, group], pods)


def kai_group(**changes):
    subgroups = [{"name": "leaders", "minMember": 1}, {"name": "workers", "minMember": 2}]
    spec = {"minMember": 3, "queue": "vision", "subGroups": subgroups} | changes
    pods = _launched(CARD, annotations={"pod-group-name": "train"}, schedulerName=KAI)
    for each, name in zip(pods, ("leaders", "workers", "workers"), strict=True):
        each["metadata"]["labels"] = {"kai.scheduler/subgroup-name": name}
    return Made([thing("scheduling.run.ai/v2alpha2", "PodGroup", spec)], pods)


def kueue(annotations=None):
    annotations = {"kueue.x-k8s.io/pod-group-total-count": "3"} | (annotations or {})
    labels = {"kueue.x-k8s.io/pod-group-name": "train"}
    return Made([], _launched(CARD, labels=labels, annotations=annotations))


def kubernetes_1_35():
    groups = [{"name": "all", "policy": {"gang": {"minCount": 3}}}]
    workload = thing("scheduling.k8s.io/v1alpha1", "Workload", {"podGroups": groups})
    return Made([workload], _launched(CARD, workloadRef={"name": "train", "podGroup": "all"}))


def kubernetes_1_36(**changes):
    spec = {"schedulingPolicy": {"gang": {"minCount": 3}}} | changes
    group = thing("scheduling.k8s.io/v1alpha2", "PodGroup", spec)
    return Made([group], _launched(CARD, schedulingGroup={"podGroupName": "train"}))


def _job_pods(job, count, limits, scheduler, labels=None):
    name = job["metadata"]["name"]
    return [
        member(
            f"{name}-{n}-x{n}",
            limits,
            labels={"batch.kubernetes.io/job-name": name, JOB_INDEX: str(n)} | (labels or {}),
            annotations={JOB_INDEX: str(n)},
            owner=job,
            schedulerName=scheduler,
        )
        for n in range(count)
    ]


def _job_spec(count, limits):
    counts = {"parallelism": count, "completions": count, "completionMode": "Indexed"}
    return counts | {"template": template(limits)}


def job(scheduler=KAI, spec=None, **metadata):
    made = thing("batch/v1", "Job", _job_spec(3, CARD) | (spec or {}), **metadata)
    return Made([made], _job_pods(made, 3, CARD, scheduler))


def job_set(scheduler=KAI, limits=CARD, workers=None, spec=None, **metadata):
    """A driver, and two Jobs of two workers."""
    parts = {"driver": (1, 1, CPU), "workers": (2, 2, limits)}
    jobs, pods = [], []
    for role, (copies, count, resources) in parts.items():
        made = {"spec": _job_spec(count, resources)}
        jobs.append({"name": role, "replicas": copies, "template": made})
        for copy in range(copies):
            labels = {
                "jobset.sigs.k8s.io/jobset-name": "train",
                "jobset.sigs.k8s.io/replicatedjob-name": role,
                "jobset.sigs.k8s.io/job-index": str(copy),
            }
            owner = thing("batch/v1", "Job", {}, name=f"train-{role}-{copy}")
            pods += _job_pods(owner, count, resources, scheduler, labels)
    jobs[1] |= workers or {}
    spec = {"replicatedJobs": jobs} | (spec or {})
    return Made([thing("jobset.x-k8s.io/v1alpha2", "JobSet", spec, **metadata)], pods)


def leader_worker_set(scheduler=KAI, replicas=1, **changes):
    group = {"size": 3, "leaderTemplate": template(CPU), "workerTemplate": template(CARD)}
    spec = {"replicas": replicas, "leaderWorkerTemplate": group} | changes
    pods = [
        member(
            f"train-{copy}-{n}",
            CARD if n else CPU,
            labels={
                "leaderworkerset.sigs.k8s.io/name": "train",
                "leaderworkerset.sigs.k8s.io/group-index": str(copy),
                "leaderworkerset.sigs.k8s.io/worker-index": str(n),
            },
            annotations={"leaderworkerset.sigs.k8s.io/size": "3"},
            owner=thing("apps/v1", "StatefulSet", {}, name=f"train-{copy}" if n else "train"),
            schedulerName=scheduler,
        )
        for copy in range(replicas)
        for n in range(3)
    ]
    return Made([thing("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec)], pods)


def kubeflow(kind="PyTorchJob", scheduler=KAI, workers=2, **changes):
    is_mpi = kind == "MPIJob"
    parts = {"Launcher" if is_mpi else "Master": (1, CPU), "Worker": (workers, CARD)}
    specs = {role: {"replicas": n, "template": template(r)} for role, (n, r) in parts.items()}
    spec = {f"{kind.removesuffix('Job').lower()}ReplicaSpecs": specs} | changes
    made = thing("kubeflow.org/v2beta1" if is_mpi else "kubeflow.org/v1", kind, spec)
    pods = []
    for role, (count, resources) in parts.items():
        for n in range(count):
            labels = {
                "job-name": "train",
                "operator-name": "mpi-operator" if is_mpi else f"{kind.lower()}-controller",
                "job-role" if is_mpi else "replica-type": role.lower(),
                "replica-index": str(n),
            }
            launching = thing("batch/v1", "Job", {}, name="train-launcher")
            pods.append(
                member(
                    f"train-{role.lower()}-{n}",
                    resources,
                    labels={f"training.kubeflow.org/{k}": v for k, v in labels.items()},
                    owner=launching if role == "Launcher" else made,
                    schedulerName=scheduler,
                )
            )
    return Made([made], pods)


def ray(scheduler=KAI, limits=CARD, workers=None, spec=None, **metadata):
    """A head, and two replicas of two hosts."""
    group = {"groupName": "gpus", "replicas": 2, "numOfHosts": 2, "template": template(limits)}
    groups = {
        "headGroupSpec": {"template": template(CPU)},
        "workerGroupSpecs": [group | (workers or {})],
    }
    made = thing("ray.io/v1", "RayCluster", groups | (spec or {}), **metadata)

    def node(name, resources, **labels):
        labels = {f"ray.io/{k.replace('_', '-')}": str(v) for k, v in labels.items()}
        labels["ray.io/cluster"] = "train"
        return member(name, resources, labels=labels, owner=made, schedulerName=scheduler)

    pods = [node("train-head", CPU, group="headgroup")]
    for n, suffix in enumerate(("zq", "b7", "m2", "a9")):
        place = {"worker_group_replica_index": n // 2, "replica_host_index": n % 2}
        pods.append(node(f"train-gpus-{suffix}", limits, group="gpus", **place))
    return Made([made], pods)


def crd(example, *, with_status=False):
    """The least that makes the API server keep such objects."""
    group, _, version = example["apiVersion"].partition("/")
    plural = f"{example['kind'].lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {"name": version, "served": True, "storage": True}
    served |= {"schema": {"openAPIV3Schema": schema}}
    served |= {"subresources": {"status": {}}} if with_status else {}
    names = {"kind": example["kind"], "plural": plural}
    spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [served]}
    return thing("apiextensions.k8s.io/v1", "CustomResourceDefinition", spec, f"{plural}.{group}")
