"""Which pod, workload or gang a word of the command line means."""

from contextlib import suppress
from typing import Final, NamedTuple

from gpuallot.cli.terminal import checked_name
from gpuallot.files.text import InputError
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.kinds import POD, Kind, find_kind
from gpuallot.model.text import quoted
from gpuallot.views.families import find_gang, get_member
from gpuallot.views.members import Family, Member

GANG_WORDS: Final = ("gang", "gangs")
# A gang is also found by these, where no such object has its name.
_JOB_WORDS: Final = ("job", "jobs")


async def find_subject(client: Client, spelled: str, namespace: str | None) -> Member | Family:
    """The object or gang that `[NAMESPACE/][KIND/]NAME` means. Raises InputError and KubeError.

    `namespace` is that of `-n`.
    """
    meant = _gang_meant(spelled, namespace, client.namespace)
    if meant and meant.is_named_so:
        if gang := await find_gang(client, meant.namespace, meant.name):
            return gang
        # A namespace may be called `gang`.
        with suppress(InputError, KubeError):
            return await _find_object(client, spelled, namespace)
        raise InputError(f"no pod in namespace {meant.namespace} is in a gang {quoted(meant.name)}")
    try:
        return await _find_object(client, spelled, namespace)
    except (InputError, KubeError):
        # A tenant may be allowed to read pods, and not Jobs.
        if gang := meant and await find_gang(client, meant.namespace, meant.name):
            return gang
        raise


class _Gang(NamedTuple):
    namespace: str
    name: str
    is_named_so: bool


def _gang_meant(spelled: str, namespace: str | None, default: str) -> _Gang | None:
    """The gang that these words could mean. Some dialects' names have slashes of their own."""
    match spelled.split("/"):
        case [word, *parts] if parts and word in GANG_WORDS:
            found = _Gang(namespace or default, "/".join(parts), is_named_so=True)
        case [named, word, *parts] if parts and word in GANG_WORDS + _JOB_WORDS:
            _agreeing(named, namespace)
            found = _Gang(named, "/".join(parts), is_named_so=word in GANG_WORDS)
        case [name] | ["job" | "jobs", name]:
            found = _Gang(namespace or default, name, is_named_so=False)
        case _:
            return None
    return found if paths.is_name(found.namespace) else None


async def _find_object(client: Client, spelled: str, namespace: str | None) -> Member:
    *before, name = spelled.split("/")
    checked_name(name, "pod or workload")
    match before:
        case [] | ["pod" | "pods" | "po"]:
            return await _existing(client, POD, namespace or client.namespace, name)
        case [word]:
            return await _either(client, word, name, namespace)
        case [named, word]:
            _agreeing(named, namespace)
            if kind := await find_kind(client, word):
                return await _existing(client, kind, named, name)
            raise InputError(f"{quoted(word)} is no kind of workload here")
    raise InputError(f"{quoted(spelled)} has too many parts; write [NAMESPACE/][KIND/]NAME")


async def _either(client: Client, word: str, name: str, namespace: str | None) -> Member:
    """A namespace may be called `jobs`, so its pod comes first."""
    if namespace in (None, word):
        with suppress(InputError, KubeError):
            return await _existing(client, POD, checked_name(word, "namespace"), name)
    kind = await find_kind(client, word) if word else None
    if kind:
        return await _existing(client, kind, namespace or client.namespace, name)
    if namespace not in (None, word):
        raise InputError(f"{quoted(word)} is no kind of workload here, and not the namespace of -n")
    hint = f", and {word} is no kind of workload here"
    return await _existing(client, POD, checked_name(word, "namespace"), name, hint)


def _agreeing(named: str, namespace: str | None) -> None:
    if namespace not in (None, checked_name(named, "namespace")):
        raise InputError(f"the name is given in namespace {named}, and -n names another")


async def _existing(
    client: Client, kind: Kind, namespace: str, name: str, hint: str = ""
) -> Member:
    if member := await get_member(client, kind, namespace, name):
        return member
    raise InputError(f"there is no {kind.name.lower()} {name} in namespace {namespace}{hint}")
