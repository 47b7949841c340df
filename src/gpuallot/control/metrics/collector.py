"""Control's `/metrics`: what waits, what is free or stranded, and how long decisions take."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from typing import Final, NamedTuple

import prometheus_client as prometheus
from aiohttp import web
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuallot.control.metrics import hami, teams, wait_reasons
from gpuallot.control.metrics.accounts import AccountCounters
from gpuallot.dialects import demand_or_none
from gpuallot.model.accounts import granted_of
from gpuallot.model.config import MetricNames
from gpuallot.model.demand import PodDemand
from gpuallot.model.ledger import Ledger
from gpuallot.model.nvidia import KEPT
from gpuallot.model.quantity import MIB
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.census import State, Stranding, free_mib, is_gated, state_of
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.jobs import Jobs
from gpuallot.scheduling.queues.standings import standings
from gpuallot.scheduling.waiting import Waiter, Waiting

_BUCKETS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
# Enough running pods to find the commonest demands. Reading 100,000 would outlast a scrape.
_SAMPLED: Final = 4096
_BY_MODEL: Final = {
    "cluster_memory_bytes": "Usable memory of all cards.",
    "cluster_granted_memory_bytes": "Memory granted to bound pods.",
    "cluster_granted_compute_cards": "Compute reserved by bound pods, in cards.",
    "cluster_free_memory_bytes": "Memory not granted, on cards that take new pods.",
    "stranded_memory_bytes": "Free memory on shared cards that fit no running or waiting demand.",
    "stranded_compute_cards": "Unreserved compute on those cards, in cards.",
}


class Decisions:
    """What the extender, the webhook and the leader's loops count as they work."""

    def __init__(self) -> None:
        self.seconds = prometheus.Histogram(
            "gpuallot_decision_duration_seconds",
            "Time to answer the scheduler or the API server. A bind includes its write.",
            ["step"],
            buckets=_BUCKETS,
            registry=None,
        )
        self.bindings = prometheus.Counter(
            "gpuallot_bindings", "Binds that the scheduler asked for.", ["outcome"], registry=None
        )
        self.preemptions = prometheus.Counter(
            "gpuallot_preempted_pods", "Pods evicted to make room on cards.", registry=None
        )
        self.reclaims = prometheus.Counter(
            "gpuallot_reclaimed_pods",
            "Borrowers' pods evicted to give another queue its quota.",
            ["queue"],
            registry=None,
        )
        self.accounts = AccountCounters()
        self.idle_evictions = prometheus.Counter(
            "gpuallot_idle_evicted_pods", "Idle pods evicted for one that waited.", registry=None
        )
        for step in ("filter", "prioritize", "preempt", "bind", "demand", "guard"):
            self.seconds.labels(step)
        for outcome in ("bound", "refused", "failed"):
            self.bindings.labels(outcome)

    def collect(self) -> Iterator[prometheus.Metric]:
        parts = self.seconds, self.bindings, self.preemptions, self.reclaims, self.idle_evictions
        for family in (family for part in parts for family in part.collect()):
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            yield family
        yield from self.accounts.collect()


class _Moment(NamedTuple):
    """Frozen values only, so that a thread can render them while the cache moves on."""

    ledgers: dict[str, Ledger]
    tenants: list[PodInfo]
    waiters: list[tuple[Waiter, str]]
    ready_made: list[prometheus.Metric]


class ControlMetrics:
    """Serves `/metrics` from a copy of the cache's figures."""

    def __init__(
        self,
        *,
        cache: Cache,
        waiting: Waiting,
        jobs: Jobs,
        why: wait_reasons.Reasons,
        decisions: Decisions,
        problem: Callable[[], str | None],
        certificate_expiry: Callable[[], float],
        also: Collection[MetricNames],
        leads: Callable[[], bool],
    ) -> None:
        self._leads = leads
        self._cache = cache
        self._waiting = waiting
        self._jobs = jobs
        self._why = why
        self._decisions = decisions
        self._problem = problem
        self._certificate_expiry = certificate_expiry
        # For each set of HAMi's names that is wanted: whether it is the old one.
        self._hami = [
            names is MetricNames.HAMI_LEGACY
            for names in (MetricNames.HAMI, MetricNames.HAMI_LEGACY)
            if names in also
        ]
        self._demands: dict[str, PodDemand | None] = {}
        self._rendering = asyncio.Lock()

    def route(self) -> web.RouteDef:
        async def answer(_request: web.Request) -> web.Response:
            async with self._rendering:
                # A thousand nodes take a while, and the webhook must not wait for them.
                body = await asyncio.to_thread(self._render, self._moment())
            return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4"})

        return web.get("/metrics", answer)

    def _moment(self) -> _Moment:
        cache = self._cache
        made = [
            *self._decisions.collect(),
            GaugeMetricFamily(
                "gpuallot_control_ready", "1 while /readyz answers 200.", not self._problem()
            ),
            GaugeMetricFamily(
                "gpuallot_webhook_certificate_expiry_timestamp_seconds",
                "When the certificate that the webhook serves expires.",
                self._certificate_expiry(),
            ),
            GaugeMetricFamily(
                "gpuallot_control_leader", "1 on the replica that places pods.", self._leads()
            ),
        ]
        # Sums over all replicas would count the cluster twice.
        if not self._leads():
            return _Moment({}, [], [], made)
        for queue in cache.queues.teams:
            # A counter that is born at 1 has no increase.
            self._decisions.reclaims.labels(queue)
        made += teams.queues(standings(cache), cache.history)
        made += teams.gangs(self._jobs.gangs())
        for legacy in self._hami:
            made += hami.quotas(cache.all_accounts(), legacy=legacy)
        ledgers = {node: cache.ledger(node) for node in cache.nodes()}
        return _Moment(
            {node: ledger for node, ledger in ledgers.items() if ledger},
            cache.tenants(),
            [(waiter, self._why.of(waiter)) for waiter in self._waiting.all()],
            made,
        )

    def _render(self, moment: _Moment) -> bytes:
        # By UID, so that the sample changes little from one scrape to the next.
        known, one_in = self._demands, len(moment.tenants) // _SAMPLED + 1
        sample = (each.pod for each in moment.tenants if hash(each.pod.uid) % one_in == 0)
        self._demands = {pod.uid: known.get(pod.uid) or demand_or_none(pod) for pod in sample}
        demands = [*filter(None, self._demands.values()), *(w.demand for w, _ in moment.waiters)]
        families = [
            *moment.ready_made,
            *_waiting(moment.waiters),
            *_capacity(moment.ledgers, Stranding(demands)),
        ]
        for legacy in self._hami:
            families += hami.cards(moment.ledgers, legacy=legacy)
            families += hami.containers(moment.tenants, legacy=legacy)
        return prometheus.generate_latest(_Fixed(families))


class _Fixed(Collector):
    def __init__(self, families: list[prometheus.Metric]) -> None:
        self._families = families

    def collect(self) -> list[prometheus.Metric]:
        return self._families


def _gauge(
    name: str, text: str, labels: str, rows: Iterable[tuple[Iterable[str], float]]
) -> prometheus.Metric:
    family = GaugeMetricFamily(f"gpuallot_{name}", text, labels=labels.split())
    for values, figure in rows:
        family.add_metric(list(values), figure)
    return family


def _waiting(waiters: list[tuple[Waiter, str]]) -> Iterator[prometheus.Metric]:
    ages: dict[str, list[float]] = {reason: [] for reason in wait_reasons.ALL}
    now = time.time()
    for waiter, reason in waiters:
        made = waiter.pod.metadata.creation_timestamp
        # A gate is its owner's choice, as with Kueue, and no scheduler may touch the pod.
        if not waiter.pod.metadata.deletion_timestamp and not is_gated(waiter.pod):
            ages[reason].append(now - datetime.fromisoformat(made).timestamp() if made else 0)
    yield _gauge(
        "waiting_pods",
        "Unbound GPU pods, by what the nearest node lacks.",
        "reason",
        (([reason], len(each)) for reason, each in ages.items()),
    )
    yield _gauge(
        "longest_wait_seconds",
        "Age of the oldest of those pods.",
        "reason",
        (([reason], max(0, *each)) for reason, each in ages.items() if each),
    )


def _capacity(ledgers: dict[str, Ledger], stranding: Stranding) -> Iterator[prometheus.Metric]:
    states: Counter[tuple[str, State]] = Counter()
    sums: defaultdict[str, list[float]] = defaultdict(lambda: [0] * len(_BY_MODEL))
    for ledger in ledgers.values():
        for card in ledger.node.cards:
            used, state = ledger.use_of(card), state_of(card, ledger)
            stranded = stranding.of(card, ledger)
            states[card.model, state] += 1
            figures = (
                card.memory_mib,
                *granted_of(card, used),
                free_mib(card, used) if state.takes_pods else 0,
                stranded.memory_mib,
                stranded.compute,
            )
            sums[card.model] = [a + b for a, b in zip(sums[card.model], figures, strict=True)]
    yield _gauge(
        "cluster_cards",
        "Cards, by what they can take.",
        "model state",
        (([model, state], states[model, state]) for model in sums for state in State),
    )
    for index, (name, text) in enumerate(_BY_MODEL.items()):
        times, over = (MIB, 1) if name.endswith("_bytes") else (1, 100)
        rows = (([model], totals[index] * times / over) for model, totals in sums.items())
        yield _gauge(name, text, "model", rows)
    yield _gauge(
        "node_open",
        "1 while the node takes new GPU pods.",
        "node",
        (
            ([node], not (each.node.closed or each.blocked))
            for node, each in ledgers.items()
            # Closed on purpose, for as long as a migration lasts.
            if each.node.closed != KEPT
        ),
    )
