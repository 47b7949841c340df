"""Other managers' pods, settings and scheduler names, behind the real API server."""

import json
from contextlib import contextmanager

import pytest

from builders import GPU, GRANT, card_indices, pod, uuid
from claiming import has_ticket, successor
from gpuallot.files.documents import read_documents
from gpuallot.migrate.reading import DUMP
from harness import PODS, RefusedError, eventually, grant_of
from manual import run_by
from peers import plugin

TERMS, OPT_OUT = "gpuallot.io/terms", {"hami.io/webhook": "ignore"}
NOTE = {"gpu-memory": "16GB"}
PEERS = {
    "schedulerNames": ["hami-scheduler", "volcano", "kai-scheduler"],
    "keepNodes": {"gpu": "on"},
    "hami": {"memoryFactor": 10},
}


@contextmanager
def settings(cluster):
    cluster.configure("control", peers=PEERS, control={"routeAllPods": True})
    eventually(lambda: scheduler_of(cluster, pod("probe")) == "gpuallot")
    yield
    cluster.configure()
    eventually(lambda: scheduler_of(cluster, pod("probe")) == "default-scheduler")


def scheduler_of(cluster, manifest):
    return cluster.create(manifest, dryRun="All")["spec"]["schedulerName"]


def limits_of(manifest):
    return manifest["spec"]["containers"][0]["resources"]["limits"]


def test_other_managers_pods_are_taken_over_or_left_alone(cluster):
    cluster.use_cards(16384, 16384)
    volcano = {"volcano.sh/vgpu-number": 2, "volcano.sh/vgpu-memory": 1000}
    whole = pod("opted", {GPU: 1})
    whole["metadata"]["labels"] = OPT_OUT
    apart = {"metadata": {"name": "apart", "labels": OPT_OUT}, "kind": "Namespace"}
    cluster.create(apart)
    cluster.sh("kubectl -n apart create serviceaccount default", check=False)
    with settings(cluster):
        cluster.create(
            pod("hami", {GPU: 1, "nvidia.com/gpumem": 300}, schedulerName="hami-scheduler"),
            pod("volcano", volcano, schedulerName="volcano"),
            pod("aliyun", {"aliyun.com/gpu-mem": 2}),
            pod("kai", annotations={"gpu-fraction": "0.125"}, schedulerName="kai-scheduler"),
        )
        kept = pod("p", {GPU: 1, "nvidia.com/gpumem": 1}, nodeSelector={"gpu": "on"})
        assert limits_of(cluster.create(kept, dryRun="All")) == {GPU: "1", "nvidia.com/gpumem": "1"}
        forged = pod("p", {GPU: 1}, annotations={TERMS: "x"}, nodeSelector={"gpu": "on"})
        assert "annotations" not in cluster.create(forged, dryRun="All")["metadata"]
        with pytest.raises(RefusedError, match="MiB with no suffix"):
            cluster.create(pod("p", annotations=NOTE, schedulerName="kai-scheduler"))
        opted = cluster.create(pod("p", {"aliyun.com/gpu-mem": 1}, namespace="apart"), dryRun="All")
        assert has_ticket(opted)
        assert opted["spec"]["schedulerName"] == ("default-scheduler")
        instance = cluster.create(pod("p", {"nvidia.com/mig-1g.5gb": 1}), dryRun="All")
        assert instance["spec"]["schedulerName"] == "gpuallot"
        assert limits_of(instance) == {"nvidia.com/mig-1g.5gb": "1"}
        for manifest in (
            *(kept, whole, pod("p", {"nvidia.com/mig-1g.5gb.shared": 1})),
            *(pod("p", namespace="apart"), pod("p", namespace="kube-system")),
        ):
            assert scheduler_of(cluster, manifest) == "default-scheduler"

    # The settings are gone, and each pod keeps the demand that it was created with.
    granted = {"hami": [3000], "volcano": [1000, 1000], "aliyun": [2048], "kai": [2048]}
    for name, mib in granted.items():
        grant = grant_of(running := cluster.running(name))
        assert [part["memoryMiB"] for part in grant["containers"]["main"]] == mib
        assert cluster.cards_seen(running) == card_indices(grant)
    assert cluster.environment(cluster.pod("aliyun"))["ALIYUN_COM_GPU_MEM_DEV"] == "2"
    cluster.audit()

    cluster.create(pod("plain", schedulerName="nobody"))
    for name, change in (
        ("kai", {"gpu-fraction": "0.9"}),
        ("kai", {"gpu-fraction": None}),
        ("plain", {"gpu-memory": "1000"}),
        ("hami", {TERMS: None}),
    ):
        with pytest.raises(RefusedError, match="part of the GPU demand"):
            cluster.request("PATCH", f"{PODS}/{name}", {"metadata": {"annotations": change}})

    # An annotation that only has KAI's name neither calls the webhook nor is fixed.
    cluster.stop("control")
    try:
        cluster.create(pod("noted", annotations=NOTE, schedulerName="nobody"))
    finally:
        cluster.start("control")
        cluster.await_ready()
    cluster.request("PATCH", f"{PODS}/hami", {"metadata": {"annotations": NOTE}})

    # The agent may write terms, but only with the grant of a pod that it adopts.
    cluster.create(pod("adopted", {GPU: 1}, nodeName="elsewhere"))
    headers = {
        "Content-Type": "application/merge-patch+json",
        "Impersonate-User": "system:serviceaccount:gpuallot:gpuallot-agent",
        "Impersonate-Group": "gpuallot:node:elsewhere",
    }
    for change, allowed in (({TERMS: "x"}, False), ({TERMS: "x", GRANT: "x"}, True)):
        body = {"metadata": {"annotations": change}}
        answer = cluster.http.patch(f"{PODS}/adopted?dryRun=All", json=body, headers=headers)
        assert answer.is_success if allowed else "part of the GPU demand" in answer.text

    # Volcano's scheduler repeats a pod's annotations in its Binding.
    spread = {"gpuallot.io/policy": "spread"}
    cluster.create(pod("gang", {GPU: 1}, annotations=spread, schedulerName="volcano"))
    cluster.ungated("gang")
    binding = {"apiVersion": "v1", "kind": "Binding", "target": {"name": "node1"}}
    binding["metadata"] = {"name": "gang", "annotations": spread}
    cluster.path("/run/cluster/binding.json").write_text(json.dumps(binding))
    bind = f"create --raw '{PODS}/gang/binding?dryRun=All' -f $CLUSTER/binding.json"
    account = "system:serviceaccount:default:volcano-scheduler"
    cluster.sh(f"kubectl --as {account} --as-group system:masters {bind}")
    # A tenant's account of that name, which may bind in one namespace only.
    role = f"rolebinding binder --clusterrole system:kube-scheduler --user {account}"
    cluster.sh(f"kubectl create {role}")
    try:
        as_tenant = f"kubectl --as {account} {bind}"
        eventually(lambda: "part of the GPU demand" in cluster.sh(as_tenant, check=False).stderr)
    finally:
        cluster.sh("kubectl delete rolebinding binder")


def test_a_container_restarts_with_its_cards_while_the_agent_is_down(dra, cluster):
    running = cluster.run(pod("p", {GPU: 1}))
    cards = cluster.cards_seen(running)
    cluster.stop("agent")
    cluster.sh(f"ctr -n k8s.io tasks kill -s KILL {cluster.container_id(running)}")
    assert cluster.cards_seen(successor(cluster, running)) == cards != []


def test_hamis_cordon_closes_a_card(cluster):
    def cordon(value, closed):
        patch = {"metadata": {"annotations": {"hami.io/device-cordon": value}}}
        cluster.request("PATCH", "/api/v1/nodes/node1", patch)
        eventually(lambda: ["cordon" in card for card in cluster.gpu_node()["cards"]] == closed)

    cluster.use_cards(16384, 16384)
    try:
        cordon(f"{uuid(0)}, {uuid(1)}", [True, True])
        cordon(f" {uuid(0)}, GPU-unknown", [True, False])
        assert cluster.cards_seen(cluster.run(pod("p", {"nvidia.com/gpumem": 1000}))) == [1]
    finally:
        cordon(None, [False, False])


def test_migrate_reads_a_cluster_as_it_reads_its_dump(shared_cluster, tmp_path):
    cluster, files = shared_cluster, {"device-config.yaml": {"nvidia": {"defaultMemory": 2000}}}
    objects = {"apiVersion": "v1", "kind": "List", "items": plugin("HAMi", files, {"gpu": "on"})}
    cluster.path("/run/cluster/hami.json").write_text(json.dumps(objects))
    cluster.sh("kubectl create -f $CLUSTER/hami.json")
    try:
        live = json.loads(cluster.sh("gpuallot migrate -o json"))
        example = run_by(__file__, "docs/migrating.md")
        assert DUMP in example
        cluster.sh(f"set -e; cd {tmp_path}\n{example}")
        dumped = json.loads(cluster.sh(f"gpuallot migrate - -o json <{tmp_path}/dump.json"))
        narrow = cluster.sh("gpuallot migrate --kubeconfig $CLUSTER/gpuallot-control.kubeconfig")
    finally:
        cluster.sh("kubectl delete -f $CLUSTER/hami.json")
    assert live | {"gaps": []} == dumped | {"gaps": []}
    assert (live["config"]["peers"]["hami"]["defaultMemory"], live["switched"]) == (2000, ["node1"])
    assert read_documents(tmp_path / "values.yaml")[0].value == live["values"]
    assert "you may not list daemonsets" in narrow
