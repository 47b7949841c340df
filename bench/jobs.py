"""Waits, allocation and lost work on Microsoft's Philly trace, beside FIFO in the same run.

    python bench/jobs.py FOLDER [--nodes N ...] [--holds SECONDS ...]

FOLDER holds `philly.csv` and `philly_vc.csv`. The targets are for 80 nodes, which is the only size
that the policy was tuned on. `--holds` tries other values of `control.holdAfterSeconds` there.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

from targets import Targets

from gpuallot.model.config import ControlConfig
from gpuallot.replay.jobs.figures import figures_of
from gpuallot.replay.jobs.simulation import Settings, baseline, replay
from gpuallot.replay.jobs.trace import read_jobs

TUNED_NODES = 80


def measure(name, trace, play):
    began = time.process_time()
    figures = figures_of(name, trace, play(trace))
    print(
        f"{trace.cards} cards, {name}: "
        f"wait {figures.wait.mean_hours:.2f} h (p99 {figures.wait.p99_hours:.1f}), "
        f"large {figures.large_wait.mean_hours:.1f} h (p99 {figures.large_wait.p99_hours:.1f}), "
        f"in quota p99 {figures.in_quota_wait.p99_hours:.2f} h, "
        f"allocated {figures.allocated_percent:.1f}%, {figures.evictions} evictions, "
        f"lost {figures.lost_percent:.2f}%, in {time.process_time() - began:.0f} s",
        flush=True,
    )
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nodes", type=int, nargs="+", default=[TUNED_NODES, 72, 96])
    parser.add_argument("--holds", type=int, nargs="+", default=[])
    arguments = parser.parse_args()
    jobs, teams = arguments.folder / "philly.csv", arguments.folder / "philly_vc.csv"
    targets = Targets()
    for nodes in arguments.nodes:
        trace = read_jobs(jobs=jobs, teams=teams, nodes=nodes, min_run_seconds=600)
        measure("strict FIFO", trace, partial(baseline, strict=True))
        measure("best-effort FIFO", trace, partial(baseline, strict=False))
        ours = measure("gpuallot", trace, partial(replay, settings=Settings()))
        if nodes != TUNED_NODES:
            continue
        targets.check("mean wait, h", ours.wait.mean_hours, most=1.6)
        targets.check("mean wait of large jobs, h", ours.large_wait.mean_hours, most=12)
        targets.check("wait within quota, p99, min", 60 * ours.in_quota_wait.p99_hours, most=5)
        targets.check("allocated in the busy weeks, %", ours.allocated_percent, least=93)
        targets.check("work lost, %", ours.lost_percent, most=0.1)
        others = {
            "checkpoints not reported": Settings(report_checkpoints=False),
            "no checkpoints": Settings(checkpoint_seconds=0),
        }
        for hold in arguments.holds:
            others[f"hold after {hold} s"] = Settings(ControlConfig(hold_after_seconds=hold))
        for name, settings in others.items():
            measure(name, trace, partial(replay, settings=settings))
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
