"""Evict one batch for a drain, with the user's own credentials."""

import asyncio
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Final, NamedTuple

from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.eviction import Evictor, Notice
from gpuallot.kube.kinds import listed
from gpuallot.model.budget import Budget
from gpuallot.model.demand import Policy
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.disruptions import Disruptions
from gpuallot.views.drain.rules import Batch, budget_refusal, is_of_a_job

_SOURCE: Final = "gpuallot-drain"
# A Job counts only the pods that have it, as failed or as succeeded.
_JOB_TRACKING: Final = "batch.kubernetes.io/job-tracking"
# Once a gang has lost a member, the rest are tried for this long.
_GANG_SECONDS: Final = 10.0


class Attempt(NamedTuple):
    """What came of one try at a batch."""

    evicted: list[Pod]
    left: list[Pod]
    # Why those are left.
    refusal: str = ""
    # Whether waiting won't change that.
    is_final: bool = False


class BatchEvictor:
    """Rehearses a batch, keeps its pods' Jobs from failing, and evicts it."""

    def __init__(self, client: Client, *, cause: str, say: Callable[[str], None]) -> None:
        """`cause` ends the sentence of each pod's event. `say` takes a line for the user."""
        self._client = client
        self._cause = cause
        self._say = say

    async def attempt(self, batch: Batch, *, dry_run: bool) -> Attempt:
        """Raises KubeError only while nothing has been done."""
        pods = list(batch.pods)
        # Of a single pod the API server is the judge.
        budgets = await self._budgets(pods[0]) if len(pods) > 1 else []
        if budgets is None:
            why = "you may not list PodDisruptionBudgets, so it can't be told that all can go"
            return Attempt([], pods, why, is_final=True)
        disruptions = Disruptions(Cache(Policy.FIT))
        for budget in budgets:
            disruptions.on_budget(None, budget)
        evictor = Evictor(self._client, disruptions, _SOURCE)
        try:
            pods = await evictor.rehearse(pods)
        except KubeError as error:
            return await self._refused([], pods, error)
        if dry_run:
            for pod in pods:
                self._say(f"would evict pod {pod.full_name}{batch.company}")
            return Attempt(pods, [])
        # Not to be cut short by Ctrl-C, which would leave half a gang.
        evicting = asyncio.ensure_future(self._evict(evictor, batch, pods))
        try:
            return await asyncio.shield(evicting)
        except asyncio.CancelledError:
            await evicting
            raise

    async def _evict(self, evictor: Evictor, batch: Batch, pods: list[Pod]) -> Attempt:
        notice = Notice(
            reason="Drained",
            why=f"Evicted{batch.company} by `gpuallot drain`, {self._cause}.",
            avoid="To make a drain wait, give the pod a PodDisruptionBudget.",
        )
        await self._track(pods, counted=False)
        outcome = await evictor.evict_all(
            [(pod, notice) for pod in pods],
            patience_seconds=_GANG_SECONDS if len(pods) > 1 else 0,
            on_evicted=lambda pod: self._say(f"evicted pod {pod.full_name}{batch.company}"),
        )
        await self._track(outcome.left, counted=True)
        if outcome.error:
            return await self._refused(outcome.evicted, outcome.left, outcome.error)
        return Attempt(outcome.evicted, [])

    async def _track(self, pods: Iterable[Pod], *, counted: bool) -> None:
        """Say whether Jobs count these pods. One that doesn't makes another, at no cost."""

        async def patch(pod: Pod) -> None:
            key = "finalizers" if counted else "$deleteFromPrimitiveList/finalizers"
            try:
                body = {"metadata": {"uid": pod.uid, key: [_JOB_TRACKING]}}
                await self._client.merge_lists(paths.pod(pod), body)
            except KubeError as error:
                cost = "will not count its end" if counted else "will count a failure"
                if error.status != HTTPStatus.NOT_FOUND:
                    self._say(f"the Job of pod {pod.full_name} {cost}: {error}")

        await asyncio.gather(*map(patch, filter(is_of_a_job, pods)))

    async def _refused(self, evicted: list[Pod], left: list[Pod], error: KubeError) -> Attempt:
        if error.refused and error.status not in (
            HTTPStatus.CONFLICT,
            HTTPStatus.TOO_MANY_REQUESTS,
        ):
            return Attempt(evicted, left, f"its eviction is refused: {error}", is_final=True)
        try:
            budgets = await self._budgets(left[0]) or []
        except KubeError:
            budgets = []
        reasons = (budget_refusal(pod, budgets) for pod in left)
        return Attempt(evicted, left, next(filter(None, reasons), str(error)))

    async def _budgets(self, pod: Pod) -> list[Budget] | None:
        path = f"/apis/policy/v1/namespaces/{pod.namespace}/poddisruptionbudgets"
        return await listed(self._client, path, Budget)
