"""Idle time and selectors in `top` and `explain`, and the values of the browser's page."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from allocations import allocated, device
from builders import GPU, GRANT, share, typed_node, typed_pod, uuid
from claiming import claiming
from gpuallot.accounting.tenants import NamespaceUse, as_of, split_report
from gpuallot.files.text import InputError
from gpuallot.model.claims import Consumer
from gpuallot.model.names import BACKGROUND
from gpuallot.model.pod import Pod
from gpuallot.views.bars import Drawing
from gpuallot.views.explain import explain
from gpuallot.views.overview import outline, with_advice
from gpuallot.views.own_use import reports_of
from gpuallot.views.pages import explanation_lines
from gpuallot.views.selection import in_order, narrowed, read_selection
from gpuallot.views.state import ClusterState
from gpuallot.views.top import top
from viewing import NOW, cluster, lease, resident, tally, text_of, used

LABELS = {"job": {"app": "train"}, "notebook": {"app": "lab", "tier": "2"}}
PODS = [
    resident(name, "a", (card, 4096, 0), metadata={"labels": LABELS.get(name, {})})
    for name, card in (("job", 0), ("light", 0), ("notebook", 0), ("unread", 1))
]
REPORT = used(
    "a",
    {"pod": "job", "memoryMiB": 100, "compute": 82},
    {"pod": "light", "memoryMiB": 4000, "compute": 3},
    {"pod": "notebook", "memoryMiB": 4000, "compute": 0},
    pods=[
        tally("job", peak_mib=100),
        tally("light", peak_mib=3200),
        tally("notebook", idle=3 * 3600, peak_mib=4000),
        tally("unread", idle=None),
    ],
)
NODES = [typed_node(16384, 16384, name="a")]
SEEN = cluster(NODES, PODS, reports=[REPORT], leases=[lease("a", "2029-12-31T23:59:55Z")])


def selected(seen=SEEN, **flags):
    selection = read_selection(**{"card": None, "labels": None, "idle_for": None} | flags)
    return narrowed(top(seen, None, None), selection, seen)


def names(figures):
    return [row.name for row in figures.pods]


def test_an_idle_notebook_comes_before_a_busy_job_that_leaves_more_memory_unused():
    figures = top(SEEN, None, None)
    assert names(in_order(figures, "idle")) == ["notebook", "light", "job", "unread"]
    assert names(in_order(figures, "compute")) == ["job", "light", "notebook", "unread"]
    lines = [line.plain.split() for line in Drawing("pods", "idle").lines(figures)]
    assert [words[-1] for words in lines[-5:]] == ["IDLE", "3h", "0s", "0s", "-"]
    assert "no work on its cards for 3h" in text_of(
        explanation_lines(explain(PODS[2], None, SEEN), 80)
    )


def test_missing_readings_never_count_as_idle():
    assert names(selected(idle_for="2h30m")) == names(selected(idle_for="0s")) == ["notebook"]
    assert names(selected(idle_for="3.5h")) == []
    assert selected(idle_for="1m").gaps == ["the idle time of 1 pod, for want of readings"]
    dead = cluster(NODES, PODS, reports=[REPORT], leases=[lease("a", "2029-12-31T23:00:00Z")])
    stale = cluster(NODES, PODS, reports=[used("a", pods=[tally("notebook", idle=9999, age=999)])])
    for seen in (dead, stale):
        assert names(selected(seen, idle_for="1s")) == []
        assert explain(PODS[2], None, seen).idle_seconds is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"labels": "app=lab"}, "notebook"),
        ({"labels": "app != lab"}, "job light unread"),
        ({"labels": "app in (lab, train),!tier"}, "job"),
        ({"labels": "app notin (lab),app"}, "job"),
        ({"labels": "tier>1"}, "notebook"),
        ({"labels": "app="}, ""),
        ({"card": "1"}, "unread"),
        ({"card": uuid(0).lower(), "idle_for": "1h"}, "notebook"),
    ],
)
def test_selectors(flags, expected):
    assert names(selected(**flags)) == expected.split()


@pytest.mark.parametrize(
    "flags",
    [
        *({"labels": text} for text in ("a=b,", "=b", "!a=b", "a in ()", "a in (b", "a=b c")),
        *({"idle_for": text} for text in ("", "2", "-2h", "2 hours", "1e3s", "infh")),
        {"card": ""},
    ],
)
def test_a_bad_selector_is_refused_by_its_flag(flags):
    with pytest.raises(InputError, match=r"^--(selector|idle-for|card)"):
        selected(**flags)


def test_a_tenant_gets_the_same_figures_from_its_namespaces_record():
    use = NamespaceUse("default", NOW.timestamp(), {"a": split_report(REPORT.spec)["default"]})

    def rows(now):
        reports, _ = reports_of([use], now)
        seen = ClusterState(now, pods=PODS, all_pods=False, reports=reports)
        return [(r.memory.used, r.idle_seconds) for r in top(seen, None, None).pods]

    assert rows(NOW.timestamp()) == [(100, 0), (4000, 0), (4000, 10800), (None, None)]
    assert set(rows(NOW.timestamp() + 600)) == {(None, None)}


@pytest.mark.parametrize(("silence", "is_shown"), [(100, True), (3600, False)])
def test_a_fresh_record_does_not_pass_a_dead_agents_figures_for_todays(silence, is_shown):
    now, part = NOW.timestamp() + silence, split_report(REPORT.spec)["default"]
    part = replace(part, pods=tuple(as_of(each, now) for each in part.pods))
    reports, _ = reports_of([NamespaceUse("default", now, {"a": part})], now + 60)
    assert bool(reports) == is_shown


def test_a_background_share_is_marked():
    part = {"uuid": uuid(0), "memoryMiB": 4096, "compute": 0, "background": True}
    grant = {GRANT: json.dumps({"version": 1, "containers": {"main": [part]}})}
    spare = replace(PODS[0], metadata=replace(PODS[0].metadata, annotations=grant))
    figures = top(cluster(NODES, [spare], reports=[REPORT]), None, None)
    assert figures.pods[0].background
    assert text_of(Drawing("pods").lines(figures)).endswith(" 82/bg 0s")


@pytest.mark.parametrize("is_marked", [True, False])
def test_so_is_a_background_pods_claim(is_marked):
    claim = allocated("part", device("card", 0, 4096))
    claim = replace(claim, status=replace(claim.status, reserved_for=(Consumer(uid="p"),)))
    user = claiming("p", "part", nodeName="node1", annotations={BACKGROUND: json.dumps(is_marked)})
    user["metadata"]["uid"] = "p"
    state = cluster([typed_node(16384)], [msgspec.convert(user, Pod)], claims=[claim])
    (row,) = top(state, None, None).pods
    assert (row.memory.granted, row.background) == (4096, is_marked)


def test_the_overview_has_shares_waste_and_a_reason_for_each_waiter():
    waiters = [typed_pod(f"large-{n}", share(15000), schedulerName="gpuallot") for n in range(60)]
    waiters.append(typed_pod("huge", {GPU: 3}, schedulerName="gpuallot"))
    waiters = [replace(pod, metadata=replace(pod.metadata, uid=pod.name)) for pod in waiters]
    state = cluster(NODES, [*PODS, *waiters], reports=[REPORT])
    found = with_advice(outline(state, None), state, None)
    assert [(row.pod, row.memory.used, row.idle) for row in found.shares] == [
        ("job", 100, False),
        ("light", 4000, False),
        ("notebook", 4000, True),
        ("unread", None, False),
    ]
    assert [(row.workload, row.wasted, row.idle) for row in found.waste] == [
        ("pod/notebook", 0.25, True),
        ("pod/job", 0.234, False),
    ]
    (team,) = found.top.namespaces
    assert (team.pods, team.waiting, team.granted, team.busy, team.idle) == (4, 61, 1, 0.85, 0.25)
    *large, huge = found.waiting
    assert {"12288 MiB" in row.reason and "less memory" in row.fix for row in large} == {True}
    assert huge.reason.startswith(explain(waiters[-1], None, cluster(NODES, PODS)).reason)
