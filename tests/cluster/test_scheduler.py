"""The extender behind the real kube-scheduler: many nodes, waking, and a watch that fails."""

import pytest

from builders import GPU, grant_text, pod, share
from extending import extender, relayed
from gpuallot.scheduling.overflow import head_of_line
from harness import GPU_NODES, PATHS, PODS, becomes, eventually, grant_of, samples_of

WOKEN = "gpuallot.io/woken-at"
ROOM = "gpuallot.io/room"
OTHERS = {"nodeSelector": {"test": "other"}}


def node_of(cluster, manifest):
    name = cluster.create(manifest)["metadata"]["name"]
    return eventually(lambda: cluster.pod(name)["spec"].get("nodeName"))


def test_policies_rank_nodes_and_a_soft_affinity_still_counts(cluster, add_node):
    def asking(name, policy, **spec):
        return pod(name, share(2000), annotations={"gpuallot.io/policy": policy}, **OTHERS, **spec)

    for name in ("a", "b", "c"):
        add_node(name, 10000)
    assert node_of(cluster, pod("on-a", share(1000), nodeSelector={"name": "a"})) == "a"
    assert node_of(cluster, pod("on-b", share(3500), nodeSelector={"name": "b"})) == "b"
    assert node_of(cluster, pod("on-c", share(100), nodeSelector={"name": "c"})) == "c"
    assert node_of(cluster, asking("packed", "pack")) == "b"
    assert node_of(cluster, asking("spread", "spread")) == "c"
    assert node_of(cluster, asking("fitted", "fit")) == "b"
    term = {"matchExpressions": [{"key": "name", "operator": "In", "values": ["a"]}]}
    preferred = [{"weight": 1, "preference": term}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    assert node_of(cluster, asking("partial", "pack", affinity=affinity)) == "a"
    # So do another pod's wishes about this one, and a node's.
    term = {"labelSelector": {"matchLabels": {"app": "noisy"}}, "topologyKey": "name"}
    preferred = [{"weight": 1, "podAffinityTerm": term}]
    affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    assert node_of(cluster, pod("quiet", share(1), nodeSelector={"name": "b"}, affinity=affinity))
    noisy = asking("noisy", "pack")
    noisy["metadata"]["labels"] = {"app": "noisy"}
    assert node_of(cluster, noisy) == "a"
    taint = {"key": "leaving", "effect": "PreferNoSchedule"}
    cluster.request("PATCH", "/api/v1/nodes/b", {"spec": {"taints": [taint]}})
    probe = {"Pod": asking("probe", "pack"), "NodeNames": ["a", "b", "c"]}
    eventually(lambda: len(extender(cluster, "choose", probe)["NodeNames"]) == 3)
    assert node_of(cluster, asking("wary", "pack")) == "a"


def test_the_one_fitting_node_of_many_is_found_and_refusals_stay_short(cluster, add_node):
    for n in range(220):
        add_node(f"small-{n}", 1000 + n)
    add_node("large", 40000)
    assert [node_of(cluster, pod(f"p{n}", share(4000), **OTHERS)) for n in range(10)] == [
        "large"
    ] * 10
    cluster.create(pod("too-many", share(4000), **OTHERS))
    reason = cluster.unbound("too-many", "218 too little free GPU memory")
    assert "small-219" in reason
    assert len(reason) < 1024


def test_a_burst_is_packed_with_no_failed_bind(cluster, add_node):
    def failed():
        page = cluster.fetch("127.0.0.1:9395/metrics")
        return samples_of(page, "gpuallot_bindings_total", outcome="refused")

    for n in range(12):
        add_node(f"n{n}", 10000)
    before = failed()
    cluster.stop("gpuallot-scheduler")
    cluster.create(*(pod(f"p{n}", share(5000), **OTHERS) for n in range(20)))
    cluster.start("gpuallot-scheduler")
    eventually(lambda: all(map(grant_of, cluster.pods())))
    assert len({each["spec"]["nodeName"] for each in cluster.pods()}) == 10
    assert failed() == before


def test_a_routed_pod_without_gpus_keeps_off_the_cpu_that_cards_need(cluster, add_node):
    def plain(name):
        return pod(name, {"cpu": 6}, schedulerName="gpuallot", **OTHERS)

    add_node("lean", *[10000] * 4, cpu=16)
    add_node("rich", 10000, cpu=12)
    assert node_of(cluster, pod("gpu", {GPU: 1, "cpu": 4}, nodeSelector={"name": "rich"}))
    # So that it forgets the pods of other tests.
    cluster.restart("control")
    # The stock scheduler would take "lean", which is emptier.
    assert node_of(cluster, plain("first")) == "rich"
    add_node("no-cards", cpu=7)
    # Once this is bound, the scheduler knows that node.
    node_of(cluster, pod("scout", schedulerName="gpuallot", nodeSelector={"name": "no-cards"}))
    assert node_of(cluster, plain("second")) == "no-cards"


def test_only_pods_that_now_fit_are_woken(cluster, add_node):
    add_node("a", 10000, closed="maintenance")
    cluster.create(pod("fits", share(8000), **OTHERS), pod("too-big", share(90000), **OTHERS))
    cluster.unbound("fits", "closed to GPU pods: maintenance")
    cluster.unbound("too-big")
    # Nothing that kube-scheduler watches changes, so only a wake-up beats its five minutes.
    cluster.request("PATCH", f"{GPU_NODES}/a", {"spec": {"closed": None}})
    eventually(lambda: grant_of(cluster.pod("fits")))
    assert WOKEN in cluster.pod("fits")["metadata"]["annotations"]
    assert WOKEN not in cluster.pod("too-big")["metadata"].get("annotations", {})


def test_a_long_line_waits_behind_a_gate_is_told_why_and_moves_up(cluster, add_node):
    def gates(name):
        return [gate["name"] for gate in cluster.pod(name)["spec"].get("schedulingGates", ())]

    add_node("a", 10000, closed="maintenance")
    cluster.create(*(pod(f"head{n}", share(90000), **OTHERS) for n in range(head_of_line(2))))
    # Some of a quick burst are gated for a moment, and those come out in any order.
    for n in range(head_of_line(2)):
        cluster.unbound(f"head{n}")
    cluster.create(pod("fits-later", share(8000), **OTHERS), pod("never", share(90000), **OTHERS))
    assert ROOM in gates("fits-later")
    (told,) = eventually(lambda: cluster.events("fits-later", "GPUWaiting"))
    assert "closed to GPU pods: maintenance" in told
    cluster.request("PATCH", f"{GPU_NODES}/a", {"spec": {"closed": None}})
    eventually(lambda: grant_of(cluster.pod("fits-later")))
    assert ROOM in gates("never")
    cluster.request("DELETE", f"{PODS}/head0")
    cluster.unbound("never", "90000 MiB")


def test_a_pod_refused_before_control_restarted_is_still_woken(cluster, add_node):
    add_node("a", 10000, closed="maintenance")
    cluster.create(pod("patient", share(8000), **OTHERS))
    cluster.unbound("patient", "maintenance")
    cluster.stop("control")
    cluster.request("PATCH", f"{GPU_NODES}/a", {"spec": {"closed": None}})
    cluster.start("control")
    assert eventually(lambda: cluster.pod("patient")["spec"].get("nodeName")) == "a"


def test_a_node_whose_lease_lapses_takes_no_pods(cluster, add_node):
    add_node("a", 10000, lease_seconds=1)
    probe = {"Pod": pod("probe", share(100)), "NodeNames": ["a"]}
    eventually(lambda: "Lease" in str(extender(cluster, "filter", probe)))
    cluster.create(pod("p", share(100), **OTHERS))
    cluster.unbound("p", "stopped renewing its Lease")
    cluster.request("PATCH", f"{PATHS['Lease']}/a", {"spec": {"leaseDurationSeconds": 3600}})
    assert eventually(lambda: cluster.pod("p")["spec"].get("nodeName")) == "a"


def test_a_grant_of_an_unknown_version_blocks_the_node(cluster):
    cluster.use_cards(16384, 16384)
    cluster.create(pod("future", share(100), schedulerName="nobody"))
    cluster.bind("future", grant_text(main=[(0, 100, 0)]).replace('"version": 1', '"version": 2'))
    cluster.held("future", "version 2")
    cluster.create(pod("present", share(100)))
    cluster.unbound("present", "default/future may hold any card")


@pytest.mark.long
def test_a_binding_of_unknown_fate_and_a_missed_deletion_are_both_settled(cluster, add_node):
    """Together, since control takes a quarter of a minute to be sure of each."""

    def takers(node):
        probe = {"Pod": pod("probe", share(100)), "NodeNames": [node]}
        return extender(cluster, "filter", probe)["NodeNames"]

    cluster.use_cards(*[81920] * 8)
    for name in "ab":
        add_node(name, 16384)
    cluster.create(pod("marker", share(16384), schedulerName="nobody"))
    unsure = cluster.create(pod("unsure", share(16384), schedulerName="nobody"))
    for name in ("marker", "unsure"):
        cluster.ungated(name)
    here = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}
    cluster.run(pod("first", {GPU: 8}, **here))
    with relayed(cluster) as set_mode:
        set_mode("drop")
        bind = {"PodName": "unsure", "PodNamespace": "default", "Node": "a"}
        bind["PodUID"] = unsure["metadata"]["uid"]
        assert "can't be reached" in extender(cluster, "bind", bind)["Error"]
        set_mode("pass")
        assert takers("a") == []
        # Once control has seen this pod on its card, its watch is back.
        cluster.bind("marker", grant_text(main=[(0, 16384, 0)]), "b")
        eventually(lambda: takers("b") == [])
        # The connections stay open and say nothing, which is the hardest cut to notice.
        set_mode("mute")
        cluster.end("first")
        eventually(lambda: not cluster.get(PODS, fieldSelector="metadata.name=first")["items"])
        set_mode("pass")
        cluster.create(pod("second", {GPU: 8}, **here))
        assert cluster.cards_seen(cluster.running("second")) == [*range(8)]
        eventually(lambda: takers("a") == ["a"])


def test_a_pod_deleted_before_its_binding_leaves_nothing_booked(cluster):
    cluster.use_cards(16384)
    doomed = cluster.create(pod("doomed", share(16384), schedulerName="nobody"))
    cluster.ungated("doomed")
    probe = {"Pod": doomed, "NodeNames": ["node1"]}
    becomes(lambda: extender(cluster, "filter", probe)["NodeNames"], ["node1"])
    # A finalizer keeps it in control's view, so the cards are booked and the Binding then fails.
    cluster.request("PATCH", f"{PODS}/doomed", {"metadata": {"finalizers": ["example.com/hold"]}})
    cluster.delete("doomed")
    bind = {"PodName": "doomed", "PodNamespace": "default", "Node": "node1"}
    bind["PodUID"] = doomed["metadata"]["uid"]
    assert "being deleted" in extender(cluster, "bind", bind)["Error"]
    try:
        cluster.create(*(pod(f"small-{n}", share(1600)) for n in range(10)))
        eventually(lambda: sum(bool(grant_of(p)) for p in cluster.pods()) == 10, 10)
    finally:
        cluster.request("PATCH", f"{PODS}/doomed", {"metadata": {"finalizers": None}})


def test_an_idle_agent_writes_no_node_and_no_gpunode(cluster):
    def versions():
        node = cluster.get("/api/v1/nodes/node1")["metadata"]
        gpus = cluster.get(f"{GPU_NODES}/node1")["metadata"]
        assert gpus["ownerReferences"][0]["uid"] == node["uid"]
        return node["annotations"], node["labels"], gpus["resourceVersion"]

    def renewal():
        return cluster.get(f"{PATHS['Lease']}/node1")["spec"]["renewTime"]

    def is_still_through_a_renewal():
        before, last = versions(), renewal()
        eventually(lambda: renewal() != last)
        return versions() == before

    # Control may still be relabelling the node for an earlier test's pods, but only once.
    assert is_still_through_a_renewal() or is_still_through_a_renewal()


def test_stock_preemption_evicts_only_where_that_frees_a_usable_card(cluster):
    cluster.use_cards(16384)
    urgent = {"priorityClassName": "system-cluster-critical"}
    victim = cluster.run(pod("victim", {GPU: 1}))
    cluster.create(pod("picky", {GPU: 1}, annotations={"gpuallot.io/models": "H100"}, **urgent))
    cluster.unbound("picky", "Insufficient nvidia.com/gpu")
    assert "nominatedNodeName" not in cluster.pod("picky")["status"]
    assert "deletionTimestamp" not in cluster.pod("victim")["metadata"]
    assert grant_of(cluster.run(pod("content", {GPU: 1}, **urgent))) == grant_of(victim)


def test_our_scheduler_leaves_the_clusters_own_lease_alone(shared_cluster):
    leases = shared_cluster.get("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases")
    assert "kube-scheduler" not in [lease["metadata"]["name"] for lease in leases["items"]]
