"""The agent's hold on the driver: a look at each card in its own lane, and letting cards go.

A card can't be reset while any process has it open, and NVML closes cards only all at once. So to
let one go, NVML is shut down and opened again without it, and a brief process takes the looks.
NVIDIA's driver 580 opens either every card or none, so there it is all of them that are let go.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Final, TypeAlias, TypeVar

from gpuallot.model.config import Config
from gpuallot.nvml import Listing, Nvml, NvmlError
from gpuallot.nvml.events import XidEvent, XidListener
from gpuallot.nvml.lanes import Lanes, Rounds
from gpuallot.nvml.looks import CardReading, Looker, Silence

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_Answer: TypeAlias = tuple[float, CardReading | Silence]

# The lane of calls that concern no one card.
SYSTEM: Final = "system"
HUNG: Final = Silence("no answer")
# How long the cards that have answered wait for those that have not.
PATIENCE_SECONDS: Final = 1.0
_XID_WAIT_SECONDS: Final = 1.0


class CardWatch:
    """Keeps NVML open, and the latest reading of each card in `looks`."""

    def __init__(self, config: Config, fields: Collection[str]) -> None:
        self.lanes = Lanes()
        self.nvml = Nvml()
        self.xids = XidListener()
        # By UUID: the GPUs that answer with their MIG instances, and where each was last seen.
        self.looks: dict[str, CardReading] = {}
        self.indices: dict[str, int] = {}
        # By index.
        self.silences: dict[int, Silence] = {}
        # By time.monotonic(): when the look or the silence that stands was asked for.
        self.read_at: dict[int, float] = {}
        self.released: frozenset[int] = frozenset()
        self._config = config.health
        self._looker = partial(
            Looker, fields=fields, seconds=config.metrics.interval_seconds, xids=self.xids
        )
        self._lookers: dict[int, Looker] = {}
        self._rounds: Rounds[_Answer] = Rounds(self.lanes)
        self._answers: dict[int, CardReading | Silence] = {}
        self._probe_due = 0.0
        self._count = 0
        self._opens_some = True

    async def look(self, library: Path, count: int) -> None:
        self._count, calls = count, self._calls(library, count)
        new = calls.keys() - self._answers.keys() - self.silences.keys()
        seconds = self._config.hung_seconds if new else PATIENCE_SECONDS
        answers = dict(self._answers)
        for index, (began, answer) in (await self._rounds.ask(calls, seconds)).items():
            self.read_at[index], answers[index] = began, answer
        self._answers = {index: answer for index, answer in answers.items() if index < count}
        looks, silences = {}, {}
        for index in range(count):
            hung = self.lanes.busy_seconds(index) >= self._config.hung_seconds
            answer = HUNG if hung else self._answers.get(index, HUNG)
            if isinstance(answer, CardReading):
                for each in (answer, *(answer.instances or ())):
                    looks[each.card.uuid], self.indices[each.card.uuid] = each, index
                continue
            silences[index] = answer
            if self.silences.get(index) != answer:
                _log.warning("card doesn't answer index=%d: %s", index, answer.error)
        self.looks, self.silences = looks, silences

    @property
    def gpus(self) -> list[CardReading]:
        return [look for look in self.looks.values() if not look.card.mig]

    def silence_of(self, uuid: str) -> Silence:
        """After a restart a silent card's index isn't known, but it is one of the silent ones."""
        known = self.silences.get(self.indices.get(uuid, -1))
        return known or next(iter(self.silences.values()), Silence("not listed"))

    def if_held(self, uuid: str, call: Callable[[int], _T | None]) -> _T | None:
        """In the card's lane: call with its index, unless the card has been let go."""
        index = self.indices[uuid]
        return None if index in self.released else call(index)

    def probe_soon(self) -> None:
        self._probe_due = 0

    async def release(self, library: Path, uuids: Collection[str]) -> bool:
        """Let go of those of these GPUs that nothing runs on. True if that changed anything."""
        wanted = frozenset(self.indices[uuid] for uuid in uuids if self._is_free(uuid))
        if not self._opens_some and len(wanted) < self._count:
            wanted = frozenset()
        if wanted == self.released:
            return False
        before, self.released = self.released, wanted
        kept = {self.indices[look.card.uuid]: look.card.uuid for look in self.gpus}
        kept = {index: uuid for index, uuid in kept.items() if index not in wanted | before}
        reopen = partial(self._reopen, library, kept)
        # Also to take a card back: after a reset, its old handle may mean nothing.
        if not await self.lanes.submit(SYSTEM, self.lanes.alone, reopen):
            self.released = before & wanted
            return False
        _log.info("cards let go indices=%s", ",".join(map(str, sorted(self.released))) or "none")
        self._probe_due = time.monotonic() + self._config.probe_seconds
        return True

    def close(self) -> None:
        """In the system lane. It does nothing while a call hangs, which a shutdown would join."""
        self.lanes.alone(self._shut)

    async def listen(
        self, on_xid: Callable[[str, int], None], on_trouble: Callable[[], None]
    ) -> None:
        """`on_xid` gets the UUID of each card that the Xid has struck."""
        failing, wait = False, partial(self.xids.next_event, _XID_WAIT_SECONDS)

        def goes_on() -> bool:
            return self.xids.listening and not failing

        while True:
            if not self.xids.listening:
                await asyncio.sleep(_XID_WAIT_SECONDS / 4)
                continue
            try:
                event = await self.lanes.poll("xids", wait, as_long_as=goes_on)
            except NvmlError as error:
                # One lost card can fail the wait, so the looks say which cards are to blame.
                if not failing:
                    _log.warning("Xids are not heard: %s", error)
                    on_trouble()
                failing = True
                await asyncio.sleep(_XID_WAIT_SECONDS)
                continue
            failing = False
            if event:
                for uuid in self.struck(event):
                    on_xid(uuid, event.number)

    def struck(self, event: XidEvent) -> list[str]:
        """The UUID of each MIG instance that the Xid is put down to, or the GPU's."""
        look = self.looks.get(event.uuid)
        instances = [
            each.card.uuid
            for each in (look and look.instances) or ()
            if each.card.mig
            and each.card.mig.gpu_instance == event.gpu_instance
            and event.compute_instance in (None, each.card.mig.compute_instance)
        ]
        # An instance that hasn't been seen yet can't be told apart from its neighbours.
        return instances or [event.uuid]

    def _calls(self, library: Path, count: int) -> dict[int, Callable[[], _Answer]]:
        probing = time.monotonic() >= self._probe_due
        if probing and self.released:
            self._probe_due = time.monotonic() + self._config.probe_seconds
        for index in range(len(self._lookers), count):
            self._lookers[index] = self._looker(index)
        due = (index for index in range(count) if probing or index not in self.released)
        return {index: partial(self._look, library, index) for index in due}

    def _look(self, library: Path, index: int) -> _Answer:
        began, looker = time.monotonic(), self._lookers[index]
        return began, looker.probe(library) if index in self.released else looker.look()

    def _is_free(self, uuid: str) -> bool:
        if look := self.looks.get(uuid):
            return not look.has_processes
        # A card that is being reset doesn't answer either.
        index = self.indices.get(uuid)
        return index is not None and (index in self.released or self.silence_of(uuid).needs_reset)

    def _shut(self) -> None:
        self.xids.close()
        for looker in list(self._lookers.values()):
            looker.close()
        self.nvml.close()

    def _reopen(self, library: Path, kept: dict[int, str]) -> None:
        if self.released and self._opens(library, kept, attach=False):
            return
        # Rather a card that can't be reset than its neighbours taken for lost.
        wanted, self.released = self.released, frozenset()
        # If this fails too, it is the cards that have changed, and a later try may succeed.
        if self._opens(library, kept, attach=True) and wanted:
            _log.warning("this driver can't open only some cards; to reset one, cordon them all")
            self._opens_some = False

    def _opens(self, library: Path, kept: dict[int, str], *, attach: bool) -> bool:
        self._shut()
        try:
            reached = self.nvml.listing(library, attach=attach).cards
        except NvmlError:
            return False
        if not reached and len(self.released) < self._count:
            return False
        # A look also registers its card for Xids again.
        found = {uuid: self._lookers[index].look() for index, uuid in kept.items()}
        return all(
            a.card.uuid == u if isinstance(a, CardReading) else a.lost for u, a in found.items()
        )

    def listing(self, library: Path) -> Listing:
        """In the system lane. Raises NvmlError."""
        found = self.nvml.listing(library, attach=not self.released)
        return found._replace(cards=self._count) if self.released and not found.cards else found
