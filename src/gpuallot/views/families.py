"""Read a workload of any kind with all that it has made, and those that fail to make pods."""

import asyncio
from typing import Final

import msgspec
from msgspec.structs import replace

from gpuallot.dialects.gangs import member_of
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.kinds import MAKERS, POD, USUAL_VERSIONS, Kind, kind_in, listed
from gpuallot.model.pod import Pod
from gpuallot.views.members import Event, Family, Member, Owner, latest_failures

_OF_WORKLOADS: Final = "type=Warning,involvedObject.kind!=Pod,involvedObject.kind!=Node"
_MOST_SUBJECTS: Final = 200


async def get_member(client: Client, kind: Kind, namespace: str, name: str) -> Member | None:
    body = await client.find(f"{kind.path(namespace)}/{name}")
    return msgspec.json.decode(body, type=Member) if body else None


async def find_gang(client: Client, namespace: str, name: str) -> Family | None:
    """The pods of the gang of that name, as if it were a workload that had made them."""

    def is_in(member: Member) -> bool:
        found = member_of(member.read(Pod))
        return found is not None and found.key.name == name

    pods = await listed(client, POD.path(namespace), Member, keep=is_in)
    return Family.of_gang(namespace, name, pods) if pods else None


async def _kind_of(client: Client, owner: Owner) -> Kind | None:
    """Whoever wrote the reference chose its words, and they go into an address."""
    if not all(map(paths.is_name, owner.api_version.split("/"))):
        return None
    usual = (kind for kind in MAKERS if kind[:2] == (owner.api_version, owner.kind))
    return next(usual, None) or await kind_in(client, owner.api_version, owner.kind.lower())


async def _failures(client: Client, path: str) -> dict[str, Event] | None:
    events = await listed(client, path, Event, {"fieldSelector": _OF_WORKLOADS}, Event.is_failure)
    return None if events is None else latest_failures(events)


async def read_family(client: Client, root: Member) -> tuple[Family, list[str]]:
    """Read all that a workload may have made. Also returns what the user may not read."""
    namespace = root.metadata.namespace
    members: list[Member] = []
    gaps = []
    due, known = [POD, *MAKERS], {(root.api_version, root.kind)}
    while due:
        known.update(kind[:2] for kind in due)
        lists = (listed(client, kind.path(namespace), Member) for kind in due)
        for kind, found in zip(due, await asyncio.gather(*lists), strict=True):
            members += (replace(member, kind=kind.name) for member in found or ())
            if found is None and kind in (POD, *MAKERS):
                gaps.append(f"you may not list the {kind.plural} of {namespace}")
        # An operator's own kinds may stand between, as a RayCluster does under a RayJob.
        owners = {(o.api_version, o.kind): o for m in members for o in m.metadata.owner_references}
        is_usual = root.api_version in USUAL_VERSIONS
        unknown = [] if is_usual else [owners[key] for key in owners.keys() - known]
        known.update(owners)
        due = list(filter(None, await asyncio.gather(*(_kind_of(client, o) for o in unknown))))
    failures = await _failures(client, f"/api/v1/namespaces/{namespace}/events")
    if failures is None:
        gaps.append(f"you may not list the events of {namespace}, which tell of refused pods")
    return Family(root, members, failures or {}), gaps


async def read_failures(client: Client) -> list[tuple[Member, Event]] | None:
    """The cluster's workloads that have lately failed to create something, newest first.

    One that the user may not read has only what its event says of it. None without the events.
    """
    failures = await _failures(client, "/api/v1/events")
    if failures is None:
        return None

    async def subject_of(event: Event) -> Member | None:
        subject = event.involved_object
        kind = await _kind_of(client, subject)
        if not (kind and paths.is_name(subject.name) and paths.is_name(subject.namespace)):
            return None
        try:
            member = await get_member(client, kind, subject.namespace, subject.name)
        except KubeError as error:
            if error.status != 403:
                raise
            return Member.named_by(subject)
        return member if member and member.metadata.uid == subject.uid else None

    events = sorted(failures.values(), key=lambda event: event.time, reverse=True)[:_MOST_SUBJECTS]
    subjects = await asyncio.gather(*map(subject_of, events))
    return [(member, event) for member, event in zip(subjects, events, strict=True) if member]
