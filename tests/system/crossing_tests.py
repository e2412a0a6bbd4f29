"""Model files cross between x86 and Arm, and give the same bits on both.

``make test-arm`` runs these on each, with the folder that they share in NEARKIN_EXCHANGE.
"""

import os
import platform
from pathlib import Path

import numpy as np
import oracle
import pytest

import nearkin as nk
from nearkin.simd.cpu import INSTRUCTION_SET

pytestmark = [pytest.mark.simd, pytest.mark.byte_product]

K = 10
RECALL = 0.9
# The metric, the algorithm, and the rows' shape and dtype. 8,192 rows or more get a projection.
CASES = {
    "byte_products": ("euclidean", "va_file", (8200, 67), np.float32),
    "byte_differences": ("manhattan", "va_file", (1500, 37), np.float32),
    "float16": ("euclidean", "brute", (700, 21), np.float16),
    "bits": ("hamming", "brute", (700, 70), bool),
    "tree": ("euclidean", "kd_tree", (1500, 3), np.float64),
    "graph": ("euclidean", "graph", (1500, 24), np.float32),
}


@pytest.fixture
def exchange():
    return Path(os.environ["NEARKIN_EXCHANGE"])


def assert_recall(found, matrix):
    distances, ids = found
    np.testing.assert_array_equal(distances, np.take_along_axis(matrix, ids, 1))
    assert np.mean(distances <= np.sort(matrix)[:, K - 1 : K]) >= RECALL - 0.03


def test_the_instruction_set_is_the_one_meant():
    assert os.environ.get("NEARKIN_EXPECTED_FORM", INSTRUCTION_SET) == INSTRUCTION_SET


@pytest.mark.parametrize("case", CASES)
def test_writing(case, exchange):
    metric, algorithm, (n_rows, n_columns), dtype = CASES[case]
    rng = np.random.default_rng(0)
    data = rng.normal(size=(n_rows + 41, n_columns)) / np.arange(1, n_columns + 1)
    rows, queries = np.split(data > 0 if dtype is bool else data.astype(dtype), [n_rows])
    matrix = oracle.distances(queries, rows, metric)
    is_exact = algorithm != "graph"
    index = nk.Index(rows, metric, algorithm=algorithm, recall=1 if is_exact else RECALL, n_jobs=2)
    found = index.search(queries, K)
    if is_exact:
        oracle.assert_nearest(found, matrix, K)
    else:
        assert_recall(found, matrix)
    if case == "tree":  # Repeated small calls run as chains, on threads that use atomics.
        batch = np.tile(queries, (6, 1))
        for _ in range(12):
            oracle.assert_nearest([part[-41:] for part in index.search(batch, K)], matrix, K)
    stem = exchange / f"{case}-{platform.machine()}-{INSTRUCTION_SET}"
    nk.save(index, stem.with_suffix(".nk"))
    np.savez(stem, queries=queries, distances=found[0], ids=found[1], matrix=matrix)


@pytest.mark.parametrize("case", CASES)
def test_reading(case, exchange):
    paths = [path for path in exchange.glob(f"{case}-*.nk") if platform.machine() not in path.name]
    assert paths, "The other architecture wrote no file."
    for path in paths:
        theirs = np.load(path.with_suffix(".npz"))
        found = nk.load(path).search(theirs["queries"], K)
        if case == "graph":
            assert_recall(found, theirs["matrix"])
        else:
            assert found[0].tobytes() == theirs["distances"].tobytes()
            np.testing.assert_array_equal(found[1], theirs["ids"])
