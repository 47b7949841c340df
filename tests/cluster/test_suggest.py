"""A tenant sizes its workloads by `suggest`, and sees its own use and nobody else's."""

import csv
import json

import pytest

from builders import GPU, deployment, pod, share
from harness import eventually
from manual import examples

# By name: the limits that it starts with, and its steps. The second block of `spiky` is gone
# before any sample, and `tight` has no room even for its context.
WORKLOADS = {
    "serve": ({GPU: 1}, "take plain 3000"),
    "spiky": (share(9000), "take plain 1000 take plain 2000 free"),
    "tight": (share(100), "take plain 1500"),
}


def running(name, limits, steps, **fields):
    main = {"image": "localhost/glibc:1", "command": f"cuda-try {steps} sleep".split()}
    return pod(name, limits, main=main, **fields)


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    cluster = shared_cluster
    cluster.use_cards(16384, 16384, 16384)
    cluster.create(*(deployment(running(name, *each)) for name, each in WORKLOADS.items()))
    cluster.create(running("secret", share(1000), "take plain 100", namespace="kube-public"))
    cluster.sh("""set -e
        kubectl create serviceaccount sizer
        kubectl create rolebinding sizer --clusterrole view --serviceaccount default:sizer
        export KUBECONFIG=$CLUSTER/sizer:$KUBECONFIG; touch $CLUSTER/sizer
        kubectl config set-credentials sizer --token $(kubectl create token sizer)
        kubectl config set-context sizer --cluster sandbox --user sizer
    """)
    yield cluster
    cluster.sh("kubectl delete deployments --all; kubectl delete rolebinding/sizer sa/sizer")
    cluster.clear()


def as_tenant(cluster, arguments):
    command = f"KUBECONFIG=$CLUSTER/sizer:$KUBECONFIG gpuallot {arguments} --context sizer"
    return cluster.sh(command, check=False)


def ask(cluster, arguments):
    result = as_tenant(cluster, f"{arguments} -o json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def suggested(cluster, name, has_been_seen):
    def seen():
        advice = ask(cluster, f"suggest deploy/{name}")
        return any(map(has_been_seen, advice["containers"])) and advice

    return eventually(seen, what=f"suggest has seen {name}")


def test_a_workload_that_takes_the_suggested_limits_is_refused_nothing(cluster):
    advice = {
        "tight": suggested(cluster, "tight", lambda each: each["refused"]),
        "serve": suggested(cluster, "serve", lambda each: (each["peakMiB"] or 0) >= 3000),
        "spiky": suggested(cluster, "spiky", lambda each: (each["peakMiB"] or 0) >= 3000),
    }
    assert not any(each["enough"] for each in advice.values())
    assert advice["tight"]["frees"] < 0 < advice["spiky"]["frees"]
    for name, (_, steps) in WORKLOADS.items():
        (container,) = advice[name]["containers"]
        main = {"image": "localhost/glibc:1", "command": f"cuda-try {steps}".split()}
        cluster.create(pod(f"{name}-sized", container["limits"], main=main, restartPolicy="Never"))
    for name, (_, steps) in WORKLOADS.items():
        eventually(lambda name=name: cluster.pod(f"{name}-sized")["status"]["phase"] == "Succeeded")
        printed = cluster.sh(f"kubectl logs {name}-sized")
        assert "refused" not in printed
        assert printed.count("MiB: allocated") == steps.count("take"), printed


def test_a_tenant_sees_its_own_use_and_nobody_elses(cluster):
    def measured():
        found = ask(cluster, "top -l app=serve")
        return (found["pods"][0]["memoryMiB"]["used"] or 0) >= 3000 and found

    (row,) = eventually(measured)["pods"]
    assert row["fraction"] == 1
    assert row["idleSeconds"] is not None
    assert ask(cluster, f"explain {row['name']}")["cards"][0]["usedMiB"] >= 3000
    report = ask(cluster, "usage --by workload")
    assert "default/deploy/serve" in [each["name"] for each in report["rows"]]
    assert "this is only default" in report["notes"][0]
    assert "kube-public" not in str(report)
    refused = as_tenant(cluster, "usage -n kube-public")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "may not read the use of namespace kube-public" in refused.stderr


def test_the_manuals_commands_run(cluster, tmp_path):
    script = "".join(each.text for each in examples("docs/usage.md") if each.test)
    # The page's month may be yet to come.
    printed = cluster.sh(f"set -e; cd {tmp_path}\n{script.replace('2027-01', '2020-01')}")
    assert all(word in printed for word in ("kube-public", "no pods", "remove nvidia.com/gpu"))
    # Earlier tests' cards are in the accounts too, at either price.
    (row,) = csv.DictReader((tmp_path / "bill.csv").read_text().splitlines())
    priced = float(row["granted_card_hours"]) - float(row["unpriced_card_hours"])
    assert 2.499 < float(row["cost"]) / priced < 4.1
