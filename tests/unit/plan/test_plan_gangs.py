"""`plan` on gangs in each dialect and workload, on domains, and on Queues."""

from collections import Counter

import pytest
import yaml

from builders import GPU, GRANT, container, gpu_node, grant_text, pod, share

GANG, SIZE = "gpuallot.io/gang", "gpuallot.io/gang-size"
CLIQUE = "nvidia.com/gpu.clique"


def thing(version, kind, spec, name="w", **metadata):
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def template(cards=1, labels=None, annotations=None, name="main", **spec):
    containers = [container(name, {GPU: cards} if cards else {})]
    metadata = {"labels": labels, "annotations": annotations}
    return {"metadata": metadata, "spec": {"containers": containers, **spec}}


def pods(count, *, first=0, **fields):
    made = template(**fields)
    return [
        {"kind": "Pod", **made, "metadata": made["metadata"] | {"name": f"w-{number}"}}
        for number in range(first, first + count)
    ]


def job(count, name="w", annotations=None, **fields):
    made = template(
        labels={GANG: name}, annotations={SIZE: str(count)} | (annotations or {}), **fields
    )
    return thing("batch/v1", "Job", {"parallelism": count, "template": made}, name)


def node(name, cards, **labels):
    return gpu_node(*[10000] * cards, name=name), {
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
    }


def outcomes(planned):
    return Counter(each["outcome"] for each in planned.values())


RAY = {
    "headGroupSpec": {"template": template(0)},
    "workerGroupSpecs": [{"groupName": "g", "replicas": 4, "template": template()}],
}
RAY_ASKS = {"ray.io/gang-scheduling-enabled": "true"}
KAI = template(schedulerName="kai-scheduler")
JOBS = [{"name": "j", "replicas": 2, "template": {"spec": {"parallelism": 2, "template": KAI}}}]
TRAINER = {
    "name": "node",
    "template": {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        "spec": {"template": template(name="node")},
    },
}
# Each needs four cards.
SPELLINGS = {
    "ours": [job(4)],
    "coscheduling": [
        thing("scheduling.x-k8s.io/v1alpha1", "PodGroup", {"minMember": 4}),
        *pods(4, labels={"scheduling.x-k8s.io/pod-group": "w"}),
    ],
    "Volcano": [
        *pods(4, annotations={"scheduling.k8s.io/group-name": "w"}, schedulerName="volcano"),
        thing("scheduling.volcano.sh/v1beta1", "PodGroup", {"minMember": 4}),
    ],
    "Volcano Job": [
        thing(
            "batch.volcano.sh/v1alpha1",
            "Job",
            {
                "tasks": [
                    {"name": n, "replicas": 2 * c or 1, "template": template(c // 2)}
                    for n, c in (("a", 0), ("b", 2))
                ]
            },
        )
    ],
    "KAI": [
        thing("scheduling.run.ai/v2alpha2", "PodGroup", {"minMember": 4}),
        *pods(4, annotations={"pod-group-name": "w"}, schedulerName="kai-scheduler"),
    ],
    "KAI CronJob": [
        thing(
            "batch/v1",
            "CronJob",
            {
                "jobTemplate": {
                    "metadata": {"annotations": {"kai.scheduler/batch-min-member": "4"}},
                    "spec": {"parallelism": 4, "template": KAI},
                }
            },
        )
    ],
    "Kueue": pods(
        4,
        labels={"kueue.x-k8s.io/pod-group-name": "w"},
        annotations={"kueue.x-k8s.io/pod-group-total-count": "4"},
    ),
    "Kubernetes": [
        thing(
            "scheduling.k8s.io/v1alpha2",
            "PodGroup",
            {"schedulingPolicy": {"gang": {"minCount": 4}}},
        ),
        *pods(4, schedulingGroup={"podGroupName": "w"}),
    ],
    "JobSet": [thing("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": JOBS})],
    "LeaderWorkerSet": [
        thing(
            "leaderworkerset.x-k8s.io/v1",
            "LeaderWorkerSet",
            {"leaderWorkerTemplate": {"size": 4, "workerTemplate": KAI}},
        )
    ],
    "MPIJob": [
        thing(
            "kubeflow.org/v2beta1",
            "MPIJob",
            {
                "runPolicy": {"schedulingPolicy": {"minAvailable": 5}},
                "mpiReplicaSpecs": {
                    "Launcher": {"template": template(0)},
                    "Worker": {"replicas": 4, "template": template()},
                },
            },
        )
    ],
    "TrainJob": [
        thing(
            "trainer.kubeflow.org/v1alpha1",
            "ClusterTrainingRuntime",
            {
                "podGroupPolicy": {"coscheduling": {}},
                "template": {"spec": {"replicatedJobs": [TRAINER]}},
            },
        ),
        thing(
            "trainer.kubeflow.org/v1alpha1",
            "TrainJob",
            {"runtimeRef": {"name": "w"}, "trainer": {"numNodes": 4}},
        ),
    ],
    "RayCluster": [thing("ray.io/v1", "RayCluster", RAY, labels=RAY_ASKS)],
    "RayJob": [
        thing(
            "ray.io/v1",
            "RayJob",
            {"rayClusterSpec": RAY, "submissionMode": "HTTPMode"},
            labels=RAY_ASKS,
        )
    ],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_gang_is_placed_whole_or_leaves_its_room_to_others(plan, spelling):
    after = pod("after", {GPU: 3})
    short = plan(gpu_node(*[10000] * 3), *SPELLINGS[spelling], after)
    assert short.pop("after")["outcome"] == "placed"
    assert not any(each["grant"] for each in short.values())
    assert sum(str(each["reason"]).startswith('its gang "w') for each in short.values()) >= 4
    assert outcomes(plan(gpu_node(*[10000] * 4), *SPELLINGS[spelling])).keys() == {"placed"}


def test_a_workload_that_asks_for_no_gang_is_placed_pod_by_pod(plan):
    planned = plan(gpu_node(*[10000] * 3), thing("ray.io/v1", "RayCluster", RAY))
    assert outcomes(planned) == {"placed": 4, "waits": 1}


def test_each_group_of_a_leader_worker_set_is_a_gang(plan):
    spec = {"replicas": 2, "leaderWorkerTemplate": {"size": 2, "workerTemplate": KAI}}
    planned = plan(
        gpu_node(*[10000] * 3), thing("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec)
    )
    assert [name for name, each in planned.items() if each["node"]] == ["w-0", "w-0-1"]


def test_a_gang_that_waits_says_what_is_missing_and_whether_waiting_helps(plan):
    assert plan(gpu_node(*[10000] * 3), job(4))["w-0"]["reason"] == (
        'its gang "w" waits: it needs room for 4 members with 1 whole card each, and there is room '
        "for 3: 1 missing; it would not fit an empty cluster either"
    )
    busy = plan(gpu_node(*[10000] * 4), pod("first", share(100)), job(4))["w-0"]["reason"]
    assert busy.endswith("there is room for 3: 1 missing")


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        (pods(3, labels={GANG: "w"}, annotations={SIZE: "8"}), "3 of 8 members exist"),
        (pods(2, labels={"scheduling.x-k8s.io/pod-group": "w"}), "PodGroup w doesn't exist"),
        (pods(2, labels={GANG: "w"}, annotations={SIZE: "two"}), '"two" is not a number of pods'),
        (
            [job(2, annotations={"gpuallot.io/require-domain": "rack"})],
            'no node has the label "rack"',
        ),
    ],
)
def test_a_bad_group_gives_its_cause(plan, objects, cause):
    planned = plan(gpu_node(*[10000] * 8), *objects)
    assert all(cause in each["reason"] for each in planned.values())


def test_members_beyond_the_minimum_are_placed_as_far_as_they_fit(plan):
    planned = plan(gpu_node(*[10000] * 3), *pods(5, labels={GANG: "w"}, annotations={SIZE: "2"}))
    assert [each["outcome"] for each in planned.values()] == ["placed"] * 3 + ["waits"] * 2


def test_a_replacement_goes_alone_into_its_gangs_domain(plan):
    asks = {SIZE: "2", "gpuallot.io/require-domain": "rack"}
    granted = asks | {GRANT: grant_text(main=[(0, 10000, 100)])}
    running = pods(1, labels={GANG: "w"}, annotations=granted, nodeName="b1")
    nodes = *node("a1", 1, rack="a"), *node("b1", 1, rack="b"), *node("b2", 8, rack="b")
    planned = plan(*nodes, *running, *pods(1, first=1, labels={GANG: "w"}, annotations=asks))
    assert planned["w-1"]["node"] == "b2"


def test_selectors_hold_where_only_the_gpu_node_is_given(plan):
    nodes = gpu_node(10000, 10000, name="a"), gpu_node(*[10000] * 8, name="b")
    planned = plan(*nodes, job(2, nodeSelector={"kubernetes.io/hostname": "b"}))
    assert {each["node"] for each in planned.values()} == {"b"}


def claiming(name):
    return {"resourceClaims": [{"name": "c", "resourceClaimTemplateName": name}]}


def test_gangs_with_imex_channels_get_a_clique_each_and_share_no_node(plan):
    cliques = {"a1": "a", "a2": "a", "b1": "b"}
    nodes = [each for name in cliques for each in node(name, 4, **{CLIQUE: cliques[name]})]
    domains = [
        thing(
            "resource.nvidia.com/v1beta1",
            "ComputeDomain",
            {"channel": {"resourceClaimTemplate": {"name": n}}},
            n,
        )
        for n in "xyz"
    ]
    jobs = job(5, "x", **claiming("x")), job(2, "y", **claiming("y")), job(2, "z", **claiming("z"))
    planned = plan(*nodes, *domains, *jobs)
    assert {planned[f"x-{n}"]["node"] for n in range(5)} == {"a1", "a2"}
    assert planned["y-0"]["node"] == planned["y-1"]["node"] == "b1"
    assert "the node serves another ComputeDomain" in planned["z-0"]["reason"]


def test_a_gang_of_claims_follows_their_selectors_or_holds_nothing(plan):
    selector = {"cel": {"expression": 'device.attributes["gpu.nvidia.com"].productName == "H100"'}}
    request = {
        "name": "r",
        "exactly": {"deviceClassName": "gpu.nvidia.com", "selectors": [selector]},
    }
    wanted = thing(
        "resource.k8s.io/v1",
        "ResourceClaimTemplate",
        {"spec": {"devices": {"requests": [request]}}},
    )
    nodes = (
        gpu_node(10000, 10000, name="a"),
        gpu_node(*[{"memoryMiB": 9, "model": "H100"}] * 3, name="b"),
    )
    planned = plan(
        *nodes, wanted, job(4, "x", cards=0, **claiming("w")), job(3, cards=0, **claiming("w"))
    )
    assert [each["node"] for each in planned.values()] == [None] * 4 + ["b"] * 3


def queue(**spec):
    return thing(
        "gpuallot.io/v1alpha1", "Queue", {"namespaces": ["default"], "quota": {"cards": 1}} | spec
    )


def test_a_queues_limit_holds_for_gangs_and_for_exact_fractions(plan):
    shares = [pod(f"s{part}", share(compute=part)) for part in (10, 20, 1)]
    planned = plan(
        gpu_node(*[10000] * 8), queue(limit={"cards": 2.3}), job(3, "x"), job(2), *shares
    )
    assert [name for name, each in planned.items() if each["node"]] == ["w-0", "w-1", "s10", "s20"]
    assert 'queue "w"' in planned["x-0"]["reason"]
    assert 'queue "w"' in planned["s1"]["reason"]


def test_a_pod_inherits_its_jobs_queue(plan):
    spec = {"template": template()}
    named = thing("batch/v1", "Job", spec, labels={"gpuallot.io/queue": "other"})
    assert 'there is no queue "other"' in plan(gpu_node(10000), queue(), named)["w-0"]["reason"]


def test_a_bad_queue_is_reported_and_another_programs_is_passed_over(remarks, plan_file):
    foreign = thing("scheduling.volcano.sh/v1beta1", "Queue", {"weight": 1}, "theirs")
    said = remarks(gpu_node(10000), queue(parent="gone"), foreign)
    assert "Queue w: " in said
    assert "gone" in said
    assert "passed over objects of kind Queue: theirs" in said
    status, _, errors = plan_file(yaml.safe_dump(queue(limits={"cards": 1})))
    assert (status, "spec.limits: unknown key; did you mean limit?" in errors) == (2, True)


def test_with_no_nodes_it_says_how_to_give_some(plan):
    assert "or give --cluster" in plan(pod("p", {GPU: 1}))["p"]["reason"]
