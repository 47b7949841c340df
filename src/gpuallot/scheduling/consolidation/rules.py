"""Which pods may be moved, and how many."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Final

from gpuallot.dialects.gangs import member_of
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.config import ConsolidationConfig
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.disruptions import Disruptions
from gpuallot.scheduling.job import bound_at

HOUR: Final = 3600.0

_DO_NOT_EVICT: Final = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
    "karpenter.sh/do-not-evict": "true",
}
# These make a pod again for as long as they exist, and don't count an eviction as a failure. A
# StatefulSet does too, but its pod may be a notebook, whose work is in its memory.
_STATELESS: Final = ("ReplicaSet", "ReplicationController")


def autoscalers_veto(pod: Pod) -> str | None:
    """The annotation by which the pod tells a node autoscaler not to evict it."""
    annotations = pod.metadata.annotations
    return next((key for key, no in _DO_NOT_EVICT.items() if annotations.get(key) == no), None)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Says why a pod has to stay where it is."""

    cache: Cache
    disruptions: Disruptions
    # Whether an operator has asked, so that pods need not have opted in.
    on_demand: bool
    # In seconds of the epoch. A pod that was bound after this is too young.
    bound_by: float
    # The UIDs of pods that have just been moved, and of controllers whose last move went wrong.
    resting: Collection[str] = ()

    def why_stays(self, pod: Pod) -> str | None:
        """As a clause. None for a pod that may be moved."""
        movable = self.cache.opt_ins.value(pod, names.MOVABLE)
        if movable != "true" and not self.on_demand:
            return "it has not opted in"
        if not pod.spec.node_name:
            return "it is about to be bound"
        if movable not in (None, "true"):
            return f"it has opted out, by {names.MOVABLE}"
        return _why_never(pod, has_opted_in=movable == "true") or self._why_not_now(pod)

    def _why_not_now(self, pod: Pod) -> str | None:
        disruptions, owner = self.disruptions, pod.controller
        if pod.metadata.deletion_timestamp or disruptions.is_evicted(pod):
            return "it is leaving already"
        if pod.status.phase != "Running":
            return "it is not running yet"
        if bound_at(pod) > self.bound_by:
            return "it has only just started"
        if pod.uid in self.resting or (owner and owner.uid in self.resting):
            return "it was moved lately"
        if not disruptions.may_evict(pod):
            return "the API server won't evict it"
        if min(disruptions.allowances([pod]).values(), default=1) < 1:
            return "its disruption budget allows no eviction"
        return None


def _why_never(pod: Pod, *, has_opted_in: bool) -> str | None:
    owner = pod.controller
    if veto := autoscalers_veto(pod):
        return f"it has opted out, by {veto}"
    if pod.belongs_to_its_node:
        return "it belongs to its node"
    if owner is None:
        return "it has no controller to make it again"
    if member_of(pod):
        return "it is in a gang"
    if pod.may_linger:
        return "its terminationGracePeriodSeconds is over an hour"
    if not has_opted_in and owner.kind not in _STATELESS:
        return f"its {owner.kind} would lose work, and has not opted in"
    if pod.spec.scheduler_name != names.SCHEDULER:
        return "another scheduler would place its replacement"
    if has_own_claims(pod):
        return "kube-scheduler chooses the cards of its ResourceClaim"
    return None


class Allowance:
    """The rate limit on moves that nobody asked for. Times are seconds of the epoch."""

    def __init__(self, settings: ConsolidationConfig, earlier: Iterable[float] = ()) -> None:
        self._per_hour = settings.moves_per_hour
        self.times = list(earlier)

    def left(self, now: float) -> int:
        """How many more pods may be moved now."""
        self.times = [at for at in self.times if at > now - HOUR]
        return max(self._per_hour - len(self.times), 0)

    def spend(self, count: int, now: float) -> None:
        self.times += [now] * count

    def refund(self) -> None:
        """For a move that has evicted nobody after all."""
        del self.times[-1:]
