"""Bases of users' functions and networks."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import Concat, Function, Gradient

from .. import reference
from ..reference import close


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
@pytest.mark.slow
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
