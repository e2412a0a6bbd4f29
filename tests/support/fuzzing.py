"""Fuzz the model-file loader.

Run as ``NUMBA_BOUNDSCHECK=1 python tests/support/fuzzing.py SECONDS [SEED]``.

The checksum stops accidents, so these files are changed and then given a valid one. Each must be
refused, or load as a model whose use ends in an answer or an exception. It must never go outside an
array, or take much time or memory.
"""

import copy
import hashlib
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import released_models
from fuzz_runner import pick, run_from_command_line
from released_models import SAVED, TABLE, TARGETS
from samples import documents

import nearkin as nk
from nearkin.storage import container
from nearkin.storage.objects import known_keys
from nearkin.storage.stored_names import IN_FILES

_ODD_VALUES = [None, True, -1, 0, 1, 3, 10**5, 10**9, 2**40, 2**70, -0.5, 1e308, "", "lsh", "dtw"]
_ODD_VALUES += [{"float": "nan"}, {"list": []}, {"dict": []}, {"array": 0}, {"scalar": 1}, []]
_RELEASED = Path(__file__).parents[1] / "model_files" / f"v{container.FORMAT_VERSION}"
_QUERY_METHODS = (
    "predict predict_proba predict_interval predict_set far_out explain kneighbors transform query "
    "score_samples"
)
# Each takes a model and queries. The edits come last, and are followed by another search.
_USES = {
    **{
        name: lambda model, queries, name=name: getattr(model, name)(queries)
        for name in _QUERY_METHODS.split()
    },
    "search": lambda index, queries: [index.search(queries[:size], 3) for size in (9, 1, 1, 1)],
    "within": lambda index, queries: index.within(queries, 0.5),
    "measure_recall": lambda index, queries: index.search(queries, 1, index.ids[:5]),
    "get": lambda index, queries: (index.get(index.ids[:2]), index.search(queries, 1, tags="a")),
    "kernel_density": lambda tree, queries: tree.kernel_density(queries, 0.5),
    "update": lambda index, queries: index.update(index.ids[:2], queries[:2]),
    "add": lambda index, queries: (index.add(queries), index.search(queries, 3)),
    "forget": lambda model, queries: model.forget(model.ids_[:2]).predict(queries),
    "partial_fit": lambda model, queries: model.partial_fit(queries, model.predict(queries)),
}


def _further_models():
    """Yield models with keys or values that no released file has, and queries for each."""
    rng = np.random.default_rng(0)
    rows = rng.random((300, 4))
    texts = documents(rng, 300, 50, 4)
    labels = rng.integers(0, 3, 300)
    targets = rng.random(300)
    weighted = {"metric": "seuclidean", "class_weight": {1: 2}, "aggregate": "linear"}
    yield nk.Index(rows, "cosine", algorithm="lsh", recall=0.5), rows[:9]
    yield nk.Index(rows, "gower", {"categorical": [1]}), rows[:9]
    yield nk.KNeighborsClassifier(**weighted).fit(rows, labels, targets), rows[:9]
    yield nk.RadiusNeighborsRegressor(0.5, aggregate="median").fit(rows, targets), rows[:9]
    yield nk.LSHRegressor(3, metric="cosine").fit(texts, targets), texts[:9]
    late = TABLE.assign(town="Cork", country="IE")
    yield nk.load(_RELEASED / "auto_regressor.nk").partial_fit(late, TARGETS + 5), late[:4]


def _large_structures(path):
    """Do what `_originals` does for what only the files of large indexes hold, on a few rows."""
    rows = np.float32(released_models.FLAT_ROWS) - 128
    graph = {"algorithm": "graph", "recall": 0.5}
    settings = [graph, graph | {"metric": "manhattan"}, graph | {"metric": "inner_product"}]
    settings += [{"algorithm": "va_file", "metric": one} for one in ("cosine", "manhattan")]
    with released_models.as_if_large():
        indexes = [nk.Index(rows, **one) for one in settings]
        files = [nk.save(index, path) or container.read(path) for index in indexes]
    return [(*file, rows[:9]) for file in files]


def _originals(path):
    """Yield the document and the arrays of each file to change, and queries for it."""
    for name, (_, queries) in SAVED.items():
        (released,) = _RELEASED.parent.glob(f"{_RELEASED.name}*/{name}.nk")
        yield *container.read(released), queries
    for model, queries in _further_models():
        nk.save(model, path)
        yield *container.read(path), queries
    yield from _large_structures(path)


def _locations(node):
    """Yield the parent and the key of everything in a document."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _locations(node[key])


def _states(document):
    """List the class name and the state of each stored object."""
    return [node[key] for node, key in _locations(document) if key == "object"]


def _random_location(node, key, rng):
    """Walk down at random, so that long lists do not get most of the changes."""
    child = node[key]
    if not isinstance(child, dict | list) or not child or rng.random() < 0.1:
        return node, key
    keys = list(child) if isinstance(child, dict) else range(len(child))
    return _random_location(child, pick(keys, rng), rng)


def _changed_array(array, rng):
    spiked = array.copy()
    if array.size and array.dtype.kind in "fiu":
        spike = pick([-1, 0, 299, 300, 2**31 - 1, 2**63 - 1, np.nan, np.inf, 1e300], rng)
        where = slice(None) if rng.random() < 0.2 else rng.integers(array.size)
        spiked.flat[where] = np.array(spike).astype(array.dtype)
    line = np.atleast_1d(array)
    shapes = [line[:-1], line[:0], line[::-1], line[..., :-1], line.ravel(), line[None], line.T]
    shapes += [line[..., :0], np.concatenate([line, line]), np.empty((10**9, 0), array.dtype)]
    kind = pick([np.int8, np.uint64, np.float16, bool, complex, "U3"], rng)
    casts = [array.astype(kind)] if array.dtype.kind in "fiub" else []
    return pick([spiked] * 5 + shapes + casts, rng)


def _write_changed(path, document, arrays, class_name, key, rng):
    """Change a stored key of one object of a class, or something in that key's value."""
    document = copy.deepcopy(document)
    arrays = list(arrays)
    state = pick([state for name, state in _states(document) if name == class_name], rng)
    state.setdefault(key, None)
    in_value = [one for one in _locations({key: state[key]}) if one[1] == "array"]
    is_array = in_value and rng.random() < 0.5  # Those of a graph lie too deep for a random walk.
    node, key = pick(in_value, rng) if is_array else _random_location(state, key, rng)
    choice = rng.random()
    if key in ("array", "scalar") and choice < 0.85:
        arrays[node[key]] = _changed_array(arrays[node[key]], rng)
    elif choice < 0.75:
        node[key] = pick(_ODD_VALUES, rng)
    elif choice < 0.9:
        other, other_key = _random_location(document, "object", rng)
        node[key] = copy.deepcopy(other[other_key])
    elif choice < 0.95:
        del node[key]
    container.write(path, document, arrays)
    if choice >= 0.95:
        body = bytearray(path.read_bytes()[:-32])
        body[rng.integers(len(container.MAGIC), len(body))] = rng.integers(256)
        path.write_bytes(body + hashlib.sha256(body).digest())


def _is_fault(error):
    """Tell whether an error comes from Numba's bounds check, or from a failed allocation."""
    return error is not None and (
        (type(error) is IndexError and str(error) == "index is out of bounds")
        or isinstance(error, MemoryError)
        or _is_fault(error.__cause__)
    )


def _outcome(path, queries):
    try:
        model = nk.load(path)
    except nk.ModelFileError as error:
        if _is_fault(error):
            raise
        return "refused"
    n_answers = 0
    for method, use in _USES.items():
        try:
            if queries is not None and hasattr(type(model), method):
                use(model, queries)
                n_answers += 1
        except Exception as error:
            if _is_fault(error):
                raise
    return "answered" if n_answers else "loaded"


class ModelFuzzer:
    """Makes and tries one changed file for each seed. Successive seeds go through all the keys."""

    def __init__(self, folder):
        self._path = Path(folder, "model.nk")
        self._originals = defaultdict(list)  # By class name and key.
        for original in _originals(self._path):
            for name, state in dict(_states(original[0])).items():
                for key in known_keys(IN_FILES[name]):
                    is_used = state.get(key) is not None
                    self._originals[name, key] += [original] * (30 if is_used else 1)
        # Estimators' parameters are many and alike. The parts hold what kernels read.
        self.keys = [
            (name, key)
            for name, key in self._originals
            for _ in range({"estimator": 1, "record": 3, "state": 20}[IN_FILES[name].kind])
        ]
        np.random.default_rng(0).shuffle(self.keys)

    def describe(self, seed):
        return ".".join(self.keys[seed % len(self.keys)])

    def __call__(self, seed):
        rng = np.random.default_rng(seed)
        name, key = self.keys[seed % len(self.keys)]
        document, arrays, queries = pick(self._originals[name, key], rng)
        with warnings.catch_warnings(action="ignore"), released_models.sentence_encoder():
            _write_changed(self._path, document, arrays, name, key, rng)
            return _outcome(self._path, queries)


if __name__ == "__main__":
    run_from_command_line(ModelFuzzer, max_seconds=90)
