"""`AutoOutlierDetector`: the rows of a raw table that lie far from the ordinary ones.

`scaling` turns cells into coordinates, once `perplexity` has turned texts into numbers. `reference`
scores those against a sample of ordinary rows, and `explanation` names the cells behind a score.
"""
