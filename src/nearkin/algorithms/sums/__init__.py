"""Weighted sums over the rows within a radius: counts, and the sums of a kernel density."""
