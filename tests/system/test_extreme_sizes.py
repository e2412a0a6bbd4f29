"""Extreme shapes cost what the job needs, or are refused. Larger ones are in the benchmarks."""

import os
import signal
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest

import nearkin as nk


def with_peak(run, warm_up=None):
    (warm_up or run)()  # Compiling allocates too.
    tracemalloc.start()
    try:
        return run(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def many_classes(n_classes):
    """Three rows for each class, in a tight cluster of their own."""
    labels = np.arange(3 * n_classes) % n_classes
    return labels[:, None] * 10.0 + np.random.default_rng(0).random((len(labels), 1)), labels


def test_a_grid_on_identical_rows():
    labels = np.arange(200_000) % 4 == 0
    model, peak = with_peak(lambda: nk.KNeighborsClassifierCV().fit(np.ones((200_000, 1)), labels))
    assert model.best_score_ == 0.75
    assert peak < 100e6


def test_rank_weights_within_a_radius_cost_nothing_for_each_copy():
    rows = np.repeat([[0.0], [1.0]], 100_000, axis=0)
    model = nk.RadiusNeighborsRegressor(1, weights="rank").fit(rows, rows[:, 0])
    _, peak = with_peak(lambda: model.predict(rows[:10]))
    assert peak < len(rows)  # Less than a byte for each copy, for all the queries together.
    # The further half have the ranks from 1 to 100,000, of those up to 200,000.
    np.testing.assert_allclose(model.predict(rows[:100_000]), 100_001 / 400_002)


@pytest.mark.parametrize("spread", [0, 1])
def test_a_radius_result_beyond_any_memory_is_refused_at_once(spread):
    rows = spread * np.random.default_rng(0).random((100_000, 1))
    with pytest.raises(MemoryError, match=r"About 2.0e\+11 pairs.*smaller radius"):
        nk.Index(rows).within(np.zeros((2_000_000, 1)), 2)


@pytest.mark.parametrize(
    "job",
    [
        lambda model, X, y: model.predict(None) == many_classes(len(model.classes_))[1],
        lambda model, X, y: model.predict_or_abstain(X) == y,
        lambda model, X, y: (
            [explanation.probabilities for explanation in model.explain(X)]
            == [{label: 1.0} for label in y.tolist()]
        ),
        lambda model, X, y: nk.evaluate(model, X + 1, y, cv="prefit").predictions == y,
    ],
    ids=["leave one out", "abstain", "explain", "evaluate"],
)
def test_many_classes_need_no_table_of_rows_by_classes(job):
    X, y = many_classes(20_000)
    model = nk.KNeighborsClassifier(2, class_weight="balanced").fit(X, y)
    is_correct, peak = with_peak(*(partial(job, model, X[:n], y[:n]) for n in (2400, 20)))
    assert np.all(is_correct)
    assert peak < 300e6  # That table takes 384 MB or more.


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda X: nk.AutoClassifier().fit(*many_classes(10_001)), "10,001 classes.*10,000"),
        (lambda X: nk.Index(X, algorithm="graph", recall=0.9), "up to 16,384 dense columns"),
        (lambda X: nk.Index(X, algorithm="lsh", recall=0.9), "up to 16,384 dense columns"),
        (lambda X: nk.LSHRegressor().fit(X, X[:, 0]), "up to 16,384 dense columns"),
        (lambda X: nk.Index(X, "mahalanobis"), "up to 8,192; got 100,000"),
    ],
)
def test_stated_limits(make, message):
    with pytest.raises(ValueError, match=message):
        make(np.eye(3, 100_000))


_SAVE = """
import os, resource, signal, sys
import numpy as np
import nearkin as nk
index = nk.Index(np.arange(100_000.0)[:, None], algorithm="brute")
{fault}
nk.save(index, sys.argv[1])
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_save_that_runs_out_of_room_or_is_killed_leaves_the_old_model(is_killed, tmp_path):
    # Python ignores the signal that a file past the limit raises, and gets an error instead.
    fault = "resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))"
    if is_killed:
        fault += "; signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))"
    path = tmp_path / "model.nk"
    nk.save(nk.Index([[7]]), path)
    command = [sys.executable, "-c", _SAVE.format(fault=fault), path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert nk.load(path).search([[0]], 1)[0].item() == 7
    if is_killed:
        assert result.returncode == -signal.SIGKILL
    else:
        assert f"Cannot write {path}" in result.stderr
        assert list(tmp_path.iterdir()) == [path]
