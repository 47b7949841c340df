"""`explain`, `top` and `doctor` on gangs, queues and the line."""

import json

import msgspec
import pytest

from builders import GPU, GRANT, pod, share, typed_node, uuid
from gpuallot.dialects.gangs import read_groups
from gpuallot.model import names
from gpuallot.model.line_record import Eviction, KeptRoom, write_record
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.pod import Pod
from gpuallot.model.queue import Queue
from gpuallot.views.bars import Drawing
from gpuallot.views.doctor import diagnose
from gpuallot.views.explain import explain
from gpuallot.views.members import Event, Family, Member, Subject
from gpuallot.views.pages import explanation_lines, summary_lines
from gpuallot.views.state import Lease
from gpuallot.views.top import top
from gpuallot.views.workload import alike_pods, summarise
from operators import coscheduling
from queueing import queue, typed_queue
from viewing import A_MINUTE_AGO, NOW, cluster, lease, named, tally, text_of, used

MIB = 10000
CARD = {GPU: 1}
YESTERDAY = "2029-12-31T00:00:00Z"
A_MOMENT_AGO = "2029-12-31T23:59:58Z"


def nodes(*counts):
    return [typed_node(*[MIB] * count, name=f"node{n}") for n, count in enumerate(counts)]


def made(name, limits=CARD, *, gang=None, since=A_MINUTE_AGO, gate=None, labels=None, **spec):
    """A pod as the webhook leaves it. `gang` is a name and a size."""
    manifest = pod(name, limits, schedulerName="gpuallot", restartPolicy="Never", **spec)
    metadata = manifest["metadata"]
    metadata |= {"uid": name, "creationTimestamp": since, "labels": labels or {}}
    metadata.setdefault("annotations", {})
    manifest["status"] = {"phase": "Pending"}
    if gang:
        metadata["labels"] = metadata["labels"] | {names.GANG: gang[0]}
        metadata["annotations"] = metadata["annotations"] | {names.GANG_SIZE: str(gang[1])}
    if gang or gate:
        manifest["spec"]["schedulingGates"] = [{"name": gate or names.JOB_GATE}]
    else:
        manifest["status"]["conditions"] = [{"type": "PodScheduled", "reason": "Unschedulable"}]
    return manifest


def bound(manifest, node, card, mib=None):
    part = {"uuid": uuid(card), "memoryMiB": mib or MIB, "compute": 0 if mib else 100}
    grant = {"version": 1, "containers": {"main": [part | {"whole": not mib}]}}
    manifest["metadata"]["annotations"][GRANT] = json.dumps(grant)
    manifest["spec"] |= {"nodeName": node, "schedulingGates": []}
    return manifest | {"status": {"phase": "Running"}}


def gang(name, size, exist=None, **keywords):
    return [made(f"{name}-{n}", gang=(name, size), **keywords) for n in range(exist or size)]


def state(gpu_nodes, *pods, **more):
    return cluster(gpu_nodes, [msgspec.convert(each, Pod) for each in pods], **more)


def leader(*evictions, kept=None):
    control = lease("gpuallot-control", A_MOMENT_AGO)
    metadata = msgspec.to_builtins(control.metadata)
    record = write_record(evictions, kept)
    metadata["annotations"] = {names.ROOM_FOR: record} if record else {}
    return named(Lease, "", metadata=metadata, spec=msgspec.to_builtins(control.spec))


def about_pod(seen, name):
    about = explain(next(each for each in seen.pods if each.name == name), None, seen)
    return about, text_of(explanation_lines(about, 100))


def about_gang(seen, name):
    own = [p for p in seen.pods if p.name.startswith(f"{name}-")]
    members = [msgspec.json.decode(msgspec.json.encode(p), type=Member) for p in own]
    family = Family.of_gang("default", name, members)
    about = summarise(family, alike_pods(family), {}, seen)
    return about, text_of(summary_lines(about, 100))


def findings(seen, check="jobs"):
    found = diagnose(seen, [], {}).findings
    return [(each.level, each.problem, each.where) for each in found if each.check == check]


def test_a_gang_that_lacks_room_has_its_place_in_line_and_the_fewest_pods_in_its_way():
    crowd = [bound(made(f"small{n}", share(1000)), "node0", 0, 1000) for n in range(3)]
    older = gang("older", 3, since="2029-12-31T23:58:30Z")
    seen = state(nodes(2, 1), *crowd, bound(made("big"), "node0", 1), *older, *gang("train", 2))
    about, text = about_gang(seen, "train")
    (report,) = about.gangs
    assert (about.outcome, report.state) == ("waits", "waits")
    assert (report.line.place, report.line.of) == (2, 2)
    assert report.missing == report.reason
    assert "members 2 exist, 0 bound; it needs 2 together" in text
    assert "In its way default/big on node0 (1 card, priority 0) waits" in text
    # Each member would fit by itself, which must not be taken for the answer.
    member, text = about_pod(seen, "train-1")
    assert (member.outcome, member.job, member.alternatives) == ("waits", report, [])
    assert "no scheduler looks" not in text
    assert findings(seen) == []


def test_a_launcher_without_gpus_waits_and_starts_with_its_gang():
    launcher = made("train-launcher", {}, gang=("train", 3))
    for cards, outcome in ((1, "waits"), (2, "fits")):
        about, _ = about_pod(state(nodes(cards), launcher, *gang("train", 3, 2)), "train-launcher")
        assert (about.outcome, about.job.members.exist, about.obstacles) == (outcome, 3, [])


@pytest.mark.parametrize(
    ("pods", "state_", "words"),
    [
        (gang("train", 8, 3), "waits", "3 of 8 members exist"),
        ([*gang("train", 2, 1), made("train-1", gang=("train", 3))], "bad", "members disagree"),
        (gang("train", 5), "waits", "would not fit even with no other pod running"),
        (
            gang("train", 2, annotations={names.REQUIRE_DOMAIN: "example.com/rack"}),
            "waits",
            "example.com/rack",
        ),
    ],
)
def test_what_waiting_will_not_mend_is_told_by_explain_and_doctor(pods, state_, words):
    seen = state(nodes(2, 2), *pods)
    (report,) = about_gang(seen, "train")[0].gangs
    assert (report.state, report.line) == (state_, None)
    assert words in report.obstacles[0].cause
    ((level, problem, where),) = findings(seen)
    assert (level, where) == ("warning", ["default/gang/train"])
    assert words in problem


def test_doctor_gives_a_new_gang_time_to_gather():
    assert findings(state(nodes(4), *gang("train", 4, 1, since=A_MOMENT_AGO))) == []


def test_a_missing_group_is_not_told_from_one_that_the_user_may_not_read():
    objects, pods = coscheduling()
    label = pods[0]["metadata"]["labels"]
    members = [made(f"train-{n}", gate=names.JOB_GATE, labels=label) for n in range(3)]
    for more, expected in (
        ({}, ("bad", "its coscheduling PodGroup train doesn't exist")),
        ({"all_groups": False}, ("waits", "you may not read the object that describes it")),
        ({"groups": read_groups(objects[0])}, ("starts", "it has its turn, and room on 1 node")),
    ):
        (report,) = about_gang(state(nodes(4), *members, **more), "train")[0].gangs
        assert (report.state, report.reason) == expected


def test_a_gang_that_runs_in_part_is_found_unless_the_others_have_succeeded():
    planned = {names.PLANNED: YESTERDAY}
    first, second = gang("train", 2, since=YESTERDAY, annotations=planned)
    runs = bound(first, "node0", 0)
    lost = state(nodes(1), runs)
    assert [(level, where) for level, _, where in findings(lost)] == [
        ("warning", ["default/gang/train"])
    ]
    assert "holds cards with 1 of the 2 members" in about_gang(lost, "train")[1]
    assert "default/train partial 1/1/2 1 1" in text_of(Drawing().lines(top(lost, None, None)))
    assert [level for level, *_ in findings(state(nodes(1), runs, second))] == ["fault"]
    done = msgspec.convert(bound(second, "node0", 1) | {"status": {"phase": "Succeeded"}}, Pod)
    ending = state(nodes(2), runs, succeeded=[done])
    assert findings(ending) == []
    assert [(row.state, row.bound) for row in top(ending, None, None).gangs] == [("runs", 2)]


def test_kept_room_is_told_to_its_holder_and_to_those_that_it_shuts_out():
    tenant = bound(made("tenant", share(1000)), "node0", 0, 1000)
    brief = made("brief", share(1000), activeDeadlineSeconds=5)
    seen = state(
        nodes(2), tenant, *gang("train", 2, since=YESTERDAY), made("small", share(1000)), brief
    )
    (report,) = about_gang(seen, "train")[0].gangs
    assert (report.kept, [each.pod for each in report.in_the_way]) == (
        ["node0"],
        ["default/tenant"],
    )
    about, text = about_pod(seen, "small")
    assert (about.outcome, about.alternatives) == ("waits", [])
    assert "node0: it is kept for gang default/train, which has waited 24h" in text
    assert about_pod(seen, "brief")[0].outcome == "fits"
    # The leader's own record counts, since only it knows when the room was first kept.
    seen.control = leader(kept=KeptRoom("default/train/gpuallot", ("node0",), NOW.timestamp() + 4))
    assert "activeDeadlineSeconds up to 4 may use it" in about_pod(seen, "brief")[1]
    seen.control = leader()
    assert about_pod(seen, "small")[0].outcome == "fits"


def test_room_that_victims_leave_is_told_as_the_gangs():
    victim, members = bound(made("victim"), "node0", 0), gang("train", 2, priority=9)
    planned = Eviction(
        "default/train/gpuallot", {"train-0": "node0", "train-1": "node0"}, {"victim": 0}, ("why",)
    )
    seen = state(nodes(2), victim, *members, made("late"), control=leader(planned))
    (report,) = about_gang(seen, "train")[0].gangs
    assert (report.state, [each.pod for each in report.in_the_way]) == (
        "evicts",
        ["default/victim"],
    )
    assert about_pod(seen, "late")[0].outcome == "waits"


def teams(*pods, **more):
    queues = [
        typed_queue("lab", 3, namespaces=[]),
        typed_queue("speech", 0.5, parent="lab"),
        typed_queue("vision", {"cards": 2.5, "models": {"A100": 2}}, limit=3, parent="lab"),
    ]
    borrowers = [bound(made(f"b{n}", namespace="speech"), "node0", n) for n in range(2)]
    return state(nodes(3), *borrowers, *pods, **{"queues": queues} | more)


def test_top_draws_the_queues_as_a_tree():
    own = bound(made("v", share(2500), namespace="vision"), "node0", 2, 2500)
    seen = teams(own, made("w", {GPU: 3}, namespace="vision"))
    figures = top(seen, None, None)
    assert [line.plain for line in Drawing("queues").lines(figures)][-5:] == [
        "QUEUE        QUOTA  LIMIT  GRANTED  BORROWED  WAITING",
        "lab          3      -      2.25     0         1",
        "  speech     0.5    -      2        1.5       0",
        "  vision     2.5    3      0.25     0         1",
        "    of A100  2      -      0.25",
    ]
    assert [row.queue for row in figures.pods] == ["speech", "speech", "vision", "vision"]
    assert [row.name for row in top(seen, "speech", None).queues] == ["lab", "speech"]


def test_a_free_card_is_for_the_owner_and_the_borrower_is_told_so():
    older = made("more", namespace="speech", since="2029-12-31T23:58:30Z")
    seen = teams(older, made("own", namespace="vision"))
    assert about_pod(seen, "own")[0].outcome == "fits"
    about, text = about_pod(seen, "more")
    assert (about.outcome, about.job.line.place) == ("waits", 1)
    assert "speech: quota 0.5 cards, no limit; granted 2 cards, of which 1.5 cards borrowed" in text
    about, _ = about_pod(teams(made("own", {GPU: 2}, namespace="vision")), "own")
    assert (about.job.state, [each.queue for each in about.job.in_the_way]) == (
        "evicts",
        ["speech"],
    )


def test_doctor_finds_a_bad_queue_and_a_pod_that_names_another_teams():
    thief = made("thief", labels={names.QUEUE: "vision"})
    seen = teams(thief)
    seen.queues.append(typed_queue("orphan", parent="gone"))
    assert [(level, where) for level, _, where in findings(seen, "queues")] == [
        ("fault", ["queue/orphan"]),
        ("warning", ["default/thief"]),
    ]
    assert "doesn't list the namespace" in about_pod(seen, "thief")[0].reason


def test_a_tenant_gets_its_members_and_what_control_has_said():
    stored = queue("team", 2, namespaces=["default"]) | {"status": {"granted": 7, "borrowed": 5}}
    event = Event(involved_object=Subject(uid="train-0"), message="place 3 of 9 \x1b[2J")
    limited = {"all_pods": False, "job_events": [event]}
    seen = state([], *gang("train", 2), queues=[msgspec.convert(stored, Queue)], **limited)
    seen.gpu_nodes = None
    about, text = about_gang(seen, "train")
    assert (about.gangs[0].members.exist, about.gangs[0].in_the_way) == (2, [])
    assert "Control says place 3 of 9 \\x1b[2J" in text
    assert "granted 7 cards, of which 5 cards borrowed" in text


def test_pods_behind_our_gates_are_explained_and_found_where_they_are_stuck():
    gated = made("gated", gate=names.ROOM_GATE)
    full = state(nodes(1), bound(made("busy"), "node0", 0), gated)
    about, text = about_pod(full, "gated")
    assert (about.outcome, about.obstacles, about.causes[0].nodes) == ("waits", [], ["node0"])
    assert "Control lifts that once it fits" in text
    assert findings(full) == []
    stray = made("stray", gate=names.JOB_GATE)
    free = state(nodes(4), gated, stray, *gang("train", 2))
    assert about_pod(free, "gated")[0].outcome == "fits"
    assert "is in no gang" in about_pod(free, "stray")[0].reason
    assert [where for *_, where in findings(free)] == [
        ["default/stray"],
        ["default/train-0", "default/train-1"],
        ["default/gated"],
    ]
    free.control = lease("gpuallot-control", YESTERDAY)
    assert "is down" in about_pod(free, "train-0")[0].reason
    assert {level for level, *_ in findings(free)} == {"fault"}


def test_an_autoscalers_stand_in_is_nobodys_waiting_pod():
    stand_in = made("stand-in", since=YESTERDAY, namespace="vision")
    stand_in["spec"]["schedulerName"] = names.STAND_IN_SCHEDULER
    seen = teams(stand_in)
    figures = top(seen, None, None)
    assert [row.state for row in figures.pods] == ["granted", "granted"]
    assert {row.waiting for row in figures.queues} == {0}
    assert diagnose(seen, [], {}).findings == []
    assert "stands in for waiting work" in about_pod(seen, "stand-in")[0].reason


@pytest.mark.parametrize(
    ("idle", "state", "hopes"), [(4000, "evicts", False), (60, None, True), (None, None, False)]
)
def test_a_pod_that_an_idle_one_gives_way_to_is_told_so(idle, state, hopes):
    pods = [msgspec.convert(each, Pod) for each in (bound(made("lab"), "node0", 0), made("next"))]
    metadata = {"name": "default", "annotations": {names.IDLE_TIMEOUT: "1h"}}
    seen = cluster(
        nodes(1),
        pods,
        reports=[used("node0", pods=[tally("lab", idle=idle)])],
        namespaces=[msgspec.convert({"metadata": metadata}, Namespace)],
    )
    about = explain(pods[1], None, seen)
    assert (about.job and about.job.state) == state
    assert any("Idle pods have room" in remark for remark in about.remarks) == hopes
    told = text_of(explanation_lines(explain(pods[0], None, seen), 80))
    assert ("After 60m of that, it is evicted" in told) == bool(idle)
