"""Name a pod's workload as its users do, from the pod alone, since its owners may have gone."""

import re
from collections.abc import Mapping
from typing import Final

from gpuallot.model.objects import OwnerReference
from gpuallot.model.pod import Pod

# Workloads that own their pods through another object, by the label that names them.
_BY_LABEL: Final = {
    "jobset.sigs.k8s.io/jobset-name": "jobset",
    "leaderworkerset.sigs.k8s.io/name": "leaderworkerset",
    "serving.kserve.io/inferenceservice": "inferenceservice",
}
# A CronJob adds the minutes since 1970 to its name. These are of the years 2020 to 2065, which a
# date such as 20270102 is not.
_SCHEDULED: Final = re.compile(r"(.+)-((?:2[6-9]|[34][0-9])[0-9]{6})")
# The API server takes any text as an owner, and tenants write it. Agents report only so much of it.
_OWNER: Final = re.compile(r"[A-Za-z][A-Za-z0-9-]{0,62}/[A-Za-z0-9._:-]*")
_NAME_CHARACTERS: Final = 253
_JOB_NAMES: Final = ("job-name", "batch.kubernetes.io/job-name")
# Controllers give each pod, revision or run its own value of these.
_PASSING: Final = frozenset(
    {
        "pod-template-hash",
        "pod-template-generation",
        "rollouts-pod-template-hash",
        "controller-revision-hash",
        "controller-uid",
        "batch.kubernetes.io/controller-uid",
        "batch.kubernetes.io/job-completion-index",
        "apps.kubernetes.io/pod-index",
        "statefulset.kubernetes.io/pod-name",
        "training.kubeflow.org/replica-index",
        "jobset.sigs.k8s.io/job-index",
        "jobset.sigs.k8s.io/job-global-index",
        "jobset.sigs.k8s.io/job-key",
        "leaderworkerset.sigs.k8s.io/group-index",
        "leaderworkerset.sigs.k8s.io/group-key",
        "leaderworkerset.sigs.k8s.io/worker-index",
    }
)


def workload_of(*, name: str, labels: Mapping[str, str], owner: OwnerReference | None) -> str:
    """The top owner of the pod with this name and controller, as in `deploy/serve`."""
    if owner is None or owner.kind == "Node":
        return f"pod/{name}"
    for label, kind in _BY_LABEL.items():
        if label in labels:
            return f"{kind}/{labels[label]}"
    owner_name = owner.name[:_NAME_CHARACTERS]
    if not _OWNER.fullmatch(f"{owner.kind}/{owner_name}"):
        return f"pod/{name}"
    revision = f"-{labels.get('pod-template-hash')}"
    if owner.kind == "ReplicaSet" and owner_name.endswith(revision):
        return f"deploy/{owner_name.removesuffix(revision)}"
    run = _SCHEDULED.fullmatch(owner_name) if owner.kind == "Job" else None
    return f"cronjob/{run[1]}" if run else f"{owner.kind.lower()}/{owner_name}"


def controller_of(pod: Pod) -> OwnerReference | None:
    """The owner that manages the pod."""
    return next((owner for owner in pod.metadata.owner_references if owner.controller), None)


def workload_of_pod(pod: Pod) -> str:
    """The pod's top owner, as in `deploy/serve`."""
    return workload_of(name=pod.name, labels=pod.metadata.labels, owner=controller_of(pod))


def lasting_labels(labels: Mapping[str, str], workload: str) -> dict[str, str]:
    """A pod's labels, less those by which it differs from its workload's other pods."""
    of_one_run = _JOB_NAMES if workload.startswith("cronjob/") else ()
    return {k: v for k, v in labels.items() if k not in _PASSING and k not in of_one_run}
