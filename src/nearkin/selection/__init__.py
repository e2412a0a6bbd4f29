"""Splitting rows, choosing k with one search, and scoring a model honestly."""
