"""The manual's examples, for the tests that run them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]

_BLOCK = re.compile(
    r"^(?: *<!-- test: (?P<test>\S+) -->\n)? *```(?P<language>\w*)\n(?P<text>.*?)^ *```$",
    re.DOTALL | re.MULTILINE,
)


class Example(NamedTuple):
    page: str
    line: int
    language: str
    text: str
    # The file that runs it, where the line above the block names one.
    test: str | None


def examples(page):
    text = (ROOT / page).read_text()
    for found in _BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("text"))
        yield Example(page, line, found["language"], textwrap.dedent(found["text"]), found["test"])


def blocks(page, language):
    return [each.text for each in examples(page) if each.language == language]


def run_by(test_file, page):
    """The text of the one example on that page which names this test."""
    (text,) = (e.text for e in examples(page) if e.test and ROOT / e.test == Path(test_file))
    return text
