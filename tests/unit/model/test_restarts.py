"""What a card that needs a reset means for a pod, and for its Node's condition."""

import msgspec
import pytest

from builders import container, pod, sidecar, typed_node, uuid
from gpuallot.model.card_check import ANSWER, QUESTION, CardCheck, answer_in
from gpuallot.model.node_condition import condition_of
from gpuallot.model.restarts import NodePod, Stall, stall_of

RUNS = {"state": {"running": {"startedAt": "2027-01-01T00:00:00Z"}}}
DONE = {"state": {"terminated": {"exitCode": 0}}}
FAILED = {"state": {"terminated": {"exitCode": 1}}}
BACKS_OFF = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": FAILED["state"]}
NEW = {"state": {"waiting": {"reason": "ContainerCreating"}}}
DEAD = Stall("bad", has_exited=True, spared_for=None)


def stall(policy, states, *, init=(), running=None, cards=("bad",), metadata=None):
    """The container `bad` is the one on the faulty card."""
    early = {each["name"] for each in init}
    mains = [container(name) for name in states if name not in early]
    body = pod("p", containers=mains, initContainers=list(init), restartPolicy=policy)
    body["metadata"] |= metadata or {}
    statuses = [{"name": name} | state for name, state in states.items()]
    body["status"] = {
        "initContainerStatuses": [each for each in statuses if each["name"] in early],
        "containerStatuses": [each for each in statuses if each["name"] not in early],
    }
    if running is None:
        running = [name for name, state in states.items() if state is RUNS]
    return stall_of(msgspec.convert(body, NodePod), held=["bad"], with_cards=cards, running=running)


@pytest.mark.parametrize(
    ("policy", "state", "expected"),
    [
        ("Always", RUNS, None),
        ("Always", DONE, DEAD),
        ("Always", BACKS_OFF, DEAD),
        ("Always", NEW, DEAD._replace(has_exited=False)),
        ("OnFailure", DONE, None),
        ("OnFailure", FAILED, DEAD),
        ("Never", FAILED, None),
    ],
)
def test_only_a_container_that_the_kubelet_would_start_stalls_its_pod(policy, state, expected):
    assert stall(policy, {"bad": state, "proxy": RUNS}) == expected


def test_the_status_and_the_runtime_must_agree_that_it_is_down():
    assert stall("Always", {"bad": BACKS_OFF}, running=["bad"]) is None
    assert stall("Always", {"bad": RUNS}, running=[]) is None


def test_a_job_keeps_its_other_work_on_cards_and_a_service_does_not():
    states, cards = {"bad": FAILED, "other": RUNS}, ("bad", "other")
    assert stall("OnFailure", states, cards=cards) == DEAD._replace(spared_for="other")
    assert stall("Always", states, cards=cards) == DEAD


def test_an_init_container_counts_until_it_is_done_and_a_sidecar_until_its_pod_is():
    assert stall("Always", {"bad": DONE, "main": RUNS}, init=[container("bad")]) is None
    assert stall("Always", {"bad": FAILED, "main": NEW}, init=[container("bad")]) == DEAD
    assert stall("Never", {"bad": DONE, "main": RUNS}, init=[sidecar("bad")]) == DEAD
    assert stall("Never", {"bad": DONE, "main": DONE}, init=[sidecar("bad")]) is None


def test_a_pod_on_its_way_out_is_left_to_go():
    leaving = {"deletionTimestamp": "2027-01-01T00:00:00Z"}
    assert stall("Always", {"bad": FAILED}, metadata=leaving) is None


def test_the_nodes_condition_has_the_gravest_need_and_ignores_cordons():
    def faulty(recovery):
        return {"memoryMiB": 1, "healthy": False, "fault": "it is ill", "recovery": recovery}

    sound = condition_of(typed_node(1, cordons={uuid(0): "fan"}).spec)
    assert (sound.type, sound.status, sound.reason) == ("GPUUnhealthy", "False", "GPUsAreSound")
    ill = condition_of(typed_node(1, faulty("reboot"), *[faulty("reset")] * 9).spec)
    assert (ill.status, ill.reason) == ("True", "GPUNeedsReboot")
    assert f"Card 2, {uuid(2)}, needs a reset: it is ill." in ill.message
    assert ill.message.endswith("So do 2 more.")


def test_only_an_answer_to_the_standing_question_counts():
    answer = CardCheck(1, "a", {uuid(0): ()})
    assert answer_in(answer.annotations() | {QUESTION: "a"}) == answer
    assert answer_in(answer.annotations() | {QUESTION: "b"}) is None
    for text in ("", "{", '{"version": 2, "question": "a", "users": {}}'):
        assert answer_in({ANSWER: text, QUESTION: "a"}) is None
