"""This node's GPUReport: use when it has moved, pods' tallies, and findings as they change."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Any, Final

from gpuallot.agent.context import AgentContext
from gpuallot.agent.status.findings import Findings
from gpuallot.agent.usage.accounts import Accounting
from gpuallot.agent.usage.meter import Meter
from gpuallot.daemon import reconcile
from gpuallot.kube import paths
from gpuallot.kube.client import KubeError
from gpuallot.kube.pods import timestamp
from gpuallot.model import names
from gpuallot.model.report import CardUse, GPUReportSpec, has_moved
from gpuallot.model.report_pace import Pace

_log = logging.getLogger(__name__)

# Nothing watches the report for us, so this is how one that was deleted comes back.
_REFRESH_SECONDS: Final = 300.0


class Reporter:
    """Writes the GPUReport."""

    def __init__(
        self,
        context: AgentContext,
        *,
        ownership: Callable[[], dict[str, Any] | None],
        accounting: Accounting,
        meter: Meter,
        findings: Findings,
    ) -> None:
        """`ownership` gives the metadata of an object of this node's, once the Node is known."""
        self._client = context.client
        self._changes = context.changes
        self._seconds = context.config.agent.report_seconds
        self._ownership = ownership
        self._accounting = accounting
        self._meter = meter
        self._findings = findings
        self._pace = Pace(self._seconds)
        self._written = GPUReportSpec()
        self._written_for: dict[str, Any] | None = None
        # The accounts that were last compared with the report. Each reading makes new ones.
        self._seen: object = None
        self._use_due_at = 0.0
        self._refresh_at = 0.0
        self._failing = False

    async def run(self) -> None:
        # The meter's changes come with every reading, so no timer is needed.
        woken = asyncio.Event()
        with self._changes.setting(woken), self._meter.changes.setting(woken):
            await reconcile(self._sync, on=woken, wait_first=True)

    async def _sync(self) -> None:
        now, metadata = time.monotonic(), self._ownership()
        if metadata is None:
            return
        urgent = (
            metadata != self._written_for
            or self._findings.current != self._written.findings
            or now > self._refresh_at
            or self._pace.is_due(self._meter.counts.values(), self._meter.ended, self._client.now())
        )
        if urgent or (now >= self._use_due_at and self._has_new_use()):
            pods = await self._meter.checkpoint()
            spec = GPUReportSpec(timestamp(), self._cards(), self._findings.current, pods)
            await self._write(spec, metadata, now)

    def _has_new_use(self) -> bool:
        seen, self._seen = self._seen, self._accounting.accounts
        return seen is not self._seen and has_moved(self._written.cards, self._cards())

    def _cards(self) -> tuple[CardUse, ...]:
        return tuple(account.summary(uuid) for uuid, account in self._accounting.accounts.items())

    async def _write(self, spec: GPUReportSpec, metadata: dict[str, Any], now: float) -> None:
        body = {"apiVersion": names.API_VERSION, "kind": "GPUReport", "spec": spec} | metadata
        try:
            await self._client.apply(f"{paths.GPU_REPORTS}/{metadata['metadata']['name']}", body)
        except KubeError as error:
            if not self._failing:
                _log.warning("GPUReport not written: %s", error)
            self._failing, self._seen = True, None
            # At random, so that the nodes don't all come back to the API server at once.
            await asyncio.sleep(self._seconds * random.uniform(0.5, 1))
            return
        self._written, self._written_for, self._failing = spec, metadata, False
        self._pace.wrote(spec.pods, self._client.now(), haste=random.uniform(0.8, 1))
        # A report from before the first reading shouldn't keep the first figures waiting.
        self._use_due_at = now + self._seconds if spec.cards else now
        self._refresh_at = now + _REFRESH_SECONDS * random.uniform(0.8, 1)
