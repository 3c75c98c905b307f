import json

import jax
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import Identity, Polynomial

from ...reference import LINE_X, LINE_Y, close, finite_differences, shared

# One digit behind SciPy's QR, counting at most 12, and the stated floors for Filip and Wampler5.
NIST_DIGITS = {
    "Norris": 11, "Pontius": 11, "NoInt1": 11, "Filip": 7, "Longley": 9.9,
    "Wampler1": 8.3, "Wampler3": 8.5, "Wampler4": 6.8, "Wampler5": 5.5,
}  # fmt: skip


@pytest.mark.numerical
@pytest.mark.parametrize("name", NIST_DIGITS)
@pytest.mark.slow
def test_nist_certified_values(x64, name):
    case = json.loads(shared(f"reference/nist/{name}.json").read_text())
    basis = Polynomial(case["model"]["degree"]) if case["model"]["intercept"] else Identity()
    fit = jlr.least_squares(basis, case["x"], case["y"])
    np.testing.assert_allclose(fit.weights, case["coefficients"], rtol=10 ** -NIST_DIGITS[name])
    exact = 1e-8 if case["residual_sd"] == 0 else 0
    np.testing.assert_allclose(fit.standard_errors, case["standard_errors"], rtol=1e-6, atol=exact)
    np.testing.assert_allclose(fit.noise_variance**0.5, case["residual_sd"], rtol=1e-7, atol=exact)
    np.testing.assert_allclose(fit.r_squared, case["r_squared"], rtol=1e-8)


def test_bishops_coefficient_tables(x64):
    x, t = np.loadtxt(shared("reference/bishop_curvefitting.csv"), delimiter=",", skiprows=1).T
    for printed in ([0.19], [0.82, -1.27], [0.31, 7.99, -25.43, 17.37]):
        np.testing.assert_allclose(jlr.least_squares(Polynomial(len(printed) - 1), x, t).weights, printed, atol=0.005)
    free = [0.35, 232.37, -5321.83, 48568.31, -231639.30, 640042.26, -1061800.52, 1042400.18, -557682.99, 125201.43]
    light = [0.35, 4.74, -0.77, -31.97, -3.89, 55.28, 41.32, -45.95, -91.53, 72.68]
    heavy = [0.13, -0.05, -0.06, -0.05, -0.03, -0.02, -0.01, -0.00, 0.00, 0.01]
    np.testing.assert_allclose(jlr.least_squares(Polynomial(9), x, t).weights, free, atol=0.13)
    path = jlr.ridge_path(Polynomial(9), x, t, [np.exp(-16.0813), 10])
    np.testing.assert_allclose(path.weights, [light, heavy], atol=0.006)


@pytest.mark.parametrize("ridge", [0.0, 3.0])
@pytest.mark.slow
def test_weighted_fit_of_two_outputs_matches_repeated_rows(dtype, rng, ridge):
    x, y = rng.normal(size=(2, 15, 2)).astype(dtype)
    counts = rng.integers(0, 4, 15)
    fit = jlr.least_squares(Polynomial(1), x, y, ridge=ridge, sample_weight=counts)
    phi, y = np.repeat(np.column_stack([np.ones(15), x]), counts, 0), np.repeat(y.astype(float), counts, 0)
    solver = np.linalg.solve(phi.T @ phi + ridge * np.eye(3), phi.T)
    leftover = np.eye(len(y)) - phi @ solver
    squares = np.square(leftover @ y).sum(0)
    noise = squares / np.square(leftover).sum()
    close(fit.weights, solver @ y)
    close(fit.noise_variance, noise)
    close(fit.covariance, noise[:, None, None] * (solver @ solver.T))
    close(fit.standard_errors, np.sqrt(np.square(solver).sum(1)[:, None] * noise))
    close(fit.rms_error, np.sqrt(squares / len(y)))
    close(fit.r_squared, 1 - squares / (len(y) * y.var(0)), slack=10)
    close(jlr.predict(fit, [[0.0, 0.0]]).variance[0], noise * (1 + solver[0] @ solver[0]))


def test_the_intercepts_uncertainty_counts(dtype):
    fit = jlr.least_squares(Polynomial(1), LINE_X, LINE_Y)
    close(jlr.predict(fit, [104.5]).latent_variance[0], fit.noise_variance / 10, slack=10)


@pytest.mark.numerical
def test_column_units_do_not_matter(rng):
    x = (rng.normal(size=(200_000, 2)) * [1, 0.01]).astype(np.float32)
    np.testing.assert_allclose(jlr.least_squares(Identity(), x, x @ np.float32([1, 100])).weights, [1, 100], rtol=1e-5)
    x = np.array([[1e4, 0], [-1e4, 0], [0, 1e-4], [0, -1e-4]])
    np.testing.assert_allclose(jlr.least_squares(Identity(), x, x @ [1e-4, 1e4]).weights, [1e-4, 1e4], rtol=1e-6)


@pytest.mark.numerical
@pytest.mark.slow
def test_twenty_million_rows_in_float32():
    ones = np.ones(20_000_000, np.float32)
    assert jlr.least_squares(Identity(), ones, ones).weights[0] == pytest.approx(1, abs=1e-5)


def test_a_dependent_column_is_named(dtype):
    g = np.array([1, 1, 1, 0, 0, 0], dtype)
    with pytest.raises(jlr.NumericalError, match=r"column 2 .*ridge="):
        jlr.least_squares(Identity(), np.column_stack([g * 0 + 1, g, 1 - g]), np.arange(6, dtype=dtype))


def test_timestamps_need_float64():
    x, y = 1.7e9 + np.arange(10), np.arange(10.0)
    with jax.enable_x64(True):
        assert jlr.least_squares(Polynomial(1), x, y).weights[1] == pytest.approx(1, rel=1e-7)
    with pytest.warns(jlr.PrecisionWarning, match="float32.*jax_enable_x64"), pytest.raises(jlr.NumericalError):
        jlr.least_squares(Polynomial(1), x, y)


@pytest.mark.numerical
def test_float32_solves_what_one_cholesky_cannot():
    x = np.float32([[1, 1], [1e-4, 0], [0, 1e-4]])
    assert np.isnan(jax.numpy.linalg.cholesky(x.T @ x)).any()
    np.testing.assert_allclose(jlr.least_squares(Identity(), x, x @ np.float32([1, 2])).weights, [1, 2], rtol=1e-3)


def test_few_digits_bring_a_warning():
    x = np.linspace(0, 1, 50, dtype=np.float32)
    with pytest.warns(jlr.PrecisionWarning, match="condition number.*jax_enable_x64"):
        jlr.least_squares(Polynomial(8), x, np.sin(6 * x))


def test_gradient_of_the_weights_at_the_identity(x64):
    weights = jax.jit(lambda x: jlr.least_squares(Identity(), x, np.array([1.0, 2.0, 3.0])).weights)
    close(jax.jacrev(weights)(np.eye(3)).transpose(1, 2, 0), finite_differences(weights, np.eye(3)), slack=1e3)


def test_simulation_agrees_with_estimator_distribution(dtype, rng):
    x, truth = np.linspace(-1, 1, 12, dtype=dtype), np.array([1.0, -2.0, 3.0])
    labels = (np.vander(x, 3, increasing=True) @ truth + 0.5 * rng.normal(size=(20_000, 12))).astype(dtype)
    fits = jax.jit(jax.vmap(lambda y: jlr.least_squares(Polynomial(2), x, y, ridge=1.0)))(labels)
    theory = jlr.estimator_distribution(Polynomial(2), x, truth, 0.25, ridge=1.0)
    assert np.abs(theory.mean - truth).max() > 0.5
    np.testing.assert_allclose(fits.weights.mean(0), theory.mean, atol=6e-3)
    np.testing.assert_allclose(np.cov(fits.weights.T), theory.covariance, atol=2e-3)


@pytest.mark.parametrize("n", [4, 12])
def test_ridge_path_matches_refitting_without_each_row(dtype, rng, n):
    x, y, ridges = rng.normal(size=(n, 5)).astype(dtype), rng.normal(size=n).astype(dtype), [0.1, 1.0, 30.0]

    def refit(rows, ridge):
        phi = x[rows].astype(float)
        return np.linalg.solve(phi.T @ phi + ridge * np.eye(5), phi.T @ y[rows])

    path, everything = jlr.ridge_path(Identity(), x, y, ridges), np.arange(n)
    held_out = [[y[i] - x[i] @ refit(everything != i, ridge) for i in range(n)] for ridge in ridges]
    weights = np.array([refit(everything, ridge) for ridge in ridges])
    close(path.weights, weights)
    close(path.rms_error, np.sqrt(np.square(weights @ x.T - y).mean(1)))
    close(path.loo_error, np.sqrt(np.square(held_out).mean(1)), slack=10)


def test_ridge_path_has_a_gradient_where_singular_values_repeat(x64):
    x, y = np.tile(np.eye(2), (2, 1)), np.array([1.0, 2.0, 1.5, 3.0])
    error = jax.jit(lambda x: jlr.ridge_path(Identity(), x, y, [0.5, 2.0]).loo_error.sum())
    close(jax.grad(error)(x), finite_differences(error, x), slack=1e4)
