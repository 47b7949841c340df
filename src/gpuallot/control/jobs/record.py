"""Keep the line's record on control's Lease, for the next leader and for people's commands."""

import asyncio
import logging
from collections.abc import Callable
from typing import Final

import msgspec

from gpuallot.control.jobs.attempt import Attempt
from gpuallot.control.jobs.attempts import Attempts
from gpuallot.daemon import Retry, reconcile
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.eviction import Notice
from gpuallot.model import names
from gpuallot.model.line_record import (
    NO_RECORD,
    Eviction,
    KeptRoom,
    LineRecord,
    read_record,
    write_record,
)
from gpuallot.model.objects import Lease
from gpuallot.model.published import CONTROL_LEASE
from gpuallot.scheduling.line.types import Kept

_log = logging.getLogger(__name__)

_ROUND_SECONDS: Final = 1.0
# An object's annotations can have 256 KiB, and the settings are there too.
_MAX_CHARACTERS: Final = 200_000
_NO_NOTICE: Final = Notice(reason="", why="", avoid="")


class Record:
    """Reads the record when a term begins, and writes it when it changes."""

    def __init__(
        self, *, client: Client, namespace: str, attempts: Attempts, kept: Callable[[], Kept | None]
    ) -> None:
        self._client = client
        self._path = f"{paths.leases(namespace)}/{CONTROL_LEASE}"
        self._attempts = attempts
        self._kept = kept
        self._writing = asyncio.Lock()
        self._stored: str | None = None
        self.found: LineRecord = NO_RECORD

    async def load(self) -> None:
        """Set `found` to what the last leader wrote. Without it, jobs are only planned anew."""
        self.found, self._stored = NO_RECORD, ""
        try:
            raw = await self._client.find(self._path)
            annotations = msgspec.json.decode(raw, type=Lease).metadata.annotations if raw else {}
            self._stored = annotations.get(names.ROOM_FOR)
            self.found = read_record(annotations)
        except (KubeError, ValueError) as error:
            _log.warning("the last leader's evictions are unknown: %s", error)

    async def save(self) -> None:
        """Raises KubeError."""
        async with self._writing:
            text = self._text()
            if text != self._stored:
                # Unknown, if no answer comes.
                self._stored = ""
                patch = {"metadata": {"annotations": {names.ROOM_FOR: text}}}
                await self._client.merge(self._path, patch)
                self._stored = text

    async def run(self) -> None:
        retry = Retry(errors=(KubeError,), log=_log, message="line not recorded: %s", seconds=5)
        await reconcile(self.save, every=_ROUND_SECONDS, wait_first=True, retry=retry)

    def _text(self) -> str | None:
        kept = self._kept()
        room = kept and KeptRoom(kept.job.key, tuple(sorted(kept.nodes)), kept.until)
        evictions = tuple(_eviction(each) for each in self._attempts if each.is_paid)
        text = write_record(evictions, room)
        while text and evictions and len(text) > _MAX_CHARACTERS:
            evictions = evictions[: len(evictions) // 2]
            text = write_record(evictions, room)
        return text


def _eviction(attempt: Attempt) -> Eviction:
    """A victim that was leaving anyway has the empty reason."""
    told = {uid: attempt.reasons.get(uid, _NO_NOTICE) for uid in attempt.victims}
    numbers = {reason: number for number, reason in enumerate(dict.fromkeys(told.values()))}
    return Eviction(
        job=attempt.job.key,
        members={uid: seat.info.node for uid, seat in attempt.seats.items()},
        victims={uid: numbers[reason] for uid, reason in told.items()},
        reasons=tuple(notice.message for notice in numbers),
        events=tuple(notice.reason for notice in numbers),
    )
