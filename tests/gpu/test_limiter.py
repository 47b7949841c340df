"""The self-test's checks, on an idle card."""

import pytest

from gpuallot.selftest import SkippedError
from gpuallot.selftest.checks import CHECKS


@pytest.mark.parametrize(("name", "check"), CHECKS.items(), ids=list(CHECKS))
def test_a_check_passes(rig, name, check):
    """It raises what fails."""
    try:
        print(check(rig))
    except SkippedError as reason:
        pytest.skip(f"{name}: {reason}")
