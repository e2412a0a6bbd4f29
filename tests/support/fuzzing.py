"""Fuzz the model-file loader.

Run as ``NUMBA_BOUNDSCHECK=1 python tests/support/fuzzing.py SECONDS [SEED]``.

The checksum stops accidents, so these files are changed and then given a valid one. Each must be
refused, or load as a model whose use ends in an answer or an exception, and never outside an array.
"""

import copy
import faulthandler
import hashlib
import sys
import tempfile
import time
import warnings
from collections import Counter
from itertools import count, islice
from pathlib import Path

import numpy as np
from released_models import SAVED
from sample_tables import customers
from samples import documents

import nearkin as nk
from nearkin.storage import container

_ODD_VALUES = [None, True, -1, 0, 1, 3, 10**5, 2**40, 2**70, -0.5, 1e308, "", "lsh", "hamming"]
_ODD_VALUES += [{"float": "nan"}, {"list": []}, {"dict": []}, {"array": 0}, {"scalar": 1}, []]
_MAX_CASE_SECONDS = 120
_RELEASED = Path(__file__).parents[1] / "model_files"


def fitted_models():
    """Give a fitted model of each kind, with queries for it."""
    rng = np.random.default_rng(0)
    rows = rng.random((300, 4))
    texts = documents(rng, 300, 50, 4)
    table = customers(120)[0]
    labels = rng.integers(0, 3, 300)
    targets = rng.random(300)
    weighted = {"metric": "seuclidean", "class_weight": {1: 2}, "aggregate": "linear"}
    return [
        (nk.Index(rows, algorithm="graph", recall=0.5), rows[:9]),
        (nk.Index(rows, "cosine", algorithm="lsh", recall=0.5), rows[:9]),
        (nk.Index(rows, "mahalanobis", algorithm="kd_tree"), rows[:9]),
        (nk.Index(rows, "gower", {"categorical": [1]}), rows[:9]),
        (nk.Index(rows[:4], "precomputed"), rows[:9]),
        (nk.KNeighborsClassifier(**weighted).fit(rows, labels, targets), rows[:9]),
        (nk.KNeighborsClassifierCV(metric="cosine").fit(texts, labels), texts[:9]),
        (nk.RadiusNeighborsRegressor(0.5, aggregate="median").fit(rows, targets), rows[:9]),
        (nk.LocalOutlierFactor(novelty=True).fit(rows), rows[:9]),
        (nk.LSHClassifier(3).fit(rows, labels), rows[:9]),
        (nk.LSHRegressor(3, metric="cosine").fit(texts, targets), texts[:9]),
        (nk.AutoClassifier().fit(table, labels[:120]), table[:9]),
        (nk.AutoRegressor().fit(table, targets[:120]), table[:9]),
    ]


def _originals(path):
    """Yield the document and the arrays of each file to change, and queries for it."""
    for model, queries in fitted_models():
        nk.save(model, path)
        yield *container.read(path), queries
    for name, (_, queries) in SAVED.items():
        if not (_RELEASED / "v1" / f"{name}.nk").exists():
            yield *container.read(_RELEASED / "v2" / f"{name}.nk"), queries


def _pick(options, rng):
    return options[rng.integers(len(options))]


def _random_location(node, rng):
    """Walk down at random, so that long lists do not get most of the changes."""
    key = _pick(list(node) if isinstance(node, dict) else range(len(node)), rng)
    is_parent = isinstance(node[key], dict | list) and node[key]
    return _random_location(node[key], rng) if is_parent and rng.random() < 0.95 else (node, key)


def _changed_array(array, rng):
    spiked = array.copy()
    if array.size and array.dtype.kind in "fiu":
        spike = _pick([-1, 0, 299, 300, 2**31 - 1, np.nan, np.inf, 1e300], rng)
        spiked.flat[rng.integers(array.size)] = np.array(spike).astype(array.dtype)
    line = np.atleast_1d(array)
    shapes = [line[:-1], line[:0], line[::-1], line[..., :-1], line.ravel(), line[None], line.T]
    kind = _pick([np.int8, np.uint64, np.float16, bool, complex, "U3"], rng)
    casts = [array.astype(kind)] if array.dtype.kind in "fiub" else []
    return _pick([spiked] * 5 + shapes + casts + [np.concatenate([line, line])], rng)


def _write_changed(path, document, arrays, rng):
    document = copy.deepcopy(document)
    arrays = list(arrays)
    choice = rng.random()
    node, key = _random_location(document, rng)
    if choice < 0.35:
        node[key] = _pick(_ODD_VALUES, rng)
    elif choice < 0.45:
        other, other_key = _random_location(document, rng)
        node[key] = copy.deepcopy(other[other_key])
    elif choice < 0.5:
        del node[key]
    elif choice < 0.9:
        position = rng.integers(len(arrays))
        arrays[position] = _changed_array(arrays[position], rng)
    container.write(path, document, arrays)
    if choice >= 0.9:
        body = bytearray(path.read_bytes()[:-32])
        body[rng.integers(len(container.MAGIC), len(body))] = rng.integers(256)
        path.write_bytes(body + hashlib.sha256(body).digest())


def _is_out_of_bounds(error):
    return error is not None and (
        (type(error) is IndexError and str(error) == "index is out of bounds")
        or _is_out_of_bounds(error.__cause__)
    )


def _outcome(path, queries):
    try:
        model = nk.load(path)
    except nk.ModelFileError as error:
        assert not _is_out_of_bounds(error)
        return "refused"
    outcome = "answered"
    for method in (
        "search",
        "predict",
        "predict_proba",
        "explain",
        "transform",
        "query",
        "score_samples",
    ):
        try:
            if hasattr(type(model), method):
                arguments = (queries, 3) if method == "search" else (queries,)
                getattr(model, method)(*arguments)
        except Exception as error:
            assert not _is_out_of_bounds(error)
            outcome = "raised when used"
    return outcome


def fuzz(folder, seeds, n_models=None):
    """Try one changed file for each seed, and count the outcomes."""
    path = Path(folder, "model.nk")
    originals = list(islice(_originals(path), n_models))
    outcomes = Counter()
    with warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            document, arrays, queries = originals[seed % len(originals)]
            _write_changed(path, document, arrays, np.random.default_rng(seed))
            try:
                outcomes[_outcome(path, queries)] += 1
            except BaseException as error:
                error.add_note(f"The seed was {seed}.")
                raise
    return outcomes


def _seeds_for(seconds, first):
    deadline = time.monotonic() + seconds
    for seed in count(first):
        if time.monotonic() > deadline:
            return
        print(seed, end="\r", flush=True)
        faulthandler.dump_traceback_later(_MAX_CASE_SECONDS, exit=True)
        yield seed


if __name__ == "__main__":
    faulthandler.enable()
    seconds, first, *_ = *map(int, sys.argv[1:]), 0
    with tempfile.TemporaryDirectory() as scratch:
        print(dict(fuzz(scratch, _seeds_for(seconds, first))))
