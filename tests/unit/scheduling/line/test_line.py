"""The line's order, reclaim and kept room, on a real cache and planner."""

from msgspec.structs import replace

from builders import GPU, share
from gpuallot.model import names
from gpuallot.model.usage import CARD
from gpuallot.scheduling.line.types import Cause, Start, Why
from lining import World, queue
from planning import member

SIZE_OF_TWO = {names.GANG_SIZE: "2"}
SERVICE = {
    "restartPolicy": "Always",
    "metadata": {"ownerReferences": [{"kind": "ReplicaSet", "uid": "set", "controller": True}]},
}


def fill(world, team, count, limits=1, **spec):
    for number in range(count):
        world.start(f"{team}{number}", limits, team, **spec)


def test_with_no_queue_priority_goes_first_and_then_age():
    world = World(3).submit("old").submit("young").submit("last").submit("urgent", priority=5)
    assert world.settle() == ["urgent", "old", "young"]
    assert world.line.why("last") is Why.NO_ROOM


def test_owners_go_first_and_borrowers_by_use_for_their_weight():
    world = World(8, queues=[queue("a"), queue("b", weight=2), queue("c", 2)])
    for team in "abc":
        for number in range(2 if team == "c" else 6):
            world.submit(f"{team}{number}", 1, team)
    world.feed()
    places = world.line.places(world.cluster())
    started = world.settle()
    assert started[:2] == ["c0", "c1"]
    assert sorted(started[2:]) == ["a0", "a1", "b0", "b1", "b2", "b3"]
    assert [places[name].number for name in started] == list(range(1, 9))
    assert places["a5"][:2] == (14, 14)


def test_each_level_of_the_tree_shares_by_itself():
    children = [queue(name, parent="p") for name in "ab"]
    world = World(4, queues=[queue("p"), *children, queue("c")])
    for team in "abc":
        for number in range(4):
            world.submit(f"{team}{number}", 1, team)
    assert sorted(world.settle()) == ["a0", "b0", "c0", "c1"]


def test_past_use_orders_borrowers():
    world = World(1, queues=[queue("a"), queue("b")]).submit("a0", 1, "a").submit("b0", 1, "b")
    world.history["a"] = CARD
    assert world.settle() == ["b0"]


def test_priority_counts_only_within_a_team():
    world = World(2, queues=[queue("a", 1, limit=1), queue("b", 1)])
    world.start("idle", 1, "a")
    world.start("owner", 1, "b", priority=-5)
    assert world.submit("urgent", 1, "a", priority=9).settle() == ["urgent"]
    assert (world.evicted, world.starts[0].cause) == (["idle"], Cause.PRIORITY)
    assert world.submit("more", 1, "a", priority=9).settle() == []
    assert world.line.why("more") is Why.LIMIT


def test_an_urgent_job_goes_before_its_own_teams_that_is_within_quota():
    world = World(2, queues=[queue("a", 1)]).submit("small", 1, "a")
    assert world.submit("urgent", 2, "a", priority=1).settle() == ["urgent"]
    assert world.evicted == []


def test_a_gang_preempts_only_if_all_of_it_then_fits():
    world = World(2, 2)
    world.start("low", 2)
    world.start("high", 1, priority=9)
    assert world.submit("gang", 2, pods=2, priority=5).settle() == []
    assert world.end("high").settle() == ["gang"]
    assert world.evicted == ["low"]


def test_an_owner_evicts_the_one_borrower_that_loses_least():
    world = World(4, queues=[queue("a", 2), queue("b", 2)])
    fill(world, "b", 4)
    assert world.submit("a0", 1, "a").settle() == ["a0"]
    assert (world.evicted, world.starts[0].cause) == (["b3"], Cause.RECLAIM)
    assert world.submit("a1", 1, "a").submit("a2", 1, "a").settle() == ["a1"]
    assert world.line.why("a2") is world.line.why("b3") is Why.BORROWS


def test_a_borrower_that_has_just_saved_its_work_loses_least():
    world = World(3, queues=[queue("a", 1), queue("b")])
    for name, time in ("saved", "1970-01-01T01:00:00+00:00"), ("garbled", "soon"), ("young", ""):
        notes = {"gpuallot.io/checkpointed-at": time}
        world.start(name, 1, "b", metadata={"annotations": notes})
    assert world.submit("a0", 1, "a").settle(after=3600) == ["a0"]
    assert world.evicted == ["saved"]


def test_reclaim_takes_no_more_than_a_team_has_borrowed():
    world = World(4, queues=[queue("a", 2), queue("b", 3)])
    fill(world, "b", 4)
    assert world.submit("a0", 2, "a").settle() == []
    assert world.line.why("a0") is Why.NO_VICTIMS


def test_a_borrower_first_runs_for_its_minimum():
    world = World(1, queues=[queue("a", 1), queue("b", minRunSeconds=600)])
    fill(world, "b", 1)
    started = world.now
    assert world.submit("a0", 1, "a").settle() == []
    assert (world.line.why("a0"), world.line.due) == (Why.MIN_RUN, started + 600)
    assert world.settle(after=world.line.due - world.now) == ["a0"]


def test_a_sibling_gives_way_under_a_parents_limit_though_cards_are_idle():
    children = [queue(name, 1, parent="p") for name in "ab"]
    world = World(8, queues=[queue("p", 2, limit=2), *children])
    fill(world, "b", 2)
    assert world.submit("a0", 1, "a").settle() == ["a0"]
    assert world.evicted == ["b1"]


def test_what_a_team_borrows_from_a_sibling_is_safe_from_outsiders():
    children = [queue(name, 1, parent="p") for name in "ab"]
    world = World(3, queues=[queue("p", 2), *children, queue("c", 1), queue("d")])
    fill(world, "d", 1)
    fill(world, "b", 2)
    assert world.submit("c0", 1, "c").settle() == ["c0"]
    assert world.evicted == ["d0"]


def test_reclaim_is_of_the_model_that_is_owed():
    cards = [[{"memoryMiB": 10000, "model": model}] for model in ("NVIDIA H100", "NVIDIA T4")]
    world = World(*cards, queues=[queue("a", {"models": {"H100": 1}}), queue("b")])
    world.start("on-h100", 1, "b", metadata={"annotations": {"gpuallot.io/models": "H100"}})
    world.start("on-t4", 1, "b")
    assert world.submit("a0", 1, "a").settle() == ["a0"]
    assert world.evicted == ["on-h100"]


def test_a_tenth_and_two_tenths_are_within_three_tenths():
    world = World(1, queues=[queue("a", 0.3), queue("b")])
    fill(world, "b", 10, share(1000))
    for name, mib in ("tenth", 1000), ("fifth", 2000), ("speck", 1):
        world.submit(name, share(mib), "a")
    assert world.settle() == ["tenth", "fifth"]
    assert len(world.evicted) == 3


def test_an_elastic_gang_reclaims_for_its_minimum_and_gives_up_spare_members_first():
    world = World(4, queues=[queue("a", 2), queue("b", 2)])
    world.start("theirs", 1, "b", pods=4, minimum=2)
    assert world.submit("ours", 1, "a", pods=3, minimum=2).settle() == ["ours"]
    assert len(world.evicted) == 2


def test_a_pod_that_names_anothers_queue_is_owed_nothing():
    world = World(1, queues=[queue("a", 1), queue("b")], hold=0)
    fill(world, "b", 1)
    world.submit("thief", 1, "b", metadata={"labels": {"gpuallot.io/queue": "a"}}, priority=9)
    assert (world.settle(), world.line.kept) == ([], None)


def test_victims_that_are_still_leaving_are_not_reclaimed_for_twice():
    world = World(3, queues=[queue("a", 1), queue("b", 2), queue("c", 1)])
    fill(world, "b", 3)
    world.submit("a0", 1, "a").submit("c0", 1, "c").feed()
    cluster, starts = world.cluster(world.cache.snapshot()), []
    for step in world.line.run(cluster, now=world.now):
        if isinstance(step, Start):
            cluster.take(step)
            starts.append(step.job.key)
    assert starts == ["a0"]


def test_room_is_kept_for_a_large_pod_behind_shares_with_no_queue():
    world = World(2)
    world.start("first", share(1000))
    assert world.submit("large", 2).submit("second", share(1000)).settle() == ["second"]
    assert world.line.kept is None
    assert world.submit("third", share(1000)).settle(after=world.line.due - world.now) == []
    assert (world.line.why("large"), world.line.why("third")) == (Why.EMPTYING, Why.KEPT)
    assert world.line.places(world.cluster())["large"].number == 1
    assert world.end("first", "second").settle() == ["large"]


def test_a_whole_card_is_kept_only_from_shares():
    for limits, kept in (share(1000), True), (1, False):
        world = World(1, hold=0)
        world.start("first", limits)
        world.submit("whole").settle()
        assert bool(world.line.kept) is kept


def test_nothing_is_kept_for_what_never_fits_or_beside_a_service():
    world = World(2, hold=0)
    world.start("service", **SERVICE)
    assert world.submit("huge", 4).submit("large", 2).submit("small").settle() == ["small"]
    assert world.line.kept is None


def test_a_node_whose_pod_never_ends_is_given_up():
    world = World(4, 4)
    world.start("filler", 3)
    world.start("endless", 1)
    world.start("b0", 2)
    world.end("filler").submit("large", 4).settle(after=1000)
    assert world.line.kept.nodes == world.nodes_of("endless")
    assert world.submit("b1", 2).settle() == ["b1"]
    assert world.end("b0").settle(after=1000) == []
    assert world.line.kept.nodes == world.nodes_of("b1") != world.nodes_of("endless")


def test_only_pods_that_end_in_time_fill_kept_room():
    world = World(4, hold=0)
    world.start("running", activeDeadlineSeconds=500)
    world.submit("large", 4).submit("open").submit("late", activeDeadlineSeconds=600)
    assert world.submit("early", activeDeadlineSeconds=400).settle() == ["early"]


def test_an_owner_may_use_room_that_is_kept_for_a_borrower():
    world = World(4, queues=[queue("a", 1), queue("b")], hold=0)
    fill(world, "b", 1)
    world.submit("large", 4, "b").submit("b1", 1, "b").submit("a0", 1, "a")
    assert (world.settle(), world.evicted) == (["a0"], [])


def test_a_backlog_of_large_jobs_is_no_way_round_fair_shares():
    world = World(2, queues=[queue("a"), queue("b")])
    world.history["a"] = 10 * CARD
    fill(world, "b", 1)
    assert world.submit("first", 2, "a").submit("second", 2, "a").settle(after=1000) == []
    assert world.submit("b1", 1, "b").end("b0").settle() == ["first"]
    assert world.end("first").settle() == ["b1"]
    assert world.submit("b2", 1, "b").end("b1").settle(after=1000) == ["second"]


def test_a_limit_is_kept_for_a_large_job_but_no_nodes():
    world = World(8, queues=[queue("a", 0, limit=4), queue("b")], hold=0)
    fill(world, "a", 2)
    world.submit("large", 4, "a").submit("a2", 1, "a").submit("b0", 1, "b")
    assert (world.settle(), world.line.kept) == (["b0"], None)
    assert (world.line.why("a2"), world.line.keeps_limits) == (Why.LIMIT_KEPT, True)
    assert world.end("a0", "a1").settle() == ["large"]


def test_no_limit_is_kept_that_services_will_never_leave():
    world = World(8, queues=[queue("a", 0, limit=4)], hold=0)
    fill(world, "a", 1, **SERVICE)
    assert world.submit("large", 4, "a").submit("small", 1, "a").settle() == ["small"]


def test_a_newcomer_is_told_whom_it_would_overtake_and_which_nodes_are_kept():
    world = World(2, hold=0)
    world.start("first")
    world.submit("large", 2).settle()
    cluster = world.cluster()
    for priority, behind in (0, True), (1, False):
        info = world.cache.read(member("new", {GPU: 1}, priority=priority))
        newcomer = cluster.newcomer(info)
        assert world.line.overtakes(newcomer, cluster) is behind
        assert bool(world.line.shut_to(newcomer, cluster, now=world.now)) is behind


def test_jobs_may_come_and_go_while_a_pass_is_paused():
    world = World(2).submit("one").submit("two").submit("three", share(1000))
    world.feed()
    steps = world.line.run(world.cluster(), now=world.now)
    world.carry_out(next(steps))
    world.end("two").submit("four").feed()
    assert next(steps).job.key == "three"


def test_a_pass_ends_though_each_start_fails_and_is_put_back():
    world = World(2).submit("one").submit("two")
    world.feed()
    for number, step in enumerate(world.line.run(world.cluster(), now=world.now)):
        assert number < 3
        world.line.put(step.job)
    assert (len(world.line), world.line.due) == (2, world.now)


def with_port(port):
    limits = {"resources": {"limits": {GPU: 1}}}
    return {"containers": [{"name": "main", "ports": [{"hostPort": port}], **limits}]}


def test_nobody_is_evicted_for_members_whose_host_ports_would_clash():
    world = World(2)
    world.start("low", 2)
    assert not world.submit("wide", pods=2, priority=5, **with_port(29500)).settle()
    world.node("node1", 2)
    assert (world.settle(), world.nodes_of("wide")) == (["wide"], {"node0", "node1"})


def test_a_pod_goes_where_its_host_port_is_free():
    world = World(4, 4)
    for name, port in {"a": 80, "b": 81, "c": 80}.items():
        world.start(name, **with_port(port))
    assert world.nodes_of("a") == world.nodes_of("b") != world.nodes_of("c")


def test_a_gang_is_as_safe_as_its_most_urgent_member():
    world = World(2).submit("gang", pods=2, priority=10)
    lowly = world.pods["gang-1"]
    world._tell(lowly.uid, replace(lowly, spec=replace(lowly.spec, priority=0)))
    assert world.settle() == ["gang"]
    assert not world.submit("middling", priority=5).settle()


def test_no_node_is_kept_whose_cpu_is_taken_by_pods_without_gpus():
    world = World().node("node0", 2, cpu=8).node("node1", 2, cpu=8)
    world.run("node0", {"cpu": 4})
    world.run("node1", {GPU: 1}, restartPolicy="Never")
    world.submit("large", {GPU: 2, "cpu": 6}).settle(after=2000)
    assert world.line.kept.nodes == {"node1"}


def test_nodes_are_not_kept_for_ever_behind_a_bare_pod_that_never_exits():
    world = World(2, 2)
    world.start("shell", restartPolicy="Always")
    world.submit("wide", 2, pods=2).settle(after=2000)
    assert not world.submit("small").settle()
    assert world.settle(after=2 * 86400) == ["small"]


def test_a_replacement_may_use_kept_nodes_which_its_gang_would_otherwise_never_leave():
    world = World(2, 2)
    world.start("running", pods=2)
    world.submit("wide", 2, pods=2).settle(after=2000)
    lost = world.pods["running-1"]
    world._tell(lost.uid, None)
    world.settle()
    world._create(member("again", {GPU: 1}, labels=lost.metadata.labels, annotations=SIZE_OF_TWO))
    assert world.settle() == ["running"]


def test_a_gang_without_gpus_reclaims_nothing_and_is_not_kept_off_nodes():
    world = World(queues=[queue("a"), queue("b")]).node("node0", 2, cpu=8)
    world.start("borrower", {GPU: 1, "cpu": 4}, "a")
    assert not world.submit("hungry", {"cpu": 4}, "b", pods=2).settle()
    world.end("hungry").submit("wide", 2, "b").settle(after=2000)
    assert world.line.kept
    assert world.submit("launchers", {"cpu": 1}, "b", pods=2).settle() == ["launchers"]
