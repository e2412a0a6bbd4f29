"""The candidate distances of a table, each learned once for every trial and once for good."""

from typing import NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Floats32
from nearkin._utils.threads import map_each
from nearkin.auto.folds import INNER_FOLDS, CVPlan
from nearkin.auto.metric.basis import PiecewiseLinearBasis
from nearkin.auto.metric.embedding import (
    Embedding,
    IdentityEmbedding,
    LearnedEmbedding,
    level_codes,
)
from nearkin.auto.metric.optimize import MetricTrainingData, MetricWeights, learn_weights
from nearkin.auto.metric.supervised import (
    SupervisedFeatures,
    choose_penalty,
    fit_supervised_features,
    trend_parts,
)
from nearkin.tables.schema import Features

_STEPS = 240  # In all, over the trials.
_MIN_LEARNED_ROWS, _MAX_LEARNED_VALUES = 12, 1 << 24
_MAX_GUIDING_CLASSES = 32
_MAX_BENT_NUMBERS, _RAMPS = 200, 8
_MIN_PLAIN_NUMBERS = 16
# Where descent starts: how far apart typical rows are, and what a mismatch and the trend count for.
_FIRST_SCALE, _FIRST_MISMATCH, _FIRST_TREND = 3.0, 1.5, 2.0


class _Style(NamedTuple):
    metric: str
    p: int
    scaling: str
    has_trend: bool


_STYLES = [
    _Style("manhattan", 1, "rank", True),
    _Style("manhattan", 1, "rank", False),
    _Style("euclidean", 2, "standard", True),
]


class Candidate(NamedTuple):
    """One distance. Its view for a trial has not seen the targets that the trial scores."""

    by_fold: list[Embedding]
    final: Embedding


def _guiding_targets(targets: Floats, is_regression: bool) -> Floats32:
    """Give standardised amounts, or a 0/1 column for each of the commonest classes."""
    if is_regression:
        return targets[:, None].astype(np.float32)
    counts = np.bincount(targets.astype(np.intp))
    commonest = np.argsort(-counts, kind="stable")[
        : 1 if len(counts) == 2 else _MAX_GUIDING_CLASSES
    ]
    return (targets[:, None] == commonest).astype(np.float32)


def _styles(features: Features, metric: str | None) -> list[_Style]:
    has_columns = features.numbers.shape[1] + features.codes.shape[1] > 0
    styles = [style for style in _STYLES if style.has_trend or has_columns]
    if not has_columns or features.numbers.shape[1] > _MAX_BENT_NUMBERS:
        styles = styles[-1 - has_columns :]
    if metric is None:
        return styles
    return [
        style for style in _STYLES if style.metric == metric and (style.has_trend or has_columns)
    ] or [_STYLES[-1]._replace(metric=metric)]


def _first_scales(
    style: _Style,
    ramps: PiecewiseLinearBasis,
    guides: SupervisedFeatures,
    guided: Floats32,
    variance: float,
) -> MetricWeights:
    groups, n_categories = guides.groups(), len(guides.effects)
    n_weights = np.count_nonzero(ramps.by_rank[:, 0]) + n_categories + len(np.unique(groups))
    scale = _FIRST_SCALE * (n_weights**-0.5 if style.p == 1 else 1.2)
    spreads = np.sqrt(np.bincount(groups, guided.var(axis=1), n_categories + 1) + 1e-3 * variance)
    weights = scale / spreads * np.append(np.ones(n_categories), _FIRST_TREND * style.has_trend)
    heights = ramps.by_rank if style.scaling == "rank" else ramps.by_value
    return MetricWeights(scale * heights, np.full(n_categories, scale * _FIRST_MISMATCH), weights)


def _plain_views(features: Features, metric: str | None) -> list[Embedding]:
    embeddings: list[Embedding] = [
        IdentityEmbedding(metric or "cosine", block) for block in range(len(features.vectors))
    ]
    n_numbers = len(features.sources[0])
    # Pixels, spectra and embeddings are often best left in their own units.
    if (
        n_numbers >= _MIN_PLAIN_NUMBERS
        and len(set(features.sources[0])) == n_numbers
        and not features.n_levels
    ):
        embeddings.append(IdentityEmbedding(metric or "euclidean", None))
    return embeddings


def learn_candidates(
    features: Features,
    targets: Floats,
    sample_weight: Floats,
    is_regression: bool,
    plan: CVPlan,
    metric: str | None,
    n_jobs: int | None,
) -> list[Candidate]:
    """Learn from the plan's sample, which is what the first three arguments hold."""
    ramps = PiecewiseLinearBasis.of(
        features.numbers, _RAMPS if features.numbers.shape[1] <= _MAX_BENT_NUMBERS else 1
    )
    rises, levels, guiding = (
        ramps.rises(features.numbers),
        level_codes(features),
        _guiding_targets(targets, is_regression),
    )
    parts, trials = trend_parts(features, ramps, rises), plan.trials
    penalty = choose_penalty(parts, guiding, np.array([trial.is_learned for trial in trials]))
    (guides,) = fit_supervised_features(
        features, parts, guiding, np.ones((1, len(targets)), bool), penalty
    )

    def prepare(number: int) -> tuple[SupervisedFeatures, MetricTrainingData]:
        trial = trials[number]
        rows, masks = (
            np.flatnonzero(trial.is_learned),
            np.tile(trial.is_learned, (1 + INNER_FOLDS, 1)),
        )
        masks[1 + trial.folds, rows] = False
        own, *inner = fit_supervised_features(features, parts, guiding, masks, penalty)
        kept = slice(max(2048, _MAX_LEARNED_VALUES // (1 + ramps.starts.size)))
        rows = rows[kept] if len(rows) >= _MIN_LEARNED_ROWS else rows[:0]
        data = MetricTrainingData(
            rises[:, :, rows],
            levels[:, rows],
            targets[rows].astype(np.float32),
            np.maximum(sample_weight[rows] / sample_weight.max(), 1e-12).astype(np.float32),
            trial.units[: len(rows)],
            trial.folds[: len(rows)],
            [one.coordinates(features.codes, parts)[:, rows] for one in inner],
            guides.groups(),
            is_regression,
        )
        return own, data

    trial_guides, lessons = zip(*map_each(prepare, range(len(trials)), n_jobs), strict=True)
    guided, variance = (
        guides.coordinates(features.codes, parts),
        float(guiding.var(axis=0).sum()) or 1.0,
    )
    styles = _styles(features, metric)
    jobs = [(style, number) for style in styles for number in range(len(trials))]

    def learn(job: tuple[_Style, int]) -> MetricWeights:
        style, number = job
        start = _first_scales(style, ramps, guides, guided, variance)
        return learn_weights(lessons[number], start, style.p, _STEPS // len(trials), number)

    learned = dict(zip(jobs, map_each(learn, jobs, n_jobs, "Weighing the columns"), strict=True))
    candidates = [
        Candidate([embedding] * len(trials), embedding)
        for embedding in _plain_views(features, metric)
    ]
    for style in styles:
        scales = [learned[style, number] for number in range(len(trials))]
        mean = MetricWeights(*(np.mean(arrays, axis=0) for arrays in zip(*scales, strict=True)))
        embeddings: list[Embedding] = [
            LearnedEmbedding(*style[:3], ramps, *own)
            for own in zip(trial_guides, scales, strict=True)
        ]
        candidates.append(Candidate(embeddings, LearnedEmbedding(*style[:3], ramps, guides, mean)))
    return candidates
