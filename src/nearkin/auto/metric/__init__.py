"""Metric learning: an embedding of the encoded columns in which near rows have like targets."""
