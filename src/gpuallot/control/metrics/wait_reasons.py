"""Why each unbound pod waits, in one word, for the metrics.

The extender never hears of a pod that the stock filters stop, nor of any after a restart until it
is woken. So the reasons are worked out here, in the background and at a bounded cost.
"""

import asyncio
import time
from collections.abc import Hashable
from typing import Final

import msgspec

from gpuallot.daemon import reconcile
from gpuallot.placement.refusal import Cause
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.waiting import Waiter, Waiting

# No scheduler has turned it down yet.
QUEUED: Final = "queued"
# Cards are free for it, so CPU, RAM, a selector, a taint or a volume is what stops it.
OTHER: Final = "other"
ALL: Final = (QUEUED, OTHER, *(cause.name.lower() for cause in Cause))

_ROUND_SECONDS: Final = 1.0
# Rest this many times as long as the work took.
_REST: Final = 49
# Waking costs too, so shorter rests are saved up.
_LEAST_REST_SECONDS: Final = 0.02


class Reasons:
    """Keeps a reason for each pod that has been turned down."""

    def __init__(self, cache: Cache, waiting: Waiting) -> None:
        self._cache = cache
        self._waiting = waiting
        self._known: dict[str, str] = {}

    def of(self, waiter: Waiter) -> str:
        return self._known.get(waiter.pod.uid, QUEUED)

    async def run(self) -> None:
        await reconcile(self.refresh, every=_ROUND_SECONDS)

    async def refresh(self) -> None:
        cache = self._cache
        refused = [waiter for waiter in self._waiting.all() if waiter.pod.turned_down]
        self._known = {waiter.pod.uid: self.of(waiter) for waiter in refused}
        answers: dict[Hashable, str] = {}
        rest = 0.0
        for waiter in refused:
            began, pod = time.monotonic(), waiter.pod
            allowed = cache.allowed(pod)
            # A job's replicas have one answer.
            shape = msgspec.msgpack.encode((waiter.demand, allowed)), waiter.nodes
            if shape not in answers:
                ranking = cache.rank(pod, waiter.demand, list(waiter.nodes or cache.nodes()))
                answers[shape] = OTHER if ranking.best() else ranking.nearest_cause().name.lower()
            self._known[pod.uid] = answers[shape]
            rest += _REST * (time.monotonic() - began)
            if rest > _LEAST_REST_SECONDS:
                await asyncio.sleep(rest)
                rest = 0
