"""Warn the pods that near their idle timeouts, and tell the cache which of them may be evicted."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Final, NamedTuple

from gpuallot.control.accounts.reports import Reports
from gpuallot.control.scheduler import notices
from gpuallot.daemon import Changes, reconcile
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import CONTROL, annotate, tell
from gpuallot.model import names
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.idleness import notice_seconds

_log = logging.getLogger(__name__)

_ROUND_SECONDS: Final = 1.0
# An agent renews its Lease every 5 s. One that has missed two may have missed a pod's waking too.
_SILENT_SECONDS: Final = 12.0
# The API server drops an event after an hour.
_REPEAT_SECONDS: Final = 3000.0
# The rest follow in later rounds, so that the writes hold up neither the readings nor binding.
_WRITES_A_ROUND: Final = 20
_LONGEST_PAUSE_SECONDS: Final = 30.0


class _Warned(NamedTuple):
    """When a pod was first and last warned in its present idle spell, by time.monotonic()."""

    first: float
    last: float
    timeout: float


class IdleWatch:
    """A pod counts as idle only once it has had its warning for long enough to heed it."""

    def __init__(
        self,
        *,
        client: Client,
        cache: Cache,
        pods: Mapping[str, Pod],
        reports: Reports,
        silence_of: Callable[[str], float],
        changes: Changes,
    ) -> None:
        """`silence_of` gives the seconds since a node's agent last renewed its Lease."""
        self._client = client
        self._cache = cache
        self._pods = pods
        self._reports = reports
        self._silence_of = silence_of
        self._changes = changes
        # All by UID. The first has each bound pod with a timeout, and when to look at it next.
        self._timed: dict[str, float] = {}
        self._warned: dict[str, _Warned] = {}
        self._expired: set[str] = set()
        self._marked: set[str] = set()

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Call this before the waiting pods hear of it, so that an heir is known as one."""
        self._cache.idle.on_pod(old, new, now=time.monotonic())
        if new and new.spec.node_name and self._cache.opt_ins.idle_timeout(new):
            self._timed[new.uid] = 0.0
        elif old:
            self._timed.pop(old.uid, None)

    def on_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        """Call this after the cache has heard of it."""
        copies = filter(None, (old, new))
        if new and any(names.IDLE_TIMEOUT in each.metadata.annotations for each in copies):
            for pod in self._pods.values():
                if pod.namespace == new.name:
                    self.on_pod(pod, pod)

    def has_woken(self, pod: Pod) -> bool:
        """Whether, by the very latest readings, a pod with cards may no longer be evicted."""
        info = self._cache.running(pod.uid)
        if info is None or info.pod.metadata.deletion_timestamp:
            return False
        timeout = self._cache.opt_ins.idle_timeout(info.pod)
        return timeout is None or (self._near_timeout(info) or 0) < timeout

    async def run(self) -> None:
        try:
            await reconcile(self._step, every=_ROUND_SECONDS)
        finally:
            # Nothing keeps the readings fresh until the next term.
            self._warned.clear()
            self._refresh()

    def _refresh(self) -> None:
        """Give the cache the latest readings of the pods that have been warned."""
        cache, now = self._cache, time.monotonic()
        idle_since, expired = {}, {}
        for uid, warned in list(self._warned.items()):
            info = cache.running(uid)
            seconds = self._near_timeout(info) if info else None
            if not (info and seconds) or cache.opt_ins.idle_timeout(info.pod) != warned.timeout:
                del self._warned[uid]
            elif seconds >= warned.timeout and now >= warned.first + notice_seconds(warned.timeout):
                idle_since[uid], expired[uid] = now - seconds, info.node
        cache.idle.set(idle_since, now=now)
        for node in {node for uid, node in expired.items() if uid not in self._expired}:
            cache.improved(node)
            self._changes.notify()
        self._expired = set(expired)

    async def _step(self) -> None:
        self._refresh()
        for info in list(islice(self._to_warn(), _WRITES_A_ROUND)):
            await self._warn(info)
        await self._mark_heirs()

    def _near_timeout(self, info: PodInfo) -> float | None:
        """For how long it has been idle, if that is long enough for a warning."""
        timeout, silence = self._cache.opt_ins.idle_timeout(info.pod), self._silence_of(info.node)
        if timeout is None or silence > _SILENT_SECONDS or info.pod.metadata.deletion_timestamp:
            return None
        # An agent says at once that a pod has woken, so its silence counts only while it lives.
        seconds = self._reports.idle_seconds(info.node, info.pod.uid, self._client.now() - silence)
        return seconds if seconds and seconds >= timeout - notice_seconds(timeout) else None

    def _to_warn(self) -> Iterator[PodInfo]:
        """Those that have had no warning go first."""
        cache, now = self._cache, time.monotonic()
        for uid in [uid for uid, at in self._timed.items() if at <= now]:
            info = None if uid in self._warned else cache.running(uid)
            if info and self._near_timeout(info):
                yield info
            else:
                timeout = cache.opt_ins.idle_timeout(self._pods[uid]) or 0
                self._timed[uid] = now + min(timeout / 16, _LONGEST_PAUSE_SECONDS)
        again = (uid for uid, warned in self._warned.items() if warned.last < now - _REPEAT_SECONDS)
        yield from filter(None, map(cache.running, again))

    async def _warn(self, info: PodInfo) -> None:
        pod, seconds = info.pod, self._near_timeout(info)
        timeout = self._cache.opt_ins.idle_timeout(pod)
        if not (seconds and timeout):
            return
        message = notices.idle_warning(self._cache, pod, seconds)
        if await tell(self._client, pod, info.node, notices.IDLE, message, True, CONTROL):
            now, before = time.monotonic(), self._warned.get(pod.uid)
            self._warned[pod.uid] = _Warned(before.first if before else now, now, timeout)
        elif pod.uid in self._timed:
            # To the back, or pods whose events are always refused would use up every round.
            self._timed[pod.uid] = self._timed.pop(pod.uid)

    async def _mark_heirs(self) -> None:
        """The annotation tells the next leader, and the pod's owner, why it evicts nobody."""
        unmarked = self._cache.idle.unmarked
        self._marked.intersection_update(unmarked)
        pods = (self._pods.get(uid) for uid in unmarked if uid not in self._marked)
        due = [(pod, unmarked[pod.uid]) for pod in pods if pod and (pod.turned_down or pod.gates)]
        for pod, forerunner in due[:_WRITES_A_ROUND]:
            try:
                await annotate(self._client, pod, names.REPLACES_IDLE, forerunner)
            except KubeError as error:
                _log.warning("not marked pod=%s: %s", pod.full_name, error)
                continue
            self._marked.add(pod.uid)
            message = notices.heir(pod, forerunner)
            await tell(self._client, pod, "", "ReplacesIdlePod", message, False, CONTROL)
