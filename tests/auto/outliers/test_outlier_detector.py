"""`AutoOutlierDetector` finds the odd rows of a raw table, and names their odd cells."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError

import nearkin as nk

WORDS = "the roof pipe window door was broken by storm water fire in kitchen"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def claims(n_rows):
    """A column of each kind, with gaps, a long tail, and a category of many levels."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"C{number:06}" for number in range(n_rows)],
            "amount": rng.lognormal(6, 1, n_rows).round(2),
            "age": np.where(rng.random(n_rows) < 0.2, np.nan, rng.integers(18, 80, n_rows)),
            "month": rng.integers(1, 13, n_rows),
            "fee": 0.0,
            "region": rng.choice(["north", "south", "east", None], n_rows),
            "agent": [f"agent{number}" for number in rng.integers(0, 90, n_rows)],
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n_rows), "D"),
            "note": [" ".join(one) for one in rng.choice(WORDS.split(), (n_rows, 6))],
        }
    )


@pytest.fixture(scope="module")
def table():
    table = claims(2600)  # More rows than are sampled.
    table.loc[7, "month"] = 40
    return table


@pytest.fixture(scope="module")
def detector(table):
    return nk.AutoOutlierDetector().fit(table)


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("amount", 3e6),
        ("amount", -1e299),
        ("age", 420),
        ("month", 40),
        ("fee", 0.5),
        ("region", "nroth"),
        ("day", pd.Timestamp("1920-05-01")),
        ("note", "buy cheap watches online today"),
    ],
)
def test_one_wild_cell_leads_and_is_named(column, cell):
    table = claims(2600)
    table.loc[1234, column] = cell
    detector = nk.AutoOutlierDetector().fit(table)
    (why,) = detector.explain(table[1234:1235])
    assert np.isfinite(detector.scores_).all()
    assert np.count_nonzero(detector.scores_ > detector.scores_[1234]) <= (column == "region")
    assert (why.prediction, why.cells[0].column, why.cells[0].value) == (-1, column, cell)
    usual = table[column][why.cells[0].usual_row]
    assert why.cells[0].usual == ("" if pd.isna(usual) else usual)


def test_an_odd_embedding_stands_out_beside_other_columns_and_a_common_gap_does_not(rng):
    vectors = rng.normal(1, 1, (400, 100))
    vectors[5] *= -1
    table = pd.DataFrame(rng.normal(size=(400, 5))).assign(text=[*vectors[:300], *[None] * 100])
    detector = nk.AutoOutlierDetector()
    assert np.flatnonzero(detector.fit_predict(table) == -1)[0] == detector.scores_.argmax() == 5
    assert np.count_nonzero(detector.predict(table[300:]) == -1) <= 1
    assert detector.explain(table[5:6])[0].cells[0].column == "text"


def test_a_huge_cell_hides_no_other_in_its_column(rng):
    rows = rng.normal(size=(500, 4))
    rows[[3, 9], 0] = 1e12, 15
    assert np.flatnonzero(nk.AutoOutlierDetector().fit_predict(rows) < 0)[:2].tolist() == [3, 9]


def test_outliers_that_form_a_cluster_are_found(rng):
    rows = rng.normal(size=(1000, 4))
    rows[:60] = rng.normal(6, 0.01, (60, 4))
    labels = nk.AutoOutlierDetector().fit_predict(rows)
    assert (labels[:60] == -1).all()
    assert np.count_nonzero(labels[60:] == -1) <= 3


@pytest.mark.parametrize("n_columns", [2, 5, 30])
def test_few_rows_of_a_clean_table_are_outliers(rng, n_columns):
    labels = nk.AutoOutlierDetector().fit_predict(rng.normal(size=(1500, n_columns)))
    assert np.mean(labels == -1) < 0.015


def test_among_identical_rows_only_the_other_one_is_an_outlier():
    labels = nk.AutoOutlierDetector().fit_predict([[1, "a"]] * 200 + [[2, "a"]])
    assert labels.tolist() == [1] * 200 + [-1]


@pytest.mark.parametrize("values", [range(9), list("abcdefghijkl")])
def test_no_common_value_of_a_lone_column_is_an_outlier(rng, values):
    assert (nk.AutoOutlierDetector().fit_predict(rng.choice(values, (900, 1))) == 1).all()


def test_contamination_sets_the_share(table):
    labels = nk.AutoOutlierDetector(contamination=0.2).fit_predict(table)
    assert np.count_nonzero(labels == -1) == 520


def test_sparse_rows_score_their_mean_distance_to_the_rows_that_are_kept(rng):
    rows = sparse.random_array((100, 500), density=0.05, rng=rng, format="csr")
    distances = cdist(rows.toarray(), rows.toarray())
    np.fill_diagonal(distances, np.inf)
    kept = np.argsort(np.sort(distances)[:, :4].mean(axis=1))[:90]
    detector = nk.AutoOutlierDetector(n_neighbors=4).fit(rows)
    np.testing.assert_allclose(detector.scores_, np.sort(distances[:, kept])[:, :4].mean(axis=1))
    (why,) = detector.explain(rows[:1])
    assert why.ids.tolist() == kept[np.argsort(distances[0, kept])[:4]].tolist()
    assert "nearest ordinary rows" in repr(why)


def test_row_order_and_threads_change_nothing(table, detector, rng):
    order = rng.permutation(len(table))
    shuffled = nk.AutoOutlierDetector(n_jobs=1).fit(table.iloc[order])
    np.testing.assert_array_equal(shuffled.scores_, detector.scores_[order])
    assert shuffled.offset_ == detector.offset_


def test_units_change_nothing(table):
    other = table.assign(amount=table["amount"] * 1024)
    assert nk.AutoOutlierDetector().fit(other[:900]).scores_ == pytest.approx(
        nk.AutoOutlierDetector().fit(table[:900]).scores_
    )


def test_a_fitted_row_has_the_same_score_when_it_is_asked_for(table, detector):
    np.testing.assert_array_equal(-detector.score_samples(table.iloc[:, ::-1]), detector.scores_)
    assert -detector.score_samples(table.iloc[7].to_dict()) == detector.scores_[7]
    assert detector.predict(table[:0]).shape == (0,)
    assert detector.explain(table[:0]) == []


def test_an_unseen_level_is_odd_only_where_rare_levels_are(rng):
    towns = [f"town{number}" for number in rng.integers(0, 500, 1000)]
    table = pd.DataFrame({"x": rng.normal(size=1000), "town": towns, "sex": ["f", "m"] * 500})
    new = pd.DataFrame({"x": 0, "town": ["elsewhere", "town3"], "sex": ["f", "?!"]})
    assert nk.AutoOutlierDetector().fit(table).predict(new).tolist() == [1, -1]


@pytest.mark.parametrize(
    ("column", "cell"), [("fee", 9.5), ("amount", None), ("day", None), ("note", "")]
)
def test_a_new_cell_unlike_any_fitted_one_is_odd(table, detector, column, cell):
    usual = table.iloc[detector.scores_.argmin()].to_dict()
    records = [usual, usual | {column: cell}]
    ordinary, odd = detector.explain(records)
    assert (ordinary.prediction, odd.prediction, odd.cells[0].column) == (1, -1, column)
    assert odd.score == -detector.score_samples(records)[1]
    np.testing.assert_allclose(odd.contributions.sum(axis=1), odd.distances)


def test_a_constant_column_may_be_absent_or_spelled_otherwise(table, detector):
    for rows in table[:9].drop(columns="fee"), table[:9].assign(fee="0.00"):
        np.testing.assert_array_equal(-detector.score_samples(rows), detector.scores_[:9])


def test_a_text_that_many_rows_have_is_ordinary():
    table = claims(1000)[["amount", "note"]]
    table.loc[:59, "note"] = "see attached form"
    table.loc[60, "note"] = "buy cheap watches"
    detector = nk.AutoOutlierDetector().fit(table)
    assert detector.scores_[60] > detector.scores_[:60].max()


def test_the_usual_cell_is_no_gap_where_some_neighbours_have_a_value(rng):
    ages = np.where(rng.random(300) < 0.8, np.nan, rng.integers(18, 80, 300))
    detector = nk.AutoOutlierDetector().fit(np.c_[ages, rng.normal(size=300)])
    assert 18 <= detector.explain([[420, 0]])[0].cells[0].usual < 80


def test_an_explanation_reproduces_the_score(table, detector):
    explanations = detector.explain(table[6:8])
    for why, score in zip(explanations, detector.scores_[6:8], strict=True):
        assert why.score == score == pytest.approx(why.shares @ why.distances)
        np.testing.assert_allclose(why.contributions.sum(axis=1), why.distances)
        assert why.rows["id"].tolist() == table["id"][why.ids].tolist()
        assert (detector.scores_[why.ids] < why.threshold).all()
    ordinary, odd = explanations
    assert repr(ordinary).startswith("Not an outlier")
    assert "month: 40, against 1" in repr(odd)
    assert "month: 40, against 1" in explanations._repr_html_()
    assert odd.to_dict()["cells"][0]["share"] > 0.8
    assert len(explanations.to_frame()) == 2 * len(odd.ids)


def test_an_ignored_column_is_neither_used_nor_kept(table):
    detector = nk.AutoOutlierDetector(kinds={"month": "ignore", "note": "ignore"}).fit(table[:300])
    (why,) = detector.explain(table[7:8].drop(columns="note"))
    assert why.prediction == 1
    assert "month" not in why.query
    assert b"kitchen" not in pickle.dumps(detector)


def test_saved_and_pickled_detectors_answer_alike(table, detector, tmp_path):
    nk.save(detector, tmp_path / "detector.nk")
    for copy in nk.load(tmp_path / "detector.nk"), pickle.loads(pickle.dumps(detector)):
        np.testing.assert_array_equal(-copy.score_samples(table[:20]), copy.scores_[:20])
        assert repr(copy.explain(table[7:8])) == repr(detector.explain(table[7:8]))
    explanations = detector.explain(table[7:8])
    assert repr(pickle.loads(pickle.dumps(explanations))) == repr(explanations)


@pytest.mark.parametrize(
    ("arguments", "rows", "message"),
    [
        ({"contamination": 0.7}, [[1], [2]], "contamination"),
        ({"n_neighbors": 0}, [[1], [2]], "n_neighbors"),
        ({"n_jobs": 0}, [[1], [2]], "n_jobs"),
        ({}, [[1]], "at least 2 rows"),
        ({}, [[1], [1]], "No column is left"),
    ],
)
def test_bad_input_is_refused(arguments, rows, message):
    detector = nk.AutoOutlierDetector(**arguments)
    with pytest.raises(ValueError, match=message):
        detector.fit(rows)
    with pytest.raises(NotFittedError):
        detector.predict(rows)
