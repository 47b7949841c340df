"""The one way in which control and the commands evict a pod."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Final, NamedTuple, TypeAlias

from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import CONTROL, evict, get_pod, mark_preempted, tell
from gpuallot.model.pod import Pod
from gpuallot.scheduling.disruptions import Disruptions

_log = logging.getLogger(__name__)

# How long an eviction may take to show in a watch.
SHOW_SECONDS: Final = 30.0
# A pod that hangs in the driver never ends. This long after its grace period, we look elsewhere.
_STUCK: Final = timedelta(minutes=2)
# How long a pod is passed over once its eviction was refused, as an admission policy may.
_SPARED_SECONDS: Final = 120.0
_RETRY_SECONDS: Final = 2.0
_AT_ONCE: Final = 16


@dataclass(frozen=True, kw_only=True)
class Notice:
    """What an evicted pod is told in its event."""

    # The event's reason, such as `Preempted`.
    reason: str
    # Whole sentences: who evicted it and why, and what its owner can do about that.
    why: str
    avoid: str
    # Whether a waiting pod gets its room. kube-scheduler must then see it as preempted.
    makes_room: bool = False

    @property
    def message(self) -> str:
        return f"{self.why} {self.avoid}".strip()


Order: TypeAlias = tuple[Pod, Notice]


class Outcome(NamedTuple):
    """What became of several evictions. A pod that had gone anyway is in neither list."""

    evicted: list[Pod]
    left: list[Pod]
    # The last refusal, if some are left because of one.
    error: KubeError | None


def stuck_before() -> str:
    """A pod that was due to be gone before this timestamp is not waited for."""
    return f"{datetime.now(UTC) - _STUCK:%FT%TZ}"


class Evictor:
    """Evicts through the Eviction API, tells each pod why, and keeps `disruptions` informed."""

    def __init__(self, client: Client, disruptions: Disruptions, source: str = CONTROL) -> None:
        """`source` is the component that the events name."""
        self._client = client
        self._disruptions = disruptions
        self._source = source
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def expect(self, pods: Collection[Pod]) -> None:
        """Count these pods as leaving, so that no other plan has them too."""
        for pod in pods:
            self._disruptions.note_evicted(pod, time.monotonic() + SHOW_SECONDS)

    def forget(self, pods: Collection[Pod]) -> None:
        """Undo `expect`."""
        for pod in pods:
            self._disruptions.note_evicted(pod, 0.0)
        self.expire()

    def expire(self) -> None:
        """End what was assumed of pods only for a time."""
        self._disruptions.on_time(time.monotonic(), stuck_before())

    async def rehearse(self, pods: Collection[Pod]) -> list[Pod]:
        """Ask whether all could be evicted now, and return those that are still there.

        Raises KubeError if not. Evicting only some would cost their work and gain nothing.
        """
        # A dry run spends none of a budget, so it passes each of several that can't all go.
        if too_many := self._disruptions.beyond_budget(pods):
            raise KubeError(429, too_many)
        answers = await asyncio.gather(*map(self._rehearse, pods))
        for answer in answers:
            if isinstance(answer, KubeError):
                raise answer
        return [pod for pod, is_there in zip(pods, answers, strict=True) if is_there]

    async def evict(self, pod: Pod, notice: Notice) -> bool:
        """Evict the pod and tell it why. False if it had gone; raises KubeError if it stays."""
        if not await self._ask(pod, dry_run=False):
            return False
        client, node, message = self._client, pod.spec.node_name, notice.message
        await tell(client, pod, node, notice.reason, message, False, self._source)
        if notice.makes_room:
            # It may be gone already.
            with suppress(KubeError):
                await mark_preempted(client, pod, message)
        return True

    async def evict_together(
        self, orders: Collection[Order], *, patience_seconds: float = 0
    ) -> Outcome:
        """Evict pods that are of no use apart, such as a gang: none, unless all can go."""
        pods = [pod for pod, _ in orders]
        try:
            await self.rehearse(pods)
        except KubeError as error:
            return Outcome([], pods, error)
        return await self.evict_all(orders, patience_seconds=patience_seconds)

    async def evict_all(
        self,
        orders: Collection[Order],
        *,
        patience_seconds: float,
        may_act: Callable[[], bool] = lambda: True,
        is_still_due: Callable[[Pod], bool] = lambda _: True,
        on_evicted: Callable[[Pod], None] = lambda _: None,
    ) -> Outcome:
        """Evict these pods, and for that long go on trying those that the API server refuses.

        `is_still_due` is asked before each further try, and a pod for which it says no is left.
        """
        evicted: list[Pod] = []
        spared: list[Pod] = []
        errors: list[KubeError] = []

        async def has_gone(pod: Pod, notice: Notice) -> bool:
            async with self._turns:
                if not may_act():
                    return False
                try:
                    if await self.evict(pod, notice):
                        evicted.append(pod)
                        on_evicted(pod)
                except KubeError as error:
                    _log.warning("not evicted pod=%s: %s", pod.full_name, error)
                    errors.append(error)
                    return False
            return True

        until = time.monotonic() + patience_seconds
        while True:
            gone = await asyncio.gather(*(has_gone(pod, notice) for pod, notice in orders))
            orders = [order for order, is_gone in zip(orders, gone, strict=True) if not is_gone]
            left = [pod for pod, _ in orders]
            if not left or time.monotonic() >= until:
                left += spared
                return Outcome(evicted, left, errors[-1] if left and errors else None)
            self.expect(left)
            await asyncio.sleep(_RETRY_SECONDS)
            due = {pod.uid for pod in left if is_still_due(pod)}
            spared += (pod for pod in left if pod.uid not in due)
            orders = [(pod, notice) for pod, notice in orders if pod.uid in due]

    async def _rehearse(self, pod: Pod) -> bool | KubeError:
        try:
            async with self._turns:
                return await self._ask(pod, dry_run=True)
        except KubeError as error:
            return error

    async def _ask(self, pod: Pod, *, dry_run: bool) -> bool:
        try:
            is_there = await self._post(pod, dry_run=dry_run)
        except KubeError as error:
            if error.status:
                self._disruptions.spare(pod, time.monotonic() + _SPARED_SECONDS)
            raise
        if not (dry_run and is_there):
            self.expect([pod])
        return is_there

    async def _post(self, pod: Pod, *, dry_run: bool) -> bool:
        """False if the pod had gone. Raises KubeError if it stays."""
        try:
            await evict(self._client, pod, dry_run=dry_run, by_agent=False)
        except KubeError as error:
            if error.status == 404:
                return False
            # A conflict is either a namesake or a busy disruption budget.
            if error.status != 409 and (error.refused or dry_run):
                raise
            found = await get_pod(self._client, pod.namespace, pod.name, pod.uid)
            if found is None:
                return False
            # With no clear answer, the eviction may have landed.
            if error.refused or not found.metadata.deletion_timestamp:
                raise
        return True
