"""This node's cards, links and NICs, kept current."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Final, TypeVar

import msgspec
from msgspec.structs import replace

from gpuallot.agent.health import Health
from gpuallot.agent.watching import SYSTEM, CardWatch
from gpuallot.cdi.driver import ROOTS, Driver, DriverError
from gpuallot.cdi.host import Host
from gpuallot.daemon import Changes, wait_for
from gpuallot.files.atomic import write_atomically
from gpuallot.files.documents import InputError
from gpuallot.files.topology import read_hint
from gpuallot.model import names
from gpuallot.model.cards import Card, GPUNode, GPUNodeSpec, MigStrategy, Sharing
from gpuallot.model.config import Config
from gpuallot.model.labels import Machine, feature_labels
from gpuallot.model.topology import MAX_NICS, Interface, Nic, Topology
from gpuallot.nvml import DriverReplacedError, Listing, NvmlError
from gpuallot.nvml.links import join_links
from gpuallot.sysfs import pci
from gpuallot.sysfs.interfaces import interface_names
from gpuallot.topology.hints import Hint

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_SCAN_SECONDS: Final = 5.0
_REST_SECONDS: Final = 0.5
_OVERDUE_SECONDS: Final = 10.0
# The bus takes hundreds of files, and rarely changes.
_SURVEY_SECONDS: Final = 60.0


class Inventory:
    def __init__(
        self,
        config: Config,
        changes: Changes,
        fields: Collection[str] = (),
        mig_strategy: MigStrategy | None = None,
    ) -> None:
        """`fields` are those of DCGM's to read. With no strategy, the last run's stands."""
        self._config = config.agent
        self._changes = changes
        self._sysfs = Path(config.agent.sysfs_root)
        self._hint_file = Path(hint) if (hint := config.agent.topology_hint) else None
        self._hint_problem: str | None = None
        # The scan that the last survey began from, and when the next is due.
        self._surveyed: object = None
        self._survey_due = 0.0
        self._hurry = asyncio.Event()
        self.watch = CardWatch(config, fields)
        self.health = Health(config, self.watch)
        self.machine = Machine()
        self._saved = Path(config.agent.state_dir) / "gpunode.json"
        # The last run's cards let the plugins register before NVML has answered.
        self.node = replace(self._load(), shares_per_card=config.shares_per_card)
        # The node before health, cordons and foreign memory are laid over it.
        self._bare = self.node
        self._strategy = mig_strategy or self.node.mig_strategy
        self._cordons = self.node.cordons
        self._foreign = {card.uuid: card.foreign_mib for card in self.node.cards}
        # The cards that pods hold. Until that is known, any may be.
        self.granted = {card.uuid for card in self.node.cards}
        self.driver: Driver | None = None
        # Why no card can be handed over just now.
        self.problem: str | None = "the agent has not read the driver yet"
        self._reported: tuple[GPUNodeSpec, str | None] = self.node, self.problem

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.watch.listen(self._see_xid, self._hurry.set))
            while True:
                self._hurry.clear()
                await self._refresh()
                # A storm of Xids must not become a storm of scans.
                await asyncio.sleep(_REST_SECONDS)
                await wait_for(self._hurry, _SCAN_SECONDS - _REST_SECONDS)

    def see_cordons(self, cordons: dict[str, str]) -> None:
        if cordons != self._cordons:
            # Whoever opens a card again vouches for it.
            for uuid in self._cordons.keys() - cordons.keys():
                self.health.forget(uuid)
            self._cordons = cordons
            self.watch.probe_soon()
            self._hurry.set()
            self._update(self.problem)

    def see_mig_strategy(self, strategy: MigStrategy) -> None:
        """`node.mig_strategy` follows together with the cards, at the next scan."""
        if strategy is not self._strategy:
            self._strategy = strategy
            self._hurry.set()

    def see_foreign(self, mib: dict[str, int]) -> None:
        """By UUID. A card that isn't named keeps its figure."""
        if self._foreign != self._foreign | mib:
            self._foreign |= mib
            self._update(self.problem)

    def labels(self, sharing: Sequence[Sharing] = ()) -> dict[str, str | None]:
        if self.problem or not self._config.node_labels:
            return {}
        traits = {uuid: look.traits for uuid, look in self.watch.looks.items()}
        return feature_labels(self.node.cards, traits, self.machine, sharing)

    def _see_xid(self, uuid: str, number: int) -> None:
        if self.health.see_xid(uuid, number):
            self._update(self.problem)
        self._hurry.set()

    async def _refresh(self) -> None:
        try:
            driver, listing = await self._patiently(self._list)
            await self.watch.look(driver.nvml, listing.cards)
            self._bare = await self._patiently(self._scan, listing)
            self.health.see_looks(card.uuid for card in self._bare.cards)
            self.driver = driver
            self._update(None if self._bare.cards else "the driver lists no card")
            # A cordoned card's pods work on, and have to be watched.
            drained = self._cordons.keys() - self.granted
            closed = [
                card.uuid for card in self.node.cards if card.recovery or card.uuid in drained
            ]
            if await self._awaited(asyncio.ensure_future(self.watch.release(driver.nvml, closed))):
                self._hurry.set()
        except (DriverError, NvmlError, OSError) as error:
            self.driver = None
            self._update(str(error))
            if isinstance(error, DriverReplacedError):
                # A planned stop, which closes the node first. The DaemonSet restarts us.
                signal.raise_signal(signal.SIGTERM)

    async def _patiently(self, call: Callable[..., _T], *arguments: object) -> _T:
        return await self._awaited(self.watch.lanes.submit(SYSTEM, call, *arguments))

    async def _awaited(self, work: asyncio.Future[_T]) -> _T:
        """A call into a wedged driver can't be cancelled, but the node can close meanwhile."""
        await asyncio.wait([work], timeout=_OVERDUE_SECONDS)
        if not work.done():
            self._update(f"the driver has not answered for {_OVERDUE_SECONDS:g} s")
        return await work

    def _update(self, problem: str | None) -> None:
        cards = (
            replace(self.health.judged(card), foreign_mib=self._foreign.get(card.uuid, 0))
            for card in self._bare.cards
        )
        self.node = replace(self._bare, cards=tuple(cards), cordons=self._cordons)
        self.problem = problem
        if self._reported != (self.node, problem):
            self._reported = self.node, problem
            self._report()

    def _list(self) -> tuple[Driver, Listing]:
        root = self._config.driver_root
        try:
            driver = Driver(Host(Path(self._config.host_root)), [root] if root else ROOTS)
            listing = self.watch.listing(driver.nvml)
        except (DriverError, NvmlError):
            # An open NVML would keep a driver that is being replaced from unloading.
            self.watch.close()
            raise
        # Better to close the node now than to hold back each pod that is sent here.
        driver.control_nodes()
        return driver, listing

    def _scan(self, listing: Listing) -> GPUNodeSpec:
        looks, silent = self.watch.looks, len(self.watch.silences)
        found = [look.card for look in looks.values()]
        ends = {uuid: look.link_ends for uuid, look in looks.items()}
        node = replace(
            self._bare, driver_version=listing.driver_version, mig_strategy=self._strategy
        )
        seen = found, ends, silent, set((self._sysfs / pci.DEVICES).glob("*"))
        if seen != self._surveyed or time.monotonic() > self._survey_due:
            node = self._survey(node, list(map(self._located, found)), ends, silent)
            self.machine = self._machine(listing, found)
            self._surveyed = seen
            self._survey_due = time.monotonic() + _SURVEY_SECONDS
        return node

    def _survey(
        self, node: GPUNodeSpec, cards: list[Card], ends: dict[str, tuple[str, ...]], silent: int
    ) -> GPUNodeSpec:
        bus = pci.discover(self._sysfs)
        # Virtual functions come and go by the hundred, and are where their parents are.
        nics = [self._named(nic) for nic in bus.nics if not nic.parent][:MAX_NICS]
        if hint := self._hint(bus):
            cards, nics = [hint.placed(c) for c in cards], [hint.placed(nic) for nic in nics]
        # Then card N of a message is /dev/nvidiaN.
        cards = sorted(cards, key=_minor)
        links = join_links(cards, ends)
        cards = list(links.on(cards))
        if silent:
            uuids, minors = {c.uuid for c in cards}, {c.minor for c in cards}
            cards += [c for c in node.cards if c.uuid not in uuids and c.minor not in minors]
        cards.sort(key=_minor)
        return replace(node, cards=tuple(cards), nvlinks=links.direct, nics=tuple(nics))

    def _machine(self, listing: Listing, cards: list[Card]) -> Machine:
        classes = (_line(self._sysfs / pci.DEVICES / str(c.pci_address) / "class") for c in cards)
        product = _line(self._sysfs / "class/dmi/id/product_name")
        known = frozenset(classes) or self.machine.pci_classes
        return Machine(listing.driver_version, listing.cuda_version, product, known)

    def _located(self, card: Card) -> Card:
        if card.pci_address is None:
            return card
        numa, place = pci.locate(self._sysfs, card.pci_address)
        return replace(card, numa=numa, place=place)

    def _named(self, nic: Nic) -> Nic:
        """A NIC that has moved into a pod keeps the name that it last had on the host."""
        before = (old.interfaces for old in self.node.nics if old.name == nic.name)
        interfaces = tuple(map(Interface, interface_names(self._sysfs, nic)))
        return replace(nic, interfaces=interfaces or next(before, ()))

    def _hint(self, bus: Topology) -> Hint | None:
        """Cards that are badly placed still work, so a bad hint doesn't close the node."""
        hint, problem = None, None
        try:
            hint = read_hint(self._hint_file, bus) if self._hint_file else None
        except InputError as error:
            problem = str(error)
        if problem and problem != self._hint_problem:
            _log.warning("the topology hint was ignored: %s", problem)
        self._hint_problem = problem
        return hint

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


def _line(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def _minor(card: Card) -> int:
    return card.minor or 0
