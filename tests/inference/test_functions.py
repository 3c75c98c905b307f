"""sample_functions and predict_covariance, against dense formulas."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import RBF, Filled, Identity, Polynomial
from jaxlinreg.criteria import Thompson
from jaxlinreg.kernels import (
    Composed,
    Coregion,
    Features,
    Gaps,
    Kernel,
    Matern,
    Periodic,
    RationalQuadratic,
    SquaredExponential,
    Tanimoto,
)

KEY = jax.random.key(0)


class Brownian(Kernel):
    def covariance(self, a, b):
        return jnp.minimum(a[:, :1], b[:, 0])


def numbers(rng):
    """Return labelled rows, and rows that are at them, among them and far from them."""
    x = rng.random((25, 2))
    return x, np.vstack([x[:3], x[3:6] + 0.02, rng.random((6, 2)), 3 + 0.5 * rng.random((6, 2))])


def with_tasks(rng):
    return tuple(np.column_stack([rows[:, 0], rng.integers(3, size=len(rows))]) for rows in numbers(rng))


def with_gaps(rng):
    x, at = numbers(rng)
    x[::3, 1] = at[::4, 1] = np.nan
    return x, at


def bits(rng):
    x = (rng.random((25, 64)) < 0.2).astype(float)
    near = np.abs(x[3:9] - (rng.random((6, 64)) < 0.05))
    return x, np.vstack([x[:3], near, rng.random((6, 64)) < 0.4, np.zeros((2, 64))])


KERNELS = {
    "matern 5/2": (lambda: Matern([0.4, 0.8]), numbers),
    "matern 3/2": (lambda: Matern(0.5, nu=1.5), numbers),
    "matern 1/2": (lambda: Matern(0.5, nu=0.5), numbers),
    "gaussian": (lambda: Matern(0.3, nu=math.inf), numbers),
    "categorical": (lambda: Matern([0.5, 2.0], categorical=[1]), with_tasks),
    "squared exponential": (lambda: 3.0 * SquaredExponential(0.5), numbers),
    "rational quadratic": (lambda: RationalQuadratic(0.4, 0.3), numbers),
    "nearly gaussian": (lambda: RationalQuadratic(0.4, 50.0), numbers),
    "periodic": (lambda: Periodic(0.7, 1.0), numbers),
    "features": (lambda: Features(Polynomial(2)), numbers),
    "composed": (lambda: Composed(Matern(0.5), jnp.tanh), numbers),
    "sum": (lambda: 2.0 + Features(Identity()) + Matern(0.3).on(0) + Periodic(0.5, 1.0).on(1), numbers),
    "product": (lambda: Matern(2.0) * Periodic(0.5, 1.0).on(0) * (1.0 + Features(Identity())), numbers),
    "tasks": (lambda: Matern(0.3).on(0) * Coregion(3, loadings=[[1.0], [-0.8], [0.3]]).on(1), with_tasks),
    "gaps": (lambda: Composed(Matern(0.5), Filled(Identity(), [0.5, 0.5])) + Gaps(0.5), with_gaps),
    "tanimoto": (Tanimoto, bits),
}


def dense_posterior(kernel, x, y, at, alpha, beta):
    inverse = np.linalg.inv(np.asarray(kernel(x), float) / alpha + np.eye(len(x)) / beta)
    cross = np.asarray(kernel(at, x), float) / alpha
    return cross @ inverse @ y, np.asarray(kernel(at), float) / alpha - cross @ inverse @ cross.T


def assert_moments(values, mean, covariance, tolerance=0.1):
    """Compare draws with a Gaussian, in units of each row's own deviation."""
    deviations = np.sqrt(np.diag(covariance))
    assert np.abs((values.mean(0) - mean) / deviations).max() < 5 / len(values) ** 0.5
    assert np.abs((np.cov(values.T) - covariance) / np.outer(deviations, deviations)).max() < tolerance


@pytest.mark.parametrize(
    "name", [name if name == "sum" else pytest.param(name, marks=pytest.mark.slow) for name in KERNELS]
)
def test_draws_have_the_posteriors_mean_and_covariance(x64, rng, name):
    make_kernel, make_rows = KERNELS[name]
    kernel, (x, at), y = make_kernel(), make_rows(rng), rng.normal(size=25)
    belief = jlr.condition(jlr.Model(kernel, alpha=0.5, beta=400.0, prior_mean=7.0), x, y + 7)
    mean, covariance = dense_posterior(kernel, x, y, at, 0.5, 400.0)
    values = np.asarray(jlr.sample_functions(KEY, belief, 4000)(at))
    assert_moments(values, mean + 7, covariance)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [Matern, SquaredExponential])
def test_draws_keep_the_small_variance_between_dense_labels(x64, kernel):
    x, at = np.linspace(0, 1, 12 if kernel is Matern else 7), np.linspace(0.04, 0.96, 9)
    belief = jlr.condition(jlr.Model(kernel(0.4), beta=1e10), x, np.sin(x))
    mean, covariance = dense_posterior(kernel(0.4), x, np.sin(x), at, 1.0, 1e10)
    assert np.diag(covariance).max() < 1e-3
    assert_moments(np.asarray(jlr.sample_functions(KEY, belief, 4000)(at)), mean, covariance, 0.25)


@pytest.mark.slow
@pytest.mark.parametrize("component", [Matern(0.5), RBF([[0.0, 0.0], [1.0, 1.0], [3.0, 3.0]], 2.0)])
def test_draws_from_a_prior_and_in_float32(rng, component):
    at = numbers(rng)[1]
    kernel = component if isinstance(component, Kernel) else Features(component)
    values = jlr.sample_functions(KEY, jlr.Model(component, alpha=4.0), 4000)(at)
    assert values.dtype == np.float32
    assert_moments(np.asarray(values, float), 0, np.asarray(kernel(at), float) / 4)


def test_a_periodic_draw_repeats_and_is_the_same_function_at_every_call(dtype, rng):
    x = rng.random(10).astype(dtype)
    belief = jlr.condition(jlr.Model(Periodic(0.5, 1.0), beta=100.0), x, np.sin(4 * np.pi * x))
    f = jlr.sample_functions(KEY, belief, 3)
    at = np.linspace(0, 1, 700, dtype=dtype)
    values = np.asarray(f(at))
    assert values.shape == (3, 700) and values.dtype == dtype and np.ptp(values[:, 0]) > 0
    tolerance = 1e-3 if dtype == np.float32 else 1e-9
    np.testing.assert_allclose(f(at + 4), values, atol=tolerance)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(f))(at[::-50]), values[:, ::-50], atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kernel", "basis"])
def test_draws_under_jit_vmap_and_grad(x64, rng, kind):
    x, y = rng.random((8, 2)), rng.normal(size=8)

    def value(key, width, point):
        component = RationalQuadratic(width, 2 * width) if kind == "kernel" else RBF(x, width)
        f = jlr.sample_functions(key, jlr.condition(jlr.Model(component, beta=50.0), x, y), 2)
        return jax.jit(lambda f: f(point[None]))(f)[1, 0]

    point, step = jnp.array([0.3, 0.6]), 1e-6
    by_width, by_point = jax.jit(jax.grad(value, (1, 2)))(KEY, 0.5, point)
    keys = jnp.stack([KEY] * 4 + [jax.random.key(1)])
    widths = 0.5 + step * np.array([1, -1, 0, 0, 0])
    points = point + step * np.array([[0, 0], [0, 0], [1, 0], [-1, 0], [0, 0]])
    values = jax.jit(jax.vmap(value))(keys, widths, points)
    np.testing.assert_allclose((values[:4:2] - values[1::2]) / (2 * step), [by_width, by_point[0]], rtol=1e-4)
    assert abs(values[4] - values[0]) > 1e-3


def test_many_rows_need_memory_for_only_a_chunk(rng):
    f = jlr.sample_functions(KEY, jlr.Model(Matern(0.5)), 2)
    rows = jax.ShapeDtypeStruct((1_000_000, 3), np.float32)
    memory = jax.jit(lambda f, x: f(x)).lower(f, rows).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e8  # All the features would take 8 GB.


@pytest.mark.slow
def test_a_kernel_of_ones_own_needs_centres_and_is_exact_at_them(x64, rng):
    x, y, at = 1 + rng.random((6, 1)), rng.normal(size=6), np.array([[0.5], [1.5], [3.0], [4.0]])
    belief = jlr.condition(jlr.Model(Brownian(), beta=100.0), x, y)
    with pytest.raises(ValueError, match="kernel of your own.*centers="):
        jlr.sample_functions(KEY, belief, 3)
    values = np.asarray(jlr.sample_functions(KEY, belief, 4000, centers=at)(at))
    assert_moments(values, *dense_posterior(Brownian(), x, y, at, 1.0, 100.0))


@pytest.mark.slow
def test_draws_of_what_fit_returns_read_tables_and_have_an_axis_for_outputs(rng):
    table = {"heat": 300 + 50 * rng.random(30), "base": rng.choice(["K", "Na"], 30)}
    y = np.column_stack([np.sin(table["heat"] / 10), 1e3 + 1e-3 * (table["base"] == "K") * table["heat"]])
    belief = jlr.fit(table, y + rng.normal(size=(30, 2)) * [0.1, 1e-4])
    at = {"base": ["K", "Na", "K"], "heat": [310.0, 320.0, 400.0]}
    values = np.asarray(jlr.sample_functions(KEY, belief, 4000)(at), float)
    assert values.shape == (4000, 3, 2)
    for output in range(2):
        joint = jlr.predict_joint(belief, at, output=output)
        assert_moments(values[..., output], np.asarray(joint.mean), np.asarray(joint.covariance), 0.2)


def test_bad_input_to_draws_names_its_cause():
    f = jlr.sample_functions(KEY, jlr.Model(Matern(0.5)), 2)
    with pytest.raises(ValueError, match="Row 1 of x has a NaN"):
        f([0.0, np.nan])
    with pytest.raises(ValueError, match="n >= 1"):
        jlr.sample_functions(KEY, jlr.Model(Matern(0.5)), 0)
    with pytest.raises(ValueError, match="several batches"):
        jlr.sample_functions(KEY, jlr.Model(Matern(0.5)), 10**6)([0.0])


@pytest.mark.slow
@pytest.mark.parametrize("n", [300, 9000])
@pytest.mark.parametrize("component", [1.0 + Matern(0.3), Polynomial(3)])
def test_thompson_takes_the_best_free_row_of_each_of_these_draws(x64, rng, component, n):
    x, pool = rng.random((12, 2)), 2 * rng.random((n, 2))
    belief = jlr.condition(jlr.Model(component, beta=100.0), x, np.sin(4 * x).sum(1))
    values = np.array(jlr.sample_functions(KEY, belief, 270)(pool))
    selection = jlr.select(belief, pool, 270, criterion=Thompson(KEY, minimize=True))
    for draw, (index, score) in enumerate(zip(selection.indices, selection.scores, strict=True)):
        assert index == values[draw].argmin() and score == pytest.approx(-values[draw, index])
        values[:, index] = np.inf


@pytest.mark.slow
def test_thompson_counts_pending_rows_as_observed(x64, rng):
    x, pending, pool = rng.random((5, 1)), np.array([[2.0], [3.0]]), np.array([[0.5], [2.0], [2.1], [4.0]])
    belief = jlr.condition(jlr.Model(Matern(0.5), beta=100.0), x, x[:, 0])

    def scores_of_picks(row):
        """Each pick of the one eligible row scores that row's value under its draw."""
        return jlr.select(belief, pool, 2000, criterion=Thompson(KEY), pending=pending, mask=row, replace=True).scores

    scores = np.column_stack([scores_of_picks(row) for row in np.eye(4, dtype=bool)])
    mean, _ = dense_posterior(Matern(0.5), x, x[:, 0], pool, 1.0, 100.0)
    _, covariance = dense_posterior(Matern(0.5), np.vstack([x, pending]), np.zeros(7), pool, 1.0, 100.0)
    assert_moments(scores, mean, covariance)


@pytest.mark.slow
def test_thompson_proposes_the_peak_of_its_draw(x64, rng):
    x = rng.random(6)
    belief = jlr.condition(jlr.Model(SquaredExponential(0.2), beta=100.0), x, np.sin(6 * x))
    grid = np.linspace(0, 2, 4001)
    peaks = grid[np.argmax(jlr.sample_functions(KEY, belief, 2)(grid), 1)]
    np.testing.assert_allclose(jlr.propose(belief, [[0, 2]], 2, criterion=Thompson(KEY)).points[:, 0], peaks, atol=2e-3)


@pytest.mark.parametrize("kind", ["kernel", pytest.param("basis", marks=pytest.mark.slow)])
def test_covariance_between_two_sets_equals_the_dense_formula(dtype, rng, kind):
    x, a, b = (rng.random((n, 2)).astype(dtype) for n in (20, 3, 3000))
    component = Matern(0.4) if kind == "kernel" else Polynomial(2)
    kernel = component if kind == "kernel" else Features(component)
    belief = jlr.condition(jlr.Model(component, alpha=2.0, beta=30.0), x, x[:, 0])
    expected = dense_posterior(kernel, x, x[:, 0], np.vstack([a, b]), 2.0, 30.0)[1][:3, 3:]
    covariance = jlr.predict_covariance(belief, a, b)
    assert covariance.dtype == dtype
    np.testing.assert_allclose(covariance, expected, atol=2e-5 if dtype == np.float32 else 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("component", [Matern(0.4), Polynomial(2)])
def test_covariance_under_jit_vmap_and_grad_and_with_bad_rows(x64, rng, component):
    x, a, b = (rng.random((n, 2)) for n in (20, 5, 4))
    belief = jlr.condition(jlr.Model(component, beta=30.0), x, x[:, 0])

    def total(a):
        return jlr.predict_covariance(belief, a, b).sum()

    def dense_total(a):
        return jlr.predict_joint(belief, jnp.vstack([a, b])).covariance[:5, 5:].sum()

    batch = np.stack([a, a + 0.3])
    for ours, dense in zip(
        *(jax.jit(jax.vmap(jax.value_and_grad(f)))(batch) for f in (total, dense_total)), strict=True
    ):
        np.testing.assert_allclose(ours, dense, atol=1e-10)
    bad = np.where(np.arange(4)[:, None] == 2, np.nan, b)
    for arguments, name in (((a, bad), "b"), ((bad, a), "a"), ((b[:2], bad), "b")):
        with pytest.raises(ValueError, match=f"Row 2 of {name} has a NaN"):
            jlr.predict_covariance(belief, *arguments)
    with pytest.raises(ValueError, match="the limit is"):
        jlr.predict_covariance(belief, np.zeros((40_000, 2)), np.zeros((40_000, 2)))
