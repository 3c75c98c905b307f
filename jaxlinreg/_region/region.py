"""`Region`, the set of allowed inputs: a box, perhaps cut by linear inequalities and by a mixture's fixed sum.

Searches work in the unit cube, in which each input is scaled to be 0 at its low bound and 1 at its high bound. A Region
converts to and from those coordinates, and `geometry` describes the set in them. Its underscored members are hidden
from users, but `propose` and `design.continuous` use them.

The *bounds* are the box's lows and highs, whereas the *linear limits* (or just limits) are the inequalities. A
*fixed* input is one whose low equals its high. The *reference points* are the points of `spread`, and then those of
`landmarks`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.inputs import as_parameter, host_array, is_traced
from .._runtime.errors import USE_FLOAT64, NumericalError
from .._runtime.pytree import assign, pytree
from .._runtime.types import ArrayLike
from .geometry import SPREAD_POINTS, Cube, Polytope, build_polytope


@pytree
class Region:
    """A box of inputs, with optional linear inequalities and a mixture, which is some inputs that sum to a total.

    Pass it as the `bounds` of `propose` or `design.continuous`. With `limits` or a `mixture`, make it outside jit.

    Args:
        bounds: a low and a high for each of the d inputs, (d, 2).
        limits: (a, b), with shapes (l, d) and (l,), for l linear limits a·x ≤ b that a point x must satisfy.
        mixture: the positions of the inputs that sum to `total`.
        total: their sum, a scalar.

    >>> triangle = jlr.design.Region([[0, 1], [0, 1]], limits=([[1, 1]], [1]))
    >>> triangle.contains([[0.5, 0.5], [0.6, 0.6]]).tolist()
    [True, False]
    """

    bounds: Array
    # The set itself, in the unit cube: a `Cube` for a plain box, and otherwise a `Polytope`.
    _geometry: Cube | Polytope
    # The caller's bounds minus `bounds`, which are rounded inward to the working floating-point type.
    _rounding: Array

    def __init__(
        self,
        bounds: ArrayLike,
        *,
        limits: tuple[ArrayLike, ArrayLike] | None = None,
        mixture: Sequence[int] = (),
        total: float = 1.0,
    ) -> None:
        box = _as_box(bounds)
        if is_traced(box):
            assign(self, bounds=box, _rounding=jnp.zeros_like(box))
        else:
            unrounded = host_array(bounds, "bounds").astype(float)
            rounded = _round_inward(unrounded, box.dtype)
            rounding = (unrounded - rounded).astype(box.dtype)
            assign(self, bounds=jax.device_put(rounded), _rounding=jax.device_put(rounding))
        if not (is_traced(total) or np.isfinite(total)):
            raise ValueError(f"Expected a finite total; got {total}.")
        if limits is None and len(mixture) == 0:
            assign(self, _geometry=Cube())
        elif is_traced((box, limits, total)):
            raise TypeError(
                "A Region with limits or a mixture is worked out on the host. Make it outside jit, and pass it in."
            )
        else:
            assign(self, _geometry=build_polytope(unrounded, limits, mixture, total))

    def spread(self) -> np.ndarray:
        """Return points that fill the region, (4096, d): a Sobol sequence in a plain box.

        With limits or a mixture they are about uniform, from a random walk (hit-and-run sampling) with a fixed seed.
        """
        return self._reference_on_host(use_sobol=True)[:SPREAD_POINTS]

    def landmarks(self) -> np.ndarray:
        """Return the corners and midpoints at which optimal designs for polynomial models tend to put their runs.

        For a box they are the grid of each input's ends and middle, or 3⁸ = 6,561 random points of that grid if there
        are over 8 inputs. Otherwise they are the corners that a search by linear programming finds, then midpoints of
        pairs of corners until there are up to 6,561 points, and last the corners' mean.
        """
        # The spread points are dropped here, so they need not be a Sobol sequence.
        return self._reference_on_host(use_sobol=False)[SPREAD_POINTS:]

    def contains(self, x: ArrayLike, *, tolerance: float = 1e-6) -> np.ndarray:
        """Mark the rows of x, (n, d), that are inside the region, to within a tolerance.

        `tolerance` is a share of each input's range, or an absolute distance for a fixed input. A row may pass a bound
        by that much. It may miss the limits and the mixture's sum by four times as much in each input.
        """
        low, high = self._unrounded_bounds().T
        rows = host_array(x, "x").reshape(-1, len(low))
        if rows.dtype == np.float32:  # a bound, once rounded as these rows are, is still that bound
            is_low = rows == low.astype(rows.dtype)
            is_high = rows == high.astype(rows.dtype)
            rows = np.where(is_low, low, np.where(is_high, high, rows))
        varies = high > low
        unit = (rows - low) / np.where(varies, high - low, 1)
        unit_high = np.where(varies, 1.0, 0.0)
        is_in_box = ((unit >= -tolerance) & (unit <= unit_high + tolerance)).all(1)
        # A point meets the limits if projecting it onto the region hardly moves it. The projection is approximate and
        # may be in float32, so it is allowed four times the tolerance.
        unit = jnp.asarray(np.where(varies, unit, 0))
        distance = np.abs(np.asarray(self._geometry.nearest(unit) - unit)).max(1)
        return is_in_box & (distance <= 4 * tolerance)

    def _unrounded_bounds(self) -> np.ndarray:
        """Return the caller's bounds, (d, 2), in float64 on the host."""
        return np.asarray(self.bounds, float) + np.asarray(self._rounding, float)

    def _reference_on_host(self, use_sobol: bool) -> np.ndarray:
        """Return the spread points and then the landmarks, in the inputs' units and in float64."""
        low, high = self._unrounded_bounds().T
        return low + (high - low) * np.asarray(self._geometry.reference_points(len(low), use_sobol), float)

    # The methods below are for the library's searches, and work inside a compiled function.

    def _reference_points(self, dtype: np.dtype, use_sobol: bool) -> Array:
        """Return `SPREAD_POINTS` spread points and then the landmarks, in the unit cube.

        With `use_sobol`, a box's spread points are a Sobol sequence in place of random draws. That gives more accurate
        averages, but needs a slow import.
        """
        return jnp.asarray(self._geometry.reference_points(len(self.bounds), use_sobol), dtype)

    def _to_cube(self, x: Array) -> Array:
        """Convert points from the inputs' units to the unit cube."""
        low, high = self.bounds.astype(x.dtype).T
        return (x - low) / jnp.where(high > low, high - low, 1)

    def _from_cube(self, unit: Array) -> Array:
        """Convert points from the unit cube to the inputs' units."""
        low, high = self.bounds.astype(unit.dtype).T
        return low * (1 - unit) + high * unit

    def _from_cube_clipped(self, unit: Array) -> Array:
        """Convert points from the unit cube to the inputs' units, and clip any that rounding took past a bound."""
        return jnp.clip(self._from_cube(unit), *self.bounds.astype(unit.dtype).T)


def as_region(bounds: Region | ArrayLike) -> Region:
    """Return a Region as it is, or make one from a box's bounds, (d, 2)."""
    return bounds if isinstance(bounds, Region) else Region(bounds)


def _as_box(bounds: ArrayLike) -> Array:
    """Return the bounds as an array, (d, 2). Raise if their shape is wrong, or if a low is above its high."""
    box = as_parameter(bounds, "bounds", ndim=(1, 2))
    if box.ndim != 2 or box.shape[1] != 2 or len(box) == 0:
        raise ValueError(f"Expected bounds of shape (d, 2), a low and a high for each input; got {box.shape}.")
    if not is_traced(box):
        low, high = np.asarray(box).T
        is_reversed = high < low
        if is_reversed.any():
            column = is_reversed.argmax()
            raise ValueError(f"Expected low <= high in bounds; input {column} has {box[column]}.")
    return box


def _round_inward(bounds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round bounds to a dtype so that no range grows, and raise if a range vanishes.

    A fixed input, whose low equals its high, is rounded to the nearest value.
    """
    exact_low, exact_high = bounds.T
    low, high = bounds.astype(dtype).T
    is_range = exact_low < exact_high
    low = np.where(is_range & (low < exact_low), np.nextafter(low, dtype.type(np.inf)), low)
    high = np.where(is_range & (high > exact_high), np.nextafter(high, dtype.type(-np.inf)), high)
    is_lost = is_range & (low >= high)
    if is_lost.any():
        raise NumericalError(
            f"The range of input {is_lost.argmax()}, {bounds[is_lost][0].tolist()}, is too narrow for {dtype} at that "
            f"size. Subtract the offset, or {USE_FLOAT64}."
        )
    return np.column_stack([low, high])
