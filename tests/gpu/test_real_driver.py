"""The node's adapters against a real driver. Needs one NVIDIA GPU, and no cluster or download."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuallot.agent.edits import container_edits, find_driver_files
from gpuallot.cdi.driver import Driver
from gpuallot.cdi.host import Host
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.demand import Demand
from gpuallot.nvml import Nvml

pytestmark = pytest.mark.skipif(
    not (Path("/dev/nvidiactl").exists() and shutil.which("nvidia-smi")), reason="no NVIDIA GPU"
)


@pytest.fixture(scope="module")
def driver():
    return Driver(Host(Path("/")))


@pytest.fixture(scope="module")
def scan(driver):
    nvml = Nvml()
    yield nvml.scan(driver.nvml)
    nvml.close()


def test_cards_agree_with_nvidia_smi(scan):
    query = "--query-gpu=uuid,name,driver_version,pci.bus_id,memory.total,memory.reserved"
    output = subprocess.check_output(
        ["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True
    )
    for card, line in zip(scan.cards, output.splitlines(), strict=True):
        uuid, name, version, address, total, reserved = line.split(", ")
        assert (card.uuid, card.model, scan.driver_version) == (uuid, name, version)
        assert address.lower().endswith(card.pci_address)
        assert card.memory_mib == pytest.approx(int(total) - int(reserved), abs=2)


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
