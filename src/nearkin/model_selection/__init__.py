"""Splitting rows, choosing k with one search, and scoring a model on held-out rows."""
