"""Index pods as jobs: each gang, and each single pod in the line. No I/O and no clock."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from gpuallot.dialects.gangs import member_of, resolve, spelling
from gpuallot.dialects.gangs.members import as_member
from gpuallot.model import names
from gpuallot.model.demand import PodDemand
from gpuallot.model.gang import BadGang, Gang, GangKey, Groups, Member
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job, created, plans_of, roles_of

_REMEMBERED_AGES: Final = 4096


@dataclass(slots=True)
class _Members:
    """The pods of one gang that have not finished, by UID."""

    key: GangKey
    since: float
    pods: dict[str, tuple[PodInfo, Member]] = field(default_factory=dict)


class Jobs:
    """Indexes the pods of our scheduler into jobs, and builds a job when it is asked for."""

    def __init__(self, cache: Cache, groups: Groups | None = None) -> None:
        """`groups` may go on changing, if `on_group` is told."""
        self._cache = cache
        self._groups: Groups = {} if groups is None else groups
        self.version = 0
        # All by a job's key.
        self._gangs: dict[str, _Members] = {}
        self._singles: dict[str, tuple[PodInfo, float]] = {}
        self._succeeded: dict[str, dict[str, Pod]] = {}
        # Running members that we don't manage: another scheduler's, or from an earlier release.
        self._outsiders: dict[str, dict[str, Pod]] = {}
        self._refused: dict[str, dict[str, frozenset[str]]] = {}
        self._built: dict[str, Job | None] = {}
        self._changed: dict[str, None] = {}
        # The key of each member's gang, by its UID; and of the gangs that each object describes.
        self._keys: dict[str, str] = {}
        self._described: defaultdict[GangKey, set[str]] = defaultdict(set)
        # By UID: what a pod's limits and its own claims ask together.
        self._together: dict[str, PodDemand] = {}
        # Since when evicted jobs had waited, by a gang's key or a single pod's controller.
        self._ages: dict[str, float] = {}

    # News.

    def on_pod(self, old: Pod | None, new: Pod | None) -> bool:
        """Call this after the cache has heard of the pod. Returns whether a job has changed."""
        pod = new or old
        before = self.version
        live = new if new and not (new.finished or new.metadata.deletion_timestamp) else None
        self._note_outsider(old, is_there=False)
        self._note_outsider(live, is_there=True)
        if pod is None or pod.spec.scheduler_name != names.SCHEDULER:
            return self.version != before
        member = member_of(live) if live else None
        key = self._keys.get(pod.uid)
        if key and not (member and key == key_of_gang(member.key)):
            self._leave(key, pod.uid)
        if live and member:
            self._join(live, member)
        if pod.uid in self._singles:
            if live and not (member or live.spec.node_name):
                self.enlist(live)
            else:
                self.dismiss(pod.uid)
        if self._together and not (live and not live.spec.node_name):
            self._together.pop(pod.uid, None)
        if new and new.status.phase == "Succeeded":
            self.on_succeeded(None, new)
        return self.version != before

    def on_succeeded(self, old: Pod | None, new: Pod | None) -> None:
        """Count a pod that has succeeded, until it is deleted. An evicted one may exit with 0."""
        for pod in filter(None, (old, new)):
            member = member_of(pod)
            if member is None:
                continue
            key = key_of_gang(member.key)
            done = self._succeeded.setdefault(key, {})
            done[pod.uid] = pod
            if pod is not new or pod.metadata.deletion_timestamp:
                del done[pod.uid]
            if not done:
                del self._succeeded[key]
            self.touch(key)

    def on_group(self, group: GangKey) -> None:
        """Note that the object of that name has come, changed or gone."""
        for key in self._described.get(group, ()):
            self.touch(key)

    def on_claims(self, pod: Pod, together: PodDemand) -> None:
        """Plan a waiting pod by this demand, which includes its own claims."""
        key = self.key_of(pod.uid)
        if key:
            self._together[pod.uid] = together
            self.touch(key)

    def enlist(self, pod: Pod) -> None:
        """Make a job of a single pod, until it is bound or gone."""
        if pod.uid in self._keys:
            return
        if pod.uid in self._singles:
            _, since = self._singles[pod.uid]
        else:
            since = self._ages.pop(_controller(pod), created(pod))
        self._singles[pod.uid] = self._cache.read(pod), since
        self.touch(pod.uid)

    def dismiss(self, uid: str) -> None:
        """Undo `enlist`."""
        if self._singles.pop(uid, None):
            self._refused.pop(uid, None)
            self.touch(uid)

    def refuse(self, uid: str, nodes: Iterable[str]) -> None:
        """Keep a waiting pod off these nodes too, until `forgive`."""
        key = self.key_of(uid)
        if key:
            refused = self._refused.setdefault(key, {})
            refused[uid] = refused.get(uid, frozenset()).union(nodes)
            self.touch(key)

    def forgive(self, key: str) -> None:
        """Forget which nodes the stock filters refused the job's members."""
        if self._refused.pop(key, None):
            self.touch(key)

    def refused_on(self, node: str) -> list[str]:
        """The keys of the jobs of which some member is kept off the node."""
        refused = self._refused.items()
        return [key for key, each in refused if any(node in nodes for nodes in each.values())]

    def note_evicted(self, job: Job) -> None:
        """The pods that are made in its place keep its age."""
        heir = job.key if job.gang else _controller(job.pod)
        if heir:
            self._ages[heir] = min(job.since, self._ages.get(heir, job.since))
        if len(self._ages) > _REMEMBERED_AGES:
            del self._ages[next(iter(self._ages))]

    # Questions.

    def key_of(self, uid: str) -> str | None:
        """Of the pod's gang, or of the single pod if it is enlisted."""
        return uid if uid in self._singles else self._keys.get(uid)

    def is_member(self, uid: str) -> bool:
        """Whether the pod is in a gang."""
        return uid in self._keys

    def get(self, key: str) -> Job | None:
        if key in self._built:
            return self._built[key]
        if key in self._singles:
            info, since = self._singles[key]
            refused = self._refused.get(key, {}).get(key, frozenset())
            self._built[key] = Job.of_one(self._as_planned(info), since=since, refused=refused)
        elif key in self._gangs:
            self._built[key] = self._build(key, self._gangs[key])
        return self._built.get(key)

    def job_of(self, uid: str) -> Job | None:
        key = self.key_of(uid)
        return self.get(key) if key else None

    def gangs(self) -> list[Job]:
        return list(filter(None, map(self.get, self._gangs)))

    def waiting(self) -> list[Job]:
        """The jobs that have an unbound member, also those with a `problem`."""
        jobs = filter(None, map(self.get, [*self._gangs, *self._singles]))
        return [job for job in jobs if job.waiting or job.gated]

    def exists(self, key: str) -> bool:
        return key in self._gangs or key in self._singles

    @property
    def has_changed(self) -> bool:
        return bool(self._changed)

    def take_changed(self) -> list[str]:
        """The keys of the jobs that have come, changed or gone since the last call."""
        changed, self._changed = self._changed, {}
        return list(changed)

    def touch(self, key: str) -> None:
        """Have `take_changed` give this key."""
        self.version += 1
        self._built.pop(key, None)
        self._changed[key] = None

    def touch_all(self) -> None:
        """Have `take_changed` give every job."""
        self._changed.update(dict.fromkeys([*self._gangs, *self._singles]))

    def _note_outsider(self, pod: Pod | None, *, is_there: bool) -> None:
        counted = as_member(pod) if pod and pod.spec.node_name else None
        if counted is None or (counted is pod and counted.spec.scheduler_name == names.SCHEDULER):
            return
        member = member_of(counted)
        assert member
        key = key_of_gang(member.key)
        outsiders = self._outsiders.setdefault(key, {})
        outsiders[counted.uid] = counted
        if not is_there:
            del outsiders[counted.uid]
        if not outsiders:
            del self._outsiders[key]
        if key in self._gangs:
            self.touch(key)

    def _join(self, pod: Pod, member: Member) -> None:
        key, since = key_of_gang(member.key), created(pod)
        members = self._gangs.get(key)
        if members is None:
            members = self._gangs[key] = _Members(member.key, self._ages.pop(key, since))
        members.since = min(members.since, since)
        members.pods[pod.uid] = self._cache.read(pod), member
        self._keys[pod.uid] = key
        if member.group:
            self._described[member.group].add(key)
        self.touch(key)

    def _leave(self, key: str, uid: str) -> None:
        members = self._gangs[key]
        _, member = members.pods.pop(uid)
        del self._keys[uid]
        self._refused.get(key, {}).pop(uid, None)
        group = member.group
        if group and all(other.group != group for _, other in members.pods.values()):
            self._described[group].discard(key)
            if not self._described[group]:
                del self._described[group]
        self.touch(key)
        if not members.pods:
            del self._gangs[key]
            self._refused.pop(key, None)

    def _as_planned(self, info: PodInfo) -> PodInfo:
        together = self._together.get(info.pod.uid)
        return replace(info, demand=together) if together else info

    def _build(self, key: str, members: _Members) -> Job:
        infos = [info for info, _ in sorted(members.pods.values(), key=_neighbourhood)]
        pods = [info.pod for info in infos]
        bound = tuple(info for info in infos if info.node)
        unbound = [self._as_planned(info) for info in infos if not info.node]
        waiting = tuple(info for info in unbound if not _other_gate(info.pod))
        gated = tuple(info for info in unbound if _other_gate(info.pod))
        done = _of_this_run(self._succeeded.get(key, {}).values(), infos)
        others = [*done, *self._outsiders.get(key, {}).values()]
        found = resolve(members.key, pods, self._groups)
        if isinstance(found, BadGang):
            gang, problem = Gang(members.key, minimum=len(pods)), found.cause
        else:
            gang = _without(found, others)
            problem = _missing(found, [*pods, *others], gated) if unbound else ""
        have = roles_of(info.pod for info in bound) if gang.roles else Counter()
        by_roles = sum(max(role.minimum - have[role.name], 0) for role in gang.roles)
        return Job(
            key=key,
            namespace=members.key.namespace,
            name=members.key.name,
            gang=gang,
            waiting=waiting,
            gated=gated,
            bound=bound,
            succeeded=len(done),
            needed=max(gang.minimum - len(bound), by_roles, 1),
            # A gang is as urgent as its least urgent member, or one could carry the others.
            priority=min(pod.spec.priority for pod in pods),
            since=members.since,
            problem=problem or (_held_back(gated) if gated and not waiting else ""),
            refused=dict(self._refused.get(key, {})),
        )


def key_of_gang(key: GangKey) -> str:
    """The `Job.key` of that gang."""
    return f"{key.namespace}/{key.name}/{key.dialect}"


def _neighbourhood(entry: tuple[PodInfo, Member]) -> tuple[str, bool, int, str]:
    info, member = entry
    return member.role, member.rank is None, member.rank or 0, info.pod.name


def _other_gate(pod: Pod) -> str:
    """Kueue adds node selectors until it lifts its gate, and a ticket may never be written."""
    gates = pod.spec.scheduling_gates
    return next((gate.name for gate in gates if gate.name not in names.GATES), "")


def _controller(pod: Pod) -> str:
    return pod.controller.uid if pod.controller else ""


def _run(pod: Pod) -> str:
    """What the members of one run share. A JobSet's have a controller for each of its Jobs."""
    labels = pod.metadata.labels
    if uid := labels.get(spelling.JOB_SET_UID):
        return f"{uid}/{labels.get(spelling.JOB_SET_ATTEMPT, '')}"
    return _controller(pod)


def _of_this_run(succeeded: Collection[Pod], members: Collection[PodInfo]) -> list[Pod]:
    """An earlier run with the same name may have left pods, beside which this would start short."""
    if not succeeded:
        return []
    runs = {_run(info.pod) for info in members} - {""}
    plans, live = plans_of(members), {info.pod.uid for info in members}
    return [
        pod
        for pod in succeeded
        if pod.uid not in live
        and (_run(pod) in runs or pod.metadata.annotations.get(names.PLANNED) in plans)
    ]


def _without(gang: Gang, others: Collection[Pod]) -> Gang:
    if not others:
        return gang
    done = roles_of(others)
    roles = tuple(replace(r, minimum=max(r.minimum - done[r.name], 0)) for r in gang.roles)
    minimum = max(gang.minimum - len(others), sum(role.minimum for role in roles), 1)
    return replace(gang, minimum=minimum, roles=roles)


def _missing(gang: Gang, pods: Collection[Pod], gated: Collection[PodInfo]) -> str:
    """Why these members, of which some are gated, are too few."""
    if len(pods) < gang.minimum:
        return f"{len(pods)} of {gang.minimum} members exist"
    roles = roles_of(pods) if gang.roles else Counter()
    for role in gang.roles:
        if roles[role.name] < role.minimum:
            return f"{roles[role.name]} of {role.minimum} members of role {quoted(role.name)} exist"
    if gang.roles:
        roles.subtract(roles_of(info.pod for info in gated))
    lacks_role = any(roles[role.name] < role.minimum for role in gang.roles)
    return _held_back(gated) if lacks_role or len(pods) - len(gated) < gang.minimum else ""


def _held_back(gated: Collection[PodInfo]) -> str:
    gate = quoted(min(_other_gate(info.pod) for info in gated))
    return f"the scheduling gate {gate} holds back {len(gated)} of its members"
