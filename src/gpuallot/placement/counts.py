"""How many pods of one kind each node could take, for many nodes at once.

The counts are never too low. For one container on plain cards, with no links, they are exact.
"""

from collections import Counter
from typing import Final

import numpy as np

from gpuallot.model.demand import Demand, PodDemand
from gpuallot.placement.fleet import FITS, RANK, Fleet, Floats, Ints, Nodes, States
from gpuallot.placement.hosts import Host
from gpuallot.placement.mix import running_together
from gpuallot.placement.refusal import Cause
from gpuallot.placement.screening import fitting_states

# More pods than a node takes.
MANY: Final = 2**20


def count_by_cards(fleet: Fleet, demand: PodDemand, rows: Ints, nodes: Nodes) -> Ints:
    """As far as the nodes' cards go."""
    states, cards = fleet.cards(rows)
    together = running_together(demand)
    counts = np.full(len(rows), MANY)
    for wanted, copies in (Counter(set(demand.containers.values())) | Counter(together)).items():
        count = _containers(_on_a_card(fleet, states, wanted), cards, wanted.cards)
        if opening := fleet.openings.of(wanted, rows):
            shares = 1 if wanted.whole else MANY
            count = np.where(opening.makes > 0, opening.places * shares // wanted.cards, count)
        np.minimum(counts, count // copies, out=counts)
    whole = sum(wanted.cards for wanted in together if wanted.whole)
    if whole and len(together) > 1:
        idle = np.where(nodes.on_demand > 0, MANY, nodes.idle_cards // whole).astype(np.intp)
        np.minimum(counts, idle, out=counts)
    for at in nodes.odd.nonzero()[0].tolist():
        # Its kubelet may hand one card to several pods.
        ledger = fleet.ledger(rows.item(at))
        if ledger and ledger.node.sharing:
            counts[at] = len(ledger.node.cards) * max(s.replicas for s in ledger.node.sharing)
    counts[nodes.gate != FITS] = 0
    return counts


def count_by_host(host: Host, cpu_milli: Floats, ram_mib: Floats) -> Ints:
    """As far as the nodes' free CPU and RAM go."""
    counts = np.full(len(cpu_milli), float(MANY))
    for asked, free in ((host.cpu_milli, cpu_milli), (host.ram_mib, ram_mib)):
        if asked:
            np.minimum(counts, np.floor_divide(free, asked), out=counts)
    whole: Ints = np.maximum(counts, 0).astype(np.intp)
    return whole


def lack_of_cards(fleet: Fleet, demand: PodDemand, rows: Ints, nodes: Nodes) -> Ints:
    """For each node, the rank of the cause for which its cards take no more such pods."""
    states, cards = fleet.cards(rows)
    wanted = max(running_together(demand), key=lambda each: each.cards)
    busy = Cause.IN_USE if wanted.whole else Cause.MEMORY
    by_state = fleet.causes(wanted.constraints).take(states.kind)
    no_compute = (
        (states.room_mib >= 0) & (states.room_compute < wanted.compute) & (not wanted.whole)
    )
    in_use = np.where(no_compute, RANK[Cause.COMPUTE], RANK[busy])
    each = np.where(by_state == FITS, in_use, by_state).take(cards)
    causes: Ints = each.min(axis=1)
    suitable = (by_state == FITS).take(cards).sum(axis=1)
    short = (suitable > 0) & (suitable < wanted.cards)
    causes[short] = np.where(each < RANK[Cause.UNHEALTHY], FITS, each)[short].min(axis=1)
    causes[(nodes.cards < wanted.cards) | (causes == FITS)] = RANK[Cause.TOO_FEW]
    if opening := fleet.openings.of(wanted, rows):
        causes = np.where(opening.makes > 0, opening.cause, causes)
    return np.where(nodes.gate == FITS, causes, nodes.gate).astype(np.intp)


def _on_a_card(fleet: Fleet, states: States, wanted: Demand) -> Ints:
    """For each state of a card, how many such containers it takes."""
    counts = fitting_states(fleet, states, wanted).astype(np.intp)
    if wanted.whole or wanted.needs_idle_card:
        return counts
    mib = np.maximum(fleet.wanted_mib(wanted).take(states.kind), 1)
    most = np.minimum(states.spare_shares, states.room_mib // mib)
    if wanted.compute:
        most = np.minimum(most, states.room_compute // wanted.compute)
    return counts * most


def _containers(on_a_card: Ints, cards: Ints, distinct: int) -> Ints:
    """For each node, how many containers get that many distinct cards each."""
    each = on_a_card.take(cards)
    counts: Ints = np.einsum("ij->i", each) // distinct
    if distinct > 1 and on_a_card.max(initial=0) > 1:
        # No card serves a container twice, so the roomiest few can't count in full.
        rising = np.sort(each, axis=1).cumsum(axis=1)
        for left_out in range(1, min(distinct, cards.shape[1])):
            np.minimum(counts, rising[:, -1 - left_out] // (distinct - left_out), out=counts)
    return counts if distinct <= cards.shape[1] else counts * 0
