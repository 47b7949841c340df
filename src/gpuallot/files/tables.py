"""CSV files as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Final, NamedTuple

from gpuallot.files.text import InputError, name_of, read_text
from gpuallot.model.text import printable, quoted

_DELIMITERS: Final = ",;\t"
# A prompt, a title or a spreadsheet's `sep=;` may stand above the header.
_LINES_ABOVE: Final = 20
_MAX_LINE: Final = 2**16
_TOTALS: Final = ("total", "totals", "grand total", "sum")
# A spreadsheet may add a fraction of zeros. Three would be a thousands separator somewhere.
_WHOLE: Final = re.compile(r"\+?([0-9]{1,15})(?:[.,]00?)?")

# Or an exponent, as in 2.000E+03.
_SCIENTIFIC: Final = re.compile(r"\+?[0-9](?:[.,][0-9]{1,15})?[eE]\+?[0-9]{1,2}")

_DECIMAL: Final = re.compile(r"\+?[0-9]{1,15}(?:[.,][0-9]{1,20})?(?:[eE][-+]?[0-9]{1,2})?")
# One thousand and something in one country, and a little over one in another.
_AMBIGUOUS: Final = re.compile(r"\+?[1-9][0-9]{0,2},[0-9]{3}")
_SECONDS: Final = re.compile(r"[0-9]{1,10}(?:\.[0-9]{1,9})?")
# Only with the year first is there no doubt which is the month.
_DATE: Final = re.compile(
    r"([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})(?:[ T]+([0-9]{1,2})(:.*))?"
)


class TableRow(NamedTuple):
    """One line of a table, by column, and its place for messages."""

    place: str
    cells: dict[str, str]

    def number(self, column: str, most: int) -> int:
        """The cell as a whole number up to `most`. Raises InputError."""
        text = self.cells[column]
        value = _whole(text)
        if value is None:
            raise self.error(f"{column} is {quoted(text)}; write a whole number in plain digits")
        if value > most:
            raise self.error(f"{column} is {text}, above the limit of {most}")
        return value

    def signed(self, column: str, most: int) -> int:
        """The cell as a whole number from `-most` to `most`. Raises InputError."""
        text = self.cells[column]
        if text.startswith(("-", "\N{MINUS SIGN}")) and _whole(text[1:]) is not None:
            return -TableRow(self.place, {column: text[1:]}).number(column, most)
        return self.number(column, most)

    def decimal(self, column: str, most: int) -> Fraction:
        """The cell as a number from 0 to `most`, with a point or a comma. Raises InputError."""
        text = self.cells[column]
        if not _DECIMAL.fullmatch(text) or _AMBIGUOUS.fullmatch(text):
            raise self.error(
                f"{column} is {quoted(text)}; write a number of 0 or more, such as 1234.5, "
                "with no unit and no mark between thousands"
            )
        value = Fraction(text.replace(",", "."))
        if value > most:
            raise self.error(f"{column} is {text}, above the limit of {most}")
        return value

    def moment(self, column: str) -> float:
        """The cell as seconds from 1970, in UTC unless it names a zone. Raises InputError."""
        text = self.cells[column]
        if _SECONDS.fullmatch(text):
            return float(text)
        if match := _DATE.fullmatch(text.removesuffix(" UTC")):
            year, month, day, hour, rest = match.groups("")
            with suppress(ValueError):
                moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{rest}")
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        raise self.error(
            f"{column} is {quoted(text)}; write a time such as 2017-10-09 19:01:55, "
            "with the year first, or a number of seconds"
        )

    def text(self, column: str) -> str:
        """The cell, which must not be empty. Raises InputError."""
        if not self.cells[column]:
            raise self.error(f"{column} is empty")
        return self.cells[column]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {printable(problem)}")


def _whole(text: str) -> int | None:
    if match := _WHOLE.fullmatch(text):
        return int(match[1])
    if not _SCIENTIFIC.fullmatch(text):
        return None
    value = Fraction(text.replace(",", "."))
    return int(value) if value.denominator == 1 else None


def read_table(path: Path, columns: Sequence[str], max_rows: int) -> Iterator[TableRow]:
    """The rows of a file that has these columns, and perhaps others. Raises InputError."""
    name = name_of(path)
    text = _lines(read_text(path), name)
    above, delimiter, header = _header(text, columns, name)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    count = 0
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            row = TableRow(
                f"{name}:{above + reader.line_num}", dict(zip(header, cells, strict=False))
            )
            if not any(cells) or cells[0].startswith(("#", "```")) or _names(cells) == header:
                continue
            if cells[0].rstrip(":").lower() in _TOTALS:
                raise row.error(
                    f"{quoted(cells[0])} looks like a line of totals; remove or rename it"
                )
            if any(cells[len(header) :]) or not row.cells.keys() >= set(columns):
                raise row.error(f"the line has {len(cells)} cells, and the header {len(header)}")
            count += 1
            if count > max_rows:
                raise row.error(f"more than the limit of {max_rows} lines")
            yield row
    except csv.Error as error:
        raise InputError(f"{name}:{above + reader.line_num}: not CSV ({error})") from None
    if not count:
        raise InputError(f"{name}: there are no lines under the header")


def _lines(text: str, name: str) -> Iterator[str]:
    for number, line in enumerate(re.finditer(r".*\n|.+", text), 1):
        if line.end() - line.start() > _MAX_LINE:
            raise InputError(f"{name}:{number}: longer than the limit of {_MAX_LINE} characters")
        yield line[0]


def _header(text: Iterator[str], columns: Sequence[str], name: str) -> tuple[int, str, list[str]]:
    """Its line number, delimiter and names."""
    missing, where = list(columns), 0
    for number, line in enumerate(islice(text, _LINES_ABOVE), 1):
        for delimiter in _DELIMITERS:
            header = _names(line.split(delimiter))
            lacks = [column for column in columns if column not in header]
            if not lacks:
                if twice := [column for column in header if column and header.count(column) > 1]:
                    raise InputError(f"{name}:{number}: the header has {quoted(twice[0])} twice")
                return number, delimiter, header
            if len(lacks) < len(missing):
                missing, where = lacks, number
    place = (
        f"{name}:{where}: the header lacks {', '.join(missing)}" if where else f"{name}: no header"
    )
    raise InputError(f"{place}; expected the columns {','.join(columns)}")


def _names(cells: Sequence[str]) -> list[str]:
    return ["_".join(cell.strip().strip('\ufeff"').lower().split()) for cell in cells]
