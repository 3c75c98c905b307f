"""Arrays of rows: how they are checked, padded, hashed, read from disk and looped over in chunks."""
