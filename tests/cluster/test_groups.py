"""Gangs in other programs' spellings, on the real API server, with CRDs that come late."""

import pytest

import operators
from builders import deployment, pod
from harness import EVENTS, PODS, RefusedError, eventually
from operators import CARD, CPU, CRDS, member, ours

GATE = {"name": "gpuallot.io/job"}
PEERS = {"schedulerNames": ["volcano", "kai-scheduler"]}


def path_of(each):
    return f"/apis/{each['apiVersion']}/namespaces/default/{each['kind'].lower()}s"


@pytest.fixture
def store(cluster):
    """Creates an object, after its CRD. All are removed with the test."""
    crds, paths = set(), []

    def create(each, **options):
        crd = operators.crd(each, **options)
        if "." in crd["spec"]["group"] and crd["metadata"]["name"] not in crds:
            cluster.request("POST", CRDS, crd)
            crds.add(crd["metadata"]["name"])
        made = eventually(lambda: cluster.request("POST", path_of(each), each))
        paths.append(f"{path_of(each)}/{each['metadata']['name']}")
        return made

    yield create
    for path in (*paths, *(f"{CRDS}/{name}" for name in crds)):
        cluster.http.delete(path, params={"propagationPolicy": "Background"})


def admit(cluster, manifest):
    return cluster.create(manifest, dryRun="All")


def is_taken(cluster, manifest):
    spec = admit(cluster, manifest)["spec"]
    gated = spec.get("schedulingGates", []).count(GATE) == 1
    assert not gated or spec["schedulerName"] == "gpuallot"
    return gated


def test_members_are_gated_and_bad_ones_refused_and_a_queue_is_for_good(cluster):
    assert is_taken(cluster, ours("worker"))
    assert is_taken(cluster, ours("launcher", limits=CPU, schedulingGates=[{"name": "a.io/b"}]))
    assert all(is_taken(cluster, each) for each in operators.kueue().pods)
    assert not is_taken(cluster, ours("other", limits=CPU, schedulerName="volcano"))
    with pytest.raises(RefusedError, match='"four" is not a number of pods'):
        admit(cluster, ours("bad", "four", CPU))
    with pytest.raises(RefusedError, match="can't skip the scheduler"):
        admit(cluster, ours("pinned", nodeName="node1"))

    relabel = {"metadata": {"labels": {"gpuallot.io/queue": "other"}}}
    waits = {"nodeSelector": {"no": "node"}}
    cluster.create(member("gpu", **waits), member("plain", CPU, **waits))
    cluster.request("PATCH", f"{PODS}/plain", relabel)
    cluster.request("PATCH", f"{PODS}/gpu", {"metadata": {"labels": {"app": "other"}}})
    with pytest.raises(RefusedError, match="queue can't change"):
        cluster.request("PATCH", f"{PODS}/gpu", relabel)


def test_another_scheduler_keeps_its_gangs_without_gpus_until_it_is_gone(cluster, store):
    def phase(group):
        stored = cluster.get(f"{path_of(group)}/{group['metadata']['name']}")
        return stored.get("status", {}).get("phase")

    # They stay unscheduled, as a scheduler that is down for the moment would.
    for name in ("volcano-scheduler", "kai-scheduler-default"):
        cluster.create(deployment(pod(name, nodeSelector={"no": "node"})))
    cluster.stop("control")
    assert admit(cluster, member("plain", CPU, schedulerName="volcano"))
    cluster.configure("control", peers=PEERS)

    with_cards, without = operators.ray(), operators.volcano(CPU)
    for each in (*with_cards.objects, *without.objects):
        store(each, with_status=each["kind"] == "PodGroup")
    assert eventually(lambda: all(is_taken(cluster, each) for each in with_cards.pods))
    eventually(lambda: not any(is_taken(cluster, each) for each in without.pods))
    group = without.objects[1]
    eventually(lambda: "kind=PodGroup" in cluster.log("control"))
    assert phase(group) is None

    cluster.request("DELETE", "/apis/apps/v1/namespaces/default/deployments/volcano-scheduler")
    eventually(lambda: phase(group) == "Inqueue")
    assert all(is_taken(cluster, each) for each in without.pods)

    metadata = {
        "annotations": {"kai.scheduler/batch-min-member": "3"},
        "labels": {"kai.scheduler/queue": "vision"},
    }
    job = operators.job(spec={"suspend": True, "activeDeadlineSeconds": 600}, **metadata)
    store(job.objects[0])
    stored = admit(cluster, job.pods[0])
    assert GATE in stored["spec"]["schedulingGates"]
    assert stored["metadata"]["labels"]["kai.scheduler/queue"] == "vision"
    assert stored["metadata"]["annotations"]["gpuallot.io/ends-within"] == "600"
    assert not is_taken(cluster, member("single", CARD, schedulerName="kai-scheduler"))


@pytest.mark.long
def test_each_operators_gang_is_bound_once_its_object_exists(cluster, store, add_node):
    def create(manifest, objects):
        # The garbage collector would take a pod whose owner isn't stored.
        for reference in manifest["metadata"].get("ownerReferences", ()):
            top = objects[0]
            reference |= {key: top[key] for key in ("apiVersion", "kind")}
            reference |= {key: top["metadata"][key] for key in ("name", "uid")}
        manifest["spec"]["nodeSelector"] = {"test": "other"}
        assert GATE in cluster.create(manifest)["spec"]["schedulingGates"]

    def told(words):
        events = cluster.get(EVENTS)["items"]
        return any(words in each["message"] for each in events)

    def finish():
        eventually(lambda: all("nodeName" in each["spec"] for each in cluster.pods()))
        cluster.request("DELETE", PODS, params={"gracePeriodSeconds": 0})

    cluster.configure("control", peers=PEERS)
    add_node("far", *[10000] * 4)
    late = operators.coscheduling()
    store(late.objects[0] | {"metadata": {"name": "another"}})
    for each in late.pods:
        create(each, [])
    eventually(lambda: told("coscheduling PodGroup train doesn't exist"))
    assert not any("nodeName" in each["spec"] for each in cluster.pods())
    store(late.objects[0])
    finish()

    for make in (operators.volcano, operators.kai_group, operators.job_set, operators.ray):
        made = make()
        objects = [store(each) for each in made.objects]
        for each in made.pods:
            create(each, objects)
        finish()
