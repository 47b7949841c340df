"""A node changes hands, or changes who decides, while its jobs run."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from builders import GPU, TICKET, card_indices, pod, share, uuid
from gpuallot.model.nvidia import DECIDER_LABEL, KEPT
from harness import eventually, grant_of

CORE, MEMORY = "tencent.com/vcuda-core", "tencent.com/vcuda-memory"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
VISIBLE = "NVIDIA_VISIBLE_DEVICES"


@contextmanager
def old_managers(cluster, core, tickets=0):
    """The node is theirs, and our webhook is not there yet."""
    ours = cluster.get(f"{WEBHOOKS}/gpuallot") | {"metadata": {"name": "gpuallot"}}
    cluster.request("DELETE", f"{WEBHOOKS}/gpuallot")
    cluster.label(old="yes")
    eventually(lambda: cluster.gpu_node().get("closed") == KEPT)
    tool = Path(__file__).parent / "tools/old_managers.py"
    command = cluster.enter(sys.executable, str(tool), uuid(0), uuid(1), core)
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE):
            cluster.offers({GPU: 1, TICKET: tickets, core: 100, MEMORY: 64})
            yield
    finally:
        cluster.label(old=None)
        cluster.request("POST", WEBHOOKS, ours)


def restarted(cluster, old):
    name = old["metadata"]["name"]
    current = partial(cluster.running, name, nudge=True)
    eventually(lambda: cluster.container_id(current()) != cluster.container_id(old))
    return cluster.running(name)


def kill(cluster, running):
    cluster.sh(f"ctr -n k8s.io tasks kill -s KILL {cluster.container_id(running)}")


@pytest.mark.parametrize(
    ("kind", "core"),
    [("auto", CORE), pytest.param("plugin", "example.com/hundredths", marks=pytest.mark.long)],
)
def test_a_node_goes_from_other_plugins_and_back_while_its_pods_run(
    cluster, serves_dra, kind, core
):
    cluster.use_cards(16384, 16384, 16384)
    parts = ["agent", *["control"] * (kind == "plugin")]
    peers = {"keepNodes": {"old": "yes"}, "resourceNames": {} if core == CORE else {core: CORE}}
    cluster.configure(*parts, claims={"tickets": kind}, peers=peers)
    wrong = {"tencent.com/predicate-gpu-idx-0": "2"}
    try:
        with old_managers(cluster, core):
            cluster.create(
                pod("whole", {GPU: 1}, nodeName="node1"),
                pod("part", {core: 60, MEMORY: 8}, annotations=wrong, nodeName="node1"),
            )
            before = {name: cluster.running(name) for name in ("whole", "part")}
            assert cluster.environment(before["whole"])[VISIBLE] == uuid(0)
            assert not any(map(grant_of, before.values()))
            cluster.label(old=None)
            eventually(lambda: "closed" not in cluster.gpu_node())
        eventually(lambda: all(grant_of(cluster.pod(name)) for name in before))
        grants = {name: grant_of(cluster.pod(name))["containers"]["main"] for name in before}
        assert grants == {
            "whole": [{"uuid": uuid(0), "memoryMiB": 16384, "compute": 100, "whole": True}],
            "part": [{"uuid": uuid(1), "memoryMiB": 2048, "compute": 60}],
        }
        cluster.offers({GPU: 3, TICKET: 96, core: 4096, MEMORY: 4096})
        eventually(
            lambda: (
                cluster.create(pod("x", share(1)), dryRun="All")["spec"]["schedulerName"]
                == "gpuallot"
            )
        )

        cluster.create(pod("new", {core: 50, MEMORY: 8}))
        assert cluster.cards_seen(cluster.running("new")) == [2]
        ours = cluster.run(pod("ours", share(1000, 50)))
        cluster.create(pod("twice", {GPU: 1}))
        cluster.unbound("twice")

        cluster.restart("kubelet")
        for name, old in before.items():
            assert cluster.container_id(cluster.running(name)) == cluster.container_id(old)
            kill(cluster, old)
        for card, (name, old) in enumerate(before.items()):
            before[name] = again = restarted(cluster, old)
            assert cluster.cards_seen(again) == [card]
            assert cluster.environment(again)[VISIBLE] == uuid(card)
            assert not cluster.events(name, "GPUUnguarded")

        cluster.delete("twice")
        with old_managers(cluster, core, tickets=0 if kind == "auto" and serves_dra else 2):
            kill(cluster, ours)
            assert cluster.cards_seen(restarted(cluster, ours)) == [2]
            for name, old in before.items():
                assert cluster.container_id(cluster.running(name)) == cluster.container_id(old)
            eventually(lambda: "default/ours" in cluster.sh("gpuallot doctor", False).stdout)
        cluster.await_ready()
    finally:
        cluster.remove_pods()


def test_the_decider_changes_and_no_card_is_given_twice(cluster, serves_dra):
    cluster.use_cards(16384, 16384, 16384)
    cluster.create(pod("share", share(1000)), pod("ticketed", {GPU: 1}))
    taken = {cluster.cards_seen(cluster.running(name))[0] for name in ("share", "ticketed")}
    try:
        cluster.label(**{DECIDER_LABEL: "kubelet"})
        # The card that a pod has whole, and the one that is free. A plugin's ticket stays too.
        cluster.offers({GPU: 2, TICKET: 0 if serves_dra else 1})
        chosen = cluster.run(pod("chosen", {GPU: 1}))
        assert {*cluster.cards_seen(chosen)} == {0, 1, 2} - taken
        assert card_indices(
            eventually(lambda: grant_of(cluster.pod("chosen")))
        ) == cluster.cards_seen(chosen)
    finally:
        cluster.label(**{DECIDER_LABEL: None})
    cluster.await_ready()
    cluster.run(pod("beside", share(1000)))
    assert sorted(cluster.audit().values()) == [1, 1, 2]
