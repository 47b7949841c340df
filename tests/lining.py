"""The line on a real cache and planner, where pods are bound and evicted at once."""

from datetime import UTC, datetime
from itertools import count

import msgspec
from msgspec.structs import replace

from builders import GPU, GRANT, pod
from gpuallot.model import names
from gpuallot.model.pod import Pod, PodCondition, PodStatus
from gpuallot.scheduling.line.cluster import ViewCluster
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.line.types import Start
from planning import Cluster
from queueing import typed_queue as queue

__all__ = ["World", "queue"]


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class World(Cluster):
    """Each job's namespace is named for its team. A victim is submitted again, as old as it was."""

    def __init__(self, *sizes, queues=(), hold=1000):
        super().__init__()
        for number, size in enumerate(sizes):
            self.node(f"node{number}", size)
        self.cache.set_queues(queues)
        self.line = Line(hold_after_seconds=hold)
        self.now = 1
        self.history = {}
        self.pods = {}
        self.starts = []
        self._serial = count()

    def submit(self, name, limits=1, team="default", *, pods=1, minimum=None, **spec):
        """`limits` may be a number of whole cards. A job of several pods is a gang."""
        limits = {GPU: limits} if isinstance(limits, int) else limits
        spec = {"restartPolicy": "Never", "schedulerName": names.SCHEDULER} | spec
        extra = spec.pop("metadata", {})
        for rank in range(pods):
            uid = name if pods == 1 else f"{name}-{rank}"
            manifest = pod(uid, limits, namespace=team, **spec)
            manifest["metadata"] |= {"uid": uid, "creationTimestamp": stamp(self.now), **extra}
            if pods > 1:
                manifest["metadata"]["labels"] = {names.GANG: name}
                manifest["metadata"]["annotations"] = {names.GANG_SIZE: str(minimum or pods)}
            self._create(msgspec.convert(manifest, Pod))
        self.now += 1
        return self

    def start(self, name, *arguments, **keywords):
        """Submit a job that has room."""
        assert self.submit(name, *arguments, **keywords).settle() == [name]

    def end(self, *jobs):
        for uid, each in list(self.pods.items()):
            if name_of(each) in jobs:
                self._tell(uid, None)
        return self

    def cluster(self, view=None):
        return ViewCluster(
            view or self.cache,
            cache=self.cache,
            jobs=self.jobs,
            planner=self.planner,
            preemption=self.preemption,
            history=self.history,
            preempt=True,
        )

    def feed(self):
        for key in self.jobs.take_changed():
            job = self.jobs.get(key)
            if job and job.waiting and not job.problem:
                self.line.put(self.cluster().waiting(job))
            else:
                self.line.drop(key)

    def settle(self, after=0):
        """Run passes until one starts nothing. Returns the names of the jobs that started."""
        self.now += after
        self.starts = []
        for _ in range(50):
            self.feed()
            before = len(self.starts)
            for step in self.line.run(self.cluster(), now=self.now):
                if isinstance(step, Start):
                    self.carry_out(step)
            if len(self.starts) == before:
                return [name_of(each.room.plan.members[0].info.pod) for each in self.starts]
        raise AssertionError("the line goes round in circles")

    def carry_out(self, start):
        self.starts.append(start)
        for victim in start.room.plan.victims:
            for info in victim.pods:
                self._tell(info.pod.uid, None)
                notes = {k: v for k, v in info.pod.metadata.annotations.items() if k != GRANT}
                metadata = replace(info.pod.metadata, annotations=notes)
                self._create(Pod(replace(info.pod.spec, node_name=""), metadata=metadata))
        for info, offer in start.room.plan.members:
            grant = {GRANT: msgspec.json.encode(offer.placement.grant).decode()} if offer else {}
            metadata = replace(info.pod.metadata, annotations=info.pod.metadata.annotations | grant)
            bound = PodCondition("PodScheduled", last_transition_time=stamp(self.now))
            spec = replace(info.pod.spec, node_name=info.node)
            self._tell(info.pod.uid, Pod(spec, PodStatus("Running", (bound,)), metadata=metadata))

    @property
    def evicted(self):
        """The pods that the last `settle` evicted."""
        victims = (victim for start in self.starts for victim in start.room.plan.victims)
        return sorted(info.pod.name for victim in victims for info in victim.pods)

    def nodes_of(self, name):
        return {each.spec.node_name for each in self.pods.values() if name_of(each) == name}

    def _create(self, new):
        self._tell(new.uid, new)
        self.jobs.enlist(new)

    def _tell(self, uid, new):
        old = self.pods.pop(uid, None)
        if new:
            self.pods[uid] = new
        self.cache.on_pod(old, new)
        self.jobs.on_pod(old, new)


def name_of(member):
    return member.metadata.labels.get(names.GANG, member.name)
