import jax
import numpy as np
import pytest
from scipy import stats

import jaxlinreg as jlr
from jaxlinreg import gaussian

from .reference import close

MEAN, COVARIANCE = np.array([1.0, -2.0, 0.5]), np.array([[2.0, 0.6, 0.2], [0.6, 1.0, -0.3], [0.2, -0.3, 1.5]])


@pytest.mark.slow
def test_density_and_its_gradient(dtype, rng):
    g, x = gaussian.Gaussian(MEAN, COVARIANCE), rng.normal(size=(4, 3)).astype(dtype)
    close(gaussian.log_pdf(g, x), stats.multivariate_normal(MEAN, COVARIANCE).logpdf(x))
    slopes = jax.jit(jax.vmap(jax.grad(gaussian.log_pdf, 1), (None, 0)))(g, x)
    close(slopes, (MEAN - x) @ np.linalg.inv(COVARIANCE))
    close(gaussian.log_pdf(gaussian.Gaussian(1.0, 4.0), x[0]), stats.norm(1, 2).logpdf(x[0]))


def test_fit_is_the_sample_mean_and_covariance(dtype, rng):
    samples = (1000 + rng.multivariate_normal(MEAN, COVARIANCE, 5001)).astype(dtype)
    g = jax.jit(gaussian.fit)(samples)
    close(g.mean, samples.mean(0, dtype=float))
    close(g.covariance, np.cov(samples.astype(float).T, bias=True))


def test_marginal_and_conditional_against_the_precision_form(dtype):
    g, precision = gaussian.Gaussian(MEAN, COVARIANCE), np.linalg.inv(COVARIANCE)
    close(gaussian.marginal(g, [2, 0]).covariance, [[1.5, 0.2], [0.2, 2.0]])
    given = jax.jit(lambda g: gaussian.conditional(g, [2], [3.0]))(g)
    close(given.covariance, np.linalg.inv(precision[:2, :2]))
    close(given.mean, MEAN[:2] - np.linalg.solve(precision[:2, :2], precision[:2, 2] * 2.5))


def test_linear_system_against_the_kalman_form(dtype, rng):
    a, b, y, noise = rng.normal(size=(2, 3)), np.array([0.1, 0.2]), np.array([1.0, 2.0]), np.array([[1, 0.2], [0.2, 2]])
    prior, spread = gaussian.Gaussian(MEAN, COVARIANCE), noise + a @ COVARIANCE @ a.T
    seen = gaussian.linear_marginal(prior, a, b, noise)
    close(seen.mean, a @ MEAN + b)
    close(seen.covariance, spread)
    gain, after = COVARIANCE @ a.T @ np.linalg.inv(spread), jax.jit(gaussian.linear_posterior)(prior, a, b, noise, y)
    close(after.mean, MEAN + gain @ (y - a @ MEAN - b))
    close(after.covariance, COVARIANCE - gain @ a @ COVARIANCE)


def test_bad_gaussians_are_refused():
    with pytest.raises(ValueError, match="symmetric"):
        gaussian.Gaussian([0, 0], [[1, 0.5], [0, 1]])
    with pytest.raises(jlr.NumericalError, match="positive definite"):
        gaussian.log_pdf(gaussian.Gaussian([0, 0], [[1, 1], [1, 1]]), [0, 0])
    with pytest.raises(ValueError, match="distinct indices below 3"):
        gaussian.marginal(gaussian.Gaussian(MEAN, COVARIANCE), [3])
    with pytest.raises(ValueError, match="Row 1 of samples"):
        gaussian.fit([1.0, np.nan])
