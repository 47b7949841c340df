"""All that a seed decides: which pods come, how they go, and which faults strike between them."""

import random
from itertools import cycle, islice
from typing import NamedTuple

from faults.workload import BUSY_CARD, KINDS, UNSCHEDULED_KINDS

DAEMONS = ("agent", "control")
FAULTS = (
    *(("kill", part) for part in (*DAEMONS, "gpuallot-scheduler", "kubelet", "containerd")),
    ("kill", "apiserver"),
    *(("cut", part) for part in DAEMONS),
    ("fill", "disk"),
    ("truncate", "files"),
    ("fail", "card"),
)
# The daemons are not killed in this last part of a run, so that a leak has time to show.
SPARED = 0.4

# Faults come in volleys, of this many on average, so that one strikes during another's recovery.
_VOLLEY = 4
_VOLLEY_GAP_PODS = 6
_KILLS_OF_DAEMONS = [("kill", part) for part in DAEMONS]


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


def make_schedule(seed, pods, faults, cards, tickets):
    """Arrivals and faults, in order."""
    rng = random.Random(seed)
    kinds = KINDS | ({} if tickets == "dra" else UNSCHEDULED_KINDS)
    steps = []
    for number, kind in enumerate(islice(_dealt(rng, kinds), pods)):
        manifest = kinds[kind](f"p{number}-{kind}", rng)
        going = rng.uniform(0, 4), rng.random() < 0.08, rng.random() < 0.25
        steps.append((number, Arrival(manifest, *going)))
    # Faults of ours come twice as often as kills of Kubernetes' parts, which are slow to recover.
    ours = [(verb, target) for verb, target in FAULTS if verb != "kill" or target in DAEMONS]
    early = _dealt(rng, FAULTS, ours)
    late = (fault for fault in _dealt(rng, FAULTS, ours) if fault not in _KILLS_OF_DAEMONS)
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
            seconds = rng.uniform(0, 2) if verb == "kill" else rng.uniform(2, 6)
            fault = Fault(verb, target, seconds, rng.choice(others), rng.getrandbits(32))
            steps.append((place, fault))
    return [step for _, step in sorted(steps, key=lambda placed: placed[0])]


def _dealt(rng, *decks):
    """Each deck in turn, shuffled, so that even a short run has one of each kind."""
    for deck in cycle(decks):
        yield from rng.sample(list(deck), len(deck))
