"""KAI's and Volcano's Queues as ours."""

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from builders import GPU
from gpuallot.migrate.queues import PeerQueue, convert
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.model.queue import Queue
from gpuallot.model.usage import CARD, Usage
from gpuallot.scheduling.queues.tree import QueueTree
from queueing import QUEUE, labelled_pod

NODES = [msgspec.convert({"status": {"allocatable": {GPU: "8"}}}, Node)] * 2


def peer(version, name, spec):
    document = {"apiVersion": version, "metadata": {"name": name}, "spec": spec}
    return msgspec.convert(document, PeerQueue)


def kai(name, quota, limit=-1, weight=1, **spec):
    gpu = {"quota": quota, "limit": limit, "overQuotaWeight": weight}
    return peer("scheduling.run.ai/v2", name, {"resources": {"gpu": gpu}} | spec)


def volcano(name, **spec):
    return peer("scheduling.volcano.sh/v1beta1", name, spec)


def converted(*queues, users=()):
    pods = (labelled_pod("p", {}, {QUEUE: name}, namespace=space) for space, name in users)
    manifests, notes = convert(queues, [msgspec.convert(each, Pod) for each in pods], NODES)
    return {each["metadata"]["name"]: each["spec"] for each in manifests}, "\n".join(notes)


def test_kais_tree_keeps_its_figures_and_takes_namespaces_from_pods():
    specs, notes = converted(
        kai("research", -1),
        kai("vision", 2.5, 6, 2, parentQueue="research", reclaimMinRuntime="1h30m"),
        kai("speech", 0, 0, parentQueue="research", priority=200),
        users=[("cv", "vision"), ("lab", "vision"), ("lab", "speech")],
    )
    assert specs["vision"] == {
        "namespaces": ["cv", "lab"],
        "quota": {"cards": 2.5},
        "limit": {"cards": 6},
        "weight": 2,
        "parent": "research",
        "minRunSeconds": 5400,
    }
    assert specs["research"] == {"namespaces": [], "quota": {"cards": 16}, "weight": 1}
    assert specs["speech"]["limit"] == {"cards": 0}
    assert 'queue "speech": its priority is not carried over' in notes
    assert 'namespace "lab" uses the queues "speech", "vision"' in notes


def test_volcanos_weights_divide_the_cluster_unless_it_says_what_is_deserved():
    specs, notes = converted(volcano("root"), volcano("a", weight=3, parent="root"), volcano("b"))
    assert {name: spec["quota"]["cards"] for name, spec in specs.items()} == {"a": 12, "b": 4}
    assert "parent" not in specs["a"]
    assert 'queue "a": no pod names it' in notes
    specs, notes = converted(
        volcano("a", deserved={GPU: "4", "cpu": 8}, capability={GPU: 6}, reclaimable=False),
        volcano("b"),
    )
    assert (specs["a"]["quota"], specs["a"]["limit"]) == ({"cards": 4}, {"cards": 6})
    assert specs["b"]["quota"] == {"cards": 0}
    assert 'its amounts of "cpu" are not carried over' in notes
    assert "what it borrows can be reclaimed" in notes


def test_what_cant_be_converted_is_named():
    specs, notes = converted(kai("x" * 64, 1), kai("a", 1), volcano("a"), kai("", 1))
    assert list(specs) == ["a"]
    assert "it can't be converted" in notes
    assert 'there are two queues "a"' in notes


figures = st.sampled_from([-1, 0, 0.5, 3, 1e300])
parents = st.sampled_from(["", "a", "b", "c", "gone"])


@settings(max_examples=60)
@given(st.lists(st.tuples(figures, figures, figures, parents), min_size=3, max_size=3))
def test_any_tree_becomes_queues_whose_limits_are_not_under_their_quotas(rows):
    queues = (kai(n, *row[:3], parentQueue=row[3]) for n, row in zip("abc", rows, strict=True))
    manifests, _ = convert(list(queues), [], NODES)
    tree = QueueTree(msgspec.convert(each, Queue) for each in manifests)
    assert len(manifests) == 3
    assert all(each.reason != "LimitUnderQuota" for each in tree.problems(Usage(CARD)).values())
