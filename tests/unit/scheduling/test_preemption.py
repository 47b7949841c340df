"""Who is evicted for whom, checked against trying every set; and the room that is held."""

import asyncio
from collections import Counter
from itertools import combinations

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import strategies
from builders import GPU, GRANT, gpu_node, grant_text, pod, quota, share, typed_node, typed_pod
from gpuallot.control.metrics.collector import Decisions
from gpuallot.control.scheduler.preemptor import Preemptor, Proposal
from gpuallot.control.scheduler.spare_room import SpareRoom
from gpuallot.daemon import Changes
from gpuallot.dialects import read_demand
from gpuallot.kube.eviction import Evictor
from gpuallot.model.budget import Budget
from gpuallot.model.cards import GPUNode
from gpuallot.model.demand import Policy
from gpuallot.model.ledger import Ledger
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.model.quota import ResourceQuota
from gpuallot.placement.cards import Placement, choose_cards
from gpuallot.placement.victims import Candidate, choose_victims
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.enlisting import Enlister
from gpuallot.scheduling.preemption import Preemption
from gpuallot.scheduling.waiting import Round, Waiting

residents = st.tuples(strategies.limits, st.integers(0, 2), st.sampled_from([None, None, "b"]))


def settle(node, listed):
    empty, candidates = Ledger(node), []
    for limits, priority, budget in listed:
        held = empty.plus(*(c.holding for c in candidates))
        if isinstance(placed := choose_cards(read_demand(typed_pod("r", limits)), held), Placement):
            candidates.append(Candidate(f"{len(candidates)}", priority, placed.holding, budget))
    return empty, candidates[:7]


def works(demand, empty, candidates, victims, allowed):
    kept = empty.plus(*(c.holding for c in candidates if c not in victims))
    within = Counter(victim.budget for victim in victims)["b"] <= allowed
    return within and isinstance(choose_cards(demand, kept), Placement)


def harm(victims):
    return max((victim.priority for victim in victims), default=-1), len(victims)


@settings(max_examples=150)
@given(st.lists(residents, min_size=4, max_size=12), strategies.limits, st.integers(0, 2))
def test_no_other_set_of_victims_has_lower_priority_or_is_smaller(listed, limits, allowed):
    empty, candidates = settle(typed_node(16384, 16384, 11019).spec, listed)
    demand = read_demand(typed_pod("p", limits))
    sets = (s for size in range(len(candidates) + 1) for s in combinations(candidates, size))
    possible = [harm(s) for s in sets if works(demand, empty, candidates, s, allowed)]
    victims = choose_victims(demand, empty, candidates, {"b": allowed})
    assert (victims if victims is None else harm(victims)) == min(possible, default=None)
    assert victims is None or works(demand, empty, candidates, victims, allowed)


@settings(max_examples=60)
@given(st.lists(residents, min_size=4, max_size=12), strategies.pods())
def test_for_a_pod_of_several_containers_every_victim_is_needed(listed, manifest):
    empty, candidates = settle(typed_node(24576, 24576, 16384).spec, listed)
    demand = read_demand(msgspec.convert(manifest, Pod))
    victims = choose_victims(demand, empty, candidates, {"b": 99})
    assert (victims is not None) == works(demand, empty, candidates, candidates, 99)
    for spared in victims or ():
        assert works(demand, empty, candidates, victims, 99)
        assert not works(demand, empty, candidates, [v for v in victims if v is not spared], 99)


def test_one_replica_of_a_time_sliced_card_costs_one_victim():
    sharing = [{"resource": GPU, "replicas": 3, "strategy": "time-slicing"}]
    empty = Ledger(typed_node(10000, decider="kubelet", sharing=sharing).spec)
    demand = read_demand(typed_pod("p", {GPU: 1}))
    candidates = [Candidate(uid, 0, choose_cards(demand, empty).holding) for uid in "abc"]
    assert choose_victims(demand, empty, candidates, {}) == candidates[:1]


def named(name, limits, priority, metadata=(), phase="Running", **spec):
    manifest = pod(name, limits, priority=priority, **spec) | {"status": {"phase": phase}}
    manifest["metadata"] |= {"uid": name, "labels": {"app": name[0]}} | dict(metadata)
    return msgspec.convert(manifest, Pod)


def resident(name, card, mib, priority=0, node="node1", **more):
    annotations = {GRANT: grant_text(main=[(card, mib, 0)])}
    return named(name, share(mib), priority, annotations=annotations, nodeName=node, **more)


def budget(name, allowed, selector):
    body = {"spec": {"selector": selector}, "status": {"disruptionsAllowed": allowed}}
    return msgspec.convert(body | {"metadata": {"name": name, "uid": name}}, Budget)


def cluster(*pods, budgets=()):
    cache = Cache(Policy.FIT)
    for node in ("node1", "node2"):
        cache.on_gpu_node(None, msgspec.convert(gpu_node(10000, 10000, name=node), GPUNode))
        cache.on_agent(node, alive=True)
    for each in pods:
        cache.on_pod(None, each)
    preemption = Preemption(cache, Jobs(cache))
    for each in budgets:
        preemption.on_budget(None, each)
    return cache, preemption


def victims(preemption, asks):
    found = preemption.clear(asks, read_demand(asks), "node1")
    return found and sorted(victim.name for victim in found.victims)


URGENT = named("urgent", {GPU: 1}, 10)
A = {"matchLabels": {"app": "a"}}
NOT_B = {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["b"]}]}


@pytest.mark.parametrize(
    ("first", "budgets", "expected"),
    [
        ({}, [], ["a1"]),
        ({"priority": 1}, [], ["b1", "b2"]),
        ({"priority": 10}, [], ["b1", "b2"]),
        ({"priority": 99, "metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}}, [], []),
        ({"metadata": {"ownerReferences": [{"kind": "DaemonSet"}]}}, [], ["b1", "b2"]),
        ({}, [budget("x", 0, A)], ["b1", "b2"]),
        ({}, [budget("x", 0, NOT_B)], ["b1", "b2"]),
        ({}, [budget("x", 0, None)], ["a1"]),
        ({}, [budget("x", 0, {})], None),
        ({"phase": "Pending"}, [budget("x", 0, A)], ["a1"]),
        ({}, [budget("x", 5, A), budget("y", 5, NOT_B)], ["b1", "b2"]),
        ({"priority": 10}, [budget("x", 1, {})], None),
    ],
)
def test_priorities_and_budgets_decide_the_victims(first, budgets, expected):
    others = resident("b1", 1, 100), resident("b2", 1, 100)
    _, preemption = cluster(resident("a1", 0, 100, **first), *others, budgets=budgets)
    assert victims(preemption, URGENT) == expected


def test_a_second_pod_gets_other_victims_and_what_is_left_of_the_budget():
    pods = resident("a1", 0, 100), resident("a2", 1, 100)
    for allowed, expected in ((2, ["a2"]), (1, None)):
        cache, preemption = cluster(*pods, budgets=[budget("x", allowed, A)])
        first = preemption.clear(URGENT, read_demand(URGENT), "node1")
        cache.hold(URGENT, first.offer, 0, nominated=True)
        preemption.note_evicted(pods[0], 0)
        assert victims(preemption, named("second", {GPU: 1}, 10)) == expected


def test_held_room_goes_to_its_pod_alone_unless_a_more_urgent_one_needs_it():
    leaving = resident("a1", 0, 100)
    cache, preemption = cluster(leaving, resident("b1", 1, 10000, priority=99))
    cache.hold(
        URGENT, preemption.clear(URGENT, read_demand(URGENT), "node1").offer, 0, nominated=True
    )
    cache.on_pod(leaving, None)
    for asks, fitting in ((named("small", share(1), 10), []), (URGENT, ["node1"])):
        assert cache.rank(asks, read_demand(asks), ["node1"]).fitting() == fitting
    dire = named("dire", {GPU: 1}, 20)
    assert preemption.clear(dire, read_demand(dire), "node1")[1:] == ([], ["urgent"])
    version = cache.version
    cache.release("urgent")
    assert cache.improved_since(version, "default") == ["node1"]


def test_a_pod_over_quota_evicts_nobody():
    cache, preemption = cluster(resident("a1", 0, 6000), resident("b1", 1, 6000))
    hard = {"limits.gpuallot.io/memory": "16000Mi"}
    cache.on_quota(None, msgspec.convert(quota(hard), ResourceQuota))
    assert victims(preemption, URGENT) is None
    small = named("small", share(4000), 10)
    assert [cache.exceeds_quota(p, read_demand(p)) for p in (URGENT, small)] == [True, False]


def test_a_pod_that_never_preempts_outranks_nobody():
    _, preemption = cluster(resident("a1", 0, 100))
    polite, equal = named("p", {GPU: 1}, 10, preemptionPolicy="Never"), named("e", {GPU: 1}, 0)
    assert [preemption.outranks_any(each) for each in (URGENT, polite, equal)] == [
        True,
        False,
        False,
    ]


def test_a_pod_that_outstays_its_grace_period_is_neither_waited_for_nor_evicted():
    hung = resident("a1", 0, 100, metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})
    _, preemption = cluster(hung, resident("b1", 1, 100, priority=1))
    for stuck_before, expected in (("2029-12-31T23:59:59Z", []), ("2030-01-01T00:00:01Z", ["b1"])):
        preemption.on_time(0, stuck_before)
        assert victims(preemption, URGENT) == expected


def test_a_node_whose_pods_are_leaving_is_tried_before_any_eviction():
    leaving = {"deletionTimestamp": "2030-01-01T00:00:00Z"}
    pods = resident("a1", 0, 100), resident("b1", 0, 100, 99, "node2", metadata=leaving)
    order = sorted(cluster(*pods)[1].promising(URGENT, ["node1", "node2"]))
    assert [node for _, node in order] == ["node2", "node1"]


def test_an_eviction_that_never_came_costs_its_budget_nothing_and_a_refused_one_is_tried_later():
    first, second = resident("a1", 0, 100), resident("a2", 1, 100, priority=1)
    _, preemption = cluster(first, second, budgets=[budget("x", 1, A)])
    preemption.note_evicted(second, until=1)
    preemption.spare(first, until=2)
    for now, expected in ((0, []), (1, ["a2"]), (2, ["a1"])):
        preemption.on_time(now, "")
        assert victims(preemption, URGENT) == expected


def test_only_a_budget_that_was_in_the_way_is_worth_a_new_search():
    tight, other = budget("x", 0, A), budget("y", 0, {"matchLabels": {"app": "z"}})
    _, preemption = cluster(resident("a1", 0, 100), resident("a2", 1, 100), budgets=[tight, other])
    assert victims(preemption, URGENT) is None
    assert not preemption.on_budget(other, None)
    assert not preemption.on_budget(tight, tight)
    assert preemption.on_budget(tight, budget("x", 1, A))


APART = {"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": {}}]}


@pytest.mark.parametrize(
    ("cpu", "affinity", "expected"),
    [(4, {}, ["a2"]), (5, {}, None), (1, {"podAntiAffinity": APART}, None)],
)
def test_nobody_is_evicted_for_a_pod_that_could_not_run_beside_one_promised_the_node(
    cpu, affinity, expected
):
    pods = resident("a1", 0, 100), resident("a2", 1, 100)
    cache, preemption = cluster(*pods)
    host = {"metadata": {"name": "node1"}, "status": {"allocatable": {"cpu": 8}}}
    cache.on_node(None, msgspec.convert(host, Node))
    first, second = (named(n, {GPU: 1, "cpu": cpu}, 10, affinity=affinity) for n in "pq")
    cache.hold(first, preemption.clear(first, read_demand(first), "node1").offer, 0, nominated=True)
    preemption.note_evicted(pods[0], 1)
    assert victims(preemption, second) == expected


def waiting_for(cache, asks, nodes):
    waiting = Waiting(cache)
    waiting.on_pod(None, asks)
    waiting.tried(asks.uid, nodes)
    return waiting


OURS = named("ours", {GPU: 1}, 10, schedulerName="gpuallot")


def test_room_that_cost_evictions_outlasts_a_slow_bind():
    cache, preemption = cluster(resident("a1", 0, 100))
    offer = preemption.clear(URGENT, read_demand(URGENT), "node1").offer
    cache.hold(URGENT, offer, 30, nominated=True)
    cache.hold(URGENT, offer, 3)
    assert cache.reservations["urgent"].until == 30


def test_a_pod_that_waits_for_its_victims_is_woken_for_room_elsewhere():
    pods = [resident(f"{n}-{c}", c, 100, node=n) for n in ("node1", "node2") for c in (0, 1)]
    cache, preemption = cluster(*pods)
    waiting = waiting_for(cache, OURS, ["node1", "node2"])
    waiter = waiting.get("ours")
    cache.hold(OURS, preemption.clear(OURS, waiter.demand, "node1").offer, 0, nominated=True)
    assert not Round(cache, waiting).wakes(waiter)
    cache.on_pod(pods[-1], None)
    assert Round(cache, waiting).wakes(waiter)


def amended(pods, going, budgets=(), refused_on=()):
    """What becomes of the scheduler's proposal for node1. Nothing is asked of the API server."""
    cache, preemption = cluster(*(each for each in pods if each.grant_text))
    known = {each.uid: each for each in (*pods, OURS)}
    waiting = waiting_for(cache, OURS, refused_on)
    enlister = Enlister(cache=cache, jobs=Jobs(cache), waiting=waiting, hold_after_seconds=60)
    shared = {"cache": cache, "waiting": waiting, "enlister": enlister, "preemption": preemption}
    preemptor = Preemptor(
        client=None,
        **shared,
        spare_room=SpareRoom(**shared, claim_checker=None, changes=Changes(), preempt=True),
        evictor=Evictor(None, preemption),
        pods=known,
        changes=Changes(),
        decisions=Decisions(),
        enabled=True,
    )
    for each in budgets:
        preemptor.on_budget(None, each)
    return asyncio.run(preemptor.amend(OURS, read_demand(OURS), {"node1": Proposal(going, 0)}))


@pytest.mark.parametrize(("allowed", "added"), [(2, "a1"), (1, "b1")])
def test_the_schedulers_own_victims_count_against_a_budget(allowed, added):
    on_cpu = named("a-cpu", {"cpu": 1}, 0, nodeName="node1")
    pods = on_cpu, resident("a1", 0, 100), resident("b1", 1, 100, priority=1)
    assert amended(pods, ["a-cpu"], [budget("x", allowed, A)]) == {"node1": ["a-cpu", added]}


@pytest.mark.parametrize(("priority", "expected"), [(5, {"node1": ["a1"]}), (4, {})])
def test_the_scheduler_evicts_nobody_where_shares_of_lower_priority_would_do(priority, expected):
    shares = [resident(f"b{card}", card, 100, priority, "node2") for card in (0, 1)]
    pods = resident("a1", 0, 10000, 5), resident("a2", 1, 10000, 5), *shares
    assert amended(pods, ["a1"], refused_on=["node2"]) == expected
