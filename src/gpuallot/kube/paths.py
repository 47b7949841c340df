"""Where the API server keeps what we use."""

import re
from typing import Final

from gpuallot.model import claims, names
from gpuallot.model.pod import Pod

PODS: Final = "/api/v1/pods"
NODES: Final = "/api/v1/nodes"
NAMESPACES: Final = "/api/v1/namespaces"
QUOTAS: Final = "/api/v1/resourcequotas"
LIMIT_RANGES: Final = "/api/v1/limitranges"
GPU_NODES: Final = f"/apis/{names.API_VERSION}/gpunodes"
GPU_REPORTS: Final = f"/apis/{names.API_VERSION}/gpureports"
GPU_ACCOUNTS: Final = f"/apis/{names.API_VERSION}/gpuaccounts"
BUDGETS: Final = "/apis/policy/v1/poddisruptionbudgets"
LEASES: Final = "/apis/coordination.k8s.io/v1/leases"
DRA: Final = f"/apis/{claims.API_VERSION}"
CLAIMS: Final = f"{DRA}/resourceclaims"
CLASSES: Final = f"{DRA}/deviceclasses"
SLICES: Final = f"{DRA}/resourceslices"
ADMISSION: Final = "/apis/admissionregistration.k8s.io/v1"

# A pod that finishes leaves a watch with this selector, just as a deleted one does.
UNFINISHED: Final = "status.phase!=Succeeded,status.phase!=Failed"
OURS_SUCCEEDED: Final = f"status.phase=Succeeded,spec.schedulerName={names.SCHEDULER}"


def is_name(text: str) -> bool:
    """Whether it can stand in a path. A webhook sees names before the API server checks them."""
    return re.fullmatch(r"[a-z0-9][-.a-z0-9]{0,252}", text) is not None


def gpu_usages(namespace: str | None) -> str:
    within = f"/namespaces/{namespace}" if namespace else ""
    return f"/apis/{names.API_VERSION}{within}/gpuusages"


def leases(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


def pods(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


def quotas(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/resourcequotas"


def limit_ranges(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/limitranges"


def claims_in(namespace: str) -> str:
    return f"{DRA}/namespaces/{namespace}/resourceclaims"


def claim_named(namespace: str, name: str) -> str:
    return f"{claims_in(namespace)}/{name}"


def claim_templates(namespace: str) -> str:
    return f"{DRA}/namespaces/{namespace}/resourceclaimtemplates"


def pod_named(namespace: str, name: str) -> str:
    return f"{pods(namespace)}/{name}"


def pod(of: Pod) -> str:
    return pod_named(of.namespace, of.name)
