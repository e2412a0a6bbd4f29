"""The GPU search equals the oracle: on a GPU, or else on CPU tensors in Triton's interpreter.

These need PyTorch and Triton, and run by ``make test-gpu``.
"""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from algorithm_helpers import algorithm_of
from samples import SHAPES, rows_and_queries

import nearkin as nk
from nearkin.algorithms.base import SearchRequest

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture(autouse=True)
def small_searches_on_the_gpu(monkeypatch):
    from nearkin.algorithms.gpu import algorithm as gpu

    monkeypatch.setattr(gpu, "_MIN_PRODUCTS", 0)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("shape", SHAPES)
def test_equals_the_oracle(shape, metric):
    rng = np.random.default_rng(list(SHAPES).index(shape))
    for n_rows, n_queries, n_columns, k, dtype in (
        (700, 131 if shape == "gaussian" else 31, 70, 10, np.float32),  # 131 take two tiles.
        (300, 9, 3, 30, np.float64),
        (5, 1, 1, 5, np.int16),
    ):
        rows, queries = rows_and_queries(rng, shape, n_rows, n_queries, n_columns, dtype)
        found = nk.Index(rows, metric, device="cuda").search(queries, k)
        oracle.assert_nearest(found, oracle.distances(queries, rows, metric), k)


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_any_scale(scale):
    rows, queries = (
        part * scale for part in rows_and_queries(np.random.default_rng(0), "outliers", 900, 20, 8)
    )
    np.testing.assert_array_equal(
        nk.Index(rows, device="cuda").search(queries, 7), nk.Index(rows).search(queries, 7)
    )


@pytest.mark.parametrize("k", [10, 100])
def test_the_filter_alone_leaves_little_more_than_k(k):
    rows, queries = rows_and_queries(
        np.random.default_rng(0), "sorted" if k == 10 else "gaussian", 5000, 30, 96
    )
    scan = algorithm_of(nk.Index(rows, device="cuda"))
    _, counts, wait_for = scan.shortlist(queries, SearchRequest(k))
    wait_for(29)
    assert k <= counts.mean() < 1.5 * k + 20


def test_the_margin_holds_where_half_precision_cannot_tell_rows_apart():
    rng = np.random.default_rng(0)
    rows = np.vstack([rng.normal(size=(600, 64)), 1 + 1e-4 * rng.normal(size=(100, 64))])
    index = nk.Index(rows, device="cuda")
    queries = 1 + 1e-2 * rng.normal(size=(20, 64))
    oracle.assert_nearest(index.search(queries, 5), oracle.distances(queries, rows), 5)
    assert "_on_cpu" not in vars(algorithm_of(index))


@pytest.mark.skipif(not HAS_GPU, reason="too slow in the interpreter")
@pytest.mark.parametrize("k", [1, 10, 300, 4096])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_full_card_on_several_threads_equals_the_cpu(shape, k):
    rng = np.random.default_rng(k)
    rows, queries = rows_and_queries(rng, shape, 60_000, 3000 // (1 + k // 500), 130, np.float32)
    metric = "cosine" if k == 10 else "euclidean"
    index = nk.Index(rows, metric, device="cuda")
    expected = nk.Index(rows, metric).search(queries, k)

    def search(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return index.search(queries, k)

    with ThreadPoolExecutor(2) as threads:
        for found in threads.map(search, range(2)):
            np.testing.assert_array_equal(found, expected)


def test_ties_that_overflow_the_lists():
    rows = np.vstack([np.ones((900, 4)), np.random.default_rng(0).normal(size=(300, 4))])
    oracle.assert_nearest(
        nk.Index(rows, device="cuda").search(rows[890:910], 3),
        oracle.distances(rows[890:910], rows),
        3,
    )


def test_queries_in_several_parts(monkeypatch):
    from nearkin.algorithms.gpu import algorithm as gpu

    monkeypatch.setattr(gpu, "_QUERIES_AT_ONCE", 7)
    rows, queries = rows_and_queries(np.random.default_rng(0), "gaussian", 600, 17, 12)
    found = nk.Index(rows, device="cuda").search(queries, 3)
    oracle.assert_nearest(found, oracle.distances(queries, rows), 3)


def test_streaming_in_blocks_and_batches(monkeypatch):
    from nearkin.algorithms.gpu import algorithm as gpu

    monkeypatch.setattr(gpu, "_BLOCK_VALUES", 64 * 300)
    monkeypatch.setattr(gpu, "_BATCH_SLOTS", 3000)
    monkeypatch.setattr(gpu, "_resident_bytes", lambda device: 50_000)
    rows, queries = rows_and_queries(np.random.default_rng(0), "gaussian", 1000, 25, 12)
    index = nk.Index(rows, device="cuda")
    assert [block.is_cuda for block in algorithm_of(index)._blocks] == [
        HAS_GPU,
        False,
        False,
        False,
    ]
    oracle.assert_nearest(index.search(queries, 6), oracle.distances(queries, rows), 6)


def test_tensors_edits_masks_and_estimators(tmp_path):
    rows, queries = rows_and_queries(np.random.default_rng(0), "grid", 900, 15, 9, np.float32)
    tensors = [
        torch.tensor(part, device="cuda" if HAS_GPU else "cpu", requires_grad=True)
        for part in (rows, queries)
    ]
    index = nk.Index(tensors[0], device="cuda")
    matrix = oracle.distances(queries, rows)
    kept = np.arange(300, 900)
    oracle.assert_nearest(
        index.search(tensors[1].bfloat16(), 4, allow=kept[::2]), matrix[:, kept[::2]], 4, kept[::2]
    )
    index.remove(range(300))
    oracle.assert_nearest(index.search(queries, 4), matrix[:, kept], 4, kept)
    oracle.assert_within(index.within(queries, 2), matrix[:, kept], 2, kept)
    model = nk.KNeighborsClassifier(device="cuda").fit(tensors[0], tensors[0][:, 0].long())
    expected = nk.KNeighborsClassifier().fit(rows, rows[:, 0].astype(int)).predict_proba(queries)
    np.testing.assert_array_equal(model.predict_proba(tensors[1]), expected)
    nk.save(model, tmp_path / "model.nk")
    np.save(tmp_path / "queries.npy", queries)
    script = "print(nk.load('model.nk').predict(np.load('queries.npy')).tolist())"
    assert without_a_gpu(script, tmp_path).stdout.strip() == str(expected.argmax(axis=1).tolist())


def without_a_gpu(script, folder=None):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", "import numpy as np, nearkin as nk\n" + script]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )


def test_a_small_search_stays_on_the_cpu(monkeypatch):
    monkeypatch.undo()
    rows, queries = rows_and_queries(np.random.default_rng(0), "gaussian", 600, 5, 12)
    index = nk.Index(rows, device="cuda")
    monkeypatch.setattr(algorithm_of(index), "shortlist", None)
    oracle.assert_nearest(index.search(queries, 3), oracle.distances(queries, rows), 3)


def test_no_gpu_is_a_clear_error():
    assert (
        "needs a GPU, and PyTorch sees 0" in without_a_gpu("nk.Index([[0]], device='cuda')").stderr
    )


@pytest.fixture
def cards(monkeypatch):
    """Pretend to have a T4 and an A100, of which the second is current on this thread only."""
    this_thread = threading.current_thread()
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    for name, function in {
        "device_count": lambda: 2,
        "current_device": lambda: int(threading.current_thread() is this_thread),
        "get_device_capability": lambda device: (7, 5) if device == "cuda:0" else (8, 0),
        "get_device_name": lambda device: "Tesla T4" if device == "cuda:0" else "A100",
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)


def test_what_triton_cannot_serve_is_refused(cards, monkeypatch):
    with pytest.raises(RuntimeError, match=r"capability 8\.0 or more.*Tesla T4 has 7\.5"):
        nk.Index([[0]], device="cuda:0")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match="needs a C compiler"):
        nk.Index([[0]], device="cuda:1")


def test_an_index_stays_on_the_card_that_was_current_when_it_was_made(cards, monkeypatch):
    from nearkin.algorithms.gpu import algorithm as gpu

    devices = []

    def recording(rows, params, device, build_on_cpu):
        devices.append(device)
        return build_on_cpu()

    monkeypatch.setattr(gpu, "GpuScan", recording)
    rows = np.random.default_rng(0).random((9000, 2))
    index = nk.Index(rows[:3000], device="cuda")
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(index.add, rows[3000:]).result()
    assert len(devices) > 1
    assert set(devices) == {"cuda:1"}


def test_one_compiled_kernel_serves_all_sizes_on_tensor_cores_without_spills():
    result = without_a_gpu("import gpu_compilation; gpu_compilation.main()", Path(__file__).parent)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        f"sm_{capability}: 1 kernel, {instruction}, 0 bytes of stack"
        for capability, instruction in [
            (80, "mma.sync"),
            (86, "mma.sync"),
            (89, "mma.sync"),
            (90, "wgmma"),
            (100, "tcgen05.mma"),
            (120, "mma.sync"),
        ]
    ]
