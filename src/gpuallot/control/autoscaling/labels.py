"""Keep the label of free cards true for those who go by it, and write nothing while nobody does."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable
from typing import Final

from gpuallot.daemon import Retry, reconcile
from gpuallot.dialects.free_cards import heeds_free_cards
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import lift_gates
from gpuallot.model import names
from gpuallot.model.autoscaling import FREE_CARDS_LABEL
from gpuallot.model.pod import Pod
from gpuallot.scheduling.autoscaling.free_cards import FreeCardLabels
from gpuallot.scheduling.cache import Cache

_log = logging.getLogger(__name__)

_AT_ONCE: Final = 8
_REST_SECONDS: Final = 0.25


class Labeller:
    """Labels pods for stand-ins, and for the whole-card pods of other schedulers."""

    def __init__(self, client: Client, cache: Cache) -> None:
        self._client = client
        self._labels = FreeCardLabels(cache)
        # Other schedulers' unbound pods that go by the label, by UID.
        self._heeding: dict[str, Pod] = {}
        self._woken = asyncio.Event()

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        self._labels.on_pod(old, new)
        if new and not new.spec.node_name and heeds_free_cards(new):
            self._heeding[new.uid] = new
        elif old:
            self._heeding.pop(old.uid, None)
        if self._heeding:
            self._woken.set()

    async def run(self) -> None:
        retry = Retry(errors=(KubeError,), log=_log, message="pod not labelled: %s", seconds=1)
        await reconcile(self._admit, on=self._woken, rest=_REST_SECONDS, retry=retry)

    async def label_for_stand_ins(self) -> None:
        await write_all(self._label(*due) for due in self._labels.due_for_stand_ins())

    async def _admit(self) -> float | None:
        """Such a pod is gated until the labels, which may have been stale, are written."""
        if not self._heeding:
            return None
        gated = [pod for pod in self._heeding.values() if pod.has_gate(names.FREE_CARDS_GATE)]
        try:
            await write_all(self._label(*due) for due in self._labels.due_for_schedulers())
        finally:
            # One pod that can't be labelled must not hold up another scheduler for good.
            await write_all(lift_gates(self._client, pod, [names.FREE_CARDS_GATE]) for pod in gated)
        # Cards also change with no news of a pod.
        return 1

    async def _label(self, pod: Pod, value: str) -> None:
        metadata = {"uid": pod.uid, "labels": {FREE_CARDS_LABEL: value}}
        await self._client.merge(paths.pod(pod), {"metadata": metadata})


async def write_all(writes: Iterable[Awaitable[object]]) -> None:
    """Make them all, a few at a time, and then raise the first error that matters.

    That a pod has gone meanwhile, or is there already, doesn't.
    """
    pending, errors = iter(writes), []

    async def work() -> None:
        for write in pending:
            try:
                await write
            except KubeError as error:
                if error.status not in (404, 409):
                    errors.append(error)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
    if errors:
        raise errors[0]
