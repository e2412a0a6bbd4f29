"""The embedding that mixes the columns: its parts against plain versions, and the whole in use."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import nearkin as nk
from nearkin.auto.metric import train_networks
from nearkin.auto.metric.bags import Bags, Entries, find_crosses
from nearkin.auto.metric.basis import best_splits, change_points
from nearkin.auto.metric.key_vectors import KeyVectors
from nearkin.auto.metric.network import Networks
from nearkin.tables.schema import Schema, as_rows


def plain_coordinates(tables, first_layer, second_layer, vectors):
    slots = np.arange(tables.shape[1])
    channels = [
        np.interp(own, slots, values)
        for own, table in zip(POSITIONS.T, tables, strict=True)
        for values in table.T
    ]
    channels += [WEIGHTS[:, keys] @ vectors[keys] for keys in (slice(2), slice(2, 7))]
    products = np.column_stack([*channels, np.ones(len(POSITIONS))]) @ first_layer
    return np.maximum(products[:, :-32], 0) @ second_layer + products[:, -32:]


RNG = np.random.default_rng(0)
SHAPES = [(2, 4, 5, 3), (2, 21, 96), (2, 64, 32), (64, 32), (2, 7, 4)]
LAYERS = [RNG.normal(size=shape) for shape in SHAPES]
POSITIONS = np.vstack([RNG.uniform(0, 4, (30, 4)), [0, 4, -7, 1e30]])
BAGS = Bags(np.empty((0, 3)), [0, 2, 7], np.zeros((7, 3)))
WEIGHTS = (RNG.normal(size=(31, 7)) * (RNG.random((31, 7)) < 0.4)).astype(np.float32)


def entries_of(weights):
    matrix = sparse.csr_array(weights)
    return Entries(matrix.indptr.astype(np.intp), matrix.indices.astype(np.int32), matrix.data)


@pytest.mark.simd
def test_the_kernel_equals_plain_networks_in_any_batch():
    *layers, projection, vectors = LAYERS
    joined = np.hstack([plain_coordinates(*own) for own in zip(*layers, vectors, strict=True)])
    networks = Networks(*LAYERS, BAGS)
    points = networks.embed(networks.channels(POSITIONS, entries_of(WEIGHTS)))
    assert_allclose(points, joined @ projection, atol=1e-2)
    alone = networks.channels(POSITIONS[7:8], entries_of(WEIGHTS[7:8]))
    assert_array_equal(networks.embed(alone), points[7:8])


def test_a_shift_equals_embedding_the_rows_again():
    networks = Networks(*LAYERS, BAGS)
    channels = networks.channels(POSITIONS, entries_of(WEIGHTS))
    changed, own = channels.copy(), np.array([2, 13])
    changed[:, :, own] = 1.5
    shifts = networks.shifts(channels @ networks.first_layers, own, 1.5 - channels[:, :, own])
    assert_allclose(shifts, networks.embed(changed) - networks.embed(channels), atol=1e-2)


@pytest.mark.parametrize("damaged", range(5))
def test_layers_that_do_not_fit_are_refused(damaged):
    with pytest.raises(ValueError, match="do not fit"):
        Networks(*(one[:, 1:] if at == damaged else one for at, one in enumerate(LAYERS)), BAGS)


@pytest.mark.boundscheck
def test_the_gradient_equals_finite_differences():
    rng = np.random.default_rng(1)
    of_inputs, of_parameters = [(4, 5, 3), (4, 5, 1), (4, 1, 5)], [(4, 5, 3), (4, 1, 1), (21, 96)]
    initial, scales, frequencies, *values = (
        rng.normal(0, 0.4, shape).astype(np.float32)
        for shape in [*of_inputs, *of_parameters, (64, 32), (7, 4)]
    )
    rows = np.arange(len(POSITIONS))
    layout = entries_of(WEIGHTS), BAGS, 4, initial, scales, frequencies
    inputs = train_networks.Inputs(POSITIONS, *layout, rows, rows, rows, True)
    parameters = train_networks.Parameters(*values)
    upstream = rng.normal(size=(32, len(rows))).astype(np.float32)
    tables = parameters.tables(inputs)
    found = train_networks.forward(inputs, parameters, tables, rows)
    *gradient, of_bags = train_networks.backward(inputs, parameters, tables, rows, found, upstream)
    gradient.append(
        np.vstack([WEIGHTS[:, :2].T @ of_bags[:, :4], WEIGHTS[:, 2:].T @ of_bags[:, 4:]])
    )

    def loss(jumps, gates, *layers):
        sums = np.tri(5) @ (jumps * scales)
        own_tables = (initial + sums - frequencies @ sums) * np.exp(gates)
        return (plain_coordinates(own_tables, *layers) * upstream.T).sum()

    for at, own in enumerate(gradient):
        step = rng.normal(0, 1e-7, own.shape)
        up, down = ([*values[:at], values[at] + one, *values[at + 1 :]] for one in (step, -step))
        assert (own * step).sum() == pytest.approx((loss(*up) - loss(*down)) / 2, rel=1e-3)


@pytest.mark.simd
def test_key_vectors_reach_the_posterior_of_a_linear_model():
    """Each row is its key's vector plus unit noise, so the posterior is known."""
    rng = np.random.default_rng(0)
    sizes, rows = np.array([2, 5, 20, 73]), np.arange(100)
    has_key = np.repeat(np.eye(4, dtype=np.float32), sizes, axis=0)
    seen = (has_key @ rng.normal(size=(4, 8)) + rng.normal(size=(100, 8))).astype(np.float32)
    vectors = KeyVectors(entries_of(has_key), np.zeros(4, np.intp), (1, 8), rows, rng)
    for _ in range(100):
        for batch in rows[:, None][rng.permutation(100)].reshape(2, 50):
            vectors.step(batch, has_key[batch] @ vectors.means - seen[batch], 0.1)
    assert_allclose(vectors.means, has_key.T @ seen / (1 + sizes[:, None]), atol=0.05)
    draws = np.array([vectors.noise(np.cumsum(sizes) - 1) for _ in range(200)])
    assert_allclose(draws.var(axis=0).mean(axis=1), 1 / (1 + sizes), rtol=0.25)


def test_crosses_find_a_pair_that_matters_and_nothing_in_noise():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(12, size=(3000, 4)), columns=[*"abcd"])
    features = Schema.of(as_rows(table)).encode(as_rows(table))
    noise = rng.normal(size=(3000, 1))
    targets = noise + rng.normal(size=(12, 12, 1))[table["b"], table["d"]]
    assert find_crosses(features, targets, targets) == [(1, 3)]
    assert find_crosses(features, noise, noise) == []


def test_splits_find_the_very_thresholds_of_a_rule_and_nothing_in_noise():
    rng = np.random.default_rng(0)
    numbers, noise = rng.permutation(5000).astype(float), rng.normal(size=(5000, 1))
    is_inside = (numbers > 1234) & (numbers < 4321)
    assert best_splits(numbers, is_inside[:, None] * 1.0).tolist() == [1234, 1235, 4320, 4321]
    assert not len(best_splits(numbers, noise))


def test_knots_find_a_threshold_and_an_odd_value_and_nothing_in_noise():
    rng = np.random.default_rng(0)
    numbers, noise = rng.integers(0, 100, 5000).astype(float), rng.normal(size=(5000, 1))
    effect = 2 * (numbers >= 80) + 3 * (numbers == 31)
    assert change_points(numbers, noise + effect[:, None]).tolist() == [30, 31, 32, 79, 80]
    assert not len(change_points(numbers, noise))


def ridges(n_rows, seed):
    """The target follows one direction that no column points in."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 6)), columns=[*"abcde", "noise"])
    X["town"] = rng.choice(["Ayr", "Bath", "Zanzibar"], n_rows, p=[0.5, 0.45, 0.05])
    y = np.cos(X[list("abcde")].sum(axis=1)) + (X["town"] == "Zanzibar")
    return X, y.to_numpy() + rng.normal(0, 0.3, n_rows)


X, Y = ridges(900, 0)
NEW_X, NEW_Y = ridges(1500, 1)


@pytest.fixture(scope="module")
def model():
    model = nk.AutoRegressor(n_jobs=2).fit(X, Y)
    assert model.models_[0]["scaling"] == "network"
    return model


def test_mixing_the_columns_beats_weighing_them(model):
    weighed = nk.AutoRegressor(metric="manhattan").fit(X, Y)
    assert model.score(NEW_X, NEW_Y) > max(0.75, weighed.score(NEW_X, NEW_Y) + 0.1)
    assert model.column_weights_["noise"] < 0.02


def test_neither_order_nor_threads_change_the_networks(model):
    again = nk.AutoRegressor(n_jobs=1).fit(X.iloc[::-1, ::-1], Y[::-1])
    assert_array_equal(again.predict_interval(NEW_X[:50]), model.predict_interval(NEW_X[:50]))
    assert_array_equal(again.predict(None)[::-1], model.predict(None))


def test_intervals_cover(model):
    low, high = model.predict_interval(NEW_X).T
    assert 0.88 < np.mean((low <= NEW_Y) & (high >= NEW_Y)) < 0.96


def test_own_rows_are_no_easier_than_new_ones(model):
    assert -0.1 < model.score(None, Y) - model.score(NEW_X, NEW_Y) < 0.01


def test_explanations_share_the_distance_among_the_columns_that_differ(model):
    query = X[3:4].assign(b=X["b"][3] + 0.02)
    (why,) = model.explain(query)
    assert why.shares @ Y[why.ids] == pytest.approx(model.predict(query)[0])
    assert list(why.columns) == list(X)
    assert_allclose(why.contributions.sum(axis=1), why.distances)
    assert why.contributions[list(why.ids).index(3)].nonzero()[0].tolist() == [1]


def test_a_forgotten_level_is_like_one_never_seen(model):
    is_rare = (X["town"] == "Zanzibar").to_numpy()
    forgetful = copy.copy(model).forget(np.flatnonzero(is_rare))
    networks = (one._output().members[0].embedding.networks for one in (model, forgetful))
    assert [one.vectors.shape[1] for one in networks] == [3, 2]
    unseen = X[is_rare].assign(town="Cork")
    assert_array_equal(forgetful.transform(X[is_rare]), model.transform(unseen))
    assert_array_equal(forgetful.transform(X[~is_rare]), model.transform(X[~is_rare]))


def test_a_late_level_is_learned_and_saved(model, tmp_path):
    late = NEW_X[:200].assign(town="Cork")
    extended = copy.copy(model).partial_fit(late[:150], NEW_Y[:150] + 50)
    predictions = extended.predict(late[150:])
    assert np.abs(predictions - NEW_Y[150:200] - 50).mean() < 1
    assert np.abs(extended.predict(None)[900:] - NEW_Y[:150] - 50).mean() < 1
    nk.save(extended, tmp_path / "model.nk")
    for loaded in nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(extended)):
        assert_array_equal(loaded.predict(late[150:]), predictions)


def test_a_wild_number_is_clipped_and_far_out(model):
    wild, wilder = (NEW_X[:5].assign(a=value) for value in (1e6, 1e200))
    assert_array_equal(model.predict(wild), model.predict(wilder))
    assert model.far_out(wild).all()


def test_times_that_come_later_stay_apart():
    days = np.arange(900) // 10
    start = np.datetime64("2020-01-01")
    timed = nk.AutoRegressor().fit(X.assign(day=start + days), Y + days / 90)
    assert (timed.time_column_, timed.models_[0]["scaling"]) == ("day", "network")
    for day, level in (300, 10), (600, 20):
        timed.partial_fit(NEW_X[:400].assign(day=start + day), NEW_Y[:400] + level)
    for day, level in (300, 10), (600, 20):
        predictions = timed.predict(NEW_X[400:500].assign(day=start + day))
        assert np.abs(predictions - NEW_Y[400:500] - level).mean() < 1


def sales(n_rows, seed):
    """A shop's effect, a weekday's in each region, and a word that turns a number's effect."""
    rng = np.random.default_rng(seed)
    shop, region, weekday, mood = rng.integers([100, 6, 7, 2], size=(n_rows, 4)).T
    of_shops, of_pairs = np.split(np.random.default_rng(7).normal(size=142), [100])
    words = rng.choice([f"word{number}" for number in range(40)], (n_rows, 4))
    X = pd.DataFrame({"x": rng.normal(size=n_rows), "region": region, "weekday": weekday})
    X["shop"] = [f"shop{one}" for one in shop]
    X["note"] = list(map(" ".join, np.c_[words, np.where(mood, "splendid", "dreadful")]))
    y = of_shops[shop] + of_pairs[7 * region + weekday] + X["x"].to_numpy() * (2 * mood - 1)
    return X, y + rng.normal(0, 0.2, n_rows)


SALES, AMOUNTS = sales(1500, 0)
NEW_SALES, NEW_AMOUNTS = sales(500, 1)


@pytest.fixture(scope="module")
def keyed():
    model = nk.AutoRegressor(n_jobs=2).fit(SALES, AMOUNTS, groups=np.arange(len(SALES)))
    assert model.models_[0]["scaling"] == "network"
    return model


def n_keys(model):
    return model._output().members[0].embedding.networks.vectors.shape[1]


def test_the_networks_read_every_level_word_and_cross(keyed):
    assert keyed.score(NEW_SALES, NEW_AMOUNTS) > 0.85  # Without any one of them, at most 0.7.


def test_a_model_with_keys_answers_alike_in_every_way(keyed, tmp_path):
    queries = NEW_SALES[:4].assign(
        shop=["shop1", None, "unseen", "shop2"], note=["word1 splendid", "dreadful", "new", None]
    )
    predictions = keyed.predict(queries)
    assert_allclose([keyed.predict(one)[0] for one in queries.to_dict("records")], predictions)
    assert_allclose([why.shares @ AMOUNTS[why.ids] for why in keyed.explain(queries)], predictions)
    nk.save(keyed, tmp_path / "model.nk")
    assert_array_equal(nk.load(tmp_path / "model.nk").predict(queries), predictions)


def test_the_vector_of_a_cross_goes_with_its_last_row(keyed):
    first, *others = np.flatnonzero((SALES["region"] == 2) & (SALES["weekday"] == 3))
    model = copy.copy(keyed).forget(others)
    cross = SALES[first : first + 1].assign(note="splendid", shop="new")
    model.partial_fit(cross, [0.0]).forget([first])
    held = model.transform(cross)
    assert_array_equal(held, keyed.transform(cross))
    n_left = n_keys(model)
    model.forget([len(SALES)])
    assert n_keys(model) == n_left - 1
    assert (model.transform(cross) != held).any()
    kept = SALES.drop([first, *others])
    assert_array_equal(model.transform(kept), keyed.transform(kept))


def test_a_forgotten_word_leaves_no_vector_and_no_fragment(keyed):
    is_gone = SALES["note"].str.contains("dreadful")
    model = copy.copy(keyed).forget(np.flatnonzero(is_gone))
    assert b"dread" in pickle.dumps(keyed)
    assert b"dread" not in pickle.dumps(model)
    output = model._output()
    bags = output.members[0].embedding.networks.bags
    entries = bags.entries(output.schema.encode(as_rows(SALES[~is_gone])))
    assert len(np.unique(entries.keys[entries.weights > 0])) == n_keys(model) < n_keys(keyed)


def test_a_model_with_keys_can_forget_all_its_rows_and_learn_again(keyed):
    model = copy.copy(keyed).forget(keyed.ids_)
    assert n_keys(model) == 0
    model.partial_fit(SALES[:1], [3.0])
    assert model.predict(NEW_SALES[:2]) == pytest.approx([3.0, 3.0])
