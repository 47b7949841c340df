"""Tell the owners of pods and Namespaces about annotations that can't be read.

The webhook refuses a new pod with such a value, but sees neither later edits nor Namespaces.
"""

import time
from collections.abc import Mapping
from itertools import islice
from typing import Final

from gpuallot.daemon import reconcile
from gpuallot.kube.client import Client
from gpuallot.kube.pods import CONTROL, tell, warn_namespace
from gpuallot.model import names
from gpuallot.model.opt_ins import KEYS, BadOptInError, Namespace, check_opt_ins
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted
from gpuallot.scheduling.job import checkpointed_at

_REASON: Final = "BadAnnotation"
_ROUND_SECONDS: Final = 1.0
_EVENTS_A_ROUND: Final = 10
# The API server drops an event after an hour.
_REPEAT_SECONDS: Final = 3000.0
_CHECKED: Final = frozenset({*KEYS, names.CHECKPOINTED_AT})


class AnnotationChecks:
    """Posts a warning event on each such object, for as long as the value stands."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # Both by UID: each object with what is wrong with it, and when it is to be told next.
        self._faults: dict[str, tuple[Pod | Namespace, str]] = {}
        self._due: dict[str, float] = {}

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and not _CHECKED.isdisjoint(new.metadata.annotations):
            self._note(new, _opt_in_fault(new.metadata.annotations) or _checkpoint_fault(new))
        elif old and self._faults:
            self._note(old, None)

    def on_namespace(self, old: Namespace | None, new: Namespace | None) -> None:
        if new:
            self._note(new, _opt_in_fault(new.metadata.annotations))
        elif old:
            self._note(old, None)

    def _note(self, about: Pod | Namespace, fault: str | None) -> None:
        uid = about.metadata.uid
        known = self._faults.pop(uid, None)
        if fault is None:
            self._due.pop(uid, None)
            return
        self._faults[uid] = about, fault
        if known is None or known[1] != fault:
            self._due[uid] = 0.0

    async def run(self) -> None:
        await reconcile(self._step, every=_ROUND_SECONDS)

    async def _step(self) -> None:
        now = time.monotonic()
        due = (self._faults[uid] for uid, at in self._due.items() if at <= now)
        for about, fault in list(islice(due, _EVENTS_A_ROUND)):
            # Also if the write fails, as in a Namespace that is being deleted. The log has it.
            if about.metadata.uid in self._due:
                self._due[about.metadata.uid] = now + _REPEAT_SECONDS
            if isinstance(about, Pod):
                await tell(self._client, about, "", _REASON, fault, True, CONTROL)
            else:
                await warn_namespace(self._client, about, _REASON, fault)


def _opt_in_fault(annotations: Mapping[str, str]) -> str | None:
    try:
        check_opt_ins(annotations)
    except BadOptInError as error:
        return f"The {error}. Until that is mended, it agrees to no eviction."
    return None


def _checkpoint_fault(pod: Pod) -> str | None:
    text = pod.metadata.annotations.get(names.CHECKPOINTED_AT)
    if text is None or checkpointed_at(pod) is not None:
        return None
    return (
        f"The annotation {names.CHECKPOINTED_AT} is {quoted(text)}, but must be a time in UTC such "
        'as "2026-01-31T12:00:00Z". Until that is mended, all of its work counts as unsaved.'
    )
