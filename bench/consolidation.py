"""Waits of whole-node pods against pods moved, on Alibaba's trace with its departures.

    python bench/consolidation.py FOLDER [--nodes N ...] [--plot docs/consolidation.svg]

FOLDER holds `openb_node_list_gpu_node.csv` and `openb_pod_list_default.csv`. The trace's pods hold
66 cards at their peak, so the clusters are a few of its largest nodes, which hold any of its pods.
The baseline is gpuallot as it is when no pod has opted in: `fit`, and room kept after four hours.
Then it times the planner on 1,000 nodes.
"""

import argparse
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from math import inf, log10
from pathlib import Path
from typing import NamedTuple

import msgspec
from targets import Targets

from gpuallot.model import names
from gpuallot.model.cards import Card, GPUNode, GPUNodeSpec
from gpuallot.model.config import Config, ControlConfig
from gpuallot.model.demand import Policy
from gpuallot.model.moves import MOST_MOVES
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod, PodStatus
from gpuallot.replay.departures.figures import figures_of
from gpuallot.replay.departures.simulation import Settings, replay
from gpuallot.replay.departures.trace import read_pods
from gpuallot.replay.plot import COLOURS, picture
from gpuallot.replay.traces import read_machines
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.consolidation.for_cards import free_cards
from gpuallot.scheduling.consolidation.for_jobs import make_room
from gpuallot.scheduling.consolidation.for_nodes import empty_a_node
from gpuallot.scheduling.consolidation.moves import Scope
from gpuallot.scheduling.consolidation.rules import Rules
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.planning.trial import settled
from gpuallot.scheduling.preemption import Preemption

MODEL = "G3"
# The size at which the variants run too.
MIDDLE = 7
BASELINE, DEFAULT = "no pod opts in", "all opt in"
SHARES = {BASELINE: 0, "50% opt in": 50, "80% opt in": 80, DEFAULT: 100}
VARIANTS = {
    "all opt in, a move loses all work": Settings(move_seconds=None),
    "no pod opts in, room kept at once": Settings(
        Config(control=ControlConfig(hold_after_seconds=0)), opted_in_percent=0
    ),
}


class Run(NamedTuple):
    folder: Path
    nodes: int
    name: str
    settings: Settings


def play(run):
    machines = read_machines(run.folder / "openb_node_list_gpu_node.csv")
    largest = [machine for machine in machines if machine.spec.cards[0].model == MODEL]
    trace = read_pods(run.folder / "openb_pod_list_default.csv", largest[: run.nodes])
    began = time.process_time()
    figures = figures_of(run.name, trace, replay(trace, run.settings))
    print(
        f"{run.nodes} nodes, {run.name}: {figures.whole_node_pods} whole-node pods wait "
        f"{figures.whole_node_wait_minutes:.1f} min, others {figures.other_wait_minutes:.2f}; "
        f"{figures.moves} moves of {figures.moved_percent:.2f}% of pods, "
        f"work lost {figures.lost_percent:.3f}%, in {time.process_time() - began:.0f} s",
        flush=True,
    )
    return figures


def plot(curves):
    """One line for each size of cluster. Waits span decades, so their axis is logarithmic."""
    left, top, width, height = 64, 20, 480, 300
    most = (int(4 * max(run.moved_percent for runs in curves.values() for run in runs)) + 1) / 4

    def at(moved, minutes):
        y = top + height * (4 - log10(min(max(minutes, 0.1), 10**4))) / 5
        return round(left + width * moved / most, 1), round(y, 1)

    parts = []
    for minutes in (0.1, 1, 10, 100, 1000, 10000):
        _, y = at(0, minutes)
        parts.append(f'<path stroke="#ddd" d="M{left} {y}h{width}"/>')
        parts.append(f'<text x="{left - 6}" y="{y + 4}" text-anchor="end">{minutes:,}</text>')
    for moved in (most * step / 5 for step in range(6)):
        x, y = at(moved, 0.1)
        parts.append(f'<path stroke="#ddd" d="M{x} {top}v{height}"/>')
        parts.append(f'<text x="{x}" y="{y + 16}" text-anchor="middle">{moved:g}</text>')
    for index, (nodes, runs) in enumerate(curves.items()):
        colour = COLOURS[index % len(COLOURS)]
        points = [at(run.moved_percent, run.whole_node_wait_minutes) for run in runs]
        stroke = f'fill="none" stroke="{colour}" stroke-width="2"'
        parts.append(f'<polyline {stroke} points="{" ".join(f"{x},{y}" for x, y in points)}"/>')
        parts += (f'<circle fill="{colour}" cx="{x}" cy="{y}" r="4"/>' for x, y in points)
        x, y = left + width + 16, 30 + 20 * index
        parts.append(f'<path {stroke} d="M{x} {y}h24"/>')
        parts.append(f'<text x="{x + 30}" y="{y + 4}">{nodes} nodes of 8 cards</text>')
    x, y = left + width + 16, 44 + 20 * len(curves)
    parts.append(f'<text x="{x}" y="{y}">Along a line, more pods opt in:</text>')
    parts.append(f'<text x="{x}" y="{y + 16}">none at its start, all at its end.</text>')
    label = '<text text-anchor="middle" transform="translate({} {}) rotate({})">{}</text>'
    parts.append(label.format(left + width / 2, top + height + 36, 0, "Pods moved, %"))
    parts.append(label.format(14, top + height / 2, -90, "Mean wait of whole-node pods, minutes"))
    return picture(parts, width=left + width + 220, height=top + height + 46)


def pod_of(name, limits):
    owner = {"kind": "ReplicaSet", "uid": f"of-{name}", "controller": True}
    metadata = {"name": name, "uid": name, "ownerReferences": [owner]}
    main = {"name": "main", "resources": {"limits": limits}}
    body = {
        "metadata": metadata | {"annotations": {names.MOVABLE: "true", names.POLICY: "spread"}},
        "spec": {"schedulerName": names.SCHEDULER, "containers": [main]},
    }
    return msgspec.convert(body, Pod)


def scattered(nodes):
    """Two shares on each card, all of which may move."""
    cache, chance = Cache(Policy.FIT), random.Random(1)
    for node in (f"n{number}" for number in range(nodes)):
        cards = tuple(Card(f"GPU-{node}-{index}", "H100", 80000) for index in range(8))
        cache.on_gpu_node(None, GPUNode(GPUNodeSpec(cards), metadata=Metadata(node)))
        cache.on_agent(node, alive=True)
        for number in range(16):
            info = cache.read(
                pod_of(f"{node}-{number}", {names.MEMORY: f"{chance.randint(4, 36)}Gi"})
            )
            spec = msgspec.structs.replace(info.pod.spec, node_name=node)
            pod = msgspec.structs.replace(info.pod, spec=spec, status=PodStatus("Running"))
            info = settled(info, node, cache.fit(info.pod, info.demand, node))
            cache.add(msgspec.structs.replace(info, pod=pod))
    return cache


def time_planner(nodes):
    """Control serves the scheduler between steps, so the longest is what a Binding may wait."""
    cache = scattered(nodes)
    preemption = Preemption(cache, Jobs(cache))
    planner = Planner(cache, preemption)
    rules = Rules(cache=cache, disruptions=preemption, on_demand=False, bound_by=inf)
    scope = Scope(cache=cache, planner=planner, rules=rules, most_moves=MOST_MOVES)
    job = Job.of_one(cache.read(pod_of("whole", {names.CARDS: 8})))
    # The line has built these arrays in any control where a large pod waits.
    planner.never_fits(job)
    cache.placer().prices()
    searches = {
        "room for a whole-node pod": make_room(scope, job),
        "an empty node": empty_a_node(scope, staying=()),
        "defrag": free_cards(scope),
    }
    for name, steps in searches.items():
        times = [time.process_time()]
        times += (time.process_time() for _ in steps)
        times.append(time.process_time())
        longest = max(after - before for before, after in pairwise(times))
        print(
            f"{nodes} nodes, {16 * nodes} shares, {name}: {times[-1] - times[0]:.2f} s, "
            f"longest step {1000 * longest:.0f} ms",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nodes", type=int, nargs="*", default=[6, MIDDLE, 8])
    parser.add_argument("--planner-nodes", type=int, default=1000)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    runs = []
    for nodes in arguments.nodes:
        shares = SHARES if nodes == MIDDLE else {BASELINE: 0, DEFAULT: 100}
        each = {name: Settings(opted_in_percent=percent) for name, percent in shares.items()}
        each |= VARIANTS if nodes == MIDDLE else {}
        runs += (Run(arguments.folder, nodes, *named) for named in each.items())
    with ProcessPoolExecutor() as pool:
        played = dict(zip((run[1:3] for run in runs), pool.map(play, runs), strict=True))
    targets = Targets()
    for nodes in arguments.nodes:
        before, after = played[nodes, BASELINE], played[nodes, DEFAULT]
        ratio = after.whole_node_wait_minutes / (before.whole_node_wait_minutes or inf)
        targets.check(f"{nodes} nodes, whole-node wait, % of baseline", 100 * ratio, most=50)
        targets.check(f"{nodes} nodes, pods moved, %", after.moved_percent, most=5)
    if arguments.plot:
        curves = {
            nodes: [played[nodes, name] for name in SHARES if (nodes, name) in played]
            for nodes in arguments.nodes
        }
        arguments.plot.write_text(plot(curves))
    time_planner(arguments.planner_nodes)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
