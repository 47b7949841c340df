"""`gpuallot suggest`: find a workload, read what was seen of it, and print its sizes."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuallot.accounting.packing import UnreadableError
from gpuallot.accounting.tenants import NamespaceUse
from gpuallot.accounting.workloads import workload_of_pod
from gpuallot.cli.options import Target
from gpuallot.cli.subjects import find_subject
from gpuallot.cli.terminal import connected, show
from gpuallot.dialects import demand_or_none, hami, is_resource, renamed_in
from gpuallot.files.text import InputError
from gpuallot.kube import paths
from gpuallot.kube.accounts import read_use
from gpuallot.kube.client import Client, KubeError
from gpuallot.kube.kinds import find_kind, listed
from gpuallot.model import names
from gpuallot.model.claims import has_own_claims
from gpuallot.model.pod import Pod
from gpuallot.model.report import GPUReport
from gpuallot.model.tally import PodTally
from gpuallot.views.advice import Advice, advise
from gpuallot.views.advice_text import advice_lines
from gpuallot.views.families import read_family
from gpuallot.views.members import Family

# The namespace's record has every node's part, only a little older.
_MOST_REPORTS: Final = 32


class _Workload(NamedTuple):
    namespace: str
    # As the accounts name it, and each other name that they have for its pods.
    name: str
    known_as: set[str]
    pods: list[Pod]
    templates: list[Pod]


def show_suggestion(target: Target, spelled: str) -> None:
    """Print the sizes for a workload, a gang or a pod. Raises InputError."""

    async def run(client: Client) -> tuple[Advice, list[str]]:
        await client.server_time()
        try:
            workload = await _find(client, spelled, target.namespace)
        except InputError:
            if ended := await _of_deleted(client, spelled, target.namespace):
                return ended, []
            raise
        advice = await _advise(client, workload)
        samples = [*workload.templates, *workload.pods]
        if samples and not (advice.containers or any(map(_asks_for_cards, samples))):
            raise InputError(f"{workload.name} in namespace {workload.namespace} asks for no GPU")
        return advice, _in_other_dialects(workload.templates or workload.pods)

    advice, replaced = connected(target, run)
    show(target, advice, partial(advice_lines, advice, replaced))


def _accounts_name(kind: str, name: str) -> str:
    return f"{'deploy' if kind == 'Deployment' else kind.lower()}/{name}"


async def _find(client: Client, spelled: str, namespace: str | None) -> _Workload:
    subject = await find_subject(client, spelled, namespace)
    if isinstance(subject, Family):
        family = subject
    elif subject.kind == "Pod":
        return await _of_pod(client, subject.read(Pod))
    else:
        family, _ = await read_family(client, subject)
    root = family.root
    pods = [member.read(Pod) for member, _ in family.walk() if member.kind == "Pod"]
    name = _accounts_name(root.kind, root.name)
    return _Workload(
        namespace=root.metadata.namespace,
        name=name,
        known_as={name, *map(workload_of_pod, pods)},
        pods=pods,
        templates=root.templates(),
    )


async def _of_pod(client: Client, pod: Pod) -> _Workload:
    """A pod's limits are changed in its workload, for all of that workload's pods."""
    name = workload_of_pod(pod)
    path = paths.pods(pod.namespace)
    pods = await listed(client, path, Pod, keep=lambda each: workload_of_pod(each) == name)
    return _Workload(pod.namespace, name, {name}, pods or [pod], [])


async def _of_deleted(client: Client, spelled: str, namespace: str | None) -> Advice | None:
    """A Job's peaks outlast it, and are what its next run needs."""
    *before, name = spelled.split("/")
    namespace = before[0] if len(before) == 2 else namespace or client.namespace
    kind = await find_kind(client, before[-1] if before else "pod")
    if kind is None or len(before) > 2 or not paths.is_name(namespace):
        return None
    known_as = _accounts_name(kind.name, name)
    with suppress(InputError):
        advice = await _advise(client, _Workload(namespace, known_as, {known_as}, [], []))
        if advice.containers:
            return replace(advice, gaps=[f"{known_as} no longer exists; this is from its past"])
    return None


async def _advise(client: Client, workload: _Workload) -> Advice:
    namespace = workload.namespace
    nodes = sorted({pod.spec.node_name for pod in workload.pods} - {""})
    uses, fresh = await asyncio.gather(
        _read_use(client, namespace), _read_tallies(client, nodes[:_MOST_REPORTS])
    )
    if uses is None and not fresh:
        raise InputError(
            f"you may not read the GPUUsages of namespace {namespace}, which the role view allows; "
            "or the cluster's gpuallot is of an earlier release"
        )
    stored = (tally for use in uses or () for part in use.reports.values() for tally in part.pods)
    return advise(
        namespace=namespace,
        workload=workload.name,
        pods=workload.pods,
        tallies={tally.uid: tally for tally in (*stored, *fresh)},
        peaks=[p for use in uses or () for p in use.peaks if p.workload in workload.known_as],
    )


async def _read_use(client: Client, namespace: str) -> list[NamespaceUse] | None:
    try:
        return await read_use(client, namespace)
    except UnreadableError as error:
        raise InputError(f"the GPUUsage of namespace {namespace} can't be read: {error}") from None


async def _read_tallies(client: Client, nodes: Iterable[str]) -> list[PodTally]:
    """From the nodes' own reports, which only operators may read."""

    async def of_node(node: str) -> tuple[PodTally, ...]:
        try:
            body = await client.find(f"{paths.GPU_REPORTS}/{node}")
        except KubeError as error:
            if error.status != 403:
                raise
            return ()
        return msgspec.json.decode(body, type=GPUReport).spec.pods if body else ()

    return [tally for found in await asyncio.gather(*map(of_node, nodes)) for tally in found]


def _asks_for_cards(pod: Pod) -> bool:
    return bool(demand_or_none(pod) or pod.spec.resource_claims)


def _in_other_dialects(pods: Sequence[Pod]) -> list[str]:
    """What has to go, since memory or compute in two dialects is refused."""
    found = {n for pod in pods for n in pod.resources_spelled() if is_resource(n, renamed_in(pod))}
    # HAMi's priority is no amount, and makes a share a background one.
    amounts = sorted(name for name in found - {hami.PRIORITY} if not name.startswith(names.GROUP))
    by_claim = any(has_own_claims(pod) and not demand_or_none(pod) for pod in pods)
    return [*amounts, "its claim of cards"] if by_claim else amounts
