"""Tables that share their arrays never see each other's values."""

import numpy as np

from nearkin.index.labels import IdTable


def test_an_append_that_starts_during_another_gets_arrays_of_its_own():
    table = IdTable.of(np.arange(4), np.zeros(4)).appended(np.array([4]), np.zeros(1))
    others = []

    class Interrupted:
        """Values whose writing lets another append run, as a switch of threads would."""

        def __array__(self, dtype=None, copy=None):
            others.append(table.appended(np.array([5]), np.array([2.0])))
            return np.array([1.0])

    first = table.appended(np.array([5]), Interrupted())
    assert [one.of_ids(np.array([5]))[0][0] for one in (first, others[0])] == [1, 2]
    assert first.columns[0] is table.columns[0]
