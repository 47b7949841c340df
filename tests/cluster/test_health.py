"""A fault costs its own card and no other, says why, and ends with the card's recovery."""

import json
import subprocess

import pytest

from builders import GPU, TICKET, card_indices, deployment, gpu_node, pod, share, uuid
from claiming import claim, claiming, use_claims, use_plugin
from gpuallot.model.nvidia import DECIDER_LABEL
from gpuallot.sandbox.bare import CUDA_TRY
from gpuallot.sandbox.settings import DRIVER_ROOT
from harness import GPU_NODES, PODS, becomes, eventually, grant_of, is_running
from manual import blocks

NODE = "/api/v1/nodes/node1"
STATE = "/var/lib/gpuallot"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
LIBRARIES = f"$(dirname {DRIVER_ROOT}/usr/lib/*/libcuda.so.1)"
QUICK = {"hungSeconds": 2, "probeSeconds": 1}


@pytest.fixture
def four(cluster):
    cluster.use_cards(*[16384] * 4, health=QUICK)
    yield cluster
    for collection in (BUDGETS, JOBS):
        cluster.request("DELETE", collection, params={"propagationPolicy": "Background"})
    cluster.stop("agent")
    cluster.request("PATCH", f"{GPU_NODES}/node1", {"spec": {"cordons": None}})
    for index in range(4):
        cluster.reset_card(index, "repair")
    cluster.configure()


def faults(cluster):
    return {card["minor"]: card["fault"] for card in cluster.gpu_node()["cards"] if "fault" in card}


def start_agent(cluster):
    """Unlike the harness, this doesn't wait for every card."""
    cluster.start("agent")
    eventually(lambda: cluster.fetch("127.0.0.1:9400/readyz") == "ok\n")
    cluster.offers({TICKET: 4 * 32})


def on_card(name, *indices, **spec):
    annotations = {"nvidia.com/use-gpuuuid": ",".join(map(uuid, indices))}
    return pod(name, share(1000), annotations=annotations, **spec)


def pods_of(cluster, app):
    return cluster.get(PODS, labelSelector=f"app={app}")["items"]


def serving(cluster, app, count=1):
    """Its pods, once it has just that many and all of them run."""

    def check():
        pods = pods_of(cluster, app)
        return len(pods) == count and all(map(is_running, pods)) and pods

    return eventually(check, what=f"{app} runs")


def guard(cluster, app, **rule):
    spec = {"selector": {"matchLabels": {"app": app}}, **rule}
    cluster.request("POST", BUDGETS, {"metadata": {"name": app}, "spec": spec})
    eventually(lambda: cluster.get(f"{BUDGETS}/{app}")["status"]["currentHealthy"])


def crash(cluster, *pods):
    cluster.sh(f"kill -s KILL {' '.join(cluster.process(each).name for each in pods)}")


def condition(cluster):
    conditions = cluster.get(NODE)["status"]["conditions"]
    return next((each for each in conditions if each["type"] == "GPUUnhealthy"), {})


def test_a_lost_card_and_a_hung_one_cost_only_themselves(four):
    cluster = four
    cluster.inject(3, "lost")
    eventually(lambda: cluster.get(NODE)["status"]["allocatable"][GPU] == "3")
    cluster.create(deployment(pod("job", {GPU: 1}), replicas=4))
    eventually(lambda: sum(map(is_running, cluster.pods())) == 3)
    cluster.inject(2, "hung")
    eventually(lambda: faults(cluster).get(2) == "the driver's calls about it don't return")
    assert "closed" not in cluster.gpu_node()
    becomes(lambda: [each["gpu"] for each, _ in cluster.series("DCGM_FI_DEV_GPU_TEMP")], ["0", "1"])
    # It returns only once the agent has exited, with that call still hanging.
    cluster.stop("agent", "TERM")
    cluster.inject(2, "answers")
    start_agent(cluster)
    assert cluster.fetch("127.0.0.1:9400/healthz") == "ok\n"
    eventually(lambda: faults(cluster) == {3: "it doesn't answer the driver"})
    assert sorted(cluster.audit()) == [0, 1, 2]
    assert sorted(each["status"]["phase"] for each in cluster.pods()) == [
        "Pending",
        *["Running"] * 3,
    ]
    becomes(lambda: [value for _, value in cluster.series("DCGM_FI_DEV_XID_ERRORS")], [0, 0, 0, 79])


def test_an_xid_closes_its_card_until_a_reset_unless_only_the_program_failed(four):
    cluster = four
    cluster.create(on_card("tenant", 1), on_card("bare", 1))
    tenant, bare = cluster.running("tenant"), cluster.running("bare")
    cluster.create(deployment(on_card("web", 1, 3)))
    (web,) = serving(cluster, "web")
    assert cluster.cards_seen(web) == [1]
    guard(cluster, "web", minAvailable=1)
    cluster.inject(0, "xid 94")
    assert "condition met" in cluster.python(*blocks("docs/maintenance.md", "python"))
    words = "Xid 95 (uncontained memory error)"
    told = [f"Card 1, {uuid(1)}, takes no new pods: {words}. It needs a reset."]
    eventually(lambda: cluster.events("tenant", "GPUUnhealthy") == told)
    crash(cluster, web)
    # Its budget is short, and so refuses to evict even a pod that is dead.
    eventually(lambda: words in "".join(cluster.events(web["metadata"]["name"], "GPUEvicted")))
    assert cluster.cards_seen(*replaced(cluster, "web", [web])) == [3]
    cluster.told("node1", "GPUNeedsDrain", "gpuallot drain node1 1")
    becomes(lambda: condition(cluster).get("reason"), "GPUNeedsReset")
    unhealthy = condition(cluster)
    assert unhealthy["status"] == "True"
    cluster.inject(1, "wants-reset")
    eventually(lambda: "Xid 94" in "".join(cluster.events("node1", "GPUFault")))
    cluster.stop("agent")
    cluster.inject(2, "xid 74")
    crash(cluster, bare)
    eventually(lambda: cluster.events("bare", "Failed"))
    start_agent(cluster)
    eventually(lambda: "create it again" in "".join(cluster.events("bare", "GPUWaiting")))
    eventually(lambda: faults(cluster).get(2) == "Xid 74 (NVLink error)")
    cluster.create(on_card("first", 0), on_card("second", 1))
    cluster.running("first")
    cluster.unbound("second", f"card 1: unhealthy ({words})")
    eventually(lambda: cluster.events("node1", "GPUUnhealthy").count(*told) == 1)
    eventually(lambda: words in cluster.sh("kubectl describe node node1"))
    labels = {"uuid": uuid(1), "fault": "xid-95", "recovery": "reset"}
    eventually(lambda: cluster.series("gpuallot_card_fault", **labels))
    assert cluster.pod("bare")["status"]["containerStatuses"][0]["restartCount"] == 0
    assert condition(cluster)["lastTransitionTime"] == unhealthy["lastTransitionTime"]
    # This fails while any process has the card open, and the agent is still running.
    cluster.reset_card(1)
    assert cluster.cards_seen(cluster.running("second")) == [1]
    eventually(lambda: cluster.events("tenant", "GPURecovered"))
    assert cluster.cards_seen(cluster.running("bare")) == [1]
    assert cluster.container_id(cluster.running("tenant")) == cluster.container_id(tenant)


@pytest.mark.long
def test_a_cordon_outlives_the_agents_writes_and_labels_are_written_once(four):
    cluster = four
    labels = {
        "nvidia.com/gpu.product": "NVIDIA-A100",
        "nvidia.com/gpu.count": "4",
        "nvidia.com/gpu.family": "ampere",
        "nvidia.com/gpu.mode": "compute",
        "nvidia.com/cuda.driver-version.revision": "06",
    }
    eventually(lambda: labels.items() <= cluster.get(NODE)["metadata"]["labels"].items())
    cluster.request("PATCH", f"{GPU_NODES}/node1", {"spec": {"cordons": {uuid(0): "new fan"}}})
    cluster.create(on_card("p", 0))
    cluster.unbound("p", 'card 0: cordoned ("new fan")')
    written = cluster.log("agent").count("node labelled")
    # An Xid of which the driver keeps no trace, so that only an operator can end it.
    cluster.inject(1, "xid 119")
    eventually(lambda: cluster.get(NODE)["status"]["allocatable"][GPU] == "2")
    row = cluster.sh("kubectl get gpunodes --no-headers").split()
    assert row[:8] == ["node1", "NVIDIA", "A100", "16384", "4", "3", "1", "580.65.06"]
    (drain_and_uncordon,) = blocks("docs/maintenance.md", "sh")
    assert "--was-reset" in cluster.sh(f"set -e\n{drain_and_uncordon}")
    cluster.request("DELETE", f"{GPU_NODES}/node1")
    eventually(lambda: uuid(0) in "".join(cluster.events("node1", "GPUCordonsLost")))
    cluster.running("p")
    cluster.stop("agent")
    # The new GPUNode's copy of the Xid is then the only one.
    cluster.sh(f"truncate -s 20 {STATE}/health.json {STATE}/gpunode.json {STATE}/setup.json")
    start_agent(cluster)
    cluster.create(on_card("q", 1, nodeName="node1"))
    cluster.held("q", "Xid 119")
    cluster.sh("gpuallot uncordon node1 1 --was-reset")
    eventually(lambda: faults(cluster) == {})
    eventually(lambda: condition(cluster)["status"] == "False")
    assert cluster.log("agent").count("node labelled") == written
    cluster.change_cards(gpu_node(*[16384] * 3))
    eventually(lambda: uuid(3) in "".join(cluster.events("node1", "GPUMissing")))


def test_a_new_card_takes_pods_in_the_slot_of_a_cordoned_one(four):
    """The manual's steps for replacing a card."""
    cluster = four
    old, new = uuid(2), uuid(7)
    cluster.sh(f"gpuallot cordon node1 {old} --reason 'to be replaced'")
    cluster.stop("agent")
    cluster.change_cards(gpu_node(16384, 16384, {"memoryMiB": 16384, "uuid": new}, 16384))
    start_agent(cluster)
    eventually(lambda: old in "".join(cluster.events("node1", "GPUMissing")))
    assert cluster.cards_seen(cluster.run(on_card("p", 7))) == [2]
    assert cluster.gpu_node()["cordons"] == {old: "to be replaced"}
    assert old in cluster.sh("gpuallot uncordon node1")
    assert not cluster.gpu_node().get("cordons")


def gang_job(name, size):
    """Any failure ends it. Its members have 9,000 MiB each, and so a card each."""
    template = pod(name, share(9000), restartPolicy="Never")
    cards = {"nvidia.com/use-gpuuuid": ",".join(map(uuid, (0, 1, 2)))}
    template["metadata"] = {
        "labels": {"app": name, "gpuallot.io/gang": name},
        "annotations": {"gpuallot.io/gang-size": str(size)} | cards,
    }
    spec = {"parallelism": size, "completions": size, "backoffLimit": 0, "template": template}
    return {"metadata": {"name": name}, "spec": spec}


def test_a_drain_takes_a_gang_whole_within_its_budget_and_ends_when_the_card_is_free(four):
    cluster = four
    cluster.request("POST", JOBS, gang_job("train", 2))
    members = serving(cluster, "train", 2)
    (index,), (other,) = (card_indices(grant_of(each)) for each in members)
    cluster.create(on_card("bare", index), on_card("beside", other), pod("plain"))
    stayers = [cluster.running(name) for name in ("bare", "beside", "plain")][1:]
    guard(cluster, "train", minAvailable=1)

    command = cluster.enter("gpuallot", "drain", "node1", str(index), "--force", "-o", "json")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=cluster.env, text=True, **pipes) as drain:
        words = "gang default/train: the PodDisruptionBudget default/train allows 1 of the 2"
        assert any(words in line for line in drain.stderr)
        assert not any("deletionTimestamp" in p["metadata"] for p in pods_of(cluster, "train"))
        cluster.request("DELETE", f"{BUDGETS}/train")
        result = json.loads(drain.communicate()[0])
    assert (drain.returncode, result["free"], result["remaining"]) == (0, True, [])
    names = {"bare", *(each["metadata"]["name"] for each in members)}
    assert set(result["evicted"]) == {f"default/{name}" for name in names}
    for name in names:
        cluster.told(name, "Drained", "gpuallot drain")
    assert index not in cluster.audit()
    assert all([index] != cluster.cards_seen(each) for each in replaced(cluster, "train", members))
    assert "failed" not in cluster.get(f"{JOBS}/train")["status"]
    for each in stayers:
        assert cluster.container_id(cluster.pod(each["metadata"]["name"])) == cluster.container_id(
            each
        )


def replaced(cluster, app, old):
    """Its pods, once they run and none of them is an old one."""
    gone = {each["metadata"]["uid"] for each in old}

    def check():
        pods = serving(cluster, app, len(old))
        return gone.isdisjoint(each["metadata"]["uid"] for each in pods) and pods

    return eventually(check)


def moves_off_a_faulty_card_and_a_drained_one(cluster, template, replicas=1):
    cluster.create(deployment(template, replicas))
    pods = serving(cluster, "web", replicas)
    (faulty,) = cluster.cards_seen(pods[0])
    cluster.inject(faulty, "xid 95")
    eventually(lambda: faults(cluster))
    crash(cluster, *pods)
    pods = replaced(cluster, "web", pods)
    (drained,) = cluster.cards_seen(pods[0])
    assert f"{replicas} pod" in cluster.sh(f"gpuallot drain node1 {drained} --timeout 60")
    (last,) = {card for each in replaced(cluster, "web", pods) for card in cluster.cards_seen(each)}
    assert len({faulty, drained, last}) == 3


@pytest.mark.long
def test_pods_that_share_a_claim_leave_a_card_together(dra, four):
    use_claims(four, four.node)
    four.create(claim("shared"))
    moves_off_a_faulty_card_and_a_drained_one(four, claiming("web", "shared"), replicas=2)


@pytest.mark.long
def test_a_pod_with_the_plugins_ticket_leaves_a_card(four):
    use_plugin(four, health=QUICK)
    moves_off_a_faulty_card_and_a_drained_one(four, pod("web", share(1000)))


@pytest.mark.long
def test_a_pod_leaves_a_card_that_the_kubelet_chose(four):
    four.label(**{DECIDER_LABEL: "kubelet"})
    try:
        eventually(lambda: four.gpu_node().get("decider") == "kubelet")
        moves_off_a_faulty_card_and_a_drained_one(four, pod("web", {GPU: 1}))
    finally:
        four.remove_pods()
        four.label(**{DECIDER_LABEL: None})


@pytest.mark.long
def test_a_drain_needs_no_control_and_waits_for_a_host_process_and_for_the_agent(four):
    def drain(seconds):
        return four.sh(f"gpuallot drain node1 --force --timeout {seconds}", check=False)

    four.run(on_card("bare", 1))
    four.stop("control")
    for flag, is_cordoned in (("--dry-run", False), ("", True)):
        refused = four.sh(f"gpuallot drain node1 1 {flag}", check=False)
        assert refused.returncode == 1
        assert "pod default/bare: it has no controller" in refused.stdout
        assert bool(four.gpu_node().get("cordons")) == is_cordoned
    four.running("bare")
    start = f"LD_LIBRARY_PATH={LIBRARIES} setsid {CUDA_TRY} take plain 10 sleep >/dev/null 2>&1"
    process = four.sh(f"{start} & echo $!")
    try:
        eventually(lambda: f"card 0 ({uuid(0)}): a process uses it" in drain(5).stdout)
        four.only()
        stopped = four.sh("timeout -s TERM 4 gpuallot drain node1", check=False)
        assert "run it again to go on" in stopped.stdout
    finally:
        four.sh(f"kill {process}")
    assert drain(60).returncode == 0
    four.stop("agent")
    unheard = drain(2)
    assert (unheard.returncode, "the agent of node1" in unheard.stdout) == (1, True)
    four.start("control")
