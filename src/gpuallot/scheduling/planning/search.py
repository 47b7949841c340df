"""Search the domains, from the tightest to the widest, for a complete placement of one job."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import ceil
from typing import Final, NamedTuple

import numpy as np

from gpuallot.model.text import counted, printable, quoted
from gpuallot.placement.domains import Level, filling_order
from gpuallot.placement.fitting import kind_of
from gpuallot.placement.fleet import Flags, Ints
from gpuallot.placement.refusal import Cause, Refusal
from gpuallot.scheduling.planning.plan import JobPlan, NoRoom, Placed
from gpuallot.scheduling.planning.request import Part, Request, Selection
from gpuallot.scheduling.planning.room import Need, Room, over_quota, refuse_quota, tightest
from gpuallot.scheduling.planning.sites import Levels
from gpuallot.scheduling.planning.trial import Setting, Slot, Trial, renamed, settled
from gpuallot.scheduling.snapshot import View

# Packing is NP-hard. Once a search has tried nodes this often, it starts no new attempt.
_TRIES: Final = 1500
_TRIES_PER_MEMBER: Final = 4
# The tightest domains of a level are tried, and then the roomiest.
_TIGHTEST: Final = 3
_ORDERS: Final = 6
_MINIMUMS: Final = 24
# Up to this many members, every arrangement is tried, as far as these tries go.
_FEW_MEMBERS: Final = 24
_TRIES_TO_ARRANGE: Final = 250


class _Area(NamedTuple):
    """Where each shape may go."""

    # Within the domains that are being tried.
    near: Sequence[Flags]
    # Within those of them that are required.
    allowed: Sequence[Flags]
    # The levels by which to order its nodes.
    chains: Sequence[Sequence[Level]]


class Search:
    """One search for one job's placement. It leaves the view as it is."""

    def __init__(self, view: View, setting: Setting, request: Request, open_to_it: Flags) -> None:
        self._view = view
        self._setting = setting
        self._sites = sites = setting.sites
        self._request = request
        self._open = open_to_it
        self._room = Room(view, sites, request, open_to_it)
        self._levels = [sites.levels(part.required, part.preferred) for part in request.parts]
        self._trial = Trial(view, setting, request)
        self._standings: dict[int, Ints] = {}
        self._patience = 0
        self._wanted = request.minimum
        # The attempt that came nearest: how many members it placed, and what stopped the next.
        self._nearest: tuple[int, Refusal] = -1, Refusal(Cause.TOGETHER)
        anywhere = [self._anywhere(shape) for shape in range(len(request.shapes))]
        self._everywhere = _Area(anywhere, anywhere, [self._levels[0].chain] * len(anywhere))

    @property
    def tries(self) -> int:
        return self._trial.tries

    def run(self, *, with_extras: bool = True) -> JobPlan | NoRoom:
        """Place every member if that can be done, and else the minimum and as many more as fit."""
        request, first = self._request, None
        for wanted in self._selections(with_extras=with_extras):
            lack = self._lack(wanted)
            if wanted == request.minimum:
                first = lack
            if lack is None:
                self._wanted = wanted
                self._patience = self._patience or self.tries + _TRIES + _TRIES_PER_MEMBER * sum(
                    wanted
                )
                if area := self._place(0, wanted, self._everywhere):
                    if with_extras:
                        self._add_extras(area)
                    return self._plan(area)
                if wanted == request.everyone:
                    self._patience = 0
        return first or self._lack(request.minimum) or self._no_arrangement()

    def likely_minimum(self) -> Selection | None:
        """The first minimum for which the counts have room. With None, `run` would refuse."""
        ways = self._selections(with_extras=False)
        return next((wanted for wanted in ways if self._lack(wanted) is None), None)

    def domains(self, wanted: Selection) -> list[list[Flags]]:
        """Each shape's nodes, in each domain that may hold the largest part that requires one."""
        anywhere = list(self._everywhere.allowed)
        for part, levels in zip(self._request.parts, self._levels, strict=True):
            if part.required:
                needs = list(self._room.needs(part.shapes, wanted, anywhere))
                return [
                    [
                        nodes & (levels.required.ids == domain) if at in part.shapes else nodes
                        for at, nodes in enumerate(anywhere)
                    ]
                    for domain in tightest(levels.required, needs)
                ]
        return [anywhere]

    def _lack(self, wanted: Selection) -> NoRoom | None:
        """What quota or every domain has too little of, by the counts alone."""
        request = self._request
        if refusal := refuse_quota(self._view, request, wanted):
            return over_quota(request, refusal)
        for part, levels in zip(request.parts, self._levels, strict=True):
            required, suits = levels.required, None
            for label in part.required:
                if not self._sites.domains.level(label).labelled.any():
                    what = f"no node has the label {quoted(label)}, of which it requires one domain"
                    return NoRoom(Cause.SELECTOR, request.needed, 0, what)
            for need in self._room.needs(part.shapes, wanted, self._everywhere.allowed):
                # Only the domains that meet the needs before it are left.
                left = need if suits is None else need._replace(supply=need.supply * suits)
                meets = required.sums(left.supply) >= need.amount
                if not meets.any():
                    return self._room.refusal(left, part, required)
                suits = meets.take(required.ids)
        return None

    def _selections(self, *, with_extras: bool) -> Iterator[Selection]:
        request, anywhere = self._request, self._everywhere.allowed
        if with_extras or request.minimum == request.everyone:
            yield request.everyone
        if request.minimum != request.everyone:
            room = (int(self._room.counts(at)[nodes].sum()) for at, nodes in enumerate(anywhere))
            yield from islice(request.minimums(list(map(min, request.everyone, room))), _MINIMUMS)

    def _anywhere(self, shape: int) -> Flags:
        """The nodes that have the shape's required labels, with the values of its bound members."""
        nodes = np.ones(len(self._open), bool)
        for part, (required, _, _) in zip(self._request.parts, self._levels, strict=True):
            if part.required and shape in part.shapes:
                nodes &= required.labelled
                bound = self._sites.flags([info.node for info in part.bound]) & required.labelled
                if bound.any():
                    nodes &= required.ids == np.bincount(required.ids[bound]).argmax()
        return nodes

    def _place(self, depth: int, wanted: Selection, area: _Area) -> _Area | None:
        """Choose a domain for this part and each later one, and place the members in them."""
        parts, kept = self._request.parts, len(self._trial.slots)
        if depth == len(parts):
            rest = [at for at, count in enumerate(wanted) if self._trial.count(at) < count]
            return area if self._pack(rest, wanted, area) else None
        # Those that are in no smaller part come last, since they have the most choice.
        later = {at for part in parts[depth + 1 :] for at in part.shapes}
        own = [at for at in parts[depth].shapes if depth and at not in later]
        for narrowed in self._areas(depth, wanted, area):
            is_packed = self._pack(own, wanted, narrowed)
            found = self._place(depth + 1, wanted, narrowed) if is_packed else None
            if found:
                return found
            self._trial.undo(kept)
            if self.tries > self._patience:
                break
        return None

    def _areas(self, depth: int, wanted: Selection, area: _Area) -> Iterator[_Area]:
        """The area with one part held to each domain that might take it, the best first."""
        part, levels, shapes = self._request.parts[depth], self._levels[depth], self._request.shapes
        room, required = self._room_now(), levels.required
        # A member with no GPU has to be in a required domain, but is no reason for a wider one.
        drawn = [at for at in part.shapes if wanted[at] and shapes[at].demand]
        for at in drawn:
            self._standing(at)

        def narrowed(nodes: Flags, whole: Flags) -> _Area:
            near, allowed, chains = list(area.near), list(area.allowed), list(area.chains)
            for at in part.shapes:
                allowed[at] = allowed[at] & whole
                near[at] = near[at] & (nodes if at in drawn else whole)
                chains[at] = levels.chain if part.preferred or part.required else chains[at]
            return _Area(near, allowed, chains)

        needs = list(room.needs(part.shapes, wanted, area.near))
        suitable = tightest(required, needs)
        if drawn and suitable and self._request.job.gang and not self._leaves_some_out(wanted):
            masks = [mask & np.isin(required.ids, suitable) for mask in area.near]
            for nodes in self._close_domains(part, levels, list(room.needs(drawn, wanted, masks))):
                if self.tries > self._patience // 2:
                    break
                yield narrowed(nodes, required.ids == required.ids[nodes.argmax()])
        # The members beyond the minimum want all the room that they can get.
        if self._leaves_some_out(wanted):
            suitable.reverse()
        for domain in suitable:
            yield narrowed(required.ids == domain, required.ids == domain)

    def _leaves_some_out(self, wanted: Selection) -> bool:
        return wanted != self._request.everyone and not self._request.job.bound

    def _close_domains(self, part: Part, levels: Levels, needs: list[Need]) -> Iterator[Flags]:
        """The nodes of the domains that are worth trying, from the narrowest level up."""
        lead = needs[0]
        bound = self._sites.flags([info.node for info in part.bound if info.holding])
        narrowest_first = [*reversed(levels.chain), *reversed(levels.wider)]

        def fewest(nodes: Flags) -> int:
            return max(levels.chain[0].fewest(need.supply * nodes, need.amount) for need in needs)

        for at, level in enumerate(narrowest_first):
            if bound.any():
                nodes = np.isin(level.ids, level.ids[bound]) & level.labelled
                nodes &= levels.required.ids == levels.required.ids[(lead.supply > 0).argmax()]
                if all(need.supply[nodes].sum() >= need.amount for need in needs):
                    yield nodes
                continue
            here = [need._replace(supply=need.supply * level.labelled) for need in needs]
            standing = self._standings[lead.of] if isinstance(lead.of, int) else level.ids
            found = tightest(level, here, [*narrowest_first[at + 1 :], levels.required], standing)
            for domain in found[:_TIGHTEST] + found[_TIGHTEST:][-1:]:
                nodes = (level.ids == domain) & level.labelled
                # No wider domain is worth more domains of the preferred level.
                if at < len(levels.chain) or fewest(nodes) <= fewest(levels.required.labelled):
                    yield nodes

    def _pack(self, shapes: Sequence[int], wanted: Selection, area: _Area) -> bool:
        """Place these shapes' members in the area, or none of them."""
        request, trial, kept = self._request, self._trial, len(self._trial.slots)
        order = request.packing_order(at for at in shapes if wanted[at])
        first = list(order)
        for _ in range(_ORDERS):
            stuck = next((at for at in order if not self._fill(at, wanted[at], area)), None)
            if stuck is None:
                return True
            trial.undo(kept)
            if stuck == order[0] or self.tries > self._patience:
                break
            # It may need the very nodes that those before it took.
            order.remove(stuck)
            order.insert(0, stuck)
        members = [at for at in first for _ in range(wanted[at])]
        if not 1 < len(members) <= _FEW_MEMBERS:
            return False
        room = self._room_now()
        nodes = {at: np.flatnonzero(room.counts(at) * area.near[at]).tolist() for at in first}
        return self._arrange(members, nodes, start=0, until=self.tries + _TRIES_TO_ARRANGE)

    def _fill(self, shape: int, wanted: int, area: _Area) -> bool:
        """Place members of one shape, close together, until there are that many."""
        trial, names = self._trial, self._sites.names
        # The kinds of node whose cards count for more than the quota has left.
        too_costly: set[object] = set()
        refusal = Refusal(Cause.TOGETHER)
        for node, most in self._nodes_for(shape, area):
            spec = trial.view.spec(names[node]) if too_costly else None
            if spec and frozenset(map(kind_of, spec.cards)) in too_costly:
                continue
            for _ in range(min(most, wanted - trial.count(shape))):
                if refused := trial.put(shape, node):
                    refusal = refused
                    spec = trial.view.spec(names[node])
                    if spec and refused.cause is Cause.QUOTA:
                        too_costly.add(frozenset(map(kind_of, spec.cards)))
                    break
            if trial.count(shape) == wanted:
                return True
        if len(trial.slots) > self._nearest[0]:
            self._nearest = len(trial.slots), refusal
        return False

    def _nodes_for(self, shape: int, area: _Area) -> Iterator[tuple[int, int]]:
        """Nodes in the order in which to fill them, with the most that each could take."""
        standing, room = self._standing(shape), self._room_now()
        counts = np.minimum(room.counts(shape), self._room.counts(shape)) * area.near[shape]
        if self._request.shapes[shape].demand is None:
            # Off the cards if it can be, and else beside its gang, whose cards are taken anyway.
            used = np.zeros(len(counts), bool)
            used[[slot.node for slot in self._trial.slots]] = True
            order = np.lexsort((standing, ~used, room.has_cards()))
            nodes = iter(order[counts.take(order) > 0].tolist())
        elif self._request.job.gang is None:
            order = standing.argsort()
            nodes = iter(order[counts.take(order) > 0].tolist())
        else:
            nodes = self._close_together(shape, area, counts, standing)
        return ((node, counts.item(node)) for node in nodes)

    def _close_together(
        self, shape: int, area: _Area, counts: Ints, standing: Ints
    ) -> Iterator[int]:
        """First in the domains where other members are, from the narrowest up, then anywhere."""
        chain, left, trial = area.chains[shape], counts.copy(), self._trial
        used = [slot.node for slot in trial.slots if slot.offer]
        goal = trial.count(shape) + self._still_to_come(shape, area)
        for level in reversed(chain) if used else ():
            is_used = np.zeros(len(counts), bool)
            is_used[level.ids[used]] = True
            near = is_used.take(level.ids) & level.labelled
            yield from filling_order(chain, left * near, standing, goal - trial.count(shape))
            left[near] = 0
        yield from filling_order(chain, left, standing, goal - trial.count(shape))

    def _still_to_come(self, shape: int, area: _Area) -> int:
        """About how many of this shape would take the room of all members that will go near it."""
        shapes, own = self._request.shapes, area.chains[shape]
        each = zip(shapes, area.chains, self._wanted, strict=True)
        wanted = sum(other.bulk * count for other, chain, count in each if chain is own)
        placed = sum(shapes[at].bulk for at, _, _ in self._trial.slots if area.chains[at] is own)
        return max(1, ceil(round((wanted - placed) / shapes[shape].bulk, 6)))

    def _arrange(
        self, members: list[int], nodes: dict[int, list[int]], *, start: int, until: int
    ) -> bool:
        """Try every node and choice of cards for each member. Equal members keep their order."""
        if not members:
            return True
        trial, kept, (shape, *rest) = self._trial, len(self._trial.slots), members
        for at in range(start, len(nodes[shape])):
            for offer in trial.offers(shape, nodes[shape][at]):
                trial.take(Slot(shape, nodes[shape][at], offer))
                if self._arrange(rest, nodes, start=at if rest[:1] == [shape] else 0, until=until):
                    return True
                trial.undo(kept)
            if self.tries > until:
                break
        return False

    def _add_extras(self, area: _Area) -> None:
        self._wanted = self._request.everyone
        for reach in (area, area._replace(near=area.allowed)):
            for shape, count in enumerate(self._request.everyone):
                if self._trial.count(shape) < count:
                    self._fill(shape, count, reach)

    def _room_now(self) -> Room:
        if not self._trial.slots:
            return self._room
        return Room(self._trial.view, self._sites, self._request, self._open)

    def _standing(self, shape: int) -> Ints:
        if shape not in self._standings:
            self._standings[shape] = self._room.standing(shape)
        return self._standings[shape]

    def _plan(self, area: _Area) -> JobPlan:
        """Hand out the slots, so that neighbouring ranks have neighbouring nodes."""
        request, names = self._request, self._sites.names
        by_shape: list[list[Slot]] = [[] for _ in request.shapes]
        for slot in self._trial.slots:
            by_shape[slot.shape].append(slot)
        placed, earlier = {}, dict[tuple[int, int], int]()
        for shape, slots, chain in zip(request.shapes, by_shape, area.chains, strict=True):
            paths = {slot.node: [(id(e), e.ids.item(slot.node)) for e in chain] for slot in slots}
            # A shape begins in the domains where the one before it has ended.
            order = {n: [(-earlier.get(step, 0), step[1]) for step in paths[n]] for n in paths}
            slots.sort(key=lambda slot: order[slot.node])
            for member, (_, node, offer) in zip(shape.members, slots, strict=False):
                own = offer and renamed(offer, member)
                placed[member.pod.uid] = Placed(settled(member, names[node], own), own)
                earlier.update(dict.fromkeys(paths[node], len(placed)))
        waiting = request.job.waiting
        return JobPlan(
            members=tuple(placed[info.pod.uid] for info in waiting if info.pod.uid in placed),
            left=tuple(info for info in waiting if info.pod.uid not in placed),
            domain=self._where(),
        )

    def _where(self) -> str:
        """In words, by the level that the job asks for, or else the narrowest that it is in."""
        request, domains = self._request, self._sites.domains
        if request.job.gang is None:
            return ""
        part = next((part for part in request.parts if part.preferred or part.required), None)
        slots = [slot for slot in self._trial.slots if part is None or slot.shape in part.shapes]
        nodes = [slot.node for slot in slots if slot.offer] or [slot.node for slot in slots]
        known = [level.label for level in reversed(domains.chain()[:-1])]
        for label in [part.preferred or part.required[0]] if part else known:
            level = domains.level(label)
            count = len(set(level.ids[nodes].tolist()))
            if count == 1 and level.labelled[nodes].all():
                return f"in {printable(domains.name(label, nodes[0]))}"
            if part and not level.labelled[nodes].all():
                return f"on some nodes that lack the label {quoted(label)}"
            if part and nodes:
                return f"in {counted(count, 'domain')} of {printable(label)}"
        return ""

    def _no_arrangement(self) -> NoRoom:
        placed, refusal = self._nearest
        needed = self._request.needed
        placed = max(0, min(placed, needed - 1))
        if self._request.job.gang is None:
            return NoRoom(refusal.cause, needed, 0, f"no node takes it: {refusal}")
        what = f"only {placed} of the {counted(needed, 'member')} that it needs fit together"
        if refusal.cause is not Cause.TOGETHER:
            what += f"; for the next, {refusal}"
        return NoRoom(refusal.cause, needed, placed, what)
