"""Known noise, joint and left-out predictions, priors, and the kernels' and networks' bases."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from sklearn.gaussian_process.kernels import Matern

import jaxlinreg as jlr
from jaxlinreg.basis import RBF, Concat, Constant, Function, Gradient, Identity, Nystrom, Polynomial

from . import reference
from .reference import close

MODEL = jlr.Model(Identity(), alpha=2.0, beta=5.0)


@pytest.fixture
def data(dtype, rng):
    return tuple(
        part.astype(dtype) for part in (rng.normal(size=(20, 3)), rng.normal(size=20), rng.uniform(0.2, 5, 20))
    )


def test_noise_scales_joint_and_left_out_predictions(data):
    x, y, scale = (part.astype(float) for part in data)
    mean, covariance = reference.posterior(x / scale[:, None] ** 0.5, y / scale**0.5, 2 * np.eye(3), 5)
    joint = jlr.predict_joint(jlr.condition(MODEL, *data[:2], noise_scale=data[2]), data[0])
    close(joint.mean, x @ mean)
    close(joint.covariance, x @ covariance @ x.T)
    labels = x @ x.T / 2 + np.diag(scale) / 5
    close(jlr.log_evidence(MODEL, *data[:2], noise_scale=data[2]), stats.multivariate_normal(cov=labels).logpdf(y))
    left_out, inverse = jax.jit(jlr.leave_one_out)(MODEL, *data[:2], noise_scale=data[2]), np.linalg.inv(labels)
    close(left_out.mean, y - inverse @ y / inverse.diagonal())
    close(left_out.variance, 1 / inverse.diagonal())
    close(left_out.latent_variance, 1 / inverse.diagonal() - scale / 5)
    with pytest.raises(ValueError, match="Row 1 .* noise_scale"):
        jlr.condition(MODEL, [1.0, 2.0], [1.0, 2.0], noise_scale=[1, 0])
    with pytest.raises(jlr.NumericalError, match="Without row 2"):
        jlr.leave_one_out(jlr.Model(Polynomial(1), alpha=0), [0.0, 0.0, 1.0], [1.0, 2.0, 3.0])


@pytest.mark.parametrize("with_prior", [False, True])
def test_tuning_with_noise_scales_a_prior_and_one_alpha_per_part(x64, rng, with_prior):
    x, scale = rng.normal(size=(25, 3)), rng.uniform(0.2, 5, 25)
    y = 4 + x @ [1, 0, -1] + scale**0.5 * rng.normal(size=25)
    prior = (lambda model: -(jnp.log(model.beta / 10) ** 2)) if with_prior else None
    model = jlr.Model(Concat(Constant(), Identity()), alpha=[1.0, 1.0] if with_prior else 1.0)
    result = jlr.tune(model, x, y, noise_scale=scale, log_prior=prior)

    def dense(logs):
        first, second, beta = np.exp(logs[[0, -2, -1]])
        return stats.multivariate_normal(cov=1 / first + x @ x.T / second + np.diag(scale) / beta).logpdf(y)

    best = optimize.minimize(
        lambda logs: with_prior * (logs[-1] - np.log(10)) ** 2 - dense(logs), np.zeros(2 + with_prior)
    ).x
    np.testing.assert_allclose(np.log(np.append(result.model.alpha, result.model.beta)), best, atol=5e-3)
    np.testing.assert_allclose(result.log_evidence, dense(best), atol=1e-2)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_nystrom_on_the_labelled_rows_is_the_gaussian_process(data, rng, nu):
    (x, y, _), width = data, [1.0, 2.0, 0.7]
    kernel, asked = Matern(width, nu=nu), rng.normal(size=(5, 3)).astype(x.dtype)
    model, labels = jlr.Model(Nystrom(np.concatenate([x, x[:2]]), width, nu=nu), beta=5.0), kernel(x) + np.eye(20) / 5
    close(jlr.predict(jlr.condition(model, x, y), asked).mean, kernel(asked, x) @ np.linalg.solve(labels, y), 10)
    value, slopes = jax.value_and_grad(jlr.log_evidence)(model, x, y)
    close(value, stats.multivariate_normal(cov=labels).logpdf(y), 10)

    def dense(width):
        return stats.multivariate_normal(cov=Matern(width, nu=nu)(x) + np.eye(20) / 5).logpdf(y)

    np.testing.assert_allclose(
        slopes.basis.width, reference.finite_differences(dense, width, 1e-4), rtol=2e-2, atol=1e-3
    )


def test_a_basis_of_ones_own_and_a_function_keep_a_width_positive(x64, rng):
    class Bump(jlr.basis.Basis):
        positive = tuned = ("size",)

        def __init__(self, size):
            self.size, self.power = size, 2

        def features(self, x):
            return jnp.exp(-((x / self.size) ** self.power))

    x = rng.uniform(-1, 1, 60)
    y = np.exp(-np.square(x / 0.1)) + 0.02 * rng.normal(size=60)
    assert jlr.tune(jlr.Model(Concat(Bump(0.5))), x, y).model.basis.bases[0].size == pytest.approx(0.1, rel=0.1)
    basis = Function(lambda params, x: jnp.exp(-jnp.square(x / params["width"])), {"width": 0.5}, positive=["width"])
    tuned = jlr.tune(jlr.Model(basis), x, y, trainable=["alpha", "beta", "basis.params"]).model
    assert tuned.basis.params["width"] == pytest.approx(0.1, rel=0.1)


def test_gradient_features_approach_the_tangent_kernel(rng):
    params, x = {"first": rng.normal(size=(3, 40)), "second": rng.normal(size=40)}, rng.normal(size=(6, 3))

    def network(params, x):
        return jnp.tanh(x @ params["first"]) @ params["second"]

    hidden = np.tanh(x @ params["first"])
    slopes = (1 - hidden**2) * params["second"]
    exact = hidden @ hidden.T + (x @ x.T) * (slopes @ slopes.T)
    sketches = (Gradient(network, params, jax.random.key(0), m)(x) for m in (32, 8192))
    few, many = (np.linalg.norm(phi @ phi.T - exact) / np.linalg.norm(exact) for phi in sketches)
    assert many < min(0.05, few / 4)


def test_gradient_features_never_hold_a_batchs_jacobian():
    basis = Gradient(lambda w, x: jnp.tanh(x @ w).sum(1), np.ones((100, 2000), np.float32), jax.random.key(0), 64)
    program = jax.jit(lambda basis, x: basis(x)).lower(basis, np.ones((4000, 100), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4000 * 200_000 * 4 / 20


@pytest.mark.parametrize("kind", ["equinox", "equinox as params", "nnx", "linen", "tokens", "images"])
def test_networks_are_fitted_saved_and_loaded(rng, tmp_path, kind):
    x, key = rng.normal(size=(12, 4)).astype(np.float32), jax.random.key(0)
    mlp, other = (eqx.nn.MLP(4, 4, 5, 1, key=jax.random.key(seed)) for seed in (0, 1))
    if kind == "equinox":
        basis, phi, code = Function(mlp), jax.vmap(mlp)(x), other
    elif kind == "equinox as params":
        apply = lambda module, x: jax.vmap(module)(x)  # noqa: E731
        basis, phi, code = Function(apply, mlp), jax.vmap(mlp)(x), Function(apply, other)
    elif kind == "nnx":
        nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind the newest JAX
        layer, code = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        before = jlr.score(jlr.Model(basis := Function(layer)), x)
        layer.kernel[...] *= 10
        close(jlr.score(jlr.Model(basis), x), 100 * np.asarray(before))
        phi = layer(x)
    elif kind == "linen":
        linen = pytest.importorskip("flax.linen", exc_type=ImportError)
        variables = (code := linen.Dense(4)).init(key, x)
        basis, phi = Function(code, variables), code.apply(variables, x)
    elif kind == "tokens":
        table, code, x = x, lambda table, tokens: table[tokens].mean(1), rng.integers(12, size=(12, 7))
        basis, phi = Function(code, table), table[x].mean(1)
    else:
        code, x = (
            lambda images: (images * images).mean((1, 2)) / 1e4,
            rng.integers(256, size=(12, 2, 3, 4), dtype=np.uint8),
        )
        basis, phi = Function(code), np.square(x.astype(float)).mean((1, 2)) / 1e4
    y = rng.normal(size=12)
    jlr.save(tmp_path / "net", jlr.condition(jlr.Model(basis), x, y))
    posterior, (mean, covariance) = jlr.load(tmp_path / "net", code), reference.posterior(phi, y, np.eye(4), 1)
    close(jlr.predict(posterior, x).mean, phi @ mean, 10)
    close(jlr.stream.score(posterior, x), reference.variances(phi, np.linalg.inv(covariance)), 10)
    with pytest.raises(ValueError, match="Pass each function back"):
        jlr.load(tmp_path / "net")


def test_later_changes_to_params_do_not_reach_a_posterior():
    params = {"w": np.ones((1, 2), np.float32)}
    posterior = jlr.condition(jlr.Model(Function(lambda params, x: x @ params["w"], params)), [1.0], [3.0])
    params["w"] *= 2
    params["w"] = 5 * params["w"]
    close(jlr.predict(posterior, [1.0]).mean, [2.0])


@pytest.mark.numerical
def test_a_long_run_of_one_row_updates_in_float32(rng):
    y = (1000 + 0.1 * rng.normal(size=100_000) + (np.arange(100_000) >= 50_000)).astype(np.float32)
    first = jlr.condition(jlr.Model(Identity(), alpha=1e-6, beta=100.0), [1.0], y[:1])
    last, _ = jax.lax.scan(lambda belief, label: (jlr.condition(belief, [1.0], label), None), first, y[1:])
    assert last.mean[0] == pytest.approx(y.mean(dtype=float), abs=1e-3)


@pytest.mark.numerical
def test_tuning_a_line_far_from_zero_in_float32(rng):
    x = np.linspace(0, 10, 60, dtype=np.float32)
    y = (1e4 + x + 0.1 * rng.normal(size=60)).astype(np.float32)
    expected = np.std(y - np.polyval(np.polyfit(x, y.astype(float), 1), x), ddof=2)
    assert float(jlr.tune(jlr.Model(Polynomial(1)), x, y).model.beta) ** -0.5 == pytest.approx(expected, rel=0.05)


def test_doubtful_uses_bring_a_warning_or_name_their_cause(rng):
    with jax.enable_x64(True):
        line = jlr.least_squares(Polynomial(1), 1.7e9 + np.arange(10.0), np.arange(10.0))
    with pytest.warns(jlr.PrecisionWarning, match="fitted in float64"):
        jlr.predict(line, [1.7e9 + 4])
    x = pd.Series([1.0, 2.0, 3.0])
    np.testing.assert_array_equal(jlr.condition(MODEL, x, x[::-1]).mean, jlr.condition(MODEL, x, x).mean)
    with pytest.raises(ValueError, match="batch of posteriors"):
        jlr.predict(jax.vmap(lambda y: jlr.condition(MODEL, x, y))(np.ones((2, 3))), x)
    wide = rng.normal(size=(6, 30))
    with pytest.warns(jlr.AssumptionWarning, match="noise has collapsed"):
        jlr.tune(MODEL, wide[[0, *range(6)]], wide[[0, *range(6)], 0])


def test_tune_says_that_it_has_no_derivative_unless_it_is_stopped():
    x, model = np.linspace(0, 1, 12), jlr.Model(RBF([0.0, 0.5, 1.0], 0.3))

    def evidence(y, stop):
        return jlr.log_evidence(stop(jlr.tune(model, x, y).model), x, y)

    with pytest.raises(TypeError, match="tune has no derivative"):
        jax.make_jaxpr(jax.grad(lambda y: evidence(y, lambda model: model)))(np.sin(x))
    assert jax.eval_shape(jax.grad(lambda y: evidence(y, jax.lax.stop_gradient)), np.sin(x)).shape == (12,)


@pytest.mark.parametrize("pick", [jlr.select, jlr.propose])
def test_the_scores_of_picks_refuse_a_derivative_and_what_follows_from_the_picks_has_one(pick):
    pool = np.linspace(0, 1, 9)[:, None]
    among = pool if pick is jlr.select else [[0.0, 1.0]]

    def model(width):
        return jlr.Model(RBF([0.0, 0.5, 1.0], width))

    def picked(width):
        return pick(model(width), among, 1, criterion=jlr.criteria.Variance())

    def first_score(width):
        return picked(width).scores[0]

    for derivative, width in ((jax.grad(first_score), 0.3), (jax.vmap(jax.grad(first_score)), np.full(2, 0.3))):
        with pytest.raises(TypeError, match="no derivative"):
            jax.eval_shape(derivative, width)
    if pick is jlr.select:
        assert np.isnan(jax.jvp(first_score, (0.3,), (1.0,))[1])
        slope = jax.grad(lambda width: jlr.score(model(width), pool)[picked(width).indices[0]])(0.3)
        assert slope == pytest.approx(float(first_score(0.301) - first_score(0.299)) / 0.002, rel=0.01)
