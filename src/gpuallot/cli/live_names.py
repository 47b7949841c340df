"""The cluster's names for Tab. Someone is waiting at a prompt, so any trouble means none."""

import asyncio
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec
from cyclopts.completion import CompletionContext

from gpuallot.cli.completion import Live
from gpuallot.cli.subjects import GANG_WORDS
from gpuallot.dialects.gangs import member_of
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.kinds import CRON_JOB, MAKERS, POD, Kind, find_kind, listed
from gpuallot.model.cards import GPUNode
from gpuallot.model.objects import Object
from gpuallot.model.pod import Pod

_SECONDS: Final = 2
_PLAIN: Final = re.compile(r"[-./\w]+", re.ASCII)
# A ReplicaSet is known by its Deployment.
_WORKLOADS: Final = (*(kind for kind in MAKERS if kind.name != "ReplicaSet"), CRON_JOB)


def look_up(what: Live, context: CompletionContext) -> list[str]:
    """The cluster's names of this kind, by the connection flags that have been typed so far."""

    async def run() -> list[str]:
        file = _typed(context, "--kubeconfig")
        client = Client.connect(Path(file) if file else None, _typed(context, "--context"))
        try:
            async with asyncio.timeout(_SECONDS):
                return await _candidates(client, what, context)
        finally:
            await client.close()

    logging.disable()
    with suppress(KubeError, TimeoutError, msgspec.DecodeError):
        return asyncio.run(run())
    return []


def _typed(context: CompletionContext, name: str) -> str | None:
    argument = context.get(name)
    return argument.raw if argument else None


async def _candidates(client: Client, what: Live, context: CompletionContext) -> list[str]:
    match what:
        case "namespaces":
            return await _names(client, "/api/v1/namespaces")
        case "nodes":
            return await _names(client, paths.GPU_NODES)
        case "cards":
            node = _typed(context, "node") or _typed(context, "--node") or ""
            return await _cards(client, node, context.incomplete)
        case "subjects":
            namespace = _typed(context, "--namespace") or client.namespace
            kind = _typed(context, "what") if context.argument.field_info.name == "name" else None
            if not kind:
                return await _subjects(client, namespace, context.incomplete)
            return await _spelled(client, kind, namespace)


async def _names(client: Client, path: str) -> list[str]:
    return sorted(each.name for each in await listed(client, path, Object) or ())


async def _of_kind(client: Client, kind: Kind | None, namespace: str) -> list[str]:
    return await _names(client, kind.path(namespace)) if kind and paths.is_name(namespace) else []


async def _spelled(client: Client, word: str, namespace: str) -> list[str]:
    if word in GANG_WORDS:
        return await _gangs(client, namespace)
    return await _of_kind(client, await find_kind(client, word), namespace)


async def _gangs(client: Client, namespace: str) -> list[str]:
    pods = await listed(client, POD.path(namespace), Pod) if paths.is_name(namespace) else None
    # These go to a shell, and an annotation may have any text.
    found = {member.key.name for member in map(member_of, pods or ()) if member}
    return sorted(name for name in found if _PLAIN.fullmatch(name))


async def _cards(client: Client, node: str, begun: str) -> list[str]:
    body = await client.find(f"{paths.GPU_NODES}/{node}") if paths.is_name(node) else None
    if not body:
        return []
    cards = msgspec.json.decode(body, type=GPUNode).spec.cards
    return [card.uuid for card in cards] if begun[:1].isalpha() else [*map(str, range(len(cards)))]


async def _subjects(client: Client, namespace: str, begun: str) -> list[str]:
    word, slash, _ = begun.rpartition("/")
    if slash:
        named, _, spelled = word.rpartition("/")
        found = await _of_kind(client, POD, word)
        found = found or await _spelled(client, spelled, named or namespace)
        return [f"{word}/{name}" for name in found]
    kinds = (POD, *_WORKLOADS)
    lists = await asyncio.gather(
        *(_of_kind(client, kind, namespace) for kind in kinds), _gangs(client, namespace)
    )
    prefixes = ["" if kind is POD else f"{kind.name.lower()}/" for kind in kinds] + ["gang/"]
    return [prefix + name for prefix, found in zip(prefixes, lists, strict=True) for name in found]
