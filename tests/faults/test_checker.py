"""The checker stands alone and excuses little, and a seed gives one schedule."""

import json
import subprocess
import sys
import time
from fractions import Fraction
from math import inf
from pathlib import Path

import pytest

from builders import container, gpu_node, pod, share, sidecar, uuid
from faults.checker import rules
from faults.checker.containers import limits_in
from faults.checker.jobs import Queue
from faults.checker.pods import EVICTABLE, GRANT, OPTED_IN, Pod, Pods
from faults.footprint import Footprint, Sample
from faults.schedule import BOTH, DAEMONS, SPARED, Arrival, Fault, make_schedule
from faults.teams import Step, make_script
from faults.workload import make_gang
from gpuallot.limiter.layout import encode_limits
from gpuallot.model.grant import GrantedCard

NO_PLUGIN = "UnexpectedAdmissionError", "Allocate failed due to no healthy devices present"
TOO_FEW = "UnexpectedAdmissionError", "requested number of devices unavailable"


def test_the_checker_needs_nothing_but_the_standard_library():
    folder = Path(__file__).parent
    # With no site-packages and no `tests` on the path, gpuallot and the harness are out of reach.
    code = f"import sys; sys.path.append({str(folder)!r}); import checker"
    subprocess.run([sys.executable, "-I", "-S", "-B", "-c", code], check=True)
    for file in (folder / "checker").glob("*.py"):
        late = [line for line in file.read_text().splitlines() if line.startswith(" ")]
        assert not [line for line in late if "import" in line], file


@pytest.mark.parametrize(
    ("failure", "admitted_at", "outage", "excused"),
    [
        (NO_PLUGIN, inf, ("agent", 5, 15), True),
        (NO_PLUGIN, inf, ("agent", 5, 9), False),
        (NO_PLUGIN, inf, ("agent", 21, 30), False),
        (NO_PLUGIN, 11, ("agent", 5, 15), False),
        (NO_PLUGIN, 11, ("kubelet", 12, 15), True),
        (TOO_FEW, inf, ("agent", 5, 15), False),
        (("", ""), inf, ("agent", 5, 15), False),
    ],
)
def test_a_failed_pod_is_excused_only_by_the_known_exception(failure, admitted_at, outage, excused):
    failed = Pod(
        "", "", pod("p"), failure=failure, unbound_at=10, admitted_at=admitted_at, failed_at=20
    )
    assert bool(rules.known_exception(failed, [rules.Outage(*outage)])) == excused
    failed.latest = pod("p", resourceClaims=[])
    assert not rules.known_exception(failed, [rules.Outage(*outage)])


@pytest.mark.parametrize(
    ("code", "message", "ran", "kill", "excused"),
    [
        (128, "context canceled", False, ("kubelet", 100, 102), True),
        (255, "", False, ("containerd", 90, 92), True),
        (128, "context canceled", False, ("agent", 100, 102), False),
        (128, "context canceled", False, ("kubelet", 105, 107), False),
        (128, "context canceled", False, ("kubelet", 50, 52), False),
        (128, "error running createContainer hook #0", False, ("kubelet", 100, 102), False),
        (137, "", True, ("kubelet", 100, 102), False),
        (135, "", False, ("kubelet", 100, 102), False),
    ],
)
def test_only_a_start_that_a_kill_cancels_is_counted_apart(code, message, ran, kill, excused):
    ending = {"exitCode": code, "reason": "StartError", "message": message}
    ending["finishedAt"] = "1970-01-01T00:01:40Z"
    failed = Pod("", "", pod("p"), ending=("id", ending), ran={"id"} if ran else set())
    assert bool(rules.cancelled_by(failed, [rules.Outage(*kill)])) == excused


@pytest.mark.parametrize(
    ("code", "reason", "part", "excused"),
    [
        (255, "Unknown", "containerd", True),
        (255, "Unknown", "kubelet", False),
        (255, "Error", "containerd", False),
        (137, "Unknown", "containerd", False),
    ],
)
def test_so_is_an_exit_code_that_a_killed_runtime_loses(code, reason, part, excused):
    ending = {"exitCode": code, "reason": reason, "finishedAt": "1970-01-01T00:01:40Z"}
    failed = Pod("", "", pod("p"), ending=("id", ending), ran={"id"})
    assert bool(rules.cancelled_by(failed, [rules.Outage(part, 100, 102)])) == excused


def test_a_start_that_our_hook_fails_is_reported_though_the_container_is_tried_again():
    reports, body = [], pod("p")
    body["metadata"] |= {"uid": "1", "creationTimestamp": "1970-01-01T00:00:01Z"}
    ending = {"reason": "StartError", "message": "fork/exec gpuallot-hook: exec format error"}
    again = {"state": {"waiting": {}}, "lastState": {"terminated": ending}}
    status = {"phase": "Running", "containerStatuses": [again]}
    Pods([], lambda *words: reports.append(words)).see(body | {"status": status}, gone=False)
    assert reports == [("failed start", "p", ending["message"])]


def test_a_pod_reached_its_node_when_it_was_bound_whatever_the_kubelet_says_later():
    pods, waiting = Pods([], print), pod("p", schedulerName="other")
    waiting["metadata"] |= {"uid": "1", "creationTimestamp": "1970-01-01T00:00:01Z"}
    pods.see(waiting | {"status": {"phase": "Pending"}}, gone=False)
    for second, phase in ((10, "Pending"), (50, "Failed")):
        since = {"type": "PodScheduled", "lastTransitionTime": f"1970-01-01T00:00:{second}Z"}
        status = {"phase": phase, "conditions": [since]}
        pods.see(waiting | {"spec": waiting["spec"] | {"nodeName": "n"}, "status": status}, False)
    assert pods.named("p").unbound_at == 10


@pytest.mark.parametrize("why", ["opted in", "its card failed", "the run ends", None])
def test_only_a_pod_that_opted_in_may_be_moved_from_a_sound_card(why):
    reports = []
    pods = Pods([], lambda *words: reports.append(words[:2]))
    body = pod("p", nodeName="n", annotations={OPTED_IN: "true"} if why == "opted in" else None)
    body["metadata"] |= {"uid": "1", "creationTimestamp": "1970-01-01T00:00:01Z"}
    body["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet"}]
    pods.see(body | {"status": {"phase": "Running"}}, gone=False)
    if why == "its card failed":
        pods.dismiss("p")
    if why == "the run ends":
        pods.dismiss_controlled()
    body["metadata"]["deletionTimestamp"] = "1970-01-01T00:00:09Z"
    pods.see(body | {"status": {"phase": "Failed"}}, gone=True)
    assert reports == ([] if why else [("moved unasked", "p")])
    assert (len(pods.moved), pods.named("p").failure) == (why == "opted in", None)


def test_the_checker_reads_the_limits_as_the_agent_writes_them():
    parts = [GrantedCard(uuid(0), 1000, 30), GrantedCard(uuid(1), 2000, 0, background=True)]
    assert limits_in(encode_limits(parts, 50, 7)) == {uuid(0): (1000, 30), uuid(1): (2000, 0)}


def test_a_pod_is_charged_its_peak_and_a_whole_card_has_no_neighbour():
    cards = gpu_node(1000)["spec"]["cards"]
    body = pod("p", initContainers=[sidecar("side"), container("init")])
    sizes = {"side": 100, "init": 700, "main": 300}
    grant = {name: [{"uuid": uuid(0), "memoryMiB": n, "compute": 10}] for name, n in sizes.items()}
    peak = rules.peak_of(body, grant, cards)
    assert peak == ("p", {0: (800, 20, False)})
    for use, over in (((200, 80), 0), ((201, 0), 1), ((0, 81), 1), ((0, 0, True), 1)):
        assert len(list(rules.overbooked(cards, [peak, ("q", {0: rules.Use(*use)})]))) == over


@pytest.mark.parametrize(("kib", "opened", "grows"), [(0, 4, 0), (30, 0, 1), (0, 5, 1)])
def test_a_leak_shows_and_warming_up_does_not(tmp_path, kib, opened, grows):
    footprint, reports = Footprint(), []
    (tmp_path / "fd").mkdir()
    footprint.note_rest("agent", tmp_path)
    footprint.lives["agent"]["1"] = [
        Sample(n, n, 70 + min(n, 50) / 5 + n * kib / 1024, 30) for n in range(400)
    ]
    for number in range(opened):
        (tmp_path / f"fd/{number}").symlink_to(f"socket:[{number}]")
    footprint.conclude(lambda *words: reports.append(words))
    assert len(reports) + bool(footprint.surplus("agent", tmp_path)) == grows


def test_a_seed_gives_one_schedule_whose_end_spares_the_daemons():
    steps = make_schedule(7, 1000, 100, 16)
    assert steps == make_schedule(7, 1000, 100, 16)
    assert steps != make_schedule(8, 1000, 100, 16)
    places = [n for n, step in enumerate(steps) if isinstance(step, Arrival)]
    assert (len(places), len(steps)) == (1000, 1100)
    late = [step for step in steps[places[-round(1000 * SPARED)] :] if isinstance(step, Fault)]
    assert len(late) == 40
    assert not [
        fault for fault in late if fault.verb == "kill" and fault.target in (*DAEMONS, BOTH)
    ]


def test_a_seed_gives_one_script_which_kills_in_both_ways_at_every_step():
    script = make_script(7, 2 * len(Step), 40)
    assert script == make_script(7, 2 * len(Step), 40) != make_script(8, 2 * len(Step), 40)
    assert len({(trial.step, trial.whole_pod) for trial in script.trials}) == 2 * len(Step)


class Watch:
    """Tells the checker of gangs whose members each ask for half of a card."""

    def __init__(self):
        self.found = set()
        queues = [
            Queue("a", ("a",), quota=Fraction(1), limit=Fraction(3, 2)),
            Queue("b", ("b",), quota=Fraction(1), limit=None),
        ]
        cards = gpu_node(*[1000] * 4)["spec"]["cards"]
        self.pods = Pods(cards, lambda kind, subject, _: self.found.add((kind, subject)), queues)

    def gang(self, name, namespace, size=2, priority=0):
        members = make_gang(
            name,
            [(share(500), [1, 500, 0])] * size,
            annotations={EVICTABLE: "true"},
            namespace=namespace,
            priority=priority,
        )
        for each in members:
            made = {"uid": each["metadata"]["name"], "creationTimestamp": "1970-01-01T00:00:01Z"}
            each["metadata"] |= made
            each["status"] = {"phase": "Pending"}
            self.pods.see(each, gone=False)
        return members

    def bind(self, members, card):
        grant = {"containers": {"main": [{"uuid": uuid(card), "memoryMiB": 500, "compute": 0}]}}
        for each in members:
            each["metadata"]["annotations"][GRANT] = json.dumps(grant)
            each["spec"]["nodeName"] = "node1"
            self.pods.see(each, gone=False)
        return members

    def evict(self, members):
        for each in members:
            each["metadata"]["deletionTimestamp"] = "1970-01-01T00:00:02Z"
            for gone in (False, True):
                self.pods.see(each, gone)

    def verdict(self):
        self.pods.jobs.conclude()
        return self.found


def test_a_gang_may_be_bound_in_part_only_for_a_while():
    watch = Watch()
    late, stuck, undone = (watch.gang(name, "b") for name in ("late", "stuck", "undone"))
    for card, gang in enumerate((late, stuck, undone)):
        watch.bind(gang[:1], card)
    watch.pods.jobs.look(time.time())
    watch.bind(late[1:], 0)
    watch.evict(undone[:1])
    assert watch.found == set()
    watch.pods.jobs.look(time.time() + 1000)
    assert watch.found == watch.verdict() == {("partly bound", "b/stuck")}


@pytest.mark.parametrize(
    ("namespace", "priority", "borrows", "card", "evicted", "violation"),
    [
        ("b", 1, False, 0, 2, None),
        ("a", 0, True, 0, 2, None),
        ("b", 1, False, 0, 1, "partly bound"),
        ("b", 0, True, 0, 2, "evicted for nothing"),
        ("a", 1, False, 0, 2, "evicted for nothing"),
        ("b", 1, False, None, 2, "evicted for nothing"),
        ("b", 1, False, 2, 2, "evicted for nothing"),
    ],
)
def test_a_victim_goes_whole_for_a_job_that_may_evict_it_and_takes_its_cards(
    namespace, priority, borrows, card, evicted, violation
):
    watch = Watch()
    victim = watch.bind(watch.gang("victim", "b"), 0)
    if borrows:
        watch.bind(watch.gang("other", "b"), 1)
    taker = watch.gang("taker", namespace, size=evicted, priority=priority)
    watch.evict(victim[:evicted])
    if card is not None:
        watch.bind(taker, card)
    assert watch.verdict() == ({(violation, "b/victim")} if violation else set())


def test_a_queue_may_reach_its_limit_and_not_pass_it():
    watch = Watch()
    watch.bind(watch.gang("first", "a"), 0)
    watch.bind(watch.gang("second", "a", size=1), 1)
    assert watch.found == set()
    watch.bind(watch.gang("third", "a", size=1), 1)
    assert watch.found == {("past its limit", "queue a")}
