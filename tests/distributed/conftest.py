import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="module")
def client():
    """The default client, on two real worker processes."""
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster, set_as_default=True) as client,
    ):
        yield client
