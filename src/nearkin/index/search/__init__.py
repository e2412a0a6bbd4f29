"""Searches of a snapshot: the k nearest rows, those within a radius, ties and sums."""
