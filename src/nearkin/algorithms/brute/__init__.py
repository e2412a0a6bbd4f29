"""Brute force: every row is compared with every query."""
