"""General helpers: array types, validation, hashing, threads, progress and file writing."""
