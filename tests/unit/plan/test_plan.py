"""`gpuallot plan` and the readers behind it, through the command line."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from builders import (
    GPU,
    GRANT,
    card_indices,
    container,
    deployment,
    gpu_node,
    grant_text,
    pod,
    quota,
    share,
    uuid,
)
from gpuallot.files.documents import read_documents
from gpuallot.files.text import MAX_BYTES, InputError
from gpuallot.sandbox import examples


def node(name, labels=None, taints=(), **allocatable):
    metadata = {"name": name, "labels": labels or {}}
    status = {"allocatable": {"cpu": 8, "memory": "16Gi"} | allocatable}
    return {
        "kind": "Node",
        "metadata": metadata,
        "spec": {"taints": list(taints)},
        "status": status,
    }


def test_the_json_has_every_key_and_nothing_else(run):
    status, output, _ = run(
        "plan", examples() / "node.yaml", examples() / "tkestack.yaml", "-o", "json"
    )
    first, _, third = json.loads(output)["pods"]
    assert status == 0
    assert first == {
        "name": "train-1",
        "namespace": "default",
        "outcome": "placed",
        "node": "node1",
        "grant": json.loads(grant_text(main=[(1, 6400, 60)])),
        "reason": None,
    }
    assert (third["outcome"], third["node"], third["grant"]) == ("waits", None, None)
    assert "4619 MiB and 40% compute free" in third["reason"]


@pytest.mark.parametrize(
    ("example", "summary"),
    [("tkestack", "2 placed, 1 waiting"), ("no-gpu", "2 placed, 0"), ("dialects", "4 placed, 0")],
)
def test_the_examples_do_what_their_comments_say(run, example, summary):
    assert summary in run("plan", examples() / "node.yaml", examples() / f"{example}.yaml")[1]


def test_a_waiting_pod_has_its_nearest_nodes_in_full_and_every_other_cause_counted(plan):
    sizes = {"a": 4000, "b": 7000, "c": 5000, "d": 6000, "e": 3000}
    small = [gpu_node(mib, name=name) for name, mib in sizes.items()]
    by_kubelet = gpu_node(20000, name="f", decider="kubelet")
    without_cpu = [each for n in "ghij" for each in (gpu_node(20000, name=n), node(n, cpu=1))]
    tainted = node("k", taints=[{"key": "busy", "effect": "NoSchedule"}])
    asker = pod("p", share(9000) | {"cpu": 2})
    reason = plan(*small, by_kubelet, *without_cpu, tainted, node("l"), asker)["p"]["reason"]
    assert re.findall(r"(?:^|; )(\w): ", reason) == ["b", "d", "c"]
    assert reason.endswith(
        "; 2 more nodes: too little free GPU memory"
        "; 1 more node: agent-only nodes take plain whole cards only"
        "; 4 more nodes: too little CPU or RAM"
        "; 1 more node: not selected or not tolerated"
        "; 1 more node: no cards"
    )


def test_of_two_quotas_with_one_name_the_later_counts(plan):
    strict, loose = (quota({"limits.gpuallot.io/memory": size}) for size in ("1Gi", "8Gi"))
    assert plan(gpu_node(9000), strict, loose, pod("p", share(4000)))["p"]["outcome"] == "placed"


def test_residents_count_wherever_they_stand_and_finished_pods_do_not(plan):
    def resident(name, card):
        annotations = {GRANT: grant_text(main=[(card, 9000, 0)])}
        return pod(name, share(9000), annotations=annotations, nodeName="node1")

    done = resident("done", 1) | {"status": {"phase": "Succeeded"}}
    copied = pod("copied", share(9000), annotations={GRANT: grant_text(main=[(0, 9000, 0)])})
    outcomes = plan(
        gpu_node(10000, 10000), copied, pod("late", share(9000)), resident("old", 0), done
    )
    assert list(outcomes) == ["copied", "late"]
    assert card_indices(outcomes["copied"]["grant"]) == [1]
    assert outcomes["late"]["outcome"] == "waits"


def test_node_name_pins_a_pod(plan):
    nodes = gpu_node(10000, name="a"), gpu_node(10000, name="b")
    pods = [pod(name, {GPU: 1}, nodeName=target) for name, target in ("xb", "yb", "zc")]
    outcomes = plan(*nodes, *pods)
    assert [o["node"] for o in outcomes.values()] == ["b", None, None]
    assert '"c", is not among the nodes' in outcomes["z"]["reason"]


@pytest.mark.parametrize(
    ("policy", "nodes"), [("pack", "aaaa"), ("fit", "aaaa"), ("spread", "abab")]
)
def test_policies_among_nodes(plan, policy, nodes):
    template = pod("d", share(1000), annotations={"gpuallot.io/policy": policy})
    outcomes = plan(
        gpu_node(8000, 8000, name="b"), gpu_node(8000, 8000, name="a"), deployment(template, 4)
    )
    assert list(outcomes) == ["d-0", "d-1", "d-2", "d-3"]
    assert "".join(o["node"] for o in outcomes.values()) == nodes


def test_every_kind_of_workload_and_list(plan):
    template = {"template": {"spec": pod("t", share(1))["spec"]}}

    def workload(kind, **spec):
        return {"kind": kind, "metadata": {"name": kind.lower(), "namespace": "ml"}, "spec": spec}

    items = [
        workload("StatefulSet", replicas=2, **template),
        workload("ReplicaSet", replicas=0, **template),
        workload("Job", parallelism=5, completions=2, **template),
        workload("CronJob", jobTemplate={"spec": template}),
        workload("DaemonSet", **template),
        {"kind": "Service", "metadata": {"name": "ignored"}},
    ]
    bare = {key: value for key, value in pod("listed").items() if key != "kind"}
    lists = {"kind": "List", "items": items}, {"kind": "PodList", "items": [bare]}
    outcomes = plan(*lists, gpu_node(100, name="a"), gpu_node(100, name="b"))
    assert list(outcomes) == [
        *("statefulset-0", "statefulset-1", "job-0", "job-1", "cronjob-0"),
        *("daemonset-0", "daemonset-1", "listed"),
    ]
    assert (outcomes["daemonset-1"]["node"], outcomes["job-0"]["namespace"]) == ("b", "ml")


def test_a_dump_counts_a_workloads_pods_once(plan):
    owner, owned = deployment(pod("web", share(1))), pod("web-abc", share(1))
    owner["metadata"]["uid"] = "1"
    owned["metadata"]["ownerReferences"] = [{"kind": "Deployment", "uid": "1"}]
    assert list(plan(gpu_node(100), owner, owned)) == ["web-abc"]


def test_a_dump_without_replica_sets_or_with_ended_jobs_invents_no_pods(plan):
    owner, owned = deployment(pod("web", share(1))), pod("web-1-abc", share(1))
    owner["metadata"]["uid"] = "1"
    owned["metadata"] |= {"labels": {"app": "web"}, "ownerReferences": [{"uid": "absent"}]}
    job = {
        "kind": "Job",
        "metadata": {"name": "j"},
        "spec": {"template": owner["spec"]["template"]},
    }
    ended = job | {"status": {"conditions": [{"type": "Complete"}]}}
    assert list(plan(gpu_node(100), owner, owned, ended)) == ["web-1-abc"]


def test_a_gpu_resource_that_nothing_serves_makes_a_pod_wait(plan):
    typo, other = {GPU: 1, "nvidia.com/gpu-mem": 3000}, {"amd.com/gpu": 1}
    outcomes = plan(gpu_node(8000), node("node1", **other), pod("typo", typo), pod("other", other))
    assert outcomes["typo"]["reason"].endswith("did you mean nvidia.com/gpumem?")
    assert outcomes["other"]["outcome"] == "placed"


def test_objects_that_do_not_match_up_are_remarked_on(plan_file):
    stray = pod("p", annotations={GRANT: grant_text(main=[(9, 1, 0)])}, nodeName="node1")
    errors = plan_file(json.dumps([gpu_node(100), node("another"), stray]))[2]
    assert "GPUNode node1 has no Node" in errors
    assert f"names {uuid(9)}, which node1 doesn't have" in errors


def test_cpu_memory_selectors_and_taints_apply_where_nodes_are_given(plan):
    taint = {"key": "gpu", "effect": "NoSchedule"}
    tolerant = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
    term = {"matchExpressions": [{"key": "zone", "operator": "NotIn", "values": ["x"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    outcomes = plan(
        *(gpu_node(8000, name=name) for name in "ab"),
        node("a", {"zone": "x"}),
        node("b", taints=[taint], cpu="2500m"),
        pod("cpu", share(1) | {"cpu": 7}),
        pod("no-cpu", share(1) | {"cpu": 2}),
        pod("tolerant", share(1) | {"cpu": 2}, **tolerant),
        pod("ram", share(1) | {"memory": "17Gi"}, **tolerant),
        pod("selects", share(1), nodeSelector={"zone": "y"}),
        pod("affine", share(1), affinity={"nodeAffinity": required}, **tolerant),
    )
    assert [o["node"] for o in outcomes.values()] == ["a", None, "b", None, None, "b"]
    assert "a: the pod needs 2 CPU, and 1 is free" in outcomes["no-cpu"]["reason"]
    assert "taint" in outcomes["no-cpu"]["reason"]
    assert "17408 MiB of RAM" in outcomes["ram"]["reason"]
    assert "zone=y" in outcomes["selects"]["reason"]


@pytest.mark.parametrize(
    ("hard", "words"),
    [
        ({"limits.gpuallot.io/memory": "4Gi"}, "allows 4096 MiB with 4096 MiB used"),
        ({"limits.nvidia.com/gpumem": 5000}, "needs 1024 MiB of limits.nvidia.com/gpumem"),
        ({"limits.gpuallot.io/compute": 50}, "allows 50% with 40% used"),
        ({"requests.nvidia.com/gpu": 2}, "allows 2 with 2 used"),
    ],
)
def test_quota_counts_granted_amounts_times_cards(plan, hard, words):
    more = {"tencent.com/vcuda-core": 20, "tencent.com/vcuda-memory": 4}
    pods = pod("two", share(2048, 20, 2)), pod("more", more), pod("free", more, namespace="other")
    outcomes = plan(gpu_node(16384, 16384), quota(hard), *pods)
    assert [o["outcome"] for o in outcomes.values()] == ["placed", "waits", "placed"]
    assert words in outcomes["more"]["reason"]


def test_mig_instances_asked_by_profile_are_not_counted_as_cards_of_a_quota(plan):
    mig = {"memoryMiB": 9728, "mig": {"parent": "GPU-p", "profile": "1g.10gb", "byProfile": True}}
    instance = {"nvidia.com/mig-1g.10gb": 1}
    both = [container("a", instance), container("b", share(1))]
    outcomes = plan(
        *(gpu_node(mig, mig, mig, 10000), quota({f"requests.{GPU}": 1})),
        *(pod("before", instance), pod("share", share(1))),
        *(pod("both", containers=both), pod("after", instance)),
    )
    assert [o["outcome"] for o in outcomes.values()] == ["placed", "placed", "waits", "placed"]
    assert "needs 1 of requests.nvidia.com/gpu" in outcomes["both"]["reason"]


def test_a_scoped_quota_covers_only_its_pods(plan):
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}
    scoped = quota({"limits.gpuallot.io/memory": 0}, scopeSelector={"matchExpressions": [scope]})
    outcomes = plan(
        gpu_node(100), scoped, pod("low", share(1), priorityClassName="low"), pod("any", share(1))
    )
    assert [o["outcome"] for o in outcomes.values()] == ["waits", "placed"]


def test_the_reason_stays_short_on_a_large_cluster(plan):
    outcomes = plan(
        *(gpu_node(1000 + n, name=f"n{n}") for n in range(200)), pod("big", share(5000))
    )
    assert outcomes["big"]["reason"].startswith("n199: ")
    assert outcomes["big"]["reason"].endswith("; 197 more nodes: too little free GPU memory")


OBJECTS = [gpu_node(8000), pod("p", share(1000), annotations={"tencent.com/vcuda-core-limit": 50})]
CLEAN = yaml.safe_dump_all(OBJECTS)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        f"---\n---\n# nothing\n---\n{CLEAN}---\n\n",
        CLEAN.replace(
            "metadata:\n", "metadata:\n  creationTimestamp: 2026-01-01T00:00:00Z\n  labels:\n"
        ),
        json.dumps(OBJECTS, indent="\t"),
        "\n".join(map(json.dumps, OBJECTS)),
        "\n---\n".join(map(json.dumps, OBJECTS)),
    ],
    ids=[
        "BOM",
        "CRLF",
        "UTF-16",
        "empty",
        "dates and blanks",
        "tabbed JSON",
        "JSON lines",
        "JSON documents",
    ],
)
def test_files_as_people_save_them_give_the_clean_result(plan_file, content):
    assert plan_file(content) == plan_file(CLEAN)
    assert "1 placed" in plan_file(content)[1]


BOMB = "a: &a0 [x, x]\n" + "".join(f"b{n}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("  name: p", "\tname: p"), r"in.yaml:\d+: a tab in the indentation"),
        (CLEAN.replace("---\n", ""), r'in.yaml:\d+: the key "apiVersion" appears twice; is a ---'),
        ('{"kind": "Pod", "kind": "Node"}', 'the key "kind" appears twice'),
        (
            CLEAN.replace("memoryMiB: 8000", "memoryMiB: 8Gi"),
            r"`int`, got `str` - at `spec.cards\[0\].memoryMiB",
        ),
        (
            CLEAN.replace("memoryMiB: 8000", "memoryMiB: 8000\n    heathy: false"),
            "did you mean healthy",
        ),
        (CLEAN.replace("v1alpha1", "v9"), "apiVersion .* is unknown"),
        (CLEAN.replace("kind: Pod", "kind: pod"), "did you mean Pod"),
        (CLEAN.replace("kind: Pod", "kin: Pod"), "it has no kind"),
        (
            CLEAN.replace("gpuallot.io/memory: 1000Mi", "cpu: lots"),
            'Pod "p": cpu or memory: "lots"',
        ),
        (json.dumps(gpu_node(*[{"memoryMiB": 1, "uuid": uuid(0)}] * 2)), "is listed 2 times"),
        (json.dumps(gpu_node({"memoryMiB": 1, "uuid": "GPU-0\n"})), r"cards\[0\].uuid"),
        (json.dumps([gpu_node(1), gpu_node(2)]), "given twice"),
        (json.dumps(deployment(pod("d"), 10**9)), "replicas"),
        (CLEAN.replace("apiVersion: ", "apiVersion:\u00a0"), "in.yaml:1: a non-breaking space"),
        ('{\n  // mine\n  "kind": "Pod"\n}', "in.yaml:2: a comment"),
        (CLEAN.replace("kind: Pod", "kind: Pod."), "only ASCII letters and digits"),
        (CLEAN.replace("limits:", "limit:"), 'the key "limit" out of place'),
        (CLEAN.replace("cards:", "gpus:"), "spec.cards is missing"),
        ("a: !!bool x", "its !! tag"),
        ("a: !!map [b]", "its !! tag"),
        ("just words", "expected an object"),
        ("[" * 10**6, "nested deeper than 100"),
        ("[" * 200 + "]" * 200, "nested deeper than 100"),
        ("a: " + "[" * 10**6, "nest"),
        ("a: " + "[" * 200 + "]" * 200, "nested deeper than 100"),
        (BOMB, "aliases expand to more than"),
        ("a: &a [*a]", "refers to the value that it is in"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", str(value)[:20]),
)
def test_unreadable_input_exits_2_and_names_the_cause(plan_file, content, words):
    status, output, errors = plan_file(content, "-o", "json")
    assert (status, output) == (2, "")
    assert re.search(words, errors), errors


def test_a_missing_or_huge_file_and_a_bad_flag_exit_2(run, tmp_path):
    assert run("plan", tmp_path / "absent")[::2] == (
        2,
        f"gpuallot: {tmp_path}/absent: No such file or directory\n",
    )
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(8 * MAX_BYTES)
    assert "larger than the limit of 128 MiB" in run("plan", tmp_path / "huge")[2]
    assert run("plan")[0] == run("plan", examples() / "node.yaml", "-o", "xml")[0] == 2


def test_users_text_stays_text_in_a_terminal(plan_file):
    card = {"memoryMiB": 1, "model": "[bold]\x1b]0;x\x07"}
    asks = pod("a\x1b[2Jb\nc", share(1), annotations={"gpuallot.io/models": "T4"})
    output = plan_file(json.dumps([gpu_node(card), asks]))[1]
    assert all(line.isprintable() for line in output.splitlines())
    assert r"a\x1b[2Jb\nc" in output
    assert "[bold]" in output


def test_an_empty_file_is_remarked_on(plan_file):
    status, output, errors = plan_file("", "-o", "json")
    assert (status, json.loads(output)) == (0, {"pods": []})
    assert "in.yaml has no objects" in errors


def test_standard_input():
    command = [sys.executable, "-m", "gpuallot", "plan", "-"]
    assert "1 placed" in subprocess.check_output(command, input=CLEAN, text=True)


values = st.recursive(
    st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(st.text(), values, max_size=3), max_size=3), st.booleans())
def test_what_was_written_is_what_is_read(tmp_path, documents, as_json):
    text = "\n".join(map(json.dumps, documents)) if as_json else yaml.safe_dump_all(documents)
    (tmp_path / "f").write_text(text)
    assert [document.value for document in read_documents(tmp_path / "f")] == documents


@given(st.binary(max_size=40) | st.text("{}[]:,&*!<-?|>'\" \n\ta1=#%", max_size=30).map(str.encode))
def test_any_bytes_are_read_or_refused_in_one_printable_line(tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    try:
        outcome = all(isinstance(d.value, dict | list) for d in read_documents(tmp_path / "f"))
    except InputError as error:
        outcome = str(error).isprintable()
    assert outcome


def test_a_job_of_volcanos_has_a_pod_for_each_replica_of_each_task(plan):
    template = {"spec": pod("p", {"volcano.sh/vgpu-memory": 1000})["spec"]}
    tasks = [{"name": "ps", "replicas": 1}, {"replicas": 2}, {"name": "none"}]
    tasks = [task | {"template": template} for task in tasks]
    job = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": {"name": "j"}}
    outcomes = plan(gpu_node(2000), job | {"spec": {"tasks": tasks, "minAvailable": 2}})
    assert {name: o["outcome"] for name, o in outcomes.items()} == {
        "j-ps-0": "placed",
        "j-default1-0": "placed",
        "j-default1-1": "waits",
    }


def test_replicas_are_counted_where_they_are_offered_and_get_no_grant(plan):
    sharing = [{"resource": GPU, "replicas": 2, "strategy": "time-slicing", "renamed": True}]
    sliced = gpu_node(16384, name="sliced", decider="kubelet", sharing=sharing)
    pods = (pod(name, {f"{GPU}.shared": 1}) for name in "abc")
    outcomes = plan(gpu_node(16384), sliced, *pods).values()
    assert [(o["node"], o["grant"]) for o in outcomes] == [("sliced", None)] * 2 + [(None, None)]


def test_a_share_that_stays_with_another_scheduler_gets_the_webhooks_warning(remarks):
    def told(scheduler):
        return remarks(gpu_node(16384), pod("lab", share(8192), schedulerName=scheduler))

    assert 'scheduler "foo" may wait for gpuallot.io/memory' in told("foo")
    assert not told("hub-user-scheduler")
