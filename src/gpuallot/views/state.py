"""A cluster at one moment, as far as this user may see it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Final

from gpuallot.accounting.peaks import Peak
from gpuallot.model import names, objects
from gpuallot.model.budget import Budget
from gpuallot.model.cards import Decider, GPUNode
from gpuallot.model.claims import ResourceClaim
from gpuallot.model.config import Config
from gpuallot.model.gang import Groups
from gpuallot.model.ledger import Ledger
from gpuallot.model.limit_range import LimitRange
from gpuallot.model.node import Node
from gpuallot.model.nvidia import KEPT
from gpuallot.model.opt_ins import Namespace
from gpuallot.model.pod import Pod
from gpuallot.model.queue import Queue
from gpuallot.model.quota import ResourceQuota
from gpuallot.model.report import GPUReport
from gpuallot.model.tally import PodTally
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.jobs import Jobs
from gpuallot.views.members import Event, Member

# A shorter pause is only the gap between two pieces of work.
_IDLE_AFTER_SECONDS: Final = 30


class _Write(objects.Value, frozen=True):
    time: str | None = None


class _Metadata(objects.Metadata, frozen=True):
    managed_fields: tuple[_Write, ...] = ()


class Lease(objects.Lease, frozen=True, kw_only=True):
    """A Lease, with the times at which the API server stored it."""

    metadata: _Metadata = _Metadata()

    def holds_at(self, now: float) -> bool:
        """By the API server's stamp of the last write: a node's own clock may be minutes off."""
        written = max((write.time or "" for write in self.metadata.managed_fields), default="")
        renewed = written or self.spec.renew_time
        if renewed is None:
            return False
        age = max(0, now - datetime.fromisoformat(renewed).timestamp())
        return age < self.spec.lease_duration_seconds


@dataclass
class ClusterState:
    """The objects that were read of a cluster.

    None stands for what was not asked for, or may not be read.
    """

    now: float
    gpu_nodes: list[GPUNode] | None = None
    pods: list[Pod] = field(default_factory=list)
    # False where `pods` are only one namespace's, so that no card can be called free.
    all_pods: bool = True
    leases: list[Lease] | None = None
    reports: list[GPUReport] | None = None
    nodes: list[Node] | None = None
    quotas: list[ResourceQuota] | None = None
    # What couldn't be read, and why.
    gaps: list[str] = field(default_factory=list)
    # Users' own.
    claims: list[ResourceClaim] = field(default_factory=list)
    # Those that control runs with, or else the user's own file.
    settings: Config | None = None
    # Control's Lease, once it has been renewed.
    control: Lease | None = None
    # False where a claim that is not in `claims` may exist all the same.
    all_claims: bool = True
    # False where `quotas` are only one namespace's.
    all_quotas: bool = True
    # The workloads that have lately failed to create something.
    failures: list[tuple[Member, Event]] | None = None
    limit_ranges: list[LimitRange] = field(default_factory=list)
    # By UID, a scheduler's last word on each pod that has no node.
    said: dict[str, str | None] = field(default_factory=dict)
    # Those left out of `pods` for having no cards, as `namespace/name`.
    plain_pods: set[str] = field(default_factory=set)
    queues: list[Queue] | None = field(default_factory=list)
    has_kueue: bool = False
    # What other programs' objects say of gangs.
    groups: Groups = field(default_factory=dict)
    # False where an object that is not in `groups` may exist all the same.
    all_groups: bool = True
    # The members of gangs that have succeeded, which still count towards their minimums.
    succeeded: list[Pod] = field(default_factory=list)
    budgets: list[Budget] = field(default_factory=list)
    # What control has said of the jobs that wait in the user's namespace.
    job_events: list[Event] = field(default_factory=list)
    # For how long the API server has sent no news; 0 while all is well.
    silence_seconds: float = 0
    # The most that each workload has used.
    peaks: list[Peak] = field(default_factory=list)
    # Their annotations are their pods' defaults.
    namespaces: list[Namespace] = field(default_factory=list)

    @property
    def config(self) -> Config:
        return self.settings or Config()

    @property
    def sees_all(self) -> bool:
        """Whether enough was read to tell what is free."""
        return self.all_pods and self.gpu_nodes is not None

    @property
    def control_is_down(self) -> bool:
        return self.control is not None and not self.control.holds_at(self.now)

    @property
    def needs_control(self) -> bool:
        served = [node.spec for node in self.gpu_nodes or () if node.spec.closed != KEPT]
        return not self.gpu_nodes or any(spec.decider is Decider.SCHEDULER for spec in served)

    def age_of(self, pod: Pod) -> float:
        made = pod.metadata.creation_timestamp
        return self.now - datetime.fromisoformat(made).timestamp() if made else 0

    @property
    def has_idle_timeouts(self) -> bool:
        """Whether any pod may have agreed to be evicted when idle."""
        every = (*self.namespaces, *self.pods)
        return any(names.IDLE_TIMEOUT in each.metadata.annotations for each in every)

    def alive(self) -> set[str]:
        """The nodes whose agents renew their Leases; all, where that can't be told."""
        if self.leases is None:
            return {node.name for node in self.gpu_nodes or ()}
        return {lease.name for lease in self.leases if lease.holds_at(self.now)}

    @cached_property
    def live_reports(self) -> list[GPUReport]:
        """Without those of dead agents, whose last figures would pass for today's."""
        if self.leases is None:
            return self.reports or []
        alive = self.alive()
        return [report for report in self.reports or () if report.name in alive]

    @cached_property
    def tallies(self) -> dict[str, PodTally]:
        """What the live agents have counted, by the pod's UID."""
        return {tally.uid: tally for report in self.live_reports for tally in report.spec.pods}

    def idle_seconds(self, pod: Pod) -> int | None:
        """Since the pod's last work on a card. None where a reading is missing."""
        tally = self.tallies.get(pod.uid)
        seconds = tally.idle_at(self.now) if tally else None
        return None if seconds is None else int(seconds)

    def cache(self) -> Cache:
        """A new scheduler cache, filled as control fills its own."""
        cache = Cache(self.config.policy)
        for node in self.gpu_nodes or ():
            cache.on_gpu_node(None, node)
        for name in self.alive():
            cache.on_agent(name, alive=True)
        for quota in self.quotas or ():
            cache.on_quota(None, quota)
        cache.set_kueue(installed=self.has_kueue)
        cache.set_queues(self.queues or ())
        for key, group in self.groups.items():
            cache.set_group_queue(key, group.queue)
        for namespace in self.namespaces:
            cache.opt_ins.on_namespace(None, namespace)
        for host in self.nodes or ():
            cache.on_node(None, host)
        for claim in (claim for claim in self.claims if claim.node):
            cache.on_claim(None, claim)
        for pod in self.pods:
            cache.on_pod(None, pod)
        return cache

    def jobs(self, cache: Cache) -> Jobs:
        """A new index of the gangs, over a cache from `cache()`."""
        jobs = Jobs(cache, self.groups)
        for pod in (*self.pods, *self.succeeded):
            jobs.on_pod(None, pod)
        return jobs


def ledgers_of(cache: Cache, nodes: Iterable[str]) -> dict[str, Ledger]:
    """The ledgers of those of the nodes that have a GPUNode."""
    ledgers = {node: cache.ledger(node) for node in nodes}
    return {node: ledger for node, ledger in ledgers.items() if ledger}


def is_idle(idle_seconds: int | None) -> bool:
    """Whether a pod is called idle after so long without work. Never without readings."""
    return (idle_seconds or 0) >= _IDLE_AFTER_SECONDS
