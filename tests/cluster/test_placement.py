"""Pods get the cards of their grants, and no card is promised twice."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGSTOP

import pytest

from builders import GPU, TICKET, card_indices, container, pod, quota, share, sidecar
from claiming import use_plugin
from gpuallot.files.manifests import read_objects
from gpuallot.sandbox import examples
from harness import GPU_NODES, PODS, eventually, grant_of, is_running


def at_once(cluster, manifests):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(cluster.create, manifests))


def settled(cluster, running, seconds=120):
    """That many run, and the scheduler has turned the others down."""

    def check():
        pods = cluster.pods()
        assert sum(map(is_running, pods)) == running
        waiting = [p for p in pods if not is_running(p)]
        assert all("nodeName" not in p["spec"] and "conditions" in p["status"] for p in waiting)
        return pods

    return eventually(check, seconds, f"{running} pods run")


def test_tkestack_manifests_run_unchanged_on_the_card_of_their_grant(cluster):
    cluster.use_cards(
        *({"memoryMiB": mib, "model": "GeForce RTX 2080 Ti"} for mib in (11019, 10997))
    )
    cluster.python(
        "import pathlib, gpuallot.sandbox.mounts as m\n"
        "m.private_folder(cuda := pathlib.Path('/usr/local/cuda-10.1'))\n"
        "(cuda / 'version.txt').write_text('mine')"
    )
    manifests = [document.value for document in read_objects(examples() / "tkestack.yaml")]
    first, second = map(cluster.run, manifests[:2])
    assert cluster.audit() == {0: 1, 1: 1}
    for running in (first, second):
        (part,) = grant_of(running)["containers"]["main"]
        assert (part["memoryMiB"], part["compute"]) == (6400, 60)
        assert cluster.environment(running)["LD_LIBRARY_PATH"] == "/usr/local/cuda-10.1/lib64"
        assert cluster.exec(running, "cat /usr/local/cuda-10.1/version.txt") == "mine"

    cluster.create(manifests[2])
    reason = cluster.unbound("train-3", "needs 6400 MiB and 60 percent compute")
    left = "MiB and 40 percent compute free"
    assert f"card 0: 4619 {left}; card 1: 4597 {left}" in reason
    eventually(lambda: "4619 MiB" in "".join(cluster.events("train-3", "FailedScheduling")))
    cluster.end("train-2")
    assert cluster.cards_seen(cluster.running("train-3")) == card_indices(grant_of(second))


def test_every_dialect_of_the_examples_shares_one_ledger(cluster):
    cluster.use_cards(
        *({"memoryMiB": mib, "model": "GeForce RTX 2080 Ti"} for mib in (11019, 10997))
    )
    cluster.create(*(document.value for document in read_objects(examples() / "dialects.yaml")))
    settled(cluster, 4)
    assert sorted(cluster.audit().values()) == [1, 3]


def test_pods_that_reach_the_node_late_and_out_of_order_get_their_own_cards(cluster):
    cluster.use_cards(81920, 81920)
    # Each pod's GPU container starts after a delay of its own, all behind a paused kubelet.
    delays = random.Random(1).sample(range(10), 10)
    manifests = [
        pod(
            f"p{n}",
            share(10000 if n < 5 else 20000),
            initContainers=[container("delay", command=["sleep", str(delay / 3)])],
        )
        for n, delay in enumerate(delays)
    ]
    cluster.signal("kubelet", SIGSTOP)
    try:
        at_once(cluster, manifests)
        eventually(lambda: sum(grant_of(p) is not None for p in cluster.pods()) == 10)
    finally:
        cluster.signal("kubelet", SIGCONT)
    settled(cluster, 10)
    assert cluster.audit().total() == 10


@pytest.mark.long
def test_seventeen_halves_of_eight_cards_leave_one_waiting_twenty_times_over(cluster):
    cluster.use_cards(*[81920] * 8)
    for round_number in range(20):
        # The race is in the scheduler, so only the last round waits for containers.
        names = [f"r{round_number}-{n}" for n in range(17)]
        gate = (
            {}
            if round_number == 19
            else {"volumes": [{"name": "v", "secret": {"secretName": "x"}}]}
        )
        main = {"volumeMounts": [{"name": "v", "mountPath": "/v"}]} if gate else None
        at_once(cluster, [pod(name, share(40960), main=main, **gate) for name in names])

        def all_decided():
            pods = cluster.pods()
            unbound = [p for p in pods if not grant_of(p)]
            reasons = [c.get("reason") for p in unbound for c in p["status"].get("conditions", ())]
            return reasons == ["Unschedulable"] and len(unbound) == 1 and pods

        pods = eventually(all_decided)
        cards = sorted(card_indices(grant_of(p))[0] for p in pods if grant_of(p))
        assert cards == sorted([*range(8)] * 2)
        assert "Failed" not in {p["status"]["phase"] for p in pods}
        if gate:
            cluster.request("DELETE", PODS, params={"gracePeriodSeconds": 0})
    settled(cluster, 16)
    assert cluster.audit() == dict.fromkeys(range(8), 2)


def test_what_the_driver_keeps_is_not_offered(cluster):
    cluster.use_cards({"memoryMiB": 15360 - 450, "reservedMiB": 450})
    assert cluster.gpu_node()["cards"][0]["reservedMiB"] == 450
    cluster.run(pod("half-1", share(7680)))
    cluster.create(pod("half-2", share(7680)))
    cluster.unbound("half-2", "7230 MiB")
    cluster.remove_pods()
    cluster.create(pod("less-1", share(7455)), pod("less-2", share(7455)))
    cluster.running("less-1")
    cluster.running("less-2")
    assert cluster.audit() == {0: 2}


@pytest.mark.parametrize("sizes", [(46080, 15360), (15360, 46080)])
def test_each_card_counts_with_its_own_size(cluster, sizes):
    cluster.use_cards(*sizes)
    assert cluster.cards_seen(cluster.run(pod("first", share(20000)))) == [sizes.index(46080)]
    cluster.create(pod("second", share(30000)))
    assert "26080 MiB" in cluster.unbound("second", "needs 30000 MiB")


def test_the_kubelets_list_does_not_grow_with_memory(cluster):
    cluster.use_cards(*[143360] * 8)
    use_plugin(cluster)
    offered = cluster.get("/api/v1/nodes/node1")["status"]["allocatable"]
    assert (offered[GPU], offered[TICKET]) == ("8", "256")
    assert len(json.dumps(cluster.get(f"{GPU_NODES}/node1"))) < 8192
    checkpoint = cluster.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
    assert len(cluster.cards_seen(cluster.run(pod("small", share(1500))))) == 1
    assert checkpoint.stat().st_size < 65536


@pytest.mark.long
def test_sibling_containers_are_placed_together_or_not_at_all(cluster):
    def siblings(name, *sizes):
        return pod(name, containers=[container(f"c{mib}", share(mib)) for mib in sizes])

    cluster.use_cards(10240, 10240)
    for name, sizes in (("big-first", (10240, 1024)), ("small-first", (1024, 10240))):
        running = cluster.run(siblings(name, *sizes))
        assert cluster.cards_seen(running, "c10240") != cluster.cards_seen(running, "c1024")
        assert cluster.audit() == {0: 1, 1: 1}
        cluster.remove_pods()
    cluster.use_cards(10240)
    cluster.create(siblings("both", 10240, 1024))
    cluster.unbound("both", "don't fit together")
    assert cluster.cards_seen(cluster.run(pod("nothing-was-booked", {GPU: 1}))) == [0]


def test_odd_requests_have_one_meaning(cluster):
    cluster.use_cards(16384)
    half = cluster.run(pod("compute-only", share(compute=50)))
    (part,) = grant_of(half)["containers"]["main"]
    assert (part["memoryMiB"], part["compute"]) == (8192, 50)
    cluster.create(pod("sixteen", {"gpuallot.io/memory": "16Gi"}))
    cluster.unbound("sixteen", "needs 16384 MiB")


def test_init_containers_reuse_cards_and_sidecars_add_up(cluster):
    cluster.use_cards(16384)
    record = ["sh", "-c", "echo $(ls /dev/nvidia[0-9]*) $GPUALLOT_MEMORY_MIB"]
    running = cluster.run(
        pod(
            "staged",
            share(8000),
            initContainers=[
                container("whole", {GPU: 1}, command=record),
                sidecar("side", share(4000)),
                container("init", share(12000), command=record),
            ],
        )
    )
    assert cluster.audit() == {0: 2}
    # "init" and "main" hold the same ticket, and still each has its own grant.
    assert cluster.sh("kubectl logs staged -c init") == "/dev/nvidia0 12000"
    assert cluster.sh("kubectl logs staged -c whole") == "/dev/nvidia0 16384"
    assert cluster.environment(running)["GPUALLOT_MEMORY_MIB"] == "8000"


def test_a_finished_pod_frees_its_card_and_leaves_no_spec(cluster):
    cluster.use_cards(16384)
    cluster.create(pod("job", {GPU: 1}, restartPolicy="Never", main={"command": ["true"]}))
    eventually(lambda: cluster.pod("job")["status"]["phase"] == "Succeeded")
    eventually(lambda: not cluster.specs())
    assert cluster.cards_seen(cluster.run(pod("next", share(16384)))) == [0]


def test_a_pod_over_quota_waits_and_wakes_when_the_quota_is_raised(cluster):
    cluster.use_cards(16384, 16384)
    cluster.create(quota({"limits.gpuallot.io/memory": "4Gi", "limits.nvidia.com/gpucores": 50}))
    cluster.run(pod("two", {GPU: 2, "nvidia.com/gpumem": 2048, "nvidia.com/gpucores": 20}))
    cluster.create(pod("more", share(1024)))
    cluster.unbound("more", "allows 4096 MiB with 4096 MiB used")
    raised = {"spec": {"hard": {"limits.gpuallot.io/memory": "5Gi"}}}
    cluster.request("PATCH", "/api/v1/namespaces/default/resourcequotas/gpus", raised)
    cluster.running("more")
    assert cluster.audit().total() == 3


@pytest.mark.long
def test_a_burst_of_fifty_mixed_pods(cluster):
    cluster.use_cards(*[81920] * 8)
    kinds = [
        {"limits": share(3000, 5)},
        {"limits": share(compute=4)},
        {"limits": share(2000, cards=2)},
        {"limits": {"tencent.com/vcuda-core": 5, "tencent.com/vcuda-memory": 10}},
        {"limits": {GPU: 1, "nvidia.com/gpumem": 4000, "nvidia.com/gpucores": 5}},
        {"limits": {GPU: 2, "nvidia.com/gpumem-percentage": 3}},
        {"limits": None},
        {"containers": [container("a", share(1000)), container("b", share(1500)), container("c")]},
        {"limits": share(900), "initContainers": [container("i", share(5000), command=["true"])]},
        {"limits": share(800), "initContainers": [sidecar("s", share(700))]},
    ]
    manifests = [pod(f"p{n}", **kinds[n % len(kinds)]) for n in range(47)]
    manifests += [pod("whole-1", {GPU: 1}), pod("whole-2", {GPU: 2})]
    manifests += [pod("whole-3", {"tencent.com/vcuda-core": 100})]
    random.Random(2).shuffle(manifests)
    at_once(cluster, manifests)
    settled(cluster, 50, seconds=240)
    assert cluster.audit().total() == 64
