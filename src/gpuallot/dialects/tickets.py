"""A pod's tickets as DRA claims, in place of the device plugin's."""

from typing import Any, Final

from msgspec.structs import replace

from gpuallot.model import claims, names
from gpuallot.model.demand import Demand
from gpuallot.model.pod import ClaimUse, Pod, Resources

_ENTRY: Final = "gpuallot-{}"


def without_nvidia_gpu(resources: Resources, demand: Demand | None) -> Resources:
    """The same whole cards, under a name that no kubelet device counts."""
    if not demand or str(resources.spelled.get(names.NVIDIA_GPU, 0)) == "0":
        return resources
    cards = {names.CARDS: str(demand.cards)}
    limits, requests = (
        {name: value for name, value in side.items() if name != names.NVIDIA_GPU} | cards
        for side in (resources.limits, resources.requests)
    )
    return replace(resources, limits=limits, requests=requests)


class TicketClaims:
    """Gives out one entry of `resourceClaims` to each container, so each has its own CDI name.

    Entries that came with the pod are dropped first: it may be a copy, or have gained a container.
    """

    def __init__(self, pod: Pod, *, wanted: bool) -> None:
        self._wanted = wanted
        self._earlier = {
            e.name for e in pod.spec.resource_claims if e.template_name == claims.TICKET_TEMPLATE
        }
        self._given: list[str] = []

    def exchange(self, resources: Resources) -> Resources:
        """The container's resources, with a claim for the plugin's ticket if it has one."""
        uses = tuple(use for use in resources.claims if use.name not in self._earlier)
        if not (self._wanted and names.TICKET in resources.limits):
            return replace(resources, claims=uses)
        self._given.append(entry := _ENTRY.format(len(self._given)))
        limits, requests = (
            {name: value for name, value in side.items() if name != names.TICKET}
            for side in (resources.limits, resources.requests)
        )
        return Resources(limits, requests, (*uses, ClaimUse(entry)))

    def entries(self, before: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The pod's `resourceClaims`, once every container has been through `exchange`."""
        kept = [entry for entry in before if entry.get("name") not in self._earlier]
        template = {"resourceClaimTemplateName": claims.TICKET_TEMPLATE}
        return [*kept, *({"name": name, **template} for name in self._given)]
