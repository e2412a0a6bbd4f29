"""Columns of lists of numbers."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import nearkin as nk
from nearkin.tables.conversion import as_column, as_table
from nearkin.tables.kinds import infer_column_type
from nearkin.tables.schema import Schema
from nearkin.tables.vectors import as_vectors


def spelled(spell):
    return lambda lists: pd.DataFrame({"v": [one and spell(one) for one in lists]})


FORMS = {
    "lists": spelled(list),
    "tuples": spelled(tuple),
    "arrays": spelled(np.array),
    "json": spelled(str),
    "tuple text": spelled(lambda one: str(tuple(one))),
    "numpy text": spelled(lambda one: np.array2string(np.array(one), max_line_width=12)),
    "numpy repr": spelled(lambda one: repr(np.array(one, np.float32))),
    "numpy scalars": spelled(lambda one: str(list(np.array(one)))),
    "postgres": spelled(lambda one: "{" + ",".join(map(str, one)) + "}"),
    "spaces": spelled(lambda one: " ".join(map(str, one))),
    "commas": spelled(lambda one: ",".join(map(str, one))),
    "semicolons": spelled(lambda one: "; ".join(map(str, one))),
    "arrow text": lambda lists: pa.table({"v": [one and str(one) for one in lists]}),
    "arrow": lambda lists: pa.table({"v": lists}),
    "arrow fixed": lambda lists: pa.table({"v": pa.array(lists, pa.list_(pa.float32(), 3))}),
    "polars": lambda lists: pl.DataFrame({"v": lists}),
    "polars array": lambda lists: pl.DataFrame({"v": lists}, {"v": pl.Array(pl.Float64, 3)}),
}


@pytest.mark.parametrize("n_rows", [5, 600])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_features(form, n_rows):
    matrix = np.random.default_rng(0).integers(-40, 40, (n_rows, 3)) / 4
    table = as_table(FORMS[form]([*matrix.tolist(), None]))
    schema = Schema.of(table)
    assert schema.column_types["v"].kind == "vector"
    features = schema.encode(table)
    assert_array_equal(features.numbers, np.vstack([matrix, np.median(matrix, axis=0)]))
    assert features.codes[:, 0].tolist() == [0] * n_rows + [1]


def test_a_float32_embedding_equals_its_printed_digits():
    matrix = np.random.default_rng(0).normal(size=(6, 100)).astype(np.float32)
    texts = [f"[{' '.join(map(str, row))}]" for row in matrix]
    tables = [as_table(pd.DataFrame({"v": cells})) for cells in (list(matrix), texts)]
    first, second = (Schema.of(table).encode(table) for table in tables)
    assert_array_equal(first.hashes(), second.hashes())


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["(1,234)", "(40)", "5"], "number"),
        (["(0, 10]", "(10, 20]", "[0, 5]"], "category"),
        (["[28, 12]", "[3]", "[1, 2, 3]", "[3]"] * 3, "category"),
        ([[28, 12], [3], [1, 2, 3], [3]] * 3, "category"),
        ([["a"], ["b"], ["a"]], "category"),
        (["[1, 2]", "[1.0, 2.0]"], "constant"),
        (["[1, 2]", "[]", "NA", "[3, 4]"], "vector"),
    ],
)
def test_what_is_a_vector(cells, kind):
    assert infer_column_type(as_column(pd.Series(cells), "v")).kind == kind


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("[1, 2, 3]", "length 3 where the others have 2"),
        ([1.5], "length 1 where the others have 2"),
        ("[1. ... 2.]", "not saved"),
        ("[1, null]", "gap or infinity"),
        ([1, np.inf], "gap or infinity"),
        ("[1, 1e200]", "beyond"),
        ("[1, 2", "holds lists of numbers"),
    ],
)
def test_a_bad_vector_is_an_error_that_names_its_cell(cell, problem):
    column = as_column(pd.Series(["[1, 2]", "[3, 4]", cell, "[5, 6]"]), "v")
    with pytest.raises(ValueError, match=f"row 2 of the column 'v', .*{problem}"):
        infer_column_type(column)


def test_a_later_vector_needs_the_fitted_length():
    with pytest.raises(ValueError, match=r"row 0 .* length 2 where the others have 3"):
        as_vectors(as_column(pa.chunked_array([[[1.0, 2.0]] * 600]), "v"), 3)


def test_the_kind_can_be_forced():
    table = as_table(pd.DataFrame({"v": pd.Categorical(["[1, 2]", "[3, 4]"])}))
    assert Schema.of(table, {"v": "vector"}).encode(table).numbers.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("length", [2, 20, 100])
def test_a_model_uses_the_norms_of_vectors_and_can_be_saved(length, tmp_path):
    rng = np.random.default_rng(0)
    y = rng.uniform(1, 10, 200)
    matrix = y[:, None] * (1 + rng.normal(0, 0.02, (200, length)))
    X = pd.DataFrame({"v": list(matrix), "shop": rng.choice(["a", "b"], 200)})
    model = nk.AutoRegressor().fit(X[:150], y[:150]).partial_fit(X[150:160], y[150:160])
    assert model.kinds_ == {"v": "vector", "shop": "category"}
    assert model.score(X[160:], y[160:]) > 0.98

    nk.save(model, tmp_path / "model.nk")
    as_text = X.assign(v=list(map(str, matrix.tolist())))
    for again in nk.load(tmp_path / "model.nk"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(again.predict(as_text), model.predict(X))
        (why,) = again.explain(X[160:161])
        np.testing.assert_allclose(why.rows["v"][0], matrix[why.ids[0]], rtol=1e-6)
        assert len(why.to_frame()) == len(why.ids)
        assert "[" in str(why)


@pytest.mark.parametrize(
    ("pattern", "is_vector"),
    [
        ("48.8{}, 2.35", True),
        ("70 80 82 72 58 58 60 {}", True),
        ("1,234,567.{}", False),
        ("1 234.{}", False),
        ("555 123 456{}", False),
        ("1,5 2,5 3,5 4,{}", False),
        ("1.2.{} 3.4 5.6", False),
    ],
)
def test_numbers_without_brackets_are_a_vector_only_if_nothing_else_fits(pattern, is_vector):
    column = as_column([pattern.format(digit) for digit in range(10)], "v")
    assert (infer_column_type(column).kind == "vector") == is_vector


def test_the_column_decides_whether_a_short_list_is_a_vector():
    assert as_vectors(as_column(["1.5 2.5", "0 0"], "v")).tolist() == [[1.5, 2.5], [0, 0]]
    assert infer_column_type(as_column(["1,5", "2,5", "3,5", "(4,5)"], "v")).kind == "number"
