from contextlib import closing

import pytest
from isolated_cluster import IsolatedCluster, can_create_namespaces, enter_private_network

import runtime


@pytest.fixture(scope="package")
def network():
    pytest.importorskip("distributed")
    if not can_create_namespaces():
        pytest.skip("needs root, iproute2 and util-linux, for network namespaces")
    runtime.shutdown()
    with enter_private_network():
        yield
        runtime.shutdown()


@pytest.fixture(scope="package")
def shared_cluster(network, tmp_path_factory):
    with closing(IsolatedCluster(tmp_path_factory.mktemp("cluster"), machine_count=2)) as cluster:
        yield cluster
        runtime.shutdown()


@pytest.fixture(scope="module", autouse=True)
def _end_run_after_module():
    yield
    runtime.shutdown()


@pytest.fixture
def cluster(shared_cluster):
    """A Dask scheduler and two workers of one thread each. The previous test's run is kept if it has both."""
    if shared_cluster.reset_machines() or (
        runtime.is_initialized() and [node["Alive"] for node in runtime.nodes()] != [True] * 2
    ):
        runtime.shutdown()
    return shared_cluster
