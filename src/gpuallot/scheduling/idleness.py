"""Which pods have been idle past their timeouts, and which new pods replace such ones."""

from collections import deque
from collections.abc import Collection, Mapping
from typing import Final

from gpuallot.dialects.gangs import member_of
from gpuallot.model import names
from gpuallot.model.gang import GangKey
from gpuallot.model.pod import Pod
from gpuallot.scheduling.opt_ins import OptIns

_LONGEST_NOTICE_SECONDS: Final = 300.0
# A Job waits up to six minutes before it replaces a pod.
_REPLACED_WITHIN_SECONDS: Final = 900.0


def notice_seconds(timeout: float) -> float:
    """How long before it can be evicted an idle pod is warned."""
    return min(timeout / 4, _LONGEST_NOTICE_SECONDS)


class Idleness:
    """The latest readings, and the heirs: pods made in place of those that were evicted as idle.

    An heir evicts nobody. It is likely to be as idle, and would take its turn at that for ever.
    """

    def __init__(self, opt_ins: OptIns) -> None:
        self._opt_ins = opt_ins
        # By UID. A pod that works, or whose readings are missing, is not here.
        self.seconds: dict[str, float] = {}
        # By controller or gang: until when each heir is expected, and the name of its forerunner.
        self._expected: dict[str | GangKey, deque[tuple[float, str]]] = {}
        # By UID: the forerunners' names, for the waiting heirs that lack their annotation so far.
        self.unmarked: dict[str, str] = {}

    def set(self, idle_since: Mapping[str, float], *, now: float) -> None:
        """Replace the readings, which are by UID."""
        self.seconds = {uid: now - since for uid, since in idle_since.items()}

    def has_expired(self, pod: Pod) -> bool:
        """Whether it has opted in, and has been idle for its timeout."""
        timeout = self._opt_ins.idle_timeout(pod)
        return timeout is not None and self.seconds.get(pod.uid, 0) >= timeout

    def is_heir(self, pod: Pod) -> bool:
        return names.REPLACES_IDLE in pod.metadata.annotations or pod.uid in self.unmarked

    def expect_heirs(self, evicted: Collection[Pod], *, now: float) -> None:
        """Call this before the evictions, since a replacement may show before their answers."""
        self._expected = {key: due for key, due in self._expected.items() if due[-1][0] > now}
        for pod in evicted:
            if family := _family(pod):
                due = self._expected.setdefault(family, deque())
                due.append((now + _REPLACED_WITHIN_SECONDS, pod.name))

    def forget_heirs(self, stayed: Collection[Pod]) -> None:
        """Undo `expect_heirs`."""
        for pod in stayed:
            self._take(_family(pod), last=True)

    def on_pod(self, old: Pod | None, new: Pod | None, *, now: float) -> None:
        if new is None or new.spec.node_name or names.REPLACES_IDLE in new.metadata.annotations:
            if old:
                self.unmarked.pop(old.uid, None)
        elif old is None and self._expected:
            while due := self._take(_family(new), last=False):
                if due[0] > now:
                    self.unmarked[new.uid] = due[1]
                    return

    def _take(self, family: str | GangKey, *, last: bool) -> tuple[float, str] | None:
        due = self._expected.get(family)
        if due is None:
            return None
        if len(due) == 1:
            del self._expected[family]
        return due.pop() if last else due.popleft()


def _family(pod: Pod) -> str | GangKey:
    """What its replacement shares with it. A gang may come back under new controllers."""
    if pod.controller is None:
        return ""
    member = member_of(pod)
    return member.key if member else pod.controller.uid
