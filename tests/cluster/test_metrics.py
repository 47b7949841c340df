"""Use goes to the container that causes it, with a grant or without."""

import time
from math import sqrt

import msgspec
import pytest

from builders import pod, share, uuid
from gpuallot.model.report import GPUReport
from gpuallot.sandbox.bare import CUDA_TRY
from harness import eventually

GLIBC = {"image": "localhost/glibc:1"}
DRIVER = "/run/nvidia/driver"
LIBRARIES = f"$(dirname {DRIVER}/usr/lib/*/libcuda.so.1)"
REPORT = "/apis/gpuallot.io/v1alpha1/gpureports/node1"
CONTEXT_MIB = 302
WINDOW = 18


def by_pod(cluster, name):
    return {labels.get("pod"): value for labels, value in cluster.series(name)}


def tally(cluster, uid):
    pods = msgspec.convert(cluster.get(REPORT), GPUReport).spec.pods
    found = [each for each in pods if each.uid == uid]
    assert len(found) == 1
    return found[0]


@pytest.mark.long
def test_memory_that_a_host_process_holds_is_not_granted(cluster):
    cluster.use_cards(16384, 16384)
    holder = cluster.sh(
        f"LD_LIBRARY_PATH={LIBRARIES} setsid {CUDA_TRY} take plain {8192 - CONTEXT_MIB} sleep "
        ">/dev/null 2>&1 & echo $!"
    )
    try:
        eventually(lambda: cluster.gpu_node()["cards"][0].get("foreignMiB") == 8192)
        cluster.create(pod("first", share(12000)))
        assert cluster.cards_seen(cluster.running("first")) == [1]
        cluster.create(pod("second", share(12000)))
        cluster.unbound("second", "8192 MiB held by processes with no grant")
        eventually(lambda: "8192 MiB" in "".join(cluster.events("node1", "GPUForeignUse")))
    finally:
        cluster.sh(f"kill {holder}")
    assert cluster.cards_seen(cluster.running("second")) == [0]


@pytest.mark.quiet
def test_each_pod_of_a_card_shows_its_own_use_and_so_does_one_that_never_asked(cluster):
    metrics = {"windowSeconds": WINDOW, "intervalSeconds": 3}
    cluster.use_cards(16384, 16384, metrics=metrics, agent={"reportSeconds": 1})
    caps = {"ten": 10, "twenty": 20, "forty": 40}
    for name, cap in caps.items():
        steps = f"take plain 5000 take plain {cap * 10} busy 0 600 5000000 0"
        main = GLIBC | {"command": ["cuda-try", *steps.split()]}
        pinned = {"nvidia.com/use-gpuuuid": uuid(0)}
        cluster.create(pod(name, share(2000, cap), main=main, annotations=pinned))
    script = (
        f"CUDA_VISIBLE_DEVICES={uuid(1)} LD_LIBRARY_PATH={LIBRARIES} cuda-try take plain 700 sleep"
    )
    main = GLIBC | {
        "command": ["sh", "-c", script],
        "securityContext": {"privileged": True},
        "volumeMounts": [{"name": "driver", "mountPath": DRIVER}],
    }
    cluster.create(
        pod("stray", main=main, volumes=[{"name": "driver", "hostPath": {"path": DRIVER}}])
    )
    held = {name: cap * 10 + CONTEXT_MIB for name, cap in caps.items()} | {"stray": 1002}
    eventually(lambda: by_pod(cluster, "DCGM_FI_DEV_FB_USED") == held)
    ungranted = "gpuallot_container_ungranted_memory_bytes"
    eventually(lambda: by_pod(cluster, ungranted) == {"stray": 1002 << 20})

    def read_at():
        return cluster.series("gpuallot_use_read_timestamp_seconds")[0][1]

    began = read_at()
    eventually(lambda: read_at() > began + WINDOW)
    used = by_pod(cluster, "DCGM_FI_DEV_GPU_UTIL")
    ((_, total),) = cluster.series("gpuallot_card_used_compute_ratio", uuid=uuid(0))
    for figure, cap in (*((used[name], cap) for name, cap in caps.items()), (total * 100, 70)):
        # The limiter's 3 points, and three deviations of a poll with six votes a second.
        assert figure == pytest.approx(cap, abs=3 + 3 * sqrt(cap * (100 - cap) / (6 * WINDOW)))
    assert by_pod(cluster, "gpuallot_container_refused_allocations_total") == dict.fromkeys(caps, 1)
    assert used.keys() == held.keys()
    assert min(by_pod(cluster, "gpuallot_container_throttled_seconds_total").values()) > 1
    shared, other = cluster.get(REPORT)["spec"]["cards"]
    assert {use["pod"]: use["memoryMiB"] for use in shared["containers"]} | {"stray": 1002} == held
    assert other["containers"][0]["ungranted"]
    for name, cap in caps.items():
        counted = tally(cluster, cluster.pod(name)["metadata"]["uid"])
        (seconds,) = counted.seconds.values()
        lived = counted.counted_at - counted.started_at
        assert seconds.granted == pytest.approx(lived * max(2000 / 16384, cap / 100), rel=0.01)
        assert 0 < seconds.busy < lived * (cap + 20) / 100
        assert counted.idle_seconds == 0
        assert counted.containers["main"].peak_mib >= held[name]
    for name in ("forty", "stray"):
        cluster.end(name)
    eventually(lambda: '"forty"' not in (page := cluster.metrics()) and '"stray"' not in page)


def test_time_on_cards_outlives_the_agent_and_the_pod_and_a_refusal_is_an_event(cluster):
    cluster.use_cards(16384, 16384)
    main = GLIBC | {"command": ["cuda-try", "take", "plain", "100", "sleep"]}
    before = time.time()
    cluster.create(pod("idler", share(4096), main=main))
    cluster.create(
        pod(
            "tiny",
            share(100),
            main=GLIBC | {"command": main["command"][:-1]},
            restartPolicy="Never",
        )
    )
    idler_uid, tiny_uid = (cluster.pod(name)["metadata"]["uid"] for name in ("idler", "tiny"))
    (event,) = eventually(lambda: cluster.events("tiny", "GPUAllocationRefused"))
    assert "share is 100 MiB" in event
    assert "gpuallot suggest -n default pod/tiny" in event
    eventually(lambda: tally(cluster, tiny_uid).ended)
    idle = eventually(lambda: tally(cluster, idler_uid).idle_seconds)
    tiny = tally(cluster, tiny_uid)
    assert tiny.containers["main"].refusals
    cluster.stop("agent")
    cluster.start("agent")
    cluster.await_ready()
    assert eventually(lambda: by_pod(cluster, "gpuallot_pod_idle_seconds").get("idler")) > idle
    cluster.end("idler")
    eventually(lambda: tally(cluster, idler_uid).ended)
    idler = tally(cluster, idler_uid)
    (seconds,) = idler.seconds.values()
    assert before < idler.started_at < idler.counted_at < time.time()
    assert seconds.granted == pytest.approx((idler.counted_at - idler.started_at) / 4, rel=0.01)
    assert (seconds.busy, seconds.unmeasured > 0) == (0, True)
    assert tally(cluster, tiny_uid) == tiny
    assert len(cluster.events("tiny", "GPUAllocationRefused")) == 1
    ((_, granted),) = cluster.series("gpuallot_granted_card_seconds_total", namespace="default")
    assert 0 < granted < seconds.granted
