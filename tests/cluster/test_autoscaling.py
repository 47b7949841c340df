"""Stand-ins and the label of free cards, as the stock scheduler judges them."""

import pytest

from builders import GPU, pod, share
from harness import PATHS, eventually, samples_of
from manual import run_by

OTHERS = {"nodeSelector": {"test": "other"}}
STAND_INS = PATHS["Pod"].format("gpuallot")
CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"
STATUS = "cluster-autoscaler-status"
# HAMi's label keeps a pod with the stock scheduler.
STOCK = {"hami.io/webhook": "ignore"}


@pytest.fixture
def autoscaler(cluster):
    """Leave the mark by which Cluster Autoscaler is known."""
    yield lambda: cluster.request("POST", CONFIG_MAPS, {"metadata": {"name": STATUS}})
    cluster.http.delete(f"{CONFIG_MAPS}/{STATUS}")


def stand_ins(cluster):
    return cluster.get(STAND_INS)["items"]


def bound(cluster, name):
    return eventually(lambda: cluster.pod(name)["spec"].get("nodeName"))


def fill_with_shares(cluster, node):
    # A kubelet would have set it, and an anti-affinity needs it.
    labels = {"kubernetes.io/hostname": node}
    cluster.request("PATCH", f"{PATHS['Node']}/{node}", {"metadata": {"labels": labels}})
    for card in range(2):
        cluster.create(pod(f"{node}-{card}", share(9000), nodeSelector={"name": node}))
        bound(cluster, f"{node}-{card}")


def test_waiting_work_gets_stand_ins_that_fit_only_new_nodes(cluster, add_node, autoscaler):
    def asked():
        pods = stand_ins(cluster)
        assert all("Unschedulable" in str(p["status"]) for p in pods)
        return [p["spec"]["containers"][0]["resources"]["limits"][GPU] for p in pods]

    add_node("a", 10000, 10000)
    fill_with_shares(cluster, "a")
    cluster.create(*(pod(f"share-{n}", share(5000), **OTHERS) for n in range(4)))
    cluster.unbound("share-3")
    assert not stand_ins(cluster)
    autoscaler()
    eventually(lambda: asked() == ["1", "1"])
    # The stock filters, which are the autoscalers' too, find the whole card free.
    cluster.create(pod("whole", {GPU: 1}, **OTHERS))
    cluster.unbound("whole", "in use by 1 share")
    eventually(lambda: asked() == ["1", "1", "1"])
    assert cluster.sh(run_by(__file__, "docs/autoscaling.md")).count("Pending") == 3
    page = cluster.fetch("127.0.0.1:9395/metrics")
    assert sum(value for _, value in samples_of(page, "gpuallot_waiting_pods")) == 5

    spec = stand_ins(cluster)[0]["spec"] | {"schedulerName": "default-scheduler"}
    metadata = {"name": "judged", "labels": STOCK}
    cluster.create({"kind": "Pod", "metadata": metadata, "spec": spec})
    cluster.unbound("judged", "didn't match pod anti-affinity rules")
    # Closed, so that the waiting pods stay off it.
    add_node("new", 10000, 10000, closed="for the stock scheduler")
    assert bound(cluster, "judged") == "new"

    add_node("b", 10000, 10000)
    add_node("c", 10000, 10000)
    eventually(lambda: not stand_ins(cluster))
    assert {bound(cluster, name) for name in ("share-0", "share-3", "whole")} <= {"b", "c"}


def test_another_scheduler_takes_no_card_that_holds_shares_for_free(cluster, add_node):
    add_node("a", 10000, 10000)
    fill_with_shares(cluster, "a")
    whole = pod("whole", {GPU: 1}, **OTHERS)
    whole["metadata"]["labels"] = STOCK
    cluster.create(whole)
    cluster.unbound("whole", "didn't match pod anti-affinity rules")
    cluster.delete("a-1", gracePeriodSeconds=0)
    assert bound(cluster, "whole") == "a"
