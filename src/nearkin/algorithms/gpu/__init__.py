"""Exact search on a GPU: it rules rows out, and the CPU's one routine measures the rest."""
