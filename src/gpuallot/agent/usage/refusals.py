"""Tell a pod, in an event, that its limiter has refused an allocation."""

import time
from collections.abc import Iterator
from typing import Final

from gpuallot.agent.context import AgentContext
from gpuallot.agent.usage.meter import Meter
from gpuallot.daemon import reconcile
from gpuallot.kube.pods import warn
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod
from gpuallot.model.tally import ContainerTally, PodTally
from gpuallot.model.text import counted, quoted

REASON: Final = "GPUAllocationRefused"
_REPEAT_SECONDS: Final = 600.0
_RETRY_SECONDS: Final = 30.0


class RefusalEvents:
    """Posts one event at a container's first refusal, and then rarely while they go on."""

    def __init__(self, context: AgentContext, meter: Meter) -> None:
        self._client = context.client
        self._node = context.node_name
        self._meter = meter
        # By pod UID and container: the count that has been told of, and until when to keep quiet.
        # An earlier agent has told of those that it saved.
        self._told = {
            (tally.uid, name): (own.refusals, 0.0) for tally, name, own in self._refused()
        }

    async def run(self) -> None:
        await reconcile(self._tell, on=self._meter.changes, wait_first=True)

    def _refused(self) -> Iterator[tuple[PodTally, str, ContainerTally]]:
        counts = self._meter.counts.values()
        live = [count.tally() for count in counts if count.was_refused]
        for tally in (*live, *self._meter.ended):
            yield from (
                (tally, name, own) for name, own in tally.containers.items() if own.refusals
            )

    async def _tell(self) -> None:
        before, self._told = self._told, {}
        for tally, name, own in list(self._refused()):
            told, quiet_until = before.get((tally.uid, name), (0, 0.0))
            if own.refusals > told and time.monotonic() >= quiet_until:
                pod = Pod(metadata=Metadata(tally.name, namespace=tally.namespace, uid=tally.uid))
                if await warn(self._client, pod, self._node, REASON, _words(tally, name, own)):
                    told, quiet_until = own.refusals, time.monotonic() + _REPEAT_SECONDS
                else:
                    quiet_until = time.monotonic() + _RETRY_SECONDS
            self._told[tally.uid, name] = told, quiet_until


def _words(tally: PodTally, name: str, own: ContainerTally) -> str:
    needed = f", and it needed at least {own.wanted_mib} MiB" if own.wanted_mib else ""
    return (
        f"Container {quoted(name)} was refused {counted(own.refusals, 'allocation')} of GPU "
        f"memory. Its share is {own.granted_mib} MiB{needed}. "
        "The CUDA context of each process counts too. "
        f"For a size that fits, run: gpuallot suggest -n {tally.namespace} pod/{tally.name}"
    )
