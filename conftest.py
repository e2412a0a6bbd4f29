"""Settings for the tests, and for the examples in docstrings and docs."""

import gc
import os
import sys

import pytest
import quick_fits

from nearkin._utils.messages import using_spelling
from nearkin.algorithms.brute import first_use
from nearkin.cli.flags import as_flag

os.environ["MPLBACKEND"] = "Agg"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # For the workers, of which there is one for each core.
gc.set_threshold(100_000)  # Numba makes so many objects that collecting is an eighth of compiling.
first_use._LOADING_WORK = 0  # Which kernels a test runs must not depend on the tests before it.


@pytest.fixture
def flags_in_messages():
    """Word messages as the command line does, for tests that call the layers below it."""
    with using_spelling(as_flag):
        yield


@pytest.fixture
def quick_tuning(monkeypatch):
    """Tune Auto models roughly."""
    quick_fits.tune_quickly(monkeypatch)


@pytest.fixture
def short_curves(monkeypatch):
    """Draw learning curves roughly."""
    quick_fits.shorten_curves(monkeypatch)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
