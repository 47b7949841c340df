"""The cluster objects that gpuallot needs, built from the names that its code uses."""

from typing import Any

from gpuallot.install.access import accounts_and_roles
from gpuallot.install.admission import grant_policy, webhooks
from gpuallot.install.claims import device_classes
from gpuallot.install.crd import gpu_node_crd, gpu_report_crd
from gpuallot.model.config import Config


def cluster_objects(
    config: Config, webhook_url: str, ca_pem: bytes, claims: bool = False
) -> list[dict[str, Any]]:
    """Everything but the processes themselves, in an order in which it can be applied.

    `claims` adds what DRA needs, for an API server that serves it.
    """
    # The agent needs the host's sockets and folders.
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    metadata = {"name": config.namespace, "labels": labels}
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata},
        gpu_node_crd(),
        gpu_report_crd(),
        *accounts_and_roles(config.namespace),
        *grant_policy(config.namespace),
        *(device_classes(config) if claims else ()),
        webhooks(config, webhook_url, ca_pem, claims),
    ]
