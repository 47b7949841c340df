"""Turn the work that waits into pods that an autoscaler understands. No I/O and no clock.

An autoscaler knows neither shares nor gates nor limits. So the waiting jobs are placed on a
snapshot, first on the nodes that exist and then on imagined ones. The pods that end up sharing
cards there become one stand-in, which asks for that many whole cards. The autoscaler packs the
stand-ins onto nodes of its own choice.

Stand-ins keep off every node that is in use (see `free_cards`), whose room the snapshot has already
tried. They can't keep off an empty node, so a gang's members that were put on one, and have
to wait for the rest, get stand-ins too.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace as replace_job
from fractions import Fraction
from functools import partial
from itertools import islice
from math import ceil
from typing import Final, NamedTuple

from msgspec.structs import replace

from gpuallot.dialects.devices import unadvertised
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.objects import Value
from gpuallot.model.pod import Pod, PodSpec, Resources
from gpuallot.model.quantity import parse_quantity
from gpuallot.placement.hosts import NO_HOST, Host, refuse_node
from gpuallot.scheduling.autoscaling.free_cards import counted_cards, label_bearers, seemingly_free
from gpuallot.scheduling.autoscaling.growth import Growth, NoSeat, Seat, Wanted, is_amount
from gpuallot.scheduling.autoscaling.pools import Pool, card_kind
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.waiting import Waiting

MAX_STAND_INS: Final = 1000
# By default Cluster Autoscaler buys nothing for a pod of a lower priority.
_EXPENDABLE_BELOW: Final = -10


class StandIn(Value, frozen=True):
    """What one stand-in pod asks for."""

    # Only selectors, required node affinity and tolerations.
    nodes: PodSpec
    host: Host
    # Whole cards, and any other resource that its pods ask for.
    resources: dict[str, int]
    # By label, the values of the known pools that would be of no use, or hold other numbers.
    avoids: dict[str, tuple[str, ...]] = {}
    # Stand-ins with the same text here each need a node of their own.
    apart: str = ""
    # A gang's key, and the node label of which all its stand-ins need one value.
    domain: tuple[str, str] | None = None


class Need(NamedTuple):
    """A stand-in, and what it is for."""

    stand_in: StandIn
    pods: tuple[Pod, ...]
    # The `card_kind` that it waits for. Empty if that is unknown, or it has its node already.
    kind: str


def waiting_jobs(cache: Cache, waiting: Waiting, jobs: Jobs) -> list[Job]:
    """The jobs that more nodes might start, most urgent first."""
    singles = (
        Job.of_one(cache.read(waiter.pod))
        for waiter in waiting.all()
        if waiter.pod.turned_down and not jobs.is_member(waiter.pod.uid)
    )
    found = []
    for job in (*jobs.gangs(), *singles):
        # Those that have their room reserved are about to be bound, or have preempted.
        members = tuple(info for info in job.waiting if not cache.holder(info.pod.uid))
        if members and not job.problem and all(map(_may_grow_for, members)):
            is_whole = len(members) == len(job.waiting)
            found.append(job if is_whole else replace_job(job, waiting=members, needed=1))
    return sorted(found, key=lambda job: (-job.priority, job.since, job.key))


def _may_grow_for(info: PodInfo) -> bool:
    pod, demand = info.pod, info.demand
    if pod.metadata.deletion_timestamp or pod.belongs_to_its_node or has_own_claims(pod):
        return False
    if pod.spec.priority < _EXPENDABLE_BELOW or not set(pod.gates) <= set(names.GATES):
        return False
    # No new node has a card that a pod can name.
    each = demand.containers.values() if demand else ()
    return not (demand and demand.named_cards) and not any(d.constraints.uuids for d in each)


class Shortage:
    """One pass over the waiting jobs. Exhaust `add` for each, and then read `needs`."""

    def __init__(self, cache: Cache, pools: Sequence[Pool], *, skips_claims: bool) -> None:
        """`skips_claims` says that the autoscaler passes over pods that name a claim."""
        self._cache = cache
        self._growth = Growth(cache, pools)
        self._skips_claims = skips_claims
        self._seats: list[Seat] = []
        self._new_nodes: set[str] = set()
        self._without_gpus: list[Wanted] = []
        # Jobs that found no seats, by what they asked for. The rest of the pass won't change that.
        self._refused: dict[Hashable, NoSeat] = {}
        # What is left of the room that the autoscaler believes in, by node, and by `Wanted.shape`
        # the nodes that may still have some.
        self._seeming: dict[str, tuple[Counter[str], Host]] = {}
        self._seem_open: dict[Hashable, list[str]] = {}
        # The pods for which an autoscaler would buy nodes that their limits won't let them use.
        self.over_limit: list[Pod] = []

    @property
    def is_full(self) -> bool:
        return len(self._new_nodes) + len(self._without_gpus) >= MAX_STAND_INS

    def add(self, job: Job) -> Iterator[None]:
        """Seat all that the job needs, or none of it. Yields where the caller may pause."""
        members = _members(self._cache, job)
        shapes = tuple(Counter(each.shape for each in members).items())
        covers = job.namespace, self._cache.queue_of(job.pod), job.pod.spec.priority_class_name
        key = shapes, job.needed, covers
        seats: list[Seat] = []
        refusal, over = self._refused.get(key), []
        for wanted in members:
            outcome = refusal if key in self._refused else self._seat(wanted)
            if isinstance(outcome, Seat):
                seats.append(outcome)
            elif outcome:
                refusal = outcome
            if outcome is NoSeat.OVER_LIMIT and self._is_seen(wanted):
                over.append(wanted.info.pod)
            yield
        self.over_limit += over
        # Also those that get no seat take up the room that the autoscaler believes in.
        bought_for = {each.info.pod.uid for each in members if self._is_bought_for(each)}
        plain = [each for each in members if not each.info.demand]
        placed = [each.info.pod for each in (*plain, *(seat.wanted for seat in seats))]
        if refusal and (not seats or len(placed) < job.needed or not job.suffices(placed)):
            self._growth.unseat(seats)
            self._refused[key] = refusal
            return
        # Only a gate hides a pod without GPUs from the autoscaler.
        hidden = [each for each in plain if each.info.pod.gates]
        new_nodes = {seat.node for seat in seats if seat.pool}
        if new_nodes or hidden:
            self._without_gpus += hidden
            self._new_nodes |= new_nodes
            self._seats += [seat for seat in seats if seat.wanted.info.pod.uid not in bought_for]

    def needs(self) -> Iterator[Need]:
        """The stand-ins for all the jobs that were added, most urgent first."""
        return islice(self._all_needs(), MAX_STAND_INS)

    def _all_needs(self) -> Iterator[Need]:
        by_node: dict[tuple[str, Hashable], list[Seat]] = {}
        for seat in self._seats:
            if seat.pool or not label_bearers(self._cache, seat.node):
                by_node.setdefault((seat.node, seat.wanted.where), []).append(seat)
        scouted: set[Hashable] = set()
        for seats in by_node.values():
            first = seats[0]
            # How many such shares a card holds is known only once there is one node.
            if first.is_guess and first.wanted.has_shares:
                if first.wanted.where in scouted:
                    continue
                scouted.add(first.wanted.where)
            # Small ones suit nodes of any size. A node that exists needs only one.
            yield from map(self._need, _sharing_cards(seats) if first.pool else [seats])
        for each in self._without_gpus:
            yield Need(_stand_in([each], {}, {}), (each.info.pod,), "")

    def _seat(self, wanted: Wanted) -> Seat | NoSeat | None:
        return self._growth.seat(wanted) if wanted.info.demand else None

    def _is_seen(self, wanted: Wanted) -> bool:
        """Whether the autoscaler itself reads all that the pod asks for."""
        pod, demand = wanted.info.pod, wanted.info.demand
        if pod.gates or (self._skips_claims and pod.spec.resource_claims):
            return False
        return not (demand is None or wanted.has_shares or unadvertised(pod, demand))

    def _is_bought_for(self, wanted: Wanted) -> bool:
        """Whether the autoscaler buys for the pod unaided: it sees the pod, and no room for it."""
        if not self._is_seen(wanted):
            return False
        cache, pod = self._cache, wanted.info.pod
        cards = counted_cards(pod)
        if wanted.shape not in self._seem_open:
            self._seem_open[wanted.shape] = cache.nodes()
        nodes = self._seem_open[wanted.shape]
        while nodes:
            node, host = nodes[-1], cache.host(nodes[-1])
            if node not in self._seeming:
                self._seeming[node] = seemingly_free(cache, node), cache.room(node)
            free, room = self._seeming[node]
            left = room - wanted.info.host
            has_room = cards <= free and min(left.cpu_milli, left.ram_mib) >= 0
            if has_room and host and not refuse_node(pod, host):
                self._seeming[node] = free - cards, left
                return False
            nodes.pop()
        return True

    def _need(self, seats: Sequence[Seat]) -> Need:
        first, growth = seats[0], self._growth
        wanted = [seat.wanted for seat in seats]
        spec = growth.view.spec(first.node)
        kind = card_kind(spec) if spec and not first.is_guess else ""
        useful, useless = list[Pool](), list[Pool]()
        for pool in growth.selected_by(first.wanted):
            fits = all(any(pool is p for p in growth.pools_for(each)) for each in wanted)
            # Larger cards would hold the shares on fewer nodes than the stand-ins ask for.
            is_alike = card_kind(pool.spec) == kind or not first.wanted.has_shares
            (useful if fits and is_alike else useless).append(pool)
        stand_in = _stand_in(wanted, _cards_of(seats), _telling_labels(useless, useful))
        return Need(stand_in, tuple(each.info.pod for each in wanted), kind if first.pool else "")


def _members(cache: Cache, job: Job) -> list[Wanted]:
    label = job.gang.required_domain if job.gang else ""
    if not label:
        return [Wanted.of(info) for info in job.waiting]
    host = cache.host(job.bound[0].node) if job.bound else None
    if host is None or label not in host.metadata.labels:
        return [Wanted.of(info, (job.key, label)) for info in job.waiting]
    # The members that run have chosen the domain.
    chosen = {label: host.metadata.labels[label]}
    specs = (
        replace(i.pod.spec, node_selector=i.pod.spec.node_selector | chosen) for i in job.waiting
    )
    pairs = zip(job.waiting, specs, strict=True)
    return [Wanted.of(replace(info, pod=replace(info.pod, spec=spec))) for info, spec in pairs]


def _sharing_cards(seats: Iterable[Seat]) -> list[list[Seat]]:
    """One node's seats, in the smallest groups of which no two have a card in common."""
    groups: list[tuple[set[str], list[Seat]]] = []
    for seat in seats:
        cards, together = set(seat.placement.holding.charges), [seat]
        for group in [group for group in groups if not cards.isdisjoint(group[0])]:
            groups.remove(group)
            cards, together = cards | group[0], group[1] + together
        groups.append((cards, together))
    return [together for _, together in groups]


def _cards_of(seats: Iterable[Seat]) -> dict[str, int]:
    """How many cards they take, by the name under which a Node counts them."""
    resources = {
        granted.uuid: wanted.constraints.resource
        for seat in seats
        if seat.wanted.info.demand
        for name, wanted in seat.wanted.info.demand.containers.items()
        for granted in seat.placement.grant.containers[name]
    }
    return dict(Counter(resources.values()))


def _telling_labels(useless: Iterable[Pool], useful: Sequence[Pool]) -> dict[str, tuple[str, ...]]:
    """Labels that rule out the first pools and none of the others, nor any pool that is unknown."""
    found: dict[str, set[str]] = {}
    for pool in useless:
        for key, value in pool.marks.items():
            if all(other.labels.get(key) != value for other in useful):
                found.setdefault(key, set()).add(value)
                break
    return {key: tuple(sorted(values)) for key, values in sorted(found.items())}


def _stand_in(
    wanted: Sequence[Wanted], cards: dict[str, int], avoids: dict[str, tuple[str, ...]]
) -> StandIn:
    first = wanted[0]
    labels = first.info.pod.metadata.labels
    own = [repr(selector) for selector in first.shuns if selector.selects(labels)]
    others = sum((_other_resources(each.info) for each in wanted), Counter[str]())
    return StandIn(
        nodes=first.nodes,
        host=sum((each.info.host for each in wanted), NO_HOST),
        resources=dict(others) | cards,
        avoids=avoids,
        apart=f"{first.info.pod.namespace} {own}" if own else "",
        domain=first.domain,
    )


def _other_resources(info: PodInfo) -> Counter[str]:
    """Such as a NIC, or ephemeral storage."""

    def amount(resources: Resources, name: str) -> Fraction:
        return parse_quantity(resources.requests.get(name, resources.limits.get(name, 0)))

    found, of_gpus = Counter[str](), info.demand.resources if info.demand else frozenset()
    for name in info.pod.resources_asked() - {"cpu", "memory"} - of_gpus:
        if not is_amount(name):
            with suppress(ValueError):
                found[name] = ceil(info.pod.peak(partial(amount, name=name)))
    return found
