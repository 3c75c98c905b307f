"""The objectives of optimal design, and how exchanging one row for another changes them.

A *run* is one experiment. Its *row*, z or w, is its whitened features φW, for a fixed triangular matrix W that keeps
the search well conditioned (see `_problem`). A design has the information matrix H = F + Σzzᵀ, summed over its new
runs, and the covariance S = H⁻¹. F is the *fixed information*, from the prior and from any existing runs. If the runs
come in *blocks*, groups whose labels share an unknown shift, each row ends in extra features for those shifts.

`Determinant` maximises det H (D-optimality), and `Trace` minimises trace(BS) for a fixed matrix B (A- and
I-optimality). An objective has a *sensitivity matrix* G. Adding a little of a row z to the design adds a multiple of
zzᵀ to H, and improves the objective in proportion to zᵀGz. G is S for log det H, and SBS for the trace.

The effect of an exchange depends only on the products of its two rows through S and G (Fedorov, 1972). A search that
stores those products for every candidate can therefore score all of a run's exchanges without factoring a matrix.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._linalg.algebra import cholesky, dot, invert_factor, log_det
from .._runtime.pytree import pytree, replace, static

# An exchange must leave more than this share of the determinant, so that no step reaches a singular design.
# The share is empirical.
_MIN_DETERMINANT_RATIO = 0.02


class BilinearForms(NamedTuple):
    """The products of rows z and w through S and G. They are a row's *self* forms if w = z, and else *cross* forms.

    Attributes:
        leverage: zᵀSw. For w = z it is the variance of the prediction at z, in units of the noise variance.
        sensitivity: zᵀGw. For w = z it is the sensitivity function of the equivalence theorem.
    """

    leverage: Array
    sensitivity: Array

    def at(self, position: Array | int) -> "BilinearForms":
        """Return the forms of the row at this position."""
        return jax.tree.map(lambda values: values[position], self)


class Exchange(NamedTuple):
    """The effect of moving a weight a (a number of runs, perhaps fractional) between two rows, as polynomials in a.

    It multiplies det H by the ratio 1 + a·det_slope − a²·det_curvature. It improves the objective by the fraction
    a·gain_slope + a²·gain_curvature, which is divided by that ratio if `divides_by_ratio`.
    """

    det_slope: Array
    det_curvature: Array
    gain_slope: Array
    gain_curvature: Array
    divides_by_ratio: bool

    def gain(self, weight: Array | int = 1) -> Array:
        """Return the relative improvement from moving `weight` runs, or −inf if it is NaN or H gets nearly singular."""
        ratio = 1 + weight * (self.det_slope - weight * self.det_curvature)
        gain = weight * (self.gain_slope + weight * self.gain_curvature)
        if self.divides_by_ratio:
            gain = gain / ratio
        return jnp.where((ratio > _MIN_DETERMINANT_RATIO) & ~jnp.isnan(gain), gain, -jnp.inf)

    def best_weight(self) -> Array:
        """Return the weight a at which the gain's derivative is zero. It may be negative, infinite or NaN."""
        if not self.divides_by_ratio:
            return self.det_slope / (2 * self.det_curvature)
        # The derivative's numerator is gain_slope + 2a·gain_curvature + a²·quadratic_term.
        quadratic_term = self.gain_slope * self.det_curvature + self.gain_curvature * self.det_slope
        discriminant = jnp.square(self.gain_curvature) - self.gain_slope * quadratic_term
        return self.gain_slope / jnp.maximum(jnp.sqrt(jnp.maximum(discriminant, 0)) - self.gain_curvature, 0)


def _determinant_change(added: BilinearForms, removed: BilinearForms, cross: BilinearForms) -> tuple[Array, Array]:
    """Return an exchange's `det_slope` and `det_curvature`, by the matrix determinant lemma."""
    slope = added.leverage - removed.leverage
    curvature = jnp.maximum(added.leverage * removed.leverage - jnp.square(cross.leverage), 0)
    return slope, curvature


@pytree
class Determinant:
    """D-optimality, which maximises det H. `Trace` has the same methods.

    Attributes:
        n_terms: the number of the model's features. The extra features for the shifts between blocks do not count.
    """

    n_terms: int = static()

    def loss(self, information: Array) -> Array:
        """Return −log of the design's efficiency, up to a constant."""
        return -log_det(cholesky(information)) / self.n_terms

    def value(self, loss: Array, whitening: Array, n_runs: int) -> Array:
        """Convert a loss to the reported D-, A- or I-criterion, which is per run and for the unwhitened features.

        `whitening` is the transform W itself, which is the inverse of a Cholesky factor. It is triangular, so `log_det`
        gives log det WᵀW, which undoes its effect on det H. `Trace` ignores it, since its B already allows for W.
        """
        return jnp.exp(-loss - log_det(whitening) / self.n_terms) / n_runs

    def sensitivity_matrix(self, covariance: Array) -> Array:
        """Return G."""
        return covariance

    def total_sensitivity(self, covariance: Array) -> Array | int:
        """Return trace(GH), which is trace(GF) plus the sum of the new runs' sensitivities zᵀGz."""
        return len(covariance)

    def self_forms(self, rows: Array, covariance: Array) -> BilinearForms:
        """Return zᵀSz and zᵀGz for each row z."""
        leverage = (dot(rows, covariance) * rows).sum(-1)
        return BilinearForms(leverage, leverage)

    def cross_vectors(self, row: Array, covariance: Array) -> tuple[Array, Array]:
        """Return Sw and Gw for one row w. Their products with other rows are the cross forms."""
        covariance_row = dot(covariance, row)
        return covariance_row, covariance_row

    def forms_after(
        self, forms: BilinearForms, added: BilinearForms, cross: BilinearForms, coefficients: Array
    ) -> BilinearForms:
        """Update rows' self `forms` after a·wwᵀ is added to H, by the Sherman–Morrison formula.

        `added` has the self forms of w, and `cross` has the rows' cross forms with w. The coefficient of a row z is
        a·zᵀSw / (1 + a·wᵀSw).
        """
        leverage = forms.leverage - coefficients * cross.leverage
        return BilinearForms(leverage, leverage)

    def exchange(
        self, added: BilinearForms, removed: BilinearForms, cross: BilinearForms, covariance: Array
    ) -> Exchange:
        """Return the effect of exchanging rows, given the self forms of each and their cross forms. These broadcast."""
        slope, curvature = _determinant_change(added, removed, cross)
        return Exchange(slope, curvature, gain_slope=slope, gain_curvature=-curvature, divides_by_ratio=False)

    def with_nuisance_columns(self, count: int) -> "Determinant":
        """Return the objective for rows that end in `count` more features, for block shifts that are of no interest."""
        return self


@pytree
class Trace:
    """A- or I-optimality, which minimises trace(BS).

    Attributes:
        weighting: the matrix B, for whitened features.
    """

    weighting: Array

    def loss(self, information: Array) -> Array:
        """Return log trace(BS)."""
        root = invert_factor(cholesky(information))
        return jnp.log((dot(self.weighting, root) * root).sum())

    def value(self, loss: Array, whitening: Array, n_runs: int) -> Array:
        """Convert a loss to the reported A- or I-criterion, which is trace(BS) times the number of runs."""
        return n_runs * jnp.exp(loss)

    def sensitivity_matrix(self, covariance: Array) -> Array:
        """Return G = SBS."""
        return dot(covariance, dot(self.weighting, covariance))

    def total_sensitivity(self, covariance: Array) -> Array:
        """Return trace(GH), which equals trace(BS)."""
        return (self.weighting * covariance).sum()

    def self_forms(self, rows: Array, covariance: Array) -> BilinearForms:
        """Return zᵀSz and zᵀSBSz for each row z."""
        covariance_rows = dot(rows, covariance)
        leverage = (covariance_rows * rows).sum(-1)
        sensitivity = (dot(covariance_rows, self.weighting) * covariance_rows).sum(-1)
        return BilinearForms(leverage, sensitivity)

    def cross_vectors(self, row: Array, covariance: Array) -> tuple[Array, Array]:
        """Return Sw and SBSw for one row w."""
        covariance_row = dot(covariance, row)
        return covariance_row, dot(covariance, dot(self.weighting, covariance_row))

    def forms_after(
        self, forms: BilinearForms, added: BilinearForms, cross: BilinearForms, coefficients: Array
    ) -> BilinearForms:
        """Update rows' self `forms` after a·wwᵀ is added to H. The arguments are as for `Determinant`."""
        leverage = forms.leverage - coefficients * cross.leverage
        sensitivity = forms.sensitivity + coefficients * (coefficients * added.sensitivity - 2 * cross.sensitivity)
        return BilinearForms(leverage, sensitivity)

    def exchange(
        self, added: BilinearForms, removed: BilinearForms, cross: BilinearForms, covariance: Array
    ) -> Exchange:
        """Return the effect of exchanging rows, whose gain is the relative fall in trace(BS)."""
        curvature = (
            2 * cross.leverage * cross.sensitivity
            - removed.leverage * added.sensitivity
            - added.leverage * removed.sensitivity
        )
        trace = self.total_sensitivity(covariance)
        det_slope, det_curvature = _determinant_change(added, removed, cross)
        slope = added.sensitivity - removed.sensitivity
        return Exchange(det_slope, det_curvature, slope / trace, curvature / trace, divides_by_ratio=True)

    def with_nuisance_columns(self, count: int) -> "Trace":
        """Return the objective with B padded by zeros, so that `count` block shifts add nothing to the trace."""
        return replace(self, weighting=jnp.pad(self.weighting, (0, count)))


Objective = Determinant | Trace
