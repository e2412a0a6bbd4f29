"""A model of every stored class, and the questions whose answers a release must keep.

``python tests/support/released_models.py FOLDER [NAME ...]`` makes a new folder, and writes each
named model's file, its pickle and its answers there, with the nearkin that is installed.
``tests/model_files`` has a folder so written for each format version. Models that were added later
are in a further folder, such as ``v2_rare_keys``, which the same release wrote.
"""

import json
import pickle
import subprocess
import sys
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import model_selection
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin as nk
from nearkin.storage.objects import known_keys
from nearkin.storage.stored_names import IN_PICKLES

# RandomState's streams never change, unlike those of NumPy's newer generators.
_random = np.random.RandomState(0)
ROWS = _random.rand(60, 3).round(2)
QUERIES = _random.rand(4, 3).round(2)
LABELS = np.array(["a", "b", "c"])[(ROWS[:, 0] * 3).astype(int).clip(0, 2)]
TARGETS = (ROWS @ [3, 1, 0]).round(2)
SAMPLE_WEIGHT = _random.randint(0, 4, 60) / 2
MANY_ROWS = _random.rand(300, 3).round(3)
WIDE_ROWS = _random.rand(40, 16).round(2)
COUNTS = sparse.csr_array(_random.poisson(0.4, (60, 12)).astype(float))
TABLE = pd.DataFrame(
    {
        "size": np.where(_random.rand(60) < 0.1, np.nan, ROWS[:, 0]),
        "town": _random.choice(["Ayr", "Bath", "Zürich"], 60),
        "member": ROWS[:, 1] > 0.5,
        "joined": np.datetime64("2020-01-01") + _random.randint(0, 900, 60),
        "review": [f"a {label} word{n % 7} of word{n} here" for n, label in enumerate(LABELS)],
        "country": "UK",
    }
)
BYTES = (WIDE_ROWS * 255).astype(np.uint8)
SERIES = np.where(np.arange(16) < 9 + np.arange(40)[:, None] % 8, WIDE_ROWS, np.nan)
GAPS = np.where(np.arange(180).reshape(60, 3) % 7, ROWS, np.nan)
CURVED_ROWS = np.random.RandomState(1).randn(700, 4).round(2)
CURVED_TABLE = pd.DataFrame(CURVED_ROWS[:, :2], columns=["a", "b"]).assign(
    side=np.where(CURVED_ROWS[:, 2] > 0, "left", "right"),
    note=[
        f"a {'good' if one > 0 else 'poor'} case, {at}" for at, one in enumerate(CURVED_ROWS[:, 3])
    ],
)
CURVED_TARGETS = np.cos(CURVED_ROWS[:, :2].sum(axis=1)) * np.sign(CURVED_ROWS[:, 2:]).prod(axis=1)
FLAT_ROWS = (CURVED_ROWS[:400] @ np.random.RandomState(2).randn(4, 80) * 10 + 128).astype(np.uint8)
VECTOR_TABLE = pd.DataFrame({"vector": list(ROWS), "size": TABLE["size"]})
VISITS = pd.DataFrame(
    {
        "customer": [f"c{n % 20}" for n in range(300)],
        "day": np.datetime64("2020-01-01") + np.arange(300),
        "size": MANY_ROWS[:, 0],
    }
)
SPENDING = (np.arange(300) / 30 + ROWS[np.arange(300) % 20, 0] * 5 + MANY_ROWS[:, 1]).round(2)
MONTHS = pd.DataFrame({"year": 2011 + np.arange(60) // 12, "month": 1 + np.arange(60) % 12})
BIRTHS = pd.DataFrame({"born": [f"25/03/{year}" for year in range(35, 95)]})
GRADES = pd.DataFrame({"grade": pd.cut(ROWS[:, 0], 4, labels=list("DCBA")), "size": ROWS[:, 1]})
GRADES["band"] = pd.cut(ROWS[:, 2], 40)
KINDS = {"review": "text"}
FRAME = pd.DataFrame(ROWS, columns=["u", "v", "w"])
DISTANCES = np.abs(ROWS[:12, :1] - ROWS[:12, 0])
SPLITTERS = [
    model_selection.GroupKFold(3),
    model_selection.GroupShuffleSplit(2, test_size=0.3, random_state=1),
    model_selection.KFold(3, shuffle=True, random_state=1),
    model_selection.LeaveOneGroupOut(),
    model_selection.LeaveOneOut(),
    model_selection.LeavePGroupsOut(2),
    model_selection.LeavePOut(2),
    model_selection.PredefinedSplit([0, 1, -1, 1]),
    model_selection.RepeatedKFold(n_splits=3, n_repeats=2, random_state=1),
    model_selection.RepeatedStratifiedKFold(n_splits=3, n_repeats=2, random_state=1),
    model_selection.ShuffleSplit(2, test_size=0.3, random_state=1),
    model_selection.StratifiedGroupKFold(3),
    model_selection.StratifiedKFold(3),
    model_selection.StratifiedShuffleSplit(2, train_size=0.6, random_state=1),
    model_selection.TimeSeriesSplit(3, gap=1),
]


def halving_weights(distances):
    return 0.5**distances


class WordHasher:
    """A stand-in for a sentence encoder."""

    def encode(self, texts):
        vectors = np.zeros((len(texts), 8))
        for vector, text in zip(vectors, texts, strict=True):
            for word in text.split():
                vector[zlib.crc32(word.encode()) % 8] += 1
        return vectors


class OwnClassifier(nk.KNeighborsClassifier):
    """A user's subclass."""


def _load_encoder(name, revision=None):
    encoder = WordHasher()
    if name == "hub/hasher":
        encoder.model_card_data = SimpleNamespace(base_model_revision="abc123")
    return encoder


@contextmanager
def sentence_encoder():
    library = SimpleNamespace(SentenceTransformer=_load_encoder)
    original = sys.modules.get("sentence_transformers")
    sys.modules["sentence_transformers"] = library
    try:
        yield
    finally:
        sys.modules["sentence_transformers"] = original
        if original is None:
            del sys.modules["sentence_transformers"]


def _edited_index():
    index = nk.Index(ROWS[:50], "mahalanobis")
    index.remove([0, index.add(ROWS[50:])[-1]])
    return index


@contextmanager
def as_if_large():
    """Give a few rows what only many get: a projection, coarse lists, and codes in their file."""
    from nearkin.algorithms.graph.layout import fit_axes

    def axes(rows, scaler, params):
        return fit_axes(rows, params, 63)

    with (
        mock.patch("nearkin.algorithms.graph.layout.cheapest_axes", axes),
        mock.patch("nearkin.algorithms.graph.nodes.LIST_ROWS", 16),
        mock.patch("nearkin.algorithms.graph.ivf._MAX_FLAT_LISTS", 12),
        mock.patch("nearkin.algorithms.va_file.algorithm.MIN_STORED_VALUES", 0),
    ):
        yield


@as_if_large()
def _graph(rows, memory=None):
    return nk.Index(rows, algorithm="graph", recall=0.9, memory=memory)


def _catalogue():
    index = nk.Index(ROWS, "cosine", ids=[f"sku-{n}" for n in range(60)], tags=LABELS)
    index.update(["sku-1"], QUERIES[:1])
    index.remove(["sku-2"])
    return index


def _streamed():
    model = nk.KNeighborsRegressor(3, weights="distance", window=20)
    for row, target in zip(ROWS[:30], TARGETS, strict=False):
        model.partial_fit([row], [target])
    return model


def _from_the_command_line():
    with tempfile.TemporaryDirectory() as folder:
        table = TABLE.drop(columns="review").assign(grade=np.where(ROWS[:, 2] < 0.1, "", LABELS))
        table.to_csv(Path(folder, "data.csv"), index=False)
        command = [sys.executable, "-m", "nearkin", "fit", "data.csv", "--target", "grade"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return nk.load(Path(folder, "data.nk"))


def _with_unseen_levels(table, y, **parameters):
    """Add rows of two unseen levels, and then one row, which is too few to fit offsets again."""
    model = nk.AutoRegressor(**parameters).fit(table, y)
    model.partial_fit(table.assign(town=["Oslo", "Bern"] * 30), y + [5, -5] * 30)
    return model.partial_fit(table[:1].assign(town="Oslo", size=0.123), y[:1] + 5)


def _explained_visits():
    visits = VISITS.assign(ticket=[f"T-{n:04}" for n in range(300)])
    model = nk.AutoRegressor(kinds={"ticket": "identifier"}).fit(visits, SPENDING)
    return model.explain(visits[-1:])


def _with_later_gaps_and_a_wild_target():
    model = nk.AutoRegressor().fit(ROWS, np.append(99999, TARGETS[1:]))
    return model.partial_fit(GAPS[:3], TARGETS[:3])


IS_RARE = ROWS[:, 0] * (np.arange(len(ROWS)) % 2) > 0.5


def _with_costs():
    return nk.AutoClassifier(costs={True: 10}).fit(ROWS, IS_RARE)


def _with_own_attribute():
    model = OwnClassifier(3).fit(ROWS, LABELS)
    model.note = "mine"
    return model


# Each gives a function that makes the model, and the queries to ask it.
SAVED = {
    "index": (_edited_index, QUERIES),
    "index_of_distances": (lambda: nk.Index(DISTANCES, "precomputed"), DISTANCES[:2]),
    "index_with_words": (lambda: nk.Index(TABLE.iloc[:, :3], "gower"), TABLE.iloc[:4, :3]),
    "index_graph": (lambda: nk.Index(MANY_ROWS, algorithm="graph", recall=0.99), QUERIES),
    "index_lsh": (lambda: nk.Index(MANY_ROWS, algorithm="lsh", recall=0.99), QUERIES),
    "unfitted": (lambda: nk.KNeighborsRegressor(3, weights="rank"), None),
    "classifier": (
        lambda: nk.KNeighborsClassifier(class_weight="balanced").fit(FRAME, LABELS, SAMPLE_WEIGHT),
        FRAME[:4] ** 2,
    ),
    "classifier_of_two_outputs": (
        lambda: nk.KNeighborsClassifier(metric="cosine").fit(COUNTS, np.c_[LABELS, LABELS[::-1]]),
        COUNTS[:4],
    ),
    "regressor": (
        lambda: nk.KNeighborsRegressor(9, aggregate="linear", memory="10MB").fit(ROWS, TARGETS),
        QUERIES,
    ),
    "regressor_streamed": (_streamed, QUERIES),
    "radius_classifier": (
        lambda: nk.RadiusNeighborsClassifier(0.2, outlier_label="most_frequent").fit(ROWS, LABELS),
        QUERIES,
    ),
    "radius_regressor": (
        lambda: nk.RadiusNeighborsRegressor(0.5, weights="tricube").fit(ROWS, TARGETS),
        QUERIES,
    ),
    "nearest_neighbors": (lambda: nk.NearestNeighbors(p=1).fit(ROWS).forget([3]), QUERIES),
    "transformer": (
        lambda: nk.KNeighborsTransformer().set_output(transform="default").fit(ROWS),
        QUERIES,
    ),
    "radius_transformer": (lambda: nk.RadiusNeighborsTransformer(radius=0.3).fit(ROWS), QUERIES),
    "outlier_factor": (lambda: nk.LocalOutlierFactor(5, novelty=True).fit(ROWS), QUERIES),
    "lsh_classifier": (lambda: nk.LSHClassifier(3, metric="cosine").fit(ROWS, LABELS), QUERIES),
    "lsh_regressor": (lambda: nk.LSHRegressor(3, aggregate="median").fit(ROWS, TARGETS), QUERIES),
    "lsh_on_sets": (lambda: nk.LSHRegressor(3, metric="jaccard").fit(COUNTS, TARGETS), COUNTS[:4]),
    "classifier_cv": (lambda: nk.KNeighborsClassifierCV([1, 5]).fit(ROWS, LABELS), QUERIES),
    "regressor_cv_by_time": (
        lambda: nk.KNeighborsRegressorCV([1, 5], cv=nk.TimeSplit("w")).fit(FRAME, TARGETS),
        FRAME[:4] ** 2,
    ),
    "cv_without_refit": (
        lambda: nk.KNeighborsRegressorCV([1, 5], refit=False).fit(ROWS, TARGETS),
        None,
    ),
    "cv_with_splitters": (lambda: nk.KNeighborsClassifierCV(cv=SPLITTERS), None),
    "auto_classifier": (lambda: nk.AutoClassifier(kinds=KINDS).fit(TABLE, LABELS), TABLE[:4]),
    "auto_regressor": (lambda: nk.AutoRegressor(kinds=KINDS).fit(TABLE, TARGETS), TABLE[:4]),
    "auto_condensed": (lambda: nk.AutoClassifier(condense=True).fit(ROWS, LABELS), QUERIES),
    "auto_on_sparse_rows": (lambda: nk.AutoClassifier().fit(COUNTS, LABELS), COUNTS[:4]),
    "auto_on_raw_columns": (
        lambda: nk.AutoRegressor().fit(WIDE_ROWS, np.linalg.norm(WIDE_ROWS - 0.5, axis=1)),
        WIDE_ROWS[:2] ** 2,
    ),
    "auto_with_sentences": (
        lambda: nk.AutoClassifier(kinds=KINDS, text_encoder="hasher").fit(TABLE, LABELS),
        TABLE[:4],
    ),
    "auto_from_the_command_line": (_from_the_command_line, TABLE[:4]),
    # Since format 2.
    "index_with_ids_and_tags": (_catalogue, QUERIES),
    "index_of_a_frame": (lambda: nk.Index(FRAME), FRAME.iloc[:4, ::-1]),
    "index_of_products": (lambda: nk.Index(ROWS, "inner_product"), QUERIES),
    "index_of_bytes": (lambda: nk.Index(BYTES), BYTES[:2] // 2),
    "index_of_packed_bits": (lambda: nk.Index(BYTES, "hamming", {"packed": True}), ~BYTES[:2]),
    "index_of_series": (lambda: nk.Index(SERIES, "dtw", {"window": 2}), SERIES[:2] ** 2),
    "index_of_places": (
        lambda: nk.Index(ROWS[:, :2] * 80, "haversine", {"degrees": True, "radius": 6371}),
        QUERIES[:, :2] * 80,
    ),
    "index_calibrated": (
        lambda: nk.Index(MANY_ROWS, algorithm="graph", recall=0.99).calibrate(MANY_ROWS**2, k=3),
        QUERIES,
    ),
    "kd_tree": (lambda: nk.KDTree(ROWS), QUERIES),
    "ball_tree": (lambda: nk.BallTree(ROWS, sample_weight=SAMPLE_WEIGHT), QUERIES),
    "density": (lambda: nk.KernelDensity(bandwidth="scott").fit(ROWS), QUERIES),
    "centroids": (lambda: nk.NearestCentroid(shrink_threshold=0.1).fit(ROWS, LABELS), QUERIES),
    "components": (lambda: nk.NeighborhoodComponentsAnalysis(2).fit(ROWS, LABELS), QUERIES),
    "imputer": (lambda: nk.KNNImputer(add_indicator=True).fit(GAPS), GAPS[:6]),
    "imputer_of_a_table": (
        lambda: nk.KNNImputer().fit(TABLE.iloc[:, :3]),
        TABLE.iloc[:4, :3].assign(size=np.nan),
    ),
    "auto_on_vectors": (lambda: nk.AutoRegressor().fit(VECTOR_TABLE, TARGETS), VECTOR_TABLE[:4]),
    "auto_by_time_and_group": (lambda: nk.AutoRegressor().fit(VISITS, SPENDING), VISITS[-4:]),
    "auto_of_two_outputs": (lambda: nk.AutoRegressor().fit(ROWS, ROWS[:, :2] ** 2), QUERIES),
    "auto_with_networks": (
        lambda: nk.AutoRegressor().fit(CURVED_ROWS, np.cos(CURVED_ROWS.sum(axis=1))),
        CURVED_ROWS[:4] / 2,
    ),
    "auto_with_networks_of_levels_and_words": (
        lambda: nk.AutoRegressor().fit(CURVED_TABLE, CURVED_TARGETS),
        CURVED_TABLE[:4].assign(side=["left", "right", "up", "left"]),
    ),
    # In v2_rare_keys. These have keys that are written only if they differ from their defaults.
    "auto_with_unseen_levels": (
        lambda: _with_unseen_levels(TABLE[["size", "town"]], TARGETS),
        TABLE[["size", "town"]][:4].assign(town=["Oslo", "Bern", "Ayr", "Rome"]),
    ),
    "auto_on_text_with_unseen_levels": (
        lambda: _with_unseen_levels(TABLE, TARGETS, kinds=KINDS, metric="cosine"),
        TABLE[:4].assign(town=["Oslo", "Bern", "Ayr", "Rome"]),
    ),
    "auto_with_a_pinned_encoder": (
        lambda: nk.AutoClassifier(kinds=KINDS, text_encoder="hub/hasher").fit(TABLE, LABELS),
        TABLE[:4],
    ),
    "auto_with_an_encoder_folder": (  # The root is the one folder that every machine has.
        lambda: nk.AutoClassifier(kinds=KINDS, text_encoder="/").fit(TABLE, LABELS),
        TABLE[:4],
    ),
    "cv_with_a_seed": (
        lambda: nk.KNeighborsClassifierCV(
            [1, 5], algorithm="graph", recall=0.9, algorithm_params={"ef": 20}, random_state=3
        ).fit(ROWS, LABELS),
        QUERIES,
    ),
    # In v2_balanced, where it was fitted with class_weight="balanced".
    "auto_balanced": (
        lambda: nk.AutoClassifier(costs="balanced").fit(ROWS, IS_RARE),
        ROWS[:12] * 0.9,
    ),
    # Since format 3.
    "auto_with_costs": (_with_costs, ROWS[:12] * 0.9),
    "auto_with_later_gaps_and_a_wild_target": (_with_later_gaps_and_a_wild_target, QUERIES),
    "auto_on_years_and_months": (
        lambda: nk.AutoRegressor().fit(MONTHS[:56], TARGETS[:56] + np.arange(56)),
        MONTHS[54:],
    ),
    "auto_on_ordered_levels": (lambda: nk.AutoRegressor().fit(GRADES, TARGETS), GRADES[:4]),
    "imputer_of_ordered_levels": (
        lambda: nk.KNNImputer().fit(GRADES.iloc[:, :2]),
        GRADES.iloc[:4, :2].assign(size=np.nan),
    ),
    "outlier_detector": (lambda: nk.AutoOutlierDetector(kinds=KINDS).fit(TABLE), TABLE[:4]),
    "index_of_projected_codes": (lambda: _graph(FLAT_ROWS), FLAT_ROWS[:4] / 2),
    "index_of_few_bit_codes": (lambda: _graph(FLAT_ROWS, "140kB"), FLAT_ROWS[:4] / 2),
    "auto_with_two_digit_years": (lambda: nk.AutoRegressor().fit(BIRTHS, TARGETS), BIRTHS[:4]),
    "index_of_ordered_levels": (lambda: nk.Index(GRADES, "gower"), GRADES[:4]),
}
# A model file refuses these.
PICKLED_ONLY = {
    "callable_weights": (
        lambda: nk.KNeighborsClassifier(weights=halving_weights).fit(ROWS, LABELS),
        QUERIES,
    ),
    "encoder_object": (
        lambda: nk.AutoClassifier(kinds=KINDS, text_encoder=WordHasher()).fit(TABLE, LABELS),
        TABLE[:4],
    ),
    "pipeline": (
        lambda: make_pipeline(StandardScaler(), nk.KNeighborsRegressor()).fit(ROWS, TARGETS),
        QUERIES,
    ),
    "subclass": (_with_own_attribute, QUERIES),
    "explanations": (
        lambda: nk.KNeighborsClassifier(2).fit(COUNTS, LABELS).explain(COUNTS[:2]),
        None,
    ),
    "evaluation": (lambda: nk.evaluate(nk.KNeighborsClassifier(), ROWS, LABELS), None),
    # In v2_rare_keys.
    "evaluation_by_time_and_group": (
        lambda: nk.evaluate(nk.AutoClassifier(), VISITS, SPENDING > 8),
        None,
    ),
    "explanations_with_ids_and_dates": (_explained_visits, None),
    "explanations_with_missing_cells": (  # Since format 3.
        lambda: nk.AutoRegressor().fit(ROWS, TARGETS).explain(GAPS[:1]),
        None,
    ),
    "explanations_with_costs": (
        lambda: _with_costs().explain(QUERIES[:2]),
        None,
    ),  # Since format 3.
    "explanations_of_outliers": (  # Since format 3.
        lambda: nk.AutoOutlierDetector().fit(ROWS).explain(QUERIES[:1] * 9),
        None,
    ),
    "diagnosis_of_classes": (lambda: nk.diagnostics.diagnose(ROWS, LABELS), None),
    "diagnosis_of_numbers": (lambda: nk.diagnostics.diagnose(ROWS, TARGETS), None),
}
CASES = SAVED | PICKLED_ONLY

_METHODS = (
    "predict predict_proba predict_interval predict_set far_out kneighbors transform score_samples "
    "query"
)
_ATTRIBUTES = (
    "ids ids_ classes_ n_features_in_ feature_names_in_ n_samples_fit_ effective_metric_ "
    "effective_metric_params_ metric_params outlier_label_ negative_outlier_factor_ offset_ "
    "n_hashes_ best_params_ best_score_ test_score_ n_splits_ kinds_ notes_ column_weights_ "
    "models_ target_name_ source_rows_ note scores baselines"
)


def _as_json(value):
    if sparse.issparse(value):
        value = value.toarray()
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("list")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value


def answers(model, queries):
    """Give all that a model says of itself and of some queries, as JSON values."""
    found = {name: getattr(model, name) for name in _ATTRIBUTES.split() if hasattr(model, name)}
    if queries is None:
        return _as_json(found | {"repr": " ".join(repr(model).split())})
    if isinstance(model, nk.Index):
        return _as_json(found | {"search": model.search(queries, 3)})
    for name in _METHODS.split():
        if hasattr(model, name):
            found[name] = getattr(model, name)(queries)
    if hasattr(model, "explain"):
        explanation = model.explain(queries[:1])[0]
        found["explain"] = explanation.ids[:5], explanation.shares[:5]
    return _as_json(found)


def _write_json(path, items):
    lines = (f"{json.dumps(name)}: {json.dumps(item)}" for name, item in items.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_all(folder, names):
    folder.mkdir()  # This refuses a folder that exists, so that no released file is written again.
    expected = {}
    for name in names:
        make, queries = CASES[name]
        model = make()
        if name in SAVED:
            nk.save(model, folder / f"{name}.nk")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))
        expected[name] = answers(model, queries)
    _write_json(folder / "answers.json", expected)
    keys = {name: sorted(known_keys(IN_PICKLES[name])) for name in sorted(IN_PICKLES)}
    _write_json(folder / "names.json", keys)


if __name__ == "__main__":
    import released_models  # Pickles must name this module, and not __main__.

    with sentence_encoder():
        released_models.write_all(Path(sys.argv[1]), sys.argv[2:] or CASES)
