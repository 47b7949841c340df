"""The agent against the real kubelet and containerd: its own check, and pods by other routes."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from builders import (
    GPU,
    TICKET,
    card_indices,
    container,
    deployment,
    gpu_node,
    grant_text,
    pod,
    share,
)
from claiming import use_plugin
from harness import CHECKPOINT, PODS, RefusedError, becomes, eventually, grant_of

NODE = "/api/v1/nodes/node1"
UNSCHEDULED = {"schedulerName": "nobody"}


def create_unscheduled(cluster, name, limits):
    cluster.create(pod(name, limits, **UNSCHEDULED))
    cluster.ungated(name)


def test_a_grant_that_would_overbook_waits_and_starts_unaided_or_goes_to_its_controller(cluster):
    cluster.use_cards(16384, agent={"evictAfterSeconds": 1})
    cluster.run(pod("first", share(10000)))
    create_unscheduled(cluster, "bare", share(10000))
    cluster.create(deployment(pod("owned", share(10000), **UNSCHEDULED)))

    def owned():
        return [
            p["metadata"]["name"] for p in cluster.get(PODS, labelSelector="app=owned")["items"]
        ]

    (victim,) = eventually(owned)
    for name in ("bare", victim):
        cluster.bind(name, grant_text(main=[(0, 10000, 0)]))
    cluster.held("bare", "the grant doesn't fit: it is for 10000 MiB")

    def evicted():
        with suppress(RefusedError):
            for name in ("bare", victim):
                cluster.nudge(name)
        time.sleep(0.4)
        return cluster.events(victim, "GPUEvicted")

    assert "6384 MiB" in eventually(evicted)[0]
    eventually(lambda: set(owned()) - {victim})
    assert "deletionTimestamp" not in cluster.pod("bare")["metadata"]
    cluster.delete("first")
    assert cluster.cards_seen(cluster.running("bare", seconds=100)) == [0]


def test_a_grant_that_is_not_what_the_pod_asked_for_is_not_carried_out(cluster):
    cluster.use_cards(16384)
    for name, cards, words in (
        ("more", [(0, 16000, 0)], "asks for 1000 MiB on 1 card, but was granted 16000 MiB"),
        ("elsewhere", [(7, 1000, 0)], "this node has no card"),
    ):
        create_unscheduled(cluster, name, share(1000))
        cluster.bind(name, grant_text(main=cards))
        cluster.held(name, words)
    assert not cluster.specs()


def test_pods_that_bypass_our_scheduler_get_their_grants_on_the_node(cluster):
    cluster.use_cards(16384, 16384)
    pinned = cluster.run(pod("pinned", {GPU: 1}, nodeName="node1"))
    create_unscheduled(cluster, "other", share(12000))
    binding = {"metadata": {"name": "other"}, "target": {"name": "node1"}}
    cluster.request("POST", f"{PODS}/other/binding", binding)
    other = cluster.running("other")
    assert card_indices(grant_of(pinned)) != card_indices(grant_of(other))
    assert cluster.audit() == {0: 1, 1: 1}
    cluster.create(pod("ours", share(12000)), pod("late", share(12000), nodeName="node1"))
    cluster.unbound("ours", "4384 MiB")
    cluster.held("late", "needs 12000 MiB on 1 card, and 0 of 2 cards fit")


@pytest.mark.long
def test_a_force_deleted_pods_card_is_not_handed_out_while_its_process_lives(cluster):
    cluster.use_cards(16384)
    # As process 1, sleep ignores SIGTERM, and so lives out its grace period.
    stubborn = cluster.run(pod("stubborn", share(16384), terminationGracePeriodSeconds=100))
    process = cluster.process(stubborn)
    cluster.delete("stubborn")
    eventually(lambda: cluster.events("stubborn", "Killing"))
    cluster.delete("stubborn", gracePeriodSeconds=0)
    cluster.create(pod("next", share(16384)))
    cluster.held("next", "a deleted pod's containers are still running")
    assert process.exists()
    cluster.sh(f"kill -s KILL {process.name}")
    cluster.running("next", nudge=True)
    assert not process.exists()


@pytest.mark.parametrize("tickets", ["auto", "plugin"])
def test_a_failed_card_withdraws_only_a_free_ticket(cluster, tickets):
    cluster.use_cards(*[16384] * 4)
    if tickets == "plugin":
        use_plugin(cluster)
    holder = cluster.run(pod("holder", {GPU: 1}))
    (held,) = cluster.cards_seen(holder)
    lost = (held + 1) % 4
    faults = {held: {"healthy": False}, lost: {"healthy": False, "fault": "lost"}}
    cluster.change_cards(gpu_node(*({"memoryMiB": 16384} | faults.get(n, {}) for n in range(4))))
    eventually(lambda: cluster.get(NODE)["status"]["capacity"][GPU] == "3")
    becomes(lambda: {c["minor"] for c in cluster.gpu_node()["cards"] if "fault" in c}, {held, lost})
    cluster.run(pod("two", {GPU: 2}))
    cluster.create(pod("sharer", share(100)))
    cluster.unbound("sharer", f"card {lost}: unhealthy (it doesn't answer the driver)")
    # The kubelet admits its pods again, and would fail one whose ticket was withdrawn.
    cluster.restart("kubelet")
    assert cluster.audit().total() == 3
    cluster.change_cards(gpu_node(*[16384] * 4))
    assert cluster.cards_seen(cluster.running("sharer")) == [lost]


def test_a_checkpoint_of_an_unknown_shape_holds_containers_back(cluster):
    cluster.use_cards(16384)
    use_plugin(cluster)
    gate = container("gate", command=["sh", "-c", "until [ -e /tmp/go ]; do sleep 0.1; done"])
    cluster.create(pod("gated", share(1000), initContainers=[gate]))

    def at_the_gate():
        statuses = (gated := cluster.pod("gated"))["status"].get("initContainerStatuses", ())
        return any("running" in status["state"] for status in statuses) and gated

    process = cluster.process(eventually(at_the_gate), "gate")
    checkpoint = cluster.path(CHECKPOINT)
    known = checkpoint.read_text()
    checkpoint.write_text(known.replace("PodDeviceEntries", "Entries"))
    try:
        (process / "root/tmp/go").touch()
        eventually(lambda: "container waits: can't read the kubelet's" in cluster.log("agent"))
        # The kubelet shows a reason only when it next looks at the pod.
        cluster.nudge("gated")
        cluster.held("gated", "can't read the kubelet's")
        assert not cluster.specs()
    finally:
        checkpoint.write_text(known)
    assert cluster.cards_seen(cluster.running("gated", nudge=True)) == [0]


def test_damaged_or_wiped_specs_free_nothing(cluster):
    cluster.use_cards(16384)
    cluster.run(pod("damaged", share(6000)))
    cluster.specs()[0].write_text('{"cdiVersion": "0.')
    wiped = cluster.run(pod("wiped", share(6000)))
    next(spec for spec in cluster.specs() if wiped["metadata"]["uid"] in spec.name).unlink()
    create_unscheduled(cluster, "third", share(6000))
    cluster.bind("third", grant_text(main=[(0, 6000, 0)]))
    cluster.held("third", "4384 MiB")
    assert cluster.audit() == {0: 2}


def test_a_name_that_an_old_plugin_left_at_zero_is_removed(cluster):
    cluster.use_cards(16384)
    left = {"tencent.com/vcuda-core": "0"}
    cluster.request("PATCH", f"{NODE}/status", {"status": {"capacity": left, "allocatable": left}})

    def removed():
        status = cluster.get(NODE)["status"]
        return not left.keys() & (status["capacity"].keys() | status["allocatable"].keys())

    eventually(removed)
    cluster.run(pod("old", {"tencent.com/vcuda-core": 10, "tencent.com/vcuda-memory": 4}))
    assert cluster.audit() == {0: 1}


def test_pods_are_kept_away_while_the_kubelet_still_serves_an_old_plugins_name(cluster):
    cluster.use_cards(16384)
    old_plugin = cluster.enter(sys.executable, str(Path(__file__).parent / "tools/old_plugin.py"))
    with subprocess.Popen(old_plugin, stdin=subprocess.PIPE):
        eventually(lambda: cluster.gpu_node().get("leftovers") == ["tencent.com/vcuda-memory"])
    try:
        cluster.create(pod("old", {"tencent.com/vcuda-core": 10, "tencent.com/vcuda-memory": 4}))
        cluster.unbound("old", "still knows tencent.com/vcuda-memory from a device plugin")
        assert cluster.cards_seen(cluster.run(pod("ours", share(1000)))) == [0]
        cluster.end("ours")
        eventually(lambda: not cluster.specs())
    finally:
        cluster.forget_plugins()
    assert cluster.cards_seen(cluster.running("old")) == [0]


def test_a_pod_that_came_before_the_first_registration_is_refused_by_the_guard(cluster):
    cluster.use_cards(16384)
    use_plugin(cluster)
    cluster.stop("kubelet")
    cluster.stop("agent")
    # A new node: the kubelet has never heard of us, and the driver is not installed yet.
    cluster.path(CHECKPOINT).unlink()
    cluster.path("/var/lib/gpuallot/gpunode.json").unlink()
    unknown = dict.fromkeys((GPU, TICKET))
    cluster.request(
        "PATCH", f"{NODE}/status", {"status": {"capacity": unknown, "allocatable": unknown}}
    )
    driver = cluster.path("/run/nvidia/driver")
    driver.rename(driver.with_name("later"))
    try:
        cluster.start("kubelet")
        assert cluster.cards_seen(cluster.run(pod("unseen", {GPU: 1}, nodeName="node1"))) == []
        cluster.start("agent")
        assert eventually(lambda: cluster.events("unseen", "GPUNotGranted"))
        eventually(lambda: "no NVIDIA driver" in cluster.gpu_node().get("closed", ""))
        cluster.create(pod("early", {GPU: 1}, nodeName="node1"))
        cluster.held("early", "before gpuallot's agent had registered")
    finally:
        driver.with_name("later").rename(driver)
