"""Pods that are moved: on demand, for a pod that waits, and for an autoscaler."""

import json
import time

import pytest

from builders import GPU, card_indices, deployment, pod, quota, share
from harness import PATHS, PODS, eventually, grant_of, is_running
from manual import run_by

SPREAD = {"gpuallot.io/policy": "spread"}
MOVABLE = SPREAD | {"gpuallot.io/movable": "true"}
OTHERS = {"nodeSelector": {"test": "other"}}
SETS = "/apis/apps/v1/namespaces/default/statefulsets"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
LEASE = f"{PATHS['Lease']}/gpuallot-consolidation"
CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"
STATUS = "cluster-autoscaler-status"


def replicas(cluster, app):
    found = cluster.get(PODS, labelSelector=f"app={app}")["items"]
    return [each for each in found if "deletionTimestamp" not in each["metadata"]]


def place_of(cluster, name):
    def check():
        found = cluster.pod(name)
        assert "nodeName" in found["spec"]
        return found["spec"]["nodeName"], card_indices(grant_of(found))

    return eventually(check, what=f"{name} is bound")


def has_run_long(cluster, name):
    """Say what a kubelet would have, of a pod on a node that has none."""
    place_of(cluster, name)
    long_ago = {"status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    conditions = [{"type": kind} | long_ago for kind in ("PodScheduled", "Ready")]
    status = {"status": {"phase": "Running", "conditions": conditions}}
    cluster.request("PATCH", f"{PODS}/{name}/status", status)


def test_defrag_gathers_spread_shares_on_one_card(cluster):
    def running():
        pods = replicas(cluster, "serve")
        assert len(pods) == count
        assert all(map(is_running, pods))
        return {p["metadata"]["name"]: card_indices(grant_of(p))[0] for p in pods}

    count = min(len(cluster.node["spec"]["cards"]), 3)
    cluster.create(deployment(pod("serve", share(1024), annotations=SPREAD), count))
    before = eventually(running)
    assert len(set(before.values())) == count > 1
    expired = json.dumps({"version": 1, "id": "0", "expires": time.time() - 1})
    cluster.request("PATCH", LEASE, {"metadata": {"annotations": {"gpuallot.io/defrag": expired}}})

    plan = json.loads(cluster.sh("gpuallot defrag --dry-run -o json"))
    assert len(plan["moves"]) == len(plan["freed"]) == count - 1
    assert running() == before

    shown = cluster.sh(run_by(__file__, "docs/idle.md"))
    assert f"Moved {count - 1} pod" in shown
    after = eventually(running)
    assert set(after.values()) == {plan["moves"][0]["target"][0]["index"]}
    assert before.keys() - after.keys() == {move["pod"] for move in plan["moves"]}
    told = cluster.told(plan["moves"][0]["pod"], "Moved", "`gpuallot defrag`")
    assert "gpuallot.io/movable" in told
    assert cluster.events(plan["moves"][0]["pod"], "Moved") == [told]
    assert "gpuallot.io/defrag" not in cluster.get(LEASE)["metadata"]["annotations"]
    eventually(lambda: len(cluster.pods()) == count)
    cluster.audit()


@pytest.fixture
def stateful_set(cluster):
    def create(template):
        body = deployment(template) | {"kind": "StatefulSet"}
        cluster.request("POST", SETS, body)

    yield create
    cluster.request("DELETE", SETS)


def test_both_places_stay_held_through_a_restart_in_mid_move(cluster, add_node, stateful_set):
    add_node("a", 10000, 10000)
    stateful_set(pod("db", share(4000), annotations=MOVABLE, **OTHERS))
    eventually(lambda: replicas(cluster, "db"))
    has_run_long(cluster, "db-0")
    add_node("b", 10000, 10000)
    cluster.create(pod("bare", share(6000), nodeSelector={"name": "b"}))
    _, shared = place_of(cluster, "bare")
    has_run_long(cluster, "bare")

    cluster.create(pod("large", {GPU: 2}, **OTHERS))
    (told,) = eventually(lambda: cluster.events("db-0", "Moved"))
    assert "pod default/large" in told
    old = cluster.pod("db-0")["metadata"]["uid"]
    cluster.restart("control")

    # It would go beside `bare` or `db-0`, but for what is held there.
    cluster.create(pod("late", share(3000), annotations={"gpuallot.io/policy": "pack"}, **OTHERS))
    assert place_of(cluster, "late") == ("b", [1 - shared[0]])
    cluster.delete("db-0", gracePeriodSeconds=0)
    eventually(lambda: [p for p in replicas(cluster, "db") if p["metadata"]["uid"] != old])
    assert place_of(cluster, "db-0") == ("b", shared)
    assert place_of(cluster, "large")[0] == "a"


def test_a_node_is_emptied_for_an_autoscaler(cluster, add_node):
    add_node("a", 10000)
    cluster.create(deployment(pod("serve", share(2000), annotations=MOVABLE, **OTHERS)))
    (old,) = (p["metadata"]["name"] for p in eventually(lambda: replicas(cluster, "serve")))
    has_run_long(cluster, old)
    add_node("b", 10000, 10000)
    cluster.create(pod("bare", share(6000), nodeSelector={"name": "b"}))
    beside = place_of(cluster, "bare")
    assert not cluster.events(old, "Moved")

    cluster.request("POST", CONFIG_MAPS, {"metadata": {"name": STATUS}})
    try:
        (told,) = eventually(lambda: cluster.events(old, "Moved"))
    finally:
        cluster.http.delete(f"{CONFIG_MAPS}/{STATUS}")
    assert "autoscaler" in told
    (new,) = eventually(lambda: {p["metadata"]["name"] for p in replicas(cluster, "serve")} - {old})
    assert place_of(cluster, new) == beside


@pytest.mark.long
def test_defrag_keeps_to_a_budget_and_a_spent_quota(cluster):
    def defrag(*flags):
        done = cluster.sh(f"gpuallot defrag -o json {' '.join(flags)}", check=False)
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    def allow(count):
        cluster.request("PATCH", f"{BUDGETS}/serve", {"spec": {"maxUnavailable": count}})
        eventually(lambda: cluster.get(f"{BUDGETS}/serve")["status"]["disruptionsAllowed"] == count)

    cluster.use_cards(16384, 16384, 16384, 16384)
    cluster.create(quota({"limits.gpuallot.io/memory": "16Gi"}))
    cluster.create(deployment(pod("serve", share(4096), annotations=SPREAD), 4))
    eventually(lambda: sum(map(is_running, replicas(cluster, "serve"))) == 4)
    guard = {"selector": {"matchLabels": {"app": "serve"}}, "maxUnavailable": 0}
    cluster.request("POST", BUDGETS, {"metadata": {"name": "serve"}, "spec": guard})
    try:
        status, result = defrag()
        assert (status, result["moves"], len(result["left"])) == (0, [], 4)
        assert "disruption budget" in result["left"][0]["reason"]
        allow(1)
        status, result = defrag()
    finally:
        cluster.request("DELETE", BUDGETS)
    assert (status, len(result["freed"])) == (0, 3), result
    assert len({card_indices(grant_of(each))[0] for each in replicas(cluster, "serve")}) == 1


@pytest.mark.long
def test_defrag_fails_while_the_old_pod_stays_and_leaves_a_pinned_one(cluster, add_node):
    add_node("a", 10000, 10000, 10000)
    for name, where in ("serve", OTHERS), ("pinned", {"nodeName": "a"}), ("other", OTHERS):
        cluster.create(deployment(pod(name, share(2000), annotations=SPREAD, **where)))
        eventually(lambda name=name: any(map(grant_of, replicas(cluster, name))))
        has_run_long(cluster, replicas(cluster, name)[0]["metadata"]["name"])
    done = cluster.sh("gpuallot defrag --timeout 5s", check=False)
    assert done.returncode == 1, done.stderr
    assert "freed 0 cards" in done.stdout
    assert done.stdout.count("not done") == 2, done.stdout
    places = {place_of(cluster, p["metadata"]["name"])[1][0] for p in replicas(cluster, "serve")}
    assert places == set(card_indices(grant_of(replicas(cluster, "pinned")[0]))), done.stdout


@pytest.mark.long
def test_shares_move_for_a_gang(cluster, add_node):
    add_node("a", 10000, 10000, 10000)
    cluster.create(deployment(pod("serve", share(2000), annotations=MOVABLE, **OTHERS), 3))
    eventually(lambda: len(replicas(cluster, "serve")) == 3)
    old = [each["metadata"]["name"] for each in replicas(cluster, "serve")]
    for name in old:
        has_run_long(cluster, name)
    for rank in range(2):
        member = pod(f"m{rank}", {GPU: 1}, annotations={"gpuallot.io/gang-size": "2"}, **OTHERS)
        member["metadata"]["labels"] = {"gpuallot.io/gang": "train"}
        cluster.create(member)
    eventually(lambda: sum(bool(cluster.events(name, "Moved")) for name in old) == 2)
    for name in old:
        if cluster.events(name, "Moved"):
            cluster.delete(name, gracePeriodSeconds=0)
    taken = {place_of(cluster, f"m{rank}")[1][0] for rank in range(2)}
    eventually(lambda: len(replicas(cluster, "serve")) == 3)
    shared = {place_of(cluster, p["metadata"]["name"])[1][0] for p in replicas(cluster, "serve")}
    assert shared == {0, 1, 2} - taken
