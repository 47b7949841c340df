"""The arguments of the commands that look at a running cluster."""

import sys
from dataclasses import replace
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from gpuallot.cli.completion import live
from gpuallot.cli.options import Target

_Node = Annotated[str, Parameter(completer=live("nodes"))]
_Card = Annotated[str, Parameter(completer=live("cards"))]


def top(
    view: Literal["all", "nodes", "cards", "pods", "quotas", "gangs", "queues"] = "all",
    /,
    *,
    once: bool = False,
    node: _Node | None = None,
    sort: Literal["name", "granted", "used", "idle"] = "name",
    interval: Annotated[float, Parameter(validator=validators.Number(gte=0.1, lte=3600))] = 2,
    all_namespaces: Annotated[bool, Parameter(alias="-A")] = False,
    target: Target | None = None,
) -> None:
    """Show what is granted against what is used, by model, node, card, pod, quota and queue.

    Parameters
    ----------
    view
        One table in full, or the start of each.
    once
        Print and exit, as it does anyway without a terminal.
    node
        Only the nodes that match this name or pattern.
    sort
        By memory; `idle` is granted and not used. By name, what is amiss comes first.
    interval
        Seconds between redrawings.
    all_namespaces
        Ignore `-n`.
    """
    from gpuallot.cli.views import show_top

    target = target or Target()
    if all_namespaces:
        target = replace(target, namespace=None)
    show_top(target, view, sort, node, None if once else interval)


def explain(
    what: Annotated[str, Parameter(completer=live("subjects"))],
    name: Annotated[str | None, Parameter(completer=live("subjects"))] = None,
    /,
    *,
    target: Target | None = None,
) -> None:
    """Say why a pod, a workload or a gang waits and what would fit, or why it has its cards.

    Parameters
    ----------
    what
        A pod's name, or KIND/NAME as in `deploy/serve` or `gang/train`. NAMESPACE/ may come before
        either.
    name
        The name, where WHAT is only a kind.
    """
    from gpuallot.cli.views import show_explanation

    show_explanation(target or Target(), f"{what}/{name}" if name else what)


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
    from gpuallot.cli.views import show_cordons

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
        As for `cordon`.
    was_reset
        You have reset these cards, so their Xids end. They need not be cordoned.
    """
    from gpuallot.cli.views import show_cordons

    show_cordons(target or Target(), node, cards, None, was_reset=was_reset)
