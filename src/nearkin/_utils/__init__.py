"""Small helpers that know nothing of neighbours: array types, threads, progress, files."""
