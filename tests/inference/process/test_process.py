"""A Process against dense formulas, scikit-learn's process, and the same model over weights."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as peer

import jaxlinreg as jlr
from jaxlinreg import criteria
from jaxlinreg.basis import RBF, Concat, Legendre, Polynomial
from jaxlinreg.kernels import Features, Kernel, Matern, Periodic

from ...reference import assert_greedy_by_covariance, close, finite_differences, process

pytestmark = pytest.mark.numerical

KERNEL = peer.ConstantKernel(0.75) * peer.Matern([0.8, 1.6], nu=2.5)
NOISE = 0.04


def make_model(width=(0.8, 1.6), beta=1 / NOISE):
    return jlr.Model(1.5 * Matern(jnp.asarray(width)), alpha=2.0, beta=beta)


def labelled(rng, n=25, dtype=float):
    x = rng.uniform(-2, 2, (n, 2))
    return x.astype(dtype), (np.sin(2 * x[:, 0]) + x[:, 1] + 0.2 * rng.normal(size=n)).astype(dtype)


def test_predictions_and_the_evidence_are_scikit_learns(rng, dtype):
    (x, y), (asked, _) = labelled(rng, dtype=dtype), labelled(rng, 9, dtype)
    theirs = GaussianProcessRegressor(KERNEL, alpha=NOISE, optimizer=None).fit(x.astype(float), y.astype(float))
    mean, covariance = theirs.predict(asked.astype(float), return_cov=True)
    belief = jlr.condition(make_model(), x, y)
    found = jlr.predict(belief, asked)
    assert isinstance(belief, jlr.Process) and belief.ok and found.mean.dtype == dtype
    close(found.mean, mean)
    close(jlr.predict_mean(belief, asked), mean)
    close(found.latent_variance, covariance.diagonal())
    close(found.variance, covariance.diagonal() + NOISE)
    close(jlr.predict_joint(belief, asked).covariance, covariance)
    close(jlr.log_evidence(make_model(), x, y), theirs.log_marginal_likelihood_value_)


def test_tune_reaches_scikit_learns_optimum(rng, x64):
    x, y = labelled(rng, 60)
    theirs = GaussianProcessRegressor(1.0 * peer.Matern([1.0, 1.0], nu=2.5) + peer.WhiteKernel(0.1), alpha=0).fit(x, y)
    ours = jlr.tune(jlr.Model(Matern([1.0, 1.0])), x, y)
    np.testing.assert_allclose(ours.log_evidence, theirs.log_marginal_likelihood_value_, atol=1e-4)
    np.testing.assert_allclose(ours.model.kernel.width, theirs.kernel_.k1.k2.length_scale, rtol=0.01)


def test_a_season_is_tuned_and_forecast(rng):
    t = np.arange(96) / 12
    y = 0.5 * t + np.sin(2 * np.pi * t) + 0.1 * rng.normal(size=96)
    kernel = Features(Polynomial(1)) + 4.0 * Matern(30.0) * Periodic(period=1.0, width=1.0)
    with jax.enable_x64(True):
        model = jlr.tune(jlr.Model(kernel, beta=25.0), t[:72], y[:72]).model
        errors = jlr.predict_mean(jlr.condition(model, t[:72], y[:72]), t[72:]) - y[72:]
    assert np.sqrt(np.mean(np.square(np.asarray(errors)))) < 0.15


def test_updates_weights_and_noise_scales_follow_the_dense_formula(rng, dtype):
    (x, y), (asked, _) = labelled(rng, dtype=dtype), labelled(rng, 9, dtype)
    y = np.column_stack([y, -2 * y + 1])
    weight, scale = rng.integers(3, size=25).astype(dtype), rng.uniform(0.5, 2, 25).astype(dtype)
    weight[-1] = scale[-1] = 1
    used = weight > 0
    mean, covariance = process(KERNEL, x[used], y[used], NOISE * scale[used] / weight[used], asked)
    belief = make_model()
    for rows in (slice(10), slice(10, 10), slice(10, 24)):
        belief = jlr.condition(belief, x[rows], y[rows], sample_weight=weight[rows], noise_scale=scale[rows])
    found = jlr.predict(jlr.condition(belief, x[24:], y[24:]), asked)
    close(found.mean, mean)
    close(found.latent_variance[:, 1], covariance.diagonal())


def test_the_evidence_of_new_rows_and_leave_one_out_are_brute_forces(rng, dtype):
    x, y = labelled(rng, dtype=dtype)
    old = jlr.condition(make_model(), x[:10], y[:10])
    mean, covariance = process(KERNEL, x[:10], y[:10], NOISE, x[10:])
    close(
        jlr.log_evidence(old, x[10:], y[10:]),
        stats.multivariate_normal.logpdf(y[10:], mean, covariance + NOISE * np.eye(15)),
    )
    left_out = jlr.leave_one_out(old, x[10:], y[10:])
    each = [process(KERNEL, np.delete(x, row, 0), np.delete(y, row), NOISE, x[row, None]) for row in range(10, 25)]
    close(left_out.mean, [own[0][0] for own in each])
    close(left_out.variance, [own[1][0, 0] + NOISE for own in each])


@pytest.mark.slow
def test_verbs_work_under_jit_vmap_and_grad(rng, x64):
    (x, y), (asked, _) = labelled(rng, 12), labelled(rng, 6)

    def loss(width, y):
        model = make_model(width)
        belief = jlr.condition(model, x, y)
        found = jlr.predict(belief, asked)
        scores = jlr.score(belief, asked, criterion=criteria.ExpectedImprovement(0.5), pending=asked[:2] + 0.1)
        parts = found.mean, found.variance, scores, jlr.leave_one_out(model, x, y).mean, jlr.log_evidence(model, x, y)
        return sum(part.sum() for part in parts)

    width = np.array([0.8, 1.6])
    compiled = jax.jit(loss)
    close(compiled(width, y), loss(width, y))
    close(jax.jit(jax.grad(loss))(width, y), finite_differences(lambda own: compiled(own, y), width), 1e5)
    close(jax.jit(jax.vmap(loss, (None, 0)))(width, np.stack([y, -y])), [compiled(width, y), compiled(width, -y)])

    def picks(y):
        belief = jlr.condition(jlr.tune(make_model(), x, y).model, x, y)
        return jlr.select(belief, asked, 3, criterion=criteria.UpperBound()).indices

    np.testing.assert_array_equal(jax.jit(jax.vmap(picks))(np.stack([y, -y])), [picks(y), picks(-y)])


def test_the_evidence_has_a_hessian(rng, x64):
    x, y = labelled(rng, 12)
    slope = jax.jit(jax.grad(lambda width: jlr.log_evidence(make_model(width), x, y)))
    close(jax.jit(jax.jacfwd(slope))(np.array([0.8, 1.6])), finite_differences(slope, [0.8, 1.6]), 1e5)


def test_the_means_second_derivative_is_right_at_a_labelled_row(x64):
    x = np.linspace(0, 3, 40)
    belief = jlr.fit(x, np.sin(2 * x))
    curvature = jax.jit(jax.grad(jax.grad(lambda at: jlr.predict(belief, at[None]).mean[0])))
    at, beside = (float(curvature(jnp.asarray(x[10] + step))) for step in (0, 1e-4))
    np.testing.assert_allclose([at, beside], -4 * np.sin(2 * x[10]), rtol=0.01)


SCORERS = {
    "variance": (criteria.Variance(), lambda mean, covariance, noise: covariance.diagonal()),
    "bound": (criteria.UpperBound(2.0), lambda mean, covariance, noise: mean + 2 * np.sqrt(covariance.diagonal())),
    "targets": (
        criteria.IOptimal(),
        lambda mean, covariance, noise: np.square(covariance).mean(1) / (covariance.diagonal() + noise),
    ),
}


@pytest.mark.parametrize(("name", "n"), [*((name, 90) for name in SCORERS), ("variance", 4200), ("bound", 4200)])
@pytest.mark.slow
def test_picks_are_greedy_by_a_dense_replay(name, n, rng, dtype):
    """The larger pool is not its own shortlist, and has more labels than the first bounds rest on."""
    (x, y), (pool, _) = labelled(rng, 25 if n < 100 else 300, dtype), labelled(rng, n + 3, dtype)
    criterion, scorer = SCORERS[name]
    mask = rng.random(n) < 0.8
    found = jlr.select(
        jlr.condition(make_model(), x, y), pool[:n], 70, criterion=criterion, pending=pool[n:], mask=mask
    )
    mean = process(KERNEL, x, y, NOISE, pool[:n])[0]
    covariance = process(KERNEL, np.concatenate([x, pool[n:]]), np.zeros(len(x) + 3), NOISE, pool[:n])[1]
    assert_greedy_by_covariance(found, mean, covariance, NOISE, scorer, mask)


def verbs(model, x, y, pool):
    belief = jlr.condition(jlr.condition(model, x[:8], y[:8]), x[8:], y[8:])
    best = float(y.max())
    limit = criteria.Requirement(belief, above=0.0)
    by = [
        criteria.Variance(),
        criteria.DOptimal(),
        criteria.AOptimal(),
        criteria.IOptimal(pool[:9]),
        criteria.UpperBound(1.5),
        criteria.ExpectedImprovement(best, requiring=[limit]),
        criteria.Thompson(jax.random.key(0)),
        criteria.Coverage(x),
        lambda own, rows: jlr.predict(own, rows).variance * rows[:, 0],
    ]
    tuned = jlr.tune(model, x, y, trainable=["alpha", "beta"])
    return {
        "predict": jlr.predict(belief, pool),
        "joint": jlr.predict_joint(belief, pool[:5]),
        "evidence": jlr.log_evidence(model, x, y),
        "left out": jlr.leave_one_out(model, x, y),
        "tune": (tuned.log_evidence, tuned.model.alpha, tuned.model.beta),
        "weights": (belief.to_weights().mean, belief.to_weights().covariance),
        "score": [jlr.score(belief, pool, criterion=each, pending=pool[:2]) for each in by[:6]],
        "select": [jlr.select(belief, pool, 4, criterion=each) for each in by],
        "propose": jlr.propose(belief, ([-1, -1], [1, 1]), 2, criterion=by[4]).points,
    }


@pytest.mark.parametrize(
    "family", [pytest.param("polynomial", marks=pytest.mark.slow), pytest.param("radial", marks=pytest.mark.long)]
)
def test_a_kernel_of_features_agrees_with_their_weights_in_every_verb(family, x64):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        basis = Legendre(3) if family == "polynomial" else Concat(Polynomial(1), RBF(rng.normal(size=(6, 2)), 0.9))
        x, pool = rng.uniform(-1, 1, (20, 2)), rng.uniform(-1, 1, (40, 2))
        y = np.sin(3 * x[:, 0]) + x[:, 1] + 0.2 * rng.normal(size=20)
        settings = {"alpha": rng.uniform(0.3, 3), "beta": rng.uniform(3, 30)}
        ours, theirs = (verbs(jlr.Model(each, **settings), x, y, pool) for each in (Features(basis), basis))
        for name in ours:
            tolerance = 1e-3 if name in ("tune", "propose") else 1e-7
            for found, expected in zip(jax.tree.leaves(ours[name]), jax.tree.leaves(theirs[name]), strict=True):
                np.testing.assert_allclose(found, expected, tolerance, tolerance / 100, err_msg=name)


def test_weights_keep_the_mean_and_the_variance_and_serve_a_scan(rng, x64):
    (x, y), (asked, _) = labelled(rng), labelled(rng, 9)
    belief = jlr.condition(make_model(), x, y)
    weights = belief.to_weights()
    assert weights.to_weights() is weights
    for found, expected in zip(*(jax.tree.leaves(jlr.predict(each, asked)) for each in (weights, belief)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)

    def scanned(start):
        return jax.lax.scan(lambda old, row: (jlr.condition(old, *row), None), start, (x[:3], y[:3]))[0]

    close(scanned(weights).mean, jlr.condition(weights, x[:3], y[:3]).mean, 1e4)
    asking = [lambda: belief.mean, lambda: belief.covariance, lambda: belief.model.basis]
    for ask in [*asking, lambda: jlr.sample(jax.random.key(0), belief, 1)]:
        with pytest.raises((AttributeError, TypeError), match=r"to_weights\(\)"):
            ask()


class Indefinite(Kernel):
    def covariance(self, a, b):
        return 1 - jnp.square(a - b.T)


class Lopsided(Kernel):
    def covariance(self, a, b):
        return jnp.exp(-jnp.square(a - b.T)) * (1 + 0.1 * (a - b.T))


def test_a_kernel_that_is_no_covariance_and_too_many_rows_are_errors():
    x = np.linspace(0, 3, 8)
    for verb in (jlr.condition, jlr.log_evidence, jlr.leave_one_out):
        with pytest.raises(jlr.NumericalError, match="not positive definite"):
            verb(jlr.Model(Indefinite()), x, x)
    with pytest.raises(jlr.NumericalError, match="not positive definite"):
        jlr.select(jlr.Model(Indefinite()), x, 3)
    with pytest.raises((ValueError, jlr.NumericalError), match="symmetric"):
        jlr.condition(jlr.Model(Lopsided()), x, x)
    assert not jax.jit(jlr.condition)(jlr.Model(Indefinite()), x, x).ok
    with pytest.raises(ValueError, match="20,000 rows; the limit is 16,384"):
        jlr.condition(jlr.Model(Matern(1.0)), np.zeros(20_000), np.zeros(20_000))
    with pytest.raises(ValueError, match="Row 2"):
        jlr.condition(jlr.Model(Matern(1.0)), [0, 1, np.nan], [0.0, 1, 2])


@pytest.mark.slow
def test_a_process_is_pickled_and_prints_its_size(rng):
    x, y = labelled(rng, dtype=np.float32)
    belief = jlr.condition(make_model(), x, y)
    np.testing.assert_array_equal(jlr.predict_mean(pickle.loads(pickle.dumps(belief)), x), jlr.predict_mean(belief, x))
    assert "rows=25" in repr(belief)


@pytest.mark.slow
def test_the_gradient_of_many_rows_evidence_is_scikit_learns(rng, x64):
    x, y = labelled(rng, 601)
    theirs = GaussianProcessRegressor(KERNEL, alpha=NOISE, optimizer=None).fit(x, y)
    _, expected = theirs.log_marginal_likelihood(KERNEL.theta, eval_gradient=True)
    found = jax.grad(lambda logs: jlr.log_evidence(make_model(jnp.exp(logs)), x, y))(KERNEL.theta[1:])
    close(found, expected[1:])
