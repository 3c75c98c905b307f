"""The objective that the default model is tuned by."""

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist

from jaxlinreg._fit.constants import WARP_DEVIATION, Hyperprior
from jaxlinreg._fit.default_kernel import DefaultKernelFamily
from jaxlinreg._fit.map_estimate import TuningSample, _NegativeLogPosterior
from jaxlinreg._preprocessing.inputs import fit_preprocessing
from jaxlinreg.tables import Schema


@pytest.mark.parametrize("strength", [-1.5, 0.0, 2.0])
def test_it_is_the_density_of_the_warped_labels_and_has_the_gradient_that_it_says(rng, x64, strength):
    x, shares, known_noise = rng.random((20, 2)), rng.random(20), rng.uniform(0, 0.05, 20)
    inputs = fit_preprocessing(x, None, Schema.of(x), False, 0)
    family, z = DefaultKernelFamily.of(inputs, Hyperprior(), (), 0.0, 0), inputs.standardised(x)
    posterior = _NegativeLogPosterior(family, TuningSample(z, shares[:, None], known_noise, 32), (-3.0, 3.0))
    point = np.append(0.5 * rng.normal(size=len(family.coordinates())), strength / WARP_DEVIATION)
    iterate = posterior.evaluate(point)[0]

    rise = np.expm1(strength or 1e-9)
    warped, slopes = np.log1p(rise * shares) / (strength or 1e-9), rise / (1 + rise * shares) / (strength or 1e-9)
    values = family.hyperparameters(point[:-1])
    scaled = z / values.width
    r = 5**0.5 * cdist(scaled, scaled)
    covariance = 1 + values.linear * scaled @ scaled.T + values.signal * (1 + r + r * r / 3) * np.exp(-r)
    covariance = warped.var() * (covariance + values.noise * np.eye(20)) + np.diag(np.square(known_noise * slopes))
    log_density = stats.multivariate_normal.logpdf(warped - warped.mean(), cov=covariance) + np.log(slopes).sum()
    assert values.input_warp is None
    np.testing.assert_allclose(iterate.value, point @ point / 2 - log_density - 10 * np.log(2 * np.pi), rtol=1e-7)
    numerical = approx_fprime(point, lambda moved: posterior.evaluate(moved)[0].value, 1e-6)
    np.testing.assert_allclose(iterate.gradient, numerical, rtol=1e-3, atol=1e-3)
