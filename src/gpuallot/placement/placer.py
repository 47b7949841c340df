"""Choose among a cluster's nodes. The extender, `plan`, `explain` and `replay` all ask this.

Arrays settle most pods on most nodes. Where they can't (links, several containers on few cards,
a quota that is nearly spent) the node is tried exactly, once for all the nodes that are like it.
"""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Final, NamedTuple

import msgspec
import numpy as np

from gpuallot.injector import uuids_among
from gpuallot.model.demand import Constraints, Demand, PodDemand, Policy
from gpuallot.model.ledger import NOTHING, Charge, Ledger
from gpuallot.model.usage import NO_USAGE, Usage, usage_of, usage_range
from gpuallot.placement.costs import Fit, Stranded, by_fullness, card_costs, stranded
from gpuallot.placement.fleet import FITS, RANK, Flags, Fleet, Floats, Ints, Nodes, NVLinks, States
from gpuallot.placement.hosts import UNLIMITED, Host
from gpuallot.placement.mix import Mix, running_together
from gpuallot.placement.nodes import NO_GPU_NODE, Offer, coarse_loss, try_node
from gpuallot.placement.prices import Prices, learn
from gpuallot.placement.quota import Allowance, counts_usage, excess, over_quota
from gpuallot.placement.ranking import NO_CARDS, Ranking
from gpuallot.placement.refusal import Cause, Refusal
from gpuallot.placement.screening import fitting_states, obstacles

# Prices are learnt again after this many arrivals and changes of nodes; sooner while pods are few.
_LEARN_EVERY: Final = 256
# Twins are judged once where they leave less than this part of the nodes.
_WORTH_GROUPING: Final = 0.8
_REMEMBERED_DEMANDS: Final = 64
_REMEMBERED_RANGES: Final = 1024
_REMEMBERED_NODES: Final = 16384
# More than the pairs of cards that any pod has.
_UNMET: Final = 2**20
_LOSSES: Final = 64


class _Trial(NamedTuple):
    cause: int
    # Preferences that go unmet, then pairs of cards without NVLink, then MIG's loss, as one figure.
    apart: int = 0
    total: Charge = NOTHING
    parts: Usage = NO_USAGE


class _Range(NamedTuple):
    """The least and the most that a pod could count against a quota, and against a queue."""

    least: tuple[Charge, Usage]
    most: tuple[Charge, Usage]


class Placer:
    """Ranks nodes for a pod, and chooses its cards on one of them."""

    def __init__(self) -> None:
        self.fleet = Fleet()
        self._mix = Mix()
        self._prices: Prices | None = None
        self._changes = 0
        self._trials: dict[bytes, dict[int, _Trial]] = {}
        self._ranges: dict[Hashable, _Range] = {}

    def put(self, node: str, ledger: Ledger, room: Host = UNLIMITED) -> None:
        self.fleet.put(node, ledger, room)
        self._changes += 1

    def on_arrival(self, demand: PodDemand | None, host: Host) -> None:
        """With no demand, this is a pod that another scheduler has put on a GPU node."""
        self._mix.add(demand, host)
        self._changes += 1

    def prices(self) -> Prices:
        prices = self._prices
        due = self._changes > min(_LEARN_EVERY, len(self._mix) // 2)
        if prices is None or due or len(prices.scarcity) != len(self.fleet.kinds.memory_mib):
            prices = self._prices = learn(self._mix, self.fleet)
            self._changes = 0
            # On a node of mixed cards, prices decide how much of a quota the pod takes.
            self._trials.clear()
        return prices

    def rank(
        self,
        demand: PodDemand | None,
        host: Host,
        names: Sequence[str],
        allowed: Sequence[Allowance] = (),
        rows: Ints | None = None,
    ) -> Ranking:
        """Order the nodes for a pod. CPU and RAM are weighed, not checked.

        `rows` saves looking `names` up in the fleet.
        """
        rows = self.fleet.rows(names) if rows is None else rows
        has_many_twins = len(self.fleet.twins) < _WORTH_GROUPING * len(rows)
        if not has_many_twins or (demand and _names_cards(demand)):
            return Ranking(names, *self._score(demand, host, rows, allowed))
        samples, places = self.fleet.twins.distinct(rows)
        causes, costs, apart = self._score(demand, host, samples, allowed)
        apart = None if apart is None else apart.take(places)
        return Ranking(names, causes.take(places), costs.take(places), apart)

    def offer(
        self, demand: PodDemand, node: str, allowed: Sequence[Allowance] = ()
    ) -> Offer | Refusal:
        """The node's cards for the pod, or exactly why it has none."""
        row = self.fleet.row(node)
        outcome = self._offer(demand, node, row, self.prices())
        ledger = self.fleet.ledger(row) if allowed else None
        if ledger and isinstance(outcome, Offer):
            return over_quota(outcome.placement.holding, allowed, ledger.node) or outcome
        return outcome

    def exact_causes(
        self, demand: PodDemand, rows: Ints, ranking: Ranking, allowed: Sequence[Allowance] = ()
    ) -> Flags:
        """Of a pod that no node takes: where trying a node would give the ranking's own answer.

        Elsewhere the ranking has a true cause, but maybe not the one that a trial meets first.
        """
        if ranking.fits.any() or _looks_beyond_amounts(demand):
            return np.zeros(len(rows), bool)
        nodes = self.fleet.nodes(rows)
        # Such a node is as near as its emptiest card in a ranking, and simply far in a trial.
        exact: Flags = ranking.causes != RANK[Cause.TOO_FEW]
        exact &= (nodes.odd == 0) & (nodes.on_demand == 0)
        if len(demand.containers) > 1 or not self.least_excess(demand, allowed):
            exact &= ranking.causes != RANK[Cause.QUOTA]
        return exact

    def stranding(
        self, demand: PodDemand, host: Host, node: str, chosen: Sequence[int]
    ) -> Stranded | None:
        """The parts of the `fit` policy's cost on these cards; None if they don't take the pod."""
        fleet, rows = self.fleet, self.fleet.rows([node])
        states, cards = fleet.cards(rows)
        among = np.isin(np.arange(len(states.kind)), cards[0, list(chosen)])
        fits = [Fit(d, fitting_states(fleet, states, d) & among) for d in running_together(demand)]
        if any(suits.take(cards).sum() < wanted.cards for wanted, suits in fits):
            return None
        return stranded(fleet, self.prices(), fleet.nodes(rows), states, cards, fits, host)

    def _score(
        self, demand: PodDemand | None, host: Host, rows: Ints, allowed: Sequence[Allowance]
    ) -> tuple[Ints, Floats, Ints | None]:
        """Each node's cause, its cost, and how far apart its cards would be, as in a `Ranking`."""
        fleet, prices = self.fleet, self.prices()
        nodes, (states, cards) = fleet.nodes(rows), fleet.cards(rows)
        if demand is None:
            costs = stranded(fleet, prices, nodes, states, cards, (), host).total()
            return np.full(len(rows), FITS), np.where(nodes.cards > 0, costs, NO_CARDS), None
        fits = {d: Fit(d, fitting_states(fleet, states, d)) for d in demand.containers.values()}
        causes, apart = self._judge(demand, rows, nodes, cards, fits, allowed)
        if not (causes == FITS).any():
            return *self._explain(demand, nodes, states, cards, causes), None
        together = [fits[wanted] for wanted in running_together(demand)]
        if demand.policy is Policy.FIT:
            costs = stranded(fleet, prices, nodes, states, cards, together, host).total()
        else:
            costs = by_fullness(fleet, demand.policy, nodes, states, cards, together)
        return causes, costs, apart

    def _offer(self, demand: PodDemand, node: str, row: int, prices: Prices) -> Offer | Refusal:
        fleet = self.fleet
        ledger = fleet.ledger(row)
        if ledger is None:
            return NO_GPU_NODE
        if (demand.card_policy or demand.policy) is not Policy.FIT:
            return try_node(demand, node, ledger)
        states, cards = fleet.cards(np.array([row]))
        costs = {
            name: card_costs(fleet, prices, states, wanted).take(cards[0]).tolist()
            for name, wanted in demand.containers.items()
        }
        return try_node(demand, node, ledger, costs)

    def _judge(
        self,
        demand: PodDemand,
        rows: Ints,
        nodes: Nodes,
        cards: Ints,
        fits: dict[Demand, Fit],
        allowed: Sequence[Allowance],
    ) -> tuple[Ints, Ints | None]:
        """Each node's cause, or FITS, and how far apart its cards would be. -1 is too few fit."""
        wanted = list(demand.containers.values())
        possible, certain, lacking, loss = self._count(wanted, rows, cards, fits)
        is_open = nodes.gate == FITS
        causes = np.where(is_open, np.where(possible, FITS, lacking), nodes.gate).astype(np.intp)
        if demand.preferred or _looks_beyond_amounts(demand):
            certain[:] = False
        apart = None
        if pairs := sum(each.cards * (each.cards - 1) // 2 for each in wanted):
            apart = np.where(nodes.nvlinks == NVLinks.NONE, min(pairs, _UNMET) * _LOSSES, 0)
            certain &= nodes.nvlinks != NVLinks.SOME
        if loss is not None and demand.policy is not Policy.SPREAD:
            apart = loss if apart is None else apart + loss
        if allowed:
            least, most = self._range(demand)
            if excess(*least, allowed):
                causes[causes == FITS], possible[:] = RANK[Cause.QUOTA], False
            elif excess(*most, allowed):
                certain[:] = False
        doubtful = ((possible & ~certain | (nodes.odd > 0)) & is_open).nonzero()[0]
        if doubtful.size:
            apart = np.zeros(len(rows), np.intp) if apart is None else apart
            tried = self._try(demand, rows[doubtful], allowed)
            causes[doubtful], apart[doubtful] = tried
        return causes, apart

    def _count(
        self, wanted: list[Demand], rows: Ints, cards: Ints, fits: dict[Demand, Fit]
    ) -> tuple[Flags, Flags, Ints, Ints | None]:
        """Whether each node may take the pod, and surely does. Then, where it makes the wanted
        instances on demand, why it has too few and what the best would rule out.
        """
        possible, certain = np.ones(len(rows), bool), np.ones(len(rows), bool)
        lacking, loss = np.full(len(rows), -1), None
        for each, suits in fits.values():
            count = np.einsum("ij->i", suits.view(np.uint8).take(cards))
            if opening := self.fleet.openings.of(each, rows):
                makes = opening.makes > 0
                count = np.where(makes, opening.places, count)
                lacking = np.where(makes & (count < each.cards), opening.cause, lacking)
                loss = opening.loss if loss is None else np.maximum(loss, opening.loss)
                # Instances of two profiles may be in each other's way.
                plain = Constraints(resource=each.constraints.resource)
                if any(other.constraints != plain for other in wanted):
                    certain &= ~makes
            possible &= count >= each.cards
            # With cards enough to give each container its own, no arrangement has to be found.
            certain &= count >= sum(other.cards for other in wanted)
        return possible, certain, lacking, loss

    def least_excess(self, demand: PodDemand, allowed: Sequence[Allowance]) -> Refusal | None:
        """The quota or limit that refuses the pod whatever its cards, if one does."""
        return excess(*self._range(demand).least, allowed) if allowed else None

    def least(self, demand: PodDemand) -> tuple[Charge, Usage]:
        """The least that the pod could count against a quota and a queue, whatever its cards."""
        return self._range(demand).least

    def _range(self, demand: PodDemand) -> _Range:
        wanted = demand.containers.items()
        key = tuple(wanted), demand.stages, len(self.fleet.kinds.memory_mib)
        if key not in self._ranges:
            if len(self._ranges) > _REMEMBERED_RANGES:
                self._ranges.clear()
            kinds = {name: self.fleet.kinds_for(each.constraints) for name, each in wanted}
            totals, parts = self.amounts(demand), usage_range(demand, kinds)
            self._ranges[key] = _Range((totals[0], parts[0]), (totals[1], parts[1]))
        return self._ranges[key]

    def amounts(self, demand: PodDemand) -> tuple[Charge, Charge]:
        """The least and the most that the pod could count against a quota, whatever its cards."""
        least, most = {}, NOTHING
        for name, wanted in demand.containers.items():
            mib = self.fleet.wanted_mib(wanted)[self.fleet.causes(wanted.constraints) == FITS]
            count, compute = wanted.cards, 100 if wanted.whole else wanted.compute
            least[name] = Charge(count * min(mib.tolist(), default=0), count * compute, count)
            most += Charge(count * max(mib.tolist(), default=0), count * compute, count)
        peak = NOTHING
        for stage in demand.stages:
            peak |= sum((least.get(name, NOTHING) for name in stage), NOTHING)
        return peak, most

    def _try(self, demand: PodDemand, rows: Ints, allowed: Sequence[Allowance]) -> Ints:
        """Two rows: each node's cause, and how far apart its cards would be."""
        by_parts = counts_usage(allowed)
        prices, key = self.prices(), msgspec.msgpack.encode((demand, by_parts))
        known = self._trials.pop(key, {})
        self._trials[key] = known = known if len(known) < _REMEMBERED_NODES else {}
        if len(self._trials) > _REMEMBERED_DEMANDS:
            del self._trials[next(iter(self._trials))]
        likeness = self.fleet.likeness(rows, _uuids_named(demand))
        alike, first, positions = np.unique(likeness, return_index=True, return_inverse=True)
        answers = []
        for like, row in zip(alike.tolist(), rows[first].tolist(), strict=True):
            trial = known.get(like)
            if trial is None:
                outcome, ledger = self._offer(demand, "", row, prices), self.fleet.ledger(row)
                trial = known[like] = _trial(demand, outcome, ledger if by_parts else None)
            over = trial.cause == FITS and excess(trial.total, trial.parts, allowed)
            answers.append((RANK[Cause.QUOTA] if over else trial.cause, trial.apart))
        return np.array(answers)[positions].T

    def _explain(
        self, demand: PodDemand, nodes: Nodes, states: States, cards: Ints, causes: Ints
    ) -> tuple[Ints, Floats]:
        """The causes of the nodes where too few cards fit, and how near each node came."""
        nearness = np.zeros(len(cards))
        free = self.fleet.kinds.bookable_mib.take(states.kind) - states.used_mib
        free = np.maximum(free - states.foreign_mib, 0) * (states.kind > 0)
        for wanted in demand.containers.values():
            each = obstacles(self.fleet, states, wanted)
            count = np.einsum("ij->i", (each == FITS).view(np.uint8).take(cards))
            at = np.flatnonzero((causes < 0) & (count < wanted.cards))
            nearest, has = each.take(cards[at].T).min(0), nodes.cards[at]
            too_few = np.where(has > 0, RANK[Cause.TOO_FEW], RANK[Cause.NO_CARDS])
            causes[at] = np.where(has < wanted.cards, too_few, nearest)
            nearness[at] = -(free * (each != FITS)).take(cards[at].T).max(0)
        return causes, nearness


def _uuids_named(demand: PodDemand) -> set[str]:
    named = uuids_among(chain(*demand.named_cards.values()))
    for wanted in demand.containers.values():
        named.update(wanted.constraints.uuids, wanted.constraints.not_uuids)
    return named


def _looks_beyond_amounts(demand: PodDemand) -> bool:
    """Whether it needs what the arrays don't hold: particular cards, links or NICs."""
    return bool(demand.required or demand.fabric) or _names_cards(demand)


def _names_cards(demand: PodDemand) -> bool:
    if demand.named_cards:
        return True
    return any(d.constraints.uuids or d.constraints.not_uuids for d in demand.containers.values())


def _trial(demand: PodDemand, outcome: Offer | Refusal, ledger: Ledger | None) -> _Trial:
    """With no `ledger`, what a queue would count is left out."""
    if isinstance(outcome, Refusal):
        return _Trial(RANK[outcome.cause])
    placed, unmet = outcome.placement, 0
    for goes_without in placed.unmet:
        unmet = 2 * unmet + goes_without
    apart = (unmet * _UNMET + placed.pairs_without_nvlink) * _LOSSES
    parts = usage_of(placed.holding, ledger.node) if ledger else NO_USAGE
    return _Trial(FITS, apart + coarse_loss(demand.policy, placed), placed.holding.total(), parts)
