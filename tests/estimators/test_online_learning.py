"""After any `partial_fit` and `forget`, predictions are those of a fresh fit."""

import copy
import pickle

import numpy as np
import oracle
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from scipy import sparse
from sklearn.base import clone

import nearkin as nk
from nearkin.index.core import edits

SETUPS = [
    ("euclidean", "auto", False),
    ("euclidean", "kd_tree", False),
    ("manhattan", "va_file", False),
    ("manhattan", "ball_tree", False),
    ("seuclidean", "auto", False),
    ("hamming", "auto", False),
    ("cosine", "auto", True),
]
SEEDS = st.integers(0, 2**16)
SIZES = st.sampled_from([1, 1, 3, 40, 2200, 9000])


class Edits(RuleBasedStateMachine):
    """Edits two predictors, and keeps the rows that they should have in plain arrays."""

    @initialize(
        setup=st.sampled_from(SETUPS),
        window=st.sampled_from([None, None, 30, 2500]),
        levels=st.sampled_from([2, 3, 50]),
        weights=st.sampled_from(["uniform", "tricube"]),
        size=SIZES,
        seed=SEEDS,
    )
    def start(self, setup, window, levels, weights, size, seed):
        self.metric, algorithm, self.is_sparse = setup
        self.parameters = {"V": np.array([1.0, 2, 3, 4])} if self.metric == "seuclidean" else {}
        self.arguments = {
            "metric": self.metric,
            "metric_params": self.parameters,
            "weights": weights,
            "n_neighbors": 3,
        }
        self.models = self.new_models(algorithm=algorithm, window=window)
        self.window = window
        self.levels = levels
        self.next_id = 0
        self.ids = np.empty(0, int)
        self.table = np.empty((0, 6))
        self.partial_fit(size, seed)

    def new_models(self, **more):
        return [
            nk.KNeighborsClassifier(class_weight="balanced", **self.arguments, **more),
            nk.KNeighborsRegressor(aggregate="median", **self.arguments, **more),
        ]

    def rows_of(self, table):
        return sparse.csr_array(table[:, :4]) if self.is_sparse else table[:, :4]

    @rule(size=SIZES, seed=SEEDS)
    def partial_fit(self, size, seed):
        rng = np.random.default_rng(seed)
        rows = rng.integers(0, self.levels, (size, 4)) * (rng.random((size, 4)) < 0.6)
        table = np.column_stack(
            [
                rows,
                rng.integers(0, 3, size) + rng.integers(0, 6),
                rng.choice([1, 1, 2, 0.0 if seed % 5 == 4 else 1], size),
            ]
        )
        for model in self.models:
            model.partial_fit(
                self.rows_of(table.astype(np.float32 if seed % 2 else float)),
                table[:, 4],
                sample_weight=table[:, 5],
            )
        newest = slice(-self.window if self.window else None, None)
        self.ids = np.concatenate([self.ids, self.next_id + np.arange(size)])[newest]
        self.table = np.concatenate([self.table, table])[newest]
        self.next_id += size

    @precondition(lambda self: len(self.ids))
    @rule(share=st.sampled_from([0.001, 0.1, 0.6, 1.0]), seed=SEEDS)
    def forget(self, share, seed):
        gone = np.random.default_rng(seed).permutation(len(self.ids))[
            : 1 + int(share * len(self.ids))
        ]
        for model in self.models:
            model.forget(self.ids[gone])
        self.ids = np.delete(self.ids, gone)
        self.table = np.delete(self.table, gone, axis=0)

    @rule()
    def store_and_restore(self):
        self.models = pickle.loads(pickle.dumps(self.models))

    @invariant()
    def predictions_are_those_of_a_fresh_fit(self):
        np.testing.assert_array_equal(self.models[0].ids_, self.ids)
        has_weight = self.table[:, 5] > 0
        if has_weight.sum() < 3:
            return
        queries = self.rows_of(
            np.random.default_rng(0).integers(0, min(self.levels, 4), (8, 4)) * np.tri(8, 4, -1)
        )
        matrix = oracle.distances(
            queries, self.table[has_weight, :4], self.metric, **self.parameters
        )
        oracle.assert_nearest(self.models[0].kneighbors(queries), matrix, 3, self.ids[has_weight])
        fresh = [
            model.fit(self.rows_of(self.table), self.table[:, 4], self.table[:, 5])
            for model in self.new_models()
        ]
        np.testing.assert_array_equal(self.models[0].classes_, fresh[0].classes_)
        np.testing.assert_array_equal(
            self.models[0].predict_proba(queries), fresh[0].predict_proba(queries)
        )
        np.testing.assert_array_equal(self.models[1].predict(queries), fresh[1].predict(queries))


TestEdits = Edits.TestCase
TestEdits.settings = settings(
    max_examples=60,
    stateful_step_count=10,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def test_a_window_keeps_memory_bounded():
    model = nk.KNeighborsRegressor(1, window=50)
    for step in range(1000):
        model.partial_fit([[step]], [step])
    assert model.ids_.tolist() == list(range(950, 1000))
    assert len(model._fitted().store.all_ids) <= 250
    assert sum(len(segment.rows) for segment in model._fitted().index._snapshot.segments) <= 100


def test_declared_classes_stay_and_others_come_and_go():
    model = nk.KNeighborsClassifier(1).partial_fit([[0]], ["m"], classes=["z", "m"])
    assert model.predict_proba([[0]]).tolist() == [[1, 0]]
    assert model.partial_fit([[1]], ["a long name"]).classes_.tolist() == ["a long name", "m", "z"]
    assert model.predict([[0], [1]]).tolist() == ["m", "a long name"]
    assert model.forget([1]).classes_.tolist() == ["m", "z"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.forget([0, 7]), "id 7, which was never given out"),
        (lambda model: model.forget([0, 1]), "id 1, which was removed"),
        (lambda model: model.forget([0.0]), "integer ids"),
        (lambda model: model.forget([True, False, True]), "integer ids"),
        (lambda model: model.partial_fit([[0, 0]], ["a"]), "2 features"),
        (lambda model: model.partial_fit([[np.nan]], ["a"]), "NaN"),
        (lambda model: model.partial_fit([[0]], [3]), "not of the same type"),
        (lambda model: model.partial_fit([[0]], ["a"], classes=[3]), "not of the same type"),
        (lambda model: model.partial_fit([[0]], [["a", "b"]]), "2 outputs"),
        (lambda model: model.partial_fit([[0]], ["a"], sample_weight=[-1]), "sample_weight is -1"),
    ],
)
def test_a_refused_edit_changes_nothing(edit, message):
    model = nk.KNeighborsClassifier(1).fit([[0], [1], [2]], ["a", "b", "c"]).forget(1)
    with pytest.raises(ValueError, match=message):
        edit(model)
    assert model.partial_fit([[3]], ["d"]).ids_.tolist() == [0, 2, 3]
    assert model.predict([[0], [2], [3]]).tolist() == ["a", "c", "d"]


@pytest.mark.parametrize("window", [None, 12])
@pytest.mark.parametrize(
    "model",
    [
        pytest.param(nk.KNeighborsClassifier(3, tie_break="nearest"), marks=pytest.mark.simd),
        nk.KNeighborsClassifier(4, weights="distance", metric="cosine"),
        nk.KNeighborsRegressor(5, weights="distance_squared", p=1),
        nk.KNeighborsRegressor(4, aggregate="median"),
        nk.KNeighborsRegressor(2, aggregate="mode"),
    ],
    ids=repr,
)
def test_one_row_at_a_time_equals_a_fresh_fit(model, window, monkeypatch):
    monkeypatch.setattr(edits, "_MAX_JOURNAL_ROWS", 100)
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 4, (300, 3))
    labels = np.minimum(rng.geometric(0.5, 300), 5)
    online = clone(model).set_params(window=window).fit(rows[:6], labels[:6])
    n_fast = 0
    for step in range(6, 300):
        kept = slice(max(0, step - (window or step)), step)
        row = rows[step : step + 1]
        fresh = clone(model).fit(rows[kept], labels[kept])
        n_fast += online._predict_one_row(row) is not None
        np.testing.assert_array_equal(online.predict(row), fresh.predict(row), strict=True)
        assert online.n_samples_fit_ == fresh.n_samples_fit_
        if hasattr(fresh, "classes_"):
            np.testing.assert_array_equal(online.classes_, fresh.classes_)
            np.testing.assert_array_equal(online.predict_proba(row), fresh.predict_proba(row))
        if step % 41 == 0:
            copy.copy(online).partial_fit(row, [1])
            np.testing.assert_array_equal(online.ids_, np.arange(300)[kept])
            np.testing.assert_array_equal(online.predict(None), fresh.predict(None))
            with pytest.raises(ValueError, match="NaN"):
                online.partial_fit(row * np.nan, [1])
            with pytest.raises(ValueError, match="NaN"):
                online.predict(row * np.nan)
        online.partial_fit(row.tolist() if step % 2 else row, labels[step : step + 1])
    assert n_fast > 270
    kept = slice(-(window or 300), None)
    fresh = clone(model).set_params(n_neighbors=1).fit(rows[kept], labels[kept])
    assert online.set_params(n_neighbors=1).predict(rows[:1] + 0.3) == fresh.predict(rows[:1] + 0.3)


def test_gower_does_not_take_its_ranges_from_one_row():
    model = nk.KNeighborsClassifier(1, metric="gower")
    with pytest.raises(ValueError, match="one row has no range"):
        model.partial_fit([[0, 0.0]], ["a"])
    assert not hasattr(model, "n_features_in_")

    # With ranges of 1, the first column would decide, and give "a".
    model.set_params(metric_params={"ranges": [1000, 1]})
    model.partial_fit([[0, 0.0]], ["a"]).partial_fit([[100, 1.0]], ["b"])
    assert model.predict([[10, 0.9]]).tolist() == ["b"]

    words = nk.KNeighborsClassifier(1, metric="gower").partial_fit([["x"]], ["a"])
    assert words.partial_fit([["y"]], ["b"]).predict([["y"]]).tolist() == ["b"]


def test_mahalanobis_does_not_take_a_singular_covariance_from_the_first_rows():
    model = nk.KNeighborsClassifier(1, metric="mahalanobis")
    with pytest.raises(ValueError, match="more rows than the 2 columns; got 2"):
        model.partial_fit([[0, 0], [1, 1]], ["a", "a"])
    assert not hasattr(model, "n_features_in_")

    # Under the covariance of those two rows, [5, -5] would be at distance 0 from [0, 0].
    model.partial_fit([[0, 0], [1, 1], [1, 0]], ["a"] * 3).partial_fit([[6, -5]], ["b"])
    assert model.predict([[5, -5]]).tolist() == ["b"]

    given = nk.KNeighborsClassifier(1, metric="mahalanobis", metric_params={"V": np.eye(2)})
    given.partial_fit([[0, 0]], ["a"]).partial_fit([[6, -5]], ["b"])
    assert given.predict([[5, -5]]).tolist() == ["b"]


def test_the_first_row_of_a_class_without_weight_is_no_neighbor():
    model = nk.KNeighborsClassifier(2, class_weight={0: 1, 1: 1, 2: 0})
    model.partial_fit(np.array([[7.0], [10.0]]), [0, 1], classes=[0, 1, 2])
    query = np.array([[9.0]])
    for value in range(20, 70):
        model.partial_fit(np.array([[value]], float), [1]).predict_proba(query)
    assert model.partial_fit(query, [2]).predict_proba(query).tolist() == [[0.5, 0.5, 0]]
