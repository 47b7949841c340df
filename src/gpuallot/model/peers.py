"""Settings for a cluster that had, or still has, another GPU manager."""

from typing import Annotated

from msgspec import Meta

from gpuallot.model.objects import Value


class PeersConfig(Value, frozen=True, forbid_unknown_fields=True):
    keep_nodes: Annotated[
        dict[str, str],
        Meta(description="Nodes with any of these labels stay with the old manager."),
    ] = {}
    memory_scaling: Annotated[
        float, Meta(ge=0.01, le=100, description="Shares may add up to this times a card's memory.")
    ] = 1.0
    compute_scaling: Annotated[
        float, Meta(ge=0.01, le=100, description="The same for its compute.")
    ] = 1.0
