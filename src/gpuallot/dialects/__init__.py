"""Pod to demand. The webhook, the extender, the agent and `plan` all read pods through here."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from msgspec.structs import replace

from gpuallot.dialects import hami, injector, links, native, nvidia, tkestack
from gpuallot.dialects.fields import BadDemandError, Limits
from gpuallot.model import names
from gpuallot.model.demand import Demand, PodDemand, Policy
from gpuallot.model.pod import Pod

__all__ = [
    "DEMAND_ANNOTATIONS",
    "FOREIGN_RESOURCES",
    "RESOURCES",
    "BadDemandError",
    "demand_or_none",
    "is_resource",
    "read_demand",
]

# Other managers' names: they stay on the pod, and no node advertises them.
FOREIGN_RESOURCES: Final = (*tkestack.RESOURCES, *hami.RESOURCES)
RESOURCES: Final = (*native.RESOURCES, names.NVIDIA_GPU, *FOREIGN_RESOURCES)
DEMAND_ANNOTATIONS: Final = (*native.ANNOTATIONS, *tkestack.ANNOTATIONS, *hami.ANNOTATIONS)

_DIALECTS: Final = (
    (native.AMOUNTS, native.read),
    (tkestack.AMOUNTS, tkestack.read),
    (hami.AMOUNTS, hami.read),
)


def is_resource(name: str) -> bool:
    """Whether a dialect reads it. MIG profiles are a family, which `RESOURCES` can't list."""
    return name in RESOURCES or nvidia.is_mig(name)


def read_demand(pod: Pod, default_policy: Policy = Policy.FIT) -> PodDemand | None:
    """The pod's demand, or None where it asks for no card. Raises BadDemandError."""
    demands: dict[str, Demand] = {}
    spelled: set[str] = set()
    bursts: dict[str, int] = {}
    annotations = pod.metadata.annotations
    for field, index, container in pod.containers():
        limits = Limits(container, f"spec.{field}[{index}]")
        spelled.update(filter(is_resource, limits.spelled))
        if demand := _read_container(limits):
            demands[container.name] = demand
            if burst := _read_burst(demand, limits, annotations):
                bursts[container.name] = burst
    if not demands:
        return None
    native.refuse_misspelt_annotations(annotations)
    constraints = replace(
        hami.read_constraints(annotations), models=native.read_models(annotations)
    )
    return PodDemand(
        {
            name: replace(d, constraints=replace(constraints, resource=d.constraints.resource))
            for name, d in demands.items()
        },
        pod.stages(),
        native.read_policy(annotations, default_policy),
        frozenset(spelled),
        bursts,
        required=links.read_required(annotations),
        preferred=links.read_preferred(annotations),
        fabric=links.read_fabric(annotations),
        borrowers=injector.read_borrowers(pod, demands),
    )


def demand_or_none(pod: Pod, default_policy: Policy = Policy.FIT) -> PodDemand | None:
    """For bookkeeping, where a bad demand is as good as none: it can never be granted."""
    with suppress(BadDemandError):
        return read_demand(pod, default_policy)
    return None


def _read_burst(demand: Demand, limits: Limits, annotations: Mapping[str, str]) -> int:
    """The percent that a capped share may rise to on an idle card; 0 for a hard cap."""
    asked = native.read_burst(annotations)
    if not demand.compute or asked is False:
        return 0
    stated = tkestack.read_core_limit(annotations) if limits.amount(tkestack.CORE) else 0
    ceiling = stated or (100 if asked or limits.amount(hami.CORES) else 0)
    return ceiling if ceiling > demand.compute else 0


def _read_container(limits: Limits) -> Demand | None:
    native.refuse_unknown_resources(limits)
    if instances := nvidia.read_mig(limits):
        for name in RESOURCES:
            if name != names.TICKET and limits.amount(name):
                profile = instances.constraints.resource
                limits.refuse(name, f"can't be combined with {profile}, which is taken whole")
        return instances
    cards = nvidia.read_cards(limits)
    # tkestack never reads nvidia.com/gpu, so a zero that a chart left there cancels nothing.
    if cards == 0 and (names.CARDS in limits or not limits.amount(tkestack.CORE)):
        return None
    spoken = []
    for amounts, read in _DIALECTS:
        # The other managers take 0 to mean unset, and charts often leave such zeros in.
        used = [n for n in amounts if limits.amount(n) or (n in limits and n in native.AMOUNTS)]
        if used:
            spoken.append((used[0], read))
    if len(spoken) > 1:
        limits.refuse(
            spoken[1][0],
            f"can't be combined with {spoken[0][0]}, which is another dialect; "
            f"write memory and compute in one, such as {names.MEMORY} and {names.COMPUTE}",
        )
    if spoken:
        return spoken[0][1](limits, cards or None)
    return Demand(cards, whole=True) if cards else None
