"""Learn from the inputs, before any model exists, their scales, missing values, duplicates and outliers.

A *pool* is the candidate set, and a *run* is an input that has been evaluated. Rows reach this package *encoded*: a
`tables.Schema` has already made each one an array of numbers, with a code for each level of a categorical column. A
*gap* is a missing value, which is encoded as NaN. `fit` and `suggest` are the main callers.
"""
