"""Model files: the same answers after loading, nothing lost, and no trust in a damaged file."""

import hashlib
import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fuzz_runner import count_outcomes
from fuzzing import ModelFuzzer
from sample_tables import customers, reviews
from samples import documents
from sklearn.base import clone

import nearkin as nk
from nearkin.algorithms.config import IndexConfig
from nearkin.metrics import METRIC_NAMES
from nearkin.storage import container

FIXTURES = Path(__file__).parents[1] / "model_files"
ROWS = np.random.default_rng(0).random((60, 2))
LABELS = np.array(["a", "b", "c"] * 20)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nk"


def reloaded(model, path):
    nk.save(model, path)
    return nk.load(path)


@pytest.mark.parametrize(
    ("model", "y", "method"),
    [
        (
            nk.KNeighborsClassifier(weights="rank", class_weight={"a": 2}, window=50),
            LABELS,
            "predict_proba",
        ),
        (
            nk.KNeighborsClassifier(class_weight="balanced"),
            np.column_stack([LABELS, LABELS[::-1]]),
            "predict",
        ),
        (nk.KNeighborsRegressor(np.int64(3), aggregate="median", p=np.inf), ROWS, "predict"),
        (nk.RadiusNeighborsClassifier(0.1, outlier_label="most_frequent"), LABELS, "predict"),
        (
            nk.RadiusNeighborsRegressor(
                0.5, metric="seuclidean", metric_params={"V": pd.Series([1, 2])}
            ),
            ROWS[:, 0],
            "predict",
        ),
        (nk.NearestNeighbors(algorithm="ball_tree"), None, "kneighbors"),
        (nk.KNeighborsTransformer(), None, "transform"),
        (nk.RadiusNeighborsTransformer(radius=0.2), None, "transform"),
        (nk.LocalOutlierFactor(novelty=True, contamination=0.1), None, "decision_function"),
    ],
)
def test_every_estimator_gives_the_same_results_after_loading(model, y, method, path):
    assert repr(reloaded(nk.KNeighborsClassifier(3), path)) == "KNeighborsClassifier(n_neighbors=3)"
    model = clone(model).fit(pd.DataFrame(ROWS, columns=["u", "v"]), y)
    queries = pd.DataFrame(ROWS**2, columns=["u", "v"])
    loaded = reloaded(model, path)
    assert type(loaded) is type(model)
    assert vars(loaded).keys() == vars(model).keys()
    assert loaded.feature_names_in_.tolist() == ["u", "v"]
    expected, actual = (getattr(one, method)(queries) for one in (model, loaded))
    np.testing.assert_array_equal(
        *(one.toarray() if method == "transform" else one for one in (expected, actual))
    )


@pytest.mark.parametrize(
    "metric", [*sorted(set(METRIC_NAMES) - {"pyfunc", "precomputed"}), "sparse"]
)
def test_an_edited_index_keeps_its_ids_and_metric_parameters(metric, path):
    rows = documents(np.random.default_rng(0), 60, 500, 4) if metric == "sparse" else ROWS.round(1)
    index = nk.Index(rows[:40], "cosine" if metric == "sparse" else metric)
    index.remove([0, 5, index.add(rows[40:])[-1]])
    loaded = reloaded(index, path)
    np.testing.assert_array_equal(loaded.search(rows, 57), index.search(rows, 57))
    assert loaded.add(rows[:1]).tolist() == [60]


def test_an_index_with_no_rows_left(path):
    index = nk.Index(ROWS)
    index.remove(index.ids)
    assert reloaded(index, path).add(ROWS[:1]).tolist() == [60]


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
def test_forgotten_rows_are_not_in_the_file(metric, path):
    secret = 0.123456789
    rows = (
        np.array([[0, 1, secret], [1, 0, secret], [secret, secret, 0]])
        if metric == "precomputed"
        else [[0], [1], [secret]]
    )
    model = nk.KNeighborsClassifier(1, metric=metric).fit(
        rows, ["a", "a", "private"], [1, 1, secret]
    )
    traces = [np.float64(secret).tobytes(), "private".encode("utf-32-le")]
    nk.save(model, path)
    assert all(trace in path.read_bytes() for trace in traces)
    nk.save(model.forget(2), path)
    assert not any(trace in path.read_bytes() for trace in traces)


@pytest.mark.parametrize("argument", ["metric", "weights"])
def test_a_callable_is_refused_by_name_and_the_old_file_stays(argument, path):
    def home_made(*_):
        return 1.0

    path.write_bytes(b"precious")
    with pytest.raises(TypeError, match=f"'{argument}', which holds the function home_made"):
        nk.save(nk.KNeighborsClassifier(**{argument: home_made}).fit(ROWS, LABELS), path)
    assert path.read_bytes() == b"precious"


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_no_other(failure, path, monkeypatch):
    def fail(_):
        raise failure

    path.write_bytes(b"precious")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        nk.save(nk.Index(ROWS), path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"precious"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and links")
def test_saving_over_a_file_keeps_its_mode_and_links(path):
    path.touch(0o600)
    path.with_name("link").symlink_to(path)
    nk.save(nk.Index(ROWS), path.with_name("link"))
    assert path.stat().st_mode & 0o777 == 0o600
    assert len(nk.load(path)) == 60


def test_no_mutated_file_gets_as_far_as_a_build(path, monkeypatch):
    nk.save(nk.KNeighborsClassifier().fit(ROWS, LABELS), path)
    original = path.read_bytes()
    rng = np.random.default_rng(0)
    monkeypatch.setattr(IndexConfig, "build", lambda *_: pytest.fail("a damaged file was built"))
    for at in [
        *range(80),
        *rng.integers(0, len(original), 200),
        *range(len(original) - 33, len(original)),
    ]:
        flipped = original[:at] + bytes([original[at] ^ 1 << rng.integers(8)]) + original[at + 1 :]
        for mutated in (
            flipped,
            original[:at],
            original[:at] + original[at + 1 :],
            original + original[at:],
        ):
            path.write_bytes(mutated)
            with pytest.raises(nk.ModelFileError, match=r"damaged"):
                nk.load(path)


def test_a_newer_file_says_to_upgrade(path):
    nk.save(nk.Index(ROWS), path)
    body = bytearray(path.read_bytes()[:-32])
    body[len(container.MAGIC)] += 1
    path.write_bytes(body + hashlib.sha256(body).digest())
    with pytest.raises(nk.ModelFileError, match=r"newer release.*Upgrade"):
        nk.load(path)


def test_contents_are_checked_even_under_a_valid_checksum(path):
    nk.save(
        nk.KNeighborsClassifier().fit(documents(np.random.default_rng(0), 60, 50, 4), LABELS), path
    )
    document, arrays = container.read(path)
    numeric = [position for position, array in enumerate(arrays) if array.dtype.kind in "if"]
    assert len(numeric) == 6
    for position in numeric:
        wrong = np.full_like(
            arrays[position], np.nan if arrays[position].dtype.kind == "f" else 10**6
        )
        for replacement in wrong, arrays[position][:-1]:
            container.write(
                path, document, [*arrays[:position], replacement, *arrays[position + 1 :]]
            )
            with pytest.raises(nk.ModelFileError, match="valid model"):
                nk.load(path)


def test_changed_files_with_valid_checksums_are_refused_or_safe_to_use(tmp_path):
    outcomes = count_outcomes(ModelFuzzer(tmp_path), range(200))
    assert outcomes["refused"] > 50
    assert outcomes["answered"] > 50


def test_a_size_far_beyond_the_file_is_refused(path):
    document, arrays = container.read(FIXTURES / "v2" / "lsh_classifier.nk")
    container.write(path, document, [np.empty((10**9, 0)), *arrays[1:]])
    with pytest.raises(nk.ModelFileError, match="empty array"):
        nk.load(path)
    document["object"][1]["_buckets"]["object"][1]["n_tables"] = 10**9
    container.write(path, document, arrays)
    with pytest.raises(nk.ModelFileError, match="stored tables"):
        nk.load(path)


def test_a_graphs_starts_whose_differences_overflow_are_refused(path):
    document, arrays = container.read(FIXTURES / "v2" / "index_graph.nk")
    (position,) = re.findall(r'"starts", {"array": (\d+)}', json.dumps(document))
    arrays[int(position)] = np.array([0, 5, -(2**63), -1, 9])
    container.write(path, document, arrays)
    with pytest.raises(nk.ModelFileError, match="stored graph"):
        nk.load(path)


def test_a_file_of_format_1_gives_answers_worked_out_by_hand():
    model = nk.load(FIXTURES / "v1" / "classifier_v1.nk")
    assert (
        repr(model)
        == "KNeighborsClassifier(class_weight={'b': 2}, metric='seuclidean', n_neighbors=2)"
    )
    assert (model.ids_.tolist(), model.classes_.tolist()) == ([1, 2, 3], ["a", "b", "z"])
    assert model.effective_metric_params_["V"].tolist() == [4, 1]
    query = pd.DataFrame({"u": [0.0], "v": [0.0]})
    assert model.kneighbors(query, 3)[0].tolist() == [[0, 2, 2]]
    np.testing.assert_allclose(model.predict_proba(query), [[0.75, 0.25, 0]])

    index = nk.load(FIXTURES / "v1" / "sparse_index_v1.nk")
    np.testing.assert_array_equal(index.search([[0, 0, 1]], 2), ([[0, 1]], [[2, 0]]))

    detector = nk.load(FIXTURES / "v1" / "outliers_v1.nk")
    assert detector.score_samples([[0.5], [9]]).tolist() == [-1, -8]


def test_tuned_and_approximate_files_of_format_1_open_whole():
    def opened(name):
        return nk.load(FIXTURES / "v1" / f"{name}_v1.nk")

    table = customers(40)[0].assign(review=reviews(40)[0]["review"])
    model = opened("auto_amounts")
    np.testing.assert_allclose(model.predict_interval(table[:1]), [[214.36, 237.39]], atol=0.01)
    assert list(model.explain(table[:1])[0].rows) == list(table)
    assert len(model.ids_) == 40
    probabilities = opened("auto_classes").predict_proba([["word3 great word9", 0.0]])
    np.testing.assert_allclose(probabilities, [[0.512, 0.488]], atol=0.001)

    for name in "graph", "lsh":  # On a grid of 20 by 15 points.
        index = opened(name)
        assert (index.algorithm, index.search([[3.1, 2.2]], 2)[1].tolist()) == (name, [[43, 63]])
    assert opened("hashing").predict([[1, 1], [18, 3]]).tolist() == [False, True]
    grid = opened("grid")
    assert (grid.cv.n_splits, grid.best_params_["n_neighbors"], *grid.predict([[2.2, 0]])) == (
        3,
        1,
        2,
    )
