"""Exact search on sparse rows through an inverted index."""
