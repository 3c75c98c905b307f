"""What a pool and some labelled inputs look like: their scales, gaps, copies and outliers."""
