"""Save models to files and load them again. docs/files.md describes the format.

`file_format.py` says what a file holds. `saving.py` and `loading.py` turn objects into that and back, and the other
modules help them.
"""
