"""Users' own claims, as written for NVIDIA's DRA driver, on the same cards as limits."""

import re

from builders import GPU, gpu_node, pod
from claiming import (
    claiming,
    memory_seen,
    use_claims,
)
from gpuallot.files.manifests import read_objects
from gpuallot.sandbox import examples
from harness import eventually
from machines import instance, mig_uuid

H100 = {"model": "NVIDIA H100 80GB HBM3", "memoryMiB": 81000}
GRANTED = "gpuallot_container_granted_memory_bytes"


def create_examples(cluster, *names):
    for name in names:
        file = examples() / f"claims/{name}.yaml"
        cluster.create(*(document.value for document in read_objects(file)))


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
