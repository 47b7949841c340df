"""Queues: their tree, who is in which, exact use, and limits."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from builders import GPU, GRANT, grant_text, share, typed_node, uuid
from gpuallot.dialects.gangs import member_of
from gpuallot.model.cards import Card, GPUNodeSpec
from gpuallot.model.claims import CARD_DRIVER, ResourceClaim, device_name
from gpuallot.model.demand import Policy
from gpuallot.model.ledger import Charge, Holding
from gpuallot.model.partitions import instance_id
from gpuallot.model.pod import Pod
from gpuallot.model.queue import HALF_LIFE_SECONDS, UNLISTED, Bound, decayed
from gpuallot.model.usage import CARD, NO_USAGE, Usage, usage_of
from gpuallot.placement.cards import Placement
from gpuallot.placement.refusal import Refusal
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.queues.standings import standings
from gpuallot.scheduling.queues.tree import QueueTree
from queueing import QUEUE, labelled_pod, typed_queue

H100 = {"model": "NVIDIA H100", "memoryMiB": 81559}
T4 = {"model": "Tesla T4", "memoryMiB": 15000}
NODES = {"big": [H100] * 4, "small": [T4] * 4, "mixed": [T4, H100]}


def cluster(*queues):
    cache = Cache(Policy.FIT)
    for name, cards in NODES.items():
        cache.on_gpu_node(None, typed_node(*cards, name=name))
        cache.on_agent(name, alive=True)
    cache.set_queues(queues)
    return cache


def pod_in(namespace, name, limits, labels=None, **keywords):
    manifest = labelled_pod(name, limits, labels or {}, namespace=namespace, **keywords)
    manifest["metadata"]["uid"] = name
    return msgspec.convert(manifest, Pod)


def reserve(cache, pod, node="small"):
    return cache.reserve(pod, cache.demand_of(pod), node, 0)


def fits(cache, pod, node="small"):
    return isinstance(reserve(cache, pod, node), Placement)


def test_a_tenth_and_a_fifth_fit_three_tenths_and_no_more():
    cache = cluster(typed_queue("a", limit=0.3))
    assert fits(cache, pod_in("a", "tenth", share(compute=10)), "big")
    assert fits(cache, pod_in("a", "fifth", share(3000)))
    assert cache.usage("a").total == 300_000
    assert str(reserve(cache, pod_in("a", "crumb", share(1)))) == (
        'the pod needs 0.000066 cards, and queue "a" has a limit of 0.3 cards with 0.3 cards used'
    )


def test_three_thirds_fit_one_card():
    cache = cluster(typed_queue("a", limit=1))
    assert all(fits(cache, pod_in("a", name, share(5000))) for name in "pqr")


@pytest.mark.parametrize("limits", [{GPU: 2}, share(compute=60, cards=2), share(100, 40, cards=3)])
def test_several_cards_dont_slip_past_a_limit(limits):
    cache, pod = cluster(typed_queue("a", limit=1.1)), pod_in("a", "p", limits)
    assert cache.exceeds_quota(pod, cache.demand_of(pod))
    assert "has a limit of 1.1 cards" in str(reserve(cache, pod))


def test_a_models_limit_sends_pods_to_other_models_and_a_parents_holds_its_children():
    limit = {"cards": 3, "models": {"h100": 1}}
    cache = cluster(
        typed_queue("top", limit=limit),
        typed_queue("a", parent="top"),
        typed_queue("b", parent="top"),
    )
    assert fits(cache, pod_in("a", "first", {GPU: 1}), "big")
    pod = pod_in("b", "second", {GPU: 2})
    assert cache.rank(pod, cache.demand_of(pod), list(NODES)).best(3) == ["small"]
    assert "limit of 1 card of h100" in str(reserve(cache, pod, "big"))
    assert fits(cache, pod)
    assert 'queue "top" has a limit of 3 cards' in str(reserve(cache, pod_in("a", "x", share(1))))
    version = cache.version
    cache.remove("first")
    assert cache.improved_since(version, "b") == list(NODES)
    assert cache.improved_since(version, "elsewhere") == ["big"]


def test_a_whole_job_is_refused_by_what_its_members_count_together():
    cache, pod = cluster(typed_queue("a", limit=2)), pod_in("a", "p", share(compute=50))
    assert fits(cache, pod_in("a", "other", {GPU: 1}))
    refused = [
        bool(cache.refuse_together([(pod, cache.demand_of(pod), count)], idle=idle))
        for count, idle in ((2, False), (3, False), (4, True), (5, True))
    ]
    assert refused == [False, True, False, True]


@pytest.mark.parametrize(
    ("profile", "part"), [("1g.10gb", CARD // 7), ("3g.40gb", CARD // 2), ("7g.80gb", CARD)]
)
def test_a_mig_instance_counts_as_its_part_of_the_gpu(profile, part):
    node = GPUNodeSpec(partitioned=(Card(uuid(0), "NVIDIA A100", 81920, on_demand=True),))
    holding = Holding({instance_id(uuid(0), profile, 0): Charge(1, 100, 1, whole=True)})
    assert usage_of(holding, node) == Usage(part, {"NVIDIA A100": part})


def test_a_quota_by_model_covers_only_so_much_of_each():
    held = Usage(5 * CARD, {"NVIDIA H100": 3 * CARD, "Tesla T4": 2 * CARD})
    assert Bound(8 * CARD, {"H100": 2 * CARD}).borrowed(held) == CARD
    assert Bound(None, {"H100": 4 * CARD}).borrowed(held) == 2 * CARD
    assert Bound(5 * CARD, {"H10": 0}).borrowed(held) == 0


def test_history_halves_in_its_half_life_however_often_it_is_summed():
    halfway = decayed(8, 0, HALF_LIFE_SECONDS / 2)
    assert decayed(halfway, 0, HALF_LIFE_SECONDS / 2) == pytest.approx(4)
    assert decayed(0, 2, 100 * HALF_LIFE_SECONDS) == 2


@pytest.mark.parametrize(
    ("namespace", "labels", "queue", "barred"),
    [
        ("a", {}, "a", None),
        ("shared", {QUEUE: "b"}, "b", None),
        ("shared", {}, "a", "several queues list the namespace"),
        ("a", {QUEUE: "b"}, "a", 'queue "b" doesn\'t list the namespace "a"'),
        ("a", {QUEUE: "typo"}, "a", 'there is no queue "typo"; its namespace may use "a"'),
        ("a", {"kueue.x-k8s.io/managed": "true"}, "a", None),
        ("shared", {"kai.scheduler/queue": "b"}, "b", None),
        ("a", {"kai.scheduler/queue": "default-queue"}, "a", None),
        ("a", {"kai.scheduler/queue": "b"}, "a", "doesn't list"),
        ("other", {}, UNLISTED, None),
        ("other", {QUEUE: "a"}, UNLISTED, "doesn't list"),
        ("other", {"kueue.x-k8s.io/podset": "main"}, None, None),
    ],
)
def test_which_queue_a_pod_is_in(namespace, labels, queue, barred):
    cache = cluster(*(typed_queue(name, namespaces=[name, "shared"]) for name in "ab"))
    pod = pod_in(namespace, "p", {GPU: 1}, labels)
    assert cache.queue_of(pod) == queue
    outcome = reserve(cache, pod)
    assert barred in str(outcome) if barred else isinstance(outcome, Placement)
    assert fits(cluster(), pod)


def test_kueues_labels_mean_nothing_without_kueue():
    cache = cluster(typed_queue("a"))
    assert fits(cache, pod_in("other", "p", {GPU: 1}, {"kueue.x-k8s.io/managed": "true"}))
    assert cache.usage(UNLISTED) == NO_USAGE
    cache.set_kueue(installed=False)
    assert cache.usage(UNLISTED).total == CARD


def test_a_claim_counts_against_its_pods_queue_whichever_is_seen_first():
    result = {"request": "r", "driver": CARD_DRIVER, "pool": "big", "device": device_name(uuid(0))}
    owner = {"kind": "Pod", "uid": "p"}
    metadata = {"name": "c", "namespace": "shared", "uid": "c", "ownerReferences": [owner]}
    status = {"allocation": {"devices": {"results": [result]}}}
    claim = msgspec.convert({"metadata": metadata, "status": status}, ResourceClaim)
    claims = [{"name": "gpu", "resourceClaimName": "c"}]
    pod = pod_in("shared", "p", {}, {QUEUE: "b"}, nodeName="big", resourceClaims=claims)
    for order in (1, -1):
        cache = cluster(*(typed_queue(name, namespaces=["shared"], limit=0.5) for name in "ab"))
        for tell, news in [(cache.on_pod, pod), (cache.on_claim, claim)][::order]:
            tell(None, news)
        assert (cache.usage("a").total, cache.usage("b").total) == (0, CARD)
        collision = cache.claimed.collision(claim, cache.ledger_beside(claim))
        assert 'queue "b" has a limit of 0.5 cards with 0 cards used' in str(collision)
        assert cache.without("c").usage("b") == NO_USAGE
        cache.on_claim(claim, None)
        assert cache.usage("b") == NO_USAGE


def test_a_grant_that_is_seen_before_its_node_is_counted_once_the_card_is_known():
    cache = cluster(typed_queue("a"))
    grant = {GRANT: grant_text(main=[(0, 7500, 0)])}
    cache.on_pod(None, pod_in("a", "p", share(7500), annotations=grant, nodeName="late"))
    cache.on_gpu_node(None, typed_node(T4, name="late"))
    assert cache.usage("a") == Usage(CARD // 2, {"Tesla T4": CARD // 2})


def test_bad_queues_are_reported_with_the_cause_and_still_hold():
    tree = QueueTree(
        [
            typed_queue("a", parent="b"),
            typed_queue("b", parent="a"),
            typed_queue("below", parent="a", minRunSeconds=5),
            typed_queue("orphan", parent="gone"),
            typed_queue("tight", 2, limit=1),
            typed_queue("top", 1, minRunSeconds=60),
            typed_queue("child", 1.5, parent="top"),
            typed_queue("picky", {"models": {"H100": 1}}),
        ]
    )
    found = {name: each.message for name, each in tree.problems(Usage(8 * CARD)).items()}
    assert found == {
        "a": "its parents form a cycle: a > b > a",
        "b": "its parents form a cycle: b > a > b",
        "orphan": 'its parent "gone" doesn\'t exist',
        "tight": "its limit (1 card) is under its quota (2 cards)",
        "child": 'the quotas of the queues under "top" add up to 1.5 cards, '
        "and its own quota is 1 card",
        "picky": "the quotas of the queues with no parent add up to 1 card of H100, "
        "and the cluster has 0 cards of H100",
    }
    assert tree["below"].path == ("below", "a")
    assert tree["child"].min_run_seconds == 60


def test_standings_count_the_pods_that_wait_for_us():
    cache = cluster(typed_queue("top", 1), typed_queue("a", 0.5, parent="top"))
    assert fits(cache, pod_in("a", "runs", {GPU: 1}))
    for pod in (
        pod_in("a", "waits", {GPU: 1}),
        pod_in("a", "barred", {GPU: 1}, {QUEUE: "top"}),
        pod_in("a", "gated", {GPU: 1}, schedulingGates=[{"name": "example.com/hold"}]),
    ):
        cache.on_pod(None, pod)
    rows = [(s.team.name, s.granted.total, s.borrowed, s.waiting) for s in standings(cache)]
    assert rows == [("top", CARD, 0, 1), ("a", CARD, CARD // 2, 1), (UNLISTED, 0, 0, 0)]


bounds = st.none() | st.fixed_dictionaries(
    {"cards": st.sampled_from([0.3, 1, 2.5, 9])},
    optional={"models": st.dictionaries(st.sampled_from(["H100", "T4"]), st.just(0.7))},
)
trees = st.tuples(bounds, bounds, bounds).map(
    lambda limits: [
        typed_queue("top", limit=limits[0]),
        typed_queue("a", limit=limits[1], parent="top"),
        typed_queue("b", limit=limits[2], parent="top"),
    ]
)
demands = st.sampled_from([{GPU: 1}, {GPU: 2}]) | st.builds(
    share, st.sampled_from([1500, 5000, 9000]), st.sampled_from([None, 10, 35]), st.integers(1, 2)
)
uids = st.sampled_from("pqrstuv")
arrivals = st.builds(pod_in, st.sampled_from(["a", "b", "top", "other"]), uids, demands)


def summed(view, queue):
    """From the holdings alone."""
    total = NO_USAGE
    for node in NODES:
        for info in view.tenants_on(node):
            namespace = info.pod.namespace
            if queue in view.queues.path(UNLISTED if namespace == "other" else namespace):
                total += usage_of(info.holding, view.spec(node))
    return total


@settings(max_examples=50)
@given(trees, st.lists(arrivals | uids, min_size=5, max_size=20), st.data())
def test_no_limit_is_ever_passed_and_every_path_agrees(queues, steps, data):
    cache = cluster(*queues)
    for step in steps:
        if isinstance(step, str):
            cache.remove(step)
        elif not cache.holder(step.uid):
            demand = cache.demand_of(step)
            takers = [n for n in NODES if not isinstance(cache.offer(step, demand, n), Refusal)]
            ranking = cache.rank(step, demand, list(NODES))
            assert dict(zip(NODES, ranking.fits, strict=True)) == {n: n in takers for n in NODES}
            assert not (takers and cache.exceeds_quota(step, demand))
            node = data.draw(st.sampled_from(list(NODES)))
            assert fits(cache, step, node) == (node in takers)
        for name, team in cache.queues.teams.items():
            assert cache.usage(name) == summed(cache, name)
            assert team.limit.allows(cache.usage(name))
    nested = cache.without("p", "q").snapshot()
    nested.remove("r")
    for view in (nested, cache):
        assert all(view.usage(name) == summed(view, name) for name in cache.queues.teams)
    # Other Queues, then none, then these again.
    moved = [replace(queue, spec=replace(queue.spec, parent=None)) for queue in queues]
    for each in (moved, [], queues):
        cache.set_queues(each)
        assert all(cache.usage(name) == summed(cache, name) for name in cache.queues.teams)


def test_a_snapshot_of_a_snapshot_ranks_with_the_changes_of_both():
    cache, pod = cluster(), pod_in("a", "asker", {GPU: 4})
    for node in ("big", "small"):
        assert fits(cache, pod_in("a", node, {GPU: 1}), node)

    def takers(view):
        ranking = view.placer().rank(cache.demand_of(pod), cache.read(pod).host, list(NODES))
        return [node for node, fit in zip(NODES, ranking.fits, strict=True) if fit]

    below = cache.without("big")
    above = below.snapshot()
    assert takers(above) == ["big"]
    below.remove("small")
    assert takers(above) == ["big", "small"]
    above.add(cache.holder("big"))
    assert [takers(view) for view in (above, below, cache)] == [["small"], ["big", "small"], []]


def test_a_groups_object_names_the_queue_and_editing_it_moves_no_cards():
    cache = cluster(*(typed_queue(name, namespaces=["shared"]) for name in "ab"))
    pod = pod_in("shared", "p", {GPU: 1}, annotations={"scheduling.k8s.io/group-name": "train"})
    group = member_of(pod).group
    cache.set_group_queue(group, "b")
    assert fits(cache, pod)
    cache.set_group_queue(group, "a")
    assert (cache.usage("a").total, cache.usage("b").total) == (0, CARD)
