"""The best prior precision α and noise precision β for a fixed basis or kernel, from the eigenvalues of its matrix.

The labels y are N(0, G/α + I/β), where G is ΦΦᵀ for the features Φ, or the kernel's matrix. In the eigenvectors of G
that covariance is diagonal, so each value of the marginal likelihood costs only one sum over the eigenvalues. And given
the ridge λ = α/β, the best β has a closed form. So a grid over λ alone searches globally, whatever the data's units.

G may already include a prior precision, such as one for each feature. The α found here then multiplies that precision.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# These three settings are empirical.
_GRID_POINTS = 129
# The first grid spans the whole range, and each later one spans two cells of the one before.
_GRID_ROUNDS = 4
# The greatest ridge to try is e to this power, times the greatest eigenvalue.
_GREATEST_LOG_RIDGE = 12


class BestPrecisions(NamedTuple):
    """The best prior precision α and noise precision β, and the log marginal likelihood there."""

    alpha: Array
    beta: Array
    log_evidence: Array


class Spectrum(NamedTuple):
    """The eigenvalues of G, and how the labels' sum of squares divides among its eigenvectors.

    Attributes:
        eigenvalues: each eigenvalue divided by the greatest.
        top_singular_value: the square root of the greatest eigenvalue.
        label_squares: the labels' sum of squares along each eigenvector, summed over the outputs.
        other_squares: the labels' sum of squares outside the eigenvectors' span, plus a floor that keeps β finite.
        n_rows: the sum of the rows' sample weights, in which a row of weight 2 counts twice. It need not be whole.
        n_outputs: the number of outputs.
    """

    eigenvalues: Array
    top_singular_value: Array
    label_squares: Array
    other_squares: Array
    n_rows: Array
    n_outputs: int

    def misfit(self, signal_to_noise: Array) -> Array:
        """Return yᵀ(I + G/λ)⁻¹y for k ridges λ, (k,). `signal_to_noise` is greatest eigenvalue / λ for each, (k,)."""
        return self.other_squares + (self.label_squares / (1 + self.eigenvalues * signal_to_noise[:, None])).sum(1)

    def log_evidence(self, signal_to_noise: Array, betas: Array) -> Array:
        """Return the log marginal likelihood for k pairs of a ridge λ and a noise precision β, (k,).

        Pair i has greatest eigenvalue / λ = signal_to_noise[i], and β = betas[i].
        """
        log_dets = jnp.log1p(self.eigenvalues * signal_to_noise[:, None]).sum(1)
        per_output = self.n_rows * jnp.log(betas / (2 * jnp.pi)) - log_dets
        return (self.n_outputs * per_output - betas * self.misfit(signal_to_noise)) / 2

    def best_precisions(self, beta: Array, least_log_ridge: Array, trained: tuple[str, ...]) -> BestPrecisions:
        """Return the best α and β. `trained` names the parameters that may change, such as "alpha" and "beta".

        An α that is not trained stays at 1, and a β that is not trained stays at `beta`.

        A log ridge is log(λ / greatest eigenvalue). The search tries no log ridge below `least_log_ridge`.
        """

        def narrow(round_number: Array, ends: Array) -> Array:
            """Return the two points beside the best of a grid of log ridges between these ends."""
            grid = jnp.linspace(ends[0], ends[1], _GRID_POINTS, dtype=beta.dtype)
            values, slopes = jax.jvp(
                lambda grid: self._best_at(grid, beta, trained).log_evidence, (grid,), (jnp.ones_like(grid),)
            )
            # Near the maximum, rounding hides differences in value long before it hides the slope's sign. So later
            # rounds find the maximum by counting the rising slopes.
            best = jnp.where(round_number == 0, values.argmax(), (slopes[:-1] > 0).sum())
            return jnp.stack([grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, _GRID_POINTS - 1)]])

        if "alpha" in trained or "beta" in trained:
            whole_range = jnp.stack([least_log_ridge, jnp.full_like(least_log_ridge, _GREATEST_LOG_RIDGE)])
            log_ridge = lax.fori_loop(0, _GRID_ROUNDS, narrow, whole_range).mean()
        else:  # With α = 1, the ridge is 1/β.
            log_ridge = -jnp.log(beta) - 2 * jnp.log(self.top_singular_value)
        return BestPrecisions(*(values[0] for values in self._best_at(log_ridge[None], beta, trained)))

    def _best_at(self, log_ridges: Array, beta: Array, trained: tuple[str, ...]) -> BestPrecisions:
        """Return the best α and β at each log ridge. A log marginal likelihood that comes out as NaN becomes −∞."""
        signal_to_noise = jnp.exp(-log_ridges)
        ridges = jnp.square(self.top_singular_value * jnp.exp(log_ridges / 2))
        if "beta" not in trained:
            betas = jnp.full_like(ridges, beta)
        elif "alpha" not in trained:
            betas = 1 / ridges
        else:
            # This is the number of labels / misfit. The derivative of a plain division would square the misfit, which
            # underflows for small labels.
            betas = self.n_outputs * self.n_rows * jnp.exp(-jnp.log(self.misfit(signal_to_noise)))
        log_evidences = self.log_evidence(signal_to_noise, betas)
        return BestPrecisions(ridges * betas, betas, jnp.where(jnp.isnan(log_evidences), -jnp.inf, log_evidences))
