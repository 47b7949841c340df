"""Work out `gpuallot migrate`'s whole report from a cluster's objects."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Final

from msgspec import Struct

from gpuallot.dialects import aliyun, kai
from gpuallot.dialects.records import Manager, RecordedCard, reserves
from gpuallot.dialects.unread import is_unread_gpu
from gpuallot.migrate import chart, plugin, queues, steps, survey
from gpuallot.migrate.draft import Draft
from gpuallot.migrate.estate import Estate
from gpuallot.migrate.installs import Install, Role, find_installs
from gpuallot.migrate.rows import ROWS
from gpuallot.migrate.settings import carry_settings, find_renamed
from gpuallot.migrate.table import Kind, Verdict
from gpuallot.model import names
from gpuallot.model.cards import Decider
from gpuallot.model.nvidia import KEPT
from gpuallot.model.text import quoted

_SCHEDULERS: Final = {Manager.VOLCANO: "volcano", Manager.KAI: kai.SCHEDULER}


class Found(Struct, frozen=True):
    """One other manager, and where it was found."""

    name: Manager
    workloads: list[str]
    nodes: list[str]
    pods: int
    settings: dict[str, str]


class ForeignPod(Struct, frozen=True):
    """A GPU pod of another manager's, with its demand and the cards that are recorded on it."""

    name: str
    namespace: str
    node: str | None
    manager: Manager
    demand: str
    recorded: dict[str, tuple[RecordedCard, ...]]


class ReportedDifference(Struct, frozen=True):
    """Something that will behave differently, and the places where it was met."""

    manager: Manager
    name: str
    verdict: Verdict
    text: str
    places: list[str]


class Report(Struct, frozen=True):
    """What `gpuallot migrate` prints. Its fields are the keys of `-o json`."""

    managers: list[Found]
    # The nodes that gpuallot serves already.
    switched: list[str]
    pods: list[ForeignPod]
    config: dict[str, Any]
    differences: list[ReportedDifference]
    forward: list[steps.Step]
    back: list[steps.Step]
    gaps: list[str]
    # For the Helm chart.
    values: dict[str, Any] = {}
    # Ours, in place of KAI's and Volcano's, and what to know before applying them.
    queues: list[dict[str, Any]] = []
    queue_notes: list[str] = []


def make_report(estate: Estate) -> Report:
    """Find the other managers, and work out the configuration and the steps that replace them."""
    installs = list(find_installs(sorted(estate.workloads, key=lambda each: each.title)))
    switched = sorted(_switched(estate))
    named = find_renamed(installs, estate)
    served = {}
    for name, node in sorted(estate.nodes.items()):
        if name in switched:
            continue
        if serving := survey.managers_of(node, installs, named):
            served[name] = serving
    managers = _managers(estate, installs, served, named)
    draft = Draft()
    replicated = _configure(managers, installs, served, estate, draft)
    pods = sorted(_review(estate, installs, served, draft), key=lambda p: (p.namespace, p.name))
    counts = Counter(pod.manager for pod in pods)
    found = [
        Found(
            name=manager,
            workloads=list(
                dict.fromkeys(i.workload.title for i in installs if i.manager is manager)
            ),
            nodes=[name for name, serving in served.items() if manager in serving],
            pods=counts[manager],
            settings=draft.found[manager],
        )
        for manager in managers
    ]
    changes = [
        ReportedDifference(*each, list(places)) for each, places in draft.differences.items()
    ]
    forward = steps.forward(managers, installs, list(served), replicated, draft) if managers else ()
    templates = (workload.pod for workload in estate.workloads)
    converted = queues.convert(estate.queues, (*estate.pods, *templates), estate.nodes.values())
    return Report(
        managers=found,
        switched=switched,
        pods=pods,
        config=draft.file(),
        differences=sorted(changes, key=lambda change: change.verdict is not Verdict.UNSUPPORTED),
        forward=list(forward),
        back=list(steps.back(managers, installs, draft)) if managers else [],
        gaps=[*estate.gaps, *_unseen(managers, installs, estate), *_unknown(estate, draft)],
        values=chart.values(draft),
        queues=converted.manifests,
        queue_notes=converted.notes,
    )


def _switched(estate: Estate) -> set[str]:
    ticketed = {
        name
        for name, node in estate.nodes.items()
        if str(node.status.allocatable.get(names.TICKET, 0)) != "0"
    }
    kept = {name for name, node in estate.gpu_nodes.items() if node.spec.closed == KEPT}
    return (ticketed | estate.gpu_nodes.keys()) - kept


def _managers(
    estate: Estate, installs: Sequence[Install], served: Mapping[str, list[Manager]], named: Draft
) -> list[Manager]:
    """KAI counts only where pods use its fractions: for whole cards it can stay as it is."""
    pods = (*estate.pods, *(workload.pod for workload in estate.workloads))
    spoken = {survey.dialect_of(pod, named) for pod in pods if pod.grant_text is None}
    spoken.discard(Manager.NVIDIA)
    installed = {i.manager for i in installs if i.role in (Role.PLUGIN, Role.SCHEDULER)}
    serving = {manager for managers in served.values() for manager in managers}
    return [each for each in Manager if each in spoken | serving | installed - {Manager.KAI}]


def _configure(
    managers: Collection[Manager],
    installs: Sequence[Install],
    served: Mapping[str, list[Manager]],
    estate: Estate,
    draft: Draft,
) -> list[str]:
    """Returns the nodes that have replicas."""
    if managers:
        draft.set("peers.keepNodes", {steps.KEEP: "true"})
    if list(managers) == [Manager.NVIDIA]:
        draft.set("nvidia.decider", Decider.KUBELET)
    plugin.carry_variables(installs, estate, draft)
    nodes = [estate.nodes[name] for name, serving in served.items() if Manager.NVIDIA in serving]
    replicated: set[str] = set()
    for install in installs:
        if (install.manager, install.role) == (Manager.NVIDIA, Role.PLUGIN):
            replicated |= plugin.carry_files(
                install, list(filter(install.selects, nodes)), estate, draft
            )
    for manager in managers:
        if manager is not Manager.NVIDIA:
            carry_settings(manager, [i for i in installs if i.manager is manager], estate, draft)
        if manager in _SCHEDULERS:
            draft.set("peers.schedulerNames", _SCHEDULERS[manager])
        if manager is Manager.TKESTACK:
            draft.set("metrics.also", "tkestack")
        for row in (row for row in ROWS[manager] if row.kind is Kind.BEHAVIOUR):
            draft.note(manager, row.spellings, row.verdict, row.text)
    return sorted(replicated)


def _review(
    estate: Estate, installs: Sequence[Install], served: Mapping[str, list[Manager]], draft: Draft
) -> Iterator[ForeignPod]:
    offered = {name for n in estate.nodes.values() for name in n.status.allocatable}.__contains__
    # A manager's own containers see every card, and need no grant.
    programs = {(install.program.name, install.program.image) for install in installs}
    for workload in estate.workloads:
        if programs.isdisjoint((c.name, c.image) for c in workload.pod.spec.containers):
            survey.review(workload.pod, workload.title, draft, offered)
    reservations = defaultdict(list)
    for pod in filter(reserves, estate.pods):
        reservations[pod.spec.node_name].append(pod)
    for pod in estate.pods:
        if pod.grant_text or not programs.isdisjoint(
            (c.name, c.image) for c in pod.spec.containers
        ):
            continue
        demand = survey.review(pod, f"Pod {pod.full_name}", draft, offered)
        if manager := survey.dialect_of(pod, draft):
            node = pod.spec.node_name
            if manager is Manager.NVIDIA and manager not in served.get(node, ()):
                forks = (m for m in served.get(node, ()) if survey.has_nvidias_name(m, draft))
                manager = next(forks, manager)
            cards = survey.recorded(pod, manager, reservations[node], draft)
            yield ForeignPod(
                name=pod.name,
                namespace=pod.namespace,
                node=node or None,
                manager=manager,
                demand=demand,
                recorded=cards,
            )


def _unknown(estate: Estate, draft: Draft) -> Iterator[str]:
    stated = (item for node in estate.nodes.values() for item in node.status.allocatable.items())
    for name in sorted({name for name, amount in stated if str(amount) != "0"} - {aliyun.COUNT}):
        if is_unread_gpu(name, draft.renamed):
            yield (
                f"nodes offer {quoted(name)}, which no manager here was seen to have; "
                "if it was renamed, list it in peers.resourceNames"
            )


def _unseen(
    managers: Collection[Manager], installs: Sequence[Install], estate: Estate
) -> Iterator[str]:
    plugins = {install.manager for install in installs if install.role is Role.PLUGIN}
    for manager in managers:
        if manager not in plugins | {Manager.KAI}:
            yield f"no DaemonSet of {manager}'s was recognised, so its defaults are assumed"
    wanted = {key for i in installs if i.role is Role.PLUGIN for key in i.config_maps()}
    for namespace, name in sorted(wanted - estate.config_maps.keys()):
        yield f"ConfigMap {namespace}/{name} can't be seen, so its settings aren't here"
