"""Tend the pods behind the room gate: move them up the line, and tell them why they wait."""

import time
from typing import Final

from gpuallot.control.scheduler.wake import wake
from gpuallot.daemon import Changes, reconcile
from gpuallot.kube.client import Client
from gpuallot.kube.pods import CONTROL, tell
from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.scheduling.overflow import Overflow
from gpuallot.scheduling.waiting import Waiting

_ROUND_SECONDS: Final = 1.0
# The API server drops an event after an hour.
_REPEAT_SECONDS: Final = 3000.0
# Each costs a ranking of all nodes and a write, which must not slow the binding of others.
_EVENTS_A_ROUND: Final = 5


class Gatekeeper:
    """Lifts the gates of pods that reach the head of the line, and posts the others' events."""

    def __init__(
        self, *, client: Client, overflow: Overflow, waiting: Waiting, changes: Changes
    ) -> None:
        self._client = client
        self._overflow = overflow
        self._waiting = waiting
        self._changes = changes
        # By UID.
        self._told_at: dict[str, float] = {}
        # Gated pods that are in no line, since a later webhook changed their demand or scheduler.
        self._strays: dict[str, Pod] = {}

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Call this after the waiting pods have heard of it."""
        if new and names.ROOM_GATE in new.gates and not self._waiting.get(new.uid):
            self._strays[new.uid] = new
            self._changes.notify()
        elif old:
            self._strays.pop(old.uid, None)

    async def run(self) -> None:
        await reconcile(self._step, on=self._changes, rest=_ROUND_SECONDS)

    async def _step(self) -> float | None:
        at_the_head = (waiter.pod for waiter in self._overflow.now_at_the_head())
        for pod in (*at_the_head, *self._strays.values()):
            await wake(self._client, pod)
        gated = {waiter.pod.uid: waiter for waiter in self._waiting.gated()}
        long_ago = time.monotonic() - _REPEAT_SECONDS
        self._told_at = {u: at for u, at in self._told_at.items() if u in gated and at > long_ago}
        untold = [waiter for uid, waiter in gated.items() if uid not in self._told_at]
        for waiter in untold[:_EVENTS_A_ROUND]:
            if reason := self._overflow.reason(waiter):
                message = f"Waiting for GPUs behind other pods: {reason}."
                await tell(self._client, waiter.pod, "", "GPUWaiting", message, True, CONTROL)
            self._told_at[waiter.pod.uid] = time.monotonic()
        return _ROUND_SECONDS if gated or self._strays else None
