"""The parts of the agent that face the kubelet and the runtime, and whether they take new pods."""

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Final

from gpuallot.agent.adoption.adopter import Adopter
from gpuallot.agent.context import AgentContext
from gpuallot.agent.dra.claim_sync import ClaimSync
from gpuallot.agent.dra.drivers import DraDrivers
from gpuallot.agent.dra.wake import Waker
from gpuallot.agent.edits.injector import Injector
from gpuallot.agent.edits.nvidia_options import imex_problem
from gpuallot.agent.guard.checks import Audit, Guard
from gpuallot.agent.guard.faults import FaultHold
from gpuallot.agent.mps import clients
from gpuallot.agent.plugin.holders import HolderSync
from gpuallot.agent.plugin.kubelet_choice import KubeletChoice
from gpuallot.agent.plugin.node_counts import NodeCounts
from gpuallot.agent.plugin.resources import DevicePlugins
from gpuallot.agent.prepare.eviction import Evictor
from gpuallot.agent.prepare.prepare import Preparer
from gpuallot.agent.prepare.repair import SpecRepair
from gpuallot.agent.storage import Storage
from gpuallot.cdi.host import Host
from gpuallot.cdi.store import guard_name
from gpuallot.cri import CriError
from gpuallot.daemon import reconcile
from gpuallot.model import names
from gpuallot.model.cards import Decider, GPUNodeSpec
from gpuallot.model.config import Visibility
from gpuallot.nri.plugin import NriPlugin

_RUNTIME_CHECK_SECONDS: Final = 10.0
_RUNTIME_RETRY_SECONDS: Final = 1.0


class NodeServices:
    """Builds those parts and joins them. `closed` says why the node takes no new pod."""

    def __init__(self, context: AgentContext) -> None:
        config, settings = context.config, context.config.agent
        setup, inventory = context.setup, context.inventory
        self._setup, self._inventory = setup, inventory
        self._runtime = context.runtime
        self._claims = context.claims
        self._ledger = context.ledger
        self._store = context.ledger.store
        self._changes = context.changes
        self._host = Host(Path(settings.host_root))
        self._driver_unread = inventory.problem
        self._has_cdi: bool | None = None
        self._runtime_problem: str | None = "the agent has not reached the runtime yet"
        self._runtime_answers = False
        self.storage = Storage(context)
        self._adopter = Adopter(context)
        self._evictor = Evictor(context)
        self._waker = Waker(context)

        # The one way in which a container gets cards.
        injector = Injector(self._host, settings.injector_allows, lambda: inventory.driver)
        self._preparer = Preparer(
            context, evictor=self._evictor, injector=injector, adopt=self._settle
        )
        self.hook = self._preparer.hook
        self._repair = SpecRepair(context, self._preparer)

        # DRA: the kubelet's `NodePrepareResources`.
        self._claim_sync = ClaimSync(context, preparer=self._preparer, waker=self._waker)
        self._drivers = DraDrivers(
            context, claim_sync=self._claim_sync, closed=self._withholds_cards
        )

        # The device plugins: the kubelet's `Allocate` and `PreStartContainer`.
        self._holder_sync = HolderSync(
            context, preparer=self._preparer, waker=self._waker, adopt=self._settle
        )
        self.plugins = DevicePlugins(
            context,
            holder_sync=self._holder_sync,
            chooser=KubeletChoice(setup, inventory, config.policy, lambda: self._has_cdi),
            closed=self._withholds_cards,
            awaits_adoption=self._adopter.is_due,
            claims_carry=lambda: self._drivers.carry_tickets,
        )
        self._counts = NodeCounts(context)

        # NRI: the runtime's `CreateContainer`.
        self._faults = FaultHold(context, evictor=self._evictor, waker=self._waker)
        guard = Guard(
            context,
            evictor=self._evictor,
            injector=injector,
            awaits_adoption=self._adopter.is_due,
            plugin_comes_late=lambda: self.plugins.on_demand,
            held_back=lambda *who: self._faults.refusal(*who) or self._claim_sync.refusal(*who),
        )
        self.audit = Audit(context, guard)
        self.nri = NriPlugin(
            socket=Path(settings.nri_socket),
            on_create=guard.on_create,
            on_connect=self.audit.hurry,
            cdi_names={
                (names.VISIBLE_DEVICES, value): guard_name(value) for value in map(str, Visibility)
            },
        )

    def parts(self, published: Callable[[], GPUNodeSpec | None]) -> list[Coroutine[Any, Any, None]]:
        """`published` gives the GPUNode as the API server has it."""
        plugins = self.plugins
        # Registration comes first: until then the kubelet fails the GPU pods that it admits.
        return [
            plugins.run(published),
            self._counts.run(lambda: plugins.counts),
            self._holder_sync.run(plugins.unasked),
            self._waker.run(),
            self._repair.run(lambda: bool(self._claims.drivers or plugins.unasked())),
            self._drivers.run(),
            self._claim_sync.run(),
            self._keep_guarding(),
            reconcile(self._check_runtime),
            self.storage.run(),
            self._adopter.run(),
            self._preparer.partitioner.run(
                self._mig_label, self._changes, lambda: self._setup.kubelet_decides
            ),
            self._evictor.run(),
            self._faults.run(),
            self.audit.run(),
        ]

    @property
    def runtime_problem(self) -> str | None:
        """Where the kubelet decides, CDI may be off unless the settings ask for it."""
        setup = self._setup.current
        needs_cdi = any(strategy.is_cdi for strategy in setup.settings.list_strategies)
        spared = setup.decider is Decider.KUBELET and not needs_cdi and self._runtime_answers
        return None if spared else self._runtime_problem

    @property
    def closed(self) -> str | None:
        closed = self._setup.closed or self.storage.problem or self._inventory.problem
        closed = closed or self.runtime_problem
        if not closed and not self.plugins.connected:
            closed = "its agent is not registered with the kubelet"
        if not closed and self.plugins.on_demand:
            closed = self._drivers.problem
        return closed or self._unmet() or self._adopter.closed

    async def _settle(self) -> str | None:
        """Why no new pod can be given a card. One with `nodeName` comes to a closed node too."""
        inventory = self._inventory
        return await self._adopter.adopt() or inventory.health.lost or inventory.cordons_lost

    def _mig_label(self) -> str | None:
        """None until every pod's cards are known, since an instance in use may have no process."""
        host, unknown = self._setup.host, self._adopter.closed or self._ledger.unread
        if host is None or unknown or not self._setup.serves:
            return None
        return host.metadata.labels.get(names.MIG_ON_DEMAND_LABEL, "")

    def _withholds_cards(self) -> str | None:
        """Other schedulers don't read the GPUNode, so free cards must be unhealthy instead.

        Not for what a new agent has yet to learn: that would fail the pods that are on their way.
        """
        driver = self._inventory.problem if self._inventory.problem != self._driver_unread else None
        runtime = self.runtime_problem if self._runtime_answers else None
        storage = self.storage.problem if self._inventory.node.cards else None
        return driver or runtime or storage or self._adopter.unaccounted or self._unmet()

    def _unmet(self) -> str | None:
        """What NVIDIA's settings need of this machine, and it lacks."""
        settings, inventory = self._setup.current.settings, self._inventory
        traits = [look.traits for look in inventory.watch.looks.values()]
        problem = clients.problem(settings, inventory.node, traits, self._host)
        return problem or imex_problem(settings, inventory.driver)

    async def _keep_guarding(self) -> None:
        """Stay connected to NRI, except while the node is its old manager's."""
        async with asyncio.TaskGroup() as group:
            while True:
                await self._changes.until(lambda: self._setup.guards)
                guarding = group.create_task(self.nri.run())
                await self._changes.until(lambda: not self._setup.guards)
                guarding.cancel()
                self.nri.connected = False

    async def _check_runtime(self) -> float:
        before = self.runtime_problem
        try:
            problem = await self._runtime.cdi_problem(self._store.folder)
            self._has_cdi, self._runtime_answers = problem is None, True
            # Again each time, in case the folder was wiped under us.
            self._store.write_guard(map(str, Visibility))
        except (CriError, OSError) as error:
            problem, self._runtime_answers = str(error), False
        self._runtime_problem = problem
        # Before any container needs it, so that `doctor` can say if it doesn't run here.
        self.hook.provide()
        if self.runtime_problem != before:
            self._changes.notify()
        return _RUNTIME_RETRY_SECONDS if self.runtime_problem else _RUNTIME_CHECK_SECONDS
