"""The process that the recipes factor on the host, beside dense formulas."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxlinreg as jlr
from jaxlinreg._inference.process import on_host as direct

ALPHA, BETA, LEVEL = 0.5, 20.0, 3.0


def kernel(a, b):
    r = 5**0.5 * cdist(a, b) / 0.4
    return (1 + r + r * r / 3) * np.exp(-r) / ALPHA


def posterior(x, y, noise_scale, asked):
    gains = np.linalg.solve(kernel(x, x) + np.diag(noise_scale / BETA), kernel(x, asked)).T
    return LEVEL + gains @ (y - LEVEL), kernel(asked, asked) - gains @ kernel(x, asked)


def problem(rng, n, dtype):
    x, asked = rng.random((n, 3)), rng.random((40, 3))
    y = LEVEL + np.sin(5 * x).sum(1) + 0.2 * rng.normal(size=n)
    model = jlr.Model(jlr.kernels.Matern(0.4), alpha=ALPHA, beta=BETA, prior_mean=LEVEL)
    model = jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf, dtype)), model)
    return model, (x, y, rng.uniform(0.5, 2, n)), asked.astype(dtype)


def close(actual, expected, dtype):
    np.testing.assert_allclose(actual, expected, atol=2e-3 if dtype == np.float32 else 1e-8)


@pytest.mark.parametrize(("n", "room"), [(30, 0), pytest.param(700, 1536, marks=pytest.mark.slow)])
def test_its_moments_and_left_out_errors_are_the_dense_ones(rng, dtype, n, room):
    model, (x, y, noise_scale), asked = problem(rng, n, dtype)
    factored = direct.HostFactor.of(model, x, y, noise_scale, room)
    process = factored.process(room)
    mean, covariance = posterior(x, y, noise_scale, asked)
    joint = jlr.predict_joint(process, asked)
    close([joint.mean, direct.means_on_host(process, asked)], [mean, mean], dtype)
    close(joint.covariance, covariance, dtype)
    close(direct.variances_on_host(process, asked), covariance.diagonal(), dtype)
    last_mean, last_variance = posterior(x[:-1], y[:-1], noise_scale[:-1], x[-1:])
    errors, variances = factored.left_out_errors(10)
    close([errors[-1], variances[-1]], [y[-1] - last_mean[0], last_variance[0, 0] + noise_scale[-1] / BETA], dtype)


@pytest.mark.slow
def test_the_mean_rests_on_every_label_where_the_covariance_rests_on_some_and_on_pending_rows(rng, dtype):
    model, (x, y, noise_scale), asked = problem(rng, 700, dtype)
    process = direct.HostFactor.of(model, x, y, noise_scale, 1536).process(1536, n_covariance=512)
    for belief, pending in ((process, asked[:0]), (direct.with_pending_rows(process, asked[:5]), asked[:5])):
        rows, scales = np.vstack([x[:512], pending]), np.append(noise_scale[:512], np.ones(len(pending)))
        joint = jlr.predict_joint(belief, asked)
        close(joint.mean, posterior(x, y, noise_scale, asked)[0], dtype)
        close(joint.covariance, posterior(rows, np.zeros(len(rows)), scales, asked)[1], dtype)


@pytest.mark.slow
@pytest.mark.parametrize("k", [8, 24])
def test_picks_with_room_and_pending_rows_are_the_greedy_ones(rng, x64, k):
    model, (x, y, noise_scale), asked = problem(rng, 600, np.dtype(float))
    process = direct.HostFactor.of(model, x, y, noise_scale, 1536).process(1536)
    covariance = posterior(x, y, noise_scale, asked)[1]
    picks = jlr.select(process, asked[3:], k, pending=asked[:3]).indices.tolist()
    order = [0, 1, 2, *(3 + row for row in picks)]
    for step, row in enumerate(order):
        variances = np.where(np.isin(np.arange(40), order[:step]), 0, covariance.diagonal())
        assert step < 3 or row == variances.argmax()
        covariance = covariance - np.outer(covariance[row], covariance[row]) / (covariance[row, row] + 1 / BETA)


def test_a_kernel_that_is_not_positive_definite_is_refused(rng):
    class Wrong(jlr.kernels.Kernel):
        def covariance(self, a, b):
            return 1 + abs(a - b.T)

    with pytest.raises(jlr.NumericalError, match="not positive definite"):
        direct.HostFactor.of(jlr.Model(Wrong(), beta=100.0), rng.random((20, 1)), np.zeros(20), np.ones(20))
