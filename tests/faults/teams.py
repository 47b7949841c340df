"""All that a seed decides of the gang part: two teams' jobs, and when the leader is killed."""

import random
from enum import StrEnum
from fractions import Fraction
from itertools import cycle, islice
from typing import NamedTuple

from builders import share, uuid
from faults.checker.jobs import Queue
from faults.checker.pods import EVICTABLE
from faults.workload import NOTHING, make_gang, make_pod, whole

OWNER, BORROWER = "vision", "speech"
URGENT = "urgent"
POOL = {"pool": "gangs"}
_CARD_MIB = 16384
NODES = {
    f"gang-node{n}": [
        {"uuid": uuid(100 + 2 * n + card), "memoryMiB": _CARD_MIB} for card in range(2)
    ]
    for n in range(4)
}
# The teams' limits together exceed their parent's, so that each of the three binds at times.
QUEUES = (
    Queue("lab", (OWNER, BORROWER), quota=Fraction(7), limit=Fraction(15, 2)),
    Queue(OWNER, (OWNER,), quota=Fraction(5), limit=Fraction(13, 2)),
    Queue(BORROWER, (BORROWER,), quota=Fraction(2), limit=Fraction(7)),
)
_HALF = share(_CARD_MIB // 2), [1, _CARD_MIB // 2, 0]
_QUARTER = share(_CARD_MIB // 8, 25), [1, _CARD_MIB // 8, 25]
# Each needs more than the one card that the borrower leaves free.
_TAKERS = ([whole(1)] * 4, [_HALF] * 8, [NOTHING, whole(2), whole(2)], [NOTHING, whole(2), _HALF])
_GANGS = (*_TAKERS, [whole(1)] * 2, [_QUARTER] * 3, [NOTHING, _HALF, _HALF])
_SINGLES = (whole(1), whole(2), _HALF, _QUARTER)
_JOBS_A_KILL = 12


class Step(StrEnum):
    """Where a gang that evicts others is held, for the leader to be killed there."""

    EVICTING = "amid the evictions"
    EVICTED = "after the evictions"
    PLANNED = "after the plan, with a gate left"
    UNGATED = "after the gates are lifted"
    BARRIER = "in the barrier"
    BINDING = "between Bindings"


class Trial(NamedTuple):
    """The borrower's jobs fill the pool, and then `taker` needs some of their room."""

    step: Step
    # Whether control's kube-scheduler dies with it, as when their pod does.
    whole_pod: bool
    victims: list[list[dict]]
    taker: list[dict]


class Arrival(NamedTuple):
    pods: list[dict]
    # It is deleted this long after all of it is bound.
    seconds: float
    # None, or as in `Trial` for a kill that follows this arrival.
    kill: bool | None


class Script(NamedTuple):
    trials: list[Trial]
    arrivals: list[Arrival]


def make_script(seed, kills, jobs):
    """`kills` trials, which go through every step and both kinds of kill, and then `jobs` jobs."""
    rng = random.Random(seed)
    first = [(step, rng.random() < 0.5) for step in Step]
    cases = cycle([*first, *((step, not whole_pod) for step, whole_pod in first)])
    trials = [_trial(f"t{n}", *case, rng) for n, case in enumerate(islice(cases, kills))]
    return Script(trials, [_arrival(number, rng) for number in range(jobs)])


def _trial(name, step, whole_pod, rng):
    shapes = [[whole(1)] * 2, [whole(1)] * 2, [_HALF] * 4, [NOTHING, whole(1)]]
    victims = [_job(f"{name}-v{n}", BORROWER, shape) for n, shape in enumerate(shapes)]
    # The owner takes its quota back, or the borrower's own urgent work preempts.
    namespace, urgent = rng.choice(((OWNER, False), (BORROWER, True)))
    taker = _job(f"{name}-taker", namespace, rng.choice(_TAKERS), urgent=urgent)
    return Trial(step, whole_pod, victims, taker)


def _arrival(number, rng):
    demands = rng.choice(_GANGS) if rng.random() < 0.6 else [rng.choice(_SINGLES)]
    pods = _job(f"j{number}", rng.choice((OWNER, BORROWER)), demands, urgent=rng.random() < 0.25)
    kill = rng.random() < 0.5 if number % _JOBS_A_KILL == _JOBS_A_KILL // 2 else None
    return Arrival(pods, rng.uniform(0.5, 2), kill)


def _job(name, namespace, demands, *, urgent=False):
    keywords = {"namespace": namespace, "nodeSelector": POOL, "annotations": {EVICTABLE: "true"}}
    if urgent:
        keywords["priorityClassName"] = URGENT
    if len(demands) == 1:
        return [make_pod(name, demands[0], **keywords)]
    return make_gang(name, demands, **keywords)


def queue_objects():
    for queue in QUEUES:
        spec = {"quota": {"cards": float(queue.quota)}, "limit": {"cards": float(queue.limit)}}
        if len(queue.namespaces) == 1:
            spec |= {"namespaces": queue.namespaces, "parent": "lab", "minRunSeconds": 0}
        yield {
            "apiVersion": "gpuallot.io/v1alpha1",
            "kind": "Queue",
            "metadata": {"name": queue.name},
            "spec": {"namespaces": []} | spec,
        }
