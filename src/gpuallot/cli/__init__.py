"""The `gpuallot` command. Each command imports what it needs, so that the others start fast."""

import io
import os
import signal
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from cyclopts import App, CycloptsError, Parameter, validators

from gpuallot import __version__
from gpuallot.cli import cluster, defrag, inspecting
from gpuallot.cli.completion import Shell, answer_kubectl, script_for
from gpuallot.cli.options import ConfigFile, Target
from gpuallot.cli.ui import DEFAULT_PORT, Port

_BAD_INPUT = 2

app = App(
    name="gpuallot",
    help="One GPU manager for Kubernetes.",
    version=__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)

_Kubeconfig = Annotated[
    Path | None, Parameter(help="Default: $KUBECONFIG, else the pod's service account.")
]


@app.command
def plan(
    *files: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    output: Annotated[Literal["text", "json"], Parameter(alias="-o")] = "text",
    config: ConfigFile = None,
    namespace: Annotated[str | None, Parameter(alias="-n")] = None,
    live: Annotated[bool, Parameter(name="--cluster")] = False,
    context: str | None = None,
    kubeconfig: Path | None = None,
) -> None:
    """Show where pods would go, and why not, on described nodes or in a live cluster.

    Parameters
    ----------
    files
        GPUNodes, Nodes, ResourceQuotas, Queues, pods, workloads, pod groups and claims, as YAML or
        JSON. `-` is standard input.
    output
        The form of the result.
    namespace
        For objects that name none. Default: `default`, or with `--cluster` the context's.
    live
        Start from the cluster's nodes, pods, quotas and settings. It changes nothing there.
    context
        With `--cluster`. Default: the current one.
    kubeconfig
        With `--cluster`. Default: $KUBECONFIG, else a pod's service account, else ~/.kube/config.
    """
    from gpuallot.cli.plans import show_plan_for

    if not files:
        _fail("plan needs a file, as in: gpuallot plan node.yaml pods.yaml", _BAD_INPUT)
    if (context or kubeconfig) and not live:
        _fail("--context and --kubeconfig are for plan --cluster", _BAD_INPUT)
    target = Target(
        namespace=namespace, output=output, context=context, kubeconfig=kubeconfig, config=config
    )
    show_plan_for(files, target, live=live)


@app.command
def topology(
    file: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    output: Annotated[
        Literal["text", "tree", "matrix", "json", "nccl", "gpunode"], Parameter(alias="-o")
    ] = "text",
    hint: Path | None = None,
    sysfs: Path | None = None,
    model: str | None = None,
    memory_mib: int | None = None,
    name: str = "node1",
    config: ConfigFile = None,
) -> None:
    """Show how the GPUs and NICs of this machine, or of a saved one, are connected.

    Parameters
    ----------
    file
        NCCL XML, hwloc XML, `nvidia-smi topo -m`, `nvidia-smi -q -x` or a GPUNode. `-` is standard
        input. Default: this machine.
    output
        The form of the result. `text` is the tree and the matrix.
    hint
        A file whose places override the others, for a virtual machine with a flat PCI tree.
    sysfs
        Where sysfs is mounted. Default: as configured for the agent.
    model
        For `-o gpunode`: the cards' model, where the source doesn't say.
    memory_mib
        For `-o gpunode`: each card's usable memory, where the source doesn't say.
    name
        For `-o gpunode`: the node's name.
    """
    from gpuallot.cli.topology import read_source, show_topology
    from gpuallot.files.config import read_config

    found = read_source(file, hint=hint, sysfs=sysfs, config=read_config(config))
    show_topology(found, output, model=model, memory_mib=memory_mib, name=name)


@app.command
def demo(
    *command: str,
    node: Path | None = None,
    config: Path | None = None,
    containerd: Annotated[Literal["1", "2"] | None, Parameter(env_var="CONTAINERD")] = None,
    feature_gates: Annotated[str, Parameter(env_var="FEATURE_GATES")] = "",
    scheduler_config: Annotated[Path | None, Parameter(env_var="SCHEDULER_CONFIG")] = None,
    keep_logs: Annotated[Path | None, Parameter(env_var="KEEP_LOGS")] = None,
    tickets: Literal["dra", "plugin", "auto"] | None = None,
    no_install: bool = False,
    ui: bool = False,
    port: Port | None = None,
) -> None:
    """Start a private, real cluster with simulated cards, and take the tour or run a command.

    Parameters
    ----------
    command
        After `--`: run this beside the cluster, and exit with its status.
    node
        A GPUNode file with the cards to simulate. Default: two GeForce RTX 2080 Ti.
    config
        A configuration file for the agent and control.
    containerd
        The major version to run. Default: the one on PATH if it is 1.7 or later, else 2.
    feature_gates
        For every Kubernetes component, as in `A=true,B=false`.
    scheduler_config
        A KubeSchedulerConfiguration for the stock scheduler.
    keep_logs
        Copy every component's log to this folder at the end.
    tickets
        What carries tickets: DRA claims, the device plugin, or claims where the cluster has them.
        Default: as configured, which by default is `auto`.
    no_install
        Leave gpuallot out of the cluster, to try the Helm chart in it.
    ui
        Serve the page of `gpuallot ui` to this machine's browser. The default node then has eight
        cards, and with no command three teams work on them until Ctrl-C.
    port
        With `--ui`: the page's port on 127.0.0.1. Default: that of `gpuallot ui`.
    """
    from gpuallot.cli.demo import run_demo

    if port is not None and not ui:
        _fail("--port is for demo --ui", _BAD_INPUT)
    if ui and port is None:
        port = DEFAULT_PORT
    status = run_demo(
        command,
        node_file=node,
        config_file=config,
        containerd=containerd,
        feature_gates=feature_gates,
        scheduler_file=scheduler_config,
        keep_logs=keep_logs,
        tickets=tickets,
        install=not no_install,
        page_port=port,
    )
    sys.exit(status)


@app.command
def agent(
    *,
    node: Annotated[str, Parameter(env_var="NODE_NAME")],
    config: ConfigFile = None,
    kubeconfig: _Kubeconfig = None,
) -> None:
    """Run the node daemon.

    Parameters
    ----------
    node
        The name of this machine's Node.
    """
    from gpuallot.agent.main import run_agent
    from gpuallot.files.config import read_config

    _serve(run_agent(read_config(config), node, kubeconfig))


@app.command
def control(*, config: ConfigFile = None, kubeconfig: _Kubeconfig = None) -> None:
    """Run the webhook and the scheduler extender."""
    from gpuallot.control.main import run_control
    from gpuallot.files.config import read_config

    _serve(run_control(read_config(config), kubeconfig))


@app.command
def mps(*, config: ConfigFile = None) -> None:
    """Keep MPS's control daemon running, on a node whose agent is set to share by MPS."""
    from gpuallot.agent.mps.daemon import run_mps
    from gpuallot.files.config import read_config

    _serve(run_mps(read_config(config)))


@app.command
def monitoring(file: Literal["alerts", "dashboard", "opencost"], /) -> None:
    """Print the Prometheus rules, the Grafana dashboard, or the rule that OpenCost needs."""
    from importlib.resources import files

    name = "dashboard.json" if file == "dashboard" else f"{file}.yaml"
    print((files("gpuallot") / "install" / "monitoring" / name).read_text(), end="")


@app.command
def kueue(
    part: Literal["settings", "queue"] = "settings",
    /,
    *,
    card_gib: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=9999))] = 80,
    namespace: Annotated[str, Parameter(alias="-n")] = "default",
    config: ConfigFile = None,
) -> None:
    """Print the settings by which Kueue counts shares, or a queue that has quota for them.

    Parameters
    ----------
    part
        `settings` go in Kueue's own configuration. `queue` is for `kubectl apply`.
    card_gib
        A card's memory, for shares that name a percent of it.
    namespace
        For `queue`: that of the LocalQueue.
    """
    from gpuallot.cli.kueue import queue_text, settings_text
    from gpuallot.files.config import read_config

    if part == "queue":
        print(queue_text(namespace=namespace, card_bytes=card_gib << 30), end="")
    else:
        print(settings_text(read_config(config).peers, card_bytes=card_gib << 30), end="")


@app.command
def completion(shell: Shell, /) -> None:
    """Print the script by which a shell completes commands, flags and the cluster's names."""
    print(script_for(app, shell))


for _view in (inspecting.top, inspecting.explain, inspecting.usage, inspecting.suggest):
    app.command(_view)
for _command in (cluster.doctor, cluster.cordon, cluster.uncordon, cluster.drain):
    app.command(_command)
app.command(defrag.defrag)
app.command(
    "gpuallot.cli.replay:replay",
    name="replay",
    help="Show how tightly each policy packs a trace, or your own cluster's pods.",
)
app.command(
    "gpuallot.cli.selftest:selftest",
    name="selftest",
    help="Try discovery, limits and the installed frameworks on an idle card of this machine.",
)
app.command(
    "gpuallot.cli.ui:ui",
    name="ui",
    help="Serve a read-only page of cards, teams, waiting jobs and waste, on loopback.",
)
app.command("gpuallot.cli.direct:direct", name="direct", help="Run the GPUDirect sidecar.")
app.command(
    "gpuallot.cli.migrate:migrate",
    name="migrate",
    help="Show how to switch from another GPU manager, changing nothing.",
)


def _serve(daemon: Coroutine[Any, Any, None]) -> None:
    import asyncio

    from gpuallot.daemon import StartError, start_logging
    from gpuallot.kube.client import KubeError

    start_logging()
    try:
        asyncio.run(daemon)
    except (StartError, KubeError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    print(f"gpuallot: {message}", file=sys.stderr)
    sys.exit(status)


def complete_for_kubectl() -> None:
    """The program that kubectl runs to complete a word of `kubectl gpuallot`."""
    answer_kubectl(app)


def main() -> None:
    """Run the command that the arguments name. Bad input ends in one line and status 2."""
    # We multiply no matrices, and each of numpy's threads for that reserves tens of MiB.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Users' names may have letters that the locale lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(sys.argv[1:], exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError:
        sys.exit(_BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except MemoryError:
        _fail("out of memory: the input needs more than this process may use", _BAD_INPUT)
    except BrokenPipeError:
        # As with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        # Imported only now, since `--help` needs none of our other modules.
        from gpuallot.files.text import InputError

        if not isinstance(error, InputError):
            raise
        _fail(str(error), _BAD_INPUT)
