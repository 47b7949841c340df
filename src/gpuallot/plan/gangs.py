"""The gangs among an imagined cluster's pods, as the webhook and control would find them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace as changed
from itertools import count
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.dialects.claims import with_claims
from gpuallot.dialects.gangs import member_of
from gpuallot.dialects.gangs.admission import SCHEDULERS, admitted, gang_warnings, is_plain
from gpuallot.model import names
from gpuallot.model.claims import ClaimSpec, DeviceClaim, DeviceRequest, ExactRequest, ResourceClaim
from gpuallot.model.config import Config
from gpuallot.model.demand import PodDemand
from gpuallot.model.gang import GangKey
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod
from gpuallot.plan.claims import Needs
from gpuallot.plan.cluster import Cluster
from gpuallot.plan.operators import marked
from gpuallot.plan.requests import Wanted
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs, key_of_gang
from gpuallot.scheduling.planning.channels import CHANNEL_CLASS
from gpuallot.scheduling.planning.plan import JobPlan, NoRoom, Placed
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.preemption import Preemption

# What the template of a ComputeDomain asks for.
_CHANNEL: Final = DeviceClaim((DeviceRequest("channel", ExactRequest("", CHANNEL_CLASS)),))


class Gangs:
    """Finds each new pod's gang, and plans a gang with control's own planner."""

    def __init__(self, cluster: Cluster, config: Config, cache: Cache) -> None:
        self._cluster = cluster
        self._config = config
        # A gang of another scheduler's would start whole there too.
        taken_over = (*config.peers.scheduler_names, *SCHEDULERS)
        self._peers = replace(config.peers, scheduler_names=taken_over)
        self._cache = cache
        self._planner = Planner(cache, Preemption(cache, Jobs(cache)))
        # The members that are on a node already, or have succeeded.
        self._earlier: defaultdict[GangKey, list[Pod]] = defaultdict(list)
        self._uids = (f"member-{number}" for number in count())
        channels = self._planner.channels
        for name, wanted in (cluster.requests.claims | cluster.requests.templates).items():
            namespace, _, own = name.partition("/")
            channels.note(
                namespace, own, _CHANNEL if name in cluster.requests.channels else _devices(wanted)
            )

    def note(self, pod: Pod) -> None:
        """Note a pod that is not to be placed."""
        member = member_of(pod)
        if member and (
            pod.status.phase == "Succeeded" or (pod.spec.node_name and not pod.finished)
        ):
            self._earlier[member.key].append(pod)

    def admit(self, pod: Pod, marks: Metadata | None) -> tuple[Pod, GangKey | None]:
        """The pod with what it inherits, and its gang if that is ours. Raises BadDemandError."""
        made, peers = marked(pod, marks) if marks else pod, self._config.peers
        for text in gang_warnings(made, peers):
            self._cluster.remarks.add(text, pod.full_name)
        if is_plain(made):
            return pod, None
        given = admitted(made, groups=self._cluster.groups, peers=self._peers)
        member = member_of(given) if given.has_gate(names.JOB_GATE) else None
        # Replicas share one spec, by which much else is remembered.
        return replace(pod, metadata=given.metadata), member.key if member else None

    def settle(
        self,
        key: GangKey,
        members: Iterable[PodInfo],
        *,
        refused: Mapping[str, frozenset[str]],
        take: Callable[[Placed], bool],
    ) -> str:
        """Plan the gang and `take` each member. Returns why that gave no minimum, if it didn't.

        `members` come from `as_member`. One that can't be taken is planned again on another node.
        """
        shut = {uid: nodes for uid, nodes in refused.items() if nodes}
        job = whole = changed(self._job(key, members), refused=dict(shut))
        if whole.problem:
            return whole.problem
        taken: dict[str, PodInfo] = {}
        domain = ""
        while isinstance(found := self._planner.plan_job(self._cache, job), JobPlan):
            domain = domain or found.domain
            # Claims choose their own cards, which the plan may have given to another member.
            for member in sorted(
                found.members, key=lambda m: bool(m.info.pod.spec.resource_claims)
            ):
                pod = member.info.pod
                if take(member):
                    taken[pod.uid] = member.info
                    continue
                for uid in (info.pod.uid for info in job.waiting if info.pod.spec == pod.spec):
                    shut[uid] = shut.get(uid, frozenset()) | {member.info.node}
            if shut == job.refused:
                break
            job = changed(
                whole,
                waiting=tuple(info for info in whole.waiting if info.pod.uid not in taken),
                bound=(*whole.bound, *taken.values()),
                needed=max(1, whole.needed - len(taken)),
                refused=dict(shut),
            )
        if len(taken) < whole.needed:
            assert isinstance(found, NoRoom)
            return self._why_not(whole, found, taken=len(taken))
        if domain:
            self._cluster.remarks.add(f"it is placed {domain}", whole.title)
        return ""

    def _job(self, key: GangKey, members: Iterable[PodInfo]) -> Job:
        jobs, asked = Jobs(self._cache, self._cluster.groups), {i.pod.uid: i for i in members}
        for pod in (*map(self.as_member, self._earlier[key]), *(i.pod for i in asked.values())):
            jobs.on_pod(None, pod)
        job = jobs.get(key_of_gang(key))
        assert job
        return changed(job, waiting=tuple(asked[info.pod.uid] for info in job.waiting))

    def as_member(self, pod: Pod) -> Pod:
        """The pod with our scheduler, and with a UID, which a manifest lacks."""
        metadata = replace(pod.metadata, uid=next(self._uids), deletion_timestamp=None)
        return replace(
            pod, metadata=metadata, spec=replace(pod.spec, scheduler_name=names.SCHEDULER)
        )

    def _why_not(self, job: Job, lack: NoRoom, *, taken: int) -> str:
        """A clause, which also says whether waiting could help."""
        now = f"{taken} of its members fit, and for the rest {lack}" if taken else str(lack)
        never = self._planner.never_fits(job)
        if never is None:
            return now
        if (never.cause, never.room) == (lack.cause, lack.room):
            return f"{now}; it would not fit an empty cluster either"
        return f"{now}; even in an empty cluster {never}"


def with_its_claims(
    pod: Pod, demand: PodDemand | None, needs: Needs, config: Config
) -> PodDemand | None:
    """All that the pod asks of cards, as far as its claims tell without their selectors."""
    claims = (
        ResourceClaim(ClaimSpec(_devices(wanted)), metadata=Metadata(name))
        for name, wanted in needs.open.items()
    )
    together = with_claims(demand or PodDemand({}, pod.stages(), config.policy), claims)
    return together if together.containers else None


def _devices(wanted: Wanted) -> DeviceClaim:
    return msgspec.convert(wanted.as_stored()["spec"]["devices"], DeviceClaim)
