"""Read and write the command's files. This package knows their formats, and not what their columns mean."""
