"""MIG through the simulated driver: the agent's inventory, faults, device nodes and limits."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from builders import GPU, typed_node, uuid
from gpuallot.agent.edits.cards import card_nodes
from gpuallot.cdi.driver import Driver, DriverError
from gpuallot.cdi.host import Host
from gpuallot.files.manifests import read_gpu_node
from gpuallot.model.grant import GrantedCard
from gpuallot.sandbox.bare import simulated_driver, start_try, with_share
from gpuallot.sandbox.driver import (
    inject_fault,
    reset_card,
)
from harness import GPUALLOT, eventually
from machines import a100, instance, mig_uuid, saved

# It changes no card's state, and the agent looks at once after any Xid.
HARMLESS = "xid 45"


def pairs(text):
    return {f"nvidia.com/{name}": value for name, value in (p.split("=") for p in text.split())}


def test_the_saved_a100_offers_what_nvidias_plugin_would(machine, run, tmp_path):
    (file := tmp_path / "node.yaml").write_text(
        run("topology", saved("smi-q-a100-sxm4-mig.xml"), "-o", "gpunode")[1]
    )
    machine.lay_out(read_gpu_node(file).spec)
    machine.start()
    common = pairs("""
        mig.capable=true mps.capable=false gpu.family=ampere gpu.compute.major=8
        gpu.compute.minor=0 gpu.mode=compute gpu.machine=unknown gpu.sharing-strategy=none""")
    whole = pairs("gpu.product=NVIDIA-A100-SXM4-80GB gpu.count=1 gpu.memory=81920 gpu.replicas=0")
    profile = """
        @.product=NVIDIA-A100-SXM4-80GB-MIG-1g.20gb @.count=4 @.memory=19968 @.replicas=1
        @.sharing-strategy=none @.multiprocessors=14 @.slices.gi=1 @.slices.ci=1 @.engines.copy=1
        @.engines.decoder=1 @.engines.encoder=0 @.engines.jpeg=0 @.engines.ofa=0"""
    for machine.strategy, resources, labels in (
        # NVIDIA's offers the GPU here, although CUDA can't use it.
        ("none", {}, whole),
        ("single", {GPU: 4}, pairs(f"mig.strategy=single {profile.replace('@', 'gpu')}")),
        (
            "mixed",
            {"nvidia.com/mig-1g.20gb": 4},
            whole | pairs(f"mig.strategy=mixed {profile.replace('@', 'mig-1g.20gb')}"),
        ),
    ):
        seen = machine.seen()
        assert Counter(card.resource for card in seen["node"].cards if card.healthy) == resources
        found = {k: v for k, v in seen["labels"].items() if v and "/cuda." not in k}
        assert found == common | labels
    assert seen["indices"] == ["0:0", "0:1", "0:2", "0:3"]


def test_faults_and_new_partitions(machine):
    halves = [instance(0, n, "1c.2g.20gb", gpuInstance=5, computeInstance=n) for n in (0, 1)]
    others = [instance(0, 2, "1g.10gb+me"), instance(1, 0), instance(1, 3, "3g.40gb")]
    machine.lay_out(typed_node(*halves, *others, a100(2)).spec)
    machine.start()
    seen = machine.seen()
    assert [(c.model.removeprefix("NVIDIA A100"), c.bookable_mib) for c in seen["node"].cards] == [
        *[(" MIG 1c.2g.20gb", 14976)] * 2,
        *[(" MIG 1g.10gb+me", 14592), (" MIG 1g.10gb", 14592), (" MIG 3g.40gb", 60672)],
        ("", 122880),
    ]
    assert seen["indices"] == ["0:0", "0:1", "0:2", "1:0", "1:3", "2"]

    machine.lay_out(typed_node(*(instance(g, n) for g in (0, 1, 2) for n in (0, 1))).spec)
    inject_fault(machine.root, uuid(0), HARMLESS)
    eventually(lambda: machine.faults() == [None] * 6)
    inject_fault(machine.root, mig_uuid(0, 1), "xid 48")
    inject_fault(machine.root, uuid(1), "xid 95")
    inject_fault(machine.root, mig_uuid(2, 0), "xid 94")
    struck = [None, "Xid 48 ", "Xid 95 ", "Xid 95 "]
    eventually(lambda: machine.faults() == [*struck, None, None])

    # Faults, and the instances of a GPU that can't list them, outlast the agent.
    machine.stop()
    inject_fault(machine.root, uuid(2), "lost")
    machine.start()
    eventually(lambda: machine.faults() == [*struck, "it does", "it does"])

    def reset(gpu):
        with suppress(BlockingIOError):
            return reset_card(machine.root, gpu, uuid(gpu)) is None

    # A GPU is let go only once none of its instances is open.
    eventually(lambda: reset(1))
    assert not reset(0)
    machine.cordons = {uuid(0): "", uuid(1): ""}
    eventually(lambda: machine.ask() and reset(0))
    machine.cordons = {}
    assert machine.faults()[:4] == struck
    machine.ask(reset=[uuid(0), uuid(1), *(card.uuid for card in machine.seen()["node"].cards)])
    eventually(lambda: machine.faults()[:4] == [None] * 4)


@pytest.mark.parametrize("count", [1, 2])
def test_a_driver_that_opens_all_cards_or_none_loses_none_to_a_cordon(machine, count):
    def is_let_go():
        assert machine.faults() == [None] * count
        with suppress(BlockingIOError):
            return reset_card(machine.root, 0, uuid(0)) is None

    machine.lay_out(typed_node(*[16384] * count).spec, all_or_none=True)
    machine.start()
    for cordoned in (1, count, count - 1):
        machine.cordons = {uuid(index): "" for index in range(cordoned)}
        eventually(lambda let_go=cordoned == count: bool(is_let_go()) == let_go)
    # It hears Xids again.
    inject_fault(machine.root, uuid(count - 1), "xid 95")
    eventually(lambda: "Xid 95" in str(machine.faults()[-1]))


def test_an_xid_closes_what_the_driver_puts_it_down_to(machine):
    places = [{"gpuInstance": gi, "computeInstance": ci} for gi in (3, 5) for ci in (0, 1)]
    cards = [instance(0, n, "1c.2g.20gb", **place) for n, place in enumerate(places)]
    machine.lay_out(typed_node(*cards).spec)
    machine.strategy = "single"
    machine.start()
    assert machine.faults() == [None] * 4
    inject_fault(machine.root, mig_uuid(0, 1), "xid 48")
    (faults,) = machine.root.glob("lib/firmware/nvidia/*/faults")
    with faults.open("a") as file:
        print(uuid(0), "xid 62", 5, file=file)
    eventually(lambda: machine.faults() == [None, "Xid 48 ", "Xid 62 ", "Xid 62 "])
    inject_fault(machine.root, mig_uuid(0, 3), "xid 79")
    eventually(lambda: machine.faults() == ["Xid 79 "] * 4)


def test_a_probe_whose_agent_has_gone_ends_without_a_word():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gpuallot.nvml.looks", "/absent", "0"]
    with os.fdopen(writer, "wb") as nobody:
        ended = subprocess.run(command, stdout=nobody, stderr=subprocess.PIPE, check=False)
    assert (ended.returncode, ended.stderr) == (-signal.SIGPIPE, b"")


def test_an_instances_nodes_and_this_machines_topology(machine):
    machine.lay_out(typed_node(a100(0), instance(1, 0, gpuInstance=3)).spec)
    command = [*GPUALLOT, "topology", "--config", machine.config, "-o", "gpunode"]
    (file := machine.root / "found.yaml").write_bytes(subprocess.check_output(command))
    card = msgspec.structs.replace(read_gpu_node(file).spec.cards[1], minor=1)
    assert (card.uuid, card.mig.profile) == (mig_uuid(1, 0), "1g.10gb")
    driver = Driver(Host(machine.root))
    assert [node.path for node in card_nodes(card, driver)] == [
        "/dev/nvidia1",
        *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in (165, 166)),
    ]
    (machine.root / "dev/nvidia-caps/nvidia-cap166").unlink()
    with pytest.raises(DriverError, match=r"cap166 doesn't exist.*/gpu1/mig/gi3/ci0/access"):
        card_nodes(card, driver)
    (machine.root / "proc/driver/nvidia-caps/mig-minors").write_text("gpu1/gi3/access ../x\n")
    with pytest.raises(DriverError, match="doesn't list the MIG capability gpu1/gi3/access"):
        card_nodes(card, driver)


def test_a_share_of_an_instance_is_limited_and_its_neighbour_untouched(tmp_path):
    with simulated_driver(typed_node(instance(0, 0), instance(0, 1)).spec, tmp_path) as env:
        share = with_share(env, tmp_path / "state", [GrantedCard(mig_uuid(0, 0), 2000, 0)])
        with start_try(share, "take plain 1000 take plain 1000 info wait") as tenant:
            assert [tenant.stdout.readline() for _ in range(3)] == [
                "1000 MiB: allocated\n",
                "1000 MiB: out of memory\n",
                "CUDA: 698 of 2000 MiB free; NVML: 698 of 2000\n",
            ]
            neighbour = start_try(env | {"CUDA_VISIBLE_DEVICES": mig_uuid(0, 1)}, "info")
            assert neighbour.communicate()[0].startswith("CUDA: 9426 of 9728 MiB free")
