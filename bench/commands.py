"""How long the commands take: `--help`, `plan`, and the views of 1,000 nodes of eight cards.

The views are timed only inside `gpuallot demo`, whose cluster it fills with nodes that have no
kubelet. The rest needs no cluster.
"""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from targets import Targets

from gpuallot.kube import paths
from gpuallot.kube.client import Client
from gpuallot.kube.pods import timestamp
from gpuallot.model import names
from gpuallot.model.config import Config

NODES = int(os.environ.get("NODES", "1000"))
PODS_A_NODE = int(os.environ.get("PODS_A_NODE", "4"))
HELP_TARGET = 0.3
PLAN_NODES = 1250
PLAN_PODS_A_NODE = 12
PLAN_GROWTH_TARGET = 12
MIB = 81079
MODEL = "NVIDIA H100 80GB HBM3"
GPUALLOT = Path(sys.executable).with_name("gpuallot")
METRICS = f"http://127.0.0.1:{Config().control.metrics_port}"


def pod(name, limits, annotations=None, **spec):
    main = {"name": "main", "image": "localhost/busybox:1", "resources": {"limits": limits}}
    metadata = {"name": name, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"containers": [main], **spec}}


def machine(n):
    """A Node, and its GPUNode of eight cards."""
    metadata = {"name": f"gpu-node-{n:04}"}
    room = {"cpu": "96", "memory": "1Ti", "pods": "110"}
    uuids = [f"GPU-{n:08x}-0000-0000-0000-{index:012}" for index in range(8)]
    cards = [{"uuid": uuid, "model": MODEL, "memoryMiB": MIB} for uuid in uuids]
    ours = {"apiVersion": names.API_VERSION, "kind": "GPUNode", "metadata": metadata}
    node = {"kind": "Node", "metadata": metadata, "status": {"allocatable": room}}
    return node, ours | {"spec": {"cards": cards}}


def manifests_to_plan(nodes):
    """Empty nodes, and pods of many shapes that ask for a little more than the nodes have."""
    chance = random.Random(1)
    for n in range(nodes):
        yield from machine(n)
    for n in range(nodes * PLAN_PODS_A_NODE):
        share = {names.MEMORY: f"{chance.randint(2, 48)}Gi"}
        with_compute = share | {names.COMPUTE: chance.choice([10, 25, 50])}
        whole = {names.NVIDIA_GPU: chance.choice([1, 1, 1, 1, 1, 1, 2, 4])}
        [cards] = chance.choices([share, with_compute, whole, {}], weights=[40, 20, 34, 6])
        host = {"cpu": chance.choice([1, 2, 4, 8]), "memory": f"{chance.choice([4, 16, 64])}Gi"}
        yield {"kind": "Pod"} | pod(f"job-{n}", cards | host)


def objects_of(n):
    """What one node adds to the cluster, each with its path. Its pods leave every card in part."""
    node, gpu_node = machine(n)
    name = node["metadata"]["name"]
    uuids = [card["uuid"] for card in gpu_node["spec"]["cards"]]
    ours = {"apiVersion": names.API_VERSION, "metadata": {"name": name}}
    yield paths.NODES, {"apiVersion": "v1"} | node
    yield paths.GPU_NODES, gpu_node
    lease = {"renewTime": timestamp(), "leaseDurationSeconds": 3600}
    metadata = {"name": name, "labels": {names.AGENT_LABEL: "true"}}
    yield paths.leases(Config().namespace), {"metadata": metadata, "spec": lease}
    mib, uses = (40000 + n) * min(8, PODS_A_NODE) // PODS_A_NODE, {uuid: [] for uuid in uuids}
    for index in range(PODS_A_NODE):
        held = uuids[index % 8 :: PODS_A_NODE]
        parts = [{"uuid": uuid, "memoryMiB": mib, "compute": 0} for uuid in held]
        grant = {names.GRANT: json.dumps({"version": 1, "containers": {"main": parts}})}
        limits = {names.MEMORY: f"{mib}Mi", names.CARDS: len(held)}
        yield paths.pods("default"), pod(f"job-{n}-{index}", limits, grant, nodeName=name)
        use = {"namespace": "default", "pod": f"job-{n}-{index}", "container": "main"}
        for uuid in held:
            uses[uuid].append(use | {"memoryMiB": mib // 2, "compute": 40})
    used = [{"uuid": u, "memoryMiB": 20000, "compute": 40, "containers": uses[u]} for u in uuids]
    yield paths.GPU_REPORTS, ours | {"kind": "GPUReport", "spec": {"cards": used}}


def tally_of(made, n):
    """What an agent would have counted for that pod in an hour. Every third node's are idle."""
    parts = json.loads(made["metadata"]["annotations"][names.GRANT])["containers"]["main"]
    mib = parts[0]["memoryMiB"]
    main = {"cards": len(parts), "model": MODEL, "cardMiB": MIB, "grantedMiB": mib}
    main |= {"peakMiB": mib // 2, "computeSeconds": [600, 0, 0, 0, 0, 0, 0, 3000]}
    held, now = len(parts) * mib / MIB, time.time()
    return {key: made["metadata"][key] for key in ("uid", "namespace", "name")} | {
        "startedAt": now - 3600,
        "countedAt": now,
        "held": {MODEL: int(held * 10**6)},
        "seconds": {MODEL: {"granted": held * 3600, "busy": held * 1200}},
        "idleSeconds": 0 if n % 3 else 600,
        "containers": {"main": main},
    }


async def fill():
    # The grants are written here, which admission would forbid; and nothing else needs the CPU.
    script = """
        for part in control controllers scheduler gpuallot-scheduler; do $CLUSTER/stop $part; done
        kubectl delete mutatingwebhookconfiguration/gpuallot \
            validatingadmissionpolicybinding/gpuallot-grants && sleep 2
    """
    shell = await asyncio.create_subprocess_shell(script, stdout=subprocess.DEVNULL)
    await shell.wait()
    client = Client.connect(None)
    todo = iter(range(NODES))

    async def work():
        for n in todo:
            tallies = []
            for path, body in objects_of(n):
                if path == paths.GPU_REPORTS:
                    body["spec"]["pods"] = tallies
                made = await client.post(path, body)
                if path == paths.pods("default"):
                    tallies.append(tally_of(json.loads(made), n))

    await asyncio.gather(*(work() for _ in range(4)))
    waiter = pod("waiter", {names.MEMORY: "70Gi"}, tolerations=[{"operator": "Exists"}])
    await client.post(paths.pods("default"), waiter)
    await client.close()


def measure(label, work, runs):
    """The median, after a run that warms the caches. CPU time is that of our own children."""
    work()
    walls, before = [], os.times()
    for _ in range(runs):
        began = time.monotonic()
        work()
        walls.append(time.monotonic() - began)
    cpu = (sum(os.times()[2:4]) - sum(before[2:4])) / runs
    median = statistics.median(walls)
    print(f"{label:34}{median:6.2f} s" + (f", CPU {cpu:.2f} s" if cpu else ""), flush=True)
    return median


def command(arguments, runs=3):
    def run():
        status = subprocess.call([GPUALLOT, *arguments.split()], stdout=subprocess.DEVNULL)
        # `doctor` rightly finds that the webhook is gone.
        assert status == (arguments == "doctor"), arguments

    return measure(f"gpuallot {arguments}", run, runs)


def plan_seconds(nodes, runs):
    """The median processor time of `plan`, which a busy machine distorts less than the clock."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"kind": "List", "items": list(manifests_to_plan(nodes))}, file)
        file.flush()
        seconds = []
        for _ in range(runs):
            before = sum(os.times()[2:4])
            printed = subprocess.check_output([GPUALLOT, "plan", file.name], text=True)
            seconds.append(sum(os.times()[2:4]) - before)
    median = statistics.median(seconds)
    print(f"gpuallot plan, {nodes} nodes: CPU {median:.2f} s; {printed.splitlines()[-1]}")
    return median


def scrape():
    subprocess.run("$CLUSTER/start control", shell=True, check=True)
    for _ in range(300):
        try:
            urllib.request.urlopen(f"{METRICS}/readyz").close()
            break
        except OSError:
            time.sleep(0.2)
    measure("a scrape of control", lambda: urllib.request.urlopen(f"{METRICS}/metrics").read(), 5)


def main():
    targets = Targets()
    targets.check("--help, s", command("--help", runs=21), most=HELP_TARGET)
    tenth = plan_seconds(PLAN_NODES // 10, runs=5)
    growth = plan_seconds(PLAN_NODES, runs=3) / tenth
    targets.check("plan of ten times the input, times as long", growth, most=PLAN_GROWTH_TARGET)
    if "CLUSTER" in os.environ:
        asyncio.run(fill())
        print(f"With {NODES} nodes, {8 * NODES} cards and {NODES * PODS_A_NODE} pods:")
        tops = ("top --once", "top cards --once", "top --idle-for 5m --once")
        for arguments in (*tops, "suggest job-0-0", "explain waiter", "doctor"):
            command(arguments)
        scrape()
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
