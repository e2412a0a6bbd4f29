"""Weights, aggregation, and the scikit-learn estimators."""
