"""The estimators as a scikit-learn user meets them."""

import copy
import datetime
import inspect
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from scipy import sparse
from sklearn import impute, neighbors
from sklearn.cluster import DBSCAN
from sklearn.datasets import load_iris
from sklearn.ensemble import BaggingRegressor
from sklearn.manifold import TSNE, Isomap
from sklearn.metrics import pairwise_distances
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import nearkin as nk

THEIRS = {name: getattr(neighbors, name) for name in nk.__all__ if hasattr(neighbors, name)}
THEIRS["KNNImputer"] = impute.KNNImputer
TREES = ("KDTree", "BallTree")
SHARED_NAMES = [name for name in THEIRS if name not in TREES]
ESTIMATORS = [
    nk.AutoClassifier(),
    nk.AutoOutlierDetector(),
    nk.AutoRegressor(),
    nk.KernelDensity(),
    nk.KNNImputer(),
    nk.NearestCentroid(),
    nk.NeighborhoodComponentsAnalysis(max_iter=5),
    nk.KNeighborsClassifier(),
    nk.KNeighborsClassifierCV([1, 3]),
    nk.KNeighborsRegressorCV([1, 3], cv=2),
    nk.KNeighborsClassifier(metric="precomputed"),
    nk.KNeighborsRegressor(),
    nk.KNeighborsTransformer(),
    nk.LocalOutlierFactor(),
    nk.LSHClassifier(),
    nk.LSHRegressor(),
    nk.LocalOutlierFactor(novelty=True),
    nk.NearestNeighbors(),
    # Some checks query far from every row, which by default is an error here as in scikit-learn.
    nk.RadiusNeighborsClassifier(outlier_label="most_frequent"),
    nk.RadiusNeighborsRegressor(),
    nk.RadiusNeighborsTransformer(),
]


def expected_failures(estimator):
    name = type(estimator).__name__
    if name == "KNeighborsClassifierCV":
        return {"check_class_weight_classifiers": "a class weight multiplies votes, and k=1 wins"}
    if name.startswith(("AutoC", "AutoR", "LSH")) or name in (
        "KNeighborsClassifier",
        "KNeighborsRegressor",
    ):
        reason = "a sample weight multiplies a vote; it is not a repeated row"
        return {
            f"check_sample_weight_equivalence_on_{kind}_data": reason
            for kind in ("dense", "sparse")
        }
    return {}


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
@pytest.mark.usefixtures("quick_tuning")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:One or more samples")
@pytest.mark.parametrize(
    "estimator",
    [  # The Auto models match columns by name, in any order.
        one
        for one in ESTIMATORS
        if getattr(one, "metric", "") != "precomputed" and not repr(one).startswith("Auto")
    ],
    ids=repr,
)
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(120, 3))
    return rows[:90], (rows[:90, 0] + rng.normal(size=90) > 0).astype(int), rows[90:] / 2


def arguments_of(function):
    parameters = inspect.signature(function).parameters.items()
    return {key: (one.kind, str(one.default)) for key, one in parameters}


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_arguments_methods_and_attributes_are_scikit_learns(name, data):
    ours, theirs = getattr(nk, name), THEIRS[name]
    assert arguments_of(theirs).items() <= arguments_of(ours).items()
    if inspect.isclass(theirs):
        fitted = ours().fit(*data[:2])
        reference = theirs().fit(*data[:2])
        public = {key for key in dir(reference) if not key.startswith("_")}
        assert public - {"radius", "n_neighbors"} <= set(dir(fitted))
        # The tree is nearkin's own, and the map is compared before rounding errors have grown.
        for key in {key for key in public if key.endswith("_")} - {
            "tree_",
            "components_",
            "n_iter_",
        }:
            found, expected = getattr(fitted, key), getattr(reference, key)
            if np.asarray(expected).dtype.kind == "f":
                np.testing.assert_allclose(found, expected, rtol=1e-7)
            else:
                np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (nk.KernelDensity(bandwidth="scott", kernel="linear"), "score_samples"),
        (nk.KNNImputer(missing_values=0, add_indicator=True), "transform"),
        (nk.NearestCentroid(priors=[0.2, 0.8]), "predict_proba"),
        (nk.NeighborhoodComponentsAnalysis(init=np.eye(2, 3), max_iter=2), "transform"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_scikit_learns_other_estimators_are_saved(model, method, data, tmp_path):
    rows = pd.DataFrame(data[0].round(1), columns=list("abc"))
    nk.save(model, tmp_path / "unfitted.nk")
    model = nk.load(tmp_path / "unfitted.nk").fit(rows, data[1])
    nk.save(model, tmp_path / "model.nk")
    for one in nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(getattr(one, method)(rows), getattr(model, method)(rows))


@pytest.mark.parametrize(
    "name",
    [
        "KNeighborsClassifier",
        "KNeighborsRegressor",
        "RadiusNeighborsClassifier",
        "RadiusNeighborsRegressor",
    ],
)
@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_predictions_are_scikit_learns_where_nothing_ties(name, weights, n_outputs, data):
    rows, y, queries = data
    y = y if n_outputs == 1 else np.column_stack([y, rows[:, 1] > 0])
    ours, theirs = (
        getattr(library, name)(3, weights=weights).fit(rows, y) for library in (nk, neighbors)
    )
    for method in {"predict", "predict_proba"} & set(dir(theirs)):
        for X in queries, None:
            np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X))
    assert ours.score(rows[::-1], y) == pytest.approx(theirs.score(rows[::-1], y))


def test_leaving_one_out_equals_refitting_on_iris():
    rows, species = load_iris(return_X_y=True)
    model = nk.KNeighborsClassifier(4, weights="epanechnikov")
    expected = cross_val_predict(model, rows, species, cv=LeaveOneOut(), method="predict_proba")
    np.testing.assert_array_equal(model.fit(rows, species).predict_proba(None), expected)


LABELS = [
    ["b", "a", "c"],
    [True, False, True],
    [2.0, -1.0, 7.0],
    [2**62 + 1, 2**62, 5],
    [b"x", b"y", b"z"],
    np.array([3, 1, 2], object),
    np.array(["2020-01-01", "2019-01-01", "2021-05-05"], "datetime64[D]"),
    [datetime.date(2020, 1, day) for day in (3, 1, 2)],
    pd.Series(["b", "a", "c"], dtype="category"),
    pd.Series(["b", "NA", "c"], dtype="string", index=[7, 3, 5]),
    pd.Series([4, 5, 6], dtype="Int64"),
    pl.Series(["b", "a", "c"]),
    pa.array(["b", "a", "c"]),
]


@pytest.mark.parametrize("labels", LABELS, ids=range(len(LABELS)))
def test_any_label_type_comes_back_as_it_went_in(labels, tmp_path):
    rows = [[0], [1], [2]]
    nk.save(nk.KNeighborsClassifier(1).fit(rows, labels), tmp_path / "model")
    model = nk.load(tmp_path / "model")
    np.testing.assert_array_equal(model.predict(rows), np.asarray(labels), strict=True)
    assert model.score(rows, labels) == 1


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_data_frames(make):
    model = nk.KNeighborsRegressor(1).fit(make({"a": [0, 5], "b": [0.5, 9.0]}), [1, 2])
    assert model.feature_names_in_.tolist() == ["a", "b"]
    assert model.predict(make({"a": [4], "b": [8.0]})).tolist() == [2]
    with pytest.raises(ValueError, match="same order"):
        model.predict(make({"b": [8.0], "a": [4]}))
    with pytest.raises(ValueError, match=r"NaN in row 1, column 1 \('b'\)"):
        model.fit(make({"a": [0, 5], "b": [1, None]}), [1, 2])
    with pytest.raises(ValueError, match=r"'x' in row 0, column 1 \('b'\)"):
        model.fit(make({"a": [0, 5], "b": ["x", "y"]}), [1, 2])


def test_outputs_of_different_label_types():
    labels = pd.DataFrame({"kind": ["a", "b"], "count": [1, 2]})
    assert nk.KNeighborsClassifier(1).fit([[0], [1]], labels).predict([[1]]).tolist() == [["b", 2]]


@pytest.mark.parametrize(
    ("arguments", "X", "y", "message"),
    [
        ({}, [[0, 0], [1]], [0, 1], "same length"),
        ({}, [0, 1], [0, 1], "must be 2D"),
        ({}, [[0], [1]], [0], "2 rows and y has 1"),
        ({}, [[0], [1]], ["a", None], "missing.*row 1"),
        ({}, [[0], [1]], ["a", np.nan], "missing.*row 1"),
        ({}, [[0], [1]], ["a", 1], "cannot be sorted"),
        ({}, [[0], [1]], [0, 0.5], "continuous.*row 1"),
        ({}, np.ma.masked_equal([[0], [1]], 1), [0, 1], "NaN in row 1"),
        ({}, pd.DataFrame({"a": [0], 1: [0]}), [0], "string names"),
        ({"weights": "nearest"}, [[0]], [0], "weights must be"),
        ({"tie_break": "last"}, [[0]], [0], "tie_break must be"),
        ({"algorithm": "tree"}, [[0]], [0], "algorithm must be"),
        ({"algorithm": "kd_tree", "metric": "dice"}, [[0]], [0], "cannot search under"),
        ({"metric": "euclid"}, [[0]], [0], "metric must be"),
        ({"metric": "cosine", "metric_params": {"w": [1]}}, [[0]], [0], "takes nothing"),
        ({"metric_params": {"w": [-1]}}, [[0]], [0], "-1.0 for column 0"),
        ({"p": 0}, [[0]], [0], "exponent p"),
        ({"n_neighbors": 0}, [[0]], [0], "n_neighbors must be at least 1"),
        ({"n_neighbors": 2.0}, [[0]], [0], "n_neighbors must be an integer"),
        ({"n_jobs": 0}, [[0]], [0], "n_jobs must be"),
        ({"window": 0}, [[0]], [0], "window must be"),
        ({"class_weight": {"yse": 2}}, [[0], [1]], ["yes", "no"], "'yse', which is not a class"),
        ({"class_weight": {0: -1}}, [[0]], [0], "class_weight is -1"),
    ],
)
def test_a_refused_fit_says_why_and_changes_nothing(arguments, X, y, message):
    model = nk.KNeighborsClassifier(1).fit(pd.DataFrame({"u": [0, 1], "v": [0, 1]}), ["p", "q"])
    before = dict(vars(model.set_params(**arguments)))
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(X, y)
    assert vars(model).keys() == before.keys()
    assert all(value is before[key] for key, value in vars(model).items())


def test_scoring_against_labels_of_another_type_is_refused():
    with pytest.raises(ValueError, match="not like the fitted labels"):
        nk.KNeighborsClassifier(1).fit([[0]], ["1"]).score([[0]], [1])


def test_in_a_grid_search_over_a_pipeline(data):
    grid = {"kneighborsclassifier__n_neighbors": [1, 5], "kneighborsclassifier__p": [1, 2]}
    ours, theirs = (
        GridSearchCV(
            make_pipeline(StandardScaler(), library.KNeighborsClassifier()), grid, n_jobs=n_jobs
        ).fit(*data[:2])
        for library, n_jobs in ((nk, 2), (neighbors, 1))
    )
    np.testing.assert_array_equal(
        ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"]
    )


@pytest.mark.parametrize(
    ("transformer", "arguments", "step"),
    [
        (
            "KNeighborsTransformer",
            {"n_neighbors": 8},
            Isomap(n_neighbors=8, metric="precomputed", eigen_solver="dense"),
        ),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 16},
            TSNE(perplexity=5, metric="precomputed", init="random", random_state=0, max_iter=250),
        ),
        ("RadiusNeighborsTransformer", {"radius": 0.7}, DBSCAN(0.7, metric="precomputed")),
    ],
)
def test_graphs_feed_scikit_learns_methods(transformer, arguments, step, data):
    method = "fit_predict" if isinstance(step, DBSCAN) else "fit_transform"
    ours, theirs = (
        getattr(make_pipeline(getattr(library, transformer)(**arguments), step), method)(data[0])
        for library in (nk, neighbors)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_graphs_follow_scikit_learns_output_settings(data):
    transformer = nk.KNeighborsTransformer().set_output(transform="default")
    assert sparse.isspmatrix_csr(transformer.fit_transform(data[0]))
    with sklearn.config_context(sparse_interface="sparray"):
        assert isinstance(transformer.transform(data[0]), sparse.csr_array)


@pytest.mark.parametrize("as_given", [np.asarray, lambda matrix: sparse.csr_array(matrix + 1e-300)])
def test_precomputed_distances_give_the_predictions_of_the_rows(as_given):
    rng = np.random.default_rng(1)
    rows = rng.integers(0, 4, (80, 3))
    labels = rng.integers(0, 3, 80)
    matrix = as_given(pairwise_distances(rows, metric="manhattan"))
    direct = nk.KNeighborsClassifier(weights="rank", p=1).fit(rows, labels).forget(range(0, 80, 2))
    given = (
        nk.KNeighborsClassifier(weights="rank", metric="precomputed")
        .fit(matrix, labels)
        .forget(range(0, 80, 2))
    )
    for model in given, pickle.loads(pickle.dumps(given)):
        np.testing.assert_array_equal(model.predict_proba(matrix), direct.predict_proba(rows))
        np.testing.assert_array_equal(model.predict_proba(None), direct.predict_proba(None))
        np.testing.assert_array_equal(model.kneighbors()[1], direct.kneighbors()[1])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_learns_on_its_own(duplicate):
    model = nk.KNeighborsRegressor(1).fit([[0], [1]], [0, 1]).partial_fit([[2]], [2])
    copied = duplicate(model)
    model.partial_fit([[5]], [50])
    copied.partial_fit([[5]], [-50])
    assert (model.predict([[5]]), copied.predict([[5]])) == (50, -50)


@pytest.mark.parametrize("bootstrap", [False, True])
def test_bagging_equals_scikit_learns_but_for_a_row_that_is_drawn_twice(bootstrap):
    rng = np.random.default_rng(0)
    rows, targets, queries = rng.random((300, 3)), rng.random(300), rng.random((40, 3))

    def bagged(member):
        bag = BaggingRegressor(member, 4, max_samples=0.3, bootstrap=bootstrap, random_state=0)
        return bag.fit(rows, targets)

    def by_weights(drawn):
        ids, counts = np.unique(drawn, return_counts=True)
        nearest = pairwise_distances(queries, rows[ids]).argsort(axis=1)[:, :5]
        return np.average(targets[ids][nearest], 1, counts[nearest])

    ours, piped = bagged(nk.KNeighborsRegressor()), bagged(make_pipeline(nk.KNeighborsRegressor()))
    theirs = bagged(neighbors.KNeighborsRegressor()).predict(queries)
    weighted = np.mean(list(map(by_weights, ours.estimators_samples_)), axis=0)
    np.testing.assert_allclose(ours.predict(queries), weighted if bootstrap else theirs)
    np.testing.assert_allclose(piped.predict(queries), theirs)
    assert ours.estimators_[0].n_samples_fit_ == 300
    assert piped.estimators_[0][0].n_samples_fit_ == 90
