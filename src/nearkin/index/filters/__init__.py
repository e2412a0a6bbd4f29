"""Searching only the rows that a call allows."""
