"""Tickets as claims, beside the plugin's and beside plain claims under the stock scheduler.

gpuallot demo --tickets dra --node bench/node.yaml -- python bench/claims.py [PART...]

The parts are `arrivals`, `start` and `rates`, by default all.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import suppress

import binding
import hollow
import node
from targets import Targets

from gpuallot.agent.slices import pool, ticket_devices
from gpuallot.kube import paths
from gpuallot.kube.informer import Informer
from gpuallot.model import claims
from gpuallot.model.cards import DEFAULT_SHARES_PER_CARD
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod

NODES, FEW_NODES = 1000, 50
ARRIVALS, ARRIVALS_A_SECOND, PODS_A_NAMESPACE = 500, 10, 5
STARTS = 8
BOUND, ROUNDS = 200, 2
PLAIN = {"name": "plain", "resourceClaimTemplateName": "plain"}


def slices(numbers, count=hollow.CARDS * DEFAULT_SHARES_PER_CARD):
    """An idle agent's, of tickets."""
    for name in map(hollow.node_name, numbers):
        for body in pool(Metadata(name), claims.TICKET_DRIVER, ticket_devices(count), 1).values():
            del body["metadata"]["ownerReferences"]
            yield paths.SLICES, body


async def add_nodes(session, numbers):
    await hollow.create(session, hollow.nodes(numbers))
    await hollow.create(session, slices(numbers))


async def set_tickets(kind):
    """For control alone, which is left running. The agent serves both kinds."""
    file = hollow.CLUSTER / "gpuallot.yaml"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"claims": {"tickets": kind}}))
    hollow.stop("control")
    hollow.start("control")
    await hollow.control_is_ready()


async def count_claims(session, wanted):
    while True:
        async with session.get(paths.CLAIMS) as response:
            if len((await response.json())["items"]) == wanted:
                return
        await asyncio.sleep(0.5)


async def has_account(session, namespace):
    """Until then the API server takes no pod there."""
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/default"
    while True:
        async with session.get(path, raise_for_status=False) as response:
            if response.ok:
                return
        await asyncio.sleep(0.01)


async def arrivals(session, pods, targets):
    """Every other pod goes to a namespace that is at most a second old."""
    chance, made, bound = random.Random(1), {}, {}
    await set_tickets("dra")

    def see(_old, new):
        if new and new.spec.node_name:
            bound.setdefault(new.name, time.monotonic())

    watching = asyncio.create_task(Informer(pods.client, paths.PODS, Pod, see).run())
    began, namespaces = time.monotonic(), ["default"]
    for n in range(ARRIVALS):
        if n % (2 * PODS_A_NAMESPACE) == 0:
            namespaces.append(f"new-{n}")
            body = {"metadata": {"name": namespaces[-1]}}
            await hollow.create(session, [("/api/v1/namespaces", body)])
            await has_account(session, namespaces[-1])
        await asyncio.sleep(began + n / ARRIVALS_A_SECOND - time.monotonic())
        limits = {"gpuallot.io/memory": f"{chance.randrange(1000, 20000)}Mi"}
        pod = hollow.pod(f"a{n}", limits, nodeSelector={"gpuallot.io/agent": "true"})
        path = paths.pods(namespaces[-1] if n % 2 else "default")
        made[f"a{n}"] = time.monotonic()
        await hollow.create(session, [(path, pod)])
    with suppress(TimeoutError):
        async with asyncio.timeout(60):
            await _until(lambda: len(bound) == len(made))
    watching.cancel()
    waits = sorted(bound.get(name, float("inf")) - at for name, at in made.items())
    print(
        f"{ARRIVALS} pods in {len(namespaces)} namespaces, median wait {waits[ARRIVALS // 2]:.2f} s"
    )
    targets.check("  the longest from creation to Binding, s", waits[-1], most=5)
    for namespace in namespaces:
        await session.delete(paths.pods(namespace))
    await count_claims(session, 0)


async def _until(check):
    while not check():  # noqa: ASYNC110
        await asyncio.sleep(0.1)


async def start(pods):
    """On the one node that has a kubelet, which alone has no taint."""
    times = defaultdict(list)
    for block, kind in enumerate(("plugin", "dra", "dra", "plugin")):
        await set_tickets(kind)
        for n in range(-1, STARTS):
            # Both kinds meet every phase of the second in which the kubelet looks at containers.
            await asyncio.sleep((n + 0.5) / STARTS % 1)
            seconds = await pods.start(name := f"s{block}-{n + 1}", node.KINDS["share"])
            await pods.remove(name)
            times[kind] += [seconds] * (n >= 0)
    for kind, seconds in times.items():
        error = statistics.stdev(seconds) / len(seconds) ** 0.5
        print(f"{kind}: creation to Running {statistics.mean(seconds):.2f} s (± {error:.2f})")


async def one_round(session, kind):
    """The claims exist before the scheduler starts, as the pods do."""
    chance, ours = random.Random(1), kind != "stock"
    await set_tickets(kind if ours else "plugin")
    pods = []
    for n in range(BOUND):
        if ours:
            limits = {"gpuallot.io/memory": f"{chance.randrange(1000, 40000)}Mi"}
            pods.append(hollow.pod(f"p{n}", limits))
        else:
            pods.append(hollow.pod(f"p{n}", {}, schedulerName="stock", resourceClaims=[PLAIN]))
            pods[-1]["spec"]["containers"][0]["resources"]["claims"] = [{"name": "plain"}]
    await hollow.create(session, ((hollow.PODS, pod) for pod in pods))
    await count_claims(session, BOUND * (kind != "plugin"))
    await asyncio.sleep(1)
    rate, _, failed = await binding.bind_all(session, BOUND, ours=ours)
    await count_claims(session, 0)
    return rate, failed


async def rates(session, targets):
    hollow.stop("agent", "kubelet", "containerd", "scheduler", "gpuallot-scheduler")
    await session.delete("/api/v1/nodes/node1")
    binding.make_stock_alike()
    request = {"name": "it", "exactly": {"deviceClassName": claims.TICKET_CLASS}}
    template = {
        "metadata": {"name": "plain"},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }
    await hollow.create(session, [(paths.claim_templates("default"), template)])
    found, failed = defaultdict(list), 0
    for kind in ("stock", "dra", "plugin") * ROUNDS:
        rate, failures = await one_round(session, kind)
        found[kind].append(rate)
        failed += failures
    for kind, each in found.items():
        print(f"{kind}: pods bound a second {', '.join(f'{rate:.1f}' for rate in each)}")
    targets.check("  ours on claims / stock", sum(found["dra"]) / sum(found["stock"]), least=0.8)
    targets.check("  binds that failed, %", 100 * failed / BOUND / ROUNDS / 2, most=2)


async def main(parts):
    targets, pods = Targets(), node.Pods()
    async with hollow.api() as session:
        await add_nodes(session, range(FEW_NODES))
        if "arrivals" in parts:
            await arrivals(session, pods, targets)
        if {"start", "rates"} & parts:
            await add_nodes(session, range(FEW_NODES, NODES))
        if "start" in parts:
            node.pad_driver()
            watching = asyncio.create_task(pods.informer.run())
            await start(pods)
            watching.cancel()
        await pods.client.close()
        if "rates" in parts:
            await rates(session, targets)
    sys.exit(targets.missed)


if __name__ == "__main__":
    asyncio.run(main(set(sys.argv[1:]) or {"arrivals", "start", "rates"}))
