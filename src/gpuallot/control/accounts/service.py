"""All of control's accounting, behind what `main` has to call."""

import asyncio
from collections.abc import Callable, Mapping

from gpuallot.control.accounts.copies import Copies, Schedule, Tenants
from gpuallot.control.accounts.keeper import Keeper
from gpuallot.control.accounts.reports import Reports
from gpuallot.control.accounts.store import Store
from gpuallot.control.accounts.witness import Witness
from gpuallot.control.metrics.accounts import AccountCounters
from gpuallot.kube.client import Client
from gpuallot.model.cards import GPUNode
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache


class AccountService:
    """Hears of pods and cards on every replica, and keeps the accounts on the leader."""

    def __init__(
        self,
        *,
        client: Client,
        cache: Cache,
        pods: Mapping[str, Pod],
        reports: Reports,
        counters: AccountCounters,
        may_write: Callable[[], bool],
    ) -> None:
        self._client = client
        self._reports = reports
        self._counters = counters
        self._may_write = may_write
        self._witness = Witness(cache, pods, client.now)
        self._schedule = Schedule()
        self._tenants = Tenants()

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Call it before the cache hears, which then forgets what an ended pod held."""
        if self._witness.on_pod(old, new) and old and self._reports.is_synced:
            self._schedule.on_news(old.namespace, is_urgent=True)

    def on_gpu_node(self, old: GPUNode | None, new: GPUNode | None) -> None:
        self._witness.on_gpu_node(old, new)

    def on_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        self._tenants.on_namespace(old, new)

    async def run(self) -> None:
        """For one term of leadership."""
        keeper = Keeper(
            store=Store(self._client),
            reports=self._reports,
            witness=self._witness,
            counters=self._counters,
            may_write=self._may_write,
            on_use=self._schedule.on_use,
        )
        copies = Copies(
            client=self._client,
            keeper=keeper,
            reports=self._reports,
            witness=self._witness,
            schedule=self._schedule,
            tenants=self._tenants,
            may_write=self._may_write,
        )
        async with asyncio.TaskGroup() as group:
            group.create_task(self._reports.run(self._schedule.on_news))
            group.create_task(keeper.run())
            group.create_task(copies.run())
