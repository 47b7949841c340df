"""Which pods claim an IMEX channel of NVIDIA's ComputeDomain driver, for NVLink between nodes.

Control doesn't see that driver's devices. It has one channel on a node, for one domain at a time.
"""

from collections.abc import Collection, Iterable
from typing import Final

from gpuallot.model.claims import DeviceClaim, ResourceClaim, claim_names, has_own_claims
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod, PodClaim
from gpuallot.scheduling.holdings import PodInfo

CHANNEL_CLASS: Final = "compute-domain-default-channel.nvidia.com"
_DRIVER: Final = "compute-domain.nvidia.com"
# The driver puts the ComputeDomain's UID on the nodes that serve it.
_NODE_LABEL: Final = "resource.nvidia.com/computeDomain"
_REMEMBERED: Final = 4096


class Channels:
    """The ComputeDomain of each template or claim that is known to ask for a channel."""

    def __init__(self) -> None:
        # Rises with each that is learnt.
        self.version = 0
        self._domains: dict[tuple[str, str], str] = {}

    def learn(self, pod: Pod, claims: Iterable[ResourceClaim]) -> None:
        """Look for a channel among the pod's own claims."""
        made, by_name = claim_names(pod), {claim.name: claim for claim in claims}
        for entry in pod.spec.resource_claims:
            if claim := by_name.get(made.get(entry.name, "")):
                self.note(pod.namespace, _source(entry), claim.spec.devices)

    def note(self, namespace: str, name: str, devices: DeviceClaim) -> None:
        """Remember what the template or claim of that name asks for."""
        options = (option for request in devices.requests for option in request.options)
        if not any(option.device_class_name == CHANNEL_CLASS for option in options):
            return
        given = (each.opaque.parameters for each in devices.config if each.opaque.driver == _DRIVER)
        ids = (each.get("domainID") for each in given if isinstance(each, dict))
        domain = str(next(filter(None, ids), f"{namespace}/{name}"))
        if self._domains.pop((namespace, name), None) != domain:
            self.version += 1
        self._domains[namespace, name] = domain
        if len(self._domains) > _REMEMBERED:
            del self._domains[next(iter(self._domains))]

    def of(self, pod: Pod) -> str:
        """The ComputeDomain whose channel the pod claims, or empty."""
        for entry in pod.spec.resource_claims:
            if domain := self._domains.get((pod.namespace, _source(entry))):
                return domain
        return ""

    def serves_another(self, domain: str, node: Node | None, pods: Collection[PodInfo]) -> bool:
        """Whether the node's channel is taken by one of these pods, for another ComputeDomain."""
        claiming = [info.pod for info in pods if has_own_claims(info.pod)]
        known = set(filter(None, map(self.of, claiming)))
        if known:
            return known != {domain}
        # Only the label tells of pods from before our start. It outlasts them for a moment.
        labelled = node.metadata.labels.get(_NODE_LABEL, domain) if node else domain
        return bool(claiming) and labelled != domain


def _source(entry: PodClaim) -> str:
    return entry.template_name or entry.claim_name or ""
