"""The one configuration file. Each `description` is also a row of the manual's reference."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, field

from gpuallot.model.autoscaling import AutoscalingConfig
from gpuallot.model.cards import DEFAULT_SHARES_PER_CARD, SharesPerCard
from gpuallot.model.demand import Policy
from gpuallot.model.health import Condition, Recovery, Xid
from gpuallot.model.injection import DEFAULT_ALLOWED
from gpuallot.model.nvidia import AbsolutePath, NvidiaConfig
from gpuallot.model.objects import Value
from gpuallot.model.peers import PeersConfig

Namespace = Annotated[str, Meta(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\Z")]
ObjectName = Annotated[str, Meta(pattern=r"^[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?\Z")]
Variable = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]*\Z")]
Port = Annotated[int, Meta(ge=1, le=65535)]


def _doc(text: str) -> Meta:
    return Meta(description=text)


class Visibility(StrEnum):
    VOID = "void"
    NONE = "none"
    ALL = "all"


class Overuse(StrEnum):
    EVENT = "event"
    PROTECT = "protect"
    EVICT = "evict"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class Tickets(StrEnum):
    PLUGIN = "plugin"
    DRA = "dra"
    AUTO = "auto"


class MetricNames(StrEnum):
    HAMI = "hami"
    HAMI_LEGACY = "hami-legacy"
    TKESTACK = "tkestack"


class MetricsConfig(Value, frozen=True, forbid_unknown_fields=True):
    counters_file: Annotated[
        AbsolutePath | None,
        _doc(
            "A counters CSV of dcgm-exporter's. Unset: `$DCGM_EXPORTER_COLLECTORS`, else that "
            "program's default fields."
        ),
    ] = None
    host_label: Annotated[
        Literal["Hostname", "hostname", "both"],
        _doc("The label that names the node on `DCGM_*` series: `Hostname`, `hostname` or `both`."),
    ] = "Hostname"
    old_labels: Annotated[
        bool, _doc("Label `DCGM_*` series with `uuid`, `pod_name` and so on, as version 1 did.")
    ] = False
    also: Annotated[
        tuple[MetricNames, ...],
        _doc("Other tools' series to serve as well: `hami`, `hami-legacy`, `tkestack`."),
    ] = ()
    window_seconds: Annotated[
        int, Meta(ge=1, le=600), _doc("How long a stretch each figure of compute is the mean of.")
    ] = 30
    interval_seconds: Annotated[
        int, Meta(ge=1, le=3600), _doc("How often sensors and the limiter's counters are read.")
    ] = 15


_Faults = tuple[Xid | Condition, ...]


class Needs(Value, frozen=True, forbid_unknown_fields=True):
    none: Annotated[_Faults, _doc("Xids and conditions to ignore.")] = ()
    restart: Annotated[_Faults, _doc("Those to report, leaving the card open.")] = ()
    reset: Annotated[_Faults, _doc("Those that close the card until it is reset.")] = ()
    reboot: Annotated[_Faults, _doc("Those that close it, and ask for a reboot.")] = ()
    service: Annotated[_Faults, _doc("Those that close it, and ask for a repair.")] = ()

    def __post_init__(self) -> None:
        self.by_fault()

    def by_fault(self) -> dict[int | Condition, Recovery]:
        found: dict[int | Condition, Recovery] = {}
        for recovery in Recovery:
            for fault in getattr(self, recovery):
                if found.setdefault(fault, recovery) is not recovery:
                    raise ValueError(f"{fault} is under both {found[fault]} and {recovery}")
        return found


class HealthConfig(Value, frozen=True, forbid_unknown_fields=True):
    needs: Needs = Needs()
    hung_seconds: Annotated[
        int, Meta(ge=1, le=600), _doc("How long a call to the driver may take before it is hung.")
    ] = 10
    probe_seconds: Annotated[
        int, Meta(ge=1, le=3600), _doc("How often the agent looks at a card that it has let go of.")
    ] = 15
    foreign_floor_mib: Annotated[
        int, Meta(ge=0), _doc("Up to this much memory held with no grant costs a card nothing.")
    ] = field(default=256, name="foreignFloorMiB")
    scan_seconds: Annotated[
        int,
        Meta(ge=1, le=600),
        _doc("How often the agent looks at the driver and its cards. An Xid is heard at once."),
    ] = 5


class GuardConfig(Value, frozen=True, forbid_unknown_fields=True):
    visibility: Annotated[
        Visibility,
        _doc(
            "`NVIDIA_VISIBLE_DEVICES` for containers with no grant: `void` (nothing), "
            "`none` (driver files, no cards) or `all`."
        ),
    ] = Visibility.VOID
    exempt_namespaces: Annotated[
        tuple[Namespace, ...], _doc("Namespaces whose containers the guard leaves alone.")
    ] = ()
    webhook: Annotated[
        bool, _doc("Also set the variable in pod specs, for nodes where NRI is off or down.")
    ] = True
    device_variables: Annotated[
        tuple[Variable, ...],
        _doc(
            "Names in the toolkit's `swarm-resource` setting, other than `DOCKER_RESOURCE_*`, "
            "which are always covered."
        ),
    ] = ()


class AgentConfig(Value, frozen=True, forbid_unknown_fields=True):
    driver_root: Annotated[
        AbsolutePath | None,
        _doc(
            "Where the driver is on the host. Unset: the first of `/`, `/run/nvidia/driver` and "
            "`/home/kubernetes/bin/nvidia` that has NVML."
        ),
    ] = None
    host_root: Annotated[
        AbsolutePath,
        _doc("Where the agent sees the host's driver, device nodes, runtime and CDI specs."),
    ] = "/"
    sysfs_root: Annotated[AbsolutePath, _doc("Where the agent sees sysfs.")] = "/sys"
    kubelet_dir: Annotated[AbsolutePath, _doc("The kubelet's root folder.")] = "/var/lib/kubelet"
    cdi_dir: Annotated[
        AbsolutePath, _doc("Where CDI specs go. The runtime must read it under the same path.")
    ] = "/var/run/cdi"
    state_dir: Annotated[
        AbsolutePath,
        _doc(
            "Holds the last list of cards, the node's mutex, and files that containers mount. "
            "The runtime must see it under the same path."
        ),
    ] = "/var/lib/gpuallot"
    cri_socket: Annotated[
        AbsolutePath | None,
        _doc(
            "The runtime's CRI socket. Unset: the one that has pods, of the usual ones of "
            "containerd, CRI-O, k3s, RKE2, k0s and MicroK8s."
        ),
    ] = None
    nri_socket: Annotated[AbsolutePath, _doc("The runtime's NRI socket.")] = "/var/run/nri/nri.sock"
    metrics_address: Annotated[
        str, _doc("Address of `/metrics`, `/healthz` and `/readyz`. Empty: every address.")
    ] = ""
    metrics_port: Annotated[Port, _doc("Their port.")] = 9400
    evict_after_seconds: Annotated[
        int,
        Meta(ge=1),
        _doc("How long a pod that has a controller waits on its node before it is evicted."),
    ] = 120
    overuse: Annotated[
        Overuse,
        _doc(
            "A container beyond its share gets an `event`. With `protect` its pod is also evicted "
            "if it takes memory that others were granted, and with `evict` in any case. One that "
            "takes such memory and can't be evicted is killed."
        ),
    ] = Overuse.PROTECT
    overuse_seconds: Annotated[
        int, Meta(ge=1, le=3600), _doc("How long it must have been beyond its share.")
    ] = 30
    cgroup_root: Annotated[AbsolutePath, _doc("Where the agent sees the host's cgroups.")] = (
        "/sys/fs/cgroup"
    )
    injector_allows: Annotated[
        tuple[str, ...],
        _doc(
            "Device paths and CDI names, with `*` as a wildcard, that any pod's injector "
            "annotation may ask for. Cards come only from a grant."
        ),
    ] = DEFAULT_ALLOWED
    rdma: Annotated[
        bool | tuple[Namespace, ...],
        _doc(
            "The namespaces whose pods may ask for the RDMA devices nearest to their cards, or "
            "`true` for all. No NetworkPolicy applies to RDMA."
        ),
    ] = False
    topology_hint: Annotated[
        AbsolutePath | None, _doc("A topology file that overrides a flat virtual PCI tree.")
    ] = None
    unified_memory_mib: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _doc(
            "The size of a card that has only the host's memory, such as a GB10, up to all of "
            "that. Unset: seven eighths of it."
        ),
    ] = field(default=None, name="unifiedMemoryMiB")
    node_labels: Annotated[
        bool, _doc("Label the Node as GPU feature discovery does. Turn off where that still runs.")
    ] = True
    report_seconds: Annotated[
        int, Meta(ge=1, le=3600), _doc("The least time between two writes of use to the GPUReport.")
    ] = 15
    mig_idle_seconds: Annotated[
        float,
        Meta(ge=0),
        _doc("How long an instance that was made on demand stays after its last pod."),
    ] = 120

    def allows_rdma(self, namespace: str) -> bool:
        return self.rdma if isinstance(self.rdma, bool) else namespace in self.rdma


class ControlConfig(Value, frozen=True, forbid_unknown_fields=True):
    webhook_address: Annotated[str, _doc("Address of the webhook. Empty: every address.")] = ""
    webhook_port: Annotated[Port, _doc("Its port.")] = 9443
    cert_file: Annotated[
        AbsolutePath, _doc("The webhook's certificate chain, PEM. Reloaded when it changes.")
    ] = "/etc/gpuallot/tls/tls.crt"
    key_file: Annotated[AbsolutePath, _doc("Its private key, PEM.")] = "/etc/gpuallot/tls/tls.key"
    extender_port: Annotated[
        Port, _doc("Port of the extender, which listens on loopback for the scheduler beside it.")
    ] = 9444
    metrics_address: Annotated[
        str, _doc("Address of `/metrics`, `/healthz` and `/readyz`. Empty: every address.")
    ] = ""
    metrics_port: Annotated[Port, _doc("Their port.")] = 9395
    route_all_pods: Annotated[
        bool,
        _doc("Send pods without GPUs through our scheduler too, so that they strand fewer cards."),
    ] = False
    preempt: Annotated[
        bool, _doc("Evict pods of lower priority to make room on cards for one that waits.")
    ] = True
    hold_after_seconds: Annotated[
        int,
        Meta(ge=0),
        _doc("How long a large pod or gang is passed over before room is kept for it."),
    ] = 14400
    leader_lease: Annotated[
        ObjectName | None,
        _doc(
            "For several replicas: control acts only while the kube-scheduler in its own pod holds "
            "this Lease. Unset: it is the only one."
        ),
    ] = None
    certificate_secret: Annotated[
        ObjectName | None,
        _doc("A Secret in which control issues and renews its own certificate, in place of files."),
    ] = None


class ConsolidationConfig(Value, frozen=True, forbid_unknown_fields=True):
    min_run_seconds: Annotated[
        int, Meta(ge=0), _doc("How long a pod that has opted in runs before control may move it.")
    ] = 30
    moves_per_hour: Annotated[
        int,
        Meta(ge=0, le=1000),
        _doc("The most pods that control moves in any hour. With 0, only `defrag` moves pods."),
    ] = 60


class ClaimsConfig(Value, frozen=True, forbid_unknown_fields=True):
    tickets: Annotated[
        Tickets,
        _doc(
            "What carries a new pod's tickets: the device `plugin`, `dra` claims, or `auto`, which "
            "is claims wherever the API server has `resource.k8s.io/v1`."
        ),
    ] = Tickets.AUTO
    named_in: Annotated[
        Literal["auto", "spec", "status"],
        _doc(
            "Where a pod names its ticket claim. `status` needs the gate `DRAExtendedResource`, "
            "and `auto` takes it once the kubelets are of 1.36 or later."
        ),
    ] = "auto"
    plugin_linger_seconds: Annotated[
        int,
        Meta(ge=0),
        _doc(
            "The longest that the device plugin stays after its last pod. Each node waits another "
            "part of this, so that they don't all close to whole cards at once."
        ),
    ] = 600
    whole_cards: Annotated[bool, _doc("Has no effect: whole cards have claims too.")] = False
    nvidia_classes: Annotated[
        bool,
        _doc("With claims, also serve users' own, of `gpu.nvidia.com` and `mig.nvidia.com`."),
    ] = True


class Config(Value, frozen=True, forbid_unknown_fields=True):
    api_version: Annotated[
        Literal["gpuallot.io/v1alpha1"], _doc("The version of this file's format.")
    ] = "gpuallot.io/v1alpha1"
    kind: Annotated[Literal["Configuration"], _doc("What this file is.")] = "Configuration"
    namespace: Annotated[
        Namespace, _doc("Holds gpuallot's service accounts and the agents' Leases.")
    ] = "gpuallot"
    policy: Annotated[
        Policy, _doc("For pods with no `gpuallot.io/policy`: `fit`, `pack` or `spread`.")
    ] = Policy.FIT
    shares_per_card: Annotated[SharesPerCard, _doc("The most shares on one card, up to 256.")] = (
        DEFAULT_SHARES_PER_CARD
    )
    guard: GuardConfig = GuardConfig()
    agent: AgentConfig = AgentConfig()
    control: ControlConfig = ControlConfig()
    metrics: MetricsConfig = MetricsConfig()
    health: HealthConfig = HealthConfig()
    log_format: Annotated[
        LogFormat, _doc("Both daemons' logs: `text` with `key=value` fields, or `json` lines.")
    ] = LogFormat.TEXT
    nvidia: NvidiaConfig = NvidiaConfig()
    peers: PeersConfig = PeersConfig()
    claims: ClaimsConfig = ClaimsConfig()
    autoscaling: AutoscalingConfig = AutoscalingConfig()
    consolidation: ConsolidationConfig = ConsolidationConfig()
