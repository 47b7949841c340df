"""Which of several controls acts: the one beside the kube-scheduler that holds the Lease.

An election of our own could fall on another pod than the scheduler's, and nothing would be bound.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Final

from gpuallot.daemon import Changes, wait_for
from gpuallot.kube.client import TIMEOUT_SECONDS
from gpuallot.model import names
from gpuallot.model.objects import Lease

_log = logging.getLogger(__name__)

# kube-scheduler's default. It renews every two seconds.
_LEASE_SECONDS: Final = 15
# A Binding sent this long after a renewal has landed, or failed, before another can take the Lease.
_FRESH_SECONDS: Final = _LEASE_SECONDS - TIMEOUT_SECONDS
# A scheduler that stops gives its Lease up at once, while its last Bindings may be on their way.
_HANDOVER_SECONDS: Final = 2.0
# Under the scheduler's own timeout. Its pod would back off, for a pause that is soon over.
_PATIENCE_SECONDS: Final = 20.0


class Leadership:
    """Follows kube-scheduler's Lease, and runs the leader's parts while ours holds it."""

    def __init__(self, host: str | None) -> None:
        """`host` is this pod's hostname; None where there is no election, and we always lead."""
        self._host = host
        self._changes = Changes()
        # The Lease's holder while that is our scheduler, and how often this has changed.
        self._holder = "" if host else "alone"
        self._term = 0
        self._follows_another = False
        self._renewed_at = 0.0
        self._leading = asyncio.Event()
        # For each grant, so that the API server can refuse an earlier leader's.
        self.stamp: dict[str, str] = {}

    @property
    def leads(self) -> bool:
        return self._leading.is_set()

    def on_lease(self, old: Lease | None, new: Lease | None) -> None:
        holder = new.spec.holder_identity if new else ""
        # kube-scheduler adds a random ID to its hostname.
        ours = holder.rpartition("_")[0] == self._host
        self._follows_another |= not ours and new is not None
        self._renewed_at = time.monotonic()
        if ours and new and new.spec.acquire_time:
            self.stamp = {names.LEADER_SINCE: new.spec.acquire_time}
        holder = holder if ours else ""
        if holder != self._holder:
            self._holder, self._term = holder, self._term + 1
            self._leading.clear()
            self._changes.notify()

    def problem(self) -> str | None:
        """Why no Binding may be sent just now."""
        if not self.leads:
            return "this control is not the leader"
        silence = time.monotonic() - self._renewed_at
        if self._host and silence > _FRESH_SECONDS:
            return f"the leader's Lease has not been renewed for {silence:.0f} s"
        return None

    async def await_lead(self) -> None:
        """For the scheduler, which knows of its Lease sooner than we do."""
        if self._host and not self.leads:
            await wait_for(self._leading, _PATIENCE_SECONDS)

    async def run(
        self,
        catch_up: Callable[[], Awaitable[None]],
        take_over: Callable[[], list[Coroutine[Any, Any, None]]],
    ) -> None:
        """Runs the parts that `take_over` gives for as long as each term lasts."""
        async with asyncio.TaskGroup() as group:
            while True:
                term, serving = self._term, None
                if self._holder:
                    serving = group.create_task(self._serve(catch_up, take_over))
                await self._changes.until(partial(self._has_ended, term))
                if serving:
                    _log.info("no longer leading")
                    serving.cancel()
                    self._leading.clear()

    def _has_ended(self, term: int) -> bool:
        return self._term != term

    async def _serve(
        self,
        catch_up: Callable[[], Awaitable[None]],
        take_over: Callable[[], list[Coroutine[Any, Any, None]]],
    ) -> None:
        if self._follows_another:
            await asyncio.sleep(_HANDOVER_SECONDS)
        if self._host:
            # Our watches may not have brought the last leader's last Bindings yet.
            await catch_up()
            _log.info("leading")
        async with asyncio.TaskGroup() as group:
            for part in take_over():
                group.create_task(part)
            self._follows_another = False
            self._leading.set()
