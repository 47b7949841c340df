"""The webhook and the admission policy, behind the real API server."""

import json
import subprocess

import pytest
import trustme

from builders import GPU, GRANT, TICKET, container, gpu_node, grant_text, pod, share
from claiming import by_claim
from gpuallot.model.names import GPU_MARK
from harness import GPUALLOT, PODS, RefusedError, eventually, grant_of

ELSEWHERE = {"schedulerName": "nobody"}


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"tencent.com/vcuda-core": 150}, "limits[tencent.com/vcuda-core]: 150 is neither"),
        ({"gpuallot.io/memory": 6000}, "6000 bytes is under 1Mi; give a unit, as in 6000Mi"),
        ({"gpuallot.io/memory": "6Gi", "nvidia.com/gpucores": 30}, "another dialect"),
        ({"nvidia.com/gpumem": "16Gi"}, "counts MiB and takes no suffix; for 17179869184 bytes"),
        ({"gpuallot.io/memory": 0}, "0 bytes is under 1Mi"),
        ({"gpuallot.io/mem": "1Gi"}, "write gpuallot.io/memory"),
        ({GPU: 0.5}, "0.5 is not a whole number"),
    ],
)
def test_a_bad_demand_is_refused_in_the_words_of_plan(shared_cluster, limits, words):
    manifest = pod("bad", limits)
    given = json.dumps([gpu_node(16384), manifest])
    planned = subprocess.check_output([*GPUALLOT, "plan", "-", "-o", "json"], input=given.encode())
    (outcome,) = json.loads(planned)["pods"]
    assert outcome["outcome"] == "refused"
    assert words in outcome["reason"]
    with pytest.raises(RefusedError) as refusal:
        shared_cluster.create(manifest)
    assert str(refusal.value).endswith(f"denied the request: {outcome['reason']}")


@pytest.mark.parametrize(
    ("asked", "stored", "scheduler"),
    [
        ({GPU: 2}, {GPU: "2"}, "gpuallot"),
        ({GPU: 0}, {GPU: "0"}, "default-scheduler"),
        ({"cpu": 1}, {"cpu": "1"}, "default-scheduler"),
        (
            {GPU: 2, "nvidia.com/gpumem": 6000},
            {"gpuallot.io/cards": "2", "nvidia.com/gpumem": "6k"},
            "gpuallot",
        ),
        (
            {"gpuallot.io/memory": "0.9Gi"},
            {"gpuallot.io/memory": "922Mi", GPU_MARK: "0"},
            "gpuallot",
        ),
    ],
)
def test_limits_and_requests_are_edited_together_and_only_once(
    shared_cluster, serves_dra, asked, stored, scheduler
):
    once = shared_cluster.create(pod("p", asked), dryRun="All")
    resources = once["spec"]["containers"][0]["resources"]
    is_gpu_pod = scheduler == "gpuallot"
    stored = stored | ({TICKET: "1"} if is_gpu_pod and not serves_dra and asked != {GPU: 2} else {})
    assert (resources["limits"], resources["requests"]) == (stored, stored)
    assert by_claim(once) == (is_gpu_pod and serves_dra)
    assert once["spec"]["schedulerName"] == scheduler
    # A copy must have a claim of its own, and no other change.
    copy = shared_cluster.create(once, dryRun="All")["spec"]
    for entry in copy.pop("resourceClaims", ()):
        assert entry not in once["spec"].pop("resourceClaims")
    assert copy == once["spec"]


@pytest.mark.parametrize("limits", [None, share(1024)])
def test_a_copied_grant_is_stripped(shared_cluster, limits):
    copied = pod("copy", limits, annotations={GRANT: grant_text(main=[(0, 1024, 0)]), "keep": "me"})
    assert shared_cluster.create(copied, dryRun="All")["metadata"]["annotations"] == {"keep": "me"}


def test_nobody_else_writes_a_grant_or_changes_a_demand(cluster):
    cluster.use_cards(16384, 16384)
    granted = cluster.run(pod("granted", share(1024), annotations={"gpuallot.io/models": "A100"}))
    cluster.create(pod("bare", share(1024), **ELSEWHERE))
    cluster.ungated("bare")
    forged = grant_text(main=[(1, 16384, 0)])
    for name, annotations, words in (
        ("granted", {GRANT: forged}, "never changes"),
        ("granted", {GRANT: None}, "never changes"),
        ("bare", {GRANT: forged}, "only gpuallot may write"),
        ("granted", {"gpuallot.io/models": "H100"}, "gpuallot.io/models is part of the GPU demand"),
        ("granted", {"gpuallot.io/models": None}, "part of the GPU demand"),
        ("bare", {"nvidia.com/use-gpuuuid": "x"}, "part of the GPU demand"),
    ):
        for door in ("", "/status"):
            with pytest.raises(RefusedError, match=words):
                cluster.request(
                    "PATCH", f"{PODS}/{name}{door}", {"metadata": {"annotations": annotations}}
                )
    for annotations in ({GRANT: forged}, {"gpuallot.io/models": "H100"}):
        binding = {"apiVersion": "v1", "kind": "Binding", "target": {"name": "node1"}}
        binding["metadata"] = {"name": "bare", "annotations": annotations}
        for door in (f"{PODS}/bare/binding", "/api/v1/namespaces/default/bindings"):
            with pytest.raises(RefusedError, match=r"only gpuallot|part of the GPU demand"):
                cluster.request("POST", door, binding)
    note = {"metadata": {"annotations": {"note": "other annotations are free"}}}
    assert grant_of(cluster.request("PATCH", f"{PODS}/granted", note)) == grant_of(granted)


def test_without_control_plain_pods_run_and_gpu_pods_are_refused(cluster):
    cluster.stop("control")
    cluster.create(pod("plain"), pod("zero", {GPU: 0, "tencent.com/vcuda-core": 0}))
    cluster.create(pod("near", annotations={"gpuallot.io/memory": "1Gi"}), dryRun="All")
    with pytest.raises(RefusedError, match="failed calling webhook"):
        cluster.create(pod("gpu", initContainers=[container("init", {GPU: 1})]))
    assert cluster.cards_seen(cluster.running("plain")) == []
    assert cluster.cards_seen(cluster.running("zero")) == []


def test_a_renewed_certificate_is_served_without_a_restart(cluster):
    files = [cluster.path(f"/run/cluster/webhook.{kind}") for kind in ("crt", "key")]
    originals = [file.read_bytes() for file in files]
    renewed = trustme.CA().issue_cert("127.0.0.1")
    served = "import ssl; print(ssl.get_server_certificate(('127.0.0.1', 9443)))"
    try:
        files[0].write_bytes(renewed.cert_chain_pems[0].bytes())
        eventually(lambda: "keeping the old certificate" in cluster.log("control"))
        assert cluster.python(served).encode() == originals[0].strip()
        files[1].write_bytes(renewed.private_key_pem.bytes())
        eventually(lambda: cluster.python(served) == files[0].read_text().strip())
    finally:
        for file, content in zip(files, originals, strict=True):
            file.write_bytes(content)
        eventually(lambda: cluster.python(served).encode() == originals[0].strip())
