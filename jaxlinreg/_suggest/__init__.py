"""This package chooses the next runs from the past ones. Begin at `suggest.py`, which calls the steps in order.

docs/methods.md has the equations and their sources.

A *run* is an input that has been evaluated, and its *label* is the value that was observed. A run is *pending* until
its label comes. The *candidates* are the rows of a pool or the points of a Space, and the *picks* are those that are
chosen. Rows are *encoded* once they are an array of numbers, with a code for each level of a categorical column.
"""
