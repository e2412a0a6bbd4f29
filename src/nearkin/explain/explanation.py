"""Why a prediction came out as it did, and how that is shown."""

import html
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats
from nearkin.explain.neighbor_weights import NeighborWeights, Tie
from nearkin.explain.novelty import FAR_OUT
from nearkin.storage.objects import stored
from nearkin.tables.display import (
    format_cell,
    format_distinctly,
    format_label,
    html_summary,
    text_table,
)

# Limits on what is displayed.
_MAX_QUERIES = 10
_MAX_ROWS = 8
_N_LEADING_ROWS = 5  # Shown where there are more than `_MAX_ROWS`.
_MAX_COLUMNS = 5
_MAX_CONTRIBUTIONS = 2
_MIN_CONTRIBUTION_SHARE = 0.1  # The largest contribution is shown whatever its share.
_MAX_SHARED_WORDS = 5
_MAX_ROW_CHARACTERS = 140  # Of all the cells of one row.
_MIN_CELL_CHARACTERS = 40
_MAX_FRAME_COLUMNS = 2000


def leading_rows(shares: Floats) -> list[int]:
    """Give the positions of all the rows if they are few, or else of the largest positive shares.

    The shares must be sorted as those of an `Explanation` are.
    """
    if len(shares) <= _MAX_ROWS:
        return list(range(len(shares)))
    return list(np.flatnonzero(shares > 0)[:_N_LEADING_ROWS].tolist())


@stored
@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The rows behind one prediction, the largest weight first.

    Attributes
    ----------
    prediction, probabilities
        The prediction; for a classifier, also a dict of the classes that have any probability.
    costs : dict or None
        If the classifier decides by cost, the cost of missing each class in `probabilities`.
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
    missing : list
        The columns that an Auto model uses, and in which the query has no value.
    is_far_out : bool
        Whether `remoteness` is above 0.99, a column is unfamiliar, or nearly all is missing.
    id_column, date_column : str or None
        The columns of `rows` by which an Auto model's rows are shown.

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
    id_column: str | None = None
    date_column: str | None = None
    costs: dict[Any, float] | None = None
    missing: Sequence[str] = ()

    def _shown(self) -> list[int]:
        """Give the positions of the leading rows, or of all the tables of an LSH model."""
        is_rows = self.neighbor_kind == "row"
        return leading_rows(self.shares) if is_rows else list(range(len(self.ids)))

    def _contributions_to(self, neighbor: int) -> dict[Any, float]:
        """Give the columns that add anything to one neighbour's distance, the largest first."""
        if self.contributions is None:
            return {}
        if isinstance(self.contributions, np.ndarray):
            columns = np.flatnonzero(self.contributions[neighbor])
            parts = self.contributions[neighbor, columns]
        else:
            row = sparse.csr_array(self.contributions[[neighbor]])
            columns, parts = row.indices, row.data
        order = np.argsort(-parts, kind="stable")
        return {self.columns[columns[entry]]: float(parts[entry]) for entry in order}

    def largest_differences(self, neighbor: int) -> str:
        """Name the columns that add the most to one neighbour's distance, each with its share."""
        texts: list[str] = []
        for name, part in list(self._contributions_to(neighbor).items())[:_MAX_CONTRIBUTIONS]:
            share = part / self.distances[neighbor]
            if not texts or share >= _MIN_CONTRIBUTION_SHARE:
                texts.append(f"{format_label(name)} {share:.0%}")
        return ", ".join(texts)

    def sentences(self) -> list[str]:
        """Say what was predicted, warn of ties and far-out queries, and total the shares shown."""
        return self._opening_sentences() + self._closing_sentences()

    def _closing_sentences(self) -> list[str]:
        shown = self._shown()
        n_hidden = len(self.ids) - len(shown)
        if not n_hidden:
            return []
        leading = "leading row carries" if len(shown) == 1 else f"{len(shown)} leading rows carry"
        share, rest = self.shares[shown].sum(), np.delete(self.shares, shown).sum()
        return [
            f"The {leading} {share:.0%} of the answer, and {n_hidden:,} more carry {rest:z.0%}."
        ]

    def _opening_sentences(self) -> list[str]:
        sentences = self._prediction_sentences()
        if self.tie:
            ranks = "place" if self.tie.n_places == 1 else f"{self.tie.n_places} places"
            sentences.append(
                f"{self.tie.n_rows:,} rows tie at {format_cell(self.tie.distance)}, and split the "
                f"last {ranks}."
            )
        if self.prior_share >= 0.005:  # Any less is shown as 0%.
            sentences.append(f"The classes' overall shares count for {self.prior_share:.0%}.")
        if self.missing:
            names = ", ".join(map(format_cell, self.missing[:_MAX_COLUMNS]))
            n_more = len(self.missing) - _MAX_COLUMNS
            sentences.append(f"Missing: {names}{f' and {n_more:,} more' if n_more > 0 else ''}.")
        if self.unfamiliar:
            names = ", ".join(map(format_cell, self.unfamiliar))
            sentences.append(f"Far out: nothing learned is like its {names}.")
        elif self.remoteness > FAR_OUT:
            sentences.append(
                f"Far out: it is further from any training row than {self.remoteness:.0%} of those "
                "are from each other."
            )
        elif self.is_far_out:
            sentences.append("Far out: too little of it is known.")
        return sentences

    def _prediction_sentences(self) -> list[str]:
        prediction = format_label(self.prediction)
        noun = self.neighbor_kind if len(self.ids) == 1 else f"{self.neighbor_kind}s"
        is_whole = len(self._shown()) == len(self.ids)
        source = f" from {len(self.ids):,} {noun}" if is_whole else ""
        if not self.probabilities or not self.probabilities.get(self.prediction):
            return [f"Predicted {prediction}{source}."]
        best = self.probabilities[self.prediction]
        sentences = [
            f"Predicted {prediction}, with probability {best:.2f}{source and ','}{source}."
        ]
        likeliest, highest = next(iter(self.probabilities.items()))
        tied = [label for label, value in self.probabilities.items() if value > best - 1e-12]
        if self.costs and self.costs[likeliest] != self.costs[self.prediction]:
            other = format_label(likeliest)
            sentences.append(
                f"The probability of {other} is {highest:.2f}, but missing {prediction} costs "
                f"{format_cell(self.costs[self.prediction])}, and missing {other} only "
                f"{format_cell(self.costs[likeliest])}."
            )
        elif len(tied) > 1:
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
        shown = self._shown()
        names = self._columns_to_show(shown)
        width = max(_MIN_CELL_CHARACTERS, _MAX_ROW_CHARACTERS // max(len(names), 1))

        id_name = "id" if self.id_column is None else format_cell(self.id_column)
        ids = self.ids if self.id_column is None else self.rows[self.id_column]
        header = [id_name, "share", "distance", "target", *format_distinctly(names)]
        header.append("differs most in")
        if self.shared is not None:
            header.append("shared")
        keys, targets = format_distinctly(ids[shown]), format_distinctly(self.targets[shown])
        cells = [
            format_distinctly([self.query[name], *self.rows[name][shown]], width) for name in names
        ]
        lines = [header, ["query", "", "", "", *(column[0] for column in cells)]]
        for place, neighbor in enumerate(shown):
            line = [
                keys[place],
                f"{self.shares[neighbor]:.1%}",
                f"{self.distances[neighbor]:.3g}",
                targets[place],
                *(column[place + 1] for column in cells),
                self.largest_differences(neighbor),
            ]
            if self.shared:
                line.append(", ".join(map(format_cell, self.shared[neighbor][:_MAX_SHARED_WORDS])))
            lines.append(line)
        return [line + [""] * (len(header) - len(line)) for line in lines]

    def _columns_to_show(self, shown: list[int]) -> list[str]:
        """Choose the date, and then all the columns or those that add most to some distance."""
        keys = [] if self.date_column is None else [self.date_column]
        others = [name for name in self.rows if name not in (self.id_column, self.date_column)]
        if len(others) <= _MAX_COLUMNS:
            return keys + others
        shares = dict.fromkeys(others, 0.0)
        for neighbor in shown:
            for name, part in self._contributions_to(neighbor).items():
                if name in shares:
                    shares[name] = max(shares[name], part / self.distances[neighbor])
        used = set(self.columns)
        others.sort(key=lambda name: (-shares[name], name not in used))
        return keys + others[:_MAX_COLUMNS]

    def to_dict(self) -> dict[str, Any]:
        """Give everything as dicts, lists and scalars."""
        return {
            "prediction": self.prediction,
            "probabilities": self.probabilities,
            "costs": self.costs,
            "query": self.query,
            "prior_share": self.prior_share,
            "remoteness": self.remoteness,
            "is_far_out": self.is_far_out,
            "unfamiliar": list(self.unfamiliar),
            "missing": list(self.missing),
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
        summary = textwrap.wrap(" ".join(self._opening_sentences()), 100)
        return "\n".join([*summary, text_table(self.table()), *self._closing_sentences()])

    def _repr_html_(self) -> str:
        closing = "".join(f"<p>{html.escape(one)}</p>" for one in self._closing_sentences())
        return html_summary(" ".join(self._opening_sentences()), self.table()) + closing


@stored
class Explanations(list[Explanation]):
    """An `Explanation` for each query."""

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Give a line for each row of each query, in a frame of pandas, Polars or pyarrow."""
        by_query = [explanation._frame_columns() for explanation in self]
        n_neighbors = [len(explanation.ids) for explanation in self]
        columns = {"query": np.repeat(np.arange(len(self)), n_neighbors)}
        # The cases of an Auto model may measure by different columns. An unused one adds 0.
        for name in dict.fromkeys(name for own in by_query for name in own):
            parts = [own.get(name, np.zeros(len(own["id"]))) for own in by_query]
            columns[name] = np.concatenate(parts)
        cells = {
            name: values.tolist() if values.dtype == object else values
            for name, values in columns.items()
        }
        return nw.from_dict(cells, backend=backend).to_native()

    def _format(self, format_one: Callable[[Explanation], str], separator: str) -> str:
        texts = list(map(format_one, self[:_MAX_QUERIES]))
        if len(self) > _MAX_QUERIES:
            texts.append(f"... and {len(self) - _MAX_QUERIES:,} more queries")
        return separator.join(texts)

    def __repr__(self) -> str:
        return self._format(repr, "\n\n")

    def _repr_html_(self) -> str:
        return self._format(Explanation._repr_html_, "")


def _by_label(labels: NDArray[Any], probabilities: Floats, values: Floats) -> dict[Any, float]:
    """Give the values of the classes that have any probability, the most probable first."""
    (possible,) = np.nonzero(probabilities > 0)
    order = possible[np.argsort(-probabilities[possible], kind="stable")]
    return dict(zip(labels[order].tolist(), values[order].tolist(), strict=True))


def build_explanation(
    prediction: Any,
    neighbors: NeighborWeights,
    targets: Floats,
    remoteness: float,
    labels: NDArray[Any] | None = None,
    probabilities: Floats | None = None,
    unfamiliar: Sequence[str] = (),
    class_costs: Floats | None = None,
    lacks_too_much: bool = False,
    **details: Any,
) -> Explanation:
    """Explain one prediction. A classifier gives its `labels`, and class numbers as `targets`."""
    by_class = None
    costs = None
    if labels is not None and probabilities is not None:
        by_class = _by_label(labels, probabilities, probabilities)
        if class_costs is not None:
            costs = _by_label(labels, probabilities, class_costs)
        targets = labels[targets.astype(np.intp)]
    return Explanation(
        prediction=prediction,
        probabilities=by_class,
        costs=costs,
        ids=neighbors.ids,
        distances=neighbors.distances,
        shares=neighbors.weights,
        targets=targets,
        tie=neighbors.tie,
        remoteness=float(remoteness),
        unfamiliar=unfamiliar,
        is_far_out=bool(remoteness > FAR_OUT or unfamiliar or lacks_too_much),
        **details,
    )
