"""The arguments of the commands that show who has the cards, and what they do with them."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Final, Literal

from cyclopts import Parameter, validators

from gpuallot.cli.completion import live
from gpuallot.cli.options import Connection, Target

_GROUPINGS: Final = ("namespace", "queue", "workload", "model", "label:")
_Subject = Annotated[str, Parameter(completer=live("subjects"))]


def top(
    view: Literal["all", "nodes", "cards", "pods", "quotas", "gangs", "queues"] = "all",
    /,
    *,
    once: bool = False,
    node: Annotated[str | None, Parameter(completer=live("nodes"))] = None,
    card: Annotated[str | None, Parameter(completer=live("cards"))] = None,
    selector: Annotated[str | None, Parameter(alias="-l")] = None,
    idle_for: str | None = None,
    sort: Literal["name", "granted", "used", "compute", "idle"] | None = None,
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
    card
        Only the cards with this index, UUID or start of a UUID, and their pods.
    selector
        Only the pods with these labels, as in `app=serve,tier in (a,b)`.
    idle_for
        Only the pods that have done no work on their cards for this long, as in `2h`.
    sort
        `granted` and `used` go by memory, `compute` by compute in use, and `idle` by idle time.
        Default: `name`, with what is amiss first; `idle` with `--idle-for`.
    interval
        Seconds between redrawings.
    all_namespaces
        Ignore `-n`.
    """
    from gpuallot.cli.views import show_top
    from gpuallot.views.selection import read_selection

    selection = read_selection(card=card, labels=selector, idle_for=idle_for)
    if view == "all" and selection.is_of_pods:
        view = "pods"
    target = target or Target()
    if all_namespaces:
        target = replace(target, namespace=None)
    show_top(
        target,
        view=view,
        order=sort or ("idle" if idle_for else "name"),
        node=node,
        selection=selection,
        interval=None if once else interval,
    )


def explain(
    what: _Subject,
    name: _Subject | None = None,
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


def usage(
    *,
    since: str | None = None,
    until: str | None = None,
    by: Annotated[str, Parameter(completer=lambda _: list(_GROUPINGS))] = "namespace",
    price: list[str] | None = None,
    prices: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    output: Annotated[Literal["text", "json", "csv"], Parameter(alias="-o")] = "text",
    all_namespaces: Annotated[bool, Parameter(alias="-A")] = False,
    target: Connection | None = None,
) -> None:
    """Show the card-hours that were granted and busy, and what they cost.

    Parameters
    ----------
    since
        How long ago, as in `12h`, or a month, date or time in UTC, as in `2027-01`. Default: 7d
        before the end.
    until
        The end, in the same forms. A month or a date means its start. Default: now.
    by
        `namespace`, `queue`, `workload`, `model`, or `label:KEY` for a label of the pods.
    price
        Of a card-hour, as in `A100=2.5`. Repeat it for each model. A number alone is for the rest.
    prices
        A CSV file with the columns `model` and `price`.
    output
        The form of the result.
    all_namespaces
        Ignore `-n`.
    """
    from gpuallot.cli.usage import show_usage

    target = target or Connection()
    show_usage(
        replace(target, namespace=None) if all_namespaces else target,
        since=since,
        until=until,
        by=by,
        price_flags=price or (),
        price_file=prices,
        output=output,
    )


def suggest(
    what: _Subject, name: _Subject | None = None, /, *, target: Target | None = None
) -> None:
    """Say what share a workload should ask for, from what it has been seen to use.

    Parameters
    ----------
    what
        KIND/NAME as in `deploy/serve`, or a pod's name. NAMESPACE/ may come before either.
    name
        The name, where WHAT is only a kind.
    """
    from gpuallot.cli.suggest import show_suggestion

    show_suggestion(target or Target(), f"{what}/{name}" if name else what)
