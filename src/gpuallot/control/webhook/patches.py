"""What the webhook's rules change in a pod, as JSON patches. Repeating any changes nothing."""

from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

import msgspec
from msgspec.structs import replace

from gpuallot.dialects import BadDemandError, demand_or_none, is_resource, read_demand
from gpuallot.dialects.advice import advice, scheduler_advice
from gpuallot.dialects.devices import with_device
from gpuallot.dialects.gangs.templates import workload_warnings
from gpuallot.dialects.injector import read_injections
from gpuallot.dialects.nvidia import holds_replicas
from gpuallot.dialects.ranger import kept_defaults
from gpuallot.dialects.ranges import UNBOUNDED, Bounds, defaults_taken, within_bounds
from gpuallot.dialects.routing import (
    DEFAULT_SCHEDULER,
    confined,
    is_kueues_workload,
    opts_out,
    stays,
    takes_over,
)
from gpuallot.dialects.terms import Environments, environments, variables, with_terms
from gpuallot.dialects.tickets import TicketClaims
from gpuallot.dialects.unread import Offered, left_outside
from gpuallot.guard import guarded_env
from gpuallot.model import names
from gpuallot.model.config import Config, GuardConfig
from gpuallot.model.objects import Object
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod, Resources
from gpuallot.model.tickets import REQUESTS_PER_CLAIM, Carrier
from gpuallot.unstartable import refuse_unstartable

Json: TypeAlias = dict[str, Any]
NodeLabels: TypeAlias = Callable[[str], Mapping[str, str]]

_DEFAULTS: Final = Config()
_NO_PEERS: Final = PeersConfig()
_TO_OUR_SCHEDULER: Final = {"op": "add", "path": "/spec/schedulerName", "value": names.SCHEDULER}


def _unlabelled(_: str) -> Mapping[str, str]:
    return {}


def route_demand(
    raw: Json,
    peers: PeersConfig = _NO_PEERS,
    opted_out: bool = False,
    node_labels: NodeLabels | None = None,
    carrier: Carrier = Carrier.PLUGIN,
    suffix: str = "",
    bounds: Bounds = UNBOUNDED,
) -> list[Json]:
    """Give each demand its ticket, and the pod our scheduler. Raises BadDemandError.

    `carrier` is the best that every node has. `suffix` makes the name of a new claim unique.
    """
    given = msgspec.convert(raw, Pod)
    # The kubelet runs a mirror's file, not this copy, so edits would only mislead.
    if given.is_mirror or stays(given, peers, (node_labels or _unlabelled)(given.spec.node_name)):
        return [_remove(k) for k in (names.GRANT, names.TERMS) if k in given.metadata.annotations]
    pod = with_terms(given, peers, _environments(raw), opted_out)
    ours, renamed = takes_over(pod, peers, opted_out), peers.resource_names
    pod = within_bounds(pod, bounds, ours=ours)
    patch = _annotate(given.metadata.annotations, pod.metadata.annotations)
    demand = read_demand(pod)
    # Their devices then travel in a CDI spec, which fails closed as NRI doesn't.
    annotated = read_injections(pod) if demand else {}
    expected = variables(pod, demand) if demand else {}
    ticketed = {*demand.containers, *annotated} if demand else set()
    # Only our own bind can write the status before the kubelet sees the pod.
    fits_status = ours and not pod.spec.node_name and len(ticketed) <= REQUESTS_PER_CLAIM
    in_spec = carrier is Carrier.SPEC or (carrier is Carrier.STATUS and not fits_status)
    # Kueue admits no workload that names a claim. Its gate comes after our first call, and brings
    # a second. A group's roles are counted before that, so those pods are known by their labels.
    in_spec = in_spec and not is_kueues_workload(pod)
    tickets = TicketClaims(pod, suffix if in_spec else None)
    names_our_resources = False
    for (field, index, container), (_, _, before) in zip(
        pod.containers(), given.containers(), strict=True
    ):
        wanted = demand.containers.get(container.name) if demand else None
        resources = with_device(container.resources, wanted, renamed)
        if wanted is None and container.name in annotated:
            ticket = {names.TICKET: "1"}
            resources = replace(
                resources, limits=resources.limits | ticket, requests=resources.requests | ticket
            )
        names_our_resources |= any(
            is_resource(k, renamed) and str(v) != "0" for k, v in resources.limits.items()
        )
        # The raw object keeps the fields that our own types leave out.
        path, whole = f"/spec/{field}/{index}", raw["spec"][field][index]
        resources = tickets.exchange(resources, needs_ticket=container.name in ticketed)
        if resources != before.resources:
            value = _spelled_out(resources, whole.get("resources", {}))
            patch.append({"op": "add", "path": f"{path}/resources", "value": value})
        env = whole.get("env", [])
        known = {entry["name"] for entry in env}
        if unset := {k: v for k, v in expected.get(container.name, {}).items() if k not in known}:
            patch.append(_set_env(path, env, unset))
    for field, entries in tickets.fields(raw["spec"]).items():
        patch.append({"op": "add", "path": f"/spec/{field}", "value": entries})
    # Even with no demand: the stock scheduler would wait for names that no node advertises.
    if names_our_resources and pod.spec.scheduler_name != names.SCHEDULER and ours:
        patch.append(_TO_OUR_SCHEDULER)
    return patch


def demand_warnings(
    raw: Json,
    config: Config = _DEFAULTS,
    opted_out: bool = False,
    node_labels: NodeLabels | None = None,
    offered: Offered = lambda _: False,
    bounds: Bounds = UNBOUNDED,
) -> list[str]:
    pod, env, peers = msgspec.convert(raw, Pod), _environments(raw), config.peers
    if stays(pod, peers, (node_labels or _unlabelled)(pod.spec.node_name)):
        return []
    warnings = list(advice(pod, config, offered, env))
    try:
        asked = with_terms(pod, peers, env, opted_out)
        pod = within_bounds(asked, bounds, ours=takes_over(pod, peers, opted_out))
        demand = read_demand(pod)
    except BadDemandError:
        return warnings
    if demand is None:
        return warnings
    warnings += [*kept_defaults(pod, peers.resource_names), *defaults_taken(asked, pod)]
    return [*warnings, *scheduler_advice(pod, demand, peers, opted_out)]


def template_warnings(raw: Json, config: Config, offered: Offered) -> list[str]:
    """For a workload. What is said of its pods goes only to the controller that makes them."""
    spec = raw["spec"].get("jobTemplate", raw)["spec"]
    template = spec.get("template", {})
    own = msgspec.convert(raw, Object).metadata
    given = template | {"metadata": template.get("metadata", {}) | {"namespace": own.namespace}}
    pod = msgspec.convert(given, Pod)
    if stays(pod, config.peers):
        return []
    warnings = demand_warnings(given, config, offered=offered)
    try:
        refuse_unstartable(pod, own.namespace, config)
    except BadDemandError as error:
        warnings.insert(0, f"its pods will be refused: {error}")
    of_gang = workload_warnings(raw.get("kind", ""), spec, pod, config.peers)
    return [*left_outside(own, [pod]), *warnings, *of_gang]


def route_plain(raw: Json, namespace: str, config: Config) -> list[Json]:
    """Send a pod without GPUs to our scheduler, which keeps it from stranding cards."""
    pod = msgspec.convert(raw, Pod)
    excepted = (
        namespace in ("kube-system", config.namespace, *config.guard.exempt_namespaces)
        or pod.spec.scheduler_name != DEFAULT_SCHEDULER
        or pod.spec.node_name
        or pod.belongs_to_its_node
        or opts_out(pod)
        or confined(pod, config.peers)
        or any(holds_replicas(container) for _, _, container in pod.containers())
        or demand_or_none(pod)
    )
    return [_TO_OUR_SCHEDULER] if config.control.route_all_pods and not excepted else []


def route_claims(pod: Pod, peers: PeersConfig) -> list[Json]:
    """For a pod with claims of its own for cards, so that they are checked before it is bound."""
    stock = pod.spec.scheduler_name == DEFAULT_SCHEDULER and not pod.spec.node_name
    return [_TO_OUR_SCHEDULER] if stock and not opts_out(pod) and not confined(pod, peers) else []


def guard_env(
    raw: Json, old: Json | None, namespace: str, config: GuardConfig, peers: PeersConfig = _NO_PEERS
) -> list[Json]:
    """Set the guard's variables in each new container that has no demand."""
    pod = msgspec.convert(raw, Pod)
    if namespace in config.exempt_namespaces or pod.is_mirror or confined(pod, peers):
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
                patch.append(_set_env(f"/spec/{field}/{index}", env, wanted))
    return patch


def _spelled_out(resources: Resources, raw: Json) -> Json:
    others = {key: value for key, value in raw.items() if key != "claims"}
    uses = {"claims": list(map(msgspec.to_builtins, resources.claims))} if resources.claims else {}
    return others | {"limits": resources.limits, "requests": resources.requests} | uses


def _annotate(before: Mapping[str, str], after: Mapping[str, str]) -> list[Json]:
    """A grant or terms that came with the pod were copied from another, or forged."""
    patch = [_remove(key) for key in before if key not in after]
    if any(before.get(key) != value for key, value in after.items()):
        return [{"op": "add", "path": "/metadata/annotations", "value": after}]
    return patch


def _remove(annotation: str) -> Json:
    return {"op": "remove", "path": f"/metadata/annotations/{annotation.replace('/', '~1')}"}


def _set_env(container_path: str, env: list[Json], wanted: Mapping[str, str]) -> Json:
    kept = [entry for entry in env if entry["name"] not in wanted]
    # First, since a later entry may refer to one of these.
    value = [{"name": name, "value": value} for name, value in wanted.items()] + kept
    return {"op": "add", "path": f"{container_path}/env", "value": value}


def _environments(raw: Json) -> Environments:
    spec = raw.get("spec", {})
    return environments((*spec.get("initContainers", ()), *spec.get("containers", ())))


def _effective(env: list[Json], name: str) -> str | None:
    for entry in reversed(env):
        if entry["name"] == name:
            return None if "valueFrom" in entry else str(entry.get("value", ""))
    return None
