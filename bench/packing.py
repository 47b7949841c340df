"""How much of Alibaba's cluster `fit` allocates, beside FGD and best fit in the same run.

    python bench/packing.py FOLDER [--seeds N] [--jobs N]

FOLDER holds the trace's node list and any of its pod lists. With `fgd_published_allocation.csv`
there too, the baselines are compared with their published figures.
"""

import argparse
import csv
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import fmean, stdev

from targets import Targets

from gpuallot.replay.experiment import replay
from gpuallot.replay.traces import read_trace

PREFIX = "openb_pod_list_"
FIRST_SEED = 42
PUBLISHED = {"fgd": "FGD", "best-fit": "BestFit"}


@cache
def scenario(folder, trace):
    return read_trace(folder / "openb_node_list_gpu_node.csv", folder / f"{PREFIX}{trace}.csv")


def one(folder, trace, policy, routed, seed):
    began = time.perf_counter()
    result = replay(scenario(folder, trace), policy, seed, routed=routed)
    return result.allocated(100), result.allocated(), time.perf_counter() - began


def published(folder):
    if not (file := folder / "fgd_published_allocation.csv").exists():
        return {}
    rows = csv.DictReader(file.read_text().splitlines())
    return {
        (r["trace"], r["policy"]): (float(r["at100_mean"]), float(r["at130_mean"])) for r in rows
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=None)
    options = parser.parse_args()
    folder, seeds = options.folder, range(FIRST_SEED, FIRST_SEED + options.seeds)
    found = {file.stem.removeprefix(PREFIX) for file in folder.glob(f"{PREFIX}*.csv")}
    if "default" not in found:
        sys.exit(f"{folder} has no {PREFIX}default.csv")
    pool, known, errors, gains = ProcessPoolExecutor(options.jobs), published(folder), [], []

    def mean(trace, policy, routed=True):
        runs = [pool.submit(one, folder, trace, policy, routed, seed) for seed in seeds]
        at_100, at_130, seconds = zip(*(run.result() for run in runs), strict=True)
        spread = stdev(at_130) if len(seeds) > 1 else 0
        figures = fmean(at_100), fmean(at_130)
        theirs = known.get((trace, PUBLISHED.get(policy))) if routed else None
        print(
            f"{trace:12}{policy:9}{'routed' if routed else 'stock':7}{figures[0]:7.2f}"
            f"{figures[1]:7.2f} ±{spread:.2f}{max(seconds):6.1f} s",
            "  published {:.2f} {:.2f}".format(*theirs) if theirs else "",
            flush=True,
        )
        if theirs:
            errors.extend((abs(a - b), policy, trace) for a, b in zip(figures, theirs, strict=True))
        return *figures, max(seconds)

    for trace in ("default", *sorted(found - {"default"})):
        ours, fgd, _ = (mean(trace, policy) for policy in ("fit", *PUBLISHED))
        gains.append((ours[0] - fgd[0], ours[1] - fgd[1]))
        if trace == "default":
            mean(trace, "fgd", routed=False)
            default, unrouted = ours, mean(trace, "fit", routed=False)
    targets = Targets()
    targets.check("allocated, default trace, %", default[1], least=96.0)
    targets.check("the same, plain pods by stock", unrouted[1], least=94.5)
    targets.check("one replay, s", default[2], most=20)
    targets.check("least gain on FGD, points", min(map(min, gains)), least=-0.1)
    targets.check("mean gain on FGD at 130%, points", fmean(g for _, g in gains), least=0.6)
    if errors:
        on_default = max(points for points, _, trace in errors if trace == "default")
        targets.check("baselines from their published figures, points", on_default, most=0.2)
        beyond = sum(points > 0.2 for points, _, _ in errors)
        print(f"on all traces {beyond} of {len(errors)} figures are further than that; ", end="")
        print("the furthest {:.2f} ({}, {})".format(*max(errors)))
    sys.exit(targets.missed)


if __name__ == "__main__":
    main()
