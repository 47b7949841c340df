"""Wake the pods that now fit.

kube-scheduler can't know that the extender's state has changed, and would leave a refused pod
for five minutes. It retries a pod at once when the pod itself changes, so we touch just those
that would now be placed.
"""

import asyncio
import logging
from dataclasses import dataclass
from typing import Final

from gpuallot.control.book import Book
from gpuallot.daemon import Changes
from gpuallot.dialects import demand_or_none
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import annotate, timestamp
from gpuallot.model import names
from gpuallot.model.demand import PodDemand
from gpuallot.model.ledger import Ledger
from gpuallot.model.pod import Pod
from gpuallot.placement.nodes import decide

_log = logging.getLogger(__name__)

# Time for the pods just woken to take their room, before it is offered to the next ones.
_ROUND_SECONDS: Final = 1.0
_GATHER_SECONDS: Final = 0.02


@dataclass
class _Waiter:
    pod: Pod
    demand: PodDemand
    # The book's version when the pod last had its chance.
    tried_at: int = 0


class Waiting:
    """The unbound pods of our scheduler."""

    def __init__(self, book: Book) -> None:
        self._book = book
        self._waiters: dict[str, _Waiter] = {}

    def see_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and not new.spec.node_name and new.spec.scheduler_name == names.SCHEDULER:
            if waiter := self._waiters.get(new.uid):
                waiter.pod = new
            elif demand := demand_or_none(new, self._book.policy):
                self._waiters[new.uid] = _Waiter(new, demand)
        elif old:
            self._waiters.pop(old.uid, None)

    def tried(self, uid: str, version: int) -> None:
        if waiter := self._waiters.get(uid):
            waiter.tried_at = version

    def due(self) -> list[Pod]:
        """The pods that fit together, most urgent first. They count as tried from now on."""
        book = self._book
        fresh = [
            waiter
            for uid, waiter in self._waiters.items()
            if waiter.tried_at < book.version
            and waiter.pod.turned_down
            and uid not in book.bookings
        ]
        fresh.sort(key=lambda w: (-w.pod.spec.priority, w.pod.metadata.creation_timestamp or ""))
        promised: dict[str, Ledger] = {}
        due = []
        for waiter in fresh:
            nodes = book.improved_since(waiter.tried_at, waiter.pod.namespace)
            fitting = [offer.node for offer in book.decide(waiter.pod, waiter.demand, nodes).offers]
            left = {n: ledger for n in fitting if (ledger := promised.get(n) or book.ledger(n))}
            offers = decide(waiter.demand, left).offers
            if offers:
                promised[offers[0].node] = left[offers[0].node].plus(offers[0].placement.holding)
                due.append(waiter.pod)
            # One whose room was promised to a pod ahead stays in line: that pod may be stuck on
            # CPU or a taint.
            if offers or not fitting:
                waiter.tried_at = book.version
        return due


async def keep_waking(client: Client, waiting: Waiting, changes: Changes) -> None:
    changed = changes.listen()
    while True:
        due = waiting.due()
        for pod in due:
            try:
                await annotate(client, pod, names.WOKEN, timestamp())
            except KubeError as error:
                _log.warning("not woken pod=%s: %s", pod.full_name, error)
                waiting.tried(pod.uid, 0)
        if not due:
            await changed(None)
        await asyncio.sleep(_ROUND_SECONDS if due else _GATHER_SECONDS)
