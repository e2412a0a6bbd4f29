"""How an Auto model's outputs are laid out in model files and pickles.

The file format is flatter than the model. An output has one list of members, each marked with its
case. The calibration for familiar rows holds those of the other cases, and the first output holds
the further ones. Only this module knows that layout.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.auto.ensemble import Ensemble, EnsembleMember, TargetScaler
from nearkin.auto.output import Output
from nearkin.auto.tuning.cases import FAMILIAR, cases_of
from nearkin.auto.uncertainty.conformal import ConformalScores
from nearkin.auto.uncertainty.intervals import Bounds
from nearkin.auto.updates.raw_rows import RawRows
from nearkin.estimators.decisions import Costs, checked_costs
from nearkin.model_selection.splits.row_keys import ordered_columns
from nearkin.predict.targets import as_sample_weight
from nearkin.storage.objects import stored
from nearkin.tables.months import are_year_parts
from nearkin.tables.schema import Schema


@stored
class StoredMember(SimpleNamespace):
    """The fields of an `EnsembleMember`, and the `case` that it answers."""


@stored
class StoredScores(SimpleNamespace):
    """The fields of `ConformalScores`, and `by_case`: the `StoredScores` of the other cases."""


@stored
@dataclass(frozen=True, eq=False)
class StoredOutput:
    """The fields of an `Output`, with its cases flattened."""

    schema: Schema
    members: list[StoredMember]
    conformal_scores: StoredScores
    target_scaler: TargetScaler | None
    raw_rows: RawRows
    column_weights: dict[str, float]
    dropped_fingerprints: NDArray[np.uint64]
    target_bounds: Bounds
    time_column: str | None
    group_column: str | None
    costs: Costs
    wild_weights: Mapping[int, float]
    further_outputs: tuple["StoredOutput", ...]


# The fields that `Output` and `StoredOutput` have in common.
_SHARED_FIELDS = [field.name for field in fields(Output) if field.name != "cases"]


def _fields_of(record: object, names: Sequence[str]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def to_stored_form(outputs: Sequence[Output]) -> StoredOutput:
    """Lay out a model's outputs for a file or a pickle. No array is copied."""
    first, *others = outputs
    members = [
        StoredMember(**member._asdict(), case=case)
        for case, ensemble in first.cases.items()
        for member in ensemble.members
    ]
    scores = {
        case: StoredScores(**ensemble.conformal_scores._asdict(), by_case={})
        for case, ensemble in first.cases.items()
    }
    familiar = scores.pop(FAMILIAR)
    familiar.by_case = scores
    return StoredOutput(
        members=members,
        conformal_scores=familiar,
        further_outputs=tuple(to_stored_form([other]) for other in others),
        **_fields_of(first, _SHARED_FIELDS),
    )


def from_stored_form(first: StoredOutput) -> tuple[Output, ...]:
    """Undo `to_stored_form`. Parts that do not fit together, as in a damaged file, are refused."""
    for other in first.further_outputs:
        if other.further_outputs or None in (first.target_scaler, other.target_scaler):
            raise ValueError("Only a regressor has further outputs, and those have none.")
    return tuple(map(_restored_output, [first, *first.further_outputs]))


def _restored_output(record: StoredOutput) -> Output:
    scores = {FAMILIAR: record.conformal_scores, **record.conformal_scores.by_case}
    cases = {
        case: Ensemble([], ConformalScores(**_fields_of(one, ConformalScores._fields)))
        for case, one in scores.items()
    }
    output = Output(cases=cases, **_fields_of(record, _SHARED_FIELDS))
    expected = cases_of(output.structure) if len(cases) > 1 else [FAMILIAR]
    with_members = {member.case for member in record.members}
    if record.members[0].case != FAMILIAR or not with_members == cases.keys() == set(expected):
        raise ValueError("Each case needs both its neighbour models and its calibration.")
    for member in record.members:
        restored = EnsembleMember(**_fields_of(member, EnsembleMember._fields))
        cases[member.case].members.append(restored)
    _check_output(output)
    return output


def _check_output(output: Output) -> None:
    schema = output.schema
    # A class with a cost may have been forgotten since, so only the form is checked.
    checked_costs(output.costs, np.fromiter(output.costs or (), object))
    wild_ids = list(output.wild_weights)
    if wild_ids and (
        output.target_scaler is None
        or len(output.training_set.index.validate_ids(wild_ids, "wild_weights")) < len(wild_ids)
        or not as_sample_weight(list(output.wild_weights.values()), len(wild_ids)).all()
    ):
        raise ValueError("Only a regressor's rows of some weight can have wild targets.")
    time, group = output.time_column, output.group_column
    if time is not None and not schema.encoding_of(time).is_ordered:
        raise ValueError(f"The column {time!r} cannot hold a model's times.")
    for year, parts in schema.year_parts.items():
        if not (schema.encoding_of(year).is_ordered and are_year_parts(parts, schema.encodings)):
            raise ValueError(f"The columns {parts!r} cannot be parts of the years in {year!r}.")
    if group is not None and not schema.encoding_of(group).can_hold_groups:
        raise ValueError(f"The column {group!r} cannot hold a model's groups.")
    for _, scores in output.cases.values():
        reach, exponent = scores.growth
        if not (reach > 0 and 0 <= exponent <= 1):
            raise ValueError(f"Errors cannot grow by the power {exponent} up to {reach}.")
        if scores.slopes and not (
            scores.slopes.keys() <= set(ordered_columns(schema))
            and all(map(math.isfinite, scores.slopes.values()))
        ):
            raise ValueError("Slopes must be finite, and those of numbers or dates.")
