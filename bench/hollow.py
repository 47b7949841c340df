"""Nodes with no kubelet on the sandbox's real API server, for the scheduler's benchmarks."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

import aiohttp

CLUSTER = Path(os.environ.get("CLUSTER") or sys.exit("run this under: gpuallot demo --"))
PODS = "/api/v1/namespaces/default/pods"
CARDS, CARD_MIB = 8, 81920
CONTROL = "http://127.0.0.1:9395"


def require_plugin_tickets():
    config = json.loads((CLUSTER / "gpuallot.yaml").read_text())
    if config.get("claims", {}).get("tickets") != "plugin":
        sys.exit("this needs `demo --tickets plugin`; claims.py measures the default")


def start(*names):
    for name in names:
        subprocess.run([CLUSTER / "start", name], check=True)


def stop(*names):
    for name in names:
        subprocess.run([CLUSTER / "stop", name], check=True)


@asynccontextmanager
async def api():
    kubeconfig = json.loads((CLUSTER / "kubeconfig").read_text())
    async with aiohttp.ClientSession(
        kubeconfig["clusters"][0]["cluster"]["server"],
        headers={"Authorization": f"Bearer {kubeconfig['users'][0]['user']['token']}"},
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=CLUSTER / "ca.crt")),
        timeout=aiohttp.ClientTimeout(total=None),
        raise_for_status=True,
    ) as session:
        yield session


async def create(session, objects):
    """Each is a path and a body."""
    objects = iter(objects)

    async def work():
        for path, body in objects:
            async with session.post(path, json=body) as response:
                await response.read()

    await asyncio.gather(*(work() for _ in range(16)))


async def control_is_ready():
    async with aiohttp.ClientSession(CONTROL) as session:
        while True:
            try:
                async with session.get("/readyz") as response:
                    if response.ok:
                        return
            except aiohttp.ClientConnectionError:
                pass
            await asyncio.sleep(0.05)


def card_uuid(node, card):
    return f"GPU-{node:08}-0000-0000-0000-{card:012}"


def node_name(node):
    return f"gpu-pool-a-node-{node:05}"


def nodes(numbers, mib=CARD_MIB):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    room = {"cpu": "128", "memory": "1Ti", "pods": "110"}
    room |= {"nvidia.com/gpu": CARDS, "gpuallot.io/ticket": 32 * CARDS}
    for node in numbers:
        metadata = {"name": node_name(node), "labels": {"gpuallot.io/agent": "true"}}
        metadata["labels"]["zone"] = str(node % 3)
        cards = [
            {"uuid": card_uuid(node, card), "model": "NVIDIA H100", "memoryMiB": mib}
            | {"numa": card // 4, "minor": card, "nvswitchLinks": 18}
            for card in range(CARDS)
        ]
        kind = {"apiVersion": "gpuallot.io/v1alpha1", "kind": "GPUNode", "metadata": metadata}
        lease = {"renewTime": now, "leaseDurationSeconds": 86400}
        yield "/api/v1/nodes", {"metadata": metadata, "status": {"allocatable": room}}
        spec = {"cards": cards, "servesClaims": True}
        yield "/apis/gpuallot.io/v1alpha1/gpunodes", kind | {"spec": spec}
        leases = "/apis/coordination.k8s.io/v1/namespaces/gpuallot/leases"
        yield leases, {"metadata": metadata, "spec": lease}


def pod(name, limits, annotations=None, **spec):
    """About 3 kB as the API server returns it."""
    container = {
        "name": "main",
        "image": "localhost/busybox:1",
        "env": [{"name": f"SETTING_{n}", "value": f"value-{n}"} for n in range(8)],
        "resources": {"limits": limits | {"cpu": "2", "memory": "8Gi"}},
    }
    metadata = {"name": name, "labels": {"app": "bench"}, "annotations": annotations}
    # A node with no kubelet stays tainted as not ready.
    rest = {"tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 0}
    return {"metadata": metadata, "spec": {"containers": [container], **rest, **spec}}


def any_demand(chance):
    """Hardly two shares are alike, so no answer can be remembered."""
    if chance.random() < 0.25:
        return {"nvidia.com/gpu": chance.choice((1, 1, 1, 2))}
    memory = {"gpuallot.io/memory": f"{chance.randrange(1000, 40000)}Mi"}
    return memory | {"gpuallot.io/compute": chance.randrange(5, 50)}
