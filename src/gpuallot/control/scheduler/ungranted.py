"""Grant cards to pods that came to their node by `nodeName` or another scheduler.

The node waits for this, so one cache decides their quota too, however many nodes they are on.
"""

import asyncio
import logging
import time
from collections import defaultdict
from typing import Final

from gpuallot.control.scheduler.binder import (
    Binder,
    Choice,
    NotBoundError,
    NotLeadingError,
    UnclaimedError,
)
from gpuallot.daemon import Changes, reconcile
from gpuallot.dialects import demand_or_none
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import CONTROL, tell
from gpuallot.model.cards import Decider
from gpuallot.model.pod import Pod
from gpuallot.model.tickets import counted_by, tickets_of
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.reservations import State
from gpuallot.scheduling.waiting import urgency

_log = logging.getLogger(__name__)

_AT_ONCE: Final = 64
_RETRY_SECONDS: Final = 1.0
_REST_SECONDS: Final = 0.02
# No watch of ours shows claims for other devices, so we ask after those that a pod waits for.
_FIRST_PAUSE_SECONDS: Final = 0.25
_LAST_PAUSE_SECONDS: Final = 16.0


class Ungranted:
    """The pods that are on a node and wait for a grant."""

    def __init__(self, client: Client, cache: Cache, binder: Binder, changes: Changes) -> None:
        self._client = client
        self._cache = cache
        self._binder = binder
        self._changes = changes
        # All by UID. The second has the cache's version at each pod's last refusal.
        self._pods: dict[str, Pod] = {}
        self._refused_at: dict[str, int] = {}
        # For each pod that waits for its own claims: when to look again, and the pause before that.
        self._paused: dict[str, tuple[float, float]] = {}
        # What kinds of refusal each pod has been told of.
        self._told: defaultdict[str, set[type]] = defaultdict(set)

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and _awaits_grant(new):
            self._pods[new.uid] = new
        elif old:
            self._pods.pop(old.uid, None)
            self._refused_at.pop(old.uid, None)
            self._paused.pop(old.uid, None)
            self._told.pop(old.uid, None)

    async def run(self) -> None:
        self._refused_at.clear()
        await reconcile(self._grant_some, on=self._changes, rest=_REST_SECONDS)

    async def _grant_some(self) -> float | None:
        """Returns the seconds after which to look again, even if nothing changes."""
        line = sorted(filter(self._may_fit, self._pods.values()), key=urgency)
        # Each takes its cards before it first waits, so in this order.
        if line and not all(await asyncio.gather(*map(self._grant, line[:_AT_ONCE]))):
            await asyncio.sleep(_RETRY_SECONDS)
            return 0
        if len(line) > _AT_ONCE:
            return 0
        return _FIRST_PAUSE_SECONDS if self._paused else None

    def _may_fit(self, pod: Pod) -> bool:
        cache, node = self._cache, pod.spec.node_name
        ledger = cache.ledger(node)
        sent = cache.reservation(pod.uid, State.BINDING)
        if sent or not ledger or ledger.node.decider is Decider.KUBELET:
            return False
        # A node that is closed may have yet to adopt the pod, or be another manager's.
        if ledger.node.closed or time.monotonic() < self._paused.get(pod.uid, (0, 0))[0]:
            return False
        since = self._refused_at.get(pod.uid)
        return since is None or cache.has_improved(node, since, pod.namespace)

    async def _grant(self, pod: Pod) -> bool:
        """False if it has to be tried again even if nothing changes."""
        version = self._cache.version
        if pod.uid not in self._pods:
            return True
        try:
            await self._binder.bind(Choice(pod, pod.spec.node_name))
        except NotLeadingError:
            return False
        except NotBoundError as error:
            if pod.uid in self._pods:
                await self._note_refusal(pod, error, version)
        except KubeError as error:
            _log.warning("not granted pod=%s: %s", pod.full_name, error)
            return False
        return True

    async def _note_refusal(self, pod: Pod, error: NotBoundError, version: int) -> None:
        _, last = self._paused.pop(pod.uid, (0, 0))
        if isinstance(error, UnclaimedError):
            pause = min(2 * last or _FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS)
            self._paused[pod.uid] = time.monotonic() + pause, pause
            # Kubernetes reserves the claims of a pod that names its node just after its creation.
            if not last:
                return
        else:
            self._refused_at[pod.uid] = version
        if type(error) not in self._told[pod.uid]:
            self._told[pod.uid].add(type(error))
            message = f"The pod has no cards yet: {error}"
            await tell(self._client, pod, "", "GPUWaiting", message, True, CONTROL)


def _awaits_grant(pod: Pod) -> bool:
    """A static pod is its agent's to place, and one with no ticket could never take its cards."""
    waits = pod.status.phase == "Pending" and not pod.metadata.deletion_timestamp
    if not (pod.spec.node_name and waits) or pod.grant_text is not None or pod.is_mirror:
        return False
    ticketed = {ticket.container for ticket in tickets_of(pod)}
    ticketed.update(c.name for _, _, c in pod.containers() if counted_by(c))
    demand = demand_or_none(pod)
    return demand is not None and ticketed.issuperset(demand.containers)
