"""A model file holds what a search reads, and nothing of a removed row."""

import gc
import pickle
import tracemalloc

import numpy as np
import oracle
import pytest
from algorithm_helpers import algorithm_of, manifold, recall_of, snapshot_of

import nearkin as nk
from nearkin.algorithms.graph import nodes
from nearkin.algorithms.va_file import algorithm as va_file
from nearkin.index.core import stored
from nearkin.storage import container

ROWS, QUERIES = manifold(12_000, 160), manifold(200, 160, seed=1)
BYTES = np.clip(8 * ROWS + 128, 0, 255).astype(np.uint8)
KINDS = {
    "graph": (ROWS, {"algorithm": "graph", "recall": 0.9}),
    "graph of bytes": (BYTES, {"algorithm": "graph", "recall": 0.9}),
    "few bits": (ROWS, {"algorithm": "graph", "recall": 0.9, "memory": 80 * len(ROWS)}),
    "exact": (ROWS, {"algorithm": "va_file"}),
    "exact on bytes": (BYTES, {"algorithm": "va_file"}),
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Treat these few rows as a large index's."""
    monkeypatch.setattr(va_file, "MIN_STORED_VALUES", 1)
    monkeypatch.setattr(stored, "_MIN_LAZY_VALUES", 1)
    monkeypatch.setattr(container, "_MIN_MAPPED_BYTES", 1 << 12)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "index.nk"


def queries_for(rows):
    return QUERIES if rows.dtype == np.float32 else 8 * QUERIES + 128


def refuse(*arguments, **keywords):
    raise AssertionError("It was built again.")


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_index_holds_little_of_its_own(kind, path):
    rows, arguments = KINDS[kind]
    nk.save(index := nk.Index(rows, **arguments), path)
    nk.load(path, mmap=True)
    tracemalloc.start()
    loaded = nk.load(path, mmap=True)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 12 * len(rows)
    queries = queries_for(rows)
    np.testing.assert_equal(loaded.search(queries, 10), index.search(queries, 10))
    loaded.remove([0])
    (new,) = loaded.add(queries[:1])
    loaded.add(queries[1:] + 1e-3)
    assert loaded.search(queries[0], 1)[1] == new


@pytest.mark.parametrize("kind", KINDS)
def test_a_removal_is_saved_without_a_rebuild_or_a_trace(kind, path, monkeypatch):
    rows, arguments = KINDS[kind]
    removed = np.arange(0, len(rows), 7)
    index = nk.Index(rows := rows.copy(), copy=False, **arguments)
    index.remove(removed)
    monkeypatch.setattr(nodes, "_partition", refuse)
    nk.save(index, path)
    first = path.read_bytes()

    # Neither the removed rows nor anything that the build computed from them may reach the file.
    rows[removed] = 77
    search = algorithm_of(index)
    if not search.is_exact:
        graph = search.approximate.nodes
        for array in graph.geometry.quantizer.scaler.center, graph.geometry.quantizer.axes:
            array[:] = 0.5
        parts = graph.codes.parts if graph.layout.degree else [graph.codes[:2]]
        for table in *graph.centroids.codes, *(one for part in parts for one in part):
            table.base[...] = 1
    nk.save(index, path)
    assert path.read_bytes() == first

    ids = np.delete(np.arange(len(rows)), removed)
    for loaded in nk.load(path, mmap=True), pickle.loads(pickle.dumps(index)):
        recall = recall_of(loaded, queries_for(rows), rows[ids], 10, ids=ids)
        assert recall > arguments.get("recall", 1) - 0.01
        np.testing.assert_array_equal(loaded.get(ids), rows[ids])


@pytest.mark.parametrize("kind", ["graph", "few bits", "exact"])
def test_updated_rows_are_saved_beside_the_structure(kind, path, monkeypatch):
    rows, arguments = KINDS[kind]
    index, rows = nk.Index(rows, **arguments), rows.astype(np.float64)
    ids = np.arange(5, 3000, 5)
    rows[ids] = manifold(len(ids), 160, seed=2) + np.float64(1e-9)
    index.update(ids, rows[ids])
    monkeypatch.setattr(nodes, "build_edges", refuse)
    nk.save(index, path)
    loaded = nk.load(path, mmap=True)
    np.testing.assert_array_equal(loaded.ids, np.arange(len(rows)))
    np.testing.assert_array_equal(loaded.get(loaded.ids), rows)
    assert recall_of(loaded, QUERIES, rows, 10) > arguments.get("recall", 1) - 0.01


@pytest.mark.parametrize(
    "arguments",
    [
        {"algorithm": "va_file"},
        {"algorithm": "va_file", "metric": "manhattan"},
        {"algorithm": "graph", "recall": 0.9},
        {"memory": 60 * len(BYTES)},
        {"algorithm": "graph", "recall": 0.9, "memory": 250 * len(BYTES)},
    ],
)
def test_an_index_of_bytes_opens_after_it_was_given_floats(arguments, path):
    index, queries = nk.Index(BYTES, **arguments), queries_for(BYTES)
    index.add(queries[:3])
    nk.save(index, path)
    loaded, rows = nk.load(path, mmap=True), np.vstack([BYTES, queries[:3]])
    np.testing.assert_array_equal(loaded.get(loaded.ids), rows)
    distances = oracle.distances(queries[:50], rows, arguments.get("metric", "euclidean"))
    is_right = loaded.search(queries[:50], 10)[0] <= np.sort(distances)[:, [9]]
    assert is_right.mean() >= arguments.get("recall", 1)
    held = sum(segment.max_bytes for segment in snapshot_of(loaded).segments)
    assert held <= arguments.get("memory", np.inf)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("is_built_on_disk", [False, True])
def test_a_graph_of_repeated_rows_opens_however_it_was_built(is_built_on_disk, mmap, path):
    rows = ROWS[np.arange(9000) % 3000]
    np.save(path.with_suffix(".npy"), rows)
    given = np.load(path.with_suffix(".npy"), mmap_mode="r" if is_built_on_disk else None)
    index = nk.Index(given, algorithm="graph", recall=0.9, copy=False)
    index.remove([*range(100), 3000, 6000])
    nk.save(index, path)
    ids = index.ids
    assert recall_of(nk.load(path, mmap=mmap), QUERIES, rows[ids], 10, ids=ids) > 0.89


def test_codes_that_were_laid_out_for_another_cpu_are_made_again(path, monkeypatch):
    state = nk.Index(ROWS, algorithm="va_file").__getstate__()
    codes = state["segments"][0][1]
    codes["tile_form"], codes["tables"] = (8, 64, 2), [table[:1] for table in codes["tables"]]
    index = object.__new__(nk.Index)
    index.__setstate__(state)
    oracle.assert_nearest(index.search(QUERIES[:20], 5), oracle.distances(QUERIES[:20], ROWS), 5)
    codes["tile_form"] = va_file._TILE_FORM
    with pytest.raises(ValueError, match="stored VA-file"):
        index.__setstate__(state)


def test_infinite_stats_give_no_candidate_to_the_spare_queries_of_a_tile(monkeypatch):
    state = nk.Index(ROWS, "manhattan", algorithm="va_file").__getstate__()
    codes = state["segments"][0][1]
    panels, stats, *others = codes["tables"]
    codes["tables"] = [panels, np.full_like(stats, np.inf), *others]
    index = object.__new__(nk.Index)
    index.__setstate__(state)
    shortlists = []

    def open_shortlist(*sizes, empty=va_file.Shortlist.empty):
        shortlists.append(shortlist := empty(*sizes))
        shortlist.counts[:], shortlist.code_bounds[:], shortlist.upper_limits[:] = 0, np.inf, np.inf
        return shortlist

    monkeypatch.setattr(va_file.Shortlist, "empty", open_shortlist)
    index.search(QUERIES[:4], 3)
    np.testing.assert_array_equal(shortlists[0].upper_limits[4:], [np.inf, np.inf])


def test_damage_anywhere_in_a_file_of_many_chunks_is_detected(path, monkeypatch):
    monkeypatch.setattr(container, "_MAX_SHA_BYTES", 1 << 10)
    monkeypatch.setattr(container, "_CHUNK_BYTES", 1 << 10)
    nk.save(nk.Index(ROWS[:10]), path)
    whole = path.read_bytes()
    assert len(nk.load(path)) == 10
    swapped = whole[:2048] + whole[3072:4096] + whole[2048:3072] + whole[4096:]
    places = [*range(12, len(whole), 97), len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in swapped, whole[:-1024], *flipped:
        path.write_bytes(damaged)
        with pytest.raises(nk.ModelFileError, match="damaged"):
            nk.load(path, mmap=True)
