"""The smooth model's hyperparameters, as those of an exact Gaussian process (Rasmussen and Williams, 2006, ch. 5).

For labels of unit spread, the covariance is 1 + linear · Linear·Linearᵀ + signal · Matern.kernel + noise, with the same
widths in both bases. The most probable values under log-normal priors are found by L-BFGS on the host, from a compiled
value and gradient.
"""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import dot
from .._runtime.devices import MODERATE_WORK, Axes, run
from .._runtime.progress import tick
from .._runtime.pytree import pytree, replace, static
from ..basis import Linear
from ..basis._matern import squared_distances
from ..basis._nystrom import matern
from ..gaussian import log_density
from .bends import Bends
from .options import SIGNAL, Prior
from .precise import in_float64, padded_rows


class Geometry(Protocol):
    def at(self, width: Array) -> tuple[Array, Array]:
        """The rows' squared distances, and the inner products of their linear features."""


@pytree
class OwnWidths:
    """A width for each column."""

    z: Array
    bent: Array
    line: Linear
    categorical: tuple[int, ...] = static()

    def at(self, width: Array) -> tuple[Array, Array]:
        phi = replace(self.line, width=width).features(self.z)
        return squared_distances(self.bent, self.bent, width, self.categorical), dot(phi, phi.T)


@pytree
class OneWidth:
    """One width for all the columns, so the distances are computed once. There is no line beside the kernel."""

    squares: Array

    def at(self, width: Array) -> tuple[Array, Array]:
        return self.squares / width[0] ** 2, jnp.zeros_like(self.squares)


def _at_unit_width(geometry: OwnWidths, *, axes: Axes) -> OneWidth:
    return OneWidth(geometry.at(jnp.ones((), geometry.z.dtype))[0])


def _minus_log_evidence(
    logs: Array, geometry: Geometry, y: Array, is_real: Array, floor: Array, least_width: Array
) -> tuple[Array, Array]:
    """Also returns the noise's variance, which stays above `floor` times the labels' prior variance."""
    signal, linear, noise = jnp.exp(logs[-3:])
    squares, products = geometry.at(least_width + jnp.exp(logs[:-3]))
    noise += floor * (1 + signal + linear * jnp.diagonal(products).mean(where=is_real))
    covariance = jnp.where(is_real & is_real[:, None], 1 + linear * products + signal * matern(squares, 2.5), 0)
    # Padding is independent of the rest, and its variance gives it a density of one.
    covariance += jnp.diag(jnp.where(is_real, noise, 1 / (2 * np.pi)))
    return -log_density(covariance, jnp.where(is_real, y, 0)), noise


def _value_and_gradient(*arguments: object, axes: Axes) -> tuple[tuple[Array, Array], Array]:
    return jax.value_and_grad(_minus_log_evidence, has_aux=True)(*arguments)


@dataclasses.dataclass(frozen=True)
class Process:
    """The most probable hyperparameters. `merit` is their log evidence plus log prior, up to the prior's constant.

    `point` is where the search ended, for another to start from.
    """

    bends: Bends
    width: np.ndarray
    signal: float
    linear: float
    noise: float
    merit: float
    point: np.ndarray


@dataclasses.dataclass(frozen=True)
class Tuner:
    """For standardised inputs whose root-mean-square length is `radius`. Only the line sees an additive column."""

    line: Linear
    categorical: tuple[int, ...]
    is_additive: np.ndarray
    shares_width: bool
    radius: float
    floor: float
    prior: Prior

    def _prior(self, n_widths: int, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the logarithms, and a root of their covariance."""
        widths = [(np.log(self.radius) + self.prior.width[0], self.prior.own_spread)] * n_widths
        means, deviations = np.transpose([*widths, SIGNAL, self.prior.linear, self.prior.noise])
        # Where a few labels hold most of the variance, their rows alone would say which categories matter.
        kurtosis = np.mean(y**4) / np.mean(y**2) ** 2 if y.any() else 0
        if not self.shares_width:
            deviations[list(self.categorical)] *= 3 / max(kurtosis, 3)
        covariance = np.diag(np.square(deviations))
        covariance[:n_widths, :n_widths] += self.prior.width[1] ** 2
        return means, np.linalg.cholesky(covariance)

    def most_probable(
        self, z: np.ndarray, y: np.ndarray, bends: Bends, steps: int, start: np.ndarray | None = None
    ) -> Process:
        from scipy.optimize import minimize  # slow to import

        means, root = self._prior(1 if self.shares_width else z.shape[1], y)
        least_width = np.float64(self.prior.least_width * self.radius)
        rows = padded_rows(z)
        is_real = np.arange(len(rows)) < len(z)
        with in_float64():
            bent = np.where(self.is_additive, 0, bends(rows))
            geometry: Geometry = OwnWidths(jax.device_put(rows), jax.device_put(bent), self.line, self.categorical)
            if self.shares_width:
                geometry = run(_at_unit_width, (geometry,), (), work=MODERATE_WORK)
            fixed = geometry, *jax.device_put((padded_rows(y), is_real, np.float64(self.floor), least_width))

            def evaluate(point: np.ndarray) -> tuple[float, np.ndarray, float]:
                """In these coordinates the prior is a standard normal, so the search is well scaled."""
                tick()
                found = run(_value_and_gradient, (means + root @ point, *fixed), (), work=MODERATE_WORK)
                (value, noise), gradient = jax.tree.map(np.asarray, found)
                if not np.isfinite(value):
                    return 1e30, point, float(noise)
                return float(value) + point @ point / 2, root.T @ gradient + point, float(noise)

            point = np.zeros(len(means)) if start is None else start
            if steps:
                options = {"maxiter": steps, "ftol": 1e-5}
                bounds = [(-8, 8)] * len(point)
                point = minimize(lambda point: evaluate(point)[:2], point, jac=True, bounds=bounds, options=options).x
            loss, _, noise = evaluate(point)
        *excess, signal, linear, _ = np.exp(means + root @ point)
        width = least_width + np.array(excess)
        return Process(bends, np.array(width[0] if self.shares_width else width), signal, linear, noise, -loss, point)
