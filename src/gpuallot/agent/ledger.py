"""The node's own ledger: the specs that it has written, until their pods are really gone."""

import asyncio
import fcntl
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Final

from gpuallot.agent.dra.claims import NodeClaims
from gpuallot.agent.pods import NodePods
from gpuallot.cdi.store import SpecStore, is_claim
from gpuallot.cri import CriError, Runtime
from gpuallot.daemon import Changes, Retry, reconcile
from gpuallot.limiter.folders import ShareFolders
from gpuallot.model.cards import GPUNodeSpec
from gpuallot.model.claims import claim_holding
from gpuallot.model.ledger import Holding, Ledger

_log = logging.getLogger(__name__)

_LINGER_POLL_SECONDS: Final = 0.5
_IDLE_SECONDS: Final = 30.0
_RETRY_SECONDS: Final = 2.0


class NodeLedger:
    """Says who holds which cards on this node, and has the mutex under which that changes."""

    def __init__(
        self,
        *,
        store: SpecStore,
        pods: NodePods,
        claims: NodeClaims,
        runtime: Runtime,
        state_dir: Path,
        node: Callable[[], GPUNodeSpec],
    ) -> None:
        self._claims = claims
        self.store = store
        self.folders = ShareFolders(state_dir)
        # Each is called with an owner's key, while its specs and folders still stand.
        self.before_release: list[Callable[[str], None]] = []
        self._node = node
        self._pods = pods
        self._runtime = runtime
        self._lock = asyncio.Lock()
        self._lock_file = state_dir / "mutex"
        self._has_removed_drafts = False

    @asynccontextmanager
    async def mutex(self) -> AsyncIterator[None]:
        """Also keeps out a second agent during an upgrade. It dies with its holder."""
        async with self._lock:
            with self._lock_file.open("a") as file:
                while True:
                    try:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    except BlockingIOError:
                        await asyncio.sleep(0.01)
                self.store.refresh()
                yield

    @property
    def unread(self) -> str | None:
        """Why the ledger may still lack a claim whose spec was wiped."""
        return self._claims.unread

    def without(self, pod_uid: str = "", *, promised: bool = False) -> Ledger:
        """The ledger of all other pods. `promised` adds grants that have not started yet."""
        holdings = self.holdings(promised=promised)
        holdings.pop(pod_uid, None)
        return Ledger.of(self._node(), holdings.values())

    def holdings(self, *, promised: bool = False) -> dict[str, Holding]:
        """By pod UID, or by a claim's key."""
        holdings = self.store.holdings()
        for uid, pod in self._pods.by_uid.items():
            # Where a spec was damaged or wiped, the grant on the pod stands in for it.
            if uid in holdings and not holdings[uid].unknown:
                continue
            counts = promised or uid in holdings or pod.status.phase == "Running"
            holding = Holding.of_pod(pod) if counts else None
            if holding:
                holdings[uid] = holding
        for owner, held in self._claims.on_cards().items():
            if owner in holdings and not holdings[owner].unknown:
                continue
            if promised or owner in holdings or held.has_started:
                holdings[owner] = claim_holding(held.claim, self._node())
        return holdings

    async def release_gone(self) -> bool:
        """Under the mutex. True if a pod that has left the API still lingers on the node."""
        # A reboot wipes the specs and leaves the folders.
        held = self.store.pod_uids() | self.store.spare_owners() | self.folders.pod_uids()
        over = {uid for uid in held if self._pods.is_over(uid)} - self._claims.on_cards().keys()
        over = {uid for uid in over if not is_claim(uid) or self._is_abandoned(uid)}
        # A force-deleted pod leaves the API while its process still uses the card.
        live = await self._runtime.live_pods() if over else set()
        deleted = set(filter(self._pods.is_over, live))
        # Where a claim's specs can't be read, any deleted pod may be its user.
        lingering = {uid for uid in over if deleted & (self._users(uid) or deleted)}
        for uid in over - lingering:
            self.release(uid)
        return bool(lingering)

    def release(self, owner: str) -> None:
        for call in self.before_release:
            call(owner)
        self.folders.release(owner)
        self.store.release(owner)
        _log.info("released pod_uid=%s", owner)

    def _users(self, owner: str) -> set[str]:
        """The UIDs of the pods that have, or had, the cards."""
        if not is_claim(owner):
            return {owner}
        records = self.store.records(owner)
        return {user.pod_uid for r in records if r.claimed for user in r.claimed.users}

    def _is_abandoned(self, owner: str) -> bool:
        return not self.unread and all(map(self._pods.is_over, self._users(owner)))

    async def keep_releasing(self, changes: Changes) -> None:
        """Release the cards of pods as they leave the node, until cancelled."""
        await self._pods.informer.synced.wait()
        retry = Retry(
            errors=(CriError, OSError),
            log=_log,
            message="nothing released: %s",
            seconds=_RETRY_SECONDS,
        )
        await reconcile(self._release_round, on=changes, retry=retry)

    async def _release_round(self) -> float:
        async with self.mutex():
            if not self._has_removed_drafts:
                self.store.remove_drafts()
                self._has_removed_drafts = True
            lingering = await self.release_gone()
        return _LINGER_POLL_SECONDS if lingering else _IDLE_SECONDS
