"""What commands that read a cluster share: the connection, and the result on a terminal."""

import asyncio
import gc
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final, TypeVar

import msgspec
from rich.console import Console
from rich.text import Text

from gpuallot.cli.options import Connection, Target
from gpuallot.files.text import InputError
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.text import printable, quoted

_T = TypeVar("_T")
# Names go into addresses, where a slash or a question mark would mean something else.
_NAME: Final = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


def connected(target: Connection, work: Callable[[Client], Awaitable[_T]]) -> _T:
    """Run `work` with a client. Raises InputError, also for a cluster that can't be read."""
    if target.namespace is not None:
        checked_name(target.namespace, "namespace")

    # Not returned by the task, since `asyncio.run` takes the `repr` of that, however large.
    results: list[_T] = []

    async def run() -> None:
        client = Client.connect(target.kubeconfig, target.context)
        try:
            results.append(await work(client))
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
        asyncio.run(run())
    except KubeError as error:
        raise InputError(printable(str(error))) from None
    return results[0]


def checked_name(name: str, kind: str) -> str:
    """The name, if a Kubernetes object can have it. Raises InputError."""
    if not _NAME.fullmatch(name):
        raise InputError(f"{quoted(name)} can't be the name of a {kind}")
    return name


def plain_console() -> Console:
    """A console that prints users' text as it is, with no markup read into it."""
    return Console(markup=False, highlight=False, emoji=False)


def show(target: Target, value: Any, lines: Callable[[int], Iterable[Text]]) -> None:
    """Print the value as JSON, or the lines that `lines` makes for the terminal's width."""
    if target.output == "json":
        print_json(value)
    else:
        print_lines(lines)


def print_json(value: Any) -> None:
    """Print the value as JSON, in ASCII."""
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    # JSON lets these through, and some of them steer terminals.
    if not text.isascii() or "\x7f" in text:
        text = re.sub(r"[^\x00-\x7e]+", lambda run: json.dumps(run[0])[1:-1], text)
    print(text)


def print_lines(lines: Callable[[int], Iterable[Text]]) -> None:
    """Print the lines that `lines` makes for the terminal's width."""
    console = plain_console()
    for line in lines(console.width):
        if console.color_system:
            console.print(line, soft_wrap=True)
        else:
            print(line.plain)
