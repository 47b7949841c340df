"""This node's cards, kept current."""

import asyncio
import logging
import signal
from pathlib import Path
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot import sysfs
from gpuallot.cdi.driver import ROOTS, Driver, DriverError
from gpuallot.cdi.host import Host
from gpuallot.daemon import Changes
from gpuallot.files.atomic import write_atomically
from gpuallot.model import names
from gpuallot.model.cards import Card, GPUNode, GPUNodeSpec
from gpuallot.model.config import Config
from gpuallot.nvml import DriverReplacedError, Nvml, NvmlError

_log = logging.getLogger(__name__)

_SCAN_SECONDS: Final = 5.0
_OVERDUE_SECONDS: Final = 10.0


class Inventory:
    def __init__(self, config: Config, changes: Changes) -> None:
        self._config = config.agent
        self._changes = changes
        self._nvml = Nvml()
        self._saved = Path(config.agent.state_dir) / "gpunode.json"
        # The last run's cards let the plugins register before NVML has answered.
        self.node = replace(self._load(), shares_per_card=config.shares_per_card)
        self.driver: Driver | None = None
        # Why no card can be handed over just now.
        self.problem: str | None = "the agent has not read the driver yet"
        self._reported: tuple[GPUNodeSpec, str | None] | None = None

    async def run(self) -> None:
        while True:
            try:
                self.driver, self.node = await self._scan_patiently()
                problem = None if self.node.cards else "the driver lists no card"
            except (DriverError, NvmlError, OSError) as error:
                self.driver, problem = None, str(error)
                if isinstance(error, DriverReplacedError):
                    # A planned stop, which closes the node first. The DaemonSet restarts us.
                    signal.raise_signal(signal.SIGTERM)
            self._update(problem)
            await asyncio.sleep(_SCAN_SECONDS)

    async def _scan_patiently(self) -> tuple[Driver, GPUNodeSpec]:
        """A call into a wedged driver can't be cancelled, but the node can close meanwhile."""
        scan = asyncio.ensure_future(asyncio.to_thread(self._scan))
        await asyncio.wait([scan], timeout=_OVERDUE_SECONDS)
        if not scan.done():
            self._update(f"the driver has not answered for {_OVERDUE_SECONDS:g} s")
        return await scan

    def _update(self, problem: str | None) -> None:
        self.problem = problem
        if self._reported != (self.node, problem):
            self._reported = self.node, problem
            self._report()

    def _scan(self) -> tuple[Driver, GPUNodeSpec]:
        root = self._config.driver_root
        try:
            driver = Driver(Host(Path(self._config.host_root)), [root] if root else ROOTS)
        except DriverError:
            # An open NVML would keep a driver that is being replaced from unloading.
            self._nvml.close()
            raise
        scan = self._nvml.scan(driver.nvml)
        # Better to close the node now than to hold back each pod that is sent here.
        driver.control_nodes()
        cards = [self._located(card) for card in scan.cards]
        if scan.silent:
            uuids, minors = {c.uuid for c in cards}, {c.minor for c in cards}
            cards += [
                replace(card, healthy=False, fault="it doesn't answer the driver")
                for card in self.node.cards
                if card.uuid not in uuids and card.minor not in minors
            ]
        # Then card N of a message is /dev/nvidiaN.
        cards.sort(key=lambda card: card.minor or 0)
        return driver, replace(self.node, cards=tuple(cards), driver_version=scan.driver_version)

    def _located(self, card: Card) -> Card:
        if card.pci_address is None:
            return card
        return replace(card, numa=sysfs.numa_node(Path(self._config.sysfs_root), card.pci_address))

    def _report(self) -> None:
        self._changes.notify()
        if self.problem:
            _log.warning("no cards to hand over: %s", self.problem)
            return
        healthy = sum(card.healthy for card in self.node.cards)
        _log.info("cards found count=%d healthy=%d", len(self.node.cards), healthy)
        saved = {"apiVersion": names.API_VERSION, "kind": "GPUNode", "spec": self.node}
        try:
            write_atomically(self._saved, msgspec.json.encode(saved))
        except OSError as error:
            _log.warning("the list of cards was not saved: %s", error)

    def _load(self) -> GPUNodeSpec:
        try:
            return msgspec.json.decode(self._saved.read_bytes(), type=GPUNode).spec
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError, UnicodeError) as error:
            _log.warning("the saved list of cards was ignored path=%s: %s", self._saved, error)
        return GPUNodeSpec()
