"""Spaces: parameters, the rules among them, and the runs that keep those."""
