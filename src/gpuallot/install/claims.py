"""What Dynamic Resource Allocation needs in the cluster, beside the agents' slices."""

from typing import Any, Final

from gpuallot.model import claims
from gpuallot.model.config import Config

_GROUP: Final = "resource.k8s.io"

# (API group, resources, verbs). Given whatever the setting, since claims outlive a change of it.
AGENT_RULES: Final = (
    (_GROUP, "resourceclaims", "get"),  # The kubelet names a claim, and not what it holds.
    (_GROUP, "resourceslices", "list watch create update delete"),
)
CONTROL_RULES: Final = (
    (_GROUP, "resourceclaims", "get list watch"),
    (_GROUP, "resourceclaims/status", "patch"),  # Undoes an allocation that collides with a grant.
    (_GROUP, "resourceclaimtemplates", "get create"),
)
VIEWER_RULES: Final = ((_GROUP, "resourceclaims", "get list watch"),)

# For the webhook's rule `claims`, on a pod's creation, with `failurePolicy: Ignore`: the claims
# may be for other devices, and the node checks a pod that slips past.
HAS_CLAIMS: Final = (
    "has(object.spec.resourceClaims) && !has(object.spec.nodeName) && "
    "object.spec.schedulerName == 'default-scheduler'"
)


def device_classes(config: Config) -> list[dict[str, Any]]:
    """Only for an API server that serves them."""
    ours = f"device.driver == '{claims.CARD_DRIVER}'"
    kind = f"device.attributes['{claims.CARD_DRIVER}'].type"
    selectors = {claims.TICKET_CLASS: f"device.driver == '{claims.TICKET_DRIVER}'"}
    if config.claims.nvidia_classes:
        selectors[claims.GPU_CLASS] = f"{ours} && {kind} == 'gpu'"
        selectors[claims.MIG_CLASS] = f"{ours} && {kind} == 'mig'"
    return [
        {
            "apiVersion": claims.API_VERSION,
            "kind": "DeviceClass",
            "metadata": {"name": name},
            "spec": {"selectors": [{"cel": {"expression": expression}}]},
        }
        for name, expression in selectors.items()
    ]
