"""What `suggest` picks among: the rows of a pool, or the runs of a Space."""
