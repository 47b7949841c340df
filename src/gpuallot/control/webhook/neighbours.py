"""Last edits of a pod or a Job, for the Kueue or the other scheduler that reads it next."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from gpuallot.control.webhook.patches import Json, route_demand
from gpuallot.dialects import BadDemandError, read_demand
from gpuallot.dialects.free_cards import heeding_fields
from gpuallot.dialects.kueue_quota import CORRECTION_NAMES, corrections, shortfalls
from gpuallot.dialects.ranges import Bounds
from gpuallot.dialects.routing import is_kueues_workload, stays
from gpuallot.model import names
from gpuallot.model.demand import PodDemand
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod


def adapt_to_neighbours(
    raw: Json, pod: Pod, patch: Sequence[Json], peers: PeersConfig
) -> list[Json]:
    """What to add to a new pod's `patch`. `pod` is `raw`, read. Raises BadDemandError."""
    is_ours = pod.spec.scheduler_name == names.SCHEDULER or any(
        edit["path"] == "/spec/schedulerName" for edit in patch
    )
    is_foreign = not (is_ours or pod.spec.node_name)
    is_queued = is_kueues_workload(pod)
    is_corrected = not CORRECTION_NAMES.isdisjoint(pod.resources_spelled())
    if not (is_foreign or is_queued or is_corrected) or pod.is_mirror or stays(pod, peers):
        return []
    edited = _patched(raw, patch)
    read = msgspec.convert(edited, Pod)
    demand, more = read_demand(read), []
    if is_queued:
        more += _corrected(edited, demand, peers)
    elif is_corrected:
        _refuse_forgery(pod, demand, peers)
        more += _with_corrections(edited, {})
    if is_foreign and demand:
        fields = heeding_fields(read, demand, edited["spec"]).items()
        more += [{"op": "add", "path": f"/spec/{field}", "value": value} for field, value in fields]
    return more


def correct_job(raw: Json, peers: PeersConfig, bounds: Bounds) -> list[Json]:
    """For a new Job that Kueue queues. It only adds, so applying the manifest again works."""
    template = {"metadata": {}} | raw["spec"].get("template", {})
    if not template.get("spec", {}).get("containers"):
        return []
    # A bad demand is refused with its pod, where every other Job's is.
    with suppress(BadDemandError):
        if not stays(msgspec.convert(template, Pod), peers):
            admitted = _patched(template, route_demand(template, peers, bounds=bounds))
            patch = _corrected(template, read_demand(msgspec.convert(admitted, Pod)), peers)
            return [edit | {"path": f"/spec/template{edit['path']}"} for edit in patch]
    return []


def _corrected(raw: Json, demand: PodDemand | None, peers: PeersConfig) -> list[Json]:
    bare = msgspec.convert(_patched(raw, _with_corrections(raw, {})), Pod)
    try:
        return _with_corrections(raw, corrections(shortfalls(bare, demand, peers)))
    except ValueError:
        # The API server refuses such a figure next.
        return []


def _refuse_forgery(pod: Pod, demand: PodDemand | None, peers: PeersConfig) -> None:
    """In a template that we never saw, a tenant could take any amount off Kueue's count."""
    try:
        short = shortfalls(pod, demand, peers)
    except ValueError:
        return
    for measure, amount in short.items():
        name = f"{names.OVERCOUNTED_PREFIX}{measure}"
        if amount > 0 and name in pod.resources_asked():
            problem = f"with {name} Kueue counts less than the pod asks for; remove it"
            raise BadDemandError("spec.containers", problem)


def _with_corrections(raw: Json, wanted: Mapping[str, str]) -> list[Json]:
    """Give the first container these, and take all others away."""
    patch = []
    for field in ("initContainers", "containers"):
        for index, container in enumerate(raw["spec"].get(field, ())):
            own = wanted if (field, index) == ("containers", 0) else {}
            before = container.get("resources", {})
            after = dict(before)
            for side in ("limits", "requests"):
                given = before.get(side, {})
                amounts = {k: v for k, v in given.items() if k not in CORRECTION_NAMES} | dict(own)
                if amounts != given:
                    after[side] = amounts
            if after != before:
                path = f"/spec/{field}/{index}/resources"
                patch.append({"op": "add", "path": path, "value": after})
    return patch


def _patched(raw: Json, patch: Sequence[Json]) -> Json:
    """Our own patches only set and remove the keys of objects."""
    result = copy.deepcopy(raw)
    for edit in patch:
        *steps, last = (step.replace("~1", "/") for step in edit["path"].split("/")[1:])
        parent = result
        for step in steps:
            parent = parent[int(step)] if isinstance(parent, list) else parent[step]
        if edit["op"] == "remove":
            del parent[last]
        else:
            parent[last] = copy.deepcopy(edit["value"])
    return result
