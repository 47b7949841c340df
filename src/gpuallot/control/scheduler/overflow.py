"""Tend the pods behind the room gate: move them up the line, and tell them why they wait."""

import time
from typing import Final

from gpuallot.control.scheduler.wake import wake
from gpuallot.daemon import Changes, reconcile
from gpuallot.kube.client import Client
from gpuallot.kube.pods import CONTROL, tell
from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.overflow import Overflow
from gpuallot.scheduling.waiting import Waiting

_ROUND_SECONDS: Final = 1.0
# The API server drops an event after an hour.
_REPEAT_SECONDS: Final = 3000.0
# Each costs a ranking of all nodes and a write, which must not slow the binding of others.
_EVENTS_A_ROUND: Final = 5


class Gatekeeper:
    """Lifts the gates of pods at the head of the line or in none, and posts the others' events."""

    def __init__(
        self, *, client: Client, overflow: Overflow, waiting: Waiting, jobs: Jobs, changes: Changes
    ) -> None:
        self._client = client
        self._overflow = overflow
        self._waiting = waiting
        self._jobs = jobs
        self._changes = changes
        # By UID.
        self._told_at: dict[str, float] = {}
        # Pods with gates of ours that nobody else would lift, and those gates.
        self._strays: dict[str, tuple[Pod, list[str]]] = {}

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Call this after the jobs and the waiting pods have heard of it."""
        gates = self._stray_gates(new) if new and new.spec.scheduling_gates else []
        if new and gates:
            self._strays[new.uid] = new, gates
            self._changes.notify()
        elif old:
            self._strays.pop(old.uid, None)

    def _stray_gates(self, pod: Pod) -> list[str]:
        gates = []
        # A later webhook has changed its demand or its scheduler.
        if pod.has_gate(names.ROOM_GATE) and not self._waiting.get(pod.uid):
            gates.append(names.ROOM_GATE)
        # Its gang's label has been removed.
        is_alone = not (self._jobs.is_member(pod.uid) or pod.metadata.deletion_timestamp)
        if pod.has_gate(names.JOB_GATE) and is_alone:
            gates.append(names.JOB_GATE)
        return gates

    async def run(self) -> None:
        await reconcile(self._step, on=self._changes, rest=_ROUND_SECONDS)

    async def _step(self) -> float | None:
        for waiter in self._overflow.now_at_the_head():
            await wake(self._client, waiter.pod)
        for pod, gates in list(self._strays.values()):
            await wake(self._client, pod, gates)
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
