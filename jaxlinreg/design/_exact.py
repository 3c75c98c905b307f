"""Exact designs, which have a whole number of runs at each point, from a list of candidates.

The exchange algorithm replaces each run in turn by the candidate that gains most (Fedorov, 1972). It is repeated from
many starts by iterated local search. A *sweep* is one pass over the runs, and a *kicked* run takes a random candidate,
to leave a local optimum. A design is held as its runs' positions among the candidates. A *block* is a group of
runs whose labels share an unknown shift. With blocks, the candidates are listed once for each block, and a run stays
within its own block's copy. `rows` are the features of that whole list, *whitened* so that runs spread evenly over the
candidates would have the identity as their information matrix. A design's *loss* is −log of its efficiency, up to a
constant.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_array, as_count, as_inputs
from .._inference.beliefs import Belief
from .._inference.precision import in_belief_precision
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.pytree import pytree
from .._runtime.status import Status
from .._runtime.types import ArrayLike
from ..basis._function import BasisLike
from ..criteria import Criterion, DOptimal
from ._approximate import efficiency_bound
from ._arguments import REMEDY, DesignArguments, as_seed, block_numbers, block_sizes, check_arguments
from ._exchange import ExchangeState, least_gain, swap_between_blocks, varied_starts
from ._local_search import hashed_uniforms, iterated_local_search, uniform_integers
from ._problem import Problem, WhitenedRows, build_problem, covariance_of, singularity_status

# The search tries about this many exchanges: a second or two on a CPU, and less for a small problem.
_EFFORT = 2e8
# The limits on starts and sweeps are empirical.
_MAX_STARTS = 64
_MAX_SWEEPS = 80
# More starts are added only while each can have this many sweeps.
_SWEEPS_PER_START = 40
# The efficiency bound compares with an approximate design, whose search gets at most this many rounds.
_BOUND_ROUNDS = 30


@pytree
class ExactDesign:
    """A design of n runs from a list of candidates.

    Attributes:
        points: the candidates at `indices`.
        indices: the runs' positions among the candidates, sorted within each block, (n,).
        value: the design's D-, A- or I-criterion, as `jaxlinreg.design` defines them.
        efficiency_bound: a lower bound on its efficiency against any n runs from these candidates.
        ok: False if the search failed under jit or vmap, where it cannot raise. The results are then NaN or −1.
        blocks: each run's block, counted from 0, (n,).
    """

    points: Array
    indices: Array
    value: Array
    efficiency_bound: Array
    ok: Array
    blocks: Array


@in_belief_precision
def exact(
    basis: BasisLike | Belief,
    candidates: ArrayLike,
    n: int,
    *,
    criterion: Criterion = DOptimal(),
    existing: ArrayLike | None = None,
    replace: bool = True,
    key: Array | None = None,
    blocks: int | Sequence[int] | None = None,
) -> ExactDesign:
    """Choose n new runs from the candidates, by the exchange algorithm from many starts.

    Args:
        basis: a basis, for a flat prior, or a belief (a prior or a posterior), for a Bayesian design.
        candidates: inputs, (rows, d) or (rows,).
        n: the number of new runs.
        criterion: `criteria.DOptimal()`, `AOptimal()` or `IOptimal()`.
        existing: inputs already run, (runs, d).
        replace: whether a candidate may be chosen more than once. A candidate in `existing` may be chosen either way.
        key: a JAX random key, for the starts. The same arguments give the same design.
        blocks: a number of blocks of about equal size, or their sizes. Each block adds an unknown shift to its labels,
            and the existing runs are one more block. `efficiency_bound` then compares with unblocked designs.

    >>> jlr.design.exact(jlr.basis.Polynomial(1), [-1.0, 0.0, 1.0], 4).points.tolist()
    [-1.0, -1.0, 1.0, 1.0]
    """
    points = as_array(candidates, "candidates")
    n = as_count(n, "n", 1)
    sizes = block_sizes(blocks, n)
    x = as_inputs(points, "candidates")
    arguments = check_arguments(basis, criterion, existing, sizes, x)
    if n > len(x) and not replace:
        raise ValueError(f"Asked for {n} distinct runs from {len(x)} candidates. Lower n, or pass replace=True.")
    results, status = run_program(
        _find_exact_design,
        (arguments, points, as_seed(key)),
        (),
        sizes=sizes,
        repeats=bool(replace),
        work=MODERATE_WORK,
    )
    status.report(name="candidates", remedy=REMEDY)
    return ExactDesign(*results, status.ok, jax.device_put(block_numbers(sizes)))


def _find_exact_design(
    arguments: DesignArguments, points: Array, seed: Array, *, sizes: tuple[int, ...], repeats: bool
) -> tuple[tuple[Array, Array, Array, Array], Status]:
    """Return the points, the indices, the value and the efficiency bound. `exact` compiles this function."""
    arguments, points, seed = lax.stop_gradient((arguments, points, seed))
    x = points.reshape(len(points), -1)
    unblocked, status = build_problem(arguments, x, sum(sizes), default_targets=x)
    problem = unblocked.in_blocks(sizes)
    rows = problem.candidate_rows(problem.in_every_block(x))

    def loss(design: Array) -> Array:
        return problem.loss(problem.information(rows.take(design)))

    n_starts, n_sweeps = _search_size(problem, len(rows))
    uniforms = hashed_uniforms(seed, stream=0, shape=(n_starts, len(rows)), dtype=problem.dtype)
    starts = varied_starts(uniforms, problem, rows, repeats)
    sweep = functools.partial(_sweep, problem, rows, sizes, repeats)
    # A smaller gain than this could be rounding error, in the problem's dtype.
    rounding_gain = least_gain(like=problem.whitening)
    designs, losses = iterated_local_search(
        seed, starts, sweep, loss, n_sweeps=n_sweeps, tolerance=rounding_gain, uniforms_per_run=1
    )
    best = jnp.sort(designs[losses.argmin()])
    status = status.then(singularity_status(problem.information(rows.take(best))))
    indices = best % len(x)  # from positions in the blocks' copies to positions among the candidates
    least_efficiency = efficiency_bound(unblocked, unblocked.candidate_rows(x), indices, losses.min(), _BOUND_ROUNDS)
    runs, value, least_efficiency = status.poison(
        (points[indices].astype(problem.dtype), problem.value(losses.min()), least_efficiency)
    )
    return (runs, jnp.where(status.ok, indices, -1), value, least_efficiency), status


def _search_size(problem: Problem, n_rows: int) -> tuple[int, int]:
    """Return how many starts the effort allows, and how many sweeps for each."""
    p = problem.n_columns
    # This is a rough cost in exchanges tried. Each run tries every row and updates a p × p matrix, for p features.
    sweep_cost = problem.n * (n_rows + p**2) * (1 + p / 50)
    total_sweeps = _EFFORT / sweep_cost
    n_starts = int(np.clip(total_sweeps / _SWEEPS_PER_START, 2, _MAX_STARTS))
    return n_starts, int(np.clip(total_sweeps / n_starts, 2, _MAX_SWEEPS))


def _sweep(
    problem: Problem,
    rows: WhitenedRows,
    sizes: tuple[int, ...],
    repeats: bool,
    uniforms: Array,
    design: Array,
    is_kicked: Array,
) -> Array:
    """Exchange each run in turn for its best candidate, or for a random one if it is kicked. Return the new design.

    With blocks, runs first swap candidates between blocks. `sizes` has each block's number of runs, `repeats` lets runs
    share a candidate, and `uniforms`, (n, 1), chooses the kicked runs' candidates.
    """
    objective = problem.objective
    n_blocks = len(sizes)
    n_candidates = len(rows) // n_blocks
    positions = jnp.arange(len(rows), dtype=jnp.int32)
    block_offsets = block_numbers(sizes) * np.int32(n_candidates)  # where each run's copy of the candidates begins

    def exchange_run(
        carry: tuple[ExchangeState, Array], run: tuple[Array, ...]
    ) -> tuple[tuple[ExchangeState, Array], Array]:
        state, is_taken = carry
        old, old_row, is_run_kicked, random_position = run
        # For the design's covariance S, `forms` holds zᵀSz for each candidate z, and `cross` holds zᵀS·old_row. Each
        # also holds the same product with the objective's sensitivity matrix. Every gain follows from these.
        cross = state.cross_forms(rows, objective, old_row)
        gains = objective.exchange(state.forms, state.forms.at(old), cross, state.covariance).gain()
        is_barred = is_taken
        if n_blocks > 1:
            is_barred = jnp.tile(is_taken, n_blocks) | (positions // n_candidates != old // n_candidates)
        gains = jnp.where(is_barred, -jnp.inf, gains)
        new = jnp.where(is_run_kicked, random_position, gains.argmax().astype(jnp.int32))
        # A kick may make the design worse, unless its gain is −∞: its candidate is barred, or the design would be
        # nearly singular.
        is_accepted = gains[new] > jnp.where(is_run_kicked, -jnp.inf, least_gain(like=problem.whitening))
        new = jnp.where(is_accepted, new, old)
        n_moved = is_accepted.astype(problem.dtype)
        state = state.add(rows, objective, rows.take(new[None])[0], n_moved).add(rows, objective, old_row, -n_moved)
        if not repeats:
            is_taken = is_taken.at[old % n_candidates].set(False).at[new % n_candidates].set(True)
        return (state, is_taken), new

    if n_blocks > 1:
        design = design[swap_between_blocks(problem, rows.take(design))] % n_candidates + block_offsets
    z = rows.take(design)
    state = ExchangeState.of(rows, objective, covariance_of(problem.information(z)))
    is_taken = jnp.zeros(n_candidates, bool)
    if not repeats:
        is_taken = is_taken.at[design % n_candidates].set(True)
    random_positions = uniform_integers(uniforms[:, 0], n_candidates) + block_offsets
    _, design = lax.scan(exchange_run, (state, is_taken), (design, z, is_kicked, random_positions))
    return design
