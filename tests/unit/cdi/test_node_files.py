"""What the agent reads and writes on a node: the driver, specs and the kubelet's checkpoint."""

import base64
import json
import platform
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from builders import grant_text, typed_node, uuid
from gpuallot.cdi import toolkit
from gpuallot.cdi.driver import Driver, DriverError
from gpuallot.cdi.host import Host
from gpuallot.cdi.spec import Edits
from gpuallot.cdi.store import Record, SpecStore, fresh_name
from gpuallot.kubelet.checkpoint import FILE_NAME, CheckpointError, Holder, read_checkpoint
from gpuallot.model.grant import read_grant
from gpuallot.model.ledger import Charge
from gpuallot.sandbox.driver import install_driver
from roots import lay_out

LIB = f"usr/lib/{platform.machine()}-linux-gnu"
V = "550.163.01"
RECORD = Record(1, "default/p", "main", read_grant(grant_text(main=[(0, 100, 5)])), (("main",),))


def mounts(driver):
    return {mount.container_path: mount.host_path for mount in driver.files(V).mounts}


def test_a_driver_containers_files_are_found_through_its_absolute_links(tmp_path):
    root = "/run/nvidia/driver"
    lay_out(
        tmp_path / root[1:],
        [
            *(f"usr/lib64/{name}.so.{V}" for name in ("libcuda", "libnvidia-ml", "libEGL_nvidia")),
            *(
                f"usr/lib64/{name}.so.1 -> /usr/lib64/{name}.so.{V}"
                for name in ("libcuda", "libnvidia-ml")
            ),
            *("usr/lib64/libcuda.so -> libcuda.so.1", f"usr/lib64/vdpau/libvdpau_nvidia.so.{V}"),
            *(
                "usr/lib64/libnvidia-egl-gbm.so.1.1.1",
                "usr/lib64/libcudart.so.12",
                "usr/lib64/libc.so.6",
            ),
            *("usr/lib64/libcuda.so.470.1", "usr/lib64/libnvloop.so -> libnvloop.so"),
            *("usr/bin/nvidia-smi", "usr/bin/nvidia-modprobe", "lib -> usr/lib"),
            *(
                f"usr/lib/firmware/nvidia/{V}/gsp_tu.bin",
                "usr/share/vulkan/icd.d/nvidia_icd.json",
            ),
        ],
    )
    found = mounts(Driver(Host(tmp_path)))
    for folder in (f"/{LIB}", "/usr/lib64"):
        assert sorted(
            p.removeprefix(f"{folder}/") for p in found if p.startswith(f"{folder}/")
        ) == [
            *(f"libEGL_nvidia.so.{V}", "libcuda.so", "libcuda.so.1", f"libcuda.so.{V}"),
            *("libnvidia-egl-gbm.so.1.1.1", "libnvidia-ml.so.1", f"libnvidia-ml.so.{V}"),
            f"vdpau/libvdpau_nvidia.so.{V}",
        ]
    assert found["/usr/lib64/libcuda.so"] == f"{root}/usr/lib64/libcuda.so.{V}"
    assert {place: path for place, path in found.items() if ".so" not in place} == {
        "/usr/bin/nvidia-smi": f"{root}/usr/bin/nvidia-smi",
        "/etc/vulkan/icd.d/nvidia_icd.json": f"{root}/usr/share/vulkan/icd.d/nvidia_icd.json",
        f"/lib/firmware/nvidia/{V}/gsp_tu.bin": f"{root}/usr/lib/firmware/nvidia/{V}/gsp_tu.bin",
    }


def test_debians_alternatives_lead_to_the_real_files_in_both_of_its_folders(tmp_path):
    real = f"{LIB}/nvidia/current"
    lay_out(
        tmp_path,
        [
            *(f"{real}/libnvidia-ml.so.{V}", f"{real}/libnvidia-ml.so.1 -> libnvidia-ml.so.{V}"),
            f"{LIB}/libnvidia-ml.so.1 -> /etc/alternatives/nvml",
            f"etc/alternatives/nvml -> /{real}/libnvidia-ml.so.1",
            f"{LIB}/libnvidia-glcore.so.{V}",
        ],
    )
    found = mounts(Driver(Host(tmp_path)))
    assert found[f"/{LIB}/libnvidia-ml.so.1"] == f"/{real}/libnvidia-ml.so.{V}"
    assert f"/{LIB}/libnvidia-glcore.so.{V}" in found


def test_a_missing_or_half_upgraded_driver_is_named(tmp_path):
    with pytest.raises(DriverError, match="not under /, /run/nvidia/driver, /home/kubernetes"):
        Driver(Host(tmp_path))
    lay_out(
        tmp_path,
        ["lib64/libnvidia-ml.so.1 -> libnvidia-ml.so.570.1", "lib64/libnvidia-ml.so.570.1"],
    )
    with pytest.raises(DriverError, match=f"the driver is version {V}, but its libraries"):
        Driver(Host(tmp_path)).files(V)
    with pytest.raises(DriverError, match="/dev/nvidiactl doesn't exist"):
        Driver(Host(tmp_path)).control_nodes()


def test_nvidias_spec_is_used_only_while_it_matches_the_host(tmp_path):
    library = f"/usr/lib64/libcuda.so.{V}"
    edits = {
        "mounts": [{"hostPath": library, "containerPath": library}],
        "hooks": [{"hookName": "createContainer", "path": "/usr/bin/nvidia-cdi-hook"}],
        "deviceNodes": [{"path": "/dev/nvidia3"}],
        "env": ["NVIDIA_VISIBLE_DEVICES=all"],
    }
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [], "containerEdits": edits}
    lay_out(tmp_path, [library[1:], "etc/cdi/broken.yaml", "etc/cdi/nvidia.yaml"])
    (tmp_path / "etc/cdi/broken.yaml").write_text("{")
    (tmp_path / "etc/cdi/nvidia.yaml").write_text(json.dumps(spec))
    assert toolkit.find_toolkit_spec(Host(tmp_path), V) is None
    lay_out(tmp_path, ["usr/bin/nvidia-cdi-hook"])
    assert toolkit.find_toolkit_spec(Host(tmp_path), "570.1") is None
    used = toolkit.driver_edits(toolkit.find_toolkit_spec(Host(tmp_path), V))
    assert (len(used.mounts), len(used.hooks), used.device_nodes, used.env) == (1, 1, (), ())


def test_nvml_gives_each_card_and_one_lost_card_costs_only_itself(tmp_path):
    node = typed_node(
        {"memoryMiB": 14910, "reservedMiB": 450, "model": "Tesla T4", "pciAddress": "0001:af:00.0"},
        {"memoryMiB": 1, "healthy": False, "fault": "lost"},
        {"memoryMiB": 143360, "healthy": False},
    )
    install_driver(node.spec, tmp_path)
    # In a process of its own, because a process can load only one NVML.
    code = (
        "import sys, msgspec, gpuallot.nvml\n"
        "print(msgspec.json.encode(gpuallot.nvml.Nvml().scan(sys.argv[1])).decode())"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path / LIB / "libnvidia-ml.so.1"]
    )
    version, cards, silent = json.loads(output)
    assert (version, silent) == ("580.65.06", 1)
    assert cards[0] == {
        "uuid": uuid(0),
        "model": "Tesla T4",
        "memoryMiB": 14910,
        "reservedMiB": 450,
        "minor": 0,
        "pciAddress": "0001:af:00.0",
    }
    assert (cards[1]["minor"], cards[1]["memoryMiB"], cards[1]["healthy"]) == (2, 143360, False)


def test_specs_are_the_ledger_and_survive_the_agent(tmp_path):
    first = SpecStore(tmp_path)
    for uid in ("uid-1", "uid-1", "uid-2"):
        first.write_grant(fresh_name(), uid, RECORD, Edits(env=("A=b",)))
    second = SpecStore(tmp_path)
    second.refresh()
    assert second.holdings()["uid-1"].charges == {uuid(0): Charge(100, 5, 1)}
    second.release("uid-1")
    first.refresh()
    assert first.pod_uids() == {"uid-2"}
    assert len(list(tmp_path.iterdir())) == 1


def test_version_1_of_a_spec_on_disk_still_opens(tmp_path):
    record = {"version": 1, "pod": "default/p", "container": "main", "stages": [["main"]]}
    record["grant"] = json.loads(grant_text(main=[(0, 100, 5)]))
    spec = {"cdiVersion": "0.6.0", "kind": "gpuallot.io/grant", "devices": []}
    spec["annotations"] = {"gpuallot.io/record": json.dumps(record)}
    (file := tmp_path / f"gpuallot-grant_uid-1_{'a' * 32}.json").write_text(json.dumps(spec))
    store = SpecStore(tmp_path)
    store.refresh()
    assert store.records("uid-1") == [RECORD]
    for damaged in (json.dumps(spec).replace('version\\": 1', 'version\\": 2'), "", "{"):
        file.write_text(damaged + " ")
        store.refresh()
        assert "may hold any card" in store.holdings()["uid-1"].unknown


def test_a_pod_uid_cannot_steer_a_spec_out_of_its_folder(tmp_path):
    with pytest.raises(ValueError, match="not the name of a grant's spec"):
        SpecStore(tmp_path / "cdi").write_grant(fresh_name(), "../x", RECORD, Edits())


ENTRY = {
    "PodUID": "uid",
    "ContainerName": "main",
    "ResourceName": "nvidia.com/gpu",
    "DeviceIDs": {"-1": ["a"], "0": ["b"]},
    "AllocResp": base64.b64encode(b"\x2a\x07\x0a\x05x/y=z").decode(),
}


def test_the_checkpoint_says_who_holds_what(tmp_path):
    assert read_checkpoint(tmp_path).holders == ()
    data = {"PodDeviceEntries": [ENTRY], "RegisteredDevices": {"nvidia.com/gpu": []}}
    (tmp_path / FILE_NAME).write_text(json.dumps({"Data": data, "Checksum": 1}))
    assert read_checkpoint(tmp_path).holders == (
        Holder("uid", "main", "nvidia.com/gpu", frozenset("ab"), ("x/y=z",)),
    )


@given(st.sampled_from(sorted(ENTRY)), st.sampled_from([7, ["a"], {"a": 1}]))
def test_a_checkpoint_of_another_shape_is_an_error(tmp_path, key, value):
    data = {"PodDeviceEntries": [ENTRY | {key: value}], "RegisteredDevices": None}
    (tmp_path / FILE_NAME).write_text(json.dumps({"Data": data}))
    with pytest.raises(CheckpointError, match=key):
        read_checkpoint(tmp_path)


def test_a_withheld_spec_keeps_its_record_and_stays_so_through_a_restart_and_a_repair(tmp_path):
    def offered():
        specs = (json.loads(file.read_text()) for file in tmp_path.iterdir())
        return {f"{spec['kind']}={each['name']}" for spec in specs for each in spec["devices"]}

    grant = read_grant(grant_text(main=[(0, 100, 5)], other=[(1, 100, 5)]))
    grant = replace(grant, borrowers={"guest": ("main",)})
    names = {container: fresh_name() for container in ("main", "other", "guest")}
    records = {name: replace(RECORD, container=c, grant=grant) for c, name in names.items()}
    store = SpecStore(tmp_path)
    for name, record in records.items():
        store.write_grant(name, "uid-1", record, Edits(env=("A=b",)))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    store.withhold({uuid(0)})
    (store := SpecStore(tmp_path)).refresh()
    store.write_grant(names["main"], "uid-1", records[names["main"]], Edits(env=("A=b",)))
    assert offered() & records.keys() == {names["other"]}
    assert {name: record for name, _, record in store.specs()} == records
    assert store.withholds_just({uuid(0)})
    assert not store.withholds_just(set())
    store.withhold(set())
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
