"""General helpers: array types, hashing, threads, progress and file writing."""
