"""Fix a new pod's terms: the settings under which its demand is read for as long as it lives.

Settings and a container's environment take effect once, when the pod is created. What they come to
is written on the pod, so every component reads one demand, whatever becomes of the settings. The
pod's own figures stay in their own units.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final, TypeAlias

import msgspec
from msgspec.structs import replace

from gpuallot.dialects import (
    RESOURCES,
    aliyun,
    background,
    hami,
    kai,
    kai_key,
    read_demand,
    renamed_in,
    terms_of,
    volcano,
)
from gpuallot.dialects.fields import (
    BadDemandError,
    annotation_field,
    comma_list,
    limits_by_container,
)
from gpuallot.dialects.ranger import unset_by_zero, without_strays
from gpuallot.dialects.routing import takes_over
from gpuallot.model import names
from gpuallot.model.demand import PodDemand
from gpuallot.model.opt_ins import BadOptInError, check_opt_ins
from gpuallot.model.peers import CARD_POLICIES, USUAL_TERMS, DefaultShare, PeersConfig, Terms
from gpuallot.model.pod import Container, Pod, PodStatus
from gpuallot.model.text import printable, quoted

# By container, the variables that have a literal value.
Environments: TypeAlias = Mapping[str, Mapping[str, str]]

_SHARING_MODE: Final = "hami-core"
_LIMITING_VARIABLES: Final = (*hami.LIMITS, *kai.LIMITS)
_NO_EFFECT: Final = {
    hami.WEIGHTS: "cards are ranked by the policy alone",
    volcano.GROUP_POLICY: f"write {names.POLICY}: spread to keep shares apart",
    kai.MPS: "shares take turns on a card, without MPS",
}


def environments(containers: Iterable[Mapping[str, Any]]) -> Environments:
    """Each container's variables, from the containers' JSON."""
    return {
        str(container.get("name")): {
            str(entry.get("name")): str(entry.get("value", ""))
            for entry in (container["env"] if isinstance(container.get("env"), list) else ())
            if isinstance(entry, dict)
        }
        for container in containers
    }


def with_terms(
    pod: Pod, peers: PeersConfig, env: Environments | None = None, opted_out: bool = False
) -> Pod:
    """A new pod as it is to be stored, less any copied grant or terms. Raises BadDemandError.

    Repeating this changes nothing.
    """
    pod = without_strays(_as_new(pod), peers.resource_names)
    # Where HAMi's count has another name, HAMi never saw a plain `nvidia.com/gpu`.
    is_hamis = names.NVIDIA_GPU not in peers.resource_names.values()
    if peers.hami.default_memory and is_hamis and takes_over(pod, peers, opted_out):
        pod = _plain_as_shares(pod, peers)
    pod = _annotated(pod, _with_spellings(_hami_terms(pod, peers, env or {}), pod, peers))
    if kai_key(pod):
        kai.refuse_two_requests(pod)
    if hami.MODE in pod.metadata.annotations or volcano.MODE in pod.metadata.annotations:
        _refuse_modes(pod)
    _refuse_bad_opt_ins(pod)
    containers = background.background_containers(pod)
    return _annotated(pod, replace(terms_of(pod), background=containers)) if containers else pod


def without_background(pod: Pod) -> Pod:
    """The pod with terms by which it has no background share. Malformed ones stay as they are."""
    try:
        terms = terms_of(pod)
    except BadDemandError:
        return pod
    return _annotated(pod, replace(terms, background=())) if terms.background else pod


def with_default_share(pod: Pod, share: DefaultShare) -> Pod:
    """The pod with a default share among its terms, if that changes its demand.

    Call it after `with_terms`. Raises BadDemandError.
    """
    shared = _annotated(pod, replace(terms_of(pod), default_share=share))
    return pod if read_demand(shared) == read_demand(pod) else shared


def with_hard_caps(pod: Pod, containers: Iterable[str]) -> Pod:
    """The pod with terms by which these containers use idle compute only if it asks to.

    Call it after `with_terms`.
    """
    terms = terms_of(pod)
    return _annotated(pod, replace(terms, hard_caps=tuple(sorted({*terms.hard_caps, *containers}))))


def adopted_terms(pod: Pod, peers: PeersConfig) -> Pod:
    """Another manager's pod, with the names and units of its figures. Its own terms are forged."""
    if pod.grant_text is not None:
        return pod
    return _annotated(pod, _with_spellings(USUAL_TERMS, pod, peers))


def variables(pod: Pod, demand: PodDemand) -> Environments:
    """What programs that were written for another manager expect to find set."""
    holders = (c for _, _, c in pod.containers() if c.name in demand.containers)
    found = {c.name: aliyun.variables(c, renamed_in(pod)) for c in holders}
    if kai_key(pod):
        found |= dict.fromkeys(kai.holders(pod), kai.VARIABLES)
    return found


def remarks(pod: Pod, demand: PodDemand, env: Environments) -> Iterator[str]:
    """A sentence for each thing in a GPU pod that another manager acts on, and we don't."""
    annotations = pod.metadata.annotations
    for key, instead in _NO_EFFECT.items():
        if annotations.get(key, "false") != "false":
            yield f"{annotation_field(key)} has no effect: {instead}"
    if kai_key(pod):
        yield from kai.remarks(pod)
    elif kai.MEMORY in annotations:
        yield f"{annotation_field(kai.MEMORY)} has no effect: the pod's resources are its demand"
    for key, known in ((hami.NODE_POLICY, tuple(hami.POLICIES)), (hami.CARD_POLICY, CARD_POLICIES)):
        for word in comma_list(annotations.get(key, ""))[: len(CARD_POLICIES)]:
            if word not in known:
                yield f"{annotation_field(key)}: {quoted(word)} is not one of {', '.join(known)}"
    yield from background.remarks(pod, demand)
    for name in (name for name, wanted in demand.containers.items() if not wanted.whole):
        yield from (f"container {quoted(name)}: {each}" for each in _of_share(env.get(name, {})))


def _of_share(given: Mapping[str, str]) -> Iterator[str]:
    if hami.is_true(given.get(hami.DISABLE_CONTROL, "")):
        yield f"{hami.DISABLE_CONTROL} doesn't lift a share's limits"
    for variable in sorted(name for name in given if name.startswith(_LIMITING_VARIABLES)):
        yield f"{printable(variable)} doesn't change a share's limits"
    if given.get(hami.CORE_POLICY, "").lower() == "disable":
        yield f"{hami.CORE_POLICY}=disable doesn't lift the cap while a neighbour is busy"


def _as_new(pod: Pod) -> Pod:
    """The pod without the status, grant, terms and plan that a copy of another pod brings along."""
    annotations = pod.metadata.annotations.copy()
    for key in (names.GRANT, names.TERMS, names.PLANNED, names.ROOM_FOR):
        annotations.pop(key, None)
    metadata = replace(pod.metadata, annotations=annotations)
    return replace(pod, metadata=metadata, status=PodStatus())


def _annotated(pod: Pod, terms: Terms) -> Pod:
    """The pod with these terms in place of its own. The usual terms are not written."""
    annotations = pod.metadata.annotations.copy()
    annotations.pop(names.TERMS, None)
    terms = terms.with_lowest_version()
    if terms != USUAL_TERMS:
        annotations[names.TERMS] = msgspec.json.encode(terms).decode()
    return replace(pod, metadata=replace(pod.metadata, annotations=annotations))


def _with_spellings(terms: Terms, pod: Pod, peers: PeersConfig) -> Terms:
    """Add the cluster's own units and names to terms that have none yet."""
    unusual = {
        name: factor
        for name, factor in (
            (hami.MEMORY, peers.hami.memory_factor),
            (volcano.MEMORY, peers.volcano.memory_factor),
            (volcano.OLD_MEMORY, peers.volcano.memory_factor),
        )
        if factor != 1
    }
    if peers.aliyun.memory_unit == "MiB":
        unusual[aliyun.MEMORY] = 1
    zeros = unset_by_zero(pod)
    if not (unusual or peers.resource_names or zeros):
        return terms
    spelled = pod.resources_spelled()
    usual = {peers.resource_names.get(name, name) for name in spelled}
    return replace(
        terms,
        memory_units={name: unit for name, unit in unusual.items() if name in usual},
        resource_names={name: to for name, to in peers.resource_names.items() if name in spelled},
        unset_by_zero=zeros,
    )


def _hami_terms(pod: Pod, peers: PeersConfig, env: Environments) -> Terms:
    config, renamed = peers.hami, peers.resource_names
    own = {name for name in hami.AMOUNTS if name not in renamed}
    own.update(name for name in renamed if renamed[name] in (*hami.AMOUNTS, names.NVIDIA_GPU))
    if own.isdisjoint(pod.resources_spelled()):
        return USUAL_TERMS
    speakers = [c.name for _, _, c in pod.containers() if c.resources.spelled.keys() & own]
    forced = (
        name
        for name in speakers
        if "force" in (config.gpu_core_policy, env.get(name, {}).get(hami.CORE_POLICY, "").lower())
    )
    return replace(
        USUAL_TERMS,
        default_memory_mib=config.default_memory,
        default_cores=config.default_cores,
        default_cards=config.default_cards,
        card_policy=config.gpu_scheduler_policy,
        hard_caps=tuple(forced),
    )


def _plain_as_shares(pod: Pod, peers: PeersConfig) -> Pod:
    """HAMi's webhook gives such a container cores too, which here mark its dialect for good."""
    terms = _with_spellings(USUAL_TERMS, pod, peers)
    each = limits_by_container(pod, terms)
    cores = {hami.CORES: str(peers.hami.default_cores or 100)}

    def shared(container: Container) -> Container:
        asked = set(each[container.name].asked(RESOURCES))
        if asked - {hami.PRIORITY, names.TICKET} != {names.NVIDIA_GPU}:
            return container
        given = container.resources
        resources = replace(given, limits=given.limits | cores, requests=given.requests | cores)
        has_cores = hami.CORES in each[container.name]
        return container if has_cores else replace(container, resources=resources)

    return pod.with_containers(shared)


def _refuse_bad_opt_ins(pod: Pod) -> None:
    try:
        check_opt_ins(pod.metadata.annotations)
    except BadOptInError as error:
        raise BadDemandError("metadata.annotations", str(error)) from None


def _refuse_modes(pod: Pod) -> None:
    """Only a new pod is refused: one that runs in such a mode already can be adopted."""
    demand = read_demand(pod)
    wanted = demand.containers.values() if demand else ()
    if all(each.constraints.resource != names.NVIDIA_GPU for each in wanted):
        return
    for key in (hami.MODE, volcano.MODE):
        mode = pod.metadata.annotations.get(key, "").strip()
        if mode and _SHARING_MODE not in mode:
            raise BadDemandError(
                annotation_field(key),
                f"{quoted(mode)} is not supported, only {_SHARING_MODE}; remove it for a share, "
                f"or ask for a MIG instance as in {names.MIG_PREFIX}1g.10gb",
            )
