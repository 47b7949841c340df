"""The agent's `/metrics`, computed from memory at each scrape."""

from collections.abc import Callable, Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuallot.model.ledger import Ledger
from gpuallot.model.quantity import MIB


class AgentMetrics(Collector):
    def __init__(
        self,
        ledger: Callable[[], Ledger],
        guard_connected: Callable[[], bool],
        unguarded: Callable[[], int],
    ) -> None:
        self._ledger = ledger
        self._guard_connected = guard_connected
        self._unguarded = unguarded

    def route(self) -> web.RouteDef:
        registry = CollectorRegistry()
        registry.register(self)
        return web.get("/metrics", make_aiohttp_handler(registry))

    def collect(self) -> Iterator[Metric]:
        ledger = self._ledger()
        size, memory, compute = (
            GaugeMetricFamily(f"gpuallot_card_{name}", text, labels=["uuid"])
            for name, text in (
                ("memory_bytes", "Memory that tenants can use."),
                ("granted_memory_bytes", "Memory granted to pods that have started."),
                ("granted_compute_ratio", "Compute granted to pods that have started, 0 to 1."),
            )
        )
        for card in ledger.node.cards:
            size.add_metric([card.uuid], card.memory_mib * MIB)
            memory.add_metric([card.uuid], ledger.use_of(card).memory_mib * MIB)
            compute.add_metric([card.uuid], ledger.use_of(card).compute / 100)
        yield from (size, memory, compute)
        yield GaugeMetricFamily(
            "gpuallot_guard_connected", "1 while NRI calls the guard.", self._guard_connected()
        )
        yield GaugeMetricFamily(
            "gpuallot_unguarded_containers",
            "Running containers that asked NVIDIA's toolkit for cards while the guard was away.",
            self._unguarded(),
        )
