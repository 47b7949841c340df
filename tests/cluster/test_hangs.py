"""The kubelet waits for a device plugin with no deadline, so a hung agent must not stay hung."""

from signal import SIGSTOP

import pytest

from builders import pod, share
from claiming import use_plugin
from gpuallot.watchdog import ENDING
from harness import eventually


def test_a_stopped_agent_is_woken_and_costs_no_pod(cluster):
    cluster.use_cards(16384, 16384)
    use_plugin(cluster)
    cluster.signal("agent", SIGSTOP)
    # The kubelet does nothing more until the agent has answered for the first.
    cluster.create(pod("gpu", share(1000), nodeName="node1"), pod("plain"))
    cluster.running("plain")
    cluster.running("gpu", nudge=True)
    assert cluster.audit().total() == 1
    assert "waking a stopped agent" in cluster.log("agent")


@pytest.mark.long
def test_an_agent_whose_loop_hangs_is_replaced_and_costs_no_pod(cluster):
    cluster.use_cards(16384, 16384)
    pid = cluster.path("/run/cluster/agent.pid").read_text().strip()
    # The loop looks at this file after each scan, and opening a FIFO waits as a dead disk would.
    file = "/var/lib/gpuallot/gpunode.json"
    cluster.sh(f"cp {file} {file}.kept; mkfifo {file}.fifo; mv {file}.fifo {file}")
    waits_in = cluster.path(f"/proc/{pid}/wchan").read_text
    eventually(lambda: waits_in() in ("wait_for_partner", "fifo_open", "pipe_wait"))
    cluster.sh(f"mv {file}.kept {file}")
    cluster.create(pod("gpu", share(1000), nodeName="node1"), pod("plain"))
    cluster.running("plain")
    eventually(lambda: f"{ENDING} pid={pid} " in cluster.log("agent"))
    cluster.running("gpu", nudge=True)
    assert cluster.audit().total() == 1
