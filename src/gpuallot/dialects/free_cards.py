"""Keep another scheduler's whole-card pods off the nodes where cards only seem free.

That scheduler counts a card that holds shares as a free `nvidia.com/gpu`. It does heed an
anti-affinity, and control labels one pod of each such node with the true number.
"""

from typing import Any, Final

import msgspec

from gpuallot.model import names
from gpuallot.model.autoscaling import FREE_CARDS_LABEL, HOSTNAME
from gpuallot.model.demand import PodDemand
from gpuallot.model.objects import LabelSelector, Requirement
from gpuallot.model.pod import Pod, PodAffinityTerm

_REQUIRED: Final = "requiredDuringSchedulingIgnoredDuringExecution"


def heeds_free_cards(pod: Pod) -> bool:
    """Whether the pod has that anti-affinity, or the gate that comes with it."""
    terms = pod.spec.affinity.pod_anti_affinity.required
    return pod.has_gate(names.FREE_CARDS_GATE) or any(map(_is_ours, terms))


def heeding_fields(pod: Pod, demand: PodDemand, spec: dict[str, Any]) -> dict[str, Any]:
    """The fields of the raw spec that change, for an unbound pod of another scheduler."""
    whole = {
        name: each.cards
        for name, each in demand.containers.items()
        if each.whole and each.constraints.resource == names.NVIDIA_GPU
    }
    cards = max(sum(whole.get(name, 0) for name in stage) for stage in demand.stages)
    if not cards or pod.belongs_to_its_node:
        return {}
    too_few = Requirement(FREE_CARDS_LABEL, "In", tuple(map(str, range(cards))))
    term = PodAffinityTerm(
        label_selector=LabelSelector(match_expressions=(too_few,)),
        topology_key=HOSTNAME,
        namespace_selector=LabelSelector(),
    )
    affinity = spec.get("affinity", {})
    shunned = affinity.get("podAntiAffinity", {})
    read = pod.spec.affinity.pod_anti_affinity.required
    pairs = zip(shunned.get(_REQUIRED, ()), read, strict=True)
    terms = [raw for raw, each in pairs if not _is_ours(each)]
    terms.append(msgspec.json.decode(msgspec.json.encode(term)))
    gates = [*spec.get("schedulingGates", ())]
    if all(gate.get("name") != names.FREE_CARDS_GATE for gate in gates):
        gates.append({"name": names.FREE_CARDS_GATE})
    wanted = {
        "affinity": affinity | {"podAntiAffinity": shunned | {_REQUIRED: terms}},
        "schedulingGates": gates,
    }
    return {field: value for field, value in wanted.items() if value != spec.get(field)}


def _is_ours(term: PodAffinityTerm) -> bool:
    expressions = term.label_selector.match_expressions if term.label_selector else ()
    return any(each.key == FREE_CARDS_LABEL and each.operator == "In" for each in expressions)
