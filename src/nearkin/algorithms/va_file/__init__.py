"""The vector-approximation file: byte codes rule rows out, and only the rest are measured."""
