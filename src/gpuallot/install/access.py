"""Who gpuallot's three programs are to the API server, and what each may do."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from gpuallot.install import claims
from gpuallot.model import names

AGENT: Final = "gpuallot-agent"
CONTROL: Final = "gpuallot-control"
SCHEDULER: Final = "gpuallot-scheduler"

_RBAC: Final = "rbac.authorization.k8s.io"
_LEASES: Final = "coordination.k8s.io"

# (API group, resource, verbs)
_CLUSTER_RULES: Final = {
    AGENT: (
        ("", "pods", "list watch patch"),  # The patch records a grant that the agent made.
        ("", "pods/eviction", "create"),
        ("", "events", "create"),
        ("", "resourcequotas", "list"),  # For a pod that the agent places itself.
        ("", "nodes", "list watch"),
        # Removes resource names that another plugin left, and labels a miswired node. Unlike a
        # patch of the node itself, it can't change taints.
        ("", "nodes/status", "patch"),
        (names.GROUP, "gpunodes", "list watch create patch"),
        (names.GROUP, "gpureports", "create patch"),
        *claims.AGENT_RULES,
    ),
    CONTROL: (
        ("", "pods", "get list watch patch"),  # The patch wakes a waiting pod.
        ("", "pods/binding", "create"),
        ("", "pods/eviction", "create"),
        ("", "pods/status", "patch"),  # Nominates a node for a pod that preempts.
        ("", "events", "create"),
        ("", "nodes resourcequotas", "list watch"),
        ("", "resourcequotas/status", "patch"),
        ("policy", "poddisruptionbudgets", "list watch"),
        (names.GROUP, "gpunodes", "list watch"),
        *claims.CONTROL_RULES,
    ),
}
_NAMESPACE_RULES: Final = {
    AGENT: ((_LEASES, "leases", "create patch"),),
    CONTROL: ((_LEASES, "leases", "list watch"),),
}
# Bound to nobody: an administrator gives them to the users of `top`, `doctor` and `cordon`.
_PEOPLES_RULES: Final = {
    "gpuallot-viewer": (
        ("", "nodes pods resourcequotas", "get list watch"),
        (names.GROUP, "gpunodes gpureports", "get list watch"),
        (_LEASES, "leases", "get list watch"),
        (
            "admissionregistration.k8s.io",
            "mutatingwebhookconfigurations validatingadmissionpolicies "
            "validatingadmissionpolicybindings",
            "get list",
        ),
        *claims.VIEWER_RULES,
    ),
    "gpuallot-cordoner": ((names.GROUP, "gpunodes", "get list patch"),),
}
_STOCK_ROLES: Final = ("system:kube-scheduler", "system:volume-scheduler")


def username(namespace: str, account: str) -> str:
    return f"system:serviceaccount:{namespace}:{account}"


def accounts_and_roles(namespace: str) -> Iterator[dict[str, Any]]:
    for account in (AGENT, CONTROL, SCHEDULER):
        metadata = {"name": account, "namespace": namespace}
        yield {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}
    for kind, table in (("ClusterRole", _CLUSTER_RULES), ("Role", _NAMESPACE_RULES)):
        for account, rules in table.items():
            metadata = {"name": account} | ({"namespace": namespace} if kind == "Role" else {})
            yield _role(metadata, kind, rules)
            yield _binding(metadata, kind, account, account, namespace)
    for name, allowed in _PEOPLES_RULES.items():
        yield _role({"name": name}, "ClusterRole", allowed)
    for role in _STOCK_ROLES:
        metadata = {"name": role.replace("system:", "gpuallot-")}
        yield _binding(metadata, "ClusterRole", role, SCHEDULER, namespace)


def _role(
    metadata: dict[str, str], kind: str, rules: Iterable[tuple[str, str, str]]
) -> dict[str, Any]:
    return {
        "apiVersion": f"{_RBAC}/v1",
        "kind": kind,
        "metadata": metadata,
        "rules": [
            {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}
            for group, resources, verbs in rules
        ],
    }


def _binding(
    metadata: dict[str, str], kind: str, role: str, account: str, namespace: str
) -> dict[str, Any]:
    return {
        "apiVersion": f"{_RBAC}/v1",
        "kind": f"{kind}Binding",
        "metadata": metadata,
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
    }
