"""Approximate search: the recall reached, and speed at a recall against the other libraries."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nearkin as nk
from benchmarks.support.data import Workload, load
from benchmarks.support.harness import K, race, report, seconds, timed, traced
from benchmarks.support.peers import CORES
from benchmarks.support.recall_curves import Curve, Search, measure_curve, recall_judge, speed_at

FIGURE = Path(__file__).parents[2] / "docs" / "recall.svg"
SETS = ("embeddings", "fashion")


def _ours(workload: Workload, algorithm: str, recall: float) -> nk.Index:
    return nk.Index(workload.rows, workload.metric, algorithm=algorithm, recall=recall)


def _symphony(workload: Workload) -> dict[int, Search]:
    from rabitqlib import SymqgIndex

    index = SymqgIndex(workload.rows.shape[1], seed=0)
    index.add(workload.rows, num_threads=CORES)
    return {
        ef: lambda ef=ef: index.search(workload.queries, K, ef, num_threads=CORES)[0]
        for ef in (10, 14, 18, 22, 28, 34, 45, 70, 110)
    }


def _hnswlib(workload: Workload) -> dict[int, Search]:
    import hnswlib

    index = hnswlib.Index("ip" if workload.metric == "cosine" else "l2", workload.rows.shape[1])
    index.init_index(len(workload.rows), M=16, ef_construction=100)
    index.add_items(workload.rows, num_threads=CORES)

    def search(ef: int) -> np.ndarray:
        index.set_ef(ef)
        return index.knn_query(workload.queries, K, num_threads=CORES)[0].astype(np.int64)

    return {ef: partial(search, ef) for ef in (10, 15, 22, 32, 45, 65, 130)}


def _faiss_lsh(workload: Workload, bits: int) -> dict[int, Search]:
    import faiss

    index = faiss.IndexRefineFlat(faiss.IndexLSH(workload.rows.shape[1], bits, True, True))
    index.train(workload.rows[:: len(workload.rows) // 20_000])
    index.add(workload.rows)

    def search(factor: int) -> np.ndarray:
        index.k_factor = factor
        return index.search(workload.queries, K)[1]

    return {factor: partial(search, factor) for factor in (2, 4, 7, 12, 24)}


def _draw(curves: dict[str, dict[str, Curve]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((9, 3.8), layout="constrained")
    colours = "#0072B2", "#56B4E9", "#D55E00", "#E69F00", "#777777"
    for ax, (name, own) in zip(
        figure.subplots(1, len(curves), sharey=True), curves.items(), strict=True
    ):
        for (label, curve), colour, marker in zip(own.items(), colours, "oos^v", strict=True):
            ax.plot(
                *zip(*sorted(curve), strict=True),
                color=colour,
                marker=marker,
                markersize=4,
                label=label,
            )
        ticks = [5_000, 10_000, 20_000, 50_000, 100_000, 200_000]
        ax.set(title=name, xlabel=f"recall at k={K}", xlim=(0.8, 1), yscale="log")
        ax.set_yticks(ticks, [f"{tick:,}" for tick in ticks])
        ax.minorticks_off()
        ax.grid(alpha=0.3)
    figure.axes[0].set_ylabel(f"queries a second, {CORES} cores")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nearkin"}):
        figure.savefig(FIGURE, metadata={"Date": None, "Creator": None})


def _our_curve(
    name: str, workload: Workload, algorithm: str, judges: dict[int, Any]
) -> dict[float, tuple[float, float]]:
    """Report the recalls reached, and give a point of the curve for each recall asked for."""
    points, shortfalls = {}, []
    for asked in 0.8, 0.9, 0.95, 0.99:
        index = _ours(workload, algorithm, asked)
        reached = {k: judge(index.search(workload.queries, k)[1]) for k, judge in judges.items()}
        shortfalls += [asked - one for one in reached.values()]
        print(
            f"  {algorithm}, asking {asked}:",
            ", ".join(f"{one:.3f} at k={k}" for k, one in reached.items()),
        )
        (points[asked],) = measure_curve(
            [lambda index=index: index.search(workload.queries, K)[1]], judges[K], 5
        )
    report(
        f"{name}, {algorithm}: worst shortfall in recall, %", "", 100 * max(shortfalls), at_most=0.5
    )
    return points


def _report_speed(work: str, point: tuple[float, float], theirs: Curve, at_least: float) -> None:
    (recall, speed), their_speed = point, speed_at(theirs, point[0])
    report(
        work,
        f"{speed:,.0f} and {their_speed:,.0f} a second at {recall:.3f}",
        speed / their_speed,
        at_least=at_least,
    )


def recall() -> None:
    """`graph` and `lsh` against SymphonyQG, hnswlib and faiss; draws docs/recall.svg."""
    curves = {}
    for name in SETS:
        workload = load(name)
        judges = {k: recall_judge(workload, k) for k in (1, K, 100)}
        graph, lsh = (
            _our_curve(name, workload, algorithm, judges) for algorithm in ("graph", "lsh")
        )
        builds = race({"nearkin": partial(_ours, workload, "graph", 0.95)})
        curves[name] = own = {
            "nearkin graph": list(graph.values()),
            "nearkin lsh": list(lsh.values()),
        }
        for peer, build, target in ("SymphonyQG", _symphony, 1.5), ("hnswlib", _hnswlib, 3):
            searches, builds[peer] = timed(partial(build, workload))
            own[peer] = measure_curve(searches.values(), judges[K], 3)
            _report_speed(f"{name}, graph over {peer}", graph[0.95], own[peer], target)
        report(
            f"{name}, graph build over the faster peer's",
            seconds(builds),
            builds["nearkin"] / min(list(builds.values())[1:]),
            at_most=1 / 3,
        )
        peak = traced(partial(_ours, workload, "graph", 0.95))[1]
        report(
            f"{name}, graph's peak memory over the data",
            f"{peak / 1e6:.0f} MB",
            peak / workload.rows.nbytes,
            at_most=2.5,
        )
        by_bits = [
            measure_curve(_faiss_lsh(workload, bits).values(), judges[K], 1)
            for bits in (256, 512, 1024)
        ]
        own["faiss LSH"] = max(by_bits, key=lambda curve: speed_at(curve, lsh[0.9][0]))
        _report_speed(f"{name}, lsh over faiss", lsh[0.9], own["faiss LSH"], 2)
    _draw(curves)


SUITES = [recall]
