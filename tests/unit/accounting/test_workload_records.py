"""Workloads' names and peaks, and a namespace's copy of them."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from gpuallot.accounting.head import DAY
from gpuallot.accounting.packing import MAX_BYTES, pack_in_parts, unpack
from gpuallot.accounting.peaks import Peak, peaks_of, worth_keeping
from gpuallot.accounting.queues import queue_by_labels
from gpuallot.accounting.tenants import NamespaceUse, packed_use, split_report
from gpuallot.accounting.workloads import lasting_labels, workload_of
from gpuallot.dialects.gangs.spelling import QUEUE_LABELS
from gpuallot.model.objects import OwnerReference
from gpuallot.model.queue import Queue
from gpuallot.model.report import CardUse, ContainerUse, GPUReportSpec
from gpuallot.model.tally import ContainerTally, PodTally
from gpuallot.scheduling.queues.tree import QueueTree


def tally(name, at=1, namespace="a", **container):
    owner = OwnerReference("Job", name="train")
    containers = {"main": ContainerTally(**container)}
    return PodTally(name, namespace, name, 0, at, owner=owner, containers=containers)


@pytest.mark.parametrize(
    ("owner", "labels", "expected"),
    [
        (None, {}, "pod/p"),
        ("Node/node1", {}, "pod/p"),
        ("ReplicaSet/serve-5d4f", {"pod-template-hash": "5d4f"}, "deploy/serve"),
        ("ReplicaSet/serve-5d4f", {}, "replicaset/serve-5d4f"),
        ("Job/nightly-29981400", {}, "cronjob/nightly"),
        ("Job/train-20270102", {}, "job/train-20270102"),
        ("Job/big-workers-0", {"jobset.sigs.k8s.io/jobset-name": "big"}, "jobset/big"),
        ("PyTorchJob/ddp", {}, "pytorchjob/ddp"),
        ("Job/x;=1+1", {}, "pod/p"),
        ("Job/\U00020000", {}, "pod/p"),
        pytest.param(f"{'K' * 64}/x", {}, "pod/p", id="long kind"),
        pytest.param(f"Job/{'x' * 9999}", {}, f"job/{'x' * 253}", id="long name"),
    ],
)
def test_a_workload_is_named_as_its_users_do(owner, labels, expected):
    reference = owner and OwnerReference(owner.split("/")[0], name=owner.split("/")[1])
    assert workload_of(name="p", labels=labels, owner=reference) == expected


def test_labels_of_one_pod_or_run_are_left_out():
    labels = {"team": "a", "job-name": "x", "batch.kubernetes.io/job-completion-index": "3"}
    assert lasting_labels(labels, "job/x") == {"team": "a", "job-name": "x"}
    assert lasting_labels(labels, "cronjob/x") == {"team": "a"}


def test_peaks_are_joined_for_each_size_of_a_container():
    first = tally("1", granted_mib=900, peak_mib=800, compute_seconds=(1, 2), refusals=2**63)
    second = tally("2", 2, granted_mib=900, compute_seconds=(1, 0, 5), refusals=2**63, wanted_mib=7)
    resized, joined = peaks_of([second, tally("3", 3, granted_mib=2000)], peaks_of([first]))
    assert (resized.tally.peak_mib, resized.tally.refusals, resized.pods) == (None, 0, 1)
    assert (joined.workload, joined.pods, joined.last_seen) == ("job/train", 2, 2)
    assert joined.tally == ContainerTally(
        granted_mib=900, peak_mib=800, compute_seconds=(2, 2, 5), refusals=2**53, wanted_mib=7
    )


def test_one_namespaces_many_workloads_crowd_out_no_others_peaks():
    now = 40 * DAY
    many = [tally("x", now - n, granted_mib=n) for n in range(10_001)]
    kept = worth_keeping(peaks_of([*many, tally("y", now - DAY, "b"), tally("z", 1, "c")]), now)
    assert len(kept) == 10_000
    assert {peak.namespace for peak in kept} == {"a", "b"}


def test_peaks_with_long_names_are_stored_in_parts_that_fit():
    chance = random.Random(0)
    owners = (OwnerReference("Job", name=chance.randbytes(126).hex()) for _ in range(5000))
    peaks = peaks_of(replace(tally("p"), owner=owner) for owner in owners)
    parts = pack_in_parts(peaks)
    assert max(map(len, parts)) <= MAX_BYTES < sum(map(len, parts))
    assert tuple(peak for part in parts for peak in unpack(part, list[Peak])) == peaks


def test_a_namespaces_part_of_a_report_tells_nothing_of_its_neighbours():
    mine, theirs = ContainerUse("a", "1", "main", 5, 5), ContainerUse("b", "2", "main", 9, 9)
    cards = CardUse("shared", 14, 14, 3, (mine, theirs)), CardUse("other", containers=(theirs,))
    report = GPUReportSpec("now", cards, pods=(tally("1"), tally("2", namespace="b")))
    own = GPUReportSpec("now", (CardUse("shared", containers=(mine,)),), pods=(tally("1"),))
    assert split_report(report)["a"] == own


def test_a_namespace_with_too_many_pods_is_told_how_many_are_left_out():
    chance = random.Random(0)
    reports = {
        f"node{n}": GPUReportSpec(pods=(tally(chance.randbytes(4000).hex()),)) for n in range(150)
    }
    data = packed_use(NamespaceUse("a", 1, reports))
    use = unpack(data, NamespaceUse)
    assert len(data) < MAX_BYTES
    assert 0 < use.omitted_pods == 150 - len(use.reports) < 150


@pytest.mark.parametrize("label", QUEUE_LABELS)
def test_a_pod_that_has_gone_is_in_the_queue_that_any_dialects_label_names(label):
    spec = {"namespaces": ["a"], "quota": {"cards": 1}}
    tree = QueueTree(
        [msgspec.convert({"metadata": {"name": n}, "spec": spec}, Queue) for n in "pq"]
    )
    gone = PodTally("1", "a", "x", 0, 1, labels={label: "q"})
    assert queue_by_labels(gone, tree) == "q"
    assert not queue_by_labels(gone, QueueTree())
