"""Objects that make pods from a template, with as much of a pod's spec as their reader needs."""

from typing import Annotated, Final, Generic, TypeVar

from msgspec import Meta

from gpuallot.model.objects import Metadata, Object, Value
from gpuallot.model.pod import Condition, PodSpec

MAX_PODS: Final = 150_000

_Count = Annotated[int, Meta(ge=0, le=MAX_PODS)]
_S = TypeVar("_S", bound=PodSpec)


class Template(Value, Generic[_S], frozen=True):
    spec: _S
    metadata: Metadata = Metadata()


class WorkloadSpec(Value, Generic[_S], frozen=True):
    template: Template[_S] | None = None
    replicas: _Count | None = None
    parallelism: _Count = 1
    completions: int | None = None
    suspend: bool = False
    job_template: "Workload[_S] | None" = None
    # A Job of Volcano's is a list of these, each with a name.
    tasks: "tuple[WorkloadSpec[_S], ...]" = ()
    name: str = ""


class WorkloadStatus(Value, frozen=True):
    conditions: tuple[Condition, ...] = ()


class Workload(Object, Generic[_S], frozen=True):
    kind: str = ""
    spec: WorkloadSpec[_S] = WorkloadSpec()
    status: WorkloadStatus = WorkloadStatus()

    @property
    def making(self) -> WorkloadSpec[_S]:
        """The spec that has the pod template: a CronJob's is its Job's."""
        return (self.spec.job_template or self).spec
