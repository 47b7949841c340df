"""Control in a full cluster: its restart, its memory, and its answers beside two empty handlers.

    gpuallot demo -- python bench/scale.py

Each node has eight cards and twenty grants of random sizes. Each pod asked about has a random
demand and every node's name, shuffled. One client with one connection asks both servers in turn.
"""

import asyncio
import http.client
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import hollow
from targets import Targets

# Nodes, and the most times that filter and prioritize may take of the empty handlers.
SIZES = {500: 4, 5000: 15}
GRANTS_ON_A_NODE = 20
ASKED = 1000
EXTENDER_PORT, EMPTY_PORT = 9444, 9445
EMPTY = f"""
from aiohttp import web
async def empty(request):
    await request.read()
    return web.Response(body=b"{{}}", content_type="application/json")
app = web.Application(client_max_size=2**23)
app.add_routes([web.post("/filter", empty), web.post("/prioritize", empty)])
web.run_app(app, host="127.0.0.1", port={EMPTY_PORT}, print=None, access_log=None)
"""


def residents(numbers, chance):
    """Six cards of each node are shared, and two are idle."""
    for node in numbers:
        for n in range(GRANTS_ON_A_NODE):
            mib, compute = chance.randrange(1000, hollow.CARD_MIB // 4), chance.randrange(1, 25)
            part = {"uuid": hollow.card_uuid(node, n % 6), "memoryMiB": mib, "compute": compute}
            grant = {
                "gpuallot.io/grant": json.dumps({"version": 1, "containers": {"main": [part]}})
            }
            limits = {"gpuallot.io/memory": f"{mib}Mi", "gpuallot.io/compute": compute}
            name, place = f"resident-{node}-{n}", hollow.node_name(node)
            yield (
                hollow.PODS,
                hollow.pod(name, limits | {"gpuallot.io/ticket": 1}, grant, nodeName=place),
            )


def timed(connection, path, body):
    began = time.perf_counter()
    connection.request("POST" if body else "GET", path, body)
    answer = connection.getresponse().read()
    return time.perf_counter() - began, answer


def ask(template, size, chance, demand=hollow.any_demand):
    """Milliseconds for each pod: ours, and the empty handlers'."""
    ours, empty = (http.client.HTTPConnection("127.0.0.1", p) for p in (EXTENDER_PORT, EMPTY_PORT))
    names, times = [hollow.node_name(node) for node in range(size)], ([], [])
    for _ in range(ASKED):
        chance.shuffle(names)
        limits = {name: str(value) for name, value in demand(chance).items()}
        limits |= {"cpu": "2", "memory": "8Gi"}
        template["metadata"]["uid"] = f"{chance.getrandbits(128):x}"
        template["spec"]["containers"][0]["resources"] = {"limits": limits, "requests": limits}

        def body(nodes):
            return json.dumps({"Pod": template, "NodeNames": nodes}, separators=(",", ":")).encode()

        seconds, answer = timed(ours, "/filter", first := body(names))
        bodies = [("/filter", first)]
        # The scheduler asks nothing more about a pod that no node takes.
        if fitting := json.loads(answer)["NodeNames"]:
            bodies.append(("/prioritize", body(fitting)))
            seconds += timed(ours, *bodies[1])[0]
        times[0].append(1000 * seconds)
        times[1].append(1000 * sum(timed(empty, *each)[0] for each in bodies))
    return times


def too_large(chance):
    return {"nvidia.com/gpu": 3} if chance.random() < 0.5 else {"gpuallot.io/memory": "1Ti"}


async def restart():
    began = time.monotonic()
    hollow.start("control")
    await hollow.control_is_ready()
    return time.monotonic() - began


def peak_mib():
    pid = (hollow.CLUSTER / "control.pid").read_text().strip()
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


async def main():
    hollow.stop("agent", "kubelet", "containerd", "controllers", "scheduler")
    hollow.stop("gpuallot-scheduler", "control")
    targets, chance, have, costs = Targets(), random.Random(1), 0, []
    async with hollow.api() as session:
        # They would refuse the residents' ready-made grants.
        admission = "/apis/admissionregistration.k8s.io/v1"
        await session.delete(f"{admission}/mutatingwebhookconfigurations/gpuallot")
        await session.delete(f"{admission}/validatingadmissionpolicybindings/gpuallot-grants")
        for size, most in SIZES.items():
            await hollow.create(session, hollow.nodes(range(have, size)))
            await hollow.create(session, residents(range(have, size), chance))
            async with session.get(f"{hollow.PODS}/resident-0-0") as response:
                have, template = size, await response.json()
            del template["spec"]["nodeName"], template["metadata"]["annotations"]
            seconds = await restart()
            ours, empty = ask(template, size, chance)
            refusals = ask(template, size, chance, too_large)[0]
            median, floor = statistics.median(ours), statistics.median(empty)
            scrape = timed(http.client.HTTPConnection(hollow.CONTROL[7:]), "/metrics", None)[0]
            costs.append((seconds, peak_mib()))
            print(
                f"{size} nodes, {size * GRANTS_ON_A_NODE} grants: ready in {seconds:.1f} s, "
                f"{costs[-1][1]:.0f} MiB at most, a scrape {scrape:.1f} s; filter and prioritize "
                f"{median:.2f} ms (p99 {statistics.quantiles(ours, n=100)[98]:.2f}), "
                f"empty handlers {floor:.2f} ms, a refusal {statistics.median(refusals):.2f} ms"
            )
            targets.check("  ours / empty handlers", median / floor, most=most)
            hollow.stop("control")
    (small_seconds, small_mib), (seconds, mib) = costs
    targets.check("ready after a restart, s", seconds, most=30)
    targets.check("memory, MiB", mib, most=1024)
    targets.check("time, large / small", seconds / small_seconds, most=12)
    targets.check("memory, large / small", mib / small_mib, most=12)
    return targets.missed


with subprocess.Popen([sys.executable, "-c", EMPTY]) as server:
    try:
        sys.exit(asyncio.run(main()))
    finally:
        server.terminate()
