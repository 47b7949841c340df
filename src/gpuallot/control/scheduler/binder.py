"""The one way in which control gives a pod its node, its cards and its quota.

`_reserve` takes them in the cache, and the write then ends in `_confirm` or `_unreserve`. A write
that got no answer may still land, so it stays reserved until the API server says what became of it.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Final, NamedTuple

from gpuallot.control.dra.tickets import TicketWriter
from gpuallot.control.leader import Leadership
from gpuallot.control.scheduler.claim_checks import ClaimChecker
from gpuallot.daemon import Changes, reconcile
from gpuallot.kube.client import TIMEOUT_SECONDS, Client, KubeError
from gpuallot.kube.pods import add_annotations, bind, get_pod
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.pod import Pod
from gpuallot.placement.refusal import Refusal
from gpuallot.scheduling.cache import Cache
from gpuallot.scheduling.claims import Promise
from gpuallot.scheduling.reservations import Reservation, State
from gpuallot.scheduling.waiting import Waiting

_log = logging.getLogger(__name__)

# By now the API server has either made a write or given it up.
_SETTLE_SECONDS: Final = TIMEOUT_SECONDS + 5
_WATCH_LAG_SECONDS: Final = 2.0
_CHECKS_AT_ONCE: Final = 16


class Choice(NamedTuple):
    """A scheduler's. The pod is on that node already if it wasn't ours to bind."""

    pod: Pod
    node: str


class _Write(NamedTuple):
    """A Binding or a grant that is about to be sent, with all that was taken for it."""

    pod: Pod
    node: str
    # Cards and quota, for a pod with a demand.
    reservation: Reservation | None
    # Its own claims, as they are allocated.
    promise: Promise | None
    # An earlier write for it may still land, whatever becomes of this one.
    is_repeat: bool

    @property
    def grant(self) -> str:
        """Empty also where the kubelet chooses the cards."""
        offer = self.reservation.offer if self.reservation else None
        return offer.placement.grant.to_text() if offer and not offer.by_kubelet else ""


class NotBoundError(Exception):
    """Nothing was sent. The message is for the pod's user."""


class UnclaimedError(NotBoundError):
    """A pod that is on its node can't start with its own claims as they are."""


class NotLeadingError(NotBoundError):
    """It says nothing about the pod, which may be tried again as it is."""


class Binder:
    """Reserves cards for pods, writes their Bindings, and undoes what didn't land."""

    def __init__(
        self,
        *,
        client: Client,
        cache: Cache,
        waiting: Waiting,
        claim_checker: ClaimChecker,
        tickets: TicketWriter,
        leadership: Leadership,
        not_ready: Callable[[], str | None],
        changes: Changes,
    ) -> None:
        self._client = client
        self._cache = cache
        self._waiting = waiting
        self._claim_checker = claim_checker
        self._tickets = tickets
        self._leadership = leadership
        self._not_ready = not_ready
        self._changes = changes

    async def bind(self, choice: Choice, *, has_ticket: bool = False) -> None:
        """`has_ticket` is for a pod that has been through `write_ticket`.

        Raises NotBoundError, BadDemandError or KubeError.
        """
        pod = choice.pod
        try:
            await self.check(pod)
            self._check_lead()
            write = self._reserve(choice)
        except NotBoundError:
            await self._let_go(pod)
            raise
        await self._send(write, has_ticket=has_ticket)

    async def check(self, pod: Pod) -> None:
        """See that its own claims are as they must be. Raises NotBoundError or KubeError."""
        if pod.spec.node_name:
            if problem := await self._claim_checker.unready(pod):
                raise UnclaimedError(problem)
        elif problem := await self._claim_checker.problem(pod):
            raise NotBoundError(problem)

    async def check_all(self, choices: Sequence[Choice]) -> None:
        """See that each of these pods, which have holds, could be bound now. Raises as `bind`."""
        with_claims = [pod for pod, _ in choices if has_own_claims(pod)]
        for start in range(0, len(with_claims), _CHECKS_AT_ONCE):
            await asyncio.gather(*map(self.check, with_claims[start : start + _CHECKS_AT_ONCE]))
        self._check_lead()
        cache = self._cache
        for pod, node in choices:
            demand = cache.demand_of(pod)
            if demand is None or cache.still_held(pod, node):
                continue
            offer = cache.offer(pod, demand, node)
            if isinstance(offer, Refusal):
                raise NotBoundError(f"{node} no longer fits pod {pod.name}: {offer}")
            cache.hold(pod, offer, time.monotonic())

    def _check_lead(self) -> None:
        """The lead may have passed meanwhile, and the next leader may be binding the pod."""
        if problem := self._not_ready():
            raise NotLeadingError(problem)

    def _reserve(self, choice: Choice) -> _Write:
        """It never waits, so no other pod comes between."""
        (pod, node), cache, settled_at = choice, self._cache, time.monotonic() + _SETTLE_SECONDS
        demand = cache.demand_of(pod)
        sent = cache.reservation(pod.uid, State.BINDING)
        is_repeat = sent is not None or pod.uid in cache.claimed.promises
        outcome = cache.reserve(pod, demand, node, settled_at) if demand else None
        if isinstance(outcome, Refusal):
            where = "" if pod.spec.node_name else f"{node} no longer fits: "
            beside = "beside what its claims have, " if has_own_claims(pod) else ""
            raise NotBoundError(f"{where}{beside}{outcome}")
        reservation = cache.reservations[pod.uid] if demand else None
        promise = None if pod.spec.node_name else cache.claimed.promise(pod, node, settled_at)
        return _Write(pod, node, reservation, promise, is_repeat)

    async def _send(self, write: _Write, *, has_ticket: bool) -> None:
        pod, node, grant = write.pod, write.node, write.grant
        try:
            if pod.spec.node_name:
                await add_annotations(self._client, pod, self._stamped(grant))
            else:
                if grant and not has_ticket:
                    await self._write_ticket(pod, node)
                await bind(self._client, pod, node, self._stamped(grant) if grant else {})
        except NotBoundError:
            self._unreserve(write)
            raise
        except KubeError as error:
            if error.refused:
                self._unreserve(write)
                # A busy server has nothing against the node.
                if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    await self._let_go(pod)
            raise
        self._confirm(write)
        if write.reservation:
            _log.info("bound pod=%s node=%s grant=%s", pod.full_name, node, grant or "none")

    async def write_ticket(self, choice: Choice) -> None:
        """For a pod with a hold, ahead of its bind. Raises NotBoundError."""
        hold = self._cache.held(choice.pod.uid)
        if hold and not hold.offer.by_kubelet:
            await self._write_ticket(*choice)

    async def _write_ticket(self, pod: Pod, node: str) -> None:
        # Well within the time after which a reservation is asked after.
        try:
            async with asyncio.timeout(_SETTLE_SECONDS - TIMEOUT_SECONDS - 1):
                await self._tickets.write_for_bind(pod, node)
        except (KubeError, TimeoutError) as error:
            cause = str(error) or "the API server is slow"
            raise NotBoundError(f"the pod's claim can't be written: {cause}") from error

    def _stamped(self, grant: str) -> dict[str, str]:
        return {names.GRANT: grant, **self._leadership.stamp}

    def _confirm(self, write: _Write) -> None:
        if write.reservation:
            self._cache.renew(write.reservation, time.monotonic() + _WATCH_LAG_SECONDS)
        if write.promise:
            self._cache.claimed.settle(write.promise, landed=True)

    def _unreserve(self, write: _Write) -> None:
        """For a write that has had no effect."""
        if write.is_repeat:
            return
        if write.reservation:
            self._cancel(write.reservation)
        if write.promise:
            self._cache.claimed.settle(write.promise, landed=False)

    async def _let_go(self, pod: Pod) -> None:
        """Free what the scheduler's choice had tied the pod to, so that it can choose again."""
        if not pod.spec.node_name and not self._not_ready():
            # A plan's room may have cost evictions, so only the plan's end gives it up.
            hold = self._cache.held(pod.uid)
            if not (hold and hold.is_planned):
                self._cache.release(pod.uid)
            self._changes.notify()
            await self._claim_checker.deallocate(pod)

    async def give_claims_back(self, pod: Pod) -> None:
        """Free the cards that the scheduler has allocated to an unbound pod's claims."""
        if not self._not_ready():
            await self._claim_checker.deallocate(pod)

    def _cancel(self, reservation: Reservation) -> None:
        self._cache.cancel(reservation)
        # While it was reserved on one node, it was refused on all the others.
        self._waiting.untried(reservation.pod.uid)
        self._changes.notify()

    async def keep_settling(self) -> None:
        async def settle() -> None:
            with suppress(KubeError):
                await self._settle(time.monotonic())

        await reconcile(settle, every=_WATCH_LAG_SECONDS)

    async def _settle(self, now: float) -> None:
        """Ask after writes that nothing has confirmed, so that none keeps its cards for good."""
        for uid, expected in list(self._cache.expected.items()):
            if now >= expected.settled_at:
                self._cache.forget_expected(uid)
                self._changes.notify()
        for reservation in list(self._cache.reservations.values()):
            is_due = reservation.state is State.BINDING and now >= reservation.until
            if is_due and not await self._has_landed(reservation.pod):
                self._cancel(reservation)
        for promise in list(self._cache.claimed.promises.values()):
            if now >= promise.settled_at:
                self._cache.claimed.settle(promise, landed=await self._has_landed(promise.pod))

    async def _has_landed(self, pod: Pod) -> bool:
        found = await get_pod(self._client, pod.namespace, pod.name, pod.uid)
        if found is None or found.finished:
            return False
        return bool(found.grant_text if pod.spec.node_name else found.spec.node_name)
