"""`Index`, the choice of algorithm, and one module or package for each algorithm."""
