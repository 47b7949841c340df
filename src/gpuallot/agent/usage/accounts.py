"""After each reading of use: every card's account, and the memory that is held with no grant."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from math import ceil
from typing import Final

from msgspec.structs import replace

from gpuallot.agent.hardware.inventory import Inventory
from gpuallot.agent.ledger import NodeLedger
from gpuallot.agent.pods import NodePods
from gpuallot.agent.prepare.claim_records import summed
from gpuallot.agent.usage.sampler import READ_SECONDS, UsageSampler, UsageSnapshot
from gpuallot.cdi.store import Record
from gpuallot.daemon import reconcile
from gpuallot.model.accounts import (
    HOST,
    UNSEEN,
    CardAccount,
    ContainerName,
    Entitlement,
    Sample,
    settle,
    ungranted_mib,
)
from gpuallot.model.config import Config
from gpuallot.model.grant import Grant, UnreadableGrantError, read_grant
from gpuallot.model.pod import Stages
from gpuallot.model.use import Use, foreign_mib

_FOREIGN_READINGS: Final = 10
# A card that is only slow keeps its figures through this many.
_LATE_READINGS: Final = 2


class Accounting:
    """Keeps `accounts`: for each card, what every container was granted and what it uses."""

    def __init__(
        self,
        config: Config,
        inventory: Inventory,
        usage: UsageSampler,
        ledger: NodeLedger,
        pods: NodePods,
    ) -> None:
        # By card UUID.
        self.accounts: dict[str, CardAccount] = {}
        self._inventory = inventory
        self._usage = usage
        self._ledger = ledger
        self._pods = pods
        self._floor_mib = config.health.foreign_floor_mib
        self._window = ceil(config.metrics.window_seconds / READ_SECONDS)
        self._samples: dict[str, deque[Sample]] = {}
        self._interval_seconds = config.metrics.interval_seconds
        self._by_pod: dict[str, tuple[float, list[tuple[str, ContainerName, Entitlement]]]] = {}
        self._missed: dict[str, int] = {}
        self._ungranted: dict[str, deque[int]] = {}

    async def run(self) -> None:
        await reconcile(self._update, on=self._usage.changes, wait_first=True)

    async def _update(self) -> None:
        snapshot = self._usage.latest
        claims, accounts, foreign = self._claims(), {}, {}
        for card in self._inventory.node.cards:
            uuid = card.uuid
            samples = self._samples.setdefault(uuid, deque(maxlen=self._window))
            recent = self._ungranted.setdefault(uuid, deque(maxlen=_FOREIGN_READINGS))
            self._missed[uuid] = 0 if uuid in snapshot.totals else self._missed.get(uuid, 0) + 1
            if uuid in snapshot.totals:
                samples.append(_sample(snapshot, uuid))
                recent.append(ungranted_mib(samples[-1], claims[uuid]))
            elif self._missed[uuid] > _LATE_READINGS or uuid not in self._inventory.watch.looks:
                samples.clear()
                recent.clear()
            accounts[uuid] = settle(samples, claims[uuid])
            look = self._inventory.watch.looks.get(uuid)
            if len(recent) > 1:
                foreign[uuid] = foreign_mib(list(recent), self._floor_mib)
            elif look and not look.has_processes:
                foreign[uuid] = 0
        self.accounts = accounts
        self._inventory.granted = {uuid for uuid, held in claims.items() if held}
        self._inventory.on_foreign(foreign)

    def _claims(self) -> defaultdict[str, dict[ContainerName, Entitlement]]:
        """A grant never changes, so a pod is gone through again only for its counters."""
        claims: defaultdict[str, dict[ContainerName, Entitlement]] = defaultdict(dict)
        earlier, self._by_pod, now = self._by_pod, {}, time.monotonic()
        for granted in self._grants():
            pod_uid = granted[0]
            due, own = earlier.get(pod_uid, (0, []))
            if now >= due:
                due, own = now + self._interval_seconds, list(self._claims_of(*granted))
            self._by_pod[pod_uid] = due, own
            for uuid, who, claim in own:
                claims[uuid][who] = claim
        for (owner, _), record in self._ledger.store.by_container().items():
            for uuid, who, claim in self._claims_by_request(owner, record):
                earlier_claim = claims[uuid].get(who)
                claims[uuid][who] = _joined(earlier_claim, claim) if earlier_claim else claim
        return claims

    def _claims_by_request(
        self, owner: str, record: Record
    ) -> Iterator[tuple[str, ContainerName, Entitlement]]:
        """The first user stands for a DRA claim and the others borrow, so that sums are right."""
        claimed = record.claimed
        if not claimed:
            return
        counters = self._ledger.folders.counters(owner, {record.holder: record.shares})
        holds = record.container not in claimed.admin_requests
        for place, user in enumerate(claimed.users):
            namespace, _, pod = user.pod.partition("/")
            for position, part in enumerate(record.grant.containers[record.container]):
                counted = counters.get((record.holder, part.uuid), (None, None))
                first = Entitlement(part, position, True, *counted[:2])
                claim = first if holds and not place else Entitlement(None, steady=holds)
                yield part.uuid, ContainerName(namespace, pod, user.container), claim

    def _claims_of(
        self, pod_uid: str, full_name: str, grant: Grant, stages: Stages
    ) -> Iterator[tuple[str, ContainerName, Entitlement]]:
        namespace, _, pod = full_name.partition("/")
        counters = self._ledger.folders.counters(pod_uid, grant.containers)
        steady = stages[-1] if stages else tuple(grant.containers)
        for name, lenders in grant.borrowers.items():
            for part in (p for lender in lenders for p in grant.containers.get(lender, ())):
                yield (
                    part.uuid,
                    ContainerName(namespace, pod, name),
                    Entitlement(None, steady=False),
                )
        for name, parts in grant.containers.items():
            for position, part in enumerate(parts):
                counted = counters.get((name, part.uuid), (None, None))
                claim = Entitlement(part, position, name in steady, *counted[:2])
                yield part.uuid, ContainerName(namespace, pod, name), claim

    def _grants(self) -> Iterator[tuple[str, str, Grant, Stages]]:
        """Of the pods that have started. Where a spec was wiped, the pod's own grant stands in."""
        records = self._ledger.store.by_pod()
        for uid, record in records.items():
            if not record.claimed:
                yield uid, record.pod, record.grant, record.stages
        for uid, pod in self._pods.by_uid.items():
            if uid not in records and pod.grant_text and pod.status.phase == "Running":
                with suppress(UnreadableGrantError):
                    yield uid, pod.full_name, read_grant(pod.grant_text), pod.stages()


def _joined(one: Entitlement, other: Entitlement) -> Entitlement:
    """For a container that has one card by two requests."""
    if not (one.part and other.part):
        return replace(one if one.part else other, steady=one.steady or other.steady)
    # The container has one limiter, whose counters may be listed under either request or both.
    counted = max(one, other, key=lambda claim: (claim.refusals or 0, claim.throttled_seconds or 0))
    (part,) = summed((one.part, other.part))
    return replace(counted, part=part, position=min(one.position, other.position))


def _sample(snapshot: UsageSnapshot, uuid: str) -> Sample:
    uses: dict[ContainerName, Use] = defaultdict(Use)
    for id_, use in snapshot.cards[uuid].items():
        container = snapshot.containers.get(id_)
        in_pod = container and container.pod
        who = (
            ContainerName(container.namespace, container.pod, container.name)
            if container and in_pod
            else HOST
        )
        uses[who] += use
    if unseen := snapshot.unseen.get(uuid):
        uses[UNSEEN] = unseen
    return Sample(
        snapshot.seconds, snapshot.totals[uuid], dict(uses), uuid not in snapshot.unsampled
    )
