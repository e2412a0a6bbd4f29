"""Approximate search that is tuned to reach a recall."""
