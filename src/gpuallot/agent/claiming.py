"""From a user's claim to CDI specs, one for each request. The claim is checked and held as one."""

from msgspec.structs import replace

from gpuallot.agent.claimed import CardGoneError, grant_of, records_of, users_of
from gpuallot.agent.claims import CardClaim, NodeClaims
from gpuallot.agent.handover import Handover
from gpuallot.agent.inventory import Inventory
from gpuallot.agent.ledger import NodeLedger
from gpuallot.agent.patience import SoonError
from gpuallot.agent.pods import NodePods
from gpuallot.cdi.store import Claimed, Record, User, claim_owner, stable_name
from gpuallot.cri import Runtime
from gpuallot.placement.check import check_holding


class Claiming:
    def __init__(
        self,
        runtime: Runtime,
        inventory: Inventory,
        pods: NodePods,
        claims: NodeClaims,
        ledger: NodeLedger,
        handover: Handover,
    ) -> None:
        self._runtime = runtime
        self._inventory = inventory
        self._pods = pods
        self._claims = claims
        self._ledger = ledger
        self._handover = handover

    def is_recorded(self, held: CardClaim, *, exactly: bool) -> bool:
        """Whether each request has a spec that lists its users; `exactly`, and no former ones."""
        owner = claim_owner(held.claim.uid)
        recorded = {r.container: _users(r) for r in self._ledger.store.records(owner)}
        due = {n: users_of(held, n) for n in grant_of(held.claim, self._inventory.node).containers}
        if exactly or recorded.keys() != due.keys():
            return recorded == due != {}
        return bool(due) and all(users <= recorded[name] for name, users in due.items())

    async def hand_over(self, held: CardClaim, *, evicts: bool) -> None:
        owner = claim_owner(held.claim.uid)
        async with self._handover.mutex():
            self._handover.driver()
            others = [each for key, each in self._claims.on_cards().items() if key != owner]
            try:
                records = records_of(held, others, self._inventory.node)
            except CardGoneError as error:
                self._handover.granting.refuse(held.pods * evicts, str(error), lingering=False)
            known = await self._known(held, records[0])
            if not known:
                lingering = await self._handover.granting.settle()
                if refusal := check_holding(records[0].holding, self._ledger.without(owner)):
                    reason = f"claim {held.claim.full_name}: {refusal}"
                    self._handover.granting.refuse(held.pods * evicts, reason, lingering=lingering)
            for record in records:
                joined = await self._joined(known.get(record.container), record)
                await self._handover.write_spec(stable_name(owner, record.container), owner, joined)

    async def _joined(self, old: Record | None, new: Record) -> Record:
        """The old limits stand, so that all users keep the same books."""
        if not (old and old.claimed):
            return new
        users = tuple(sorted(_users(new) | await self._still_there(_users(old))))
        return replace(old, claimed=replace(old.claimed, users=users))

    async def _known(self, held: CardClaim, new: Record) -> dict[str, Record]:
        """By request. A claim that has had no pod for a moment may have been allocated anew."""
        known = self._ledger.store.records(owner := claim_owner(held.claim.uid))
        same = all(_parts(record) == _parts(new) for record in known)
        # Until the old pod is gone the kubelet gives a new one the earlier cards, without asking.
        if same or {pod.uid for pod in held.pods} & await self._runtime.live_pods():
            return {record.container: record for record in known}
        if await self._still_there({user for record in known for user in _users(record)}):
            raise SoonError(f"a deleted pod still has the earlier cards of claim {new.pod}")
        self._ledger.release(owner)
        return {}

    async def _still_there(self, users: set[User]) -> set[User]:
        over = {user.pod_uid for user in users if self._pods.is_over(user.pod_uid)}
        gone = over - await self._runtime.live_pods() if over else over
        return {user for user in users if user.pod_uid not in gone}


def _users(record: Record) -> set[User]:
    return set((record.claimed or Claimed()).users)


def _parts(record: Record) -> set[tuple[str, str]]:
    return {(name, p.uuid) for name, parts in record.grant.containers.items() for p in parts}
