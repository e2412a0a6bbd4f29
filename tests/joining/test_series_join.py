"""Data frames of series are compared whole, in Python as on the command line."""

import numpy as np
import pandas as pd
import pytest

import nearkin as nk
from nearkin.diagnostics.sample import coordinates

LONG = pd.DataFrame([[0.0, 1, 2, 3, 4], [0, 5, 5, 1, 7]], columns=list("abcde"))
SHORT = pd.DataFrame([[0.0, 2, 0]], columns=list("abc"))


def test_a_join_never_cuts_a_series():
    with pytest.raises(ValueError, match="'d' is only in right"):
        nk.join(SHORT, LONG, metric="dtw")
    joined = nk.join(SHORT.reindex(columns=LONG.columns), LONG, metric="dtw")
    expected, _ = nk.Index(LONG.to_numpy(), "dtw").search([[0, 2, 0]], 1)
    assert joined["distance"].tolist() == expected[0].tolist()


def test_the_diagnostics_do_not_scale_the_steps():
    frame = pd.concat([LONG, SHORT])
    np.testing.assert_array_equal(coordinates(frame, "dtw"), frame.to_numpy())
