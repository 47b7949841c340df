"""What a team borrows through its pods' own claims is reclaimed like any other cards."""

import msgspec

from gpuallot.model.claims import CARD_DRIVER, ResourceClaim, device_name
from gpuallot.model.pod import Pod
from gpuallot.scheduling.line.types import Start
from lining import World, queue
from queueing import labelled_pod


def borrow(world, name, card, *, owned=True):
    uuid = world.cache.spec("node0").cards[card].uuid
    entry = {"name": "gpu", "resourceClaimName": name}
    manifest = labelled_pod(name, {}, {}, namespace="b", nodeName="node0", resourceClaims=[entry])
    manifest["metadata"]["uid"] = name
    world.pods[name] = msgspec.convert(manifest, Pod)
    world.cache.on_pod(None, world.pods[name])
    result = {"request": "r", "driver": CARD_DRIVER, "pool": "node0", "device": device_name(uuid)}
    owners = [{"kind": "Pod", "uid": name}] if owned else []
    metadata = {"name": name, "namespace": "b", "uid": f"{name}/claim", "ownerReferences": owners}
    status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [{"uid": name}]}
    claim = msgspec.convert({"metadata": metadata, "status": status}, ResourceClaim)
    world.cache.on_claim(None, claim)


def victims_of_a_pass(world):
    """For each job that it starts. Nothing is carried out."""
    world.feed()
    steps = world.line.run(world.cluster(), now=world.now)
    plans = [step.room.plan for step in steps if isinstance(step, Start)]
    return [[info.pod.name for each in plan.victims for info in each.pods] for plan in plans]


def test_a_claims_pod_is_evicted_and_nobody_else_while_the_claim_lingers():
    world = World(3, queues=[queue("a", 2), queue("b", 1)])
    borrow(world, "shared", 0, owned=False)
    borrow(world, "first", 1)
    borrow(world, "second", 2)
    ((victim,),) = victims_of_a_pass(world.submit("owner", 1, "a"))
    assert victim in ("first", "second")
    world.preemption.note_evicted(world.pods[victim], until=100)
    world.jobs.touch_all()
    assert victims_of_a_pass(world) == [[]]
    world.end(victim).jobs.touch_all()
    assert victims_of_a_pass(world) == [[]]
