"""Queues on the real API server and scheduler: validation, limits, status, and reclaim."""

import json
import subprocess
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import yaml

from builders import GPU, pod, share
from harness import GPUALLOT, PODS, RefusedError, eventually, grant_of, samples_of
from manual import blocks
from queueing import QUEUE, QUEUES, labelled_pod, queue

OTHERS = {"nodeSelector": {"test": "other"}}


@pytest.fixture
def add_queues(cluster):
    """Returns once control has written each one's status, and so holds pods to it."""

    def add(*queues):
        for each in queues:
            cluster.request("POST", QUEUES, each)
        eventually(lambda: all("status" in each for each in cluster.get(QUEUES)["items"]))

    yield add
    cluster.request("DELETE", QUEUES)


def status_of(cluster, name):
    return cluster.get(f"{QUEUES}/{name}")["status"]


def await_status(cluster, name, **figures):
    def check():
        status = status_of(cluster, name)
        assert {key: status[key] for key in figures} == figures
        return status

    return eventually(check, what=f"the status of queue {name}")


def await_grant(cluster, name, namespace="default"):
    eventually(lambda: grant_of(cluster.pod(name, namespace)), what=f"{name} has cards")


def test_a_bad_queue_is_refused_or_reported_with_the_cause(cluster, add_node, add_queues):
    def reason(name):
        (condition,) = status_of(cluster, name)["conditions"]
        return condition["reason"]

    for bad, cause in (
        (queue("a", 2.5, limit=2), "limit.cards is under quota.cards"),
        (queue("a", {"models": {"H100": 3}}, limit=2), "limit.cards is under a model's quota"),
        (queue("a", {"models": {"T4": 2}}, limit={"models": {"T4": 1.5}}), "a model's limit"),
        (queue("a", {}), "give cards, models or both"),
        (queue("a", None), "spec.quota: Required"),
        (queue("a", -1), "greater than or equal to 0"),
        (queue("a", weight=0), "spec.weight"),
        (queue("a", parent="a"), "its own parent"),
        (queue("a", namespaces=["*"]), r"spec.namespaces\[0\]"),
    ):
        with pytest.raises(RefusedError, match=cause):
            cluster.request("POST", QUEUES, bad)
    add_queues(
        *(each for text in blocks("docs/teams.md", "yaml") for each in yaml.safe_load_all(text)),
        queue("a", parent="b"),
        queue("b", parent="a"),
        queue("orphan", parent="gone"),
        queue("greedy", 500, limit={"cards": 500, "models": {"T4": 1}}),
    )
    reasons = {"a": "Cycle", "orphan": "MissingParent", "greedy": "QuotaBeyondCluster"}
    eventually(lambda: {name: reason(name) for name in reasons} == reasons)
    row = cluster.sh("kubectl get gpuqueue greedy --no-headers").split()
    assert row[:7] == ["greedy", "500", "500", "0", "0", "0", "False"]
    add_node("a", *[10000] * 6)
    cluster.request("PATCH", f"{QUEUES}/greedy", {"spec": {"quota": {"cards": 1}}})
    eventually(lambda: {reason(name) for name in ("greedy", "vision", "speech")} == {"Valid"})


def test_a_limit_holds_however_a_pod_comes_and_lifts_when_it_eases(cluster, add_node, add_queues):
    add_node("a", 10000, 10000)
    add_node("b", 10000, 10000)
    add_queues(queue("mine", 0.1, limit=0.3, namespaces=["default"]), queue("theirs", 1))
    cluster.create(pod("tenth", share(1000), nodeSelector={"name": "a"}))
    cluster.create(pod("fifth", share(100, 20), nodeSelector={"name": "a"}))
    await_grant(cluster, "tenth")
    await_grant(cluster, "fifth")
    cluster.create(
        pod("more", share(1000), nodeSelector={"name": "b"}),
        pod("pinned", share(2000), nodeName="b"),
        labelled_pod("thief", {GPU: 1}, {QUEUE: "theirs"}, **OTHERS),
        labelled_pod("forger", {GPU: 1}, {"kueue.x-k8s.io/managed": "true"}, **OTHERS),
    )
    cluster.unbound("more", 'needs 0.1 cards, and queue "mine" has a limit of 0.3 cards with 0.3')
    cluster.held("pinned", 'queue "mine" has a limit of 0.3 cards')
    # Whole cards wait behind a gate, so that no autoscaler buys a node for them.
    cluster.held("thief", 'queue "theirs" doesn\'t list the namespace "default"')
    cluster.held("forger", 'queue "mine" has a limit')
    with pytest.raises(RefusedError, match="queue can't change"):
        cluster.request("PATCH", f"{PODS}/tenth", {"metadata": {"labels": {QUEUE: "theirs"}}})
    await_status(cluster, "mine", quota=0.1, granted=0.3, borrowed=0.2, waiting=3)
    page = cluster.fetch("127.0.0.1:9395/metrics")
    assert samples_of(page, "gpuallot_queue_borrowed_cards", queue="mine")[0][1] == 0.2
    # The room comes free on another node than the one that these wait for.
    cluster.delete("pinned", gracePeriodSeconds=0)
    cluster.delete("tenth", gracePeriodSeconds=0)
    await_grant(cluster, "more")
    cluster.request("PATCH", f"{QUEUES}/mine", {"spec": {"limit": {"cards": 1.3}}})
    await_grant(cluster, "forger")
    # Shrinking evicts nobody, and without Queues their label means nothing.
    nothing = {"quota": {"cards": 0}, "limit": {"cards": 0}}
    cluster.request("PATCH", f"{QUEUES}/mine", {"spec": nothing})
    await_status(cluster, "mine", granted=1.3, borrowed=1.3)
    cluster.request("DELETE", QUEUES)
    await_grant(cluster, "thief")
    assert not [p for p in cluster.pods() if "deletionTimestamp" in p["metadata"]]


def test_control_works_until_an_upgrade_brings_the_crd(cluster, add_node, add_queues):
    crds = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
    crd = cluster.get(f"{crds}/queues.gpuallot.io")
    add_node("a", 10000)
    cluster.request("DELETE", f"{crds}/queues.gpuallot.io")
    try:
        eventually(lambda: cluster.http.get(f"{crds}/queues.gpuallot.io").is_error)
        cluster.restart("control")
        cluster.create(pod("before", share(5000), **OTHERS))
        await_grant(cluster, "before")
    finally:
        cluster.request("POST", crds, crd | {"metadata": {"name": "queues.gpuallot.io"}})
        eventually(lambda: cluster.get(QUEUES))
    add_queues(queue("late", limit=0.5, namespaces=["default"]))
    cluster.create(pod("after", share(100), **OTHERS))
    cluster.unbound("after", "has a limit of 0.5 cards with 0.5 cards used")


TEAMS = {"red": 4, "green": 4, "blue": 8}
# In order of arrival, ten seconds apart in the replay. A name starts with its team's.
JOBS = {"red-1": 8, "green-1": 4, "green-2": 4, "blue-1": 2, "red-2": 2, "blue-2": 4}


def team_of(job):
    return job.partition("-")[0]


def replayed(folder):
    """After each arrival: the cards that each team holds, and its jobs that have been evicted."""
    rows = (
        f"2026-01-01 00:00:{10 * number:02},9000,{cards},{team_of(job)}\n"
        for number, (job, cards) in enumerate(JOBS.items())
    )
    (folder / "jobs.csv").write_text("timestamp,duration,num_gpus,cluster\n" + "".join(rows))
    rows = (f"{team},1,{quota}\n" for team, quota in TEAMS.items())
    (folder / "teams.csv").write_text("vc,node num,quota\n" + "".join(rows))
    files = "--jobs", "jobs.csv", "--teams", "teams.csv"
    command = [*GPUALLOT, "replay", *files, "--nodes", "2", "--min-run-seconds", "0", "-o", "json"]
    jobs = json.loads(subprocess.check_output(command, cwd=folder))["jobs"]
    runs = [(team_of(list(JOBS)[job["row"]]), run) for job in jobs for run in job["runs"]]
    for now in range(5, 10 * len(JOBS), 10):
        held = Counter()
        for team, run in runs:
            held[team] += sum(run["nodes"].values()) if run["start"] < now < run["end"] else 0
        yield +held, Counter(team for team, run in runs if run["end"] < now)


@contextmanager
def change_of_leader_while_red_lingers(cluster):
    """The old leader leaves a history that the new one couldn't have summed by itself."""
    cluster.request("PATCH", f"{PODS}/red-1", {"metadata": {"finalizers": ["example.com/hold"]}})
    try:
        yield
        (event,) = eventually(lambda: cluster.events("red-1", "Preempted"))
        assert "default/blue-2 of queue blue" in event
        history = status_of(cluster, "blue")["history"] | {"cards": 5}
        cluster.stop("control")
        cluster.request("PATCH", f"{QUEUES}/blue/status", {"status": {"history": history}})
        cluster.restart("control")
    finally:
        cluster.request("PATCH", f"{PODS}/red-1", {"metadata": {"finalizers": None}})


def test_three_teams_borrow_and_reclaim_as_replayed_also_under_a_new_leader(
    cluster, add_node, add_queues, tmp_path
):
    made, evicted = [], Counter()

    def submit(job):
        labels, spec = {QUEUE: team_of(job)}, {"terminationGracePeriodSeconds": 0, **OTHERS}
        cluster.create(labelled_pod(job, {GPU: JOBS[job]}, labels, **spec))

    def state():
        """Makes evicted pods again, as their controllers would."""
        pods, held = {each["metadata"]["name"]: each for each in cluster.pods()}, Counter()
        for job in made:
            if job not in pods:
                evicted[team_of(job)] += 1
                submit(job)
            elif grant_of(pods[job]):
                held[team_of(job)] += JOBS[job]
        return held, evicted

    for name in "ab":
        add_node(name, *[10000] * 8)
    add_queues(*(queue(team, quota, namespaces=["default"]) for team, quota in TEAMS.items()))
    for job, predicted in zip(JOBS, replayed(tmp_path), strict=True):
        made.append(job)
        with change_of_leader_while_red_lingers(cluster) if job == "blue-2" else nullcontext():
            submit(job)
        eventually(lambda predicted=predicted: state() == predicted, 30, f"{predicted} after {job}")
    assert state() == ({"red": 2, "green": 8, "blue": 6}, {"green": 1, "red": 1})
    await_status(cluster, "green", granted=8, borrowed=4, waiting=0)
    await_status(cluster, "red", granted=2, borrowed=0, waiting=1)
    page = cluster.fetch("127.0.0.1:9395/metrics")
    assert 4.9 < samples_of(page, "gpuallot_queue_history_cards", queue="blue")[0][1] < 5.1
