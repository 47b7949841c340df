"""The node's own check of a grant, before any container of the pod starts."""

from itertools import combinations
from typing import Final

from gpuallot.injector import borrowers_mismatch
from gpuallot.model import names
from gpuallot.model.demand import PodDemand
from gpuallot.model.grant import Grant
from gpuallot.model.ledger import Holding, Ledger
from gpuallot.model.partitions import every_card, overlap, parse_id
from gpuallot.model.text import counted, quoted
from gpuallot.placement.fitting import no_room, unsuitable
from gpuallot.placement.partitions import shortfalls_under, widened
from gpuallot.placement.refusal import Cause, Refusal, Shortfall, Unavailable, describe_cards

# A figure that follows from a card's size shifts when ECC is switched or a new driver keeps more.
# The grant outlives that, since the pod is checked again after a reboot.
_SIZE_DRIFT: Final = 0.15


def check_grant(demand: PodDemand, grant: Grant, ledger: Ledger) -> Refusal | None:
    """None if the grant is what the pod asked for, and fits beside what the ledger holds."""
    if ledger.blocked:
        return Unavailable(Cause.BLOCKED, ledger.blocked)
    if mismatch := _mismatch(demand, grant, ledger) or borrowers_mismatch(demand.borrowers, grant):
        return Unavailable(Cause.MISMATCH, f"the grant doesn't match the pod: {mismatch}")
    return check_holding(Holding.of(grant, demand.stages), ledger)


def check_holding(holding: Holding, ledger: Ledger) -> Refusal | None:
    """None if its cards are healthy and have room. Those that the node lacks are passed over."""
    if ledger.blocked:
        return Unavailable(Cause.BLOCKED, ledger.blocked)
    charges = holding.charges
    ids = filter(None, map(parse_id, charges if ledger.node.on_demand else ()))
    wide = widened(ledger, {names.MIG_PREFIX + profile for _, profile, _ in ids})
    for one, other in combinations([c for c in wide.node.cards if c.uuid in charges], 2):
        if overlap(one, other):
            return Unavailable(Cause.MISMATCH, f"the grant's {one.uuid} and {other.uuid} overlap")
    for index, card in enumerate(wide.node.cards):
        wanted = charges.get(card.uuid)
        if not wanted:
            continue
        used = wide.use_of(card)
        cause = no_room(wanted, used, card, ledger.node.max_shares)
        if cause := cause if card.healthy else Cause.UNHEALTHY:
            need = f"{wanted.memory_mib} MiB and {wanted.compute}% compute"
            state = Shortfall(cause, index, card, used).state()
            if card.mig and card.mig.size:
                short = shortfalls_under([Shortfall(cause, index, card, used)], ledger)
                text = f"it is for {card.uuid} ({describe_cards(short)})"
                return Unavailable(cause, f"the grant doesn't fit: {text}")
            return Unavailable(
                cause,
                f"the grant doesn't fit: it is for {'all' if wanted.whole else need} "
                f"of card {index}, {card.uuid} ({state})",
            )
    return None


def _mismatch(demand: PodDemand, grant: Grant, ledger: Ledger) -> str | None:
    if odd := grant.containers.keys() ^ demand.containers.keys():
        return f"container {quoted(min(odd))} has a grant or a demand, but not both"
    cards = {card.uuid: card for card in every_card(ledger.node)}
    for name, wanted in demand.containers.items():
        granted = grant.containers[name]
        asks = f"container {quoted(name)} asks for {wanted}"
        distinct = len({part.uuid for part in granted})
        if distinct != wanted.cards or distinct != len(granted):
            return f"{asks}, but was granted {counted(distinct, 'distinct card')}"
        for part in granted:
            if part.uuid not in cards:
                return f"this node has no card {quoted(part.uuid)}"
            if unsuitable(wanted, cards[part.uuid]) in (Cause.MODEL, Cause.UUID, Cause.PROFILE):
                return f"its annotations rule out card {part.uuid}"
            due = wanted.on(cards[part.uuid])
            slack = 0 if wanted.memory_mib else due.memory_mib * _SIZE_DRIFT
            memory_differs = abs(part.memory_mib - due.memory_mib) > slack
            if memory_differs or (part.compute, part.whole) != (due.compute, due.whole):
                return f"{asks}, but was granted {part.memory_mib} MiB and {part.compute}% compute"
            if part.background != due.background:
                return f"{asks}, but was granted {part.amount()}"
    return None
