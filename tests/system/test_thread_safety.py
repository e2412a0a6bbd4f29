"""Searches are safe from any thread while another one edits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracle

import nearkin as nk


def test_searches_during_edits_see_a_whole_state():
    """Each edit swaps three rows for three of the next class, so a torn read would mix classes."""
    rng = np.random.default_rng(0)
    model = nk.KNeighborsClassifier(3, window=3).fit(rng.normal(size=(3, 2)), [0] * 3)
    rows = rng.normal(size=(3000, 2))
    index = nk.Index(rows)
    done = threading.Event()
    expected = oracle.nearest(oracle.distances(rows[:300], rows), 3)

    def search():
        rounds = 0
        while not done.is_set() or not rounds:
            assert model.predict_proba(rows[:5]).tolist() == [[1]] * 5
            assert len(set(model.predict(rows[:5]))) == 1
            np.testing.assert_array_equal(index.search(rows[:300], 3), expected)
            rounds += 1

    def edit_index():
        for _ in range(40):
            index.remove(index.add(100 + rows[:500])[::2])

    with ThreadPoolExecutor(6) as pool:
        searches = [pool.submit(search) for _ in range(4)]
        edits = [pool.submit(edit_index) for _ in range(2)]
        try:
            for step in range(200):
                model.partial_fit(rng.normal(size=(3, 2)), [-step] * 3)
            for future in edits:
                future.result()
        finally:
            done.set()
        for future in searches:
            future.result()
    assert len(index) == 3000 + 2 * 40 * 250
