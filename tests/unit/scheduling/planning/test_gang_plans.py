"""Where a gang's members go, what a gang that waits is told, and which nodes are kept for it."""

import sys
from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from builders import GPU, quota, share
from gpuallot.dialects.claims import with_claims
from gpuallot.model.claims import DeviceClaim, ResourceClaim
from gpuallot.model.gang import Role
from gpuallot.model.quota import ResourceQuota
from gpuallot.placement.refusal import Cause
from planning import Cluster, cards, member

BLOCK, SUBBLOCK = (f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock"))
CLIQUE, HOSTNAME = "nvidia.com/gpu.clique", "kubernetes.io/hostname"


def racks(label, **sizes):
    """Nodes of 8 cards, called after their domain."""
    cluster = Cluster()
    for value, count in sizes.items():
        for number in range(count):
            cluster.node(f"{value}{number}", 8, {label: value})
    return cluster


def domains(nodes):
    return Counter(node[0] for node in nodes)


def in_role(role, count, limits, **more):
    labels = {"gpuallot.io/gang": "job", "training.kubeflow.org/replica-type": role}
    return [member(f"{role}{number}", limits, labels=labels, **more) for number in range(count)]


def term(kind, app, key):
    selector = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [selector]}}


@pytest.mark.parametrize(
    "label",
    [
        BLOCK,
        CLIQUE,
        "topology.k8s.aws/network-node-layer-3",
        "fabric.topograph.run/tier-0",
        "kubernetes.azure.com/agentpool",
    ],
)
def test_a_gang_takes_the_tightest_known_domain_unasked(label):
    cluster = racks(label, a=8, b=2, c=4, d=5)
    plan = cluster.plan(cluster.gang(*[cards(8)] * 3))
    assert (domains(plan.nodes), plan.domain) == ({"c": 3}, f"in {label}=c")


def test_with_no_domain_that_fits_it_takes_the_fewest_and_the_tightest_for_the_rest():
    cluster = racks("rack", a=1, b=2, c=4, d=5, e=1)
    job = cluster.gang(*[cards(8)] * 7, preferred_domain="rack")
    assert domains(cluster.nodes(job)) == {"d": 5, "b": 2}
    assert cluster.plan(job).domain == "in 2 domains of rack"


def test_members_that_differ_take_the_fewest_domains_together():
    cluster = racks("rack", a=1, b=2, c=4, d=5)
    job = cluster.gang(cards(8) | {"cpu": 1}, *[cards(8)] * 6, preferred_domain="rack")
    assert [node[0] for node in cluster.nodes(job)] == list("dddddbb")


def test_members_whose_claims_differ_only_in_name_are_alike_and_keep_their_names():
    cluster = Cluster().node("a", 4)
    job = cluster.gang(cards(1), cards(1))
    asks = {
        "devices": {"requests": [{"name": "r", "exactly": {"deviceClassName": "gpu.nvidia.com"}}]}
    }

    def claiming(info):
        claim = msgspec.convert({"metadata": {"name": info.pod.name}, "spec": asks}, ResourceClaim)
        return msgspec.structs.replace(info, demand=with_claims(info.demand, [claim]))

    plan = cluster.plan(replace(job, waiting=tuple(map(claiming, job.waiting))))
    grants = [each.offer.placement.grant.containers for each in plan.members]
    assert [list(each) for each in grants] == [["main", "m0/r"], ["main", "m1/r"]]
    assert len({part.uuid for each in grants for parts in each.values() for part in parts}) == 4


def test_nodes_that_only_links_rule_out_give_that_cause():
    cluster = Cluster().node("a", 4)
    linked = member("m", cards(2), annotations={"gpuallot.io/require-links": "nvlink"})
    assert cluster.plan(cluster.gang(linked)).cause is Cause.APART


def test_the_fewest_preferred_domains_outweigh_one_wider_domain():
    cluster = Cluster()
    for name, block in {"a0": "x", "b0": "x", "c0": "x", "d0": "y", "d1": "y", "e0": "z"}.items():
        cluster.node(name, 8, {BLOCK: block, SUBBLOCK: name[0]})
    assert (
        len(domains(cluster.nodes(cluster.gang(*[cards(8)] * 3, preferred_domain=SUBBLOCK)))) == 2
    )
    assert cluster.nodes(cluster.gang(*[cards(8)] * 3)) == ["a0", "b0", "c0"]


def test_a_domain_is_its_whole_path():
    cluster = (
        Cluster()
        .node("a", 8, {BLOCK: "x", SUBBLOCK: "1"})
        .node("b", 8, {BLOCK: "y", SUBBLOCK: "1"})
    )
    assert str(cluster.plan(cluster.gang(cards(8), cards(8), required_domain=SUBBLOCK))) == (
        "it needs room for 2 members with 8 whole cards each, and there is room for 1 in the best "
        f"domain, {SUBBLOCK}=x/1: 1 missing"
    )


def test_a_label_that_no_node_has_stops_only_a_gang_that_requires_it():
    cluster = racks("rack", a=2)
    lack = cluster.plan(cluster.gang(cards(1), required_domain="rak"))
    assert str(lack).startswith('no node has the label "rak"')
    assert "rak" in cluster.plan(cluster.gang(cards(1), preferred_domain="rak")).domain


def test_neighbouring_ranks_have_neighbouring_nodes():
    cluster = Cluster()
    for number in range(12):
        cluster.node(f"n{number}", 8, {BLOCK: "x", SUBBLOCK: f"s{number % 3}"})
    master = member("master", cards(4) | {"cpu": 1})
    nodes = cluster.nodes(cluster.gang(master, *[cards(4)] * 23))
    assert nodes[::2] == nodes[1::2]
    assert [int(node[1:]) for node in nodes[::2]] == [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]


@pytest.mark.parametrize("asks", ["required_domain", "preferred_domain"])
def test_a_replacement_goes_to_its_gangs_domain_and_waits_for_a_required_one(asks):
    cluster = racks("rack", a=1, b=3)
    job = cluster.gang(cards(8), bound=[cluster.run("b0", cards(8))], **{asks: "rack"})
    assert cluster.nodes(job) == ["b1"]
    elsewhere = cluster.plan(job, avoid=["b1", "b2"])
    if asks == "required_domain":
        assert "in its members' domain of rack" in str(elsewhere)
    else:
        assert elsewhere.nodes == {"a0"}


def test_roles_get_a_domain_each_and_the_launcher_keeps_off_the_cards():
    cluster = racks("rack", a=2, b=3, c=1).node("plain", 0, cpu=2)
    members = (
        *in_role("launcher", 1, {"cpu": 1}),
        *in_role("x", 2, cards(8)),
        *in_role("y", 2, cards(8)),
    )
    roles = Role("x", 2, required_domain="rack"), Role("y", 2, required_domain="rack")
    assert cluster.nodes(cluster.gang(*members, roles=roles)) == ["plain", "a0", "a1", "b0", "b1"]


def test_a_ray_cluster_starts_with_each_roles_minimum_or_not_at_all():
    cluster = Cluster().node("a", 4, cpu=4)
    roles = Role("head", 1), Role("worker", 2)
    workers = in_role("worker", 6, cards(1))
    plan = cluster.plan(
        cluster.gang(*in_role("head", 1, {"cpu": 4}), *workers, minimum=3, roles=roles)
    )
    assert [info.pod.name for info in plan.left] == ["worker4", "worker5"]
    lack = cluster.plan(
        cluster.gang(*in_role("head", 1, {"cpu": 5}), *workers, minimum=3, roles=roles)
    )
    assert (lack.cause, lack.room) == (Cause.HOST, 0)


def test_many_members_that_differ_fill_the_cluster_exactly():
    cluster = Cluster()
    for number in range(40):
        cluster.node(f"n{number}", 8, {"pool": "x" if number < 10 else "y"})
    picky = [member(f"p{n}", cards(1), nodeSelector={"pool": "x"}) for n in range(80)]
    assert len(cluster.nodes(cluster.gang(*[cards(3)] * 30, *picky, *[cards(5)] * 30))) == 140
    lack = cluster.plan(cluster.gang(*[cards(3)] * 30, *picky, *[cards(5)] * 30, cards(1)))
    assert str(lack) == "its members need 321 whole cards together, and 320 are free"


def test_members_of_mig_instances_are_planned_beside_whole_cards():
    instance = {
        "memoryMiB": 5000,
        "mig": {"parent": "GPU-p", "profile": "1g.5gb", "byProfile": True},
    }
    cluster = Cluster().node("mig", [instance] * 3).node("whole", 1)
    members = [{"nvidia.com/mig-1g.5gb": 1}] * 3
    assert cluster.nodes(cluster.gang(cards(1), *members)) == ["whole", "mig", "mig", "mig"]
    assert cluster.plan(cluster.gang(*members, members[0])).room == 3


def test_a_shortfall_counts_the_nodes_by_cause():
    cluster = Cluster().node("free").node("kept").node("small", 2).node("slow", cpu=1).node("busy")
    cluster.node("tainted", taints=[{"key": "x", "effect": "NoSchedule"}]).run("busy", cards(1))
    lack = cluster.plan(cluster.gang(*[cards(8) | {"cpu": 2}] * 3), avoid={"kept"})
    assert str(lack) == (
        "it needs room for 3 members with 8 whole cards each, and there is room for 1: 2 missing "
        "(1 node: cards in use; 1 node: too few cards; 1 node: too little CPU or RAM; "
        "1 node: not selected or not tolerated; 1 node: kept for other work)"
    )


def test_pod_slots_and_other_drivers_resources_count():
    cluster = Cluster().node("a", pods=2, **{"rdma/hca": 9}).node("b", **{"rdma/hca": 1}).node("c")
    asks = share(100) | {"rdma/hca": 1}
    assert Counter(cluster.nodes(cluster.gang(*[asks] * 3))) == {"a": 2, "b": 1}
    assert cluster.plan(cluster.gang(*[asks] * 4)).room == 3


def test_required_pod_affinities_hold_among_members_and_against_residents():
    cluster = racks("rack", a=2, b=4)

    def workers(count, affinity):
        return [
            member(f"w{n}", cards(1), labels={"app": "w"}, affinity=affinity) for n in range(count)
        ]

    cluster.run("b0", cards(1), labels={"app": "w"})
    apart, near = term("podAntiAffinity", "w", HOSTNAME), term("podAffinity", "w", "rack")
    assert cluster.nodes(cluster.gang(*workers(3, apart | near))) == ["b1", "b2", "b3"]
    assert "anti-affinity" in str(cluster.plan(cluster.gang(*workers(4, apart | near))))
    by_rack = term("podAntiAffinity", "w", "rack")
    assert len(domains(cluster.nodes(cluster.gang(*workers(2, by_rack)), avoid={"b0"}))) == 2
    launcher = member("l", {}, affinity=term("podAffinity", "w", HOSTNAME))
    cluster.node("plain", 0)
    assert len(set(cluster.nodes(cluster.gang(launcher, *workers(2, {}))))) == 1


def test_a_quota_refuses_the_whole_gang_with_its_numbers():
    cluster = racks("rack", a=2)
    cluster.cache.on_quota(None, msgspec.convert(quota({f"limits.{GPU}": 3}), ResourceQuota))
    cluster.run("a0", cards(1))
    three, four = cluster.gang(*[cards(1)] * 3), cluster.gang(*[cards(1)] * 4)
    assert (
        str(cluster.plan(three))
        == f'it needs 3 of limits.{GPU}, and quota "gpus" allows 3 with 1 used'
    )
    assert cluster.planner.never_fits(three) is None
    assert cluster.planner.never_fits(four).cause is Cause.QUOTA
    assert len(cluster.nodes(replace(four, needed=1))) == 2


def test_room_that_is_held_for_a_member_is_its_own():
    cluster = Cluster().node("a", 2)
    job = cluster.gang(cards(1), cards(1))
    for info, offer in cluster.plan(job).members:
        cluster.cache.hold(info.pod, offer, until=1)
    assert cluster.nodes(job) == ["a", "a"]


def test_a_node_that_serves_a_compute_domain_from_before_our_start_gets_no_other():
    cluster = Cluster()
    for name in "ab":
        cluster.node(name, 4, {CLIQUE: "c", "resource.nvidia.com/computeDomain": "theirs"})
    claims = [{"name": "c", "resourceClaimTemplateName": "imex"}]
    cluster.run("a", cards(1), resourceClaims=[{"name": "c", "resourceClaimTemplateName": "old"}])
    request = {"exactly": {"deviceClassName": "compute-domain-default-channel.nvidia.com"}}
    cluster.planner.channels.note(
        "default", "imex", msgspec.convert({"requests": [request]}, DeviceClaim)
    )
    assert cluster.nodes(cluster.gang(member("m", cards(1), resourceClaims=claims))) == ["b"]


def kept(cluster, job):
    def stays(pod):
        return pod.name == "service"

    return cluster.planner.nodes_to_keep(cluster.cache, job, stays=stays)


def test_the_nodes_nearest_to_free_are_kept_unless_they_wont_empty():
    cluster = racks("rack", a=3, b=2)
    for node, count in {"a0": 1, "a1": 2, "a2": 7, "b0": 3, "b1": 4}.items():
        cluster.run(node, cards(count), "service" if node == "a0" else None)
    assert kept(cluster, cluster.gang(cards(8), cards(8))) == ("a1", "b0")
    assert kept(cluster, cluster.gang(cards(8), cards(8), required_domain="rack")) == ("b0", "b1")
    assert kept(cluster, cluster.gang(*[cards(8)] * 5)) == ()
    cluster.cache.on_agent("a1", alive=False)
    assert kept(cluster, cluster.gang(cards(8))) == ("b0",)


def test_nothing_is_kept_for_what_can_never_fit_until_the_cluster_grows():
    cluster = Cluster().node("a", cpu=8)
    job = cluster.gang(cards(8) | {"cpu": 8})
    cluster.run("a", cards(1))
    assert kept(cluster, job) == ("a",)
    daemon = member(
        "daemon", {"cpu": 1}, nodeName="a", annotations={"kubernetes.io/config.mirror": "x"}
    )
    cluster.cache.on_pod(None, daemon)
    assert (kept(cluster, job), cluster.planner.never_fits(job).cause) == ((), Cause.HOST)
    cluster.node("b", cpu=8)
    assert (kept(cluster, job), cluster.planner.never_fits(job)) == (("b",), None)


def test_a_job_that_nobody_holds_is_let_go_with_its_pods():
    cluster = Cluster()
    cluster.node("a")
    job = cluster.gang({GPU: 1}, {GPU: 1})
    member = job.waiting[0]
    alone = sys.getrefcount(job.waiting), sys.getrefcount(member)
    changed = replace(job, priority=1)
    cluster.plan(changed)
    assert cluster.planner.shape(changed) is cluster.planner.shape(changed)
    del changed
    assert (sys.getrefcount(job.waiting), sys.getrefcount(member)) == alone
