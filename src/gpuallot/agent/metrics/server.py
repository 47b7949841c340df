"""The agent's `/metrics`, computed from memory at each scrape."""

from collections.abc import Callable, Iterator, Sequence
from typing import Final

from aiohttp import web
from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuallot.agent.hardware.inventory import Inventory
from gpuallot.agent.metrics.aliases import add_hami, add_tkestack
from gpuallot.agent.metrics.card_time import add_card_time
from gpuallot.agent.metrics.counters import Counter
from gpuallot.agent.metrics.dcgm import DcgmSeries
from gpuallot.agent.metrics.exposition import Page
from gpuallot.agent.metrics.series import CardView, add_cards, add_containers
from gpuallot.agent.usage.accounts import Accounting
from gpuallot.agent.usage.meter import Meter
from gpuallot.agent.usage.sampler import UsageSampler
from gpuallot.model.accounts import CardAccount, granted_of
from gpuallot.model.cards import Card
from gpuallot.model.config import MetricNames, MetricsConfig
from gpuallot.model.ledger import Ledger
from gpuallot.model.quantity import MIB
from gpuallot.nvml.fields import OF_INSTANCES

_TEXT_FORMAT: Final = "text/plain; version=0.0.4; charset=utf-8"
_DRIVER_VERSION: Final = "DCGM_FI_DRIVER_VERSION"


class AgentMetrics(Collector):
    """Serves the series of the ledger and the guard, followed by those that `more` renders."""

    def __init__(
        self,
        *,
        ledger: Callable[[], Ledger],
        guard_connected: Callable[[], bool],
        unguarded: Callable[[], int],
        more: Callable[[], bytes],
        kept: Callable[[], bool],
    ) -> None:
        self._kept = kept
        self._more = more
        self._ledger = ledger
        self._guard_connected = guard_connected
        self._unguarded = unguarded

    def route(self, path: str = "/metrics") -> web.RouteDef:
        async def answer(_request: web.Request) -> web.Response:
            response = web.Response(body=self.render(), headers={"Content-Type": _TEXT_FORMAT})
            response.enable_compression()
            return response

        return web.get(path, answer)

    def render(self) -> bytes:
        return generate_latest(self) + self._more()

    def collect(self) -> Iterator[Metric]:
        ledger = self._ledger()
        size, memory, compute, room, time = (
            GaugeMetricFamily(f"gpuallot_card_{name}", text, labels=["uuid"])
            for name, text in (
                ("memory_bytes", "Memory that tenants can use."),
                ("granted_memory_bytes", "Memory granted to pods that have started."),
                (
                    "granted_compute_ratio",
                    "Compute granted to pods that have started; 1 is the card.",
                ),
                ("bookable_memory_bytes", "Memory that shares may add up to."),
                ("bookable_compute_ratio", "Compute that shares may add up to; 1 is the card."),
            )
        )
        for card in ledger.node.cards:
            size.add_metric([card.uuid], card.memory_mib * MIB)
            granted_mib, percent = granted_of(card, ledger.use_of(card))
            memory.add_metric([card.uuid], granted_mib * MIB)
            compute.add_metric([card.uuid], percent / 100)
            room.add_metric([card.uuid], card.bookable_mib * MIB)
            time.add_metric([card.uuid], card.bookable_compute / 100)
        yield from (size, memory, compute, room, time)
        mode = GaugeMetricFamily(
            "gpuallot_agent_mode",
            "Who decides here, or `kept` by the old manager.",
            labels=["mode"],
        )
        mode.add_metric(["kept" if self._kept() else ledger.node.decider.value], 1)
        yield mode
        yield GaugeMetricFamily(
            "gpuallot_guard_connected", "1 while NRI calls the guard.", self._guard_connected()
        )
        yield GaugeMetricFamily(
            "gpuallot_unguarded_containers",
            "Running containers that asked NVIDIA's toolkit for cards while the guard was away.",
            self._unguarded(),
        )


class CardSeries:
    """Every series that is about a card or a container, in each spelling that was asked for."""

    def __init__(self, config: MetricsConfig, node: str, counters: Sequence[Counter]) -> None:
        self._also = config.also
        self.node = node
        self._dcgm = DcgmSeries(config, node, counters)

    def page(self, views: Sequence[CardView]) -> Page:
        page = Page()
        self._dcgm.add(page, views)
        add_cards(page, self.node, views)
        add_containers(page, views)
        for names in dict.fromkeys(self._also):
            if names is MetricNames.TKESTACK:
                add_tkestack(page, self.node, views)
            else:
                add_hami(page, self.node, views, legacy=names is MetricNames.HAMI_LEGACY)
        return page


def render_node(
    series: CardSeries,
    inventory: Inventory,
    usage: UsageSampler,
    accounting: Accounting,
    meter: Meter,
    *,
    ready: bool,
) -> bytes:
    page = series.page(list(_views(inventory, accounting)))
    add_card_time(page, series.node, meter)
    silent = len(inventory.watch.silences)
    for name, meaning, value in (
        ("agent_ready", "1 while the node takes GPU pods.", ready),
        ("silent_cards", "Cards that the driver counts, and that don't answer.", silent),
        ("use_read_timestamp_seconds", "When use was last read.", usage.read_at),
    ):
        page.family(f"gpuallot_{name}", meaning).add("", value)
    return page.encode()


def _views(inventory: Inventory, accounting: Accounting) -> Iterator[CardView]:
    watch, health, node = inventory.watch, inventory.health, inventory.node
    gpus = {gpu.uuid: (position, gpu) for position, gpu in enumerate(node.gpus())}

    def view_of(card: Card) -> CardView:
        uuid, (position, _) = card.uuid, gpus[card.gpu_uuid]
        # Figures from before the driver went away would pass for current ones.
        look = None if inventory.problem else watch.looks.get(uuid)
        return CardView(
            card,
            watch.indices.get(uuid, position),
            accounting.accounts.get(uuid, CardAccount()),
            look.fields if look else {_DRIVER_VERSION: node.driver_version or ""},
            health.faults_on(card),
            {number: count for (of, number), count in health.xid_counts.items() if of == uuid},
            health.last_xids.get(uuid, 0 if card.gpu_uuid in watch.xids.heard else None),
            recent_xids=health.recent_xids(uuid),
        )

    parents = {}
    for uuid in {card.mig.parent for card in node.cards if card.mig}:
        # What its instances have of their own would count twice in a sum.
        whole = view_of(gpus[uuid][1])
        fields = {k: v for k, v in whole.fields.items() if not k.startswith(OF_INSTANCES)}
        parents[uuid] = whole._replace(account=CardAccount(), fields=fields)
    for card in node.with_cordons().cards:
        yield view_of(card)._replace(parent=parents.get(card.gpu_uuid))
