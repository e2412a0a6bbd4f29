"""What each column adds to the distance from a query to a row, and the cells to show with it."""

from typing import Any

import numpy as np
from scipy import sparse

from nearkin._utils.arrays import CheckedRows, Floats, SparseRows
from nearkin.explain.neighbor_weights import NeighborWeights
from nearkin.index import FrozenIndex
from nearkin.metrics.padded_series import padded_to
from nearkin.metrics.space import CorrelationSpace, Space

_MAX_SHARED = 20  # The columns in common that are listed for each row.


def scaled_to(parts: Floats, distances: Floats) -> Floats:
    """Scale each row of parts to add up to its distance."""
    totals = parts.sum(axis=1, keepdims=True)
    with np.errstate(invalid="ignore"):
        scaled = parts / np.where(totals != 0, totals, 1) * distances[:, None]
    return np.where(parts != 0, scaled, 0.0)


def contributions(space: Space, query: CheckedRows, rows: CheckedRows, distances: Floats) -> Any:
    """Give what each column adds to the distance from one query to each row, if that is known."""
    if not sparse.issparse(rows):
        parts = space.contributions(np.asarray(query, np.float64), np.asarray(rows, np.float64))
        return None if parts is None else scaled_to(parts, distances)
    if isinstance(space, CorrelationSpace):  # Once centred, every column adds to the distance.
        return None
    by_row = []
    for row in range(rows.shape[0]):
        pair = sparse.vstack([query, rows[[row]]], "csr")
        columns = np.union1d(pair.indices, [0])  # Never empty.
        dense = pair[:, columns].toarray().astype(np.float64)
        parts = space.contributions(dense[:1], dense[1:])
        if parts is None:
            return None
        values = scaled_to(parts, distances[[row]])[0]
        by_row.append(sparse.csr_array((values, columns, [0, len(columns)]), (1, rows.shape[1])))
    matrix = sparse.vstack(by_row or [rows], "csr")
    matrix.eliminate_zeros()
    return matrix


def shared_columns(query: SparseRows, rows: SparseRows) -> list[list[int]]:
    """Give the columns that each sparse row has in common with a query, by descending product."""
    products = sparse.csr_array(rows.multiply(query))
    shared = []
    for row in range(rows.shape[0]):
        own = slice(products.indptr[row], products.indptr[row + 1])
        order = np.argsort(-products.data[own], kind="stable")[:_MAX_SHARED]
        shared.append(products.indices[own][order].tolist())
    return shared


def column_details(
    index: FrozenIndex, names: list[str], query: CheckedRows, neighbors: NeighborWeights
) -> dict[str, Any]:
    """Give the fields of an `Explanation` that hold cells and contributions."""
    if index.is_precomputed:
        return {}
    ids = neighbors.ids
    rows = index.rows_of(np.sort(ids))[np.argsort(np.argsort(ids))]
    if index.space.is_series:
        rows = padded_to(rows, query.shape[1])
        names = names if len(names) == query.shape[1] else []
    details = {"contributions": contributions(index.space, query, rows, neighbors.distances)}
    if index.is_sparse:
        columns = names or range(index.n_features)
        shared = [[columns[at] for at in own] for own in shared_columns(query, rows)]
        return details | {"columns": columns, "shared": shared}
    names = names or [f"x{position}" for position in range(query.shape[1])]
    if (n_bytes := query.shape[1] // len(names)) > 1 and "packed" in index.space.parameters:
        names = [f"{name}[{byte}]" for name in names for byte in range(n_bytes)]
    query_cells = [values[0] for values in index.space.decode_columns(query)]
    return details | {
        "columns": names,
        "rows": dict(zip(names, index.space.decode_columns(rows), strict=True)),
        "query": dict(zip(names, query_cells, strict=True)),
    }
