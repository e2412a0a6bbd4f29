"""Cells of nearby rows, and dense int8 products against them.

They give the build its candidate neighbours, a search its entry points, and both their locality.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin._utils.arrays import Floats32
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.algorithms.panels import write_panels
from nearkin.algorithms.quantization.approx_codes import (
    BIAS,
    OFFSET,
    SQUARE,
    STEP,
    Sketch,
    dot_sketch,
    picked,
)
from nearkin.simd.across import first_bits, lowest_bit, row_bits
from nearkin.simd.byte_ops import add_byte_products
from nearkin.simd.compiler import kernel
from nearkin.simd.cpu import FLOAT32_LANES, TILE_REGISTERS
from nearkin.simd.lanes import convert, filled, maximum, minimum
from nearkin.simd.loads import aligned_zeros, load, load_column, round_up, store
from nearkin.simd.ranking import (
    NO_KEY,
    TAG_BITS,
    Keys,
    empty_keys,
    insert_key,
    make_key,
    score_of,
)

Numbers = NDArray[np.int64]

_PANEL_ROWS = FLOAT32_LANES * TILE_REGISTERS
_TILE = 6
_LIMIT = 3  # In a tile's facts, the score to beat takes the place of the noise.
MAX_SPAN = 1024  # Where codes cannot tell rows apart, a cell may be huge.
_CELL_ROWS = 256
_TRAINING_ROWS_PER_CELL, _TRAINING_ROUNDS = 24, 3


class Panels(NamedTuple):
    """Codes transposed for tiles."""

    words: NDArray[np.int32]  # (panel, word, row)
    facts: Floats32

    @classmethod
    def of(cls, sketch: Sketch) -> "Panels":
        """Transpose a sketch."""
        n_rows, whole = len(sketch.words), len(sketch.words) // _PANEL_ROWS * _PANEL_ROWS
        last = picked(
            sketch, np.minimum(np.arange(whole, round_up(n_rows, _PANEL_ROWS)), n_rows - 1)
        )
        arrays = []
        for table, rest in zip(sketch, last, strict=True):
            arrays.append(
                aligned_zeros((-(-n_rows // _PANEL_ROWS), table.shape[1], _PANEL_ROWS), table.dtype)
            )
            write_panels(arrays[-1], 0, table[:whole])
            write_panels(arrays[-1], whole, rest)
        return cls(*arrays)


@kernel
def _scan(
    panels: Panels,
    spans: Numbers,
    probes: Sketch,
    askers: Numbers,
    keys: Keys,
    tile: Sketch,
    scores: Floats32,
) -> None:
    """For each span (first row, stop, first asker, stop), offer its rows to its askers' lists."""
    depth, last = panels.words.shape[1], keys.shape[1] - 1
    for span in range(spans.shape[0]):
        start, stop = spans[span, 0], spans[span, 1]
        for first in range(spans[span, 2], spans[span, 3], _TILE):
            for slot in range(_TILE):
                asker = askers[minimum(first + slot, spans[span, 3] - 1)]
                for word in range(0, depth, FLOAT32_LANES):
                    store(
                        tile.words,
                        slot * depth + word,
                        load(probes.words, asker * depth + word, FLOAT32_LANES),
                    )
                store(tile.facts, slot * 4, load(probes.facts, asker * 4, 4))
                is_spare = first + slot >= spans[span, 3]
                tile.facts[slot, _LIMIT] = -np.inf if is_spare else score_of(keys[asker, last])
            for panel in range(start // _PANEL_ROWS, -(-stop // _PANEL_ROWS)):
                dots = filled(np.int32(0), _TILE, _PANEL_ROWS)
                for word in range(depth):
                    rows = load(panels.words, (panel * depth + word) * _PANEL_ROWS, _PANEL_ROWS)
                    dots = add_byte_products(
                        dots, rows, load_column(tile.words, word, depth, _TILE)
                    )
                at, origin = panel * 4 * _PANEL_ROWS, panel * _PANEL_ROWS
                gaps = convert(dots, np.float32) - load(
                    panels.facts, at + BIAS * _PANEL_ROWS, _PANEL_ROWS
                )
                gaps = (gaps - load_column(tile.facts, BIAS, 4, _TILE)) * load(
                    panels.facts, at + STEP * _PANEL_ROWS, _PANEL_ROWS
                )
                gaps = gaps * (load_column(tile.facts, STEP, 4, _TILE) * -2.0) + load(
                    panels.facts, at + SQUARE * _PANEL_ROWS, _PANEL_ROWS
                )
                gaps = maximum(gaps + load_column(tile.facts, SQUARE, 4, _TILE), 0.0)
                store(scores, 0, gaps, _PANEL_ROWS)
                inside = first_bits(stop - origin) & ~first_bits(maximum(start - origin, 0))
                bits = row_bits(gaps < load_column(tile.facts, _LIMIT, 4, _TILE))
                for slot in range(_TILE):
                    passed = bits[slot] & inside
                    if passed:
                        asker = askers[first + slot]
                        while passed:
                            lane = lowest_bit(passed)
                            passed &= passed - 1
                            insert_key(keys, asker, make_key(scores[slot, lane], origin + lane))
                        tile.facts[slot, _LIMIT] = score_of(keys[asker, last])


def scan_spans(panels: Panels, spans: Numbers, probes: Sketch, askers: Numbers, keys: Keys) -> None:
    """Rank runs of rows for the probes that ask for each, into those probes' lists of keys."""
    tile = Sketch(
        aligned_zeros((_TILE, panels.words.shape[1]), np.int32), np.empty((_TILE, 4), np.float32)
    )
    _scan(
        panels, spans, probes, askers, keys, tile, aligned_zeros((_TILE, _PANEL_ROWS), np.float32)
    )


def scan_asked(panels: Panels, spans: Numbers, asked: Numbers, probes: Sketch, keys: Keys) -> None:
    """Rank, for each probe, the spans (first row, stop) that its row of `asked` numbers."""
    for turn in asked[:, :1], asked[:, 1:]:  # The nearest span first sets a tight limit.
        order = np.argsort(turn.astype(np.min_scalar_type(len(spans))), axis=None, kind="stable")
        sizes = np.bincount(turn.ravel())
        (used,) = np.nonzero(sizes)
        ends = np.cumsum(sizes[used])
        table = np.column_stack([spans[used], ends - sizes[used], ends])
        scan_spans(panels, table, probes, order // max(turn.shape[1], 1), keys)


def scan_all(
    panels: Panels, n_rows: int, probes: Sketch, count: int, n_jobs: int | None = 1
) -> Keys:
    """Give the keys of each probe's nearest rows, up to `count`."""
    keys = empty_keys(len(probes.words), count)

    def scan(block: slice) -> None:
        spans = np.array([[0, n_rows, 0, block.stop - block.start]])
        scan_spans(panels, spans, probes, np.arange(block.start, block.stop), keys)

    run_each(scan, balanced_blocks(len(keys), 1024, 4096, n_jobs), n_jobs)
    # A row whose score overflows is never listed; the first stands in for it.
    return np.where(keys == NO_KEY, keys & ~TAG_BITS, keys)[:, : min(count, n_rows)]


@kernel
def _add_up(
    code_bytes: NDArray[np.int8], facts: Floats32, order: Numbers, starts: Numbers, means: Floats32
) -> None:
    for cell in range(means.shape[0]):
        for slot in range(starts[cell], starts[cell + 1]):
            row = order[slot]
            step = facts[row, STEP] / np.float32(starts[cell + 1] - starts[cell])
            for column in range(means.shape[1]):
                means[cell, column] += np.float32(code_bytes[row, column] - OFFSET) * step


class Centres:
    """The mean of each cell."""

    def __init__(self, sketch: Sketch, width: int, order: Numbers, starts: Numbers) -> None:
        means = aligned_zeros((len(starts) - 1, width), np.float32)
        _add_up(sketch.words.view(np.int8), sketch.facts, order, starts, means)
        self._means, self.count = dot_sketch(means), len(means)
        self._panels = Panels.of(self._means)

    def chain(self) -> None:
        """Renumber the cells so that each tends to lie near the one before."""
        nearest, order, waiting = (
            self.nearest(self._means, 16) & TAG_BITS,
            [0],
            dict.fromkeys(range(1, self.count)),
        )
        while waiting:
            order.append(
                next((cell for cell in nearest[order[-1]] if cell in waiting), next(iter(waiting)))
            )
            del waiting[order[-1]]
        self._means = picked(self._means, np.array(order))
        self._panels = Panels.of(self._means)

    def nearest(self, probes: Sketch, count: int, n_jobs: int | None = 1) -> Keys:
        """Give the keys of each probe's nearest cells, up to `count`."""
        return scan_all(self._panels, self.count, probes, count, n_jobs)


def grouped(homes: Keys) -> tuple[Numbers, Numbers]:
    """Order rows by the tags of their keys and then by score; give where each group starts too."""
    order = np.argsort((homes & TAG_BITS) << 32 | homes >> 32, kind="stable")
    sizes = np.bincount(homes & TAG_BITS)
    return order, np.concatenate([[0], np.cumsum(sizes[sizes > 0])])


def train_centres(
    sketch: Sketch, width: int, rows: Numbers, rng: np.random.Generator, n_jobs: int | None
) -> Centres:
    """Run a few rounds of k-means on a sample of some rows."""
    n_rows = len(rows)
    n_cells = -(-n_rows // max(_CELL_ROWS, int(0.35 * n_rows**0.5)))
    sample = picked(
        sketch, rng.choice(rows, min(n_rows, _TRAINING_ROWS_PER_CELL * n_cells), replace=False)
    )
    centres = Centres(sample, width, np.arange(n_cells), np.arange(n_cells + 1))
    for _ in range(_TRAINING_ROUNDS):
        centres = Centres(sample, width, *grouped(centres.nearest(sample, 1, n_jobs)[:, 0]))
    centres.chain()
    return centres
