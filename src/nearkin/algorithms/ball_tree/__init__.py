"""A ball tree, which needs nothing of a metric but the triangle inequality."""
