"""Where runs may be: a box, with linear limits and components that sum to a total."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._arrays.inputs import as_parameter, host_array, is_traced
from ._linalg.algebra import dot
from ._runtime.errors import USE_FLOAT64, NumericalError
from ._runtime.pytree import assign, pytree
from ._runtime.types import ArrayLike

SPREAD_POINTS = 4096
GRID_POINTS = 3**8
_WALK_STEPS = 40
_PROJECTION_STEPS = 60


def _spread_in_cube(d: int, evenly: bool) -> np.ndarray:
    if not evenly:
        return np.random.RandomState(0).rand(SPREAD_POINTS, d)
    from scipy.stats import qmc  # takes longer than most searches, which need no even points

    # Unscrambled, so that every version of SciPy gives the same points. Each is moved to the middle of its cell.
    return qmc.Sobol(d, scramble=False).random(SPREAD_POINTS) + 0.5 / SPREAD_POINTS


def _grid_in_cube(d: int) -> np.ndarray:
    if 3**d <= GRID_POINTS:
        return np.indices((3,) * d).reshape(d, -1).T / 2
    return np.random.RandomState(0).choice(3, (GRID_POINTS, d), p=[0.4, 0.2, 0.4]) / 2


@pytree
class _Cube:
    """The whole unit cube."""

    longest_step: ClassVar[float] = 1e4

    def reference(self, d: int, evenly: bool) -> np.ndarray:
        return np.concatenate([_spread_in_cube(d, evenly), _grid_in_cube(d)])

    def nearest(self, points: Array) -> Array:
        return points.clip(0, 1)

    def moves(self, points: Array, luck: Array) -> Array:
        """For each point, every change of one input to an end, the middle or a random level: (n, 4d, d)."""
        n, d = points.shape
        fixed = jnp.array([[0], [0.5], [1]], points.dtype)
        levels = jnp.concatenate([jnp.broadcast_to(fixed, (n, 3, d)), luck[:, None, :d]], axis=1)
        return jnp.where(jnp.eye(d, dtype=bool), levels[:, :, None, :], points[:, None, None, :]).reshape(n, 4 * d, d)


@pytree
class _Polytope:
    """Points centre + t·directions of the unit cube with walls·point ≤ heights. Each wall has unit length."""

    centre: Array
    directions: Array
    walls: Array
    heights: Array
    points: Array
    longest_step: ClassVar[float] = 10.0  # from far away, `nearest` is rough

    def reference(self, d: int, evenly: bool) -> Array:
        return self.points

    def moves(self, points: Array, luck: Array) -> Array:
        """For each point, 4d landmarks, and the places halfway to some of them."""
        targets = self.points[SPREAD_POINTS + (jnp.square(luck) * (len(self.points) - SPREAD_POINTS)).astype(jnp.int32)]
        halfway = jnp.arange(luck.shape[1])[:, None] % 4 == 3
        return jnp.where(halfway, (targets + points[:, None]) / 2, targets).astype(points.dtype)

    def _level(self, moves: Array) -> Array:
        directions = self.directions.astype(moves.dtype)
        return dot(dot(moves, directions.T), directions)

    def stopped(self, points: Array, targets: Array) -> Array:
        """Go from points inside towards the targets, as far as the sums and the walls allow."""
        moves = self._level(targets - points)
        walls = self.walls.astype(points.dtype)
        room = self.heights.astype(points.dtype) - dot(points, walls.T)
        speed = dot(moves, walls.T)
        grazing = speed <= 4 * jnp.finfo(speed.dtype).eps
        return points + moves * jnp.where(grazing, 1, room.clip(0) / jnp.where(grazing, 1, speed)).min(
            -1, keepdims=True, initial=1
        )

    def nearest(self, points: Array) -> Array:
        """Accelerated ascent on the walls' multipliers, and then a step back inside for what is left."""
        centre, walls, heights = (part.astype(points.dtype) for part in (self.centre, self.walls, self.heights))
        flat = centre + self._level(points - centre)
        rate = 1 / jnp.abs(dot(walls, walls.T)).sum(1)

        def ascend(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            pushes, previous = state
            ahead = pushes + (step / (step + 3)).astype(flat.dtype) * (pushes - previous)
            return (ahead + rate * (dot(flat - dot(ahead, walls), walls.T) - heights)).clip(0), pushes

        none = jnp.zeros((*points.shape[:-1], len(walls)), points.dtype)
        pushes = lax.fori_loop(0, _PROJECTION_STEPS, ascend, (none, none))[0]
        return self.stopped(jnp.broadcast_to(centre, points.shape), flat - dot(pushes, walls))


@pytree
class Region:
    """A box, with linear limits and components that sum to a total. It is accepted wherever `bounds` is.

    Args:
        bounds: a low and a high for each input, (d, 2).
        limits: (a, b), with shapes (l, d) and (l,): every run x has a·x ≤ b.
        mixture: the positions of the inputs that sum to `total`.
        total: their sum, a scalar.

    >>> triangle = jlr.design.Region([[0, 1], [0, 1]], limits=([[1, 1]], [1]))
    >>> triangle.contains([[0.5, 0.5], [0.6, 0.6]]).tolist()
    [True, False]
    """

    bounds: Array
    _shape: _Cube | _Polytope
    # What the working precision takes from the bounds as they were given.
    _rounding: Array

    def __init__(
        self,
        bounds: ArrayLike,
        *,
        limits: tuple[ArrayLike, ArrayLike] | None = None,
        mixture: Sequence[int] = (),
        total: float = 1.0,
    ) -> None:
        box = as_parameter(bounds, "bounds", ndim=(1, 2))
        if box.ndim != 2 or box.shape[1] != 2 or len(box) == 0:
            raise ValueError(f"Expected bounds of shape (d, 2), a low and a high for each input; got {box.shape}.")
        if not is_traced(box) and (backward := np.diff(np.asarray(box))[:, 0] < 0).any():
            raise ValueError(f"Expected low <= high in bounds; input {backward.argmax()} has {box[backward.argmax()]}.")
        if is_traced(box):
            assign(self, bounds=box, _rounding=jnp.zeros_like(box))
        else:
            given = host_array(bounds, "bounds").astype(float)
            inner = _rounded_inward(given, box.dtype)
            assign(self, bounds=jax.device_put(inner), _rounding=jax.device_put((given - inner).astype(box.dtype)))
        if not (is_traced(total) or np.isfinite(total)):
            raise ValueError(f"Expected a finite total; got {total}.")
        if limits is None and len(mixture) == 0:
            assign(self, _shape=_Cube())
        elif is_traced((box, limits, total)):
            raise TypeError(
                "A Region with limits or a mixture is worked out on the host. Make it outside jit, and pass it in."
            )
        else:
            assign(self, _shape=_polytope(given, limits, mixture, total))

    def spread(self) -> np.ndarray:
        """4,096 points spread over the region, (4096, d): Sobol's in a box, and otherwise from a random walk."""
        return self._on_host(evenly=True)[:SPREAD_POINTS]

    def landmarks(self) -> np.ndarray:
        """Where polynomial models want their runs, 6,562 points at most.

        For a box, the grid of each input's ends and middle. Otherwise the corners that a search by linear programs
        finds, the middles between pairs of them, and last their mean.
        """
        return self._on_host(evenly=False)[SPREAD_POINTS:]

    def _given_bounds(self) -> np.ndarray:
        return np.asarray(self.bounds, float) + np.asarray(self._rounding, float)

    def _on_host(self, evenly: bool) -> np.ndarray:
        low, high = self._given_bounds().T
        return low + (high - low) * np.asarray(self._shape.reference(len(low), evenly), float)

    def contains(self, x: ArrayLike, *, tolerance: float = 1e-6) -> np.ndarray:
        """Whether each row of x, (n, d), is inside, give or take this share of each input's range."""
        low, high = self._given_bounds().T
        rows = host_array(x, "x").reshape(-1, len(low))
        if rows.dtype == np.float32:  # a bound, once rounded as these rows are, is still that bound
            rows = np.where(rows == low.astype(rows.dtype), low, np.where(rows == high.astype(rows.dtype), high, rows))
        unit = (rows - low) / np.where(high > low, high - low, 1)
        inside = ((unit >= -tolerance) & (unit <= (high > low) + tolerance)).all(1)
        unit = jnp.asarray(np.where(high > low, unit, 0))
        return inside & (np.abs(np.asarray(self._shape.nearest(unit) - unit)).max(1) <= 4 * tolerance)

    def _placed(self, unit: Array) -> Array:
        """Points of the unit cube, in the inputs' own units."""
        low, high = self.bounds.astype(unit.dtype).T
        return low * (1 - unit) + high * unit

    def _in_cube(self, x: Array) -> Array:
        low, high = self.bounds.astype(x.dtype).T
        return (x - low) / jnp.where(high > low, high - low, 1)

    def _inside(self, unit: Array) -> Array:
        return jnp.clip(self._placed(unit), *self.bounds.astype(unit.dtype).T)

    def _reference(self, dtype: np.dtype, evenly: bool) -> Array:
        """In the unit cube: points all over the region, and then the corners and the middles between them."""
        return jnp.asarray(self._shape.reference(len(self.bounds), evenly), dtype)


def _rounded_inward(bounds: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """So that every point between them is inside the bounds as they were given. A fixed input is just rounded."""
    low, high = bounds.astype(dtype).T
    is_range = bounds[:, 0] < bounds[:, 1]
    low = np.where(is_range & (low < bounds[:, 0]), np.nextafter(low, dtype.type(np.inf)), low)
    high = np.where(is_range & (high > bounds[:, 1]), np.nextafter(high, dtype.type(-np.inf)), high)
    if (is_lost := is_range & (low >= high)).any():
        raise NumericalError(
            f"The range of input {is_lost.argmax()}, {bounds[is_lost][0].tolist()}, is too narrow for {dtype} at that "
            f"size. Subtract the offset, or {USE_FLOAT64}."
        )
    return np.column_stack([low, high])


def as_region(bounds: Region | ArrayLike) -> Region:
    return bounds if isinstance(bounds, Region) else Region(bounds)


def _polytope(
    box: np.ndarray, limits: tuple[ArrayLike, ArrayLike] | None, mixture: Sequence[int], total: float
) -> _Polytope:
    from scipy.linalg import null_space  # only a region with limits pays for importing these
    from scipy.optimize import linprog

    low = box[:, 0]
    span = box[:, 1] - box[:, 0]
    eye = np.eye(len(box))
    a, b = (np.zeros((0, len(box))), np.zeros(0)) if limits is None else (host_array(part, "limits") for part in limits)
    a, b = np.atleast_2d(a).astype(float), np.atleast_1d(b).astype(float)
    if a.shape != (len(b), len(box)) or not np.isfinite(np.column_stack([a, b])).all():
        raise ValueError(
            f"Expected finite limits (a, b) of shapes (l, {len(box)}) and (l,); got {a.shape} and {b.shape}."
        )
    if len(set(mixture) & set(range(len(box)))) != len(mixture) or len(mixture) == 1:
        raise ValueError(f"Expected two or more different positions below {len(box)} in mixture; got {list(mixture)}.")
    summed = eye[list(mixture)].sum(0, keepdims=True)[: len(mixture)]
    a = np.concatenate([a, summed, -summed])
    b = np.concatenate([b, [total, -total][: 2 * len(summed)]])
    walls = np.concatenate([a * span, eye, -eye])
    heights = np.concatenate([b - a @ low, span > 0, 0 * low])
    lengths = np.linalg.norm(walls, axis=1).clip(1e-300)
    walls = walls / lengths[:, None]
    heights = (heights / lengths).clip(-1e6, 1e6)

    def corner(direction: np.ndarray) -> np.ndarray:
        found = linprog(direction, walls, heights, bounds=(None, None), method="highs-ds")
        if found.x is None:
            sums = (
                f" The mixture's bounds allow sums from {low @ summed[0]:g} to {box[:, 1] @ summed[0]:g}."
                if len(summed)
                else ""
            )
            raise ValueError(f"The region is empty: no point within the bounds meets all the limits and sums.{sums}")
        return found.x

    rng = np.random.default_rng(0)
    deepest = np.array([corner(wall) for wall in walls])
    # A wall that no point can step back from is an equation.
    tight = heights - (walls * deepest).sum(1) < 1e-9
    directions = null_space(walls[tight]).T if tight.any() else eye
    corners = np.concatenate(
        [deepest, [corner(way) for way in rng.normal(size=(min(24 * 2 ** len(directions), 384), len(box)))]]
    )
    corners = corners[np.unique(corners.round(9) + 0.0, axis=0, return_index=True)[1]]
    centre = corners.mean(0)
    level = walls[~tight] @ directions.T @ directions
    room = heights[~tight] - walls[~tight] @ centre
    lengths = np.linalg.norm(level, axis=1)
    real = lengths > 1e-9
    level = level[real] / lengths[real, None]
    room = room[real] / lengths[real]
    pairs = np.array(list(itertools.combinations(range(len(corners)), 2)), int).reshape(-1, 2)
    middles = corners[pairs[rng.permutation(len(pairs))[: GRID_POINTS - len(corners)]]].mean(1)
    points = np.concatenate([_walked(corners, level, room + level @ centre, rng), corners, middles, centre[None]])
    return _Polytope(*map(jnp.asarray, (centre, directions, level, room + level @ centre, points)))


def _walked(corners: np.ndarray, walls: np.ndarray, heights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """About uniform points, by hit-and-run along the lines between corners, which suit a thin region too."""
    points = rng.dirichlet(np.ones(len(corners)), SPREAD_POINTS) @ corners
    for _ in range(_WALK_STEPS if len(corners) > 1 else 0):
        ways = np.subtract(*corners[rng.integers(len(corners), size=(2, SPREAD_POINTS))])
        speed = ways @ walls.T
        reach = (heights - points @ walls.T).clip(0) / np.where(np.abs(speed) > 1e-12, speed, 1)
        forward = reach.min(1, where=speed > 1e-12, initial=1)
        back = reach.max(1, where=speed < -1e-12, initial=-1)
        points += rng.uniform(back, forward)[:, None] * ways
    return points
