"""Weights, ties and aggregation equal the oracle's exact arithmetic."""

import numpy as np
import oracle
import pytest
from samples import documents

import nearkin as nk
from nearkin.predict.weights import WEIGHT_NAMES


def decaying(distances):
    return 1 / (1 + distances)


WEIGHTS = [*WEIGHT_NAMES, decaying]


def _plain(rng):
    return rng.normal(size=(72, 3)), "euclidean"


def _small_ties(rng):
    return rng.integers(0, 4, (112, 3)), "manhattan"


def _duplicates(rng):
    rows = rng.integers(0, 3, (2312, 4)).astype(float)
    rows[::9, 0] += rng.integers(1, 30, len(rows[::9])) / 8
    return rows, "euclidean"


def _no_overlap(rng):
    return documents(rng, 132, 3000, 2), "cosine"


def _duplicates_and_no_overlap(rng):
    return documents(rng, 2312, 3000, 1.2), "jaccard"


def _reduced(rng):
    return rng.integers(0, 5, (312, 3)), "sqeuclidean"


DATA = [_plain, _small_ties, _duplicates, _no_overlap, _duplicates_and_no_overlap, _reduced]


class Case:
    """Some queries, or some rows that leave themselves out, and the weights of their rows."""

    def __init__(self, make, weights, seed):
        self.rng = rng = np.random.default_rng([seed, DATA.index(make), WEIGHTS.index(weights)])
        data, self.metric = make(rng)
        self.rows = data[12:]
        n_rows = self.rows.shape[0]
        n_checked = 12 if n_rows < 1000 else 4  # Exact fractions are slow.
        self.queries = None if seed % 2 else data[:n_checked]
        self.sample_weight = rng.choice([0, 0.5, 1, 3.1], n_rows) if seed > 1 else np.ones(n_rows)
        self.matrix = oracle.distances(
            self.rows[:n_checked] if seed % 2 else self.queries, self.rows, self.metric
        )
        self.radius = float(np.quantile(self.matrix, rng.choice([0.02, 0.2]), method="lower"))
        self.matrix[:, self.sample_weight == 0] = np.nan
        if seed % 2:
            np.fill_diagonal(self.matrix, np.nan)
        self.k = int(rng.choice([1, 4, 5, 30]))
        self.arguments = {"metric": self.metric, "weights": weights}

    def row_weights(self, by_radius):
        extent = {"radius": self.radius} if by_radius else {"k": self.k}
        return [
            oracle.row_weights(row.tolist(), self.arguments["weights"], **extent)
            for row in self.matrix
        ]


def cases():
    for make in DATA:
        for weights in WEIGHTS:
            marks = (
                [pytest.mark.boundscheck]
                if weights == "rank" and make in (_duplicates, _no_overlap)
                else []
            )
            yield pytest.param(make, weights, marks=marks)


@pytest.mark.filterwarnings("ignore:Outlier label")
@pytest.mark.parametrize("by_radius", [False, True], ids=["nearest", "radius"])
@pytest.mark.parametrize(("make", "weights"), list(cases()))
def test_votes(make, weights, by_radius):
    for seed in range(4):
        case = Case(make, weights, seed)
        labels = case.rng.integers(0, 4, len(case.sample_weight))
        class_weights = [1, 2.5, 1, 1] if seed == 3 else [1] * 4
        tie_break = "nearest" if seed in (0, 3) else "first"
        arguments = case.arguments | {
            "tie_break": tie_break,
            "class_weight": {1: 2.5} if seed == 3 else None,
        }
        if by_radius:
            model = nk.RadiusNeighborsClassifier(case.radius, outlier_label=-1, **arguments)
        else:
            model = nk.KNeighborsClassifier(case.k, **arguments)
        model.fit(case.rows, labels, case.sample_weight)
        predicted = model.predict(case.queries)
        probabilities = model.predict_proba(case.queries)
        has_votes = probabilities.any(axis=1)
        np.testing.assert_array_equal(predicted[has_votes], probabilities.argmax(axis=1)[has_votes])

        for query, row_weights in enumerate(case.row_weights(by_radius)):
            totals = oracle.label_totals(
                row_weights, labels, case.sample_weight * np.take(class_weights, labels)
            )
            expected = [
                float(totals.get(label, 0) / (sum(totals.values()) or 1)) for label in range(4)
            ]
            np.testing.assert_allclose(probabilities[query], expected, atol=1e-12)
            tied_winners = oracle.tied_winners(totals) if totals else [-1]
            if len(tied_winners) > 1 and tie_break == "nearest":
                votes = np.array(row_weights, float) * case.sample_weight
                distances = np.nan_to_num(case.matrix[query])
                means = [
                    np.average(distances, weights=votes * (labels == label))
                    for label in tied_winners
                ]
                tied_winners = [
                    label
                    for label, mean in zip(tied_winners, means, strict=True)
                    if mean <= min(means) * (1 + 1e-12)
                ]
            assert predicted[query] == tied_winners[0]


@pytest.mark.filterwarnings("ignore:One or more samples have no neighbors")
@pytest.mark.parametrize("by_radius", [False, True], ids=["nearest", "radius"])
@pytest.mark.parametrize(("make", "weights"), list(cases()))
def test_averages(make, weights, by_radius):
    # Votes try every seed. Here the weightings and the extents take turns at them.
    for seed in range((WEIGHTS.index(weights) + by_radius) % 2, 4, 2):
        case = Case(make, weights, seed)
        targets = case.rng.normal(size=(len(case.sample_weight), 2)).round(9)
        targets[:, 1] = targets[:, 1].round(1)
        model = (
            nk.RadiusNeighborsRegressor(case.radius)
            if by_radius
            else nk.KNeighborsRegressor(case.k)
        )
        model.set_params(**case.arguments).fit(case.rows, targets, case.sample_weight)
        totals = [
            [oracle.label_totals(one, column, case.sample_weight) for column in targets.T]
            for one in case.row_weights(by_radius)
        ]
        for aggregate in "mean", "median", "mode":
            expected = [[oracle.average(column, aggregate) for column in query] for query in totals]
            predicted = model.set_params(aggregate=aggregate).predict(case.queries)
            np.testing.assert_allclose(
                predicted[: len(expected)], expected, atol=1e-12, err_msg=f"{aggregate} {seed}"
            )


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree", "va_file", "ball_tree"])
@pytest.mark.parametrize("metric", ["euclidean", "seuclidean"])
def test_every_algorithm_finds_the_ties_and_the_kernel_width(algorithm, metric):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 4, (1500, 7))
    targets = rng.normal(size=1500)
    queries = rng.integers(0, 4, (20, 7))
    parameters = {"V": np.full(7, 3.0)} if metric == "seuclidean" else {}
    model = nk.KNeighborsRegressor(
        6, weights="triangular", algorithm=algorithm, metric=metric, metric_params=parameters
    )
    weights = [
        oracle.row_weights(row.tolist(), "triangular", 6)
        for row in oracle.distances(queries, rows, metric, **parameters)
    ]
    expected = [oracle.average(oracle.label_totals(one, targets), "mean") for one in weights]
    np.testing.assert_allclose(model.fit(rows, targets).predict(queries), expected, atol=1e-12)


def test_balanced_class_weight_divides_by_each_class_total():
    model = nk.KNeighborsClassifier(3, class_weight="balanced")
    model.fit([[0], [1], [2], [9], [10]], [0, 0, 1, 0, 1], sample_weight=[1, 1, 1, 6, 1])
    np.testing.assert_allclose(model.predict_proba([[0]]), [[1 / 3, 2 / 3]])


def test_a_class_or_row_of_weight_zero_is_no_neighbor():
    rows = [[0], [1], [2], [3]]
    labels = ["a", "b", "c", "c"]
    model = nk.KNeighborsClassifier(1, class_weight={"a": 0}).fit(rows, labels, [1, 0, 1, 1])
    assert model.predict([[0]]).tolist() == ["c"]
    assert model.kneighbors([[0]], 2, return_distance=False).tolist() == [[2, 3]]
    with pytest.raises(ValueError, match=r"n_neighbors = 3, n_samples_fit = 2.*2 rows of weight 0"):
        model.kneighbors([[0]], 3)


def test_infinite_callable_weights_take_all():
    def inverse(distances):
        with np.errstate(divide="ignore"):
            return 1 / distances

    assert (
        nk.KNeighborsRegressor(3, weights=inverse).fit([[0], [0], [1]], [1, 3, 50]).predict([[0]])
        == 2
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda d: -d, "negative"),
        (lambda d: d * np.nan, "NaN"),
        (lambda d: d[:, 0], "shape"),
        (lambda d: 0 * d, "zero weights"),
    ],
)
def test_bad_callable_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        nk.KNeighborsRegressor(2, weights=weights).fit([[0], [1]], [0, 1]).predict([[3]])
