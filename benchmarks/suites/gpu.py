"""Exact search on a GPU against chunked float32 ``torch.cdist`` and ``topk``.

It needs nothing but nearkin with its gpu extra: ``python -m benchmarks.suites.gpu``.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch

import nearkin as nk
from benchmarks.support.harness import race, report, seconds, timed

# Rows, columns, queries, k, metric, and the least speed-up.
_CASES = [
    (1_000_000, 384, 10_000, 10, "euclidean", 5),
    (1_000_000, 384, 10_000, 100, "euclidean", 5),
    (1_000_000, 384, 1000, 10, "euclidean", 2),
    (1_000_000, 384, 1, 10, "euclidean", 2),
    (5_000_000, 96, 10_000, 10, "euclidean", 5),
    (500_000, 1536, 10_000, 10, "cosine", 5),
    (100_000, 384, 10_000, 10, "cosine", 2),
    (100_000, 384, 1, 10, "cosine", 1),
    (10_000, 384, 100, 10, "cosine", 1),
]
_CHUNK_PAIRS = 1 << 28, 1 << 30, 1 << 31


def mixture(n_rows: int, n_columns: int) -> np.ndarray:
    """Draw clusters whose variance decays over the columns, as that of embeddings does."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        spreads = torch.arange(1, n_columns + 1) ** -0.4
        centres = torch.randn(256, n_columns)[torch.randint(256, (n_rows,))]
        return ((torch.randn(n_rows, n_columns) + 0.7 * centres) * spreads).cpu().numpy()


def _torch_search(rows: Any, queries: Any, k: int, metric: str, size: int) -> Any:
    """Search tensors on the card. Under cosine distance, the rows have length 1 already."""
    found = [
        (part @ rows.T).topk(k)
        if metric == "cosine"
        else torch.cdist(part, rows).topk(k, largest=False)
        for part in queries.split(size)
    ]
    return torch.cat([part.indices for part in found]).cpu()


def _race_case(
    n_rows: int, n_columns: int, n_queries: int, k: int, metric: str, target: int, n_jobs: Any
) -> None:
    rows, queries = np.split(mixture(n_rows + n_queries, n_columns), [n_rows])
    index, built = timed(partial(nk.Index, rows, metric, device="cuda", n_jobs=n_jobs))
    on_cpu = nk.Index(rows, metric, copy=False).search(queries[::10], k)
    np.testing.assert_array_equal([part[::10] for part in index.search(queries, k)], on_cpu)

    rows, queries = (torch.from_numpy(part).cuda() for part in (rows, queries))
    if metric == "cosine":
        rows = torch.nn.functional.normalize(rows)
    peers = {
        str(pairs): partial(_torch_search, rows, queries, k, metric, pairs // n_rows)
        for pairs in _CHUNK_PAIRS
    }
    times = race({"nearkin": partial(index.search, queries, k), **peers})
    times = {"nearkin": times.pop("nearkin"), "torch": min(times.values()), "build": built}
    work = f"{n_rows:,} x {n_columns}, {n_queries:,} queries, k={k}, {metric}"
    report(work, seconds(times), times["torch"] / times["nearkin"], at_least=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, help="the number of CPU threads; all by default")
    n_jobs = parser.parse_args().jobs
    print(torch.cuda.get_device_name(), flush=True)
    torch.set_float32_matmul_precision("highest")
    for case in _CASES:
        _race_case(*case, n_jobs)


if __name__ == "__main__":
    main()
