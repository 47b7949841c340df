"""What control's own watches add to the agents' reports: ends, queues, and the cards' time."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Final, NamedTuple

from gpuallot.accounting.folding import Folding, Sighting
from gpuallot.accounting.queues import queue_by_labels
from gpuallot.accounting.workloads import controller_of
from gpuallot.model.cards import GPUNode
from gpuallot.model.pod import Pod
from gpuallot.model.tally import PodTally
from gpuallot.model.timestamps import epoch_seconds
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo

# Long enough for a follower to take over, and count what it saw while nobody led.
_KEPT_SECONDS: Final = 300
_MAX_KEPT: Final = 20_000


class _End(NamedTuple):
    at: float
    queue: str
    # None for a pod that had its cards by claims.
    info: PodInfo | None


class Witness:
    """Knows which pods hold cards now, which have just ended, and when GPUs came and went."""

    def __init__(self, cache: Cache, pods: Mapping[str, Pod], now: Callable[[], float]) -> None:
        self.now = now
        self._cache = cache
        self._pods = pods
        # By UID, oldest first.
        self._ends: OrderedDict[str, _End] = OrderedDict()
        # By model, the GPUs that there are, and when each number of them came or went.
        self._cards: Counter[str] = Counter()
        self._steps: deque[tuple[float, str, int]] = deque(maxlen=_MAX_KEPT)

    def on_pod(self, old: Pod | None, new: Pod | None) -> bool:
        """Call it before the cache hears. Returns whether a pod that may hold cards has ended."""
        if new or not (old and old.spec.node_name):
            return False
        info = self._cache.holder(old.uid)
        if not (info or old.spec.resource_claims):
            return False
        now = self.now()
        self._ends[old.uid] = _End(now, self._cache.queue_of(old) or "", info)
        while (
            len(self._ends) > _MAX_KEPT or now - next(iter(self._ends.values())).at > _KEPT_SECONDS
        ):
            self._ends.popitem(last=False)
        return True

    def on_gpu_node(self, old: GPUNode | None, new: GPUNode | None) -> None:
        change = _gpus_of(new)
        change.subtract(_gpus_of(old))
        # It may have come while no control ran.
        created = epoch_seconds(new.metadata.creation_timestamp) if new and not old else None
        for model, count in change.items():
            if count:
                self._cards[model] += count
                self._steps.append((created or self.now(), model, count))

    @property
    def cards(self) -> dict[str, int]:
        """The cluster's GPUs, by model."""
        return dict(+self._cards)

    def capacity(self, start: float, end: float) -> dict[str, int]:
        """By model, the milliseconds of all GPUs between two recent moments."""
        seconds = {model: count * (end - start) for model, count in self._cards.items()}
        for at, model, count in self._steps:
            if at > start:
                seconds[model] -= count * (min(at, end) - start)
        return {model: round(each * 1000) for model, each in seconds.items() if each > 0.001}

    def is_holding(self, tally: PodTally) -> bool:
        """Whether the pod has yet to end."""
        return not tally.ended and tally.uid in self._pods

    def count(self, folding: Folding, tally: PodTally, *, is_last: bool = False) -> None:
        """Add the pod to the count, with all that is known of it here."""
        if pod := self._pods.get(tally.uid):
            seen = Sighting(holding=True, queue=self._cache.queue_of(pod) or "")
        elif end := self._ends.get(tally.uid):
            seen = Sighting(ended_at=end.at, queue=end.queue)
        else:
            seen = Sighting()
        queue = queue_by_labels(tally, self._cache.queues) if seen.queue is None else seen.queue
        folding.add(tally, queue=queue, seen=seen, is_last=is_last)

    def unreported(self, reported: set[str]) -> Iterator[PodTally]:
        """Tallies of granted time alone, for the bound pods that no agent has reported."""
        ended = [end.info for end in self._ends.values() if end.info]
        for info in (*self._cache.tenants(), *ended):
            pod = info.pod
            if pod.uid in reported or not (pod.spec.node_name and info.holding):
                continue
            since = pod.scheduled.last_transition_time or pod.metadata.creation_timestamp
            started_at = epoch_seconds(since) or 0
            yield PodTally(
                uid=pod.uid,
                namespace=pod.namespace,
                name=pod.name,
                started_at=started_at,
                counted_at=started_at,
                labels=pod.metadata.labels,
                owner=controller_of(pod),
                held=self._cache.usage_of(info).by_model,
            )


def _gpus_of(node: GPUNode | None) -> Counter[str]:
    return Counter(gpu.model for gpu in node.spec.gpus()) if node else Counter()
