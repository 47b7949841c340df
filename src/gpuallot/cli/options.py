"""Options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from gpuallot.cli.completion import live

ConfigFile = Annotated[
    Path | None, Parameter(env_var="GPUALLOT_CONFIG", help="The configuration file.")
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Connection:
    """Which cluster, as kubectl's own flags name it."""

    namespace: Annotated[
        str | None,
        Parameter(
            alias="-n",
            help="Default: the context's; for `top` and `usage`, all that you may read.",
            completer=live("namespaces"),
        ),
    ] = None
    context: Annotated[str | None, Parameter(help="Default: the current one.")] = None
    kubeconfig: Annotated[
        Path | None,
        Parameter(help="Default: $KUBECONFIG, else a pod's service account, else ~/.kube/config."),
    ] = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Target(Connection):
    """Which cluster, and the form of the result."""

    output: Annotated[
        Literal["text", "json"], Parameter(alias="-o", help="The form of the result.")
    ] = "text"
    config: Annotated[
        ConfigFile, Parameter(help="A configuration file, for where control's own can't be read.")
    ] = None
