"""Which agents are alive, by their Leases."""

import time
from collections.abc import Callable
from datetime import datetime
from math import inf

from gpuallot.daemon import reconcile
from gpuallot.model.objects import Lease


class Liveness:
    """Times each renewal by our own clock, so that a node's clock needn't agree with it."""

    def __init__(self, on_change: Callable[[str, bool], None]) -> None:
        self._on_change = on_change
        self._deadlines: dict[str, float] = {}
        self._renewed_at: dict[str, float] = {}

    def silence_of(self, node: str) -> float:
        """The seconds since the node's agent last renewed its Lease."""
        return time.monotonic() - self._renewed_at.get(node, -inf)

    def on_lease(self, old: Lease | None, new: Lease | None) -> None:
        if new is None:
            if old:
                self._deadlines.pop(old.name, None)
                self._renewed_at.pop(old.name, None)
                self._on_change(old.name, False)
            return
        if old and old.spec == new.spec:
            return
        # Of a Lease that we didn't see renewed, only its own stamp can tell the age.
        age = 0 if old else _age_seconds(new, time.time())
        self._renewed_at[new.name] = time.monotonic() - age
        left = new.spec.lease_duration_seconds - age
        if left > 0:
            self._deadlines[new.name] = time.monotonic() + left
            self._on_change(new.name, True)

    async def run(self) -> None:
        await reconcile(self._expire, every=1)

    async def _expire(self) -> None:
        now = time.monotonic()
        for node in [node for node, deadline in self._deadlines.items() if deadline < now]:
            del self._deadlines[node]
            self._on_change(node, False)


def _age_seconds(lease: Lease, now: float) -> float:
    if lease.spec.renew_time is None:
        return inf
    return max(0, now - datetime.fromisoformat(lease.spec.renew_time).timestamp())
