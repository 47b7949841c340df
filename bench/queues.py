"""What queues cost in binding, and how soon an owner's pod follows its victims.

    gpuallot demo --tickets plugin -- python bench/queues.py [PART...]

`rate` binds the same bursts as binding.py, with no Queue and with a tree of them in which every
queue has a limit and takes pods in turn. `reclaim` fills the cluster with a borrower's pods, and
times each owner's pod from the deletion of its last victim to its own Binding.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time

import binding
import hollow
from targets import Targets

PARTS = ("rate", "reclaim")
QUEUES = "/apis/gpuallot.io/v1alpha1/queues"
LABEL = "gpuallot.io/queue"
TEAMS_IN_A_DEPARTMENT = 9
# For an owner's pod, which otherwise would hang the benchmark.
PATIENCE_SECONDS = 60


def queue(name, quota, **spec):
    kind = {"apiVersion": "gpuallot.io/v1alpha1", "kind": "Queue", "metadata": {"name": name}}
    return kind | {"spec": {"quota": {"cards": quota}, **spec}}


def tree(count, cards):
    """Departments, each followed by its teams. No limit is reached, but each is checked."""
    made = []
    for number in range(count):
        place = number % (TEAMS_IN_A_DEPARTMENT + 1)
        team = {"parent": f"q{number - place}", "namespaces": ["default"]} if place else {}
        quota = cards // count * (1 if place else TEAMS_IN_A_DEPARTMENT)
        made.append(queue(f"q{number}", quota, limit={"cards": cards}, **team))
    return made


def in_queue(pod, name):
    metadata = pod["metadata"]
    return pod | {"metadata": metadata | {"labels": metadata["labels"] | {LABEL: name}}}


async def settle(session):
    """Wait until control has written that no Queue holds or awaits anything."""
    while True:
        async with session.get(QUEUES) as response:
            states = [each.get("status") for each in (await response.json())["items"]]
        if all(each and not each["granted"] and not each["waiting"] for each in states):
            return
        await asyncio.sleep(0.5)


async def status_writes(session):
    def is_write(labels):
        return (labels["resource"], labels["subresource"]) == ("queues", "status")

    return await binding.total(session, "apiserver_request_total", is_write)


async def rate(session, targets, *, nodes, queues, count, rounds):
    manifests = tree(queues, nodes * hollow.CARDS)
    teams = [each["metadata"]["name"] for each in manifests if "parent" in each["spec"]]
    admitted = (await binding.admit_workloads(session, ["shares"], count))["shares"]
    pods = [in_queue(pod, teams[number % len(teams)]) for number, pod in enumerate(admitted)]
    bursts, pod_writes, queue_writes = {False: [], True: []}, 0, 0
    await binding.bind_burst(session, pods[:10], binding.OURS)
    for number in range(rounds):
        # Each goes first in turn, so that a machine that drifts favours neither.
        for has_queues in (True, False) if number % 2 else (False, True):
            await hollow.create(session, ((QUEUES, each) for each in manifests if has_queues))
            await settle(session)
            before = await binding.pod_writes(session), await status_writes(session)
            bursts[has_queues].append(await binding.bind_burst(session, pods, binding.OURS))
            if has_queues:
                pod_writes += await binding.pod_writes(session) - before[0]
                queue_writes += await status_writes(session) - before[1]
                await session.delete(QUEUES)
    print(f"{nodes} nodes, {queues} queues")
    binding.print_bursts("with none", bursts[False])
    binding.print_bursts("with queues", bursts[True])
    ratio = binding.mean_rate(bursts[True]) / binding.mean_rate(bursts[False])
    targets.check("  with queues / with none", ratio, least=0.9)
    binding.print_spread(
        [a.rate / b.rate for a, b in zip(bursts[True], bursts[False], strict=True)]
    )
    bound = rounds * (count + 1)
    targets.check("  writes of pods for each pod", round(pod_writes / bound, 2), most=1)
    print(f"  writes of a Queue's status for each pod: {queue_writes / bound:.2f}")


async def reclaim(session, targets, *, nodes, owners):
    """Each node has one pod of all its cards, and the last nodes have a pod on each card."""
    cards = nodes * hollow.CARDS
    quotas = {"owner": cards, "borrower": 0}
    made = (queue(name, quota, namespaces=["default"]) for name, quota in quotas.items())
    await hollow.create(session, ((QUEUES, each) for each in made))
    await settle(session)
    sizes = [hollow.CARDS] * (nodes - owners) + [1] * (owners * hollow.CARDS)
    async with binding.bindings(session) as bound:
        for size in (hollow.CARDS, 1):
            count = sizes.count(size)
            pods = (hollow.pod(f"b{size}-{n}", {"nvidia.com/gpu": size}) for n in range(count))
            borrowers = ((hollow.PODS, in_queue(pod, "borrower")) for pod in pods)
            # The API server ends a watch that isn't read.
            await asyncio.gather(hollow.create(session, borrowers), bound(count))
    waits = [await take_back(session, f"owner{n}", 2 ** (n % 4)) for n in range(owners)]
    print(f"{nodes} full nodes, {owners} owners' pods of 1 to 8 cards")
    whole = [from_creation for from_creation, _ in waits]
    print(f"  from creation, s: median {statistics.median(whole):.2f}, most {max(whole):.2f}")
    targets.check("  from its victims' end, s", max(after for _, after in waits), most=2)
    await session.delete(hollow.PODS)
    await session.delete(QUEUES)


async def take_back(session, name, cards):
    """The seconds until the pod is bound: from its creation, and from its last victim's end."""
    async with session.get(hollow.PODS, params={"limit": "1"}) as response:
        version = (await response.json())["metadata"]["resourceVersion"]
    watch = session.get(hollow.PODS, params={"watch": "true", "resourceVersion": version})
    async with asyncio.timeout(PATIENCE_SECONDS), watch as response:
        began = ended = time.monotonic()
        pod = in_queue(hollow.pod(name, {"nvidia.com/gpu": cards}), "owner")
        await hollow.create(session, [(hollow.PODS, pod)])
        while True:
            event = json.loads(await response.content.readline())
            seen = event["object"]
            if event["type"] == "DELETED":
                ended = time.monotonic()
            elif seen["metadata"]["name"] == name and seen["spec"].get("nodeName"):
                return time.monotonic() - began, time.monotonic() - ended


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--queues", type=int, default=100)
    parser.add_argument("--pods", type=int, default=500, help="in each burst")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--owners", type=int, default=8, help="pods that reclaim")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if arguments.pods < 10 or arguments.queues < 2 or min(arguments.rounds, arguments.owners) < 1:
        parser.error("it takes at least 10 pods, 2 queues, a round and an owner")
    if arguments.nodes < max(arguments.owners, arguments.pods / 4):
        parser.error("it takes a node for each owner, and for each 4 pods")
    return arguments


async def main(arguments):
    hollow.require_plugin_tickets()
    hollow.stop("agent", "kubelet", "containerd", "controllers", "scheduler")
    parts, targets, nodes = arguments.parts or PARTS, Targets(), arguments.nodes
    async with hollow.api() as session:
        await session.delete("/api/v1/nodes/node1")
        await session.delete("/apis/gpuallot.io/v1alpha1/gpunodes/node1")
        await hollow.create(session, hollow.nodes(range(nodes)))
        await binding.pass_admitted_pods(session)
        if "rate" in parts:
            sizes = {"queues": arguments.queues, "count": arguments.pods}
            await rate(session, targets, nodes=nodes, rounds=arguments.rounds, **sizes)
        if "reclaim" in parts:
            await reclaim(session, targets, nodes=nodes, owners=arguments.owners)
    return targets.missed


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(asyncio.run(main(read_arguments())))
