"""The records that a Process is made of.

A process keeps its labelled rows in buffers of a fixed length, so that similar numbers of rows share compiled code. A
*slot* is one place in those buffers. The slots that hold no labelled row are padding, which changes no result. A
process may have more labels than its Cholesky factor holds. Its mean then includes an `Expansion` over all the labelled
rows, which is called the *added mean*.
"""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array


@dataclasses.dataclass(frozen=True, repr=False)
class Slots:
    """How many rows a process has room for, and how it skips the slots that are unused.

    Attributes:
        count: the number of slots.
        has_room: whether many slots may be unused, so that triangular solves should use only the leading ones.
        is_tiled: whether the slots, and the centres of any added mean, are processed in blocks of a fixed size (`TILE`
            in `_linalg/tiles.py`), and the unused blocks skipped. Both must then fill whole blocks.
        is_fixed: whether `count` is the `capacity` that a caller gave to `condition`, which more rows do not change.
    """

    count: int
    has_room: bool = False
    is_tiled: bool = False
    is_fixed: bool = False

    def __repr__(self) -> str:
        # JAX prints this when a loop's carry changes its structure, so it gives the remedy.
        if self.is_fixed:
            return f"capacity={self.count}"
        return f"{self.count} rows, growing (give condition a capacity=)"


class Expansion(NamedTuple):
    """The function kernel(·, x) · dual, which is the form of a posterior mean (Rasmussen and Williams, 2006, eq. 2.27).

    Attributes:
        x: the inputs that it sums over, which are its centres, (c, d).
        dual: their dual weights, (c,), or (c, t) for t outputs.
    """

    x: Array
    dual: Array


class Observations(NamedTuple):
    """Labelled rows as a process holds them.

    Attributes:
        x: the inputs, (n, d).
        residuals: the labels less the prior's mean, (n,) or (n, t). That mean includes any added mean.
        sqrt_precision: √(β · sample weight / (α · noise scale)) for each row, (n,), where α and β are the prior
            precision and the noise precision. It is 0 for padding.
    """

    x: Array
    residuals: Array
    sqrt_precision: Array

    def check_columns(self, x: Array | jax.ShapeDtypeStruct) -> None:
        """Raise unless the rows of x have the shape of the labelled ones."""
        if x.shape[1:] != self.x.shape[1:]:
            raise ValueError(
                f"Expected inputs whose rows have shape {self.x.shape[1:]}, like the labelled ones; got "
                f"{x.shape[1:]}. Pass the same columns as before, with shape (n, d), or (1, d) for one row."
            )
