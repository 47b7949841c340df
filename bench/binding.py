"""Pods bound per second through the real kube-scheduler and API server, beside the stock scheduler.

    gpuallot demo -- python bench/binding.py

Only the scheduler that is measured runs. Both look at every node and have the same rate limits.
The pods exist before it starts, and the rate is from the first Binding to the last.
"""

import asyncio
import json
import random
import sys
import time
from contextlib import asynccontextmanager

import aiohttp
import hollow
from prometheus_client.parser import text_string_to_metric_families
from targets import Targets

# Nodes, and pods in each round.
SIZES = eval(__import__("os").environ.get("XS", "{1000: 1500, 5000: 500}"))
ROUNDS = int(__import__("os").environ.get("XR", 2))
OURS = ("control", "gpuallot-scheduler")


async def total(session, url, name, wanted):
    async with session.get(url) as response:
        lines = [
            line for line in (await response.text()).split("\n") if line.startswith(name + "{")
        ]
    samples = (
        s for family in text_string_to_metric_families("\n".join(lines)) for s in family.samples
    )
    return sum(sample.value for sample in samples if wanted(sample.labels))


async def pod_writes(session):
    def is_write(labels):
        return labels["resource"] == "pods" and labels["verb"] in ("POST", "PUT", "PATCH", "APPLY")

    return await total(session, "/metrics", "apiserver_request_total", is_write)


async def failed_binds():
    async with aiohttp.ClientSession(hollow.CONTROL) as session:
        name = "gpuallot_bindings_total"
        return await total(session, "/metrics", name, lambda labels: labels["outcome"] != "bound")


@asynccontextmanager
async def bindings(session):
    """Yields a function that waits for that many more pods to be bound, and gives their times."""
    params = {"watch": "true", "fieldSelector": "spec.nodeName!="}
    async with session.get(hollow.PODS, params=params) as response:

        async def wait(count):
            times = []
            while len(times) < count:
                if (await response.content.readline()).startswith(b'{"type":"ADDED"'):
                    times.append(time.monotonic())
            return times

        yield wait


async def one_round(session, count, chance, *, ours):
    """The rate, writes to pods for each pod, and binds that failed."""
    if ours:
        hollow.start("control")
        await hollow.control_is_ready()
    pods = (
        hollow.pod(f"p{n}", hollow.any_demand(chance) if ours else {"example.com/gpu": 1})
        for n in range(count)
    )
    await hollow.create(session, ((hollow.PODS, pod) for pod in pods))
    before = await pod_writes(session)
    async with bindings(session) as bound:
        hollow.start("gpuallot-scheduler" if ours else "scheduler")
        times = await bound(count)
    writes, failed = await pod_writes(session) - before, await failed_binds() if ours else 0
    hollow.stop(*(OURS if ours else ["scheduler"]))
    await session.delete(hollow.PODS)
    return (count - 1) / (times[-1] - times[0]), writes / count, failed


async def needle(session):
    """The longest that five pods took, from their creation, to reach the only node that fits."""
    hollow.start(*OURS)
    await hollow.control_is_ready()
    waits = []
    async with bindings(session) as bound:
        for n in range(6):
            limits = {"gpuallot.io/memory": f"{hollow.CARD_MIB + 1}Mi" if n else "1Gi"}
            began = time.monotonic()
            await hollow.create(session, [(hollow.PODS, hollow.pod(f"needle{n}", limits))])
            waits.append((await bound(1))[0] - began)
    # The first waited for the scheduler to start.
    return max(waits[1:])


async def main():
    hollow.stop("agent", "kubelet", "containerd", "controllers", "scheduler", *OURS)
    settings = json.loads((file := hollow.CLUSTER / "scheduler.yaml").read_text())
    file.write_text(json.dumps(settings | {"percentageOfNodesToScore": 100}))
    targets, chance, have = Targets(), random.Random(1), 1
    async with hollow.api() as session:
        await session.delete("/api/v1/nodes/node1")
        await hollow.create(session, hollow.nodes([0], 2 * hollow.CARD_MIB))
        for size, count in SIZES.items():
            await hollow.create(session, hollow.nodes(range(have, size)))
            have, rounds = size, {True: [], False: []}
            for ours in (False, True) * ROUNDS:
                rounds[ours].append(await one_round(session, count, chance, ours=ours))
            (rates, writes, failed), (stock, _, _) = (zip(*r, strict=True) for r in rounds.values())
            each = (", ".join(f"{rate:.0f}" for rate in side) for side in (rates, stock))
            print("{} nodes, pods a second: ours {}; stock {}".format(size, *each))
            targets.check("  ours / stock", sum(rates) / sum(stock), least=0.8)
            targets.check("  writes for each pod", round(max(writes), 2), most=1)
            targets.check("  binds that failed, %", 100 * sum(failed) / count / ROUNDS, most=2)
        targets.check(f"a pod that fits one node of {have}, s", await needle(session), most=5)
    sys.exit(targets.missed)


asyncio.run(main())
