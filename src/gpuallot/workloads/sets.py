"""What a workload comes to, and what every kind's reader has to hand."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from gpuallot.model.objects import Metadata, Object, Value
from gpuallot.model.pod import Container, Pod, PodSpec
from gpuallot.model.text import quoted
from gpuallot.model.workloads import Template

# An object as its JSON or YAML has it, with a `kind`.
Raw: TypeAlias = Mapping[str, Any]
PodTemplate: TypeAlias = Template[PodSpec]

_T = TypeVar("_T")
_O = TypeVar("_O", bound=Object)


class WorkloadError(ValueError):
    """A workload can't be read. The message names the field and the cause."""


class PodSet(Value, frozen=True):
    """Pods that are alike, named `WORKLOAD-ROLE-N`."""

    template: PodTemplate
    # None for one on each node.
    count: int | None = 1
    role: str = ""
    first: int = 0
    # Of a workload that runs in steps: this one's name, and those that end before it starts.
    step: str = ""
    after: tuple[str, ...] = ()
    # Ray's name for their group, and the number of their JobSet's Job or LeaderWorkerSet's group.
    part: str = ""
    copy: int | None = None

    def pods(self, workload: Metadata, nodes: int = 1) -> Iterator[Pod]:
        stem = workload.name or workload.generate_name.rstrip("-")
        stem = f"{stem}-{self.role}" if self.role else stem
        given = self.template.metadata
        shared = Metadata(
            namespace=workload.namespace or "default",
            labels=given.labels,
            annotations=given.annotations,
        )
        for index in range(self.first, self.first + (nodes if self.count is None else self.count)):
            yield Pod(metadata=replace(shared, name=f"{stem}-{index}"), spec=self.template.spec)

    def sample(self, workload: Metadata) -> Pod:
        """Its first pod, even if it has none."""
        return next(replace(self, count=1).pods(workload))


@dataclass
class Reading:
    """One workload. Its readers ask it for its fields, and tell it what they assume."""

    raw: Raw
    metadata: Metadata
    # By kind: the objects that it may refer to, such as runtimes. Of one name, the first counts.
    others: Mapping[str, Iterable[Raw]]
    sets: list[PodSet] = field(default_factory=list)
    # Sentences whose subject is the workload, as in "it is suspended".
    notes: list[str] = field(default_factory=list)
    # Of a TrainJob: the jobs of the JobSet that it makes, and its runtime's `podGroupPolicy`.
    jobs: tuple[Value, ...] = ()
    pod_group: str = ""

    def to(self, kind: type[_T]) -> _T:
        return convert(self.raw, kind)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_suspended(self, suspended: bool) -> None:
        if suspended:
            self.note("it is suspended, and is taken as it will be once resumed")

    def in_reach(
        self, kind: str, shape: type[_O], name: str | None = None, *, anywhere: bool = False
    ) -> list[_O]:
        """Those of the workload's own namespace, unless their kind has none."""
        found: dict[str, _O] = {}
        for raw in self.others.get(kind, ()):
            given = convert(raw, Object, f"{kind}: ").metadata
            near = (
                anywhere or kind.startswith("Cluster") or given.namespace == self.metadata.namespace
            )
            if near and name in (None, given.name) and given.name not in found:
                found[given.name] = convert(raw, shape, f"{kind} {quoted(given.name)}: ")
        return list(found.values())


class LooseContainer(Container, frozen=True):
    """A container that may have no name, since its operator gives it one."""

    name: str = ""


class LooseSpec(PodSpec, frozen=True):
    """A pod's spec whose containers may have no names."""

    containers: tuple[LooseContainer, ...] = ()


def convert(raw: object, kind: type[_T], place: str = "") -> _T:
    try:
        return msgspec.convert(raw, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise WorkloadError(place + str(error).replace("`$.", "`")) from None


def as_container(given: Container, name: str) -> Container:
    """Without the fields that an operator adds to it."""
    return replace(Container(**_fields(given, Container)), name=name)


def as_spec(given: PodSpec, containers: Iterable[Container]) -> PodSpec:
    return replace(PodSpec(**_fields(given, PodSpec)), containers=tuple(containers))


def _fields(value: Value, kind: type[Value]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in kind.__struct_fields__}


def merged(base: _T, patch: _T) -> _T:
    """As Kubernetes' strategic merge does it: maps by key, named items by name, the rest whole."""
    both: Any = patch
    if isinstance(base, Value) and isinstance(patch, Value):
        stated = {
            each.name: merged(getattr(base, each.name), getattr(patch, each.name))
            for each in msgspec.structs.fields(base)
            if getattr(patch, each.name) not in (each.default, {})
        }
        both = replace(base, **stated)
    elif isinstance(base, dict) and isinstance(patch, dict):
        both = base | patch
    elif isinstance(base, tuple) and isinstance(patch, tuple) and _are_named(*base, *patch):
        named = {item.name: item for item in base}
        named |= {item.name: merged(named.get(item.name, item), item) for item in patch}
        both = tuple(named.values())
    result: _T = both
    return result


def _are_named(*items: object) -> bool:
    return all(hasattr(item, "name") for item in items)
