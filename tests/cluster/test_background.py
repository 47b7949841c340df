"""Background shares in real pods."""

import json

import pytest

from builders import GPU, pod, share, uuid
from claiming import GLIBC
from gpuallot.model.names import BACKGROUND, GRANT
from gpuallot.sandbox.bare import kernel_rates
from harness import eventually

ON_ONE_CARD = {"nvidia.com/use-gpuuuid": uuid(0)}


@pytest.mark.quiet
def test_they_join_a_reserved_card_and_use_only_its_idle_time_with_the_agent_down(cluster):
    def percent(name):
        (rate,) = kernel_rates(cluster.exec(pods[name], "cuda-try busy 0 1.5 5000000 0"))
        return rate * 0.5

    def keep_busy(name):
        steps = "busy 0 0.01 5000000 0 busy 0 600 5000000 0"
        cluster.exec(pods[name], f"cuda-try {steps} >/tmp/out 2>&1 &")
        eventually(lambda: cluster.exec(pods[name], "cat /tmp/out"))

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
    edit = f"kubectl annotate --overwrite pod ours {BACKGROUND}=false 2>&1 || true"
    assert "is fixed when the pod is created" in cluster.sh(edit)

    cluster.stop("agent")
    assert percent("ours") == pytest.approx(40, abs=8)
    assert percent("hami") > 80
    keep_busy("ours")
    keep_busy("hami")
    assert percent("front") > 90
