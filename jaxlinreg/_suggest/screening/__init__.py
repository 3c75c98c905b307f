"""Screening, which narrows a large pool to the shortlist that the picks are made among."""
