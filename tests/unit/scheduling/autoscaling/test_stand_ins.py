"""What an autoscaler is asked for, and what it would then buy."""

from itertools import count
from math import ceil

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import GPU, GRANT, grant_text, pod, quota, share, typed_node
from gpuallot.control.autoscaling.manifests import by_name, stand_in_pod
from gpuallot.dialects import read_demand
from gpuallot.model.autoscaling import FREE_CARDS_LABEL, PoolConfig
from gpuallot.model.demand import Policy
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.model.queue import Queue
from gpuallot.model.quota import ResourceQuota
from gpuallot.placement.hosts import refuse_node
from gpuallot.scheduling.autoscaling.free_cards import FreeCardLabels
from gpuallot.scheduling.autoscaling.pools import Pools, Stalls, card_kind
from gpuallot.scheduling.autoscaling.stand_ins import MAX_STAND_INS, Shortage, waiting_jobs
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.waiting import Waiting

TYPE = "node.kubernetes.io/instance-type"
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}
CLAIM = [{"name": "gpuallot-ticket", "resourceClaimName": "gpuallot-ticket-1"}]


def pool(name="small", cards=2, mib=16000, **more):
    fields = {"labels": {TYPE: name}, "model": name, "cards": cards, "memoryMiB": mib}
    return msgspec.convert(fields | more, PoolConfig)


class Cluster:
    def __init__(self, *pools):
        self.cache = Cache(Policy.FIT)
        self.waiting, self.jobs = Waiting(self.cache), Jobs(self.cache)
        self.labels, self.pools = FreeCardLabels(self.cache), Pools(pools)
        self._numbers = count()

    def node(self, name, cards=2, mib=16000, kind="small", cpu=64, **spec):
        status = {"allocatable": {"cpu": cpu, "memory": "64Gi", GPU: cards}}
        metadata = {"name": name, "labels": {TYPE: kind, "kubernetes.io/hostname": name}}
        host = {"metadata": metadata, "spec": spec, "status": status}
        self.cache.on_node(None, msgspec.convert(host, Node))
        listed = [{"memoryMiB": mib, "model": kind}] * cards
        self.cache.on_gpu_node(None, typed_node(*listed, name=name))
        self.cache.on_agent(name, alive=True)

    def add(self, limits, times=1, *, labels=None, status=UNSCHEDULABLE, owner=None, **fields):
        for _ in range(times):
            name = f"p{next(self._numbers):05}"
            made = pod(name, limits, **{"schedulerName": "gpuallot"} | fields) | {"status": status}
            owners = [{"kind": owner}] if owner else []
            made["metadata"] |= {"uid": name, "labels": labels or {}, "ownerReferences": owners}
            new = msgspec.convert(made, Pod)
            self.cache.on_pod(None, new)
            for each in (self.waiting, self.jobs, self.labels):
                each.on_pod(None, new)

    def run(self, node, *cards, mib=9000, **fields):
        for card in cards:
            grant = {GRANT: grant_text(main=[(card, mib, 0)])}
            self.add(share(mib), nodeName=node, annotations=grant, status={}, **fields)

    def gang(self, limits, size, times=None, name="g", **annotations):
        self.add(
            limits,
            times or size,
            labels={"gpuallot.io/gang": name},
            annotations={"gpuallot.io/gang-size": str(size)} | annotations,
            schedulingGates=[{"name": "gpuallot.io/job"}],
            status={},
        )

    def limit(self, cards):
        spec = {"namespaces": ["default"], "quota": {"cards": 0}, "limit": {"cards": cards}}
        self.cache.set_queues([msgspec.convert({"metadata": {"name": "q"}, "spec": spec}, Queue)])

    def shortage(self, karpenter=False, stalled=None):
        self.pools.learn(self.cache, day=1)
        found = Shortage(self.cache, self.pools.best_first(stalled or {}), skips_claims=karpenter)
        for job in waiting_jobs(self.cache, self.waiting, self.jobs):
            if not found.is_full:
                list(found.add(job))
        return found

    def stand_ins(self, **options):
        return [need.stand_in for need in self.shortage(**options).needs()]

    def cards(self, **options):
        return [each.resources.get(GPU, 0) for each in self.stand_ins(**options)]


def test_shares_ask_for_the_cards_that_they_fill_with_their_cpu():
    cluster = Cluster(pool())
    cluster.add(share(4000) | {"cpu": 1}, 9)
    asked = [(each.resources, each.host.cpu_milli) for each in cluster.stand_ins()]
    assert asked == [({GPU: 1}, 4000), ({GPU: 1}, 4000), ({GPU: 1}, 1000)]


def test_cpu_can_be_what_fills_a_node():
    cluster = Cluster(pool(cards=1, cpu=4))
    cluster.add(share(100) | {"cpu": 2}, 6)
    assert cluster.cards() == [1, 1, 1]


def test_room_on_the_nodes_that_exist_is_used_first():
    cluster = Cluster()
    cluster.node("a")
    cluster.run("a", 0, 1)
    cluster.add(share(7000), 2)
    assert cluster.cards() == []
    cluster.add(share(7000), 2)
    assert cluster.cards() == [1]


def test_whole_cards_get_a_stand_in_only_where_the_autoscaler_sees_room_that_is_not_there():
    cluster = Cluster()
    cluster.node("a")
    cluster.run("a", 0, 1)
    cluster.add({GPU: 1}, 5)
    # It believes that two fit beside the shares, and buys for the other three by itself.
    assert cluster.cards() == [1, 1]


def test_a_pod_over_its_limit_takes_up_that_room_too():
    cluster = Cluster()
    cluster.node("a")
    cluster.run("a", 0, 1)
    cluster.limit(1.2)
    cluster.add({GPU: 2})
    cluster.add({GPU: 1}, 2, namespace="other")
    assert cluster.cards() == []


@pytest.mark.parametrize(
    ("limits", "fields", "karpenter", "wanted"),
    [
        ({GPU: 1}, {}, True, []),
        ({GPU: 1}, {"resourceClaims": CLAIM}, False, []),
        ({GPU: 1}, {"resourceClaims": CLAIM}, True, [1]),
        ({GPU: 2}, {"schedulingGates": [{"name": "gpuallot.io/room"}], "status": {}}, False, [2]),
        ({"tencent.com/vcuda-core": 200}, {}, False, [2]),
        (share(100), {"status": {}}, False, []),
        (share(100), {"priority": -11}, False, []),
        (share(100), {"owner": "DaemonSet"}, False, []),
        (share(100), {"schedulerName": "volcano"}, False, []),
        (share(100), {"annotations": {"nvidia.com/use-gpuuuid": "GPU-0"}}, False, []),
        (share(100), {"annotations": {"gpuallot.io/models": "H10O"}}, False, []),
        (share(17000), {}, False, []),
    ],
)
def test_which_single_pods_get_one(limits, fields, karpenter, wanted):
    cluster = Cluster(pool())
    cluster.add(limits, **fields)
    assert cluster.cards(karpenter=karpenter) == wanted


def test_a_gang_asks_once_it_is_complete_and_also_for_the_empty_nodes_that_it_counts_on():
    cluster = Cluster()
    cluster.node("empty")
    cluster.gang({GPU: 1}, 5, times=3)
    assert cluster.cards() == []
    cluster.gang({GPU: 1}, 5, times=1)
    cluster.gang({"cpu": 2}, 5, times=1)
    assert cluster.cards() == [2, 1, 1, 0]


def test_a_gang_that_needs_one_domain_keeps_its_stand_ins_together():
    cluster = Cluster(pool())
    cluster.gang({GPU: 2}, 2, **{"gpuallot.io/require-domain": "rack"})
    named = by_name(cluster.shortage().needs())
    first, second = (stand_in_pod(name, need, owner={}) for name, need in named.items())
    ((term,),) = first["spec"]["affinity"]["podAffinity"].values()
    assert term["topologyKey"] == "rack"
    assert term["labelSelector"]["matchLabels"].items() <= second["metadata"]["labels"].items()


def test_no_node_is_bought_for_work_over_its_queues_limit():
    cluster = Cluster(pool())
    cluster.limit(1.5)
    cluster.gang({GPU: 1}, 2)
    assert cluster.cards() == []
    cluster.add(share(8000), 7)
    cluster.add({GPU: 1})
    found = cluster.shortage()
    assert [len(need.pods) for need in found.needs()] == [2, 1]
    assert [each.name for each in found.over_limit] == ["p00009"]


def test_nor_for_work_over_its_resource_quota():
    cluster = Cluster(pool())
    hard = quota({"limits.gpuallot.io/memory": "20000Mi"})
    cluster.cache.on_quota(None, msgspec.convert(hard, ResourceQuota))
    cluster.add(share(9000), 5)
    assert cluster.cards() == [1, 1]


def test_with_no_pool_known_whole_cards_are_exact_and_shares_ask_for_one_card():
    cluster = Cluster()
    cluster.gang({GPU: 4}, 3)
    cluster.add(share(9000), 20)
    assert sorted(cluster.cards()) == [1, 4, 4, 4]


def test_a_pool_is_remembered_without_its_nodes_for_a_month():
    before, after = Cluster(), Cluster()
    before.node("a", taints=[{"key": "gpu", "effect": "NoSchedule"}])
    before.pools.learn(before.cache, day=1)
    after.pools.restore(before.pools.to_text())
    after.add(share(8000), 6, tolerations=[{"key": "gpu", "operator": "Exists"}])
    assert after.cards() == [1, 1, 1]
    after.pools.learn(after.cache, day=32)
    assert after.pools.best_first({}) == []


def test_the_smallest_cards_go_first_until_they_stall_and_other_pools_are_ruled_out():
    cluster = Cluster(pool("large", mib=80000), pool("small"))
    cluster.add(share(8000), 4)
    assert [each.avoids for each in cluster.stand_ins()] == [{TYPE: ("large",)}] * 2
    small, large = cluster.pools.best_first({})
    (need,) = cluster.shortage(stalled={card_kind(small.spec): 1}).needs()
    made = msgspec.convert(stand_in_pod("s", need, owner={}), Pod)
    assert refuse_node(made, small.node)
    assert not refuse_node(made, large.node)
    assert read_demand(made) is None


def test_cards_stall_after_a_quarter_of_an_hour_with_no_progress_and_for_an_hour():
    stalls = Stalls()
    stalls.note({"stuck": 3, "coming": 3}, now=0)
    stalls.note({"stuck": 4, "coming": 2}, now=600)
    stalls.note({"stuck": 4, "coming": 2}, now=1000)
    assert stalls.stalled_at == {"stuck": 1000}
    stalls.note({}, now=4600)
    assert not stalls.stalled_at


def test_replicas_that_shun_each_other_get_a_node_each():
    term = {"labelSelector": {"matchLabels": {"app": "a"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    cluster = Cluster()
    cluster.node("a")
    cluster.run("a", 0, labels={"app": "a"})
    cluster.add(share(100) | {"example.com/nic": 1}, 2, labels={"app": "a"}, affinity=affinity)
    first, second = cluster.stand_ins()
    assert first == second
    assert first.apart
    assert first.resources == {GPU: 1, "example.com/nic": 1}


def test_their_number_is_bounded_and_their_names_outlast_their_pods():
    cluster, later = Cluster(pool(cards=1)), Cluster(pool(cards=1))
    cluster.add(share(9000), MAX_STAND_INS + 5)
    later.add(share(9500), 3)
    named = by_name(cluster.shortage().needs())
    assert len(named) == MAX_STAND_INS
    assert by_name(later.shortage().needs()).keys() < named.keys()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(500, 16000), max_size=25), st.integers(1, 4))
def test_the_nodes_that_are_asked_for_suffice_and_one_fewer_would_not(sizes, cards):
    def cluster_of(nodes):
        cluster = Cluster(pool(cards=cards))
        for number in range(nodes):
            cluster.node(f"n{number}", cards)
        for mib in sizes:
            cluster.add(share(mib))
        return cluster

    nodes = ceil(sum(cluster_of(0).cards()) / cards)
    assert cluster_of(nodes).cards() == []
    if nodes:
        assert ceil(sum(cluster_of(nodes - 1).cards()) / cards) == 1


def test_a_pod_or_two_of_a_node_say_how_many_cards_are_free():
    def due(found):
        return sorted((each.spec.node_name, value) for each, value in found)

    cluster = Cluster()
    for name in ("shared", "whole", "daemon", "empty", "stale", "right"):
        cluster.node(name)
    cluster.run("shared", 0, 0, 0, mib=100)
    cluster.add({GPU: 1}, nodeName="whole", annotations={GRANT: grant_text(main=[(0, 16000, 100)])})
    cluster.run("daemon", 0, owner="DaemonSet")
    cluster.run("stale", 0, 1, labels={FREE_CARDS_LABEL: "1"})
    cluster.run("right", 0, labels={FREE_CARDS_LABEL: "1"})
    labels = cluster.labels
    assert due(labels.due_for_schedulers()) == [("shared", "1")] * 2 + [("stale", "0")] * 2
    assert due(labels.due_for_stand_ins()) == [("shared", "1"), ("whole", "as-counted")]
