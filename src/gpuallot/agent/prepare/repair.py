"""Keep the files of containers whole, and right for the driver as it is now.

As a rule no call of the kubelet's comes before a container starts again. This works from the
records alone, so it needs no API server; a spec that has lost its record is written like a new one.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from gpuallot.agent.context import AgentContext
from gpuallot.agent.edits.container import provide_limiter
from gpuallot.agent.prepare.prepare import Preparer, WantedSpec
from gpuallot.agent.prepare.retry import RETRYABLE
from gpuallot.cdi.store import Record, SpecStore
from gpuallot.daemon import reconcile
from gpuallot.files.tripwire import Tripwire
from gpuallot.kubelet.plugin import RetryLaterError
from gpuallot.limiter.folders import stamp
from gpuallot.model.partitions import parse_id
from gpuallot.model.pod import Pod

_log = logging.getLogger(__name__)

_SECONDS: Final = 2.0
# Files that nothing seems to have touched are still gone through this often.
_THOROUGH_SECONDS: Final = 20.0


@dataclass(frozen=True)
class _RepairRequest:
    store: SpecStore
    cdi_name: str
    owner: str
    needs_cdi: bool = False
    evicts: Sequence[Pod] = ()

    async def existing_record(self) -> Record | None:
        return next((r for name, _, r in self.store.specs() if name == self.cdi_name), None)

    async def check(self) -> Record:
        raise RetryLaterError("its pod has just ended")

    async def specs(self, held: Record) -> Sequence[WantedSpec]:
        return [WantedSpec(self.cdi_name, held)]


class SpecRepair:
    """Writes specs and limiters again where they are damaged, or the driver has changed."""

    def __init__(self, context: AgentContext, preparer: Preparer) -> None:
        self._inventory = context.inventory
        self._ledger = context.ledger
        self._changes = context.changes
        self._preparer = preparer
        # By CDI name: the driver and its instances at the last write.
        self._written: dict[str, object] = {}
        # By CDI name: its record, its folder, and the stamp that this had when it was last whole.
        self._whole: dict[str, tuple[Record, Path, object]] = {}
        self._problems: set[str] = set()
        self._tripwire = Tripwire()
        # The driver and the cards for which the last round found all well, and until when.
        self._well_for: object = None
        self._well_until = 0.0

    async def run(self, is_needed: Callable[[], bool]) -> None:
        """It isn't needed while the kubelet calls before every start."""
        await self._changes.until(is_needed)
        await reconcile(self._round)

    async def _round(self) -> float:
        if not self._inventory.driver:
            self._written.clear()
            self._well_for = None
            return _SECONDS / 4
        node, now = self._inventory.node, time.monotonic()
        hardware = node.driver_version, node.cards
        if hardware != self._well_for or now >= self._well_until or self._tripwire.tripped():
            # Armed first, so that what happens during the round brings another.
            self._tripwire.arm(watched := self._folders())
            await self._repair_all()
            is_well = not self._problems and all(whole for _, _, whole in self._whole.values())
            self._well_for = hardware if is_well and self._folders() <= watched else None
            self._well_until = now + _THOROUGH_SECONDS
        return _SECONDS

    def _folders(self) -> set[Path]:
        hook = self._preparer.hook.folder
        shares = {folder for _, folder, _ in self._whole.values()}
        return {self._ledger.store.folder, *shares, *([hook] if hook else [])}

    async def _repair_all(self) -> None:
        problems, store = set[str](), self._ledger.store
        try:
            async with self._ledger.mutex():
                specs = store.specs()
                if specs:
                    self._preparer.write_driver_spec()
                self._whole = {
                    name: self._repair_limiter(name, owner, record)
                    for name, owner, record in specs
                    if record.shares
                }
        except OSError as error:
            problems.add(str(error))
        specs = store.specs()
        self._written = {name: self._written.get(name) for name, _, _ in specs}
        for name, owner, record in specs:
            version = self._version(record)
            if version is None or self._written[name] != version:
                try:
                    await self._preparer.prepare(_RepairRequest(store, name, owner))
                    self._written[name] = version
                except RETRYABLE as error:
                    problems.add(str(error))
        for problem in problems - self._problems:
            _log.warning("a container's files were not mended: %s", problem)
        self._problems = problems

    def _repair_limiter(self, name: str, owner: str, record: Record) -> tuple[Record, Path, object]:
        known, folder, whole = self._whole.get(name, (None, None, None))
        before = stamp(folder) if folder else None
        if folder and whole and before == whole and known == record:
            return record, folder, whole
        folder = provide_limiter(self._ledger.folders, owner, record)
        # Only a folder that needed nothing is known to be whole.
        return record, folder, before if before == stamp(folder) else None

    def _version(self, record: Record) -> object:
        """What its spec depends on. None while one of its instances has yet to be made."""
        node, uuids = self._inventory.node, record.grant.uuids
        cards = [card for card in node.cards if card.uuid in uuids]
        if set(filter(parse_id, uuids)) - {card.uuid for card in cards if card.exists}:
            return None
        # A reset or a change of mode can give a card's number to another.
        return node.driver_version, [(card.minor, card.mig) for card in cards]
