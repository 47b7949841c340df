"""What Kueue counts of a pod's cards, and the corrections that make it exact.

Kueue adds up a pod's resources and turns them into quota by fixed rules, one for each name. A rule
can multiply by one other name, and takes 1 where that is missing. No rules suit both a Job's
template and a pod that the webhook has edited, nor every way to mix dialects. So the webhook works
out what `rules` will come to, and writes any difference from the demand as resources of their own.
"""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from fractions import Fraction
from functools import partial
from math import ceil
from typing import Final, NamedTuple

from gpuallot.dialects import aliyun, hami, tkestack, volcano
from gpuallot.dialects.nvidia import COUNTS
from gpuallot.model import names
from gpuallot.model.demand import Demand, PodDemand
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod, Resources
from gpuallot.model.quantity import MIB, parse_quantity


class Measure(StrEnum):
    """Whole cards; and over all cards of shares their MiB, percent of memory, and compute."""

    CARDS = "cards"
    MEMORY = "memory"
    MEMORY_PERCENT = "memory-percent"
    COMPUTE = "compute"


class Rule(NamedTuple):
    """One of Kueue's transformations."""

    resource: str
    # None for a resource that counts for nothing.
    measure: Measure | None = None
    factor: Fraction = Fraction(1)
    multiply_by: str = ""


CORRECTIONS: Final = tuple(
    Rule(f"{prefix}{measure}", measure, Fraction(sign))
    for prefix, sign in ((names.UNCOUNTED_PREFIX, 1), (names.OVERCOUNTED_PREFIX, -1))
    for measure in Measure
)
CORRECTION_NAMES: Final = frozenset(rule.resource for rule in CORRECTIONS)


def rules(peers: PeersConfig) -> list[Rule]:
    """The rules for every resource that a GPU pod can have here, but MIG profiles."""
    usual = {rule.resource: rule for rule in _usual_rules(peers)}
    renamed = peers.resource_names
    usual |= {name: usual[to]._replace(resource=name) for name, to in renamed.items()}
    # Where a count has a name of the cluster's own, that is the one beside its amounts.
    own = {to: name for name, to in renamed.items()}
    return [
        *(r._replace(multiply_by=own.get(r.multiply_by, r.multiply_by)) for r in usual.values()),
        *CORRECTIONS,
    ]


def _usual_rules(peers: PeersConfig) -> Iterator[Rule]:
    for count in COUNTS:
        yield Rule(count, Measure.CARDS)
    yield Rule(names.MEMORY, Measure.MEMORY, Fraction(1, MIB), names.CARDS)
    yield Rule(names.COMPUTE, Measure.COMPUTE, multiply_by=names.CARDS)
    for dialect, count, unit in (
        (hami, names.NVIDIA_GPU, peers.hami.memory_factor),
        (volcano, volcano.COUNTS[0], peers.volcano.memory_factor),
    ):
        yield Rule(dialect.MEMORY, Measure.MEMORY, Fraction(unit), count)
        yield Rule(dialect.PERCENTAGE, Measure.MEMORY_PERCENT, multiply_by=count)
        yield Rule(dialect.CORES, Measure.COMPUTE, multiply_by=count)
    yield Rule(volcano.OLD_MEMORY, Measure.MEMORY, Fraction(peers.volcano.memory_factor))
    yield Rule(tkestack.MEMORY, Measure.MEMORY, Fraction(256))
    yield Rule(tkestack.CORE, Measure.COMPUTE)
    yield Rule(aliyun.MEMORY, Measure.MEMORY, Fraction(1024 if _in_gib(peers) else 1))
    yield from map(Rule, (hami.PRIORITY, names.TICKET, names.GPU_MARK))


def _in_gib(peers: PeersConfig) -> bool:
    return peers.aliyun.memory_unit == "GiB"


def shortfalls(pod: Pod, demand: PodDemand | None, peers: PeersConfig) -> dict[Measure, int]:
    """How much less than the demand Kueue counts of the pod as it is. Negative for more.

    Raises ValueError for a figure that is no quantity.
    """

    def amount(resources: Resources, name: str) -> Fraction:
        return parse_quantity(resources.spelled.get(name, 0))

    asked = {name: pod.peak(partial(amount, name=name)) for name in pod.resources_spelled()}
    short = _totals(demand)
    for rule in rules(peers):
        if rule.measure and rule.resource in asked:
            # A demand is in whole MiB.
            each = ceil(asked[rule.resource] * rule.factor)
            short[rule.measure] -= ceil(each * asked.get(rule.multiply_by, 1))
    return short


def corrections(short: Mapping[Measure, int]) -> dict[str, str]:
    """The resources that make up for these `shortfalls`."""
    return {
        rule.resource: str(abs(short[rule.measure]))
        for rule in CORRECTIONS
        if rule.measure and short[rule.measure] * rule.factor > 0
    }


def _totals(demand: PodDemand | None) -> dict[Measure, int]:
    """The most that the containers hold at one time."""
    totals = dict.fromkeys(Measure, 0)
    for stage in demand.stages if demand else ():
        each = [_of(demand.containers[n]) for n in stage if demand and n in demand.containers]
        for measure in Measure:
            totals[measure] = max(totals[measure], sum(one.get(measure, 0) for one in each))
    return totals


def _of(demand: Demand) -> dict[Measure, int]:
    if demand.constraints.resource != names.NVIDIA_GPU:
        # Kueue counts MIG profiles under their own names.
        return {}
    if demand.whole:
        return {Measure.CARDS: demand.cards}
    return {
        Measure.MEMORY: demand.memory_mib * demand.cards,
        Measure.MEMORY_PERCENT: ceil(round(demand.memory_percent * demand.cards, 6)),
        Measure.COMPUTE: demand.compute * demand.cards,
    }
