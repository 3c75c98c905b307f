"""A design problem, in coordinates where spreading the runs evenly gives the identity as information.

Good designs are well conditioned there whatever the units, so the searches can work with an explicit inverse.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._base.chunks import first_flagged, map_rows
from .._base.inputs import Data, is_traced
from .._base.linalg import cholesky, cross, dot, epsilon, factor_status, invert, log_det, squared_norms
from .._base.pytree import replace
from .._base.root import DenseRoot
from .._base.solve import Featurize, solve
from .._base.status import Fault, Status
from .._regression.beliefs import Belief, Model, Packed, dtype_of, featurizer, packed, weights_for
from .._selection.pool import HeldPool, Space
from .._selection.weighting import over_pool
from ..basis._core import count_features
from ..criteria import Criterion

REMEDY = "pass a Model with alpha > 0 for a Bayesian design"
# Features up to this size, a few chunks' worth, are computed once and kept.
_HELD_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True)
class Rows:
    """The whitened features Z = featurize(x) root of some inputs, or x itself when there is no root."""

    x: Array
    featurize: Featurize = lambda x: x
    root: Array | None = None

    def whitened(self, x: Array) -> Array:
        return x if self.root is None else dot(self.featurize(x), self.root)

    def take(self, positions: Array) -> Array:
        return self.whitened(self.x[positions])

    def map(self, fn: Callable[[Array], Any]) -> Any:
        return (
            fn(self.x) if self.root is None else map_rows(lambda x: fn(self.whitened(x)), self.x, width=len(self.root))
        )

    def times(self, vector: Array) -> Array:
        if self.root is None:
            return dot(self.x, vector)
        weights = dot(self.root, vector)
        return map_rows(lambda x: dot(self.featurize(x), weights), self.x, width=len(weights))


@dataclasses.dataclass(frozen=True)
class Problem:
    """Choose n rows Z to maximise det H, or with a `weighting` B to minimise trace(BH⁻¹), for H = fixed + ZᵀZ."""

    featurize: Featurize
    root: Array
    fixed: Array
    weighting: Array | None
    n: int
    n_existing: int

    def whitened(self, x: Array) -> Array:
        return dot(self.featurize(x), self.root)

    def rows(self, x: Array) -> Rows:
        held = len(x) * len(self.root) <= _HELD_ENTRIES
        return Rows(self.whitened(x)) if held else Rows(x, self.featurize, self.root)

    def information(self, rows: Array, counts: Array | None = None) -> Array:
        return self.fixed + cross(rows, rows if counts is None else rows * counts[:, None])

    def loss(self, information: Array) -> Array:
        """−log of the efficiency, up to a constant. Infinite for a singular design."""
        factor = cholesky(information)
        if self.weighting is None:
            loss = -log_det(factor) / len(factor)
        else:
            root = invert(factor)
            loss = jnp.log((dot(self.weighting, root) * root).sum())
        return jnp.where(jnp.isfinite(loss), loss, jnp.inf)

    def value(self, loss: Array) -> Array:
        runs = self.n + self.n_existing
        if self.weighting is None:
            return jnp.exp(-loss - log_det(self.root) / len(self.root)) / runs
        return runs * jnp.exp(loss)

    def judge(self, information: Array) -> Status:
        """A fault if the design leaves some weight undetermined."""
        factor = cholesky(information)
        status = factor_status(factor)
        singular = ~status.ok | (jnp.square(status.condition) * epsilon(factor) > 0.1)
        return Status.clean(factor.dtype).flag(singular, Fault.SINGULAR_DESIGN)


def covariance_of(information: Array) -> Array:
    root = invert(cholesky(information))
    return dot(root, root.T)


def check_arguments(basis: Any, criterion: Any, existing: Any, n: int | None, x: Array) -> tuple[Any, ...]:
    """Return the belief, the criterion and the existing runs. `x` has the inputs' width and type."""
    belief = basis if isinstance(basis, Belief) else Model(basis, alpha=0)
    if len(x) == 0:
        raise ValueError("Expected at least one row of candidates; got none.")
    state = packed(belief)
    if not isinstance(criterion, Criterion) or not criterion._plans_designs:
        raise TypeError(f"Expected criteria.DOptimal(), AOptimal() or IOptimal() for a design; got {criterion!r}.")
    criterion, existing = criterion._checked(state, x.shape), state.basis._read_like(existing, "existing", x.shape)
    flat = count_features(state.basis, x, dtype_of(state, x))
    if belief is basis:
        known = state.mean is None and not is_traced(state.model.alpha)
        flat = int((np.asarray(state.model.alpha) == 0).mean() * flat + 0.5) if known else 0
    if n is not None and (runs := n + (0 if existing is None else len(existing))) < flat:
        raise ValueError(
            f"{runs} runs cannot determine {flat} weights under a flat prior. "
            f"Ask for at least {n + flat - runs} new runs, use a smaller basis, or {REMEDY}."
        )
    return state, criterion, existing


def as_key(key: Array | None) -> Array:
    return jax.random.key(0) if key is None else key


def pose(
    belief: Packed, criterion: Criterion, existing: Array | None, x: Array, n: int, targets: Array
) -> tuple[Problem, Status]:
    """Set up n runs from inputs like x. `targets` serve an I criterion that has none of its own."""
    dtype = dtype_of(belief, x)
    prior, featurize = weights_for(belief, x, dtype), featurizer(belief.basis, dtype)
    penalty = replace(prior, mean=jnp.zeros_like(prior.diagonal)).penalty(1)
    known = prior.proper()[0] / jnp.sqrt(prior.beta)
    status, inputs, counts = prior.status, x.astype(dtype), jnp.full(len(x), n / len(x), dtype)
    if existing is not None:
        sizes = map_rows(lambda chunk: squared_norms(featurize(chunk)), existing, width=len(known))
        status = status.flag_row(first_flagged(~jnp.isfinite(sizes)), Fault.EXISTING_ROW)
        inputs = jnp.concatenate([inputs, existing.astype(dtype)])
        counts = jnp.concatenate([counts, jnp.ones(len(existing), dtype)])
    even = solve(featurize, Data(inputs, jnp.zeros_like(counts), counts), penalty, ())
    status = status.flag(even.status.fault == int(Fault.DATA_ROW), Fault.INPUT_ROW, even.status.detail)
    status, root = status.then(even.status), invert(even.factor)
    fixed = cross(dot(known, root), dot(known, root))
    space, whitening = Space(belief.basis._prepared(dtype), len(root), dtype), DenseRoot(root, even.factor)
    if existing is not None:
        fixed += len(existing) * over_pool(HeldPool(existing, space), whitening).matrix
    weighting, sound = criterion._design_weighting(HeldPool(targets, space), whitening)
    status = status.then(sound)
    return Problem(featurize, root, fixed, weighting, n, 0 if existing is None else len(existing)), status
