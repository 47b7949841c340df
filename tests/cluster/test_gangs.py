"""Gangs behind the real kube-scheduler: gate, plan and barrier, and what happens when one fails."""

from contextlib import suppress

import pytest

from builders import GPU, grant_text, pod, share
from claiming import by_claim, claim, claiming, use_claims, use_plugin
from harness import PATHS, PODS, RefusedError, eventually, grant_of

CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
OTHERS = {"nodeSelector": {"test": "other"}}
HERE = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}
CARD = {GPU: 1}
CARDS = [16384] * 2


def join(manifest, gang, size, **annotations):
    metadata = manifest["metadata"]
    metadata["labels"] = {"gpuallot.io/gang": gang}
    metadata["annotations"] = {"gpuallot.io/gang-size": str(size)} | annotations
    return manifest


def gang(name, size, limits=CARD, **spec):
    return [join(pod(f"{name}-{n}", limits, **(OTHERS | spec)), name, size) for n in range(size)]


def nodes_of(cluster, name):
    """Of the gang's members by name, with None for each that is not bound."""
    pods = cluster.get(PODS, labelSelector=f"gpuallot.io/gang={name}")["items"]
    return [each["spec"].get("nodeName") for each in pods]


def bound(cluster, name):
    return eventually(lambda: all(nodes := nodes_of(cluster, name)) and nodes)


def told(cluster, name, words, reason="JobWaiting"):
    return cluster.told(name, reason, words)


def remove(cluster, name):
    selected = {"labelSelector": f"gpuallot.io/gang={name}", "gracePeriodSeconds": 0}
    cluster.request("DELETE", PODS, params=selected)


def terminating(cluster):
    pods = (each["metadata"] for each in cluster.pods())
    return sorted(each["name"] for each in pods if "deletionTimestamp" in each)


@pytest.fixture
def urgent(cluster):
    with suppress(RefusedError):
        cluster.request("POST", CLASSES, {"metadata": {"name": "high"}, "value": 9})
    eventually(lambda: cluster.create(pod("probe", priorityClassName="high"), dryRun="All"))
    return {"priorityClassName": "high"}


def test_of_two_interleaved_gangs_one_runs_and_then_the_other(cluster, add_node):
    for name in "ab":
        add_node(name, *CARDS)
    first, second = gang("first", 4), gang("second", 4)
    cluster.create(*(each for pair in zip(first[:3], second[:3], strict=True) for each in pair))
    told(cluster, "first-0", "3 of 4 members exist")
    # The six that wait hold nothing.
    cluster.create(pod("single", {GPU: 2}, **OTHERS))
    eventually(lambda: grant_of(cluster.pod("single")))
    cluster.delete("single", gracePeriodSeconds=0)
    cluster.create(first[3], second[3])
    assert sorted(bound(cluster, "first")) == [*"aabb"]
    told(cluster, "second-0", "there is no room for it")
    assert not any(nodes_of(cluster, "second"))
    assert [cluster.events(f"second-{n}", "JobWaiting") for n in (1, 2, 3)] == [[]] * 3
    remove(cluster, "first")
    assert sorted(bound(cluster, "second")) == [*"aabb"]
    # A replacement goes alone, also beside a member that has succeeded.
    cluster.request("PATCH", f"{PODS}/second-0/status", {"status": {"phase": "Succeeded"}})
    cluster.delete("second-1", gracePeriodSeconds=0)
    cluster.create(second[1])
    bound(cluster, "second")


@pytest.mark.parametrize(
    "tickets",
    [
        "spec",
        pytest.param("status", marks=pytest.mark.long),
        pytest.param("plugin", marks=pytest.mark.long),
    ],
)
def test_a_gang_of_unlike_members_runs_on_the_kubelets_node(cluster, request, tickets):
    cluster.use_cards(*CARDS)
    if tickets == "plugin":
        use_plugin(cluster)
    else:
        request.getfixturevalue("dra")
    if tickets == "status":
        cluster.configure("agent", "control", claims={"namedIn": "status"})
    asks = {"launcher": {"cpu": "10m"}, "whole": CARD, "part": share(4000)}
    cluster.create(*(join(pod(name, limits, **HERE), "mixed", 3) for name, limits in asks.items()))
    seen = {name: cluster.cards_seen(cluster.running(name)) for name in asks}
    assert seen["launcher"] == []
    assert by_claim(cluster.pod("whole")) == (tickets != "plugin")
    assert sorted(seen["whole"] + seen["part"]) == [0, 1]
    told(cluster, "launcher", "3 members on 1 node", "JobStarted")


def test_no_member_is_bound_until_all_pass_the_stock_filters(cluster, add_node):
    """Control knows nothing of spread constraints, so its plan puts both members on one node."""
    add_node("a", *CARDS)
    spread = {
        "maxSkew": 1,
        "minDomains": 2,
        "topologyKey": "name",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"gpuallot.io/gang": "apart"}},
    }
    cluster.create(*gang("apart", 2, topologySpreadConstraints=[spread]))
    told(cluster, "apart-0", "kube-scheduler")
    assert nodes_of(cluster, "apart") == [None, None]
    cluster.create(pod("single", {GPU: 2}, **OTHERS))
    eventually(lambda: grant_of(cluster.pod("single")))
    add_node("b", *CARDS)
    cluster.delete("single", gracePeriodSeconds=0)
    assert sorted(bound(cluster, "apart")) == [*"ab"]


def test_a_gang_evicts_a_whole_gang_also_through_a_change_of_leader(cluster, add_node, urgent):
    for name in "ab":
        add_node(name, *CARDS)
    cluster.create(*gang("low", 4))
    bound(cluster, "low")
    # No eviction would make room for these, so there is none.
    cluster.create(*gang("huge", 5, **urgent))
    told(cluster, "huge-0", "even in an empty cluster")
    assert terminating(cluster) == []
    cluster.create(*gang("high", 3, **urgent))
    eventually(lambda: terminating(cluster) == [f"low-{n}" for n in range(4)])
    told(cluster, "low-3", "for gang default/high, whose priority is 9", "Preempted")
    cluster.stop("control")
    remove(cluster, "low")
    cluster.start("control")
    bound(cluster, "high")


def test_an_urgent_pod_takes_no_single_member(cluster, add_node, urgent):
    for name in "ab":
        add_node(name, 16384)
    cluster.create(*gang("low", 2))
    bound(cluster, "low")
    cluster.create(pod("urgent", CARD, **OTHERS, **urgent))
    eventually(lambda: terminating(cluster) == ["low-0", "low-1"])
    remove(cluster, "low")
    eventually(lambda: grant_of(cluster.pod("urgent")))


def test_a_new_leader_completes_a_gang_that_is_bound_in_part_first(cluster, add_node):
    add_node("a", *CARDS, closed="maintenance")
    cluster.create(pod("older", CARD, **OTHERS), *gang("torn", 2))
    cluster.unbound("older", "maintenance")
    told(cluster, "torn-0", "waits")
    cluster.stop("control")
    # As a leader leaves it that dies between two Bindings.
    planned = {"annotations": {"gpuallot.io/planned-at": "2026-01-01T00:00:00Z"}}
    for name in ("torn-0", "torn-1"):
        lifted = {"metadata": planned, "spec": {"schedulingGates": None}}
        cluster.request("PATCH", f"{PODS}/{name}", lifted)
    cluster.bind("torn-0", grant_text(main=[(0, 16384, 100)]), "a")
    cluster.request("PATCH", f"{PATHS['GPUNode']}/a", {"spec": {"closed": None}})
    cluster.start("control")
    assert bound(cluster, "torn") == ["a", "a"]
    assert "nodeName" not in cluster.pod("older")["spec"]


@pytest.mark.usefixtures("dra")
def test_members_with_their_own_claims_wait_with_nothing_allocated(cluster):
    def allocated():
        claims = cluster.get(PATHS["ResourceClaim"].format("default"))["items"]
        ours = (each for each in claims if each["metadata"]["name"] in ("c0", "c1"))
        return [each["metadata"]["name"] for each in ours if "allocation" in each["status"]]

    cluster.use_cards(*CARDS)
    use_claims(cluster, cluster.node)
    cluster.run(pod("first", CARD, **HERE))
    cluster.create(claim("c0"), claim("c1"))
    cluster.create(*(join(claiming(f"m{n}", f"c{n}", **HERE), "claims", 2) for n in range(2)))
    told(cluster, "m0", "there is no room for it")
    assert allocated() == []
    cluster.end("first")
    assert sorted(cluster.cards_seen(cluster.running(f"m{n}")) for n in range(2)) == [[0], [1]]
