"""Background shares in real pods."""

import json

import pytest

from builders import GPU, gpu_node, pod, share, uuid
from claiming import GLIBC, request, use_claims
from gpuallot.model.names import BACKGROUND, GRANT
from gpuallot.sandbox.bare import kernel_rates
from harness import RefusedError, eventually

ON_ONE_CARD = {"nvidia.com/use-gpuuuid": uuid(0)}


def percent(cluster, running):
    """After a first kernel, for which a new background process waits a moment."""
    steps = "busy 0 0.001 5000000 0 busy 0 1.5 5000000 0"
    _, rate = kernel_rates(cluster.exec(running, f"cuda-try {steps}"))
    return rate * 0.5


def keep_busy(cluster, running):
    steps = "busy 0 0.01 5000000 0 busy 0 600 5000000 0"
    cluster.exec(running, f"cuda-try {steps} >/tmp/out 2>&1 &")
    eventually(lambda: cluster.exec(running, "cat /tmp/out"))


def assert_fixed(cluster, name):
    edit = f"kubectl annotate --overwrite pod {name} {BACKGROUND}=false 2>&1 || true"
    assert "is fixed when the pod is created" in cluster.sh(edit)


@pytest.mark.quiet
def test_they_join_a_reserved_card_and_use_only_its_idle_time_with_the_agent_down(cluster):
    cluster.use_cards(16384, 16384)
    hamis = {f"{GPU}mem": 2000, f"{GPU}cores": 30, "nvidia.com/priority": 1}
    cluster.create(
        pod("front", share(4096, 100), annotations=ON_ONE_CARD, main=GLIBC),
        pod("ours", share(2000, 40), annotations=ON_ONE_CARD | {BACKGROUND: "true"}, main=GLIBC),
        pod("hami", hamis, annotations=ON_ONE_CARD, main=GLIBC),
    )
    pods = {name: cluster.running(name) for name in ("front", "ours", "hami")}
    for name in ("ours", "hami"):
        grant = json.loads(pods[name]["metadata"]["annotations"][GRANT])
        part = {"uuid": uuid(0), "memoryMiB": 2000, "compute": 0, "background": True}
        assert grant == {"version": 1, "containers": {"main": [part]}}
    assert_fixed(cluster, "ours")

    cluster.stop("agent")
    assert percent(cluster, pods["ours"]) == pytest.approx(40, abs=8)
    assert percent(cluster, pods["hami"]) > 80
    keep_busy(cluster, pods["ours"])
    keep_busy(cluster, pods["hami"])
    assert percent(cluster, pods["front"]) > 90


@pytest.mark.long
@pytest.mark.quiet
@pytest.mark.usefixtures("dra")
def test_a_claims_share_of_memory_can_be_background(cluster):
    def template(name, **capacity):
        spec = {"spec": {"devices": {"requests": [request(**capacity)]}}}
        return {"kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": spec}

    def user(name):
        main = GLIBC | {"resources": {"claims": [{"name": "gpu"}]}}
        entries = [{"name": "gpu", "resourceClaimTemplateName": name}]
        return pod(name, annotations={BACKGROUND: "true"}, main=main, resourceClaims=entries)

    use_claims(cluster, gpu_node(16384))
    cluster.create(template("whole"), template("part", memory="2Gi"))
    with pytest.raises(RefusedError, match="is not a background share"):
        cluster.create(user("whole"))
    front, behind = cluster.run(pod("front", share(4096), main=GLIBC)), cluster.run(user("part"))
    assert_fixed(cluster, "part")
    assert percent(cluster, behind) > 80
    keep_busy(cluster, behind)
    assert percent(cluster, front) > 90
