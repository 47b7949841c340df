"""Every pod and gang that waits, each with the reason that `explain` gives."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import Final, Literal, NamedTuple

import msgspec
from msgspec import Struct

from gpuallot.dialects import demand_or_none
from gpuallot.model.pod import Pod
from gpuallot.placement.hosts import host_of
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import Job
from gpuallot.views.explain import explain_on, with_job
from gpuallot.views.job_report import report_job
from gpuallot.views.lineup import Lineup
from gpuallot.views.state import ClusterState

# Each explanation is a pass over the nodes. So many nodes are visited in all.
_NODE_VISITS: Final = 3000
_MOST_EXPLAINED: Final = 50


class WaitRow(Struct, frozen=True, rename="camel"):
    """A pod or a gang that waits for cards."""

    namespace: str
    name: str
    kind: Literal["pod", "gang"]
    pods: int
    request: str
    queue: str | None
    waited_seconds: int
    reason: str
    fix: str | None
    # In the line of jobs, from 1.
    place: int | None


class _Waiter(NamedTuple):
    pods: list[Pod]
    job: Job | None
    since: float

    @property
    def gang(self) -> Job | None:
        return self.job if self.job and self.job.gang else None


class _Why(NamedTuple):
    reason: str
    fix: str | None


def waiting_rows(cluster: ClusterState, namespace: str | None) -> list[WaitRow]:
    """Those that have waited longest come first.

    Pods that are alike share one explanation. Past a number of those, which is the smaller the
    larger the cluster, a row has the scheduler's own last word.
    """
    pods = [
        pod
        for pod in cluster.pods
        if namespace in (None, pod.namespace)
        and not (pod.spec.node_name and pod.grant_text is not None)
        and not pod.metadata.deletion_timestamp
        and demand_or_none(pod)
    ]
    if not pods:
        return []
    lineup, scratch = Lineup(cluster), cache(cluster.cache)
    most = min(_MOST_EXPLAINED, max(1, _NODE_VISITS // max(1, len(cluster.gpu_nodes or ()))))
    reasons: dict[bytes, _Why] = {}
    rows = []
    for waiter in sorted(_waiters(pods, lineup), key=lambda each: each.since):
        shape = _shape(waiter, lineup)
        if shape not in reasons and len(reasons) < most:
            reasons[shape] = _explained(waiter, lineup, scratch)
        rows.append(_row(waiter, reasons.get(shape) or _unexplained(waiter, cluster), lineup))
    return rows


def _waiters(pods: list[Pod], lineup: Lineup) -> Iterator[_Waiter]:
    cluster = lineup.cluster
    gangs: dict[Job, list[Pod]] = {}
    for pod in pods:
        job = lineup.jobs.job_of(pod.uid)
        if job and job.gang:
            gangs.setdefault(job, []).append(pod)
        else:
            yield _Waiter([pod], job, cluster.now - cluster.age_of(pod))
    for job, members in gangs.items():
        yield _Waiter(members, job, cluster.now - max(map(cluster.age_of, members)))


def _shape(waiter: _Waiter, lineup: Lineup) -> bytes:
    """What waiters with one reason have in common."""
    pod, job = waiter.pods[0], waiter.job
    if job and (job.gang or job.key in lineup.starts or job.key in lineup.evictions):
        return job.key.encode()
    spec, place = pod.spec, lineup.places.get(job.key) if job else None
    said = lineup.cluster.said.get(pod.uid) or ""
    return msgspec.json.encode(
        [
            [pod.namespace, lineup.cache.queue_of(pod), place and place.why.value],
            [demand_or_none(pod), host_of(pod), "".join(filter(str.isalpha, said))],
            [spec.node_name, spec.node_selector, spec.affinity, spec.tolerations],
            [spec.priority, spec.scheduler_name, pod.gates, pod.status.nominated_node_name],
        ]
    )


def _explained(waiter: _Waiter, lineup: Lineup, scratch: Callable[[], Cache]) -> _Why:
    pod, cluster = waiter.pods[0], lineup.cluster
    report = report_job(waiter.job, lineup) if waiter.job else None
    if report and waiter.gang:
        return _Why(report.reason, next((each.fix for each in report.obstacles), None))
    said = cluster.said.get(pod.uid)
    about = with_job(explain_on(scratch, pod, said, lineup), pod, report, lineup)
    if about.obstacles:
        return _Why(about.reason, about.obstacles[0].fix)
    reason = about.reason if cluster.sees_all else said or about.reason
    if about.causes and about.outcome == "waits":
        nearest = about.causes[0]
        reason += f"; on {nearest.nodes[0]}, {nearest.reason}"
    fixes = (f"It would fit now with {each.change}." for each in about.alternatives)
    return _Why(reason, next(fixes, None))


def _unexplained(waiter: _Waiter, cluster: ClusterState) -> _Why:
    pod, gang = waiter.pods[0], waiter.gang
    reason = (gang and gang.problem) or cluster.said.get(pod.uid) or "it has no cards yet"
    return _Why(reason, f"`gpuallot explain {pod.full_name}` says more.")


def _row(waiter: _Waiter, why: _Why, lineup: Lineup) -> WaitRow:
    pod, gang = waiter.pods[0], waiter.gang
    place = lineup.places.get(waiter.job.key) if waiter.job else None
    demands = filter(None, map(demand_or_none, waiter.pods))
    requests = Counter(" + ".join(map(str, each.containers.values())) for each in demands)
    return WaitRow(
        namespace=pod.namespace,
        name=gang.name if gang else pod.name,
        kind="gang" if gang else "pod",
        pods=len(waiter.pods),
        request="; ".join(f"{n} x {text}" if gang else text for text, n in requests.items()),
        queue=lineup.cache.queue_of(pod),
        waited_seconds=max(0, int(lineup.cluster.now - waiter.since)),
        reason=why.reason,
        fix=why.fix,
        place=place.number if place else None,
    )
