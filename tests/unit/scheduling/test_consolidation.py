"""The planner of moves: for a job, for whole cards and for an autoscaler."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import quota, share
from gpuallot.model import names
from gpuallot.model.config import ConsolidationConfig
from gpuallot.model.objects import Metadata
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.quota import ResourceQuota
from gpuallot.placement.hosts import refuse_node
from gpuallot.scheduling.consolidation.for_nodes import nodes_that_stay
from gpuallot.scheduling.consolidation.moves import finish, still_possible
from gpuallot.scheduling.consolidation.rules import Allowance
from gpuallot.scheduling.job import Job
from moving import OPTED_IN, Scattered, card_of
from planning import MIB, cards, member

SPREAD = {"gpuallot.io/policy": "spread"}


def waiter(cluster, limits, **spec):
    return Job.of_one(cluster.cache.read(member("waiter", limits, **spec)))


def names_of(moves):
    return sorted(move.old.pod.name for move in moves)


def test_four_spread_shares_become_one_cards():
    cluster = Scattered().node("a", 4)
    for card in range(4):
        cluster.put("a", card, share(2000), notes=SPREAD, of="serve")
    freed = cluster.freed()
    assert len(freed.moves) == len(freed.cards) == 3
    assert len({card_of(move.new) for move in freed.moves}) == 1
    assert not freed.left


def test_the_card_with_the_most_pods_stays():
    cluster = Scattered().node("a", 3)
    cluster.put("a", 0, share(5000), "large")
    for _ in range(3):
        cluster.put("a", 1, share(1000))
    cluster.put("a", 2, share(1000), "small")
    assert names_of(cluster.freed().moves) == ["large", "small"]


def test_no_pod_moves_unless_its_card_comes_free():
    cluster = Scattered().node("a", 3)
    cluster.put("a", 0, share(1000))
    cluster.put("a", 0, share(5000), "large")
    cluster.put("a", 1, share(6000), "bare", owner=None)
    freed = cluster.freed()
    assert not freed.moves
    assert [(each.pod, each.reason) for each in freed.left_pods()] == [
        ("bare", "it has no controller to make it again"),
        ("large", "no other card that is in use has room for it"),
    ]


def test_a_share_of_two_cards_frees_both():
    cluster = Scattered().node("a", 2).node("b", 3)
    cluster.put("a", None, share(1000, cards=2))
    cluster.put("b", None, share(1000, cards=2), owner=None)
    freed = cluster.freed()
    assert (len(freed.moves), [node for node, _ in freed.cards]) == (1, ["a", "a"])


def test_a_hindered_pod_spares_its_neighbours():
    cluster = Scattered().node("a", 3)
    for name, card in ("x", 0), ("y", 0), ("z", 1):
        cluster.put("a", card, share(1000), name)
    cluster.put("a", 2, share(1000), owner=None)
    freed = cluster.freed().without({"x": "its volume is local"})
    assert (names_of(freed.moves), len(freed.cards)) == (["z"], 1)


@pytest.mark.parametrize(
    ("fields", "asked", "unasked"),
    [
        ({}, None, None),
        ({"notes": {}}, None, "not opted in"),
        ({"notes": {}, "owner": "StatefulSet"}, "would lose work", "not opted in"),
        ({"owner": "Job"}, None, None),
        ({"notes": {}, "owner": "Job"}, "would lose work", "not opted in"),
        ({"notes": {names.MOVABLE: "false"}}, "opted out", "not opted in"),
        ({"notes": OPTED_IN | {"karpenter.sh/do-not-disrupt": "true"}}, "opted out", "opted out"),
        (
            {"notes": OPTED_IN | {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}},
            "opted out",
            "opted out",
        ),
        ({"terminationGracePeriodSeconds": 3600}, None, None),
        ({"terminationGracePeriodSeconds": 3601}, "over an hour", "over an hour"),
        ({"owner": None}, "no controller", "no controller"),
        ({"owner": "DaemonSet"}, "its node", "its node"),
        (
            {"labels": {names.GANG: "g"}, "notes": OPTED_IN | {names.GANG_SIZE: "1"}},
            "gang",
            "gang",
        ),
        ({"labels": {"app": "guarded"}}, "budget", "budget"),
    ],
)
def test_who_may_move(fields, asked, unasked):
    cluster = Scattered().node("a", 1)
    cluster.budget("guarded", 0)
    pod = cluster.put("a", 0, share(1000), **fields)
    for on_demand, words in (True, asked), (False, unasked):
        why = cluster.scope(on_demand=on_demand).why_stays(pod)
        assert why is None if words is None else words in why


@pytest.mark.parametrize(("default", "moves"), [("true", True), ("false", False)])
def test_a_namespace_speaks_for_its_pods(default, moves):
    cluster = Scattered().node("a", 1)
    namespace = Namespace(metadata=Metadata("default", annotations={names.MOVABLE: default}))
    cluster.cache.opt_ins.on_namespace(None, namespace)
    pod = cluster.put("a", 0, share(1000), notes={})
    for on_demand in True, False:
        assert (cluster.scope(on_demand=on_demand).why_stays(pod) is None) is moves


def two_nodes(**fields):
    """A pod of two cards fits once `one` has left node a, or two pods have left b."""
    cluster = Scattered().node("a", 2, {"zone": "x"}, cpu=4).node("b", 2, cpu=4)
    cluster.put("a", 0, share(3000), "one", **fields)
    cluster.put("b", 0, share(6000), owner=None)
    return cluster


def test_the_fewest_pods_make_room():
    cluster = Scattered().node("a", 2).node("b", 2).node("c", 1)
    for node, card in ("a", 0), ("a", 1), ("b", 1):
        cluster.put(node, card, share(1000), f"{node}{card}")
    made = cluster.room_for(waiter(cluster, cards(2)))
    assert (names_of(made.moves), made.plan.nodes) == (["b1"], {"b"})


def test_dearer_pods_move_where_the_cheapest_has_no_place():
    cluster = Scattered().node("a", 2, {"zone": "x"}).node("b", 2)
    cluster.put("a", 0, share(1000), "pinned", nodeSelector={"zone": "x"})
    for card in range(2):
        cluster.put("b", card, share(1000), f"b{card}")
    assert names_of(cluster.room_for(waiter(cluster, cards(2))).moves) == ["b0", "b1"]


def test_a_gang_gets_all_its_room_or_nobody_moves():
    cluster = Scattered().node("a", 2).node("b", 2)
    for node, card in ("a", 0), ("a", 1), ("b", 0), ("b", 1):
        cluster.put(node, card, share(4000))
    assert len(cluster.room_for(cluster.gang(cards(1), cards(1))).moves) == 2
    assert cluster.room_for(cluster.gang(cards(1), cards(1), cards(1))) is None


@pytest.mark.parametrize(
    ("fields", "scope"),
    [
        ({"nodeSelector": {"zone": "x"}}, {}),
        ({"main": {"resources": {"limits": share(3000) | {"cpu": 5}}}}, {}),
        ({"priority": 1}, {}),
        ({}, {"bound_by": -1}),
        ({}, {"resting": {"one"}}),
        ({}, {"resting": {"of-one"}}),
        ({}, {"most_moves": 0}),
        ({}, {"shut": frozenset("a")}),
        ({}, {"shut": frozenset("b")}),
        ({}, {"shut": frozenset("ab")}),
        ({}, {"refused": {"one": frozenset("b")}}),
    ],
)
def test_what_keeps_a_pod_from_making_room(fields, scope):
    free = two_nodes()
    assert names_of(free.room_for(waiter(free, cards(2))).moves) == ["one"]
    cluster = two_nodes(**fields)
    assert cluster.room_for(waiter(cluster, cards(2)), **scope) is None


def test_a_spent_quota_lets_a_pod_move_but_gains_nothing_by_it():
    cluster = two_nodes()
    hard = quota({"limits.gpuallot.io/memory": f"{9000 + 2 * MIB - 1}Mi"})
    cluster.cache.on_quota(None, msgspec.convert(hard, ResourceQuota))
    assert cluster.room_for(waiter(cluster, cards(2))) is None
    full = two_nodes()
    hard = quota({"limits.gpuallot.io/memory": "9000Mi"})
    full.cache.on_quota(None, msgspec.convert(hard, ResourceQuota))
    assert names_of(full.freed().moves) == ["one"]


def test_a_plan_is_dropped_once_its_place_is_taken():
    cluster = two_nodes()
    moves = cluster.freed().moves
    assert still_possible(cluster.scope(), moves)
    cluster.put("b", 0, share(2000))
    assert not still_possible(cluster.scope(), moves)


def test_a_node_is_emptied_only_onto_nodes_in_use():
    cluster = Scattered().node("a", 1).node("empty", 1)
    cluster.put("a", 0, share(3000), "one")
    assert not cluster.emptied()
    cluster.node("b", 2).put("b", 0, cards(1))
    assert [(move.old.pod.name, move.offer.node) for move in cluster.emptied()] == [("one", "b")]
    assert not cluster.emptied(staying={"a"})


def test_nodes_that_an_autoscaler_would_keep():
    cluster = Scattered().node("a", 1, {"karpenter.sh/nodepool": "p"}).node("b", 1)
    pods = [member("bare", {}, nodeName="a")]
    assert finish(nodes_that_stay(cluster.cache, pods, is_karpenters=False)) == {"a"}
    assert finish(nodes_that_stay(cluster.cache, pods, is_karpenters=True)) == {"b"}


def test_the_rate_limit_slides():
    allowance = Allowance(ConsolidationConfig(moves_per_hour=3), earlier=[0])
    allowance.spend(2, now=100)
    assert [allowance.left(now) for now in (3599, 3600, 3700)] == [0, 1, 3]


@st.composite
def clusters(draw):
    cluster, sizes = Scattered(), draw(st.lists(st.integers(1, 3), min_size=2, max_size=4))
    for number, size in enumerate(sizes):
        cluster.node(f"n{number}", size, {"zone": "xy"[number % 2]}, cpu=6)
    kinds = [{}, {}, {}, {}, {"owner": None}, {"nodeSelector": {"zone": "x"}}]
    for _ in range(draw(st.integers(3, 10))):
        number = draw(st.integers(0, len(sizes) - 1))
        mib, compute = draw(st.sampled_from([(1000, 0), (2500, 40), (4000, 0), (6000, 10)]))
        cpu, fields = draw(st.integers(0, 2)), draw(st.sampled_from(kinds))
        fits = cluster.cache.room(f"n{number}").cpu_milli >= 1000 * cpu
        if fits and not (number % 2 and "nodeSelector" in fields):
            limits = share(mib, compute or None) | {"cpu": cpu}
            cluster.put(f"n{number}", draw(st.integers(0, sizes[number] - 1)), limits, **fields)
    return cluster


def assert_sound(cluster, moves, members=()):
    """Each new place is free before any pod has gone, and all fits once they have."""
    cache = cluster.cache
    assert len(set(names_of(moves))) == len(moves)
    assert still_possible(cluster.scope(), moves, [(m, cache.read(m.pod).demand) for m in members])
    before, after = cache.snapshot(), cache.without(*(move.old.pod.uid for move in moves))
    for move in moves:
        assert move.old.pod.controller
        assert not refuse_node(move.old.pod, cache.host(move.offer.node))
        before.add(msgspec.structs.replace(move.new, pod=member(f"{move.old.pod.name}+", {})))
        after.add(move.new)
    for info in members:
        after.add(info)
    for node in cache.nodes():
        assert after.room(node).cpu_milli >= 0
        for used in (*before.ledger(node).used.values(), *after.ledger(node).used.values()):
            assert used.memory_mib <= MIB
            assert used.compute <= 100


def cards_in_use(cluster):
    return {(n, card) for n in cluster.cache.nodes() for card in cluster.cache.ledger(n).used}


@settings(max_examples=60)
@given(clusters())
def test_each_defrag_frees_what_it_says_and_the_next_undoes_none_of_it(cluster):
    while (freed := cluster.freed()).moves:
        assert_sound(cluster, freed.moves)
        for move in freed.moves:
            assert (move.old.node, *move.old.holding.charges) in freed.cards
        before = cards_in_use(cluster)
        cluster.carry_out(freed.moves)
        assert cards_in_use(cluster) == before - set(freed.cards) != before


@settings(max_examples=60)
@given(clusters(), st.integers(1, 3), st.integers(1, 2))
def test_room_is_made_whole_and_with_no_needless_move(cluster, size, count):
    job = cluster.gang(*[cards(size) | {"cpu": 1}] * count)
    if made := cluster.room_for(job):
        assert len(made.plan.members) == count
        assert_sound(cluster, made.moves, [each.info for each in made.plan.members])
        for spared in made.moves:
            view = cluster.cache.without(*(m.old.pod.uid for m in made.moves if m is not spared))
            assert not hasattr(cluster.planner.plan_job(view, job), "members")


@settings(max_examples=40)
@given(clusters())
def test_emptying_nodes_comes_to_an_end(cluster):
    while moves := cluster.emptied():
        assert_sound(cluster, moves)
        before = {node for node, _ in cards_in_use(cluster)}
        cluster.carry_out(moves)
        assert {node for node, _ in cards_in_use(cluster)} == before - {moves[0].old.node}
