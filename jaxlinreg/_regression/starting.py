"""Starting values for tuning: the best α and β for a fixed basis, from its spectrum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._linalg.algebra import dot, epsilon, squared_norms
from .._linalg.compress import Compressed, spectrum
from .._runtime.pytree import replace
from .beliefs import Model, weights_for

_GRID = 129


class Spectrum(NamedTuple):
    """The eigenvalues of ΦΦᵀ that can be above zero; the labels' squared parts along them; and the square of the rest.

    The labels are `count` rows of t outputs. The arrays may be NumPy's or JAX's.
    """

    values: Any
    parts: Any
    rest: Any
    count: Any
    t: int = 1

    def misfit(self, ratios: Any) -> Any:
        """yᵀ(I + ΦΦᵀ β/α)⁻¹y for each ratio β/α."""
        return self.rest + (self.parts / (1 + self.values * ratios[:, None])).sum(1)

    def log_evidence(self, ratios: Any, betas: Any) -> Any:
        xp = ratios.__array_namespace__()
        per_output = self.count * xp.log(betas / (2 * xp.pi)) - xp.log1p(self.values * ratios[:, None]).sum(1)
        return (self.t * per_output - betas * self.misfit(ratios)) / 2


def noise_floor(small: Compressed) -> Array:
    """A sum of squares added to the residuals, so that an exact fit gets a large β and not an infinite one."""
    energy = jnp.square(small.targets).sum() + small.rest.sum()
    eps, (n, m) = epsilon(energy), small.rows.shape
    # Where the rows leave some weights to the prior, a β near the limit of rounding could not be conditioned on.
    determined = n == m and (jnp.square(jnp.diagonal(small.rows)) > 100 * eps * squared_norms(small.rows.T)).all()
    return jnp.where(determined, (8 * eps) ** 2, eps ** (4 / 3)).astype(energy.dtype) * jnp.where(
        energy > 0, energy, small.count
    )


def best_precisions(
    model: Model, x: Array, small: Compressed, free_alpha: bool, free_beta: bool
) -> tuple[Array, Array, Array]:
    """Return α, β and their log evidence, less β/2 times the noise floor.

    α keeps its proportions between features. Given λ = α/β the evidence costs O(m) and the best β has a closed form,
    so a grid over λ, narrowed three times, finds the global optimum in any units.
    """
    dtype, t = small.rows.dtype, small.targets.shape[1]
    shape, beta = model.alpha.astype(dtype), model.beta.astype(dtype)
    if free_alpha:
        shape = jnp.where((shape > 0).all(), shape / shape.max(), 1)
    prior = weights_for(replace(model, alpha=shape), x, dtype)
    rows = prior.covariance_root()[0].whiten(small.rows)
    values, projected, _ = spectrum(rows, small.targets - dot(small.rows, prior.mean)[:, None])
    top = jnp.where(values[0] > 0, values[0], 1)
    rest = small.rest.sum() + noise_floor(small)
    relative = Spectrum(jnp.square(values / top), squared_norms(projected), rest, small.count, t)

    def evaluate(log_ratio: Array) -> tuple[Array, Array, Array]:
        """log_ratio is log λ less the log of the largest eigenvalue."""
        ratios = jnp.exp(-log_ratio)
        ridge = jnp.square(top * jnp.exp(log_ratio / 2))
        betas = jnp.full_like(ridge, beta)
        if free_beta:
            # A quotient's slope would square the misfit, which for small labels underflows.
            betas = t * small.count * jnp.exp(-jnp.log(relative.misfit(ratios))) if free_alpha else 1 / ridge
        value = relative.log_evidence(ratios, betas)
        return ridge * betas, betas, jnp.where(jnp.isnan(value), -jnp.inf, value)

    def narrow(level: Array, ends: Array) -> Array:
        grid = jnp.linspace(ends[0], ends[1], _GRID, dtype=dtype)
        values, slopes = jax.jvp(lambda grid: evaluate(grid)[2], (grid,), (jnp.ones_like(grid),))
        # Near the top, rounding hides differences in value long before it hides the slope's sign.
        best = jnp.where(level == 0, values.argmax(), (slopes[:-1] > 0).sum())
        return jnp.stack([grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, _GRID - 1)]])

    if free_alpha or free_beta:
        # Below this a ridge is lost in the rounding of even the smallest column.
        norms, eps = jnp.sqrt(squared_norms(rows.T)) / top, epsilon(rows)
        lowest = 2 * jnp.log(1e3 * eps * jnp.where(norms > 1e-6, norms, 1).min())
        # Where the rows alone determine the weights, no ridge is too small.
        lowest -= jnp.where((len(values) == rows.shape[1]) & (2 * jnp.log(values[-1] / top) > lowest), 30, 0)
        log_ratio = lax.fori_loop(0, 4, narrow, jnp.stack([lowest, jnp.full_like(lowest, 12)])).mean()
    else:
        log_ratio = -jnp.log(beta) - 2 * jnp.log(top)
    scale, beta, value = (result[0] for result in evaluate(log_ratio[None]))
    return shape * scale if free_alpha else shape, beta, value
