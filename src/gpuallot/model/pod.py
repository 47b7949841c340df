"""A pod, as far as gpuallot reads it."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Final, TypeAlias

from msgspec import field
from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.objects import LabelSelector, Object, OwnerReference, Requirement, Value
from gpuallot.model.quantity import Quantity

# Each stage names containers that run at the same time; the last is the pod's steady state.
Stages: TypeAlias = tuple[tuple[str, ...], ...]

_REQUIRED: Final = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED: Final = "preferredDuringSchedulingIgnoredDuringExecution"
_LONGEST_GRACE_SECONDS: Final = 3600


class ClaimUse(Value, frozen=True):
    """A container's use of an entry of its pod's `resourceClaims`."""

    name: str = ""
    # Empty for all of the claim's requests.
    request: str = ""


class PodClaim(Value, frozen=True):
    """An entry of `resourceClaims`; or, in the status, the claim that was made for one."""

    name: str = ""
    claim_name: str | None = field(default=None, name="resourceClaimName")
    template_name: str | None = field(default=None, name="resourceClaimTemplateName")


class Resources(Value, frozen=True):
    """The `resources` of a container, or of a whole pod."""

    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}
    claims: tuple[ClaimUse, ...] = ()

    @property
    def spelled(self) -> dict[str, Quantity]:
        """Every resource that is named, with its limit, or else its request."""
        return self.requests | self.limits


class Port(Value, frozen=True):
    """An entry of a container's `ports`. With `hostNetwork`, the API server sets `hostPort`."""

    host_port: int = 0
    protocol: str = "TCP"


class Container(Value, frozen=True):
    """A container or an init container. One of the latter that always restarts is a sidecar."""

    name: str
    resources: Resources = Resources()
    restart_policy: str = ""
    ports: tuple[Port, ...] | None = None


class Toleration(Value, frozen=True):
    """An entry of a pod's `tolerations`."""

    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class NodeSelectorTerm(Value, frozen=True):
    """Requirements that a node must all meet."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Value, frozen=True):
    """Terms of which a node must meet one."""

    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class PodAffinityTerm(Value, frozen=True):
    """The other pods that an affinity is about."""

    label_selector: LabelSelector | None = None
    topology_key: str = ""
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class Preference(Value, frozen=True):
    """A preferred term of an affinity, for nodes or for pods."""

    preference: NodeSelectorTerm = NodeSelectorTerm()
    pod_affinity_term: PodAffinityTerm = PodAffinityTerm()


class NodeAffinity(Value, frozen=True):
    """The nodes that a pod needs, and those that it prefers."""

    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[Preference, ...] = field(default=(), name=_PREFERRED)


class PodAffinity(Value, frozen=True):
    """The pods that a pod wants to be near, or away from."""

    required: tuple[PodAffinityTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[Preference, ...] = field(default=(), name=_PREFERRED)


class Affinity(Value, frozen=True):
    """A pod's `affinity`."""

    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class SpreadConstraint(Value, frozen=True):
    """An entry of a pod's `topologySpreadConstraints`."""

    when_unsatisfiable: str = ""
    topology_key: str = ""
    max_skew: int = 1
    min_domains: int | None = None
    label_selector: LabelSelector | None = None
    match_label_keys: tuple[str, ...] = ()
    node_affinity_policy: str | None = None
    node_taints_policy: str | None = None


class SchedulingGate(Value, frozen=True):
    """A gate, which keeps every scheduler from a pod until it is removed."""

    name: str = ""


class SchedulingGroup(Value, frozen=True):
    """The PodGroup of Kubernetes' own that a pod belongs to, from 1.36 on."""

    pod_group_name: str = ""


class WorkloadReference(Value, frozen=True):
    """What Kubernetes 1.35 had in its place: one group of a Workload, and which copy of that."""

    name: str = ""
    pod_group: str = ""
    pod_group_replica_key: str = ""


class PodSpec(Value, frozen=True):
    """A pod's `spec`."""

    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_name: str = ""
    scheduler_name: str = "default-scheduler"
    restart_policy: str = "Always"
    priority: int = 0
    priority_class_name: str | None = None
    active_deadline_seconds: int | None = None
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    overhead: dict[str, Quantity] = {}
    resources: Resources = Resources()
    preemption_policy: str = "PreemptLowerPriority"
    topology_spread_constraints: tuple[SpreadConstraint, ...] = ()
    resource_claims: tuple[PodClaim, ...] = ()
    scheduling_gates: tuple[SchedulingGate, ...] = ()
    scheduling_group: SchedulingGroup | None = None
    workload_ref: WorkloadReference | None = None
    termination_grace_period_seconds: int | None = None


class PodCondition(Value, frozen=True):
    """An entry of a pod's `status.conditions`."""

    type: str = ""
    reason: str = ""
    last_transition_time: str | None = None


_NO_CONDITION: Final = PodCondition()


class RequestMapping(Value, frozen=True):
    """The request of a claim that stands in for one extended resource of one container."""

    container_name: str = ""
    resource_name: str = ""
    request_name: str = ""


class ExtendedResourceClaim(Value, frozen=True):
    """A claim that stands in for some of the containers' extended resources."""

    resource_claim_name: str = ""
    request_mappings: tuple[RequestMapping, ...] = ()


class PodStatus(Value, frozen=True):
    """A pod's `status`."""

    phase: str = ""
    conditions: tuple[PodCondition, ...] = ()
    nominated_node_name: str = ""
    resource_claim_statuses: tuple[PodClaim, ...] = ()
    extended_resource_claim_status: ExtendedResourceClaim | None = None


class Pod(Object, frozen=True):
    """A Kubernetes Pod. `dialects.read_demand` tells what it asks for."""

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def namespace(self) -> str:
        return self.metadata.namespace

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_mirror(self) -> bool:
        return names.MIRROR in self.metadata.annotations

    @property
    def is_stand_in(self) -> bool:
        """Whether it is only there for an autoscaler to see, and so asks nothing of us."""
        return self.spec.scheduler_name == names.STAND_IN_SCHEDULER and not self.spec.node_name

    @property
    def controller(self) -> OwnerReference | None:
        """The owner that makes a new pod when this one has gone."""
        return next((owner for owner in self.metadata.owner_references if owner.controller), None)

    @property
    def belongs_to_its_node(self) -> bool:
        """A static pod or a DaemonSet's, which can run nowhere else."""
        owners = self.metadata.owner_references
        return self.is_mirror or any(owner.kind == "DaemonSet" for owner in owners)

    @property
    def may_linger(self) -> bool:
        """Whether, once evicted, it could keep its room for longer than others can wait."""
        return (self.spec.termination_grace_period_seconds or 0) > _LONGEST_GRACE_SECONDS

    @property
    def kubelet_uid(self) -> str:
        """The UID that the kubelet and the runtime use, which differs for a static pod."""
        return self.metadata.annotations.get(names.MIRROR, self.uid)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def gates(self) -> tuple[str, ...]:
        """The names of its scheduling gates."""
        return tuple(gate.name for gate in self.spec.scheduling_gates)

    def has_gate(self, name: str) -> bool:
        return any(gate.name == name for gate in self.spec.scheduling_gates)

    @property
    def was_tried(self) -> bool:
        """Whether a scheduler has looked at it. A gate leaves its condition behind."""
        return any(each.reason != "SchedulingGated" for each in self.status.conditions)

    @property
    def turned_down(self) -> bool:
        """Whether no node was found for it, by a scheduler or when it was admitted."""
        return self.scheduled.reason == "Unschedulable" or self.has_gate(names.ROOM_GATE)

    @property
    def scheduled(self) -> PodCondition:
        """Its condition PodScheduled, or an empty one."""
        for condition in self.status.conditions:
            if condition.type == "PodScheduled":
                return condition
        return _NO_CONDITION

    @property
    def grant_text(self) -> str | None:
        """The grant annotation, not yet decoded. None for a pod that has no grant."""
        return self.metadata.annotations.get(names.GRANT)

    def containers(self) -> Iterator[tuple[str, int, Container]]:
        """Every container, with the list of the pod's spec that it is in and its index there."""
        for index, container in enumerate(self.spec.init_containers):
            yield "initContainers", index, container
        for index, container in enumerate(self.spec.containers):
            yield "containers", index, container

    def with_containers(self, change: Callable[[Container], Container]) -> "Pod":
        """The pod with `change` applied to each container and init container."""
        spec = replace(
            self.spec,
            containers=tuple(map(change, self.spec.containers)),
            init_containers=tuple(map(change, self.spec.init_containers)),
        )
        return replace(self, spec=spec)

    def resources_spelled(self) -> set[str]:
        """The names that some container has among its limits or requests, even with 0."""
        spelled: set[str] = set()
        for container in self.spec.init_containers + self.spec.containers:
            spelled.update(container.resources.limits, container.resources.requests)
        return spelled

    def resources_asked(self) -> set[str]:
        """The names of which some container asks for more than a plain 0."""
        return {
            name
            for _, _, container in self.containers()
            for name, amount in container.resources.spelled.items()
            if str(amount) != "0"
        }

    def stages(self) -> Stages:
        """The names of the containers that run together, stage by stage.

        Init containers run in turn, each beside the sidecars that started before it.
        """
        stages: list[tuple[str, ...]] = []
        sidecars: list[str] = []
        for container in self.spec.init_containers:
            if container.restart_policy == "Always":
                sidecars.append(container.name)
            else:
                stages.append((*sidecars, container.name))
        steady = sidecars + [container.name for container in self.spec.containers]
        return (*stages, tuple(steady))

    def peak(self, amount: Callable[[Resources], Fraction]) -> Fraction:
        """The most that the pod's containers ever take together, as Kubernetes counts it."""
        # Most pods have one container, and adding fractions is slow.
        if len(self.spec.containers) == 1 and not self.spec.init_containers:
            return amount(self.spec.containers[0].resources)
        each = {c.name: amount(c.resources) for _, _, c in self.containers()}
        return max(sum((each[name] for name in stage), Fraction()) for stage in self.stages())
