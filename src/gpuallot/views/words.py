"""What Kubernetes last said about a pod."""

from gpuallot.model.objects import Value


class _Waiting(Value, frozen=True):
    reason: str = ""
    message: str = ""


class _State(Value, frozen=True):
    waiting: _Waiting | None = None


class _Container(Value, frozen=True):
    name: str
    state: _State = _State()


class _Condition(_Waiting, frozen=True):
    type: str = ""


class _Status(_Waiting, frozen=True):
    conditions: tuple[_Condition, ...] = ()
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()


class Words(Value, frozen=True):
    """The messages in a pod's status, which no daemon needs to keep."""

    status: _Status = _Status()

    def last(self) -> str | None:
        status = self.status
        held = [
            f"{c.name}: {c.state.waiting.message or c.state.waiting.reason}"
            for c in (*status.init_container_statuses, *status.container_statuses)
            if c.state.waiting and c.state.waiting.reason != "PodInitializing"
        ]
        refused = [c.message for c in status.conditions if c.type == "PodScheduled"]
        return status.message or "; ".join(filter(None, held + refused)) or None
