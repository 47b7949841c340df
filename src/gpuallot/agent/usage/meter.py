"""Keep each pod's count of granted, busy and idle time, through restarts of the agent."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from typing import Final, Literal

import msgspec

from gpuallot.agent.context import AgentContext
from gpuallot.agent.usage.sampler import UsageSampler, UsageSnapshot
from gpuallot.agent.usage.stakes import Stakes
from gpuallot.daemon import Changes, reconcile
from gpuallot.files.state import StateFile
from gpuallot.kube.client import KubeError
from gpuallot.kube.finishes import finished_at
from gpuallot.model.metering import CardSight, PodCount, identity_of
from gpuallot.model.objects import Value
from gpuallot.model.pod import Pod
from gpuallot.model.tally import PodTally
from gpuallot.model.team_sums import TeamSums
from gpuallot.model.timestamps import epoch_seconds
from gpuallot.model.use import Use

_log = logging.getLogger(__name__)

_FILE: Final = "meter.json"
_SAVE_SECONDS: Final = 15.0
# Control may be away for this long, and still book the pods that ended meanwhile.
_KEEP_SECONDS: Final = 3600.0
# Well within what the API server takes in one object.
_ENDED_BYTES: Final = 400_000
# A pod's limiters are read with every reading while it is this young, or has been quiet for less.
_ATTENTIVE_SECONDS: Final = 30.0
_ASK_SECONDS: Final = 3.0


class _Saved(Value, frozen=True):
    version: Literal[1]
    saved_at: float
    counts: dict[str, PodCount] = {}
    ended: tuple[PodTally, ...] = ()


class Meter:
    """Keeps `counts` of the pods that hold cards, and the final tallies of those that did."""

    def __init__(self, context: AgentContext, usage: UsageSampler) -> None:
        self._context = context
        self._usage = usage
        self._stakes = Stakes(context)
        self._file = StateFile(context.state_dir / _FILE, _Saved)
        saved = self._file.load() or _Saved(1, 0)
        # By the kubelet's UID of the pod.
        self.counts = dict(saved.counts)
        # The oldest first.
        self.ended = saved.ended
        # Of the pods in `counts`, as the file has them. A crash can't set these back.
        self.saved = {uid: count.tally() for uid, count in self.counts.items()}
        self.teams = TeamSums()
        for count in self.counts.values():
            self.teams.start(count)
            count.resume()
        # Notified after each reading, and when a pod ends.
        self.changes = Changes()
        # Until the node's pods and cards are known: when an earlier agent last saw them.
        self._away_since: float | None = saved.saved_at
        self._limiters_due = self._save_due = 0.0
        self._saving = asyncio.Lock()
        self._writing = threading.Lock()
        # A pod that fails at once is released before the next reading.
        context.ledger.before_release.append(self._hear_last)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(reconcile(self._follow, on=self._context.changes))
                tasks.create_task(reconcile(self._read, on=self._usage.changes, wait_first=True))
                tasks.create_task(reconcile(self._save_if_due, on=self.changes, wait_first=True))
        finally:
            if self.counts or self.ended:
                self._write(self._state())

    async def checkpoint(self) -> tuple[PodTally, ...]:
        """Every tally, once it is on disk, so that no figure that is published ever goes down."""
        async with self._saving:
            tallies, ended = {uid: c.tally() for uid, c in self.counts.items()}, self.ended
            self._save_due = time.monotonic() + _SAVE_SECONDS - 1
            if tallies or ended or self.saved:
                await asyncio.to_thread(self._write, self._state())
            self.saved = tallies
        return (*tallies.values(), *ended)

    async def _save_if_due(self) -> None:
        if (self.counts or self.saved) and time.monotonic() >= self._save_due:
            await self.checkpoint()

    def _state(self) -> msgspec.Raw:
        """Encoded here, since the counts go on changing while a thread writes them."""
        at = self._context.client.now() if self._away_since is None else self._away_since
        return msgspec.Raw(msgspec.json.encode(_Saved(1, at, self.counts, self.ended)))

    def _write(self, state: msgspec.Raw) -> None:
        with self._writing:
            self._file.save(state)

    async def _follow(self) -> None:
        """Start and end counts as pods come and go."""
        pods = self._context.pods
        if not pods.informer.synced.is_set():
            return
        now = self._context.client.now()
        for uid, pod, stake in self._stakes.changed():
            if count := self.counts.get(uid):
                # A card that has dropped off the node's list is still granted.
                if stake.cards.keys() >= count.stake.cards.keys():
                    count.stake = stake
            elif stake.cards:
                started_at = self._start_of(pod, now)
                self.counts[uid] = count = PodCount(identity_of(pod, started_at), stake, started_at)
                count.skip_to(now)
                self.teams.start(count)
        gone = {uid: count for uid, count in self.counts.items() if uid not in pods.by_uid}
        if self._away_since is None:
            ends = [now] * len(gone)
        else:
            ends = await asyncio.gather(*map(self._end_unseen, gone.values()))
        for uid, at in zip(gone, ends, strict=True):
            self._end(uid, min(at, now))
        if self._context.setup.node.cards:
            self._away_since = None

    def _start_of(self, pod: Pod, now: float) -> float:
        if self._away_since is None:
            return now
        bound = pod.scheduled.last_transition_time or pod.metadata.creation_timestamp
        return min(now, max(self._away_since, epoch_seconds(bound) or now))

    async def _end_unseen(self, count: PodCount) -> float:
        """When a pod ended while no agent ran. One that was deleted has left no sign of that."""
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                at = await finished_at(self._context.client, count.identity)
        except (KubeError, TimeoutError) as error:
            _log.warning("end not found pod_uid=%s: %r", count.identity.uid, error)
            at = None
        return at or count.counted_at

    def _end(self, uid: str, at: float) -> None:
        self._hear(uid)
        count = self.counts.pop(uid)
        kept, room = [], _ENDED_BYTES
        for tally in (count.end(at), *reversed(self.ended)):
            room -= len(msgspec.json.encode(tally))
            if room >= 0:
                kept.append(tally)
        self.ended = tuple(reversed(kept))
        self.teams.end(count)
        self.changes.notify()

    async def _read(self) -> None:
        snapshot, pods = self._usage.latest, self._context.pods.by_uid
        now = self._context.client.now()
        # Under MPS the driver puts all work down to the server.
        by_server = any(each.strategy == "mps" for each in self._context.setup.node.sharing)
        sights = sights_of(snapshot, sampled=not by_server)
        if all_due := time.monotonic() >= self._limiters_due:
            interval = self._context.config.metrics.interval_seconds
            self._limiters_due = time.monotonic() + interval - 1
        for uid, count in self.counts.items():
            # One that isn't among the pods may have ended while the agent was away.
            if pod := pods.get(uid):
                running = pod.status.phase == "Running"
                count.read(sights, uid, now=now, span=snapshot.seconds, running=running)
                young = now - count.identity.started_at < _ATTENTIVE_SECONDS
                if all_due or young or 0 < count.quiet_seconds < _ATTENTIVE_SECONDS:
                    self._hear(uid)
                if all_due:
                    count.relabel(pod)
        if self.ended and self.ended[0].counted_at < now - _KEEP_SECONDS:
            self.ended = tuple(t for t in self.ended if t.counted_at >= now - _KEEP_SECONDS)
        self.changes.notify()

    def _hear(self, uid: str) -> None:
        count = self.counts[uid]
        for name, said in self._stakes.limiter_counts(uid, count.stake.containers).items():
            count.hear(name, said)

    def _hear_last(self, owner: str) -> None:
        for uid, count in self.counts.items():
            if owner in self._stakes.owners(uid, count.stake.containers):
                self._hear(uid)


def sights_of(snapshot: UsageSnapshot, *, sampled: bool = True) -> dict[str, CardSight]:
    """By UUID, for the cards that gave a reading. Pods are under the kubelet's UIDs."""
    sights = {}
    for uuid, totals in snapshot.totals.items():
        on_card = snapshot.cards[uuid]
        # Each process's figure is a mean of its own samples, so together they can pass 100.
        scale = 100 / max(100, sum(use.compute for use in on_card.values()))
        uses: dict[str, dict[str, Use]] = defaultdict(dict)
        for id_, use in on_card.items():
            if container := snapshot.containers.get(id_):
                own, name = uses[container.pod_uid], container.name
                scaled = use if scale == 1 else Use(use.memory_mib, use.compute * scale)
                own[name] = own[name] + scaled if name in own else scaled
        sights[uuid] = CardSight(
            uses,
            sampled=sampled and uuid not in snapshot.unsampled,
            sized=totals.by_process,
            traced=uuid not in snapshot.unseen,
        )
    return sights
