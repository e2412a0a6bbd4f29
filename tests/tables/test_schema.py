"""Encoding a table as features."""

import datetime

import numpy as np
import pytest
from scipy import sparse

from nearkin.tables.conversion import as_column, as_table
from nearkin.tables.schema import Schema, stack_columns
from nearkin.tables.table import Table


def table(**columns):
    return Table([as_column(values, name) for name, values in columns.items()])


def test_a_model_remembers_how_its_dates_and_percentages_were_written():
    schema = Schema.of(table(day=["13/02/2024", "01/03/2024"], share=["12%", "40%"]))
    numbers = schema.encode(table(day=["01/03/2024"], share=["0.4"])).numbers[0]
    assert (numbers[0], numbers[-1]) == (
        (datetime.date(2024, 3, 1) - datetime.date(1970, 1, 1)).days,
        0.4,
    )
    with pytest.raises(ValueError, match="% signs"):
        schema.encode(table(day=["01/03/2024"], share=["40"]))


@pytest.mark.parametrize(("max_dense_columns", "is_sparse"), [(2, True), (3, False)])
@pytest.mark.parametrize(("dtype", "expected_dtype"), [(None, np.float64), (np.float32,) * 2])
def test_stack_columns(max_dense_columns, is_sparse, dtype, expected_dtype):
    dense = np.arange(15.0).reshape(3, 5)
    one_hot = np.eye(3, dtype=np.float32)
    stacked = stack_columns([dense, sparse.csr_array(one_hot)], max_dense_columns, dtype)
    assert sparse.issparse(stacked) == is_sparse
    assert stacked.dtype == expected_dtype
    np.testing.assert_array_equal(sparse.csr_array(stacked).toarray(), np.hstack([dense, one_hot]))


def test_unnamed_rows_must_have_the_fitted_width():
    schema = Schema.of(table(a=[1.5, 2.5], b=[3.5, 4.5]))
    message = "X has 3 features, but Model is expecting 2 features as input."
    with pytest.raises(ValueError, match=message):
        schema.align_columns(as_table([[1, 2, 3]]), "Model")
