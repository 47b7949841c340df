"""Pods bound a second through the real kube-scheduler and API server, beside the stock scheduler.

    gpuallot demo --tickets plugin -- python bench/binding.py [PART...]

`rates` compares the two schedulers' speed and processor time. `waiting` compares ours with itself,
with and without pods that fit nowhere. `needle` times a pod that fits one node. The last two use
the largest cluster.

Only the scheduler that is measured runs. Both get the same pods, look at every node, and have the
same account and rate limits. The scheduler is paused while a burst of pods is created. The clock
starts when a tenth of them are bound, by when it has read them all, and stops at the last Binding.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
import hollow
import psutil
from prometheus_client.parser import text_string_to_metric_families
from targets import Targets

PARTS = ("rates", "waiting", "needle")
# The target for control's processor time is set at this many nodes.
COST_NODES = 1000
WAITING_PODS = 1000
OURS, STOCK = ("control", "gpuallot-scheduler"), ("scheduler",)

_ZONE = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["0"]}]}
_PREFERRED = {
    "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": _ZONE}]
}
# Each has a demand and more of a pod's spec. With a soft affinity the scheduler's own scores count.
WORKLOADS = {
    "whole": (lambda _: {"nvidia.com/gpu": 1}, {}),
    "shares": (hollow.any_demand, {}),
    "soft": (hollow.any_demand, {"affinity": {"nodeAffinity": _PREFERRED}}),
}
_ADMITTED = "bench/admitted"
_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gpuallot"


class Burst(NamedTuple):
    rate: float
    # Processor time for each pod, by component.
    milliseconds: dict[str, float]
    # All that its pods waited for a running scheduler, also before the clock started.
    seconds: float


async def total(session, name, wanted):
    """The sum of a server's series of that name whose labels are wanted."""
    async with session.get("/metrics") as response:
        text = await response.text()
    lines = (line for line in text.split("\n") if line.startswith(name + "{"))
    families = text_string_to_metric_families("\n".join(lines))
    return sum(s.value for family in families for s in family.samples if wanted(s.labels))


async def pod_writes(session):
    """Apart from their creation."""

    def is_write(labels):
        creates = labels["verb"] == "POST" and not labels["subresource"]
        writes = labels["verb"] in ("POST", "PUT", "PATCH", "APPLY")
        return labels["resource"] == "pods" and writes and not creates

    return await total(session, "apiserver_request_total", is_write)


async def failed_binds():
    async with aiohttp.ClientSession(hollow.CONTROL) as session:
        name = "gpuallot_bindings_total"
        return await total(session, name, lambda labels: labels["outcome"] != "bound")


@asynccontextmanager
async def watching(session, selector, event_type):
    """Yields a function that gives the next event of that type."""
    params = {"watch": "true", "fieldSelector": selector}
    start = f'{{"type":"{event_type}"'.encode()
    response, last = await session.get(hollow.PODS, params=params), None

    async def next_event():
        nonlocal response, last
        while True:
            while line := await response.content.readline():
                last = line
                if line.startswith(start):
                    return line
            # The API server ends a watch that has fallen behind in a burst.
            version = last and json.loads(last)["object"]["metadata"].get("resourceVersion")
            if not version:
                raise ConnectionError("the API server ended the watch")
            response.close()
            response = await session.get(hollow.PODS, params=params | {"resourceVersion": version})
            last = None

    try:
        yield next_event
    finally:
        response.close()


@asynccontextmanager
async def bindings(session):
    """Yields a function that waits for that many more pods to be bound, and gives their times."""
    async with watching(session, "spec.nodeName!=", "ADDED") as next_event:

        async def wait(count):
            times = []
            for _ in range(count):
                await next_event()
                times.append(time.monotonic())
            return times

        yield wait


def pid_of(component):
    return int((hollow.CLUSTER / f"{component}.pid").read_text())


def processor_seconds():
    """Of each component that runs."""
    pids = {file.stem: pid_of(file.stem) for file in sorted(hollow.CLUSTER.glob("*.pid"))}
    running = {name: psutil.Process(pid) for name, pid in pids.items() if psutil.pid_exists(pid)}
    return {name: sum(process.cpu_times()[:2]) for name, process in running.items()}


def spent_since(began, count):
    return {name: 1000 * (now - began[name]) / count for name, now in processor_seconds().items()}


def print_costs(title, began, count):
    print_milliseconds(title, spent_since(began, count))


def print_milliseconds(title, milliseconds):
    each = ", ".join(f"{name} {spent:.2f}" for name, spent in milliseconds.items())
    print(f"  {title}, processor ms for each pod: {each}", flush=True)


async def measure(bound, count):
    """The rate and the processor time of that many Bindings, all but the first tenth."""
    first = max(count // 10, 1)
    *_, began = await bound(first)
    spent = processor_seconds()
    *_, ended = await bound(count - first)
    return (count - first) / (ended - began), spent_since(spent, count - first)


async def admit(session, pods):
    """The pods as the webhook leaves them, labelled so that they needn't pass it again."""
    admitted = []
    for pod in pods:
        async with session.post(hollow.PODS, json=pod, params={"dryRun": "All"}) as response:
            made = await response.json()
        metadata = {key: made["metadata"].get(key) for key in ("name", "labels", "annotations")}
        metadata["labels"][_ADMITTED] = "true"
        admitted.append({"metadata": metadata, "spec": made["spec"]})
    return admitted


async def pass_admitted_pods(session):
    """So that control needn't run while the stock scheduler's pods are created."""
    async with session.get(_WEBHOOKS) as response:
        configuration = await response.json()
    for webhook in configuration["webhooks"]:
        terms = webhook["objectSelector"].setdefault("matchExpressions", [])
        terms.append({"key": _ADMITTED, "operator": "DoesNotExist"})
    await session.put(_WEBHOOKS, json=configuration)


async def admit_workloads(session, names, count):
    """That many pods of each. Those that are alike but for their name are admitted once."""
    began, distinct, workloads = processor_seconds(), {}, {}
    for name in names:
        (demand, more), chance = WORKLOADS[name], random.Random(1)
        workloads[name] = []
        for number in range(count):
            limits = demand(chance)
            key = json.dumps([limits, more])
            if key not in distinct:
                (distinct[key],) = await admit(session, [hollow.pod("any", limits, **more)])
            workloads[name].append(renamed(distinct[key], f"p{number}"))
    print("Admission, which comes before the clock starts")
    print_costs("ours", began, len(distinct))
    return workloads


def renamed(pod, name):
    return pod | {"metadata": pod["metadata"] | {"name": name}}


@asynccontextmanager
async def running(components):
    if "control" in components:
        hollow.start("control")
        await hollow.control_is_ready()
    hollow.start(components[-1])
    try:
        yield
    finally:
        hollow.stop(*components)


async def bind_burst(session, pods, components):
    """Have the running scheduler bind the pods, and delete them."""
    if components is STOCK:
        pods = [pod | {"spec": pod["spec"] | {"schedulerName": "stock"}} for pod in pods]
    scheduler = pid_of(components[-1])
    async with bindings(session) as bound:
        began = time.monotonic()
        # Once this one is bound, the scheduler has started and has seen the last burst go.
        await hollow.create(session, [(hollow.PODS, renamed(pods[0], "first"))])
        (paused,) = await bound(1)
        os.kill(scheduler, signal.SIGSTOP)
        await hollow.create(session, ((hollow.PODS, pod) for pod in pods))
        os.kill(scheduler, signal.SIGCONT)
        resumed = time.monotonic()
        rate, milliseconds = await measure(bound, len(pods))
        seconds = paused - began + time.monotonic() - resumed
    await session.delete(hollow.PODS, params={"labelSelector": "app=bench"})
    return Burst(rate, milliseconds, seconds)


async def stock_rate(session, count):
    """Start the stock scheduler on that many pods that exist already, and delete them after."""
    async with bindings(session) as bound, running(STOCK):
        (began,), spent = await bound(1), processor_seconds()
        *_, ended = await bound(count - 1)
        print_costs("stock", spent, count)
    await session.delete(hollow.PODS)
    return (count - 1) / (ended - began)


def mean_rate(bursts):
    """All their pods over all their time."""
    return statistics.harmonic_mean(burst.rate for burst in bursts)


def mean_costs(bursts):
    names = bursts[0].milliseconds
    return {name: statistics.fmean(b.milliseconds[name] for b in bursts) for name in names}


def print_bursts(title, bursts):
    each = ", ".join(f"{burst.rate:.0f}" for burst in bursts)
    print(f"  {title}, pods a second: {mean_rate(bursts):.1f} ({each})")
    print_milliseconds(title, mean_costs(bursts))


def print_spread(ratios):
    if len(ratios) > 1:
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        print(f"    by round {min(ratios):.2f} to {max(ratios):.2f}, standard error {error:.2f}")


async def rates(session, targets, *, nodes, workloads, rounds):
    found, writes, failed = defaultdict(list), 0, 0
    for number in range(rounds):
        # Each goes first in turn, so that a machine that drifts favours neither.
        for components in (OURS, STOCK) if number % 2 else (STOCK, OURS):
            before = await pod_writes(session)
            async with running(components):
                for name, pods in workloads.items():
                    found[name, components].append(await bind_burst(session, pods, components))
                if components is OURS:
                    writes += await pod_writes(session) - before
                    failed += await failed_binds()
    for name in workloads:
        print(f"{nodes} nodes, {name}")
        compare(targets, ours=found[name, OURS], stock=found[name, STOCK], nodes=nodes)
    bound = rounds * sum(len(pods) + 1 for pods in workloads.values())
    targets.check(f"{nodes} nodes, writes for each pod", round(writes / bound, 2), most=1)
    targets.check(f"{nodes} nodes, binds that failed, %", 100 * failed / bound, most=2)


def compare(targets, *, ours, stock, nodes):
    print_bursts("ours", ours)
    print_bursts("stock", stock)
    pairs = list(zip(ours, stock, strict=True))
    targets.check("  ours / stock", mean_rate(ours) / mean_rate(stock), least=0.8)
    print_spread([our.rate / their.rate for our, their in pairs])
    share = mean_costs(ours)["control"] / mean_costs(stock)["scheduler"]
    title = "  control's processor time / the stock scheduler's"
    if nodes == COST_NODES:
        targets.check(title, share, most=0.25)
    else:
        print(f"{title}: {share:.2f}")
    print_spread([a.milliseconds["control"] / b.milliseconds["scheduler"] for a, b in pairs])


async def waiting_states(session):
    """Each waiting pod's reason for not being scheduled; empty until it has one."""
    async with session.get(hollow.PODS, params={"labelSelector": "app=waiting"}) as response:
        pods = (await response.json())["items"]
    return [next((c["reason"] for c in p["status"].get("conditions", ())), "") for p in pods]


@asynccontextmanager
async def pods_waiting(session):
    """Shares of many sizes that no card holds, which only control can turn down."""
    sizes = (2 * hollow.CARD_MIB + 1 + number for number in range(WAITING_PODS))
    pods = [hollow.pod(f"w{mib}", {"gpuallot.io/memory": f"{mib}Mi"}) for mib in sizes]
    for pod in pods:
        pod["metadata"]["labels"] = {"app": "waiting"}
    began, spent = time.monotonic(), processor_seconds()
    await hollow.create(session, ((hollow.PODS, pod) for pod in pods))
    states = [""]
    while "" in states:
        await asyncio.sleep(1)
        states = await waiting_states(session)
    each = ", ".join(f"{count} {state}" for state, count in sorted(Counter(states).items()))
    print(f"  all were created and turned down in {time.monotonic() - began:.0f} s: {each}")
    print_costs("until then", spent, len(pods))
    yield
    await session.delete(hollow.PODS, params={"labelSelector": "app=waiting"})


async def waiting(session, targets, *, nodes, pods, rounds):
    """Compare bursts beside waiting pods with bursts alone, which come before and after.

    kube-scheduler retries the pods that an extender has refused at every event, such as a Binding,
    and a new pod queues behind them. The rate between Bindings hides that, so all time counts.
    """

    async def bursts(count):
        return [await bind_burst(session, pods, OURS) for _ in range(count)]

    print(f"{nodes} nodes, shares beside {WAITING_PODS} waiting pods")
    # So that no burst's time includes the scheduler's start.
    await bind_burst(session, pods[:10], OURS)
    alone = await bursts(rounds)
    async with pods_waiting(session):
        beside = await bursts(rounds)
    await bind_burst(session, pods[:10], OURS)
    alone += await bursts(rounds)
    for title, each in (("alone", alone), ("beside them", beside)):
        print_bursts(title, each)
        print(f"  {title}, seconds in all: {', '.join(f'{b.seconds:.1f}' for b in each)}")
    slower = 100 * (1 - mean_rate(beside) / mean_rate(alone))
    targets.check("  slower between Bindings, %", slower, most=10)
    without, with_them = (statistics.fmean(b.seconds for b in each) for each in (alone, beside))
    targets.check("  slower in all, %", 100 * (1 - without / with_them), most=10)


async def needle(session, targets, *, nodes):
    """The longest that five pods took, from their creation, to reach the only node that fits."""
    waits = []
    async with bindings(session) as bound:
        for number in range(6):
            limits = {"gpuallot.io/memory": f"{hollow.CARD_MIB + 1}Mi" if number else "1Gi"}
            began = time.monotonic()
            await hollow.create(session, [(hollow.PODS, hollow.pod(f"needle{number}", limits))])
            waits.append((await bound(1))[0] - began)
    # The first may have waited for the scheduler to start.
    targets.check(f"a pod that fits one node of {nodes}, s", max(waits[1:]), most=5)


def make_stock_alike():
    """Our scheduler's settings and account, but with the stock plugins and no extender."""
    file = hollow.CLUSTER / "scheduler.yaml"
    ours = json.loads((hollow.CLUSTER / "gpuallot-scheduler.yaml").read_text())
    ignored = [c for c in ours["profiles"][0]["pluginConfig"] if c["name"] == "NodeResourcesFit"]
    alike = {
        # The sandbox's is an administrator, which skips authorization and flow control.
        "clientConnection": ours["clientConnection"],
        "percentageOfNodesToScore": ours["percentageOfNodesToScore"],
        "profiles": [{"schedulerName": "stock", "pluginConfig": ignored}],
    }
    file.write_text(json.dumps(json.loads(file.read_text()) | alike))


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 5000])
    parser.add_argument("--pods", type=int, nargs="+", default=[500, 150], help="for each size")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, nargs="+", default=[4, 3], help="for each size")
    parser.add_argument("--waiting-rounds", type=int, default=1)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    sizes, rounds = arguments.nodes, arguments.rounds
    if min(len(arguments.pods), len(rounds)) < len(sizes) or sizes != sorted(sizes):
        parser.error("give --nodes from small to large, and --pods and --rounds for each")
    if min(arguments.pods) < 10 or min(arguments.waiting_rounds, *rounds, *sizes) < 1:
        parser.error("it takes at least a node, a round and 10 pods")
    return arguments


async def main(arguments):
    hollow.require_plugin_tickets()
    hollow.stop("agent", "kubelet", "containerd", "controllers", "scheduler", "gpuallot-scheduler")
    make_stock_alike()
    parts, targets, have = arguments.parts or PARTS, Targets(), 1
    async with hollow.api() as session:
        await session.delete("/api/v1/nodes/node1")
        await hollow.create(session, hollow.nodes([0], 2 * hollow.CARD_MIB))
        await pass_admitted_pods(session)
        admitted = await admit_workloads(session, WORKLOADS, max(arguments.pods))
        hollow.stop("control")
        sizes = zip(arguments.nodes, arguments.pods, arguments.rounds, strict=False)
        for nodes, count, rounds in sizes:
            await hollow.create(session, hollow.nodes(range(have, nodes)))
            have = nodes
            if "rates" in parts:
                workloads = {name: admitted[name][:count] for name in arguments.workloads}
                await rates(session, targets, nodes=nodes, workloads=workloads, rounds=rounds)
        if {"waiting", "needle"}.intersection(parts):
            async with running(OURS):
                if "waiting" in parts:
                    pods, rounds = admitted["shares"][:count], arguments.waiting_rounds
                    await waiting(session, targets, nodes=nodes, pods=pods, rounds=rounds)
                if "needle" in parts:
                    await needle(session, targets, nodes=nodes)
    return targets.missed


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(asyncio.run(main(read_arguments())))
