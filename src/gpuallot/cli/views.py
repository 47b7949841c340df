"""The commands that look at a running cluster: connect, read, judge and print."""

import asyncio
import gc
import json
import logging
import re
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Final, TypeVar

import msgspec
from rich.console import Console
from rich.text import Text

from gpuallot.cli.options import Target
from gpuallot.files.config import read_config
from gpuallot.files.documents import InputError
from gpuallot.kube import paths
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.objects import Value
from gpuallot.model.pod import Pod
from gpuallot.model.text import counted, printable, quoted
from gpuallot.views import cordons, doctor, explain, pages, top
from gpuallot.views.bars import Drawing, Order, View
from gpuallot.views.live import Screen
from gpuallot.views.reading import NOT_INSTALLED, Extra, Reader

_T = TypeVar("_T")
# Names go into addresses, where a slash or a question mark would mean something else.
_NAME: Final = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_NAMED_PODS: Final = 5


class _Waiting(Value, frozen=True):
    reason: str = ""
    message: str = ""


class _State(Value, frozen=True):
    waiting: _Waiting | None = None


class _Container(Value, frozen=True):
    name: str
    state: _State = _State()


class _Condition(_Waiting, frozen=True):
    type: str = ""


class _Status(_Waiting, frozen=True):
    conditions: tuple[_Condition, ...] = ()
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()


class _Words(Value, frozen=True):
    """The messages in a pod's status, which no daemon needs to keep."""

    status: _Status = _Status()

    def last(self) -> str | None:
        status = self.status
        held = [
            f"{c.name}: {c.state.waiting.message or c.state.waiting.reason}"
            for c in (*status.init_container_statuses, *status.container_statuses)
            if c.state.waiting and c.state.waiting.reason != "PodInitializing"
        ]
        refused = [c.message for c in status.conditions if c.type == "PodScheduled"]
        return status.message or "; ".join(filter(None, held + refused)) or None


def show_top(
    target: Target, view: View, order: Order, node: str | None, interval: float | None
) -> None:
    """With no interval, or with no terminal, it prints once."""
    config, console = read_config(target.config), _console()
    drawing = Drawing(view, order, console.width, not console.options.ascii_only)

    async def run(client: Client) -> None:
        reader = Reader(client, target.namespace or client.namespace, config.namespace)
        first = await reader.read([Extra.REPORTS])
        if not reader.installed:
            raise KubeError(404, NOT_INSTALLED)

        def figures() -> top.Top:
            return top.top(reader.snapshot(), config.policy, target.namespace, node)

        watched = sys.stdout.isatty() and not console.is_dumb_terminal
        if interval is None or target.output == "json" or not watched:
            found = top.top(first, config.policy, target.namespace, node)
            if node and first.gpu_nodes and not found.nodes:
                raise InputError(f"--node: no GPU node matches {quoted(node)}")
            show(target, found, lambda _: drawing.lines(found))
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


def show_explanation(target: Target, name: str) -> None:
    config = read_config(target.config)
    prefix, _, name = name.rpartition("/")
    named = None if prefix in ("", "pod", "pods", "po") else _checked(prefix, "namespace")
    if named and target.namespace not in (None, named):
        raise InputError(f"the pod is given in namespace {named}, and -n names another")
    _checked(name, "pod")

    async def run(client: Client) -> explain.Explanation:
        namespace = named or target.namespace or client.namespace
        await client.server_time()
        try:
            body = await client.get(paths.pod_named(namespace, name))
        except KubeError as error:
            if error.status == 404:
                raise InputError(f"there is no pod {name} in namespace {namespace}") from None
            raise
        pod, words = (msgspec.json.decode(body, type=Pod), msgspec.json.decode(body, type=_Words))
        extras = [Extra.QUOTAS, Extra.NODES, Extra.EVERY_POD]
        cluster = await (reader := Reader(client, namespace, config.namespace)).read(extras)
        if not reader.installed:
            raise KubeError(404, NOT_INSTALLED)
        return explain.explain(pod, words.last(), cluster, config.policy)

    about = connected(target, run)
    show(target, about, lambda width: pages.explanation_lines(about, width))


def show_diagnosis(target: Target) -> int:
    from gpuallot.views.probing import Probe

    config = read_config(target.config)

    async def run(client: Client) -> doctor.Diagnosis:
        namespace = target.namespace or client.namespace
        reader = Reader(client, namespace, config.namespace)
        cluster = await reader.read([Extra.REPORTS, Extra.NODES])
        probe = Probe(client, namespace, cluster.now)
        await probe.run(installed=reader.installed, needs_control=doctor.needs_control(cluster))
        return doctor.diagnose(cluster, probe.findings, probe.skipped)

    diagnosis = connected(target, run)
    show(target, diagnosis, lambda width: pages.diagnosis_lines(diagnosis, width))
    return int(diagnosis.has_fault)


def show_cordons(target: Target, node: str, cards: Sequence[str], reason: str | None) -> None:
    if not cards:
        raise InputError("name a card too, by index or UUID; `kubectl cordon` closes a whole node")
    _checked(node, "node")
    changes = connected(target, lambda client: cordons.set_cordons(client, node, cards, reason))
    show(
        target,
        {"cards": changes},
        lambda width: (line for each in changes for line in pages.wrapped(_told(each), width)),
    )


def _told(change: cordons.Change) -> str:
    card = change.uuid if change.index is None else f"{change.index} ({change.uuid})"
    state = "cordoned" if change.cordoned else "uncordoned"
    text = f"{change.node} card {card} {'' if change.changed else 'was already '}{state}"
    if change.cordoned and change.pods:
        more = ", ..." * (len(change.pods) > _NAMED_PODS)
        held = f"{counted(len(change.pods), 'pod')}: {', '.join(change.pods[:_NAMED_PODS])}{more}"
        return f"{text}; still held by {held}"
    if change.fault and not change.cordoned:
        return f"{text}; it opens once its agent finds it sound (last fault: {change.fault})"
    return text


def connected(target: Target, work: Callable[[Client], Awaitable[_T]]) -> _T:
    """Raises InputError, also for a cluster that can't be read."""
    if target.namespace is not None:
        _checked(target.namespace, "namespace")

    async def run() -> _T:
        client = Client.connect(target.kubeconfig, target.context)
        try:
            return await work(client)
        except KubeError as error:
            raise KubeError(error.status, f"{client.server}: {error}") from None
        except msgspec.DecodeError as error:
            raise KubeError(0, f"{client.server} doesn't answer as Kubernetes does") from error
        finally:
            await client.close()

    # A large cluster is a million small objects with no cycles, and the collector's passes over
    # them would double the time of a command that is about to exit.
    gc.disable()
    try:
        return asyncio.run(run())
    except KubeError as error:
        raise InputError(printable(str(error))) from None


def _checked(name: str, kind: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"{quoted(name)} can't be the name of a {kind}")
    return name


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def show(target: Target, value: Any, lines: Callable[[int], Iterable[Text]]) -> None:
    if target.output == "json":
        text = msgspec.json.format(msgspec.json.encode(value)).decode()
        # JSON lets these through, and some of them steer terminals.
        print(re.sub(r"[^\x00-\x7e]+", lambda run: json.dumps(run[0])[1:-1], text))
        return
    console = _console()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    for line in lines(console.width):
        if console.color_system:
            console.print(line, soft_wrap=True)
        else:
            print(line.plain)
