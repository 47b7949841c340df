import pytest

from harness import sandbox


@pytest.fixture(scope="package")
def shared_cluster(root, tmp_path_factory):
    with sandbox(tmp_path_factory.mktemp("cluster"), "--containerd", "2") as running:
        yield running


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.clear()
