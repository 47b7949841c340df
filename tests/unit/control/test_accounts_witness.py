"""What control's own watches add to the accounts."""

import time

import msgspec
import pytest

from builders import GRANT, gpu_node, pod, share, uuid
from gpuallot.accounting.folding import Folding
from gpuallot.accounting.head import Head
from gpuallot.control.accounts.witness import Witness
from gpuallot.model.cards import GPUNode
from gpuallot.model.demand import Policy
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache

CREATED = "1970-01-01T00:01:40Z"


def node_of(*cards):
    made = gpu_node(*cards)
    made["metadata"]["creationTimestamp"] = CREATED
    return msgspec.convert(made, GPUNode)


def test_cards_count_from_when_their_node_was_made_until_it_went():
    witness, node = Witness(Cache(Policy.FIT), {}, time.time), node_of(1000, 1000)
    witness.on_gpu_node(None, node)
    assert witness.capacity(0, 50) == {}
    assert witness.capacity(50, 150) == {"NVIDIA A100": 100_000}
    witness.on_gpu_node(node, None)
    assert witness.cards == {}
    assert witness.capacity(150, 160) == {"NVIDIA A100": 20_000}
    assert witness.capacity(time.time(), time.time() + 60) == {}


def test_a_pod_that_no_agent_reports_is_counted_up_to_its_end():
    cache, pods = Cache(Policy.FIT), {}
    witness = Witness(cache, pods, time.time)
    cache.on_gpu_node(None, node_of(1000))
    grant = msgspec.json.encode(
        {"version": 1, "containers": {"main": [{"uuid": uuid(0), "memoryMiB": 250, "compute": 0}]}}
    )
    made = pod("a", share(250), annotations={GRANT: grant.decode()}, nodeName="node1")
    made["metadata"] |= {"uid": "1", "creationTimestamp": CREATED}
    pods["1"] = held = msgspec.convert(made, Pod)
    cache.on_pod(None, held)

    def granted(now):
        folding = Folding(Head(0, 0, 0), {}, now)
        for tally in witness.unreported(set()):
            witness.count(folding, tally)
        return [ms / 1000 for ms, _ in folding.rows.values()]

    assert granted(200) == [25]
    assert not list(witness.unreported({"1"}))
    del pods["1"]
    assert witness.on_pod(held, None)
    cache.on_pod(held, None)
    assert granted(time.time() + 3600) == [pytest.approx((time.time() - 100) / 4, abs=60)]
