"""A namespace's default and largest share, which its LimitRanges set for every dialect."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from math import ceil
from typing import Final, NamedTuple, NoReturn

from msgspec.structs import replace

from gpuallot.dialects import native, read_demand
from gpuallot.dialects.fields import IMPLAUSIBLE_MIB, BadDemandError
from gpuallot.dialects.terms import with_default_share, with_hard_caps
from gpuallot.model import names
from gpuallot.model.cards import MAX_CARDS, Card, GPUNode, GPUNodeSpec
from gpuallot.model.demand import Demand
from gpuallot.model.limit_range import CONTAINER, SHARE, Item, LimitRange
from gpuallot.model.partitions import every_card
from gpuallot.model.peers import DefaultShare
from gpuallot.model.pod import Pod
from gpuallot.model.quantity import MIB, Quantity, parse_quantity
from gpuallot.model.text import printable, quoted

# The unit of each, the most that it can be, and what to write.
_FIGURES: Final = {
    names.MEMORY: (MIB, IMPLAUSIBLE_MIB, "an amount of 1Mi or more, as in 8Gi"),
    names.COMPUTE: (1, 100, "a percentage from 1 to 100"),
    names.CARDS: (1, MAX_CARDS, "a number of cards"),
}


class Largest(NamedTuple):
    """The most of one resource that a LimitRange allows a container."""

    resource: str
    # MiB, percent or cards.
    amount: int
    # The LimitRange's name.
    source: str


class ShareRule(NamedTuple):
    """What a namespace's LimitRanges come to, together."""

    default: DefaultShare | None = None
    largest: tuple[Largest, ...] = ()


class CardSize(NamedTuple):
    """A kind of card, by which a percentage or a whole card is measured against a maximum."""

    resource: str
    model: str
    memory_mib: int


def sizes_of(spec: GPUNodeSpec) -> set[CardSize]:
    """The kinds of card that a node has or could make."""
    return {CardSize(card.resource, card.model, card.memory_mib) for card in every_card(spec)}


class Bounds(NamedTuple):
    """A namespace's LimitRanges, and the sizes of the cluster's cards."""

    ranges: Sequence[LimitRange] = ()
    sizes: Collection[CardSize] = ()


UNBOUNDED: Final = Bounds()


def bounds_of(namespace: str, ranges: Iterable[LimitRange], nodes: Iterable[GPUNode]) -> Bounds:
    """The bounds of one namespace, from the whole cluster's objects."""
    own = [each for each in ranges if each.metadata.namespace == namespace]
    return Bounds(own, {size for node in nodes for size in sizes_of(node.spec)} if own else ())


def within_bounds(pod: Pod, bounds: Bounds, *, ours: bool) -> Pod:
    """The pod with its namespace's default share. Raises BadDemandError above a maximum.

    The pod must have its terms. `ours` says whether our scheduler gets it.
    """
    if not bounds.ranges or read_demand(pod) is None:
        return pod
    rule = read_rule(bounds.ranges)
    # Another scheduler would wait for good for what a share asks for.
    if rule.default and (ours or pod.spec.node_name):
        pod = with_default_share(pod, rule.default)
    for limit in rule.largest:
        # HAMi's and Volcano's shares rise unasked, so they are capped and not refused.
        if rising := _rising_above(pod, limit):
            pod = with_hard_caps(pod, rising)
            rising = _rising_above(pod, limit)
        demands = _with_caps(pod)
        for field, index, container in pod.containers():
            path, wanted = f"spec.{field}[{index}]", demands.get(container.name)
            excess = _excess(wanted, limit, bounds.sizes) if wanted else None
            if excess:
                _refuse(path, excess, limit)
            if ceiling := rising.get(container.name):
                _refuse(path, f"the pod lets it rise to {ceiling}% of an idle card", limit)
    return pod


def _with_caps(pod: Pod) -> dict[str, Demand]:
    """Each container's demand, with a background share's cap in place of the compute it lacks."""
    demand = read_demand(pod)
    if demand is None:
        return {}
    return {
        name: replace(each, compute=demand.bursts.get(name, 0)) if each.background else each
        for name, each in demand.containers.items()
    }


def _rising_above(pod: Pod, limit: Largest) -> dict[str, int]:
    """The containers that may use more of an idle card than the limit, and how much."""
    demand = read_demand(pod) if limit.resource == names.COMPUTE else None
    bursts = demand.bursts if demand else {}
    return {name: ceiling for name, ceiling in bursts.items() if ceiling > limit.amount}


def read_rule(ranges: Iterable[LimitRange]) -> ShareRule:
    """Read one namespace's LimitRanges. Raises BadDemandError, so a mistake lifts no limit."""
    defaults, largest = dict[str, int](), list[Largest]()
    for source in sorted(ranges, key=lambda each: each.name):
        for index, item in enumerate(source.spec.limits):
            path = f"LimitRange {quoted(source.name)}: spec.limits[{index}]"
            usual, most = item.default, item.max
            if item.type.startswith(f"{names.GROUP}/"):
                _refuse_unread(item, path)
            elif item.type == CONTAINER:
                # As Kubernetes reads these, but for every dialect.
                usual = {k: v for k, v in (most | usual).items() if k in native.AMOUNTS}
                most = {k: v for k, v in most.items() if k in _FIGURES}
            else:
                continue
            defaults = _amounts(usual, f"{path}.default") | defaults
            amounts = _amounts(most, f"{path}.max")
            largest += (Largest(name, amount, source.name) for name, amount in amounts.items())
    default = DefaultShare(defaults.get(names.MEMORY, 0), defaults.get(names.COMPUTE, 0))
    return ShareRule(default if any(defaults.values()) else None, tuple(largest))


def _refuse_unread(item: Item, path: str) -> None:
    if item.type != SHARE:
        raise BadDemandError(f"{path}.type", f"there is no such type; write {SHARE}")
    if item.min or item.default_request or item.max_limit_request_ratio:
        raise BadDemandError(path, f"{SHARE} has only default and max")
    if names.CARDS in item.default:
        raise BadDemandError(f"{path}.default[{names.CARDS}]", "is always 1; leave it out")


def _amounts(stated: Mapping[str, Quantity], path: str) -> dict[str, int]:
    amounts = {}
    for name, quantity in stated.items():
        field = f"{path}[{printable(name)}]"
        if name not in _FIGURES:
            raise BadDemandError(field, f"is not read; write {', '.join(_FIGURES)}")
        unit, most, meaning = _FIGURES[name]
        try:
            amount = parse_quantity(quantity) / unit
        except ValueError:
            raise BadDemandError(field, f"is not {meaning}") from None
        if amount and not 1 <= amount <= most:
            raise BadDemandError(field, f"is not {meaning}")
        amounts[name] = ceil(amount)
    return amounts


def _refuse(path: str, excess: str, limit: Largest) -> NoReturn:
    most = f"{limit.amount}Mi" if limit.resource == names.MEMORY else limit.amount
    raise BadDemandError(
        f"{path}.resources",
        f"{excess}, and LimitRange {quoted(limit.source)} allows at most {limit.resource}: {most}",
    )


def _excess(wanted: Demand, limit: Largest, sizes: Collection[CardSize]) -> str | None:
    asks = f"it asks for {wanted}"
    if limit.resource == names.CARDS:
        return asks if wanted.cards > limit.amount else None
    if limit.resource == names.COMPUTE:
        if (100 if wanted.whole else wanted.compute or 100) <= limit.amount:
            return None
        return asks if wanted.whole or wanted.compute else f"{asks} with no cap on its compute"
    if wanted.memory_mib:
        return asks if wanted.memory_mib > limit.amount else None
    # The card is chosen later, and may be the largest that would do.
    allows, resource = wanted.constraints.allows_model, wanted.constraints.resource
    suitable = [size for size in sizes if size.resource == resource and allows(size.model)]
    if not suitable:
        return f"{asks}, whose size can't be told while the cluster has no such card"
    size = max(suitable, key=lambda size: (size.memory_mib, size.model))
    mib = wanted.on(Card("-", size.model, size.memory_mib)).memory_mib
    return f"{asks}, which is {mib} MiB of {quoted(size.model)}" if mib > limit.amount else None


def defaults_taken(asked: Pod, given: Pod) -> Iterator[str]:
    """A sentence for each container whose demand `within_bounds` has changed."""
    if given is asked:
        return
    before, after = read_demand(asked), read_demand(given)
    if not (before and after):
        return
    for name, wanted in before.containers.items():
        got = after.containers[name]
        if got != wanted:
            whole = f"; for a whole card write {names.COMPUTE}: 100" if wanted.whole else ""
            yield f"container {quoted(name)} gets its namespace's default share, {got}{whole}"
