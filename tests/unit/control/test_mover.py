"""Control's loop of moves. A test plays the operator's requests and the watches."""

import time
from contextlib import suppress

from builders import share
from gpuallot.kube.client import KubeError
from gpuallot.model import names
from gpuallot.model.moves import LEASE, REQUEST, Request, Stage, as_text
from gpuallot.model.objects import Lease, Metadata
from job_scenes import Jobs, scene_test

OWNED = [{"kind": "ReplicaSet", "uid": "serve", "controller": True}]


class Defragging(Jobs):
    """Pod `old` can join a pod with no controller on card 1, which would free card 0."""

    def __init__(self):
        super().__init__(2)
        self.moving, self.moves = self.control._consolidation, self.control._places.moves
        self.put("bare", share(6000), on=("node1", 1), status={"phase": "Running"})
        self.put("old", share(1000), on=("node1", 0), status={"phase": "Running"})
        self.change("old", "metadata", ownerReferences=OWNED)

    async def ask(self, request_id):
        request = Request(version=1, id=request_id, expires=time.time() + 60)
        lease = Lease(metadata=Metadata(annotations={REQUEST: as_text(request)}))
        self.moving.store._on_lease(None, lease)
        await self.moving._step()

    def replace(self):
        """The new pod is bound to its place, and the old one takes its time to end."""
        self.change("old", "metadata", deletionTimestamp="2999-01-01T00:00:00Z")
        self.put("new", share(1000))
        self.change("new", "metadata", ownerReferences=OWNED)
        self.control._places.steer(self.control._pods.items["new"], self.nodes)
        self.put("twin", share(1000), on=("node1", 1))
        grant = self.objects["pods/twin"]["metadata"]["annotations"][names.GRANT]
        self.remove("twin")
        self.change("new", "metadata", annotations={names.GRANT: grant})
        self.change("new", "spec", nodeName="node1")


@scene_test
async def test_a_pod_that_is_slow_to_end_does_not_hold_up_the_next_request():
    scene = Defragging()
    await scene.ask("1")
    await scene.moving._step()
    scene.replace()
    assert (scene.evicted(), scene.moves["old"].stage) == (["old"], Stage.PLACED)
    await scene.ask("2")
    assert scene.moving._mover.answer.id == "2"
    assert {info.pod.name for info in scene.cache.tenants()} == {"bare", "old", "new"}


@scene_test
async def test_a_pod_whose_move_could_not_be_recorded_does_not_count_as_leaving():
    scene = Defragging()
    await scene.ask("1")
    scene.answers[f"PATCH leases/{LEASE}"] = [500]
    with suppress(KubeError):
        await scene.moving._step()
    assert (scene.evicted(), scene.control._preemption.leaving("node1")) == ([], set())
    await scene.moving._step()
    assert scene.evicted() == ["old"]
