"""What an injector annotation may have: cards of the pod's own grant, and an allow-list.

The injectors that these annotations come from give any pod any device. These rules are pure.
The handover applies them to a container with a ticket, and the NRI guard to every container.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Final

from gpuallot.model import names
from gpuallot.model.cards import Card
from gpuallot.model.grant import Grant, GrantedCard
from gpuallot.model.injection import Injection, Wish
from gpuallot.model.ledger import NOTHING, Charge, Holding
from gpuallot.model.objects import Value
from gpuallot.model.pod import Stages
from gpuallot.model.text import quoted

_CARD_PATH: Final = re.compile(r"/dev/nvidia\d+")
_CARD_KIND: Final = f"{names.NVIDIA_GPU}="
# Specs of these vendors can hold cards under any name, so no allow-list opens them.
_CARD_VENDORS: Final = re.compile(rf"([\w.-]+\.)?(nvidia\.com|{re.escape(names.GROUP)})/")
_MAX_NAMED: Final = 8


class NotAllowedError(Exception):
    """The message names the annotation, what it asks for, and why that is refused."""

    def __init__(self, wishes: Sequence[Wish], why: str) -> None:
        alike = [quoted(wish.name) for wish in wishes if wish.key == wishes[0].key]
        more = f" and {len(alike) - _MAX_NAMED} more" if len(alike) > _MAX_NAMED else ""
        named = ", ".join(alike[:_MAX_NAMED]) + more
        super().__init__(f"the annotation {quoted(wishes[0].key)} asks for {named}: {why}")


class Loan(Value, frozen=True):
    """A card that a container borrows, within the limits of the container that holds it."""

    lender: str
    card: GrantedCard


class Sorted(Value, frozen=True):
    """An injection that has passed the allow-list. Its cards are yet to be judged."""

    cards: tuple[Wish, ...] = ()
    devices: tuple[Wish, ...] = ()
    cdi_names: tuple[Wish, ...] = ()


def screen(injection: Injection, allowed: Sequence[str]) -> Sorted:
    """`allowed` has paths and CDI names, with shell wildcards. Raises NotAllowedError."""
    if injection.mounts:
        raise NotAllowedError(injection.mounts, "gpuallot injects no mounts; use a volume")
    cards = [wish for wish in injection.devices if _CARD_PATH.fullmatch(wish.name)]
    cards += [wish for wish in injection.cdi_names if wish.name.startswith(_CARD_KIND)]
    devices = tuple(wish for wish in injection.devices if wish not in cards)
    cdi_names = tuple(wish for wish in injection.cdi_names if wish not in cards)
    if refused := [wish for wish in devices + cdi_names if not _listed(wish.name, allowed)]:
        listed = ", ".join(allowed) or "empty"
        raise NotAllowedError(refused, f"not on the operator's allow-list ({listed})")
    return Sorted(tuple(cards), devices, cdi_names)


def without_grant(cards: Sequence[Wish]) -> NotAllowedError:
    return NotAllowedError(
        cards,
        "a container gets only cards of its pod's grant, and this one has no part in a grant; "
        f"create the pod with {names.NVIDIA_GPU} or {names.MEMORY} in one of its containers",
    )


def borrow(
    container: str, wishes: Sequence[Wish], grant: Grant, stages: Stages, cards: Sequence[Card]
) -> tuple[Loan, ...]:
    """The wished cards that aren't the container's own, in the node's order.

    Raises NotAllowedError.
    """
    lenders = grant.borrowers.get(container, ())
    own = {part.uuid for part in grant.containers.get(container, ())}
    within = own | {part.uuid for name in lenders for part in grant.containers.get(name, ())}
    named = {wish: _named_cards(wish.name, cards, within) for wish in wishes}
    if refused := [wish for wish, uuids in named.items() if not uuids or uuids - within]:
        held = ", ".join(f"/dev/nvidia{card.minor}" for card in cards if card.uuid in within)
        raise NotAllowedError(refused, f"not in the pod's grant, which has {held or 'no card'}")
    loans = []
    for card in cards:
        asking = [wish for wish, uuids in named.items() if card.uuid in uuids - own]
        if asking:
            loans.append(_loan(container, asking, card.uuid, grant, stages))
    return tuple(loans)


def borrowers_mismatch(wanted: Mapping[str, Sequence[str]], grant: Grant) -> str | None:
    """For the node's check. A grant may lack a borrower, since an older release wrote none."""
    for name, lenders in grant.borrowers.items():
        if name not in wanted:
            return f"container {quoted(name)} borrows cards, but has no injector annotation"
        if odd := [lender for lender in lenders if lender not in wanted[name]]:
            return f"container {quoted(name)} borrows from {quoted(odd[0])}, which lends nothing"
    return None


def _listed(name: str, allowed: Sequence[str]) -> bool:
    # With as many slashes on each side, a wildcard stays within one folder.
    return not _CARD_VENDORS.match(name) and any(
        name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in allowed
    )


def _named_cards(name: str, cards: Sequence[Card], within: set[str]) -> set[str]:
    # A pod can't know which cards it will get, so this is how it names them.
    if name == f"{_CARD_KIND}all":
        return within
    # A partitioned GPU's node stands for the instances that the pod has of it.
    return {
        card.uuid
        for index, card in enumerate(cards)
        if name in (f"{_CARD_KIND}{index}", f"{_CARD_KIND}{card.uuid}")
        or (name == f"/dev/nvidia{card.minor}" and (not card.mig or card.uuid in within))
    }


def _loan(container: str, asking: Sequence[Wish], uuid: str, grant: Grant, stages: Stages) -> Loan:
    """The first lender whose part the pod is charged for whenever the borrower runs."""
    parts = {n: p for n, granted in grant.containers.items() for p in granted if p.uuid == uuid}
    peak = Holding.of(grant, stages).charges[uuid]
    for lender in (name for name in grant.borrowers[container] if name in parts):
        together = (
            sum((Charge.of(parts[name]) for name in parts.keys() & {*stage, lender}), NOTHING)
            for stage in stages
            if container in stage
        )
        if peak.whole or all(
            each.memory_mib <= peak.memory_mib and each.compute <= peak.compute for each in together
        ):
            return Loan(lender, parts[lender])
    raise NotAllowedError(
        asking,
        f"{quoted(container)} runs beside an init container that has the same room on that card "
        "as its lender; list it after that init container",
    )
