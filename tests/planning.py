"""Small clusters with gangs on them, for the planner's tests."""

from itertools import count

import msgspec
from msgspec.structs import replace

from builders import GPU, GRANT, gpu_node, pod
from gpuallot.model import names
from gpuallot.model.budget import Budget
from gpuallot.model.cards import GPUNode
from gpuallot.model.demand import Policy
from gpuallot.model.gang import Gang, GangKey
from gpuallot.model.node import Node
from gpuallot.model.pod import Pod
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.planning.plan import JobPlan
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.preemption import Preemption

MIB = 10000


def cards(count):
    return {GPU: count}


def member(name, limits, *, labels=None, annotations=None, **spec):
    manifest = pod(name, limits, annotations=annotations, schedulerName=names.SCHEDULER, **spec)
    manifest["metadata"] |= {"uid": name, "labels": labels or {}}
    return msgspec.convert(manifest, Pod)


class Cluster:
    """A cache with its planner."""

    def __init__(self):
        self.cache = Cache(Policy.FIT)
        self.jobs = Jobs(self.cache)
        self.preemption = Preemption(self.cache, self.jobs)
        self.planner = Planner(self.cache, self.preemption)
        self._numbers = count()

    def node(self, name, sizes=8, labels=None, *, taints=(), spec=None, **allocatable):
        """`sizes` is a number of cards, or a list of them as `gpu_node` takes it."""
        body = {"metadata": {"name": name, "labels": labels or {}}, "spec": {"taints": taints}}
        self.cache.on_node(
            None, msgspec.convert(body | {"status": {"allocatable": allocatable}}, Node)
        )
        if sizes or spec:
            listed = [MIB] * sizes if isinstance(sizes, int) else sizes
            node = gpu_node(*listed, name=name, **(spec or {}))
            self.cache.on_gpu_node(None, msgspec.convert(node, GPUNode))
            self.cache.on_agent(name, alive=True)
        return self

    def run(self, node, limits, name=None, *, gang=None, size=1, labels=None, **spec):
        """Bind a pod to the node's best cards. None if it has no room."""
        labels = (labels or {}) | ({names.GANG: gang} if gang else {})
        notes = {names.GANG_SIZE: str(size)} if gang else {}
        new = member(
            name or f"r{next(self._numbers)}", limits, labels=labels, annotations=notes, **spec
        )
        if demand := self.cache.read(new).demand:
            offer = self.cache.fit(new, demand, node)
            if offer is None:
                return None
            notes |= {GRANT: msgspec.json.encode(offer.placement.grant).decode()}
        metadata = replace(new.metadata, annotations=notes)
        bound = replace(new, spec=replace(new.spec, node_name=node), metadata=metadata)
        self.cache.on_pod(None, bound)
        self.jobs.on_pod(None, bound)
        return bound

    def budget(self, app, allowed):
        body = {"spec": {"selector": {"matchLabels": {"app": app}}}}
        body |= {"status": {"disruptionsAllowed": allowed}, "metadata": {"name": app, "uid": app}}
        self.preemption.on_budget(None, msgspec.convert(body, Budget))

    def gang(self, *members, minimum=None, bound=(), priority=10, **gang):
        """Each member is a pod, or its limits."""
        pods = [m if isinstance(m, Pod) else member(f"m{n}", m) for n, m in enumerate(members)]
        minimum = minimum or len(pods) + len(bound)
        return Job(
            key="job",
            namespace="default",
            name="job",
            gang=Gang(GangKey("default", "job"), minimum, **gang),
            waiting=tuple(map(self.cache.read, pods)),
            bound=tuple(map(self.cache.read, bound)),
            needed=max(1, minimum - len(bound)),
            priority=priority,
        )

    def plan(self, job, **where):
        return self.planner.plan_job(self.cache, job, **where)

    def nodes(self, job, **where):
        """Each placed member's node, by rank."""
        plan = self.plan(job, **where)
        assert isinstance(plan, JobPlan), str(plan)
        return [each.info.node for each in plan.members]

    def preempt(self, job, **rules):
        candidates = self.planner.outranked(self.cache, job)
        return self.planner.choose_victims(self.cache, job, candidates, **rules)

    def victims(self, job, **rules):
        plan = self.preempt(job, **rules)
        return plan and sorted(info.pod.name for victim in plan.victims for info in victim.pods)
