"""The accounts through kills and changes of leader, and what a tenant may read of them."""

import base64
import json
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec
import pytest

from builders import GPU, pod, share
from gpuallot.accounting.head import Head
from gpuallot.accounting.packing import pack, unpack
from gpuallot.accounting.periods import Key, period_of
from gpuallot.accounting.query import Accounts
from gpuallot.accounting.tenants import NamespaceUse
from gpuallot.model.stored_use import GPUAccount
from harness import PATHS, eventually, samples_of

API = "/apis/gpuallot.io/v1alpha1"
HEAD = f"{API}/gpuaccounts/head"
LOST_MODEL = "Card of a dead node"
BUSY = {"image": "localhost/glibc:1", "command": ["cuda-try", "busy", "0", "600", "5000000", "0"]}
READ = """
import asyncio, pathlib, time, msgspec
from gpuallot.kube.accounts import read_accounts, read_use
from gpuallot.kube.client import Client
async def main():
    client = Client.connect(pathlib.Path("/run/cluster/{kubeconfig}"))
    accounts = await read_accounts(client, since={since}, now=time.time(), namespace={namespace!r})
    print(msgspec.json.encode([accounts, await read_use(client, {namespace!r})]).decode())
    await client.close()
asyncio.run(main())
"""


def read(cluster, since, *, kubeconfig="kubeconfig", namespace=None):
    text = cluster.python(READ.format(since=since, kubeconfig=kubeconfig, namespace=namespace))
    return msgspec.json.decode(text, type=tuple[Accounts, list[NamespaceUse]])


def head_of(cluster):
    return unpack(
        msgspec.json.decode(cluster.http.get(HEAD).content, type=GPUAccount).spec.data, Head
    )


def await_commit(cluster):
    now = time.time()
    eventually(lambda: head_of(cluster).through > now, what="the accounts are stored")


def seconds_of(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def bound_at(cluster, name, namespace):
    conditions = cluster.pod(name, namespace)["status"].get("conditions", ())
    bound = [c for c in conditions if c["type"] == "PodScheduled" and c["status"] == "True"]
    assert bound, conditions
    return seconds_of(bound[0]["lastTransitionTime"])


def sign_in(cluster, namespace, role):
    """Make the kubeconfig `tenant`, with only that role there. Returns its variable."""
    cluster.sh(f"""set -e
        kubectl -n {namespace} create rolebinding tenant --clusterrole {role} \
          --serviceaccount {namespace}:default
        token=$(kubectl -n {namespace} create token default)
        cp $CLUSTER/kubeconfig $CLUSTER/tenant; export KUBECONFIG=$CLUSTER/tenant
        kubectl config set-credentials tenant --token $token
        kubectl config set-context --current --user tenant --namespace {namespace}
    """)
    return "KUBECONFIG=$CLUSTER/tenant"


@pytest.fixture
def namespace(cluster):
    name = f"team-{time.time_ns()}"
    cluster.create({"kind": "Namespace", "metadata": {"name": name}})
    eventually(lambda: cluster.get(f"/api/v1/namespaces/{name}/serviceaccounts/default"))
    yield name
    cluster.request("DELETE", PATHS["Pod"].format(name), params={"gracePeriodSeconds": 0})
    cluster.request("DELETE", f"/api/v1/namespaces/{name}")


@contextmanager
def second_control(cluster):
    """A replica on another host, which follows the Lease `turns`. Gives its metrics' reader."""
    config = json.loads(cluster.path("/run/cluster/gpuallot.yaml").read_text())
    ports = {"webhookPort": 9543, "extenderPort": 9544, "metricsPort": 9545}
    config["control"] = config.get("control", {}) | ports | {"leaderLease": "turns"}
    cluster.path("/run/cluster/second.yaml").write_text(json.dumps(config))
    pid = cluster.sh(
        "cd $CLUSTER; setsid unshare -u sh -c 'busybox hostname second; exec gpuallot control "
        "--config second.yaml --kubeconfig gpuallot-control.kubeconfig' >second.log 2>&1 & echo $!"
    )
    try:
        yield lambda: cluster.fetch("127.0.0.1:9545/metrics")
    finally:
        cluster.sh(f"kill -s KILL {pid}")
    assert "Traceback" not in cluster.log("second"), cluster.log("second")


@contextmanager
def holding_the_lease(cluster):
    """Renew it for the second control, as the scheduler in its pod would."""
    path, done = f"{PATHS['Lease']}/turns", threading.Event()

    def renew():
        while not done.wait(1):
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            cluster.request("PATCH", path, {"spec": {"renewTime": now}})

    spec = {"holderIdentity": "second_1"}
    cluster.create({"kind": "Lease", "metadata": {"name": "turns"}, "spec": spec})
    (thread := threading.Thread(target=renew)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        cluster.request("DELETE", path)


def test_time_is_counted_once_through_kills_and_a_change_of_leader(cluster, namespace, add_node):
    cluster.use_cards(16384, 16384)
    began = time.time()
    # Its agent never reports.
    add_node("dead", *[{"memoryMiB": 16384, "model": LOST_MODEL}] * 16)
    cards = {"stranded": 12, "whole": 1, "quarter": 0.25, "unseen": 0.125, "orphan": 0.25}
    for name, limits in {
        "stranded": {GPU: 12},
        "whole": {GPU: 1},
        "quarter": share(4096),
        "unseen": share(2048),
        "orphan": share(1024, 25),
    }.items():
        place = {"name": "dead"} if name == "stranded" else {"kubernetes.io/hostname": "node1"}
        main = BUSY if name == "quarter" else None
        made = pod(name, limits, namespace=namespace, main=main, nodeSelector=place)
        made["metadata"]["labels"] = {"cost-centre": "7" if name == "whole" else "8"}
        cluster.create(made)
    starts = {n: eventually(lambda n=n: bound_at(cluster, n, namespace)) for n in cards}
    ends = {}

    def delete(name):
        path = f"{PATHS['Pod'].format(namespace)}/{name}"
        cluster.request("DELETE", path, params={"gracePeriodSeconds": 0})
        ends[name] = time.time()

    for name in cards.keys() - {"stranded"}:
        cluster.running(name, namespace)
    cluster.stop("control")
    delete("unseen")
    report = f"{API}/gpureports/node1"
    eventually(
        lambda: any(
            p["name"] == "unseen" and p.get("ended") for p in cluster.get(report)["spec"]["pods"]
        )
    )
    cluster.stop("agent")
    cluster.start("control")
    with second_control(cluster) as metrics:
        eventually(lambda: cluster.fetch("127.0.0.1:9444/readyz") == "ok\n")
        eventually(lambda: cluster.fetch("127.0.0.1:9544/readyz") == "ok\n")
        delete("orphan")
        cluster.start("agent")
        with holding_the_lease(cluster):
            # The first has no election, so it goes on writing as a deposed leader might.
            await_commit(cluster)
            cluster.stop("control")
            name = "gpuallot_account_granted_card_seconds_total"
            eventually(lambda: samples_of(metrics(), name, namespace=namespace, model=LOST_MODEL))
    cluster.start("control")
    # The API server gives a binding's time in whole seconds, which must be under 1% of the count.
    eventually(lambda: head_of(cluster).through > max(starts.values()) + 16)

    accounts, _ = read(cluster, began)
    assert not accounts.gaps
    *stored, _unstored = accounts.periods
    assert [each.start for each in stored[1:]] == [each.end for each in stored[:-1]]
    until = stored[-1].end
    counted = {name: cards[name] * (ends.get(name, until) - starts[name]) for name in cards}
    found = accounts.totals("workload", 0, until)
    granted = {name: found[f"{namespace}/pod/{name}"].granted for name in cards}
    assert sum(granted.values()) == pytest.approx(sum(counted.values()), rel=0.01)
    for name in cards:
        slack = cards[name] * (1 + (name in ends)) + 0.01
        assert granted[name] == pytest.approx(counted[name], abs=slack)
    assert found[f"{namespace}/pod/quarter"].busy > 0
    assert found[f"{namespace}/pod/whole"].busy == 0
    assert accounts.totals("label:cost-centre", 0, until)["7"].granted == pytest.approx(
        granted["whole"]
    )

    created = seconds_of(cluster.get(f"{API}/gpunodes/dead")["metadata"]["creationTimestamp"])
    free = 16 * (starts["stranded"] - created) + 4 * (until - starts["stranded"])
    capacity = accounts.capacity(0, until)[LOST_MODEL]
    assert granted["stranded"] + free == pytest.approx(capacity, abs=0.1)
    later = stored[1].start
    assert accounts.capacity(later, until)["NVIDIA A100"] == pytest.approx(
        2 * (until - later), abs=0.1
    )


def test_a_tenant_reads_its_own_use_and_no_other_and_can_write_none(cluster, namespace):
    cluster.use_cards(16384)
    began = time.time()
    cluster.create(pod("neighbour", share(4096), main=BUSY))
    cluster.create(pod("mine", share(4096), namespace=namespace, main=BUSY))
    tenant = sign_in(cluster, namespace, "edit")

    def measured():
        accounts, uses = read(cluster, began, kubeconfig="tenant", namespace=namespace)
        assert uses
        (use,) = uses
        assert any(peak.tally.peak_mib for peak in use.peaks)
        assert "node1" in use.reports
        assert use.reports["node1"].cards
        return accounts, use

    accounts, use = eventually(measured)
    times = accounts.totals("workload", 0, accounts.now)
    held = 0.25 * (accounts.now - bound_at(cluster, "mine", namespace))
    assert {name: each.granted for name, each in times.items()} == {
        f"{namespace}/pod/mine": pytest.approx(held, abs=0.26)
    }
    assert accounts.capacity(0, accounts.now) is None
    assert [tally.name for tally in use.reports["node1"].pods] == ["mine"]
    assert use.reports["node1"].cards[0].memory_mib is None
    assert b"neighbour" not in msgspec.json.encode([accounts, use])

    for forbidden in (
        "get gpuusages -n default",
        "get gpuusages -A",
        "get gpuaccounts",
        "get gpureports",
        "delete gpuusage current",
        """patch gpuusage current --type merge -p '{"spec": {"periods": []}}'""",
    ):
        answer = cluster.sh(f"{tenant} kubectl {forbidden}", check=False)
        assert "Forbidden" in answer.stderr, forbidden


@pytest.mark.long
def test_a_later_format_is_left_alone_and_periods_outlive_a_deleted_head(cluster, namespace):
    def store(name, version, data):
        metadata = {"name": name, "labels": {"gpuallot.io/needed-until": str(10**11)}}
        spec = {"version": version, "data": base64.b64encode(data).decode()}
        kind = {"apiVersion": "gpuallot.io/v1alpha1", "kind": "GPUAccount"}
        return cluster.request(
            "POST", f"{API}/gpuaccounts", kind | {"metadata": metadata, "spec": spec}
        )

    cluster.stop("control")
    cluster.request("DELETE", f"{API}/gpuaccounts")
    now, rows = time.time(), {Key(namespace, "", "job/old", "A100", ""): (7_200_000, 3_600_000)}
    store("period-old", 1, pack(period_of(rows, start=now - 9 * 3600, end=now, capacity={})))
    later = store("head", 2, b"of a later release")
    cluster.start("control")
    eventually(lambda: "its format has version 2" in cluster.log("control"))
    assert "has version 2" in json.loads(cluster.sh("gpuallot usage -o json"))["notes"][0]
    assert cluster.get(HEAD) == later

    cluster.request("DELETE", HEAD)
    cluster.restart("control", ready=False)
    tenant = sign_in(cluster, namespace, "view")
    eventually(lambda: cluster.get(f"{API}/namespaces/{namespace}/gpuusages/history"))
    row = {"name": namespace, "granted_card_hours": 2, "busy_card_hours": 1}
    assert row in json.loads(cluster.sh("gpuallot usage -o json"))["rows"]
    assert json.loads(cluster.sh(f"{tenant} gpuallot usage -o json"))["rows"] == [row]


@pytest.mark.long
def test_no_part_outlives_a_head_that_got_no_answer(cluster):
    hooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    rule = {"apiGroups": ["gpuallot.io"], "apiVersions": ["*"], "resources": ["gpuaccounts"]}
    nobody = {
        "name": "nobody.example.com",
        "clientConfig": {"url": "https://127.0.0.1:1/"},
        "rules": [rule | {"operations": ["UPDATE"]}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }

    def strays():
        names = {each["metadata"]["name"] for each in cluster.get(f"{API}/gpuaccounts")["items"]}
        return names - {"head", *head_of(cluster).parts}

    await_commit(cluster)
    cluster.request("POST", hooks, {"metadata": {"name": "nobody"}, "webhooks": [nobody]})
    try:
        eventually(lambda: len(strays()) > 1 and "accounts not stored" in cluster.log("control"))
    finally:
        cluster.request("DELETE", f"{hooks}/nobody")
    await_commit(cluster)
    eventually(lambda: not strays())
