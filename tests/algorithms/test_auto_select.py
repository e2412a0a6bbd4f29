"""What "auto" picks follows from the data and the instruction set."""

import numpy as np
import pytest
from algorithm_helpers import manifold
from samples import documents

import nearkin as nk
from nearkin._utils.arrays import read_only
from nearkin.algorithms import costs
from nearkin.algorithms.base import BuildParams
from nearkin.algorithms.quantization.approx_codes import ApproxQuantizer
from nearkin.algorithms.quantization.dot_codes import DotQuantizer
from nearkin.metrics import make_space


@pytest.fixture(autouse=True)
def use_costs_of(monkeypatch):
    def use(instruction_set):
        monkeypatch.setattr(costs, "SPEEDS", costs.SPEEDS_OF[instruction_set])

    use("avx512_vnni")
    return use


@pytest.mark.parametrize(
    ("rank", "n_columns", "metric", "expected"),
    [
        (3, 3, "euclidean", "kd_tree"),
        (2, 30, "euclidean", "kd_tree"),
        (15, 15, "euclidean", "va_file"),
        (60, 60, "manhattan", "va_file"),
        (60, 60, "chebyshev", "brute"),
    ],
)
def test_auto_follows_the_data_and_not_its_width(rank, n_columns, metric, expected):
    rng = np.random.default_rng(8)
    axes = np.linalg.qr(rng.normal(size=(n_columns, rank)))[0].T
    assert nk.Index(rng.normal(size=(60_000, rank)) @ axes, metric).algorithm == expected


def test_auto_takes_a_graph_only_where_it_pays():
    rows = manifold(70_000, 128)
    assert nk.Index(rows, recall=0.9).algorithm == "graph"
    assert nk.Index(rows, recall=0.9999).algorithm == "va_file"
    assert nk.Index(rows[:, :3], recall=0.9).algorithm == "kd_tree"
    assert (
        nk.Index(documents(np.random.default_rng(0), 300, 50, 3), "cosine", recall=0.9).algorithm
        == "inverted"
    )


def test_codes_are_chosen_only_where_byte_products_are_cheap(use_costs_of):
    rows = np.random.default_rng(0).normal(size=(8000, 16))
    for instruction_set, expected in ("neon_dotprod", "va_file"), ("neon", "brute"):
        use_costs_of(instruction_set)
        assert nk.Index(rows).algorithm == expected


def test_only_exact_codes_suit_their_projection_to_the_cpu(monkeypatch):
    """A graph's stored calibration would not hold for another projection."""
    rows = read_only(np.float32(manifold(9000, 384)))
    params = BuildParams(make_space("euclidean", None).metric, n_jobs=1, seed=0)
    width = ApproxQuantizer.fit(rows, params).routing_width
    assert width < 384
    assert DotQuantizer(rows, params).pca
    monkeypatch.setattr(costs, "SPEEDS", costs.SPEEDS._replace(codes=1e6))
    assert not DotQuantizer(rows, params).pca
    assert ApproxQuantizer.fit(rows, params).routing_width == width


def test_the_inner_product_of_narrow_rows_gets_no_codes():
    assert nk.Index(manifold(20_000, 3), "inner_product").algorithm == "brute"
