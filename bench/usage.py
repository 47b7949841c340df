"""How long `gpuallot usage` takes with 90 days of history, and what the accounts cost.

    gpuallot demo -- python bench/usage.py

The commands and control are timed on nodes that have no kubelet. The sizes and the load at 5,000
nodes are worked out from objects that are packed as control packs them, and need no cluster.
"""

import asyncio
import os
import random
import subprocess
import sys
import time
import uuid
from collections import Counter
from itertools import pairwise
from pathlib import Path

import aiohttp
import msgspec
from commands import command, machine
from targets import Targets

from gpuallot.accounting.folding import Folding, Sighting
from gpuallot.accounting.head import DAY, HOUR, MINUTE, Head, StoredPeriod, regrouped, settled_until
from gpuallot.accounting.packing import pack, unpack
from gpuallot.accounting.peaks import peaks_of, worth_keeping
from gpuallot.accounting.periods import Key, Period, label_text, packed, period_of
from gpuallot.accounting.tenants import NamespaceUse, packed_copies, packed_use, split_report
from gpuallot.control.accounts import copies
from gpuallot.control.accounts.store import ALWAYS, Store
from gpuallot.kube import paths
from gpuallot.kube.accounts import HEAD, opened
from gpuallot.kube.client import Client
from gpuallot.kube.pods import timestamp
from gpuallot.model import names
from gpuallot.model.config import Config
from gpuallot.model.objects import OwnerReference
from gpuallot.model.report import CardUse, ContainerUse, GPUReportSpec
from gpuallot.model.stored_use import GPUAccount
from gpuallot.model.tally import REPORT_SECONDS, CardSeconds, ContainerTally, PodTally
from gpuallot.model.usage import CARD

NODES = int(os.environ.get("NODES", "1000"))
LARGE_NODES = 5 * NODES
DAYS, NAMESPACES, PODS_A_NODE = 90, 300, 8
# For each node: workloads that run all the time, and jobs that come and go in a day.
SERVICES, JOBS_A_DAY = 1, 2
JOB_SECONDS = 4 * HOUR
MODEL = "NVIDIA H100 80GB HBM3"
WAYS = ("namespace", "queue", "workload", "model", "label:team")
TARGET_SECONDS = 2
# For the sizes, one period stands for so many.
STRIDE = 5


def workload(number, *, is_job):
    """Its namespace, kind, name and labels. A few namespaces have most of the workloads."""
    team = int(NAMESPACES * (number * 0.6180339887 % 1) ** 2)
    name = f"{'train' if is_job else 'serve'}-{number * 2654435761 % 2**32:08x}"
    labels = {"team": f"team-{team // 5}", "app": name, "user": f"user-{team}-{number % 4}"}
    return f"project-{team:03}", "job" if is_job else "deploy", name, labels


def periods_of(nodes, days, now, stride=1):
    """The periods that control would have by now, with cards that are 75% granted."""
    first = now // DAY * DAY - days * DAY
    hours = range(int(first), int(now - 3 * HOUR), HOUR)
    edges = [*hours, *range(hours[-1] + HOUR, int(now), MINUTE), now]
    groups = regrouped([StoredPeriod("", start, end) for start, end in pairwise(edges)], now)
    chance, gap, keys = random.Random(1), DAY / (JOBS_A_DAY * nodes), {}
    for group in groups[::stride]:
        start, end = group[0].start, group[-1].end
        running = [(n, False, end - start, 4) for n in range(SERVICES * nodes)]
        for n in range(int((start - JOB_SECONDS) / gap) + 1, int(end / gap)):
            running.append((n, True, min(end, n * gap + JOB_SECONDS) - max(start, n * gap), 6))
        rows = {}
        for number, is_job, seconds, cards in running:
            if number not in keys:
                space, kind, name, labels = workload(number, is_job=is_job)
                keys[number] = Key(
                    space, labels["team"], f"{kind}/{name}", MODEL, label_text(labels)
                )
            granted = seconds * cards * 1000 * chance.uniform(0.5, 1.5)
            rows[keys[number]] = round(granted), round(granted * chance.random())
        capacity = {MODEL: round(8 * nodes * (end - start) * 1000)}
        yield period_of(rows, start=start, end=end, capacity=capacity)


def report_of(node, nodes, now):
    chance, cards, pods = random.Random(node), [], []
    for card in machine(node)[1]["spec"]["cards"][:PODS_A_NODE]:
        space, _, name, labels = workload(chance.randrange(SERVICES * nodes), is_job=False)
        age, mib = chance.uniform(HOUR, 30 * DAY), chance.randrange(1000, 60000)
        bins = tuple(round(chance.uniform(0, age / 14), 1) for _ in range(14))
        tally = PodTally(
            uid=str(uuid.UUID(int=chance.getrandbits(128))),
            namespace=space,
            name=f"{name}-5d4f8c7b9-{chance.getrandbits(20):05x}",
            started_at=round(now - age),
            counted_at=round(now, 3),
            labels=labels | {"pod-template-hash": "5d4f8c7b9"},
            owner=OwnerReference("ReplicaSet", name=f"{name}-5d4f8c7b9", controller=True),
            held={MODEL: CARD * 3 // 4},
            seconds={MODEL: CardSeconds(round(age * 0.75, 3), round(age * chance.random(), 3))},
            idle_seconds=0,
            containers={"main": ContainerTally(1, MODEL, 81079, 60809, 75, False, mib, bins)},
        )
        pods.append(tally)
        use = ContainerUse(space, tally.name, "main", mib, 40)
        cards.append(CardUse(card["uuid"], mib, 40, containers=(use,)))
    return GPUReportSpec(timestamp(), tuple(cards), pods=tuple(pods))


def cursors_of(reports, now):
    folding = Folding(Head(0, 0, 0), {}, now)
    for tally in (tally for report in reports for tally in report.pods):
        folding.add(tally, queue=tally.labels["team"], seen=Sighting(holding=True))
    return folding.cursors()


async def fill_history(client, *, nodes, days, reports=()):
    """Replace the accounts. Control must not be running."""
    store, now = Store(client), time.time()
    before = await store.load(now)
    periods = [
        await store.write_period(period, packed(period), after=before)
        for period in periods_of(nodes, days, now)
    ]
    data = pack(cursors_of(reports, now))
    cursors = await store.write("cursors", data, after=before, needed_until=ALWAYS)
    head = Head(
        generation=before.generation + 1,
        began=periods[0].start,
        through=now,
        cards={MODEL: 8 * nodes},
        periods=tuple(periods),
        cursors=(cursors,),
    )
    await store.commit(head)
    await store.tidy(head, before.parts)


async def fill():
    client, now = Client.connect(None), time.time()
    reports = [report_of(node, NODES, now) for node in range(NODES)]

    def objects():
        for team in range(NAMESPACES):
            yield "POST", paths.NAMESPACES, {"metadata": {"name": f"project-{team:03}"}}
        for node, report in enumerate(reports):
            gpu_node = machine(node)[1]
            yield "POST", paths.GPU_NODES, gpu_node
            body = {"apiVersion": names.API_VERSION, "kind": "GPUReport", "spec": report}
            body["metadata"] = gpu_node["metadata"]
            yield "APPLY", f"{paths.GPU_REPORTS}/{gpu_node['metadata']['name']}", body

    async def work(todo):
        for verb, path, body in todo:
            await (client.apply if verb == "APPLY" else client.post)(path, body)

    todo = objects()
    await asyncio.gather(*(work(todo) for _ in range(4)))
    await fill_history(client, nodes=NODES, days=DAYS, reports=reports)
    await client.close()


async def has_copied(client):
    found = msgspec.json.decode(await client.get(f"{paths.GPU_ACCOUNTS}/{HEAD}"), type=GPUAccount)
    return opened(found, HEAD, Head).copied_until > 0


async def watch_control():
    """Its longest pause, from its start until it has stored a period and split the 90 days."""
    client, pauses = Client.connect(None), []
    url = f"http://127.0.0.1:{Config().control.metrics_port}/readyz"
    async with aiohttp.ClientSession() as session, asyncio.timeout(180):
        while not await has_copied(client):
            began = time.monotonic()
            try:
                async with session.get(url) as response:
                    pauses += [time.monotonic() - began] if response.ok else []
            except aiohttp.ClientConnectionError:
                pass
            await asyncio.sleep(0.1)
    await client.close()
    return max(pauses)


def stored(size):
    """As base64, with an object's metadata."""
    return size * 4 / 3 + 700


def print_costs(nodes):
    now = time.time()
    reports = [report_of(node, nodes, now) for node in range(nodes)]
    parts = {}
    for node, report in enumerate(reports):
        for namespace, part in split_report(report).items():
            parts.setdefault(namespace, {})[str(node)] = part
    periods = list(periods_of(nodes, DAYS, now, STRIDE))
    until = settled_until([StoredPeriod("", each.start, each.end) for each in periods], now)
    sizes, history, current = [], Counter(), Counter()
    for period in periods:
        data = packed(period)
        sizes += [stored(len(data))] * STRIDE
        for namespace, copy in packed_copies(unpack(data, Period)).items():
            (history if period.end <= until else current)[namespace] += len(copy) * STRIDE
    for namespace, own in parts.items():
        peaks = peaks_of(tally for part in own.values() for tally in part.pods)
        current[namespace] += len(packed_use(NamespaceUse(namespace, now, own, peaks)))
    cursors = stored(len(pack(cursors_of(reports, now))))
    peaks = stored(len(pack(worth_keeping(peaks_of(t for r in reports for t in r.pods), now))))
    histories, currents = [list(map(stored, each.values())) for each in (history, current)]
    report = sum(len(msgspec.json.encode(each)) for each in reports) / nodes
    copied = min(copies.WRITES_A_SECOND, copies.BYTES_A_SECOND * len(currents) / sum(currents))
    # Each commit writes and deletes a period, the cursors and the peaks, and replaces the head.
    committed = cursors + peaks + sizes[-1]
    print(
        f"Worked out for {nodes} nodes, {nodes * PODS_A_NODE} pods and {NAMESPACES} namespaces:\n"
        f"  GPUAccounts: {(sum(sizes) + cursors + peaks) / 1e6:.0f} MB, in periods "
        f"of at most {max(sizes) / 1e3:.0f} kB\n"
        f"  GPUUsages: {sum(histories + currents) / 1e6:.0f} MB, "
        f"the largest {max(histories + currents) / 1e3:.0f} kB\n"
        f"  control's commits: about 10 requests a minute, {committed / MINUTE / 1e3:.0f} kB/s\n"
        f"  control's copies: at most {copied:.1f} requests a second and "
        f"{copies.BYTES_A_SECOND / 1e3:.0f} kB/s, and {sum(histories) / 1e6:.0f} MB once an hour"
    )
    for state, seconds in ("steady", REPORT_SECONDS), ("moving", Config().agent.report_seconds):
        print(
            f"  agents' reports, with all use {state}: {nodes / seconds:.0f} requests a second, "
            f"{nodes * report / seconds / 1e3:.0f} kB/s, and the same to the leader's watch"
        )


def main():
    targets = Targets()
    if cluster := os.environ.get("CLUSTER"):
        for part in ("control", "agent", "controllers", "scheduler", "gpuallot-scheduler"):
            subprocess.run([f"{cluster}/stop", part], check=True)
        asyncio.run(fill())
        print(f"With {NODES} nodes, {NODES * PODS_A_NODE} pods and {DAYS} days:")
        for by in WAYS:
            seconds = command(f"usage --since {DAYS}d --by {by}")
            targets.check(f"  --by {by}, s", seconds, most=TARGET_SECONDS)
        for form in ("json", "csv"):
            seconds = command(f"usage --since {DAYS}d --by workload -o {form}")
            targets.check(f"  --by workload -o {form}, s", seconds, most=TARGET_SECONDS)
        subprocess.run([f"{cluster}/start", "control"], check=True)
        pause = asyncio.run(watch_control())
        status = Path(f"/proc/{Path(cluster, 'control.pid').read_text().strip()}/status")
        mib = int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
        print(f"control's longest pause {pause:.2f} s, and at most {mib:.0f} MiB", flush=True)
        subprocess.run([f"{cluster}/stop", "control"], check=True)
    print_costs(LARGE_NODES)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
