"""The arguments of `migrate`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from gpuallot.cli.options import Target


def migrate(
    *files: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    output: Annotated[
        Literal["text", "json", "config", "values", "queues"], Parameter(alias="-o")
    ] = "text",
    context: str | None = None,
    kubeconfig: Path | None = None,
) -> None:
    """Show how to switch from another GPU manager, changing nothing.

    Parameters
    ----------
    files
        Nodes, pods, workloads and ConfigMaps, as `kubectl get -o json` or `-o yaml` gives them. `-`
        is standard input. Default: read the cluster.
    output
        The form of the result. `config` is the equivalent configuration alone, and `values` the
        Helm chart's values with it. `queues` is KAI's and Volcano's Queues as ours.
    context
        Default: the current one.
    kubeconfig
        Default: $KUBECONFIG, else a pod's service account, else ~/.kube/config.
    """
    from rich.text import Text

    from gpuallot.cli.terminal import connected, show
    from gpuallot.migrate.reading import read_dump, read_live
    from gpuallot.migrate.report import make_report
    from gpuallot.migrate.text import config_lines, lines, queue_lines, values_lines

    form: Literal["text", "json"] = "json" if output == "json" else "text"
    target = Target(output=form, context=context, kubeconfig=kubeconfig)
    report = make_report(read_dump(files) if files else connected(target, read_live))
    files_of = {"config": config_lines, "values": values_lines, "queues": queue_lines}
    written = files_of.get(output, lines)
    show(target, report, lambda _: map(Text, written(report)))
