"""Tables as numbers: one Schema reads frames, arrays and files alike."""

from ._schema import Schema

__all__ = ["Schema"]
