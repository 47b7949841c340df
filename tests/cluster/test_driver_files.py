"""The driver reaches a bare image from each place where nodes keep it."""

import json
import os
import shutil

import pytest

from builders import GPU, card_indices, gpu_node, pod, share, uuid
from harness import eventually, grant_of
from roots import LIBRARIES, Root, library, missing_tool

BARE = {"image": "localhost/glibc:1", "securityContext": {"readOnlyRootFilesystem": True}}
INSTALL = """
from pathlib import Path
import msgspec
from gpuallot.model.cards import GPUNode
from gpuallot.sandbox import driver, mounts
node = msgspec.json.decode({node!r}, type=GPUNode).spec
"""
# An overlay takes the files that a driver under / adds to the host's own folders.
OVERLAY = """
layer=$(mktemp -d -p $CLUSTER) && mkdir $layer/upper $layer/work
mount -t overlay -o lowerdir=/usr,upperdir=$layer/upper,workdir=$layer/work overlay /usr
"""


def assert_driver_works(cluster):
    cluster.create(pod("other", {GPU: 1}))
    running = cluster.run(pod("bare", share(1000), main=BARE, securityContext={"runAsUser": 1000}))
    (index,) = card_indices(grant_of(running))
    listing = cluster.exec(running, "env -i /usr/bin/nvidia-smi -L")
    assert listing == f"GPU 0: NVIDIA A100 (UUID: {uuid(index)})"
    assert "LD_LIBRARY_PATH" not in cluster.environment(running)
    assert cluster.exec(running, "echo /dev/nvidia[!0-9]*").split() == [
        *("/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidiactl")
    ]
    return running


def nvml_source(cluster, running):
    mounts = cluster.oci_spec(running)["mounts"]
    return next(m["source"] for m in mounts if m["destination"] == f"{LIBRARIES}/libnvidia-ml.so.1")


@pytest.fixture
def moved_driver(cluster):
    """Hides the sandbox's own driver, so that the agent has to find the other."""
    cluster.use_cards(16384, 16384)
    usual = cluster.path("/run/nvidia/driver")
    usual.rename(usual.with_name("hidden"))
    yield INSTALL.format(node=json.dumps(cluster.node))
    usual.with_name("hidden").rename(usual)


def test_under_the_driver_containers_root(cluster):
    cluster.use_cards(16384, 16384)
    assert nvml_source(cluster, assert_driver_works(cluster)).startswith("/run/nvidia/driver/")


def test_under_gkes_folder(cluster, moved_driver):
    root = "/home/kubernetes/bin/nvidia"
    cluster.python(
        f"{moved_driver}mounts.private_folder(Path({root!r}))\n"
        f"driver.install_driver(node, Path({root!r}), driver.GKE_LAYOUT)"
    )
    try:
        cluster.configure(agent={"driverRoot": None})
        running = assert_driver_works(cluster)
        assert nvml_source(cluster, running).startswith(f"{root}/lib64/")
        as_on_gke = "LD_LIBRARY_PATH=/usr/local/nvidia/lib64 /usr/local/nvidia/bin/nvidia-smi -L"
        assert cluster.exec(running, as_on_gke).startswith("GPU 0: NVIDIA A100")
    finally:
        cluster.sh(f"umount -l {root}")


@pytest.mark.parametrize(
    ("libraries", "tools"),
    [
        (LIBRARIES[1:], "usr/bin"),
        ("usr/lib/nvidia/tesla", "usr/libexec/nvidia/tesla/bin"),
        ("usr/local/glibc/usr/lib", "usr/local/bin"),
    ],
    ids=["debian", "bottlerocket", "talos"],
)
def test_under_the_hosts_root(cluster, moved_driver, libraries, tools):
    cluster.sh(OVERLAY)
    try:
        layout = (libraries, tools, "usr/lib/firmware")
        cluster.python(f"{moved_driver}driver.install_driver(node, Path('/'), {layout})")
        cluster.configure(agent={"driverRoot": None})
        assert nvml_source(cluster, assert_driver_works(cluster)).startswith(f"/{libraries}/")
    finally:
        cluster.sh("umount -l /usr")


def test_nvidias_own_spec_supplies_the_files_and_hooks_but_not_the_cards(cluster):
    cluster.use_cards(16384, 16384)
    root, version = "/run/nvidia/driver", cluster.gpu_node()["driverVersion"]
    library = f"{LIBRARIES}/libnvidia-ml.so.{version}"
    files = (library, "/usr/bin/nvidia-smi", f"/lib/firmware/nvidia/{version}/gsp_simulated.bin")

    def hook(link, target):
        # As NVIDIA's do, it runs in the container's root folder before that becomes /.
        args = ["busybox", "ln", "-s", target, f".{link}"]
        return {"hookName": "createContainer", "path": "/run/cluster/bin/busybox", "args": args}

    spec = {
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void", f"NVIDIA_CTK_LIBCUDA_DIR={LIBRARIES}"],
            "deviceNodes": [{"path": "/dev/nvidiactl"}],
            "mounts": [
                {"hostPath": root + path, "containerPath": path, "options": ["ro", "bind"]}
                for path in files
            ],
            "hooks": [hook(f"{LIBRARIES}/libnvidia-ml.so.1", library)],
        },
        "devices": [
            {
                "name": str(n),
                "containerEdits": {
                    "deviceNodes": [{"path": f"/dev/nvidia{n}"}],
                    "hooks": [hook("/tmp/card", str(n))],
                },
            }
            for n in range(2)
        ],
    }
    theirs = cluster.path("/etc/cdi/nvidia.yaml")
    theirs.write_text(json.dumps(spec))
    try:
        running = assert_driver_works(cluster)
    finally:
        theirs.unlink()
    assert cluster.environment(running)["NVIDIA_CTK_LIBCUDA_DIR"] == LIBRARIES
    assert [int(cluster.exec(running, "readlink /tmp/card"))] == cluster.cards_seen(running)


def test_an_image_with_its_own_driver_and_preload_list_gets_the_hosts_and_keeps_its_list(
    cluster, tmp_path, unavailable
):
    if problem := missing_tool():
        unavailable(problem)
    cluster.use_cards(16384, 16384)
    root = Root(tmp_path / "root", cluster.path("/run/cluster/bin/busybox").readlink())
    root.add_stale_compat()
    root.write("/opt/liballoc.so", library(None, "allocator"))
    root.write("/etc/ld.so.preload", "/opt/liballoc.so\n")
    cluster.path("/run/cluster/stale.tar").write_bytes(root.archive("localhost/stale:1"))
    cluster.sh("ctr -n k8s.io images import $CLUSTER/stale.tar")
    main = BARE | {"image": "localhost/stale:1"}
    running = cluster.run(pod("stale", share(4096), main=main, securityContext={"runAsUser": 1000}))
    script = "which-library libcuda.so.1; ldconfig -p | grep libcuda.so.1; cat /etc/ld.so.preload"
    found, listed, *preloads = cluster.exec(running, script).splitlines()
    assert found.split()[-1] == listed.split()[-1] == f"{LIBRARIES}/libcuda.so.1"
    assert preloads == ["/opt/liballoc.so", "/usr/lib/gpuallot/libgpuallot.so"]
    assert cluster.exec(running, "cuda-try take plain 3000 take plain 3000").splitlines() == [
        *("3000 MiB: allocated", "3000 MiB: out of memory")
    ]


def test_privileged_containers_compute_on_their_granted_cards(cluster):
    cluster.use_cards(16384, 16384, 16384)
    main = {
        "image": "localhost/glibc:1",
        "command": ["cuda-try", "take", "plain", "1000", "sleep"],
        "securityContext": {"privileged": True},
    }
    granted = {"share": (share(4000), uuid(1)), "whole": ({GPU: 1}, uuid(2))}
    for name, (limits, card) in granted.items():
        cluster.create(pod(name, limits, main=main, annotations={"nvidia.com/use-gpuuuid": card}))

    def holders():
        used = cluster.series("gpuallot_container_used_memory_bytes")
        return {(labels["pod"], labels["uuid"]) for labels, size in used if size > 1000 << 20}

    eventually(lambda: holders() == {(name, card) for name, (_, card) in granted.items()})
    for name, (_, card) in granted.items():
        listing = cluster.exec(cluster.running(name), "nvidia-smi -L")
        assert listing == f"GPU 0: NVIDIA A100 (UUID: {card})"


@pytest.mark.long
def test_where_no_folder_runs_the_hook_pods_start_without_it_and_doctor_says_so(cluster):
    def hooks(name):
        found = cluster.oci_spec(cluster.run(pod(name, share(1000)))).get("hooks", {})
        return [hook["path"] for hook in found.get("createContainer", ())]

    def doctor():
        return cluster.sh("gpuallot doctor -o json", check=False).stdout

    cluster.use_cards(16384, 16384)
    try:
        cluster.sh("mount -o remount,noexec /var/lib/gpuallot")
        assert hooks("second") == ["/var/run/cdi/gpuallot-hook/gpuallot-hook"]
        cluster.sh("mount --bind -o noexec /run/cdi/gpuallot-hook /run/cdi/gpuallot-hook")
        assert hooks("third") == ["/var/lib/kubelet/device-plugins/.gpuallot/gpuallot-hook"]
        cluster.sh("mount -o remount,noexec /var/lib/kubelet")
        assert hooks("fourth") == ["/dev/gpuallot/gpuallot-hook"]
        cluster.sh("mount --bind -o noexec /dev/gpuallot /dev/gpuallot")
        assert hooks("none") == []
        eventually(lambda: "/var/lib/gpuallot/hook (it is mounted noexec)" in doctor())
    finally:
        cluster.sh("for f in gpuallot kubelet; do mount -o remount,exec /var/lib/$f; done")
        cluster.sh("umount /run/cdi/gpuallot-hook /dev/gpuallot", check=False)
    cluster.path("/var/lib/gpuallot/hook/gpuallot-hook").write_text("damaged")
    assert hooks("first") == ["/var/lib/gpuallot/hook/gpuallot-hook"]
    eventually(lambda: "container hook" not in doctor())


def test_a_pod_sees_every_pci_device_so_discovery_needs_no_host_network(cluster):
    cluster.use_cards({"memoryMiB": 16384, "numa": 1}, 16384)
    listing = "ls /sys/bus/pci/devices; true"
    assert cluster.exec(cluster.run(pod("plain")), listing) == cluster.sh(listing)
    assert [card.get("numa") for card in cluster.gpu_node()["cards"]] == [1, None]


def test_without_the_unified_memory_node_the_node_closes_and_says_how_to_make_it(cluster):
    cluster.path("/dev/nvidia-uvm").unlink()
    try:
        eventually(lambda: "nvidia-modprobe -u" in cluster.gpu_node().get("closed", ""))
    finally:
        cluster.change_cards(cluster.node)


def test_after_a_driver_upgrade_the_agent_restarts_and_hands_over_the_new_files(
    cluster, moved_driver
):
    cluster.change_cards(gpu_node(16384, 16384, driverVersion="590.1"))
    try:
        eventually(lambda: cluster.gpu_node().get("closed") == "its agent is stopping")
        cluster.restart("agent")
        assert nvml_source(cluster, assert_driver_works(cluster)).endswith(".so.590.1")
    finally:
        cluster.stop("agent")
        shutil.rmtree(cluster.path("/run/nvidia/driver"))
        cluster.node = gpu_node(16384, 16384)


def test_a_driver_that_hangs_closes_the_node_until_it_answers(cluster):
    cluster.configure(health={"hungSeconds": 2})
    (table,) = cluster.path("/run/nvidia/driver/lib/firmware/nvidia").glob("*/gsp_simulated.bin")
    saved, pipe = table.with_name("saved"), table.with_name("pipe")
    # Opening a pipe that has no writer blocks, inside the driver's own call.
    os.mkfifo(pipe)
    saved.hardlink_to(table)
    (link := table.with_name("link")).hardlink_to(pipe)
    link.replace(table)
    try:
        eventually(lambda: "has not answered" in cluster.gpu_node().get("closed", ""))
        assert cluster.environment(cluster.run(pod("plain")))["NVIDIA_VISIBLE_DEVICES"] == "void"
    finally:
        saved.replace(table)
        os.close(os.open(pipe, os.O_RDWR))
        pipe.unlink()
    eventually(lambda: "closed" not in cluster.gpu_node())
