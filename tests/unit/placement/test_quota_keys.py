"""A quota's key that names a GPU resource is enforced, or reported as limiting nothing."""

import msgspec
import pytest

from builders import GPU, quota, share, typed_node, typed_pod
from gpuallot.dialects import RESOURCES, read_demand
from gpuallot.model.ledger import Ledger
from gpuallot.model.quota import ResourceQuota
from gpuallot.placement.cards import choose_cards
from gpuallot.placement.quota import Account, allowances, over_quota, usage
from gpuallot.views.doctor import diagnose
from gpuallot.views.quotas import findings_of, names_gpus
from gpuallot.views.state import ClusterState


def typed(hard, **spec):
    return msgspec.convert(quota(hard, **spec), ResourceQuota)


def stops(hard, limits):
    asks = typed_pod("p", limits)
    holding = choose_cards(read_demand(asks), Ledger(typed_node(16384, 16384).spec)).holding
    return bool(over_quota(holding, allowances(asks, [Account(typed(hard))]), None))


@pytest.mark.parametrize("prefix", ["limits.", "requests."])
@pytest.mark.parametrize("resource", ["gpuallot.io/cards", GPU])
@pytest.mark.parametrize("limits", [{GPU: 2}, share(100, cards=2), share(cards=2)])
def test_cards_are_counted_under_each_spelling(prefix, resource, limits):
    assert [stops({prefix + resource: most}, limits) for most in (1, 2)] == [True, False]


def test_only_keys_that_kubernetes_leaves_alone_get_our_figure_in_the_status():
    hard = dict.fromkeys(("limits.gpuallot.io/cards", "requests.gpuallot.io/cards"), 1)
    assert usage(Account(typed(hard))) == {"limits.gpuallot.io/cards": "0"}


@pytest.mark.parametrize("prefix", ["", "limits.", "limit.", "requests."])
def test_no_key_is_ignored_in_silence(prefix):
    for resource in (*RESOURCES, "nvidia.com/mig-1g.5gb", "nvidia.com/gpu.shared"):
        hard = {prefix + resource: 0}
        enforced = stops(hard, {GPU: 1}) or prefix == "requests."
        assert names_gpus(typed(hard))
        assert bool(list(findings_of(typed(hard)))) != enforced, hard


def test_doctor_names_the_quota_and_what_to_write():
    others = ("limits.cpu", "count/pods", "count/gpunodes.gpuallot.io", "limits.example.com/fpga")
    keys = ("gpuallot.io/cards", "requests.gpuallot.io/card", "limits.nvidia.com/mig-1g.5gb")
    scoped = typed({"limits.gpuallot.io/cards": 1}, scopes=["CrossNamespacePodAffinity"])
    quotas = [typed(dict.fromkeys((*others, *keys), 1)), scoped]
    found = diagnose(ClusterState(0, quotas=quotas), [], {}).findings
    assert {(each.check, *each.where) for each in found} == {("quota", "default/gpus")}
    assert [each.fix for each in found] == [
        "Write it as limits.gpuallot.io/cards.",
        'Write it as "requests.nvidia.com/mig-1g.5gb", which counts pods that spell it.',
        "Use limits.gpuallot.io/memory, limits.gpuallot.io/compute or limits.gpuallot.io/cards.",
        "Put the GPU keys in a quota without it.",
    ]
