"""Exact search on sparse rows through inverted lists."""
