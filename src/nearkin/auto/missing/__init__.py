"""Answering a query that has missing cells, by multiple imputation (Rubin, 1987).

The query is completed several times, each with the cells of a *donor*: a learned row that is like
it in the cells that it has. Each completed copy is a *draw*. The answer is the mean over the draws,
and their disagreement widens its interval.

`regression` predicts any columns from any others, `donors` uses that to find the donors, and
`draws` combines the answers. A cell whose being missing told something in training is not filled,
and `calibration` is for its queries. The benchmark suite `missing_cells` shows the effect of this
package's constants.
"""
