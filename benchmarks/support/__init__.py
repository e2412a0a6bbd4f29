"""What the suites share: timing and checking, the data sets, and the other libraries."""
