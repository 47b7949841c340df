"""Read what a pod asks for as one `PodDemand`, whichever GPU manager's dialect it is written in.

The webhook, the extender, the agent and `plan` all start at `read_demand`. Each dialect has its
module: `native` (ours), `nvidia`, `hami`, `volcano`, `tkestack`, `aliyun` and `kai`. `fields` has
what they share, and `terms` the settings under which a pod is read. The other modules are the
webhook's rules for a new pod, which `plan` applies too.
"""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.dialects import aliyun, hami, injector, kai, links, native, nvidia, tkestack, volcano
from gpuallot.dialects.fields import (
    MAX_UUIDS,
    BadDemandError,
    Limits,
    annotation_field,
    comma_list,
    limits_by_container,
    listed,
)
from gpuallot.model import names
from gpuallot.model.demand import Constraints, Demand, PodDemand, Policy
from gpuallot.model.objects import Metadata
from gpuallot.model.peers import USUAL_TERMS, PeersConfig, Terms
from gpuallot.model.pod import Container, Pod, PodSpec

__all__ = [
    "DEMAND_ANNOTATIONS",
    "FOREIGN_RESOURCES",
    "RESOURCES",
    "SHARE_AMOUNTS",
    "BadDemandError",
    "demand_or_none",
    "foreign_resources",
    "is_resource",
    "kai_key",
    "read_demand",
    "renamed_in",
    "terms_of",
]

# Other managers' names: they stay on the pod, and no node advertises them.
FOREIGN_RESOURCES: Final = (
    *tkestack.RESOURCES,
    *hami.RESOURCES,
    *volcano.RESOURCES,
    *aliyun.RESOURCES,
)
RESOURCES: Final = (*native.RESOURCES, names.NVIDIA_GPU, *FOREIGN_RESOURCES)
DEMAND_ANNOTATIONS: Final = (
    *native.ANNOTATIONS,
    *tkestack.ANNOTATIONS,
    *hami.ANNOTATIONS,
    *volcano.ANNOTATIONS,
    *kai.ANNOTATIONS,
    names.TERMS,
)

# The cache keeps its keys, and a pod's annotations can come to 256 KiB.
_MAX_SPELLING_BYTES: Final = 4096
_SPELLING: Final = msgspec.msgpack.Decoder(
    tuple[dict[str, str], tuple[Container, ...], tuple[Container, ...]]
)
_KNOWN: Final = frozenset(RESOURCES)
_DIALECTS: Final = (
    (native.AMOUNTS, native.read),
    (tkestack.AMOUNTS, tkestack.read),
    (hami.AMOUNTS, hami.read),
    (volcano.AMOUNTS, volcano.read),
    (aliyun.AMOUNTS, aliyun.read),
)
# The names for memory and compute, dialect by dialect.
SHARE_AMOUNTS: Final = tuple(amounts for amounts, _ in _DIALECTS)


def is_resource(name: str, renamed: Collection[str] = ()) -> bool:
    """Whether a dialect reads it. MIG profiles are a family, which `RESOURCES` can't list."""
    return name in _KNOWN or names.is_mig(name) or name in renamed


def foreign_resources(peers: PeersConfig) -> tuple[str, ...]:
    """Other managers' resources, with the names that this cluster has for them."""
    return tuple(dict.fromkeys((*FOREIGN_RESOURCES, *peers.resource_names)))


def renamed_in(pod: Pod) -> Mapping[str, str]:
    """The usual name of each resource that the pod spells otherwise, by its terms."""
    try:
        return terms_of(pod).resource_names
    except BadDemandError:
        return {}


def kai_key(pod: Pod) -> str | None:
    """The annotation by which the pod speaks KAI's dialect, if it does."""
    key = kai.amount_key(pod.metadata.annotations)
    if key is None:
        return None
    renamed = renamed_in(pod)
    asks_otherwise = any(_rivals_kai(renamed.get(name, name)) for name in pod.resources_asked())
    return key if kai.is_meant(pod, asks_otherwise) else None


def _rivals_kai(name: str) -> bool:
    """Whether the resource asks for a card in another way than KAI's annotations."""
    if name in (names.CARDS, names.TICKET):
        return False
    return is_resource(name) or nvidia.is_replica(name)


def read_demand(pod: Pod, default_policy: Policy = Policy.FIT) -> PodDemand | None:
    """The pod's demand, or None where it asks for no card. Raises BadDemandError.

    Pods that are written alike share one result, so callers must not change its dicts.
    """
    if pod.is_stand_in:
        return None
    if spelling := _spelling_of(pod):
        return _read_spelling(spelling, default_policy)
    return _read_pod(pod, default_policy)


def _spelling_of(pod: Pod) -> bytes | None:
    """All that the pod's demand depends on, as a key for the cache. None if it has no such key."""
    annotations = pod.metadata.annotations.copy()
    # These differ from pod to pod, and are no part of a demand.
    annotations.pop(names.GRANT, None)
    annotations.pop(names.WOKEN, None)
    annotations.pop(names.PLANNED, None)
    # What KAI's annotations mean depends on the pod's scheduler, labels and status too.
    if kai.amount_key(annotations):
        return None
    try:
        spelling = msgspec.msgpack.encode(
            (annotations, pod.spec.init_containers, pod.spec.containers)
        )
    except (OverflowError, UnicodeError):
        return None
    return spelling if len(spelling) <= _MAX_SPELLING_BYTES else None


# A pod is read at several steps of its path, and a workload's pods are written alike.
@lru_cache(maxsize=1024)
def _read_spelling(spelling: bytes, default_policy: Policy) -> PodDemand | None:
    annotations, init_containers, containers = _SPELLING.decode(spelling)
    spec = PodSpec(containers=containers, init_containers=init_containers)
    return _read_pod(Pod(metadata=Metadata(annotations=annotations), spec=spec), default_policy)


def _read_pod(pod: Pod, default_policy: Policy) -> PodDemand | None:
    annotations = pod.metadata.annotations
    terms = terms_of(pod)
    limits = limits_by_container(pod, terms)
    demands = _read_containers(pod, limits)
    if not demands:
        return None
    native.refuse_misspelt_annotations(annotations)
    constraints = _read_constraints(annotations)
    card_words = comma_list(annotations.get(hami.CARD_POLICY, terms.card_policy))
    policy, card_policy = _read_policies(annotations, card_words, default_policy)
    bursts = {
        name: _read_burst(name, demand, limits[name], annotations)
        for name, demand in demands.items()
    }
    for name in _in_background(pod, terms, demands):
        # What it would have reserved only caps it.
        bursts[name] = bursts[name] or demands[name].compute
        demands[name] = replace(
            demands[name],
            compute=0,
            needs_idle_card=False,
            needs_spare_compute=False,
            background=True,
        )
    containers = {
        name: replace(
            demand,
            constraints=replace(constraints, resource=demand.constraints.resource),
            needs_idle_card=demand.needs_idle_card or hami.IDLE_ONLY in card_words,
        )
        for name, demand in demands.items()
    }
    required = links.read_required(annotations)
    preferred = links.read_preferred(annotations) + hami.links_among(card_words)
    return PodDemand(
        containers=containers,
        stages=pod.stages(),
        policy=policy,
        resources=frozenset(
            name for name in pod.resources_spelled() if is_resource(name, terms.resource_names)
        ),
        bursts={name: burst for name, burst in bursts.items() if burst},
        required=required,
        preferred=tuple(dict.fromkeys(preferred)),
        fabric=links.read_fabric(annotations),
        borrowers=injector.read_borrowers(pod, demands),
        card_policy=None if card_policy is policy else card_policy,
        named_cards=injector.read_named_cards(pod),
    )


def _in_background(pod: Pod, terms: Terms, demands: Mapping[str, Demand]) -> list[str]:
    """The containers with background shares. A static pod has no terms, so its annotation tells."""
    every = pod.is_mirror and native.read_background(pod.metadata.annotations)
    return [n for n, each in demands.items() if (every or n in terms.background) and not each.whole]


def _read_policies(
    annotations: Mapping[str, str], card_words: tuple[str, ...], default: Policy
) -> tuple[Policy, Policy]:
    """The policy for nodes, and the one for a node's cards. Our own annotation sets both."""
    node_words = comma_list(annotations.get(hami.NODE_POLICY, ""))
    for_nodes = native.read_policy(annotations, hami.policy_among(node_words) or default)
    if annotations.get(names.POLICY, "").strip():
        return for_nodes, for_nodes
    return for_nodes, hami.policy_among(card_words) or default


def demand_or_none(pod: Pod, default_policy: Policy = Policy.FIT) -> PodDemand | None:
    """As `read_demand`, for bookkeeping: a bad demand can never be granted, so it is none."""
    try:
        return read_demand(pod, default_policy)
    except BadDemandError:
        return None


def terms_of(pod: Pod) -> Terms:
    """The settings that the pod was created under. Raises BadDemandError."""
    text = pod.metadata.annotations.get(names.TERMS)
    return USUAL_TERMS if text is None else _read_terms(text)


@lru_cache(maxsize=256)
def _read_terms(text: str) -> Terms:
    try:
        return msgspec.json.decode(text, type=Terms)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise BadDemandError(
            annotation_field(names.TERMS), "is malformed, or of a later release; recreate the pod"
        ) from None


def _read_constraints(annotations: Mapping[str, str]) -> Constraints:
    hamis = hami.read_constraints(annotations)
    wanted = listed(annotations, volcano.USE_UUID, MAX_UUIDS)
    unwanted = listed(annotations, volcano.NOUSE_UUID, MAX_UUIDS)
    # Where both dialects list cards, a card has to be in both lists.
    unlisted = tuple(uuid for uuid in hamis.uuids if wanted and uuid not in wanted)
    return replace(
        hamis,
        models=native.read_models(annotations),
        uuids=hamis.uuids or wanted,
        not_uuids=hamis.not_uuids + unwanted + unlisted,
    )


def _read_burst(name: str, demand: Demand, limits: Limits, annotations: Mapping[str, str]) -> int:
    """The percent that a capped share may rise to on an idle card; 0 for a hard cap."""
    asked = native.read_burst(annotations)
    if not demand.compute or asked is False:
        return 0
    stated = tkestack.read_core_limit(annotations) if limits.amount(tkestack.CORE) else 0
    elastic = limits.asked((*hami.AMOUNTS, volcano.CORES)) and name not in limits.terms.hard_caps
    ceiling = stated or (100 if asked or elastic or kai.bursts(annotations, name) else 0)
    return ceiling if ceiling > demand.compute else 0


def _read_containers(pod: Pod, each: Mapping[str, Limits]) -> dict[str, Demand]:
    """The demand of each container that has one, before the pod's annotations add to it."""
    found = {name: _read_container(limits) for name, limits in each.items()}
    if key := kai_key(pod):
        try:
            found |= _read_fractions(key, pod, each)
        except BadDemandError:
            # KAI's keys have no prefix, so a pod that started earlier may mean something else.
            if pod.grant_text is None and pod.status.phase != "Running":
                raise
    return {name: _with_default(demand, each[name]) for name, demand in found.items() if demand}


def _with_default(demand: Demand, limits: Limits) -> Demand:
    """The namespace's default share fills in what a container leaves open."""
    default = limits.terms.default_share
    if default is None or demand.constraints.resource != names.NVIDIA_GPU:
        return demand
    if not demand.whole:
        return replace(demand, compute=demand.compute or default.compute)
    if any(map(limits.asked, SHARE_AMOUNTS)):
        return demand
    return native.share(cards=demand.cards, memory_mib=default.memory_mib, compute=default.compute)


def _read_fractions(key: str, pod: Pod, each: Mapping[str, Limits]) -> dict[str, Demand]:
    """The demands that KAI's annotations make. `key` is the one to name in a refusal."""
    for limits in each.values():
        for name in limits.asked(filter(_rivals_kai, sorted(limits.spelled))):
            limits.refuse(name, f"can't be combined with the annotation {key}; write one of them")
    return {
        name: kai.read(pod.metadata.annotations, name, nvidia.read_cards(each[name]) or None)
        for name in kai.holders(pod)
    }


def _read_container(limits: Limits) -> Demand | None:
    native.refuse_unknown_resources(limits)
    if not any(map(is_resource, limits.spelled)):
        return None
    if instances := nvidia.read_mig(limits):
        for name in limits.asked(RESOURCES):
            if name != names.TICKET:
                profile = instances.constraints.resource
                limits.refuse(name, f"can't be combined with {profile}, which is taken whole")
        return instances
    return _read_amounts(limits)


def _read_amounts(limits: Limits) -> Demand | None:
    """A container's demand for cards, in the one dialect that names its memory or compute."""
    cards = nvidia.read_cards(limits)
    if cards == 0 and _zero_cancels(limits):
        return None
    # For each dialect that the container speaks, by the first of its names that it uses.
    readers = {}
    for amounts, read in _DIALECTS:
        # A zero under our own names is a mistake to refuse.
        used = [
            name
            for name in amounts
            if name in limits.spelled and (name in native.AMOUNTS or limits.amount(name))
        ]
        if used:
            readers[used[0]] = read
    if readers:
        first, *others = readers
        if others:
            limits.refuse(
                others[0],
                f"can't be combined with {limits.written(first)}, which is another dialect; "
                f"write memory and compute in one, such as {names.MEMORY} and {names.COMPUTE}",
            )
        return readers[first](limits, cards or None)
    # Under a name of HAMi's own, a count can't be meant for NVIDIA's plugin.
    is_hamis = hami.CORES in limits or limits.written(names.NVIDIA_GPU) != names.NVIDIA_GPU
    if cards and limits.terms.default_memory_mib and is_hamis:
        return hami.read(limits, cards)
    return Demand(cards, whole=True) if cards else None


def _zero_cancels(limits: Limits) -> bool:
    """A zero that a chart left under a name which the dialect never reads cancels nothing."""
    if names.CARDS in limits:
        return True
    if limits.asked((tkestack.CORE, aliyun.MEMORY, volcano.OLD_MEMORY)):
        return False
    return (volcano.COUNTS[0] if limits.asked(volcano.AMOUNTS) else names.NVIDIA_GPU) in limits
