"""`join`: which columns it compares, which rows it may pair, and the frame that it gives."""

import datetime

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import nearkin as nk
from nearkin.joining import search

LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]
CITIES = pd.DataFrame(
    {
        "name": ["Suva", "Apia", "Oslo", "Bergen"],
        "lat": [-18.14, -13.83, 59.91, 60.39],
        "lon": [178.44, -171.77, 10.75, 5.32],
    }
)


def pairs_by_scan(matrix, k, limit=np.inf):
    """Give (query, rank, row) from a matrix of distances, in which NaN forbids a pair."""
    pairs = []
    for query, distances in enumerate(matrix):
        rows = [row for row in np.argsort(distances, kind="stable") if distances[row] <= limit]
        pairs += [(query, rank, row) for rank, row in enumerate(rows[:k], 1)] or [(query, 0, 0)]
    return pairs


def pairs_of(found):
    return list(found[["query", "rank", "row"]].fillna(0).itertuples(index=False, name=None))


@pytest.mark.parametrize("is_self_join", [False, True])
@pytest.mark.parametrize("same", [None, ["shop"], ["shop", "day"]])
@pytest.mark.parametrize(("k", "limit"), [(1, None), (4, None), (3, 1), (100, 4), (10**12, 0)])
def test_pairs_equal_those_of_a_scan(is_self_join, same, k, limit, monkeypatch):
    monkeypatch.setattr(search, "_BLOCK_RESULTS", 200)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(0, 9, (260, 2)), columns=["a", "b"])  # With many ties.
    table["shop"] = rng.choice(["x", "y", "z", None], 260, p=[0.6, 0.3, 0.05, 0.05])
    table["day"] = rng.integers(0, 30, 260)
    table.loc[259, "shop"] = "new"
    right, left = table[:200], table[:200] if is_self_join else table[200:]
    matrix = cdist(left[["a", "b"]], right[["a", "b"]])
    for name in same or []:
        matrix[left[name].to_numpy()[:, None] != right[name].to_numpy()] = np.nan
        matrix[left[name].isna()] = np.nan
    if is_self_join:
        np.fill_diagonal(matrix, np.nan)
    found = nk.join(left, None if is_self_join else right, ["a", "b"], same, k, limit)
    assert pairs_of(found) == pairs_by_scan(matrix, k, np.inf if limit is None else limit)
    matched = found.dropna(subset="row")
    assert matched["distance"].tolist() == matrix[matched["query"], matched["row"]].tolist()
    assert found["day"].tolist() == left["day"].iloc[found["query"]].tolist()
    assert matched["day_right"].tolist() == right["day"].iloc[matched["row"]].tolist()


@pytest.mark.parametrize(
    "names",
    [
        ("lat", "lon"),
        ("LATITUDE", "LONGITUDE"),
        ("pickup_lat", "pickup_lng"),
        ("decimalLatitude", "decimalLongitude"),
        ("Lat (deg)", "Long (deg)"),
    ],
)
def test_a_place_alone_gives_kilometres(names):
    degrees = np.random.default_rng(1).uniform(-1, 1, (340, 2)) * [90, 180]
    matrix = 6371.0088 * haversine_distances(np.radians(degrees[300:]), np.radians(degrees[:300]))
    degrees[7, 0] = degrees[301, 1] = matrix[:, 7] = matrix[1] = np.nan
    right = pd.DataFrame(degrees[:300, ::-1], columns=["longitude", "latitude"])
    left = pd.DataFrame(degrees[300:], columns=names)
    for on in None, names, ["longitude", "latitude"]:
        found = nk.join(left, right, on, k=2, max_distance=900)
        assert pairs_of(found) == pairs_by_scan(matrix, 2, 900)
    found = found.dropna(subset="row")
    np.testing.assert_allclose(found["distance"], matrix[found["query"], found["row"]])


def test_a_place_among_other_columns_has_no_edge_at_the_date_line():
    right = CITIES.assign(kind=["port", "port", "port", "town"])
    left = pd.DataFrame({"name": ["x"], "lat": [-18.0], "lon": [-179.9], "kind": ["port"]})
    for on in ["lat", "lon", "kind"], ["lat", "lon", "name"]:
        assert nk.join(left, right, on, k=2)["row"].tolist() == [0, 1]


def test_a_point_as_text_is_a_place():
    right = pd.DataFrame({"at": ["POINT (10.01 58.0)", None, "SRID=4326;point z(9.99 49.99 3)"]})
    left = pd.DataFrame({"at": ["POINT (10.01 50.0)", "POINT EMPTY"]})
    found = nk.join(left, right)
    expected = 6371.0088 * haversine_distances(np.radians([[50, 10.01], [49.99, 9.99]]))[0, 1]
    assert (found["row"].tolist(), found["distance"][0]) == ([2, pd.NA], pytest.approx(expected))
    named = nk.join(left.assign(name="Cafe"), right.assign(name=["Cafe", "Bar", "Cafe"]))
    assert named["row"][0] == 2
    with pytest.raises(ValueError, match="'here' in row 1 of the column 'at', which holds points"):
        nk.join(pd.DataFrame({"at": ["POINT (1 2)", "here"]}), right)


def test_python_says_what_it_compared(caplog):
    left = CITIES.assign(id=[1, 2, 3, 4], kind="port", note="x")
    right = CITIES.assign(id=[4, 3, 2, 1], kind="port", size=[5, 6, 7, 8])
    found = nk.join(left, right, max_distance="auto")
    limit = found.attrs["max_distance"]
    assert caplog.messages == [
        "By evidence distance on name, lat, lon; left out size (not in left); left out note (not "
        f"in right); left out id (identifier); left out kind (constant). "
        f"Found max_distance={limit}."
    ]
    assert found.attrs["compared"] == ["name", "lat", "lon"]
    assert list(found.attrs["left_out"]) == ["size", "note", "id", "kind"]
    nk.join(left, right, on="name")
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("name", ["unique_id", "customerId", "order_no", "row_key"])
def test_a_key_is_never_a_quantity(name):
    rng = np.random.default_rng(4)
    counted = np.append(np.arange(95), np.arange(5)) + 500
    left = pd.DataFrame({name: counted, "x": np.arange(100) / 2})
    right = left.assign(**{name: rng.permutation(counted)})
    for other in right, None:
        assert nk.join(left, other).attrs["compared"] == ["x"]
    # Long ids that both tables have are no coincidence.
    left[name] = rng.integers(10**6, 10**7, 100)
    found = nk.join(left.assign(x=0.0), left[::-1])
    assert (found.attrs["compared"], found["row"].tolist()) == ([name, "x"], [*range(99, -1, -1)])
    near = pd.DataFrame({name: [4_999_999]})
    ids = pd.DataFrame({name: [5_000_000, 4_999_989, 1_234_567]})
    assert nk.join(near, ids, on=name)["row"].tolist() == [1]


@pytest.mark.parametrize(
    "names",
    [
        ("birthYear", "deathYear"),
        ("http://example.org/person/birthYear", "http://example.org/person/deathYear"),
        ("address1", "address2"),
        ("temperature_min", "temperature_max"),
    ],
)
def test_columns_with_other_meanings_are_no_misspellings(names):
    left, right = (CITIES[["name"]].assign(**{name: [1, 5, 3, 4]}) for name in names)
    assert nk.join(left, right).attrs["compared"] == ["name"]


def test_numbers_with_gaps_keep_their_units():
    rng = np.random.default_rng(5)
    table = pd.DataFrame(rng.normal(size=(90, 3)) * [1, 5, 20], columns=list("abc"))
    table = table.mask(rng.random((90, 3)) < 0.2).dropna(how="all")
    whole = table.dropna()[:30]
    for left, right in (table[60:], table[:60]), (table[60:], whole), (whole, table[:60]):
        means, variances = right.mean().to_numpy(), right.var(ddof=0).to_numpy()
        a, b = left.to_numpy()[:, None], right.to_numpy()
        squares = np.where(np.isnan(b), (a - means) ** 2 + variances, (a - b) ** 2)
        matrix = np.sqrt(np.where(np.isnan(a), 2 * variances, squares).sum(axis=2))
        found = nk.join(left, right, k=2)
        np.testing.assert_allclose(found["distance"], np.sort(matrix)[:, :2].ravel())
        np.testing.assert_allclose(found["distance"], matrix[found["query"], found["row"]])


TIMES = pd.DataFrame({"at": pd.to_datetime(["2024-03-01 10:00:07", "2024-03-01 12:00:00"])})


@pytest.mark.parametrize(
    "minute", [pd.Timedelta("1min"), datetime.timedelta(minutes=1), np.timedelta64(60, "s")]
)
def test_a_limit_may_be_a_length_of_time(minute):
    left = TIMES.copy()
    left["at"] += pd.to_timedelta([60, 61], unit="s")
    assert nk.join(left, TIMES, max_distance=minute)["row"].tolist() == [0, pd.NA]
    with pytest.raises(ValueError, match="one column of dates must be all"):
        nk.join(CITIES, max_distance=minute)


@pytest.mark.parametrize("library", LIBRARIES)
def test_times_with_a_zone_are_not_compared_with_times_without(library):
    oslo = TIMES["at"].dt.tz_localize("Europe/Oslo")
    zoned = [oslo.dt.to_pydatetime().tolist(), oslo.astype(str).tolist()]
    for times in zoned:
        table = library({"at": times, "x": [1, 2]})
        with pytest.raises(ValueError, match="time zone in right and none in left"):
            nk.join(TIMES, table)
        with pytest.raises(ValueError, match="time zone in left and none in right"):
            nk.join(table, TIMES.astype(str).assign(x=[1, 2]), same="at")
        assert not nk.join(oslo.dt.tz_convert("UTC"), table)["distance"].any()


def test_near_duplicates_are_found_by_all_columns_but_the_id():
    people = pd.DataFrame(
        {
            "id": [1, 2, 3, 4, 500],
            "name": ["Maria Garcia", "Peter Jones", "Anna Berg", "Li Wei", "Garcia, Mariah"],
            "city": ["Lyon", "Lyon", "Lyon", "Oslo", None],
            "age": [30, 30, 31, 60, 31],
        }
    )
    found = nk.join(people, max_distance=0.35)
    assert found["id_right"].tolist() == [500, pd.NA, pd.NA, pd.NA, 1]
    assert found["cluster"].tolist() == [0, 1, 2, 3, 0]


def test_gowers_distance_can_be_named():
    right = pd.DataFrame({"age": [20, 40, None, 30], "city": ["Oslo", "Rome", "Rome", "Oslo"]})
    left = pd.DataFrame({"age": [25, None], "city": ["Rome", None]})
    found = nk.join(left, right, k=3, metric="gower")
    assert found["row"].tolist() == [2, 1, 0, pd.NA]
    assert found["distance"][:3].tolist() == [0, 0.375, 0.625]


def test_a_lone_number_or_date_keeps_its_units_despite_gaps():
    right = pd.DataFrame({"price": [10, None, 50], "day": ["2024-03-01", None, "2024-03-20"]})
    left = pd.DataFrame({"price": [47, None], "day": pd.to_datetime(["2024-03-17", None])})
    for on in "price", "day":
        found = nk.join(left, right, on, k=3, max_distance=5)
        assert (found["row"].tolist(), found["distance"][0]) == ([2, pd.NA], 3)


def test_a_metric_or_a_kind_makes_plain_numbers_of_a_place():
    flat = np.hypot(59.91 - 60.39, 10.75 - 5.32)
    for arguments in {"metric": "euclidean"}, {"kinds": {"lat": "number"}}:
        found = nk.join(CITIES, on=["lat", "lon"], **arguments)
        assert found["distance"][2] == pytest.approx(flat)


def test_one_row_can_be_searched():
    assert nk.join(CITIES[["name"]], CITIES[2:3])["row"].tolist() == [pd.NA, pd.NA, 0, pd.NA]
    assert nk.join(pd.DataFrame({"x": [1]}), pd.DataFrame({"x": [4]}))["distance"].tolist() == [3]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["NO", "se", "NA"], ["SE ", "NA", "dk"]),
        ([1, 2, 3], [2.0, 3.0, None]),
        (["001", "002", "003"], [2, 3, 4]),
        ([2138, 2139, 10001], ["02139", "10001", "02140"]),
        ([2138.0, 2139.0, 0.0], ["02139", "00000", None]),
        ([2**62, 2**62 + 1, 2**62 + 2], [str(2**62 + 1), str(2**62 + 2), "7"]),
        ([0.5, 1.5, 2.5], ["1.50", "2.50", "3"]),
        (
            [datetime.datetime(2024, 1, day, 10) for day in (1, 2, 3)],
            ["2024-01-02 10:00:00", "2024-01-03 10:00:00", "2024-01-03 11:00:00"],
        ),
    ],
)
def test_same_compares_values_however_they_are_held(ours, theirs):
    right = pd.DataFrame({"x": [0, 1, 2], "key": ours})
    left = pd.DataFrame({"x": [0, 0, 0], "code": theirs})
    assert nk.join(left, right, same={"code": "key"})["row"].tolist() == [1, 2, pd.NA]


@pytest.mark.parametrize("left_library", LIBRARIES)
@pytest.mark.parametrize("right_library", LIBRARIES)
def test_the_result_keeps_the_library_and_every_cell(left_library, right_library):
    left = left_library({"x": [9.0, 50.0], "distance": [7, 8], "x_right": ["a", "b"]})
    right = right_library({"x": [0.0, 10.0], "id": [1, 2**62 + 1], "open": [False, True]})
    found = nk.join(left, right, on="x", max_distance=5)
    assert type(found) is type(left)
    assert nw.from_native(found).to_arrow().to_pydict() == {
        "query": [0, 1],
        "rank": [1, None],
        "row": [1, None],
        "distance": [1, None],
        "x": [9, 50],
        "distance_left": [7, 8],
        "x_right": ["a", "b"],
        "x_right_right": [10, None],
        "id": [2**62 + 1, None],
        "open": [True, None],
    }
    nothing = nk.join(left[:0], right, on="x")
    assert nothing.shape == (0, 10)


def test_a_pandas_index_is_ignored_unless_it_is_named():
    left = pd.DataFrame({"x": [5.0, 1.0]}, index=[7, 7])
    right = pd.DataFrame({"x": [0.0, 4.0]}, index=pd.Index(["low", "high"], name="level"))
    found = nk.join(left["x"], right)
    assert (found.index.tolist(), found["level"].tolist()) == ([0, 1], ["high", "low"])
    assert (left.index.tolist(), right.columns.tolist()) == ([7, 7], ["x"])
    assert nk.join(pd.DataFrame([[0, 5], [3, 1]]))["distance"].tolist() == [5, 5]


def test_a_model_gives_its_learned_distance():
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"signal": rng.random(150), "noise": 1000 * rng.random(150)})
    model = nk.AutoRegressor(n_neighbors=3).fit(table[:120], 10 * table["signal"][:120])
    found = nk.join(table[120:].assign(extra="kept"), table[:120], k=3, model=model)
    for query, why in enumerate(model.explain(table[120:])):
        own = found[found["query"] == query]
        assert sorted(own["row"]) == sorted(why.ids)
        np.testing.assert_allclose(own["distance"], np.sort(why.distances))
    assert (found["signal"] - found["signal_right"]).abs().mean() < 0.05


def test_a_models_output_format_changes_no_match():
    table = pd.DataFrame({"note": [f"parcel {i % 7} came on day {i}" for i in range(40)]})
    model = nk.AutoRegressor(n_neighbors=3, metric="cosine").fit(table, np.arange(40) % 7)
    assert sparse.issparse(model.transform(table))
    distances, rows = model.kneighbors(table[:5], 2)
    found = nk.join(table[:5], table, k=2, model=model.set_output(transform="pandas"))
    assert found["row"].tolist() == rows.ravel().tolist()
    assert found["distance"].tolist() == distances.ravel().tolist()


def test_days_written_as_eight_digits_are_days_apart():
    sales = pd.DataFrame({"date": [19971231, 19980110], "name": ["Ann Lee", "Bob Roy"]})
    found = nk.join(pd.DataFrame({"date": [19980101, None]}), sales)
    assert (found["row"].tolist(), found["distance"][0]) == ([0, pd.NA], 1)
    mistyped = pd.DataFrame({"date": [19971331, 19980110], "name": ["Ann Lea", "Bob Ray"]})
    assert nk.join(mistyped, sales)["row"].tolist() == [0, 1]
    assert nk.join(mistyped, sales, same="date")["row"].tolist() == [pd.NA, 1]
    with pytest.raises(ValueError, match="'19971331' in row 0"):
        nk.join(mistyped, sales, on="date")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on": "nmae"}, "on names a column that is not in right.*Did you mean 'name'"),
        ({"on": []}, "on must name"),
        (
            {"left": CITIES.rename(columns={"name": "town"}), "on": {"name": "town"}},
            "wrong order: 'name' is in right, and 'town' in left",
        ),
        ({"left": CITIES[["lat", "lon"]], "same": "name"}, "not in left.*two names"),
        ({"left": CITIES.add_prefix("other ")[["other name"]]}, "No column is left.*pandas index"),
        ({"left": CITIES.rename(columns={"name": "names"})}, "'name' in right and 'names' in left"),
        ({"left": CITIES.assign(lat=95), "on": ["lat", "lon"]}, "95 in row 0.*kinds="),
        (
            {"left": CITIES.assign(lat=np.nan), "metric": "l1", "on": ["lat", "lon"]},
            "no gaps; pass",
        ),
        ({"on": ["name", "lat", "lon"], "max_distance": 25}, "mixed columns is from 0 to 1"),
        ({"max_distance": "near"}, "or 'auto'; got 'near'"),
        ({"max_distance": "auto", "metric": "inner_product"}, "needs a distance"),
        ({"one_to_one": True, "right": None}, "needs two tables"),
        ({"one_to_one": "no"}, "must be True or False"),
        ({"left": CITIES.to_numpy()}, "left must be a data frame"),
        ({"right": CITIES[:0]}, "no rows in right"),
        ({"on": "name", "k": 5}, "k=5 is more than the 4 rows"),
        ({"on": "name", "k": 4, "right": None}, "3 other rows"),
        ({"k": 0}, "k must be at least 1"),
        ({"max_distance": np.nan}, "max_distance must be"),
        ({"max_distance": -1}, "max_distance must be"),
        ({"on": ["name", "lat"], "metric": "euclidean"}, "needs numbers"),
        ({"on": "name", "kinds": {"name": "ignore"}}, "also ignored"),
        ({"kinds": {"name": "word"}}, "must be one of"),
        ({"model": nk.KNeighborsRegressor()}, "must be an Auto model"),
        ({"model": nk.AutoRegressor(), "on": "name"}, "leave out on or model"),
        ({"model": nk.AutoRegressor()}, "not fitted"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nk.join(**{"left": CITIES, "right": CITIES, **arguments})
