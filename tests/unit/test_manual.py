"""The manual's examples run, and print what it says that they print."""

import re
import subprocess
from pathlib import Path

import pytest

from harness import GPUALLOT

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md"])
def test_a_shown_command_prints_what_is_shown(page):
    (block,) = blocks(page, "console")
    command, _, output = block.partition("\n")
    arguments = command.split()[2:]
    assert subprocess.check_output([*GPUALLOT, *arguments], cwd=ROOT, text=True) == output


def test_the_sample_pod_is_placed_on_the_sample_node():
    given = "---\n".join(blocks("docs/commands.md", "yaml") + blocks("docs/requests.md", "yaml"))
    output = subprocess.check_output([*GPUALLOT, "plan", "-"], input=given, text=True)
    assert "main has card 0 (6144 MiB, 60% compute)" in output
