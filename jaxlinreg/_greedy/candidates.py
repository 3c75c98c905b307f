"""What a criterion sees of the rows, and the calls into it, which may be a user's code."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot
from .._regression.beliefs import unpacked
from .._runtime.devices import Axes
from .._runtime.pytree import pytree
from .._runtime.usercode import watched
from .job import Job, Start
from .pool import Chunk, Facts, Space


@pytree
class Candidates:
    """Some rows of the pool, as a Criterion sees them.

    Attributes:
        mean: the predicted label, (n,), or (n, t) for several outputs. Picks do not change it.
        variance: the latent variance given the picks so far, (n,).
        noise_variance: the variance of a label's noise, (n,).
        cost: what each row costs, (n,), or None.
        details: what the criterion's `describe` returned for these rows.
    """

    mean: Array
    variance: Array
    noise_variance: Array
    cost: Array | None
    details: Any


def described(shared: tuple[Job, Start], chunk: Chunk, facts: Facts) -> Candidates:
    job, start = shared
    x = job.belief.basis._as_seen(chunk.x, chunk.phi.dtype)
    details = watched(type(job.criterion).describe, job.criterion, unpacked(job.belief), x)
    variance = start.root.variances(chunk.phi)
    return Candidates(dot(chunk.phi, start.mean), variance, start.noise_of(facts), facts.cost, details)


def _one_per_row(values: Array, rows: Candidates) -> Array:
    if jnp.shape(values) != rows.variance.shape:
        raise ValueError(
            f"Expected the criterion to return one score per row, shape {rows.variance.shape}; got {jnp.shape(values)}."
        )
    return jnp.asarray(values, rows.variance.dtype)


def score_of(criterion: Any, rows: Candidates) -> Array:
    return _one_per_row(watched(type(criterion).score, criterion, rows), rows)


def rank_of(criterion: Any, rows: Candidates) -> Array:
    return _one_per_row(watched(type(criterion).rank, criterion, rows), rows)


def after_pick(criterion: Any, row: Candidates, really: Array) -> Any:
    """The criterion once this one row is picked, if it really is."""
    changed = watched(type(criterion).after_pick, criterion, jax.tree.map(lambda leaf: leaf[0], row))
    if changed is criterion:
        return criterion
    if len({jax.tree.structure(changed), jax.tree.structure(criterion)}) > 1:
        raise TypeError(f"Expected after_pick to change only floats and arrays; {criterion!r} became {changed!r}.")
    return jax.tree.map(
        lambda new, old: new if new is old else jnp.where(really, new, old).astype(old.dtype), changed, criterion
    )


def after_pending(job: Job, start: Start, space: Space, *, axes: Axes) -> Any:
    """The criterion in the working precision, once it has seen the pending rows as earlier picks."""

    def cast(leaf: Array) -> Array:
        return jnp.asarray(leaf, space.dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    def see(criterion: Any, row: Any) -> tuple[Any, None]:
        x, facts = row.x[None], Facts(jnp.zeros(1, jnp.int32), row.real[None], None, None)
        return after_pick(criterion, described((job, start), Chunk(x, space.features(x)), facts), row.real), None

    criterion = jax.tree.map(cast, job.criterion)
    return criterion if job.pending is None else lax.scan(see, criterion, job.pending)[0]
