"""Screening is step 4 of `suggest`. It narrows a large pool, or a Space, to the shortlist that picks are made among."""
