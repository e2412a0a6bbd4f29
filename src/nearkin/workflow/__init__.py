"""What each command does, from files to files.

Each command has one module: `fitting`, `predicting`, `explaining`, `evaluating`, `diagnosing`,
`imputing`, `finding_neighbors`, `finding_outliers`, `compiling` and `demo`. `report` makes the HTML
page, and the other modules are shared.
"""
