"""Own ids and tags, their tables, `update`, `get`, and one query of one dimension."""

import copy
import pickle
from collections import deque

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import nearkin as nk
from nearkin.index.labels.tables import IdTable


def letters():
    return nk.Index([[0], [1], [2]], ids=["a", "b", "c"], tags=["x", "y", "x"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: index.add([[5], [6]], ids=["d", "d"], tags=["x"] * 2), "'d' is given more"),
        (lambda index: index.add([[5], [6]], ids=["d", "b"], tags=["x"] * 2), "'b' already"),
        (lambda index: index.add([[5]], tags=["x"]), "pass ids="),
        (lambda index: index.add([[5]], ids=["d"]), "pass tags="),
        (lambda index: index.add([[5]], ids=[4], tags=["x"]), "ids are text; got 4"),
        (lambda index: index.add([[5]], ids=["d"], tags=[4]), "tags are text; got 4"),
        (lambda index: index.add([[5]], ids=["d", "e"], tags=["x"]), "each of the 1 rows"),
        (lambda index: index.update(["a", "a"], [[5], [6]]), "'a' is given more"),
        (lambda index: index.update(["a", "z"], [[5], [6]]), "the id 'z'"),
        (lambda index: index.update(["a"], [[np.nan]]), "NaN"),
        (lambda index: index.remove(["a", "z"]), "the id 'z'"),
        (lambda index: index.remove(["a", "a"]), "'a' is given more"),
        (lambda index: index.remove([True, False, True]), "booleans"),
        (lambda index: index.get(["z"]), "the id 'z'"),
        (lambda index: index.get({"a", "b"}), "ids is a set"),
        (lambda index: index.update({"a", "b"}, [[5], [6]]), "ids is a set"),
        (lambda index: index.add([[5], [6]], ids={"d", "e"}, tags=["x"] * 2), "ids is a set"),
        (lambda index: index.search([[0]], 1, allow=["z"]), "the id 'z'"),
    ],
)
def test_a_bad_id_is_named_and_changes_nothing(edit, message):
    index = letters()
    with pytest.raises(ValueError, match=message):
        edit(index)
    assert index.ids.tolist() == ["a", "b", "c"]
    assert index.get(index.ids).tolist() == [[0], [1], [2]]
    assert index.add([[5]], ids=["d"], tags=["x"]).tolist() == ["d"]


@pytest.mark.parametrize(
    "ids", [[1, "a"], [1.5, 2], [1, None], [np.nan, 1], [-1, 2**63], [[1], [2]], [2**64, 1]]
)
def test_ids_are_all_whole_numbers_or_all_text(ids):
    with pytest.raises(ValueError, match="ids"):
        nk.Index([[0], [1]], ids=ids)


@pytest.mark.parametrize(
    "ids",
    [
        [2**63 + 1, 5],
        [-7, 2**62 + 1],
        pd.Series(["p", "q"], [5, 3]),
        pd.Series(["p", "q"], dtype="category"),
        np.array(["007", "7"]),
        np.array([3.0, 1.0]),
    ],
    ids=range(6),
)
def test_ids_come_back_as_they_were_given(ids, tmp_path):
    nk.save(nk.Index([[0], [1]], ids=ids), tmp_path / "index.nk")
    index = nk.load(tmp_path / "index.nk")
    for _ in range(12):  # Later calls are prepared.
        assert index.search(np.zeros(1), 2)[1].tolist() == list(ids)
    assert index.get(list(ids)[1]).tolist() == [1]


def test_ids_may_be_arrow_values_and_views_or_a_set_where_order_does_not_matter():
    ids = pa.array(["a", "b", "c"])
    index = nk.Index([[0], [1], [2]], ids=ids, tags={1: "x", 2: "y", 3: "x"}.values())
    assert index.get(ids[1]).tolist() == [1]
    assert index.search([0], 1, {"b": 1, "c": 1}.keys(), tags=pa.scalar("x"))[1].tolist() == ["c"]
    index.remove({"a", "c"})
    assert index.ids.tolist() == ["b"]


@pytest.mark.parametrize(("first", "later"), [(5, 2**63 + 1), (np.uint64(5), -7)])
def test_later_ids_and_tags_may_need_the_other_sign(first, later):
    index = nk.Index([[0]], ids=np.array([first]), tags=np.array([first]))
    assert not len(index.search([0], 1, tags=later, ragged=True)[1])
    index.add([[1]], ids=[later], tags=[later])
    for own in index, pickle.loads(pickle.dumps(index)):
        assert own.ids.tolist() == [5, later]
        assert own.search([0], 1, tags=later)[1].tolist() == [later]
    clashing = -1 if later > 0 else 2**63
    for ids, tags in (clashing, 6), (6, clashing):
        with pytest.raises(ValueError, match="no 64-bit type"):
            index.add([[2]], ids=ids, tags=tags)
    assert len(index) == 2


def test_an_update_keeps_a_rows_place_among_ties():
    index = letters()
    index.update("a", [2])
    assert index.search([2], 2, tags="x")[1].tolist() == ["a", "c"]
    index.remove("a")
    index.add([2], ids="a", tags="x")
    assert index.search([2], 2, tags="x")[1].tolist() == ["c", "a"]


def test_a_removed_rows_id_and_tag_and_an_old_row_are_in_no_file(tmp_path):
    old = np.float64(123.456789)
    index = nk.Index([[0], [old], [2]], ids=["secret-id", "b", "c"], tags=["secret-tag", "t", "t"])
    index.remove("secret-id")
    index.update("b", [1])
    nk.save(index, tmp_path / "index.nk")
    for saved in (tmp_path / "index.nk").read_bytes(), pickle.dumps(index):
        assert b"secret" not in saved
        assert old.tobytes() not in saved


def test_copies_are_edited_apart():
    first = letters()
    second = copy.copy(first)
    first.add([[5]], ids=["d"], tags=["z"])
    second.add([[6]], ids=["e"], tags=["w"])
    assert (first.get("d").tolist(), second.get("e").tolist()) == ([5], [6])
    assert second.search([0], 9, tags="z", ragged=True)[1].tolist() == []


def test_an_updated_graph_is_saved_with_its_rows_by_id(tmp_path):
    rows = np.random.default_rng(0).normal(size=(3000, 8))
    index = nk.Index(rows, algorithm="graph", recall=0.9, ids=np.arange(3000)[::-1])
    rows[:50] += 100
    index.update(2999 - np.arange(50), rows[:50])
    nk.save(index, tmp_path / "index.nk")
    for own in index, nk.load(tmp_path / "index.nk"):
        np.testing.assert_array_equal(own.get(own.ids), rows)
        assert np.mean(own.search(rows[:100], 1)[1][:, 0] == 2999 - np.arange(100)) > 0.9


@pytest.mark.parametrize(
    "query",
    [
        [3, 0],
        (3, 0),
        np.array([3, 0]),
        sparse.coo_array(np.array([3, 0])),
        pd.Series({"y": 0, "x": 3}),
        pa.array([3, 0]),
    ],
    ids=lambda query: type(query).__name__,
)
def test_one_query_of_one_dimension_gives_results_of_one(query):
    index = nk.Index(pd.DataFrame({"x": [0, 3, 6], "y": [0, 4, 8]}))
    for _ in range(12):
        assert [part.tolist() for part in index.search(query, 2)] == [[3, 4], [0, 1]]
    assert index.within(query, 3)[1].tolist() == [0]
    with pytest.raises(ValueError, match="must be 2D"):
        index.search(np.zeros(3), 1)


def test_a_pandas_mask_that_is_labelled_with_the_ids_is_never_read_by_position():
    index = letters()
    mask = pd.Series({"c": True, "a": False, "b": False})
    assert index.search([0], 1, allow=mask)[1] == ["c"]
    assert index.search([0], 1, allow=mask.set_axis([9, 4, 7]))[1] == ["a"]
    with pytest.raises(ValueError, match="by label"):
        index.search([0], 1, allow=mask.rename({"b": "d"}))
    numbered = nk.Index([[0], [1], [2]], ids=[2, 0, 1])
    for labels in [2, 0, 1], range(3), [0, 5, 7]:
        assert numbered.search([2], 1, allow=mask.set_axis(labels))[1] == [2]
    with pytest.raises(ValueError, match="by label"):
        numbered.search([2], 1, allow=mask.set_axis([1, 2, 0]))


@pytest.mark.parametrize("labels", [pd.RangeIndex(10, 40, 10), pd.Index([10, 20, 30])])
def test_a_pandas_mask_with_named_labels_goes_by_ids_that_are_numbers(labels):
    index = nk.Index([[0], [1], [2]], ids=[30, 10, 20])
    mask = pd.Series([True, False, False], labels.rename("sku"))
    assert index.search([0], 1, allow=mask)[1] == [10]
    index.remove([30])
    assert index.search([2], 1, allow=mask)[1] == [10]
    index.add([[3]], ids=[40])  # The mask has the right length again, but not the new id.
    with pytest.raises(ValueError, match="by label"):
        index.search([0], 1, allow=mask)


def test_an_append_that_starts_during_another_gets_arrays_of_its_own():
    table = IdTable.of(np.arange(4), np.zeros(4)).appended(np.array([4]), np.zeros(1))
    others = []

    class Interrupted:
        """Values whose writing lets another append run, as a switch of threads would."""

        def __array__(self, dtype=None, copy=None):
            others.append(table.appended(np.array([5]), np.array([2.0])))
            return np.array([1.0])

    first = table.appended(np.array([5]), Interrupted())
    assert [one.of_ids(np.array([5]))[0][0] for one in (first, others[0])] == [1, 2]
    assert first.columns[0] is table.columns[0]


NULL_ENDED = ["a", "a\0", "a\0\0", "\0", ""]


@pytest.mark.parametrize("container", [list, deque, pd.Series, pl.Series, pa.array])
def test_texts_that_differ_by_trailing_nulls_are_different_ids_and_tags(container, tmp_path):
    built = nk.Index(np.arange(5)[:, None], ids=container(NULL_ENDED), tags=container(NULL_ENDED))
    nk.save(built, tmp_path / "index.nk")
    for index in built, nk.load(tmp_path / "index.nk"):
        assert index.ids.tolist() == NULL_ENDED
        for row, text in enumerate(NULL_ENDED):
            assert index.get(text).tolist() == [row]
            assert index.get(container([text])).tolist() == [[row]]
            for given in {"tags": text}, {"allow": text}, {"allow": container([text])}:
                assert index.search([0], 5, ragged=True, **given)[1].tolist() == [text]
        index.update("a\0", [9])
        index.remove("a\0\0")
        assert index.add([7], ids="b\0", tags="b\0").tolist() == ["b\0"]
        assert index.get(index.ids).ravel().tolist() == [0, 9, 3, 4, 7]
        assert index.search([0], 1, tags="b\0")[1].tolist() == ["b\0"]


@pytest.mark.parametrize("nothing", [set(), frozenset(), [], (), range(0), {}.keys(), np.empty(0)])
@pytest.mark.parametrize("n_rows", [1, 2])
def test_an_empty_collection_of_ids_names_no_row(nothing, n_rows):
    rows = np.arange(n_rows)[:, None]
    for ids in None, [5, 6][:n_rows], ["a", "b"][:n_rows]:
        index = nk.Index(rows, ids=ids)
        index.remove(nothing)
        assert len(index) == n_rows
        assert index.search([0], 1, allow=nothing, ragged=True)[1].tolist() == []
    model = nk.KNeighborsRegressor(1).fit(rows, [3.0, 4.0][:n_rows])
    model.forget(nothing)
    assert (model.n_samples_fit_, model.predict([[0]]).tolist()) == (n_rows, [3.0])


def test_tags_may_be_booleans_and_ids_may_not():
    index = nk.Index([[0], [1]], tags=[False, True])
    assert index.search([0], 1, tags=True)[1].tolist() == [1]
    with pytest.raises(ValueError, match="ids holds booleans"):
        nk.Index([[0], [1]], ids=[False, True])
