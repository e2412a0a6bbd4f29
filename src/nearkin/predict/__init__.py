"""From neighbours to predictions: weights, votes and averages. No estimator is defined here."""
