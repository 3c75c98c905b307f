import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import legendre
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern
from sklearn.preprocessing import PolynomialFeatures

import jaxlinreg as jlr
from jaxlinreg import basis
from jaxlinreg.basis import Nystrom

from .. import reference
from ..reference import close, finite_differences

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


def test_polynomial_matches_scikit_learn(dtype, rng):
    x = rng.normal(size=(7, 3)).astype(dtype)
    close(basis.Polynomial(3)(x), PolynomialFeatures(3).fit_transform(x.astype(float)))
    close(basis.Polynomial(0)(x), np.ones((7, 1)))
    assert basis.Polynomial(3)(x).dtype == dtype


def test_filled_refuses_to_flag_a_column_that_the_inputs_lack():
    with pytest.raises(ValueError, match="flagged positions below 2"):
        basis.Filled(basis.Identity(), [0.0, 0.0], [2])([[1.0, np.nan]])


@pytest.mark.parametrize("option", ["mixture", "additive"])
def test_terms_refuse_a_position_that_the_inputs_lack(option):
    with pytest.raises(ValueError, match="positions from 0 to 2"):
        jlr.design.Terms(np.eye(3), **{option: [1, -1]})


def test_legendre_matches_numpy_inside_and_outside_its_domain(dtype):
    x = np.array([[-1, 0.3], [0.2, 1.5], [0.9, -0.4]], dtype)
    one, two = (legendre.legvander(column.astype(float), 4) for column in x.T)
    powers = PolynomialFeatures(4).fit(x).powers_
    close(basis.Legendre(4)(x), one[:, powers[:, 0]] * two[:, powers[:, 1]])


@pytest.mark.parametrize("n_inputs", [2, 40])
def test_rbf_matches_pairwise_distances(dtype, rng, n_inputs):
    x, centers = rng.normal(size=(2, 6, n_inputs)).astype(dtype)
    width = (rng.uniform(1, 2, n_inputs) * n_inputs**0.5).astype(dtype)
    close(basis.RBF(centers, width)(x), np.exp(-cdist(x / width, centers / width, "sqeuclidean") / 2))


@pytest.mark.parametrize("n_inputs", [1, 40])
def test_rbf_keeps_its_digits_far_from_the_origin(n_inputs):
    centers = np.zeros((2, n_inputs), np.float32)
    centers[0] = 10000
    x = centers[:1].copy()
    x[0, 0] = 10001
    close(basis.RBF(centers, 1.0)(x)[0, 0], np.exp(-0.5))


def test_rbf_gradient_at_a_centre(x64):
    x = np.array([[0.0, 1.0], [0.5, 0.2]])

    def total(centers):
        return basis.RBF(centers, 0.7)(x).sum()

    close(jax.grad(total)(x), finite_differences(total, x), slack=1e3)


def test_fourier_is_additive_and_periodic(dtype):
    x = np.array([[0.25, 1.0], [4000.25, -3.5]], dtype)
    angles = 2 * np.pi * x.astype(float) / [2.0, 3.0]
    waves = [wave(j * angles[:, i]) for i in (0, 1) for j in (1, 2) for wave in (np.cos, np.sin)]
    close(basis.Fourier(2, [2.0, 3.0])(x), np.column_stack([np.ones(2), *waves]))


def test_random_fourier_approaches_the_gaussian_kernel(dtype, rng):
    x = rng.normal(size=(8, 2)).astype(dtype)
    phi = np.asarray(basis.RandomFourier(jax.random.key(0), 2, 16000, [1.0, 2.0])(x))
    assert np.abs(phi @ phi.T - np.exp(-cdist(x / [1, 2], x / [1, 2], "sqeuclidean") / 2)).max() < 0.03


def test_haar_is_orthonormal_on_the_unit_interval_and_zero_outside(dtype):
    phi = basis.Wavelet(3)((np.arange(64, dtype=dtype) + 0.5) / 64)
    close(phi.T @ phi / 64, np.eye(8))
    close(basis.Wavelet(2)([-0.1, 1.0, 1.1]), [[1, 0, 0, 0], [1, -1, 0, -(2**0.5)], [1, 0, 0, 0]])


def test_ricker_is_the_second_derivative_of_a_gaussian(x64):
    x = np.linspace(-0.5, 1.5, 9)
    curvature = jax.vmap(jax.grad(jax.grad(lambda u: -jnp.exp(-u * u / 2))))
    expected = [np.ones(9), curvature(2 * x - 1), 2**0.5 * curvature(4 * x - 1), 2**0.5 * curvature(4 * x - 3)]
    close(basis.Wavelet(2, family="ricker")(x), np.column_stack(expected))


def test_composition_under_jit_and_vmap(dtype, rng):
    x = rng.normal(size=(2, 5, 2)).astype(dtype)
    layer = basis.Function(lambda p, rows: jnp.tanh(rows * p["gain"]), {"gain": 2.0})
    whole = basis.Concat(basis.Constant(), basis.Rescaled(basis.Identity(), [1, 2], 4), layer, jnp.sin)
    expected = np.concatenate([np.ones((2, 5, 1)), (x - [1, 2]) / 4, np.tanh(2.0 * x), np.sin(x)], axis=2)
    close(jax.jit(jax.vmap(lambda b, rows: b(rows), (None, 0)))(whole, x), expected)


def test_centres_are_distinct_rows_that_reach_every_cluster(rng):
    x = (rng.normal(size=(400, 2)) + 100 * np.repeat(np.arange(4), [370, 10, 10, 10])[:, None]).astype(np.float32)
    centers = np.asarray(basis.place_centers(jax.random.key(0), x, 6))
    assert (cdist(centers, x).min(1) == 0).all()
    assert len(np.unique(centers, axis=0)) == 6
    assert set(np.round(centers[:, 0] / 100)) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: basis.Polynomial(10)(np.ones((1, 30))), "847,660,528 features; the limit is 16,384"),
        (lambda: basis.Wavelet(40), "the limit is 16,384"),
        (lambda: basis.Legendre(-1), "degree >= 0"),
        (lambda: basis.RBF([0.0], -1.0), "width to be finite and positive"),
        (lambda: basis.RBF([[0.0, 1.0]], 1.0)([1.0, 2.0]), "takes 2 inputs"),
        (lambda: basis.RBF([[0.0, 1.0]], [1, 2, 3])([[1.0, 2.0]]), "one value per input"),
        (lambda: basis.Rescaled(basis.Identity(), 0, 0), "scale to be finite and nonzero"),
        (lambda: basis.Function(jnp.sum)([1.0, 2.0]), r"shape \(2, m\)"),
        (lambda: basis.place_centers(jax.random.key(0), [1.0], 2), "2 centres from 1 rows"),
    ],
)
def test_bad_bases_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
@pytest.mark.long
def test_nystrom_on_the_labelled_rows_is_the_gaussian_process(noisy_data, rng, nu):
    (x, y, _), width = noisy_data, [1.0, 2.0, 0.7]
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


def test_a_sparse_kernel_is_fitc_for_the_posterior_the_evidence_and_rows_left_out(x64, rng):
    x, y = rng.random((30, 2)), rng.normal(size=30)
    basis = jlr.basis.SparseMatern(x[:8], 0.4, rng.normal(size=(2, 4)), nugget=1e-12)
    model, r = jlr.Model(basis, alpha=2.0, beta=9.0), 5**0.5 * cdist(x, x) / 0.4
    kernel = (1 + r + r * r / 3) * np.exp(-r) / 2
    explained = kernel[:, :8] @ np.linalg.solve(kernel[:8, :8], kernel[:8])
    covariance = explained + np.diag(0.5 - explained.diagonal() + 1 / 9)
    precision = np.linalg.inv(covariance)
    found = jlr.predict(jlr.condition(jlr.condition(model, x[:29], y[:29]), x[29], y[29]), x)
    np.testing.assert_allclose(found.mean, explained @ precision @ y, atol=1e-7)
    np.testing.assert_allclose(found.latent_variance, 0.5 - np.diag(explained @ precision @ explained), atol=1e-7)
    np.testing.assert_allclose(jlr.predict(jlr.stream.condition(model, x, y), x).mean, found.mean, atol=1e-7)
    evidence = jax.jit(jlr.log_evidence)(model, x, y)
    assert evidence == pytest.approx(stats.multivariate_normal.logpdf(y, cov=covariance))
    left_out = jlr.leave_one_out(model, x, y)
    np.testing.assert_allclose(left_out.variance, 1 / precision.diagonal(), atol=1e-7)
    np.testing.assert_allclose(left_out.mean, y - precision @ y / precision.diagonal(), atol=1e-7)


def test_a_sparse_kernel_gives_one_posterior_in_any_place_of_a_concat(x64, rng):
    x, asked = rng.random((2, 30, 2))
    sparse, line = jlr.basis.SparseMatern(x[:8], 0.4, rng.normal(size=(2, 4))), jlr.basis.Polynomial(1)
    first, last = (
        jlr.predict(jlr.condition(jlr.Model(jlr.basis.Concat(*parts), beta=100.0), x, np.sin(5 * x).sum(1)), asked)
        for parts in ((sparse, line), (line, sparse))
    )
    np.testing.assert_allclose(jax.tree.leaves(first), jax.tree.leaves(last), rtol=1e-8)


@pytest.mark.parametrize("bend", [0.0, 1e-9, -1e-6, 2e-4, 1e-3, 2.0])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_bend_near_zero_has_the_right_derivative(x64, bend, dtype):
    x = np.array([[-1.0], [1.5], [2.5], [6.0]])

    def by_formula(bend):
        share = (x - 1) / 3
        inside, rise = share.clip(0, 1), np.expm1(bend)
        return 1 + 3 * (np.log1p(inside * rise) + (share - inside) * rise / (1 + inside * rise)) / bend

    def features(bend):
        return basis.Bent(basis.Identity(), [1.0], [3.0], bend[None]).transform(jnp.asarray(x, dtype))

    value, derivative = jax.jvp(features, (jnp.asarray(bend, dtype),), (jnp.ones((), dtype),))
    above, below = by_formula(bend + 1e-5), by_formula(bend - 1e-5)
    np.testing.assert_allclose(value, (above + below) / 2, atol=1e-5)
    np.testing.assert_allclose(derivative, (above - below) / 2e-5, atol=2e-3)


@pytest.mark.parametrize("bend", [-60.0, -15.0, -2.0, 2.0, 60.0])
def test_a_steep_bend_is_accurate_to_both_ends(dtype, bend):
    x = np.array([[0.0], [2**-10], [0.5], [1 - 2**-10], [1.0]])
    warped = basis.Bent(basis.Identity(), [0.0], [1.0], [bend])(x.astype(dtype))
    np.testing.assert_allclose(warped, np.log(1 - x + x * np.exp(bend)) / bend, atol=8 * np.finfo(dtype).eps)
