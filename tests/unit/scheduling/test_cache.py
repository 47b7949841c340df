"""The extender's cache under every order of events, with a watch that lags and restarts."""

import asyncio

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import strategies
from builders import GPU, GRANT, gpu_node, grant_text, pod, quota, share
from gpuallot.control.main import Control
from gpuallot.control.metrics.wait_reasons import Reasons
from gpuallot.dialects import read_demand
from gpuallot.kube.client import Client
from gpuallot.kube.login import Login
from gpuallot.model.cards import GPUNode
from gpuallot.model.config import Config
from gpuallot.model.demand import Policy
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.model.quota import ResourceQuota
from gpuallot.placement.cards import Placement
from gpuallot.placement.refusal import Refusal
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.preferences import Preferences
from gpuallot.scheduling.reservations import State
from gpuallot.scheduling.waiting import Round, Waiting

NODES = ("a", "b")
picks = st.integers(0, 100)


def typed(manifest):
    return manifest and msgspec.convert(manifest, Pod)


def with_uid(manifest, uid):
    return manifest | {"metadata": manifest["metadata"] | {"uid": uid}}


def cache_of(*nodes):
    cache = Cache(Policy.FIT)
    for node in nodes:
        cache.on_gpu_node(None, msgspec.convert(node, GPUNode))
        cache.on_agent(node["metadata"]["name"], alive=True)
    return cache


class Cluster(RuleBasedStateMachine):
    """`stored` is the truth; the cache hears of it only through `unseen`."""

    @initialize(nodes=st.tuples(*map(strategies.nodes, NODES)))
    def begin(self, nodes):
        self.nodes = dict(zip(NODES, nodes, strict=True))
        self.stored, self.created = {}, []
        self.restart()

    def store(self, uid, manifest):
        self.unseen.append((typed(self.stored.pop(uid, None)), typed(manifest)))
        if manifest:
            self.stored[uid] = manifest

    @rule(manifest=strategies.pods(), node=st.sampled_from([*NODES, *NODES, None]))
    def arrive(self, manifest, node):
        uid = f"uid-{len(self.created)}"
        self.created.append(with_uid(manifest, uid))
        self.store(uid, self.created[-1])
        self.bind(-1, node) if node else self.filter(-1)

    @precondition(lambda self: self.created)
    @rule(pick=picks, node=st.sampled_from(NODES))
    def bind(self, pick, node):
        """The scheduler may try any pod again, even one that is bound or gone."""
        asks = typed(self.created[pick % len(self.created)])
        sent_before = bool(self.cache.reservation(asks.uid, State.BINDING))
        if isinstance(placed := self.cache.reserve(asks, read_demand(asks), node, 0), Placement):
            self.in_flight.append(
                (self.cache.reservations[asks.uid], placed.grant.to_text(), sent_before)
            )

    @precondition(lambda self: self.created)
    @rule(pick=picks)
    def filter(self, pick):
        asks = typed(self.created[pick % len(self.created)])
        demand = read_demand(asks)
        for node in (
            () if self.cache.is_placed(asks.uid) else self.cache.rank(asks, demand, NODES).best()
        ):
            self.cache.hold(asks, self.cache.offer(asks, demand, node), 0)

    @precondition(lambda self: self.in_flight)
    @rule(pick=picks, fate=st.sampled_from(["answered", "answered", "answer lost", "request lost"]))
    def land(self, pick, fate):
        booking, grant, sent_before = self.in_flight.pop(pick % len(self.in_flight))
        manifest = self.stored.get(booking.pod.uid)
        if manifest and "nodeName" not in manifest["spec"]:
            if fate != "request lost":
                annotations = manifest["metadata"]["annotations"] | {GRANT: grant}
                bound = {
                    "metadata": manifest["metadata"] | {"annotations": annotations},
                    "spec": manifest["spec"] | {"nodeName": booking.offer.node},
                }
                self.store(booking.pod.uid, bound)
        elif fate == "answered" and not sent_before:
            self.cache.cancel(booking)

    @precondition(lambda self: self.stored)
    @rule(pick=picks)
    def depart(self, pick):
        self.store(list(self.stored)[pick % len(self.stored)], None)

    @precondition(lambda self: self.unseen)
    @rule(count=st.integers(1, 5))
    def watch(self, count):
        for old, new in self.unseen[:count]:
            self.cache.on_pod(old, new)
        del self.unseen[:count]

    @rule()
    def settle(self):
        for uid in list(self.cache.reservations):
            self.cache.release(uid)
        sending = {booking.pod.uid for booking, _, _ in self.in_flight}
        for uid, booking in list(self.cache.reservations.items()):
            if uid not in sending and "nodeName" not in self.stored.get(uid, {}).get("spec", ()):
                self.cache.cancel(booking)

    @rule()
    def restart(self):
        self.cache, self.unseen, self.in_flight = self.rebuilt(), [], []

    def rebuilt(self):
        cache = cache_of(*self.nodes.values())
        cache.on_quota(None, msgspec.convert(quota({f"requests.{GPU}": "12"}), ResourceQuota))
        for manifest in self.stored.values():
            cache.on_pod(None, typed(manifest))
        return cache

    @invariant()
    def no_card_is_overbooked(self):
        for name, node in self.nodes.items():
            granted = [
                (manifest, msgspec.json.decode(manifest["metadata"]["annotations"][GRANT]))
                for manifest in self.stored.values()
                if manifest["spec"].get("nodeName") == name
            ]
            assert not strategies.overbooked(node, granted)

    def teardown(self):
        """Once all is quiet, nothing is left booked that the API doesn't show."""
        if hasattr(self, "cache"):
            self.in_flight = []
            self.watch(len(self.unseen))
            self.settle()
            fresh = self.rebuilt()
            assert [self.cache.ledger(n) for n in NODES] == [fresh.ledger(n) for n in NODES]
            assert self.cache.priorities == fresh.priorities
            ours, theirs = (cache.allowed(typed(pod("p"))) for cache in (self.cache, fresh))
            assert ours == theirs


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=150, stateful_step_count=60)


def test_room_is_kept_for_a_pod_that_the_agent_has_yet_to_place():
    cache = cache_of(gpu_node(10000))
    mirror = {"kubernetes.io/config.mirror": "abc"}
    static = pod("static", share(8000), annotations=mirror, nodeName="node1")
    cache.on_pod(None, typed(with_uid(static, "1")))
    asks = typed(with_uid(pod("ours", share(8000)), "2"))
    assert "2000 MiB" in str(cache.reserve(asks, read_demand(asks), "node1", 0))


def test_a_binding_that_is_sent_again_has_the_same_cards_and_no_other_node():
    cache = cache_of(gpu_node(10000, 10000), gpu_node(10000, name="other"))
    asks = typed(with_uid(pod("unsure", share(8000)), "1"))
    first = cache.reserve(asks, read_demand(asks), "node1", 0)
    assert cache.reserve(asks, read_demand(asks), "node1", 1) == first
    assert str(cache.reserve(asks, read_demand(asks), "other", 2)) == "the pod is booked on node1"


@pytest.mark.parametrize("change", [None, "closed", "pinned", "quota"])
def test_held_cards_are_booked_only_if_they_are_still_good(change):
    cache = cache_of(gpu_node(10000))
    asks = typed(with_uid(pod("ours", share(8000)), "1"))
    cache.hold(asks, offer := cache.offer(asks, read_demand(asks), "node1"), 0)
    if change == "closed":
        cache.on_agent("node1", alive=False)
    elif change == "pinned":
        annotations = {GRANT: grant_text(main=[(0, 3000, 0)])}
        other = pod("pinned", share(3000), annotations=annotations, nodeName="node1")
        cache.on_pod(None, typed(with_uid(other, "2")))
    elif change == "quota":
        hard = {"limits.gpuallot.io/memory": "7000Mi"}
        cache.on_quota(None, msgspec.convert(quota(hard), ResourceQuota))
    outcome = cache.reserve(asks, read_demand(asks), "node1", 0)
    assert isinstance(outcome, Refusal) if change else outcome is offer.placement


def line_up(cache, *manifests, reason="Unschedulable"):
    waiting = Waiting(cache)
    status = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]}
    for manifest in manifests:
        manifest["spec"]["schedulerName"] = "gpuallot"
        name = manifest["metadata"]["name"]
        waiting.on_pod(None, typed(with_uid(manifest | {"status": status}, name)))
    return waiting


def woken(cache, waiting):
    this_round = Round(cache, waiting)
    return [waiter.pod.name for waiter in waiting.line() if this_round.wakes(waiter)]


def test_waiting_pods_are_woken_by_priority_and_only_as_many_as_fit():
    cache = cache_of(gpu_node(10000))
    sizes = (("low", 6000, 0), ("high", 6000, 9), ("huge", 60000, 99))
    waiting = line_up(cache, *(pod(name, share(mib), priority=rank) for name, mib, rank in sizes))
    # "high" doesn't take the room, as when it lacks CPU, so the next round is "low"'s.
    assert [woken(cache, waiting) for _ in range(3)] == [["high"], ["low"], []]


def test_no_more_pods_are_woken_than_their_quota_has_room_for():
    cache = cache_of(gpu_node(*[10000] * 8))
    limited = msgspec.convert(quota({"limits.gpuallot.io/memory": "2500Mi"}), ResourceQuota)
    cache.on_quota(None, limited)
    assert woken(cache, line_up(cache, *(pod(f"p{n}", share(1000)) for n in range(9)))) == [
        "p0",
        "p1",
    ]


def test_pods_that_the_stock_scheduler_holds_back_take_no_place_in_line():
    cache = cache_of(gpu_node(10000), gpu_node(1, name="small"))
    assert woken(cache, line_up(cache, pod("gated", share(6000)), reason="SchedulingGated")) == []
    waiting = line_up(cache, pod("selective", share(6000)), pod("any", share(6000)))
    waiting.tried("selective", ["small"])
    waiting.tried("any", ["small", "node1"])
    cache.on_agent("node1", alive=False)
    cache.on_agent("node1", alive=True)
    assert woken(cache, waiting) == ["any"]


def host(name, cpu=8, taints=(), **labels):
    raw = {"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}}
    return msgspec.convert(raw | {"status": {"allocatable": {"cpu": cpu}}}, Node)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (host("node1", pool="a"), ["urgent"]),
        (host("node1", pool="b"), []),
        (host("node1", cpu=1, pool="a"), []),
        (host("node1", taints=[{"key": "t", "effect": "NoSchedule"}], pool="a"), []),
    ],
)
def test_a_node_that_changes_wakes_only_the_pods_that_it_would_take(after, expected):
    cache = cache_of(gpu_node(10000), gpu_node(1, name="small"))
    asks, where = share(6000) | {"cpu": 2}, {"nodeSelector": {"pool": "a"}}
    waiting = line_up(cache, pod("low", asks, **where), pod("urgent", asks, priority=1, **where))
    before = host("node1", cpu=0, pool="a")
    cache.on_node(None, before)
    waiting.on_node(None, before)
    for name in ("low", "urgent"):
        waiting.tried(name, ["small"])
    assert woken(cache, waiting) == []
    cache.on_node(before, after)
    waiting.on_node(before, after)
    this_round = Round(cache, waiting)
    assert [w.pod.name for w in waiting.line() if this_round.wakes(w)] == expected
    assert this_round.to_requeue == ((waiting.get("urgent").pod, "node1") if expected else None)
    assert [woken(cache, waiting) for _ in range(2)] == [["low"] if expected else [], []]


def test_cards_that_come_free_have_no_other_pod_retried():
    cache = cache_of(gpu_node(10000))
    waiting = line_up(cache, pod("p", share(6000)))
    cache.on_node(None, host("node1"))
    waiting.on_node(None, host("node1"))
    waiting.tried("p", ["node1"])
    cache.on_agent("node1", alive=False)
    cache.on_agent("node1", alive=True)
    this_round = Round(cache, waiting)
    assert this_round.wakes(waiting.get("p"))
    assert this_round.to_requeue is None


def test_quota_use_follows_arrivals_and_departures():
    cache = cache_of(gpu_node(10000))
    hard = {"limits.gpuallot.io/memory": "1000Mi", "limits.gpuallot.io/compute": "1e999"}
    cache.on_quota(None, msgspec.convert(quota(hard), ResourceQuota))
    first, second = (typed(with_uid(pod(name, share(600, 5)), name)) for name in "ab")
    assert isinstance(cache.reserve(first, read_demand(first), "node1", 0), Placement)
    assert "600 MiB used" in str(cache.reserve(second, read_demand(second), "node1", 0))
    assert cache.offer_without(second, read_demand(second), "node1", {"a"})
    cache.on_pod(first, None)
    assert isinstance(cache.reserve(second, read_demand(second), "node1", 0), Placement)


def test_figures_beyond_64_bits_in_a_quota_or_a_grant_stop_nothing():
    cache = cache_of(gpu_node(10000))
    cache.on_quota(
        None, msgspec.convert(quota({"limits.nvidia.com/gpumem": "100E"}), ResourceQuota)
    )
    vast = {GRANT: grant_text(main=[(0, 10**20, 0)])}
    resident = pod("r", share(1) | {"memory": 10**23}, annotations=vast, nodeName="node1")
    cache.on_pod(None, typed(with_uid(resident, "r")))
    waiting = line_up(cache, pod("p", share(1000)))
    asyncio.run((reasons := Reasons(cache, waiting)).refresh())
    assert reasons.of(waiting.get("p")) == "memory"


def test_a_pod_is_woken_when_its_namespaces_last_quota_goes():
    cache = cache_of(gpu_node(10000))
    limited = msgspec.convert(quota({"limits.gpuallot.io/memory": "1Mi"}), ResourceQuota)
    cache.on_quota(None, limited)
    waiting = line_up(cache, pod("p", share(1000)))
    assert woken(cache, waiting) == []
    cache.on_quota(limited, None)
    assert woken(cache, waiting) == ["p"]


def test_pods_that_wait_for_the_same_nodes_share_one_list():
    waiting = line_up(cache_of(), *(pod(name, share(1)) for name in "pqr"))
    for name, nodes in zip("pqr", ("ab", "ba", "ac"), strict=True):
        waiting.tried(name, nodes)
    assert waiting.get("p").nodes is waiting.get("q").nodes
    assert waiting.get("r").nodes == {"a", "c"}


@pytest.mark.parametrize(
    ("selector", "selects"),
    [
        ({}, True),
        ({"matchLabels": {"app": "a", "tier": "t"}}, True),
        ({"matchLabels": {"app": "a", "tier": "other"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["a"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["b", "a"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["b"]}]}, True),
    ],
)
def test_a_pod_that_others_draw_is_offered_every_node_until_the_last_of_them_goes(
    selector, selects
):
    terms = {"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": selector}]}
    drawing = typed(pod("d", affinity={"podAffinity": terms}))
    asks = typed(pod("p") | {"metadata": {"labels": {"app": "a", "tier": "t"}}})
    preferences, answers = Preferences(), []
    for old, new in ((None, drawing), (None, drawing), (drawing, None), (drawing, None)):
        preferences.on_pod(old, new)
        answers.append(preferences.sway(asks))
    assert answers == [selects, selects, selects, False]


def test_a_pod_that_loses_its_grant_and_has_no_demand_leaves_the_cache():
    control, granted = (
        Control(Config(), Client(Login("http://unused"))),
        {GRANT: grant_text(main=[(0, 100, 0)])},
    )
    before, after = (
        typed(with_uid(pod("p", annotations=each, nodeName="node1"), "1")) for each in (granted, {})
    )
    for old, new in ((None, before), (before, after), (after, None)):
        control._on_pod(old, new)
    assert control._cache.tenants() == []


@pytest.mark.parametrize("nodes", [1, 40])
def test_room_that_comes_free_during_a_round_wakes_a_pod_that_the_round_passed_over(nodes):
    cache = cache_of(*(gpu_node(10000, name=f"n{n}") for n in range(nodes)))
    for n in range(nodes):
        granted = {GRANT: grant_text(main=[(0, 9000, 0)])}
        cache.on_pod(
            None, typed(with_uid(pod("r", annotations=granted, nodeName=f"n{n}"), f"r{n}"))
        )
    too_large = (pod(f"large{n}", share(20000), priority=1) for n in range(20))
    waiting = line_up(cache, *too_large, pod("last", share(6000)))
    this_round = Round(cache, waiting)
    *first, last = waiting.line()
    assert not any(map(this_round.wakes, first))
    cache.remove("r0")
    assert this_round.wakes(last) or woken(cache, waiting) == ["last"]
