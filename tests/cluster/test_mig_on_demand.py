"""Instances are made for limits and for claims, outlast a reboot, and go when they are idle."""

import re

import pytest
import yaml

from builders import GPU, gpu_node, pod, uuid
from claiming import CARDS, GLIBC, claim, claiming, published, successor, use_claims
from gpuallot.model.partitions import instance_id
from gpuallot.sandbox.driver import instances_made, wipe_instances
from harness import eventually, grant_of
from manual import blocks

H100 = {"model": "NVIDIA H100 80GB HBM3", "memoryMiB": 81559}
TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"


def profile_claim(name, profile, count):
    selector = {"cel": {"expression": f"device.attributes['{CARDS}'].profile == '{profile}'"}}
    exactly = {"deviceClassName": "mig.nvidia.com", "selectors": [selector], "count": count}
    return claim(name, {"name": "mig", "exactly": exactly})


def profiles_seen(cluster, running):
    return sorted(re.findall(r"MIG (\S+) Device", cluster.exec(running, "nvidia-smi")))


@pytest.fixture
def marked(dra, cluster):
    before = cluster.node
    use_claims(cluster, gpu_node(H100, H100), agent={"migIdleSeconds": 1})
    cluster.sh(blocks("docs/mig.md", "sh")[0])
    yield cluster
    cluster.label(**{"gpuallot.io/mig-on-demand": None})
    cluster.remove_pods()
    cluster.stop("agent")
    cluster.change_cards(before)


def test_instances_are_made_as_pods_need_them(marked):
    cluster, driver = marked, marked.path("/run/nvidia/driver")
    cluster.offers({"nvidia.com/mig-1g.10gb": 7, "nvidia.com/mig-7g.80gb": 1, GPU: 1})
    eventually(lambda: len(published(cluster, CARDS)) == 1 + 18)
    by_limit, template, by_claim = yaml.safe_load_all(blocks("docs/mig.md", "yaml")[0])
    for each in (by_limit, by_claim):
        each["spec"]["containers"][0] |= GLIBC
    cluster.create(by_limit, template)
    small = cluster.running("by-limit")
    assert grant_of(small)["containers"]["main"][0]["uuid"] == instance_id(uuid(0), "1g.10gb", 6)
    half = cluster.run(by_claim)
    assert [profiles_seen(cluster, each) for each in (small, half)] == [["1g.10gb"], ["3g.40gb"]]
    assert f"UUID: {cluster.environment(small)['GPUALLOT_CARDS']})" in cluster.exec(
        small, "nvidia-smi"
    )
    assert instances_made(driver) == [(0, "1g.10gb", 6), (0, "3g.40gb", 0)]
    assert "container waits" not in cluster.log("agent").rpartition("MIG mode switched on")[2]
    eventually(lambda: cluster.series("DCGM_FI_DEV_FB_USED", pod="by-limit", GPU_I_ID="0"))

    cluster.create(pod("large", {"nvidia.com/mig-4g.40gb": 1}))
    cluster.unbound("large", "room for 0 (card 0: granted as 3g.40gb)")
    cluster.delete("large")

    # The scheduler gives both of these the same slices, and only one pair has room.
    cluster.create(profile_claim("two", "1g.10gb", 2), profile_claim("one", "2g.20gb", 1))
    cluster.create(claiming("two", "two"), claiming("one", "one"))
    (winner,) = eventually(
        lambda: [name for name in ("one", "two") if "nodeName" in cluster.pod(name)["spec"]]
    )
    wanted = {"one": ["2g.20gb"], "two": ["1g.10gb"] * 2}
    assert profiles_seen(cluster, cluster.running(winner)) == wanted.pop(winner)
    cluster.unbound(*wanted)
    cluster.delete(*wanted)
    for name in (winner, "by-limit"):
        cluster.end(name)
    eventually(lambda: instances_made(driver) == [(0, "3g.40gb", 0)])
    assert not cluster.events("node1", "GPURepartitioned")[1:]

    # A reboot keeps the kubelet's checkpoint, and ends this model's MIG mode too.
    for part in ("agent", "kubelet", "containerd"):
        cluster.stop(part)
    cluster.sh(
        f"for f in {TASKS}/*/init.pid; do kill -s KILL $(cat $f); done; rm /run/cdi/*", False
    )
    wipe_instances(driver)
    cluster.start("containerd")
    cluster.start("kubelet")
    cluster.start("agent")
    assert profiles_seen(cluster, successor(cluster, half)) == ["3g.40gb"]
    assert instances_made(driver) == [(0, "3g.40gb", 0)]


@pytest.mark.long
def test_a_container_that_outlives_its_instance_does_not_keep_its_successor(marked):
    cluster, small = marked, "nvidia.com/mig-1g.10gb"

    def capabilities(running):
        return cluster.exec(running, "ls /dev/nvidia-caps")

    cluster.offers({small: 7})
    old = cluster.run(pod("old", {small: 1}, restartPolicy="Always"))
    held = capabilities(old)
    wipe_instances(cluster.path("/run/nvidia/driver"))
    cluster.create(pod("new", {small: 1}))
    new = cluster.running("new", nudge=True)
    assert capabilities(new) == held
    (message,) = eventually(lambda: cluster.events("old", "GPUTakenBack"))
    assert "its MIG instance was lost" in message
    assert capabilities(successor(cluster, old)) != held
    assert cluster.container_id(cluster.running("new")) == cluster.container_id(new)
