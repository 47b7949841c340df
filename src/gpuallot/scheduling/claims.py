"""Users' own claims in the cache. Each is one holding, however many pods share it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from gpuallot.model import names
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.claims import (
    CARD_DRIVER,
    ResourceClaim,
    claim_holding,
    device_name,
    has_own_claims,
    own_claims,
)
from gpuallot.model.ledger import Holding, Ledger
from gpuallot.model.partitions import every_card
from gpuallot.model.pod import Pod
from gpuallot.placement.check import check_holding
from gpuallot.placement.partitions import relocated, untangled
from gpuallot.placement.quota import allowances, over_quota
from gpuallot.placement.refusal import Refusal
from gpuallot.scheduling.holdings import PodInfo
from gpuallot.scheduling.queues.usage import QueueUsage
from gpuallot.scheduling.quota_usage import Accounts


class Use(Enum):
    """Whether a pod is bound with a claim as it is allocated, which then must not change."""

    NONE = auto()
    POSSIBLE = auto()
    CERTAIN = auto()


class Promise(NamedTuple):
    """A Binding of a pod with claims, of which the API server has not said what became of it."""

    pod: Pod
    # By UID.
    claims: set[str]
    # From this time on, it can't still be on its way.
    settled_at: float


class Claimed:
    """The claims that have cards, and whether a pod may be bound with each."""

    def __init__(self, accounts: Accounts, teams: QueueUsage) -> None:
        self._teams = teams
        self._accounts = accounts
        self._by_node: defaultdict[str, dict[str, ResourceClaim]] = defaultdict(dict)
        self._holders: dict[str, PodInfo] = {}
        # By UID, the pods that have claims of their own.
        self._users: dict[str, PodInfo] = {}
        # By pod UID.
        self.promises: dict[str, Promise] = {}
        # The UIDs of the claims with which a Binding has landed, which the watch shows only later.
        self._bound: set[str] = set()

    def get(self, claim: ResourceClaim) -> Holding | None:
        """What it is counted with; None unless it is counted with these very devices."""
        known = self._by_node.get(claim.node, {}).get(claim.uid)
        same = known and known.status.allocation.devices == claim.status.allocation.devices
        holder = self._holders.get(claim.uid)
        return holder.holding if same and holder else None

    def holder(self, uid: str) -> PodInfo | None:
        """The claim with this UID, as the pod that stands for it."""
        return self._holders.get(uid)

    def on(self, node: str) -> Iterable[tuple[ResourceClaim, Holding]]:
        claims = self._by_node.get(node, {}).items()
        counted = ((claim, self._holders.get(uid)) for uid, claim in claims)
        return [(claim, info.holding) for claim, info in counted if info and info.holding]

    def on_pod(self, uid: str, info: PodInfo | None) -> bool:
        """Note any pod, or its end. Returns whether it has claims of its own, and is new."""
        if info and has_own_claims(info.pod):
            self._users[uid] = info
            return self._teams.note_owner(info.pod)
        if self._users.pop(uid, None):
            self._teams.forget_owner(uid)
        return False

    def owner(self, claim: PodInfo) -> PodInfo | None:
        """The pod that a counted claim was made for, and ends with."""
        owners = (self._users.get(each.uid) for each in claim.pod.metadata.owner_references)
        return next(filter(None, owners), None)

    def user(self, uid: str) -> PodInfo | None:
        """The pod with this UID, if it has claims of its own."""
        return self._users.get(uid)

    def used_by(self, user: PodInfo) -> list[ResourceClaim]:
        """The claims with cards that are reserved for this bound pod."""
        claims = self._by_node.get(user.node, {}).values()
        return [claim for claim in claims if claim.is_reserved_for(user.pod)]

    def sharers(self, user: PodInfo) -> list[PodInfo]:
        """The other bound pods that use its claims."""
        uids = {each.uid for claim in self.used_by(user) for each in claim.status.reserved_for}
        others = map(self._users.get, sorted(uids - {user.pod.uid}))
        return [other for other in others if other and other.node]

    def ending_on(self, node: str, leaving: Collection[str]) -> Iterator[str]:
        """The UIDs of the node's claims whose pods are among `leaving`, or have gone."""
        for uid, claim in self._by_node.get(node, {}).items():
            pods = [each.uid for each in claim.metadata.owner_references if each.kind == "Pod"]
            users = (*pods, *(each.uid for each in claim.status.reserved_for))
            staying = [user for user in users if user not in leaving]
            # One that no pod owns ends with its last user too, but that may not be a pod.
            if users and not any(user in self._users or not pods for user in staying):
                yield uid

    def users_on(self, node: str) -> Iterator[Pod]:
        """The pods that the node's claims end with."""
        for claim in self._by_node.get(node, {}).values():
            owners = (each.uid for each in claim.metadata.owner_references)
            uids = chain(owners, (each.uid for each in claim.status.reserved_for))
            yield from (user.pod for user in map(self._users.get, uids) if user)

    def owned_by(self, owner: PodInfo) -> list[PodInfo]:
        """The counted claims that end with this pod."""
        if owner.pod.uid not in self._users:
            return []
        there = filter(None, map(self._holders.get, self._by_node.get(owner.node, ())))
        uid = owner.pod.uid
        return [c for c in there if any(o.uid == uid for o in c.pod.metadata.owner_references)]

    def counted_as(self, claim: ResourceClaim) -> list[str]:
        """Its own keys, and the unbound pods for which the line may hold cards in its place."""
        users = (self._users.get(each.uid) for each in claim.status.reserved_for)
        held = (user.pod.uid for user in users if user and not (user.node or user.demand))
        return [*keys_of(claim), *held]

    def collision(self, claim: ResourceClaim, others: Ledger) -> Refusal | None:
        """What the claim overbooks, of cards or of quota, whether it is counted yet or not."""
        holding = claim_holding(claim, others.node)
        keys = self.counted_as(claim)
        accounts = self._accounts.without(claim.metadata.namespace, keys)
        allowed = allowances(_stand_in(claim), accounts)
        if member := self._teams.membership(_stand_in(claim)):
            allowed += self._teams.balance_without(keys).allowances(member)
        return check_holding(holding, others) or over_quota(holding, allowed, others.node)

    def promise(self, pod: Pod, node: str, settled_at: float) -> Promise | None:
        """Keep the pod's claims as they are, for a Binding that is about to be sent."""
        own = {f"{pod.namespace}/{name}" for name in own_claims(pod)}
        if not own:
            return None
        claims = {claim.uid for claim, _ in self.on(node) if claim.full_name in own}
        self.promises[pod.uid] = Promise(pod, claims, settled_at)
        return self.promises[pod.uid]

    def settle(self, promise: Promise, *, landed: bool) -> None:
        """A promise that was made again since then stays."""
        if landed:
            self._bound.update(promise.claims)
        if self.promises.get(promise.pod.uid) is promise:
            del self.promises[promise.pod.uid]

    def use(self, claim: ResourceClaim, pod: Pod, pods: Mapping[str, Pod]) -> Use:
        """As seen by `pod`, which is unbound. `pods`, by UID, may lag behind the claim."""
        others = [pods.get(each.uid) for each in claim.status.reserved_for if each.uid != pod.uid]
        if claim.uid in self._bound or any(p and p.spec.node_name for p in others):
            return Use.CERTAIN
        promised = any(claim.uid in promise.claims for promise in self.promises.values())
        # Another scheduler may be about to bind its own.
        ours = all(p and p.spec.scheduler_name == names.SCHEDULER for p in others)
        return Use.NONE if ours and not promised else Use.POSSIBLE

    def add(self, claim: ResourceClaim, spec: GPUNodeSpec | None) -> None:
        self._by_node[claim.node][claim.uid] = claim
        if spec:
            pod, holding = _stand_in(claim), claim_holding(claim, spec)
            if self._holders.pop(claim.uid, None):
                self._accounts.refund(pod)
            self._holders[claim.uid] = PodInfo(pod, claim.node, holding)
            self._accounts.charge(pod, holding)

    def remove(self, claim: ResourceClaim) -> None:
        self._bound.discard(claim.uid)
        for promise in self.promises.values():
            promise.claims.discard(claim.uid)
        self._uncount(claim)

    def _uncount(self, claim: ResourceClaim) -> None:
        claims = self._by_node.get(claim.node)
        if claims and claims.pop(claim.uid, None):
            if not claims:
                del self._by_node[claim.node]
            if self._holders.pop(claim.uid, None):
                self._accounts.refund(_stand_in(claim))

    def on_gpu_node(self, node: str, spec: GPUNodeSpec) -> None:
        """A claim names devices, and only the node knows their sizes."""
        for claim in list(self._by_node.get(node, {}).values()):
            self._uncount(claim)
            self.add(claim, spec)


def as_expected(claim: ResourceClaim) -> ResourceClaim:
    """Under a UID of its own, so that late news of an earlier allocation doesn't remove it."""
    return replace(claim, metadata=replace(claim.metadata, uid=f"{claim.uid}/expected"))


def is_later(claim: ResourceClaim, than: ResourceClaim) -> bool:
    """Whether its version is the higher. Versions are numbers of any length."""
    new, old = claim.metadata.resource_version, than.metadata.resource_version
    return (len(new), new) > (len(old), old)


def keys_of(claim: ResourceClaim) -> tuple[str, str]:
    return claim.uid, as_expected(claim).uid


def _stand_in(claim: ResourceClaim) -> Pod:
    """For quota, whose scopes are of pods: one with no class, deadline, CPU or RAM."""
    return Pod(metadata=claim.metadata)


def moves(claim: ResourceClaim, ledger: Ledger) -> dict[int, str]:
    """Better places for its instances that are yet to be made, by position in its allocation.

    Slices can't say that two devices overlap, so the scheduler may well have chosen such. It
    would choose the same GPU again, however full.
    """
    uuids = {device_name(card.uuid): card.uuid for card in every_card(ledger.node)}
    chosen = {
        position: uuids[each.device]
        for position, each in enumerate(claim.status.allocation.devices.results)
        if each.driver == CARD_DRIVER and each.device in uuids and not each.admin_access
    }
    move = relocated if claim.spec.devices.takes_any_gpu else untangled
    better = move(list(chosen.values()), ledger) or ()
    pairs = zip(chosen.items(), better, strict=False)
    return {position: device_name(new) for (position, old), new in pairs if new != old}
