"""Use over time, as the browser's page draws it."""

from typing import Final

from msgspec import Struct

from gpuallot.accounting.periods import OTHER
from gpuallot.accounting.query import Accounts
from gpuallot.kube.accounts import Summaries, read_accounts
from gpuallot.kube.client import Client
from gpuallot.views.usage import Query, UsageRow, usage

_STEPS: Final = 96
_NAMED: Final = 8
_MOST_ROWS: Final = 200


class Series(Struct, frozen=True):
    """One name's mean number of cards in each step."""

    name: str
    granted: list[float]
    busy: list[float]


class History(Struct, frozen=True, rename="camel", kw_only=True):
    """Use in equal steps of time, with `usage`'s own rows for the whole of it."""

    # Seconds since 1970.
    starts: list[float]
    step_seconds: float
    # The largest users, and then the rest as one.
    series: list[Series]
    # None for one namespace.
    capacity: list[float] | None
    rows: list[UsageRow]
    gaps: list[str]


async def read_history(
    client: Client, summaries: Summaries, *, namespace: str | None, since_seconds: float, by: str
) -> History:
    """The use of the last so many seconds, by namespace, queue or model. Raises KubeError."""
    now = await client.server_time()
    since = now - since_seconds
    accounts = await read_accounts(
        client, since=since, now=now, namespace=namespace, summaries=summaries
    )
    return history(accounts, Query(since, now, by))


def history(accounts: Accounts, query: Query) -> History:
    """It starts no sooner than the accounts do, so that a new cluster's use fills the width."""
    report = usage(accounts, query._replace(most_rows=_MOST_ROWS))
    until = min(query.until, accounts.now)
    since = min(max(query.since, accounts.began or 0), until)
    found = accounts.series(query.by, since, until, _STEPS)
    names = [row.name for row in report.rows if row.name in found.granted and row.name != OTHER]
    groups = {name: [name] for name in names[:_NAMED]}
    if rest := [name for name in found.granted if name not in groups]:
        groups[OTHER] = rest
    return History(
        starts=found.starts,
        step_seconds=found.step_seconds,
        series=[
            Series(name, _summed(found.granted, members), _summed(found.busy, members))
            for name, members in groups.items()
        ],
        capacity=found.capacity and [round(cards, 3) for cards in found.capacity],
        rows=report.rows,
        gaps=list(accounts.gaps),
    )


def _summed(values: dict[str, list[float]], names: list[str]) -> list[float]:
    return [round(sum(step), 3) for step in zip(*(values[name] for name in names), strict=True)]
