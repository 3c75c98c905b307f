"""Saved files. See docs/files.md."""
