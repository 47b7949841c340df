"""The victims for a complete placement of a job: the lowest tier, then the least cost."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nsmallest
from itertools import combinations
from typing import Final

from gpuallot.placement.fitting import unsuitable
from gpuallot.placement.fleet import Flags
from gpuallot.placement.mix import running_together
from gpuallot.placement.refusal import OverQuota
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.planning.clearing import Clearing
from gpuallot.scheduling.planning.losses import Gone, Losses
from gpuallot.scheduling.planning.plan import Candidate, JobPlan
from gpuallot.scheduling.planning.request import Request, Selection
from gpuallot.scheduling.planning.room import Room, refuse_quota
from gpuallot.scheduling.planning.search import Search
from gpuallot.scheduling.planning.trial import Setting
from gpuallot.scheduling.snapshot import View

# The least set is NP-hard to find. Of this many jobs and spare members, every set is tried.
_FEW: Final = 8
# So many required domains are cleared and compared, of those that have the most room already.
_DOMAINS: Final = 16
# After so many tries of a node, a victim stays one if the plan at hand uses one of its cards.
_TRIES: Final = 6000
_TRIES_PER_SEARCH: Final = 16
# Starting from every pod takes a plan for each that is spared, and control waits meanwhile.
_SPARED_ONE_BY_ONE: Final = 128
# The length of a shortlist.
_NODES: Final = 96
_NODES_PER_MEMBER: Final = 3


def find_victims(
    view: View,
    setting: Setting,
    request: Request,
    open_to_it: Flags,
    *,
    candidates: Sequence[Candidate],
    losses_of: Callable[[Sequence[Candidate]], Losses],
) -> JobPlan | None:
    """A plan with its victims, which are for the job's minimum alone. The view stays as it is."""
    plan = Search(view, setting, request, open_to_it).run()
    if isinstance(plan, JobPlan):
        return plan
    # A pod over a ResourceQuota waits: it evicts only spare work of its own team to get under it.
    if isinstance(refuse_quota(view, request, request.minimum), OverQuota):
        candidates = [candidate for candidate in candidates if candidate.is_spare]
    losses = None
    for tier in sorted({candidate.tier for candidate in candidates}):
        within = [candidate for candidate in candidates if candidate.tier <= tier]
        few = _shortlist(view, setting, request, open_to_it, within)
        for some in (few, within) if len(few) < len(within) else (within,):
            losses = losses_of(some)
            if found := _VictimSearch(view, setting, request, open_to_it, losses).run():
                return found
    if losses:
        losses.note_failure()
    return None


def _shortlist(
    view: View, setting: Setting, request: Request, open_to_it: Flags, candidates: list[Candidate]
) -> list[Candidate]:
    """In a large cluster, the candidates on the nodes that look cheapest to clear, by MiB."""
    count, sites = _NODES + _NODES_PER_MEMBER * request.needed, setting.sites
    lead = request.shapes[request.packing_order(range(len(request.shapes)))[0]]
    if len(sites.names) <= count or not lead.demand or any(p.required for p in request.parts):
        return candidates
    held: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for at, candidate in enumerate(candidates):
        for info in candidate.job.bound:
            charges = info.holding.charges.values() if info.holding else ()
            held[info.node][at] += sum(charge.memory_mib for charge in charges)
    usable = open_to_it & (sites.filtered(lead).most > 0)
    prices, together = {}, running_together(lead.demand)
    for node, tenants in held.items():
        ledger = view.ledger(node)
        if not (ledger and ledger.node.cards and usable[sites.positions[node]]):
            continue
        cards = ledger.node.cards
        each = sum(wanted.cards * wanted.on(cards[0]).memory_mib for wanted in together)
        free = sum(card.memory_mib for card in cards if card.uuid not in ledger.used)
        target = min(each * request.needed, sum(card.memory_mib for card in cards))
        cost, room = 0.0, free
        for at in sorted(
            tenants, key=lambda at: candidates[at].cost / (min(tenants[at], target) or 1)
        ):
            if room < target or room == free:
                cost, room = cost + candidates[at].cost, room + tenants[at]
        if room >= each and not unsuitable(together[0], cards[0]):
            prices[node] = cost / max(1, min(room, target) // each), min(tenants)
    chosen = {at for node in nsmallest(count, prices, prices.__getitem__) for at in held[node]}
    return [candidates[at] for at in sorted(chosen)]


class _VictimSearch:
    """One search among some candidates, whatever their tiers."""

    def __init__(
        self, view: View, setting: Setting, request: Request, open_to_it: Flags, losses: Losses
    ) -> None:
        self._view = view
        self._setting = setting
        self._request = request
        self._open = open_to_it
        self._losses = losses
        # The view without `_gone`. It moves from one set of victims to the next.
        self._freed = view.snapshot()
        self._gone: Gone = frozenset()
        self._tries = 0

    def run(self) -> JobPlan | None:
        gone = self._among(self._losses.evictable())
        plan = (self._plan(gone, with_extras=True) or self._plan(gone)) if gone else None
        return plan._replace(victims=self._losses.victims(gone)) if plan and gone else None

    def _among(self, pool: Sequence[str]) -> Gone | None:
        losses, everyone = self._losses, frozenset(pool)
        search = self._search(everyone)
        wanted = search.likely_minimum()
        if wanted is None:
            return None
        domains = self._roomiest(search.domains(wanted), wanted)
        best = next(filter(None, map(self._spared, self._guesses(pool, wanted, domains))), None)
        units = losses.units(pool) if len({losses.job_of(uid) for uid in pool}) <= _FEW else ()
        if 0 < len(units) <= _FEW:
            sets = (each for size in range(len(units)) for each in combinations(units, size + 1))
            closed = {losses.entailed(frozenset().union(*each), frozenset()) for each in sets}
            for gone in sorted(filter(None, closed), key=losses.harm):
                if gone == best or (losses.allows(gone) and self._plan(gone)):
                    return gone
        return best

    def _roomiest(self, domains: list[list[Flags]], wanted: Selection) -> list[list[Flags]]:
        if len(domains) <= _DOMAINS:
            return domains
        room = Room(self._view, self._setting.sites, self._request, self._open)
        lead = max(
            range(len(wanted)), key=lambda at: (wanted[at] > 0, self._request.shapes[at].size)
        )
        counts, busy = room.counts(lead), room.busy().clip(max=2**20)
        return sorted(
            domains, key=lambda each: (-counts[each[lead]].sum(), busy[each[lead]].mean())
        )

    def _guesses(
        self, pool: Sequence[str], wanted: Selection, domains: list[list[Flags]]
    ) -> Iterator[Gone]:
        """Sets of victims that may be enough, the likeliest to be least first."""
        losses = self._losses
        yield from self._cleared(losses, pool, wanted, domains)
        # The first nodes may have spent a budget that the last can't do without.
        if thrifty := losses.thrifty():
            yield from self._cleared(thrifty, pool, wanted, domains)
        # Members that get in each other's way defeat a greedy pass. Start from a whole plan then.
        plan = self._plan(frozenset(pool))
        if plan:
            nodes = plan.nodes
            there = (uid for uid in pool if losses.members[uid].info.node in nodes)
            yield from filter(None, [losses.entailed(there, frozenset())])
            if len(pool) <= _SPARED_ONE_BY_ONE:
                yield from filter(None, [losses.entailed(pool, frozenset())])

    def _cleared(
        self, losses: Losses, pool: Sequence[str], wanted: Selection, domains: list[list[Flags]]
    ) -> list[Gone]:
        """The victims of a greedy pass in each domain, the least first."""
        found: list[Gone] = []
        for number, masks in enumerate(domains):
            if found and number >= _DOMAINS:
                break
            clearing = Clearing(self._view, self._setting, self._request, losses, pool)
            if gone := clearing.run(wanted, [mask & self._open for mask in masks]):
                found.append(gone)
        return sorted(found, key=self._losses.harm)

    def _spared(self, gone: Gone) -> Gone | None:
        """What is left of these victims without the needless ones, if it is enough and allowed."""
        losses, plan = self._losses, self._plan(gone)
        if plan is None:
            return None
        # Whole jobs first, the dearest of them first; then the members that a gang could keep.
        jobs = sorted({losses.job_of(uid) & gone for uid in gone}, key=losses.harm, reverse=True)
        used = _cards_of(each.info for each in plan.members)
        for job in jobs:
            for kept in self._ways_to_spare(job, plan):
                fewer = gone - kept
                is_used = not used.isdisjoint(_cards_of(losses.members[uid].info for uid in kept))
                if fewer == gone or losses.entailed(fewer & job, frozenset()) != fewer & job:
                    continue
                if not (is_used and self._tries > _TRIES) and (found := self._plan(fewer)):
                    gone, plan, used = fewer, found, _cards_of(each.info for each in found.members)
        return gone if losses.allows(gone) else None

    def _ways_to_spare(self, job: Gone, plan: JobPlan) -> Iterator[Gone]:
        yield job
        if len(job) > 1:
            members, nodes = self._losses.members, plan.nodes
            yield frozenset(uid for uid in job if members[uid].info.node not in nodes)
            by_harm = sorted(job, key=lambda uid: self._losses.harm([uid]), reverse=True)
            yield from (frozenset([uid]) for uid in by_harm)

    def _plan(self, gone: Gone, *, with_extras: bool = False) -> JobPlan | None:
        search = self._search(gone)
        found = search.run(with_extras=with_extras)
        self._tries += _TRIES_PER_SEARCH + search.tries
        return found if isinstance(found, JobPlan) else None

    def _search(self, gone: Gone) -> Search:
        self._losses.restore(self._freed, self._gone - gone)
        self._losses.remove(self._freed, gone - self._gone)
        self._gone = gone
        return Search(self._freed, self._setting, self._request, self._open)


def _cards_of(pods: Iterable[PodInfo]) -> set[tuple[str, str]]:
    return {(info.node, uuid) for info in pods if info.holding for uuid in info.holding.charges}
