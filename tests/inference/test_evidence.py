import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

import jaxlinreg as jlr
from jaxlinreg.basis import RBF, Concat, Function, Identity, Polynomial

from ..reference import close, finite_differences


def dense_evidence(phi, y, alpha, beta):
    covariance = (phi / alpha) @ phi.T + jnp.eye(len(y)) / beta
    return jax.scipy.stats.multivariate_normal.logpdf(y, jnp.zeros(len(y)), covariance)


@pytest.mark.slow
def test_value_gradient_and_hessian_match_the_dense_gaussian(dtype, rng):
    x, y = rng.normal(size=(12, 2)).astype(dtype), rng.normal(size=12).astype(dtype)
    start = {"alpha": 1 + rng.random(4), "beta": 3.0, "width": np.array([0.8, 1.3]), "centers": x[:3], "layer": x[5]}
    point, unravel = ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), start))

    def ours(point):
        p = unravel(point)
        layer = Function(lambda weights, rows: jnp.tanh(rows @ weights)[:, None], p["layer"])
        model = jlr.Model(Concat(RBF(p["centers"], p["width"]), layer), alpha=p["alpha"], beta=p["beta"])
        return jlr.log_evidence(model, x, y)

    def dense(point):
        p = unravel(point)
        bumps = jnp.exp(-jnp.square((x[:, None] - p["centers"]) / p["width"]).sum(2) / 2)
        return dense_evidence(jnp.column_stack([bumps, jnp.tanh(x @ p["layer"])]), y, p["alpha"], p["beta"])

    def orders(fn):
        return jax.jit(lambda point: (*jax.value_and_grad(fn)(point), jax.hessian(fn)(point)))(point)

    for actual, expected in zip(orders(ours), orders(dense), strict=True):
        close(actual, expected, slack=10)


def test_gradient_over_several_chunks_of_poorly_conditioned_rows(x64, rng):
    x = rng.random(9001)
    y = np.sin(6 * x) + 0.1 * rng.normal(size=9001)

    @jax.jit
    def evidence(logs):
        basis = RBF(np.linspace(0, 1, 12), jnp.exp(logs[0]))
        return jlr.log_evidence(jlr.Model(basis, alpha=jnp.exp(logs[1]), beta=jnp.exp(logs[2])), x, y)

    logs = np.log([0.3, 1e-6, 80.0])
    np.testing.assert_allclose(jax.grad(evidence)(logs), finite_differences(evidence, logs, 1e-4), rtol=1e-4)


def test_evidence_of_new_data_given_old_for_two_outputs(dtype, rng):
    x, y = rng.normal(size=(2, 9, 2)).astype(dtype)
    model = jlr.Model(Identity(), alpha=2.0, beta=3.0)

    def dense(n):
        return stats.multivariate_normal(cov=x[:n].astype(float) @ x[:n].T / 2 + np.eye(n) / 3).logpdf(y[:n].T).sum()

    close(jlr.log_evidence(jlr.condition(model, x[:4], y[:4]), x[4:], y[4:]), dense(9) - dense(4))


def test_weights_count_repeats(x64, rng):
    x, y = rng.normal(size=(2, 4))
    counts = np.array([3, 0, 1, 2])
    expected = dense_evidence(np.repeat(x, counts)[:, None], np.repeat(y, counts), 1.0, 4.0)
    close(jlr.log_evidence(jlr.Model(Identity(), beta=4.0), x, y, sample_weight=counts), expected)


def test_gradient_at_zero_residual(x64):
    x = np.array([0.5, 1.0, 2.0])
    ours = jax.grad(lambda x: jlr.log_evidence(jlr.Model(Identity()), x, np.zeros(3)))(x)
    close(ours, jax.grad(lambda x: dense_evidence(x[:, None], np.zeros(3), 1.0, 1.0))(x))


def test_gradient_through_a_function_that_closes_over_its_parameter(x64, rng):
    x, y = rng.normal(size=(2, 5))
    ours = jax.grad(lambda gain: jlr.log_evidence(jlr.Model(lambda rows: jnp.sin(gain * rows)), x, y))(0.7)
    close(ours, jax.grad(lambda gain: dense_evidence(jnp.sin(gain * x[:, None]), y, 1.0, 1.0))(0.7))


def test_a_flat_prior_has_no_evidence():
    with pytest.raises(ValueError, match="flat"):
        jlr.log_evidence(jlr.Model(Polynomial(1), alpha=0), [1, 2, 3], [1, 2, 4])


def runs_and_replicates(rng):
    x = rng.random((40, 2))
    return x, *(np.sin(4 * x[:, 0]) + x[:, 1] + 0.05 * rng.normal(size=(2, 40)))


CHECKS = [jlr.leave_one_out, jlr.log_evidence]
KERNEL_MODEL = jlr.Model(jlr.kernels.Matern(0.5), beta=400.0, prior_mean=0.3)
BELIEFS = {
    "process": lambda x, y: jlr.condition(KERNEL_MODEL, x, y),
    "posterior": lambda x, y: jlr.condition(jlr.Model(Polynomial(2), beta=400.0), x, y),
    "fit": jlr.fit,
    "polynomial fit": lambda x, y: jlr.fit(x, y, model="quadratic"),
    "fit of more rows than it keeps": lambda x, y: jlr.fit(x, y, n_centers=16),
}


@pytest.mark.long
@pytest.mark.parametrize("make", BELIEFS.values(), ids=BELIEFS)
def test_rows_that_a_belief_has_seen_are_refused_and_replicates_are_not(rng, make):
    x, y, replicates = runs_and_replicates(rng)
    belief, shuffled = make(x, y), rng.permutation(40)
    for check in CHECKS:
        with pytest.raises(ValueError, match=r"conditioned on these rows already.*\.model"):
            check(belief, x[shuffled], y[shuffled])
        assert all(np.isfinite(part).all() for part in jax.tree.leaves(check(belief.model, x, y)))
    without_first = jlr.condition(belief, x[1:], replicates[1:])
    expected = jlr.predict(without_first, x[:1]).mean[0]
    assert jlr.leave_one_out(belief, x, replicates).mean[0] == pytest.approx(float(expected), abs=2e-3)
    assert np.isfinite(jlr.log_evidence(belief, x, replicates))


@pytest.mark.slow
def test_a_process_knows_some_of_its_rows_and_its_rows_among_others(rng):
    x, y, _ = runs_and_replicates(rng)
    belief = jlr.condition(KERNEL_MODEL, x[:30], y[:30])
    for rows in (slice(10), slice(40), slice(10, 40)):
        with pytest.raises(ValueError, match=r"\.model"):
            jlr.log_evidence(belief, x[rows], y[rows])
    with pytest.raises(ValueError, match=r"\.model"):
        jlr.leave_one_out(jlr.Separate((belief, belief), (), 0), x, np.column_stack([y, y]))


@pytest.mark.slow
def test_new_rows_that_happen_to_equal_old_ones_are_new(rng):
    x, y, replicates = runs_and_replicates(rng)
    settings = rng.integers(3, size=(80, 2)).astype(float)
    exact = settings.sum(1)
    cases = {
        "few distinct rows": (settings[:40], exact[:40], settings[40:], exact[40:]),
        "rounded replicates": (x, y.round(), x, replicates.round()),
        "a few copies": (x[:22], y[:22], x[18:], y[18:]),
        "one copy": (x, y, x[:1], y[:1]),
    }
    for old_x, old_y, new_x, new_y in cases.values():
        both = jlr.log_evidence(KERNEL_MODEL, np.concatenate([old_x, new_x]), np.concatenate([old_y, new_y]))
        expected = both - jlr.log_evidence(KERNEL_MODEL, old_x, old_y)
        belief = jlr.condition(KERNEL_MODEL, old_x, old_y)
        assert jlr.log_evidence(belief, new_x, new_y) == pytest.approx(float(expected), rel=0.01, abs=0.1)


def test_a_process_knows_its_rows_in_another_precision(x64, rng):
    x, y, replicates = runs_and_replicates(rng)
    model = jlr.Model(jlr.kernels.Matern(0.5), beta=400.0, prior_mean=0.3)
    belief = jlr.condition(model, x, y)
    with pytest.raises(ValueError, match="conditioned on these rows already"):
        jlr.log_evidence(belief, x, y.astype(np.float32))
    assert np.isfinite(jlr.log_evidence(belief, x, replicates.astype(np.float32)))


@pytest.mark.slow
def test_a_large_fit_knows_its_rows_after_replicates_have_raised_its_noise(rng, monkeypatch):
    monkeypatch.setattr("jaxlinreg._fit.fitted_output.least_noise_factor", lambda tuned: 100.0)
    x, y, replicates = runs_and_replicates(rng)
    belief = jlr.fit(x, y, n_centers=16)
    with pytest.raises(ValueError, match="conditioned on these rows already"):
        jlr.log_evidence(belief, x, y)
    assert np.isfinite(jlr.log_evidence(belief, x, replicates))
