"""The steps that the exchange algorithms share: rank-one updates, greedy starts, and swaps between blocks.

An exchange algorithm improves a design by replacing one run at a time (Fedorov, 1972). The symbols are those of
`_objective`: z and w are whitened rows, H is the information matrix, and S is its inverse. A row's *self forms* are its
leverage zᵀSz and its sensitivity zᵀGz, where the *sensitivity matrix* G is minus the loss's gradient in H. Its *cross
forms* with w are zᵀSw and zᵀGw. A design has n runs, and a row has p entries.

A *block* is a group of runs whose labels share an unknown shift. A row then ends in its block's *contrasts*, the
features for those shifts. A `weight` is a number of runs, which may be a fraction, or negative to remove them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, epsilon
from ._objective import BilinearForms, Determinant, Objective
from ._problem import Problem, WhitenedRows, covariance_of

# A greedy start adds this multiple of I / n, about one run's information, to H so that it can be inverted.
_START_RIDGE = 1e-3
# The most random of the starts lowers each candidate's leverage by up to this share.
_MAX_HANDICAP = 0.9


def least_gain(like: Array) -> float:
    """Return the relative gain that an exchange must beat, since less may be rounding error in this array's dtype."""
    return 64 * epsilon(like)  # the factor is empirical


class ExchangeState(NamedTuple):
    """A design's covariance S, and every candidate's self forms under it.

    The candidates' `rows` and the `objective` are passed to each method, so that a loop does not carry them.
    """

    covariance: Array
    forms: BilinearForms

    @classmethod
    def of(cls, rows: WhitenedRows, objective: Objective, covariance: Array) -> "ExchangeState":
        """Compute the state afresh from a covariance."""
        return cls(covariance, rows.map(lambda z: objective.self_forms(z, covariance)))

    def cross_forms(self, rows: WhitenedRows, objective: Objective, row: Array) -> BilinearForms:
        """Return every candidate's cross forms with one row."""
        leverage_vector, sensitivity_vector = objective.cross_vectors(row, self.covariance)
        return BilinearForms(rows.times(leverage_vector), rows.times(sensitivity_vector))

    def add(self, rows: WhitenedRows, objective: Objective, row: Array, weight: Array | float) -> "ExchangeState":
        """Return the state after weight·wwᵀ is added to H for this row w. A negative weight removes a run."""
        added = objective.self_forms(row, self.covariance)
        cross = self.cross_forms(rows, objective, row)
        coefficients = cross.leverage * (weight / (1 + weight * added.leverage))
        forms = objective.forms_after(self.forms, added, cross, coefficients)
        return ExchangeState(covariance_after(self.covariance, row, weight), forms)


def covariance_after(covariance: Array, row: Array, weight: Array | float) -> Array:
    """Return S after weight·wwᵀ is added to H for this row w, by the Sherman–Morrison formula."""
    covariance_row = dot(covariance, row)
    return covariance - covariance_row[:, None] * covariance_row * (weight / (1 + weight * dot(covariance_row, row)))


def greedy_start(problem: Problem, rows: WhitenedRows, preferences: Array, count: int, repeats: bool) -> Array:
    """Pick `count` rows in turn, each maximising leverage × preference given the earlier picks. Return their positions.

    Such rows span the features, where random rows may not. `preferences` has a positive multiplier for each row. Each
    pick counts as n / count runs, and `repeats` lets a candidate be picked again. With blocks, `count` must be n,
    `rows` are the candidates once for each block in turn, and each pick is from its run's block.
    """
    objective = Determinant(problem.n_columns)  # only leverages are needed, whatever the problem's objective is
    n_candidates = len(rows) // problem.n_blocks
    positions = jnp.arange(len(rows), dtype=jnp.int32)

    def pick(carry: tuple[ExchangeState, Array], block: Array | None) -> tuple[tuple[ExchangeState, Array], Array]:
        state, is_free = carry
        is_allowed = is_free if block is None else is_free & (positions // n_candidates == block)
        scores = jnp.where(is_allowed, jnp.nan_to_num(state.forms.leverage) * preferences, -jnp.inf)
        position = scores.argmax().astype(jnp.int32)
        state = state.add(rows, objective, rows.take(position[None])[0], problem.n / count)
        if not repeats:
            is_free &= positions % n_candidates != position % n_candidates
        return (state, is_free), position

    # The fixed information is what the prior and any existing runs give to H, which may be singular.
    ridge = jnp.eye(problem.n_columns, dtype=problem.dtype) * (_START_RIDGE / problem.n)
    empty = ExchangeState.of(rows, objective, covariance_of(problem.fixed_information + ridge))
    _, picks = lax.scan(pick, (empty, jnp.ones(len(rows), bool)), problem.blocks, length=count)
    return picks


def varied_starts(uniforms: Array, problem: Problem, rows: WhitenedRows, repeats: bool) -> Array:
    """Return greedy starts as positions, (starts, n). The first is purely greedy, and later ones are more random.

    `uniforms` has a random number for each start and each row.
    """
    handicaps = jnp.linspace(0, _MAX_HANDICAP, len(uniforms), dtype=uniforms.dtype)[:, None] * uniforms
    return jax.vmap(lambda preferences: greedy_start(problem, rows, preferences, problem.n, repeats))(1 - handicaps)


def swap_between_blocks(problem: Problem, z: Array) -> Array:
    """Let each run in turn swap its inputs with a run of another block, if the best such swap gains.

    `z` has the runs' rows, (n, p). Each run keeps its block. The result, (n,), says whose inputs each run now has.
    """
    _, n_contrasts = problem.contrasts.shape
    is_model_feature = jnp.arange(z.shape[1]) < z.shape[1] - n_contrasts
    features = jnp.where(is_model_feature, z, 0)
    contrasts = jnp.where(is_model_feature, 0, z)
    objective = problem.objective

    def swap(carry: tuple[Array, Array], run: Array) -> tuple[tuple[Array, Array], None]:
        order, covariance = carry
        a = features[order[run]] - features[order]
        b = contrasts[run] - contrasts
        # A swap changes H by −abᵀ − baᵀ, which is the same as adding one row and removing another.
        added = (a - b) / 2**0.5
        removed = (a + b) / 2**0.5
        cross = BilinearForms(
            leverage=(dot(added, covariance) * removed).sum(1),
            sensitivity=(dot(added, objective.sensitivity_matrix(covariance)) * removed).sum(1),
        )
        added_forms = objective.self_forms(added, covariance)
        removed_forms = objective.self_forms(removed, covariance)
        gains = objective.exchange(added_forms, removed_forms, cross, covariance).gain()
        partner = jnp.where(gains.max() > least_gain(z), gains.argmax(), run)
        covariance = covariance_after(covariance, added[partner], weight=1)
        covariance = covariance_after(covariance, removed[partner], weight=-1)
        return (order.at[run].set(order[partner]).at[partner].set(order[run]), covariance), None

    runs = jnp.arange(len(z), dtype=jnp.int32)
    (order, _), _ = lax.scan(swap, (runs, covariance_of(problem.information(z))), runs)
    return order
