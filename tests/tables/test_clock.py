"""Times that are written with points, as in 18.00.00."""

import numpy as np
import pyarrow as pa
import pytest

from nearkin.tables.conversion import as_column
from nearkin.tables.kinds import infer_column_type
from nearkin.tables.schema import fit_encoding


def column(cells):
    return as_column(pa.chunked_array([cells]), "when")


@pytest.mark.parametrize("n_rows", [30, 1000])
@pytest.mark.parametrize("step", [3600, 4321])
def test_a_column_of_dotted_times_is_seconds(n_rows, step):
    seconds = np.arange(n_rows) * step % 86_400
    cells = [f"{one // 3600:02}.{one // 60 % 60:02}.{one % 60:02}" for one in seconds]
    times = column([*cells, "NA"])
    assert infer_column_type(times).kind == "number"
    encoding = fit_encoding(times, "number")
    np.testing.assert_array_equal(encoding.read(times), [*seconds, np.nan])
    assert encoding.read(column(["10.03.24"])) == [10 * 3600 + 3 * 60 + 24]


@pytest.mark.parametrize("form", ["{day:02}.03.24", "03.{day:02}.24"])
def test_dotted_dates_stay_dates(form):
    cells = [form.format(day=day) for day in range(1, 24)]
    assert infer_column_type(column(cells)).kind == "date"
    assert infer_column_type(column([*cells, "13.13.24"])).kind == "date"


def test_a_dotted_date_among_numbers_is_refused():
    encoding = fit_encoding(column(["1.5", "2.5"]), "number")
    with pytest.raises(ValueError, match=r"Found '10\.03\.24'"):
        encoding.read(column(["10.03.24"]))
