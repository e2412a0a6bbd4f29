"""A k-d tree with tight boxes, for rows of a low intrinsic dimension."""
