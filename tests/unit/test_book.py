"""The extender's book under every order of events, with a watch that lags and restarts."""

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import strategies
from builders import GRANT, gpu_node, pod, share
from gpuallot.control.book import Book
from gpuallot.control.waking import Waiting
from gpuallot.dialects import read_demand
from gpuallot.model.cards import GPUNode
from gpuallot.model.demand import Policy
from gpuallot.model.pod import Pod
from gpuallot.placement.cards import Placement

NODES = ("a", "b")
picks = st.integers(0, 100)


def typed(manifest):
    return manifest and msgspec.convert(manifest, Pod)


def with_uid(manifest, uid):
    return manifest | {"metadata": manifest["metadata"] | {"uid": uid}}


def open_book(*nodes):
    book = Book(Policy.FIT)
    for node in nodes:
        book.see_node(None, msgspec.convert(node, GPUNode))
        book.see_agent(node["metadata"]["name"], alive=True)
    return book


class Cluster(RuleBasedStateMachine):
    """`stored` is the truth; the book hears of it only through `unseen`."""

    @initialize(nodes=st.tuples(*map(strategies.nodes, NODES)))
    def begin(self, nodes):
        self.nodes = dict(zip(NODES, nodes, strict=True))
        self.stored, self.created = {}, []
        self.restart()

    def store(self, uid, manifest):
        self.unseen.append((typed(self.stored.pop(uid, None)), typed(manifest)))
        if manifest:
            self.stored[uid] = manifest

    @rule(manifest=strategies.pods(), node=st.sampled_from(NODES))
    def arrive(self, manifest, node):
        uid = f"uid-{len(self.created)}"
        self.created.append(with_uid(manifest, uid))
        self.store(uid, self.created[-1])
        self.bind(-1, node)

    @precondition(lambda self: self.created)
    @rule(pick=picks, node=st.sampled_from(NODES))
    def bind(self, pick, node):
        """The scheduler may try any pod again, even one that is bound or gone."""
        asks = typed(self.created[pick % len(self.created)])
        sent_before = asks.uid in self.book.bookings
        if isinstance(placed := self.book.book(asks, read_demand(asks), node, 0), Placement):
            self.in_flight.append(
                (self.book.bookings[asks.uid], placed.grant.to_text(), sent_before)
            )

    @precondition(lambda self: self.in_flight)
    @rule(pick=picks, fate=st.sampled_from(["answered", "answered", "answer lost", "request lost"]))
    def land(self, pick, fate):
        booking, grant, sent_before = self.in_flight.pop(pick % len(self.in_flight))
        manifest = self.stored.get(booking.pod.uid)
        if manifest and "nodeName" not in manifest["spec"]:
            if fate != "request lost":
                annotations = manifest["metadata"]["annotations"] | {GRANT: grant}
                bound = {
                    "metadata": manifest["metadata"] | {"annotations": annotations},
                    "spec": manifest["spec"] | {"nodeName": booking.offer.node},
                }
                self.store(booking.pod.uid, bound)
        elif fate == "answered" and not sent_before:
            self.book.cancel(booking)

    @precondition(lambda self: self.stored)
    @rule(pick=picks)
    def depart(self, pick):
        self.store(list(self.stored)[pick % len(self.stored)], None)

    @precondition(lambda self: self.unseen)
    @rule(count=st.integers(1, 5))
    def watch(self, count):
        for old, new in self.unseen[:count]:
            self.book.see_pod(old, new)
        del self.unseen[:count]

    @rule()
    def settle(self):
        sending = {booking.pod.uid for booking, _, _ in self.in_flight}
        for uid, booking in list(self.book.bookings.items()):
            if uid not in sending and "nodeName" not in self.stored.get(uid, {}).get("spec", ()):
                self.book.cancel(booking)

    @rule()
    def restart(self):
        self.book, self.unseen, self.in_flight = self.rebuilt(), [], []

    def rebuilt(self):
        book = open_book(*self.nodes.values())
        for manifest in self.stored.values():
            book.see_pod(None, typed(manifest))
        return book

    @invariant()
    def no_card_is_overbooked(self):
        for name, node in self.nodes.items():
            granted = [
                (manifest, msgspec.json.decode(manifest["metadata"]["annotations"][GRANT]))
                for manifest in self.stored.values()
                if manifest["spec"].get("nodeName") == name
            ]
            assert not strategies.overbooked(node, granted)

    def teardown(self):
        """Once all is quiet, nothing is left booked that the API doesn't show."""
        if hasattr(self, "book"):
            self.in_flight = []
            self.watch(len(self.unseen))
            self.settle()
            fresh = self.rebuilt()
            assert [self.book.ledger(n) for n in NODES] == [fresh.ledger(n) for n in NODES]


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=150, stateful_step_count=60)


def test_room_is_kept_for_a_pod_that_the_agent_has_yet_to_place():
    book = open_book(gpu_node(10000))
    book.see_pod(None, typed(with_uid(pod("pinned", share(8000), nodeName="node1"), "1")))
    asks = typed(with_uid(pod("ours", share(8000)), "2"))
    assert "2000 MiB" in str(book.book(asks, read_demand(asks), "node1", 0))


def test_waiting_pods_are_woken_by_priority_and_only_as_many_as_fit():
    book = open_book(gpu_node(10000))
    waiting = Waiting(book)
    refused = {"status": {"conditions": [{"type": "PodScheduled", "status": "False"}]}}
    for name, mib, priority in (("low", 6000, 0), ("high", 6000, 9), ("huge", 60000, 99)):
        manifest = pod(name, share(mib), priority=priority, schedulerName="gpuallot") | refused
        waiting.see_pod(None, typed(with_uid(manifest, name)))
    # "high" doesn't take the room, as when it lacks CPU, so the next round is "low"'s.
    assert [[woken.name for woken in waiting.due()] for _ in range(3)] == [["high"], ["low"], []]
