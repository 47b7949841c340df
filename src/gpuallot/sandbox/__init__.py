"""A private, real Kubernetes cluster with simulated cards, for the demo and the tests."""

from pathlib import Path
from typing import Final

# The exit status when the sandbox itself fails, as against the command in it.
FAILED: Final = 70


class SandboxError(Exception):
    pass


def examples() -> Path:
    """The wheel carries a copy of the checkout's folder."""
    here = Path(__file__).parent
    return here / "examples" if (here / "examples").is_dir() else here.parents[2] / "examples"
