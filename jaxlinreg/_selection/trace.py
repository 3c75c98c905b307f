"""Greedy selection for the A and I criteria, which lower trace(BS) for a fixed matrix B.

A row scores g / (1/β + v), with v = φᵀSφ and g = φᵀSBSφ. That can rise after a pick, so old scores bound nothing.
Instead a shortlist proposes several picks, one matrix product tests them against the whole pool, and those before
the first miss are kept. They are exactly the greedy ones.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._base.chunks import sum_rows
from .._base.devices import Axes, gathered, smallest
from .._base.factor import gram
from .._base.linalg import cross, dot, invert, solve_precision, squared_norms
from .._base.pytree import pytree
from .._base.solve import Featurize
from .._base.status import Fault, Status
from ..criteria import AOptimal, IOptimal
from .pool import Picks, Pool, allowed_fall
from .ranking import Leader, shortlist

PROPOSALS = 16
SHORTLIST = 2048


@pytree
class Terms:
    """v and g for some rows."""

    variance: Array
    gain: Array

    def scores(self, beta: Array) -> Array:
        return jnp.maximum(self.gain, 0) / (1 / beta + jnp.maximum(self.variance, 0))


@pytree
class Anchor:
    """The last scoring from the factor R: R, R⁻ᵀBR⁻¹, and every row's terms then."""

    factor: Array
    weighting: Array
    terms: Terms


def whitened_moments(featurize: Featurize, x: Array, root: Array, axes: Axes) -> tuple[Array, Array, Array]:
    """The sum of zzᵀ over the finite rows of x, for z = φ root; their number; and the first row that is not finite."""

    def terms(chunk: Array, fresh: Array | None) -> Any:
        finite = jnp.isfinite(lax.stop_gradient(phi := featurize(chunk))).all(1)
        used = finite if fresh is None else finite & fresh
        rows = dot(jnp.where(used[:, None], phi, 0), root)
        return (gram(rows, rows), used.sum(dtype=root.dtype)), ~finite

    (moments, count), bad_row = sum_rows(terms, x, len(root), axes)
    return moments, count, bad_row


def weighting_for(pool: Pool, root: Array, criterion: AOptimal | IOptimal) -> tuple[Array, Status]:
    """rootᵀ B root."""
    status = Status.clean(pool.dtype)
    if isinstance(criterion, AOptimal):
        return cross(root, root), status
    if criterion.targets is None:
        moments, count, _ = whitened_moments(pool.features, pool.x, root, pool.axes)
        return moments / jnp.maximum(count, 1), status
    moments, _, bad_row = whitened_moments(pool.features, criterion.targets, root, ())
    return moments / len(criterion.targets), status.flag_row(bad_row, Fault.EXTRA_ROW)


def terms_from_factor(pool: Pool, root: Array, weighting: Array) -> Terms:
    def terms(phi: Array) -> Terms:
        rows = dot(phi, root)
        return Terms(squared_norms(rows), (dot(rows, weighting) * rows).sum(1))

    return pool.map(terms)


def anchor_at(pool: Pool, factor: Array, criterion: AOptimal | IOptimal) -> tuple[Anchor, Status]:
    root = invert(factor)
    weighting, status = weighting_for(pool, root, criterion)
    terms = terms_from_factor(pool, root, weighting)
    return Anchor(factor, weighting, terms), status.then(pool.check(terms.variance + terms.gain))


def _propose(
    phi: Array, terms: Terms, free: Array, ids: Array, picks: Picks, anchor: Anchor, repeats: bool
) -> tuple[Leader, Array, Array]:
    """Pick greedily inside a shortlist. Returns the picks, their features, and for each the directions (u, p).

    A pick lowers v by (φ·u)² and g by (φ·u)(φ·p).
    """

    def step(carry: Any, _: None) -> Any:
        terms, free, before = carry
        leader = Leader.of(jnp.where(free, terms.scores(picks.beta), -jnp.inf), ids)
        row = phi[(ids == leader.index).argmax()]
        after, _, u = before.observe(row)
        whitened = dot(anchor.factor, u)
        weighted = dot(anchor.weighting, whitened)
        p = 2 * solve_precision(before.factor, dot(weighted, anchor.factor)) - dot(whitened, weighted) * u
        along = dot(phi, u)
        terms = Terms(terms.variance - jnp.square(along), terms.gain - along * dot(phi, p))
        return (terms, free if repeats else free & (ids != leader.index), after), (leader, row, jnp.stack([u, p]))

    return lax.scan(step, (terms, free, picks), None, length=PROPOSALS)[1]


def _dropper(directions: Array) -> Callable[[Array], tuple[Array, Array]]:
    columns = jnp.concatenate([directions[:, 0], directions[:, 1]]).T

    def drops(phi: Array) -> tuple[Array, Array]:
        along, across = jnp.split(dot(phi, columns), 2, axis=1)
        return jnp.square(along), along * across

    return drops


def select_by_trace(
    pool: Pool, picks: Picks, status: Status, repeats: bool, criterion: AOptimal | IOptimal
) -> tuple[Picks, Status]:
    steps, fall, beta = jnp.arange(PROPOSALS, dtype=jnp.int32), allowed_fall(pool.dtype), picks.beta
    earlier = (steps[:, None] < steps).astype(pool.dtype)

    def one_round(carry: Any) -> Any:
        terms, free, anchor, fresh, picks, status = carry
        kept = shortlist(jnp.where(free, terms.scores(beta), -jnp.inf), SHORTLIST)
        local = pool.take(kept), Terms(terms.variance[kept], terms.gain[kept]), free[kept], pool.ids[kept]
        proposed, rows, directions = _propose(*gathered(local, pool.axes), picks, anchor, repeats)
        drops = _dropper(directions)

        def test(phi: Array, terms: Terms, old: Terms, free: Array, outside: Array, ids: Array) -> tuple[Array, ...]:
            """For each row: the first proposal that it beats, the first that rounding hides, and its final terms."""
            variance, gain = drops(phi)
            now = Terms(terms.variance[:, None] - dot(variance, earlier), terms.gain[:, None] - dot(gain, earlier))
            beaten = outside[:, None] & Leader(now.scores(beta), ids[:, None]).beats(proposed)
            noise = old.gain[:, None] + proposed.score * old.variance[:, None]
            blurred = free[:, None] & (noise > fall * proposed.score * (1 / beta + now.variance))
            if not repeats:  # a pick's own variance falls furthest, but it is out of the running
                blurred &= steps <= jnp.where(ids[:, None] == proposed.index, steps, PROPOSALS).min(1, keepdims=True)
            stop = jnp.where(beaten | blurred, 2 * steps + ~blurred, 2 * PROPOSALS + 1).min(1)
            return stop, terms.variance - variance.sum(1), terms.gain - gain.sum(1)

        stop, *final = pool.map(test, terms, anchor.terms, free, free.at[kept].set(False), pool.ids)
        stop = smallest(stop.min(), pool.axes)
        possible = jnp.minimum((proposed.score > -jnp.inf).sum(dtype=jnp.int32), len(picks.indices) - picks.count)
        blurred = stop % 2 == 0
        accepted = jnp.minimum(jnp.maximum(stop // 2, fresh | ~blurred), possible)

        def commit(step: Array, carry: tuple[Picks, Array]) -> tuple[Picks, Array]:
            picks = carry[0].observe(rows[step])[0].record(proposed.index[step], proposed.score[step])
            return picks, carry[1] if repeats else carry[1] & (pool.ids != proposed.index[step])

        def partly(phi: Array, terms: Terms) -> Terms:
            variance, gain = (jnp.where(steps < accepted, drop, 0).sum(1) for drop in drops(phi))
            return Terms(terms.variance - variance, terms.gain - gain)

        picks, free = lax.fori_loop(jnp.int32(0), accepted, commit, (picks, free))
        terms = lax.cond(blurred | (accepted == PROPOSALS), lambda: Terms(*final), lambda: pool.map(partly, terms))
        status = status.flag(possible == 0, Fault.OVERFLOW)
        return terms, free, anchor, jnp.bool(False), picks, status, blurred

    def from_factor(carry: Any) -> Any:
        free, picks, status = carry
        anchor, sound = anchor_at(pool, picks.factor, criterion)
        start = anchor.terms, free, anchor, jnp.bool(True), picks, status.then(sound), jnp.bool(False)
        end = lax.while_loop(lambda c: c[4].unfinished & c[5].ok & ~c[6], lambda c: one_round(c[:6]), start)
        return end[1], end[4], end[5]

    return lax.while_loop(lambda c: c[1].unfinished & c[2].ok, from_factor, (pool.eligible, picks, status))[1:]
