"""Gangs of pods with several containers, links or MIG instances, on nodes of every sort."""

import msgspec
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import strategies
from builders import GPU, container, pod, uuid
from gpuallot.model.pod import Pod
from gpuallot.scheduling.planning.trial import settled
from planning import Cluster

MOST = 12
ON_DEMAND = {"uuid": uuid(10), "model": "NVIDIA A100", "memoryMiB": 81920, "onDemand": True}
SLICED = {
    "decider": "kubelet",
    "sharing": [{"resource": GPU, "replicas": 3, "strategy": "time-slicing"}],
}

profiles = st.sampled_from(["1g.10gb", "2g.20gb", "3g.40gb"]).map(
    lambda p: {f"nvidia.com/mig-{p}": 1}
)
manifests = st.one_of(
    strategies.pods(),
    st.builds(pod, st.just("p"), strategies.limits),
    st.just(pod("p", {GPU: 2}, annotations={"gpuallot.io/require-links": "numa"})),
    st.lists(profiles, min_size=1, max_size=2).map(
        lambda each: pod("p", containers=[container(f"c{n}", asks) for n, asks in enumerate(each)])
    ),
)
oddities = st.sampled_from([{}, {}, {"partitioned": [ON_DEMAND]}, {"decider": "kubelet"}, SLICED])
nodes = st.lists(st.tuples(strategies.nodes(), oddities), min_size=1, max_size=2)


def cluster_of(listed):
    cluster = Cluster()
    for number, (node, oddity) in enumerate(listed):
        spec = dict(node["spec"])
        sizes = [card | {"numa": at % 2} for at, card in enumerate(spec.pop("cards"))]
        cluster.node(f"n{number}", sizes, spec=spec | oddity)
    return cluster


def copies(manifest, count, prefix="m", **spec):
    named = (
        manifest["metadata"] | {"name": f"{prefix}{n}", "uid": f"{prefix}{n}"} for n in range(count)
    )
    return [
        msgspec.convert({"metadata": each, "spec": manifest["spec"] | spec}, Pod) for each in named
    ]


def one_by_one(cluster, pods):
    """Those of the pods that find room as single pods, with their cards."""
    view, placed = cluster.cache.snapshot(), []
    for info in map(cluster.cache.read, pods):
        offers = (view.fit(info.pod, info.demand, node) for node in cluster.cache.nodes())
        if offer := next(filter(None, offers), None):
            placed.append(settled(info, offer.node, offer))
            view.add(placed[-1])
    return placed


@settings(max_examples=20)
@given(nodes, manifests)
def test_a_gang_fits_wherever_its_members_would_one_by_one(listed, manifest):
    cluster = cluster_of(listed)
    count = len(one_by_one(cluster, copies(manifest, MOST)))
    assume(count)
    plan = cluster.plan(cluster.gang(*copies(manifest, count)))
    assert len(plan.members) == count
    for number, (node, oddity) in enumerate(listed):
        offers = [each.offer for each in plan.members if each.info.node == f"n{number}"]
        grants = [(manifest, msgspec.to_builtins(offer.placement.grant)) for offer in offers]
        assert oddity is SLICED or not strategies.overbooked(node, grants)


@settings(max_examples=12)
@given(nodes, manifests, manifests)
def test_a_gang_that_an_empty_cluster_holds_finds_its_victims(listed, resident, manifest):
    cluster = cluster_of(listed)
    count = len(one_by_one(cluster, copies(manifest, 3)))
    assume(count)
    for info in one_by_one(cluster, copies(resident, MOST, "r")):
        spec = msgspec.structs.replace(info.pod.spec, node_name=info.node)
        cluster.cache.add(
            msgspec.structs.replace(info, pod=msgspec.structs.replace(info.pod, spec=spec))
        )
    job = cluster.gang(*copies(manifest, count))
    gone = [victim.job.key for victim in cluster.preempt(job).victims]
    assert cluster.planner.plan_job(cluster.cache.without(*gone), job).members
    for spared in gone:
        view = cluster.cache.without(*(uid for uid in gone if uid != spared))
        assert cluster.planner.plan_job(view, job).room < count
