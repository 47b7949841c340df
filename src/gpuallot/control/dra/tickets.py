"""Write each pod's ticket claim, already allocated, so that no scheduler has anything to search.

One that the pod's spec names is written when the pod appears: an autoscaler makes no node for a
pod whose claim is missing. One that goes in the status is written at the bind.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import Final

from gpuallot.control.scheduler.wake import wake
from gpuallot.control.webhook.kubelets import Kubelets
from gpuallot.daemon import Changes, reconcile
from gpuallot.dialects import is_resource
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.pods import CONTROL, get_pod, lift_gates, tell
from gpuallot.kube.tickets import name_in_status, write_claim
from gpuallot.model.claims import schedulers_claim
from gpuallot.model.pod import ExtendedResourceClaim, Pod, RequestMapping
from gpuallot.model.tickets import (
    REQUESTS_PER_CLAIM,
    TICKET_GATE,
    TICKET_PREFIX,
    Ticket,
    awaits_claim,
    counted_by,
    in_status,
    request_name,
    tickets_of,
)

_log = logging.getLogger(__name__)

_NEW_AT_ONCE: Final = 16
# A new leader checks the claims of all pods that haven't started, which must not hold up new ones.
_OLD_AT_ONCE: Final = 2
_RETRY_SECONDS: Final = (0.2, 1.0, 2.0, 5.0, 10.0)


class TicketWriter:
    """Writes ticket claims, and then lifts the gates of their pods."""

    def __init__(self, client: Client, kubelets: Kubelets, is_on: Callable[[], bool]) -> None:
        """`is_on` says whether new pods' tickets are claims."""
        self._client = client
        self._kubelets = kubelets
        self._is_on = is_on
        self._changes = Changes()
        # By UID: the pods that haven't started and name a claim, and those not yet taken up.
        self._pods: dict[str, Pod] = {}
        self._due: dict[str, None] = {}

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and _may_lack_claim(new):
            if new.uid not in self._pods:
                self._due[new.uid] = None
                self._changes.notify()
            self._pods[new.uid] = new
        elif old:
            self._pods.pop(old.uid, None)
            self._due.pop(old.uid, None)

    async def run(self) -> None:
        for_new, for_old = asyncio.Semaphore(_NEW_AT_ONCE), asyncio.Semaphore(_OLD_AT_ONCE)
        # An earlier term as the leader may have ended in the middle of any of them.
        self._due = dict.fromkeys(self._pods)
        async with asyncio.TaskGroup() as tasks:

            async def start_due() -> None:
                due, self._due = self._due, {}
                for uid in due:
                    pod = self._pods[uid]
                    is_new = awaits_claim(pod) or (pod.spec.node_name and pod.grant_text is None)
                    tasks.create_task(self._keep_trying(uid, for_new if is_new else for_old))

            await reconcile(start_due, on=self._changes)

    async def write_for_bind(self, pod: Pod, node: str) -> None:
        """For a pod that is about to be bound with a grant. Raises KubeError."""
        if not (self._is_on() and self._kubelets.reads_status(node)):
            # Left from a try on another node, it would keep this one's agent from its plugin.
            if in_status(pod):
                await name_in_status(self._client, pod, None)
            return
        claim = _claim_for_status(pod)
        if claim is None or await self._has_schedulers_claim(pod):
            return
        requests = [mapping.request_name for mapping in claim.request_mappings]
        await write_claim(self._client, pod, claim.resource_claim_name, requests)
        if not await name_in_status(self._client, pod, claim):
            _log.error(
                "the API server has the gate DRAExtendedResource off, so the device plugin serves "
                "the pod; set claims.namedIn to spec pod=%s",
                pod.full_name,
            )

    async def _has_schedulers_claim(self, pod: Pod) -> bool:
        """The status has room for one claim, so the device plugin serves such a pod's cards."""
        if not any("/" in name and not is_resource(name) for name in pod.resources_asked()):
            return False
        # The scheduler has written it just now.
        now = await get_pod(self._client, pod.namespace, pod.name, pod.uid)
        return bool(now and schedulers_claim(now))

    async def _keep_trying(self, uid: str, turn: asyncio.Semaphore) -> None:
        failures, told = 0, False
        while pod := self._pods.get(uid):
            try:
                async with turn:
                    await self._write(pod)
                return
            except KubeError as error:
                # A pod that has just been deleted is about to leave the watch.
                if error.refused and error.status != HTTPStatus.NOT_FOUND and not told:
                    message = f"The pod's claim can't be written: {error}"
                    told = await tell(self._client, pod, "", "GPUWaiting", message, True, CONTROL)
            await asyncio.sleep(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])
            failures += 1

    async def _write(self, pod: Pod) -> None:
        for claim, requests in _by_claim(tickets_of(pod)).items():
            await write_claim(self._client, pod, claim, requests)
        if awaits_claim(pod):
            await lift_gates(self._client, pod, [TICKET_GATE])
        elif pod.spec.node_name:
            # A kubelet that has missed the claim would look again only after a minute or more.
            await wake(self._client, pod)


def _may_lack_claim(pod: Pod) -> bool:
    if pod.status.phase != "Pending" or pod.metadata.deletion_timestamp or pod.is_mirror:
        return False
    tickets = tickets_of(pod) if pod.spec.resource_claims else ()
    return awaits_claim(pod) or (bool(tickets) and all(ticket.claim for ticket in tickets))


def _by_claim(tickets: Iterable[Ticket]) -> dict[str, list[str]]:
    requests = defaultdict(list)
    for ticket in tickets:
        requests[ticket.claim].append(ticket.request)
    return requests


def _claim_for_status(pod: Pod) -> ExtendedResourceClaim | None:
    """None for a pod whose spec has its tickets. Its name is the same at every try."""
    counted = [(c.name, name) for _, _, c in pod.containers() for name in counted_by(c)[:1]]
    if tickets_of(pod) != in_status(pod) or not 0 < len(counted) <= REQUESTS_PER_CLAIM:
        return None
    mappings = (
        RequestMapping(container, resource, request_name(position))
        for position, (container, resource) in enumerate(counted)
    )
    return ExtendedResourceClaim(f"{TICKET_PREFIX}-{pod.uid}", tuple(mappings))
