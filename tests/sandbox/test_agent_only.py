"""The agent in place of NVIDIA's device plugin: no control, no webhook, the stock scheduler."""

import json
import re

from builders import GPU, card_indices, gpu_node, pod, uuid
from gpuallot.model.nvidia import CONFIG_LABEL
from harness import eventually, grant_of, sandbox

VISIBLE = "NVIDIA_VISIBLE_DEVICES"
SLICED = """
flags: {gdrcopyEnabled: true, plugin: {deviceListStrategy: envvar, passDeviceSpecs: true}}
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources: [{name: nvidia.com/gpu, replicas: 3}]
"""


POD_RESOURCES = """
import grpc
channel = grpc.insecure_channel("unix:///var/lib/kubelet/pod-resources/kubelet.sock")
print(channel.unary_unary("/v1.PodResourcesLister/List")(b"", timeout=30))
"""


def test_the_kubelet_decides_and_a_label_picks_the_settings(root, tmp_path):
    (entries := tmp_path / "entries").mkdir()
    (entries / "default").write_text("flags: {gdrcopyEnabled: true}")
    (entries / "sliced").write_text(SLICED)
    nvidia = {"decider": "kubelet", "config": str(entries)}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"apiVersion": "gpuallot.io/v1alpha1", "nvidia": nvidia}))
    cards = [{"memoryMiB": 16384, "numa": numa} for numa in (0, 1, 0)]
    node = gpu_node(*cards, nvlinks=[{"cards": [uuid(0), uuid(2)], "count": 4}])
    with sandbox(tmp_path, "--config", config, node=node) as cluster:
        assert not cluster.path("/run/cluster/control.pid").exists()
        cluster.sh("mknod /dev/gdrdrv c 1 3")
        pair = cluster.run(pod("pair", {GPU: 2}))
        assert pair["spec"]["schedulerName"] == "default-scheduler"
        assert cluster.cards_seen(pair) == [0, 2]
        assert (cluster.process(pair) / "root/dev/gdrdrv").is_char_device()
        assert card_indices(eventually(lambda: grant_of(cluster.pod("pair")))) == [0, 2]
        kept = cluster.path("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
        (entry,) = json.loads(kept.read_text())["Data"]["PodDeviceEntries"]
        assert {k: sorted(ids) for k, ids in entry["DeviceIDs"].items()} == {
            "0": [uuid(0), uuid(2)]
        }
        listed = re.findall(r"GPU-[\d-]{36}", cluster.python(POD_RESOURCES))
        assert sorted(listed) == [uuid(0), uuid(2)]
        assert (doctor := cluster.sh("gpuallot doctor", check=False)).returncode == 0, doctor.stdout

        cluster.label(**{CONFIG_LABEL: "absent"})
        eventually(lambda: 'names "absent"' in cluster.sh("gpuallot doctor", check=False).stdout)
        cluster.offers({GPU: 3})

        cluster.label(**{CONFIG_LABEL: "sliced"})
        cluster.offers({GPU: 2, f"{GPU}.shared": 3})
        cluster.create(pod("greedy", {f"{GPU}.shared": 2}))
        eventually(
            lambda: "failRequestsGreater" in cluster.pod("greedy")["status"].get("message", "")
        )
        cluster.create(*(pod(name, {f"{GPU}.shared": 1}) for name in "ab"))
        for replica in map(cluster.running, "ab"):
            env = cluster.environment(replica)
            assert (env[VISIBLE], env["NVIDIA_GDRCOPY"]) == (uuid(1), "enabled")
            assert cluster.cards_seen(replica) == [1]
        cluster.stop("kubelet")
        cluster.start("kubelet")
        # Once this runs, the kubelet has admitted its earlier pods again.
        cluster.run(pod("later"))
        assert cluster.container_id(cluster.running("pair")) == cluster.container_id(pair)
        labels = cluster.get("/api/v1/nodes/node1")["metadata"]["labels"]
        assert labels["nvidia.com/gpu.sharing-strategy"] == "time-slicing"
        # The stock scheduler learns of a lost driver only through the devices' health.
        cluster.sh("mv /dev/nvidiactl /dev/gone")
        cluster.offers({f"{GPU}.shared": 2})
        assert "Traceback" not in cluster.log("agent")
