"""Wake the pods that now fit.

kube-scheduler can't know that the extender's state has changed, and in a quiet cluster would
leave a refused pod for five minutes. It retries a pod at once when the pod itself changes, so we
touch just those that would now be placed.

Nor does it notice that a node has come or grown for a share, since it forgets there that the
share's resources are to be ignored. So we follow the Nodes too.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from functools import partial
from typing import Final

from gpuallot.daemon import Changes, reconcile
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import lift_gates, requeue, timestamp
from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.waiting import Round, Waiting

_log = logging.getLogger(__name__)

# Time for the pods just woken to take their room, before it is offered to the next ones.
_ROUND_SECONDS: Final = 1.0
_GATHER_SECONDS: Final = 0.02
# A round that woke nobody rests this many times as long as it took, so that a long line doesn't
# slow the binding of other pods.
_REST: Final = 49
# The scheduler and the webhook wait at most about this long for a round to pause.
_SLICE_SECONDS: Final = 0.001


async def wake(client: Client, pod: Pod, gates: Iterable[str] = (names.ROOM_GATE,)) -> bool:
    """Have the scheduler try it, again or for the first time. False if that failed."""
    try:
        await lift_gates(client, pod, gates, {names.WOKEN: timestamp()})
    except KubeError as error:
        _log.warning("not woken pod=%s: %s", pod.full_name, error)
        return False
    return True


async def keep_waking(client: Client, cache: Cache, waiting: Waiting, changes: Changes) -> None:
    """Go down the line of waiting pods after each change."""
    step = partial(_wake_those_that_fit, client, cache, waiting)
    await reconcile(step, on=changes, gather=_GATHER_SECONDS)


async def _wake_those_that_fit(client: Client, cache: Cache, waiting: Waiting) -> float | None:
    this_round, woke = Round(cache, waiting), False
    worked = paused_at = 0.0
    for waiter in waiting.line():
        began = time.perf_counter()
        fits = this_round.wakes(waiter)
        worked += time.perf_counter() - began
        if fits:
            woke = True
            if not await wake(client, waiter.pod):
                waiting.untried(waiter.pod.uid)
        elif worked > paused_at + _SLICE_SECONDS:
            paused_at = worked
            await asyncio.sleep(0)
    if this_round.to_requeue:
        pod, node = this_round.to_requeue
        try:
            await requeue(client, pod, node)
        except KubeError as error:
            # As when it has been bound meanwhile. The pods behind it get another turn.
            _log.info("not requeued pod=%s: %s", pod.full_name, error)
            waiting.reconsider(node)
    if woke:
        await asyncio.sleep(_ROUND_SECONDS)
        return 0
    if worked:
        await asyncio.sleep(min(_REST * worked, _ROUND_SECONDS))
    return None
