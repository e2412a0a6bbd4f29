"""Why a prediction came out as it did, and how that is shown."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nearkin._utils.arrays import Floats
from nearkin.storage.objects import stored
from nearkin.tables.display import format_cell, text_table

_MAX_ROWS, _MAX_COLUMNS, _MAX_QUERIES, _MAX_NAMED = 8, 5, 10, 2
_MAX_CELLS = 140  # Of one row, together.
_MAX_FRAME_COLUMNS = 2000


@stored
class Tie(NamedTuple):
    """Equally far rows that split the last of the k places."""

    n_rows: int
    n_places: int
    distance: float


@stored
@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The rows behind one prediction, the weightiest first.

    Attributes
    ----------
    prediction, probabilities
        The answer; for a classifier, also a dict of the classes that have any probability.
    ids, distances, targets : ndarray
        The rows that count.
    shares : ndarray
        Their parts in the answer. A mean or a linear fit is ``shares @ targets``, and a class's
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
        Equally far rows that split the last places.
    remoteness : float
        The share of training rows whose nearest row is nearer than the query's is.
    unfamiliar : list
        Important columns in which the query has a value unlike any learned.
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
    unit: str = "row"  # What the ids number: rows, or the tables of an LSH model.

    def _parts(self, place: int) -> dict[Any, float]:
        """Give the columns that add anything to one distance, the largest first."""
        if self.contributions is None:
            return {}
        own = sparse.csr_array(self.contributions[[place]])
        return {
            self.columns[own.indices[at]]: float(own.data[at])
            for at in np.argsort(-own.data, kind="stable")
        }

    def sentences(self) -> list[str]:
        """Say what was predicted, and anything that should give pause."""
        chance = self.probabilities and self.probabilities.get(self.prediction)
        count = f"{len(self.ids):,} {self.unit}{'s' * (len(self.ids) != 1)}"
        said = [
            "Predicted "
            f"{format_cell(self.prediction)}{f', with probability {chance:.2f},' if chance else ''} from "
            f"{count}."
        ]
        level = [
            name
            for name, one in (self.probabilities or {}).items()
            if chance and one > chance - 1e-12
        ]
        if len(level) > 1:
            said.append(f"The vote was drawn between {' and '.join(map(format_cell, level))}.")
        if self.tie:
            places = "place" if self.tie.n_places == 1 else f"{self.tie.n_places} places"
            said.append(
                f"{self.tie.n_rows:,} rows tie at {format_cell(self.tie.distance)}, and split the last "
                f"{places}."
            )
        if self.prior_share >= 0.005:
            said.append(f"The classes' overall shares count for {self.prior_share:.0%}.")
        if self.unfamiliar:
            said.append(
                f"Far out: nothing learned is like its {', '.join(map(format_cell, self.unfamiliar))}."
            )
        elif self.is_far_out:
            said.append(
                f"Far out: it is further from any training row than {self.remoteness:.0%} of those "
                "are from each other."
            )
        return said

    def _telling_columns(self, parts: list[dict[Any, float]]) -> list[str]:
        """Choose the cells to show: all, or those that make the most of some row's distance."""
        if len(self.rows) <= _MAX_COLUMNS:
            return list(self.rows)
        shares = {name: 0.0 for name in self.columns if name in self.rows}
        for own, distance in zip(parts, self.distances, strict=False):
            for name in shares.keys() & own.keys():
                shares[name] = max(shares[name], own[name] / distance)
        return (sorted(shares, key=lambda name: -shares[name]) or list(self.rows))[:_MAX_COLUMNS]

    def table(self) -> list[list[str]]:
        """Give the weightiest rows under the query, as lines of text cells; the header is first."""
        if self.unit != "row":
            voters = zip(self.ids, self.shares, self.targets, strict=True)
            return [
                [self.unit, "share", "answer"],
                *([str(one), f"{share:.1%}", format_cell(answer)] for one, share, answer in voters),
            ]
        places = range(min(len(self.ids), _MAX_ROWS))
        parts = [self._parts(place) for place in places]
        names = self._telling_columns(parts)
        longest = max(40, _MAX_CELLS // max(len(names), 1))
        lines = [
            [
                "id",
                "share",
                "distance",
                "target",
                *map(format_cell, names),
                "differs most in",
                "shared",
            ],
            [
                "query",
                "",
                "",
                "",
                *(format_cell(self.query[name], longest) for name in names),
                "",
                "",
            ],
        ]
        for place, own in zip(places, parts, strict=True):
            leading = [(name, part / self.distances[place]) for name, part in own.items()][
                :_MAX_NAMED
            ]
            lines.append(
                [
                    str(self.ids[place]),
                    f"{self.shares[place]:.1%}",
                    f"{self.distances[place]:.3g}",
                    format_cell(self.targets[place]),
                    *(format_cell(self.rows[name][place], longest) for name in names),
                    ", ".join(
                        f"{format_cell(name)} {share:.0%}"
                        for name, share in leading
                        if share >= 0.1 or name == leading[0][0]
                    ),
                    ", ".join(map(format_cell, self.shared[place][:5])) if self.shared else "",
                ]
            )
        if rest := len(self.ids) - len(places):
            lines.append(
                [f"{rest:,} more", f"{self.shares[len(places) :].sum():.1%}"]
                + [""] * (len(lines[0]) - 2)
            )
        return [line[:-1] for line in lines] if self.shared is None else lines

    def to_dict(self) -> dict[str, Any]:
        """Give everything as plain values."""
        names = "prediction", "probabilities", "query", "prior_share", "remoteness", "is_far_out"
        neighbors = [
            {
                "id": self.ids[place],
                "share": self.shares[place],
                "distance": self.distances[place],
                "target": self.targets[place],
                "row": {name: values[place] for name, values in self.rows.items()},
                "contributions": self._parts(place),
                "shared": self.shared and self.shared[place],
            }
            for place in range(len(self.ids))
        ]
        rest = {
            "unfamiliar": list(self.unfamiliar),
            "tie": self.tie and self.tie._asdict(),
            "neighbors": neighbors,
        }
        return {name: getattr(self, name) for name in names} | rest

    def _columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {
            "id": self.ids,
            "share": self.shares,
            "distance": self.distances,
            "target": self.targets,
        }
        if self.shared is not None:
            columns["shared"] = np.array([", ".join(map(str, one)) for one in self.shared], object)
        extras = dict(self.rows)
        if isinstance(self.contributions, np.ndarray) and len(self.columns) <= _MAX_FRAME_COLUMNS:
            extras |= {
                f"distance from {name}": own
                for name, own in zip(self.columns, self.contributions.T, strict=True)
            }
        for name, values in extras.items():
            while name in columns or name == "query":
                name += "_data"
            columns[name] = values
        return columns

    def to_frame(self, backend: str = "pandas") -> Any:
        """Give a line for each row, in a frame of ``"pandas"``, ``"polars"`` or ``"pyarrow"``."""
        return Explanations([self]).to_frame(backend)

    def __repr__(self) -> str:
        return "\n".join(
            [*textwrap.wrap(" ".join(self.sentences()), 100), text_table(self.table())]
        )

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag} style='text-align:left'>{html.escape(cell)}</{tag}>" for cell in line)
            for place, line in enumerate(self.table())
            for tag in ["td" if place else "th"]
        )
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        # The class keeps a notebook from reading dollar signs as mathematics.
        body = f"<p>{html.escape(' '.join(self.sentences()))}</p><table>{table}</table>"
        return f"<div class='tex2jax_ignore mathjax_ignore'>{body}</div>"


@stored
class Explanations(list[Explanation]):
    """An `Explanation` for each query."""

    def to_frame(self, backend: Any = "pandas") -> Any:
        """Give a line for each row of each query, in a frame of pandas, Polars or pyarrow."""
        parts = [one._columns() for one in self]
        columns = {"query": np.repeat(np.arange(len(self)), [len(one.ids) for one in self])}
        columns |= {
            name: np.concatenate([part[name] for part in parts])
            for name in (parts[0] if parts else ())
        }
        plain = {
            name: values.tolist() if values.dtype == object else values
            for name, values in columns.items()
        }
        return nw.from_dict(plain, backend=backend).to_native()

    def _shown(self, show: Any, separator: str) -> str:
        rest = (
            [f"... and {len(self) - _MAX_QUERIES:,} more queries"]
            if len(self) > _MAX_QUERIES
            else []
        )
        return separator.join([*map(show, self[:_MAX_QUERIES]), *rest])

    def __repr__(self) -> str:
        return self._shown(repr, "\n\n")

    def _repr_html_(self) -> str:
        return self._shown(Explanation._repr_html_, "")
