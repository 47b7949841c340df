"""How control warns and evicts idle pods. A test plays the agent's reports and the watches."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from builders import share
from gpuallot.control.accounts.reports import _Packed, _packed
from gpuallot.control.scheduler.preemptor import Proposal
from gpuallot.kube import eviction
from gpuallot.model import names
from gpuallot.model.claims import CARD_DRIVER
from gpuallot.model.objects import Lease, LeaseSpec, Metadata
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.report import GPUReportSpec
from gpuallot.model.tally import PodTally
from job_scenes import LEASE, REFUSED, Jobs, scene_test, until

OPTED_IN = {names.IDLE_TIMEOUT: "1s"}


class Idle(Jobs):
    """One node, on whose first card the pod `idle` has done nothing for a minute."""

    def __init__(self, annotations=OPTED_IN, cards=1):
        super().__init__(cards)
        self.watch = self.control._idle_watch
        self.control._waiting.on_node(None, self.cache.host("node1"))
        self.put("idle", on=("node1", 0), annotations=dict(annotations))
        lease = Lease(LeaseSpec(lease_duration_seconds=40), metadata=Metadata("node1"))
        self.control._liveness.on_lease(Lease(), lease)
        self.report(60)

    def report(self, idle_seconds, age=0, pods=("idle",)):
        at = time.time() - age
        tallies = (PodTally(uid, "default", uid, 0, at, idle_seconds=idle_seconds) for uid in pods)
        report = _Packed(spec=GPUReportSpec(pods=tuple(tallies)), metadata=Metadata("node1"))
        self.control._reports._on_report(None, _packed(report), lambda *_: None)

    def annotate_namespace(self, timeout):
        metadata = Metadata("default", uid="n", annotations={names.IDLE_TIMEOUT: timeout})
        self.control._on_namespace(None, Namespace(metadata=metadata))

    async def expire(self):
        """Warn the pod, and let its notice run out."""
        await self.watch._step()
        assert not self.cache.idle.seconds
        for uid, warned in self.watch._warned.items():
            self.watch._warned[uid] = warned._replace(first=warned.first - 1)
        await self.watch._step()

    @asynccontextmanager
    async def with_a_waiter(self, **spec):
        await self.expire()
        async with self.leading():
            self.put("waiter", **({"status": REFUSED} | spec))
            await self.control._spare_room._step()
            yield


@pytest.mark.parametrize("gate", [[], [{"name": names.ROOM_GATE}]])
@scene_test
async def test_a_warned_pod_is_evicted_for_a_waiter_whose_room_is_then_held(gate):
    scene = Idle({})
    scene.annotate_namespace("1s")
    async with scene.with_a_waiter(schedulingGates=gate):
        await until(lambda: scene.events("IdleEvicted"))
        assert "its Namespace's idle timeout of 1s" in scene.events("GPUIdle")["idle"]
        assert "for pod default/waiter" in scene.events("IdleEvicted")["idle"]
        scene.remove("idle")
        scene.put("late")
        assert (await scene.choose("late"))[0] == []
        assert await scene.start("waiter") == {"waiter": "node1"}


@scene_test
async def test_the_room_made_for_a_pod_with_only_a_claim_outlasts_a_refused_bind():
    scene = Idle(cards=2)
    scene.put("busy", on=("node1", 1))
    wanted = {"name": "gpu", "exactly": {"deviceClassName": CARD_DRIVER}}
    scene.objects["resourceclaims/c"] = {"spec": {"devices": {"requests": [wanted]}}}
    scene.objects["resourceclaims/c"]["metadata"] = {"name": "c"}
    entries = [{"name": "gpu", "resourceClaimName": "c"}]
    async with scene.with_a_waiter(limits={}, resourceClaims=entries):
        await until(lambda: scene.events("IdleEvicted"))
        scene.remove("idle")
        await scene.released("waiter")
        # The scheduler goes by slices, which lag.
        scene.add_claim("c", 1, ["waiter"])
        assert "the scheduler will choose again" in await scene.bind("waiter")
        scene.put("late")
        assert (await scene.choose("late"))[0] == []
        scene.add_claim("c", 0, ["waiter"])
        assert not await scene.bind("waiter")


@scene_test
async def test_the_next_leader_holds_the_room_that_an_idle_pod_has_left():
    first = Idle()
    async with first.with_a_waiter():
        await until(lambda: first.events("IdleEvicted"))
    scene = Idle()
    scene.objects[LEASE] = first.sent(f"PATCH {LEASE}")[0]
    scene.remove("idle")
    scene.put("waiter", status=REFUSED)
    scene.put("rival")
    async with scene.leading():
        assert (await scene.choose("rival"))[0] == []
        assert await scene.start("waiter") == {"waiter": "node1"}


@pytest.mark.parametrize("doubt", ["works", "unknown", "stale", "silent", "not opted in"])
@scene_test
async def test_a_pod_that_may_not_be_idle_is_neither_warned_nor_evicted(doubt):
    scene = Idle({} if doubt == "not opted in" else OPTED_IN)
    scene.report({"works": 0, "unknown": None}.get(doubt, 60), age=600 * (doubt == "stale"))
    if doubt == "silent":
        scene.control._liveness._renewed_at["node1"] -= 20
    async with scene.with_a_waiter():
        assert not scene.events("GPUIdle")
        assert not scene.control._jobs.key_of("waiter")


@scene_test
async def test_no_job_is_tied_to_an_idle_pod_that_may_take_days_to_end():
    scene = Idle()
    scene.change("idle", "spec", terminationGracePeriodSeconds=7 * 86400)
    async with scene.with_a_waiter():
        assert scene.cache.idle.seconds
        assert not scene.control._jobs.key_of("waiter")


@scene_test
async def test_a_pod_that_wakes_at_the_last_moment_is_spared():
    scene = Idle()
    scene.answers["POST pods/idle/eviction?dry"] = [answered := asyncio.Event()]
    async with scene.with_a_waiter():
        await scene.until("POST pods/idle/eviction?dry")
        scene.report(0)
        answered.set()
        await until(lambda: scene.service.attempts.setbacks)
        assert (scene.evicted(), scene.cache.reservations) == ([], {})


@pytest.mark.parametrize("news", ["it wakes", "the waiter goes"])
@scene_test
async def test_a_refused_eviction_is_not_tried_again_once_its_reason_has_gone(news, monkeypatch):
    monkeypatch.setattr(eviction, "_RETRY_SECONDS", 0.05)
    scene = Idle()
    scene.answers["POST pods/idle/eviction"] = [429]
    async with scene.with_a_waiter():
        await scene.until("POST pods/idle/eviction")
        if news == "it wakes":
            scene.report(0)
        else:
            scene.remove("waiter")
        leaving = scene.control._preemption.leaving
        await until(lambda: scene.events("IdleEvicted") or not leaving("node1"))
        assert (scene.evicted(), scene.cache.reservations) == (["idle"], {})
        assert not scene.events("IdleEvicted")


@scene_test
async def test_a_pod_whose_warning_was_lost_is_not_evicted():
    scene = Idle()
    scene.answers["POST events"] = [500, 500]
    await scene.expire()
    assert not scene.cache.idle.seconds


@scene_test
async def test_pods_whose_warnings_are_refused_do_not_keep_others_from_theirs():
    scene, pods = Idle({}), [f"p{number}" for number in range(25)]
    for name in pods:
        scene.put(name, share(1), on=("node1", 0), annotations=dict(OPTED_IN))
    scene.report(60, pods=pods)
    scene.answers["POST events"] = [403] * 50
    for _ in range(2):
        await scene.watch._step()
    assert scene.events("GPUIdle").keys() == set(pods)


@scene_test
async def test_an_idle_pod_goes_before_kube_scheduler_preempts_a_busy_one():
    scene = Idle()
    await scene.expire()
    scene.put("urgent", priority=9)
    urgent = scene.control._pods.items["urgent"]
    proposals = {"node1": Proposal(["idle"], 0)}
    demand = scene.cache.demand_of(urgent)
    assert not await scene.control._preemptor.amend(urgent, demand, proposals)
    assert scene.control._jobs.key_of("urgent")


@scene_test
async def test_values_that_cannot_be_read_are_reported_once():
    scene = Idle({names.CHECKPOINTED_AT: "yesterday"})
    scene.annotate_namespace("30")
    scene.put("moved", annotations={names.MOVABLE: "yes"})
    for _ in range(2):
        await scene.control._annotation_checks._step()
    told = scene.events("BadAnnotation")
    assert len(scene.sent("POST events")) == len(told) == 3
    for name, value in (("idle", "yesterday"), ("default", "30"), ("moved", "yes")):
        assert f'is "{value}", but must be' in told[name]
