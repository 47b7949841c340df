"""What a claim comes to on the node, or why it can't be served. No I/O."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from gpuallot.agent.dra.claims import CardClaim
from gpuallot.agent.prepare.prepare import UnfitError
from gpuallot.cdi.store import ClaimDetails, Record, User
from gpuallot.dialects.claims import (
    Limited,
    is_background,
    limited_as_one,
    limits_apart,
    refusal,
    tangle,
)
from gpuallot.dialects.sharing import BadClaimConfigError
from gpuallot.kubelet.plugin import RetryLaterError
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.claims import ResourceClaim, claim_grant, request_of
from gpuallot.model.grant import GRANT_VERSION, Grant, GrantedCard
from gpuallot.model.pod import Pod
from gpuallot.model.tickets import TICKET_DRIVER, Ticket, tickets_of


class _Request(NamedTuple):
    claim: str
    name: str
    users: frozenset[User]
    # What its containers may use.
    parts: Sequence[GrantedCard]
    apart: bool
    looks_on: bool

    @property
    def is_limited(self) -> bool:
        return not all(part.whole for part in self.parts)

    @property
    def limited(self) -> Limited:
        return Limited(self.claim, self.users, self.apart)


def tickets_in(pod: Pod, claim: ResourceClaim) -> list[Ticket]:
    """Each is one container's alone. Raises RetryLaterError."""
    tickets = [ticket for ticket in tickets_of(pod) if ticket.claim == claim.name]
    owned = any(owner.uid == pod.uid for owner in claim.metadata.owner_references)
    allocated = sorted(device.request for device in claim.devices_of(TICKET_DRIVER))
    if not owned or sorted(ticket.request for ticket in tickets) != allocated:
        raise RetryLaterError(
            f"the ticket {claim.full_name} must be this pod's own, with a request for each "
            "container; leave tickets to gpuallot's webhook"
        )
    return tickets


def grant_of(claim: ResourceClaim, node: GPUNodeSpec) -> Grant:
    requests = claim_grant(claim, node).containers
    return Grant(GRANT_VERSION, {request_of(name): parts for name, parts in requests.items()})


def _grant_for_pods(held: CardClaim, node: GPUNodeSpec) -> Grant:
    """With its shares of memory alone as background ones, if all of its pods ask for that."""
    grant = grant_of(held.claim, node)
    if not (held.pods and all(map(is_background, held.pods))):
        return grant
    requests = {
        name: tuple(replace(part, background=not part.compute) for part in parts)
        for name, parts in grant.containers.items()
    }
    return replace(grant, containers=requests)


def users_of(held: CardClaim, request: str) -> set[User]:
    return {naming.user for naming in held.namings() if naming.request in ("", request)}


def records_of(held: CardClaim, others: Iterable[CardClaim], node: GPUNodeSpec) -> list[Record]:
    """One for each request. `others` are the node's other claims. Raises RetryLaterError."""
    claim, grant = held.claim, _grant_for_pods(held, node)
    if sum(map(len, grant.containers.values())) < len(claim.cards):
        raise UnfitError(f"this node no longer has all the cards of claim {claim.full_name}")
    for pod in held.pods:
        if why := refusal(pod, claim, node):
            raise RetryLaterError(why)
    own = _requests(held, node)
    every = list(own)
    for other in others:
        # No pod starts with such a claim.
        with suppress(BadClaimConfigError):
            every += _requests(other, node)
    admin_requests = tuple(sorted(request.name for request in own if request.looks_on))
    records = []
    for request in own:
        claimed = ClaimDetails(tuple(sorted(request.users)), admin_requests)
        record = Record(1, claim.full_name, request.name, grant, (), claimed=claimed)
        if request.is_limited:
            holder, limits, apart = _limiter(request, every)
            record = replace(
                record,
                lender="" if holder == request.name else holder,
                claimed=replace(claimed, limits=limits, apart=apart),
            )
        records.append(record)
    return records


def _limiter(own: _Request, every: Sequence[_Request]) -> tuple[str, tuple[GrantedCard, ...], bool]:
    """The request whose folder this one has, the limits, and whether they are each container's.

    A process has one limiter, which keeps it off any card that it isn't told of. So requests that
    have a container in common are held as one, together with those containers' whole cards.
    """
    all_limited = [request.limited for request in every if request.is_limited]
    if why := tangle(own.limited, all_limited):
        raise RetryLaterError(why)
    users = limited_as_one(own.users, all_limited)
    group = [request for request in every if request is own or request.users & users]
    limited = [request for request in group if request.is_limited]
    holder = min(request.name for request in limited if request.claim == own.claim)
    held = summed(part for request in group if not request.looks_on for part in request.parts)
    # One container's admin access to a card must not lift the others' limits on it.
    seen = {p.uuid: p for request in group if request.looks_on for p in request.parts}
    limits = summed((seen | {part.uuid: part for part in held}).values())
    return holder, limits, all(request.apart for request in limited)


def _requests(held: CardClaim, node: GPUNodeSpec) -> list[_Request]:
    """The claim's requests, each with its users and cards. Raises BadClaimConfigError."""
    claim, requests = held.claim, []
    admin_requests, apart = set(map(request_of, claim.admin_requests)), limits_apart(claim, node)
    for name, granted in _grant_for_pods(held, node).containers.items():
        # Admin access has no limits, whatever capacity it names.
        looks_on = name in admin_requests
        parts = apart.get(name) or [replace(p, whole=p.whole or looks_on) for p in granted]
        users = frozenset(users_of(held, name))
        requests.append(_Request(claim.full_name, name, users, parts, name in apart, looks_on))
    return requests


def summed(parts: Iterable[GrantedCard]) -> tuple[GrantedCard, ...]:
    """Compute is capped only where each part is, and the same goes for being background."""
    by_card: dict[str, list[GrantedCard]] = {}
    for part in parts:
        by_card.setdefault(part.uuid, []).append(part)
    sums = []
    for uuid, own in sorted(by_card.items()):
        is_capped = all(part.compute and not part.whole for part in own)
        compute = min(100, sum(part.compute for part in own)) if is_capped else 0
        memory_mib, background = sum(p.memory_mib for p in own), all(p.background for p in own)
        sums.append(GrantedCard(uuid, memory_mib, compute, background=background))
    return tuple(sums)
