"""How control starts jobs, step by step. A test plays the scheduler and the watches."""

import asyncio
import time

import msgspec
import pytest

from builders import GPU, share, typed_node
from gpuallot.control.scheduler.extender import _Preemption
from gpuallot.model import names
from gpuallot.model.node import Node
from gpuallot.scheduling.job import TORN_SECONDS
from gpuallot.scheduling.reservations import State
from job_scenes import LEASE, MIB, REFUSED, Jobs, scene_test, until
from queueing import typed_queue


@scene_test
async def test_no_binding_is_sent_until_the_last_member_arrives():
    async with Jobs(2, 2).leading() as scene:
        members = scene.gang("g", 3, size=4)
        scene.put("launcher", {}, gang="g", size=4)
        await scene.released(*members)
        early = [await scene.arrive(name) for name in ("launcher", *members[:2])]
        assert not any(each.state is State.BINDING for each in scene.cache.reservations.values())
        assert not any(await asyncio.gather(await scene.arrive(members[2]), *early))
        assert set(scene.bindings()) == {*members, "launcher"}


@scene_test
async def test_a_gang_that_waits_holds_nothing_and_none_of_it_passes_the_filter():
    async with Jobs(2).leading() as scene:
        scene.gang("big", 3)
        scene.put("few", gang="few")
        await scene.waits("big0")
        assert not scene.cache.reservations
        assert [(await scene.choose(name))[0] for name in ("big0", "few")] == [[], []]
        assert "waits with its gang" in await scene.bind("few")
        assert not scene.bindings()


@pytest.mark.parametrize("fault", ["lease", "deleted", "no node", "other node", "card", "resized"])
@scene_test
async def test_a_fault_before_the_barrier_opens_binds_nobody_and_frees_the_room(fault):
    async with Jobs(2).leading() as scene:
        first, last = scene.gang("g")
        await scene.released(first, last)
        waiting = await scene.arrive(first)
        if fault == "deleted":
            scene.remove(last)
        elif fault == "no node":
            scene.change(last, "status", **REFUSED)
        elif fault == "other node":
            assert "keep pod g1 off node1" in str(await scene.choose(last, ["cpu-only"]))
        else:
            arriving = scene.arrive(last)
            if fault == "lease":
                scene.control._leadership._leading.clear()
            elif fault == "card":
                scene.cache.on_gpu_node(None, typed_node(MIB, {"memoryMiB": MIB, "healthy": False}))
            else:
                scene.put("extra", gang="g", size=3)
            assert await (await arriving)
        assert "gang default/g can't start" in await waiting
        assert not scene.bindings()
        assert not scene.cache.reservations


@scene_test
async def test_a_member_whose_node_the_stock_filters_dropped_moves_within_its_domain():
    scene = Jobs(1, 1, 1, 1)
    for name, rack in zip(scene.nodes, "aaab", strict=True):
        labelled = {"metadata": {"name": name, "labels": {"rack": rack}}}
        scene.cache.on_node(None, msgspec.convert(labelled, Node))
    async with scene.leading():
        first, last = scene.gang("g", annotations={names.REQUIRE_DOMAIN: "rack"})
        await scene.released(first, last)
        dropped = scene.cache.held(last).node
        calls = [await scene.arrive(first)]
        calls.append(await scene.arrive(last, [n for n in scene.nodes if n != dropped]))
        assert not any(await asyncio.gather(*calls))
        assert set(scene.bindings().values()) == {"node1", "node2", "node3"} - {dropped}


@scene_test
async def test_a_member_whose_binding_was_refused_keeps_its_room_for_the_next_try():
    async with Jobs(2).leading() as scene:
        first, last = scene.gang("g")
        scene.answers[f"POST pods/{last}/binding"] = [429]
        await scene.released(first, last)
        errors = await asyncio.gather(await scene.arrive(first), await scene.arrive(last))
        assert list(map(bool, errors)) == [False, True]
        scene.put("other")
        assert (await scene.choose("other"))[0] == []
        assert not await (await scene.arrive(last))


@scene_test
async def test_a_member_beyond_the_minimum_that_finds_no_node_holds_up_nobody():
    async with Jobs(3).leading() as scene:
        *needed, spare = scene.gang("g", 3, size=2)
        await scene.released(spare)
        scene.change(spare, "status", **REFUSED)
        assert set(await scene.start(*needed)) == set(needed)


@scene_test
async def test_nothing_is_planned_behind_another_programs_gate():
    async with Jobs(2).leading() as scene:
        gates = [{"name": names.JOB_GATE}, {"name": "kueue.x-k8s.io/admission"}]
        members = scene.gang("g", schedulingGates=gates)
        await scene.waits("g0")
        assert not scene.cache.reservations
        for name in members:
            scene.change(name, "spec", schedulingGates=gates[:1], nodeSelector={})
        assert len(await scene.start(*members)) == 2


@pytest.mark.parametrize("is_torn", [True, False])
@scene_test
async def test_only_a_gang_that_was_never_whole_is_rolled_back(is_torn):
    scene, planned = Jobs(2), {names.PLANNED: "then"}
    scene.put("g0", gang="g", on=("node1", 0), annotations=dict(planned))
    scene.put("g1", gang="g", annotations=planned if is_torn else {})
    scene.put("other", on=("node1", 1))
    async with scene.leading():
        await scene.waits("g1")
        dispatcher = scene.service._dispatcher
        assert bool(dispatcher._torn) == is_torn
        if is_torn:
            dispatcher._torn = {key: at - TORN_SECONDS for key, at in dispatcher._torn.items()}
            await until(lambda: scene.events("Preempted"))
            assert "only 1 of the 2 members" in scene.events("Preempted")["g0"]
        assert scene.evicted() == ["g0"] * is_torn


def full(**settings):
    """A gang of low priority on each of two nodes' first cards, and a pod on a third."""
    scene = Jobs(1, 1, 1, **settings)
    scene.put("low0", gang="low", on=("node1", 0))
    scene.put("low1", gang="low", on=("node2", 0))
    scene.put("firm", on=("node3", 0), priority=99)
    return scene


@scene_test
async def test_nobody_is_evicted_if_one_victim_would_not_go():
    async with full().leading() as scene:
        scene.answers["POST pods/low1/eviction?dry"] = [429]
        scene.gang("high", priority=9)
        await until(lambda: scene.service.attempts.setbacks)
        assert (scene.evicted(), scene.cache.reservations) == ([], {})
        assert not scene.control._preemption.leaving("node1")


@scene_test
async def test_a_gang_that_has_lost_a_member_goes_whole_although_nobody_waits(monkeypatch):
    monkeypatch.setattr("gpuallot.kube.eviction._RETRY_SECONDS", 0.05)
    async with full().leading() as scene:
        scene.answers["POST pods/low1/eviction"] = [429]
        members = scene.gang("high", priority=9)
        await scene.until("POST pods/low1/eviction")
        scene.remove(*members)
        await until(lambda: "low1" in scene.events("Preempted"))
        assert scene.evicted() == ["low0", "low1", "low1"]


ON_NODE2 = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node2"]}]}


@pytest.mark.parametrize(
    ("claim", "victims"),
    [
        (None, []),
        ({"storageClassName": "eager"}, []),
        ({"storageClassName": "lazy"}, ["a"]),
        ({"volumeName": "gone"}, []),
        ({"volumeName": "local"}, ["b"]),
    ],
)
@scene_test
async def test_nobody_is_evicted_where_a_members_volume_keeps_it_from_running(claim, victims):
    scene, affinity = Jobs(1, 1), {"required": {"nodeSelectorTerms": [ON_NODE2]}}
    scene.objects |= {
        "persistentvolumeclaims/data": claim and {"spec": claim},
        "persistentvolumes/local": {"spec": {"nodeAffinity": affinity}},
        "storageclasses/eager": {"volumeBindingMode": "Immediate"},
        "storageclasses/lazy": {"volumeBindingMode": "WaitForFirstConsumer"},
    }
    scene.put("a", on=("node1", 0))
    scene.put("b", on=("node2", 0), priority=1)
    async with scene.leading():
        volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
        scene.gang("high", 1, priority=9, volumes=volumes)
        setbacks = scene.service.attempts.setbacks.values()
        await until(lambda: scene.evicted() or any('"data"' in each.why for each in setbacks))
        assert scene.evicted() == victims


@pytest.mark.parametrize(
    ("kind", "on", "victims"),
    [("podAffinity", "node2", ["b"]), ("podAntiAffinity", "node1", ["b"]), ("podAffinity", "", [])],
)
@scene_test
async def test_nobody_is_evicted_where_an_affinity_to_other_pods_rules_a_member_out(
    kind, on, victims
):
    scene, app = Jobs(1, 1), {"app": "cache"}
    for name in scene.nodes:
        labelled = {"metadata": {"name": name, "labels": {"rack": name}}}
        scene.cache.on_node(None, msgspec.convert(labelled, Node))
    scene.put("a", on=("node1", 0))
    scene.put("b", on=("node2", 0), priority=1)
    scene.put("cache", {}, nodeName=on)
    scene.change("cache", "metadata", labels=app)
    term = {"labelSelector": {"matchLabels": app}, "topologyKey": "rack"}
    async with scene.leading():
        affinity = {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
        scene.gang("high", 1, priority=9, affinity=affinity)
        setbacks = scene.service.attempts.setbacks.values()
        await until(lambda: scene.evicted() or any("every node" in each.why for each in setbacks))
        assert scene.evicted() == victims


@scene_test
async def test_nobody_is_evicted_from_a_node_where_a_plain_pod_has_the_members_host_port():
    scene, ports = Jobs(1, 1), [{"containerPort": 80, "hostPort": 80}]
    scene.put("a", on=("node1", 0))
    scene.put("b", on=("node2", 0), priority=1)
    scene.put("proxy", {}, nodeName="node1")
    scene.change("proxy", "spec", containers=[{"name": "main", "ports": ports}])
    async with scene.leading():
        scene.gang("high", 1, priority=9)
        main = {"name": "main", "ports": ports, "resources": {"limits": {"nvidia.com/gpu": 1}}}
        scene.change("high0", "spec", containers=[main])
        await until(scene.evicted)
        assert scene.evicted() == ["b"]


@scene_test
async def test_victims_are_chosen_so_that_the_members_spread_as_they_must():
    scene = Jobs(2, 2)
    for name in scene.nodes:
        labelled = {"metadata": {"name": name, "labels": {"rack": name}}}
        scene.cache.on_node(None, msgspec.convert(labelled, Node))
    for card in (0, 1):
        scene.put(f"cheap{card}", on=("node1", card))
        scene.put(f"dear{card}", on=("node2", card), priority=1)
    rule = {
        "topologyKey": "rack",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"gpuallot.io/gang": "high"}},
    }
    async with scene.leading():
        scene.gang("high", 2, priority=9, topologySpreadConstraints=[rule])
        await until(lambda: len(scene.evicted()) >= 2)
        assert [name[:-1] for name in scene.evicted()] == ["cheap", "dear"]


@scene_test
async def test_the_next_leader_finishes_an_eviction_and_keeps_its_room():
    async with full().leading() as first:
        first.gang("high", priority=9)
        await until(lambda: first.evicted() == ["low0", "low1"])
        assert not first.sent("PATCH pods/high0"), "gates stay until the victims have left"
    recorded = first.sent(f"PATCH {LEASE}")[0]
    assert first.asked.index((f"PATCH {LEASE}", recorded)) < min(
        at for at, (key, _) in enumerate(first.asked) if key.endswith("/eviction")
    )
    scene = full()
    scene.objects[LEASE] = recorded
    members = scene.gang("high", priority=9)
    # Only one eviction had landed, and a pod that is as urgent waits for the same room.
    scene.remove("low0")
    scene.put("rival", priority=9)
    async with scene.leading():
        assert (await scene.choose("rival"))[0] == []
        await until(lambda: scene.events("Preempted"))
        assert "for gang default/high" in scene.events("Preempted")["low1"]
        scene.remove("low1")
        assert sorted((await scene.start(*members)).values()) == ["node1", "node2"]


@scene_test
async def test_room_that_comes_free_a_moment_after_its_victims_have_gone_is_waited_for():
    async with full().leading() as scene:
        members = scene.gang("high", priority=9)
        await until(lambda: scene.evicted() == ["low0", "low1"])
        (attempt,) = scene.service.attempts
        # As a victim's claim does.
        scene.put("lingering", on=("node1", 0), priority=99)
        scene.remove("low0", "low1")
        assert not scene.service.launcher._take_room(attempt)
        assert set(scene.cache.reservations) == set(members)
        scene.remove("lingering")
        assert len(await scene.start(*members)) == 2
        assert list(scene.service.attempts) == [attempt]


@pytest.mark.parametrize("text", ["{", '{"version": 2}', "[]"])
@scene_test
async def test_a_record_that_cannot_be_read_stops_no_job(text):
    scene = Jobs(2)
    scene.objects[LEASE] = {"metadata": {"annotations": {names.ROOM_FOR: text}}}
    async with scene.leading():
        assert len(await scene.start(*scene.gang("g"))) == 2


@pytest.mark.parametrize("preempt", [True, False])
@scene_test
async def test_stock_preemption_takes_no_single_member_and_evicts_for_none(preempt):
    async def proposal(name):
        victims = {"node1": {"Pods": [{"UID": "low0"}]}}
        body = {"Pod": scene.objects[f"pods/{name}"], "NodeNameToMetaVictims": victims}
        reply = await scene.control._extender._preempt(msgspec.convert(body, _Preemption))
        return reply["NodeNameToMetaVictims"]

    async with full(preempt=preempt).leading() as scene:
        scene.put("member", gang="few", priority=9)
        scene.put("plain", {"cpu": 1}, priority=9)
        scene.put("urgent", priority=9)
        assert [await proposal(name) for name in ("member", "plain", "urgent")] == [{}] * 3
        if preempt:
            await until(lambda: scene.evicted() == ["low0", "low1"])
        assert bool(scene.control._jobs.key_of("urgent")) == preempt


@scene_test
async def test_a_victim_of_reclaim_is_told_the_team_and_the_job():
    scene = Jobs(2)
    scene.cache.set_queues([typed_queue("vision", 2), typed_queue("speech", 0)])
    scene.put("borrower", on=("node1", 0), namespace="speech")
    async with scene.leading():
        members = scene.gang("train", namespace="vision")
        await until(lambda: scene.events("Preempted"))
        told = scene.events("Preempted")["borrower"]
        assert "gang vision/train of queue vision" in told
        assert "queue speech had borrowed" in told
        scene.remove("borrower")
        assert len(await scene.start(*members)) == 2


@scene_test
async def test_small_pods_do_not_starve_a_large_one():
    async with Jobs(2, 1, holdAfterSeconds=0).leading() as scene:
        small = {"limits": share(1000), "restartPolicy": "Never"}
        scene.put("resident", on=("node1", 0), activeDeadlineSeconds=3600, **small)
        scene.put("large", {GPU: 2}, status=REFUSED)
        await until(lambda: scene.service._dispatcher._line.kept)
        scene.put("late", **small)
        scene.put("brief", activeDeadlineSeconds=5, **small)
        assert "kept for a large job" in (await scene.choose("late", ["node1"]))[1]["node1"]
        assert (await scene.choose("late"))[0] == ["node2"]
        assert (await scene.choose("brief", ["node1"]))[0] == ["node1"]
        scene.remove("resident", "brief")
        assert await scene.start("large") == {"large": "node1"}


@scene_test
async def test_a_newcomer_does_not_take_the_room_that_a_waiting_gang_has_just_got():
    scene = Jobs(2)
    scene.cache.set_queues([typed_queue("default", 2)])
    scene.put("first", on=("node1", 0))
    async with scene.leading():
        members = scene.gang("g")
        await scene.waits("g0")
        scene.put("newcomer")
        scene.remove("first")
        assert (await scene.choose("newcomer"))[0] == []
        assert len(await scene.start(*members)) == 2


@scene_test
async def test_a_member_that_the_scheduler_never_brings_back_ends_the_attempt():
    async with Jobs(2).leading() as scene:
        first, last = scene.gang("g")
        await scene.released(first, last)
        waiting = await scene.arrive(first)
        (attempt,) = scene.service.attempts
        scene.service.launcher._review(attempt, time.monotonic() + 100)
        assert "did not bind pod g1" in await waiting
        assert not scene.cache.reservations


def test_a_follower_gathers_nothing_of_jobs_that_have_gone():
    scene = Jobs(2)
    scene.remove(*scene.gang("g"))
    assert not scene.control._jobs.has_changed
    assert not scene.control._jobs.gangs()


@scene_test
async def test_a_gate_that_no_line_would_lift_is_lifted():
    scene = Jobs(1)
    scene.put("member", gang="g")
    scene.put("unlabelled", gang="h")
    scene.change("unlabelled", "metadata", labels={}, annotations={})
    scene.put("no-gpu", {}, schedulingGates=[{"name": names.ROOM_GATE}])
    await scene.control._gatekeeper._step()
    lifted = {key: body["spec"]["schedulingGates"][0]["name"] for key, body in scene.asked}
    assert lifted == {
        "PATCH pods/unlabelled": names.JOB_GATE,
        "PATCH pods/no-gpu": names.ROOM_GATE,
    }
