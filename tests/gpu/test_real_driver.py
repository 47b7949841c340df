"""The node's adapters against a real driver. Needs one NVIDIA GPU, and no cluster or download."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpuallot.agent.edits.cards import container_edits, find_driver_files
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.demand import Demand
from gpuallot.nvml.processes import ProcessReader
from gpuallot.sandbox.bare import start_try
from harness import eventually
from inventories import Machine


def mib(element, path):
    return int(element.findtext(path).removesuffix(" MiB"))


def test_cards_agree_with_nvidia_smis_full_report(scan):
    report = ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "-q", "-x"]))
    assert scan.driver_version == report.findtext("driver_version")
    for card, gpu in zip(scan.cards, report.iter("gpu"), strict=True):
        total, reserved = (mib(gpu, f"fb_memory_usage/{key}") for key in ("total", "reserved"))
        assert (card.uuid, card.model) == (gpu.findtext("uuid"), gpu.findtext("product_name"))
        assert card.minor == int(gpu.findtext("minor_number"))
        assert gpu.findtext("pci/pci_bus_id").lower().endswith(card.pci_address)
        assert (card.memory_mib, card.reserved_mib) == pytest.approx(
            (total - reserved, reserved), abs=2
        )
        faults = ("mig_mode/current_mig", "remapped_rows/remapped_row_failure")
        assert card.healthy == all(gpu.findtext(key) not in ("Enabled", "Yes") for key in faults)


def test_processes_agree_with_nvidia_smis_full_report(scan):
    usable = [card.uuid for card in scan.cards if card.healthy]
    uuid = usable[0] if usable else pytest.skip("every GPU is faulty, or in MIG mode")
    with start_try(dict(os.environ, CUDA_VISIBLE_DEVICES=uuid), "take plain 1000 wait") as process:
        assert process.stdout.readline() == "1000 MiB: allocated\n"
        # A process that has just ended may still have samples of compute.
        uses = ProcessReader().read(uuid).items()
        ours = {pid: use.memory_mib for pid, use in uses if use.memory_mib}
        report = ElementTree.fromstring(
            subprocess.check_output(["nvidia-smi", "-q", "-x", "-i", uuid])
        )
    theirs = {int(p.findtext("pid")): mib(p, "used_memory") for p in report.iter("process_info")}
    assert ours == pytest.approx(theirs, abs=2)
    assert max(ours.values()) > 1000


def test_a_spec_holds_the_card_and_every_driver_library_that_cuda_loads(driver, scan):
    card, node = scan.cards[0], GPUNodeSpec(scan.cards, driver_version=scan.driver_version)
    shared, theirs = find_driver_files(driver, scan.driver_version)
    own = container_edits([Demand(whole=True).on(card)], node, driver, theirs, Path("/sys"))
    assert {f"/dev/nvidia{card.minor}", "/dev/nvidiactl"} <= {n.path for n in own.device_nodes}
    code = (
        "import ctypes; assert not ctypes.CDLL('libcuda.so.1').cuInit(0)\n"
        "print(open('/proc/self/maps').read())"
    )
    mapped = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    loaded = {Path(word).name for word in mapped if word.endswith(f".so.{scan.driver_version}")}
    assert f"libcuda.so.{scan.driver_version}" in loaded
    assert loaded | {"nvidia-smi"} <= {Path(mount.container_path).name for mount in shared.mounts}


def test_the_agent_lets_go_of_cordoned_cards_and_takes_them_back(driver, scan, tmp_path):
    """Nothing is reset. It is only seen whether a reset would find the agent in its way."""
    if not driver.node("/dev/nvidiactl"):
        pytest.skip("the agent needs device nodes")
    machine = Machine(tmp_path)
    settings = json.loads(machine.config.read_text())
    settings["agent"] |= {"hostRoot": "/", "sysfsRoot": "/sys", "driverRoot": driver.root}
    machine.config.write_text(json.dumps(settings))

    def holds_a_card():
        assert machine.faults() == faults
        files = Path(f"/proc/{machine.process.pid}/fd").iterdir()
        return any(re.fullmatch(r"nvidia\d+", file.resolve().name) for file in files)

    machine.start()
    try:
        faults = machine.faults()
        for cordons in ({}, {card.uuid: "" for card in scan.cards}) * 2:
            machine.cordons = cordons
            eventually(lambda cordons=cordons: holds_a_card() != bool(cordons))
        # Long enough for looks from brief processes.
        until = time.monotonic() + 3
        while time.monotonic() < until:
            assert not holds_a_card()
    finally:
        machine.stop()
