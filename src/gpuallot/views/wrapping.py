"""Wrap text to a terminal's width."""

from collections.abc import Iterator
from typing import Final

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gpuallot.model.text import printable

_MEASURER: Final = Console()


def wrapped(text: str, width: int, lead: str = "", style: str = "") -> Iterator[Text]:
    """Wrap text after `lead`.

    Later lines hang under the first. `style` is the lead's. A word stays whole if it can.
    """
    lead = printable(lead)
    indent = cell_len(lead)
    lines = Text(printable(text)).wrap(_MEASURER, max(20, width - indent)) if text else ()
    for index, line in enumerate(lines):
        yield Text.assemble(" " * indent if index else (lead, style), line.plain.rstrip())
