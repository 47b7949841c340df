"""Who is evicted for a gang, and what becomes of a gang when a pod needs its cards."""

import msgspec

from builders import GPU, quota, share
from gpuallot.model.queue import Queue
from gpuallot.model.quota import ResourceQuota
from gpuallot.scheduling.planning.plan import Candidate
from planning import Cluster, cards, member


def full(nodes, size=8, **more):
    """Each card has a pod, called after its node."""
    cluster = Cluster()
    for node in nodes:
        cluster.node(node, size, {"rack": node[0]})
        for number in range(size):
            cluster.run(node, cards(1), f"{node}-{number}", **more)
    return cluster


def run_gang(cluster, name, nodes, limits, *, size=None, **more):
    return [
        cluster.run(
            node,
            limits if node != "plain" else {"cpu": 1},
            f"{name}{rank}",
            gang=name,
            size=size or len(nodes),
            **more,
        )
        for rank, node in enumerate(nodes)
    ]


def test_one_is_evicted_where_one_will_do_and_not_ten():
    cluster = full([f"n{number}" for number in range(110)], size=4).node("z", 4)
    cluster.run("z", cards(4), "large")
    assert cluster.victims(cluster.gang(*[cards(1)] * 4)) == ["large"]
    assert cluster.victims(cluster.gang(cards(4))) == ["large"]
    assert len(cluster.victims(cluster.gang(cards(4), cards(4)))) == 5


def test_nobody_is_evicted_unless_all_of_the_gang_then_fits():
    cluster = full("ab", size=2).node("c", 2)
    cluster.run("c", cards(1), priority=10)
    assert cluster.victims(cluster.gang(*[cards(2)] * 3)) is None


def test_cards_that_would_come_free_on_different_nodes_evict_nobody():
    cluster = Cluster().node("a", 2).node("b", 2)
    for node in "ab":
        cluster.run(node, cards(1), priority=0)
        cluster.run(node, cards(1), priority=10)
    assert cluster.victims(cluster.gang(cards(2))) is None


def test_nobody_is_evicted_from_a_node_that_the_gang_couldnt_use():
    cluster = (
        Cluster()
        .node("slow", 1, cpu=1)
        .node("tainted", 1, taints=[{"key": "x", "effect": "NoSchedule"}])
    )
    cluster.run("slow", cards(1))
    cluster.run("tainted", cards(1))
    assert cluster.victims(cluster.gang(cards(1) | {"cpu": 2})) is None


def test_evictions_dont_go_round_in_circles():
    cluster = Cluster().node("a", 2)
    cluster.run("a", cards(1), "low", gang="mixed", size=2, priority=0)
    cluster.run("a", cards(1), "high", gang="mixed", size=2, priority=10)
    assert cluster.victims(cluster.gang(cards(1), priority=10)) is None
    assert cluster.victims(cluster.gang(cards(1), priority=11)) == ["high", "low"]


def test_a_victims_gang_goes_whole_with_its_launcher_or_down_to_its_minimum():
    cluster = Cluster().node("plain", 0).node("a", 2).node("b", 2)
    run_gang(cluster, "g", ["plain", *"aabb"], cards(1), size=4)
    assert cluster.victims(cluster.gang(cards(1))) == ["g4"]
    (victim,) = cluster.preempt(cluster.gang(cards(2))).victims
    assert (victim.whole, len(victim.pods)) == (True, 5)


def test_the_lowest_priority_goes_even_if_that_is_more_pods():
    cluster = full("a", size=4).node("b", 4)
    cluster.run("b", cards(4), "middling", priority=5)
    assert len(cluster.victims(cluster.gang(cards(4)))) == 4


def test_a_budget_holds_for_the_set_and_a_gang_that_it_would_tear_stays():
    cluster = full("ab", size=1, labels={"app": "a"}).node("c", 2)
    run_gang(cluster, "g", "cc", cards(1), labels={"app": "a"})
    cluster.budget("a", 1)
    assert cluster.victims(cluster.gang(cards(1))) == ["a-0"]
    assert cluster.victims(cluster.gang(cards(1), cards(1))) is None
    cluster.budget("a", 2)
    assert cluster.victims(cluster.gang(cards(2))) == ["g0", "g1"]


def test_a_budget_is_saved_for_the_member_that_has_no_other_node():
    cluster = full("a", size=9).node("b", 9).node("c", 1, {"pool": "x"})
    cluster.run("b", cards(9), "guarded", labels={"app": "a"})
    cluster.run("c", cards(1), "in-the-pool", labels={"app": "a"})
    cluster.budget("a", 1)
    found = cluster.victims(
        cluster.gang(cards(9), member("picky", cards(1), nodeSelector={"pool": "x"}))
    )
    assert found == [*(f"a-{number}" for number in range(9)), "in-the-pool"]


def test_victims_are_in_the_required_domain_that_costs_least():
    cluster = (
        full(["a0", "a1", "b0"], size=4).node("b1", 4, {"rack": "b"}).node("c0", 4, {"rack": "c"})
    )
    cluster.run("b1", cards(4), "large")
    found = cluster.victims(cluster.gang(cards(4), cards(4), required_domain="rack"))
    assert found == ["b0-0", "b0-1", "b0-2", "b0-3", "large"]


def test_the_caller_sets_costs_and_how_much_may_go():
    cluster = full("abc", size=4)
    job = cluster.gang(*[cards(1)] * 3)
    running = cluster.planner.outranked(cluster.cache, job)
    costed = [
        Candidate(c.job, "cba".index(c.job.name[0]) + int(c.job.name[2]) / 10) for c in running
    ]

    def two_of_c(victims):
        return sum(victim.job.name.startswith("c") for victim in victims) <= 2

    plan = cluster.planner.choose_victims(cluster.cache, job, costed, permits=two_of_c)
    assert sorted(victim.job.name for victim in plan.victims) == ["b-0", "c-0", "c-1"]


def test_pods_that_are_leaving_are_waited_for_and_cost_no_others():
    cluster = full("a", size=2)
    cluster.preemption.note_evicted(cluster.cache.holder("a-1").pod, until=1)
    plan = cluster.preempt(cluster.gang(cards(1)))
    assert (plan.victims, [info.pod.name for info in plan.leaving]) == ((), ["a-1"])


def test_an_urgent_gang_evicts_to_get_under_its_queues_limit_but_not_a_resource_quota():
    cluster = full("a", size=2).node("empty")
    spec = {"namespaces": ["default"], "quota": {"cards": 2}, "limit": {"cards": 3}}
    cluster.cache.set_queues([msgspec.convert({"metadata": {"name": "q"}, "spec": spec}, Queue)])
    assert len(cluster.victims(cluster.gang(cards(2)))) == 1
    cluster.cache.on_quota(None, msgspec.convert(quota({f"limits.{GPU}": 3}), ResourceQuota))
    assert cluster.victims(cluster.gang(cards(2))) is None


def cleared(cluster, limits, node, going=()):
    pod = member("urgent", limits, priority=10)
    plan = cluster.preemption.clear(pod, cluster.cache.demand_of(pod), node, going)
    return plan and sorted(victim.name for victim in plan.victims)


def test_a_single_pod_takes_a_spare_member_or_a_lone_pod_before_a_whole_gang():
    cluster = Cluster().node("plain", 0).node("a", 2).node("b", 1).node("c", 2)
    run_gang(cluster, "g", ["plain", "a", "b"], share(6000))
    run_gang(cluster, "elastic", "cc", share(6000), size=1)
    cluster.run("a", share(6000), "lone")
    assert cleared(cluster, share(6000), "a") == ["lone"]
    assert cleared(cluster, share(6000), "b") == ["g0", "g1", "g2"]
    assert cleared(cluster, share(6000), "c") == ["elastic1"]


def test_the_stock_schedulers_choice_of_one_member_is_vetoed():
    cluster = Cluster().node("a", 1).node("b", 1).node("c", 2)
    spread, _ = run_gang(cluster, "g", "ab", cards(1))
    together = run_gang(cluster, "h", "cc", cards(1))
    assert cleared(cluster, cards(1), "a", [spread]) is None
    assert cleared(cluster, cards(1), "c", together[:1]) is None
    assert cleared(cluster, cards(2), "c", together) == []
