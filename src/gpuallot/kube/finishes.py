"""When a finished pod's last container ended. No cache of pods keeps that."""

import msgspec

from gpuallot.kube import paths
from gpuallot.kube.client import Client
from gpuallot.model.objects import Object, Value
from gpuallot.model.tally import PodTally
from gpuallot.model.timestamps import epoch_seconds


class _Terminated(Value, frozen=True):
    finished_at: str | None = None


class _State(Value, frozen=True):
    terminated: _Terminated = _Terminated()


class _ContainerStatus(Value, frozen=True):
    state: _State = _State()


class _Status(Value, frozen=True):
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()


class _Pod(Object, frozen=True):
    status: _Status = _Status()


async def finished_at(client: Client, about: PodTally) -> float | None:
    """None for a pod that has been deleted, or doesn't say. Raises KubeError."""
    raw = await client.find(paths.pod_named(about.namespace, about.name))
    pod = None if raw is None else msgspec.json.decode(raw, type=_Pod)
    if pod is None or pod.metadata.uid != about.uid:
        return None
    statuses = pod.status.container_statuses + pod.status.init_container_statuses
    ends = (epoch_seconds(each.state.terminated.finished_at) for each in statuses)
    return max(filter(None, ends), default=None)
