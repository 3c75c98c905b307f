"""A design problem in whitened coordinates, as the searches see it inside a compiled function.

A *run* is one experiment at an input x, which has d columns. Its features φ(x) give it the whitened *row* z = φ(x)W,
whose length p is the number of features plus the number of any contrasts. A *block* is a group of runs whose labels
share an unknown shift, and *contrasts* are extra features that model those shifts. A design with the rows Z has the
information matrix H = F + ZᵀZ, where F is the information that is fixed beforehand: the belief's precision matrix (the
inverse covariance of the model's weights) times the noise variance 1/β, plus the information of any existing runs.

The whitening matrix is W = R⁻¹, where RᵀR is the unwhitened information of runs that are spread evenly over the
candidates. That spread then has H = I, and good designs are well conditioned whatever the features' units, so the
searches can work with an explicit inverse of H.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.chunks import first_flagged, fold_rows, map_rows
from .._inference.weights.distribution import featurizer
from .._linalg.algebra import cholesky, crossprod, dot, epsilon, factor_status, invert_factor, qr_factor, squared_norms
from .._linalg.root import DenseRoot
from .._linalg.solve import Featurize
from .._runtime.status import NO_ROW, Fault, Status
from .._selection.methods.trace_weighting import OutputWhitener, weighting_for
from .._selection.pools.feature_spaces import FeatureSpace
from .._selection.pools.pool import HeldPool
from ..basis._core import prepare_basis
from ..criteria import Criterion
from ..criteria._core import GreedyMethod
from ._arguments import DesignArguments, block_numbers
from ._objective import Determinant, Objective, Trace

# If the candidates' rows have up to this many entries in all, they are computed once and kept in memory.
_HELD_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True)
class WhitenedRows:
    """The rows Z of some candidates, which are either held, or computed a chunk at a time whenever they are needed.

    Attributes:
        rows_or_inputs: the rows themselves if `whitening` is None, and otherwise the inputs.
        featurize: gives the inputs' features φ.
        whitening: the matrix W, or None.
    """

    rows_or_inputs: Array
    featurize: Featurize = lambda x: x
    whitening: Array | None = None

    def __len__(self) -> int:
        return len(self.rows_or_inputs)

    def _rows_of(self, part: Array) -> Array:
        """Return the rows for a part of `rows_or_inputs`."""
        return part if self.whitening is None else dot(self.featurize(part), self.whitening)

    def take(self, positions: Array) -> Array:
        """Return the rows at these positions."""
        return self._rows_of(self.rows_or_inputs[positions])

    def map(self, fn: Callable[[Array], Any]) -> Any:
        """Return fn(Z), for a function that treats each row alone."""
        if self.whitening is None:
            return fn(self.rows_or_inputs)
        return map_rows(lambda x: fn(self._rows_of(x)), self.rows_or_inputs, row_size=len(self.whitening))

    def times(self, vector: Array) -> Array:
        """Return the product of Z with a vector."""
        if self.whitening is None:
            return dot(self.rows_or_inputs, vector)
        unwhitened = dot(self.whitening, vector)
        return map_rows(lambda x: dot(self.featurize(x), unwhitened), self.rows_or_inputs, row_size=len(unwhitened))


@dataclasses.dataclass(frozen=True)
class Problem:
    """The choice of n rows Z that are best for an objective of H = F + ZᵀZ.

    In a blocked design the runs come in groups, and each such block adds an unknown shift to its labels. Every input
    and every row then ends in its block's contrasts, which are the features for those shifts.

    Attributes:
        featurize: gives the features φ of inputs.
        whitening: the matrix W, (p, p).
        fixed_information: the matrix F, whitened, (p, p).
        objective: the function of H that is optimised, a determinant or a trace.
        n: the number of new runs.
        n_existing: the number of existing runs.
        existing_sum: the sum of the existing runs' rows, without any contrasts.
        blocks: each new run's block, (n,), or None for a design with no blocks.
        contrasts: the contrasts of each block of new runs, (blocks, shifts). With no blocks its shape is (1, 0).
    """

    featurize: Featurize
    whitening: Array
    fixed_information: Array
    objective: Objective
    n: int
    n_existing: int
    existing_sum: Array
    blocks: Array | None
    contrasts: Array

    @property
    def n_blocks(self) -> int:
        """Return the number of blocks of new runs."""
        return len(self.contrasts)

    @property
    def n_columns(self) -> int:
        """Return p, the length of a row, which includes any contrasts."""
        return len(self.whitening)

    @property
    def dtype(self) -> np.dtype:
        """Return the floating-point type that the search works in."""
        return self.whitening.dtype

    def in_blocks(self, sizes: tuple[int, ...]) -> "Problem":
        """Return the same problem when each block, and the existing runs as one more, has an unknown shift.

        `sizes` has the number of new runs in each block. With only one block there are no shifts, even if runs exist.
        """
        if len(sizes) == 1:
            return self
        all_sizes = (*sizes, self.n_existing) if self.n_existing else sizes
        contrasts = jnp.asarray(_block_contrasts(all_sizes), self.dtype)
        n_shifts = len(all_sizes) - 1
        # The last row of contrasts is for the existing runs. If there are no such runs, both matrices below are zero.
        existing_cross = self.existing_sum[:, None] * contrasts[-1]
        existing_shifts = self.n_existing * jnp.outer(contrasts[-1], contrasts[-1])

        def featurize(x: Array) -> Array:
            return jnp.concatenate([self.featurize(x[:, :-n_shifts]), x[:, -n_shifts:]], axis=1)

        identity = jnp.eye(n_shifts, dtype=self.dtype)
        return dataclasses.replace(
            self,
            featurize=featurize,
            whitening=jnp.pad(self.whitening, (0, n_shifts)).at[-n_shifts:, -n_shifts:].set(identity),
            fixed_information=jnp.block(
                [[self.fixed_information, existing_cross], [existing_cross.T, existing_shifts]]
            ),
            objective=self.objective.with_nuisance_columns(n_shifts),
            blocks=jnp.asarray(block_numbers(sizes)),
            contrasts=contrasts[: len(sizes)],
        )

    def in_every_block(self, x: Array) -> Array:
        """Return the candidates once for each block in turn, with that block's contrasts after their inputs.

        With no blocks, x is returned as it is.
        """
        if self.blocks is None:
            return x
        copies = jnp.tile(x.astype(self.dtype), (self.n_blocks, 1))
        return jnp.concatenate([copies, jnp.repeat(self.contrasts, len(x), 0)], axis=1)

    def candidate_rows(self, x: Array) -> WhitenedRows:
        """Return the rows of candidates, which end in their contrasts if there are blocks."""
        if len(x) * self.n_columns <= _HELD_ENTRIES:
            return WhitenedRows(self._rows_of(x))
        return WhitenedRows(x, self.featurize, self.whitening)

    def run_rows(self, x: Array) -> Array:
        """Return the rows, (n, ..., p), of inputs, (n, ..., d), whose first axis is the runs. It adds the contrasts."""
        if self.blocks is not None:
            middle_axes = (1,) * (x.ndim - 2)
            contrasts = self.contrasts[self.blocks].reshape(len(x), *middle_axes, -1)
            x = jnp.concatenate([x, jnp.broadcast_to(contrasts, (*x.shape[:-1], contrasts.shape[-1]))], axis=-1)
        return self._rows_of(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    def _rows_of(self, x: Array) -> Array:
        """Return φ(x)W, for inputs that already end in any contrasts."""
        return dot(self.featurize(x), self.whitening)

    def information(self, rows: Array, counts: Array | None = None) -> Array:
        """Return H for a design with one run at each of these rows, or with `counts` runs, which may be fractions."""
        weighted_rows = rows if counts is None else rows * counts[:, None]
        return self.fixed_information + crossprod(rows, weighted_rows)

    def loss(self, information: Array) -> Array:
        """Return −log of the design's efficiency, up to a constant. It is infinite for a singular design."""
        loss = self.objective.loss(information)
        return jnp.where(jnp.isfinite(loss), loss, jnp.inf)

    def value(self, loss: Array) -> Array:
        """Convert a loss to the reported value of the D-, A- or I-criterion, as the package's docstring defines it."""
        return self.objective.value(loss, self.whitening, self.n + self.n_existing)


def _block_contrasts(sizes: tuple[int, ...]) -> np.ndarray:
    """Return the contrasts of blocks with these sizes, (blocks, blocks − 1).

    Over the runs they are orthonormal, and orthogonal to a constant. So they add nothing to det H by themselves.
    """
    sqrt_sizes = np.sqrt(np.array(sizes)[:, None])
    constant_and_indicators = np.column_stack([np.ones(len(sizes)), np.eye(len(sizes))[:, :-1]])
    orthonormal, _ = np.linalg.qr(sqrt_sizes * constant_and_indicators)
    return orthonormal[:, 1:] / sqrt_sizes


def covariance_of(information: Array) -> Array:
    """Return S = H⁻¹, which is NaN where H has no Cholesky factor."""
    root = invert_factor(cholesky(information))
    return dot(root, root.T)


def singularity_status(information: Array) -> Status:
    """Return a status that holds the fault `SINGULAR_DESIGN` if H is singular to within rounding error."""
    factor = cholesky(information)
    column_lengths = jnp.sqrt(jnp.diagonal(information))
    # This is Σᵢ Hᵢᵢ Sᵢᵢ, the sum of the variance inflation factors, which estimates the condition number. H counts as
    # singular if under one digit of its inverse would be right, or if the sum is NaN.
    inflation = squared_norms(invert_factor(factor).ravel() * jnp.repeat(column_lengths, len(factor)))
    is_singular = ~(inflation * epsilon(factor) < 0.1)
    return Status.clean(factor.dtype).flag(is_singular, Fault.SINGULAR_DESIGN)


def build_problem(arguments: DesignArguments, x: Array, n: int, default_targets: Array) -> tuple[Problem, Status]:
    """Set up the choice of n runs, with no blocks, in coordinates that whiten an even spread over the candidates x.

    An I criterion that has no targets averages over the inputs `default_targets`. The status records the first fault,
    such as an input whose features are not finite.
    """
    view, criterion, existing = arguments
    dtype = view.dtype(x)
    distribution = view.weights(x, dtype)  # the belief's Gaussian over the model's weights
    featurize = featurizer(view.basis, dtype)
    # The factor's status is ignored: a flat prior's is singular, but the runs may still determine the model's weights.
    precision_factor, _ = distribution.precision_factor()
    fixed_factor = precision_factor / jnp.sqrt(distribution.beta)
    status = distribution.status
    n_features = len(fixed_factor)
    space = FeatureSpace(prepare_basis(view.basis, dtype), n_features, dtype)

    existing_sum = jnp.zeros(n_features, dtype)
    if existing is not None:
        fixed_factor, bad_row = _add_to_factor(fixed_factor, featurize, existing, runs_per_input=1.0)
        status = status.flag_row(bad_row, Fault.EXISTING_ROW)
        existing_sum = map_rows(featurize, existing, row_size=n_features).sum(0)
    even_factor, bad_row = _add_to_factor(fixed_factor, featurize, x, runs_per_input=n / len(x))
    status = status.flag_row(bad_row, Fault.INPUT_ROW)

    covariance_root = DenseRoot.of(even_factor)
    objective, objective_status = _objective_of(criterion, HeldPool(default_targets, space), covariance_root)
    whitened_factor = covariance_root.whiten(fixed_factor)
    problem = Problem(
        featurize=featurize,
        whitening=covariance_root.matrix,
        fixed_information=crossprod(whitened_factor, whitened_factor),
        objective=objective,
        n=n,
        n_existing=0 if existing is None else len(existing),
        existing_sum=covariance_root.whiten(existing_sum),
        blocks=None,
        contrasts=jnp.zeros((1, 0), dtype),
    )
    return problem, status.then(factor_status(even_factor)).then(objective_status)


def _add_to_factor(factor: Array, featurize: Featurize, x: Array, runs_per_input: float) -> tuple[Array, Array]:
    """Return the triangular factor of RᵀR + runs_per_input·ΦᵀΦ, where R is `factor` and Φ holds the features of x.

    Also return the position of the first input whose features are not finite, or NO_ROW.
    """

    def add_chunk(
        carry: tuple[Array, Array], chunk: Array, is_unseen: Array | None, start: Array
    ) -> tuple[Array, Array]:
        factor, bad_row = carry
        phi = featurize(chunk) * runs_per_input**0.5
        bad_row = jnp.minimum(bad_row, first_flagged(~jnp.isfinite(phi).all(1), start))
        if is_unseen is not None:  # the last chunk overlaps the one before
            phi = jnp.where(is_unseen[:, None], phi, 0)
        return qr_factor(phi, factor), bad_row

    return fold_rows(add_chunk, (factor, jnp.int32(NO_ROW)), x, row_size=len(factor))


def _objective_of(
    criterion: Criterion, default_targets: HeldPool, covariance_root: DenseRoot
) -> tuple[Objective, Status]:
    """Return a criterion's objective for whitened features, and a status that flags a bad target.

    `covariance_root` holds W. A *target* is an input at which an I criterion averages the variance. `default_targets`
    holds those inputs and their basis as a pool, because the weighting is shared with greedy selection.
    """
    n_features, dtype = default_targets.space.m, default_targets.space.dtype
    if criterion.greedy_method != GreedyMethod.TRACE:  # neither an A nor an I criterion
        return Determinant(n_features), Status.clean(dtype)
    whitener = OutputWhitener(covariance_root, start=0, stop=n_features)  # one output, which has all the features
    weighting, status = weighting_for(criterion, default_targets, whitener, Status.clean(dtype))
    matrix = weighting.times(covariance_root, jnp.eye(n_features, dtype=dtype))
    # `matrix` is the B of the objective trace(BH⁻¹). For an I criterion, which has `targets`, it is already a mean over
    # them. For an A criterion it is divided, to give the mean variance of the model's weights.
    return Trace(matrix if hasattr(criterion, "targets") else matrix / n_features), status
