"""A cluster of real worker processes gives the answers of one machine."""

import gc
import os
import pickle
import signal
import sys
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import oracle
import pandas as pd
import pytest
from sample_tables import customers
from samples import rows_and_queries
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import estimator_checks

import nearkin as nk
from nearkin.algorithms.config import SearchParams
from nearkin.cli import main
from nearkin.distributed.runners import Cluster
from nearkin.distributed.shard import Replica, Shard, ShardParams

CHUNKS = (3, 0, 2200, 1, 396)  # Smaller than k, empty, and large enough to group identical rows.
RNG = np.random.default_rng(0)
ROWS = np.where(
    RNG.random((2600, 1)) < 0.8, RNG.integers(0, 4, (2600, 3)), RNG.normal(1.5, 2, (2600, 3))
)
QUERIES = np.vstack([ROWS[:300], RNG.integers(0, 8, (150, 3)) / 2, RNG.normal(1.5, 3, (150, 3))])
LABELS = RNG.choice(["a", "b", "c"], 2600, p=[0.6, 0.3, 0.1])
SAMPLE_WEIGHT = RNG.choice([0, 0.5, 1, 2], 2600)


def cut(values):
    return da.from_array(values, (CHUNKS, *values.shape[1:]))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_search_equals_the_oracle_and_is_lazy(client, metric):
    index = nk.distributed.Index(cut(ROWS), metric)
    matrix = oracle.distances(QUERIES, ROWS, metric)
    for k, queries in (10, QUERIES), (300, da.from_array(QUERIES, (70, 1))):
        found = index.search(queries, k)
        assert all(isinstance(part, da.Array) for part in found)
        oracle.assert_nearest(dask.compute(*found), matrix, k)
    assert index.search(QUERIES[:0], 2)[1].compute().shape == (0, 2)


@pytest.mark.parametrize("algorithm", ["brute", "va_file", "kd_tree", "ball_tree"])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_a_shared_distance_drops_only_what_is_further(algorithm, metric):
    rows, queries = rows_and_queries(np.random.default_rng(0), "grid", 500, 40, 6)
    params = ShardParams(metric, None, SearchParams(algorithm=algorithm))
    known = Shard(rows[50:], 50, params).nearest(queries, 8)
    bounded, full = (Shard(rows[:50], 0, params).nearest(queries, 8, one) for one in (known, None))
    is_needed = full.distances <= known.distances[:, -1:]
    np.testing.assert_array_equal(bounded.ids[is_needed], full.ids[is_needed])
    assert np.isinf(bounded.distances[~is_needed]).all()
    assert 0 < is_needed.mean() < 0.5


@pytest.mark.parametrize(
    ("arguments", "sample_weight"),
    [
        ({}, None),
        ({"weights": "tricube", "tie_break": "nearest", "class_weight": "balanced"}, SAMPLE_WEIGHT),
        ({"weights": "distance", "n_neighbors": 60, "class_weight": {"a": 0, "c": 3}}, None),
    ],
)
def test_votes_equal_one_machines(client, arguments, sample_weight):
    ours = nk.distributed.KNeighborsClassifier(**arguments).fit(
        cut(ROWS), cut(LABELS), sample_weight
    )
    plain = nk.KNeighborsClassifier(**arguments).fit(ROWS, LABELS, sample_weight)
    np.testing.assert_array_equal(
        ours.predict_proba(QUERIES).compute(), plain.predict_proba(QUERIES)
    )
    np.testing.assert_array_equal(ours.predict(QUERIES).compute(), plain.predict(QUERIES))


@pytest.mark.parametrize("aggregate", ["mean", "median"])
def test_data_frames_and_choosing_k(client, aggregate):
    targets = ROWS[:, 0] + np.random.default_rng(0).normal(size=2600)
    frame = dd.from_pandas(pd.DataFrame(ROWS, columns=list("uvw")).assign(y=targets), 5)
    train = frame.loc[:2299]
    test = frame.loc[2300:]
    ours = nk.distributed.KNeighborsRegressor(aggregate=aggregate).fit(
        train[list("uvw")], train["y"]
    )
    scores = ours.choose(test, test["y"], [1, 7, 40], ["uniform", "gaussian"])
    for (k, weights), score in scores.items():
        plain = nk.KNeighborsRegressor(k, weights=weights, aggregate=aggregate).fit(
            ROWS[:2300], targets[:2300]
        )
        assert score == pytest.approx(plain.score(ROWS[2300:], targets[2300:]))
    assert scores[ours.n_neighbors, ours.weights] == max(scores.values())
    plain.set_params(n_neighbors=ours.n_neighbors, weights=ours.weights)
    np.testing.assert_array_equal(
        ours.predict(test[list("wuv")]).compute(), plain.predict(ROWS[2300:])
    )


def test_a_small_model_is_copied_to_the_queries(client):
    model = nk.distributed.KNeighborsClassifier().fit(
        da.from_array(ROWS[:90], (20, 3)), LABELS[:90]
    )
    predictions = model.predict(cut(ROWS))
    searches = [key for key in predictions.dask if str(key).startswith("nearest")]
    assert len(searches) == predictions.npartitions  # And not one for each of the five shards.
    np.testing.assert_array_equal(
        predictions.compute(), nk.KNeighborsClassifier().fit(ROWS[:90], LABELS[:90]).predict(ROWS)
    )


@pytest.mark.parametrize("as_frame", [False, True])
def test_a_lazy_result_keeps_its_persisted_queries_and_its_model(client, as_frame):
    def persisted(shift):
        if as_frame:
            return dd.from_pandas(pd.DataFrame(QUERIES + shift), 3).persist()
        return da.from_array(QUERIES + shift, (200, 3)).persist()

    ids = nk.distributed.Index(cut(ROWS)).search(persisted(1), 3)[1]
    labels = nk.distributed.KNeighborsClassifier().fit(cut(ROWS), cut(LABELS)).predict(persisted(2))
    gc.collect()
    client.submit(time.sleep, 0.1, pure=False).result()  # Any release has reached the scheduler.
    np.testing.assert_array_equal(ids.compute(), nk.Index(ROWS).search(QUERIES + 1, 3)[1])
    np.testing.assert_array_equal(
        labels.compute(), nk.KNeighborsClassifier().fit(ROWS, LABELS).predict(QUERIES + 2)
    )


def test_shards_that_fill_the_threads_get_the_queries_whole(client, monkeypatch):
    monkeypatch.setattr(Cluster, "n_threads", lambda self: 4)
    many, one = (nk.distributed.Index(da.from_array(ROWS, (size, 3))) for size in (325, 2600))
    found = many.search(QUERIES, 3)
    assert found[1].chunks[0] == (600,)
    assert one.search(QUERIES, 3)[1].chunks[0] == (256, 256, 88)
    oracle.assert_nearest(dask.compute(*found), oracle.distances(QUERIES, ROWS, "euclidean"), 3)


def test_recall(client):
    rows = np.random.default_rng(0).normal(size=(4300, 12))
    model = nk.distributed.KNeighborsRegressor(algorithm="graph", recall=0.9).fit(
        da.from_array(rows[300:], (2000, 12)), rows[300:, 0]
    )
    index = nk.distributed.Index(
        da.from_array(rows[300:], (2000, 12)), algorithm="graph", recall=0.9
    )
    distances = index.search(rows[:300], 10)[0].compute()
    assert 0.89 < np.mean(distances <= nk.Index(rows[300:]).search(rows[:300], 10)[0][:, -1:]) < 1
    assert not model._index.is_exact
    assert model.score(rows[:300], rows[:300, 0]) > 0.7


def test_memory_holds_for_each_shard(client, tmp_path):
    def algorithms(index):
        return {client.submit(lambda one: one.index.algorithm, s).result() for s in index.shards}

    rows = np.random.default_rng(0).random((9000, 3))
    X = da.from_array(rows, ((4000, 5000), 3))
    with pytest.raises(ValueError, match=r"too little for 5,000 rows .* memory='130kB'"):
        nk.distributed.Index(X, memory="10kB")
    nk.save(nk.distributed.Index(X, memory="130kB"), tmp_path)
    index = nk.load(tmp_path)
    model = nk.distributed.KNeighborsRegressor(memory="130kB").fit(X, X[:, 0])
    assert algorithms(index._sharded) == algorithms(model._index) == {"brute"}
    assert algorithms(nk.distributed.Index(X)._sharded) == {"kd_tree"}
    assert model._index.plan(np.tile(rows, (5, 1)), 1).shards == model._index.shards
    found = dask.compute(*index.search(rows[:20] + 0.01, 5))
    oracle.assert_nearest(found, oracle.distances(rows[:20] + 0.01, rows, "euclidean"), 5)


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        (nk.distributed.KNeighborsClassifier(3), "classifier"),
        (nk.distributed.KNeighborsRegressor(3), "regressor"),
    ],
)
def test_scikit_learn_knows_the_estimators_for_what_they_are(model, kind):
    assert (is_classifier(model), is_regressor(model)) == (
        kind == "classifier",
        kind == "regressor",
    )
    for check in (
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_mixin_order,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_set_params,
    ):
        check(type(model).__name__, model)


def test_no_rows_or_labels_reach_the_client(client):
    def on_a_worker(block, client_process=os.getpid()):  # noqa: B008
        assert os.getpid() != client_process
        return block

    rows = da.random.default_rng(0).random((6000, 4), chunks=(2000, 4))
    gathered = []
    gather = client._gather

    async def counting(*arguments, **keywords):
        gathered.append(await gather(*arguments, **keywords))
        return gathered[-1]

    rows = rows.map_blocks(on_a_worker, meta=rows._meta)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_gather", counting)
        assert (
            nk.distributed.KNeighborsClassifier()
            .fit(rows, rows[:, 0] > 0.5)
            .predict([[0.9] * 4])
            .compute()
        )
    assert 0 < dask.sizeof.sizeof(gathered) < 4000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.distributed.Index(cut(ROWS), "seuclidean"), "needs metric_params"),
        (
            lambda: nk.distributed.Index(
                cut(np.where(np.arange(2600)[:, None] == 10, np.nan, ROWS))
            ),
            "starts at row 3: Found NaN in row 7",
        ),
        (lambda: nk.distributed.Index(ROWS[:3]).search(QUERIES, 4), "more than the 3 rows"),
        (
            lambda: nk.distributed.KNeighborsRegressor().fit(cut(ROWS), SAMPLE_WEIGHT[:9]),
            "9 values for 2600",
        ),
    ],
)
def test_refusals(client, make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_small_shards_share_ties_whatever_the_recall(client):
    rows = np.random.default_rng(0).integers(0, 4, (120, 3))
    X = da.from_array(rows, ((1, 0, 59, 60), 3))
    model = nk.distributed.KNeighborsRegressor(recall=0.95).fit(X, np.arange(120))
    expected = nk.KNeighborsRegressor().fit(rows, np.arange(120)).predict(rows[:30])
    np.testing.assert_array_equal(model.predict(rows[:30]).compute(), expected)


def test_bad_targets_and_class_weights_are_refused(client):
    rows = np.arange(6.0)[:, None]
    labels = np.array(list("aaabbb"))
    with pytest.raises(ValueError, match="'typo', which is not a class"):
        nk.distributed.KNeighborsClassifier(class_weight={"typo": 2}).fit(rows, labels)
    with pytest.raises(ValueError, match="not like the fitted labels"):
        nk.distributed.KNeighborsClassifier().fit(rows, labels).score(rows, rows[:, 0])
    with pytest.raises(ValueError, match="y is missing"):
        nk.distributed.KNeighborsRegressor().fit(rows, rows[:, 0]).choose(rows, [np.nan] * 6, [1])


def test_the_command_line_scores_a_folder(client, tmp_path):
    X, spend = customers(90)
    source = tmp_path / "parts" / "year=2024"
    source.mkdir(parents=True)
    nk.save(model := nk.AutoRegressor().fit(X, spend), tmp_path / "model.nk")
    for part in range(3):
        X[30 * part : 30 * part + 30].to_parquet(source / f"{part}.parquet")
    command = ["predict", str(tmp_path / "model.nk"), str(source.parent), "--out"]
    for out, extras in ("here", []), ("there", ["--scheduler", client.scheduler.address]):
        assert main([*command, str(tmp_path / out), *extras]) == 0
        np.testing.assert_array_equal(
            pd.read_parquet(tmp_path / out / "year=2024")["prediction"], model.predict(X)
        )
    assert main([*command, str(source)]) == 2


def test_an_error_on_a_worker_names_the_file_and_a_flag(client, tmp_path, capsys):
    rows = pd.DataFrame({"size": np.arange(6.0)})
    nk.save(nk.KNeighborsRegressor(1).fit(rows, rows["size"]), tmp_path / "model.nk")
    (tmp_path / "parts").mkdir()
    pd.DataFrame({"size": ["1", "big"]}).to_parquet(tmp_path / "parts" / "0.parquet")
    files = [str(tmp_path / "model.nk"), str(tmp_path / "parts"), "--out", str(tmp_path / "out")]
    assert main(["predict", *files, "--scheduler", client.scheduler.address]) == 2
    message = capsys.readouterr().err
    assert "0.parquet: Found 'big'" in message
    assert "--kind size=category" in message


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_worker_killed_in_mid_query(client, tmp_path):
    def stall(block, block_id=None):
        while block_id[0] >= 3 and not (tmp_path / "killed").exists():
            (tmp_path / f"{os.getpid()}.waiting").touch()
            time.sleep(0.02)
        return block

    model = nk.distributed.KNeighborsClassifier().fit(da.from_array(ROWS, (400, 3)), LABELS)
    queries = da.from_array(QUERIES, (100, 3))
    future = client.compute(model.predict_proba(queries.map_blocks(stall, meta=queries._meta)))
    while not (waiting := list(tmp_path.glob("*.waiting"))):
        time.sleep(0.02)
    killed_worker = next(
        address
        for address, process in client.run(os.getpid).items()
        if process == int(waiting[0].stem)
    )
    assert any(killed_worker in holders for holders in client.who_has(model._index.shards).values())
    os.kill(int(waiting[0].stem), signal.SIGKILL)
    (tmp_path / "killed").touch()
    np.testing.assert_array_equal(
        future.result(120), nk.KNeighborsClassifier().fit(ROWS, LABELS).predict_proba(QUERIES)
    )


def test_a_replica_takes_moved_shards_whose_longest_series_differ():
    series = np.array([[1, 2, 3], [4, 5, np.nan]])
    params = ShardParams("dtw", None, SearchParams())
    shards = pickle.loads(pickle.dumps([Shard(series[[row]], row, params) for row in range(2)]))
    np.testing.assert_array_equal(Replica.of(shards, params).index.rows(), series)


def test_a_replica_of_hashes_takes_hashes():
    hashes = np.array([[2**63 + 1], [5], [2**64 - 1]], np.uint64)
    params = ShardParams("hamming", {"packed": True}, SearchParams())
    replica = Replica.of([Shard(hashes[:2], 0, params), Shard(hashes[2:], 2, params)], params)
    assert replica.nearest(hashes, 1).ids.tolist() == [[0], [1], [2]]
