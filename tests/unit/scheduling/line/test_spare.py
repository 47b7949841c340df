"""Idle pods and background shares give way to those who wait, and nothing goes round in circles."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import quota, share
from gpuallot.dialects.terms import with_terms
from gpuallot.model import names
from gpuallot.model.claims import CARD_DRIVER, ResourceClaim, device_name
from gpuallot.model.objects import Metadata
from gpuallot.model.opt_ins import BadOptInError, Namespace, check_opt_ins, read_idle_timeout
from gpuallot.model.peers import PeersConfig
from gpuallot.model.pod import Pod
from gpuallot.model.quota import ResourceQuota
from gpuallot.scheduling.line.types import Cause, Start, Why
from gpuallot.scheduling.spare import Prospects
from lining import World, name_of, queue
from queueing import labelled_pod

TIMEOUT = 60


class Idling(World):
    """Every team's Namespace but `x` has a timeout, and every pod a controller."""

    def __init__(self, *sizes, **settings):
        super().__init__(*sizes, **settings)
        for team in ("default", "a", "b"):
            metadata = Metadata(team, annotations={names.IDLE_TIMEOUT: f"{TIMEOUT}s"})
            self.cache.opt_ins.on_namespace(None, Namespace(metadata=metadata))

    def submit(self, name, *arguments, background=False, timeout=None, labels=None, **spec):
        notes = {names.BACKGROUND: "true"} if background else {}
        notes |= {names.IDLE_TIMEOUT: timeout} if timeout else {}
        owners = [{"kind": "ReplicaSet", "uid": f"{name}/owner", "controller": True}]
        metadata = {"annotations": notes, "ownerReferences": owners, "labels": labels or {}}
        return super().submit(name, *arguments, metadata=metadata, **spec)

    def idle(self, *pods, seconds=TIMEOUT):
        self.cache.idle.set(dict.fromkeys(pods, 0), now=seconds)
        return self

    def carry_out(self, start):
        idle = {victim.key for victim in start.room.victims if victim.is_idle}
        victims = (victim for victim in start.room.plan.victims if victim.job.key in idle)
        self.cache.idle.expect_heirs([i.pod for each in victims for i in each.pods], now=self.now)
        super().carry_out(start)

    def _create(self, new):
        is_background = names.BACKGROUND in new.metadata.annotations
        super()._create(with_terms(new, PeersConfig()) if is_background else new)

    def _tell(self, uid, new):
        self.cache.idle.on_pod(self.pods.get(uid), new, now=self.now)
        super()._tell(uid, new)

    def helps(self, name):
        info, prospects = self.cache.read(self.pods[name]), self.prospects()
        return prospects.helps(info.pod, info.demand, self.cache.nodes())

    def prospects(self):
        return Prospects(self.cache, self.preemption, preempt=True)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10s", 10), ("30m", 1800), ("1.5h", 5400), ("1h30m15s", 5415), ("never", None)],
)
def test_a_timeout_is_read(text, seconds):
    assert read_idle_timeout(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "0s", "-5m", "1d", "30M", "5m\n", "1s1h", "\u0663m"])
def test_a_bad_timeout_is_named(text):
    with pytest.raises(BadOptInError, match=names.IDLE_TIMEOUT):
        check_opt_ins({names.IDLE_TIMEOUT: text})


@given(st.text(max_size=12) | st.text("0123456789.hms", max_size=12))
def test_any_text_is_a_timeout_or_is_refused_in_one_line(text):
    try:
        seconds = read_idle_timeout(text)
    except BadOptInError as error:
        assert str(error).isprintable()  # noqa: PT017
    else:
        assert text == "never" or seconds >= 1


@pytest.mark.parametrize(
    ("team", "timeout", "seconds", "goes"),
    [
        ("default", None, TIMEOUT, True),
        ("default", None, TIMEOUT - 1, False),
        ("default", "2m", TIMEOUT, False),
        ("default", "never", 10**6, False),
        ("default", "soon", 10**6, False),
        ("x", None, 10**6, False),
        ("x", "10s", 10, True),
    ],
)
def test_a_pod_goes_only_after_the_timeout_that_it_agreed_to(team, timeout, seconds, goes):
    world = Idling(1)
    world.start("idle", 1, team, timeout=timeout, priority=100)
    assert (world.idle("idle", seconds=seconds).settle(), world.evicted) == ([], [])
    world.submit("waiter", preemptionPolicy="Never")
    assert world.helps("waiter") == goes
    assert (world.settle(), world.evicted) == ((["waiter"], ["idle"]) if goes else ([], []))


def test_the_fewest_go_and_none_where_the_waiter_would_still_not_fit():
    world = Idling(1, 1)
    for name, mib in (("large", 10000), ("s1", 4000), ("s2", 4000)):
        world.start(name, share(mib))
    world.submit("waiter", 1)
    assert (world.idle("s1").helps("waiter"), world.settle()) == (False, [])
    assert world.idle("s1", "s2", "large").settle() == ["waiter"]
    assert (world.evicted, world.starts[0].cause) == (["large"], Cause.IDLE)


def test_a_gang_goes_only_when_all_of_it_is_idle():
    world = Idling(2)
    world.start("gang", pods=2)
    assert world.submit("waiter").idle("gang-0").settle() == []
    assert world.idle("gang-0", "gang-1").settle() == ["waiter"]
    assert world.evicted == ["gang-0", "gang-1"]


def test_a_gang_takes_idle_room_only_if_all_of_it_then_fits():
    world = Idling(1, 1)
    world.start("one")
    world.start("two")
    assert world.submit("gang", pods=2).idle("one").settle() == []
    assert (world.idle("one", "two").settle(), world.evicted) == (["gang"], ["one", "two"])


def test_a_budget_shields_an_idle_pod_and_a_quota_holds_the_waiter():
    world = Idling(1)
    world.start("idle", labels={"app": "x"})
    world.budget("x", 0)
    assert world.idle("idle").submit("waiter", share(2000), "a").settle() == []
    world.budget("x", 1)
    body = quota({"limits.gpuallot.io/memory": "1000Mi"})
    body["metadata"]["namespace"] = "a"
    limit = msgspec.convert(body, ResourceQuota)
    world.cache.on_quota(None, limit)
    assert (world.helps("waiter"), world.settle()) == (False, [])
    world.cache.on_quota(limit, None)
    assert world.settle() == ["waiter"]


def test_an_idle_pod_also_gives_up_its_part_of_a_quota():
    world = Idling(2)
    limit = msgspec.convert(quota({"limits.gpuallot.io/memory": "5000Mi"}), ResourceQuota)
    world.cache.on_quota(None, limit)
    world.start("idle", share(4000))
    assert world.submit("waiter", share(4000), priority=9).settle() == []
    assert world.idle("idle").helps("waiter")
    assert (world.settle(), world.evicted) == (["waiter"], ["idle"])


@pytest.mark.parametrize("queues", [(), (queue("a", 1), queue("b"))])
def test_an_idle_pods_replacement_evicts_nobody_whatever_its_priority_and_quota(queues):
    world = Idling(1, queues=queues)
    world.start("idle", 1, "a", priority=100)
    assert world.idle("idle").submit("waiter", 1, "b").settle() == ["waiter"]
    assert (world.idle("waiter").settle(), world.helps("idle")) == ([], False)
    assert world.line.why("idle") is Why.REPLACES_IDLE
    assert world.end("waiter").settle() == ["idle"]


@pytest.mark.parametrize(
    ("users", "idle", "notes", "victims"),
    [
        ("pq", "pq", {}, [["p", "q"]]),
        ("pq", "p", {}, []),
        ("p", "", {names.BACKGROUND: "true"}, [["p"]]),
    ],
)
def test_a_claims_card_is_taken_only_if_all_its_pods_give_way(users, idle, notes, victims):
    world = Idling(1)
    entry = {"name": "gpu", "resourceClaimName": "shared"}
    for name in users:
        manifest = labelled_pod(name, {}, {}, nodeName="node0", resourceClaims=[entry])
        manifest["metadata"] |= {"uid": name, "annotations": notes}
        world.cache.on_pod(None, msgspec.convert(manifest, Pod))
    device = device_name(world.cache.spec("node0").cards[0].uuid)
    result = {"request": "r", "driver": CARD_DRIVER, "pool": "node0", "device": device}
    reserved = [{"uid": name} for name in users]
    status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": reserved}
    claim = {"metadata": {"name": "shared", "uid": "shared"}, "status": status}
    world.cache.on_claim(None, msgspec.convert(claim, ResourceClaim))
    world.idle(*idle).submit("waiter").feed()
    assert world.helps("waiter") == bool(victims)
    steps = world.line.run(world.cluster(), now=world.now)
    plans = [step.room.plan for step in steps if isinstance(step, Start)]
    assert [sorted(i.pod.name for v in plan.victims for i in v.pods) for plan in plans] == victims


@pytest.mark.parametrize(
    ("waiter", "goes"),
    [
        ({}, True),
        ({"priority": -1}, False),
        ({"preemptionPolicy": "Never"}, False),
        ({"background": True}, False),
    ],
)
def test_the_fewest_background_shares_give_way_to_other_work(waiter, goes):
    world = Idling(1)
    for name, mib in (("b1", 2000), ("b2", 2000), ("b3", 4000)):
        world.start(name, share(mib), background=True)
    world.submit("waiter", share(6000), **waiter)
    assert world.helps("waiter") == goes
    assert (world.settle(), world.evicted) == ((["waiter"], ["b3"]) if goes else ([], []))


@pytest.mark.parametrize("queues", [(), (queue("a", 1), queue("b"))])
def test_background_shares_go_before_lesser_pods_and_borrowers(queues):
    world = Idling(1, queues=queues)
    world.start("spare", share(3000), "b", background=True, priority=5, preemptionPolicy="Never")
    world.start("low1", share(3000), "b")
    world.start("low2", share(3000), "b")
    assert world.submit("waiter", share(7000), "a", priority=5).settle() == ["waiter"]
    assert world.evicted in (["low1", "spare"], ["low2", "spare"])


class Sleepy(Idling):
    """Each pod is idle from its start, which is the worst case. Checks each start as it is made."""

    def carry_out(self, start):
        tree, job = self.cache.queues, start.job
        assert not (job.is_heir and start.room.victims)
        for victim in start.room.victims if start.cause in (Cause.IDLE, Cause.BACKGROUND) else ():
            assert victim.is_idle or (victim.is_background and victim.priority <= job.priority)
        idle = {victim.key for victim in start.room.victims if victim.is_idle}
        for victim in start.room.plan.victims:
            assert victim.job.key not in idle or victim.job.namespace != "x"
        super().carry_out(start)
        assert all(team.limit.allows(self.cache.usage(team.name)) for team in tree.teams.values())
        for ledger in map(self.cache.ledger, self.cache.nodes()):
            assert all(ledger.use_of(c).memory_mib <= c.memory_mib for c in ledger.node.cards)
        self.idle(*(uid for uid, each in self.pods.items() if each.spec.node_name))


KINDS = st.sampled_from(
    [(1, {}), (2, {}), (1, {"pods": 2}), (share(6000), {}), (share(4000), {"background": True})]
)
TREES = st.sampled_from([(), (queue("a", 1, limit=3), queue("b", 2), queue("x", 1))])


@settings(max_examples=25, deadline=None)
@given(TREES, st.lists(st.tuples(KINDS, st.sampled_from("abx"), st.integers(0, 1)), max_size=12))
def test_only_those_that_agreed_go_and_evictions_come_to_an_end(queues, jobs):
    world = Sleepy(2, 2, queues=queues)
    for number, ((limits, kind), team, priority) in enumerate(jobs):
        world.submit(f"j{number}", limits, team, priority=priority, **kind)
        single = "pods" not in kind and world.helps(f"j{number}")
        # This fails if passes never stop starting jobs.
        world.settle()
        causes = {name_of(s.room.plan.members[0].info.pod): s.cause for s in world.starts[:1]}
        # A pod off the line is sent there whenever the line would evict spare work for it.
        if "pods" not in kind and causes.get(f"j{number}") in (Cause.IDLE, Cause.BACKGROUND):
            assert single
