"""Locality-sensitive hashing: multi-probe hash tables, and an exact re-rank."""
