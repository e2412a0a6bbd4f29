"""Comparing a model's scores with the baselines', in plain words."""

from nearkin.model_selection.result import SCORE_NAMES, Evaluation
from nearkin.tables.display import format_score

_CHANCE_AUC = 0.5
_SCORE_TOLERANCE = 0.002

_WORKS = "k-NN works here"
_NO_SIGNAL = "k-NN finds no reliable signal here"


def _ranking_sentence(evaluation: Evaluation) -> tuple[bool, str]:
    """Tell whether probabilities rank the rows, and say so with what their log loss adds."""
    auc = f"an AUC of {format_score(evaluation.scores['roc_auc'])}, against 0.5 by chance"
    low, _ = evaluation.intervals["roc_auc"]
    if low <= _CHANCE_AUC:
        return False, f"{_NO_SIGNAL}: on unseen rows it has {auc}."
    loss = evaluation.scores["log_loss"]
    constant = evaluation.baselines["majority"]["log_loss"]
    losses = (
        f"log loss is {format_score(loss)}, against {format_score(constant)} for always giving "
        "the classes' shares"
    )
    if loss < constant:
        return True, f"{_WORKS}: it ranks unseen rows with {auc}, and its {losses}."
    return True, f"k-NN ranks unseen rows with {auc}, but its probabilities are poor: its {losses}."


def _prediction_sentence(evaluation: Evaluation, name: str) -> tuple[bool, str]:
    """Tell whether predictions beat a constant guess by the score `name`, and say so."""
    constant = next(iter(evaluation.baselines.values()))[name]
    guess = "the mean" if evaluation.classes is None else "the commonest class"
    low, _ = evaluation.intervals[name]
    is_useful = low > max(constant, 0)
    return is_useful, (
        f"{_WORKS if is_useful else _NO_SIGNAL}: its {SCORE_NAMES[name]} on unseen rows is "
        f"{format_score(evaluation.scores[name])}, against {format_score(constant)} for always "
        f"guessing {guess}."
    )


def _linear_sentences(evaluation: Evaluation, name: str, is_useful: bool) -> list[str]:
    """Compare with the linear baseline by the score `name`; where AUCs agree, by log loss."""
    linear = evaluation.baselines["linear"]
    low, high = evaluation.intervals[name]
    figures = format_score(linear[name])
    is_as_good = linear[name] >= low - _SCORE_TOLERANCE
    if name == "roc_auc":
        figures = f"AUC {figures}, log loss {format_score(linear['log_loss'])}"
        _, highest_loss = evaluation.intervals["log_loss"]
        is_as_good = is_as_good and linear["log_loss"] <= highest_loss + _SCORE_TOLERANCE
    if linear[name] > high:
        return [f"A linear model does better here ({figures}), so prefer that."]
    if not is_useful:
        return []
    if is_as_good:
        return [f"A linear model does as well here ({figures}), and is simpler."]
    return [f"It beats a linear model ({figures})."]


def compare_with_baselines(evaluation: Evaluation) -> list[str]:
    """Compare a model with the baselines in sentences, going by its confidence intervals.

    A classifier is judged by its probabilities, if it has any: a rare class may be ranked well
    and still never be the likeliest.
    """
    if "roc_auc" in evaluation.scores:
        name = "roc_auc"
        is_useful, sentence = _ranking_sentence(evaluation)
    else:
        name = "r2" if evaluation.classes is None else "balanced_accuracy"
        is_useful, sentence = _prediction_sentence(evaluation, name)
    if "linear" not in evaluation.baselines:
        return [sentence]
    return [sentence, *_linear_sentences(evaluation, name, is_useful)]
