"""Exact search on a GPU against chunked float32 ``torch.cdist`` and ``topk``.

It needs nothing but nearkin with its gpu extra: ``python benchmarks/gpu.py``.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import nearkin as nk
from nearkin.algorithms.devices import is_interpreted

_TARGET = 5


def mixture(n_rows: int, n_columns: int) -> np.ndarray:
    """Draw clusters whose variance decays over the columns, as that of embeddings does."""
    rng, spreads = np.random.default_rng(0), np.arange(1, n_columns + 1, dtype=np.float32) ** -0.4
    centres = rng.standard_normal((256, n_columns), np.float32)
    return (
        rng.standard_normal((n_rows, n_columns), np.float32)
        + 0.7 * centres[rng.integers(0, 256, n_rows)]
    ) * spreads


def best_time(run: Callable[[], Any], n_rounds: int) -> tuple[float, Any]:
    """Time a call that ends with its results on the host, after one round to warm up."""
    times = []
    for _ in range(1 + n_rounds):
        start, result = time.perf_counter(), run()
        times.append(time.perf_counter() - start)
    return min(times[1:]), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("rows", 1_000_000), ("columns", 384), ("queries", 10_000), ("rounds", 5):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    data = mixture(sizes.rows + sizes.queries, sizes.columns)
    start, index = time.perf_counter(), nk.Index(data[: sizes.rows], device="cuda")
    name = "Triton's interpreter" if is_interpreted() else torch.cuda.get_device_name()
    print(f"{name}; built in {time.perf_counter() - start:.2f} s")
    rows, queries = (
        torch.from_numpy(data)
        .to("cpu" if is_interpreted() else "cuda")
        .split([sizes.rows, sizes.queries])
    )
    torch.set_float32_matmul_precision("highest")

    def chunked(k: int, size: int) -> Any:
        return torch.cat(
            [torch.cdist(part, rows).topk(k, largest=False).indices for part in queries.split(size)]
        ).cpu()

    on_cpu = nk.Index(data[: sizes.rows], copy=False)
    for k in 10, 100:
        ours, found = best_time(lambda k=k: index.search(queries, k), sizes.rounds)
        np.testing.assert_array_equal(found, on_cpu.search(queries, k))
        theirs = min(
            best_time(lambda k=k, size=size: chunked(k, size), sizes.rounds)[0]
            for size in (256, 1024, 2048)
        )
        verdict = "met" if theirs / ours >= _TARGET else "MISSED"
        print(
            f"k={k}: nearkin {ours:.3f} s, cdist and topk {theirs:.3f} s: {theirs / ours:.1f} "
            f"times; at least {_TARGET}: {verdict}"
        )


if __name__ == "__main__":
    main()
