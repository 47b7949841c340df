"""The sandbox's inner process: isolate, start the cluster, then run the command or the tour."""

import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuallot.sandbox import FAILED, SandboxError, isolation
from gpuallot.sandbox.cluster import start_cluster
from gpuallot.sandbox.scene import start_scene
from gpuallot.sandbox.settings import CLUSTER, Settings
from gpuallot.sandbox.tour import run_tour


def main(settings: Settings) -> int:
    try:
        isolation.enter(settings)
    except subprocess.CalledProcessError as error:
        raise SandboxError(
            f"can't make a network bridge: {error.stderr.decode().strip()}"
        ) from None
    except OSError as error:
        raise SandboxError(f"can't isolate the sandbox: {error}") from None
    try:
        with_what = "gpuallot" if settings.install else "simulated cards"
        print(f"Starting a private Kubernetes cluster with {with_what}...", file=sys.stderr)
        start_cluster(settings)
        page = None if settings.page_socket is None else _serve_page(settings.page_socket)
        if settings.command:
            return _run(settings.command)
        if page:
            start_scene()
            print("Three teams are at work on it. Ctrl-C ends the demo.", flush=True)
            return isolation.exit_status(page.wait())
        run_tour()
        return 0
    finally:
        if settings.keep_logs:
            Path(settings.keep_logs).mkdir(parents=True, exist_ok=True)
            for log in CLUSTER.glob("*.log"):
                shutil.copy(log, settings.keep_logs)


def _serve_page(socket: int) -> subprocess.Popen[bytes]:
    """Start `gpuallot ui`, and return once it has printed its address."""
    page = subprocess.Popen(
        ["gpuallot", "ui", "--socket-fd", str(socket)],
        pass_fds=[socket],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        # Ctrl-C at the command's prompt is not for it. It ends with the sandbox.
        start_new_session=True,
    )
    assert page.stdout
    address = page.stdout.readline().decode()
    if not address:
        raise SandboxError("gpuallot ui did not start")
    print(address, end="", file=sys.stderr)
    return page


def _run(command: Sequence[str]) -> int:
    # Ctrl-C is now the command's business. A handler, unlike SIG_IGN, isn't passed on to it.
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return isolation.exit_status(subprocess.run(command, check=False).returncode)
    except OSError as error:
        print(f"gpuallot: can't run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


if __name__ == "__main__":
    try:
        sys.exit(main(msgspec.json.decode(sys.argv[1], type=Settings)))
    except (SandboxError, OSError) as failure:
        print(f"gpuallot: {failure}", file=sys.stderr)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
