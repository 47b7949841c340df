"""What the two webhook rules change in a pod, as JSON patches. Repeating either changes nothing."""

from typing import Any, Final, TypeAlias

import msgspec

from gpuallot.dialects import demand_or_none, is_resource, read_demand
from gpuallot.dialects.devices import with_device
from gpuallot.dialects.injector import read_injections, stray_keys
from gpuallot.dialects.nvidia import holds_replicas
from gpuallot.guard import guarded_env
from gpuallot.model import names
from gpuallot.model.config import GuardConfig
from gpuallot.model.pod import Pod, Resources

Json: TypeAlias = dict[str, Any]

_DEFAULT_SCHEDULER: Final = "default-scheduler"


def route_demand(raw: Json) -> list[Json]:
    """Give each demand its kubelet device, and the pod our scheduler. Raises BadDemandError."""
    pod = msgspec.convert(raw, Pod)
    patch: list[Json] = []
    if pod.grant_text is not None:
        # It was copied from another pod, or forged.
        key = names.GRANT.replace("/", "~1")
        patch.append({"op": "remove", "path": f"/metadata/annotations/{key}"})
    if pod.is_mirror:
        # The kubelet runs the file, not this copy, so edits would only mislead.
        return patch
    demand = read_demand(pod)
    # Their devices then travel in a CDI spec, which fails closed as NRI doesn't.
    annotated = read_injections(pod) if demand else {}
    spelled = False
    for field, index, container in pod.containers():
        wanted = demand.containers.get(container.name) if demand else None
        resources = with_device(container.resources, wanted)
        if wanted is None and container.name in annotated:
            ticket = {names.TICKET: "1"}
            resources = Resources(resources.limits | ticket, resources.requests | ticket)
        spelled |= any(is_resource(k) and str(v) != "0" for k, v in resources.limits.items())
        if resources != container.resources:
            # The raw object keeps the fields that our own types leave out.
            others = raw["spec"][field][index].get("resources", {})
            value = others | {"limits": resources.limits, "requests": resources.requests}
            patch.append({"op": "add", "path": f"/spec/{field}/{index}/resources", "value": value})
    # Even with no demand: the stock scheduler would wait for names that no node advertises.
    if spelled and pod.spec.scheduler_name == _DEFAULT_SCHEDULER:
        patch.append({"op": "add", "path": "/spec/schedulerName", "value": names.SCHEDULER})
    return patch


def demand_warnings(raw: Json) -> list[str]:
    """Not refusals: a later webhook may yet add the container that an annotation names."""
    return list(stray_keys(msgspec.convert(raw, Pod)))


def guard_env(raw: Json, old: Json | None, namespace: str, config: GuardConfig) -> list[Json]:
    """Set the guard's variables in each new container that has no demand."""
    pod = msgspec.convert(raw, Pod)
    if namespace in config.exempt_namespaces or pod.is_mirror:
        return []
    demand = demand_or_none(pod)
    # A variable in the pod would override the one that the kubelet gets from the agent.
    holders = {c.name for _, _, c in pod.containers() if holds_replicas(c)}
    holders.update(demand.containers if demand else ())
    fields = ("initContainers", "containers", "ephemeralContainers")
    existing = {c["name"] for field in fields for c in (old or {}).get("spec", {}).get(field, ())}
    patch = []
    for field in fields:
        for index, container in enumerate(raw.get("spec", {}).get(field, ())):
            if container["name"] in existing | holders:
                continue
            env = container.get("env", [])
            wanted = guarded_env((entry["name"] for entry in env), config.visibility, config)
            if any(_effective(env, name) != value for name, value in wanted.items()):
                kept = [entry for entry in env if entry["name"] not in wanted]
                # First, since a later entry may refer to one of these.
                value = [{"name": name, "value": value} for name, value in wanted.items()] + kept
                patch.append({"op": "add", "path": f"/spec/{field}/{index}/env", "value": value})
    return patch


def _effective(env: list[Json], name: str) -> str | None:
    for entry in reversed(env):
        if entry["name"] == name:
            return None if "valueFrom" in entry else str(entry.get("value", ""))
    return None
