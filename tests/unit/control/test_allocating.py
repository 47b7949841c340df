"""Control's answers to other schedulers' allocations, and claims together with limits."""

import asyncio
import base64
import json
import re

import msgspec
import pytest
from aiohttp import test_utils, web
from msgspec.structs import replace

from allocations import allocated, device, naming
from builders import GPU, gpu_node, quota, share, uuid
from claiming import claim, request
from gpuallot.control.metrics.collector import Decisions
from gpuallot.control.webhook import server
from gpuallot.control.webhook.allocations import Allocations
from gpuallot.daemon import Changes
from gpuallot.dialects import read_demand
from gpuallot.dialects.claims import with_claims
from gpuallot.model.cards import GPUNode
from gpuallot.model.claims import NVIDIAS_DEVICE, ResourceClaim, device_name
from gpuallot.model.config import Config
from gpuallot.model.partitions import instance_id
from gpuallot.model.quota import ResourceQuota
from gpuallot.scheduling.waiting import find_too_small
from gpuallot.views.explain import explain
from gpuallot.views.state import ClusterState
from machines import mig_uuid


def cluster_of(node, cards=None, **fields):
    quotas = [msgspec.convert(quota({f"requests.{GPU}": cards}), ResourceQuota)] if cards else []
    return ClusterState(0, [msgspec.convert(node, GPUNode)], quotas=quotas, **fields)


def at_version(version, name, *results):
    made = msgspec.to_builtins(allocated(name, *results))
    return made | {"metadata": made["metadata"] | {"resourceVersion": str(version)}}


def review(cache, name, *results, dry_run=False, problem=None):
    """The answer to the write of an allocation, and whether the connection stays open."""
    allocations = Allocations(None, cache, {}, None, lambda: problem, Changes())
    unused = dict.fromkeys(
        (
            "claiming",
            "groups",
            "kubelets",
            "ranges",
            "node_labels",
            "ready",
            "about",
            "offered",
            "overflow",
        )
    )
    app = web.Application()
    app.add_routes(
        server.routes(config=Config(), allocations=allocations, decisions=Decisions(), **unused)
    )
    write = {"oldObject": at_version(9, name), "object": at_version(9, name, *results)}

    async def ask():
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            body = {"request": write | {"uid": "u", "dryRun": dry_run}}
            answer = await client.post("/allocations", json=body)
            stays = answer.headers.get("Connection") != "close"
            return (await answer.json())["response"] | {"stays": stays}

    return asyncio.run(ask())


def test_an_allocation_counts_from_its_review_until_its_claim_is_freed():
    cache = cluster_of(gpu_node(4096, 4096), cards=1).cache()

    def allows(name, index, **options):
        return review(cache, name, device("gpu", index), **options)["allowed"]

    def seen(version, index):
        return msgspec.convert(at_version(version, "a", device("gpu", index)), ResourceClaim)

    assert allows("b", 1, dry_run=True)
    assert allows("a", 0)
    assert allows("a", 0), "the scheduler repeats a write that met a conflict"
    assert 'quota "gpus" allows 1' in review(cache, "b", device("gpu", 1))["status"]["message"]
    # Late news of an earlier allocation.
    cache.on_claim(None, seen(8, 0))
    cache.on_claim(seen(8, 0), None)
    assert not allows("b", 1)
    cache.on_claim(None, seen(10, 0))
    assert not cache.expected
    assert not allows("b", 1)
    cache.on_claim(seen(10, 0), None)
    assert allows("b", 1)


def test_a_follower_refuses_and_hangs_up_so_that_the_next_try_can_reach_the_leader():
    cache = cluster_of(gpu_node(4096)).cache()
    answer = review(cache, "a", device("gpu", 0), problem="this control is not the leader")
    assert (answer["allowed"], answer["stays"], cache.expected) == (False, False, {})
    assert review(cache, "a", device("gpu", 0))["stays"]


def test_the_devices_of_nvidias_own_driver_are_left_alone():
    cache = cluster_of(gpu_node(4096), cards=1).cache()
    assert review(cache, "ours", device("gpu", 0))["allowed"]
    for name in ("gpu-0", "gpu-12-mig-1g5gb-19-0", "gpu-vfio-1"):
        assert re.match(NVIDIAS_DEVICE, name)
        assert review(cache, name, device("gpu", 0) | {"device": name})["allowed"]
    assert review(cache, "far", device("gpu", 0) | {"pool": "another"})["allowed"]
    for card in (uuid(0), mig_uuid(0, 0), instance_id(uuid(0), "1g.5gb", 0)):
        assert not re.match(NVIDIAS_DEVICE, device_name(card))


def test_instances_on_top_of_each_other_are_moved_in_the_write_itself():
    gpu = {"uuid": uuid(0), "model": "NVIDIA A100", "memoryMiB": 40960, "onDemand": True}
    cache = cluster_of(gpu_node(partitioned=[gpu], migStrategy="mixed")).cache()
    chosen = [device_name(instance_id(uuid(0), each, 0)) for each in ("1g.5gb", "3g.20gb")]
    answer = review(cache, "a", *(device("gpu", 0) | {"device": name} for name in chosen))
    for step in json.loads(base64.b64decode(answer["patch"])):
        chosen[int(step["path"].split("/")[-2])] = step["value"]
    counted = cache.expected["a"].claim
    assert [each.device for each in counted.status.allocation.devices.results] == chosen
    assert not cache.claimed.collision(counted, cache.ledger_beside(counted))


def asking(count, **capacity):
    asked = request(**capacity)
    asked["exactly"]["count"] = count
    return msgspec.convert(claim("x", asked), ResourceClaim)


@pytest.mark.parametrize(
    ("limits", "made", "cards", "words"),
    [
        ({GPU: 2}, asking(6), None, None),
        ({GPU: 2}, asking(7), None, "whole cards"),
        ({GPU: 2}, asking(2), 3, 'quota "gpus" allows 3'),
        (share(3000), asking(8, memory="1Gi"), None, None),
        (share(3000), asking(8, memory="2Gi"), None, "MiB"),
    ],
)
def test_limits_and_claims_that_cannot_fit_together_are_told_so(limits, made, cards, words):
    cluster, pod = cluster_of(gpu_node(*[4096] * 8), cards, claims=[made]), naming(limits, one="x")
    pod = replace(pod, spec=replace(pod.spec, scheduler_name="gpuallot"))
    demand, about = read_demand(pod), explain(pod, None, cluster)
    together = with_claims(demand, [made])
    too_small = find_too_small(cluster.cache(), pod, demand, together, ["node1"])
    assert about.request.keys() == {"one", "x/card"}
    if words:
        assert words in about.causes[0].reason
        assert about.causes[0].reason in str(too_small.refusals["node1"])
        assert "won't help" in about.remarks[-1]
        assert ("would not fit an empty node" in about.remarks[-1]) == (cards is None)
    else:
        assert (about.outcome, too_small) == ("fits", None)


def test_a_node_where_evictions_could_make_room_for_both_is_left_to_preemption():
    taken = allocated("other", device("gpu", 0), device("gpu", 1))
    cache = cluster_of(gpu_node(4096, 4096), claims=[taken]).cache()
    demand = read_demand(pod := naming({GPU: 1}, one="x"))
    for count, refused in ((1, False), (2, True)):
        together = with_claims(demand, [asking(count)])
        assert bool(find_too_small(cache, pod, demand, together, ["node1"])) == refused
