"""Why a prediction came out as it did, and how that is shown."""

import html
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored
from nearkin.tables.display import format_cell, format_distinctly, format_label, text_table

# Limits on what is displayed.
_MAX_QUERIES = 10
_MAX_ROWS = 8
_MAX_COLUMNS = 5
_MAX_CONTRIBUTIONS = 2
_MIN_CONTRIBUTION_SHARE = 0.1  # The largest contribution is shown whatever its share.
_MAX_SHARED_WORDS = 5
_MAX_ROW_CHARACTERS = 140  # Of all the cells of one row.
_MIN_CELL_CHARACTERS = 40
_MAX_FRAME_COLUMNS = 2000


@stored
class Tie(NamedTuple):
    """Rows that tie at the k-th distance, and share the weight of the last `n_places` ranks."""

    n_rows: int
    n_places: int
    distance: float


@stored
@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The rows behind one prediction, the largest weight first.

    Attributes
    ----------
    prediction, probabilities
        The prediction; for a classifier, also a dict of the classes that have any probability.
    ids, distances, targets : ndarray
        The neighbours that have any weight.
    shares : ndarray
        Their normalised weights. A mean or a linear fit is ``shares @ targets``, and a class's
        probability is the sum of its rows' shares, plus `prior_share` times the class's prior. A
        linear fit can make some negative.
    query, rows : dict
        The cells of the query and of those rows, by column. Sparse rows have none.
    columns, contributions
        What each of the columns adds to each distance, as an array or sparse matrix whose rows sum
        to `distances`; None under a callable or precomputed metric.
    shared : list of list
        For text or sparse rows, the words or columns that each row has in common with the query.
    tie : tuple of n_rows, n_places and distance, or None
        The rows that tie at the k-th distance, and the number of ranks that they share.
    remoteness : float
        The share of training rows whose nearest row is nearer than the query's is.
    unfamiliar : list
        Important columns in which the query has a value unlike any in the training rows.
    is_far_out : bool
        Whether `remoteness` is above 0.99, or a column is unfamiliar.

    Examples
    --------
    >>> import nearkin as nk
    >>> model = nk.KNeighborsRegressor(2).fit([[0, 0], [3, 4], [9, 9]], [2, 4, 90])
    >>> (why,) = model.explain([[0, 0]])
    >>> why.ids, why.shares, why.contributions[1]
    (array([0, 1]), array([0.5, 0.5]), array([1.8, 3.2]))
    """

    prediction: Any
    probabilities: dict[Any, float] | None
    ids: NDArray[np.int64]
    distances: Floats
    shares: Floats
    targets: NDArray[Any]
    query: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, NDArray[Any]] = field(default_factory=dict)
    columns: Sequence[Any] = ()
    contributions: Any = None
    shared: list[list[Any]] | None = None
    tie: Tie | None = None
    prior_share: float = 0.0
    remoteness: float = 0.0
    unfamiliar: Sequence[str] = ()
    is_far_out: bool = False
    neighbor_kind: str = "row"  # What the ids number: rows, or the tables of an LSH model.

    def _contributions_to(self, neighbor: int) -> dict[Any, float]:
        """Give the columns that add anything to one neighbour's distance, the largest first."""
        if self.contributions is None:
            return {}
        row = sparse.csr_array(self.contributions[[neighbor]])
        order = np.argsort(-row.data, kind="stable")
        return {self.columns[row.indices[entry]]: float(row.data[entry]) for entry in order}

    def largest_differences(self, neighbor: int) -> str:
        """Name the columns that add the most to one neighbour's distance, each with its share."""
        texts: list[str] = []
        for name, part in list(self._contributions_to(neighbor).items())[:_MAX_CONTRIBUTIONS]:
            share = part / self.distances[neighbor]
            if not texts or share >= _MIN_CONTRIBUTION_SHARE:
                texts.append(f"{format_label(name)} {share:.0%}")
        return ", ".join(texts)

    def sentences(self) -> list[str]:
        """Say what was predicted, and warn of ties and of a query that is far out."""
        sentences = self._prediction_sentences()
        if self.tie:
            ranks = "place" if self.tie.n_places == 1 else f"{self.tie.n_places} places"
            sentences.append(
                f"{self.tie.n_rows:,} rows tie at {format_cell(self.tie.distance)}, and split the "
                f"last {ranks}."
            )
        if self.prior_share >= 0.005:  # Any less is shown as 0%.
            sentences.append(f"The classes' overall shares count for {self.prior_share:.0%}.")
        if self.unfamiliar:
            names = ", ".join(map(format_cell, self.unfamiliar))
            sentences.append(f"Far out: nothing learned is like its {names}.")
        elif self.is_far_out:
            sentences.append(
                f"Far out: it is further from any training row than {self.remoteness:.0%} of those "
                "are from each other."
            )
        return sentences

    def _prediction_sentences(self) -> list[str]:
        prediction = format_label(self.prediction)
        noun = self.neighbor_kind if len(self.ids) == 1 else f"{self.neighbor_kind}s"
        source = f"{len(self.ids):,} {noun}"
        if not self.probabilities or not self.probabilities.get(self.prediction):
            return [f"Predicted {prediction} from {source}."]
        best = self.probabilities[self.prediction]
        sentences = [f"Predicted {prediction}, with probability {best:.2f}, from {source}."]
        tied = [label for label, value in self.probabilities.items() if value > best - 1e-12]
        if len(tied) > 1:
            sentences.append(f"The vote was drawn between {' and '.join(map(format_label, tied))}.")
        return sentences

    def table(self) -> list[list[str]]:
        """Give the header, the query and the rows of largest weight, as lines of text cells."""
        return self._neighbor_table() if self.neighbor_kind == "row" else self._lsh_table()

    def _lsh_table(self) -> list[list[str]]:
        lines = [[self.neighbor_kind, "share", "answer"]]
        targets = format_distinctly(self.targets)
        for number, share, target in zip(self.ids, self.shares, targets, strict=True):
            lines.append([str(number), f"{share:.1%}", target])
        return lines

    def _neighbor_table(self) -> list[list[str]]:
        n_shown = min(len(self.ids), _MAX_ROWS)
        contributions = [self._contributions_to(neighbor) for neighbor in range(n_shown)]
        names = self._columns_to_show(contributions)
        width = max(_MIN_CELL_CHARACTERS, _MAX_ROW_CHARACTERS // max(len(names), 1))

        header = ["id", "share", "distance", "target", *format_distinctly(names), "differs most in"]
        if self.shared is not None:
            header.append("shared")
        targets = format_distinctly(self.targets[:n_shown])
        cells = [
            format_distinctly([self.query[name], *self.rows[name][:n_shown]], width)
            for name in names
        ]
        lines = [header, ["query", "", "", "", *(column[0] for column in cells)]]
        for neighbor in range(n_shown):
            line = [
                str(self.ids[neighbor]),
                f"{self.shares[neighbor]:.1%}",
                f"{self.distances[neighbor]:.3g}",
                targets[neighbor],
                *(column[neighbor + 1] for column in cells),
                self.largest_differences(neighbor),
            ]
            if self.shared:
                line.append(", ".join(map(format_cell, self.shared[neighbor][:_MAX_SHARED_WORDS])))
            lines.append(line)
        if n_hidden := len(self.ids) - n_shown:
            lines.append([f"{n_hidden:,} more", f"{self.shares[n_shown:].sum():.1%}"])
        return [line + [""] * (len(header) - len(line)) for line in lines]

    def _columns_to_show(self, contributions: list[dict[Any, float]]) -> list[str]:
        """Choose all the columns, or those with the largest share of some neighbour's distance."""
        if len(self.rows) <= _MAX_COLUMNS:
            return list(self.rows)
        shares = {name: 0.0 for name in self.columns if name in self.rows}
        for by_column, distance in zip(contributions, self.distances, strict=False):
            for name in shares.keys() & by_column.keys():
                shares[name] = max(shares[name], by_column[name] / distance)
        names = sorted(shares, key=lambda name: -shares[name]) or list(self.rows)
        return names[:_MAX_COLUMNS]

    def to_dict(self) -> dict[str, Any]:
        """Give everything as plain values."""
        return {
            "prediction": self.prediction,
            "probabilities": self.probabilities,
            "query": self.query,
            "prior_share": self.prior_share,
            "remoteness": self.remoteness,
            "is_far_out": self.is_far_out,
            "unfamiliar": list(self.unfamiliar),
            "tie": self.tie._asdict() if self.tie else None,
            "neighbors": [self._neighbor_dict(neighbor) for neighbor in range(len(self.ids))],
        }

    def _neighbor_dict(self, neighbor: int) -> dict[str, Any]:
        return {
            "id": self.ids[neighbor],
            "share": self.shares[neighbor],
            "distance": self.distances[neighbor],
            "target": self.targets[neighbor],
            "row": {name: values[neighbor] for name, values in self.rows.items()},
            "contributions": self._contributions_to(neighbor),
            "shared": None if self.shared is None else self.shared[neighbor],
        }

    def _frame_columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {
            "id": self.ids,
            "share": self.shares,
            "distance": self.distances,
            "target": self.targets,
        }
        if self.shared is not None:
            texts = [", ".join(map(str, words)) for words in self.shared]
            columns["shared"] = np.array(texts, object)
        data_columns = dict(self.rows)
        if isinstance(self.contributions, np.ndarray) and len(self.columns) <= _MAX_FRAME_COLUMNS:
            for name, values in zip(self.columns, self.contributions.T, strict=True):
                data_columns[f"distance from {name}"] = values
        for name, values in data_columns.items():
            while name in columns or name == "query":
                name += "_data"
            columns[name] = values
        return columns

    def to_frame(self, backend: str = "pandas") -> Any:
        """Give a line for each row, in a frame of ``"pandas"``, ``"polars"`` or ``"pyarrow"``."""
        return Explanations([self]).to_frame(backend)

    def __repr__(self) -> str:
        summary = textwrap.wrap(" ".join(self.sentences()), 100)
        return "\n".join([*summary, text_table(self.table())])

    def _repr_html_(self) -> str:
        header, *lines = self.table()
        table = _html_row(header, "th") + "".join(_html_row(line, "td") for line in lines)
        # The class keeps a notebook from reading dollar signs as mathematics.
        body = f"<p>{html.escape(' '.join(self.sentences()))}</p><table>{table}</table>"
        return f"<div class='tex2jax_ignore mathjax_ignore'>{body}</div>"


def _html_row(cells: list[str], tag: str) -> str:
    items = (f"<{tag} style='text-align:left'>{html.escape(cell)}</{tag}>" for cell in cells)
    return f"<tr>{''.join(items)}</tr>"


@stored
class Explanations(list[Explanation]):
    """An `Explanation` for each query."""

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Give a line for each row of each query, in a frame of pandas, Polars or pyarrow."""
        by_query = [explanation._frame_columns() for explanation in self]
        n_neighbors = [len(explanation.ids) for explanation in self]
        columns = {"query": np.repeat(np.arange(len(self)), n_neighbors)}
        if by_query:
            for name in by_query[0]:
                columns[name] = np.concatenate([own[name] for own in by_query])
        plain = {
            name: values.tolist() if values.dtype == object else values
            for name, values in columns.items()
        }
        return nw.from_dict(plain, backend=backend).to_native()

    def _format(self, format_one: Callable[[Explanation], str], separator: str) -> str:
        texts = list(map(format_one, self[:_MAX_QUERIES]))
        if len(self) > _MAX_QUERIES:
            texts.append(f"... and {len(self) - _MAX_QUERIES:,} more queries")
        return separator.join(texts)

    def __repr__(self) -> str:
        return self._format(repr, "\n\n")

    def _repr_html_(self) -> str:
        return self._format(Explanation._repr_html_, "")
