"""One release's life, in order, on a cluster that gpuallot as installed from git starts."""

import base64
import json
import re
import signal
import time

import pytest

import harness
import operators
from builders import GPU, GRANT, TICKET, card_indices, gpu_node, grant_text, pod, quota, share
from charted import CHART, LEASE, SYSFS, WEBHOOKS, arrivals, build, name_of, uninstalled
from gpuallot.control.webhook.issuer import LIFE_SECONDS, issue
from gpuallot.install.names import webhook_host
from gpuallot.model.names import LEADER_SINCE
from gpuallot.sandbox.images import GLIBC
from harness import GPU_NODES, PATHS, PODS, RefusedError, eventually, grant_of

NODES, LEASES = PATHS["Node"], PATHS["Lease"]
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
CLASSES = "/apis/resource.k8s.io/v1/deviceclasses"
NVIDIAS = "gpu.nvidia.com", "mig.nvidia.com"
SECRET = "/api/v1/namespaces/gpuallot/secrets/gpuallot-certificate"
# Only the plugin's tickets can fail a pod while the agent is replaced.
VALUES = SYSFS, "--set=tickets=plugin"
SIMULATED = f"--values={CHART}/presets/simulated.yaml"
CALLS = "apiserver_admission_webhook_request_total"


@pytest.fixture(scope="module")
def artifacts(root, unavailable):
    return build(unavailable)


@pytest.fixture(scope="module")
def release(artifacts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chart")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(harness, "GPUALLOT", [artifacts / "venv/bin/gpuallot"])
        with uninstalled(folder, gpu_node(11019, 10997), artifacts / "image.tar") as release:
            release.runtime = runtime_state(release.cluster)
            release.helm("install", "--create-namespace", *VALUES)
            release.settle()
            yield release


@pytest.fixture
def cluster(release):
    yield release.cluster
    assert runtime_state(release.cluster) == release.runtime
    assert not release.tracebacks()


def runtime_state(cluster):
    """The runtime's configuration and process, and when the node last became ready."""
    conditions = cluster.get(f"{NODES}/node1")["status"]["conditions"]
    ready = [(c["status"], c["lastTransitionTime"]) for c in conditions if c["type"] == "Ready"]
    files = [*cluster.path("/run/cluster").glob("containerd.[tp]*")]
    files += cluster.path("/etc/containerd").rglob("*.toml")
    return ready, {file: file.read_bytes() for file in files}


def authorities(cluster):
    (bundle,) = {h["clientConfig"].get("caBundle", "") for h in cluster.get(WEBHOOKS)["webhooks"]}
    return base64.b64decode(bundle).decode().count("BEGIN CERTIFICATE")


def test_the_daemons_run_under_their_own_accounts_and_doctor_is_content(release, cluster):
    for component in ("agent", "control"):
        for each in release.pods(component):
            assert each["spec"]["serviceAccountName"] == f"gpuallot-{component}"
            assert "hostNetwork" not in each["spec"]
    job = cluster.run(pod("job", share(2000), main={"image": GLIBC}))
    assert LEADER_SINCE in job["metadata"]["annotations"]
    assert cluster.exec(job, "cuda-try info").endswith(" of 2000")
    assert cluster.cards_seen(job) == card_indices(grant_of(job))
    eventually(lambda: cluster.sh("gpuallot doctor"))
    address = release.pods("control")[0]["status"]["podIP"]
    assert cluster.fetch(f"{address}:9395/readyz") == "ok\n"
    assert cluster.fetch(f"{address}:9444/readyz") == "", "the extender is for its own pod"


def test_the_agent_has_its_watchdog(release, cluster):
    agent = cluster.process(release.pods("agent")[0], "agent")
    (child,) = (agent / "task" / agent.name / "children").read_text().split()
    assert "watchdog.py" in (agent.parent / child / "cmdline").read_text()


def test_an_agent_writes_only_what_is_its_own_nodes(release, cluster):
    token = release.token(name_of(release.pods("agent")[0]))
    cluster.create({"kind": "Node", "metadata": {"name": "node2"}}, gpu_node(name="node2"))
    cluster.create({"kind": "Lease", "metadata": {"name": "node2"}})
    gate = [{"name": "never"}]
    cluster.create(pod("theirs", nodeName="node2"), pod("unbound", schedulingGates=gate))
    cluster.run(pod("ours"))

    def attempt(*request):
        return release.attempt(token, *request)

    def writes(node, name):
        grant = {"metadata": {"annotations": {GRANT: grant_text(main=[(0, 1, 0)])}}}
        event = {"involvedObject": {"kind": "Node", "name": node}, "source": {"host": node}}
        report = {"apiVersion": "gpuallot.io/v1alpha1", "kind": "GPUReport"}
        return [
            attempt("PATCH", f"{GPU_NODES}/{node}", {"spec": {"closed": "so I say"}}),
            attempt("PATCH", f"{LEASES}/{node}", {"spec": {"leaseDurationSeconds": 1}}),
            attempt("PATCH", f"{NODES}/{node}/status", labelled("nvidia.com/gpu.count")),
            attempt("PATCH", f"{PODS}/{name}", grant),
            attempt("DELETE", f"{PODS}/{name}"),
            attempt("POST", f"{PODS}/{name}/eviction", eviction(name, "gpuallot.io/agent")),
            attempt("POST", SLICES, resource_slice(node, "gpu.nvidia.com", node)),
            attempt("POST", harness.EVENTS, event | {"metadata": {"name": "said"}}),
            attempt("PATCH", f"{GPU_NODES.replace('nodes', 'reports')}/node1", report)
            if node == "node1"
            else attempt("POST", GPU_NODES.replace("nodes", "reports"), report | named(node)),
        ]

    assert not any(writes("node1", "ours"))
    for refusal in writes("node2", "theirs"):
        assert "only its own node's" in refusal
    other = cluster.request("POST", SLICES, resource_slice("node2", "gpuallot.io", "node2"))
    touched = {"metadata": {"annotations": {"gpuallot.io/woken-at": "now"}}}
    image = {"spec": {"containers": cluster.pod("ours")["spec"]["containers"]}}
    image["spec"]["containers"][0]["image"] = "other"
    for words, request in (
        ("own node's", ("DELETE", f"{SLICES}/{name_of(other)}")),
        ("own node's", ("PATCH", f"{PODS}/unbound", touched)),
        ("own node's", ("PATCH", LEASE, {"spec": {"holderIdentity": "me"}})),
        ("must have the label", ("POST", f"{PODS}/theirs/eviction", eviction("theirs", "other"))),
        ("of a pod", ("PATCH", f"{PODS}/ours", image)),
        ("of a pod", ("PATCH", f"{PODS}/ours", labelled("app"))),
        ("of a pod", ("PATCH", f"{PODS}/ours", {"metadata": {"annotations": {"a": "b"}}})),
        ("of its Node", ("PATCH", f"{NODES}/node1/status", labelled("pool"))),
        ("of its Node", ("PATCH", f"{NODES}/node1/status", {"status": {"addresses": None}})),
        ("of its Node", ("PATCH", f"{NODES}/node1/status", {"status": {"conditions": None}})),
        ("cordons", ("PATCH", f"{GPU_NODES}/node1", {"spec": {"cordons": {"GPU-0": "no"}}})),
        ("drivers' slices", ("POST", SLICES, resource_slice("node1", "nic.example.com", "node1"))),
        ("drivers' slices", ("POST", SLICES, resource_slice("node1", "gpu.nvidia.com", "node2"))),
        ("drivers' slices", ("POST", SLICES, resource_slice("node1", "gpuallot.io", "node2"))),
    ):
        assert words in (attempt(*request) or "allowed"), request
    nowhere = cluster.sh("kubectl -n gpuallot create token gpuallot-agent")
    assert "name no node" in release.attempt(nowhere, "PATCH", f"{PODS}/ours", touched)
    for name in ("ours", "theirs", "unbound"):
        cluster.delete(name, gracePeriodSeconds=0)
    for collection in (NODES, GPU_NODES, LEASES):
        cluster.request("DELETE", f"{collection}/node2")
    cluster.http.delete(f"{SLICES}/{name_of(other)}")


def named(name):
    return {"metadata": {"name": name}}


def labelled(key):
    return {"metadata": {"labels": {key: "7"}}}


def eviction(name, label):
    metadata = {"name": name, "labels": {label: "true"}}
    return {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}


def resource_slice(node, driver, pool):
    spec = {"driver": driver, "nodeName": node, "pool": {"name": pool, "resourceSliceCount": 1}}
    return named("trial") | {"spec": spec}


def test_control_renews_its_certificate_and_can_change_nothing_else(release, cluster):
    old = issue(webhook_host("gpuallot"), time.time() - 0.7 * LIFE_SECONDS)
    data = dict.fromkeys(cluster.get(SECRET)["data"]) | {"v1-1.pem": base64.b64encode(old).decode()}
    cluster.request("PATCH", SECRET, {"data": data})

    def serves_the_old_one(each):
        page = cluster.fetch(f"{each['status']['podIP']}:9395/metrics")
        ((_, expiry),) = harness.samples_of(
            page, "gpuallot_webhook_certificate_expiry_timestamp_seconds"
        )
        return expiry < time.time() + LIFE_SECONDS / 3

    eventually(lambda: all(map(serves_the_old_one, release.pods("control"))))
    assert (len(cluster.get(SECRET)["data"]), authorities(cluster)) == (2, 2)

    token, hooks = release.token(release.leader()), cluster.get(WEBHOOKS)["webhooks"]
    hooks[0]["rules"][0]["resources"] = ["secrets"]
    assert "only caBundle" in release.attempt(token, "PATCH", WEBHOOKS, {"webhooks": hooks})
    assert "forbidden" in release.attempt(token, "GET", SECRET.rpartition("/")[0])


def test_an_upgrade_fails_no_pod_and_disturbs_no_job(release, cluster):
    before = cluster.container_id(cluster.pod("job"))
    old = [name_of(each) for each in release.pods("agent") + release.pods("control")]
    with arrivals(cluster, "upgrade", per_second=5, mib=1000):
        release.helm("upgrade", *VALUES, "--set=config.logFormat=json,keepCRDs=true")
        assert authorities(cluster) == 2
        release.settle(replaced=old)
    notes = cluster.get(f"{operators.CRDS}/gpureports.gpuallot.io")["metadata"]["annotations"]
    assert notes["helm.sh/resource-policy"] == "keep"
    job = cluster.running("job")
    assert cluster.container_id(job) == before
    assert "3000 MiB: out of memory" in cluster.exec(job, "cuda-try take plain 3000 2>&1")


def test_an_agent_that_stops_waits_for_a_slow_kubelet_to_admit_its_last_pod(release, cluster):
    (agent,) = release.pods("agent")
    process = cluster.process(agent, "agent")
    cluster.signal("kubelet", signal.SIGSTOP)
    try:
        cluster.create(pod("last", share(100)))
        eventually(lambda: grant_of(cluster.pod("last")))
        release.signal(name_of(agent), "agent", "TERM")
        eventually(lambda: "closed" in cluster.gpu_node())
        # Longer than it serves on regardless.
        time.sleep(3)
    finally:
        cluster.signal("kubelet", signal.SIGCONT)
    eventually(lambda: not process.exists())
    cluster.running("last", nudge=True)


@pytest.mark.long
def test_a_leader_that_freezes_is_replaced_and_then_refused(release, cluster):
    frozen = release.leader()
    term = cluster.get(LEASE)["spec"]["acquireTime"]
    cluster.create(pod("late", share(100), schedulingGates=[{"name": "never"}]))

    def bind(name, since):
        annotations = {GRANT: grant_text(main=[(0, 100, 0)]), LEADER_SINCE: since}
        binding = {"metadata": {"name": "late", "annotations": annotations}}
        request = "POST", f"{PODS}/late/binding", binding | {"target": {"name": "node1"}}
        return release.attempt(release.token(name), *request) or ""

    # Only four of these fit at once.
    with arrivals(cluster, "failover", per_second=0.5, mib=4000) as made:
        eventually(lambda: made and grant_of(cluster.pod(made[0])))
        release.signal(frozen, "scheduler", "STOP")
        eventually(lambda: release.leader() != frozen, 60)
        eventually(lambda: "only the leading control" in bind(frozen, term))
        assert "leading" not in bind(release.leader(), cluster.get(LEASE)["spec"]["acquireTime"])
        # It still believes that it leads, and has the same pods to place.
        release.signal(frozen, "scheduler", "CONT")


def test_with_the_webhook_unreachable_only_gpu_pods_are_refused(release, cluster):
    def calls():
        samples = harness.samples_of(cluster.http.get("/metrics").text, CALLS)
        return sum(value for labels, value in samples if labels["name"] != "guard.gpuallot.io")

    controls = [name_of(each) for each in release.pods("control")]
    for name in controls:
        release.signal(name, "control", "STOP")
    try:
        before = calls()
        cluster.run(pod("plain"))
        assert calls() == before > 0
        with pytest.raises(RefusedError):
            cluster.create(pod("refused", share(1000)), timeout="1s")
        eventually(lambda: calls() > before)
    finally:
        for name in controls:
            release.signal(name, "control", "CONT")
    assert "refused" not in map(name_of, cluster.pods())


def test_the_wheel_carries_the_chart_that_the_demo_installs(artifacts):
    def contents(folder):
        return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

    (shipped,) = artifacts.glob("venv/lib/*/site-packages/gpuallot/sandbox/chart")
    assert contents(shipped) == contents(CHART)


@pytest.mark.long
def test_the_tours_cases_pass(release, cluster, artifacts):
    cluster.request("DELETE", PODS, params={"gracePeriodSeconds": 1})
    eventually(lambda: not cluster.specs() and not cluster.get(PODS)["items"])
    # The demo's own driver is found; a whole run is in the last test.
    assert re.search(r"\ncuMemAlloc +passed", cluster.sh("gpuallot selftest | head -10"))
    tour = "from gpuallot.sandbox.tour import run_tour; run_tour()"
    output = cluster.sh(f"COLUMNS=300 {artifacts}/venv/bin/python -c '{tour}'")
    rows = re.findall(r"(train-\d) +Running +card (\d) \(6400 MiB.*/dev/nvidia(\d)", output)
    assert rows == [("train-1", "1", "1"), ("train-2", "0", "0"), ("train-3", "1", "1")]
    assert re.findall(r"(\S+-request) +void +no card", output) == ["no-request", "zero-request"]
    assert re.findall(r"3000 MiB: (.*)", output) == ["allocated", "out of memory"]
    assert re.findall(r"8 GPUs served: (\d) pairs", output) == ["8", "7"]


def left_behind(cluster):
    """But for the policy that is meant to stay."""
    kinds = (
        "mutatingwebhookconfigurations,validatingadmissionpolicies,clusterroles,roles,secrets,"
        "validatingadmissionpolicybindings,clusterrolebindings,serviceaccounts,services,"
        "daemonsets,deployments,networkpolicies"
    )
    names = cluster.sh(f"kubectl get {kinds} -n gpuallot -o name")
    assert names.count("/gpuallot-leases-") == 2
    found = re.findall(r"^(\w+)\S*(/gpuallot(?!-leases-)\S*)", names, re.MULTILINE)
    return set(map("".join, found))


def owners_of_classes(cluster):
    notes = {name_of(c): c["metadata"]["annotations"] for c in cluster.get(CLASSES)["items"]}
    return {name: each["meta.helm.sh/release-name"] for name, each in notes.items()}


def give_classes_to(cluster, release):
    notes = {"meta.helm.sh/release-name": release, "meta.helm.sh/release-namespace": release}
    labels = {"app.kubernetes.io/managed-by": "Helm"}
    cluster.request("DELETE", CLASSES)
    for name in NVIDIAS:
        metadata = {"name": name, "labels": labels, "annotations": notes}
        cluster.request("POST", CLASSES, {"metadata": metadata, "spec": {}})


def billed(cluster):
    """By workload, the card-hours that have been granted."""
    rows = json.loads(cluster.sh("gpuallot usage --by workload -o json"))["rows"]
    return {row["name"]: row["granted_card_hours"] for row in rows}


def test_an_uninstall_leaves_nothing_that_blocks_a_pod(release, cluster):
    cluster.request("DELETE", PODS, params={"gracePeriodSeconds": 1})
    job = cluster.run(pod("survivor", share(2000)))
    assert cluster.create(operators.ours("member"))["spec"]["schedulingGates"]
    release.helm("uninstall")
    eventually(lambda: not release.pods("agent") and not release.pods("control"), 60)
    eventually(lambda: left_behind(cluster) == {"serviceaccount/gpuallot-sweeper"})
    assert "schedulingGates" not in cluster.pod("member")["spec"]
    cluster.run(pod("afterwards"))
    assert cluster.container_id(cluster.running("survivor")) == cluster.container_id(job)
    cluster.request("DELETE", PODS, params={"gracePeriodSeconds": 1})


def test_a_new_install_brings_simulated_cards_to_a_node_without_any(release, cluster, serves_dra):
    cluster.sh("rm -r /dev/nvidia* /run/nvidia/driver/usr")
    # Left alone, the kubelet would go on expecting the first install's plugin for five minutes.
    cluster.stop("kubelet")
    cluster.sh(f"rm {harness.CHECKPOINT} && $CLUSTER/start kubelet")
    if serves_dra:
        give_classes_to(cluster, "nvidia")
    release.helm("install", SIMULATED)
    release.settle()
    release.runtime = runtime_state(cluster)
    job = cluster.run(pod("simulated", share(4096), main={"image": GLIBC}))
    assert ("resourceClaims" in job["spec"]) == (not cluster.known_plugins()) == serves_dra
    ((part,),) = grant_of(job)["containers"].values()
    assert not part["uuid"].startswith("GPU-00000000")
    said = cluster.exec(job, "cuda-try take plain 3000 take plain 3000 2>&1")
    assert re.findall(r"3000 MiB: (.*)", said) == ["allocated", "out of memory"]


def test_nvidias_classes_are_served_only_where_they_are_our_own(dra, release, cluster):
    assert owners_of_classes(cluster) == dict.fromkeys(NVIDIAS, "nvidia")
    assert not cluster.get(SLICES)["items"]
    # The half of NVIDIA's driver that serves ComputeDomains has its API, and none of these classes.
    cluster.request("DELETE", CLASSES)
    channels = {"name": "compute-domain-default-channel.nvidia.com"}
    cluster.request("POST", CLASSES, {"metadata": channels, "spec": {}})
    domain = operators.thing("resource.nvidia.com/v1beta1", "ComputeDomain", {})
    cluster.request("POST", operators.CRDS, operators.crd(domain))
    eventually(lambda: cluster.get("/apis/resource.nvidia.com/v1beta1"))
    assert release.helm("upgrade", SIMULATED, "--dry-run=server").count("\nkind: DeviceClass") == 3
    for owner, count in (("gpuallot", 3), ("nvidia", 0)):
        give_classes_to(cluster, owner)
        planned = release.helm("upgrade", SIMULATED, "--dry-run=server")
        assert planned.count("\nkind: DeviceClass") == count


def test_helm_test_runs_the_self_test_in_a_restricted_pod(release, cluster):
    """Only new pods are judged, so the daemons run on."""
    cluster.sh("kubectl label namespace gpuallot pod-security.kubernetes.io/enforce=restricted")
    try:
        log = release.helm("test", "--logs")
    finally:
        cluster.sh("kubectl label namespace gpuallot pod-security.kubernetes.io/enforce-")
    assert re.search(r"a 30:70 split +passed", log), log
    assert re.search(r"\d+ passed, 0 failed, .* on simulated cards", log), log
    ((part,),) = grant_of(cluster.pod("gpuallot-selftest", "gpuallot"))["containers"].values()
    assert part["whole"]


def test_the_leader_policy_holds_after_a_reinstall(release, cluster):
    cluster.create(pod("late", share(100), schedulingGates=[{"name": "never"}]))
    (other,) = {name_of(each) for each in release.pods("control")} - {release.leader()}
    annotations = {GRANT: grant_text(main=[(0, 100, 0)])}
    binding = {"metadata": {"name": "late", "annotations": annotations}}
    # It began to lead when the true leader did, which a stale copy of the Lease couldn't refute.
    annotations[LEADER_SINCE] = cluster.get(LEASE)["spec"]["acquireTime"]
    request = "POST", f"{PODS}/late/binding", binding | {"target": {"name": "node1"}}
    token = release.token(other)
    eventually(lambda: "only the leading control" in (release.attempt(token, *request) or ""))
    cluster.delete("late")


def test_after_an_uninstall_no_pod_is_stranded_and_no_count_attracts_more(dra, release, cluster):
    job = cluster.running("simulated")
    cluster.offers({GPU: 2})
    # Control lifts the gate only once it has written the pod's claim.
    cluster.create(quota({"count/resourceclaims.resource.k8s.io": 0}))
    eventually(lambda: cluster.get(f"{PATHS['ResourceQuota'].format('default')}/gpus")["status"])
    cluster.create(pod("gated", share(100), schedulingGates=[{"name": "theirs"}]))
    eventually(lambda: cluster.events("gated", "GPUWaiting"))

    def gates():
        return [gate["name"] for gate in cluster.pod("gated")["spec"]["schedulingGates"]]

    # None of the pods that the uninstall makes can start yet, and it must not wait for them.
    cluster.stop("scheduler")
    release.helm("uninstall", "--timeout=30s")
    assert gates() == ["theirs", TICKET]
    others = {"nvidia.com/mig-1g.5gb": "7"}
    counts = {"capacity": others, "allocatable": others}
    cluster.request("PATCH", f"{NODES}/node1/status", {"status": counts})
    cluster.start("scheduler")
    ours = {"daemonset/gpuallot-leftover", "serviceaccount/gpuallot-sweeper"}
    eventually(lambda: left_behind(cluster) == ours)
    assert gates() == ["theirs"]
    for amounts in map(cluster.get(f"{NODES}/node1")["status"].get, counts):
        assert {name: n for name, n in amounts.items() if "/" in name and n != "0"} == others

    eventually(lambda: not release.pods("agent"), 60)
    assert cluster.container_id(cluster.running("simulated")) == cluster.container_id(job)
    registry = cluster.path("/var/lib/kubelet/plugins_registry")
    eventually(lambda: list(registry.glob("*.sock")))
    cluster.delete("simulated")
    eventually(lambda: "simulated" not in map(name_of, cluster.pods()))
    eventually(lambda: not list(registry.glob("*.sock")))
    assert owners_of_classes(cluster) == dict.fromkeys(NVIDIAS, "nvidia")


def test_the_accounts_outlive_uninstalls_that_take_the_other_crds(dra, release, cluster):
    eventually(lambda: cluster.http.get(GPU_NODES).status_code == 404)
    assert {"default/pod/job", "default/pod/simulated"} <= billed(cluster).keys()
