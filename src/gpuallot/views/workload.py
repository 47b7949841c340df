"""`explain` for a workload: why it lacks pods, and its pods summed up by what they share."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Final, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuallot.dialects import BadDemandError, demand_or_none, read_demand
from gpuallot.dialects.gangs import member_of
from gpuallot.dialects.ranges import bounds_of, within_bounds
from gpuallot.dialects.routing import takes_over
from gpuallot.dialects.terms import with_terms
from gpuallot.dialects.tolerations import as_admitted, runs_plugin
from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.model.text import counted, quoted
from gpuallot.placement.hosts import host_of
from gpuallot.scheduling.job import Job
from gpuallot.unstartable import refuse_unstartable
from gpuallot.views.explain import explain_alone, with_job
from gpuallot.views.explanation import Explanation, JobReport, Obstacle, Outcome
from gpuallot.views.job_report import report_job
from gpuallot.views.lineup import Lineup
from gpuallot.views.members import Family, Member, State, refusal_of
from gpuallot.views.pod_events import Words
from gpuallot.views.queue_row import QueueRow
from gpuallot.views.queues import queues_of
from gpuallot.views.state import ClusterState, is_idle

# Each costs a pass over the cluster.
MOST_EXPLAINED: Final = 8
_QUEUE: Final = "kueue.x-k8s.io/queue-name"
# The first that any of its pods has is the workload's own.
_TALLIES: Final[dict[Outcome, str]] = {
    "refused": "with a bad request",
    "waits": "waiting",
    "held": "not started",
    "fits": "about to be placed",
    "placed": "with cards",
    "no-gpu": "without GPUs",
    "finished": "finished",
}


class Alike(Struct, frozen=True):
    """Pods of a workload that have one explanation."""

    pods: list[str]
    nodes: list[str]
    # Of the first of them.
    explanation: Explanation
    # Those of them that do no work on their cards.
    idle: list[str] = []


class Summary(Struct, frozen=True):
    """What `explain` finds out about a workload. This is also the form of its JSON."""

    kind: str
    name: str
    namespace: str
    outcome: Outcome | Literal["suspended", "no-pods"]
    reason: str
    # Why it makes no pods, or no more.
    obstacles: list[Obstacle] = []
    groups: list[Alike] = []
    # Pods beyond the groups that are explained.
    others: list[str] = []
    # While it has no pods: what would become of one from each of its templates.
    templates: list[Explanation] = []
    gaps: list[str] = []
    # The gangs that its pods are in, those in trouble first.
    gangs: list[JobReport] = []
    # The queue of the first of those, after the queues above it.
    queues: list[QueueRow] = []


def alike_pods(family: Family) -> list[list[Member]]:
    """Group a workload's pods by what they ask for and how they stand.

    Those that have yet to start come first, and then the largest groups.
    """
    groups = defaultdict(list)
    for member in sorted((m for m, _ in family.walk() if m.kind == "Pod"), key=_by_number):
        groups[_likeness(member)].append(member)
    return [groups[key] for key in sorted(groups, key=lambda key: (key[0], -len(groups[key])))]


def _by_number(member: Member) -> tuple[int, str]:
    return len(member.name), member.name


def _likeness(member: Member) -> tuple[bool, bytes]:
    pod = member.read(Pod)
    spec, pending = pod.spec, pod.status.phase == "Pending"
    demand = demand_or_none(pod)
    shape: list[object] = [demand and demand.containers, pod.status.phase]
    if pending:
        # Messages differ in pods' names and in counts.
        said = (member.read(Words).last() or "").replace(pod.name, "")
        shape += [re.sub(r"\d+", "", said), pod.grant_text is None, bool(spec.node_name), demand]
        shape += [spec.node_selector, spec.tolerations, spec.scheduling_gates, host_of(pod)]
    return not pending, msgspec.json.encode(shape)


def summarise(
    family: Family, alike: list[list[Member]], said: Mapping[str, str | None], cluster: ClusterState
) -> Summary:
    """Explain a workload.

    `said` has, by name, the last word on the first pod of each group that is explained.
    """
    root, lineup = family.root, Lineup(cluster)
    report = cache(lambda job: report_job(job, lineup))
    groups = _explained(alike[:MOST_EXPLAINED], said, lineup, report)
    gangs = _gangs_of(alike, lineup)
    others = [member.name for members in alike[MOST_EXPLAINED:] for member in members]
    counts: Counter[Outcome] = Counter()
    for group in groups:
        counts[group.explanation.outcome] += len(group.pods)
    tally = ", ".join(f"{counts[key]} {words}" for key, words in _TALLIES.items() if counts[key])
    if others:
        tally += f", {len(others)} more"
    has = f"it has {counted(counts.total() + len(others), 'pod')}: {tally}"
    about = Summary(
        kind=root.kind,
        name=root.name,
        namespace=root.metadata.namespace,
        outcome=next((outcome for outcome in _TALLIES if counts[outcome]), "no-pods"),
        reason=has,
        groups=groups,
        others=others,
        gaps=cluster.gaps,
        gangs=list(map(report, gangs)),
        queues=queues_of(gangs[0].pod, cluster, lineup.cache) if gangs else [],
    )
    if refusals := list(dict.fromkeys(_refusals(family))):
        reason = f"{has}; more are refused" if groups else "its pods are refused"
        return replace(about, outcome="refused", reason=f"{reason} at creation", obstacles=refusals)
    state = State.of(root)
    if groups and (about.outcome != "finished" or state.end or not state.suspended):
        return about
    if state.end:
        reason = ": ".join(filter(None, (f"it has ended ({state.end.type})", state.end.message)))
        return replace(about, outcome="finished", reason=reason)
    why = _why_none(root, state)
    templates = [_tried(pod, lineup) for pod in root.templates()[:MOST_EXPLAINED]]
    outcome: Literal["suspended", "no-pods"] = "suspended" if state.suspended else "no-pods"
    return replace(about, outcome=outcome, reason=why.cause, obstacles=[why], templates=templates)


def _gangs_of(alike: list[list[Member]], lineup: Lineup) -> list[Job]:
    jobs = (lineup.jobs.job_of(member.metadata.uid) for members in alike for member in members)
    gangs = [job for job in dict.fromkeys(jobs) if job and job.gang]
    gangs.sort(key=lambda job: (not job.runs_in_part, not (job.waiting or job.gated), job.name))
    return gangs[:MOST_EXPLAINED]


def _explained(
    alike: list[list[Member]],
    said: Mapping[str, str | None],
    lineup: Lineup,
    report: Callable[[Job], JobReport],
) -> list[Alike]:
    """A scheduler's older and newer words make two groups of pods that are explained alike."""
    merged: dict[str, tuple[Explanation, list[Member]]] = {}
    for members in alike:
        pod = members[0].read(Pod)
        about, job = explain_alone(pod, said.get(pod.name), lineup), lineup.jobs.job_of(pod.uid)
        about = with_job(about, pod, report(job) if job else None, lineup)
        if job and job.gang:
            # The summary tells of each gang once.
            reason = about.reason if pod.spec.node_name else f"it is in the gang {job.name}"
            about = replace(about, reason=reason, job=None, queues=[])
        why = (about.reason, about.causes, about.node and about.said)
        key = repr((about.outcome, about.request, about.outcome != "placed" and why))
        merged.setdefault(key, (replace(about, gaps=[]), []))[1].extend(members)
    return [
        Alike(
            [member.name for member in members],
            sorted({member.read(Pod).spec.node_name for member in members} - {""}),
            about,
            [m.name for m in members if is_idle(lineup.cluster.idle_seconds(m.read(Pod)))],
        )
        for about, members in merged.values()
    ]


def _refusals(family: Family) -> Iterator[Obstacle]:
    for maker, made in family.walk():
        if maker.kind == "Pod":
            continue
        if refusal := refusal_of(maker, family.failures.get(maker.metadata.uid), made):
            yield refusal


def _why_none(root: Member, state: State) -> Obstacle:
    queue = root.metadata.labels.get(_QUEUE)
    if state.suspended and queue:
        fix = "`kubectl describe workloads` says why Kueue has not admitted it."
        return Obstacle(f"it is suspended, in Kueue's queue {quoted(queue)}", fix)
    if state.suspended:
        return Obstacle("it is suspended", "Set its field `suspend` to false.")
    if state.spec.replicas == 0 or state.spec.parallelism == 0:
        return Obstacle("it is scaled to 0", "Scale it up.")
    if state.spec.paused:
        return Obstacle("it is paused", f"Run `kubectl rollout resume {root.title}`.")
    if state.spec.schedule:
        return Obstacle("it has no pods until its next run", "Wait for its schedule.")
    if root.kind == "DaemonSet" and not state.status.desired_number_scheduled:
        return Obstacle("it selects no node", "Change its nodeSelector, affinity or tolerations.")
    return Obstacle("it has made no pods", f"See `kubectl describe {root.title}`.")


def _tried(pod: Pod, lineup: Lineup) -> Explanation:
    """As the webhook would leave it."""
    cluster = lineup.cluster
    config = cluster.config
    ours = takes_over(pod, config.peers)
    try:
        refuse_unstartable(pod, pod.namespace, config)
        bounds = bounds_of(pod.namespace, cluster.limit_ranges, cluster.gpu_nodes or ())
        pod = within_bounds(with_terms(pod, config.peers), bounds, ours=ours)
    except BadDemandError as error:
        return Explanation(pod.name, pod.namespace, "refused", f"it would be refused: {error}")
    if ours:
        pod = replace(pod, spec=replace(pod.spec, scheduler_name=names.SCHEDULER))
    plugin = runs_plugin(cluster.nodes or (), cluster.pods)
    has_cards = bool(demand_or_none(pod) or pod.spec.resource_claims)
    pod = as_admitted(pod, plugin=plugin, has_cards=has_cards)
    about = replace(explain_alone(pod, None, lineup), gaps=[])
    if member := member_of(pod):
        remark = (
            f"This is for one pod, and the gang {quoted(member.key.name)} starts only whole. "
            "`gpuallot plan --cluster` tries all of it."
        )
        return replace(about, remarks=[*about.remarks, remark])
    return about


def is_for_gpus(maker: Member, said: str) -> bool:
    """Whether a workload wants GPUs: by its templates, or else by the words of its refusal."""
    for pod in maker.templates():
        with suppress(BadDemandError):
            if read_demand(pod) is None:
                continue
        return True
    return names.GROUP in said or "nvidia.com/" in said
