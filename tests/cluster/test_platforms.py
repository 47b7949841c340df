"""Beside NVIDIA's operator, and under the taint and admission plugin of a managed cluster."""

import json

from builders import GPU, container, pod, share
from harness import eventually
from nvidias_operator import GPU_PODS, GPU_TOLERATION, is_evicted_for_an_upgrade

NODE = "/api/v1/nodes/node1"
VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def test_every_dialect_is_known_to_a_driver_upgrade_and_tolerates_the_gpu_taint(cluster):
    for manifest in GPU_PODS:
        stored = cluster.create(manifest, dryRun="All")
        assert is_evicted_for_an_upgrade(stored), stored
        assert stored["spec"]["tolerations"].count(GPU_TOLERATION) == 1, stored
    plain = cluster.create(pod("plain"), dryRun="All")
    assert not is_evicted_for_an_upgrade(plain)
    assert GPU_TOLERATION not in plain["spec"]["tolerations"]


def test_shares_pass_the_taints_that_whole_cards_do_and_plan_agrees(cluster):
    def taint(*taints):
        cluster.request("PATCH", NODE, {"spec": {"taints": taints}})

    def planned(manifest):
        cluster.path("/run/cluster/tainted.json").write_text(json.dumps(manifest))
        dump = "kubectl get nodes,gpunodes,pods -o json > $CLUSTER/dump.json"
        said = cluster.sh(f"{dump}; gpuallot plan $CLUSTER/dump.json $CLUSTER/tainted.json -o json")
        return json.loads(said)["pods"][-1]["outcome"]

    cluster.use_cards(16384)
    try:
        taint({"key": GPU, "value": "present", "effect": "NoSchedule"})
        # Once it says so of this pod, the stock scheduler has seen the taint.
        cluster.create(pod("scout", nodeSelector={"no": "node"}))
        cluster.unbound("scout", "taint")
        cluster.delete("scout")
        cluster.create(pod("plain"), pod("kai", annotations={"gpu-fraction": "0.25"}))
        cluster.run(pod("ours", share(1000)))
        cluster.running("kai")
        cluster.unbound("plain", "taint")
        assert [planned(pod("new", limits)) for limits in (share(1000), {})] == ["placed", "waits"]
    finally:
        taint()


def test_the_operators_validator_passes_in_a_namespace_that_is_not_exempt(cluster):
    def as_the_operators(manifest, app):
        manifest["metadata"]["labels"] = {"app": app}
        return manifest

    cluster.use_cards(16384)
    asks = {"nvidia.cdi.k8s.io/container.main": "management.nvidia.com/gpu=all"}
    root = {"securityContext": {"privileged": True}, "env": [{"name": VISIBLE, "value": "all"}]}
    check = container("check", {GPU: 1}, image="localhost/glibc:1", command=["/usr/bin/nvidia-smi"])
    on_node = {"nodeName": "node1", "restartPolicy": "OnFailure"}
    cuda = pod("cuda", main=root, annotations=asks, **on_node)
    plugin = pod("plugin", main={"command": ["true"]}, initContainers=[check], **on_node)
    cluster.create(
        as_the_operators(cuda, "nvidia-cuda-validator"),
        as_the_operators(plugin, "nvidia-device-plugin-validator"),
        pod("builder", main=root),
    )
    assert cluster.environment(cluster.running("cuda"))[VISIBLE] == "all"
    assert cluster.environment(cluster.running("builder"))[VISIBLE] == "void"
    eventually(lambda: cluster.pod("plugin")["status"]["phase"] == "Succeeded")
