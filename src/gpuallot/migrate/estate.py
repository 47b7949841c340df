"""A cluster's objects, with the images, arguments and variables that only `migrate` reads."""

from dataclasses import dataclass, field
from typing import TypeAlias

from gpuallot.migrate.queues import PeerQueue
from gpuallot.model.cards import GPUNode
from gpuallot.model.node import Node
from gpuallot.model.objects import Metadata, Object, Value
from gpuallot.model.pod import Container, Pod, PodSpec
from gpuallot.model.workloads import Template
from gpuallot.model.workloads import Workload as AnyWorkload

# A manifest may leave a number or a boolean unquoted.
Scalar: TypeAlias = str | int | float | bool


class _Reference(Value, frozen=True):
    name: str = ""
    key: str = ""


class _Source(Value, frozen=True):
    config_map_key_ref: _Reference | None = None


class Variable(Value, frozen=True):
    """An entry of a container's `env`."""

    name: str
    value: Scalar = ""
    value_from: _Source = _Source()


class _Variables(Value, frozen=True):
    config_map_ref: _Reference | None = None
    prefix: str = ""


class _Mount(Value, frozen=True):
    name: str
    mount_path: str
    sub_path: str = ""


class _Item(Value, frozen=True):
    key: str
    path: str


class _Projection(Value, frozen=True):
    name: str = ""
    items: tuple[_Item, ...] = ()


class _Volume(Value, frozen=True):
    name: str
    config_map: _Projection | None = None


class FullContainer(Container, frozen=True):
    """A container, with what it runs and the settings that it is given."""

    image: str = ""
    command: tuple[Scalar, ...] = ()
    args: tuple[Scalar, ...] = ()
    env: tuple[Variable, ...] = ()
    env_from: tuple[_Variables, ...] = ()
    volume_mounts: tuple[_Mount, ...] = ()


class FullSpec(PodSpec, frozen=True):
    """A pod's `spec`, with such containers and its volumes."""

    containers: tuple[FullContainer, ...] = ()
    init_containers: tuple[FullContainer, ...] = ()
    volumes: tuple[_Volume, ...] = ()


class FullPod(Pod, frozen=True):
    """A pod with such a spec."""

    spec: FullSpec = FullSpec()


class FullWorkload(AnyWorkload[FullSpec], frozen=True):
    """A workload whose template has such a spec."""

    @property
    def title(self) -> str:
        return f"{self.kind} {self.metadata.namespace}/{self.name}"

    @property
    def pod(self) -> FullPod:
        template = self.making.template or Template(FullSpec())
        given = template.metadata
        metadata = Metadata(
            name=self.name,
            namespace=self.metadata.namespace,
            labels=given.labels,
            annotations=given.annotations,
        )
        return FullPod(metadata=metadata, spec=template.spec)


class ConfigMap(Object, frozen=True):
    """A Kubernetes ConfigMap."""

    data: dict[str, Scalar] = {}


@dataclass
class Estate:
    """All of a cluster's objects that `migrate` reads."""

    nodes: dict[str, Node] = field(default_factory=dict)
    gpu_nodes: dict[str, GPUNode] = field(default_factory=dict)
    pods: list[FullPod] = field(default_factory=list)
    workloads: list[FullWorkload] = field(default_factory=list)
    # By namespace and name.
    config_maps: dict[tuple[str, str], ConfigMap] = field(default_factory=dict)
    queues: list[PeerQueue] = field(default_factory=list)
    # What couldn't be seen, so that the report can say what it rests on.
    gaps: list[str] = field(default_factory=list)
