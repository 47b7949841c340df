"""All that a seed decides: which pods come, how they go, and which faults strike between them."""

import random
from itertools import cycle, islice
from math import inf
from typing import NamedTuple

from faults.workload import BUSY_CARD, GANGS, KINDS

DAEMONS = ("agent", "control")
# The kubelet starts again while the agent is away, and admits every pod anew.
BOTH = "agent and kubelet"
PARTS = (*DAEMONS, "gpuallot-scheduler", "kubelet", "containerd", "apiserver")
# By verb and target, the least and the most seconds that each lasts.
FAULTS = {
    **{("kill", part): (0, 2) for part in PARTS},
    ("kill", BOTH): (3, 8),
    # The longest outlast the agent's Lease, the patience of its watchdog, and the webhook's time.
    ("hang", "agent"): (2, 18),
    ("hang", "control"): (2, 12),
    ("hang", "driver"): (2, 6),
    **{("cut", part): (2, 6) for part in DAEMONS},
    ("fill", "disk"): (2, 7),
    ("lock", "disk"): (2, 7),
    ("truncate", "state"): (0, 0),
    ("truncate", "shares"): (0, 0),
    ("fail", "card"): (2, 6),
}
# Each of these strikes once more at the end of the long form, in the middle of a move.
IN_MID_MOVE = [
    ("kill", "control"),
    ("cut", "control"),
    ("kill", "gpuallot-scheduler"),
    ("kill", "agent"),
]
# The daemons are not killed in this last part of a run, so that a leak has time to show.
SPARED = 0.4

# Faults come in volleys, of this many on average, so that one strikes during another's recovery.
_VOLLEY = 4
_VOLLEY_GAP_PODS = 6
_KILLS_OF_DAEMONS = [("kill", part) for part in (*DAEMONS, BOTH)]
# These come half as often as the rest, since they are slow to recover from.
_RARE = [("kill", part) for part in ("gpuallot-scheduler", "containerd", "apiserver")]


class Arrival(NamedTuple):
    manifest: dict
    # It is deleted this long after it has run or, if it is impatient, after it was made.
    seconds: float
    impatient: bool
    forced: bool

    @property
    def name(self):
        return self.manifest["metadata"]["name"]


class Fault(NamedTuple):
    verb: str
    target: str
    seconds: float
    card: int
    # For the choices that have to wait until it strikes, such as among files.
    seed: int


def make_schedule(seed, pods, faults, cards, longest=inf):
    """Arrivals and faults, in order. No fault is given more than `longest` seconds."""
    rng = random.Random(seed)
    steps = []
    kinds = _dealt(rng, KINDS | GANGS)
    while len(steps) < pods:
        kind = next(kinds)
        name = f"p{len(steps)}-{kind}"
        manifests = GANGS[kind](name, rng) if kind in GANGS else [KINDS[kind](name, rng)]
        # A gang that had lost a member before its start would wait for ever.
        impatient = rng.random() < 0.08 and kind not in GANGS
        going = rng.uniform(0, 4), impatient, rng.random() < 0.25
        if len(steps) + len(manifests) <= pods:
            steps += enumerate((Arrival(each, *going) for each in manifests), len(steps))
    common = [fault for fault in FAULTS if fault not in _RARE]
    early = _dealt(rng, FAULTS, common)
    late = (fault for fault in _dealt(rng, FAULTS, common) if fault not in _KILLS_OF_DAEMONS)
    count = max(round(faults * (1 - SPARED)), min(faults, len(FAULTS)))
    edge = pods * (1 - SPARED) if faults > count else pods
    others = [card for card in range(cards) if card != BUSY_CARD]
    spans = (0, edge - 1), (edge, pods - 1)
    for deck, total, span in zip((early, late), (count, faults - count), spans, strict=True):
        place = None
        for verb, target in islice(deck, total):
            if place is None or rng.random() < 1 / _VOLLEY:
                place = rng.uniform(*span)
            place = min(place + rng.uniform(0, _VOLLEY_GAP_PODS), span[1])
            seconds = min(rng.uniform(*FAULTS[verb, target]), longest)
            fault = Fault(verb, target, seconds, rng.choice(others), rng.getrandbits(32))
            steps.append((place, fault))
    return [step for _, step in sorted(steps, key=lambda placed: placed[0])]


def _dealt(rng, *decks):
    """Each deck in turn, shuffled, so that even a short run has one of each kind."""
    for deck in cycle(decks):
        yield from rng.sample(list(deck), len(deck))
