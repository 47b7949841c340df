"""What a background share costs its neighbour, and gets of its idle time, on a simulated card.

It needs no cluster or root, and takes two minutes on a machine that does nothing else.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from targets import Targets

from gpuallot.limiter.layout import Settings
from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.bare import (
    CUDA_TRY,
    kernel_rates,
    request_milliseconds,
    simulated_driver,
    start_try,
    together,
    with_share,
)

CARD = Card("GPU-00000000-0000-0000-0000-000000000000", "simulated", 16384)
# Of a second each, with idle spells as long.
BURSTS = 3
# Requests, and the milliseconds of work in each and of idleness before it.
REQUESTS, REQUEST_MS, PAUSE_MS = 120, 4, 35
LAUNCH_ROUNDS, LAUNCHES = 15, 500_000


class Load(NamedTuple):
    microseconds: int
    awaited: bool

    def __str__(self):
        return f"{self.microseconds} us {'awaited' if self.awaited else 'queued'}"

    def busy(self, seconds):
        return f"busy 0 {seconds} {self.microseconds * 1000} {self.awaited:d}"

    def serve(self, times, pause_ms, work_ms):
        kernels = work_ms * 1000 // self.microseconds
        return f"serve {times} {pause_ms} {kernels} {self.microseconds * 1000} {self.awaited:d}"

    def part_of_card(self, output):
        return kernel_rates(output)[0] * self.microseconds / 1e6


class Foreground(NamedTuple):
    load: Load
    # With any, it may rise to the whole card.
    compute: int

    def __str__(self):
        return f"{self.load}, {f'reserving {self.compute}' if self.compute else 'memory alone'}"


RESERVING = Foreground(Load(2000, awaited=False), compute=50)
MEMORY_ALONE = Foreground(Load(50, awaited=True), compute=0)
PAIRS = [
    (RESERVING, Load(2000, awaited=False)),
    (MEMORY_ALONE, Load(2000, awaited=True)),
    (MEMORY_ALONE, Load(50, awaited=False)),
    (RESERVING, Load(50, awaited=True)),
    (MEMORY_ALONE, Load(50_000, awaited=False)),
    (RESERVING, Load(50_000, awaited=True)),
]


def p99(output):
    return statistics.quantiles(request_milliseconds(output), n=100, method="inclusive")[-1]


def busy_seconds(output):
    return sum(request_milliseconds(output)) / 1000


def bursts_of(load):
    return load.serve(BURSTS, 1000, 1000)


def requests_of(load):
    return load.serve(REQUESTS, PAUSE_MS, REQUEST_MS)


def useful_percent(bursts, load, output):
    """The part of the time that the card spent in the kernels of the bursts, or of `load`."""
    return 100 * (BURSTS / (BURSTS + busy_seconds(bursts)) + load.part_of_card(output))


def pairs(share, targets):
    @cache
    def alone(front):
        steps = bursts_of(front.load), requests_of(front.load)
        return [together((share(front.compute, burst=100), each))[0] for each in steps]

    for front, load in PAIRS:
        print(f"foreground {front}; background {load}")
        bursts_alone, requests_alone = alone(front)
        own, behind = share(front.compute, burst=100), share(background=True)
        # It outlasts the bursts, so the rest of its time is all idle spells.
        seconds = 1.05 * (BURSTS + busy_seconds(bursts_alone))
        bursts, filler = together((own, bursts_of(front.load)), (behind, load.busy(seconds)))
        kept = 100 * busy_seconds(bursts_alone) / busy_seconds(bursts)
        targets.check("  foreground's throughput, % of alone", kept, least=95)
        idle_seconds = seconds - busy_seconds(bursts_alone)
        got = 100 * load.part_of_card(filler) * seconds / idle_seconds
        targets.check("  background's part of the idle spells, %", got, least=80)

        seconds = REQUESTS * PAUSE_MS / 1000 + busy_seconds(requests_alone) + 0.5
        # It is busy already. A neighbour takes up to 250 ms to notice the card's first one.
        with start_try(behind, f"info {load.busy(seconds)}") as busy:
            busy.stdout.readline()
            (requests,) = together((own, requests_of(front.load)))
            busy.communicate()
        batch_ms = max(Settings().background_batch_ns / 1e6, load.microseconds / 1000)
        name = f"  ms added to a p99 of {p99(requests_alone):.2f}"
        targets.check(name, p99(requests) - p99(requests_alone), most=batch_ms)


def halves(share):
    front, load = PAIRS[0]
    for name, own, other, seconds in (
        ("a background share", share(front.compute, burst=100), share(background=True), 2),
        ("static halves", share(50), share(50), 3),
    ):
        bursts, filler = together(
            (own, bursts_of(front.load)), (other, load.busy(seconds * BURSTS))
        )
        print(
            f"with {name}: {useful_percent(bursts, load, filler):.1f}% of the card is useful, "
            f"and a second's work takes the foreground {busy_seconds(bursts) / BURSTS:.2f} s"
        )


def launch_nanoseconds(env):
    command = [CUDA_TRY, "time-launches", str(LAUNCHES)]
    return float(subprocess.check_output(command, env=env, text=True).split()[0])


def launches(bare, share, targets):
    """By each one's best round, since a single one may run at half speed."""
    kinds = {
        "background": share(background=True),
        "capped foreground": share(50),
        "memory-only foreground": share(),
    }
    with start_try(share(background=True), "info wait") as neighbour:
        neighbour.stdout.readline()
        rounds = [
            [launch_nanoseconds(env) for env in (bare, *kinds.values())]
            for _ in range(LAUNCH_ROUNDS)
        ]
    own, *limited = map(min, zip(*rounds, strict=True))
    for name, best in zip(kinds, limited, strict=True):
        targets.check(f"ns added to a launch of a {name} share", best - own, most=30)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", action="append", choices=["pairs", "halves", "launches"])
    only, targets = parser.parse_args().only, Targets()
    with (
        tempfile.TemporaryDirectory() as folder,
        simulated_driver(GPUNodeSpec((CARD,)), Path(folder)) as bare,
    ):

        def share(compute=0, *, burst=0, background=False):
            granted = [GrantedCard(CARD.uuid, 4096, compute, background=background)]
            return with_share(bare, Path(folder, "state"), granted, burst)

        parts = {
            "pairs": lambda: pairs(share, targets),
            "halves": lambda: halves(share),
            "launches": lambda: launches(bare, share, targets),
        }
        for name in only or parts:
            parts[name]()
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
