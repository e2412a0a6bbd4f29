"""Settings for the tests, and for the examples in docstrings and docs."""

import gc
import os
import sys

import pytest

from nearkin._utils.messages import using_spelling
from nearkin.algorithms.brute import first_use
from nearkin.cli.flags import as_flag

os.environ["MPLBACKEND"] = "Agg"
gc.set_threshold(100_000)  # Numba makes so many objects that collecting is an eighth of compiling.
first_use._LOADING_WORK = 0  # Which kernels a test runs must not depend on the tests before it.


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that the other workers do not wait for it at the end."""
    items.sort(key=lambda item: item.name != "test_with_bounds_checks")


@pytest.fixture
def flags_in_messages():
    """Word messages as the command line does, for tests that call the layers below it."""
    with using_spelling(as_flag):
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
