"""How much room each node has for a job's members, at most. It refuses most jobs that can't fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np

from gpuallot.model.demand import Demand
from gpuallot.model.text import counted, printable
from gpuallot.placement.counts import MANY, count_by_cards, count_by_host, lack_of_cards
from gpuallot.placement.domains import Level
from gpuallot.placement.fleet import CAUSES, FITS, RANK, Flags, Floats, Ints
from gpuallot.placement.mix import running_together
from gpuallot.placement.refusal import Cause, Refusal
from gpuallot.scheduling.planning.plan import NoRoom
from gpuallot.scheduling.planning.request import Part, Request, Selection
from gpuallot.scheduling.planning.sites import Sites
from gpuallot.scheduling.snapshot import View

# The causes that arrays hold, and after them those that only a job has.
_WORDS: Final = (
    *(cause.value for cause in CAUSES),
    "",
    "kept for other work",
    "refused by the scheduler's other filters",
    "ruled out by pod anti-affinity",
)
_KEPT, _REFUSED, _SHUNNED = range(FITS + 1, FITS + 4)


class Need(NamedTuple):
    """A sum that the nodes of any placement reach."""

    # What each node adds to it.
    supply: Ints
    amount: int
    # The shape that it counts, or else what it counts of several, as a noun.
    of: int | str


class Room:
    """The room for one job in one view. It is good until the view changes."""

    def __init__(self, view: View, sites: Sites, request: Request, open_to_it: Flags) -> None:
        self._view = view
        self._sites = sites
        self._request = request
        self._open = open_to_it
        fleet = view.placer().fleet
        self._rows = sites.rows(fleet)
        self._nodes = fleet.nodes(self._rows)
        self._by_cards: dict[int, Ints] = {}
        self._counts: dict[int, Ints] = {}
        # The causes of nodes that had room by the counts, and that `standing` then tried.
        self._tried: dict[int, Ints] = {}
        self._hosts: tuple[Floats, Floats] | None = None

    def counts(self, shape: int) -> Ints:
        """The most members of that shape that each node could take."""
        if shape not in self._counts:
            wanted = self._request.shapes[shape]
            counts = np.minimum(self._sites.filtered(wanted).most, self._count_by_host(shape))
            if wanted.demand:
                np.minimum(counts, self._count_by_cards(shape), out=counts)
            if self._request.one_per_node(shape):
                np.minimum(counts, 1, out=counts)
            for _, nodes in self._shut(shape):
                counts[nodes] = 0
            self._counts[shape] = counts
        return self._counts[shape]

    def standing(self, shape: int) -> Ints:
        """The order in which a single such pod would take the nodes. It also sharpens `counts`."""
        wanted, view = self._request.shapes[shape], self._view
        allowed = view.allowed(wanted.pod) if wanted.demand else ()
        names = self._sites.names
        ranking = view.placer().rank(wanted.demand, wanted.host, names, allowed, self._rows)
        self._tried[shape] = np.where(self.counts(shape) > 0, ranking.causes, FITS)
        self.counts(shape)[~ranking.fits] = 0
        return ranking.standing()

    def has_cards(self) -> Flags:
        return self._nodes.cards > 0

    def busy(self) -> Floats:
        """How far each node is from free, in cards. It is infinite for one that is closed."""
        nodes = self._nodes
        busy = nodes.open_cards - nodes.idle_cards + nodes.fullness / np.maximum(nodes.cards, 1)
        return np.where((nodes.gate == FITS) | (self._rows == 0), busy, np.inf)

    def needs(
        self, shapes: Sequence[int], wanted: Selection, masks: Sequence[Flags]
    ) -> Iterator[Need]:
        """What these shapes need of the nodes that their masks leave them, the likeliest first."""
        every = self._request.shapes
        shapes = sorted((at for at in shapes if wanted[at]), key=lambda at: not every[at].demand)
        counts = {}
        for at in shapes:
            counts[at] = self.counts(at) * masks[at]
            yield Need(counts[at], wanted[at], at)
        counts = {at: each for at, each in counts.items() if every[at].demand}
        if len(counts) > 1:
            yield from self._shared_needs(counts, wanted)

    def refusal(self, need: Need, part: Part, required: Level) -> NoRoom:
        """Words for a need that no domain of the level meets."""
        sums = required.sums(need.supply * required.labelled)
        best = int(sums.argmax())
        room, where = int(sums[best]), ""
        if part.required:
            labels = " and ".join(map(printable, part.required))
            node = int((required.ids == best).argmax())
            name = ", ".join(self._sites.domains.name(label, node) for label in part.required)
            which = "its members' domain" if part.bound else "the best domain"
            where = f" in {which}, {printable(name)}" if room else f" in {which} of {labels}"
        if isinstance(need.of, str):
            what = f"its members need {need.amount} {need.of} together, and {room} are free{where}"
            cause = Cause.HOST if "CPU" in need.of or "RAM" in need.of else Cause.IN_USE
            return NoRoom(cause, self._request.needed, 0, what)
        shape, job = self._request.shapes[need.of], self._request.job
        causes = self._causes(need.of)[self.counts(need.of) == 0]
        tally = np.bincount(causes, minlength=len(_WORDS)).tolist()
        nodes = {
            words: count for words, count in zip(_WORDS, tally, strict=True) if count and words
        }
        # Nodes without cards are no news to a job that wants some.
        if len(nodes) > 1 or room:
            nodes.pop(Cause.NO_CARDS.value, None)
        if job.gang:
            each = " each" if need.amount > 1 else ""
            what = (
                f"it needs room for {counted(need.amount, 'member')} with {shape}{each}, and there "
                f"is room for {room}{where}: {need.amount - room} missing"
            )
        else:
            what = f"it needs {shape}, and no node has room for that"
        nearest = min((rank for rank in range(FITS) if tally[rank]), default=RANK[Cause.IN_USE])
        return NoRoom(CAUSES[nearest], need.amount, room, what, nodes)

    def _shared_needs(self, counts: dict[int, Ints], wanted: Selection) -> Iterator[Need]:
        """Shapes that each have room may be counting on the same cards or CPU."""
        shapes, nodes = self._request.shapes, self._nodes
        whole: dict[int, int] = {}
        alike: defaultdict[Demand, list[int]] = defaultdict(list)
        for at in counts:
            demand = shapes[at].demand
            assert demand
            whole[at] = sum(each.cards for each in running_together(demand) if each.whole)
            if len(demand.containers) == 1:
                alike[next(iter(demand.containers.values()))].append(at)
        unknown = (nodes.odd > 0) | (nodes.on_demand > 0)
        idle = np.where(unknown, MANY, nodes.idle_cards).astype(np.intp)
        for size in sorted({1, *whole.values()} - {0}):
            if large := [at for at in counts if whole[at] >= size]:
                amount = sum(wanted[at] * (whole[at] // size) for at in large)
                noun = "whole cards" if size == 1 else f"sets of {size} whole cards on one node"
                yield Need(idle // size * _used_by(large, counts), amount, noun)
        for each, same in alike.items():
            if len(same) > 1:
                supply = np.max(
                    [self._count_by_cards(at) * (counts[at] > 0) for at in same], axis=0
                )
                yield Need(supply, sum(wanted[at] for at in same), f"places for {each}")
        used = _used_by(list(counts), counts)
        cpu = sum(wanted[at] * shapes[at].host.cpu_milli for at in counts)
        ram = sum(wanted[at] * shapes[at].host.ram_mib for at in counts)
        for amount, free, noun in (
            (cpu, nodes.cpu_milli, "milli-CPU"),
            (ram, nodes.ram_mib, "MiB of RAM"),
        ):
            if amount:
                yield Need(free.clip(0, amount).astype(np.intp) * used, amount, noun)

    def _count_by_cards(self, shape: int) -> Ints:
        if shape not in self._by_cards:
            demand, fleet = self._request.shapes[shape].demand, self._view.placer().fleet
            assert demand
            self._by_cards[shape] = count_by_cards(fleet, demand, self._rows, self._nodes)
        return self._by_cards[shape]

    def _count_by_host(self, shape: int) -> Ints:
        wanted, nodes = self._request.shapes[shape], self._nodes
        if wanted.demand:
            return count_by_host(wanted.host, nodes.cpu_milli, nodes.ram_mib)
        if self._hosts is None:
            # The arrays have no row for a node without cards.
            self._hosts = cpu, ram = nodes.cpu_milli.copy(), nodes.ram_mib.copy()
            for at in np.flatnonzero(self._rows == 0).tolist():
                room = self._view.room(self._sites.names[at])
                cpu[at], ram[at] = room.cpu_milli, room.ram_mib
        return count_by_host(wanted.host, *self._hosts)

    def _shut(self, shape: int) -> Iterator[tuple[int, Flags]]:
        """Nodes that are shut to the shape for reasons of this job's own."""
        sites, refused = self._sites, self._request.shapes[shape].refused
        yield _KEPT, ~self._open
        if refused:
            yield _REFUSED, sites.flags(refused)
        for label, _, nodes in self._request.shuns[shape]:
            if nodes:
                level = sites.domains.level(label)
                yield _SHUNNED, np.isin(level.ids, level.ids[sites.flags(nodes)]) & level.labelled

    def _causes(self, shape: int) -> Ints:
        """For each node, why it would take no more of the shape, as a position in `_WORDS`."""
        wanted = self._request.shapes[shape]
        causes = np.full(len(self._rows), RANK[Cause.HOST])
        has_cards = np.ones(len(self._rows), bool)
        if wanted.demand:
            fleet = self._view.placer().fleet
            lack = lack_of_cards(fleet, wanted.demand, self._rows, self._nodes)
            has_cards = self._count_by_cards(shape) > 0
            causes = np.where(has_cards & (self._count_by_host(shape) == 0), causes, lack)
        if shape in self._tried:
            causes = np.where(self._tried[shape] == FITS, causes, self._tried[shape])
        for cause, nodes in self._shut(shape):
            causes[nodes & has_cards] = cause
        filtered = self._sites.filtered(wanted).causes
        return np.where((filtered == FITS) | (causes == RANK[Cause.NO_CARDS]), causes, filtered)


def tightest(
    level: Level, needs: Sequence[Need], wider: Sequence[Level] = (), standing: Ints | None = None
) -> list[int]:
    """The domains that meet the needs: those with least to spare first, in the fullest others."""
    if not needs:
        return sorted(set(level.ids[level.labelled].tolist()))
    sums = [level.sums(need.supply) for need in needs]
    suits = np.all([each >= need.amount for each, need in zip(sums, needs, strict=True)], axis=0)
    if not suits.any():
        return []
    # One node speaks for each domain: its best.
    nodes = np.flatnonzero(suits.take(level.ids) & (needs[0].supply > 0))
    if standing is not None:
        nodes = nodes[standing.take(nodes).argsort()]
    domains, first = np.unique(level.ids.take(nodes), return_index=True)
    around = [each.sums(needs[0].supply).take(each.ids.take(nodes[first])) for each in wider]
    found: list[int] = domains[
        np.lexsort((first, *reversed(around), sums[0].take(domains)))
    ].tolist()
    return found


def refuse_quota(
    view: View, request: Request, wanted: Selection, *, idle: bool = False
) -> Refusal | None:
    """The quota or limit that refuses these members, whatever their cards."""
    each = zip(request.shapes, wanted, strict=True)
    asks = [(shape.pod, shape.demand, count) for shape, count in each if shape.demand and count]
    return view.refuse_together(asks, idle=idle)


def over_quota(request: Request, refusal: Refusal) -> NoRoom:
    words = str(refusal).removeprefix("the pod ")
    subject = "" if words == str(refusal) else "it "
    return NoRoom(Cause.QUOTA, request.needed, 0, subject + words)


def _used_by(shapes: Sequence[int], counts: dict[int, Ints]) -> Flags:
    used: Flags = np.any([counts[at] for at in shapes], axis=0)
    return used
