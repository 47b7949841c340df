"""Which waiting pods kube-scheduler gets to see, and which wait behind the room gate."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from builders import GRANT, gpu_node, grant_text, pod, share
from gpuallot.model import names
from gpuallot.model.cards import GPUNode
from gpuallot.model.demand import Policy
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import refuse_node
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.census import is_gated
from gpuallot.scheduling.open_nodes import OpenNodes
from gpuallot.scheduling.overflow import Overflow, head_of_line
from gpuallot.scheduling.waiting import Round, Waiting

HEAD = head_of_line(2)


def typed(name, mib, *, gated=False, **spec):
    gates = [{"name": names.ROOM_GATE}] if gated else []
    manifest = pod(name, share(mib), schedulerName="gpuallot", schedulingGates=gates, **spec)
    manifest["metadata"]["uid"] = name
    return msgspec.convert(manifest, Pod)


def host(name, pool):
    return msgspec.convert({"metadata": {"name": name, "labels": {"pool": pool}}}, Node)


class Cluster:
    """Nodes `full` and `free`, each a pool of one card of 10,000 MiB."""

    def __init__(self, waiting=0):
        self.cache = Cache(Policy.FIT)
        self.waiting = Waiting(self.cache)
        self.overflow = Overflow(self.cache, self.waiting)
        for name in ("full", "free"):
            self.cache.on_gpu_node(None, msgspec.convert(gpu_node(10000, name=name), GPUNode))
            self.cache.on_agent(name, alive=True)
            self.cache.on_node(None, host(name, name))
            self.waiting.on_node(None, host(name, name))
        grant = {GRANT: grant_text(main=[(0, 9000, 0)])}
        self.resident = self.see(typed("resident", 9000, annotations=grant, nodeName="full"))
        self.ahead = [self.see(typed(f"w{number}", 20000)) for number in range(waiting)]

    def see(self, new, old=None):
        self.cache.on_pod(old, new)
        self.waiting.on_pod(old, new)
        return new

    def holds_back(self, new, now=0):
        return self.overflow.holds_back(new, now)

    def at_the_head(self):
        return [waiter.pod.name for waiter in self.overflow.now_at_the_head()]

    def woken(self):
        this_round = Round(self.cache, self.waiting)
        return [waiter.pod.name for waiter in self.waiting.line() if this_round.wakes(waiter)]


def test_only_a_pod_that_does_not_fit_behind_a_full_head_is_held_back():
    assert not Cluster(HEAD - 1).holds_back(typed("p", 20000))
    cluster = Cluster(HEAD)
    assert cluster.holds_back(typed("p", 20000))
    assert not cluster.holds_back(typed("p", 5000))
    assert cluster.holds_back(typed("p", 5000, nodeSelector={"pool": "full"}))
    assert not cluster.holds_back(typed("p", 20000, priority=1))


def test_a_burst_is_counted_before_the_watch_brings_it():
    cluster = Cluster()
    held = [cluster.holds_back(typed("p", 20000)) for _ in range(HEAD + 2)]
    assert held == [False] * HEAD + [True] * 2
    assert not cluster.holds_back(typed("p", 20000), now=2)


def test_the_head_is_shorter_where_a_retry_costs_more():
    assert [head_of_line(nodes) for nodes in (0, 1000, 5000, 50000)] == [64, 16, 3, 1]


def test_gated_pods_move_up_as_the_head_empties_most_urgent_first():
    cluster = Cluster(HEAD)
    cluster.see(typed("low", 20000, gated=True, priority=-1))
    cluster.see(typed("plain", 20000, gated=True))
    assert cluster.at_the_head() == []
    cluster.see(None, cluster.ahead.pop())
    assert cluster.at_the_head() == ["plain"]
    cluster.see(None, cluster.ahead.pop())
    assert cluster.at_the_head() == ["plain", "low"]


def test_a_gated_pod_is_woken_once_a_node_that_it_selects_has_room():
    cluster = Cluster(HEAD)
    gated = cluster.see(typed("p", 5000, gated=True, nodeSelector={"pool": "full"}))
    assert cluster.woken() == []
    reason = cluster.overflow.reason(cluster.waiting.get("p"))
    assert reason.startswith("full: ")
    assert "5000 MiB" in reason
    cluster.see(None, cluster.resident)
    assert cluster.woken() == ["p"]
    # From here on only the stock filters' own verdict counts, as for evictions.
    cluster.see(typed("p", 5000, nodeSelector={"pool": "full"}), gated)
    assert cluster.waiting.get("p").nodes is None


def test_a_pod_behind_the_room_gate_counts_as_waiting_for_gpus():
    assert not is_gated(typed("p", 1, gated=True))


def test_a_refusal_that_overtakes_the_news_of_the_lifted_gate_is_kept():
    cluster = Cluster()
    gated = cluster.see(typed("p", 20000, gated=True))
    cluster.waiting.tried("p", ["full"])
    cluster.see(typed("p", 20000), gated)
    assert cluster.waiting.get("p").nodes == {"full"}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["x", "y", None]))))
def test_remembered_nodes_follow_every_change(changes):
    nodes, remembered = {}, OpenNodes()
    asking = typed("p", 1, nodeSelector={"pool": "x"})
    for name, pool in changes:
        old, new = nodes.pop(name, None), pool and host(name, pool)
        if new:
            nodes[name] = new
        remembered.on_node(old, new)
        assert remembered.of(asking) == {n for n in nodes if not refuse_node(asking, nodes[n])}
