"""`gpuallot usage`: read the accounts, sum them and print."""

import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Final

from msgspec.structs import replace

from gpuallot.cli.options import Connection
from gpuallot.cli.terminal import connected, print_json, print_lines
from gpuallot.kube.accounts import read_accounts
from gpuallot.kube.client import Client, KubeError
from gpuallot.model.text import printable
from gpuallot.views.prices import read_prices
from gpuallot.views.usage import Query, UsageReport, read_grouping, read_span, usage
from gpuallot.views.usage_text import usage_csv, usage_lines

# A quarter's jobs can be 100,000 workloads. JSON and CSV have them all.
_TABLE_ROWS: Final = 1000


def show_usage(
    target: Connection,
    *,
    since: str | None,
    until: str | None,
    by: str,
    price_flags: Sequence[str],
    price_file: Path | None,
    output: str,
) -> None:
    """Print the report. Raises InputError."""
    grouping, prices = read_grouping(by), read_prices(price_flags, price_file)
    # So that a bad time is told with no cluster too. The server's clock decides.
    read_span(since, until, now=time.time())

    most_rows = None if output in ("json", "csv") else _TABLE_ROWS

    async def run(client: Client) -> UsageReport:
        now = await client.server_time()
        start, end = read_span(since, until, now=now)
        try:
            accounts = await read_accounts(client, since=start, now=now, namespace=target.namespace)
        except KubeError as error:
            raise _with_remedy(error, target.namespace or client.namespace) from None
        report = usage(accounts, Query(start, end, grouping, prices, most_rows))
        if report.namespace == target.namespace:
            return report
        note = f"You may not read the cluster's accounts, so this is only {report.namespace}."
        return replace(report, notes=[note, *report.notes])

    report = connected(target, run)
    if output == "json":
        print_json(report)
    elif output == "csv":
        sys.stdout.buffer.write(usage_csv(report))
        for note in report.notes:
            print(f"gpuallot: {printable(note)}", file=sys.stderr)
    else:
        print_lines(partial(usage_lines, report))


def _with_remedy(error: KubeError, namespace: str) -> KubeError:
    remedies = {
        403: f"you may not read the use of namespace {namespace}; name one with -n in which you "
        "have the role view",
        404: "the cluster has no GPUAccounts: gpuallot is not installed there, or is of an earlier "
        "release",
    }
    return KubeError(error.status, remedies[error.status]) if error.status in remedies else error
