"""Running jobs depend on nothing of ours, and no restart loses or doubles a grant."""

import json
import threading
import time

import pytest

from builders import GPU, container, pod, share
from claiming import use_plugin
from extending import relayed
from harness import eventually, grant_of, is_running

HERE = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}


def residents(cluster):
    """Fills two of three cards, and leaves 6000 MiB of the third."""
    cluster.use_cards(*[16384] * 3)
    init = [container("init", share(1000), command=["true"])]
    names = ("whole", "full", "part")
    cluster.create(pod("whole", {GPU: 1}, **HERE), pod("part", share(10384)))
    cluster.create(pod("full", share(16384), initContainers=init))
    return {name: cluster.running(name) for name in names}


def assert_undisturbed(cluster, before):
    for name, old in before.items():
        new = cluster.running(name)
        assert cluster.container_id(new) == cluster.container_id(old)
        assert cluster.process(new).exists()
        assert grant_of(new) == grant_of(old)


def assert_exactly_free(cluster, name, mib, take):
    eventually(lambda: cluster.create(pod(f"too-big-{name}", share(mib + 1), **HERE)))
    cluster.unbound(f"too-big-{name}", f"{mib} MiB")
    cluster.create(pod(name, share(take)))
    cluster.running(name, seconds=90, nudge=True)


def test_a_share_that_the_stock_filters_turned_down_is_tried_when_a_node_grows_or_comes(
    cluster, add_node
):
    """Left alone, kube-scheduler would take five minutes."""
    add_node("spare", 200, cpu=0)
    for name, cpu in (("grows", 100), ("comes", 200)):
        cluster.create(pod(name, share(200) | {"cpu": cpu}))
        cluster.unbound(name, "2 Insufficient cpu")
    grown = {"status": {"allocatable": {"cpu": 100}}}
    cluster.request("PATCH", "/api/v1/nodes/spare/status", grown)
    eventually(lambda: grant_of(cluster.pod("grows")))
    add_node("new", 200, cpu=200)
    eventually(lambda: grant_of(cluster.pod("comes")))


def test_killing_one_part_disturbs_no_pod_and_loses_no_grant(cluster):
    before = residents(cluster)
    # The kubelet spares only running containers when it admits its pods again.
    cluster.create(pod("held", share(7000), nodeName="node1"))
    cluster.held("held", "needs 7000 MiB")
    for n, part in enumerate(("control", "agent", "kubelet", "containerd")):
        specs = cluster.specs()
        cluster.stop(part)
        time.sleep(2)
        assert all(cluster.process(running).exists() for running in before.values())
        cluster.restart(part)
        assert cluster.specs() == specs
        assert_exactly_free(cluster, f"after-{part}", 6000 - 1500 * n, take=1500)
        assert_undisturbed(cluster, before)
        assert sorted(cluster.audit().values()) == [1, 1, 2 + n]


@pytest.mark.long
def test_an_outage_of_the_api_server_stops_no_restart_and_hides_no_deletion(cluster):
    before = residents(cluster)
    phoenix = cluster.run(pod("phoenix", share(1000)))
    specs = cluster.specs()
    cluster.run(pod("gone", share(5000)))
    cluster.create(pod("held", share(7000), nodeName="node1"))
    cluster.held("held", "needs 7000 MiB")
    with relayed(cluster) as set_mode:
        set_mode("drop")
        cluster.end("gone")
        eventually(lambda: len(cluster.pods()) == 5 and cluster.specs() == specs)
        cluster.stop("apiserver")
        # A new agent has only what is on the node to go by.
        cluster.stop("agent")
        cluster.start("agent")
        eventually(lambda: "gpuallot_guard_connected 1" in cluster.metrics())
        cards = cluster.cards_seen(phoenix)
        successor = restarted_unseen(cluster, phoenix)
        assert eventually(lambda: cluster.cards_seen(successor)) == cards
        assert all(cluster.process(running).exists() for running in before.values())
        # A new API server remembers no earlier version, so resuming the watch gets a 410.
        cluster.start("apiserver")
        eventually(lambda: cluster.sh("kubectl get --raw /readyz") == "ok", 60)
        set_mode("pass")
        cluster.await_ready()
        eventually(lambda: "too old resource version" in cluster.log("control"))
        assert cluster.specs() == specs
        assert_exactly_free(cluster, "exact", 5000, take=5000)
    assert_undisturbed(cluster, before)
    assert sorted(cluster.audit().values()) == [1, 1, 3]


def restarted_unseen(cluster, running):
    """Kill the container. Its successor, as the API server would show it."""
    old = cluster.container_id(running)
    cluster.sh(f"ctr -n k8s.io tasks kill -s KILL {old}")

    def successor():
        labels = (
            'labels."io.kubernetes.pod.name"==phoenix,labels."io.kubernetes.container.name"==main'
        )
        made = cluster.sh(f"ctr -n k8s.io containers ls -q '{labels}'").split()
        tasks = (line.split() for line in cluster.sh("ctr -n k8s.io tasks ls").splitlines())
        return next((t[0] for t in tasks if t[0] in set(made) - {old} and "RUNNING" in t), None)

    new = {"name": "main", "containerID": f"//{eventually(successor, 90)}"}
    return {"status": {"containerStatuses": [new]}}


@pytest.mark.long
def test_a_planned_stop_closes_the_node_first_and_fails_no_pod(cluster):
    cluster.use_cards(*[16384] * 3)
    use_plugin(cluster)

    # After an outage of the API server the kubelet's watch may still be backing off, and a pod that
    # reaches it later than the agent's last two seconds fails.
    cluster.run(pod("heard"))

    def arrive():
        for n in range(25):
            cluster.create(pod(f"p{n}", share(100)))
            time.sleep(0.2)

    arrivals = threading.Thread(target=arrive)
    arrivals.start()
    eventually(lambda: len(cluster.pods()) >= 6)
    cluster.stop("agent", "TERM")
    assert cluster.gpu_node()["closed"] == "its agent is stopping"
    arrivals.join()
    cluster.restart("agent")
    for n in range(25):
        cluster.running(f"p{n}", seconds=120)
    assert cluster.audit().total() == 25


def test_a_new_agent_stays_registered_when_the_old_one_exits(cluster):
    before = residents(cluster)
    old = cluster.path("/run/cluster/agent.pid").read_text().strip()
    config = cluster.path("/run/cluster/gpuallot.yaml")
    original = json.loads(config.read_text())
    # In a cluster each has a pod's network of its own.
    original["agent"]["metricsPort"] = 9401
    config.write_text(json.dumps(original))
    cluster.start("agent")
    eventually(lambda: cluster.fetch("127.0.0.1:9401/readyz") == "ok\n")
    cluster.run(pod("during", share(1000)))
    cluster.sh(f"kill {old}; while [ -e /proc/{old} ]; do sleep 0.05; done")
    eventually(lambda: cluster.fetch("127.0.0.1:9401/readyz") == "ok\n")
    assert is_running(cluster.run(pod("after", share(1000))))
    assert_undisturbed(cluster, before)
    assert cluster.audit().total() == 5
