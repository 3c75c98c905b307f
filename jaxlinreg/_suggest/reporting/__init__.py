"""Reporting is step 6 of `suggest`. These are the parts of a `Suggestion`: its gain, and its table of the picks."""
