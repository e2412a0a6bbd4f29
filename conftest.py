"""Settings for the tests, and for the examples in docstrings and docs."""

import gc
import os
import sys

import pytest

os.environ["MPLBACKEND"] = "Agg"
gc.set_threshold(100_000)  # Numba makes so many objects that collecting is an eighth of compiling.


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
