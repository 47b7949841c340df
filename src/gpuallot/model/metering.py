"""Count a pod's time on its cards from the driver's readings.

Time with no reading is granted, and neither busy nor idle. Only the driver can show that a pod is
idle. A change in its memory, or a launch that its limiter counts or holds back, shows that it
is not.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.objects import OwnerReference
from gpuallot.model.pod import Pod
from gpuallot.model.stake import Stake
from gpuallot.model.tally import CardSeconds, ContainerTally, PodTally, compute_bin
from gpuallot.model.usage import CARD
from gpuallot.model.use import Use

# A shorter pause is part of a pod's work.
_LEAST_IDLE_SECONDS: Final = 8.0
# After longer than this with no reading, a pod may have done a whole job unseen.
_LONGEST_GAP_SECONDS: Final = 120.0
# One reading is a poll of too few votes to stand alone in the histogram.
_BIN_SECONDS: Final = 8.0
# Readings are timed by another clock than the count, and moments before it.
_JITTER_SECONDS: Final = 0.5
# What tenants write must not make the node's report too large, or invalid.
_LABEL_CHARACTERS: Final = 2048
_NAME_CHARACTERS: Final = 253
_LARGEST: Final = 2**31 - 1
_NOTHING: Final = CardSeconds()


class CardSight(NamedTuple):
    """What one reading shows of one card."""

    # By pod, and then by container. Compute adds up to 100 at most.
    uses: Mapping[str, Mapping[str, Use]]
    # Whether the driver says which process computes, and how much memory each holds.
    sampled: bool = True
    sized: bool = True
    # Whether every process was traced to its container, or to the host.
    traced: bool = True


class LimiterCount(NamedTuple):
    """What the limiter says of one container, over all of its cards."""

    refusals: int = 0
    throttled_seconds: float = 0
    peak_mib: int = 0
    wanted_mib: int = 0
    launches: int = 0


class ContainerCount(Struct, rename="camel", omit_defaults=True, gc=False):
    """The running figures of one container."""

    peak_mib: int | None = None
    compute_seconds: list[float] = []
    refusals: int = 0
    wanted_mib: int = 0
    launches: int = 0
    throttled_seconds: float = 0
    # Of the readings that are not in the histogram yet: their length, and percent times seconds.
    open_seconds: float = 0
    open_work: float = 0

    def add_compute(self, percent: float, seconds: float) -> None:
        self.open_seconds += seconds
        self.open_work += percent * seconds
        if self.open_seconds >= _BIN_SECONDS:
            self.close_bin()

    def close_bin(self) -> None:
        if self.open_seconds > 0:
            index = compute_bin(round(self.open_work / self.open_seconds, 6))
            self.compute_seconds += [0.0] * (index + 1 - len(self.compute_seconds))
            self.compute_seconds[index] += self.open_seconds
        self.open_seconds = self.open_work = 0

    def tally(self, sizes: ContainerTally) -> ContainerTally:
        return replace(
            sizes,
            peak_mib=self.peak_mib,
            compute_seconds=tuple(round(seconds, 1) for seconds in self.compute_seconds),
            refusals=self.refusals,
            wanted_mib=self.wanted_mib,
        )


class PodCount(Struct, rename="camel", omit_defaults=True, gc=False):
    """The running figures of one pod. They change in place, since every reading changes them."""

    # Who the pod is, and when it started. It has no figures.
    identity: PodTally
    stake: Stake
    counted_at: float
    # By the GPU's model.
    seconds: dict[str, CardSeconds] = {}
    containers: dict[str, ContainerCount] = {}
    # Measured since its last work.
    quiet_seconds: float = 0
    # For how long, up to now, readings have been missing. None before an agent's first.
    gap_seconds: float | None = None
    # By card UUID, at its last reading.
    memory_mib: dict[str, int] = {}

    @property
    def idle_seconds(self) -> float | None:
        if self.gap_seconds != 0:
            return None
        return self.quiet_seconds if self.quiet_seconds >= _LEAST_IDLE_SECONDS else 0.0

    @property
    def was_refused(self) -> bool:
        return any(own.refusals for own in self.containers.values())

    def relabel(self, pod: Pod) -> None:
        """Follow the pod's labels and owner, which can change while it runs."""
        fresh = identity_of(pod, self.identity.started_at)
        self.identity = replace(self.identity, labels=fresh.labels, owner=fresh.owner)

    def resume(self) -> None:
        """After it was stored. Nothing is known of the pod until the next reading."""
        self.gap_seconds = self.gap_seconds or None

    def skip_to(self, now: float) -> None:
        """Count the time up to now as granted and unmeasured."""
        seconds = now - self.counted_at
        if seconds <= 0:
            return
        self.counted_at = now
        for card in self.stake.cards.values():
            granted = seconds * card.held / CARD
            self._add(card.model, CardSeconds(granted, 0, granted))
        self._miss(seconds)

    def read(
        self, sights: Mapping[str, CardSight], key: str, *, now: float, span: float, running: bool
    ) -> None:
        """Count the time up to now by a reading that covers `span`. `key` is the pod's in it."""
        if now - self.counted_at > span + _JITTER_SECONDS:
            self.skip_to(now - span)
        seconds = now - self.counted_at
        if seconds <= 0:
            # The clock was set back. That time has been counted, and now shows nothing.
            self._miss(span)
            return
        self.counted_at = now
        worked, blind, computes = not running, False, dict[str, float]()
        for uuid, card in self.stake.cards.items():
            sight, granted = sights.get(uuid), seconds * card.held / CARD
            if sight is None:
                self._add(card.model, CardSeconds(granted, 0, granted))
                blind = True
                continue
            uses = sight.uses.get(key, {})
            percent = sum(use.compute for use in uses.values()) if sight.sampled else 0
            # A pod with no process on a card does no work there, whatever else the driver omits.
            known = percent or (sight.traced and (sight.sampled or (sight.sized and not uses)))
            busy = seconds * percent / 100 * card.size / CARD
            self._add(card.model, CardSeconds(granted, busy, 0 if known else granted))
            moved = self._note(uuid, uses, sight, computes if known else {})
            worked, blind = worked or moved or percent > 0, blind or not known
        for name, percent in computes.items():
            self._container(name).add_compute(percent, seconds)
        if worked:
            self.quiet_seconds, self.gap_seconds = 0, 0
        elif blind:
            self._miss(seconds)
        else:
            self.quiet_seconds, self.gap_seconds = self.quiet_seconds + seconds, 0

    def hear(self, name: str, said: LimiterCount) -> None:
        """Take in what a container's limiter has counted, which the container may have forged."""
        own, granted_mib = self._container(name), self.stake.containers[name].granted_mib
        refusals = min(said.refusals, _LARGEST)
        # A share that is held back wants the card, although the driver sees no work.
        tried = (said.launches, said.throttled_seconds) != (own.launches, own.throttled_seconds)
        if tried or refusals > own.refusals:
            self.quiet_seconds = 0
        own.launches, own.throttled_seconds = said.launches, said.throttled_seconds
        own.refusals = max(own.refusals, refusals)
        own.wanted_mib = max(own.wanted_mib, min(said.wanted_mib, _LARGEST))
        if said.peak_mib:
            own.peak_mib = max(own.peak_mib or 0, min(said.peak_mib, granted_mib))

    def end(self, at: float) -> PodTally:
        """The pod's final figures."""
        self.skip_to(at)
        for own in self.containers.values():
            own.close_bin()
        return replace(self.tally(), ended=True, idle_seconds=None)

    def tally(self) -> PodTally:
        held: dict[str, int] = {}
        for card in self.stake.cards.values():
            held[card.model] = held.get(card.model, 0) + card.held
        idle = self.idle_seconds
        return replace(
            self.identity,
            counted_at=round(self.counted_at, 3),
            held=held,
            seconds={
                model: CardSeconds(round(s.granted, 4), round(s.busy, 4), round(s.unmeasured, 4))
                for model, s in self.seconds.items()
            },
            idle_seconds=idle and round(idle, 1),
            containers={
                name: self._container(name).tally(sizes)
                for name, sizes in self.stake.containers.items()
            },
        )

    def _add(self, model: str, more: CardSeconds) -> None:
        self.seconds[model] = self.seconds.get(model, _NOTHING) + more

    def _miss(self, seconds: float) -> None:
        self.gap_seconds = (self.gap_seconds or 0) + seconds
        if self.gap_seconds > _LONGEST_GAP_SECONDS:
            self.quiet_seconds = 0

    def _container(self, name: str) -> ContainerCount:
        if name not in self.containers:
            self.containers[name] = ContainerCount()
        return self.containers[name]

    def _note(
        self, uuid: str, uses: Mapping[str, Use], sight: CardSight, computes: dict[str, float]
    ) -> bool:
        """Raise peaks, and `computes`, to the use of this card. True if its memory has moved."""
        by_holder: dict[str, Use] = {}
        for name, use in uses.items():
            holder = (
                self.stake.lenders[name].get(uuid, name) if name in self.stake.lenders else name
            )
            if holder in self.stake.containers:
                by_holder[holder] = by_holder[holder] + use if holder in by_holder else use
        for holder, use in by_holder.items():
            computes[holder] = max(computes.get(holder, 0), use.compute)
            if sight.sized:
                own = self._container(holder)
                own.peak_mib = max(own.peak_mib or 0, use.memory_mib)
        if not (sight.sized and sight.traced):
            return False
        before = self.memory_mib.get(uuid, 0)
        self.memory_mib[uuid] = sum(use.memory_mib for use in uses.values())
        return self.memory_mib[uuid] != before


def identity_of(pod: Pod, started_at: float) -> PodTally:
    """A tally with no figures."""
    owner = next((each for each in pod.metadata.owner_references if each.controller), None)
    return PodTally(
        uid=pod.uid,
        namespace=pod.namespace,
        name=pod.name,
        started_at=round(started_at, 3),
        counted_at=round(started_at, 3),
        labels=_bounded(pod.metadata.labels),
        owner=owner and _cut(owner),
    )


def _bounded(labels: dict[str, str]) -> dict[str, str]:
    """All of them as a rule; otherwise our own, and then the shortest."""
    kept, room = {}, _LABEL_CHARACTERS
    for key in sorted(labels, key=lambda key: (key != names.QUEUE, len(key + labels[key]), key)):
        room -= len(key + labels[key])
        if room < 0:
            break
        kept[key] = labels[key]
    return kept


def _cut(owner: OwnerReference) -> OwnerReference:
    """The API server puts no limit on these."""
    texts = ("kind", "uid", "name", "api_version")
    return replace(owner, **{key: getattr(owner, key)[:_NAME_CHARACTERS] for key in texts})
