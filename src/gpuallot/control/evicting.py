"""Preempt for pods that only we turned down, since kube-scheduler won't do so for an extender."""

import asyncio
import logging
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Final, NamedTuple

import msgspec

from gpuallot.control.book import Book
from gpuallot.control.metrics import Decisions
from gpuallot.control.preemption import Clearance, Preemption
from gpuallot.control.waking import Waiter, Waiting
from gpuallot.daemon import Changes
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import NOMINATED, evict, mark_preempted, nominate, tell
from gpuallot.model.budget import Budget
from gpuallot.model.demand import PodDemand
from gpuallot.model.pod import Pod
from gpuallot.placement.victims import harm

_log = logging.getLogger(__name__)

# Of the nodes whose pods have the lowest priority, this many that would do are compared.
_COMPARED: Final = 256
# How long the room stays held once it is free, and how long an eviction may take to show.
_GRACE_SECONDS: Final = 30.0
_ROUND_SECONDS: Final = 1.0
_GATHER_SECONDS: Final = 0.05


class Proposal(NamedTuple):
    """What kube-scheduler would evict from one node, for CPU, RAM or a count of devices."""

    victims: list[str]
    broken_budgets: int


class Evictor:
    def __init__(
        self,
        client: Client,
        book: Book,
        waiting: Waiting,
        pods: Mapping[str, Pod],
        changes: Changes,
        decisions: Decisions,
        *,
        enabled: bool,
    ) -> None:
        self._client = client
        self._book = book
        self._waiting = waiting
        self._pods = pods
        self._changes = changes
        self._decisions = decisions
        self._enabled = enabled
        self._preemption = Preemption(book)

    def see_budget(self, old: Budget | None, new: Budget | None) -> None:
        self._preemption.see_budget(old, new)
        if old and (not new or new.status.disruptions_allowed > old.status.disruptions_allowed):
            self._waiting.refused.update(waiter.pod.uid for waiter in self._waiting.all())
            self._changes.notify()

    def amend(
        self, pod: Pod, demand: PodDemand, proposals: Mapping[str, Proposal]
    ) -> dict[str, list[str]]:
        """The one proposal that does least harm once it frees cards too, or none that would."""
        options, hold = [], self._book.holds.get(pod.uid)
        for node, (going, broken) in proposals.items():
            if hold and hold.nominated and hold.tenant.node != node:
                continue
            found = self._preemption.clear(pod, demand, node, going)
            if found and (self._enabled or not found.victims):
                victims = [*filter(None, map(self._pods.get, going)), *found.victims]
                key = broken, harm([victim.spec.priority for victim in victims]), node
                options.append((key, found, victims, going))
        if not options:
            return {}
        _, best, victims, going = min(options, key=lambda option: option[0])
        self._hold(pod, best)
        for victim in victims:
            self._preemption.evicted[victim.uid] = time.monotonic() + _GRACE_SECONDS
        return {best.offer.node: [*going, *(victim.uid for victim in best.victims)]}

    def resume(self) -> None:
        """After a restart: hold again the room that victims are leaving for a nominated pod."""
        for waiter in sorted(self._waiting.all(), key=lambda waiter: -waiter.pod.spec.priority):
            pod = waiter.pod
            node = pod.status.nominated_node_name or pod.metadata.annotations.get(NOMINATED, "")
            leaving = self._preemption.leaving(node)
            if node and (offer := self._book.offer_without(pod, waiter.demand, node, leaving)):
                self._hold(pod, Clearance(offer, [], []))

    async def run(self) -> None:
        changed = self._changes.listen()
        while True:
            self._review_holds()
            hopeless: set[Hashable] = set()
            for waiter in self._waiting.take_refused():
                if self._enabled and self._preemption.outranks_any(waiter.pod):
                    await self._preempt(waiter, hopeless)
            await changed(_ROUND_SECONDS)
            await asyncio.sleep(_GATHER_SECONDS)

    async def _preempt(self, waiter: Waiter, hopeless: set[Hashable]) -> None:
        pod, book = waiter.pod, self._book
        # A job's replicas have one answer.
        asks = msgspec.msgpack.encode((waiter.demand, pod.spec.priority, book.allowed(pod)))
        if (shape := (asks, frozenset(waiter.nodes or ()))) in hopeless:
            return
        node = await self._least_harmful(waiter) if self._still_waits(pod) else ""
        if node is None:
            hopeless.add(shape)
        # The search let other pods come and go, so the node is looked at again.
        if not node or not self._still_waits(pod):
            return
        if book.rank(pod, waiter.demand, waiter.nodes or ()).best():
            return
        if found := self._preemption.clear(pod, waiter.demand, node):
            self._hold(pod, found)
            try:
                await self._evict(pod, found)
            except KubeError as error:
                _log.warning("not preempted pod=%s node=%s: %s", pod.full_name, node, error)
                self._release(pod)

    def _still_waits(self, pod: Pod) -> bool:
        known = self._pods.get(pod.uid)
        if known is None or known.metadata.deletion_timestamp:
            return False
        return not (pod.uid in self._book.holds or self._book.is_placed(pod.uid))

    async def _least_harmful(self, waiter: Waiter) -> str | None:
        pod, best, compared = waiter.pod, None, 0
        for lowest, node in sorted(self._preemption.promising(pod, waiter.nodes or ())):
            # No later node can do with less than one pod of its lowest priority.
            if best and (
                best.harm[:2] <= (lowest, 1) or (compared >= _COMPARED and best.harm[0] <= lowest)
            ):
                break
            if found := self._preemption.clear(pod, waiter.demand, node):
                best, compared = min(best or found, found, key=lambda c: c.harm), compared + 1
            # The scheduler and the webhook must not wait for the search.
            await asyncio.sleep(0)
        return best.offer.node if best else None

    def _hold(self, pod: Pod, clearance: Clearance) -> None:
        for uid in clearance.displaced:
            self._release(self._book.holds[uid].tenant.pod)
        self._book.hold(pod, clearance.offer, time.monotonic() + _GRACE_SECONDS, nominated=True)

    def _release(self, pod: Pod) -> None:
        self._book.release(pod.uid)
        self._changes.notify()

    async def _evict(self, pod: Pod, clearance: Clearance) -> None:
        """Raises KubeError."""
        node = clearance.offer.node
        # Evicting some and failing on the rest would cost their work and gain nothing.
        for victim in clearance.victims:
            await evict(self._client, victim, dry_run=True)
        for victim in clearance.victims:
            await evict(self._client, victim)
            self._preemption.note_evicted(victim, time.monotonic() + _GRACE_SECONDS)
            self._decisions.preemptions.inc()
        for victim in clearance.victims:
            # By UID, since its owner may not be allowed to know the other namespace's names.
            why = (
                f"Evicted from its cards on {node} for pod {pod.uid}, whose priority is "
                f"{pod.spec.priority}; this pod's is {victim.spec.priority}."
            )
            await tell(self._client, victim, node, "Preempted", why, False, "gpuallot-control")
            # It may be gone already.
            with suppress(KubeError):
                await mark_preempted(self._client, victim, why)
        # The room is paid for by now, so it stays held even if this fails.
        with suppress(KubeError):
            if clearance.victims:
                await nominate(self._client, pod, node)

    def _review_holds(self) -> None:
        """A nomination lasts while its victims are on their way out, and a little longer."""
        book, preemption, now = self._book, self._preemption, time.monotonic()
        preemption.evicted = {uid: at for uid, at in preemption.evicted.items() if at > now}
        for uid, hold in [(uid, hold) for uid, hold in book.holds.items() if hold.nominated]:
            pod, node, _ = hold.tenant
            waiter = self._waiting.get(uid)
            if not waiter or not book.fits_without(
                pod, waiter.demand, node, preemption.leaving(node)
            ):
                self._release(pod)
                self._waiting.untried(uid)
            elif not book.fits_without(pod, waiter.demand, node, ()):
                book.holds[uid] = hold._replace(until=now + _GRACE_SECONDS)
