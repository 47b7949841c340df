"""A workload, what it has made down to its pods, and why it couldn't make more. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Final, NamedTuple, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gpuallot.model import names, objects
from gpuallot.model.objects import Object, Value
from gpuallot.model.pod import Pod
from gpuallot.views.explanation import Obstacle
from gpuallot.workloads import WorkloadError, kind_of, read_workload

_T = TypeVar("_T")

# Kubernetes' own controllers, and the likes of FailedCreatePod and FailedToCreateWorkerPod.
_FAILED_TO_CREATE: Final = re.compile("Failed(To)?Create")
# What comes before the cause names one pod of many.
_PREAMBLE: Final = re.compile(
    r"^(\(combined from similar events\): )?(Error creating: |[Cc]reate Pod .*? failed error: )?"
    r'(pods "[^"]*" is forbidden: )?'
)
_OUR_HOOK: Final = rf'webhook "[^"]*{re.escape(names.GROUP)}"'
_FIXES: Final = {
    f"failed calling {_OUR_HOOK}": "Bring back gpuallot's control; `gpuallot doctor` says how.",
    f"{_OUR_HOOK} denied": "Mend the pod template as that says.",
    "exceeded quota": "Raise the quota, ask for less, or let other pods under it end.",
}
_RETRIES: Final = "Mend that, and its controller tries again by itself within some minutes."


class Owner(objects.OwnerReference, frozen=True):
    """An owner reference, with the version by which the owner can be fetched."""

    api_version: str = ""


class _Metadata(objects.Metadata, frozen=True):
    owner_references: tuple[Owner, ...] = ()


class Member(Object, frozen=True, kw_only=True):
    """A workload or a pod: an object of any kind, whose fields may have any shape."""

    kind: str = ""
    api_version: str = ""
    metadata: _Metadata = _Metadata()
    spec: Raw = Raw(b"{}")
    status: Raw = Raw(b"{}")

    @property
    def title(self) -> str:
        return f"{self.kind.lower()}/{self.name}"

    @classmethod
    def named_by(cls, subject: "Subject") -> "Member":
        metadata = _Metadata(subject.name, namespace=subject.namespace, uid=subject.uid)
        return cls(kind=subject.kind, api_version=subject.api_version, metadata=metadata)

    def templates(self) -> list[Pod]:
        """A pod from each of its templates; no pod for a kind that we can't read."""
        raw = self.read(dict[str, Any])
        with suppress(WorkloadError):
            if kind := kind_of(raw):
                return [each.sample(self.metadata) for each in read_workload(kind, raw).sets]
        return []

    def read(self, form: type[_T]) -> _T:
        """Decode it as `form`. Raises msgspec.ValidationError."""
        return msgspec.json.decode(msgspec.json.encode(self), type=form)


class _Condition(Value, frozen=True):
    type: str = ""
    status: str = ""
    message: str = ""


class _RunPolicy(Value, frozen=True):
    suspend: bool = False


class _Wish(_RunPolicy, frozen=True):
    run_policy: _RunPolicy = _RunPolicy()
    paused: bool = False
    replicas: int | None = None
    parallelism: int = 1
    completions: int | None = None
    schedule: str = ""


class _Progress(Value, frozen=True):
    conditions: tuple[_Condition, ...] = ()
    replicas: int = 0
    # A CronJob lists its Jobs here.
    active: int | list[Raw] = 0
    succeeded: int = 0
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0


class State(Value, frozen=True):
    """The fields by which Kubernetes' own workloads, and most others, say how they stand."""

    spec: _Wish = _Wish()
    status: _Progress = _Progress()

    @classmethod
    def of(cls, member: Member) -> "State":
        with suppress(msgspec.ValidationError):
            return member.read(cls)
        return cls()

    @property
    def suspended(self) -> bool:
        return self.spec.suspend or self.spec.run_policy.suspend

    def condition(self, *types: str) -> _Condition | None:
        return next(
            (c for c in self.status.conditions if c.type in types and c.status == "True"), None
        )

    @property
    def end(self) -> _Condition | None:
        return self.condition("Complete", "Completed", "Succeeded", "Failed")

    def lacks_pods(self, kind: str) -> bool:
        """Whether it has fewer pods than it wants. True where that can't be told."""
        spec, status = self.spec, self.status
        if self.suspended or self.end:
            return False
        if kind == "Job" and isinstance(status.active, int):
            left = (
                spec.parallelism
                if spec.completions is None
                else spec.completions - status.succeeded
            )
            return status.active < min(spec.parallelism, left)
        if kind == "DaemonSet":
            return status.current_number_scheduled < status.desired_number_scheduled
        if kind in ("ReplicaSet", "ReplicationController", "StatefulSet"):
            return status.replicas < (spec.replicas or 0)
        return True


class Subject(Owner, frozen=True):
    """The object that an event is about."""

    namespace: str = ""


class _Series(Value, frozen=True):
    last_observed_time: str | None = None


class Event(Object, frozen=True):
    """A Kubernetes event, in either of its two forms."""

    involved_object: Subject = Subject()
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None
    event_time: str | None = None
    series: _Series = _Series()

    @property
    def time(self) -> str:
        """To the second, as a pod's creation is."""
        return (self.series.last_observed_time or self.last_timestamp or self.event_time or "")[:19]

    def is_failure(self) -> bool:
        return _FAILED_TO_CREATE.match(self.reason) is not None


def latest_failures(events: Iterable[Event]) -> dict[str, Event]:
    """By the UID of what failed."""
    ordered = sorted(events, key=lambda event: event.time)
    return {event.involved_object.uid: event for event in ordered}


def refusal_of(maker: Member, failure: Event | None, made: Iterable[Object]) -> Obstacle | None:
    """Why it can't create pods now. Its event stays for an hour after that has been mended."""
    state = State.of(maker)
    if maker.metadata.deletion_timestamp or not state.lacks_pods(maker.kind):
        return None
    said = failure.message if failure else None
    if maker.kind in ("ReplicaSet", "ReplicationController"):
        condition = state.condition("ReplicaFailure")
        said = condition.message if condition else None
    elif failure and maker.kind not in ("Job", "DaemonSet"):
        # These may make one pod at a time, so lacking some is no sign of a refusal.
        newest = max((each.metadata.creation_timestamp or "" for each in made), default="")
        said = None if newest[:19] > failure.time else said
    if not said:
        return None
    fix = next((fix for words, fix in _FIXES.items() if re.search(words, said)), _RETRIES)
    return Obstacle(_PREAMBLE.sub("", said), fix)


class Family(NamedTuple):
    """A workload, with the objects and the failures that may be its own."""

    root: Member
    # Whatever of its namespace may be its own: workloads, and pods.
    others: list[Member]
    failures: dict[str, Event]

    @classmethod
    def of_gang(cls, namespace: str, name: str, pods: Iterable[Member]) -> "Family":
        """A gang has no object of its own, so one stands in as the owner of its pods."""
        root = Member(kind="Gang", metadata=_Metadata(name, namespace=namespace, uid=name))
        owner = Owner(kind=root.kind, name=name, uid=name)
        owned = [
            replace(
                pod,
                kind="Pod",
                metadata=replace(
                    pod.metadata, owner_references=(*pod.metadata.owner_references, owner)
                ),
            )
            for pod in pods
        ]
        return cls(root, owned, {})

    def walk(self) -> Iterator[tuple[Member, list[Member]]]:
        """The root and all below it, each with what it owns."""
        owned = defaultdict(list)
        for member in self.others:
            for owner in member.metadata.owner_references:
                owned[owner.uid].append(member)
        seen, queue = set(), [self.root]
        while queue:
            member = queue.pop()
            uid = member.metadata.uid
            if uid not in seen:
                seen.add(uid)
                queue += owned[uid]
                yield member, owned[uid]
