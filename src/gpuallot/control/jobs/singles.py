"""What the line means for a single pod at the filter: its turn, and the room that others keep."""

import time
from collections.abc import Callable, Collection
from typing import Final, NamedTuple

from gpuallot.control.jobs.attempt import Attempt, Stage
from gpuallot.control.jobs.attempts import Attempts
from gpuallot.control.jobs.dispatcher import Dispatcher
from gpuallot.model.claims import has_own_claims
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.cluster import ViewCluster
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.line.types import Why

_KEPT: Final = "the node is kept for a large job that has waited longer"


class Shut(NamedTuple):
    """Nodes that a pod may not use, whether or not it fits there."""

    why: str
    # None for all.
    nodes: frozenset[str] | None = None

    def has(self, node: str) -> bool:
        return self.nodes is None or node in self.nodes


class Singles:
    """Answers for the pods that are in no gang."""

    def __init__(
        self,
        *,
        cache: Cache,
        jobs: Jobs,
        line: Line,
        cluster: Callable[[], ViewCluster],
        attempts: Attempts,
        dispatcher: Dispatcher,
    ) -> None:
        self._cache = cache
        self._jobs = jobs
        self._line = line
        self._cluster = cluster
        self._attempts = attempts
        self._dispatcher = dispatcher

    async def shut_to(self, pod: Pod) -> Shut | None:
        is_enlisted = self._jobs.key_of(pod.uid) is not None
        if not (is_enlisted or self._line) or self._cache.is_placed(pod.uid):
            return None
        if attempt := self._attempts.of(pod.uid):
            return self._for_planned(attempt, pod)
        # It has preempted by itself, or is being asked about twice.
        if self._cache.held(pod.uid):
            return None
        if is_enlisted:
            self._attempts.heard_of(pod.uid)
            why = self._dispatcher.aside.get(pod.uid) or self._line.why(pod.uid) or Why.UNTRIED
            return Shut(f"the pod waits in line: {why}")
        return await self._for_newcomer(pod)

    def refused(self, pod: Pod, nodes: Collection[str]) -> None:
        """None of the nodes that the stock filters passed took the pod."""
        attempt = self._attempts.of(pod.uid)
        if attempt and attempt.stage is not Stage.CLEARING:
            self._attempts.turn_away(attempt, pod, nodes)

    def _for_planned(self, attempt: Attempt, pod: Pod) -> Shut | None:
        """It has its room, and the filter may still find that its own wishes favour another."""
        if attempt.stage is Stage.CLEARING:
            return Shut("the pod waits for evicted pods to leave")
        seat, kept = attempt.seats[pod.uid], self._line.kept
        seat.is_filtered = True
        return Shut(_KEPT, kept.nodes - {seat.info.node}) if kept else None

    async def _for_newcomer(self, pod: Pod) -> Shut | None:
        cache, line, dispatcher = self._cache, self._line, self._dispatcher
        may_keep_limit = line.keeps_limits and cache.is_limited(pod.namespace)
        # A pod with no queue would not join the line, and kept room protects those that it passes.
        may_overtake = dispatcher.is_behind and (dispatcher.is_quick or bool(cache.queues))
        if not (line.kept or may_keep_limit or may_overtake):
            return None
        info = cache.read(pod)
        if info.demand is None:
            return Shut(_KEPT, line.kept.nodes) if line.kept and has_own_claims(pod) else None
        cluster = self._cluster()
        newcomer = cluster.newcomer(info)
        if may_overtake and line.overtakes(newcomer, cluster):
            if dispatcher.is_quick:
                await dispatcher.catch_up()
            elif newcomer.queue:
                return Shut("room has just come free, and the jobs in line have it first")
        if may_keep_limit and line.takes_kept_limit(newcomer, cluster):
            return Shut(Why.LIMIT_KEPT)
        kept = line.shut_to(newcomer, cluster, now=time.time())
        return Shut(_KEPT, kept) if kept else None
