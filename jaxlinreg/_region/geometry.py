"""The geometry of a region once its bounds are scaled to the unit cube: the whole `Cube`, or a `Polytope` inside it.

Below, d is the number of inputs. Both classes give a search the same things:

- `reference_points`: first `SPREAD_POINTS` points spread all over the set, and then its *landmarks*. The landmarks are
  corners and midpoints between corners, where optimal designs for polynomial models tend to put their runs.
- `nearest`: the projection onto the set, for projected gradient steps, and `longest_step`, a cap on their step size.
- `moves`: the places to which a design's exchange algorithm may try moving one of its points.

`Region` gives a polytope *linear limits* (or just limits), which are inequalities on the inputs, and perhaps a
*mixture*, which is some inputs that must sum to a total. A *fixed* input is one whose low bound equals its high bound.
`uniforms` are random numbers in [0, 1). The counts of points and steps, and the caps on step sizes, are empirical.
"""

import itertools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import host_array
from .._linalg.algebra import dot
from .._runtime.pytree import pytree
from .._runtime.types import ArrayLike

SPREAD_POINTS = 4096
#: `moves` offers each point this many places for each input.
MOVES_PER_INPUT = 4
# This is the size of the grid {0, ½, 1}⁸. A polytope has its centre as one more landmark.
_MAX_LANDMARKS = 3**8
_HIT_AND_RUN_STEPS = 40
_PROJECTION_STEPS = 60
# Distances in the unit cube below this are taken to be rounding error.
_TOLERANCE = 1e-9


@pytree
class Cube:
    """The whole unit cube."""

    longest_step: ClassVar[float] = 1e4  # `nearest` is exact from any distance, so steps may be long

    def reference_points(self, d: int, use_sobol: bool) -> np.ndarray:
        """Return the spread points, which are a Sobol sequence or else random, and then the landmarks."""
        return np.concatenate([_spread_in_cube(d, use_sobol), _landmarks_of_cube(d)])

    def nearest(self, points: Array) -> Array:
        """Project points onto the cube."""
        return points.clip(0, 1)

    def moves(self, points: Array, uniforms: Array) -> Array:
        """Return copies of the points, (n, d), with one input set to 0, ½, 1 or a random value: (n, 4d, d).

        The random values are the first d columns of `uniforms`, (n, 4d).
        """
        n, d = points.shape
        grid_values = jnp.array([[0], [0.5], [1]], points.dtype)
        values = jnp.concatenate([jnp.broadcast_to(grid_values, (n, 3, d)), uniforms[:, None, :d]], axis=1)
        places = jnp.where(jnp.eye(d, dtype=bool), values[:, :, None, :], points[:, None, None, :])
        return places.reshape(n, MOVES_PER_INPUT * d, d)


def _spread_in_cube(d: int, use_sobol: bool) -> np.ndarray:
    """Return `SPREAD_POINTS` points all over the unit cube, which are the same at every call."""
    if not use_sobol:
        return np.random.RandomState(0).rand(SPREAD_POINTS, d)
    from scipy.stats import qmc  # importing it takes longer than most searches, so it is done only on demand

    # The sequence is not scrambled, so every version of SciPy gives the same points. Their coordinates are multiples of
    # 1 / SPREAD_POINTS, starting from 0, so half a step is added to centre them.
    return qmc.Sobol(d, scramble=False).random(SPREAD_POINTS) + 0.5 / SPREAD_POINTS


def _landmarks_of_cube(d: int) -> np.ndarray:
    """Return the grid {0, ½, 1}ᵈ. For over 8 inputs, return a sample of it that favours 0 and 1."""
    if 3**d <= _MAX_LANDMARKS:
        return np.indices((3,) * d).reshape(d, -1).T / 2
    return np.random.RandomState(0).choice(3, (_MAX_LANDMARKS, d), p=[0.4, 0.2, 0.4]) / 2


@pytree
class Polytope:
    """The points x = centre + t·directions, for any k-vector t, that have normals·x ≤ offsets, in the unit cube.

    Equations, such as a mixture's sum, confine the set to a *plane* (an affine subspace) of k ≤ d dimensions. Within
    that plane it is bounded by l inequalities.

    Attributes:
        centre: a point inside, (d,).
        directions: orthonormal rows that span the plane, (k, d).
        normals: each inequality's outward unit normal, within the plane, (l, d).
        offsets: each inequality's right-hand side, (l,).
        points: the spread points, and then the landmarks: corners, midpoints between corners, and the centre.
    """

    centre: Array
    directions: Array
    normals: Array
    offsets: Array
    points: Array
    longest_step: ClassVar[float] = 10.0  # `nearest` is inaccurate for points that are far outside

    def reference_points(self, d: int, use_sobol: bool) -> Array:
        """Return the spread points, which are random whatever `use_sobol` says, and then the landmarks."""
        return self.points

    def moves(self, points: Array, uniforms: Array) -> Array:
        """Return a random landmark for each of the `uniforms`, (n, 4d), as places for the points: (n, 4d, d).

        Every fourth place is only halfway from the point to its landmark.
        """
        n_landmarks = len(self.points) - SPREAD_POINTS
        # Squaring favours the first landmarks, which are the corners.
        landmarks = self.points[SPREAD_POINTS + (jnp.square(uniforms) * n_landmarks).astype(jnp.int32)]
        is_halfway = jnp.arange(uniforms.shape[1])[:, None] % 4 == 3
        return jnp.where(is_halfway, (landmarks + points[:, None]) / 2, landmarks).astype(points.dtype)

    def nearest(self, points: Array) -> Array:
        """Project points onto the polytope. The results are inside it, but only approximately the nearest points.

        Nesterov's accelerated gradient ascent solves the dual problem, which has a Lagrange multiplier for each
        inequality. It takes a fixed number of steps, so its result is then pulled inside, towards the centre.
        """
        centre, normals, offsets = (part.astype(points.dtype) for part in (self.centre, self.normals, self.offsets))
        in_plane = centre + self._along_plane(points - centre)
        # The absolute row sums bound the dual's curvature, which is the normals' Gram matrix.
        step_sizes = 1 / jnp.abs(dot(normals, normals.T)).sum(1)

        def ascend(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            multipliers, previous = state
            # This is Nesterov's schedule for the momentum.
            momentum = (step / (step + 3)).astype(in_plane.dtype)
            ahead = multipliers + momentum * (multipliers - previous)
            violations = dot(in_plane - dot(ahead, normals), normals.T) - offsets
            return (ahead + step_sizes * violations).clip(0), multipliers

        zeros = jnp.zeros((*points.shape[:-1], len(normals)), points.dtype)
        multipliers, _ = lax.fori_loop(0, _PROJECTION_STEPS, ascend, (zeros, zeros))
        return self._advance(jnp.broadcast_to(centre, points.shape), in_plane - dot(multipliers, normals))

    def _along_plane(self, vectors: Array) -> Array:
        """Return the part of each vector that lies along the plane, so that a step along it satisfies the equations."""
        directions = self.directions.astype(vectors.dtype)
        return dot(dot(vectors, directions.T), directions)

    def _advance(self, points: Array, destinations: Array) -> Array:
        """Move points that are inside towards their destinations, as far as the equations and inequalities allow."""
        steps = self._along_plane(destinations - points)
        normals = self.normals.astype(points.dtype)
        # `slack` is each point's distance from each face, and `approach` is how much of it the whole step would use.
        slack = self.offsets.astype(points.dtype) - dot(points, normals.T)
        approach = dot(steps, normals.T)
        # A step that runs along a face, to rounding, is not held back by it.
        is_harmless = approach <= 4 * jnp.finfo(approach.dtype).eps
        allowed_shares = jnp.where(is_harmless, 1, slack.clip(0) / jnp.where(is_harmless, 1, approach))
        return points + steps * allowed_shares.min(-1, keepdims=True, initial=1)


class _Inequalities(NamedTuple):
    """The conditions normals·x ≤ offsets on a point x of the unit cube, with shapes (l, d) and (l,), on the host."""

    normals: np.ndarray
    offsets: np.ndarray


def build_polytope(
    bounds: np.ndarray, limits: tuple[ArrayLike, ArrayLike] | None, mixture: Sequence[int], total: float
) -> Polytope:
    """Build a region's polytope by linear programming, outside jit. Raise if it is empty.

    Args:
        bounds: each input's low and high, (d, 2). All the arguments are in the inputs' own units.
        limits: (a, b) for a·x ≤ b, with shapes (l, d) and (l,), or None.
        mixture: the positions of the inputs that must sum to `total`, which may be none.
        total: their sum.
    """
    from scipy.linalg import null_space  # only a region with limits pays for importing these
    from scipy.optimize import linprog

    d = len(bounds)
    inequalities = _in_unit_cube(*_all_limits(d, limits, mixture, total), bounds)
    normals, offsets = inequalities

    def lowest_corner(direction: np.ndarray) -> np.ndarray:
        """Return a corner that minimises direction·x. The dual simplex method always ends at a corner."""
        solution = linprog(direction, A_ub=normals, b_ub=offsets, bounds=(None, None), method="highs-ds")
        if solution.x is None:
            raise _empty_region_error(bounds, mixture)
        return solution.x

    # An inequality that has no slack even at the corner furthest from it is an equation.
    furthest_corners = np.array([lowest_corner(normal) for normal in normals])
    is_equation = offsets - (normals * furthest_corners).sum(1) < _TOLERANCE
    directions = null_space(normals[is_equation]).T if is_equation.any() else np.eye(d)

    # Random directions find more corners, though perhaps not all. There are 24 tries for each corner that a box of this
    # dimension would have, up to a cap.
    rng = np.random.default_rng(0)
    n_tries = min(24 * 2 ** len(directions), 384)
    random_corners = [lowest_corner(direction) for direction in rng.normal(size=(n_tries, d))]
    corners = _distinct_points(np.concatenate([furthest_corners, random_corners]))
    centre = corners.mean(0)

    faces = _within_plane(_Inequalities(normals[~is_equation], offsets[~is_equation]), centre, directions)
    midpoints = _midpoints(corners, rng)
    points = np.concatenate([_hit_and_run(corners, faces, rng), corners, midpoints, centre[None]])
    return Polytope(*map(jnp.asarray, (centre, directions, faces.normals, faces.offsets, points)))


def _all_limits(
    d: int, limits: tuple[ArrayLike, ArrayLike] | None, mixture: Sequence[int], total: float
) -> tuple[np.ndarray, np.ndarray]:
    """Check any limits and mixture, and return them as (a, b) for a·x ≤ b. A mixture's sum takes two rows."""
    if limits is None:
        a, b = np.zeros((0, d)), np.zeros(0)
    else:
        a, b = (host_array(part, name="limits") for part in limits)
    a, b = np.atleast_2d(a).astype(float), np.atleast_1d(b).astype(float)
    if a.shape != (len(b), d) or not np.isfinite(np.column_stack([a, b])).all():
        raise ValueError(f"Expected finite limits (a, b) of shapes (l, {d}) and (l,); got {a.shape} and {b.shape}.")
    if len(set(mixture) & set(range(d))) != len(mixture) or len(mixture) == 1:
        raise ValueError(f"Expected two or more different positions below {d} in mixture; got {list(mixture)}.")
    if len(mixture) == 0:
        return a, b
    in_mixture = np.eye(d)[list(mixture)].sum(0)
    return np.vstack([a, in_mixture, -in_mixture]), np.concatenate([b, [total, -total]])


def _in_unit_cube(a: np.ndarray, b: np.ndarray, bounds: np.ndarray) -> _Inequalities:
    """Return a·x ≤ b and the bounds as inequalities with unit normals in the unit cube. A fixed input is held at 0."""
    low = bounds[:, 0]
    span = bounds[:, 1] - low
    identity = np.eye(len(bounds))
    normals = np.concatenate([a * span, identity, -identity])
    offsets = np.concatenate([b - a @ low, np.where(span > 0, 1.0, 0.0), np.zeros(len(bounds))])
    # A limit on fixed inputs alone has a normal of zero, and the clips keep its row finite.
    lengths = np.linalg.norm(normals, axis=1).clip(1e-300)
    return _Inequalities(normals / lengths[:, None], (offsets / lengths).clip(-1e6, 1e6))


def _empty_region_error(bounds: np.ndarray, mixture: Sequence[int]) -> ValueError:
    """Return the error for a region with no points, with the sums that a mixture's bounds allow."""
    message = "The region is empty: no point within the bounds meets all the limits and sums."
    if len(mixture):
        least, most = bounds[list(mixture)].sum(0)
        message += f" The mixture's bounds allow sums from {least:g} to {most:g}."
    return ValueError(message)


def _distinct_points(points: np.ndarray) -> np.ndarray:
    """Return one of each group of points that agree to nine decimals."""
    _, first = np.unique(points.round(9) + 0.0, axis=0, return_index=True)  # adding zero turns −0 into 0
    return points[first]


def _within_plane(inequalities: _Inequalities, centre: np.ndarray, directions: np.ndarray) -> _Inequalities:
    """Restate inequalities with unit normals that lie along the plane. Drop any that is constant on the plane."""
    normals = inequalities.normals @ directions.T @ directions
    slack = inequalities.offsets - inequalities.normals @ centre
    lengths = np.linalg.norm(normals, axis=1)
    varies = lengths > _TOLERANCE
    normals = normals[varies] / lengths[varies, None]
    return _Inequalities(normals, slack[varies] / lengths[varies] + normals @ centre)


def _midpoints(corners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return midpoints of pairs of corners in random order, so that with the corners they fit `_MAX_LANDMARKS`."""
    pairs = np.array(list(itertools.combinations(range(len(corners)), 2)), int).reshape(-1, 2)
    kept = rng.permutation(len(pairs))[: _MAX_LANDMARKS - len(corners)]
    return corners[pairs[kept]].mean(1)


def _hit_and_run(corners: np.ndarray, faces: _Inequalities, rng: np.random.Generator) -> np.ndarray:
    """Return `SPREAD_POINTS` points that are about uniform in the polytope, by hit-and-run sampling.

    Each step follows the difference between two random corners, which suits a long and thin region too.
    """
    points = rng.dirichlet(np.ones(len(corners)), SPREAD_POINTS) @ corners
    if len(corners) == 1:
        return points
    for _ in range(_HIT_AND_RUN_STEPS):
        heads, tails = corners[rng.integers(len(corners), size=(2, SPREAD_POINTS))]
        lines = heads - tails
        approach = lines @ faces.normals.T
        slack = (faces.offsets - points @ faces.normals.T).clip(0)
        # Each line is followed both ways to the nearest face. A face that is parallel to it, to rounding, is ignored.
        distances = slack / np.where(np.abs(approach) > 1e-12, approach, 1)
        forward = distances.min(1, where=approach > 1e-12, initial=1)
        backward = distances.max(1, where=approach < -1e-12, initial=-1)
        points += rng.uniform(backward, forward)[:, None] * lines
    return points
