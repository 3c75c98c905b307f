import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxlinreg as jlr
from jaxlinreg.basis import Identity, Polynomial

from .. import reference
from ..reference import LINE_X, LINE_Y, close, finite_differences

MODEL = jlr.Model(Identity(), alpha=2.0, beta=5.0)


@pytest.mark.slow
def test_noise_scales_joint_and_left_out_predictions(noisy_data):
    x, y, scale = (part.astype(float) for part in noisy_data)
    mean, covariance = reference.posterior(x / scale[:, None] ** 0.5, y / scale**0.5, 2 * np.eye(3), 5)
    joint = jlr.predict_joint(jlr.condition(MODEL, *noisy_data[:2], noise_scale=noisy_data[2]), noisy_data[0])
    close(joint.mean, x @ mean)
    close(joint.covariance, x @ covariance @ x.T)
    labels = x @ x.T / 2 + np.diag(scale) / 5
    close(
        jlr.log_evidence(MODEL, *noisy_data[:2], noise_scale=noisy_data[2]),
        stats.multivariate_normal(cov=labels).logpdf(y),
    )
    left_out, inverse = (
        jax.jit(jlr.leave_one_out)(MODEL, *noisy_data[:2], noise_scale=noisy_data[2]),
        np.linalg.inv(labels),
    )
    close(left_out.mean, y - inverse @ y / inverse.diagonal())
    close(left_out.variance, 1 / inverse.diagonal())
    close(left_out.latent_variance, 1 / inverse.diagonal() - scale / 5)
    with pytest.raises(ValueError, match="Row 1 .* noise_scale"):
        jlr.condition(MODEL, [1.0, 2.0], [1.0, 2.0], noise_scale=[1, 0])
    with pytest.raises(jlr.NumericalError, match="Without row 2"):
        jlr.leave_one_out(jlr.Model(Polynomial(1), alpha=0), [0.0, 0.0, 1.0], [1.0, 2.0, 3.0])


@pytest.mark.numerical
def test_a_long_run_of_one_row_updates_in_float32(rng):
    y = (1000 + 0.1 * rng.normal(size=100_000) + (np.arange(100_000) >= 50_000)).astype(np.float32)
    first = jlr.condition(jlr.Model(Identity(), alpha=1e-6, beta=100.0), [1.0], y[:1])
    last, _ = jax.lax.scan(lambda belief, label: (jlr.condition(belief, [1.0], label), None), first, y[1:])
    assert last.mean[0] == pytest.approx(y.mean(dtype=float), abs=1e-3)


@pytest.fixture
def data(dtype, rng):
    return rng.normal(size=(20, 3)).astype(dtype), rng.normal(size=20).astype(dtype)


@pytest.mark.parametrize("alpha", [2.0, 0.0, [1.0, 0.0, 30.0]])
def test_posterior_matches_the_dense_formula(data, alpha):
    x, y = data
    posterior = jlr.condition(jlr.Model(Identity(), alpha=alpha, beta=5.0), x, y)
    mean, covariance = reference.posterior(x, y, np.eye(3) * alpha, 5.0)
    close(posterior.mean, mean)
    close(posterior.covariance, covariance)
    close(posterior.precision, np.linalg.inv(covariance))
    assert posterior.mean.dtype == x.dtype


def test_full_gaussian_prior_is_scaled_by_alpha(data):
    x, y = data
    mean, covariance = np.array([1.0, -1.0, 2.0]), np.array([[2.0, 0.6, 0.2], [0.6, 1.0, -0.3], [0.2, -0.3, 1.5]])
    model = jlr.Model(Identity(), alpha=2.0, beta=5.0, prior=jlr.gaussian.Gaussian(mean, covariance))
    posterior, expected = jlr.condition(model, x, y), reference.posterior(x, y, 2 * np.linalg.inv(covariance), 5, mean)
    close(posterior.mean, expected[0])
    close(posterior.covariance, expected[1])


def test_prediction_with_several_outputs(data):
    x, y = data[0], np.column_stack([data[1], 1 - 3 * data[1]])
    mean, covariance = reference.posterior(x, y, 2 * np.eye(3), 5.0)
    prediction = jlr.predict(jlr.condition(MODEL, x, y), x)
    latent = np.repeat(np.diag(x @ covariance @ x.T)[:, None], 2, axis=1)
    close(prediction.mean, x @ mean)
    close(prediction.latent_variance, latent)
    close(prediction.variance, latent + 0.2)


def test_pieces_and_single_rows_in_scan_equal_conditioning_at_once(data):
    x, y = data
    first = jlr.condition(jlr.condition(MODEL, x[:2], y[:2]), x[2:9], y[2:9])
    last, _ = jax.lax.scan(lambda belief, row: (jlr.condition(belief, *row), None), first, (x[9:], y[9:]))
    mean, covariance = reference.posterior(x, y, 2 * np.eye(3), 5.0)
    close(last.mean, mean)
    close(last.covariance, covariance)


def test_one_new_row_needs_no_factorisation(data):
    x, y = data
    posterior = jlr.condition(MODEL, x, y)
    assert "cholesky" in str(jax.make_jaxpr(jlr.condition)(posterior, x[:2], y[:2]))
    assert "cholesky" not in str(jax.make_jaxpr(jlr.condition)(posterior, x[:1], y[:1]))


def test_weights_count_repeats_and_zero_removes_a_row(x64):
    model, counts = jlr.Model(Polynomial(1)), np.array([20] * 9 + [0])
    weighted = jlr.condition(model, LINE_X, np.append(LINE_Y[:9], np.nan), sample_weight=counts)
    phi = np.vander(np.repeat(LINE_X, counts), 2, increasing=True)
    mean, covariance = reference.posterior(phi, np.repeat(LINE_Y, counts), np.eye(2), 1.0)
    close(weighted.mean, mean, slack=100)
    close(weighted.covariance, covariance, slack=100)


@pytest.mark.numerical
def test_many_rows_that_no_chunk_divides(dtype, rng):
    x, y = rng.normal(size=(10_007, 130)).astype(dtype), rng.normal(size=10_007).astype(dtype)
    close(jlr.condition(MODEL, x, y).mean, reference.posterior(x, y, 2 * np.eye(130), 5.0)[0])


def test_unseen_directions_keep_their_prior():
    posterior = jlr.condition(jlr.Model(Identity(), alpha=4), [[1, 0, 0], [0, 1, 0]], [1, 2])
    close(posterior.covariance[2, 2], 0.25)


def test_no_rows_leave_the_prior():
    close(jlr.condition(MODEL, np.zeros((0, 3)), np.zeros(0)).covariance, np.eye(3) / 2)


def test_lecture_variance_of_a_quadratic(dtype):
    posterior, x = jlr.condition(jlr.Model(Polynomial(2), alpha=0), [-1, 0, 1], [0, 0, 0]), np.linspace(-1, 1, 9)
    close(jlr.predict(posterior, x).latent_variance, 1 - 1.5 * x**2 + 1.5 * x**4)


def test_no_added_point_raises_the_variance_anywhere(data, rng):
    x, y = data
    posterior = jlr.condition(MODEL, x, y)
    for _ in range(30):
        before = jlr.predict(posterior, x).latent_variance
        posterior = jlr.condition(posterior, rng.normal(size=(1, 3)) * 10 ** rng.uniform(-2, 1), [0.0])
        assert (jlr.predict(posterior, x).latent_variance <= before * (1 + 50 * np.finfo(x.dtype).eps)).all()


def test_samples_have_the_posterior_moments(data):
    posterior = jlr.condition(MODEL, *data)
    draws = np.asarray(jlr.sample(jax.random.key(0), posterior, 40_000))
    np.testing.assert_allclose(draws.mean(0), posterior.mean, atol=3e-3)
    np.testing.assert_allclose(np.cov(draws.T), posterior.covariance, atol=5e-4)
    assert np.var(jlr.sample(jax.random.key(0), MODEL, 9000, n_inputs=3)) == pytest.approx(0.5, rel=0.05)


def test_vmap_keeps_a_failure_to_its_own_data_set(data):
    x, y = data
    broken = y.copy()
    broken[3] = np.nan
    batch = jax.jit(jax.vmap(lambda labels: jlr.condition(MODEL, x, labels)))(np.stack([y, broken]))
    assert batch.ok.tolist() == [True, False]
    assert np.isnan(batch.mean[1]).all()
    close(batch.covariance[0], reference.posterior(x, y, 2 * np.eye(3), 5.0)[1])


def test_gradient_of_a_prediction_in_the_inputs(x64, rng):
    x, y = rng.normal(size=(2, 6))

    @jax.jit
    def upper_band(x):
        posterior = jlr.condition(jlr.condition(jlr.Model(Polynomial(2)), x[:5], y[:5]), x[5:], y[5:])
        prediction = jlr.predict(posterior, [0.3])
        return (prediction.mean + jnp.sqrt(prediction.variance))[0]

    close(jax.grad(upper_band)(x), finite_differences(upper_band, x), slack=1e4)


def test_float32_stays_float32_under_x64_and_strict_promotion(x64, rng):
    x, y = rng.normal(size=(20, 3)).astype(np.float32), rng.normal(size=20).astype(np.float32)
    with jax.numpy_dtype_promotion("strict"):
        posterior = jlr.condition(MODEL, x, y)
        results = jlr.predict(posterior, x).variance, jlr.select(posterior, x, 2).scores, jlr.log_evidence(MODEL, x, y)
    assert {result.dtype for result in results} == {np.dtype("float32")}


def test_data_frames_are_accepted(data):
    x, y = data
    close(jlr.condition(MODEL, pd.DataFrame(x), pd.Series(y)).mean, reference.posterior(x, y, 2 * np.eye(3), 5.0)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jlr.Model(Identity(), alpha=-1), ValueError, "alpha to be finite and zero or positive; got -1"),
        (lambda: jlr.Model(Identity(), beta=0), ValueError, "beta to be finite and positive"),
        (lambda: jlr.condition(MODEL, [1, 2], [1]), ValueError, r"y of shape \(2,\)"),
        (lambda: jlr.condition(MODEL, np.ones((2, 2, 2)), [1, 2]), ValueError, r"x of shape \(n, d\)"),
        (lambda: jlr.condition(MODEL, [1, 2], None), TypeError, "got None"),
        (lambda: jlr.condition(MODEL, ["a", "b"], [1, 2]), TypeError, "real numbers for x"),
        (lambda: jlr.condition(MODEL, [1.0, np.inf], [1.0, 2.0]), ValueError, "Row 1 of x"),
        (lambda: jlr.condition(MODEL, [1.0, 2.0], [1.0, 2.0], sample_weight=[-1, 1]), ValueError, "Row 0.*negative"),
        (lambda: jlr.condition(MODEL, [1e30, 2.0], [1.0, 2.0]), jlr.NumericalError, "overflow float32"),
        (lambda: jlr.condition(jlr.Model(Identity(), alpha=[1, 2]), [1], [1]), ValueError, "one value per feature"),
        (lambda: jlr.condition(jlr.Model(Polynomial(2), alpha=0), [0, 1], [1, 2]), jlr.NumericalError, "determine"),
        (lambda: jlr.predict(jlr.condition(MODEL, [1.0, 2.0], [1.0, 2.0]), [[1, 2]]), ValueError, "same columns"),
        (lambda: jlr.predict(MODEL, [1.0, np.nan]), ValueError, "Row 1 of x"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_negative_alpha_under_jit_is_not_ok_and_cannot_be_used():
    posterior = jax.jit(lambda alpha: jlr.condition(jlr.Model(Identity(), alpha=alpha), [5.0, 2.0], [1.0, 2.0]))(-1.0)
    assert not posterior.ok
    with pytest.raises(ValueError, match="Expected alpha"):
        jlr.predict(posterior, [1.0, 2.0])
    with pytest.raises(ValueError, match="ok=False"):
        jlr.predict(jax.jit(jlr.condition)(MODEL, np.array([np.nan, 1]), np.ones(2)), [1.0, 2.0])
