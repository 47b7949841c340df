"""Clear nodes for a job greedily: at each step, the one that costs least for each member gained."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuallot.model.cards import Card
from gpuallot.model.demand import Demand, PodDemand
from gpuallot.model.ledger import Charge, Holding, Ledger
from gpuallot.placement import victims as one_node
from gpuallot.placement.fitting import obstacle, unsuitable
from gpuallot.placement.fleet import Flags
from gpuallot.placement.mix import running_together
from gpuallot.placement.refusal import Refusal
from gpuallot.scheduling.planning.losses import Gone, Losses
from gpuallot.scheduling.planning.request import Request, Selection
from gpuallot.scheduling.planning.room import Room, refuse_quota
from gpuallot.scheduling.planning.trial import Setting, Trial
from gpuallot.scheduling.snapshot import View


class _Move(NamedTuple):
    """The likely victims for one more member on a node."""

    price: tuple[float, ...]
    node: int
    pods: Gone


class Clearing:
    """One greedy pass. Its victims are enough for each member alone, and some may be needless."""

    def __init__(
        self, view: View, setting: Setting, request: Request, losses: Losses, pool: Sequence[str]
    ) -> None:
        """`pool` are the pods that may be chosen."""
        self._sites = setting.sites
        self._request = request
        self._losses = losses
        self._pool = pool
        self._trial = Trial(view, setting, request)
        self._gone: set[str] = set()
        self._on: defaultdict[str, list[str]] = defaultdict(list)
        for uid in pool:
            self._on[losses.members[uid].info.node].append(uid)

    def run(self, wanted: Selection, masks: Sequence[Flags]) -> Gone | None:
        """The victims for these members, each shape on the nodes of its mask."""
        if not self._free_quota(wanted):
            return None
        for shape in self._request.packing_order(at for at, count in enumerate(wanted) if count):
            if not self._clear_for(shape, wanted[shape], masks[shape]):
                return None
        return frozenset(self._gone)

    def _free_quota(self, wanted: Selection) -> bool:
        losses, view = self._losses, self._trial.view
        refusal = refuse_quota(view, self._request, wanted)
        units = losses.units(self._pool) if refusal else []
        for unit in sorted(
            units, key=lambda pods: (losses.cost(pods) / self._mib(pods), losses.harm(pods))
        ):
            more = losses.entailed(unit, self._gone)
            if refusal and more and losses.allows(self._gone | more):
                self._evict(more)
                before, refusal = refusal, refuse_quota(view, self._request, wanted)
                if refusal == before:
                    self._spare(more)
        return refusal is None

    def _clear_for(self, shape: int, wanted: int, mask: Flags) -> bool:
        trial, sites, alike = self._trial, self._sites, self._request.shapes[shape]
        usable = mask & (sites.filtered(alike).most > 0) & ~sites.flags(alike.refused)
        counts = Room(trial.view, sites, self._request, usable).counts(shape)
        for node in np.flatnonzero(counts).tolist():
            self._fill(shape, node, wanted)
        if trial.count(shape) == wanted:
            return True
        names = {sites.names[node]: node for node in np.flatnonzero(usable).tolist()}
        move = partial(self._move, shape, wanted, names)
        heap = list(filter(None, (move(names[name]) for name in names.keys() & self._on.keys())))
        heapq.heapify(heap)
        while heap and trial.count(shape) < wanted:
            stale = heapq.heappop(heap)
            best = move(stale.node, with_rules=True)
            # As members are placed and budgets spent, a node can only get dearer.
            if best and best.price > stale.price:
                heapq.heappush(heap, best)
                continue
            pods = self._make_room(shape, best.node, best.pods) if best else ()
            touched = {self._losses.members[uid].info.node for uid in pods} & names.keys()
            for node in sorted(map(names.__getitem__, touched)):
                self._fill(shape, node, wanted)
                if again := move(node):
                    heapq.heappush(heap, again)
        return trial.count(shape) == wanted

    def _move(
        self,
        shape: int,
        wanted: int,
        usable: dict[str, int],
        node: int,
        *,
        with_rules: bool = False,
    ) -> _Move | None:
        """Budgets and the caller's rule are slow to ask, so they wait for the best move."""
        lacking = wanted - self._trial.count(shape)
        pods = self._cheapest(shape, node, lacking, with_rules=with_rules) if lacking else None
        if not pods:
            return None
        gain, harm = min(self._gain(shape, node, pods, usable), lacking), self._losses.harm(pods)
        return _Move((harm[0] / gain, -gain, *harm), node, pods)

    def _fill(self, shape: int, node: int, wanted: int) -> None:
        while self._trial.count(shape) < wanted and self._trial.put(shape, node) is None:
            pass

    def _make_room(self, shape: int, node: int, likely: Gone) -> Gone:
        """Evict the first set that does let a member onto the node, if one does."""
        for pods in self._ways(shape, self._sites.names[node], likely):
            if pods and self._losses.allows(self._gone | pods):
                self._evict(pods)
                if not isinstance(self._trial.offer(shape, node), Refusal):
                    return pods
                self._spare(pods)
        return frozenset()

    def _ways(self, shape: int, node: str, likely: Gone) -> Iterator[Gone | None]:
        """Links, MIG, affinities and other resources can make the likely set fail."""
        yield likely
        yield self._exactly(shape, node)
        everyone: Gone = frozenset()
        for unit in sorted(self._losses.units(self._here(node)), key=self._losses.harm):
            more = self._losses.entailed(everyone | unit, self._gone)
            if more and self._losses.allows(self._gone | more):
                everyone = more
        yield everyone

    def _cheapest(self, shape: int, node: int, members: int, *, with_rules: bool) -> Gone | None:
        """The likely victims for one more member on the node, by amounts alone."""
        name, demand = self._sites.names[node], self._request.shapes[shape].demand
        ledger, here = self._trial.view.ledger(name), self._here(name)
        chosen: Gone | None = frozenset()
        if demand:
            if ledger is None or ledger.node.closed:
                return None
            if ledger.node.on_demand or ledger.node.sharing or ledger.blocked:
                chosen = self._exactly(shape, name)
            else:
                chosen = self._for_cards(demand, ledger, here, members, with_rules=with_rules)
        chosen = self._for_host(shape, name, chosen, with_rules=with_rules)
        # With room in every amount, something else keeps it off. `_ways` will look for that.
        if chosen is not None and not chosen and here:
            return self._losses.entailed(here[:1], self._gone)
        return chosen

    def _for_cards(
        self, demand: PodDemand, ledger: Ledger, here: list[str], members: int, *, with_rules: bool
    ) -> Gone | None:
        chosen, taken = frozenset[str](), set[str]()
        on_card: defaultdict[str, dict[str, Charge]] = defaultdict(dict)
        for uid in here:
            for uuid, charge in self._holding(uid).charges.items():
                on_card[uuid][uid] = charge
        for wanted in running_together(demand):
            ways: defaultdict[Gone, list[str]] = defaultdict(list)
            for card in ledger.node.cards:
                if card.uuid not in taken:
                    pods = self._for_card(wanted, card, ledger, on_card[card.uuid])
                    if pods is not None:
                        ways[pods].append(card.uuid)
            lacking = wanted.cards
            for pods in self._cheapest_first(ways, wanted.cards * members):
                cards = ways[pods]
                more = self._grown(chosen, pods, with_rules=with_rules) if lacking > 0 else None
                if more is not None:
                    taken.update(cards[:lacking] if wanted.whole else ())
                    chosen, lacking = more, lacking - len(cards)
            if lacking > 0:
                return None
        return chosen

    def _cheapest_first(self, ways: dict[Gone, list[str]], useful: int) -> list[Gone]:
        """Order sets of tenants by their cost for each card that they free, up to `useful`."""
        prices = {}
        for pods in ways:
            entailed = self._losses.entailed(pods, self._gone)
            if entailed is not None:
                freed = sum(len(cards) for each, cards in ways.items() if each and each <= entailed)
                harm = self._losses.harm(entailed)
                prices[pods] = harm[0] / min(freed or 1, useful), harm
        return sorted(prices, key=prices.__getitem__)

    def _for_card(
        self, wanted: Demand, card: Card, ledger: Ledger, tenants: dict[str, Charge]
    ) -> Gone | None:
        """The tenants whose going lets the container onto the card."""
        used, shares = ledger.use_of(card), ledger.node.max_shares
        if unsuitable(wanted, card):
            return None
        if wanted.whole:
            is_all = used.shares == sum(charge.shares for charge in tenants.values())
            return frozenset(tenants) if is_all and not card.foreign_mib else None
        asks, left, chosen = wanted.on(card), dict(tenants), set[str]()
        while obstacle(wanted, card, used, shares):
            if not left:
                return None
            mib = used.memory_mib + asks.memory_mib + card.foreign_mib - card.bookable_mib
            compute = used.compute + asks.compute - card.bookable_compute
            prices = {}
            for uid, charge in left.items():
                pairs = (charge.memory_mib, mib), (charge.compute, compute)
                parts = [min(1, has / lacks) for has, lacks in pairs if lacks > 0] or [1]
                harm = self._losses.harm(self._losses.entailed([uid], self._gone) or [uid])
                prices[uid] = harm[0] * len(parts) / max(sum(parts), 1e-9), harm
            best = min(prices, key=prices.__getitem__)
            used -= left.pop(best)
            chosen.add(best)
        return frozenset(chosen)

    def _for_host(
        self, shape: int, node: str, chosen: Gone | None, *, with_rules: bool
    ) -> Gone | None:
        """Add whoever else has to go for CPU and RAM."""
        if chosen is None:
            return None
        members, asks = self._losses.members, self._request.shapes[shape].host
        others = [uid for uid in self._here(node) if uid not in chosen]
        while True:
            freed = (members[uid].info.host for uid in chosen if members[uid].info.node == node)
            room = sum(freed, self._trial.view.room(node))
            cpu = asks.cpu_milli and max(0, asks.cpu_milli - room.cpu_milli)
            ram = asks.ram_mib and max(0, asks.ram_mib - room.ram_mib)
            if not (cpu or ram):
                return chosen
            helps = {
                uid: min(1, host.cpu_milli / cpu if cpu else 0)
                + min(1, host.ram_mib / ram if ram else 0)
                for uid in others
                for host in [members[uid].info.host]
            }
            others = [uid for uid in others if helps[uid] and uid not in chosen]
            if not others:
                return None
            best = min(others, key=lambda uid: members[uid].cost / helps[uid])
            others.remove(best)
            chosen = self._grown(chosen, {best}, with_rules=with_rules) or chosen

    def _exactly(self, shape: int, node: str) -> Gone | None:
        """By the search for one pod on one node, which knows all about cards and no costs."""
        demand, view, here = self._request.shapes[shape].demand, self._trial.view, self._here(node)
        without = view.snapshot()
        self._losses.remove(without, here)
        staying = without.ledger(node)
        if not (demand and staying):
            return None
        here.sort(key=lambda uid: self._losses.harm([uid]))
        candidates = [one_node.Candidate(uid, 0, self._holding(uid)) for uid in here]
        found = one_node.choose_victims(demand, staying, candidates, {})
        if found is None:
            return None
        chosen = self._losses.entailed((each.uid for each in found), self._gone)
        return self._for_host(shape, node, chosen, with_rules=False)

    def _grown(self, chosen: Gone, pods: Gone | set[str], *, with_rules: bool) -> Gone | None:
        more = self._losses.entailed(chosen | pods, self._gone)
        refused = more and with_rules and not self._losses.allows(self._gone | more)
        return None if refused else more

    def _gain(self, shape: int, node: int, pods: Gone, usable: dict[str, int]) -> int:
        """About how many members these victims make room for, by the memory that they hold."""
        demand, spec = (
            self._request.shapes[shape].demand,
            self._trial.view.spec(self._sites.names[node]),
        )
        if not (demand and spec and spec.cards) or len(self._request.job.waiting) == 1:
            return 1
        each = sum(d.cards * d.on(spec.cards[0]).memory_mib for d in running_together(demand))
        freed: Counter[str] = Counter()
        for uid in pods:
            freed[self._losses.members[uid].info.node] += self._holding(uid).total().memory_mib
        most = 1 if self._request.one_per_node(shape) else len(self._request.job.waiting)
        gains = {name: min(most, mib // each) for name, mib in freed.items() if name in usable}
        own = self._sites.names[node]
        return sum(gains.values()) + (not gains.get(own))

    def _holding(self, uid: str) -> Holding:
        holdings = [
            holder.holding for holder in self._losses.members[uid].holders if holder.holding
        ]
        if len(holdings) == 1:
            return holdings[0]
        charges: dict[str, Charge] = {}
        for uuid, charge in (item for holding in holdings for item in holding.charges.items()):
            charges[uuid] = charges[uuid] + charge if uuid in charges else charge
        return Holding(charges)

    def _mib(self, pods: Gone) -> int:
        return max(1, sum(self._holding(uid).total().memory_mib for uid in pods))

    def _here(self, node: str) -> list[str]:
        return [uid for uid in self._on.get(node, ()) if uid not in self._gone]

    def _evict(self, pods: Gone) -> None:
        self._losses.remove(self._trial.view, pods)
        self._gone |= pods

    def _spare(self, pods: Gone) -> None:
        self._losses.restore(self._trial.view, pods)
        self._gone -= pods
