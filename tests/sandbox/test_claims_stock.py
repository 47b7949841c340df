"""Claims on a cluster with no feature gate, where a claim takes its cards whole."""

import pytest

from builders import GPU, gpu_node, pod, share
from claiming import CARDS, SLICES, claim, claiming, published, request
from harness import eventually, is_running, sandbox


@pytest.fixture(scope="module")
def cluster(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    with sandbox(folder, "--tickets", "auto", node=gpu_node(*[16384] * 3)) as running:
        yield running


def test_a_burst_of_claims_and_limits_gives_no_card_out_both_ways(cluster):
    devices = eventually(lambda: published(cluster, CARDS))
    assert [device["capacity"] for device in devices] == [{"memory": {"value": "16Gi"}}] * 3
    burst = []
    for n in range(3):
        limits = share(10000) if n else {GPU: 1}
        burst += [pod(f"l{n}", limits), claim(f"c{n}"), claiming(f"c{n}", f"c{n}")]
    cluster.create(*burst)
    eventually(lambda: sum(map(is_running, cluster.pods())) >= 3, 60)
    assert cluster.audit() == {0: 1, 1: 1, 2: 1}
    assert sum("nodeName" in each["spec"] for each in cluster.pods()) == 3
    assert "resourceClaims" in cluster.pod("l1")["spec"]
    cluster.remove_pods()


def test_admin_access_costs_nothing_and_nvidias_own_driver_is_left_its_name(cluster):
    label = {"resource.kubernetes.io/admin-access": "true"}
    cluster.request("PATCH", "/api/v1/namespaces/default", {"metadata": {"labels": label}})
    cluster.create(claim("look", request(admin=True)))
    assert len(cluster.cards_seen(cluster.run(claiming("look", "look")))) == 1
    cluster.run(pod("whole", {GPU: 3}))
    assert cluster.audit() == {0: 1, 1: 1, 2: 1}
    eventually(lambda: not published(cluster, CARDS))
    cluster.end("whole")
    eventually(lambda: published(cluster, CARDS))

    pool = {"name": "node1", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": CARDS, "nodeName": "node1", "pool": pool, "devices": [{"name": "gpu-0"}]}
    cluster.request("POST", SLICES, {"metadata": {"name": "theirs"}, "spec": spec})
    try:
        eventually(lambda: published(cluster, CARDS) == spec["devices"])
        registry = cluster.path("/var/lib/kubelet/plugins_registry")
        eventually(lambda: not list(registry.glob(f"*{CARDS}*")))
    finally:
        cluster.request("DELETE", f"{SLICES}/theirs")
    eventually(lambda: published(cluster, CARDS))
