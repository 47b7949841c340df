"""The arguments of the commands that look at a running cluster."""

import sys
from typing import Annotated

from cyclopts import Parameter

from gpuallot.cli.completion import live
from gpuallot.cli.options import Target

_Node = Annotated[str, Parameter(completer=live("nodes"))]
_Card = Annotated[str, Parameter(completer=live("cards"))]


def doctor(*, target: Target | None = None) -> None:
    """Check the cluster and every GPU node, and give each finding's fix.

    Exits 1 on a fault, and 2 if the cluster can't be reached. It changes nothing.
    """
    from gpuallot.cli.views import show_diagnosis

    if status := show_diagnosis(target or Target()):
        sys.stdout.flush()
        sys.exit(status)


def cordon(node: _Node, /, *cards: _Card, reason: str = "", target: Target | None = None) -> None:
    """Close cards to new pods. The pods that hold them go on running.

    Parameters
    ----------
    node
        The node's name.
    cards
        Each by its index in `top`, its UUID or the start of that, or its PCI address.
    reason
        Shown by `top`, `explain` and `doctor`.
    """
    from gpuallot.cli.maintenance import show_cordons

    show_cordons(target or Target(), node, cards, reason)


def uncordon(
    node: _Node, /, *cards: _Card, was_reset: bool = False, target: Target | None = None
) -> None:
    """Open cordoned cards again. A card with a fault stays closed.

    Parameters
    ----------
    node
        The node's name.
    cards
        As for `cordon`. Default: all that are cordoned.
    was_reset
        You have reset these cards, so their Xids end. They need not be cordoned.
    """
    from gpuallot.cli.maintenance import show_cordons

    show_cordons(target or Target(), node, cards, None, was_reset=was_reset)


def drain(
    node: _Node,
    /,
    *cards: _Card,
    force: bool = False,
    timeout: str = "10m",
    dry_run: bool = False,
    reason: str = "",
    target: Target | None = None,
) -> None:
    """Cordon cards, evict their pods within disruption budgets, and wait until they are free.

    A gang goes whole. Exits 0 once no pod or process is on the cards, and otherwise 1.

    Parameters
    ----------
    node
        The node's name.
    cards
        As for `cordon`. Default: all of the node's GPUs.
    force
        Also evict pods with no controller, which nothing makes again.
    timeout
        How long to wait, as in `90s` or `1h`. 0 is no limit.
    dry_run
        Show what would be evicted, and change nothing.
    reason
        As for `cordon`. The evicted pods' events have it too.
    """
    from gpuallot.cli.maintenance import read_timeout, show_drain
    from gpuallot.views.drain.run import Request

    request = Request(
        node=node,
        cards=cards,
        reason=reason,
        force=force,
        dry_run=dry_run,
        seconds=read_timeout(timeout),
    )
    if status := show_drain(target or Target(), request):
        sys.stdout.flush()
        sys.exit(status)
