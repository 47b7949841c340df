"""Each card's faults: what the driver shows now, and the Xids that it has announced."""

import logging
import os
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Final, Literal

import msgspec
from msgspec.structs import replace

from gpuallot.agent.watching import HUNG, CardWatch
from gpuallot.files.atomic import write_atomically
from gpuallot.model.cards import Card
from gpuallot.model.config import Config
from gpuallot.model.health import (
    HUNG_FAULT,
    LOST_FAULT,
    Fault,
    History,
    Recovery,
    Table,
    Vitals,
    faults_of,
    unreadable_items,
)
from gpuallot.model.objects import Value
from gpuallot.model.text import quoted

_log = logging.getLogger(__name__)

_BOOT_ID: Final = Path("/proc/sys/kernel/random/boot_id")
_VARIABLES: Final = ("DP_DISABLE_HEALTHCHECKS", "DP_ENABLE_HEALTHCHECKS")
_MAX_NOTICES: Final = 100


class _Saved(Value, frozen=True):
    version: Literal[1]
    boot: str
    cards: dict[str, History]


class Health:
    def __init__(self, config: Config, watch: CardWatch) -> None:
        values = [os.environ.get(name, "") for name in _VARIABLES]
        for name, value in zip(_VARIABLES, values, strict=True):
            for item in unreadable_items(value):
                _log.warning("not an Xid, so skipped variable=%s item=%s", name, quoted(item))
        self.table = Table.of(config.health.needs.by_fault(), *values)
        # By UUID.
        self.faults: dict[str, tuple[Fault, ...]] = {}
        self.xid_counts: Counter[tuple[str, int]] = Counter()
        # Xids that leave their card open, until they have been announced.
        self.notices: deque[tuple[str, Fault]] = deque(maxlen=_MAX_NOTICES)
        self._watch = watch
        self._file = Path(config.agent.state_dir) / "health.json"
        self._boot = _BOOT_ID.read_text().strip()
        self._histories = self._load()
        self._unsaved = False
        self.last_xids = {uuid: past.xids[-1] for uuid, past in self._histories.items()}

    def see_xid(self, uuid: str, number: int) -> bool:
        """True if this Xid is news that may change the card's state."""
        fault, look = self.table.xid(number), self._watch.looks.get(uuid)
        # What only a reboot or a repair mends is no one instance's, whichever met it first.
        if look and fault.recovery.rank >= Recovery.REBOOT.rank:
            uuid = look.card.gpu_uuid
        self.xid_counts[uuid, number] += 1
        self.last_xids[uuid] = number
        history = self._histories.get(uuid, History())
        if fault.recovery.closes:
            self._remember(uuid, history.after_xid(number))
            self._assess(uuid)
            return number not in history.xids
        if fault.recovery is Recovery.RESTART and (uuid, fault) not in self.notices:
            self.notices.append((uuid, fault))
        return False

    def see_looks(self, uuids: Iterable[str]) -> None:
        self.faults = {}
        for uuid in uuids:
            history = self._histories.get(uuid, History())
            if look := self._watch.looks.get(uuid):
                self._remember(uuid, history.after(look.vitals))
            elif (silence := self._watch.silence_of(uuid)).lost or silence.needs_reset:
                self._remember(uuid, history.after(None))
            self._assess(uuid)
        # Again each time, in case the disk was full or the file has been damaged.
        if self._histories or self._unsaved:
            self._save()

    def forget(self, uuid: str) -> None:
        self._remember(uuid, History())
        if uuid in self.faults:
            self._assess(uuid)

    def faults_on(self, card: Card) -> tuple[Fault, ...]:
        """Its own and, for a MIG instance, its GPU's. The gravest first."""
        own = self.faults.get(card.uuid, ())
        if not card.mig:
            return own
        both = dict.fromkeys((*own, *self.faults.get(card.mig.parent, ())))
        return tuple(
            sorted(both, key=lambda fault: (-fault.recovery.rank, "xid" not in fault.name))
        )

    def judged(self, card: Card) -> Card:
        gravest = next(iter(self.faults_on(card)), None)
        if gravest is None or not gravest.recovery.closes:
            return card
        return replace(card, healthy=False, fault=gravest.words, recovery=gravest.recovery.value)

    def _assess(self, uuid: str) -> None:
        look, history = self._watch.looks.get(uuid), self._histories.get(uuid, History())
        faults = faults_of(self.table, history, look.vitals if look else Vitals())
        if look is None:
            silence = self._watch.silence_of(uuid)
            lost = (
                replace(LOST_FAULT, recovery=Recovery.RESET) if silence.needs_reset else LOST_FAULT
            )
            faults = (HUNG_FAULT if silence is HUNG else lost, *faults)
        self.faults[uuid] = faults

    def _remember(self, uuid: str, history: History) -> None:
        if history == self._histories.get(uuid, History()):
            return
        self._histories[uuid] = history
        if not history.xids:
            del self._histories[uuid]
            self.last_xids.pop(uuid, None)
        self._save()

    def _save(self) -> None:
        try:
            write_atomically(
                self._file, msgspec.json.encode(_Saved(1, self._boot, self._histories))
            )
        except OSError as error:
            if not self._unsaved:
                _log.warning("the cards' Xids were not saved: %s", error)
            self._unsaved = True
        else:
            self._unsaved = False

    def _load(self) -> dict[str, History]:
        try:
            saved = msgspec.json.decode(self._file.read_bytes(), type=_Saved)
        except FileNotFoundError:
            return {}
        except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            _log.warning("the saved Xids were ignored path=%s: %s", self._file, error)
            return {}
        # A reboot resets every card.
        return {u: h for u, h in saved.cards.items() if h.xids} if saved.boot == self._boot else {}
