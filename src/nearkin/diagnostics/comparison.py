"""Comparing a model's scores with the baselines', in sentences.

One rule serves every baseline. A lead is *clear* if the baseline's score lies outside the model's
95% interval. One of the two *beats* the other if it has a clear lead on some score, and is behind
on none.
"""

from typing import NamedTuple

from nearkin.model_selection.evaluation.baselines import LAST_KNOWN, SEASONAL_NAIVE
from nearkin.model_selection.evaluation.result import (
    FAMILIAR_ROWS,
    LATER_ROWS,
    LATER_ROWS_OF_NEW_GROUPS,
    NEW_GROUPS,
    UNSEEN_ROWS,
    Evaluation,
    split_heading,
)
from nearkin.model_selection.scoring.scores import SCORE_NAMES
from nearkin.tables.display import format_list, format_score

_SCORE_TOLERANCE = 0.002  # A baseline this near the model's interval counts as within it.
_MIN_LEAD = 0.01  # A smaller lead over guessing counts for nothing, unless it is clear.
_LOSSES = ("log_loss", "mean_cost")  # Lower is better.

_BASELINE_NAMES = {
    "mean": "always guessing the mean",
    "majority": "always guessing the same",
    "linear": "a linear model",
    LAST_KNOWN: "repeating the last known value",
    SEASONAL_NAIVE: "repeating the last season",
}

# What each case's scores apply to, in the order in which the verdict takes them.
_USES = {
    UNSEEN_ROWS: "predict a mix of rows like all those that were scored",
    LATER_ROWS: "predict times after the last one in the data",
    NEW_GROUPS: "predict for any {group} that is not in the data",
    LATER_ROWS_OF_NEW_GROUPS: "predict later times for any {group} that is not in the data",
    FAMILIAR_ROWS: "fill in rows among those that are in the data",
}

_WORKS = "works"
_HAS_SIGNAL = "finds a signal"
_UNCLEAR = "is not clearly better than guessing"
_NO_SIGNAL = "finds no reliable signal"


def _judged_scores(evaluation: Evaluation) -> list[str]:
    """Name the scores that the verdict goes by.

    A classifier is judged by its probabilities, if it has any, because a rare class may be ranked
    well and still never be the likeliest.
    """
    if evaluation.classes is None:
        return ["r2"]
    names = ["roc_auc", "log_loss"] if "roc_auc" in evaluation.scores else ["balanced_accuracy"]
    return ["mean_cost", *names] if "mean_cost" in evaluation.scores else names


class _Standing(NamedTuple):
    """How the model stands against one baseline."""

    baseline: str
    ahead: list[str]  # The scores on which the model is ahead, as the table prints them.
    behind: list[str]
    is_clearly_ahead: bool  # On any score.
    is_clearly_behind: bool

    @classmethod
    def of(cls, evaluation: Evaluation, baseline: str) -> "_Standing":
        ahead, behind = [], []
        is_clearly_ahead = is_clearly_behind = False
        for name in _judged_scores(evaluation):
            own, other = evaluation.scores[name], evaluation.baselines[baseline][name]
            if format_score(own) == format_score(other):
                continue
            low, high = evaluation.intervals[name]
            is_clear = not low - _SCORE_TOLERANCE <= other <= high + _SCORE_TOLERANCE
            if (own < other) == (name in _LOSSES):
                ahead.append(name)
                is_clearly_ahead |= is_clear
            else:
                behind.append(name)
                is_clearly_behind |= is_clear
        return cls(baseline, ahead, behind, is_clearly_ahead, is_clearly_behind)

    @property
    def wins(self) -> bool:
        return self.is_clearly_ahead and not self.behind

    @property
    def loses(self) -> bool:
        return self.is_clearly_behind and not self.ahead


def _standings(evaluation: Evaluation) -> list[_Standing]:
    """Compare with each baseline. The constant guess is the first."""
    return [_Standing.of(evaluation, baseline) for baseline in evaluation.baselines]


def _outcome(evaluation: Evaluation) -> str:
    """Sum up a case in words that follow "k-NN"."""
    guess, *others = _standings(evaluation)
    if not guess.is_clearly_ahead:
        constant = evaluation.baselines[guess.baseline]
        leads = [abs(evaluation.scores[name] - constant[name]) for name in guess.ahead]
        return _UNCLEAR if max(leads, default=0) > _MIN_LEAD and not guess.behind else _NO_SIGNAL
    is_poor = not guess.wins or evaluation.scores.get("r2", 0) < 0
    return _HAS_SIGNAL if is_poor or any(one.loses for one in others) else _WORKS


def _figures(evaluation: Evaluation, scores: dict[str, float]) -> str:
    names = _judged_scores(evaluation)
    return ", ".join(f"{SCORE_NAMES[name]} {format_score(scores[name])}" for name in names)


def _named(evaluation: Evaluation, baseline: str) -> str:
    return f"{_BASELINE_NAMES[baseline]} ({_figures(evaluation, evaluation.baselines[baseline])})"


def _titles(names: list[str]) -> str:
    return format_list([SCORE_NAMES[name] for name in names])


def _baseline_sentences(evaluation: Evaluation) -> list[str]:
    """Say which baselines beat the model, which do as well, and which it beats."""
    standings = _standings(evaluation)

    def subject(chosen: list[_Standing]) -> str:
        names = format_list([_named(evaluation, one.baseline) for one in chosen])
        return names[0].upper() + names[1:]

    def do(chosen: list[_Standing], how: str) -> list[str]:
        verb = "does" if len(chosen) == 1 else "do"
        return [f"{subject(chosen)} {verb} {how}."] if chosen else []

    level = [one for one in standings if not (one.is_clearly_ahead or one.is_clearly_behind)]
    sentences = do([one for one in standings if one.loses], "better")
    sentences += [
        f"{subject([one])} is ahead on {_titles(one.behind)}, and behind on {_titles(one.ahead)}."
        for one in standings
        if not (one.wins or one.loses or one in level)
    ]
    sentences += do(level, "about as well, within the 95% interval")
    if beaten := [_named(evaluation, one.baseline) for one in standings if one.wins]:
        sentences.append(f"k-NN beats {format_list(beaten)}.")
    return sentences


def _case_sentences(evaluation: Evaluation, where: str) -> list[str]:
    outcome = _outcome(evaluation)
    sentences = [f"k-NN {outcome} {where} ({_figures(evaluation, evaluation.scores)})."]
    if outcome == _HAS_SIGNAL and "log_loss" in _standings(evaluation)[0].behind:
        sentences.append("It ranks the rows, but its probabilities are poor.")
    if outcome == _HAS_SIGNAL and evaluation.scores.get("r2", 0) < 0:
        sentences.append("But an R² below 0 means that its errors exceed the targets' own spread.")
    return sentences + _baseline_sentences(evaluation)


def _when_it_applies(heading: str) -> str:
    case, columns = split_heading(heading)
    group = columns[-1] if columns else "group"
    return f'To {_USES[case].format(group=group)}, go by the scores under "{case}".'


def _lowered(heading: str) -> str:
    return heading[0].lower() + heading[1:]


def _summary(cases: list[tuple[str, Evaluation]]) -> str:
    """Say where the model works and where it does not, the best outcome first."""
    clauses = []
    for outcome in _WORKS, _HAS_SIGNAL, _UNCLEAR, _NO_SIGNAL:
        names = [split_heading(heading)[0] for heading, one in cases if _outcome(one) == outcome]
        if names:
            clauses.append(f"{outcome} {format_list([f'on {_lowered(one)}' for one in names])}")
    return f"The score depends on the rows that you ask about. k-NN {'. It '.join(clauses)}."


def verdict_paragraphs(evaluation: Evaluation) -> list[list[str]]:
    """Give the sentences for each kind of held-out rows.

    Several kinds get a summary first, and each then says when it applies.
    """
    if not evaluation.others:
        is_named = evaluation.heading != UNSEEN_ROWS
        where = f"on {_lowered(split_heading(evaluation.heading)[0])}" if is_named else "here"
        return [_case_sentences(evaluation, where)]
    cases = sorted(evaluation.by_case(), key=lambda pair: [*_USES].index(split_heading(pair[0])[0]))
    return [
        [_summary(cases)],
        *([_when_it_applies(heading), *_case_sentences(one, "there")] for heading, one in cases),
    ]
