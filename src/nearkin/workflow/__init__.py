"""What each command does, from files to files.

Each command has one module: `fitting`, `predicting`, `explaining`, `evaluating`, `diagnosing`,
`imputing`, `finding_neighbors` and `finding_outliers`. `report` makes the HTML page, and the other
modules are shared.
"""
