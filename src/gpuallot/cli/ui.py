"""`gpuallot ui`: take a port on loopback, and serve the page there until a signal comes."""

import errno
import socket
from pathlib import Path
from typing import Annotated, Final

from cyclopts import Parameter, validators

from gpuallot.cli.completion import live
from gpuallot.cli.options import ConfigFile, Target

DEFAULT_PORT: Final = 8470
Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]


def ui(
    *,
    port: Port = DEFAULT_PORT,
    namespace: Annotated[str | None, Parameter(alias="-n", completer=live("namespaces"))] = None,
    context: str | None = None,
    kubeconfig: Path | None = None,
    config: ConfigFile = None,
    socket_fd: Annotated[int | None, Parameter(show=False)] = None,
) -> None:
    """Serve a read-only page of cards, teams, waiting jobs and waste, for this machine's browser.

    Parameters
    ----------
    port
        On 127.0.0.1. 0 takes any free one.
    namespace
        Show only its pods and use. Default: all that you may read.
    context
        Default: the current one.
    kubeconfig
        Default: $KUBECONFIG, else a pod's service account, else ~/.kube/config.
    socket_fd
        A listening socket in place of the port. The demo passes one from outside its network.
    """
    target = Target(namespace=namespace, context=context, kubeconfig=kubeconfig, config=config)
    with listen(port) if socket_fd is None else socket.socket(fileno=socket_fd) as listener:
        _serve(target, listener)


def listen(port: int) -> socket.socket:
    """A socket that listens on loopback. Raises InputError."""
    from gpuallot.files.text import InputError

    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        causes = {errno.EADDRINUSE: "the port is in use", errno.EACCES: "that port needs root"}
        cause = causes.get(error.errno or 0, error.strerror)
        advice = "give another with --port, or --port 0 for any free one"
        raise InputError(f"can't listen on 127.0.0.1:{port}: {cause}; {advice}") from None


def _serve(target: Target, listener: socket.socket) -> None:
    import gc
    import logging

    from gpuallot.cli.terminal import connected
    from gpuallot.daemon import run_until_signalled
    from gpuallot.files.config import read_config
    from gpuallot.http_server import serving_socket
    from gpuallot.kube.client import Client
    from gpuallot.ui.feed import Feed
    from gpuallot.ui.server import application

    given = read_config(target.config) if target.config else None

    async def run(client: Client) -> None:
        # Each new overview is a great many objects with no cycles, so passes should be rare.
        gc.set_threshold(100_000)
        gc.enable()
        # The page tells of a broken watch itself.
        logging.disable(logging.WARNING)
        feed = Feed(client, namespace=target.namespace, given=given)
        async with serving_socket(application(feed), listener):
            print(f"The page is at http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
            await run_until_signalled([feed.run()])

    connected(target, run)
