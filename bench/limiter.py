"""What the limiter costs a call, and how exactly it holds compute caps. Needs no cluster or root.

The peer is any library that can be preloaded, with the variables that give it a 4096 MiB limit
and a 50% cap:

    python bench/limiter.py --peer libvgpu.so --peer-env CUDA_DEVICE_MEMORY_LIMIT=4096m ...
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import chain, product
from pathlib import Path

from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.bare import (
    CUDA_TRY,
    race,
    simulated_driver,
    start_try,
    with_share,
)
from gpuallot.selftest.processes import started
from gpuallot.selftest.rig import open_rig

# First, since this file has the name of that folder.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from limiter.collective import useful_percent

# Runs, and calls in each. A real driver takes a second to start, and microseconds a call.
SIMULATED_RUNS, REAL_RUNS = (15, 500_000), (7, 20_000)
SECONDS = 10
SIMULATED = [Card(f"GPU-00000000-0000-0000-0000-{n:012}", "simulated", 16384) for n in range(2)]
CALLS = {
    "launch": "time-launches {}",
    # One live block keeps a real driver from mapping a page for each pair.
    "pair": "time-pairs plain {} 1",
    "pair, 10,000 live": "time-pairs plain {} 10000",
    "stream-ordered pair": "time-pairs ordered {} 0",
}
# For the containers capped 30 and 70: microseconds a kernel, and launches between waits (0: none).
BUSY = [((a, 0), (b, 0)) for a, b in [(50, 50), (2000, 2000), (50_000, 50_000)]]
BUSY += [((50, 0), (50_000, 0)), ((50_000, 0), (50, 0))]
WAITING = [((a, 1), (b, 1)) for a, b in [(50, 50), (2000, 2000), (50_000, 50_000)]]
WAITING += [((50, 1), (50_000, 1)), ((50_000, 1), (50, 1))]
# The same, for a share that reserved 80 and for its two neighbours that reserved nothing.
RESERVED = [((a, 0), (b, 0)) for a, b in [(2000, 2000), (50, 50_000), (50_000, 50)]]
RESERVED += [((a, 1), (b, 1)) for a, b in [(2000, 2000), (50, 50_000), (50_000, 50)]]
# Kernels between two meetings of a collective's ranks, and microseconds a kernel.
COLLECTIVES = [(20, 100), (3, 1000), (3, 20_000)]
STEADY = Path(__file__).parents[1] / "tests/gpu/steady.py"
SEEDED = {"PYTHONHASHSEED": "0"}
# Pairs of PyTorch's processes, and by load the turns that each pair takes.
PAIRS, TURNS = 4, {"small": 40, "large": 8}


def output(env, *command):
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{command[0]} failed with {env.get('LD_PRELOAD')}:\n{result.stderr}")
    return result.stdout


def added_nanoseconds(bare, limited, rounds, times):
    """Each one's best time over the rounds, less the bare driver's; and the bare driver's.

    Not medians: a virtual processor runs at about half speed while its twin is busy, which moves a
    single run by more than the limiter costs.
    """
    costs = defaultdict(list)
    for _, (call, step) in product(range(rounds), CALLS.items()):
        for name, env in ({"bare": bare} | limited).items():
            words = step.format(times // 20 if name == "peer" else times).split()
            costs[call, name].append(float(output(env, CUDA_TRY, *words).split()[-2]))
    own = {call: min(costs[call, "bare"]) for call in CALLS}
    return {(call, name): min(ns) - own[call] for (call, name), ns in costs.items()}, own


def report(label, value, target, met):
    print(f"{label:56}{value:>16}  target {target:<22}{'met' if met else 'MISSED'}", flush=True)
    return met


def call_costs(bare, share, peer, runs):
    limited = {"ours": share(50)} | ({"peer": bare | peer} if peer else {})
    for name, env in limited.items():
        if "out of memory" not in output(env, CUDA_TRY, "take", "plain", "5000"):
            sys.exit(f"{name} doesn't hold a process to 4096 MiB, so its cost would mean nothing")
    added, own = added_nanoseconds(bare, limited, *runs)
    for call in CALLS:
        figures = (f"{name} {added[call, name]:9.1f}" for name in limited)
        print(f"ns added to a {call:22}", *figures, f"  on the driver's {own[call]:.0f}")
    # A figure below zero is the driver's own noise, and meets nothing.
    for call, most, part in (("launch", 30, 2), ("pair", 150, 4)):
        ours, theirs = added[call, "ours"], added.get((call, "peer"), 0)
        value = f"{ours:.0f} ns" + (f", {ours / theirs:.2f}x" if theirs else "")
        yield report(
            call, value, f"{most} ns or 1/{part} of peer", 0 < ours <= max(most, theirs / part)
        )
    growth = added["pair, 10,000 live", "ours"] / added["pair", "ours"]
    yield report(
        "pair with 10,000 live blocks / with none", f"{growth:.2f}", "1.5", 0 < growth <= 1.5
    )


def kernels_of(bare):
    """By microseconds: a kernel's steps, and its rate on the idle card, which is 100%."""
    # Kernels of a million steps in a second are also steps in a microsecond.
    steps_a_microsecond = race((bare, f"0 1 {10**6} 10"))[0][0]
    work = {length: round(length * steps_a_microsecond) for length in (50, 2000, 50_000)}
    spells = (f"0 0.5 {steps} {max(1, 10**7 // steps)}" for steps in work.values())
    (rates,) = race((bare, " busy ".join(spells)))
    return dict(zip(work, zip(work.values(), rates, strict=True), strict=True))


def measured(kernels, loads):
    return zip(*(kernels[length] for length, _ in loads), strict=True)


def unlimited(bare, kernels, loads):
    """The percent that they get together. A real card loses time in switching between them."""
    work, alone = measured(kernels, loads)
    entrants = (
        (bare, f"0 1 {steps} {sync or 200_000 // length}")
        for steps, (length, sync) in zip(work, loads, strict=True)
    )
    return sum(100 * rate / full for (rate,), full in zip(race(*entrants), alone, strict=True))


def described(loads):
    return f"{loads[0][0]} and {loads[1][0]} us" + (", each awaited" if loads[0][1] else "")


def caps(bare, share, real):
    kernels = kernels_of(bare)
    for loads in BUSY + WAITING:
        work, alone = measured(kernels, loads)
        entrants = (
            (share(cap), f"0 {SECONDS} {steps} {sync}")
            for cap, steps, (_, sync) in zip((30, 70), work, loads, strict=True)
        )
        used = [100 * rate[0] / full for rate, full in zip(race(*entrants), alone, strict=True)]
        label = f"caps 30 and 70, {described(loads)}"
        if real:
            print(f"with no limiter they get {unlimited(bare, kernels, loads):.1f} in all")
        met = abs(used[0] - 30) <= 3 and abs(used[1] - 70) <= 3
        yield report(label, f"{used[0]:.1f}, {used[1]:.1f}", "within 3 points", met)


def reservations(bare, share):
    kernels = kernels_of(bare)
    for loads in RESERVED:
        (own, theirs), alone = measured(kernels, loads)
        # They have had the card to themselves for a while, and have queued all that they can.
        steps = f"info busy 0 {2 * SECONDS} {theirs} {loads[1][1]}"
        with start_try(share(0), steps) as first, start_try(share(0), steps) as second:
            time.sleep(2)
            used = 100 * race((share(80), f"0 {SECONDS} {own} {loads[0][1]}"))[0][0] / alone[0]
            first.kill()
            second.kill()
        label = f"80 beside two with none, {described(loads)}"
        yield report(label, f"{used:.1f}", "within 3 points", abs(used - 80) <= 3)
    (steps,), (alone,) = measured(kernels, [(2000, 0)])
    with start_try(share(80), "info wait") as idle:
        idle.stdout.readline()
        rates = race(*((share(0), f"0 {SECONDS} {steps} 0") for _ in range(2)))
    used = 100 * sum(rate for (rate,) in rates) / alone
    used *= 100 / min(100, unlimited(bare, kernels, [(2000, 0)] * 2))
    yield report(
        "those two while it is idle, against two with no limiter", f"{used:.1f}", "97", used >= 97
    )


def collectives(share):
    for kernels, length in COLLECTIVES:
        steps = SECONDS * 300_000 // ((kernels + 1) * length)
        used = useful_percent(share(30, SIMULATED), ["0", "1"], steps, kernels, length * 1000)
        label = f"two ranks capped at 30, steps of {kernels + 1} x {length} us"
        yield report(label, f"{used:.1f}", "within 3 points", abs(used - 30) <= 3)


def pytorch(bare, share, python):
    """Processes, processors and seconds all differ by more than the target.

    So several take short turns on one processor, which the limiter's thread has to share too.
    """
    command = [python, STEADY, str(max(os.sched_getaffinity(0)))]

    def rate(program, load):
        program.go_on(f"{load} 0.06")
        return float(program.line())

    def ratio(pair, load, turn):
        rates = {each: rate(each, load) for each in (reversed(pair) if turn % 2 else pair)}
        return rates[pair[0]] / rates[pair[1]]

    with ExitStack() as stack:
        pairs = [
            [stack.enter_context(started(command, env | SEEDED)) for env in (bare, share(0))]
            for _ in range(PAIRS)
        ]
        for program in chain(*pairs):
            program.line()
        for load, turns in TURNS.items():
            ratios = [ratio(pair, load, turn) for turn in range(turns) for pair in pairs]
            low, slowdown, high = (100 * (each - 1) for each in statistics.quantiles(ratios))
            label = f"PyTorch slowdown, {load} batches (quartiles {low:.1f}, {high:.1f})"
            yield report(label, f"{slowdown:.1f}%", "1%", slowdown <= 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", type=Path, help="a library to preload, for comparison")
    parser.add_argument("--peer-env", action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--real", action="store_true", help="use this machine's first idle GPU")
    parser.add_argument("--python", default=sys.executable, help="with --real: one that has torch")
    parser.add_argument(
        "--only", action="append", choices=["calls", "caps", "reserved", "ranks", "pytorch"]
    )
    options = parser.parse_args()
    peer = options.peer and {"LD_PRELOAD": str(options.peer.resolve())} | dict(
        setting.split("=", 1) for setting in options.peer_env
    )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.real:
            rig = stack.enter_context(open_rig())
            card, bare = rig.card, rig.bare
        else:
            card = SIMULATED[0]
            bare = stack.enter_context(simulated_driver(GPUNodeSpec(tuple(SIMULATED)), folder))

        def share(compute, cards=(card,)):
            granted = [GrantedCard(each.uuid, 4096, compute) for each in cards]
            return with_share(bare, folder / "state", granted)

        parts = {
            "calls": call_costs(bare, share, peer, REAL_RUNS if options.real else SIMULATED_RUNS),
            "caps": caps(bare, share, options.real),
            "reserved": reservations(bare, share),
            "ranks": () if options.real else collectives(share),
            "pytorch": pytorch(bare, share, options.python) if options.real else (),
        }
        met = [ok for key in options.only or parts for ok in parts[key]]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
