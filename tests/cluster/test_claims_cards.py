"""Users' own claims, as written for NVIDIA's DRA driver, on the same cards as limits."""

import re

import pytest

from builders import GPU, gpu_node, pod, quota, share
from claiming import (
    CARDS,
    claim,
    claiming,
    memory_seen,
    mps,
    request,
    use_claims,
)
from gpuallot.files.manifests import read_objects
from gpuallot.sandbox import examples
from harness import PATHS, PODS, RefusedError, becomes, eventually, grant_of, is_running
from machines import instance, mig_uuid

H100 = {"model": "NVIDIA H100 80GB HBM3", "memoryMiB": 81000}
GRANTED = "gpuallot_container_granted_memory_bytes"


def create_examples(cluster, *names):
    for name in names:
        file = examples() / f"claims/{name}.yaml"
        cluster.create(*(document.value for document in read_objects(file)))


def opted_out(manifest):
    """So that the stock scheduler binds it."""
    return manifest | {"metadata": manifest["metadata"] | {"labels": {"hami.io/webhook": "ignore"}}}


def limited(manifest, limits):
    manifest["spec"]["containers"][0]["resources"]["limits"] = limits
    return manifest


def allocated(cluster):
    """The names of the claims that have cards."""
    claims = cluster.get(PATHS["ResourceClaim"].format("default"))["items"]
    return {c["metadata"]["name"] for c in claims if CARDS in str(c["status"].get("allocation"))}


def test_the_examples_run_and_a_claim_is_held_once(cluster):
    instances = instance(6, 0), instance(6, 1, "3g.40gb")
    use_claims(cluster, gpu_node(*[16384] * 5, H100), nvidia={"env": {"MIG_STRATEGY": "mixed"}})
    whole_gpus = cluster.node
    cluster.change_cards(gpu_node(*[16384] * 5, H100, *instances))
    create_examples(cluster, "selector")
    assert cluster.cards_seen(cluster.running("selector")) == [5]
    create_examples(cluster, "whole-card", "shared-by-containers", "shared-by-pods", "share", "mig")
    for name in ("whole-card", "shared-by-containers", "team-0", "team-1"):
        cluster.running(name)
    assert memory_seen(cluster, cluster.running("share")) == 4096
    for index, name in enumerate(("small", "large")):
        listed = cluster.exec(cluster.running("mig"), "nvidia-smi", name)
        assert re.findall(r"MIG-[\d-]+", listed) == [mig_uuid(6, index)]
    cluster.delete("mig", gracePeriodSeconds=0)
    cluster.change_cards(whole_gpus)
    assert cluster.audit() == dict.fromkeys(range(6), 1)

    def granted():
        return {labels["pod"]: mib / 2**20 for labels, mib in cluster.series(GRANTED)}

    eventually(lambda: granted().get("share") == 4096 and granted().get("team-0") == 16384)
    assert "team-1" not in granted()

    # The kubelet doesn't call the agent for a pod that joins a claim, or leaves it to another.
    (card,) = cluster.cards_seen(cluster.running("team-0"))
    cluster.end("team-0")
    joined = cluster.run(claiming("team-2", "team-card"))
    cluster.end("team-1")
    eventually(lambda: granted().get("team-2") == 16384)
    (spec,) = (file for file in cluster.specs() if b"team-card" in file.read_bytes())
    cluster.stop("agent")
    cluster.sh("rm /run/cdi/*")
    cluster.start("agent")
    cluster.await_ready()
    # Past control, so that only the node stands in its way.
    cluster.create(pod("pinned", {GPU: 1}, nodeName="node1"))
    cluster.held("pinned", "0 of")
    eventually(spec.exists)
    assert cluster.cards_seen(joined) == [card]
    cluster.end("team-2")
    assert cluster.cards_seen(cluster.running("pinned", nudge=True)) == [card]


@pytest.mark.long
def test_claims_and_limits_divide_the_same_cards_and_overbook_none(cluster):
    use_claims(cluster, gpu_node(16384, 16384, 16384))
    two_cards = {"name": "cards", "exactly": {"deviceClassName": CARDS, "count": 2}}
    # Only the allocation shows that the card isn't the one with this UUID.
    cluster.create(claim("mps", config=[mps(by_device={"GPU-another": "1Gi"})]))
    for manifest in (claiming("mps", "mps"), opted_out(claiming("mps", "mps"))):
        cluster.create(manifest)
        cluster.unbound("mps", "none of its devices")
        cluster.delete("mps", gracePeriodSeconds=0)
    cluster.create(claim("two", two_cards), limited(claiming("more", "two"), {GPU: 2}))
    cluster.create(opted_out(limited(claiming("stock", "two"), {GPU: 2})))
    cluster.unbound("stock", "doesn't fit beside it")
    cluster.unbound("more", "its limits and its claims don't fit together")
    assert "would not fit an empty node" in cluster.sh("gpuallot explain more", False).stdout
    for name in ("more", "stock"):
        cluster.delete(name, gracePeriodSeconds=0)

    cluster.create(claim("part", request(memory="3Gi")), claim("all"))
    both = cluster.run(claiming("both", "part", "all"))
    assert len(cluster.cards_seen(both)) == 2
    totals = {
        int(cluster.exec(both, f"CUDA_VISIBLE_DEVICES={n} cuda-try info").split()[3])
        for n in (0, 1)
    }
    # A small share's total leaves out the program's context.
    assert 2500 < min(totals) <= 3072
    assert max(totals) == 16384
    for limits in (share(100), {GPU: 1}):
        with pytest.raises(RefusedError, match="ask in one way"):
            cluster.create(limited(claiming("joiner", "part", nodeName="node1"), limits))
    # Before its claim, so that nothing is known at its creation.
    cluster.create(limited(claiming("early", "late", nodeName="node1"), {GPU: 1}))
    cluster.create(claim("late", request(memory="1Gi")), claiming("first", "late"))
    cluster.running("first")
    cluster.held("early", "ask in one way")
    cluster.create(claiming("second", "part", "late"))
    cluster.create(opted_out(claiming("third", "part", "late")))
    for name in ("second", "third"):
        cluster.unbound(name, "requests of one claim")
        cluster.delete(name, gracePeriodSeconds=0)
    cluster.end("first")
    eventually(lambda: "late" not in allocated(cluster))
    assert grant_of(cluster.pod("early")) is None
    assert "late is not reserved" in cluster.sh("gpuallot explain early", False).stdout
    cluster.delete("early", gracePeriodSeconds=0)
    cluster.run(limited(claiming("joiner", "all", nodeName="node1"), {GPU: 1}))
    cluster.end("joiner")
    cluster.end("both")
    eventually(lambda: not cluster.pods())

    burst = []
    for n in range(4):
        burst += [claim(f"c{n}", request(memory="8Gi")), claiming(f"c{n}", f"c{n}")]
        burst.append(pod(f"l{n}", share(8192)))
    cluster.create(*burst)
    eventually(lambda: sum(map(is_running, cluster.pods())) >= 6, 60)
    assert cluster.audit() == {0: 2, 1: 2, 2: 2}
    assert sum("nodeName" in each["spec"] for each in cluster.pods()) == 6


def test_quota_holds_for_claims_however_their_pods_arrive(cluster):
    # A card for each claim, or one that is being refused would leave the scheduler none to try.
    use_claims(cluster, gpu_node(*[16384] * 5))
    cluster.create(quota({"requests.nvidia.com/gpu": 1}))
    cluster.stop("control")
    cluster.create(claim("away"), claiming("away", "away"))
    cluster.unbound("away", "allocations.gpuallot.io")
    cluster.create(claim("foreign"))
    for driver, name in ((CARDS, "gpu-0"), ("nic.example.com", "port-0")):
        result = {"request": "card", "driver": driver, "pool": "far", "device": name}
        status = {"status": {"allocation": {"devices": {"results": [result]}}}}
        path = f"{PATHS['ResourceClaim'].format('default')}/foreign/status"
        assert name in str(cluster.request("PATCH", path, status, params={"dryRun": "All"}))
    cluster.restart("control")
    cluster.create(claiming("early", "early"), claim("early"))
    cluster.create(claim("opted"), opted_out(claiming("opted", "opted")))
    # Either of its claims alone would fit.
    cluster.create(claim("a"), claim("b"), opted_out(claiming("greedy", "a", "b")))
    names = {"away", "early", "opted"}
    assert {cluster.pod(name)["spec"]["schedulerName"] for name in names} == {"default-scheduler"}

    def the_one_bound():
        unfinished = cluster.get(PODS, fieldSelector="status.phase!=Failed")["items"]
        bound = {each["metadata"]["name"] for each in unfinished if "nodeName" in each["spec"]}
        if len(bound & {"greedy", *names}) > 1:
            raise RuntimeError(f"{bound} are over quota")
        return bound & names

    (first,) = eventually(the_one_bound)
    cluster.running(first)
    for other in {"greedy", *names} - {first}:
        cluster.unbound(other, 'quota "gpus" allows 1 with 1 used')
    becomes(lambda: (allocated(cluster), the_one_bound()), ({first}, {first}))
    cluster.end(first)
    (second,) = eventually(lambda: the_one_bound() - {first})
    cluster.running(second)
    becomes(lambda: (allocated(cluster), the_one_bound()), ({second}, {second}))
