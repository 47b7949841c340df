"""Whom a drain evicts, who goes together, and what it refuses to be given."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from builders import GRANT, grant_text, pod, typed_node, uuid
from claiming import claim, claiming
from gpuallot.cli.maintenance import read_timeout
from gpuallot.model.budget import Budget
from gpuallot.model.claims import CARD_DRIVER, ResourceClaim, device_name
from gpuallot.model.partitions import instance_id
from gpuallot.model.pod import Pod
from gpuallot.views.drain.rules import batches, budget_refusal, holders, obstacle

NODE = typed_node(16384, 16384)


def bound(name, *, card=None, gang=None, owner="ReplicaSet", body=None, **metadata):
    body = body or pod(name)
    body["spec"]["nodeName"] = "node1"
    body["metadata"] |= {
        "uid": name,
        "annotations": {} if card is None else {GRANT: grant_text(main=[(card, 100, 0)])},
        "labels": {"gpuallot.io/gang": gang} if gang else {},
        "ownerReferences": [{"kind": owner, "controller": True}] if owner else [],
        **metadata,
    }
    return msgspec.convert(body, Pod)


def allocated(name, card, *, pool="node1", admin=False):
    device = {"request": "card", "driver": CARD_DRIVER, "pool": pool, "adminAccess": admin}
    results = [device | {"device": device_name(uuid(card))}]
    body = claim(name) | {"status": {"allocation": {"devices": {"results": results}}}}
    return msgspec.convert(body, ResourceClaim)


def names(pods):
    return [each.name for each in pods]


def test_holders_are_found_by_grant_by_claim_and_by_an_instance_of_the_gpu():
    instance = grant_text(main=[(0, 100, 0)]).replace(uuid(0), instance_id(uuid(0), "1g.5gb", 3))
    claims = [allocated("on", 0), allocated("off", 1), allocated("admin", 0, admin=True)]
    claims.append(allocated("far", 0, pool="node2"))
    pods = [
        bound("share", card=0),
        bound("beside", card=1),
        bound("plain"),
        bound("mig", annotations={GRANT: instance}),
        bound("on-too", body=claiming("on-too", "on")),
        *(bound(each.name, body=claiming(each.name, each.name)) for each in claims),
    ]
    found = holders(NODE, [uuid(0)], pods, {each.full_name: each for each in claims})
    assert names(found) == ["mig", "on", "on-too", "share"]


def test_a_pod_whose_grant_cannot_be_read_goes_only_with_the_whole_node():
    pods = [bound("newer", annotations={GRANT: '{"version": 9}'})]
    assert holders(NODE, [uuid(0)], pods, {}) == []
    assert holders(NODE, [uuid(0), uuid(1)], pods, {}) == pods


@given(
    st.lists(
        st.tuples(
            st.sampled_from([None, "a", "b"]), st.sampled_from("xy"), st.booleans(), st.booleans()
        )
    )
)
def test_a_pod_goes_once_and_only_for_being_on_the_cards_or_in_such_a_pods_gang(drawn):
    staying, on_cards, every = {}, [], []
    for number, (gang, namespace, is_on_cards, is_leaving) in enumerate(drawn):
        deleted = "2027-01-01T00:00:00Z" if is_leaving else None
        every.append(bound(f"p{number}", gang=gang, namespace=namespace, deletionTimestamp=deleted))
        on_cards += every[-1:] if is_on_cards else []
        if not is_leaving:
            staying.setdefault((namespace, gang or number), []).append(every[-1])
    expected = [pods for pods in staying.values() if any(each in on_cards for each in pods)]
    found = [batch.pods for batch in batches(on_cards, every)]
    assert sorted(sorted(names(pods)) for pods in found) == sorted(
        sorted(names(pods)) for pods in expected
    )


@pytest.mark.parametrize(
    ("member", "words", "forced"),
    [
        (bound("m", gang="g", owner=None), "its member m has no controller", None),
        (bound("m", gang="g", owner="DaemonSet"), "DaemonSet's; delete it", "DaemonSet"),
        (
            bound("m", gang="g", annotations={"kubernetes.io/config.mirror": "1"}),
            "static",
            "static",
        ),
    ],
)
def test_one_member_that_may_not_go_keeps_its_whole_gang(member, words, forced):
    (batch,) = batches([bound("holder", gang="g")], [member])
    assert words in obstacle(batch, force=False)
    with_force = obstacle(batch, force=True)
    assert forced in with_force if forced else with_force is None


def test_a_budget_is_named_only_if_it_is_in_the_way():
    def budget(name, allowed):
        body = {"metadata": {"name": name}, "spec": {"selector": {}}}
        return msgspec.convert(body | {"status": {"disruptionsAllowed": allowed}}, Budget)

    assert budget_refusal(bound("p"), [budget("one", 1)]) is None
    assert "default/one allows no eviction" in budget_refusal(bound("p"), [budget("one", 0)])
    both = budget_refusal(bound("p"), [budget("one", 1), budget("two", 1)])
    assert "default/one and default/two" in both


def test_a_timeout_is_read_as_kubectl_reads_it_or_as_seconds():
    assert list(map(read_timeout, ("0", "0s", "45", "1h30m"))) == [None, None, 45, 5400]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("drain node1 --timeout soon", '--timeout is "soon"'),
        ("drain node1 --timeout=-5", '--timeout is "-5"'),
        ("drain node/1", "can't be the name of a node"),
        (f"drain node1 --dry-run --reason {'x' * 201}", "--reason is longer"),
        ("uncordon node1 --was-reset", "name the cards that were reset"),
    ],
)
def test_bad_arguments_are_refused_before_any_cluster_is_asked(run, arguments, words):
    status, output, errors = run(*arguments.split())
    assert (status, output) == (2, "")
    assert words in errors
