"""Which of the kinds that describe gangs the API server has, and their objects."""

import asyncio
from collections.abc import Collection

import msgspec

from gpuallot.dialects.gangs.kinds import KINDS, GroupKind, GroupObject, read_object
from gpuallot.kube.client import Client
from gpuallot.kube.kinds import Kind, kind_in, listed
from gpuallot.model.gang import GangKey, Group
from gpuallot.model.objects import Value


class _Version(Value, frozen=True):
    group_version: str


class _ApiGroup(Value, frozen=True):
    name: str
    versions: list[_Version]


class _ApiGroups(Value, frozen=True):
    groups: list[_ApiGroup]


async def served_versions(client: Client) -> dict[str, list[str]]:
    """By API group, its versions as in `batch/v1`, the preferred one first. Raises KubeError."""
    groups = msgspec.json.decode(await client.get("/apis"), type=_ApiGroups).groups
    return {each.name: [version.group_version for version in each.versions] for each in groups}


async def served_kind(
    client: Client, kind: GroupKind, versions: dict[str, list[str]]
) -> Kind | None:
    """The first of its group's versions that has the kind."""
    for version in versions.get(kind.api_group, ()):
        if found := await kind_in(client, version, kind.plural):
            return found
    return None


def path_of(kind: Kind) -> str:
    """Of its objects in all namespaces."""
    return f"/apis/{kind.api_version}/{kind.plural}"


async def list_groups(
    client: Client, dialects: Collection[str] = KINDS.keys(), namespace: str | None = None
) -> tuple[dict[GangKey, Group], list[str]]:
    """The groups of these dialects, and the dialects that the user may not read.

    Raises KubeError.
    """
    unread = []
    wanted = [KINDS[dialect] for dialect in KINDS if dialect in dialects]
    versions = await served_versions(client) if wanted else {}

    async def objects(kind: GroupKind) -> list[dict[GangKey, Group]]:
        served = await served_kind(client, kind, versions)
        if served is None:
            return []
        path = served.path(namespace) if namespace else path_of(served)
        found = await listed(client, path, GroupObject)
        if found is None:
            unread.append(kind.dialect)
        return [read_object(kind, each) for each in found or ()]

    read = await asyncio.gather(*map(objects, wanted))
    groups = {key: group for kind in read for each in kind for key, group in each.items()}
    return groups, sorted(unread)
