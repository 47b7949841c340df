import os

import pytest
from hypothesis import HealthCheck, settings

from gpuallot.sandbox.launch import missing_privilege
from gpuallot.sandbox.programs import find_programs, version_of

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


@pytest.fixture(scope="session")
def serves_dra(root):
    return version_of(find_programs(2)["kube-apiserver"]) >= (1, 34)


@pytest.fixture(scope="session")
def dra(serves_dra):
    if not serves_dra:
        pytest.skip("claims need Kubernetes 1.34")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: slow, so `make test` leaves it to `make long`")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name.startswith("test_claims_"):
            item.fixturenames.insert(0, "dra")
