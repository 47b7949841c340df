"""`replay --departures`, on traces small enough to work out by hand."""

import json
import subprocess

import pytest

from gpuallot.files.text import InputError
from gpuallot.model.config import Config, ControlConfig
from gpuallot.replay.departures.simulation import GRACE_SECONDS, Settings, replay
from gpuallot.replay.departures.trace import read_pods
from gpuallot.replay.traces import read_machines
from gpuallot.scheduling.consolidation.for_jobs import SETTLE_SECONDS
from harness import GPUALLOT

NODES = "sn,cpu_milli,memory_mib,gpu,model\na,8000,1000,2,T4\nb,8000,1000,2,T4\n"
HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time,scheduled_time\n"
# Two brief pods keep the shares apart: one by its cards, and one by its CPU.
SCATTERED = """cards,1000,1,2,999,0,50,0
one,3000,1,1,300,1,10001,1
cpu,5000,1,1,1000,2,70,2
two,3000,1,1,300,60,10060,60
whole,1000,1,2,1000,100,200,
"""


def trace_of(folder, pods):
    (folder / "nodes.csv").write_text(NODES)
    (folder / "pods.csv").write_text(HEADER + pods)
    return read_pods(folder / "pods.csv", read_machines(folder / "nodes.csv"))


def test_a_move_ends_a_whole_node_pods_wait(tmp_path):
    trace = trace_of(tmp_path, SCATTERED)
    assert replay(trace, Settings(opted_in_percent=0))[-1].waited == 10001 - 100
    lives = replay(trace, Settings())
    assert lives[-1].waited == SETTLE_SECONDS + GRACE_SECONDS
    assert [(life.moves, life.lost) for life in lives if life.moves] == [(1, 300 * 0.3)]


def test_the_baseline_keeps_room(tmp_path):
    """Without that, the overlapping pods would keep both nodes in use to the end."""
    stream = [f"s{n},1000,1,1,1000,{100 * n},{100 * n + 400},\n" for n in range(40)]
    trace = trace_of(tmp_path, "".join(stream) + "whole,1,1,2,1000,350,360,\n")

    def wait(hold):
        config = Config(control=ControlConfig(hold_after_seconds=hold))
        lives = replay(trace, Settings(config, opted_in_percent=0))
        return lives[[pod.name for pod in trace.pods].index("whole")].waited

    assert wait(0) < 1000 < 3000 < wait(14400)


def test_what_is_left_out_is_said(tmp_path):
    trace = trace_of(tmp_path, SCATTERED + "plain,1,1,0,0,0,1,\nhuge,1,1,8,1000,0,1,\n")
    assert len(trace.pods) == 5
    assert [remark[:21] for remark in trace.remarks] == [
        "left out 1 pod with n",
        "left out 1 pod that n",
    ]


@pytest.mark.parametrize(
    ("pods", "words"),
    [
        ("p,1,1,1,1000,5,4,\n", "csv:2: deletion_time is 4"),
        ("p,1,1,1,1000,soon,4,\n", "csv:2: creation_time"),
        ("p,1,1,0,0,0,4,\n", "no pod asks for GPUs"),
    ],
)
def test_a_bad_trace_is_refused(tmp_path, pods, words):
    with pytest.raises(InputError, match=words):
        trace_of(tmp_path, pods)


def test_the_command_compares_both(tmp_path):
    trace_of(tmp_path, SCATTERED)
    command = [*GPUALLOT, "replay", "nodes.csv", "pods.csv", "--departures", "-o", "json"]
    before, after = json.loads(subprocess.check_output(command, cwd=tmp_path))["runs"]
    assert (before["moves"], after["moves"], after["moved_percent"]) == (0, 1, 20)
    assert after["whole_node_wait_minutes"] < 1 < before["whole_node_wait_minutes"]
