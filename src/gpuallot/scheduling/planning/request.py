"""A job as the planner reads it: members that are alike form a shape, and shapes share domains."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain, islice
from typing import Final, NamedTuple, TypeAlias

from msgspec.json import encode
from msgspec.structs import replace

from gpuallot.dialects import is_resource, renamed_in
from gpuallot.dialects.gangs import member_of
from gpuallot.model import names
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod, PodAffinityTerm, Port, Resources
from gpuallot.model.quantity import parse_quantity
from gpuallot.placement.domains import CLIQUE, HOSTNAME
from gpuallot.placement.hosts import Host
from gpuallot.placement.mix import running_together
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.planning.channels import Channels

# How many members of each shape to place.
Selection: TypeAlias = tuple[int, ...]

# So many ways to make up a minimum are looked at.
_WAYS: Final = 512
# A usual card, by which shares in MiB are compared with others.
_MIB: Final = 40_000


@dataclass(frozen=True, eq=False)
class Shape:
    """Waiting members that fit in the same places, in the order of their ranks."""

    members: tuple[PodInfo, ...]
    pod: Pod
    demand: PodDemand | None
    host: Host
    role: str
    # Equal for pods that the same nodes select and tolerate.
    selectors: bytes
    # Other drivers' resources, such as NICs.
    extras: dict[str, int]
    refused: frozenset[str]
    ports: frozenset[Port]
    # Its ComputeDomain, or empty.
    channel: str

    @cached_property
    def bulk(self) -> float:
        """About how many cards one takes."""
        together = running_together(self.demand) if self.demand else ()
        parts = (
            (
                d.cards,
                1 if d.whole else max(d.memory_mib / _MIB, d.memory_percent / 100, d.compute / 100),
            )
            for d in together
        )
        return sum(cards * min(part, 1) for cards, part in parts)

    @cached_property
    def size(self) -> tuple[float, ...]:
        """Larger members are placed first."""
        together = running_together(self.demand) if self.demand else ()
        whole = sum(wanted.cards for wanted in together if wanted.whole)
        mib = sum(wanted.memory_mib for wanted in together)
        return whole, self.bulk, mib, self.host.cpu_milli, self.host.ram_mib

    def __str__(self) -> str:
        if self.demand:
            return " plus ".join(map(str, running_together(self.demand)))
        return f"no GPU, {self.host.cpu_milli / 1000:g} CPU and {self.host.ram_mib} MiB of RAM"


class Part(NamedTuple):
    """Shapes that have to be, or would rather be, in one domain. Shapes are given by position."""

    shapes: tuple[int, ...]
    required: tuple[str, ...] = ()
    preferred: str = ""
    # Its members that are bound already.
    bound: tuple[PodInfo, ...] = ()


class Neighbours(NamedTuple):
    """A required affinity or anti-affinity of one shape, as far as it is about the job."""

    label: str
    shapes: tuple[int, ...]
    # The nodes of bound members.
    nodes: tuple[str, ...]


class Request:
    """All that the planner derives from a job alone."""

    def __init__(self, job: Job, channels: Channels) -> None:
        self.job = job
        self.needed = min(job.needed, len(job.waiting))
        alike = _group(job, channels)
        self.shapes = [_shape(job, members, channels) for members in alike.values()]
        self.everyone: Selection = tuple(len(shape.members) for shape in self.shapes)
        self.needed_by_role = self._needed_by_role()
        any_shuns = any(anti_terms(info.pod) for info in (*job.waiting, *job.bound))
        self.shuns = [self._shuns(shape) if any_shuns else [] for shape in self.shapes]
        for at, shape in enumerate(self.shapes):
            if shape.ports:
                same = (n for n, other in enumerate(self.shapes) if shape.ports & other.ports)
                self.shuns[at].append(Neighbours(HOSTNAME, tuple(same), ()))
        self.seeks = [self._seeks(shape) for shape in self.shapes]
        self.parts = self._parts(channels)
        order = {info.pod.uid: place for place, info in enumerate(job.waiting)}
        self._places = [[order[info.pod.uid] for info in shape.members] for shape in self.shapes]
        self.minimum = self._first_minimum()
        parts = tuple((*part[:3], frozenset(b.node for b in part.bound)) for part in self.parts)
        near = tuple(map(tuple, (*self.shuns, *self.seeks)))
        roles = tuple(self.needed_by_role.items())
        # Equal for jobs that fit in the same places.
        self.key: Hashable = tuple(alike), self.everyone, self.minimum, roles, parts, near

    def one_per_node(self, shape: int) -> bool:
        return any(shape in each.shapes for each in self.shuns[shape])

    def packing_order(self, shapes: Iterable[int]) -> list[int]:
        """The largest first, but those that seek other members after them."""
        largest_first = sorted(shapes, key=lambda at: self.shapes[at].size, reverse=True)
        return sorted(largest_first, key=lambda at: bool(self.seeks[at]))

    def minimums(self, most: Sequence[int]) -> Iterator[Selection]:
        """Ways to make up the minimum with no more than `most` of each shape; by rank first."""
        if all(count <= limit for count, limit in zip(self.minimum, most, strict=True)):
            yield self.minimum
        positions = range(len(self.shapes))
        smallest_first = sorted(positions, key=lambda at: self.shapes[at].size)
        by_size = self._fill(at for at in smallest_first for _ in range(most[at]))
        seen = {self.minimum}
        for way in chain([by_size], islice(_sums(self.needed, most), _WAYS)):
            if way not in seen and sum(way) == self.needed and self._has_its_roles(way):
                seen.add(way)
                yield way

    def _first_minimum(self) -> Selection:
        ranked = sorted((place, at) for at, places in enumerate(self._places) for place in places)
        # A role's first member, such as the only parameter server, goes before any second one.
        firsts = {self.shapes[at].role: place for place, at in reversed(ranked)}
        ranked.sort(key=lambda each: firsts[self.shapes[each[1]].role] != each[0])
        return self._fill(at for _, at in ranked)

    def _fill(self, members: Iterator[int]) -> Selection:
        """The first of these members, given by shape, that make up the roles and the minimum."""
        counts, lacking, others = [0] * len(self.shapes), Counter(self.needed_by_role), []
        for at in members:
            role = self.shapes[at].role
            if lacking[role]:
                lacking[role] -= 1
                counts[at] += 1
            else:
                others.append(at)
        for at in others[: self.needed - sum(counts)]:
            counts[at] += 1
        return tuple(counts)

    def _has_its_roles(self, selection: Selection) -> bool:
        have: Counter[str] = Counter()
        for shape, count in zip(self.shapes, selection, strict=True):
            have[shape.role] += count
        return all(have[role] >= count for role, count in self.needed_by_role.items())

    def _needed_by_role(self) -> dict[str, int]:
        roles = self.job.gang.roles if self.job.gang else ()
        if not roles:
            return {}
        bound = Counter(role_of(info.pod) for info in self.job.bound)
        waiting = Counter(shape.role for shape in self.shapes for _ in shape.members)
        needed = {r.name: max(0, min(r.minimum - bound[r.name], waiting[r.name])) for r in roles}
        # A replacement goes alone, whatever else its gang has lost.
        return needed if sum(needed.values()) <= self.needed else {}

    def _shuns(self, shape: Shape) -> list[Neighbours]:
        """An anti-affinity binds both the pod that has it and the pod that it selects."""
        own = shape.pod
        found = [self._selected(own, term) for term in anti_terms(own)]
        for at, other in enumerate(self.shapes):
            terms = (t for t in anti_terms(other.pod) if selects(t, other.pod, own))
            found += (Neighbours(term.topology_key, (at,), ()) for term in terms if other != shape)
        for info in self.job.bound:
            terms = (t for t in anti_terms(info.pod) if selects(t, info.pod, own))
            found += (Neighbours(term.topology_key, (), (info.node,)) for term in terms)
        return [each for each in found if each.shapes or each.nodes]

    def _seeks(self, shape: Shape) -> list[Neighbours]:
        """Affinities to other members. One that selects the pod itself is a required domain."""
        own = shape.pod
        terms = (t for t in own.spec.affinity.pod_affinity.required if not selects(t, own, own))
        found = (self._selected(own, term) for term in terms)
        return [each for each in found if each.shapes or each.nodes]

    def _selected(self, owner: Pod, term: PodAffinityTerm) -> Neighbours:
        shapes = (at for at, shape in enumerate(self.shapes) if selects(term, owner, shape.pod))
        nodes = (info.node for info in self.job.bound if selects(term, owner, info.pod))
        return Neighbours(term.topology_key, tuple(shapes), tuple(nodes))

    def _parts(self, channels: Channels) -> list[Part]:
        """The whole job first, and then ever smaller parts of it."""
        gang, bound, shapes = self.job.gang, self.job.bound, list(enumerate(self.shapes))
        every = tuple(range(len(shapes)))
        if gang is None:
            return [Part(every)]
        parts = [Part(every, _listed(gang.required_domain), gang.preferred_domain, bound)]
        for role in gang.roles:
            if role.required_domain or role.preferred_domain:
                own = tuple(at for at, shape in shapes if shape.role == role.name)
                placed = tuple(info for info in bound if role_of(info.pod) == role.name)
                required = _listed(role.required_domain)
                parts.append(Part(own, required, role.preferred_domain, placed))
        for channel in sorted({shape.channel for shape in self.shapes} - {""}):
            own = tuple(at for at, shape in shapes if shape.channel == channel)
            placed = tuple(info for info in bound if channels.of(info.pod) == channel)
            parts.append(Part(own, (CLIQUE,), "", placed))
        for _, shape in shapes:
            for term in shape.pod.spec.affinity.pod_affinity.required:
                if selects(term, shape.pod, shape.pod):
                    own = tuple(at for at, other in shapes if _has_and_meets(term, other.pod))
                    placed = tuple(info for info in bound if selects(term, shape.pod, info.pod))
                    parts.append(Part(own, (term.topology_key,), "", placed))
        return _merged([part for part in parts if part.shapes])


def role_of(pod: Pod) -> str:
    member = member_of(pod)
    return member.role if member else ""


def anti_terms(pod: Pod) -> tuple[PodAffinityTerm, ...]:
    return pod.spec.affinity.pod_anti_affinity.required


def host_ports(pod: Pod) -> frozenset[Port]:
    """The ports of its node that the pod takes, which no other pod there can have."""
    return frozenset(p for each in pod.spec.containers for p in each.ports or () if p.host_port)


def selects(term: PodAffinityTerm, owner: Pod, other: Pod) -> bool:
    """Whether a term of `owner` is about the other pod. A namespace selector matches any."""
    if term.label_selector is None or not term.label_selector.selects(other.metadata.labels):
        return False
    anywhere = term.namespace_selector is not None
    return anywhere or other.namespace in (term.namespaces or (owner.namespace,))


def shun_each_other(one: Pod, other: Pod) -> bool:
    """Whether required anti-affinity keeps the two off one node."""
    return any(
        term.topology_key == HOSTNAME and selects(term, owner, selected)
        for owner, selected in ((one, other), (other, one))
        for term in anti_terms(owner)
    )


def extra_of(pod: Pod, resource: str) -> int:
    """How much the pod takes of an extended resource."""

    def amount(resources: Resources, name: str) -> Fraction:
        return parse_quantity(resources.spelled.get(name, 0))

    with suppress(ValueError):
        return int(pod.peak(partial(amount, name=resource)))
    return 0


def _group(job: Job, channels: Channels) -> dict[Hashable, list[PodInfo]]:
    """Members' labels differ, so of those only what the job's own affinities see is compared."""
    terms = {
        encode(term): (term, info.pod)
        for info in (*job.waiting, *job.bound)
        for term in (*anti_terms(info.pod), *info.pod.spec.affinity.pod_affinity.required)
    }
    alike: dict[Hashable, list[PodInfo]] = {}
    for info in job.waiting:
        pod, spec = info.pod, info.pod.spec
        asks = (
            _nameless(info.demand),
            spec.affinity,
            spec.node_selector,
            spec.tolerations,
            spec.node_name,
        )
        limits = [container.resources.limits for _, _, container in pod.containers()]
        # What a quota's scopes look at.
        scopes = spec.priority_class_name, spec.active_deadline_seconds is None
        key = (
            encode((asks, info.host, limits, scopes)),
            pod.namespace,
            role_of(pod) if job.gang else "",
            channels.of(pod),
            job.refused.get(pod.uid),
            host_ports(pod),
            tuple(selects(term, owner, pod) for term, owner in terms.values()),
        )
        alike.setdefault(key, []).append(info)
    return alike


def _nameless(demand: PodDemand | None) -> object:
    """Each request of a claim counts as a container, under a name that no other pod's has."""
    if demand is None or not any("/" in name for name in demand.containers):
        return demand
    alias = {name: str(at) if "/" in name else name for at, name in enumerate(demand.containers)}
    containers = {alias[name]: wanted for name, wanted in demand.containers.items()}
    stages = tuple(tuple(alias.get(name, name) for name in stage) for stage in demand.stages)
    return replace(demand, containers=containers, stages=stages)


def _shape(job: Job, members: list[PodInfo], channels: Channels) -> Shape:
    first, spec = members[0], members[0].pod.spec
    pod, renamed = first.pod, renamed_in(first.pod)
    extended = (name for name in pod.resources_asked() if "/" in name)
    foreign = (n for n in extended if not (is_resource(n, renamed) or n.startswith(names.GROUP)))
    extras = {name: count for name in sorted(foreign) if (count := extra_of(pod, name)) > 0}
    required = spec.affinity.node_affinity.required
    return Shape(
        members=tuple(members),
        pod=pod,
        demand=first.demand,
        host=first.host,
        role=role_of(pod) if job.gang else "",
        selectors=encode((spec.node_name, spec.node_selector, required, spec.tolerations, extras)),
        extras=extras,
        ports=host_ports(pod),
        refused=job.refused.get(pod.uid, frozenset()),
        channel=channels.of(pod),
    )


def _has_and_meets(term: PodAffinityTerm, pod: Pod) -> bool:
    return term in pod.spec.affinity.pod_affinity.required and selects(term, pod, pod)


def _listed(label: str) -> tuple[str, ...]:
    return (label,) if label else ()


def _merged(parts: list[Part]) -> list[Part]:
    """Join those that are about the same members. The first stays first."""
    merged: dict[Hashable, Part] = {}
    for part in parts:
        key = part.shapes, tuple(info.pod.uid for info in part.bound)
        known = merged.get(key, part)
        required = tuple(dict.fromkeys((*known.required, *part.required)))
        merged[key] = part._replace(required=required, preferred=part.preferred or known.preferred)
    return sorted(merged.values(), key=lambda part: -len(part.shapes))


def _sums(total: int, most: Sequence[int]) -> Iterator[Selection]:
    """Every way to reach the total, with as much as can be from the first."""
    ways: list[tuple[Selection, int]] = [((), total)]
    while ways:
        start, left = ways.pop()
        if len(start) == len(most):
            yield start
            continue
        least = max(0, left - sum(most[len(start) + 1 :]))
        counts = range(least, min(left, most[len(start)]) + 1)
        ways += (((*start, count), left - count) for count in counts)
