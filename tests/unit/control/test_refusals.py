"""Control when the API server refuses, loses or sits on one request. Its answers are canned."""

import asyncio
import time
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from builders import GPU, GRANT, grant_text, share, uuid
from gpuallot.control.scheduler.extender import _Candidates
from gpuallot.model.claims import CARD_DRIVER, ResourceClaim, device_name
from gpuallot.scheduling.waiting import Round
from scenes import Scene, play


@pytest.mark.parametrize("status", [403, 429, 500])
@pytest.mark.parametrize("next_pod", "ab")
def test_a_failed_binding_does_not_spare_a_claim_its_next_check(status, next_pod):
    async def scenario():
        scene = Scene(16384)
        scene.add_claim("c", 0, "ab")
        scene.answers["POST pods/a/binding"] = [status]
        assert await scene.bind("a")
        scene.add_resident("pinned", 8000)
        assert "claim c" in await scene.bind(next_pod)
        assert len(scene.sent("POST pods/a/binding") + scene.sent("POST pods/b/binding")) == 1
        # A Binding with no clear answer may have landed, and its claim must then stay.
        assert scene.freed("c") == (status != 500)

    play(scenario)


@pytest.mark.parametrize(("statuses", "freed"), [([403], True), ([500, 409], False)])
def test_a_refused_binding_unties_its_pod_unless_an_earlier_one_may_land(statuses, freed):
    async def scenario():
        scene = Scene(16384)
        scene.add_claim("c", 0, "a")
        scene.answers["POST pods/a/binding"] = list(statuses)
        assert all([await scene.bind("a") for _ in statuses])
        assert scene.freed("c") == freed

    play(scenario)


def test_a_pod_on_its_node_is_granted_once_the_lead_is_sure_again():
    async def scenario():
        scene = Scene(16384)
        scene.add_pod("pinned", {GPU: 1}, nodeName="node1")
        pinned = scene.control._pods.items["pinned"]
        pinned = replace(pinned, status=replace(pinned.status, phase="Pending"))
        ungranted = scene.control._ungranted
        ungranted.on_pod(None, pinned)
        scene.control._leadership._leading.clear()
        assert not await ungranted._grant(pinned)
        assert not scene.asked
        scene.control._leadership._leading.set()
        assert ungranted._may_fit(pinned)
        assert await ungranted._grant(pinned)
        assert GRANT in scene.sent("PATCH pods/pinned")[0]["metadata"]["annotations"]

    play(scenario)


def test_a_template_with_a_tickets_name_is_no_way_round_the_check_of_claims():
    async def scenario():
        scene = Scene(16384)
        entry = {"name": "gpu", "resourceClaimTemplateName": "gpuallot-ticket"}
        scene.add_pod("a", resourceClaims=[entry])
        assert "is for gpuallot's own claims" in await scene.bind("a")
        assert not scene.sent("POST pods/a/binding")

    play(scenario)


@pytest.mark.parametrize("landed", [False, True])
def test_a_binding_with_no_answer_is_asked_after(landed):
    async def scenario():
        scene = Scene(16384)
        scene.add_claim("c", 0, "ab")
        scene.answers["POST pods/a/binding"] = [500]
        await scene.bind("a")
        scene.objects["pods/a"]["spec"]["nodeName"] = "node1" * landed
        await scene.control._binder._settle(time.monotonic() + 60)
        scene.add_resident("pinned", 8000)
        assert bool(await scene.bind("b")) == scene.freed("c") == (not landed)

    play(scenario)


@pytest.mark.parametrize(
    "slow", ["GET pods/a", "GET resourceclaims/x", "PATCH resourceclaims/x/status"]
)
def test_one_slow_request_holds_up_no_other_pods_bind(slow):
    async def scenario():
        scene = Scene(16384, 16384)
        (a,), _ = scene.add_claim("x", 0, "a"), scene.add_claim("y", 1, "b")
        scene.answers[slow] = [answered := asyncio.Event()]
        giving = asyncio.create_task(scene.control._extender._claim_checker.deallocate(a))
        await scene.until(slow)
        assert not await scene.bind("b")
        answered.set()
        assert await giving

    play(scenario)


@pytest.mark.parametrize(
    ("limits", "device", "words"),
    [
        (share(100), None, "ask in one way"),
        (None, device_name(uuid(0)), 'strategy "Turns"'),
        # NVIDIA's driver has allocated this one.
        (None, "gpu-0", None),
    ],
)
def test_a_pod_that_could_never_start_is_not_bound_and_holds_nothing(limits, device, words):
    async def scenario():
        scene = Scene(16384, 16384)
        scene.add_claim("c", 0, "a")
        main = {"resources": {"limits": limits or {}, "claims": [{"name": "gpu"}]}}
        scene.add_pod("a", main=main, resourceClaims=[{"name": "gpu", "resourceClaimName": "c"}])
        if device:
            body = scene.objects["resourceclaims/c"]
            before, devices = msgspec.convert(body, ResourceClaim), body["status"]["allocation"]
            kind = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}
            opaque = {
                "driver": CARD_DRIVER,
                "parameters": kind | {"sharing": {"strategy": "Turns"}},
            }
            devices["devices"]["config"] = [{"opaque": opaque}]
            devices["devices"]["results"][0]["device"] = device
            scene.cache.on_claim(before, msgspec.convert(body, ResourceClaim))
        answer = await scene.bind("a")
        assert words in answer if words else not answer
        assert scene.freed("c") == (not scene.sent("POST pods/a/binding")) == bool(words)
        assert not scene.cache.tenants()

    play(scenario)


def test_of_two_claims_on_one_card_that_are_bound_at_once_one_is_kept():
    async def scenario():
        scene = Scene(16384)
        scene.add_claim("x", 0, "a")
        scene.add_claim("y", 0, "b")
        scene.answers["PATCH resourceclaims/x/status"] = [answered := asyncio.Event()]
        first = asyncio.create_task(scene.bind("a"))
        await scene.until("PATCH resourceclaims/x/status")
        second = asyncio.create_task(scene.bind("b"))
        await scene.until("GET resourceclaims/y")
        answered.set()
        assert [bool(await first), await second] == [True, ""]
        assert not scene.freed("y")

    play(scenario)


class Preempting(Scene):
    """A pod that needs the whole of a card, which v1 and v2 share."""

    def __init__(self):
        super().__init__(16384)
        self.add_resident("v1", 8000)
        self.add_resident("v2", 8000)
        self.add_pod("urgent", {GPU: 1}, priority=9)
        self.control._waiting.tried("urgent", ["node1"])
        self.preemptor = self.control._preemptor

    async def preempt(self):
        await self.preemptor._preempt(self.control._waiting.get("urgent"), "node1")
        await self.preemptor._review_holds()

    def told(self):
        events = sorted(event["involvedObject"]["name"] for event in self.sent("POST events"))
        assert events == [name for name in ("v1", "v2") if self.sent(f"PATCH pods/{name}/status")]
        assert len(events) == self.control._decisions.preemptions._value.get()
        return events

    def holds_room(self):
        return "urgent" in self.cache.reservations and bool(self.sent("PATCH pods/urgent/status"))


@pytest.mark.parametrize("status", [403, 409, 429, 500])
def test_a_preemption_that_fails_halfway_tells_its_victim_keeps_the_room_and_goes_on(status):
    async def scenario():
        scene = Preempting()
        scene.answers["POST pods/v2/eviction"] = [status]
        await scene.preempt()
        assert scene.told() == ["v1"]
        assert scene.holds_room()
        scene.control._preemption.on_time(time.monotonic() + 10, "")
        await scene.preemptor.finish(time.monotonic() + 10)
        assert scene.told() == ["v1", "v2"]

    play(scenario)


def test_room_is_not_held_for_good_for_a_preemption_that_cannot_be_finished():
    async def scenario():
        scene = Preempting()
        scene.answers["POST pods/v2/eviction"] = [403]
        await scene.preempt()
        await scene.preemptor.finish(time.monotonic() + 600)
        assert not scene.cache.reservations

    play(scenario)


def test_a_preemption_that_evicted_nobody_holds_nothing():
    async def scenario():
        scene = Preempting()
        scene.answers["POST pods/v1/eviction"] = [429]
        await scene.preempt()
        assert (scene.told(), scene.cache.reservations) == ([], {})

    play(scenario)


@pytest.mark.parametrize("status", [404, 409])
@pytest.mark.parametrize("dry", ["", "?dry"])
def test_a_victim_that_has_gone_is_neither_counted_nor_told(status, dry):
    async def scenario():
        scene = Preempting()
        scene.objects["pods/v1"]["metadata"]["uid"] = "a namesake"
        scene.answers[f"POST pods/v1/eviction{dry}"] = [status]
        await scene.preempt()
        assert scene.told() == ["v2"]
        assert scene.holds_room()

    play(scenario)


def test_a_victim_whose_eviction_landed_with_no_answer_is_told():
    async def scenario():
        scene = Preempting()
        scene.objects["pods/v1"]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        scene.answers["POST pods/v1/eviction"] = [504]
        await scene.preempt()
        assert scene.told() == ["v1", "v2"]

    play(scenario)


@pytest.mark.parametrize("served", [False, True])
def test_the_probes_heed_the_watch_of_claims_where_there_is_one(served):
    control = Scene(16384).control
    control._discovery.served = served
    control._claims.heard_at = control._claims.asked_at = time.monotonic() - 3600
    assert bool(control._problem(SimpleNamespace(expires=time.time() + 3600))) == served
    assert bool(control._stalled()) == served


def test_a_pod_whose_limits_and_claim_did_not_fit_together_is_woken_once_they_do():
    async def scenario():
        scene = Scene(16384, 16384, 16384)
        control, residents = scene.control, ("r0", "r1")
        for card, name in enumerate(residents):
            grant = {GRANT: grant_text(main=[(card, 100, 0)])}
            scene.add_pod(name, share(100), annotations=grant, nodeName="node1")
        two = {"name": "gpu", "exactly": {"deviceClassName": CARD_DRIVER, "count": 2}}
        scene.objects["resourceclaims/c"] = {"spec": {"devices": {"requests": [two]}}}
        entry = {"name": "gpu", "resourceClaimName": "c"}
        asks = scene.add_pod("both", {GPU: 1}, resourceClaims=[entry])
        answer = await control._extender._filter(_Candidates(asks, msgspec.Raw(b'["node1"]')))
        assert "don't fit together" in answer["FailedAndUnresolvableNodes"]["node1"]
        waiter, woken = control._waiting.get("both"), []
        # Preemption looks at these, and would evict in vain.
        assert not waiter.nodes
        for name in residents:
            control._pods._store(name, None)
            woken.append(Round(scene.cache, control._waiting).wakes(waiter))
        assert woken == [False, True]

    play(scenario)
