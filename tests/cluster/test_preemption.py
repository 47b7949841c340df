"""Quota, and room made for urgent pods, behind the real kube-scheduler and Eviction API."""

from contextlib import suppress

import pytest

from builders import GPU, card_indices, deployment, gpu_node, pod, quota, share
from claiming import claim, claiming, use_claims
from harness import PATHS, PODS, RefusedError, becomes, eventually, grant_of

CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
OTHERS = {"nodeSelector": {"test": "other"}}
HIGH = {"priorityClassName": "high"}


@pytest.fixture(autouse=True)
def classes(cluster):
    for name, value, policy in (("middle", 5, None), ("high", 9, None), ("polite", 99, "Never")):
        body = {"metadata": {"name": name}, "value": value, "preemptionPolicy": policy}
        with suppress(RefusedError):
            cluster.request("POST", CLASSES, body)
    eventually(lambda: cluster.create(pod("probe", priorityClassName="polite"), dryRun="All"))
    yield
    cluster.request("DELETE", BUDGETS)


def bound(cluster, manifest):
    name = cluster.create(manifest)["metadata"]["name"]
    return eventually(lambda: grant_of(cluster.pod(name)))


def terminating(cluster):
    return sorted(
        p["metadata"]["name"] for p in cluster.pods() if "deletionTimestamp" in p["metadata"]
    )


def test_quota_counts_cards_times_amounts_and_shows_its_use(cluster):
    """Failure kind 7."""
    hard = {"limits.gpuallot.io/memory": "4096Mi", "limits.gpuallot.io/compute": "50"}

    def used():
        return cluster.get(f"{PATHS['ResourceQuota'].format('default')}/gpus")["status"].get("used")

    cluster.use_cards(16384, 16384)
    cluster.create(quota(hard))
    eventually(used)
    cluster.run(pod("first", share(2048, 20, cards=2)))
    eventually(lambda: used() == dict(zip(hard, ("4Gi", "40"), strict=True)))
    cluster.create(pod("further", {"nvidia.com/gpumem": 1024}))
    cluster.unbound("further", 'quota "gpus" allows 4096 MiB with 4096 MiB used')
    cluster.create(pod("pinned", share(4000), nodeName="node1"))
    cluster.held("pinned", 'quota "gpus" allows 4096 MiB')
    cluster.delete("pinned", gracePeriodSeconds=0)
    cluster.end("first")
    cluster.running("further")
    eventually(lambda: used() == dict(zip(hard, ("1Gi", "0"), strict=True)))


def test_the_cards_of_a_share_count_against_a_quota_of_whole_cards(cluster, add_node):
    add_node("a", 10000, 10000)
    cluster.create(quota({f"requests.{GPU}": "2"}))
    eventually(lambda: cluster.get(PATHS["ResourceQuota"].format("default"))["items"][0]["status"])
    bound(cluster, pod("two", {GPU: 2, "nvidia.com/gpumem": 100}, **OTHERS))
    cluster.create(pod("third", share(100), **OTHERS))
    cluster.unbound("third", f"needs 1 of requests.{GPU}")


def test_an_urgent_pod_evicts_the_two_shares_of_one_card_that_no_budget_guards(cluster):
    """Failure kind 20."""
    cluster.use_cards(16384, 16384)
    lows = [pod(f"low{n}", share(8192)) for n in range(4)]
    lows[3]["metadata"]["labels"] = {"guarded": "yes"}
    cluster.create(*lows)
    cards = {n: card_indices(grant_of(cluster.running(f"low{n}"))) for n in range(4)}
    selector = {"matchLabels": {"guarded": "yes"}}
    spec = {"minAvailable": 1, "selector": selector}
    cluster.request("POST", BUDGETS, {"metadata": {"name": "guard"}, "spec": spec})
    eventually(lambda: cluster.get(f"{BUDGETS}/guard")["status"].get("expectedPods"))
    cluster.create(pod("polite", share(16384), priorityClassName="polite"))
    cluster.unbound("polite")
    assert terminating(cluster) == []
    cluster.delete("polite")

    processes = {f"low{n}": cluster.process(cluster.pod(f"low{n}")) for n in range(4)}
    spared = [f"low{n}" for n in range(4) if cards[n] == cards[3]]
    victim = min(processes.keys() - spared)
    # A pod gives up its room when it has ended, however long it is still listed.
    cluster.request("PATCH", f"{PODS}/{victim}", {"metadata": {"finalizers": ["example.com/hold"]}})
    try:
        assert card_indices(grant_of(cluster.run(pod("high", share(16384), **HIGH)))) != cards[3]
        assert [name for name, process in processes.items() if process.exists()] == spared
        assert cluster.pod(victim)["status"]["phase"] == "Failed"
        assert cluster.audit().total() == 3
    finally:
        cluster.request("PATCH", f"{PODS}/{victim}", {"metadata": {"finalizers": None}})
    cluster.only("high", *spared)
    assert "whose priority is 9" in cluster.told(victim, "Preempted", "for pod default/")

    cluster.create(pod("second", share(16384), **HIGH))
    cluster.unbound("second")
    assert terminating(cluster) == []
    cluster.request("DELETE", BUDGETS)
    assert card_indices(eventually(lambda: grant_of(cluster.pod("second")))) == cards[3]


def test_room_is_held_while_the_victims_go_and_through_a_restart(cluster, add_node):
    """With no kubelet, an evicted pod lingers until the test removes it."""
    for node, priority in (("a", "middle"), ("b", None)):
        add_node(node, 10000)
        for n in range(2 if priority is None else 1):
            place = {"nodeSelector": {"name": node}, "priorityClassName": priority}
            bound(cluster, pod(f"{node}{n}", share(4000), **place))
    cluster.create(pod("high", {GPU: 1}, **OTHERS, **HIGH))
    eventually(lambda: terminating(cluster) == ["b0", "b1"])
    eventually(lambda: cluster.pod("high")["status"].get("nominatedNodeName") == "b")
    # The scheduler tries it again, and lets the nomination stand.
    cluster.unbound("high", "terminating pod on the nominated node")
    assert cluster.pod("high")["status"]["nominatedNodeName"] == "b"
    cluster.restart("control")
    cluster.delete("b0", gracePeriodSeconds=0)
    cluster.create(pod("quick", share(1000), nodeSelector={"name": "b"}))
    cluster.unbound("quick", "granted whole")
    cluster.delete("b1", gracePeriodSeconds=0)
    assert eventually(lambda: cluster.pod("high")["spec"].get("nodeName")) == "b"
    assert terminating(cluster) == []


def test_a_pod_that_lacks_both_cpu_and_cards_gets_both(cluster, add_node):
    add_node("a", 10000)
    bound(cluster, pod("on-card", share(8000), **OTHERS))
    bound(cluster, pod("harmless", share(1000), **OTHERS))
    cluster.create(pod("on-cpu", {"cpu": 7}, nodeName="a"))
    cluster.create(pod("high", share(8000) | {"cpu": 4}, **OTHERS, **HIGH))
    eventually(lambda: terminating(cluster) == ["on-card", "on-cpu"])
    for name in ("on-card", "on-cpu"):
        cluster.request("DELETE", f"{PODS}/{name}", params={"gracePeriodSeconds": 0})
    eventually(lambda: grant_of(cluster.pod("high")))
    assert terminating(cluster) == []


def test_a_pod_that_the_api_server_will_not_evict_is_passed_over(cluster, add_node):
    group = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["pods/eviction"]}]},
        "validations": [{"expression": "request.name != 'pinned-down'"}],
    }
    binding = {"policyName": "stay", "validationActions": ["Deny"]}
    for kind, spec in (("ies", policy), ("ybindings", binding)):
        cluster.request("POST", group + kind, {"metadata": {"name": "stay"}, "spec": spec})
    add_node("a", 10000, 10000)
    bound(cluster, pod("pinned-down", share(8000), **OTHERS))
    bound(cluster, pod("dearer", share(8000), **OTHERS, priorityClassName="middle"))

    def denied():
        eviction = {
            "kind": "Eviction",
            "apiVersion": "policy/v1",
            "metadata": {"name": "pinned-down"},
        }
        try:
            cluster.request("POST", f"{PODS}/pinned-down/eviction?dryRun=All", eviction)
        except RefusedError:
            return True
        return False

    eventually(denied)
    cluster.create(pod("high", share(8000), **OTHERS, **HIGH))
    eventually(lambda: terminating(cluster) == ["dearer"])
    for kind in ("ybindings", "ies"):
        cluster.request("DELETE", f"{group}{kind}/stay")


def test_idle_pods_and_background_shares_give_their_room_to_those_that_wait(
    cluster, add_node, serves_dra
):
    """A bare pod idles on one card, through a claim where there is DRA, and a Deployment's too."""
    timeout = {"gpuallot.io/idle-timeout": "10s"}
    here = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}

    def replicas():
        return cluster.get(PODS, labelSelector="app=served")["items"]

    cluster.use_cards(16384, 16384)
    with pytest.raises(RefusedError, match='idle-timeout is "10"'):
        cluster.create(pod("unitless", share(1000), annotations={"gpuallot.io/idle-timeout": "10"}))
    if serves_dra:
        use_claims(cluster, gpu_node(16384, 16384))
        cluster.create(claim("held"), claim("wanted"))
        bare, second = (
            claiming("bare", "held", annotations=timeout),
            claiming("second", "wanted", **here),
        )
    else:
        bare, second = (
            pod("bare", share(9000), annotations=timeout),
            pod("second", share(9000), **here),
        )
    cluster.run(bare)
    cluster.create(deployment(pod("served", {GPU: 1}, annotations=timeout, **here, **HIGH)))
    (served,) = eventually(lambda: [p["metadata"]["name"] for p in replicas() if grant_of(p)])
    cluster.create(pod("first", {GPU: 1}, **here), second)

    add_node("a", 10000)
    background = {"annotations": {"gpuallot.io/background": "true"}}
    for name, mib in (("small", 2000), ("large", 6000)):
        bound(cluster, pod(name, share(mib), **background, **OTHERS))
    cluster.create(pod("foreground", share(7000), **OTHERS))
    cluster.told("large", "Preempted", "background share")
    cluster.delete("large", gracePeriodSeconds=0)
    eventually(lambda: grant_of(cluster.pod("foreground")))
    assert "small" not in terminating(cluster)

    for name in ("first", "second"):
        cluster.running(name)
    for name in ("bare", served):
        cluster.told(name, "GPUIdle")
        cluster.told(name, "IdleEvicted", "its idle timeout of 10s")
    (heir,) = eventually(lambda: [p for p in replicas() if p["metadata"]["name"] != served])
    # For all its priority, the replacement takes nobody's room.
    cluster.unbound(heir["metadata"]["name"])
    cluster.only("first", "second", "small", "foreground", heir["metadata"]["name"])
    mark = "gpuallot.io/replaces-idle-pod"
    becomes(lambda: [p["metadata"]["annotations"].get(mark) for p in replicas()], [served])
    assert terminating(cluster) == []
