"""Models, and a user's work with each, to check `nearkin compile` against.

The work shares no code with the command's own queries. Run it in a new process, as
``python compiled_models.py FUNCTION NAME PATH``.
"""

import contextlib
import io
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from numba.core import caching, event
from scipy import sparse

import nearkin as nk
from nearkin.cli import main
from nearkin.simd.baseline import loaded_kernels
from nearkin.workflow.compiling import use_model


def numbers(n_rows, n_columns, seed, dtype=np.float64):
    rng = np.random.default_rng(seed)
    mixing = np.random.default_rng(0).normal(size=(4, n_columns))
    rows = rng.normal(size=(n_rows, 4)) @ mixing + 0.2 * rng.normal(size=(n_rows, n_columns))
    return (np.abs(20 * rows).clip(0, 120) if np.dtype(dtype).kind in "iu" else rows).astype(dtype)


def words(n_rows, seed):
    """Rows whose columns are not in order, as scikit-learn's vectorisers give them."""
    rows = sparse.random_array((n_rows, 3000), density=0.004, format="csr", rng=seed)
    return sparse.csr_array((rows.data, 2999 - rows.indices, rows.indptr), rows.shape)


def sales(n_rows, seed):
    """A table with dates, groups, text and blanks, whose later seeds have later rows."""
    rng = np.random.default_rng(seed)
    shop = rng.integers(0, 25 + 5 * seed, n_rows)
    day = np.sort(rng.integers(0, 300 + 60 * seed, n_rows))
    table = pd.DataFrame(
        {
            "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"),
            "shop": [f"shop {one}" for one in shop],
            "size": rng.integers(1, 6, n_rows).astype(float),
            "price": rng.lognormal(size=n_rows),
            "open": rng.random(n_rows) < 0.5,
            "colour": rng.choice(["red", "green", "blue"], n_rows),
        }
    )
    y = np.sin(shop) + day / 200 + table["size"] * table["price"] ** 0.5 + rng.normal(size=n_rows)
    if seed:
        for name in "size", "price", "colour":
            table.loc[rng.random(n_rows) < 0.1, name] = None
    return table, y.to_numpy()


def curved(n_rows, seed):
    """A table whose target only a network follows, by its numbers, its levels and its words."""
    values = np.random.default_rng(seed).normal(size=(n_rows, 4))
    table = pd.DataFrame(values[:, :2], columns=["a", "b"]).assign(
        side=np.where(values[:, 2] > 0, "left", "right"),
        note=[
            f"a {'good' if one > 0 else 'poor'} case, {at}" for at, one in enumerate(values[:, 3])
        ],
    )
    return table, np.cos(values[:, :2].sum(axis=1)) * np.sign(values[:, 2:]).prod(axis=1)


def labelled(rows):
    first = rows[:, [0]].toarray()[:, 0] if sparse.issparse(rows) else rows[:, 0]
    return rows, first


def _index(draw, n_rows, **arguments):
    ids, tags = np.arange(n_rows) * 7, np.arange(n_rows) % 12
    return lambda: nk.Index(draw(n_rows, 0), ids=ids, tags=tags, **arguments), draw


def _estimator(model, draw, n_rows, **arguments):
    def drawn(n_rows, seed):
        X, y = draw(n_rows, seed)
        return X, y > np.median(y) if "Classifier" in type(model).__name__ else y

    return lambda: model.fit(*drawn(n_rows, 0), **arguments), drawn


def _dense(n_columns, dtype=np.float64):
    return lambda n_rows, seed: numbers(n_rows, n_columns, seed, dtype)


def _labelled(n_columns, dtype=np.float64):
    return lambda n_rows, seed: labelled(numbers(n_rows, n_columns, seed, dtype))


# For each name, what makes the model, and what draws rows for it.
MODELS = {
    "index": _index(_dense(48), 9000),
    "auto_regressor": _estimator(nk.AutoRegressor(), sales, 250, time="date"),
    "classifier": _estimator(nk.KNeighborsClassifier(weights="distance"), _labelled(3), 150),
    "wide_index": _index(_dense(96, np.float32), 45_000),
    "index_of_bytes": _index(_dense(128, np.uint8), 34_000),
    "sparse_index": _index(words, 3000, metric="cosine"),
    "graph": _index(_dense(96, np.float32), 20_000, algorithm="graph", recall=0.9),
    "few_bit_lists": _index(_dense(96, np.float32), 25_000, recall=0.9, memory="2.5MB"),
    "graph_on_a_budget": _index(_dense(96, np.float32), 25_000, recall=0.9, memory="6MB"),
    "exact_on_a_budget": _index(_dense(3), 3000, memory="1.2MB"),
    "radius_regressor": _estimator(nk.RadiusNeighborsRegressor(0.05), _labelled(2), 150_000),
    "radius_classifier": _estimator(
        nk.RadiusNeighborsClassifier(0.2, outlier_label="most_frequent"), _labelled(2), 60
    ),
    "outlier_detector": _estimator(nk.AutoOutlierDetector(), sales, 600),
    "auto_with_networks": _estimator(nk.AutoRegressor(), curved, 700),
    "lsh": _estimator(nk.LSHRegressor(), _labelled(5), 200),
}


def search_with(index, draw):
    queries = draw(5000, 1)
    for size in [1] * 15 + [2, 7, 7, 100, 100, 190, 190, 5000]:
        for k in 1, 5, 60:
            distances, _ = index.search(queries[:size], k)
        index.within(queries[:size], distances[:, 20])
    index.search(queries[:9], 700)
    index.search(index.get(index.ids[:30]), 3)
    if queries.dtype.kind == "f":
        index.search(queries[:60].astype(np.float32), 4)
    for size in [1] * 25 + [30] * 15 + [900]:
        index.search(queries[:size], 3, tags=5)
        index.search(queries[:size], 3, index.ids[::3])
        index.within(queries[:size], distances[0, 5], index.ids[:70])
    index.search(queries[:99], 3, tags=np.arange(99) % 12)
    for _ in range(3):
        index.search(queries, 20, index.ids[:40])
    index.search(queries[:20], 3, np.random.default_rng(0).random((20, len(index))) < 0.2)


def work_with_index(index, draw):
    search_with(index, draw)
    new, start = draw(13_000, 2), 0
    for size in [1] * 700 + [50, 600, 11_000]:
        ids = -1 - np.arange(start, start + size)
        index.add(new[start : start + size], ids=ids, tags=ids % 12)
        index.search(new[:1], 5)
        start += size
    index.upsert(index.ids[5:9], new[-4:])
    index.remove(index.ids[100:3000])
    search_with(index, draw)


def answer_with(model, draw):
    X, _ = draw(1600, 1)
    model.predict(X)
    if isinstance(model, nk.RadiusNeighborsClassifier | nk.RadiusNeighborsRegressor):
        model.predict(draw(12_000, 1)[0])
    names = "predict predict_proba predict_interval predict_set far_out kneighbors"
    names += " radius_neighbors score_samples"
    for method in [getattr(model, name) for name in names.split() if hasattr(model, name)]:
        for start, size in [*((110 * row, 1) for row in range(14)), (0, 9), (1500, 70)]:
            method(X[start : start + size])
    for why in [*model.explain(X[:1]), *model.explain(X[-12:]), *model.explain(draw(5, 0)[0])]:
        str(why)
    if isinstance(model, nk.AutoClassifier | nk.AutoRegressor):
        for size in [1] * 12 + [100] * 3:
            model.predict(X[-size:], allow=model.ids_[::3])
        model.predict(X[:7], allow=np.random.default_rng(0).random((7, model.ids_[-1] + 1)) < 0.3)


def work_with_estimator(model, draw):
    answer_with(model, draw)
    if hasattr(model, "partial_fit"):
        X, y = draw(2700, 2)
        for part in [*(slice(row, row + 1) for row in range(12)), slice(12, 90), slice(90, None)]:
            model.partial_fit(X[part], y[part])
            model.predict(X[:1])
        model.forget(model.ids_[10:60])
        answer_with(model, draw)


def run_commands(path, X):
    data = path.with_name("new.csv")
    pd.DataFrame(X).to_csv(data, index=False, header=isinstance(X, pd.DataFrame))
    for words in ["predict", "--out", path.with_name("out.csv")], ["explain", "--row", "3"]:
        with contextlib.redirect_stdout(io.StringIO()):
            assert main([words[0], str(path), str(data), *map(str, words[1:])]) == 0


def work_with(name, path):
    draw = MODELS[name][1]
    for mmap in False, True:
        model = nk.load(path, mmap)
        if isinstance(model, nk.Index):
            work_with_index(model, draw)
        else:
            (answer_with if mmap else work_with_estimator)(model, draw)
        nk.save(model, path.with_name("edited.nk"))
    is_predictor = not isinstance(model, nk.Index | nk.AutoOutlierDetector)
    if is_predictor and not sparse.issparse(X := draw(700, 3)[0]):
        run_commands(path, X)


def save(name, folder):
    nk.save(MODELS[name][0](), path := Path(folder, "model.nk"))
    return path


def list_missed_kernels(name, path):
    """Try a model as the command does, and print each kernel that only the user's work loads."""
    use_model(path)
    loaded = loaded_kernels()
    assert loaded
    work_with(name, path)
    for kernel in set(loaded_kernels()) - set(loaded):
        print(*kernel)


def list_compiled_functions(name, path):
    """Do the user's work with no folder to write to, and print all that Numba compiles."""
    # Permissions alone would not stop root.
    with (
        mock.patch.object(caching._CacheLocator, "ensure_cache_path", side_effect=PermissionError),
        event.install_recorder("numba:compile") as compiled,
    ):
        work_with(name, path)
    assert loaded_kernels()
    print(*{one.data["dispatcher"].__name__ for _, one in compiled.buffer})


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
