"""A model works on whichever client it is given, or on none, and leaves Dask's settings alone."""

import copy
from contextlib import contextmanager

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, default_client
from numpy.testing import assert_array_equal
from sklearn.base import clone

import nearkin as nk

ROWS = np.random.default_rng(0).integers(0, 9, (400, 3)).astype(float)
LABELS = ROWS[:, 0] > 4
QUERIES = ROWS[:30] + 0.5


@contextmanager
def local_client(is_default):
    settings = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_kwargs": {"dashboard": False}}
    settings |= dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as cluster,
        Client(cluster, set_as_default=is_default) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def side_client():
    with local_client(is_default=False) as client:
        yield client


def assert_right_answers(model, index):
    expected = nk.KNeighborsClassifier().fit(ROWS, LABELS)
    predictions = model.predict(da.from_array(QUERIES, (20, 3)))
    assert_array_equal(predictions.compute(), expected.predict(QUERIES))
    assert (~predictions).sum().compute() == np.sum(~expected.predict(QUERIES))
    assert_array_equal(np.asarray(model.predict_proba(QUERIES)), expected.predict_proba(QUERIES))
    assert model.score(QUERIES, LABELS[:30]) == pytest.approx(expected.score(QUERIES, LABELS[:30]))
    assert_array_equal(dask.compute(*index.search(QUERIES, 4)), nk.Index(ROWS).search(QUERIES, 4))


def fitted(rows, client=None):
    model = nk.distributed.KNeighborsClassifier(client=client).fit(rows, LABELS)
    return model, nk.distributed.Index(rows, client=client)


def listening():
    return {one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"}


def test_with_no_client_nothing_is_started_or_set():
    settings, ports = copy.deepcopy(dask.config.config), listening()
    rows = ROWS.copy()
    models = fitted(rows)
    rows[:] = 0
    assert_right_answers(*models)
    assert (dask.config.config, listening()) == (settings, ports)
    with pytest.raises(ValueError, match="No clients"):
        default_client()


def test_a_client_that_is_not_the_default(side_client):
    frame = side_client.persist(dd.from_pandas(pd.DataFrame(ROWS), npartitions=3))
    model, index = fitted(frame, side_client)
    assert_right_answers(model, index)
    assert_array_equal(
        side_client.compute(model.predict(QUERIES)).result(60), model.predict(QUERIES).compute()
    )
    assert dask.config.get("scheduler", None) is None


def test_while_another_cluster_is_the_default(side_client):
    on_threads = fitted(da.from_array(ROWS, (150, 3)))
    with local_client(is_default=True) as other:
        assert_right_answers(*fitted(da.from_array(ROWS, (150, 3)), side_client))
        assert_right_answers(*on_threads)
        assert default_client() is other


def test_a_clone_shares_the_client_and_is_not_fitted(side_client):
    model = nk.distributed.KNeighborsRegressor(3, client=side_client).fit(ROWS, ROWS[:, 0])
    twin = clone(model)
    assert twin.get_params() == model.get_params()
    assert twin.client is model.client is side_client
    assert not hasattr(twin, "n_samples_fit_")
