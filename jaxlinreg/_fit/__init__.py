"""This package takes raw tables to a calibrated belief, on the host. Begin at `fit.py`, which calls the steps in order.

`suggest` fits its models by the same steps. docs/methods.md has the equations and their sources.
"""
