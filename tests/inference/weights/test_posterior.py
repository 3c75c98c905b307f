"""More features than labels: the same answers as the dense formulas, with no m × m matrix."""

import functools
import pickle

import jax
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import Identity
from jaxlinreg.criteria import AOptimal, IOptimal

from ... import reference
from ...reference import assert_greedy, close

M = 520
ALPHA = np.linspace(0.5, 2, M)
MODEL = jlr.Model(Identity(), alpha=ALPHA, beta=25.0)


@pytest.fixture
def data(dtype, rng):
    return (rng.normal(size=(100, M)) / M**0.5).astype(dtype), rng.normal(size=(100, 2)).astype(dtype)


def model_for(x):
    return jlr.Model(Identity(), alpha=ALPHA.astype(x.dtype), beta=25.0)


def test_conditioning_in_pieces_matches_the_dense_formula(data, rng):
    (x, y), counts = data, rng.integers(0, 3, 100)
    posterior = jlr.condition(model_for(x), x[:30], y[:30], sample_weight=counts[:30])
    posterior = jlr.condition(posterior, x[30:80], y[30:80], sample_weight=counts[30:80])
    rows = np.repeat(np.arange(80), counts[:80])
    mean, covariance = reference.posterior(x[rows], y[rows], np.diag(ALPHA), 25)
    prediction = jlr.predict(posterior, x)
    close(prediction.mean, x @ mean)
    close(prediction.latent_variance[:, 0], np.diag(x @ covariance @ x.T))
    assert "factor" not in vars(posterior) and f"factor=f{8 * x.itemsize}[520,520]" in repr(posterior)
    close(posterior.factor, np.linalg.cholesky(np.linalg.inv(covariance)).T)
    assert "factor" not in vars(posterior)  # reading it changed nothing
    close(pickle.loads(pickle.dumps(posterior)).mean, mean)


def test_it_becomes_dense_with_more_rows_and_can_be_carried_through_scan(rng):
    x, y = rng.normal(size=(400, M)).astype(np.float32) / M**0.5, rng.normal(size=400).astype(np.float32)
    first = jlr.condition(MODEL, x[:20], y[:20])
    close(jlr.condition(first, x[20:], y[20:]).mean, reference.posterior(x, y, np.diag(ALPHA), 25)[0])
    last, _ = jax.lax.scan(lambda belief, row: (jlr.condition(belief, *row), None), first, (x[20:24], y[20:24]))
    close(last.mean, reference.posterior(x[:24], y[:24], np.diag(ALPHA), 25)[0])


def test_picks_with_pending_rows_are_greedy(data):
    x, y = data
    precision = np.diag(ALPHA) + 25 * x[:30].astype(float).T @ x[:30]
    selection = jlr.select(jlr.condition(model_for(x), x[:20], y[:20]), x, 40, pending=x[20:30])
    assert_greedy(selection, x, precision, 25)


@pytest.mark.parametrize("name", ["A", "targets"])
def test_trace_criteria_are_greedy(rng, name):
    x = rng.normal(size=(30, M)).astype(np.float32) / M**0.5
    weighting = np.eye(M) if name == "A" else x[:7].astype(float).T @ x[:7] / 7

    def drops(phi, precision):
        pulled = np.linalg.solve(precision, phi.T)
        return (pulled * (weighting @ pulled)).sum(0) / (1 / 25 + (pulled * phi.T).sum(0))

    selection = jlr.select(MODEL, x, 6, criterion=AOptimal() if name == "A" else IOptimal(x[:7]))
    assert_greedy(selection, x, np.diag(ALPHA), 25, scorer=drops)


def test_the_gradient_of_a_prediction(x64, rng):
    x, y = rng.normal(size=(6, M)), rng.normal(size=5)

    def band(beta):
        prediction = jlr.predict(jlr.condition(jlr.Model(Identity(), beta=beta), x[:5], y), x[5:] + x[:1])
        return (prediction.mean + prediction.latent_variance)[0]

    close(jax.grad(band)(0.01), reference.finite_differences(band, 0.01), slack=1e5)


def test_nothing_holds_a_square_matrix_or_widens_a_pool_of_bits():
    m, model = 8192, jlr.Model(Identity())

    def job(x, y, pool):
        return jlr.select(jlr.condition(model, x, y), pool, 100).indices

    shape = functools.partial(jax.ShapeDtypeStruct, dtype=np.uint8)
    program = jax.jit(job).lower(shape((50, m)), shape((50,)), shape((100_000, m))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.7 * m * m * 4


def test_repeated_rows_with_little_noise_keep_their_digits_in_float32(rng):
    x = np.tile(rng.random((20, M)) < 0.1, (3, 1)).astype(np.float32)
    posterior = jlr.condition(jlr.Model(Identity(), beta=1e5), x, np.ones(60, np.float32))
    expected = reference.variances(x, np.eye(M) + 1e5 * x.astype(float).T @ x)
    np.testing.assert_allclose(jlr.predict(posterior, x).latent_variance, expected, rtol=1e-2)
    left_out = jlr.leave_one_out(posterior.model, x, np.ones(60, np.float32))
    np.testing.assert_allclose(left_out.latent_variance, 1.5 * expected, rtol=2e-2)
