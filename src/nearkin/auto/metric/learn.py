"""The candidate embeddings of a table: one for each fold, and a final one for all the rows."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from nearkin._utils.arrays import Floats, Floats32
from nearkin._utils.threads import map_each
from nearkin.auto.metric.basis import PiecewiseLinearBasis
from nearkin.auto.metric.embedding import (
    Embedding,
    IdentityEmbedding,
    LearnedEmbedding,
    capped_codes,
)
from nearkin.auto.metric.supervised import (
    Masks,
    SupervisedFeatures,
    choose_penalty,
    fit_supervised_features,
    trend_parts,
)
from nearkin.auto.metric.train_networks import suits_networks, train_networks
from nearkin.auto.metric.train_weights import MetricTrainingData, MetricWeights, learn_weights
from nearkin.auto.tuning.folds import N_INNER_FOLDS, CVPlan, Fold, TuningData
from nearkin.tables.schema import Features

_N_STEPS = 240  # Over all the folds.
_MIN_TRAIN_ROWS = 12  # A fold with fewer keeps the initial weights.
_MAX_TRAIN_VALUES = 1 << 24  # Rows times basis functions. It bounds the memory of each fold.
_MAX_TREND_CLASSES = 64  # Each class adds a coordinate, so only the commonest get a trend.
_N_BINS = 8
_MAX_BINNED_NUMBERS = 200  # With more numbers, each has one bin, and so one weight.
_MIN_NUMBERS_FOR_IDENTITY = 16  # A table with so many numbers may be pixels or a spectrum.
_INITIAL_SCALE = 3.0  # It sets how far apart typical rows are.
# These two are relative to the weight of a standardised number.
_INITIAL_MISMATCH = 1.5
_INITIAL_TREND = 2.0


class _MetricConfig(NamedTuple):
    """One kind of learned embedding. The fields are those of `LearnedEmbedding`."""

    metric: str
    p: int
    scaling: str
    has_trend: bool


_MANHATTAN = _MetricConfig("manhattan", 1, "rank", has_trend=True)
_MANHATTAN_WITHOUT_TREND = _MetricConfig("manhattan", 1, "rank", has_trend=False)
_EUCLIDEAN = _MetricConfig("euclidean", 2, "standard", has_trend=True)


class Candidate(NamedTuple):
    """An embedding that the ensemble may use."""

    by_fold: list[Embedding]  # Each was learned without the targets of its fold's held-out rows.
    final: Embedding


def _metric_configs(features: Features, metric: str | None) -> list[_MetricConfig]:
    """List the embeddings to learn, under the user's `metric` if there is one."""
    n_numbers = features.numbers.shape[1]
    has_only_vectors = n_numbers == 0 and not features.n_levels  # Only the trend reads those.
    if metric == "manhattan":
        return [_MANHATTAN] if has_only_vectors else [_MANHATTAN, _MANHATTAN_WITHOUT_TREND]
    if metric is not None:
        return [_EUCLIDEAN._replace(metric=metric)]
    if has_only_vectors:
        return [_EUCLIDEAN]
    if n_numbers > _MAX_BINNED_NUMBERS:
        return [_MANHATTAN_WITHOUT_TREND, _EUCLIDEAN]
    return [_MANHATTAN, _MANHATTAN_WITHOUT_TREND, _EUCLIDEAN]


def _has_unequal_norms(matrix: Any) -> bool:
    """Tell whether dense vectors differ in norm, which cosine distance does not see."""
    if not isinstance(matrix, np.ndarray):
        return False
    norms = np.linalg.norm(matrix, axis=1)
    return bool(np.ptp(norms) > 0.01 * norms.max())


def _identity_embeddings(features: Features, metric: str | None) -> list[Embedding]:
    embeddings: list[Embedding] = [
        IdentityEmbedding(metric or "cosine", column) for column in range(len(features.vectors))
    ]
    for column, matrix in enumerate(features.vectors):
        if metric is None and _has_unequal_norms(matrix):
            embeddings.append(IdentityEmbedding("euclidean", column))
    # Pixels, spectra and the outputs of other models are often best left in their own units.
    number_names, category_names, _ = features.sources
    is_one_per_column = len(set(number_names)) == len(number_names)  # A date gives several.
    if len(number_names) >= _MIN_NUMBERS_FOR_IDENTITY and is_one_per_column and not category_names:
        embeddings.append(IdentityEmbedding(metric or "euclidean", None))
    return embeddings


def target_matrix(targets: Floats, is_regression: bool) -> Floats32:
    """Give what the supervised features fit: the standard scores, or one-hot common classes."""
    if is_regression:
        return targets[:, None].astype(np.float32)
    counts = np.bincount(targets.astype(np.intp))
    n_columns = 1 if len(counts) == 2 else _MAX_TREND_CLASSES
    commonest = np.argsort(-counts, kind="stable")[:n_columns]
    return (targets[:, None] == commonest).astype(np.float32)


class _Sample:
    """The rows to tune on, with the features that every fold and every embedding shares.

    It does not change once it is made, so the folds may use it from several threads.
    """

    def __init__(
        self,
        features: Features,
        targets: Floats,
        sample_weight: Floats,
        is_regression: bool,
        folds: list[Fold],
    ) -> None:
        self._features = features
        self._targets = targets
        self._sample_weight = sample_weight
        self._is_regression = is_regression
        self._target_matrix = target_matrix(targets, is_regression)
        self._codes = capped_codes(features)

        n_bins = _N_BINS if features.numbers.shape[1] <= _MAX_BINNED_NUMBERS else 1
        self.basis = PiecewiseLinearBasis.of(features.numbers, n_bins)
        self._basis_values = self.basis.transform(features.numbers)
        self._trend_parts = trend_parts(features, self.basis, self._basis_values)

        train_masks = np.array([fold.is_train for fold in folds])
        self._penalty = choose_penalty(self._trend_parts, self._target_matrix, train_masks)
        (self.supervised,) = self._fit_supervised(np.ones((1, features.n_rows), bool))
        self._supervised_variances = self._supervised_coordinates(self.supervised).var(axis=1)

    def _fit_supervised(self, masks: Masks) -> list[SupervisedFeatures]:
        return fit_supervised_features(
            self._features, self._trend_parts, self._target_matrix, masks, self._penalty
        )

    def _supervised_coordinates(self, supervised: SupervisedFeatures) -> Floats32:
        return supervised.transform(self._features.codes, self._trend_parts)

    def targets_and_residuals(self) -> tuple[Floats32, Floats32]:
        """Give what the trend was fitted to, and its residuals, as (row, target)."""
        return self._target_matrix, self._target_matrix - self.supervised.trend(self._trend_parts)

    def prepare_fold(self, fold: Fold) -> tuple[SupervisedFeatures, MetricTrainingData]:
        """Give a fold's supervised features, and the data from which its weights are learned."""
        rows = np.flatnonzero(fold.is_train)
        # The first mask has all the training rows. Each of the others lacks one inner fold.
        masks = np.tile(fold.is_train, (1 + N_INNER_FOLDS, 1))
        masks[1 + fold.inner_folds, rows] = False
        supervised, *cross_fitted = self._fit_supervised(masks)

        n_rows = min(len(rows), max(2048, _MAX_TRAIN_VALUES // (1 + self.basis.starts.size)))
        if n_rows < _MIN_TRAIN_ROWS:
            n_rows = 0
        rows = rows[:n_rows]
        sample_weight = np.maximum(self._sample_weight[rows] / self._sample_weight.max(), 1e-12)
        data = MetricTrainingData(
            # Unlike indexing, `take` gives C order, without which each minibatch copies them all.
            basis_values=self._basis_values.take(rows, axis=2),
            codes=self._codes.take(rows, axis=1),
            targets=self._targets[rows].astype(np.float32),
            sample_weight=sample_weight.astype(np.float32),
            clusters=fold.clusters[:n_rows],
            inner_folds=fold.inner_folds[:n_rows],
            supervised_by_fold=[self._supervised_coordinates(one)[:, rows] for one in cross_fitted],
            supervised_sources=self.supervised.coordinate_sources(),
            is_regression=self._is_regression,
        )
        return supervised, data

    def initial_weights(self, config: _MetricConfig) -> MetricWeights:
        """Give weights under which the numbers and the target encodings have equal variances."""
        sources = self.supervised.coordinate_sources()
        n_categories = len(self._features.n_levels)
        if config.p == 1:
            n_varying_numbers = np.count_nonzero(self.basis.rank_coefficients[:, 0])
            n_weights = n_varying_numbers + n_categories + len(np.unique(sources))
            scale = _INITIAL_SCALE * float(n_weights**-0.5)
        else:
            scale = _INITIAL_SCALE * 1.2

        variances = np.bincount(sources, self._supervised_variances, n_categories + 1)
        min_variance = 1e-3 * (float(self._target_matrix.var(axis=0).sum()) or 1.0)
        supervised = scale / np.sqrt(variances + min_variance)
        supervised[-1] *= _INITIAL_TREND if config.has_trend else 0.0

        is_by_rank = config.scaling == "rank"
        coefficients = self.basis.rank_coefficients if is_by_rank else self.basis.value_coefficients
        mismatches = np.full(n_categories, scale * _INITIAL_MISMATCH)
        return MetricWeights(scale * coefficients, mismatches, supervised)

    def embedding(
        self, config: _MetricConfig, supervised: SupervisedFeatures, weights: MetricWeights
    ) -> Embedding:
        """Put a learned embedding together."""
        return LearnedEmbedding(
            config.metric, config.p, config.scaling, self.basis, supervised, weights
        )


def _mean_weights(all_weights: list[MetricWeights]) -> MetricWeights:
    return MetricWeights(*(np.mean(arrays, axis=0) for arrays in zip(*all_weights, strict=True)))


def learn_candidates(
    data: TuningData,
    plan: CVPlan,
    metric: str | None,
    allows_networks: bool,
    n_jobs: int | None,
) -> list[Candidate]:
    """Give the identity embeddings and the learned ones.

    Where `allows_networks` is set and the table suits them, the last is a `NetworkEmbedding`.
    """
    folds = plan.folds
    features = data.features.take(plan.sample)
    of_sample = data.targets[plan.sample], data.sample_weight[plan.sample]
    sample = _Sample(features, *of_sample, data.is_regression, folds)
    fold_supervised, fold_data = zip(*map_each(sample.prepare_fold, folds, n_jobs), strict=True)
    configs = _metric_configs(features, metric)
    initial = {config: sample.initial_weights(config) for config in configs}
    n_steps = _N_STEPS // len(folds)

    def learn(task: tuple[_MetricConfig, int]) -> MetricWeights:
        config, fold = task
        return learn_weights(fold_data[fold], initial[config], config.p, n_steps, seed=fold)

    tasks = list(product(configs, range(len(folds))))
    learned = dict(zip(tasks, map_each(learn, tasks, n_jobs, "Weighing the columns"), strict=True))

    identities = _identity_embeddings(features, metric)
    candidates = [Candidate([embedding] * len(folds), embedding) for embedding in identities]
    for config in configs:
        fold_weights = [learned[config, fold] for fold in range(len(folds))]
        by_fold = [
            sample.embedding(config, supervised, weights)
            for supervised, weights in zip(fold_supervised, fold_weights, strict=True)
        ]
        final = sample.embedding(config, sample.supervised, _mean_weights(fold_weights))
        candidates.append(Candidate(by_fold, final))
    if allows_networks and metric in (None, "euclidean") and suits_networks(features, plan):
        basis, fitted = sample.basis, sample.targets_and_residuals()
        del sample, fold_data, features  # The networks need the memory.
        if network := train_networks(data, plan, basis, *fitted, n_jobs):
            by_fold = list(map(network.without_fold, range(len(folds))))
            candidates.append(Candidate(by_fold, network))
    return candidates
