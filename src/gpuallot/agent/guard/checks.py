"""The guard on this node: before each container is created, and an audit of what got past."""

import asyncio
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple

from msgspec.structs import replace

from gpuallot.agent.context import AgentContext
from gpuallot.agent.edits.container import provide_limiter
from gpuallot.agent.edits.injector import Injector
from gpuallot.agent.plugin.devices import CHOSEN
from gpuallot.agent.prepare.eviction import Evictor
from gpuallot.cri import CriError, RunningContainer
from gpuallot.daemon import Retry, reconcile
from gpuallot.dialects import demand_or_none
from gpuallot.dialects.nvidia import holds_replicas
from gpuallot.guard import (
    NOTHING_CARRIED,
    Adjustment,
    Carried,
    ContainerView,
    adjust,
    exposure,
    ticket_variable,
    ticket_variables,
)
from gpuallot.kube.pods import warn
from gpuallot.model import names
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted
from gpuallot.model.tickets import is_counted, tickets_of

_log = logging.getLogger(__name__)

_AUDIT_SECONDS: Final = 15.0
_CARD_NODE: Final = re.compile(r"nvidia(\d+)")
_CAPABILITIES: Final = "/dev/nvidia-caps/"
_NO_TICKET: Final = (
    "asks for a GPU, but reached this node before gpuallot's agent had registered with the "
    "kubelet, and can never be given one; create the pod again"
)
_NO_SHARES: Final = (
    "asks for a GPU under a name that this node doesn't offer: its kubelet decides, and gives "
    "only whole cards and replicas"
)
_WAS_STOPPED: Final = (
    "started without its GPU, since the pod has no claim and the device plugin was not there yet; "
    "it was stopped, and has the GPU when it starts again"
)
_NO_PLUGIN_YET: Final = "the pod has no claim, and the device plugin is about to give it a ticket"
_NOT_ADOPTED: Final = "another manager admitted this pod, and the agent has not adopted it yet"
_DAMAGED: Final = "the container's CDI spec is missing or damaged, and will be written again"


class Guard:
    """Answers NRI's `CreateContainer`: refuse the container, or strip what it wasn't granted."""

    def __init__(
        self,
        context: AgentContext,
        *,
        evictor: Evictor,
        injector: Injector,
        awaits_adoption: Callable[[str], bool],
        plugin_comes_late: Callable[[], bool],
        held_back: Callable[[str, str], str | None],
    ) -> None:
        """`plugin_comes_late` is whether a pod admitted with no device can still get one.

        `held_back` takes a pod's UID and a container's name, and says why else it may not start.
        """
        self.config = context.config.guard
        self._setup = context.setup
        self._pods = context.pods
        self._store = context.ledger.store
        self._folders = context.ledger.folders
        self._evictor = evictor
        self._injector = injector
        self.awaits_adoption = awaits_adoption
        self._plugin_comes_late = plugin_comes_late
        self._held_back = held_back

    def on_create(self, container: ContainerView) -> Adjustment:
        granted = self.is_granted(container)
        if not granted and self.awaits_adoption(container.pod_uid):
            return Adjustment(refusal=_NOT_ADOPTED)
        refusal = (
            self.others_ticket(container)
            or self._repair_limiter(container)
            or self._held_back(container.pod_uid, container.name)
        )
        if refusal:
            return Adjustment(refusal=refusal)
        pod = None if granted else self.pod_left_without(container)
        if pod:
            by_claim = any(ticket.container == container.name for ticket in tickets_of(pod))
            if by_claim or self._store.is_damaged(container.pod_uid):
                return Adjustment(refusal=_DAMAGED)
            if self.plugin_will_serve(pod):
                return Adjustment(refusal=_NO_PLUGIN_YET)
            reason = f"container {quoted(container.name)} {self.why_left_without()}"
            self._evictor.note(pod, reason, hopeless=True)
            return Adjustment(refusal=reason)
        carried, has_cards = self.carried(container), self.has_cards(container)
        guarded = adjust(container, self.config, granted=has_cards, carried=carried)
        if guarded.refusal:
            # Its replacement may get its cards by CDI, where the pod's own variable does no harm.
            pod = self._pods.by_uid.get(container.pod_uid)
            if carried.adopted and pod:
                self._evictor.note(pod, guarded.refusal, hopeless=True)
            return guarded
        exempt = container.namespace in self.config.exempt_namespaces
        by_spec = not (carried.adopted or carried.env)
        return self._injector.on_create(
            container, guarded, granted=granted, exempt=exempt, by_spec=by_spec
        )

    def others_ticket(self, container: ContainerView) -> str | None:
        """The kubelet gives a prepared claim to any pod that names it, and doesn't ask us."""
        marks = ticket_variables(container)
        for key, record in self._store.by_container().items() if marks else ():
            is_own = key == (container.pod_uid, container.name)
            if record.ticket and not is_own and ticket_variable(record.ticket) in marks:
                return (
                    f"the container names the ticket of container {quoted(record.container)} of "
                    f"pod {record.pod}, whose cards aren't its own"
                )
        return None

    def _repair_limiter(self, container: ContainerView) -> str | None:
        """As a rule this is the agent's only word that the container is starting."""
        for owner, record in self._store.serving(container.pod_uid, container.name):
            if record.shares:
                try:
                    provide_limiter(self._folders, owner, record)
                except OSError as error:
                    return f"the limiter's files are damaged, and can't be mended: {error}"
        return None

    def is_granted(self, container: ContainerView) -> bool:
        # During an upgrade the other agent may have written the spec.
        self._store.refresh()
        return self._store.record(container.pod_uid, container.name) is not None

    def knows(self, pod: Pod) -> bool:
        return bool(self._store.records(pod.uid))

    def has_cards(self, container: ContainerView) -> bool:
        """By a grant, or by a claim of its user's."""
        return bool(self._store.serving(container.pod_uid, container.name))

    def carried(self, container: ContainerView) -> Carried:
        record = self._store.record(container.pod_uid, container.name)
        return record.carried if record else NOTHING_CARRIED

    def plugin_will_serve(self, pod: Pod) -> bool:
        return self._plugin_comes_late() and any(map(is_counted, pod.resources_asked()))

    def why_left_without(self) -> str:
        return _NO_SHARES if self._setup.kubelet_decides else _NO_TICKET

    def pod_left_without(self, container: ContainerView) -> Pod | None:
        """The pod, if this container has a demand and the kubelet never asked us about it."""
        pod = self._pods.by_uid.get(container.pod_uid)
        # There, an exempt namespace may have a manager of its own, as under NVIDIA's plugin.
        exempt = container.namespace in self.config.exempt_namespaces
        if pod is None or (exempt and self._setup.kubelet_decides):
            return None
        demand = demand_or_none(pod)
        replicas = any(c.name == container.name and holds_replicas(c) for *_, c in pod.containers())
        return pod if replicas or (demand and container.name in demand.containers) else None


def card_minors(pid: int) -> set[int] | None:
    """NVIDIA's runtime adds these behind the container runtime's back, so no spec shows them."""
    try:
        nodes = [path.name for path in Path(f"/proc/{pid}/root/dev").iterdir()]
    except OSError:
        return None
    return {int(match[1]) for match in map(_CARD_NODE.fullmatch, nodes) if match}


class Suspect(NamedTuple):
    """A running container that may have, or come to have, a card that isn't its own."""

    container: RunningContainer
    pid: int
    # It got past the guard, and asked NVIDIA's toolkit for cards.
    slipped: bool
    # The device nodes by which it opens MIG instances.
    capabilities: frozenset[str]


class Audit:
    """Reads what the runtime really started, and reports what is amiss, since NRI fails open."""

    def __init__(self, context: AgentContext, guard: Guard) -> None:
        self._client = context.client
        self._runtime = context.runtime
        self._node = context.node_name
        self._setup = context.setup
        self._pods = context.pods
        self._guard = guard
        self._due = asyncio.Event()
        # For each running container that has been dealt with: did it start unguarded?
        self._verdicts: dict[str, bool] = {}
        # By container ID.
        self.suspects: dict[str, Suspect] = {}

    @property
    def unguarded(self) -> int:
        return sum(self._verdicts.values())

    def hurry(self) -> None:
        self._due.set()

    def forget(self, container_id: str) -> None:
        """It has been stopped."""
        self.suspects.pop(container_id, None)
        self.hurry()

    async def run(self) -> None:
        await self._pods.informer.synced.wait()
        retry = Retry(
            errors=(CriError,),
            log=_log,
            message="no audit: %s",
            seconds=_AUDIT_SECONDS,
            sooner_on_change=True,
        )
        await reconcile(self._audit_new, on=self._due, every=_AUDIT_SECONDS, retry=retry)

    async def _audit_new(self) -> None:
        running = await self._runtime.running() if self._setup.guards else []
        known = self._verdicts
        self._verdicts = {c.id: known[c.id] for c in running if c.id in known}
        self.suspects = {k: v for k, v in self.suspects.items() if k in self._verdicts}
        for container in running:
            if container.id not in known and not self._guard.awaits_adoption(container.pod_uid):
                await self._attempt(container)

    async def _attempt(self, running: RunningContainer) -> None:
        try:
            await self._inspect(running, await self._runtime.view(running))
        except CriError as error:
            _log.warning("container not audited id=%s: %s", running.id, error)

    async def _inspect(self, running: RunningContainer, container: ContainerView) -> None:
        # CRI shows a container without its pod's labels.
        if pod := self._pods.by_uid.get(container.pod_uid):
            container = replace(container, pod_labels=pod.metadata.labels)
        granted = self._guard.is_granted(container)
        carried, has_cards = self._guard.carried(container), self._guard.has_cards(container)
        exposed = exposure(container, self._guard.config, granted=has_cards, carried=carried)
        slipped = bool(exposed) and not carried.adopted and self._is_understood(container)
        capabilities = frozenset(d for d in container.devices if d.startswith(_CAPABILITIES))
        # Stopping a privileged one would take nothing from it.
        if (slipped or capabilities) and not container.privileged:
            self.suspects[running.id] = Suspect(running, container.pid, slipped, capabilities)
        name = quoted(container.name)
        findings = {}
        if exposed:
            cure = "create the pod again" if carried.adopted else "restart it"
            findings["GPUUnguarded"] = (
                f"Container {name} started while gpuallot's guard was away, with {exposed}. Under "
                f"NVIDIA's runtime it can use cards that it wasn't granted; {cure} to end that."
            )
        elif exposed := self._guard.others_ticket(container):
            findings["GPUUnguarded"] = (
                f"Container {name} started while gpuallot's guard was away, and {exposed}."
            )
        why = None if granted else await self._lacks_cards(running, container)
        if why:
            findings["GPUNotGranted"] = f"Container {name} {why}."
        for reason, message in findings.items():
            if pod is None or not await warn(self._client, pod, self._node, reason, message):
                return  # The next audit tries again.
        self._verdicts[running.id] = bool(exposed)

    async def _lacks_cards(self, running: RunningContainer, container: ContainerView) -> str | None:
        """For a container with no record. Where it would get its cards next time, it is stopped."""
        pod = self._guard.pod_left_without(container)
        env = dict(container.env)
        # With that variable it has its cards, by a record that has been lost.
        if pod is None or CHOSEN in env:
            return None
        # So may one that another manager served, but none gives it all cards by that word.
        is_bare = card_minors(container.pid) == set() or env.get(names.VISIBLE_DEVICES) == "all"
        if is_bare and self._guard.plugin_will_serve(pod):
            await self._runtime.kill(running)
            return _WAS_STOPPED
        return self._guard.why_left_without() if is_bare or not pod.grant_text else None

    def _is_understood(self, container: ContainerView) -> bool:
        """False where the cards may be its own, by a record that has been lost."""
        pod = self._pods.by_uid.get(container.pod_uid)
        if pod is None or self._guard.has_cards(container):
            return pod is not None
        claims = any(c.name == container.name and c.resources.claims for *_, c in pod.containers())
        unrecorded = pod.grant_text and not self._guard.knows(pod)
        return not (claims or unrecorded or self._guard.pod_left_without(container))
