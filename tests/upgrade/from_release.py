"""An upgrade from an earlier release's chart and image, step by step: `make upgrade`.

$FROM is that release's commit. It has jobs on both kinds of ticket, and $TICKETS is the kind that
it is set to at the upgrade: `plugin`, or `dra`.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from audit import audit
from builders import GPU, gpu_node, pod, share, uuid
from charted import SYSFS, arrivals, build, name_of, uninstalled
from claiming import GLIBC, SLICES, memory_seen, successor
from gpuallot.model.names import BACKGROUND, GPU_MARK
from gpuallot.sandbox.bare import kernel_rates
from harness import GPU_NODES, PODS, eventually, grant_of, is_running

EARLIER = os.environ["FROM"]
LAST = os.environ.get("TICKETS") or "plugin"
FIRST = {"plugin": "dra", "dra": "plugin"}[LAST]
VALUES = SYSFS, "--set=config.claims.wholeCards=true,config.policy=pack"
DEMANDS = {"share": share(2000), "whole": {GPU: 1}}
JOBS, WAITERS = (
    [f"{role}-{tickets}-{demand}" for tickets in (FIRST, LAST) for demand in DEMANDS]
    for role in ("job", "waiter")
)
# The cards that placement would take first. The driver keeps no trace of this Xid.
CORDONED, FAULTY, XID = 0, 1, 119


def job(name, **spec):
    return pod(name, DEMANDS[name.rpartition("-")[2]], main=GLIBC, **spec)


def daemons(release):
    return [name_of(each) for each in release.pods("agent") + release.pods("control")]


def is_faulty(cluster):
    return f"Xid {XID}" in cluster.gpu_node()["cards"][FAULTY].get("fault", "")


def install_earlier(release, folder, tickets):
    """With a job and a waiting pod of each demand on those tickets."""
    cluster, replaced = release.cluster, daemons(release)
    settings = f"--set=image.tag={folder.name},tickets={tickets}"
    options = "--install", "--create-namespace", settings, *VALUES
    release.helm("upgrade", *options, chart=folder / "chart")
    release.settle(replaced)
    if tickets == FIRST:
        eventually(lambda: cluster.gpu_node()["cards"])
        cordons = {"cordons": {uuid(CORDONED): "new fan"}}
        cluster.request("PATCH", f"{GPU_NODES}/node1", {"spec": cordons})
        cluster.inject(FAULTY, f"xid {XID}")
        eventually(lambda: is_faulty(cluster))
    for demand in DEMANDS:
        cluster.create(job(f"job-{tickets}-{demand}"))
        made = cluster.create(job(f"waiter-{tickets}-{demand}", nodeSelector={"open": "yes"}))
        assert ("resourceClaims" in made["spec"]) == (tickets == "dra")
    for demand in DEMANDS:
        cluster.running(f"job-{tickets}-{demand}")
        cluster.unbound(f"waiter-{tickets}-{demand}")


@pytest.fixture(scope="module")
def release(root, unavailable, tmp_path_factory):
    earlier, current = build(unavailable, EARLIER), build(unavailable)
    folder, node = tmp_path_factory.mktemp("upgrade"), gpu_node(*[16384] * 10)
    with uninstalled(folder, node, earlier / "image.tar", current / "image.tar") as release:
        install_earlier(release, earlier, FIRST)
        install_earlier(release, earlier, LAST)
        release.jobs = {name: release.cluster.running(name) for name in JOBS}
        release.capped = release.cluster.run(pod("capped", share(1000, 30), main=GLIBC))
        replaced = daemons(release)
        with arrivals(release.cluster, "meanwhile", per_second=0.5, mib=500):
            release.helm("upgrade", *VALUES)
            release.settle(replaced)
        yield release


@pytest.fixture
def cluster(release):
    yield release.cluster
    tenants = release.cluster.get(PODS)["items"]
    assert not [each["status"] for each in tenants if each["status"]["phase"] == "Failed"]
    audit(release.cluster, [(each, grant_of(each)) for each in filter(is_running, tenants)])
    assert not release.tracebacks()


def test_no_job_is_disturbed(release, cluster):
    for name, before in release.jobs.items():
        now = cluster.pod(name)
        assert is_running(now), now["status"]
        assert cluster.container_id(now) == cluster.container_id(before), name
        assert grant_of(now) == grant_of(before)


def test_the_cordon_and_the_xid_still_close_their_cards(cluster):
    for card, words in ((CORDONED, 'cordoned ("new fan")'), (FAULTY, f"Xid {XID}")):
        pinned = {"nvidia.com/use-gpuuuid": uuid(card)}
        cluster.create(pod(f"on-{card}", share(100), annotations=pinned))
        cluster.unbound(f"on-{card}", words)
    assert is_faulty(cluster)


def test_new_pods_get_the_new_tickets(cluster):
    for demand in DEMANDS:
        cluster.create(job(f"new-{demand}"))
    for demand, limits in DEMANDS.items():
        spec = cluster.running(f"new-{demand}")["spec"]
        (entry,) = spec["resourceClaims"]
        assert entry["resourceClaimName"].startswith("gpuallot-ticket-")
        assert spec["containers"][0]["resources"]["limits"].keys() - {GPU_MARK} == limits.keys()
    assert memory_seen(cluster, cluster.pod("new-share")) == 2000


def test_pods_that_waited_through_it_start(cluster):
    assert not any("nodeName" in cluster.pod(name)["spec"] for name in WAITERS)
    cluster.label(open="yes")
    for name in WAITERS:
        running = cluster.running(name)
        assert name.endswith("whole") or memory_seen(cluster, running) == 2000


def test_an_earlier_limiter_and_todays_share_a_card(release, cluster):
    def percent(running):
        said = cluster.exec(running, "cuda-try busy 0 0.001 4000000 0 busy 0 4 4000000 0")
        return kernel_rates(said)[1] * 0.4

    earlier = release.capped
    (part,) = grant_of(earlier)["containers"]["main"]
    beside = {"nvidia.com/use-gpuuuid": part["uuid"]}
    later = cluster.run(pod("later", share(1000, 70), annotations=beside, main=GLIBC))
    behind = pod("behind", share(1000), annotations=beside | {BACKGROUND: "true"}, main=GLIBC)
    behind = cluster.run(behind)
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(percent, (earlier, later))) == pytest.approx([30, 70], abs=8)
        kept, filled = threads.map(percent, (earlier, behind))
    assert kept == pytest.approx(30, abs=8)
    assert filled > 20


def test_the_jobs_containers_restart_with_their_cards_and_limits(release, cluster):
    for before in release.jobs.values():
        cluster.sh(f"kill -s KILL {cluster.process(before).name}")
    for name, before in release.jobs.items():
        running = successor(cluster, before)
        if name.endswith("share"):
            said = cluster.exec(running, "cuda-try take plain 1000 take plain 3000 2>&1")
            assert "1000 MiB: allocated" in said
            assert "3000 MiB: out of memory" in said


def test_the_earlier_pods_can_end_and_leave_nothing(cluster):
    uids = [cluster.pod(name)["metadata"]["uid"] for name in JOBS + WAITERS]
    for name in JOBS + WAITERS:
        cluster.delete(name)
    eventually(lambda: not {*JOBS, *WAITERS} & set(map(name_of, cluster.pods())))
    eventually(lambda: not [spec for spec in cluster.specs() for uid in uids if uid in spec.name])
    eventually(lambda: not cluster.get(SLICES, fieldSelector="spec.driver=gpuallot.io")["items"])
