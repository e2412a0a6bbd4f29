"""What each command does, from files to files.

Each command has one module: `fitting`, `predicting`, `explaining`, `evaluating`, `diagnosing`,
`imputing` and `finding_neighbors`. `report` makes the HTML page, and the other modules are shared.
"""
