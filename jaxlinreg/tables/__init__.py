"""Turn tables into arrays of inputs. One Schema reads frames, arrays and files alike."""

from ._molecules import fingerprints, sites
from ._repeats import already_run
from ._schema import Schema

__all__ = ["Schema", "already_run", "fingerprints", "sites"]
