"""Judge a pod's own ResourceClaims: what no node of ours can give, however long it waits.

The webhook, control and the agent all ask here.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from gpuallot.dialects import BadDemandError, demand_or_none, native
from gpuallot.dialects.sharing import (
    BadClaimConfigError,
    Cap,
    ClaimDevice,
    SharingConfig,
    caps_of,
    read_settings,
    without_effect,
)
from gpuallot.model import names
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.claims import (
    ADMIN_CLASS,
    ADMIN_DRIVER,
    COMPUTE,
    DEVICES_PER_CLAIM,
    GPU_CLASS,
    MEMORY,
    MIG_CLASS,
    PASSTHROUGH_CLASS,
    DeviceClaim,
    DeviceClass,
    ExactRequest,
    ResourceClaim,
    amounts,
    asked_in,
    claimed_cards,
    request_of,
    uses_of,
)
from gpuallot.model.demand import Demand, PodDemand
from gpuallot.model.grant import GrantedCard
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted

_NO_CLASSES: Final[Mapping[str, DeviceClass]] = {}
_ONLY_FOR_ADMINS: Final = f"{ADMIN_CLASS} is only for adminAccess; ask for {GPU_CLASS}"

_NOT_BACKGROUND: Final = f"the pod has the annotation {names.BACKGROUND}, and claim"
_IS_NO_SHARE: Final = f"is not a background share: ask for the capacity {MEMORY}, and no {COMPUTE}"
_IS_SHARED: Final = "could be shared with pods that don't; make it from a ResourceClaimTemplate"


class Limited(NamedTuple):
    """A request whose containers get the limiter."""

    claim: str
    users: frozenset[Hashable]
    # Each container has books of its own, as under MPS. Otherwise they have the claim's.
    apart: bool

    @property
    def books(self) -> str:
        return "" if self.apart else self.claim


def refusal_at_creation(
    pod: Pod,
    claims: Mapping[str, dict[str, Any]],
    classes: Mapping[str, DeviceClass] = _NO_CLASSES,
) -> str | None:
    """Why a new pod could never start with its claims, as far as is sure before allocation.

    `claims` has claims or templates, by entry, and `classes` those of their classes that exist.
    """
    by_limits = _by_limits(pod)
    for entry, raw in claims.items():
        asked = asked_in(raw)
        for option in (request.exactly for request in asked.requests):
            if why := _never_allocated(option, classes):
                return f"claim {quoted(entry)}: {why}"
        if why := _never_background(pod, entry, asked, classes):
            return why
        try:
            targets = _foreseen(asked) or ()
            caps = caps_of(_settings(asked, classes), targets)
        except BadClaimConfigError as error:
            return f"the configuration of claim {quoted(entry)} {error}"
        capped = {target.request for target, cap in zip(targets, caps, strict=True) if any(cap)}
        for container in (c for _, _, c in pod.containers() if c.name in by_limits):
            named = {use.request for use in container.resources.claims if use.name == entry}
            for request in (r for r in asked.requests if named & {"", r.name}):
                clashes = (_clashes(by_limits[container.name], each) for each in request.options)
                if request.name in capped or all(clashes):
                    return _asks_twice(container.name, quoted(entry))
    return None


def warnings_at_creation(
    claims: Mapping[str, dict[str, Any]], classes: Mapping[str, DeviceClass] = _NO_CLASSES
) -> Iterator[str]:
    """A warning for each setting without effect, in claims that `refusal_at_creation` passed."""
    for entry, raw in claims.items():
        asked = asked_in(raw)
        for words in without_effect(_settings(asked, classes), _foreseen(asked)):
            yield f"the configuration of claim {quoted(entry)} {words}"


def is_for_cards(name: str, classes: Mapping[str, DeviceClass]) -> bool:
    """Whether the DeviceClass of this name selects our cards."""
    is_ours = name in (GPU_CLASS, MIG_CLASS, ADMIN_CLASS)
    return is_ours or (name in classes and classes[name].selects_cards)


def _never_allocated(asked: ExactRequest, classes: Mapping[str, DeviceClass]) -> str | None:
    name = asked.device_class_name
    if name == PASSTHROUGH_CLASS and name not in classes:
        return f"the cluster has no class {name}: gpuallot passes no GPU through to a machine"
    if name == ADMIN_CLASS and not asked.admin_access:
        return _ONLY_FOR_ADMINS
    unknown = (c for c in asked.capacity.requests if c.rpartition("/")[2] not in (MEMORY, COMPUTE))
    odd = min(unknown, default=None)
    if name == GPU_CLASS and odd:
        return f"a GPU has no capacity {quoted(odd)}; ask for {MEMORY}, and {COMPUTE} in percent"
    return None


def is_background(pod: Pod) -> bool:
    """Whether the pod wants its claims' shares to be background. A bad value is no."""
    try:
        return bool(native.read_background(pod.metadata.annotations))
    except BadDemandError:
        return False


def _never_background(
    pod: Pod, entry: str, asked: DeviceClaim, classes: Mapping[str, DeviceClass]
) -> str | None:
    """kube-scheduler would reserve a claim's compute, and a claim's pods have one limiter."""
    options = [
        option
        for request in asked.requests
        for option in request.options
        if is_for_cards(option.device_class_name, classes) and not option.admin_access
    ]
    try:
        if not options or not native.read_background(pod.metadata.annotations):
            return None
    except BadDemandError as error:
        return str(error)
    for option in options:
        capacities = {name.rpartition("/")[2] for name in option.capacity.requests}
        if capacities != {MEMORY} or option.device_class_name == MIG_CLASS:
            return f"{_NOT_BACKGROUND} {quoted(entry)} {_IS_NO_SHARE}"
    if any(each.name == entry and each.claim_name for each in pod.spec.resource_claims):
        return f"{_NOT_BACKGROUND} {quoted(entry)} {_IS_SHARED}"
    return None


def _not_background(pod: Pod, claim: ResourceClaim, node: GPUNodeSpec) -> str | None:
    """The same for a pod that the webhook missed. One that runs stays as it is."""
    if pod.status.phase == "Running" or not is_background(pod):
        return None
    parts = [p for name, _, p in claimed_cards(claim, node) if name not in claim.admin_requests]
    if any(part.compute for part in parts):
        return f"{_NOT_BACKGROUND} {claim.full_name} {_IS_NO_SHARE}"
    if parts and any(each.claim_name == claim.name for each in pod.spec.resource_claims):
        return f"{_NOT_BACKGROUND} {claim.full_name} {_IS_SHARED}"
    return None


def _settings(asked: DeviceClaim, classes: Mapping[str, DeviceClass]) -> list[SharingConfig]:
    """As the allocation will have them. Raises BadClaimConfigError."""
    options = [(request.name, o) for request in asked.requests for o in request.options]
    ours = [(name, o) for name, o in options if is_for_cards(o.device_class_name, classes)]
    # Admin access will have a class with no configuration.
    used = dict.fromkeys(o.device_class_name for _, o in ours if not o.admin_access)
    of_classes = (c for name in used if name in classes for c in classes[name].spec.config)
    requests = {name for name, _ in ours}
    own = (c for c in asked.config if requests & set(map(request_of, c.requests or requests)))
    return read_settings((*of_classes, *own))


def _foreseen(asked: DeviceClaim) -> list[ClaimDevice] | None:
    """None where the kinds of its devices depend on alternatives or on selectors."""
    targets: list[ClaimDevice] = []
    for request in asked.requests:
        exactly = request.exactly
        if exactly.device_class_name not in (GPU_CLASS, MIG_CLASS):
            return None
        target = ClaimDevice(
            request=request.name,
            is_mig=exactly.device_class_name == MIG_CLASS,
            is_share=_is_share(exactly),
            is_admin=bool(exactly.admin_access),
        )
        count = DEVICES_PER_CLAIM if exactly.allocation_mode == "All" else exactly.count
        targets += [target] * min(max(1, count), DEVICES_PER_CLAIM)
    return targets


def _clashes(by_limits: Demand, asked: ExactRequest) -> bool:
    return _is_share(asked) if by_limits.whole else is_for_cards(asked.device_class_name, {})


def _is_share(asked: ExactRequest) -> bool:
    claimed = _demand_of(asked)
    # With all of the compute, its memory may come to a whole card.
    return claimed is not None and not claimed.whole and claimed.compute < 100


def _demand_of(asked: ExactRequest) -> Demand | None:
    """None unless it takes room on GPUs that aren't partitioned."""
    if asked.device_class_name != GPU_CLASS or asked.admin_access:
        return None
    try:
        memory_mib, compute = amounts(asked.capacity.requests)
    except ValueError:
        # The API server takes figures that our parser doesn't, and no card has that much.
        return None
    if memory_mib is not None:
        return Demand(asked.count, memory_mib=max(1, memory_mib), compute=compute)
    if compute in (0, 100):
        return Demand(asked.count, whole=True)
    return Demand(asked.count, memory_percent=100, compute=compute)


def with_claims(demand: PodDemand, claims: Iterable[ResourceClaim]) -> PodDemand:
    """The least that the pod needs, with each request that is yet to be allocated as a container.

    Selectors and links are left out, so a node that fits this may still not do.
    """
    claimed = {}
    for claim in claims:
        if claim.status.allocation.devices.results:
            continue
        for request in claim.spec.devices.requests:
            if wanted := _demand_of(request.exactly):
                claimed[f"{claim.name}/{request.name}"] = wanted
    if not claimed:
        return demand
    return replace(
        demand,
        containers=demand.containers | claimed,
        stages=tuple((*stage, *claimed) for stage in demand.stages),
        required=(),
        preferred=(),
    )


def refusal(pod: Pod, claim: ResourceClaim, node: GPUNodeSpec) -> str | None:
    """Why the pod can't start with a claim that has been allocated, however long it waits."""
    if not all(device.admin_access for device in claim.devices_of(ADMIN_DRIVER)):
        return f"claim {claim.full_name}: {_ONLY_FOR_ADMINS}"
    if why := _not_background(pod, claim, node):
        return why
    try:
        limited = _limited(claim, node)
    except BadClaimConfigError as error:
        return f"the configuration of claim {claim.full_name} {error}"
    by_limits = _by_limits(pod)
    for request in dict.fromkeys(request_of(device.request) for device in claim.cards):
        for container in _users(pod, claim, request):
            if container in by_limits and (request in limited or not by_limits[container].whole):
                return _asks_twice(container, claim.full_name)
    return None


def limits_apart(claim: ResourceClaim, node: GPUNodeSpec) -> dict[str, list[GrantedCard]]:
    """What each container is held to, by request with MPS limits. Raises BadClaimConfigError."""
    settings = read_settings(claim.status.allocation.devices.config)
    cards, admin_requests = claimed_cards(claim, node), claim.admin_requests
    targets = [
        ClaimDevice(
            request=name,
            is_mig=bool(card.mig),
            is_share=not part.whole,
            is_admin=name in admin_requests,
            uuid=card.driver_uuid,
        )
        for name, card, part in cards
    ]
    capped: dict[str, list[tuple[Cap, GrantedCard]]] = {}
    for (name, _, part), cap in zip(cards, caps_of(settings, targets), strict=True):
        capped.setdefault(request_of(name), []).append((cap, part))
    return {
        name: [cap.on(part) for cap, part in own]
        for name, own in capped.items()
        if any(any(cap) for cap, _ in own)
    }


def tangle_of(
    pod: Pod, others: Iterable[Pod], claims: Iterable[ResourceClaim], node: GPUNodeSpec
) -> str | None:
    """Why one of the pod's requests can't have a limiter. `others` use some of the claims too."""
    pods, every, own = [pod, *others], list[Limited](), list[Limited]()
    for claim in claims:
        try:
            limited = _limited(claim, node)
        except BadClaimConfigError:
            # No pod starts with it, and `refusal` says so to those that name it.
            continue
        for request, apart in limited.items():
            users = frozenset((p.uid, c) for p in pods for c in _users(p, claim, request))
            found = Limited(claim.full_name, users, apart)
            every.append(found)
            if _users(pod, claim, request):
                own.append(found)
    return next(filter(None, (tangle(each, every) for each in own)), None)


def tangle(own: Limited, every: Sequence[Limited]) -> str | None:
    """Why one limited request can't have a limiter beside the others, if it can't.

    A process keeps one set of books, and several containers can't share those of two.
    """
    users = limited_as_one(own.users, every)
    other = next((each for each in every if each.books != own.books and each.users & users), None)
    if other is None or len(users) < 2:
        return None
    if own.apart or other.apart:
        return (
            f"a container of claim {own.claim} has both a share and MPS limits, and other "
            "containers use them too; limit its cards in one way"
        )
    return (
        f"claim {own.claim} is held to one limit with another claim's share, since a "
        "container has both, and other containers use them too; make them requests of one claim"
    )


def limited_as_one(users: frozenset[Hashable], every: Sequence[Limited]) -> frozenset[Hashable]:
    """These containers, and all that a chain of limited requests ties to them."""
    before = None
    while users != before:
        before = users
        users = users.union(*(each.users for each in every if each.users & before))
    return users


def _limited(claim: ResourceClaim, node: GPUNodeSpec) -> dict[str, bool]:
    """The requests with a limiter, and whether it holds their containers apart."""
    parts = ((name, part) for name, _, part in claimed_cards(claim, node) if not part.whole)
    shares = {request_of(name): False for name, _ in parts if name not in claim.admin_requests}
    return shares | dict.fromkeys(limits_apart(claim, node), True)


def _users(pod: Pod, claim: ResourceClaim, request: str) -> list[str]:
    return [container for container, named in uses_of(pod, claim.name) if named in ("", request)]


def _by_limits(pod: Pod) -> Mapping[str, Demand]:
    demand = demand_or_none(pod)
    return demand.containers if demand else {}


def _asks_twice(container: str, claim: str) -> str:
    """A process has one limiter, which keeps it off any card that it isn't told of."""
    return (
        f"container {quoted(container)} asks for cards by its limits and by claim {claim}, "
        "and one of them is a share or has MPS limits; ask in one way"
    )
