"""What becomes of a pod whose container would start again on a card that needs a reset."""

from collections.abc import Collection
from typing import NamedTuple

from gpuallot.model.objects import Value
from gpuallot.model.pod import Container, Pod, PodStatus


class Exit(Value, frozen=True):
    """How a container ended."""

    exit_code: int = 0


class ContainerState(Value, frozen=True):
    """A container's `state` or `lastState`. With neither field, it waits to start."""

    running: dict[str, str | None] | None = None
    terminated: Exit | None = None


class ContainerStatus(Value, frozen=True):
    """The kubelet's word on one container."""

    name: str = ""
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class _Status(PodStatus, frozen=True):
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class NodePod(Pod, frozen=True):
    """A pod with its containers' states, which only its own node reads."""

    status: _Status = _Status()

    def status_of(self, container: Container) -> ContainerStatus:
        statuses = *self.status.init_container_statuses, *self.status.container_statuses
        found = (each for each in statuses if each.name == container.name)
        return next(found, ContainerStatus(container.name))


class Stall(NamedTuple):
    """A container that the kubelet wants to start, and may not."""

    container: str
    # False for one that has never run.
    has_exited: bool
    # Another container that is working on cards towards an end, and must be left to reach it.
    spared_for: str | None


def stall_of(
    pod: NodePod, *, held: Collection[str], with_cards: Collection[str], running: Collection[str]
) -> Stall | None:
    """Find the container that keeps the pod from working, if one does.

    All three are names of its containers: those that may not start, those that have any card, and
    those that the runtime says are running, since a pod's status lags.
    """
    # A finished job's sidecars are stopped, and don't start again.
    if pod.metadata.deletion_timestamp or all(_is_done(pod, c) for c in pod.spec.containers):
        return None
    down = (c for _, _, c in pod.containers() if c.name in held and c.name not in running)
    due = (pod.status_of(container) for container in down if not _is_done(pod, container))
    stalled = [status for status in due if status.state.running is None]
    if not stalled:
        return None
    exited = [each for each in stalled if each.state.terminated or each.last_state.terminated]
    # A pod that always restarts is a service, and serves nobody with a container down.
    working = () if pod.spec.restart_policy == "Always" else set(running).intersection(with_cards)
    return Stall((exited or stalled)[0].name, bool(exited), min(working, default=None))


def _is_done(pod: NodePod, container: Container) -> bool:
    """Whether it has ended, and the kubelet will leave it so."""
    ended = pod.status_of(container).state.terminated
    policy = pod.spec.restart_policy
    if policy == "Always" and container in pod.spec.init_containers:
        policy = "OnFailure"
    policy = container.restart_policy or policy
    return ended is not None and (policy == "Never" or (policy != "Always" and not ended.exit_code))
