"""Any run of edits, saves and filtered searches of an `Index` equals the oracle's."""

import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import oracle
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from scipy import sparse

import nearkin as nk
from nearkin.index.core import edits

# The metric, the algorithm, and how rows are given.
SETUPS = [
    ("euclidean", "auto", "f8"),
    ("euclidean", "va_file", "u1"),
    ("cosine", "va_file", "f2"),
    ("inner_product", "auto", "f8"),
    ("correlation", "auto", "f8"),
    ("hamming", "auto", "packed"),
    ("cosine", "auto", "sparse"),
]
SEEDS = st.integers(0, 2**16)
SIZES = st.sampled_from([1, 1, 3, 40, 2200])
N_COLUMNS = 16


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    """Fill journals, and start and finish merges on another thread, within a short run."""
    limits = {"_MAX_JOURNAL_ROWS": 12, "MAX_WORK": 5000, "_MIN_DUE": 16, "_MAX_CATCH_UP": 10}
    for name, value in limits.items():
        monkeypatch.setattr(edits, name, value)


class Edits(RuleBasedStateMachine):
    """Edits an index, and keeps its rows in plain arrays, in the order of their first addition."""

    @initialize(
        setup=st.sampled_from(SETUPS),
        id_kind=st.sampled_from(["none", "numbers", "text"]),
        n_tags=st.sampled_from([2, 5, 300]),
        size=st.sampled_from([0, 30, 2500]),
        seed=SEEDS,
    )
    def start(self, setup, id_kind, n_tags, size, seed):
        self.metric, algorithm, self.form = setup
        self.id_kind, self.n_tags, self.n_added, self.free = id_kind, n_tags, 0, []
        self.rows, self.ids, self.tags = self.draw(np.random.default_rng(seed), size)
        self.index = nk.Index(
            self.given(self.rows),
            self.metric,
            {"packed": True} if self.form == "packed" else None,
            algorithm,
            **self.labels(self.ids, self.tags),
        )

    def draw_rows(self, rng, size):
        # Few columns vary, so that rows repeat and distances tie.
        varies = np.arange(N_COLUMNS) % 3 == 0
        return rng.integers(0, 2 if self.form == "packed" else 4, (size, N_COLUMNS)) * varies

    def draw(self, rng, size):
        numbers = np.arange(self.n_added, self.n_added + size)
        self.n_added += size
        ids = {
            "none": numbers,
            "numbers": numbers * 7919 % 100_003 - 50,
            "text": np.array([f"r{one * 7919 % 100_003}" for one in numbers], object),
        }[self.id_kind]
        if self.id_kind != "none" and self.free and size:
            ids[0] = self.free.pop()
        return self.draw_rows(rng, size), ids, rng.integers(0, self.n_tags, size)

    def labels(self, ids, tags):
        return {"ids": None if self.id_kind == "none" else ids, "tags": tags}

    def given(self, rows):
        if self.form == "packed":
            return np.packbits(rows, axis=1)
        return sparse.csr_array(rows) if self.form == "sparse" else rows.astype(self.form)

    def some(self, rng, size):
        return rng.permutation(len(self.ids))[:size]

    @rule(size=SIZES, seed=SEEDS)
    def add(self, size, seed):
        rows, ids, tags = self.draw(np.random.default_rng(seed), size)
        assert self.index.add(self.given(rows), **self.labels(ids, tags)).tolist() == ids.tolist()
        self.rows = np.vstack([self.rows, rows])
        self.ids, self.tags = np.append(self.ids, ids), np.append(self.tags, tags)

    @precondition(lambda self: len(self.ids))
    @rule(size=SIZES, seed=SEEDS)
    def update(self, size, seed):
        rng = np.random.default_rng(seed)
        at = self.some(rng, size)
        self.rows[at] = self.draw_rows(rng, len(at))
        self.index.update(self.ids[at], self.given(self.rows[at]))

    @precondition(lambda self: len(self.ids))
    @rule(size=SIZES, seed=SEEDS)
    def remove(self, size, seed):
        at = self.some(np.random.default_rng(seed), size)
        self.index.remove(self.ids[at])
        self.free.append(self.ids[at[0]])
        self.rows, self.ids, self.tags = (
            np.delete(one, at, 0) for one in (self.rows, self.ids, self.tags)
        )

    @precondition(lambda self: len(self.ids))
    @rule(size=SIZES, seed=SEEDS)
    def upsert(self, size, seed):
        rng = np.random.default_rng(seed)
        at = self.some(rng, size)
        rows, ids, tags = self.draw(rng, 0 if self.id_kind == "none" else rng.integers(3))
        self.rows[at], self.tags[at] = self.draw_rows(rng, len(at)), rng.integers(0, 2, len(at))
        at = np.append(at, len(self.ids) + np.arange(len(ids)))
        self.rows = np.vstack([self.rows, rows])
        self.ids, self.tags = np.append(self.ids, ids), np.append(self.tags, tags)
        at = np.roll(at, len(ids))  # The new rows come first.
        self.index.upsert(self.ids[at], self.given(self.rows[at]), self.tags[at])

    def nearest_ids(self, query, allowed):
        if not allowed.any():
            return []
        distances = oracle.distances(query, self.rows[allowed], self.metric)[0]
        return self.ids[allowed][np.argsort(distances, kind="stable")[:3]].tolist()

    @rule(seed=SEEDS, on_threads=st.booleans())
    def serve(self, seed, on_threads):
        """Edit row by row. Each search must see the rows as they were before an edit or after."""
        rng = np.random.default_rng(seed)
        query = self.draw_rows(rng, 1)
        index, kept = self.index, self.ids[self.some(rng, 400)]
        given = self.given(query)

        def expected():
            masks = np.ones(len(self.ids), bool), self.tags == 1, np.isin(self.ids, kept)
            return [self.nearest_ids(query, mask) for mask in masks]

        def search(**filters):
            try:
                return index.search(given, 3, **filters)[1][0].tolist()
            except ValueError:  # Fewer than three rows are left.
                return index.search(given, 3, ragged=True, **filters)[1][0].tolist()

        with ThreadPoolExecutor(2) as pool:
            for _ in range(30):
                before = expected()
                during = [pool.submit(search), pool.submit(search, tags=1)] if on_threads else []
                options = [self.add, self.add, self.update, self.remove, self.upsert]
                rng.choice(options if len(self.ids) else options[:1])(1, rng.integers(2**16))
                kept = kept[np.isin(kept, self.ids)]
                after = expected()
                assert [search(), search(tags=1), search(allow=kept)] == after
                for found, *answers in zip(during, before, after, strict=False):
                    assert found.result() in answers

    @rule(by_pickle=st.booleans())
    def save_and_load(self, by_pickle):
        if by_pickle:
            self.index = pickle.loads(pickle.dumps(self.index))
            return
        with tempfile.TemporaryDirectory() as folder:
            nk.save(self.index, Path(folder) / "index.nk")
            self.index = nk.load(Path(folder) / "index.nk")

    @rule(seed=SEEDS)
    def get(self, seed):
        assert self.index.ids.tolist() == self.ids.tolist()
        at = self.some(np.random.default_rng(seed), 20)
        found, expected = self.index.get(self.ids[at]), self.given(self.rows[at])
        np.testing.assert_array_equal(oracle.dense(found), oracle.dense(expected))

    def as_columns(self, masks):
        """Give masks of the rows the columns that `allow` takes; removed ids are allowed too."""
        if self.id_kind != "none":
            return masks
        columns = np.ones((len(masks), self.n_added), bool)
        columns[:, self.ids] = masks
        return columns

    def filters(self, rng, n_queries):
        """Yield the arguments of each kind of filter, and which rows each query may then find."""
        shares = rng.choice([0.01, 0.3, 0.9], (n_queries, 1))
        masks = rng.random((n_queries, len(self.ids))) < shares
        masks[n_queries // 3 :] = masks[-1]
        tags = rng.integers(0, self.n_tags + 1, n_queries)
        by_tag = self.tags == tags[:, None]
        yield {}, np.ones_like(masks)
        yield {"allow": self.ids[masks[0]]}, masks[:1]
        yield {"allow": self.as_columns(masks)[0]}, masks[:1]
        yield {"allow": self.as_columns(masks)}, masks
        yield {"allow": sparse.csr_array(self.as_columns(masks))}, masks
        yield {"tags": tags}, by_tag
        yield {"tags": 1}, self.tags == 1
        yield {"tags": tags, "allow": self.ids[masks[0]].tolist()}, by_tag & masks[0]

    @rule(n_queries=st.sampled_from([1, 3, 30]), k=st.sampled_from([1, 7]), seed=SEEDS)
    def search(self, n_queries, k, seed):
        rng = np.random.default_rng(seed)
        queries = self.draw_rows(rng, n_queries)
        matrix = oracle.distances(queries, self.rows, self.metric) if len(self.ids) else None
        matrix = np.empty((n_queries, 0)) if matrix is None else matrix
        radius = np.quantile(matrix, 0.02) if matrix.size else 1.0
        for arguments, allowed in self.filters(rng, n_queries):
            allowed = np.broadcast_to(allowed, matrix.shape)
            nearest = self.index.search(self.given(queries), k, ragged=True, **arguments)
            within = self.index.within(self.given(queries), radius, **arguments)
            for query in range(n_queries):
                own = matrix[[query]][:, allowed[query]], self.ids[allowed[query]]
                oracle.assert_nearest([part[query][None] for part in nearest], own[0], k, own[1])
                oracle.assert_within([part[[query]] for part in within], own[0], radius, own[1])


TestEdits = Edits.TestCase
TestEdits.settings = settings(
    max_examples=45,
    stateful_step_count=14,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
