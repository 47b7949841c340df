"""Follow the other programs' objects that describe gangs, whenever their CRDs are installed."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable
from functools import partial
from http import HTTPStatus
from typing import Final, NamedTuple

import msgspec

from gpuallot.daemon import Retry, reconcile
from gpuallot.dialects.gangs import spelling
from gpuallot.dialects.gangs.kinds import KINDS, GroupKind, GroupObject, read_object
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.groups import path_of, served_kind, served_versions
from gpuallot.kube.informer import Informer
from gpuallot.kube.kinds import Kind
from gpuallot.model.gang import GangKey, Group
from gpuallot.model.objects import Metadata, Object, Value
from gpuallot.model.peers import PeersConfig

_log = logging.getLogger(__name__)

_DISCOVERY_SECONDS: Final = 10.0
_DEPLOYMENTS: Final = "/apis/apps/v1/deployments"
# By dialect, what its own scheduler's Deployment has in its name or in an image's.
_SCHEDULERS: Final = {
    spelling.VOLCANO: re.compile(r"\b(vc|volcano)-scheduler\b"),
    spelling.KAI: re.compile(r"\bkai-scheduler/scheduler\b|^kai-scheduler(-default)?$"),
    spelling.COSCHEDULING: re.compile(r"\bscheduler-plugins(/kube)?-scheduler\b"),
}


class _Status(Value, frozen=True):
    phase: str | None = None


class _Stored(GroupObject, frozen=True):
    status: _Status | None = None


class _Read(_Stored, frozen=True):
    """What is kept of an object. A Job's status changes with each pod, and none of this does."""

    groups: dict[GangKey, Group] = {}
    is_pending: bool = False


class _Image(Value, frozen=True):
    image: str = ""


class _PodSpec(Value, frozen=True):
    containers: tuple[_Image, ...] = ()


class _Template(Value, frozen=True):
    spec: _PodSpec = _PodSpec()


class _DeploymentSpec(Value, frozen=True):
    replicas: int = 1
    template: _Template = _Template()


class _Deployment(Object, frozen=True):
    spec: _DeploymentSpec = _DeploymentSpec()

    def schedules(self) -> set[str]:
        """The dialects whose scheduler it is meant to run, even if that is down just now."""
        texts = [self.name, *(each.image for each in self.spec.template.spec.containers)]
        found = {dialect for dialect, sign in _SCHEDULERS.items() if any(map(sign.search, texts))}
        return found if self.spec.replicas else set()


class _Followed(NamedTuple):
    served: Kind
    informer: Informer[_Stored]
    task: asyncio.Task[None]


class GroupWatch:
    """Keeps `groups` current, and tells `on_change` the key of each that comes, changes or goes."""

    def __init__(
        self, client: Client, *, peers: PeersConfig, on_change: Callable[[GangKey], None]
    ) -> None:
        self.groups: dict[GangKey, Group] = {}
        # Set once each kind has been tried. One that can't be read holds up only its own gangs.
        self.synced = asyncio.Event()
        self._client = client
        self._peers = peers
        self._on_change = on_change
        self._followed: dict[str, _Followed] = {}
        self._look_again = asyncio.Event()
        self._may_enqueue = asyncio.Event()
        self._schedulers = Informer(
            client,
            _DEPLOYMENTS,
            _Deployment,
            lambda *_: self._may_enqueue.set(),
            keep=lambda deployment: bool(deployment.schedules()),
        )

    @property
    def running(self) -> set[str]:
        """The dialects whose own scheduler is installed. Until that is known, all of them."""
        if not self._schedulers.synced.is_set():
            return set(_SCHEDULERS)
        return {name for each in self._schedulers.items.values() for name in each.schedules()}

    async def run(self) -> None:
        retry = Retry(errors=(KubeError,), log=_log, message="can't read groups: %s", seconds=5)
        async with asyncio.TaskGroup() as tasks:
            # No other scheduler's pod is ours otherwise, and the chart then gives no such right.
            if self._peers.scheduler_names:
                tasks.create_task(self._schedulers.run())
            step = partial(self._discover, tasks)
            await reconcile(
                step, on=self._look_again, every=_DISCOVERY_SECONDS, rest=0.5, retry=retry
            )

    async def find(self, keys: Iterable[GangKey]) -> dict[GangKey, Group]:
        """Those of the groups that exist, even if the watch is behind. Raises KubeError."""
        found = {}
        for key in keys:
            group = self.groups.get(key) or await self._get(key)
            if group:
                found[key] = group
        return found

    def expect(self, key: GangKey) -> None:
        """A pod has named this group, whose CRD may have come since the last look."""
        if key.dialect not in self._followed:
            self._look_again.set()

    async def keep_enqueuing(self) -> None:
        """Volcano's controller makes a Job's pods only once a scheduler has admitted its group."""
        retry = Retry(errors=(KubeError,), log=_log, message="group not admitted: %s", seconds=2)
        await reconcile(self._enqueue, on=self._may_enqueue, retry=retry)

    async def _discover(self, tasks: asyncio.TaskGroup) -> None:
        versions = await served_versions(self._client)
        errors = []
        for dialect, kind in KINDS.items():
            known = self._followed.get(dialect)
            if known and known.served.api_version in versions.get(kind.api_group, ()):
                continue
            try:
                await self._follow(kind, await served_kind(self._client, kind, versions), tasks)
            except KubeError as error:
                errors.append(error)
        self.synced.set()
        if errors:
            raise errors[0]

    async def _follow(self, kind: GroupKind, served: Kind | None, tasks: asyncio.TaskGroup) -> None:
        """An earlier version's groups stay until the new one has been read."""
        earlier, kept = self._followed.get(kind.dialect), set()
        if served:
            slim = partial(_read, kind)
            informer = Informer(self._client, path_of(served), _Stored, self._on_object, slim=slim)
            await informer.read()
            task = tasks.create_task(informer.run())
            self._followed[kind.dialect] = _Followed(served, informer, task)
            kept = {key for each in informer.items.values() for key in _groups_of(each)}
            _log.info("following groups kind=%s version=%s", kind.kind, served.api_version)
        else:
            self._followed.pop(kind.dialect, None)
        if earlier:
            earlier.task.cancel()
            for key in [k for k in self.groups if k.dialect == kind.dialect and k not in kept]:
                del self.groups[key]
                self._on_change(key)
        self._may_enqueue.set()

    def _on_object(self, old: _Stored | None, new: _Stored | None) -> None:
        before, after = _groups_of(old), _groups_of(new)
        for key in before.keys() - after.keys():
            self.groups.pop(key, None)
        self.groups.update(after)
        for key in before.keys() | after.keys():
            if before.get(key) != after.get(key):
                self._on_change(key)
        if isinstance(new, _Read) and new.is_pending:
            self._may_enqueue.set()

    async def _get(self, key: GangKey) -> Group | None:
        kind, name = KINDS[key.dialect], key.name.partition("/")[0]
        if not (paths.is_name(name) and paths.is_name(key.namespace)):
            return None
        if known := self._followed.get(key.dialect):
            served: Kind | None = known.served
        else:
            served = await served_kind(self._client, kind, await served_versions(self._client))
        body = served and await self._client.find(f"{served.path(key.namespace)}/{name}")
        if not body:
            return None
        return read_object(kind, msgspec.json.decode(body, type=GroupObject)).get(key)

    async def _enqueue(self) -> None:
        volcano = self._followed.get(spelling.VOLCANO)
        is_ours = spelling.VOLCANO_SCHEDULER in self._peers.scheduler_names
        if not volcano or not is_ours or spelling.VOLCANO in self.running:
            return
        errors = []
        for each in list(volcano.informer.items.values()):
            if isinstance(each, _Read) and each.is_pending:
                try:
                    await self._write_inqueue(volcano.served, each.metadata)
                except KubeError as error:
                    # One that has changed or gone comes by the watch.
                    if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                        errors.append(error)
        if errors:
            raise errors[0]

    async def _write_inqueue(self, served: Kind, metadata: Metadata) -> None:
        path = f"{served.path(metadata.namespace)}/{metadata.name}"
        version = {"resourceVersion": metadata.resource_version}
        patch = {"metadata": version, "status": {"phase": "Inqueue"}}
        try:
            await self._client.merge(f"{path}/status", patch)
        except KubeError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            # Not every release of the CRD has that subresource.
            await self._client.merge(path, patch)


def _read(kind: GroupKind, stored: _Stored) -> _Stored:
    given, phase = stored.metadata, stored.status and stored.status.phase
    is_pending = kind.dialect == spelling.VOLCANO and phase in (None, "", "Pending")
    metadata = Metadata(
        given.name,
        namespace=given.namespace,
        uid=given.uid,
        resource_version=given.resource_version if is_pending else "",
    )
    return _Read(metadata=metadata, groups=read_object(kind, stored), is_pending=is_pending)


def _groups_of(stored: _Stored | None) -> dict[GangKey, Group]:
    return stored.groups if isinstance(stored, _Read) else {}
