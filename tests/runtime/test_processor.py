"""What can be checked of a GPU or a TPU without one: the programs that are lowered for them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg import basis, criteria, design, gaussian

X = np.random.default_rng(0).random((6000, 2), dtype=np.float32)


def model(x):
    waves = basis.RandomFourier(jax.random.key(0), 2, 4, x[0, 0])
    return jlr.Model(basis.Concat(basis.RBF(x[:4], x[0]), waves), alpha=x[1, 0], beta=x[1, 1])


def posterior(x):
    return jlr.condition(model(x), x, x[:, 0])


def normal(x):
    return gaussian.fit(x[:20])


DIFFERENTIABLE = {
    "condition": lambda x: jlr.predict(jlr.condition(posterior(x), x[0], x[0, 0]), x).variance,
    "covariance": lambda x: (lambda p: p.covariance + p.precision + jlr.sample(jax.random.key(0), p, 8))(posterior(x)),
    "evidence": lambda x: jlr.log_evidence(jlr.Model(basis.Identity(), prior=normal(x)), x, x[:, 0]),
    "wide_rbf": lambda x: basis.RBF(jnp.tile(x[:4], 9), 1.0)(jnp.tile(x, 9)),
    "least_squares": lambda x: jlr.least_squares(basis.Identity(), x, x[:, 0], ridge=0.1).standard_errors,
    "ridge_path": lambda x: jlr.ridge_path(basis.Identity(), x, x[:, 0], x[0]).loo_error,
    "estimator": lambda x: jlr.estimator_distribution(basis.Identity(), x, x[0], 1.0, ridge=0.1).covariance,
    "gaussian": lambda x: gaussian.log_pdf(gaussian.conditional(normal(x), [0], x[0, :1]), x[:, :1]),
    "linear_system": lambda x: (
        gaussian.linear_posterior(normal(x), x[:2], x[2], jnp.eye(2), x[3]).mean
        + gaussian.linear_marginal(normal(x), x[:2], x[2], jnp.eye(2)).mean
    ),
    "variance": lambda x: jlr.score(model(x), x, pending=x[:3]),
    "a_score": lambda x: jlr.score(model(x), x, criterion=criteria.AOptimal()),
    "i_score": lambda x: jlr.score(model(x), x, criterion=criteria.IOptimal()),
    "coverage_score": lambda x: jlr.score(model(x), x, criterion=criteria.Coverage(x[:3])),
}
DISCRETE = {
    "select": lambda x: jlr.select(model(x), jnp.tile(x, (8, 1)), 5),
    "i_select": lambda x: jlr.select(model(x), x, 5, criterion=criteria.IOptimal()),
    "coverage_select": lambda x: jlr.select(model(x), x, 5, criterion=criteria.Coverage()),
    "tune": lambda x: jlr.tune(model(x), x, x[:, 0]).log_evidence,
    "exact": lambda x: design.exact(basis.Identity(), x, 4, criterion=criteria.AOptimal()),
    "continuous": lambda x: design.continuous(basis.Identity(), x[:2], 4),
    "approximate": lambda x: design.approximate(basis.Identity(), x),
}


def lowered(fn):
    return jax.export.export(jax.jit(lambda x: jax.tree.leaves(fn(x))), platforms=["cuda", "tpu"])(X).mlir_module()


def rounded_dots(text):
    dots = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert dots
    return [line for line in dots if "precision = [HIGHEST, HIGHEST]" not in line]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.slow
def test_values_and_gradients_use_full_precision(name):
    assert rounded_dots(lowered(jax.value_and_grad(lambda x: DIFFERENTIABLE[name](x).sum()))) == []


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.slow
def test_searches_use_full_precision_and_call_no_host_code(name):
    text = lowered(DISCRETE[name])
    assert rounded_dots(text) == []
    assert "stablehlo.while" in text
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)|custom_call @\w*callback", text)


def test_the_check_notices_a_default_product():
    assert rounded_dots(lowered(lambda x: x.T @ x))


def test_a_symbolic_number_of_rows_and_traced_columns_work_or_are_refused_by_name():
    belief = jlr.condition(jlr.Model(jlr.kernels.Matern(0.5)), X[:20], X[:20, 0])
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"n, {X.shape[1]}"), X.dtype)
    with pytest.raises(TypeError, match="symbolic"):
        jax.export.export(jax.jit(lambda x: jlr.predict_mean(belief, x)))(rows)
    with pytest.raises(TypeError, match="dict of columns"):
        jax.jit(lambda columns: jlr.predict_mean(belief, columns))({"u": X[:, 0], "v": X[:, 1]})
