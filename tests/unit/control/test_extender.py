"""The extender's quick choice of one node, held to what its full filter would choose."""

import asyncio

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import GRANT, gpu_node, grant_text, pod, share
from gpuallot.control.main import Control
from gpuallot.control.scheduler.extender import _Candidates
from gpuallot.kube.client import Client
from gpuallot.kube.login import Login
from gpuallot.model.cards import GPUNode
from gpuallot.model.config import Config
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod

# One name is a part of others.
NAMES = sorted(f"n{number}" for number in range(1, 81))


def typed(manifest):
    manifest["metadata"]["uid"] = manifest["metadata"]["name"]
    return msgspec.convert(manifest, Pod)


def control_of(used, shunned=()):
    control = Control(Config(), Client(Login("http://unused")))
    for name in NAMES:
        control._on_gpu_node(None, msgspec.convert(gpu_node(10000, name=name), GPUNode))
        control._cache.on_agent(name, alive=True)
    for name, mib in used.items():
        grant = {GRANT: grant_text(main=[(0, mib, 0)])}
        control._on_pod(None, typed(pod(name, share(mib), annotations=grant, nodeName=name)))
    for name in shunned:
        spec = {"taints": [{"key": "t", "effect": "PreferNoSchedule"}]}
        node = msgspec.convert({"metadata": {"name": name}, "spec": spec}, Node)
        control._preferences.on_node(None, node)
    return control


def answer(control, nodes, mib=2000, *, quick=True):
    """The nodes that pass, and the one that is held."""
    asked = _Candidates(typed(pod("p", share(mib))), msgspec.Raw(msgspec.json.encode(nodes)))
    extender = control._extender
    reply = asyncio.run(extender._choose(asked) if quick else extender._filter(asked, narrow=True))
    hold = control._cache.held("p")
    return msgspec.json.decode(msgspec.json.encode(reply))["NodeNames"], hold and hold.node


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    used=st.dictionaries(st.sampled_from(NAMES), st.integers(1000, 10000), max_size=6),
    skipped=st.sampled_from([0, 1, 17, 70, 80]),
    shunned=st.sets(st.sampled_from(NAMES[:3])),
    mib=st.sampled_from([2000, 9000, 20000]),
)
def test_the_quick_choice_is_the_full_filters(used, skipped, shunned, mib):
    nodes = NAMES[skipped:]
    quick, full = (answer(control_of(used, shunned), nodes, mib, quick=q) for q in (True, False))
    assert quick == full


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    used=st.dictionaries(st.sampled_from(NAMES), st.integers(1000, 10000), max_size=6),
    zones=st.dictionaries(st.sampled_from(NAMES), st.sampled_from("abc"), max_size=12),
    moved=st.sampled_from(NAMES),
)
def test_a_pod_that_prefers_labels_is_offered_the_best_node_of_each_value(used, zones, moved):
    def host(name):
        labels = {"zone": zones[name]} if name in zones else {}
        return msgspec.convert({"metadata": {"name": name, "labels": labels}}, Node)

    def best_scores(step):
        asked = _Candidates(soft, msgspec.Raw(msgspec.json.encode(NAMES)))
        passed = asyncio.run(step(asked))["NodeNames"]
        scores, best = asyncio.run(extender._prioritize(_Candidates(soft, passed))), {}
        for each in scores:
            best[zones.get(each.Host)] = max(each.Score, best.get(zones.get(each.Host), 0))
        return len(msgspec.json.decode(passed)), best

    term = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"preference": term}]}
    soft = typed(pod("p", share(2000), affinity={"nodeAffinity": preferred}))
    control = control_of(used)
    extender = control._extender
    for name in NAMES:
        control._preferences.on_node(None, host(name))
    best_scores(extender._choose)
    before, zones = host(moved), zones | {moved: "d"}
    control._preferences.on_node(before, host(moved))
    (count, few), (_, among_all) = best_scores(extender._choose), best_scores(extender._filter)
    assert few == among_all
    assert count == len(few)


def test_pods_that_spread_take_equal_nodes_in_the_schedulers_order():
    control, listed = control_of({}), NAMES[::-1]
    nodes, spread = msgspec.Raw(msgspec.json.encode(listed)), {"gpuallot.io/policy": "spread"}
    for node in listed[:3]:
        replica = typed(pod(f"for-{node}", share(2000), annotations=spread))
        asyncio.run(control._extender._choose(_Candidates(replica, nodes)))
        assert control._cache.held(replica.uid).node == node


def test_a_pod_that_was_refused_before_the_watch_brought_it_is_still_preempted_for():
    control, manifest = control_of({"n1": 10000}), pod("p", share(2000), schedulerName="gpuallot")
    assert answer(control, ["n1"]) == ([], None)
    refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    control._on_pod(None, typed(manifest | {"status": {"conditions": [refusal]}}))
    assert [waiter.nodes for waiter in control._waiting.take_refused()] == [{"n1"}]


def test_the_choice_follows_nodes_that_come_and_go():
    control = control_of({})
    first = msgspec.convert(gpu_node(10000, name="n1"), GPUNode)
    assert answer(control, NAMES) == (["n1"], "n1")
    control._on_gpu_node(first, None)
    assert answer(control, NAMES) == (["n10"], "n10")
    control._on_gpu_node(None, msgspec.convert(gpu_node(30000, name="large"), GPUNode))
    control._cache.on_agent("large", alive=True)
    assert answer(control, [*NAMES, "large"], 20000) == (["large"], "large")


def test_a_bound_pod_wakes_the_loops_only_if_it_left_the_room_that_was_held_for_it():
    control, woken = control_of({"n2": 1000}), []
    for name, elsewhere in (("p", None), ("q", "n9")):
        asks = typed(pod(name, share(2000)))
        control._on_pod(None, asks)
        demand, cache = control._cache.demand_of(asks), control._cache
        cache.hold(asks, cache.offer(asks, demand, "n1"), 0)
        node = elsewhere or "n1"
        grant = {GRANT: cache.reserve(asks, demand, node, 0).grant.to_text()}
        with control._changes.setting(event := asyncio.Event()):
            control._on_pod(asks, typed(pod(name, share(2000), annotations=grant, nodeName=node)))
        woken.append(event.is_set())
    assert woken == [False, True]
