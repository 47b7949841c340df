"""The commands that look at a running cluster: connect, read, judge and print."""

import asyncio
import gc
import logging
import sys
from functools import partial

from gpuallot.cli.options import Target
from gpuallot.cli.subjects import find_subject
from gpuallot.cli.terminal import connected, plain_console, show
from gpuallot.files.config import read_config
from gpuallot.files.text import InputError
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.config import Config
from gpuallot.model.pod import Pod
from gpuallot.model.text import quoted
from gpuallot.views import doctor, explain, families, pages, top, workload
from gpuallot.views.bars import Drawing, View
from gpuallot.views.explanation import Explanation
from gpuallot.views.live import Screen
from gpuallot.views.members import Family, Member
from gpuallot.views.pod_events import Words
from gpuallot.views.reading import NOT_INSTALLED, Extra, Reader
from gpuallot.views.selection import Order, Selection, in_order, narrowed


def given_config(target: Target) -> Config | None:
    """The configuration that `--config` names. None leaves it to the cluster's own."""
    return read_config(target.config) if target.config else None


def show_top(
    target: Target,
    *,
    view: View,
    order: Order,
    node: str | None,
    selection: Selection,
    interval: float | None,
) -> None:
    """`gpuallot top`. With no interval, or with no terminal, it prints once."""
    given, console = given_config(target), plain_console()
    drawing = Drawing(view, order, console.width, not console.options.ascii_only)

    async def run(client: Client) -> None:
        reader = Reader(client, target.namespace or client.namespace, given)
        first = await reader.read([Extra.REPORTS, Extra.NODES, Extra.ALL_QUOTAS, Extra.PLAIN_NAMES])
        if not reader.installed:
            raise KubeError(404, NOT_INSTALLED)

        def figures() -> top.Top:
            cluster = reader.snapshot()
            return narrowed(top.top(cluster, target.namespace, node), selection, cluster)

        watched = sys.stdout.isatty() and not console.is_dumb_terminal
        if interval is None or target.output == "json" or not watched:
            found = top.top(first, target.namespace, node)
            if node and first.gpu_nodes and not found.nodes:
                raise InputError(f"--node: no GPU node matches {quoted(node)}")
            found = narrowed(found, selection, first)
            if selection.card and first.gpu_nodes and not found.cards:
                raise InputError(f"--card: no card matches {quoted(selection.card)}")
            show(target, in_order(found, order), lambda _: drawing.lines(found))
            return
        gc.enable()
        # A log line would tear the screen, which tells of a broken watch itself.
        logging.disable()
        following = asyncio.create_task(reader.follow())
        try:
            await Screen(console, drawing, figures).run(interval)
        finally:
            following.cancel()
            await asyncio.wait([following])

    connected(target, run)


def show_explanation(target: Target, spelled: str) -> None:
    """`gpuallot explain`, for a pod, a workload or a gang."""
    given = given_config(target)

    async def run(client: Client) -> Explanation | workload.Summary:
        await client.server_time()
        subject = await find_subject(client, spelled, target.namespace)
        root = subject.root if isinstance(subject, Family) else subject
        reader = Reader(client, root.metadata.namespace, given)
        extras = [Extra.QUOTAS, Extra.NODES, Extra.EVERY_POD, Extra.BUDGETS, Extra.JOB_EVENTS]
        extras.append(Extra.NAMESPACES)
        if root.kind != "Pod":
            extras.append(Extra.LIMIT_RANGES)
        if root.kind != "Pod" or root.read(Pod).spec.node_name:
            extras.append(Extra.REPORTS)
        cluster = await reader.read(extras)
        if not reader.installed:
            raise KubeError(404, NOT_INSTALLED)
        # The reports are large, and tell a waiting pod only of idle pods that would give way.
        if Extra.REPORTS not in extras and cluster.has_idle_timeouts:
            cluster = await reader.read_reports()
        if root.kind == "Pod":
            return explain.explain(root.read(Pod), await _last_word(client, root), cluster)
        if isinstance(subject, Family):
            family = subject
        else:
            family, gaps = await families.read_family(client, root)
            cluster.gaps += gaps
        alike = workload.alike_pods(family)
        firsts = (pods[0] for pods in alike[: workload.MOST_EXPLAINED])
        said = {pod.name: await _last_word(client, pod) for pod in firsts}
        return workload.summarise(family, alike, said, cluster)

    about = connected(target, run)
    if isinstance(about, Explanation):
        show(target, about, partial(pages.explanation_lines, about))
    else:
        show(target, about, partial(pages.summary_lines, about))


async def _last_word(client: Client, pod: Member) -> str | None:
    return await pod.read(Words).told(client, pod.read(Pod))


def show_diagnosis(target: Target) -> int:
    """`gpuallot doctor`. It gives the exit status: 1 where something is at fault."""
    from gpuallot.views.probing import Probe

    given = given_config(target)

    async def run(client: Client) -> doctor.Diagnosis:
        namespace = target.namespace or client.namespace
        reader = Reader(client, namespace, given)
        extras = [Extra.REPORTS, Extra.NODES, Extra.ALL_QUOTAS, Extra.LIMIT_RANGES, Extra.WORDS]
        cluster = await reader.read([*extras, Extra.BUDGETS, Extra.EVERY_POD])
        cluster.failures = await families.read_failures(client)
        probe = Probe(client, namespace, cluster.now)
        await probe.run(installed=reader.installed, needs_control=cluster.needs_control)
        return doctor.diagnose(cluster, probe.findings, probe.skipped)

    diagnosis = connected(target, run)
    show(target, diagnosis, lambda width: pages.diagnosis_lines(diagnosis, width))
    return int(diagnosis.has_fault)
