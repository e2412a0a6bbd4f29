"""Settings for the tests, and for the examples in docstrings and docs."""

import os
import sys

import pytest

os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture(autouse=True, scope="module")
def _close_local_cluster():
    """Keep a cluster that an example started from being Dask's default in later tests."""
    yield
    blocks = sys.modules.get("nearkin.distributed.blocks")
    if blocks and blocks._own_client.cache_info().currsize:
        blocks._own_client().close()
