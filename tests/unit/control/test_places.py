"""The place that is held for a moved pod's replacement."""

import time

import msgspec
import pytest
from msgspec.structs import replace

from builders import quota, share
from gpuallot.control.consolidation.mover import as_evicted, planned
from gpuallot.control.scheduler.places import Places
from gpuallot.control.slim import slim_pod
from gpuallot.daemon import Changes
from gpuallot.model.moves import (
    RECORD,
    REQUEST,
    Purpose,
    Record,
    Stage,
    as_text,
    read_record,
    read_request,
)
from gpuallot.model.quota import ResourceQuota
from moving import Scattered, bound, card_of, replica

SPREAD = {"gpuallot.io/policy": "spread"}
NODES = ["a", "b"]


class Scene(Scattered):
    """Pod `old` is being moved from node a to the card of node b that has a share."""

    def __init__(self):
        super().__init__()
        self.node("a", 2).node("b", 2)
        self.old = self.put("a", 0, share(3000), "old", of="serve", notes=SPREAD)
        self.put("b", 1, share(6000), owner=None)
        (move,) = self.freed().moves
        self.offer = move.offer
        self.move = as_evicted(planned(move, Purpose.REQUEST, until=0))
        self.places = Places(cache=self.cache, pods=self.pods, changes=Changes())

    def tell(self, old, new):
        self.pods.pop((old or new).uid, None)
        self.pods.update({new.uid: new} if new else {})
        self.cache.on_pod(old, new)
        self.places.on_pod(old, new)

    def new(self, limits=None, *, of="serve", **fields):
        pod = replica("new", limits or share(3000), of=of, notes=SPREAD, **fields)
        now = time.strftime("%FT%TZ", time.gmtime())
        return replace(pod, metadata=replace(pod.metadata, creation_timestamp=now))

    def held_mib(self):
        return sum(used.memory_mib for used in self.cache.ledger("b").used.values()) - 6000

    def stage(self):
        return self.places.moves["old"].stage


@pytest.fixture
def scene():
    scene = Scene()
    scene.places.add(scene.move)
    return scene


@pytest.mark.parametrize("watch_is_first", [True, False])
def test_a_spread_replacement_gets_the_very_card(scene, watch_is_first):
    new = scene.new()
    assert scene.held_mib() == 3000
    if watch_is_first:
        scene.tell(None, new)
    assert scene.places.steer(new, NODES).node == "b"
    scene.cache.reserve(new, scene.cache.demand_of(new), "b", 0)
    assert card_of(scene.cache.holder("new")) == ("b", 1)
    scene.tell(new if watch_is_first else None, bound(new, scene.cache.reservations["new"].offer))
    assert (scene.stage(), scene.held_mib()) == (Stage.PLACED, 3000)
    assert not scene.places


def test_only_the_controllers_own_pod_gets_it(scene):
    for other in scene.new(of="other"), scene.new(namespace="other"):
        assert scene.places.steer(other, NODES) is None
    assert scene.held_mib() == 3000


def test_a_replacement_waits_for_the_old_pod_to_give_up_its_quota(scene):
    hard = quota({"limits.gpuallot.io/memory": "9000Mi"})
    scene.cache.on_quota(None, msgspec.convert(hard, ResourceQuota))
    assert "waits for pod old to leave" in scene.places.steer(scene.new(), NODES).why
    scene.tell(scene.old, None)
    assert scene.places.steer(scene.new(), NODES).node == "b"


def test_the_quota_is_held_once_before_and_after_the_old_pod_goes(scene):
    def used():
        return [each.used for each in scene.cache.allowed(scene.old)]

    hard = quota({"limits.gpuallot.io/memory": "9000Mi"})
    scene.cache.on_quota(None, msgspec.convert(hard, ResourceQuota))
    assert used() == [9000]
    scene.tell(scene.old, None)
    assert (used(), scene.held_mib()) == ([9000], 3000)


def test_a_replacement_that_has_grown_goes_its_own_way(scene):
    assert scene.places.steer(scene.new(share(5000)), NODES) is None
    assert (scene.stage(), scene.held_mib()) == (Stage.FAILED, 0)


def test_the_place_outlasts_a_replacement_that_is_deleted(scene):
    scene.tell(None, new := scene.new())
    scene.tell(new, None)
    assert (scene.stage(), scene.held_mib()) == (Stage.EVICTED, 3000)


def test_the_end_of_a_term_leaves_nothing_held(scene):
    scene.places.update("old", frees=scene.move.source.cards)
    assert scene.put("a", 0, share(1000)) is None
    scene.tell(None, scene.new())
    scene.places.clear()
    assert scene.held_mib() == 0
    assert scene.put("a", 0, share(1000))


@pytest.mark.parametrize("replacement", ["absent", "waiting", "bound"])
def test_a_new_leader_holds_each_place_once(replacement):
    scene = Scene()
    scene.tell(scene.old, None)
    if replacement != "absent":
        new = scene.new()
        scene.tell(None, bound(new, scene.offer) if replacement == "bound" else new)
    stored = {RECORD: as_text(Record(version=1, moves=(scene.move,)))}
    scene.places.restore(read_record(stored).moves)
    assert scene.held_mib() == 3000
    assert scene.stage() is (Stage.PLACED if replacement == "bound" else Stage.EVICTED)


def test_control_keeps_where_a_gpu_pod_may_run():
    cluster = Scattered().node("a", 1)
    wishes = {"nodeSelector": {"zone": "x"}, "tolerations": [{"key": "gpu"}]}
    pod = cluster.put("a", 0, share(1000), **wishes)
    assert slim_pod(pod).spec == pod.spec


@pytest.mark.parametrize(
    "text",
    ["", "{}", '{"version":2,"id":"a","expires":1}', '{"version":1,"id":"A\\n","expires":1}'],
)
def test_a_request_of_another_form_is_refused(text):
    with pytest.raises(ValueError, match=r"(?i)input|version|\$\.id"):
        read_request({REQUEST: text})


def test_replicas_move_in_turn_under_a_spent_quota():
    scene = Scene()
    scene.put("a", 1, share(1000), "second", of="serve")
    hard = quota({"limits.gpuallot.io/memory": "10000Mi"})
    scene.cache.on_quota(None, msgspec.convert(hard, ResourceQuota))
    moves = {m.old.pod.uid: planned(m, Purpose.REQUEST, until=0) for m in scene.freed().moves}
    for move in moves.values():
        scene.places.add(move)
    assert [scene.places.is_sound(move, scene.pods[uid]) for uid, move in moves.items()] == [
        True
    ] * 2
    scene.places.add(as_evicted(moves["old"]))
    scene.tell(None, new := scene.new())
    assert scene.places.leaving_in("default") == "old"
    scene.tell(scene.old, None)
    assert scene.places.steer(new, NODES).node == "b"
    assert scene.places.is_sound(moves["second"], scene.pods["second"])
