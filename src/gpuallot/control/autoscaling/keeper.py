"""Keep the stand-in pods that the waiting work calls for, and no others."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from itertools import takewhile
from typing import Final

from gpuallot.control.autoscaling.detection import Autoscalers
from gpuallot.control.autoscaling.labels import Labeller, write_all
from gpuallot.control.autoscaling.manifests import by_name, stand_in_pod
from gpuallot.control.autoscaling.memory import PoolMemory
from gpuallot.daemon import Retry, reconcile
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.informer import Informer
from gpuallot.model.autoscaling import STAND_IN_LABEL
from gpuallot.model.config import Config
from gpuallot.model.pod import Pod
from gpuallot.scheduling.autoscaling.pools import Stalls
from gpuallot.scheduling.autoscaling.stand_ins import Need, Shortage, waiting_jobs
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.waiting import Waiting

_log = logging.getLogger(__name__)

_BUSY_SECONDS: Final = 0.25
_IDLE_SECONDS: Final = 1.0
_WITHDRAW_REST_SECONDS: Final = 0.01
# A job that has only just come is often about to start.
_SETTLE_SECONDS: Final = 2.0
# The next pass waits this many times as long as one took, so that binding isn't slowed.
_REST: Final = 30
_SLICE_SECONDS: Final = 0.001
_WRITES_A_ROUND: Final = 100
_DELAY: Final = "cluster-autoscaler.kubernetes.io/pod-scale-up-delay"
# An odd figure, by which we know it for ours.
_FOR_GOOD: Final = "87601h"
_UNSCHEDULABLE: Final = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "It stands in for GPU pods that wait for a node, and will never run.",
}


class Autoscaling:
    """The leader's loop that has an autoscaler add nodes for what it can't read itself."""

    def __init__(
        self,
        *,
        client: Client,
        config: Config,
        cache: Cache,
        waiting: Waiting,
        jobs: Jobs,
        pods: Mapping[str, Pod],
    ) -> None:
        self._client = client
        self._config = config
        self._cache = cache
        self._waiting = waiting
        self._jobs = jobs
        self._pods = pods
        self._labeller = Labeller(client, cache)
        self.autoscalers = Autoscalers(client)
        self._memory = PoolMemory(client, config, cache)
        self._path = paths.pods(config.namespace)
        selectors = {"labelSelector": STAND_IN_LABEL}
        self._stand_ins = Informer(client, self._path, Pod, self._on_stand_in, selectors)
        self._may_withdraw = asyncio.Event()
        # The last pass's, and since when each has been needed. By name, and by `time.monotonic()`.
        self._needs: dict[str, Need] = {}
        self._needed_since: dict[str, float] = {}
        # The UIDs of the pods that those stand for.
        self._stood_for: set[str] = set()
        self._next_pass = 0.0
        # Whether `_needs` is of this term. Until then an earlier leader's stand-ins stay.
        self._has_judged = False
        self._stalls = Stalls()

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        self._labeller.on_pod(old, new)
        if old and old.uid in self._stood_for:
            self._may_withdraw.set()

    def _on_stand_in(self, _old: Pod | None, new: Pod | None) -> None:
        if new and new.name not in self._needs:
            self._may_withdraw.set()

    async def run(self) -> None:
        self._needs, self._next_pass, self._has_judged = {}, 0.0, False
        self._memory.reread()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._labeller.run())
            group.create_task(self._stand_ins.run())
            group.create_task(self.autoscalers.statuses.run())
            await self._stand_ins.catch_up()
            await self.autoscalers.statuses.catch_up()
            message = "stand-ins not kept: %s"
            retry = Retry(errors=(KubeError,), log=_log, message=message, seconds=5)
            # Until its stand-in has gone, a pod that has been bound counts twice.
            withdrawing = reconcile(
                self._withdraw,
                on=self._may_withdraw,
                rest=_WITHDRAW_REST_SECONDS,
                wait_first=True,
                retry=retry,
            )
            group.create_task(withdrawing)
            await reconcile(self._step, retry=retry)

    @property
    def _is_on(self) -> bool:
        setting, found = self._config.autoscaling.stand_ins, self.autoscalers
        is_found = found.karpenter or found.cluster_autoscaler
        return setting == "always" or (setting == "auto" and is_found)

    async def _step(self) -> float:
        await self.autoscalers.ask_if_due()
        shortage = None
        if not self._is_on:
            self._needs, self._stood_for = {}, set()
        else:
            await self._memory.keep()
            if time.monotonic() >= self._next_pass:
                shortage = await self._pass()
        self._has_judged = self._has_judged or bool(shortage) or not self._is_on
        # A node that was bought for a stand-in must not be closed to it while it still exists.
        await self._withdraw()
        if shortage:
            await self._hold_back(shortage.over_limit)
            if self._needs:
                await self._labeller.label_for_stand_ins()
        await self._add_missing()
        return _BUSY_SECONDS if self._needs or self._stand_ins.items else _IDLE_SECONDS

    async def _pass(self) -> Shortage | None:
        """Work out `_needs` anew. None if the queues changed under it."""
        cache, queues = self._cache, self._cache.queues
        began, worked = time.perf_counter(), 0.0

        async def pause() -> None:
            nonlocal began, worked
            took = time.perf_counter() - began
            if took > _SLICE_SECONDS:
                await asyncio.sleep(0)
                began, worked = time.perf_counter(), worked + took

        jobs = waiting_jobs(cache, self._waiting, self._jobs)
        pools = self._memory.pools(self._stalls.stalled_at) if jobs else []
        shortage = Shortage(cache, pools, skips_claims=self.autoscalers.karpenter)
        for job in takewhile(lambda _: not shortage.is_full, jobs):
            for _ in shortage.add(job):
                await pause()
                if cache.queues is not queues:
                    return None
        needs = []
        for need in shortage.needs():
            needs.append(need)
            await pause()
        self._needs, now = by_name(needs), time.monotonic()
        self._next_pass = now + _REST * (worked + time.perf_counter() - began)
        self._needed_since = {name: self._needed_since.get(name, now) for name in self._needs}
        self._stood_for = {pod.uid for need in needs for pod in need.pods}
        self._stalls.note(Counter(need.kind for need in needs if need.kind), now=now)
        return shortage

    async def _withdraw(self) -> None:
        """Delete the needless ones, with no wait for the next pass, which may be seconds away."""
        if not self._has_judged:
            return
        self._needs = {n: need for n, need in self._needs.items() if self._still_waits(need)}
        gone = [pod for pod in self._stand_ins.items.values() if pod.name not in self._needs]
        await write_all(self._client.delete(paths.pod(pod)) for pod in gone)

    def _still_waits(self, need: Need) -> bool:
        pods = (self._pods.get(pod.uid) for pod in need.pods)
        return any(pod and not (pod.spec.node_name or self._cache.holder(pod.uid)) for pod in pods)

    async def _add_missing(self) -> None:
        have = {pod.name: pod for pod in self._stand_ins.items.values()}
        settled = time.monotonic() - _SETTLE_SECONDS
        missing = [
            name
            for name in self._needs
            if self._needed_since[name] <= settled and not (name in have and have[name].turned_down)
        ]
        await write_all(self._add(name, exists=name in have) for name in missing[:_WRITES_A_ROUND])

    async def _add(self, name: str, *, exists: bool) -> None:
        if name not in self._needs:
            return
        if not exists:
            pod = stand_in_pod(name, self._needs[name], owner=self._memory.owner)
            await self._client.post(self._path, pod)
        status = {"status": {"conditions": [_UNSCHEDULABLE]}}
        await self._client.merge(f"{self._path}/{name}/status", status)

    async def _hold_back(self, over_limit: list[Pod]) -> None:
        """Have Cluster Autoscaler pass over the whole-card pods that their limits would refuse."""
        over = {pod.uid for pod in over_limit} if self.autoscalers.cluster_autoscaler else set()
        due: list[tuple[Pod, str | None]] = []
        for waiter in self._waiting.all():
            delay = waiter.pod.metadata.annotations.get(_DELAY)
            if waiter.pod.uid in over and delay is None:
                due.append((waiter.pod, _FOR_GOOD))
            elif waiter.pod.uid not in over and delay == _FOR_GOOD:
                due.append((waiter.pod, None))
        await write_all(self._delay(*each) for each in due[:_WRITES_A_ROUND])

    async def _delay(self, pod: Pod, delay: str | None) -> None:
        metadata = {"uid": pod.uid, "annotations": {_DELAY: delay}}
        await self._client.merge(paths.pod(pod), {"metadata": metadata})
