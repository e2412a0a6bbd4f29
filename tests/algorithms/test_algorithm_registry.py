"""An algorithm needs only its own class, and a line in the registry."""

from typing import ClassVar

import numpy as np
import oracle
import pytest
from algorithm_helpers import algorithm_of
from samples import rows_and_queries
from scipy import sparse

import nearkin as nk
from nearkin.algorithms import registry
from nearkin.algorithms.base import Algorithm, run_query_blocks
from nearkin.algorithms.candidates import measure_candidates
from nearkin.algorithms.recall.tuned_search import ApproximateAlgorithm, ApproximateResult

ROWS, QUERIES = rows_and_queries(np.random.default_rng(0), "gaussian", 400, 30, 5)


class ToyScan(Algorithm):
    """Makes every row a candidate of every query."""

    name = "toy"
    parameter_limits: ClassVar = {"block": (1, 64)}

    def __init__(self, rows, params, block=16):
        super().__init__(rows, params)
        self.block = block

    def find(self, queries, request):
        def search_block(block, collector):
            targets = queries[block]
            candidates = np.tile(np.arange(len(self._rows)), (len(targets), 1))
            measure_candidates(self._params.metric, self._rows, targets, candidates, collector)

        return run_query_blocks(
            search_block, len(queries), request, 1, self.block, self._params.n_jobs
        )


class ToySample(ApproximateAlgorithm):
    """Makes the first ef rows the candidates of every query."""

    name = "toy_sample"
    parameter_limits: ClassVar = {"ef": (1, 400)}
    max_ef = 400

    def search(self, queries, request, ef, exclude_held_out=False):
        return ApproximateResult(ToyScan(self._rows[:ef], self._params).find(queries, request), ef)

    def state(self, kept=None):
        return {}


@pytest.fixture
def toys(monkeypatch):
    monkeypatch.setattr(registry, "ALGORITHMS", [*registry.ALGORITHMS, ToyScan, ToySample])


@pytest.mark.usefixtures("toys")
@pytest.mark.parametrize("metric", ["euclidean", "chebyshev", "correlation", "sqeuclidean"])
def test_a_new_algorithm_searches_norms_and_what_reduces_to_them(metric):
    index = nk.Index(ROWS, metric, algorithm="toy")
    matrix = oracle.distances(QUERIES, ROWS, metric)
    assert index.algorithm == "toy"
    oracle.assert_nearest(index.search(QUERIES, 7), matrix, 7)
    oracle.assert_within(index.within(QUERIES, matrix[:, 0]), matrix, matrix[:, 0])


@pytest.mark.usefixtures("toys")
def test_a_new_algorithm_gets_its_parameters_edits_and_model_files(tmp_path):
    index = nk.Index(ROWS, algorithm="toy", algorithm_params={"block": 3})
    index.remove(range(50))
    nk.save(index, tmp_path / "index.nk")
    kept = np.arange(50, 400)
    for each in index, nk.load(tmp_path / "index.nk"):
        assert algorithm_of(each).block == 3
        oracle.assert_nearest(
            each.search(QUERIES, 7), oracle.distances(QUERIES, ROWS[kept]), 7, kept
        )


@pytest.mark.usefixtures("toys")
def test_a_new_approximate_algorithm_is_used():
    index = nk.Index(ROWS, algorithm="toy_sample", recall=0.5, algorithm_params={"ef": 200})
    assert index.algorithm == "toy_sample"
    oracle.assert_nearest(index.search(QUERIES, 7), oracle.distances(QUERIES, ROWS[:200]), 7)


@pytest.mark.usefixtures("toys")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "other"}, "one of auto, brute, .*, lsh, toy, toy_sample; got 'other'"),
        ({"algorithm": ["toy"]}, "algorithm must be one of"),
        ({"algorithm": "toy", "metric": "canberra"}, "cannot search under the metric 'canberra'"),
        ({"algorithm": "toy", "algorithm_params": {"block": 65}}, "from 1 to 64"),
        ({"algorithm": "toy", "algorithm_params": {"ef": 1}}, "takes block"),
        ({"algorithm": "toy", "device": "cuda"}, "use device='cpu'"),
        ({"algorithm": "toy_sample"}, "is approximate"),
        ({"algorithm": "toy_sample", "recall": 0.5, "metric": "correlation"}, "cannot search"),
        ({"algorithm_params": {"block": 1}}, "none; name 'graph' or 'lsh' or 'toy'"),
    ],
)
def test_refusals_follow_from_the_declarations(arguments, message):
    with pytest.raises(ValueError, match=message):
        nk.Index(ROWS, **arguments)


@pytest.mark.usefixtures("toys")
def test_sparse_rows_go_to_auto_with_a_warning():
    with pytest.warns(UserWarning, match="'toy' cannot search sparse rows"):
        assert nk.Index(sparse.csr_array(ROWS), algorithm="toy").algorithm == "inverted"


@pytest.mark.parametrize("spec", registry.ALGORITHMS, ids=lambda spec: spec.name)
def test_only_an_approximate_algorithm_has_a_state(spec):
    assert registry.lookup(spec.name) is spec
    index = nk.Index(ROWS, algorithm=spec.name, recall=1.0 if spec.is_exact else 0.5)
    algorithm = algorithm_of(index)
    assert algorithm.is_exact == spec.is_exact
    assert (algorithm.state() is None) == spec.is_exact
