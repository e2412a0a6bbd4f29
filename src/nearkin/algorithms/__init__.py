"""The search algorithms, each an immutable structure over a fixed block of rows."""
