"""From an encoded table to learned distances and a tuned blend of neighbour models."""
