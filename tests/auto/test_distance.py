"""The learned distance in the user's hands: neighbours, coordinates, filters and own rows."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_tables import customers, reviews, tiers
from scipy import sparse
from scipy.spatial.distance import cdist

import nearkin as nk

X, SPEND = customers(300)
QUERIES, _ = customers(12, seed=1)
RNG = np.random.default_rng(0)
# From one allowed row to most of them.
MASKS = RNG.random((12, 300)) < np.linspace(0, 0.9, 12)[:, None] ** 3
MASKS[:, 7] = True


@pytest.fixture(scope="module")
def regressor():
    return nk.AutoRegressor().fit(X, SPEND)


def all_distances(model, queries):
    metric = {"manhattan": "cityblock"}.get(model.effective_metric_, model.effective_metric_)
    return cdist(model.transform(queries), model.transform(X), metric)


def with_only(model, mask):
    """The oracle for `allow`: a copy whose neighbour models have lost the other rows."""
    output = model._output()
    members = [member.removed(np.flatnonzero(~mask)) for member in output.members]
    narrowed = output.with_members(members)
    return model._with_outputs([narrowed])


def test_neighbours_are_the_nearest_in_the_coordinates(regressor):
    expected = all_distances(regressor, QUERIES)
    distances, ids = regressor.kneighbors(QUERIES, 4)
    assert_array_equal(ids, expected.argsort()[:, :4])
    assert_allclose(distances, np.sort(expected)[:, :4])


def test_a_learned_row_is_not_its_own_neighbour(regressor):
    expected = all_distances(regressor, X) + np.diag(np.full(300, np.inf))
    assert_array_equal(regressor.kneighbors(None, 3, False), expected.argsort()[:, :3])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_each_query_finds_its_allowed_rows(regressor, convert):
    expected = np.where(MASKS, all_distances(regressor, QUERIES), np.inf).argsort()
    _, ids = regressor.kneighbors(QUERIES, 5, allow=convert(MASKS), ragged=True)
    for own, order, mask in zip(ids, expected, MASKS, strict=True):
        assert_array_equal(own, order[: min(5, mask.sum())])
    with pytest.raises(ValueError, match="1 rows that query 0 may find"):
        regressor.kneighbors(QUERIES, 5, allow=convert(MASKS))


def test_no_queries_get_empty_results(regressor):
    assert regressor.transform(X[:0]).shape == (0, len(regressor.get_feature_names_out()))
    assert regressor.kneighbors(X[:0], 3)[1].shape == (0, 3)


def test_a_filter_predicts_as_if_only_its_rows_were_held(regressor):
    intervals = regressor.predict_interval(QUERIES, allow=MASKS)
    for query, mask in enumerate(MASKS):
        row = QUERIES[query : query + 1]
        expected = with_only(regressor, mask).predict_interval(row)[0]
        assert_allclose(intervals[query], expected)
        assert_allclose(regressor.predict_interval(row, allow=mask)[0], expected)
    assert regressor.predict(QUERIES, allow=[7]) == pytest.approx(SPEND[7])


def test_filters_keep_ties_and_identical_rows_whole():
    rows = RNG.integers(0, 2, (900, 2))
    y, masks = rows.sum(axis=1) + RNG.normal(size=900), RNG.random((6, 900)) < 0.5
    model = nk.AutoRegressor(n_neighbors=3, aggregate="mean").fit(rows, y)
    is_equal = (rows[:6, None] == rows).all(axis=2)
    expected = [y[mask].mean() for mask in masks & is_equal]
    assert_allclose(model.predict(rows[:6], allow=masks), expected)
    assert_allclose(
        [why.shares @ why.targets for why in model.explain(rows[:6], allow=masks)], expected
    )
    others = (masks[0] & is_equal) & (np.arange(6)[:, None] != np.arange(900))
    assert_allclose(model.predict(None, allow=masks[0])[:6], [y[mask].mean() for mask in others])


def test_explanations_use_allowed_rows_only(regressor):
    explanations = regressor.explain(QUERIES, allow=MASKS)
    predictions = regressor.predict(QUERIES, allow=MASKS)
    for why, mask, prediction in zip(explanations, MASKS, predictions, strict=True):
        assert mask[why.ids].all()
        assert why.shares @ SPEND[why.ids] == pytest.approx(prediction)


def test_a_classifier_votes_among_allowed_rows():
    labels = tiers(SPEND).to_numpy()
    model = nk.AutoClassifier(costs="balanced").fit(X, labels)
    wanted = np.resize(model.classes_, 12)
    allow = wanted[:, None] == labels
    assert_array_equal(model.predict(QUERIES, allow=allow), wanted)
    assert [one[0] for one in model.predict_set(QUERIES, allow=allow)] == list(wanted)
    assert_allclose(model.predict_proba(QUERIES, allow=range(300)), model.predict_proba(QUERIES))


def test_a_filter_on_text():
    frame, is_good = reviews(150)
    model = nk.AutoClassifier(metric="cosine").fit(frame, is_good)
    allow = np.tile(~np.asarray(is_good), (4, 1))
    assert not model.predict(frame[:4].assign(review="superb"), allow=allow).any()


@pytest.mark.parametrize(
    ("allow", "message"),
    [
        (MASKS & (np.arange(12) != 9)[:, None], "query 9 no row"),
        (np.zeros(300, bool), "query 0 no row"),
        (MASKS[:5], "each of the 12 queries"),
        ([300], "No row has the id 300"),
    ],
)
def test_a_bad_filter_is_refused(regressor, allow, message):
    with pytest.raises(ValueError, match=message):
        regressor.predict(QUERIES, allow=allow)


def test_own_rows_are_predicted_as_well_as_new_ones(regressor):
    assert regressor.score(None, SPEND) == pytest.approx(
        regressor.score(*customers(900, 1)), abs=0.03
    )
    for row, why in enumerate(copy.copy(regressor).forget(range(12, 300)).explain(None)):
        assert row not in why.ids


def test_own_rows_do_not_give_noise_away():
    shops = pd.DataFrame({"shop": [f"s{code}" for code in RNG.integers(150, size=400)]})
    noise = RNG.normal(size=400)
    assert nk.AutoRegressor().fit(shops, noise).score(None, noise) < 0.03


def test_own_rows_under_a_filter_leave_themselves_out(regressor):
    previous = np.roll(np.eye(300, dtype=bool), -1, axis=1) | np.eye(300, dtype=bool)
    assert_allclose(regressor.predict(None, allow=previous), np.roll(SPEND, 1))


def test_an_explanation_leads_with_a_few_rows_by_id_and_date():
    rows = X.assign(id=[f"C{number}" for number in range(300)])
    (why,) = (
        nk.AutoRegressor(n_neighbors=40, aggregate="mean").fit(rows, SPEND).explain(QUERIES[:1])
    )
    header, _, *lines = why.table()
    assert header[4] == "joined"
    assert [line[0] for line in lines] == list(rows["id"][why.ids[:5]])
    carried = f"carry {why.shares[:5].sum():.0%} of the answer, and 35 more"
    assert carried in repr(why).splitlines()[-1]
    assert carried in why._repr_html_()


def test_several_targets_are_each_learned_as_if_alone(regressor, tmp_path):
    both = np.column_stack([np.abs(X["noise"]) * 1e4, SPEND])
    model = nk.AutoRegressor().fit(X, both)
    assert_array_equal(model.predict_interval(QUERIES)[:, 1], regressor.predict_interval(QUERIES))
    assert_array_equal(model.predict(None)[:, 1], regressor.predict(None))
    assert_array_equal(model.transform(QUERIES, output=1), regressor.transform(QUERIES))
    assert model.estimators_[1].models_ == regressor.models_

    model.partial_fit(QUERIES, np.ones((12, 2))).forget(range(5))
    predictions = model.predict(QUERIES)
    for output in 0, 1:
        (why,) = model.explain(QUERIES[:1], output)
        assert why.shares @ why.targets == pytest.approx(predictions[0, output])
        assert_array_equal(model.estimators_[output].ids_, range(5, 312))
    nk.save(model, tmp_path / "model.nk")
    for loaded in nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(loaded.predict(QUERIES), predictions)
    with pytest.raises(ValueError, match="1 targets, but the model was fitted with 2"):
        model.partial_fit(QUERIES, np.ones(12))
    with pytest.raises(ValueError, match="output must be from 0 to 1"):
        model.explain(QUERIES, 2)
