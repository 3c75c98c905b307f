"""Describe the possible runs by parameters and rules (a search space), in place of a pool that lists them.

`space.py` has the public class, and `rules.py` does its work with the help of the other modules.
"""
