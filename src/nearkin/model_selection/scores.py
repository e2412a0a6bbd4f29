"""Scoring every rule of a sweep: the common scores as running sums, the others by replaying."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import check_scoring

from nearkin._utils.arrays import Floats
from nearkin._utils.threads import balanced_blocks, run_each
from nearkin.model_selection.sweep import PredictParams, Sweep
from nearkin.predict.classes import distinct
from nearkin.predict.local_linear import Surroundings

_BLOCK_ANSWERS = 1 << 17
_MIN_THREADED = 512

# Each score's loss for one row, from the answers and the truth.
_CLASS_LOSSES: dict[str, Callable[[Floats, Floats], Any]] = {
    "accuracy": lambda answers, truth: (answers == truth).all(axis=2, keepdims=True),
}
_AMOUNT_LOSSES: dict[str, Callable[[Floats, Floats], Any]] = {
    **dict.fromkeys(
        ["r2", "neg_mean_squared_error", "neg_root_mean_squared_error"],
        lambda answers, truth: np.square(answers - truth),
    ),
    "neg_mean_absolute_error": lambda answers, truth: np.abs(answers - truth),
}


def named_scorings(scoring: Any, is_classifier: bool) -> dict[str, Any]:
    """Give `scoring` as scorers or their names, under their keys in the results."""
    if scoring is None:
        return {"score": "accuracy" if is_classifier else "r2"}
    if isinstance(scoring, Mapping):
        return dict(scoring)
    if isinstance(scoring, list | tuple | set):
        return {name: name for name in (sorted(scoring) if isinstance(scoring, set) else scoring)}
    return {"score": scoring}


def _from_losses(name: str, means: Floats, truth: Floats, masses: Floats) -> Floats:
    """Finish a score, from the mean loss of each rule and output."""
    if name == "r2":
        centered = truth - np.average(truth, axis=0, weights=masses)
        variances = np.average(centered**2, axis=0, weights=masses)
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = np.where(means == 0, 1.0, np.where(variances > 0, 1 - means / variances, 0.0))
        return scores.mean(axis=1) if len(truth) > 1 else np.full(len(means), np.nan)
    if name == "neg_root_mean_squared_error":
        means = np.sqrt(means)
    return means.mean(axis=1) * (1 if name == "accuracy" else -1)


def _as_answers(sweep: Sweep, y: NDArray[Any]) -> Floats:
    """Put targets in the form of a sweep's answers; a class that it never saw is -1."""
    columns = y.reshape(len(y), -1)
    if not sweep.memory.classes:
        return np.asarray(columns, np.float64)
    truth = np.empty(columns.shape)
    for output, classes in enumerate(sweep.memory.classes):
        names, places = distinct(np.concatenate([classes.names, columns[:, output]]))
        numbers = np.full(len(names), -1)
        numbers[places[: len(classes.names)]] = np.arange(len(classes.names))
        truth[:, output] = numbers[places[len(classes.names) :]]
    return truth


def _summed_scores(
    sweep: Sweep, n_rules: int, losses: dict[str, Any], y: NDArray[Any], masses: Floats
) -> dict[str, Floats]:
    truth, n_jobs = _as_answers(sweep, y), sweep.memory.snapshot.config.settings.n_jobs
    sums: dict[int, dict[str, Floats]] = {}

    def add_up(around: Surroundings) -> None:
        answers, queries = sweep.answers(around), around.neighbors.positions()
        sums[queries[0]] = {
            name: np.einsum("qro,q->ro", loss(answers, truth[queries, None]), masses[queries])
            for name, loss in losses.items()
        }

    for around in sweep.search():
        largest = max(_MIN_THREADED, _BLOCK_ANSWERS // n_rules)
        # One thread's blocks, so that the sums do not depend on the number of threads.
        parts = balanced_blocks(len(around.neighbors.counts), _MIN_THREADED, largest, 1)
        run_each(add_up, [around.part(part) for part in parts], n_jobs)
    means = {name: sum(sums[at][name] for at in sorted(sums)) / masses.sum() for name in losses}
    return {name: _from_losses(name, means[name], truth, masses) for name in losses}


def score_rules(
    sweep: Sweep,
    rules: Sequence[PredictParams],
    scorings: dict[str, Any],
    y: NDArray[Any],
    masses: Floats | None,
) -> dict[str, Floats]:
    """Give each scoring's score for each of the sweep's rules."""
    known = _CLASS_LOSSES if sweep.memory.classes else _AMOUNT_LOSSES
    if all(isinstance(name, str) and name in known for name in scorings.values()):
        losses = {name: known[name] for name in scorings.values()}
        weights = np.ones(len(y)) if masses is None else masses
        scores = _summed_scores(sweep, len(rules), losses, y, weights)
        return {key: scores[name] for key, name in scorings.items()}
    models = [sweep.replay(rule) for rule in rules]
    extras = {} if masses is None else {"sample_weight": masses}
    scorers = {key: check_scoring(models[0], scoring) for key, scoring in scorings.items()}
    return {
        key: np.array([scorer(model, sweep.token, y, **extras) for model in models], np.float64)
        for key, scorer in scorers.items()
    }
