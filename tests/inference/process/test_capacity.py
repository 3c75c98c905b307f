"""A Process with a capacity, which keeps its shape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jaxlinreg as jlr
from jaxlinreg.criteria import UpperBound
from jaxlinreg.kernels import Matern


def reference(x, y):
    return GaussianProcessRegressor(kernels.Matern(0.4, nu=2.5), alpha=0.01, optimizer=None).fit(x, y)


def add_rows(belief, x, y):
    return jax.lax.scan(lambda belief, row: (jlr.condition(belief, *row), None), belief, (x, y))[0]


@pytest.mark.parametrize("n_first", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_a_scan_of_labels_equals_scikit_learns_process(dtype, rng, n_first):
    x, at = rng.random((12, 2)).astype(dtype), rng.random((5, 2)).astype(dtype)
    y = np.sin(4 * x).sum(1)
    first = jlr.condition(jlr.Model(Matern(0.4), beta=100.0), x[:n_first], y[:n_first], capacity=12)
    belief = add_rows(first, x[n_first:], y[n_first:])
    assert belief.ok and jax.tree.structure(belief) == jax.tree.structure(first)
    prediction = jlr.predict(belief, at)
    expected = reference(x.astype(float), y).predict(at, return_std=True)
    actual = prediction.mean, np.sqrt(prediction.latent_variance)
    np.testing.assert_allclose(actual, expected, atol=1e-4 if dtype == np.float32 else 1e-7)


@pytest.mark.slow
def test_past_the_capacity_ok_is_false_or_it_raises_and_no_label_is_overwritten(rng):
    x, y = rng.random((7, 2)), rng.normal(size=7)
    model = jlr.Model(Matern(0.4), beta=100.0)
    full = jlr.condition(model, x[:5], y[:5], capacity=5)
    assert not add_rows(full, x[5:], y[5:]).ok
    for call in (
        lambda: jlr.condition(full, x[5], y[5]),
        lambda: jlr.condition(full, x[5:], y[5:]),
        lambda: jlr.condition(model, x, y, capacity=5),
        lambda: jlr.condition(full, x[:0], y[:0], capacity=4),
    ):
        with pytest.raises(ValueError, match="more rows than its capacity of [45]"):
            call()
    unchanged = jlr.condition(full, x[5], y[5], sample_weight=0)
    np.testing.assert_allclose(jlr.predict_mean(unchanged, x), reference(x[:5], y[:5]).predict(x), atol=1e-4)
    larger = jlr.condition(full, x[5:], y[5:], capacity=9)
    np.testing.assert_allclose(jlr.predict_mean(larger, x), reference(x, y).predict(x), atol=1e-4)
    left_out = jlr.leave_one_out(full, x[5:], y[5:]).mean
    np.testing.assert_allclose(left_out[1], reference(x[:6], y[:6]).predict(x[6:]), atol=1e-4)


def test_a_growing_process_under_scan_is_told_of_capacity():
    belief = jlr.condition(jlr.Model(Matern(0.4)), [[0.0]], [1.0])
    with pytest.raises(TypeError, match="capacity="):
        add_rows(belief, np.ones((2, 1)), np.ones(2))


@pytest.mark.slow
def test_whole_searches_under_vmap_make_the_picks_of_a_loop_over_scikit_learn(x64, rng):
    pool = rng.random((200, 2))
    labels = np.sin(rng.uniform(2, 6, (3, 2)) @ pool.T)

    def search(y):
        def step(state, _):
            belief, free = state
            (row,) = jlr.select(belief, pool, 1, criterion=UpperBound(2.0), mask=free).indices
            return (jlr.condition(belief, jnp.asarray(pool)[row], y[row]), free.at[row].set(False)), row

        belief = jlr.condition(jlr.Model(Matern(0.4), beta=100.0), pool[:3], y[:3], capacity=13)
        return jax.lax.scan(step, (belief, jnp.arange(200) >= 3), length=10)[1]

    for y, picks in zip(labels, jax.jit(jax.vmap(search))(labels), strict=True):
        rows = [0, 1, 2]
        for _ in range(10):
            mean, deviation = reference(pool[rows], y[rows]).predict(pool, return_std=True)
            rows.append(np.where(np.isin(np.arange(200), rows), -np.inf, mean + 2 * deviation).argmax())
        assert picks.tolist() == rows[3:]


@pytest.mark.slow
def test_a_scan_has_the_gradient_of_one_batch(x64, rng):
    x, y = rng.random((6, 2)), rng.normal(size=6)

    def prediction(width, is_scanned):
        model = jlr.Model(Matern(width), beta=100.0)
        if is_scanned:
            return jlr.predict_mean(add_rows(jlr.condition(model, x[:1], y[:1], capacity=8), x[1:], y[1:]), x + 0.1)[0]
        return jlr.predict_mean(jlr.condition(model, x, y), x + 0.1)[0]

    assert jax.grad(prediction)(0.4, True) == pytest.approx(jax.grad(prediction)(0.4, False))


@pytest.mark.slow
def test_the_capacity_is_saved_and_a_basis_needs_none(rng, tmp_path):
    x, y = rng.random((6, 2)), rng.normal(size=6)
    jlr.save(tmp_path / "belief", jlr.condition(jlr.Model(Matern(0.4), beta=100.0), x[:3], y[:3], capacity=6))
    belief = add_rows(jlr.load(tmp_path / "belief"), x[3:], y[3:])
    np.testing.assert_allclose(jlr.predict_mean(belief, x), reference(x, y).predict(x), atol=1e-4)
    posterior = jlr.condition(jlr.Model(jlr.basis.Identity()), x, y, capacity=2)
    np.testing.assert_allclose(posterior.mean, np.linalg.solve(x.T @ x + np.eye(2), x.T @ y), atol=1e-5)
