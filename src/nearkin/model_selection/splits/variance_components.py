"""How much of the variance of a target, or of its residuals, lies between clusters of rows."""

from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.stats import rankdata

from nearkin._utils.arrays import Floats, Positions
from nearkin._utils.linear_algebra import solve_ridge
from nearkin.tables.schema import Features

# These keep `AdditiveModel` cheap. The more numeric columns, the fewer terms each one gets.
_MAX_TERMS = 120
_MAX_NUMBERS_WITH_CURVES = 40
_MAX_NUMBERS_WITH_KNOTS = 10
_KNOTS = np.linspace(-0.75, 0.75, 7)  # The octiles of `uniform_scores`.
_MAX_LEVELS = 12  # The commonest levels of a category get a term each.
_PENALTY = 1.0


class Component(NamedTuple):
    """The variance between clusters."""

    variance: float
    share: float  # Of its sum with the variance within clusters: the intraclass correlation.
    p_value: float  # Of the F test that it is 0.


_NONE = Component(0.0, 0.0, 1.0)


def _component(
    between: float, within: float, size: float, freedom: tuple[float, float]
) -> Component:
    """Estimate a component from two mean squares.

    The expected value of `between` is that of `within`, plus `size` times the component.
    """
    variance = (between - within) / size
    if variance <= 1e-12:
        return _NONE
    p_value = special.fdtrc(*freedom, between / max(within, 1e-12))
    return Component(variance, variance / (variance + within), float(p_value))


def _cluster_means(values: Floats, clusters: Positions) -> Floats:
    return (
        np.column_stack([np.bincount(clusters, one) for one in values.T])
        / np.bincount(clusters)[:, None]
    )


def within_clusters(values: Floats, clusters: Positions) -> Floats:
    """Subtract from each row of `values` the mean of its cluster."""
    _, clusters = np.unique(clusters, return_inverse=True)
    return values - _cluster_means(values, clusters)[clusters]


def variance_components(values: Floats, clusters: Positions) -> tuple[Component, Component]:
    """Give the variance between clusters, and the part of it that adjacent clusters do not share.

    The first is by one-way analysis of variance. The second is the nugget, by von Neumann's mean
    square successive difference: it is near 0 if the mean changes smoothly from each cluster to
    the next. `values` is (row, output), and the outputs are pooled.
    """
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    n_rows, n_steps = len(clusters), len(sizes) - 1
    n_within = n_rows - len(sizes)
    if n_steps < 1 or n_within < 1:
        return _NONE, _NONE
    means = _cluster_means(values, clusters)
    within = np.square(values - means[clusters]).sum() / n_within
    between = sizes @ np.square(means - values.mean(axis=0)).sum(axis=1) / n_steps
    size = (n_rows - sizes @ sizes / n_rows) / n_steps
    precisions = 1 / (1 / sizes[1:] + 1 / sizes[:-1])
    successive = precisions @ np.square(np.diff(means, axis=0)).sum(axis=1) / n_steps
    return (
        _component(between, within, size, (n_steps, n_within)),
        # Successive differences overlap, which costs a third of their degrees of freedom.
        _component(successive, within, 2 * precisions.mean(), (2 * n_steps / 3, n_within)),
    )


def uniform_scores(values: Floats) -> Floats:
    """Give each column's ranks, scaled to lie between -1 and 1."""
    return (2 * rankdata(values, axis=0) - 1) / len(values) - 1


class AdditiveModel:
    """A small additive ridge model, which can be solved again with any columns left out."""

    def __init__(self, features: Features, outputs: Floats) -> None:
        number_names, category_names, _ = features.sources
        magnitudes = np.maximum(np.abs(features.numbers).max(axis=0), 1e-300)
        parts, names = [features.numbers / magnitudes], list(number_names)
        if len(number_names) <= _MAX_NUMBERS_WITH_CURVES:
            ranks = uniform_scores(features.numbers)
            # A curve that the model misses would hide the differences between groups.
            has_knots = len(number_names) <= _MAX_NUMBERS_WITH_KNOTS
            curves = [np.maximum(ranks, knot) for knot in _KNOTS] if has_knots else [ranks**2]
            parts += [ranks, *curves]
            names *= len(parts)
        categories = zip(category_names, features.codes.T, features.n_levels, strict=True)
        for name, codes, n_levels in categories:
            parts.append(codes[:, None] == np.arange(min(n_levels, _MAX_LEVELS)))
            names += [name] * parts[-1].shape[1]
        terms = np.hstack(parts)
        terms -= terms.mean(axis=0)
        terms /= np.maximum(terms.std(axis=0), 1e-12)

        self._outputs = outputs - outputs.mean(axis=0)
        products = terms.T @ self._outputs
        kept = np.argsort(-np.square(products).sum(axis=1), kind="stable")[:_MAX_TERMS]
        self._terms, self._products = terms[:, kept], products[kept]
        self._names = np.array(names, object)[kept]
        self._gram = self._terms.T @ self._terms

    def residuals(self, without: set[str]) -> Floats:
        """Give the residuals of a fit to all the other columns, as (row, output)."""
        used = np.flatnonzero([name not in without for name in self._names])
        coefficients = np.zeros_like(self._products)
        gram = self._gram[np.ix_(used, used)]
        coefficients[used] = solve_ridge(gram, self._products[used], _PENALTY)
        return self._outputs - self._terms @ coefficients
