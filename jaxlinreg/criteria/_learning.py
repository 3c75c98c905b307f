"""Criteria that lower the posterior's uncertainty. None depends on the labels."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from .._greedy.candidates import Candidates
from .._greedy.job import Method
from .._greedy.pool import HeldPool, Pool
from .._greedy.trace import BY_TRACE
from .._greedy.weighting import OfWeights, Weighting, over_pool, over_targets
from .._linalg.root import DenseRoot, Root
from .._regression.beliefs import Packed
from .._runtime.pytree import pytree
from .._runtime.status import Status
from .._runtime.types import ArrayLike
from .._runtime.usercode import restored
from ._core import Criterion


@pytree
class Variance(Criterion):
    """The latent variance φᵀSφ."""

    scores_can_rise: ClassVar[bool] = False

    def score(self, rows: Candidates) -> Array:
        return rows.variance


@pytree
class DOptimal(Criterion):
    """The information that a label would give, ½ log(1 + β φᵀSφ). With equal noise it picks as Variance does."""

    scores_can_rise: ClassVar[bool] = False
    _plans_designs: ClassVar[bool] = True

    def score(self, rows: Candidates) -> Array:
        return jnp.log1p(rows.variance / rows.noise_variance) / 2

    def rank(self, rows: Candidates) -> Array:
        return rows.variance / rows.noise_variance if rows.cost is None else self.score(rows) / rows.cost


class _Trace(Criterion):
    """A criterion that lowers trace(BS) for a fixed matrix B."""

    _method: ClassVar[Method] = BY_TRACE
    _plans_designs: ClassVar[bool] = True

    def _weighting(self, pool: Pool, root: Root) -> tuple[Weighting, Status]:
        raise NotImplementedError

    def _design_weighting(self, pool: HeldPool, root: DenseRoot) -> tuple[Array, Status]:
        weighting, status = self._weighting(pool, root)
        return weighting.times(root, jnp.eye(pool.space.m, dtype=pool.space.dtype)), status


@pytree
class AOptimal(_Trace):
    """The drop in the trace of the weights' covariance, φᵀS²φ / (1/β + φᵀSφ)."""

    def _weighting(self, pool: Pool, root: Root) -> tuple[Weighting, Status]:
        return OfWeights(), Status.clean(pool.space.dtype)

    def _design_weighting(self, pool: HeldPool, root: DenseRoot) -> tuple[Array, Status]:
        matrix, status = super()._design_weighting(pool, root)
        return matrix / len(matrix), status


@pytree
class IOptimal(_Trace):
    """The drop in the mean latent variance over `targets`: the mean of (ψᵀSφ)² / (1/β + φᵀSφ) over their features ψ.

    Args:
        targets: inputs, (t, d). By default the whole pool, including finite rows that a mask makes ineligible.
    """

    targets: Array | None

    def __init__(self, targets: ArrayLike | None = None) -> None:
        self._hold_inputs("targets", targets)
        if targets is not None and len(restored(self.targets)) == 0:  # type: ignore[arg-type]
            raise ValueError("Expected at least one row of targets; got none.")

    @property
    def _needs_even_points(self) -> bool:
        return self.targets is None

    def _checked(self, belief: Packed, shape: tuple[int, ...]) -> Self:
        return self._read_inputs("targets", belief, shape)

    def _weighting(self, pool: Pool, root: Root) -> tuple[Weighting, Status]:
        if self.targets is None:
            return over_pool(pool, root), Status.clean(pool.space.dtype)
        return pool.call(over_targets, HeldPool(self.targets, pool.space), root)
