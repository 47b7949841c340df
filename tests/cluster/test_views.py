"""`top`, `explain`, `cordon` and a real Prometheus, all looking at one busy node."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import termios
from urllib.parse import urlencode

import pytest

from builders import GPU, pod, share, uuid
from extending import extender
from gpuallot.sandbox.driver import STANDARD_LAYOUT
from gpuallot.sandbox.settings import DRIVER_ROOT
from harness import EVENTS, GPUALLOT, PODS, becomes, eventually, grant_of
from manual import ROOT, run_by
from queueing import QUEUES, queue

BUSY = "cuda-try take plain 3000 busy 0 600 1000000 4 & cuda-try take plain 19000 sleep"
PROMETHEUS = "127.0.0.1:9090/api/v1"


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    """Card 0 has 4384 MiB and 40% left, card 1 is taken whole, and two pods wait."""
    cluster = shared_cluster
    cluster.use_cards(16384, 16384, agent={"reportSeconds": 1}, health={"probeSeconds": 1})
    main = {"image": "localhost/glibc:1", "command": ["sh", "-c", BUSY]}
    cluster.run(pod("busy", share(12000, 60), main=main))
    cluster.create(pod("whole", {GPU: 1}))
    cluster.running("whole")
    cluster.create(pod("large", share(8000, 20)), pod("pair", {GPU: 2}))
    cluster.unbound("large")
    cluster.unbound("pair")
    yield cluster
    cluster.clear()


def ask(cluster, arguments):
    return json.loads(cluster.sh(f"gpuallot {arguments} -o json"))


def test_top_sets_use_against_grants(cluster):
    def reported():
        found = ask(cluster, "top")
        busy = found["pods"][0]
        return busy["compute"]["used"] and 3000 < (busy["memoryMiB"]["used"] or 0) < 4000 and found

    found = eventually(reported)
    pods = {row["name"]: row for row in found["pods"]}
    assert [row["state"] for row in pods.values()] == ["granted", "waits", "waits", "granted"]
    assert pods["busy"]["memoryMiB"]["granted"] == 12000
    assert pods["whole"]["memoryMiB"] == {"total": 16384, "granted": 16384, "used": 0}
    assert found["cluster"]["states"] == {"shared": 1, "whole": 1}
    text = cluster.sh("kubectl gpuallot top --once")
    assert re.search(r"default/busy +node1:0 +█+░+ +3\.\d/12 ", text)
    assert max(map(len, text.splitlines())) <= 80


def test_the_manuals_examples_print_what_it_shows(cluster):
    assert "fit allocates" in cluster.sh(run_by(__file__, "docs/sharing.md"))
    command, _, shown = run_by(__file__, "docs/troubleshooting.md").partition("\n")
    assert cluster.sh(f"COLUMNS=80 {command.removeprefix('$ ')}").startswith(shown.strip())


def test_live_top_follows_the_cluster_and_gives_the_terminal_back(cluster):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    modes, seen = termios.tcgetattr(theirs), bytearray()

    def shows(words):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return words.encode() in seen

    command = cluster.enter("gpuallot", "top", "--interval", "0.2")
    env = cluster.env | {"TERM": "xterm", "NO_COLOR": "1"}
    with subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as top:
        try:
            eventually(lambda: shows("default/busy"))
            os.write(ours, b"psj")
            eventually(lambda: shows("s granted  j k scroll  q quit  2/4"))
            cluster.create(pod("newcomer", share(99999)))
            eventually(lambda: shows("default/newcomer"))
        finally:
            os.write(ours, b"q")
            eventually(lambda: shows("\x1b[?1049l"))
    cluster.delete("newcomer")
    assert top.returncode == 0
    assert termios.tcgetattr(theirs) == modes
    assert not re.search(rb"\x1b\[(\d+;)*3\dm", seen)
    os.close(ours)
    os.close(theirs)


def test_the_request_that_explain_offers_is_placed(cluster):
    about = ask(cluster, "explain large")
    assert about["causes"][0]["cause"] == "too little free GPU memory"
    assert about["causes"][0]["reason"].replace("%", " percent") in about["said"]
    limits = about["alternatives"][0]["limits"]["main"]
    assert limits == {"gpuallot.io/memory": "4384Mi", "gpuallot.io/compute": "20"}
    cluster.create(pod("offered", limits))
    grant = eventually(lambda: grant_of(cluster.pod("offered")))
    about = ask(cluster, "explain default/offered")
    assert about["grant"] == grant
    assert [(c["index"], c["otherShares"], c["freeMiB"]) for c in about["cards"]] == [(0, 1, 0)]
    cluster.delete("offered", gracePeriodSeconds=0)
    missing = cluster.sh("gpuallot explain large -n kube-system -o json", check=False)
    assert (missing.returncode, missing.stdout) == (2, "")
    assert "no pod large in namespace kube-system" in missing.stderr


def test_a_cordoned_card_takes_no_pod_until_it_is_opened(cluster):
    (change,) = ask(cluster, "cordon node1 0 --reason 'a fan'")["cards"]
    assert (change["uuid"], change["pods"]) == (uuid(0), ["default/busy"])
    probe = {"Pod": pod("small", share(100)), "NodeNames": ["node1"]}
    eventually(lambda: "cordoned" in str(extender(cluster, "filter", probe)))
    cluster.create(probe["Pod"])
    cluster.unbound("small", 'cordoned ("a fan")')
    assert "uncordoned" in cluster.sh(f"gpuallot uncordon node1 {uuid(0)}")
    eventually(lambda: grant_of(cluster.pod("small")))
    cluster.delete("small", gracePeriodSeconds=0)
    assert cluster.running("busy")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_tenant_sees_its_own_and_a_viewer_sees_all(cluster):
    cluster.sh("""set -e
        for who in tenant viewer; do
          kubectl create serviceaccount $who
          export KUBECONFIG=$CLUSTER/people:$KUBECONFIG; touch $CLUSTER/people
          kubectl config set-credentials $who --token $(kubectl create token $who)
          kubectl config set-context $who --cluster sandbox --user $who
        done
        kubectl create role tenant --verb get,list --resource pods
        kubectl create rolebinding tenant --role tenant --serviceaccount default:tenant
        kubectl create clusterrolebinding viewer --clusterrole gpuallot-viewer \
          --serviceaccount default:viewer
    """)

    def run(who, arguments):
        command = f"KUBECONFIG=$CLUSTER/people:$KUBECONFIG gpuallot {arguments} --context {who}"
        return cluster.sh(f"COLUMNS=300 {command}", check=False)

    eventually(lambda: "default/busy" in run("tenant", "top").stdout)
    # Its last try may have met a pod or a cordon of an earlier test.

    def current_word():
        told = run("tenant", "explain large").stdout
        cluster.nudge("large")
        return "4384 MiB and 40 percent compute free" in told and told

    told = eventually(current_word)
    assert "you may list the pods of default only" in told
    refused = run("tenant", "cordon node1 0")
    assert refused.returncode == 2
    assert "forbidden" in refused.stderr
    checks = json.loads(run("tenant", "doctor -o json").stdout)["checks"]
    assert {check["result"] for check in checks} == {"skipped"}
    checks = json.loads(run("viewer", "doctor -o json").stdout)["checks"]
    results = {check["name"]: check["result"] for check in checks}
    assert (results["install"], results["nri"], results["webhook"]) == ("ok", "ok", "skipped")


def test_a_gang_is_explained_to_an_operator_and_to_its_tenant(cluster):
    """After the test that makes the tenant, who may read pods and no Job."""
    cluster.sh(f"""set -e
        kubectl create role listener --verb list --resource events
        kubectl create rolebinding listener --role listener --serviceaccount default:tenant
        kubectl create -f {ROOT}/examples/gang.yaml
    """)
    try:
        eventually(lambda: len(cluster.get(PODS, labelSelector="job-name=ddp")["items"]) == 2)
        eventually(lambda: cluster.get(EVENTS, fieldSelector="reason=JobWaiting")["items"])
        command, _, shown = run_by(__file__, "docs/training.md").partition("\n")
        printed = cluster.sh(f"COLUMNS=100 {command.removeprefix('$ ')}")
        assert re.match("(?s:.*)".join(map(re.escape, shown.split("...\n"))), printed), printed
        (gang,) = ask(cluster, "top gangs")["gangs"]
        assert (gang["name"], gang["state"], gang["pods"], gang["cards"]) == ("ddp", "waits", 2, 0)
        assert cluster.sh("kubectl_complete-gpuallot explain gang/").split()[0] == "gang/ddp"
        as_tenant = "KUBECONFIG=$CLUSTER/people:$KUBECONFIG gpuallot explain --context tenant"
        (gang,) = json.loads(cluster.sh(f"{as_tenant} job/ddp -o json"))["gangs"]
        assert (gang["members"]["exist"], gang["inTheWay"]) == (2, [])
        assert "The gang default/ddp waits" in gang["said"]
    finally:
        cluster.sh("kubectl delete job ddp")


@pytest.fixture
def prometheus(cluster, unavailable, tmp_path):
    if not (program := shutil.which("prometheus")):
        unavailable("this needs prometheus")
    rules = subprocess.check_output([*GPUALLOT, "monitoring", "alerts"], text=True)
    (tmp_path / "rules.yaml").write_text(rules)
    job = {"job_name": "gpuallot", "honor_labels": True}
    job["static_configs"] = [{"targets": ["127.0.0.1:9400", "127.0.0.1:9395"]}]
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
    config |= {"rule_files": ["rules.yaml"], "scrape_configs": [job]}
    (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
    script = f"""
        {program} --config.file {tmp_path}/prometheus.yaml --storage.tsdb.path {tmp_path}/data \
          --web.listen-address 127.0.0.1:9090 2>{tmp_path}/log &
        read -r line; kill $!; wait
    """

    def get(path, **params):
        answer = cluster.fetch(f"'{PROMETHEUS}/{path}?{urlencode(params)}'")
        assert answer, f"Prometheus refused {params}"
        return json.loads(answer)["data"]

    with subprocess.Popen(cluster.enter("sh", "-c", script), stdin=subprocess.PIPE):
        yield get


def test_every_panel_and_rule_works_in_a_real_prometheus(cluster, prometheus):
    def values(expression):
        return [float(r["value"][1]) for r in prometheus("query", query=expression)["result"]]

    def rules():
        return [rule for group in prometheus("rules")["groups"] for rule in group["rules"]]

    main = {
        "image": "localhost/glibc:1",
        "command": ["cuda-try", "take", "plain", "100", "sleep"],
        "env": [
            {"name": "LD_LIBRARY_PATH", "value": f"{DRIVER_ROOT}/{STANDARD_LAYOUT[0]}"},
            {"name": "CUDA_VISIBLE_DEVICES", "value": uuid(0)},
        ],
        "securityContext": {"privileged": True},
        "volumeMounts": [{"name": "driver", "mountPath": str(DRIVER_ROOT)}],
    }
    driver = {"name": "driver", "hostPath": {"path": str(DRIVER_ROOT)}}
    cluster.run(pod("stray", main=main, volumes=[driver]))
    cluster.inject(1, "xid 95", "wants-reset")
    cluster.request("POST", QUEUES, queue("idle"))
    try:
        dashboard = json.loads(subprocess.check_output([*GPUALLOT, "monitoring", "dashboard"]))
        for panel in dashboard["panels"]:
            for target in panel.get("targets", ()):
                query = re.sub(r"\$[a-z]+", ".*", target["expr"].replace("$__rate_interval", "1m"))
                eventually(lambda query=query: values(query), what=query)
        eventually(lambda: values("sum(gpuallot_waiting_pods)") == [2])
        becomes(lambda: values('gpuallot_waiting_pods{reason="memory"}'), [1])
        assert 0 < values("gpuallot_stranded_memory_bytes")[0] <= 4384 * 2**20
        assert values('gpuallot_decision_duration_seconds_count{step="bind"}')[0] >= 2
        alerts = {"GPUAllotCardUnhealthy", "GPUAllotUseWithoutGrant"}
        eventually(
            lambda: alerts <= {a["labels"]["alertname"] for a in prometheus("alerts")["alerts"]}
        )
        becomes(lambda: {rule["health"] for rule in rules()}, {"ok"})
        for name in {n for rule in rules() for n in re.findall(r"gpuallot_\w+", rule["query"])}:
            eventually(lambda name=name: values(name), what=name)
    finally:
        cluster.request("DELETE", QUEUES)
        cluster.end("whole")
        cluster.reset_card(1, "repair")
    for probe in ("healthz", "readyz"):
        assert cluster.fetch(f"10.99.0.1:9395/{probe}") == "ok\n"
