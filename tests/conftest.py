import os

import pytest
from hypothesis import HealthCheck, settings

from gpuallot.sandbox.launch import missing_privilege

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def unavailable():
    """Skip for a reason, except in CI, where everything has to run."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def root(unavailable):
    if problem := missing_privilege():
        unavailable(problem)
