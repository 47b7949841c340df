"""Build the agent's parts, and run them until a signal."""

import asyncio
import errno
import logging
from collections.abc import Collection, Coroutine
from pathlib import Path
from typing import Any, Final

from aiohttp import web
from msgspec.structs import replace

from gpuallot.agent.adoption.grant_sync import keep_grants_on_pods
from gpuallot.agent.context import AgentContext
from gpuallot.agent.dra.claims import NodeClaims
from gpuallot.agent.guard.stopper import ContainerStopper
from gpuallot.agent.hardware.inventory import Inventory
from gpuallot.agent.ledger import NodeLedger
from gpuallot.agent.metrics.counters import choose_counters, fields_of
from gpuallot.agent.metrics.server import AgentMetrics, CardSeries, render_node
from gpuallot.agent.mode import NodeSetup, with_driver_root
from gpuallot.agent.pods import NodePods
from gpuallot.agent.serving import NodeServices
from gpuallot.agent.status.card_check import CardChecks
from gpuallot.agent.status.events import CardEvents
from gpuallot.agent.status.findings import Findings
from gpuallot.agent.status.gpunode import Publisher
from gpuallot.agent.status.report import Reporter
from gpuallot.agent.usage.accounts import Accounting
from gpuallot.agent.usage.enforcement import DriverLimits, OveruseCheck
from gpuallot.agent.usage.meter import Meter
from gpuallot.agent.usage.refusals import RefusalEvents
from gpuallot.agent.usage.sampler import UsageSampler
from gpuallot.cdi.store import SpecStore
from gpuallot.cri import Runtime
from gpuallot.daemon import Changes, StartError, Watchdog, run_until_signalled, start_logging
from gpuallot.http_server import liveness, readiness, serving
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.config import Config, MetricNames, Visibility

_log = logging.getLogger(__name__)

_CLOSE_SECONDS: Final = 5.0
# Long enough for control to learn that the node has closed, and for its last Bindings to land.
_DRAIN_SECONDS: Final = 2.0
# Within a pod's usual 30 s of grace.
_ADMISSION_SECONDS: Final = 15.0
# Longer than the Lease, so that no pod is on its way here when a hung agent is ended.
_HUNG_SECONDS: Final = 20.0


def _build_context(
    config: Config, node: str, client: Client, fields: Collection[str]
) -> AgentContext:
    """`fields` are those of DCGM's that the inventory is to read."""
    changes = Changes()
    inventory = Inventory(config, changes, fields)
    pods = NodePods(client, node, changes)
    runtime = Runtime.of(config.agent, running_pods=pods.running)
    setup = NodeSetup(config, inventory, changes)
    claims = NodeClaims(client, node, pods, changes)
    ledger = NodeLedger(
        store=SpecStore(Path(config.agent.cdi_dir)),
        pods=pods,
        claims=claims,
        runtime=runtime,
        state_dir=Path(config.agent.state_dir),
        node=lambda: setup.node,
    )
    return AgentContext(
        config=config,
        node_name=node,
        client=client,
        runtime=runtime,
        changes=changes,
        inventory=inventory,
        setup=setup,
        pods=pods,
        claims=claims,
        ledger=ledger,
    )


class Agent:
    """Owns every part of the node daemon, and answers its probes."""

    def __init__(self, config: Config, node: str, client: Client) -> None:
        self._config = config = with_driver_root(config)
        counters = choose_counters(config.metrics)
        self._series = CardSeries(config.metrics, node, counters)
        self._context = context = _build_context(config, node, client, fields_of(counters))
        self._setup, self._pods = context.setup, context.pods
        self._services = NodeServices(context)
        self._publisher = Publisher(
            context, describe=self._describe, offered=lambda: self._services.plugins.resources
        )
        self._usage = UsageSampler(context.inventory, context.runtime)
        self._accounting = Accounting(
            config, context.inventory, self._usage, context.ledger, context.pods
        )
        self._meter = Meter(context, self._usage)

    def _parts(self) -> list[Coroutine[Any, Any, None]]:
        """Each runs until it is cancelled."""
        context, services = self._context, self._services
        stopper = ContainerStopper(
            context, audit=services.audit, nri=services.nri, usage=self._usage
        )
        findings = Findings(context, services)
        reporter = Reporter(
            context,
            ownership=self._publisher.ownership,
            accounting=self._accounting,
            meter=self._meter,
            findings=findings,
        )
        return [
            Watchdog(_HUNG_SECONDS).run(),
            *services.parts(lambda: self._publisher.published),
            context.setup.run(),
            context.inventory.run(),
            context.pods.informer.run(),
            self._publisher.run(),
            context.ledger.keep_releasing(context.changes),
            keep_grants_on_pods(context),
            self._usage.run(),
            OveruseCheck(context, self._usage).run(),
            stopper.run(),
            DriverLimits(context).run(),
            self._accounting.run(),
            self._meter.run(),
            RefusalEvents(context, self._meter).run(),
            CardEvents(context).run(),
            CardChecks(context, gpu_node=self._publisher.gpu_node, usage=self._usage).run(),
            findings.run(),
            reporter.run(),
        ]

    async def run(self) -> None:
        settings, context = self._config.agent, self._context
        try:
            for folder in (context.plugin_dir, context.state_dir):
                folder.mkdir(parents=True, exist_ok=True)
            context.ledger.store.refresh()
            context.ledger.store.write_guard(map(str, Visibility))
        except OSError as error:
            # Such a disk closes the node, whereas with no agent the kubelet would fail pods.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise StartError(f"can't write {error.filename}: {error.strerror}") from None
        async with serving(self._application(), settings.metrics_address, settings.metrics_port):
            await run_until_signalled(self._parts(), before_stop=self._close)

    def _application(self) -> web.Application:
        sources = self._series, self._context.inventory, self._usage, self._accounting, self._meter
        metrics = AgentMetrics(
            ledger=self._context.ledger.without,
            guard_connected=lambda: self._services.nri.connected,
            unguarded=lambda: self._services.audit.unguarded,
            more=lambda: render_node(*sources, ready=not self._not_ready()),
            kept=lambda: self._setup.current.kept,
        )
        app = web.Application()
        app.add_routes([metrics.route(), readiness(self._not_ready), liveness(self._stalled)])
        # The paths of dcgm-exporter's probes, and of tkestack's metrics.
        app.add_routes([liveness(self._stalled, "/health")])
        if MetricNames.TKESTACK in self._config.metrics.also:
            app.add_routes([metrics.route("/metric")])
        return app

    def _stalled(self) -> str | None:
        return self._publisher.heartbeat.problem() or self._usage.heartbeat.problem()

    def _describe(self) -> GPUNodeSpec:
        plugins = self._services.plugins
        return replace(
            self._setup.node,
            closed=self._services.closed,
            leftovers=plugins.leftovers,
            plugin_resources=plugins.still_served,
            serves_claims=True,
        )

    def _not_ready(self) -> str | None:
        # Such an agent is doing all that it should, and must not hold up its DaemonSet's rollout.
        if self._setup.current.kept:
            return None
        published = self._publisher.is_open and self._pods.informer.synced.is_set()
        return self._describe().closed or (None if published else "the GPUNode is not open yet")

    async def _close(self) -> None:
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._publisher.close()
        except (KubeError, TimeoutError) as error:
            _log.warning("stopping without having closed the GPUNode: %r", error)
        else:
            await asyncio.sleep(_DRAIN_SECONDS)
            await self._pods.await_admission(_ADMISSION_SECONDS)


async def run_agent(config: Config, node: str, kubeconfig: Path | None) -> None:
    start_logging(config.log_format)
    client = Client.connect(kubeconfig)
    try:
        await Agent(config, node, client).run()
    finally:
        await client.close()
