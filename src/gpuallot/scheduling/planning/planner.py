"""Plan whole jobs: where they go, whom they evict, and which nodes to keep for them.

No question changes the view that it is asked of. No I/O and no clock.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Final
from weakref import WeakKeyDictionary

import numpy as np

from gpuallot.model.cards import GPUNode, GPUNodeSpec
from gpuallot.model.objects import Metadata
from gpuallot.model.pod import Pod
from gpuallot.placement.fleet import Flags
from gpuallot.placement.refusal import Cause
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.planning.channels import Channels
from gpuallot.scheduling.planning.losses import Losses, Permits, any_victims
from gpuallot.scheduling.planning.plan import Candidate, JobPlan, NoRoom
from gpuallot.scheduling.planning.request import Request
from gpuallot.scheduling.planning.room import Room, over_quota, refuse_quota
from gpuallot.scheduling.planning.search import Search
from gpuallot.scheduling.planning.sites import Sites
from gpuallot.scheduling.planning.trial import Setting
from gpuallot.scheduling.planning.victims import find_victims
from gpuallot.scheduling.preemption import Preemption
from gpuallot.scheduling.snapshot import View

_REMEMBERED: Final = 8192


class Planner:
    """Answers for the cache or any snapshot of it. Keep it: it remembers jobs and nodes."""

    def __init__(self, cache: Cache, preemption: Preemption) -> None:
        self.channels = Channels()
        self._cache = cache
        self._preemption = preemption
        # An entry goes with its job, which is a new object after each change.
        self._requests: WeakKeyDictionary[Job, Request] = WeakKeyDictionary()
        self._channels_at = 0
        self._sites = Sites({}, ())
        self._sites_at = -1, -1
        # The same nodes with no pod that can end, and what is known not to fit there.
        self._idle = Cache(cache.policy)
        self._idle_at = -1, -1
        self._idle_specs: dict[str, GPUNodeSpec] = {}
        self._never: dict[Hashable, NoRoom | None] = {}

    def plan_job(
        self,
        view: View,
        job: Job,
        *,
        avoid: Collection[str] = (),
        among: Collection[str] | None = None,
    ) -> JobPlan | NoRoom:
        """Give each waiting member a node and cards, or say what lacks for the job's minimum."""
        setting = self.setting()
        if not setting.sites.names:
            return _no_nodes(job)
        if not job.waiting:
            return JobPlan(())
        open_to_it = self._open(avoid, among)
        return Search(_seen_by(view, job), setting, self._request(job), open_to_it).run()

    def shape(self, job: Job) -> Hashable:
        """Equal for jobs that fit in the same places, their queues aside."""
        return self._request(job).key

    def never_fits(self, job: Job) -> NoRoom | None:
        """What the job would lack even in an empty cluster, with all of its quota free."""
        if not job.waiting:
            return None
        request, idle = self._request(job), self._idle_cluster()
        refusal = refuse_quota(self._cache, request, request.minimum, idle=True)
        ways = request.minimums(request.everyone)
        if refusal and all(refuse_quota(self._cache, request, way, idle=True) for way in ways):
            return over_quota(request, refusal)
        if request.key not in self._never:
            if len(self._never) >= _REMEMBERED:
                self._never.clear()
            self._never[request.key] = self._lack_when_idle(idle, job)
        return self._never[request.key]

    def outranked(self, view: View, job: Job) -> list[Candidate]:
        """The running jobs that this one may preempt, each at the cost of its number of pods."""
        if any(info.pod.spec.preemption_policy == "Never" for info in job.waiting):
            return []
        if min(self._cache.priorities, default=job.priority) >= job.priority:
            return []
        tenants = (info for node in self._cache.nodes() for info in view.tenants_on(node))
        lower = (info for info in tenants if info.pod.spec.priority < job.priority)
        return self._preemption.outranked(job, lower)

    def choose_victims(
        self,
        view: View,
        job: Job,
        candidates: Iterable[Candidate],
        *,
        avoid: Collection[str] = (),
        permits: Permits = any_victims,
    ) -> JobPlan | None:
        """A complete plan, with the least victims among the candidates that it takes.

        Pods that are on their way out count as gone, so the plan may have no victim at all.
        """
        setting, request, cache = self.setting(), self._request(job), self._cache
        if not job.waiting or self.never_fits(job):
            return None
        uids = [uid for node in cache.nodes() for uid in sorted(self._preemption.leaving(node))]
        leaving = list(filter(None, map(view.holder, uids)))
        view = _seen_by(view, job)
        over = refuse_quota(view, request, request.minimum)
        view = _without(view, [info.pod.uid for info in leaving])
        plan = find_victims(
            view,
            setting,
            request,
            self._open(avoid, None),
            candidates=[each for each in candidates if each.job.key != job.key],
            losses_of=partial(Losses, view, cache, self._preemption, permits=permits),
        )
        if plan is None:
            return None
        nodes = plan.nodes
        return plan._replace(leaving=tuple(info for info in leaving if over or info.node in nodes))

    def nodes_to_keep(
        self, view: View, job: Job, *, stays: Callable[[Pod], bool], avoid: Collection[str] = ()
    ) -> tuple[str, ...]:
        """The nodes nearest to free that would hold the job's minimum once they were empty.

        `stays` tells the pods that won't end, whose nodes are never kept.
        """
        if not job.waiting or self.never_fits(job):
            return ()
        setting, request, idle = self.setting(), self._request(job), self._idle_cluster()
        names = setting.sites.names
        own, bound = ({info.pod.uid for info in each} for each in (job.waiting, job.bound))
        open_to_it = self._open(avoid, None)
        busy = Room(_seen_by(view, job), setting.sites, request, open_to_it).busy()

        def will_empty(node: int) -> bool:
            tenants = view.tenants_on(names[node])
            pods = (info.pod for info in tenants)
            if any(pod.uid in bound or (pod.uid not in own and stays(pod)) for pod in pods):
                return False
            if view.spec(names[node]) is None:
                return True
            # Nothing keeps pods without GPUs off a kept node, so their CPU and RAM stay taken.
            room = sum((info.host for info in tenants), view.room(names[node]))
            left = (room - shape.host for shape in request.shapes if shape.demand)
            return any(min(each.cpu_milli, each.ram_mib) >= 0 for each in left)

        order = busy.argsort(kind="stable")
        order = order[(open_to_it & np.isfinite(busy)).take(order)]
        nearest_first = list(filter(will_empty, order.tolist()))

        def search(count: int) -> Search:
            among = np.zeros(len(names), bool)
            among[nearest_first[:count]] = True
            return Search(idle, setting._replace(cache=idle), request, among)

        counts = range(len(nearest_first) + 1)
        count = bisect_left(counts, True, key=lambda n: search(n).likely_minimum() is not None)
        step = 1
        while count <= len(nearest_first):
            plan = search(count).run(with_extras=False)
            if isinstance(plan, JobPlan):
                return tuple(sorted({each.info.node for each in plan.members if each.offer}))
            count = (
                count + 1 if count == len(nearest_first) else min(count + step, len(nearest_first))
            )
            step *= 2
        return ()

    def _request(self, job: Job) -> Request:
        if self._channels_at != self.channels.version:
            self._channels_at = self.channels.version
            self._requests.clear()
        known = self._requests.get(job)
        if known is None:
            # Of a copy, or the entry would keep its own key alive.
            known = self._requests[job] = Request(replace(job), self.channels)
        return known

    def setting(self) -> Setting:
        """What a `Search` needs beside a view."""
        cache = self._cache
        now = cache.hosting.version, cache.specs_version
        if now != self._sites_at:
            if now[0] != self._sites_at[0] or set(cache.nodes()) != self._sites.with_cards:
                self._sites = Sites(cache.hosting.nodes, cache.nodes())
            self._sites_at = now
        return Setting(cache, self._sites, self.channels)

    def _open(self, avoid: Collection[str], among: Collection[str] | None) -> Flags:
        open_to_it = ~self._sites.flags(avoid)
        return open_to_it if among is None else open_to_it & self._sites.flags(among)

    def _lack_when_idle(self, idle: Cache, job: Job) -> NoRoom | None:
        setting = self.setting()._replace(cache=idle)
        if not setting.sites.names:
            return _no_nodes(job)
        view = idle.snapshot()
        for info in job.bound:
            view.add(info)
        # The stock filters may have refused those nodes only for what runs there now.
        request = Request(replace(job, refused={}), self.channels) if job.refused else None
        search = Search(view, setting, request or self._request(job), self._open((), None))
        found = search.run(with_extras=False)
        return found if isinstance(found, NoRoom) else None

    def _idle_cluster(self) -> Cache:
        cache, idle = self._cache, self._idle
        now = cache.hosting.idle_version, cache.specs_version
        if now == self._idle_at:
            return idle
        self._idle_at = now
        self._never.clear()
        specs = {name: spec for name in cache.nodes() if (spec := cache.spec(name))}
        for name in sorted(specs.keys() | self._idle_specs.keys()):
            old, new = self._idle_specs.get(name), specs.get(name)
            if old is not new:
                idle.on_gpu_node(_gpu_node(name, old), _gpu_node(name, new))
                idle.on_agent(name, alive=new is not None)
        self._idle_specs = specs
        for name in self.setting().sites.names:
            room = cache.hosting.room_when_idle(name)
            if room != idle.room(name):
                idle.set_room(name, room)
        return idle


def _no_nodes(job: Job) -> NoRoom:
    return NoRoom(Cause.NO_CARDS, job.needed, 0, "there are no nodes")


def _gpu_node(name: str, spec: GPUNodeSpec | None) -> GPUNode | None:
    return GPUNode(spec, metadata=Metadata(name)) if spec else None


def _seen_by(view: View, job: Job) -> View:
    """The room that is held for the job's own waiting members is no obstacle to it."""
    return _without(view, [info.pod.uid for info in job.waiting if view.holder(info.pod.uid)])


def _without(view: View, uids: Collection[str]) -> View:
    if not uids:
        return view
    snapshot = view.snapshot()
    for uid in uids:
        snapshot.remove(uid)
    return snapshot
