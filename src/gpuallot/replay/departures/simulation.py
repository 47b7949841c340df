"""Run a trace through the scheduler's own cache, line and planners, on a clock of our own."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from heapq import heappop, heappush
from math import inf
from typing import Final, NamedTuple

from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.cards import GPUNode
from gpuallot.model.config import Config
from gpuallot.model.ledger import Ledger
from gpuallot.model.objects import Metadata, OwnerReference
from gpuallot.model.pod import Container, Pod, PodCondition, PodSpec, PodStatus, Resources
from gpuallot.model.quantity import Quantity
from gpuallot.placement.nodes import Offer
from gpuallot.replay.departures.trace import Asks, Trace
from gpuallot.replay.scenario import CARD
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.consolidation.for_jobs import (
    RETRY_SECONDS,
    SETTLE_SECONDS,
    RoomMade,
    is_worth_moves,
    kept_from,
    make_room,
)
from gpuallot.scheduling.consolidation.moves import Scope, finish, has_host_room
from gpuallot.scheduling.consolidation.rules import HOUR, Allowance, Rules
from gpuallot.scheduling.headroom import Headroom
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.job import Job
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.line.cluster import ViewCluster
from gpuallot.scheduling.line.order import Line
from gpuallot.scheduling.line.types import Start
from gpuallot.scheduling.planning.planner import Planner
from gpuallot.scheduling.planning.trial import settled
from gpuallot.scheduling.preemption import Preemption

# Kubernetes' default grace period, for all of which an evicted pod is taken to hold its cards.
GRACE_SECONDS: Final = 30


class Settings(NamedTuple):
    """What a run depends on, beside its trace."""

    config: Config = Config()
    # How much longer a pod runs for each move. None if it has to begin again.
    move_seconds: int | None = 300
    # Of each hundred pods, so many have opted in.
    opted_in_percent: int = 100


@dataclass(slots=True)
class Life:
    """What became of one pod."""

    waited: float = 0.0
    moves: int = 0
    # Card-seconds that its moves cost.
    lost: float = 0.0


class _Waiter(NamedTuple):
    number: int
    info: PodInfo
    job: Job
    is_large: bool


class _Runner(NamedTuple):
    number: int
    started: float
    ends: float


def replay(
    trace: Trace,
    settings: Settings,
    progress: Callable[[int, int], None] = lambda _done, _all: None,
) -> list[Life]:
    """The life of each of the trace's pods."""
    cluster = _Cluster(trace, settings)
    for number, pod in enumerate(trace.pods):
        while cluster.next_time() < pod.created:
            cluster.advance(cluster.next_time())
        cluster.arrive(number)
        cluster.advance(pod.created)
        progress(number + 1, len(trace.pods))
    while cluster.waiters:
        cluster.advance(cluster.next_time())
    return cluster.lives


class _Cluster:
    """Does for pods with no Queue what control does. Its clock's epoch is the trace's start."""

    def __init__(self, trace: Trace, settings: Settings) -> None:
        config = settings.config
        self.lives = [Life() for _ in trace.pods]
        # By UID, the oldest first.
        self.waiters: dict[str, _Waiter] = {}
        self._trace = trace
        self._settings = settings
        self._cache = Cache(config.policy)
        self._jobs = Jobs(self._cache)
        self._preemption = Preemption(self._cache, self._jobs)
        self._planner = Planner(self._cache, self._preemption)
        self._line = Line(hold_after_seconds=config.control.hold_after_seconds)
        self._allowance = Allowance(config.consolidation)
        self._now = 0.0
        # The cache's version at the line's last pass, and when each kind of pod was last tried.
        self._passed_version = 0
        self._tried_at: dict[Asks, float] = {}
        self._is_large: dict[Asks, bool] = {}
        self._runners: dict[str, _Runner] = {}
        # When each pod gives its cards up, and its UID.
        self._ends: list[tuple[float, str]] = []
        # Times at which to look again, though no pod comes or goes.
        self._alarms: list[float] = []
        # By what they ask: the cache's version, and the kept nodes, when such pods last didn't fit.
        self._refused: dict[Asks, object] = {}
        # The replacements of moved pods, and when they may be moved again.
        self._resting: dict[str, float] = {}
        for name, spec, host in trace.machines:
            self._cache.on_gpu_node(None, GPUNode(spec, metadata=Metadata(name)))
            self._cache.on_agent(name, alive=True)
            self._cache.set_room(name, host)
            # One by one, so that the arrays have the same order in every run.
            self._cache.placer()

    def next_time(self) -> float:
        due = self._line.due if self._line else None
        return min(
            self._ends[0][0] if self._ends else inf,
            self._alarms[0] if self._alarms else inf,
            inf if due is None else max(due, self._now + 1),
        )

    def arrive(self, number: int) -> None:
        timed = self._trace.pods[number]
        # 37 is prime to 100, so that neighbours in the trace don't all choose alike.
        has_opted_in = number * 37 % 100 < self._settings.opted_in_percent
        pod = _pod(str(number), timed.asks, created=timed.created, is_movable=has_opted_in)
        self._cache.on_pod(None, pod)
        info = self._cache.read(pod)
        job = Job.of_one(info)
        if timed.asks not in self._is_large:
            self._is_large[timed.asks] = is_worth_moves(self._cache, job)
        self.waiters[pod.uid] = _Waiter(number, info, job, self._is_large[timed.asks])

    def advance(self, now: float) -> None:
        """End the pods whose time has come, and start all that then can."""
        self._now = now
        while self._alarms and self._alarms[0] <= now:
            heappop(self._alarms)
        while self._ends and self._ends[0][0] <= now:
            ends, uid = heappop(self._ends)
            if uid in self._runners and self._runners[uid].ends == ends:
                del self._runners[uid]
                self._cache.remove(uid)
        self._run_line()
        singles = [waiter for waiter in self.waiters.values() if waiter.job.key not in self._line]
        headroom = Headroom(self._ledgers()) if len(singles) > 1 else None
        for waiter in singles:
            demand = waiter.info.demand
            if headroom is None or (demand and headroom.may_take(demand)):
                self._try_single(waiter)
            if waiter.is_large and waiter.job.since == now and waiter.job.key in self.waiters:
                self._set_alarms()
        self._consolidate()

    def _view(self) -> ViewCluster:
        return ViewCluster(
            self._cache,
            cache=self._cache,
            jobs=self._jobs,
            planner=self._planner,
            preemption=self._preemption,
            history={},
            preempt=False,
        )

    def _run_line(self) -> None:
        """Large pods that have waited long join the line, which keeps room for the oldest."""
        view = self._view()
        overdue = self._now - self._settings.config.control.hold_after_seconds
        for uid, waiter in self.waiters.items():
            if waiter.job.since > overdue:
                break
            if waiter.is_large and uid not in self._line:
                self._jobs.enlist(waiter.info.pod)
                self._line.put(view.waiting(waiter.job))
                self._passed_version = 0
        # As in control: only room that has come free, or the line's own clock, calls for a pass.
        is_due = self._line.due is not None and self._line.due <= self._now
        if not (self._line and (is_due or self._passed_version != self._cache.version)):
            return
        self._passed_version = self._cache.version
        for step in self._line.run(view, now=self._now):
            if isinstance(step, Start):
                self._start(self.waiters[step.job.key], step.room.plan.members[0].info, self._now)

    def _try_single(self, waiter: _Waiter) -> None:
        cache, info, asks = self._cache, waiter.info, self._trace.pods[waiter.number].asks
        shut = kept_from(waiter.job, self._line.kept)
        if info.demand and self._refused.get(asks) != (cache.version, shut):
            nodes = [n for n in cache.nodes() if n not in shut and has_host_room(cache, info, n)]
            for node in cache.rank(info.pod, info.demand, nodes).best() if nodes else ():
                offer = cache.offer(info.pod, info.demand, node)
                assert isinstance(offer, Offer), "the ranking is exact"
                self._start(waiter, settled(info, node, offer), self._now)
                return
            self._refused[asks] = cache.version, shut

    def _set_alarms(self) -> None:
        """For a large pod that has just been turned down."""
        config = self._settings.config
        # By the second of these, every pod that is in its way is old enough to move.
        waits = SETTLE_SECONDS, config.consolidation.min_run_seconds
        for seconds in (*waits, config.control.hold_after_seconds):
            heappush(self._alarms, self._now + seconds)

    def _ledgers(self) -> list[Ledger]:
        return list(filter(None, map(self._cache.ledger, self._cache.nodes())))

    def _consolidate(self) -> None:
        """Control looks every few seconds, and this only as pods come, go or turn old enough."""
        most = self._allowance.left(self._now) if self._settings.opted_in_percent else 0
        settled_by = self._now - SETTLE_SECONDS
        due = [w for w in self.waiters.values() if w.is_large and w.job.since <= settled_by]
        if not (most and due):
            return
        taken = sum(used.memory_mib for each in self._ledgers() for used in each.used.values())
        free = self._trace.cards * CARD - taken
        for waiter in due:
            asks = self._trace.pods[waiter.number].asks
            # The planner would say so too, but a long line in a full cluster would take minutes.
            if asks.cards * asks.milli > free:
                continue
            if self._tried_at.get(asks, -inf) > self._now - RETRY_SECONDS:
                continue
            if made := finish(make_room(self._scope(waiter.job), waiter.job)):
                self._carry_out(waiter, made)
            else:
                self._tried_at[asks] = self._now

    def _scope(self, job: Job) -> Scope:
        self._resting = {uid: at for uid, at in self._resting.items() if at > self._now}
        rules = Rules(
            cache=self._cache,
            disruptions=self._preemption,
            on_demand=False,
            bound_by=self._now - self._settings.config.consolidation.min_run_seconds,
            resting=self._resting,
        )
        return Scope(
            cache=self._cache,
            planner=self._planner,
            rules=rules,
            most_moves=self._allowance.left(self._now),
            shut=kept_from(job, self._line.kept),
        )

    def _carry_out(self, waiter: _Waiter, made: RoomMade) -> None:
        """Both places of each pod are taken for the grace period, and the waiter starts after."""
        now, gone_at = self._now, self._now + GRACE_SECONDS
        self._allowance.spend(len(made.moves), now)
        for move in made.moves:
            old = move.old.pod
            number, started, ends = self._runners[old.uid]
            timed, life = self._trace.pods[number], self.lives[number]
            extra = self._settings.move_seconds
            extra_seconds = now - started if extra is None else extra
            life.moves += 1
            life.lost += extra_seconds * timed.asks.cards * timed.asks.milli / CARD
            leaving = replace(old.metadata, deletion_timestamp=_timestamp(gone_at))
            self._cache.add(replace(move.old, pod=replace(old, metadata=leaving)))
            self._end_at(old.uid, _Runner(number, started, gone_at))
            new = replace(old, metadata=replace(old.metadata, uid=f"{old.uid}+"))
            self._resting[new.uid] = now + HOUR
            self._run(replace(move.new, pod=new), _Runner(number, now, ends + extra_seconds))
        self._start(waiter, made.plan.members[0].info, gone_at)

    def _start(self, waiter: _Waiter, placed: PodInfo, at: float) -> None:
        pod, timed = waiter.info.pod, self._trace.pods[waiter.number]
        del self.waiters[pod.uid]
        self._line.drop(pod.uid)
        self._jobs.dismiss(pod.uid)
        self._cache.on_pod(pod, None)
        self.lives[waiter.number].waited = at - timed.created
        self._run(placed, _Runner(waiter.number, at, at + timed.seconds))

    def _run(self, placed: PodInfo, runner: _Runner) -> None:
        scheduled = PodCondition("PodScheduled", last_transition_time=_timestamp(runner.started))
        pod = placed.pod
        spec = replace(pod.spec, node_name=placed.node)
        pod = replace(pod, spec=spec, status=PodStatus("Running", (scheduled,)))
        self._cache.add(replace(placed, pod=pod))
        self._end_at(pod.uid, runner)

    def _end_at(self, uid: str, runner: _Runner) -> None:
        self._runners[uid] = runner
        heappush(self._ends, (runner.ends, uid))


def _pod(uid: str, asks: Asks, *, created: int, is_movable: bool) -> Pod:
    annotations = {names.MOVABLE: "true"} if is_movable else {}
    if asks.models:
        annotations[names.MODELS] = ",".join(asks.models)
    metadata = Metadata(
        uid,
        uid=uid,
        creation_timestamp=_timestamp(created),
        annotations=annotations,
        owner_references=(OwnerReference("Job", f"job-{uid}", controller=True),),
    )
    return Pod(_spec(asks), metadata=metadata)


@cache
def _spec(asks: Asks) -> PodSpec:
    """Every pod ends by itself, so room can be kept on any node, as it can't beside a service."""
    limits: dict[str, Quantity] = {names.CARDS: asks.cards}
    if asks.milli < CARD:
        limits[names.MEMORY] = f"{asks.milli}Mi"
    requests: dict[str, Quantity] = {
        "cpu": f"{asks.host.cpu_milli}m",
        "memory": f"{asks.host.ram_mib}Mi",
    }
    main = Container("main", Resources(limits, requests))
    return PodSpec((main,), scheduler_name=names.SCHEDULER, restart_policy="Never")


def _timestamp(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%FT%TZ}"
