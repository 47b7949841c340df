"""How fast gangs are bound through the real kube-scheduler, and what waiting ones cost others.

    gpuallot demo --tickets plugin -- python bench/gangs.py [PART...]

`small` times gangs of 8, from their last pod's creation to their last Binding. `large` does so for
one large gang, beside as many single pods. `waiting` compares bursts of single pods with and
without jobs that find no room.
"""

import argparse
import asyncio
import os
import signal
import statistics
import sys
import time

import binding
import hollow
from targets import Targets

PARTS = ("small", "large", "waiting")
WHOLE = {"nvidia.com/gpu": 1}
SMALL, SMALL_ROUNDS = 8, 10
# The waiting jobs have this many different demands.
SHAPES = 50
# So many jobs are deleted in one request, which must end within a minute.
AT_A_TIME = 500


async def admitted_member(session, limits, **spec):
    """As the webhook leaves one, so that no other needs to pass it."""
    pod = hollow.pod("any", limits, {"gpuallot.io/gang-size": "2"}, **spec)
    pod["metadata"]["labels"]["gpuallot.io/gang"] = "any"
    (made,) = await binding.admit(session, [pod])
    return made


def gang(member, name, size, app="bench"):
    metadata = member["metadata"]
    labels = metadata["labels"] | {"gpuallot.io/gang": name, "app": app}
    annotations = metadata["annotations"] | {"gpuallot.io/gang-size": str(size)}
    return [
        member | {"metadata": {"name": f"{name}-{n}", "labels": labels, "annotations": annotations}}
        for n in range(size)
    ]


async def create(session, pods):
    await hollow.create(session, ((hollow.PODS, pod) for pod in pods))


async def clear(session, single):
    """Delete the bound pods, and return once the scheduler and control have seen that."""
    await session.delete(hollow.PODS, params={"labelSelector": "app=bench"})
    async with binding.bindings(session) as bound:
        await create(session, [binding.renamed(single, "scout")])
        await bound(1)
    await session.delete(f"{hollow.PODS}/scout")


async def gang_seconds(session, pods):
    """From just before the last pod's creation until all are bound."""
    async with binding.bindings(session) as bound:
        await create(session, pods[:-1])
        spent, began = binding.processor_seconds(), time.monotonic()
        await create(session, pods[-1:])
        *_, ended = await bound(len(pods))
    return ended - began, binding.spent_since(spent, len(pods))


async def singles_seconds(session, pods):
    """From when the scheduler may first see the pods, which all exist, until all are bound."""
    scheduler = binding.pid_of("gpuallot-scheduler")
    async with binding.bindings(session) as bound:
        os.kill(scheduler, signal.SIGSTOP)
        await create(session, pods)
        spent, began = binding.processor_seconds(), time.monotonic()
        os.kill(scheduler, signal.SIGCONT)
        *_, ended = await bound(len(pods))
    return ended - began, binding.spent_since(spent, len(pods))


async def small(session, targets, *, single):
    """These pass the webhook, as a user's do."""
    member = hollow.pod("any", WHOLE, {})
    times = []
    for number in range(SMALL_ROUNDS):
        seconds, _ = await gang_seconds(session, gang(member, f"small{number}", SMALL))
        times.append(seconds)
        await clear(session, single)
    print(f"A gang of {SMALL}, median seconds: {statistics.median(times):.2f}")
    targets.check(f"  the longest of {SMALL_ROUNDS}, s", max(times), most=1)


async def large(session, targets, *, single, size, rounds):
    member = await admitted_member(session, WHOLE)
    singles = [binding.renamed(single, f"p{n}") for n in range(size)]
    found = {"single pods": [], "a gang": []}
    for number in range(rounds):
        turns = [
            ("single pods", singles_seconds, singles),
            ("a gang", gang_seconds, gang(member, f"large{number}", size)),
        ]
        # Each goes first in turn, so that a machine that drifts favours neither.
        for title, measure, pods in reversed(turns) if number % 2 else turns:
            seconds, milliseconds = await measure(session, pods)
            found[title].append(binding.Burst(size / seconds, milliseconds, seconds))
            await clear(session, single)
    print(f"{size} pods at once")
    for title, bursts in found.items():
        binding.print_bursts(title, bursts)
    alone, together = found.values()
    ratio = binding.mean_rate(together) / binding.mean_rate(alone)
    targets.check("  a gang / single pods", ratio, least=0.5)
    binding.print_spread([b.rate / a.rate for a, b in zip(alone, together, strict=True)])


async def waiting(session, targets, *, single, jobs, size, rounds):
    """The jobs are whole gangs of two, which no card holds. Bursts alone come before and after."""
    pods = [binding.renamed(single, f"p{n}") for n in range(size)]

    async def bursts():
        return [await binding.bind_burst(session, pods, binding.OURS) for _ in range(rounds)]

    sizes = (f"{hollow.CARD_MIB + 1 + number}Mi" for number in range(SHAPES))
    members = [await admitted_member(session, {"gpuallot.io/memory": mib}) for mib in sizes]
    alone = await bursts()
    gangs = (gang(members[n % SHAPES], f"w{n}", 2, app=f"w{n // AT_A_TIME}") for n in range(jobs))
    await create(session, (pod for each in gangs for pod in each))
    await clear(session, single)
    beside = await bursts()
    for part in range(jobs // AT_A_TIME + 1):
        await session.delete(hollow.PODS, params={"labelSelector": f"app=w{part}"})
    await clear(session, single)
    alone += await bursts()
    print(f"Single pods beside {jobs} waiting gangs of {SHAPES} shapes")
    binding.print_bursts("alone", alone)
    binding.print_bursts("beside them", beside)
    slower = 100 * (1 - binding.mean_rate(beside) / binding.mean_rate(alone))
    targets.check("  slower between Bindings, %", slower, most=10)
    without, with_them = (statistics.fmean(b.seconds for b in each) for each in (alone, beside))
    targets.check("  slower in all, %", 100 * (1 - without / with_them), most=10)


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--members", type=int, default=512, help="of the large gang, and a burst")
    parser.add_argument("--jobs", type=int, default=5000, help="that wait")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if not 10 <= arguments.members < arguments.nodes * hollow.CARDS or arguments.rounds < 1:
        parser.error("it takes a round, and from 10 members to fewer than the nodes have cards")
    return arguments


async def main(arguments):
    hollow.require_plugin_tickets()
    hollow.stop("agent", "kubelet", "containerd", "controllers", "scheduler")
    parts, targets = arguments.parts or PARTS, Targets()
    size, rounds = arguments.members, arguments.rounds
    async with hollow.api() as session:
        await session.delete("/api/v1/nodes/node1")
        await hollow.create(session, hollow.nodes(range(arguments.nodes)))
        await binding.pass_admitted_pods(session)
        (single,) = await binding.admit(session, [hollow.pod("any", WHOLE)])
        await clear(session, single)
        print(f"{arguments.nodes} nodes")
        if "small" in parts:
            await small(session, targets, single=single)
        if "large" in parts:
            await large(session, targets, single=single, size=size, rounds=rounds)
        if "waiting" in parts:
            jobs = arguments.jobs
            await waiting(session, targets, single=single, jobs=jobs, size=size, rounds=rounds)
    return targets.missed


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(asyncio.run(main(read_arguments())))
