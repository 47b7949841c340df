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
    pool, known, checks, gains = ProcessPoolExecutor(options.jobs), published(folder), [], []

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
            errors.extend(
                (abs(a - b), f"{policy}, {trace}") for a, b in zip(figures, theirs, strict=True)
            )
        return *figures, max(seconds)

    errors = []
    for trace in ("default", *sorted(found - {"default"})):
        ours, fgd, _ = (mean(trace, policy) for policy in ("fit", *PUBLISHED))
        gains.append((ours[0] - fgd[0], ours[1] - fgd[1]))
        if trace == "default":
            mean(trace, "fgd", routed=False)
            checks += [
                ("allocated, default trace, %", ours[1], 96.0, None),
                ("the same, plain pods by stock", mean(trace, "fit", routed=False)[1], 94.5, None),
                ("one replay, s", ours[2], None, 20),
            ]
    checks += [
        ("least gain on FGD, points", min(map(min, gains)), -0.1, None),
        ("mean gain on FGD at 130%, points", fmean(gain for _, gain in gains), 0.6, None),
    ]
    if errors:
        checks.append(
            (
                "furthest from published ({1}), points".format(*max(errors)),
                max(errors)[0],
                None,
                0.2,
            )
        )
    missed = False
    for name, figure, least, most in checks:
        met = figure <= most if least is None else figure >= least
        target = f"at most {most}" if least is None else f"at least {least}"
        print(f"{name}: {figure:.2f} ({target}){'' if met else ' MISSED'}")
        missed |= not met
    sys.exit(missed)


if __name__ == "__main__":
    main()
