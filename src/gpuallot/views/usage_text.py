"""`usage` as a table and as CSV."""

import csv
import io
import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Final

from msgspec import UNSET
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from gpuallot.accounting.periods import NONE, OTHER
from gpuallot.accounting.query import LABEL_PREFIX
from gpuallot.model.text import printable
from gpuallot.views.usage import UsageReport, UsageRow
from gpuallot.views.wrapping import wrapped

# A spreadsheet takes these for a formula, a number, a date or a truth value, in quotes too.
_NOT_TEXT: Final = re.compile(
    r"[\W\d].*|true|false"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-./ ]*\d[-./ \d]*",
    re.IGNORECASE,
)


def usage_lines(report: UsageReport, width: int) -> Iterator[Text]:
    """The table, with its total, the free time and the notes. No name is ever cut."""
    where = f" in namespace {report.namespace}" if report.namespace else ""
    yield from wrapped(f"Card-hours{where} from {report.since} to {report.until}", width)
    yield Text()
    if report.rows or report.capacity_card_hours:
        yield from _table(report)
    else:
        yield Text("No card was granted in that time.")
    if report.notes:
        yield Text()
    for note in report.notes:
        yield from wrapped(note, width, "! ", "yellow")


def _table(report: UsageReport) -> Iterator[Text]:
    total = report.total
    # A young cluster's hours would all round to nothing.
    places = 1 if total.granted_card_hours >= 100 else 2 if total.granted_card_hours >= 1 else 4
    titles = [report.by.removeprefix(LABEL_PREFIX).upper(), "GRANTED", "BUSY", "BUSY%"]
    titles += [] if total.cost is UNSET else ["COST"]
    titles += ["UNPRICED"] if total.unpriced_card_hours else []
    lines = [(titles, "bold")]
    lines += [(_cells(row, places), "") for row in report.rows]
    lines.append((_cells(total, places), "bold"))
    for name, hours in (
        ("free", report.free_card_hours),
        ("all cards", report.capacity_card_hours),
    ):
        if hours is not None:
            lines.append(([name, f"{hours:.{places}f}"], "dim"))
    widths = [
        max(cell_len(cells[column]) for cells, _ in lines if column < len(cells))
        for column in range(len(titles))
    ]
    for (name, *figures), style in lines:
        if name == total.name and style:
            yield Text("-" * (sum(widths) + 2 * len(widths) - 2), "dim")
        columns = map(str.rjust, figures, widths[1:])
        yield Text("  ".join([set_cell_size(name, widths[0]), *columns]).rstrip(), style)


def _cells(row: UsageRow, places: int) -> list[str]:
    granted, busy = row.granted_card_hours, row.busy_card_hours
    cost = f"{row.cost:.{max(2, places)}f}" if isinstance(row.cost, float) else "-"
    return [
        printable(row.name),
        f"{granted:.{places}f}",
        f"{busy:.{places}f}",
        f"{busy / granted:.0%}" if granted else "-",
        cost,
        f"{row.unpriced_card_hours:.{places}f}" if row.unpriced_card_hours else "",
    ]


def usage_csv(report: UsageReport) -> bytes:
    """The rows alone, so that a column's sum is the total."""
    has_prices = report.total.cost is not UNSET
    columns = UsageRow.__struct_fields__[1 : None if has_prices else 3]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["name", *columns])
    names = [_as_text(row.name) for row in report.rows]
    figures = [map(_number, map(attrgetter(each), report.rows)) for each in columns]
    writer.writerows(zip(names, *figures, strict=True))
    written = text.getvalue()
    # Excel needs the mark to see UTF-8, and scripts are better off without it.
    return written.encode("utf-8" if written.isascii() else "utf-8-sig")


def _as_text(name: str) -> str:
    name = printable(name)
    return f"'{name}" if name not in (NONE, OTHER) and _NOT_TEXT.fullmatch(name) else name


def _number(value: float | None) -> str:
    """Never with an exponent, nor with three decimals, which some countries read as thousands."""
    return "" if value is None else f"{value:.7f}"
