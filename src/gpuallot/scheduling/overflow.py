"""Keep a long line of pods that don't fit away from kube-scheduler. No I/O and no clock.

It retries each pod that an extender has refused at every event, and new pods queue behind those
retries. So it is given only the head of the line, and the rest wait behind a scheduling gate,
which can be set only when a pod is created.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Final

import numpy as np

from gpuallot.model.pod import Pod
from gpuallot.model.tickets import TICKET_GATE
from gpuallot.placement.refusal import Refusal, summarise
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.waiting import Waiter, Waiting, urgency

# A retry costs about 15 microseconds a node, and comes every 10 s. This many pods times nodes
# take under 3% of kube-scheduler's time.
_PODS_TIMES_NODES: Final = 16000
_MOST_PODS: Final = 64
# An admitted pod is counted for this long, since the watch has yet to bring it.
_WATCH_LAG_SECONDS: Final = 1.0


def head_of_line(nodes: int) -> int:
    """How many waiting pods kube-scheduler can keep retrying unnoticed, in a cluster that large."""
    return max(1, min(_MOST_PODS, _PODS_TIMES_NODES // max(nodes, 1)))


class Overflow:
    """Says which new pods wait behind the gate, and which of those have reached the head."""

    def __init__(self, cache: Cache, waiting: Waiting) -> None:
        self._cache = cache
        self._waiting = waiting
        # When each pod was let through, and its priority.
        self._admitted: deque[tuple[float, int]] = deque(maxlen=_MOST_PODS)

    def holds_back(self, pod: Pod, now: float) -> bool:
        """For a pod that is being created."""
        while self._admitted and self._admitted[0][0] < now - _WATCH_LAG_SECONDS:
            self._admitted.popleft()
        priorities = chain((priority for _, priority in self._admitted), self._with_scheduler())
        is_behind = self._fill_the_head(priorities, pod)
        if self._is_over_limit(pod) or (is_behind and self._misfits(pod)):
            return True
        self._admitted.append((now, pod.spec.priority))
        return False

    def now_at_the_head(self) -> list[Waiter]:
        """The gated pods that kube-scheduler should have, whether or not they fit.

        It then orders them rightly against less urgent ones, and preempts for them.
        """
        gated = sorted(self._waiting.gated(), key=lambda waiter: urgency(waiter.pod))
        priorities, next_up = list(self._with_scheduler()) if gated else [], []
        for waiter in gated:
            if self._fill_the_head(priorities, waiter.pod):
                break
            if not (self._waiting.is_apart(waiter.pod.uid) or self._is_over_limit(waiter.pod)):
                priorities.append(waiter.pod.spec.priority)
                next_up.append(waiter)
        return next_up

    def reason(self, waiter: Waiter) -> str | None:
        """Why a gated pod doesn't fit, or None if it does by now."""
        cache, pod, demand = self._cache, waiter.pod, waiter.demand
        ranking, nodes = cache.rank_all(pod, demand), self._waiting.open_nodes.of(pod)
        among = np.array([name in nodes for name in ranking.names], bool)
        if not among.any():
            return "its selectors and tolerations leave it no GPU node"
        if ranking.fits[among].any():
            return None
        nearest, further = ranking.nearest(among)
        offers = {node: cache.offer(pod, demand, node) for node in nearest}
        return summarise({n: why for n, why in offers.items() if isinstance(why, Refusal)}, further)

    def _with_scheduler(self) -> Iterator[int]:
        """The priority of each pod that kube-scheduler tries, and that has no room yet."""
        for waiter in self._waiting.ungated():
            pod = waiter.pod
            if pod.uid not in self._cache.reservations and set(pod.gates) <= {TICKET_GATE}:
                yield pod.spec.priority

    def _fill_the_head(self, priorities: Iterable[int], pod: Pod) -> bool:
        """Whether enough of these pods are ahead of that one."""
        room = head_of_line(self._cache.count_nodes())
        ahead = (priority for priority in priorities if priority >= pod.spec.priority)
        return len(list(islice(ahead, room))) == room

    def _is_over_limit(self, pod: Pod) -> bool:
        """Of a team's pod. An autoscaler that saw it as unschedulable would buy a node in vain."""
        cache = self._cache
        demand = cache.read(pod).demand if cache.queues.limits_on(pod.namespace) else None
        if demand is None or not any(each.whole for each in demand.containers.values()):
            return False
        return cache.exceeds_quota(pod, demand)

    def _misfits(self, pod: Pod) -> bool:
        demand = self._cache.read(pod).demand
        if demand is None:
            return False
        fitting = self._cache.rank_all(pod, demand).fitting()
        return self._waiting.open_nodes.of(pod).isdisjoint(fitting)
