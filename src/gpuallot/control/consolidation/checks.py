"""Hold planned moves against what the cache doesn't know, before they cost an eviction.

Control and `defrag --dry-run` both plan through this, so they come to the same moves.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, Final, TypeVar

import msgspec

from gpuallot.control.jobs.volumes import check_volumes
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.objects import Value
from gpuallot.model.pod import Pod
from gpuallot.scheduling.consolidation.for_cards import Freed, free_cards
from gpuallot.scheduling.consolidation.moves import Move, Scope, Steps
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.planning.affinities import check_affinities
from gpuallot.scheduling.planning.neighbours import check_ports, check_spread
from gpuallot.scheduling.planning.plan import Hindrance
from gpuallot.scheduling.planning.request import anti_terms, selects

_T = TypeVar("_T")

# So often a search is run again with what the checks have found.
ROUNDS: Final = 4
# The scheduler and the webhook wait about this long for a search to pause.
_SLICE_SECONDS: Final = 0.001
_AT_ONCE: Final = 8
# How a container ends on SIGKILL and on SIGTERM.
_EVICTED_CODES: Final = frozenset({137, 143})


class _Write(Value, frozen=True):
    subresource: str = ""
    fields_v1: dict[str, dict[str, Any]] = {}


class _Writes(Value, frozen=True):
    managed_fields: tuple[_Write, ...] = ()


class _WrittenPod(Value, frozen=True):
    metadata: _Writes = _Writes()


class _Condition(Value, frozen=True):
    type: str = ""


class _ExitCodes(Value, frozen=True):
    operator: str = "In"
    values: frozenset[int] = frozenset()


class _FailureRule(Value, frozen=True):
    action: str = ""
    on_pod_conditions: tuple[_Condition, ...] | None = None
    on_exit_codes: _ExitCodes | None = None

    @property
    def meets_an_eviction(self) -> bool:
        """A rule on exit codes only may, so it counts only where that is the worse case."""
        codes = self.on_exit_codes
        if codes is None:
            return _Condition("DisruptionTarget") in (self.on_pod_conditions or ())
        is_in = codes.operator == "In"
        met = _EVICTED_CODES & codes.values if is_in else _EVICTED_CODES - codes.values
        return bool(met) and self.action != "Ignore"


class _FailurePolicy(Value, frozen=True):
    rules: tuple[_FailureRule, ...] = ()


class _JobSpec(Value, frozen=True):
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _FailurePolicy = _FailurePolicy()


class _JobStatus(Value, frozen=True):
    failed: int = 0


class BatchJob(Value, frozen=True):
    """A Kubernetes Job, as far as it says how many pods may fail."""

    spec: _JobSpec = _JobSpec()
    status: _JobStatus = _JobStatus()

    def outlives(self, evictions: int) -> bool:
        """A Job counts an evicted pod as failed, unless its policy says otherwise."""
        for rule in self.spec.pod_failure_policy.rules:
            if rule.meets_an_eviction:
                if rule.action != "Count":
                    return rule.action == "Ignore"
                break
        per_index = self.spec.backoff_limit_per_index
        if per_index is not None and self.status.failed >= per_index:
            return False
        return self.status.failed + evictions <= self.spec.backoff_limit


class Pacer:
    """Runs searches in slices, and counts the time that they take."""

    def __init__(self) -> None:
        self.worked = 0.0

    async def run(self, steps: Steps[_T]) -> _T:
        while True:
            began = time.perf_counter()
            try:
                while time.perf_counter() < began + _SLICE_SECONDS:
                    next(steps)
            except StopIteration as end:
                result: _T = end.value
                return result
            finally:
                self.worked += time.perf_counter() - began
            await asyncio.sleep(0)


class Checks:
    """Writes what it finds against a plan into the scope, so that the next search avoids it."""

    def __init__(self, client: Client, scope: Scope, pods: Collection[Pod]) -> None:
        """`pods` are all of the cluster's, also those without GPUs."""
        self._client = client
        self._scope = scope
        self._pods = pods
        self._turns = asyncio.Semaphore(_AT_ONCE)
        # The pods, by UID, and the nodes, of the moves for which the API server need not be asked.
        self._passed: set[tuple[str, str]] = set()

    async def hindered(self, moves: Sequence[Move]) -> dict[str, str]:
        """By a pod's UID, why its move can't be made. Raises KubeError."""
        found: dict[str, Hindrance] = {}
        moved = {move.old.pod.uid for move in moves}
        staying = [pod for pod in self._pods if pod.uid not in moved] if moves else []
        shunning = [(pod, pod.spec.node_name) for pod in staying if anti_terms(pod)]
        shunning += [(m.old.pod, m.offer.node) for m in moves if anti_terms(m.old.pod)]
        by_owner: defaultdict[str, list[PodInfo]] = defaultdict(list)
        for move in moves:
            by_owner[_owner_of(move.old.pod)].append(move.new)
        for replicas in by_owner.values():
            if hindrance := self._by_neighbours(replicas, staying, shunning):
                refused = hindrance.refused
                hit = (i for i in replicas if not refused or i.node in refused.get(i.pod.uid, ()))
                found.update((info.pod.uid, hindrance) for info in hit)
            await asyncio.sleep(0)
        evictions = Counter(_owner_of(move.old.pod) for move in moves)
        unasked = [move.new for move in moves if move.old.pod.uid not in found]
        asked = (self._by_objects(info, evictions[_owner_of(info.pod)]) for info in unasked)
        for info, hindrance in zip(unasked, await asyncio.gather(*asked), strict=True):
            if hindrance:
                found[info.pod.uid] = hindrance
        scope = self._scope
        for uid, hindrance in found.items():
            if nodes := hindrance.refused.get(uid):
                scope.refused[uid] = nodes | scope.refused.get(uid, frozenset())
            else:
                scope.stuck[uid] = hindrance.why
        return {uid: hindrance.why for uid, hindrance in found.items()}

    def _by_neighbours(
        self, replicas: list[PodInfo], staying: list[Pod], shunning: list[tuple[Pod, str]]
    ) -> Hindrance | None:
        nodes = self._scope.cache.hosting.nodes
        return (
            check_affinities(replicas, staying=staying, nodes=nodes)
            or check_ports(replicas, staying=staying)
            or check_spread(replicas, staying=staying, nodes=nodes)
            or next(filter(None, (self._shunned(info, shunning) for info in replicas)), None)
        )

    def _shunned(self, info: PodInfo, shunning: list[tuple[Pod, str]]) -> Hindrance | None:
        """An anti-affinity also binds the pods that it selects. Each pod comes with its node."""
        pod, nodes = info.pod, self._scope.cache.hosting.nodes
        domains = {
            (term.topology_key, nodes[node].metadata.labels.get(term.topology_key))
            for other, node in shunning
            for term in anti_terms(other)
            if other.uid != pod.uid and node in nodes and selects(term, other, pod)
        }
        shut = frozenset(
            name
            for name, node in (nodes.items() if domains else ())
            if not domains.isdisjoint(node.metadata.labels.items())
        )
        why = f"another pod's anti-affinity keeps it off {info.node}"
        return Hindrance(why, {pod.uid: shut}) if info.node in shut else None

    async def _by_objects(self, info: PodInfo, evictions: int) -> Hindrance | None:
        if (info.pod.uid, info.node) in self._passed:
            return None
        nodes = self._scope.cache.hosting.nodes
        try:
            async with self._turns:
                if why := await self._why_not_replaced(info.pod, evictions):
                    return Hindrance(why, {})
                hindrance = await check_volumes(self._client, [info], nodes)
        except KubeError as error:
            if not error.refused:
                raise
            return Hindrance(f"its volumes or its Job can't be read: {error}", {})
        if hindrance is None:
            self._passed.add((info.pod.uid, info.node))
        return hindrance

    async def _why_not_replaced(self, pod: Pod, evictions: int) -> str | None:
        raw, owner = await self._client.find(paths.pod(pod)), pod.controller
        if raw is None or owner is None:
            return "it has gone"
        # A Binding leaves no such trace.
        for write in msgspec.json.decode(raw, type=_WrittenPod).metadata.managed_fields:
            if not write.subresource and "f:nodeName" in write.fields_v1.get("f:spec", ()):
                return "its controller names its node"
        if (owner.api_version, owner.kind) != ("batch/v1", "Job") or not paths.is_name(owner.name):
            return None
        path = f"/apis/batch/v1/namespaces/{pod.namespace}/jobs/{owner.name}"
        raw = await self._client.find(path)
        if raw is None or not msgspec.json.decode(raw, type=BatchJob).outlives(evictions):
            return "its Job would count the eviction as one failure too many"
        return None


def _owner_of(pod: Pod) -> str:
    return pod.controller.uid if pod.controller else ""


async def plan_to_free_cards(client: Client, scope: Scope, pods: Collection[Pod]) -> Freed:
    """The moves that `defrag` makes. Raises KubeError."""
    checks, pacer = Checks(client, scope, pods), Pacer()
    reasons: dict[str, str] = {}
    for _ in range(ROUNDS):
        freed = await pacer.run(free_cards(scope))
        hindered = await checks.hindered(freed.moves)
        reasons |= hindered
        if not hindered:
            break
    # What a check has found says more than that there was no place.
    left = [each._replace(why=reasons.get(each.info.pod.uid, each.why)) for each in freed.left]
    return freed._replace(left=left).without(hindered)
