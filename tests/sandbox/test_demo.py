"""`gpuallot demo` as a user runs it."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from builders import gpu_node
from harness import GPUALLOT, eventually
from manual import ROOT, run_by

WATCHED = ("/", "/dev", "/etc", "/home", "/opt", "/run", "/usr/local", "/var/lib", "/var/log")


def host_state():
    return {
        "entries": {folder: sorted(Path(folder).iterdir()) for folder in WATCHED},
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "cgroups": [
            Path(folder, name)
            for folder, names, _ in os.walk("/sys/fs/cgroup")
            for name in names
            if name.startswith("gpuallot")
        ],
        "interfaces": sorted(Path("/sys/class/net").iterdir()),
        "sysctl": Path("/proc/sys/vm/overcommit_memory").read_text(),
        "namespaces": pid_namespaces(),
    }


def pid_namespaces():
    listing = subprocess.check_output(["lsns", "--type", "pid", "--output", "NS"], text=True)
    return sorted(listing.split())


@pytest.fixture
def tidy(root):
    before = host_state()
    yield
    assert host_state() == before


def test_the_tour_shows_who_got_which_card(tidy):
    demo, test = (
        line.partition("#")[0].split() for line in run_by(__file__, "README.md").splitlines()
    )
    assert (demo[0], test) == ("sudo", ["sudo", "make", "test"])
    # With the programs that are under test, and no new build of them.
    ours = ["--assume-old=.venv/installed", f"BIN={Path(sys.executable).parent}"]
    env = os.environ | {"COLUMNS": "300"}
    output = subprocess.check_output([*demo[1:], *ours], cwd=ROOT, text=True, env=env)
    rows = re.findall(
        r"(train-\d) +Running +card (\d) \(6400 MiB, 60% compute\) +/dev/nvidia(\d)", output
    )
    assert rows == [("train-1", "1", "1"), ("train-2", "0", "0"), ("train-3", "1", "1")]
    assert re.search(r"train-3 waits: .*4619 MiB and 40 percent compute free", output)
    assert re.findall(r"(\S+-request) +void +no card", output) == ["no-request", "zero-request"]
    assert re.findall(r"3000 MiB: (.*)", output) == ["allocated", "out of memory"]
    assert re.search(r"waits +gang ddp: (?s:.*)In its way\n +default/train-2 on node1", output)
    assert re.findall(r"ddp-(\d)-\w+ +Running +card \d \(whole\)", output) == ["0", "1"]
    assert "CUDA: 794 of 4096 MiB free" in output
    assert re.findall(r"8 GPUs served: (\d) pairs", output) == ["8", "7"]


@pytest.mark.long
def test_ctrl_c_in_a_terminal_leaves_the_host_as_it_was(tidy):
    terminal, inner = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *GPUALLOT, "demo"]
    with subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner) as process:
        shown = b""
        while b"train-2" not in shown:
            shown += os.read(terminal, 4096)
        os.write(terminal, b"\x03")
        assert process.wait(30) == 128 + signal.SIGINT
    os.close(terminal)
    os.close(inner)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_cluster_starts_leaves_the_host_as_it_was(tidy, number):
    with subprocess.Popen(
        [*GPUALLOT, "demo"], stderr=subprocess.PIPE, start_new_session=True
    ) as process:
        while b"Starting" not in process.stderr.readline():
            assert process.poll() is None
        process.send_signal(number)
        assert process.wait(30) == 128 + number


def test_a_sandbox_that_is_killed_outright_takes_its_processes_with_it(tidy):
    before = pid_namespaces()
    for number in (signal.SIGKILL, signal.SIGTERM):
        # The second run also clears away the first one's empty cgroups.
        with subprocess.Popen([*GPUALLOT, "demo"], stderr=subprocess.PIPE) as process:
            assert b"Starting" in process.stderr.readline()
            process.send_signal(number)
        eventually(lambda: pid_namespaces() == before)


def test_a_missing_prerequisite_is_named(root, tmp_path):
    env = os.environ | {"PATH": str(tmp_path)}
    result = subprocess.run(
        [*GPUALLOT, "demo"], env=env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 70
    assert "not on PATH: mount, umount, setsid, sh; install dash mount util-linux" in result.stderr


def test_a_node_file_with_nothing_to_simulate_is_refused_at_once(tmp_path):
    (tmp_path / "node.json").write_text(json.dumps(gpu_node()))
    command = [*GPUALLOT, "demo", "--node", tmp_path / "node.json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "has no cards to simulate" in result.stderr


def test_without_root_the_tour_goes_through_plan():
    # In a user namespace of its own, root is nobody.
    demo = [*(["unshare", "--user"] if os.geteuid() == 0 else []), *GPUALLOT, "demo"]
    output = subprocess.check_output(demo, text=True)
    assert output.startswith("A real cluster needs root")
    assert re.search(r"train-3 +waits +.*4619 MiB", output)
    assert re.search(r"zero-request +placed +node1: no GPU", output)
    refused = subprocess.run([*demo, "--", "true"], capture_output=True, text=True, check=False)
    assert (refused.returncode, refused.stdout) == (70, "")
    assert "needs root" in refused.stderr


UNIFIED = """
import subprocess, sys
from pathlib import Path
from gpuallot.sandbox import cgroups, mounts
outer, inner = map(Path, sys.argv[1:3])
if sys.argv[3:]:
    cgroups.join(sys.argv[3:])
    mounts.syscall("unshare", 0x20000 | 0x2000000)
    cgroups.mount_unified(inner)
    (inner / "kubepods/pod").mkdir(parents=True)
    own = Path("/proc/self/cgroup").read_text().splitlines()[-1]
    print(own, repr((inner / "cgroup.procs").read_text()))
else:
    mounts.mount("cgroup2", outer, "cgroup2")
    control = (outer / "cgroup.subtree_control").read_text()
    with cgroups.unified_group(outer, (outer / "cgroup.controllers").read_text().split()) as group:
        subprocess.run([sys.executable, *sys.argv, group], check=True)
    print(group.exists(), (outer / "cgroup.subtree_control").read_text() == control)
"""


def test_a_version_2_cgroup_is_made_entered_and_removed(tidy, tmp_path):
    """Every kernel has the unified hierarchy, though under version 1 it has few controllers."""
    (script := tmp_path / "unified.py").write_text(UNIFIED)
    for name in ("outer", "inner"):
        (tmp_path / name).mkdir()
    command = ["unshare", "--mount", sys.executable, script, tmp_path / "outer", tmp_path / "inner"]
    assert subprocess.check_output(command, text=True) == "0::/init ''\nFalse True\n"
