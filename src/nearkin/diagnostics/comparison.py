"""Comparing a model's scores with the baselines', in sentences."""

from nearkin.model_selection.evaluation.baselines import LAST_KNOWN
from nearkin.model_selection.evaluation.result import Evaluation
from nearkin.model_selection.scoring.scores import SCORE_NAMES
from nearkin.tables.display import format_score

_CHANCE_AUC = 0.5
_SCORE_TOLERANCE = 0.002  # A baseline this near the model's interval counts as equally good.

_WORKS = "k-NN works here"
_NO_SIGNAL = "k-NN finds no reliable signal here"


def _rows(evaluation: Evaluation) -> str:
    """Give an evaluation's heading as it reads inside a sentence."""
    return evaluation.heading[0].lower() + evaluation.heading[1:]


def _ranking_sentence(evaluation: Evaluation) -> tuple[bool, str]:
    """Tell whether the AUC beats chance, and give a sentence on the AUC and the log loss."""
    auc = f"an AUC of {format_score(evaluation.scores['roc_auc'])}, against 0.5 by chance"
    low, _ = evaluation.intervals["roc_auc"]
    if low <= _CHANCE_AUC:
        return False, f"{_NO_SIGNAL}: on {_rows(evaluation)} it has {auc}."
    loss = evaluation.scores["log_loss"]
    constant = evaluation.baselines["majority"]["log_loss"]
    losses = (
        f"log loss is {format_score(loss)}, against {format_score(constant)} for always giving "
        "the classes' shares"
    )
    if loss < constant:
        return True, f"{_WORKS}: it ranks {_rows(evaluation)} with {auc}, and its {losses}."
    return True, (
        f"k-NN ranks {_rows(evaluation)} with {auc}, but its probabilities are poor: its {losses}."
    )


def _prediction_sentence(evaluation: Evaluation, name: str) -> tuple[bool, str]:
    """Tell whether predictions beat a constant guess by the score `name`, and give a sentence."""
    constant = next(iter(evaluation.baselines.values()))[name]
    guess = "the mean" if evaluation.classes is None else "the commonest class"
    low, _ = evaluation.intervals[name]
    is_useful = low > max(constant, 0)
    return is_useful, (
        f"{_WORKS if is_useful else _NO_SIGNAL}: its {SCORE_NAMES[name]} on {_rows(evaluation)} is "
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


def _last_known_sentences(evaluation: Evaluation, name: str, is_useful: bool) -> list[str]:
    """Compare with repeating the last known value, by the score `name`."""
    score = evaluation.baselines[LAST_KNOWN][name]
    low, _ = evaluation.intervals[name]
    figure = format_score(score)
    if score > evaluation.scores[name]:
        return [f"Repeating the last known value does better ({figure})."]
    if not is_useful:
        return []
    if score >= low - _SCORE_TOLERANCE:
        return [f"Repeating the last known value does as well ({figure})."]
    return [f"It beats repeating the last known value ({figure})."]


def _deciding_score(evaluation: Evaluation) -> str:
    if "roc_auc" in evaluation.scores:
        return "roc_auc"
    return "r2" if evaluation.classes is None else "balanced_accuracy"


def compare_with_baselines(evaluation: Evaluation) -> list[str]:
    """Compare a model with the baselines in sentences, going by its confidence intervals.

    The verdict is on the kind of held-out rows with the worst score, and each other kind gets one
    sentence. A classifier is judged by its probabilities, if it has any, because a rare class may
    be ranked well and still never be the likeliest.
    """
    worst, *others = (one for _, one in evaluation.by_case())
    name = _deciding_score(worst)
    if name == "roc_auc":
        is_useful, sentence = _ranking_sentence(worst)
    else:
        is_useful, sentence = _prediction_sentence(worst, name)
    sentences = [sentence]
    if LAST_KNOWN in worst.baselines:
        sentences += _last_known_sentences(worst, name, is_useful)
    if "linear" in worst.baselines:
        sentences += _linear_sentences(worst, name, is_useful)
    for one in others:
        name = _deciding_score(one)
        sentence = f"On {_rows(one)}, its {SCORE_NAMES[name]} is {format_score(one.scores[name])}"
        if LAST_KNOWN in one.baselines:
            score = format_score(one.baselines[LAST_KNOWN][name])
            sentence += f", against {score} for the last known value"
        sentences.append(f"{sentence}.")
    return sentences
