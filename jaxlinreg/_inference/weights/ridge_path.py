"""Ridge regression for many ridges at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._arrays.chunks import sum_rows
from ..._arrays.inputs import LabelledRows, as_parameter, working_dtype
from ..._components.reading import read_data
from ..._linalg.algebra import dot, epsilon, squared_norms, whiten
from ..._linalg.compress import compress, spectrum
from ..._linalg.solve import load_chunk
from ..._runtime.devices import Axes, run_program
from ..._runtime.pytree import pytree
from ..._runtime.status import SINGULAR, Fault, Status
from ..._runtime.types import ArrayLike
from ...basis._core import Basis, count_features
from ...basis._function import BasisLike, as_basis
from ..precision import refuse_erased_labels
from .distribution import featurizer
from .least_squares import solve_ridge


@pytree
class RidgePath:
    """For r ridges: `weights` (r, m), and the root-mean-square training and leave-one-out errors (r,).

    Several outputs add a last axis. `loo_error` is infinite where some row is fitted exactly whatever its label.
    """

    ridges: Array
    weights: Array
    rms_error: Array
    loo_error: Array
    ok: Array


def ridge_path(basis: BasisLike, x: ArrayLike, y: ArrayLike, ridges: ArrayLike) -> RidgePath:
    """Fit every ridge in `ridges` from one factorisation, with the exact leave-one-out error from one more pass.

    Row i's leave-one-out residual is rᵢ / (1 − hᵢ), where hᵢ = φᵢᵀ(ΦᵀΦ + ridge·I)⁻¹φᵢ.

    Args:
        basis: a `basis.Basis`, or a function of x.
        x: inputs, (n, d) or (n,).
        y: labels, (n,) or (n, t).
        ridges: the values to try, (r,).
    """
    ridges = jnp.atleast_1d(as_parameter(ridges, "ridges", ndim=(0, 1), must_be="zero or positive"))
    if len(ridges) == 0:
        raise ValueError("Expected at least one value in ridges; got none.")
    basis = as_basis(basis)
    path, status = run_program(_ridge_path, (basis, ridges), (read_data(basis, x, y, None),))
    status.report(remedy="leave the smallest values out of ridges=")
    refuse_erased_labels(y, noise_variance=0.0)  # no one ridge says how large the noise is
    return path


def _ridge_path(basis: Basis, ridges: Array, data: LabelledRows, *, axes: Axes) -> tuple[RidgePath, Status]:
    dtype = working_dtype(data.x, data.y)
    ridges = ridges.astype(dtype)
    results, status = _by_spectrum(axes, basis, ridges, data)
    status = Status.clean(dtype).flag(~(jnp.isfinite(ridges) & (ridges >= 0)).all(), Fault.SETTINGS).then(status)
    weights, rms_error, loo_error = status.poison([data.like_y(result) for result in results])
    return RidgePath(ridges, weights, rms_error, loo_error, status.ok), status


def _errors(basis: Basis, data: LabelledRows, weights: Array, leverages: Any, axes: Axes) -> tuple[Array, Array]:
    """The training and leave-one-out errors (r, t) of weights (r, m, t). leverages(Φ) is (r, n)."""
    dtype = weights.dtype

    def terms(chunk: LabelledRows, fresh: Array | None) -> Any:
        phi, y, weight = load_chunk(featurizer(basis, dtype), chunk, fresh, dtype)
        squares = weight[:, None] * jnp.square(y - dot(phi, weights))
        room = (1 - leverages(phi))[..., None]
        exact = room <= 64 * epsilon(phi)
        held_out = squares / jnp.square(jnp.where(exact, 1, room))
        return (squares.sum(1), held_out.sum(1), exact.sum(1, dtype), weight.sum()), None

    (train, held_out, exact, count), _ = sum_rows(terms, data, max(weights.shape[1], weights[:, 0].size), axes)
    return jnp.sqrt(train / count), jnp.where(exact > 0, jnp.inf, jnp.sqrt(held_out / count))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_spectrum(axes: Axes, basis: Basis, ridges: Array, data: LabelledRows) -> tuple[tuple[Array, ...], Status]:
    m = count_features(basis, data.x, ridges.dtype)
    small = compress(featurizer(basis, ridges.dtype), data, m, ridges.dtype, axes)
    missing = ((0, m - len(small.rows)), (0, 0))
    rows = jnp.pad(small.rows, missing)
    values, projected, vectors = spectrum(rows, jnp.pad(small.targets, missing))
    inverse = 1 / (jnp.square(values) + ridges[:, None])
    weights = dot(vectors, (values * inverse)[..., None] * projected)
    errors = _errors(basis, data, weights, lambda phi: dot(inverse, jnp.square(dot(phi, vectors)).T), axes)
    # Each feature's variance inflation at the smallest ridge, which the units of the columns do not affect.
    inflation = dot(jnp.square(vectors), inverse[ridges.argmin()]) * (squared_norms(rows.T) + ridges.min())
    inflation = jnp.where(jnp.isnan(inflation), jnp.inf, inflation)
    condition = jnp.sqrt(inflation.max())
    column = m - 1 - (inflation >= inflation.max() / m**2)[::-1].argmax()
    status = Status(small.status.fault, small.status.detail, condition)
    return (weights, *errors), status.flag(condition * epsilon(rows) > SINGULAR, Fault.DEPENDENT, column)


@_by_spectrum.defjvp
def _by_spectrum_jvp(axes: Axes, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    # Singular vectors have no derivative where singular values repeat, so differentiate one fit per ridge.
    def by_fits(basis: Basis, ridges: Array, data: LabelledRows) -> tuple[Array, ...]:
        def one(ridge: Array) -> tuple[Array, ...]:
            fit = solve_ridge(basis, ridge, data, axes)[0]
            errors = _errors(
                basis, data, fit.mean[None], lambda phi: squared_norms(whiten(fit.factor, phi))[None], axes
            )
            return fit.mean, errors[0][0], errors[1][0]

        return lax.map(jax.checkpoint(one, prevent_cse=False), ridges)

    results, status = _by_spectrum(axes, *primals)
    still = jax.jvp(lambda _: status, (0.0,), (0.0,))[1]
    return (results, status), (jax.jvp(by_fits, primals, tangents)[1], still)
