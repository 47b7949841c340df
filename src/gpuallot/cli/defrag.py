"""`gpuallot defrag`: its arguments."""

import sys
from typing import Annotated

from cyclopts import Parameter

from gpuallot.cli.options import Target


def defrag(
    *,
    dry_run: bool = False,
    timeout: Annotated[str, Parameter(allow_leading_hyphen=True)] = "15m",
    target: Target | None = None,
) -> None:
    """Free whole cards by moving the fewest pods. A moved pod is evicted, and starts again.

    It moves the shares of Deployments, and any other controller's that have opted in. It
    exits 0 only if all the cards of its plan have come free.

    Parameters
    ----------
    dry_run
        Show the moves and the gain, and change nothing.
    timeout
        After this, such as `90s` or `1h`, no more pods are evicted.
    """
    from gpuallot.cli.defragmenting import show_defrag

    if status := show_defrag(target or Target(), dry_run=dry_run, timeout=timeout):
        sys.stdout.flush()
        sys.exit(status)
