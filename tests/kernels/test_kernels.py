"""Kernels against scikit-learn's, RDKit's and their definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels as peer

import jaxlinreg as jlr
from jaxlinreg.basis import Columns, Identity, Polynomial
from jaxlinreg.kernels import Composed, Features, Gaps, Kernel, Matern, Periodic, Tanimoto

from ..reference import close, finite_differences

pytestmark = pytest.mark.numerical


class Cauchy(Kernel):
    positive = tuned = ("width",)

    def __init__(self, width):
        self.width = width

    def covariance(self, a, b):
        return 1 / (1 + jnp.square((a[:, None] - b) / self.width).sum(-1))


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_matern_is_scikit_learns(nu, rng, dtype):
    a, b = rng.normal(size=(2, 9, 3)).astype(dtype)
    width = [0.7, 1.5, 3.0]
    close(Matern(width, nu=nu)(a, b), peer.Matern(width, nu=nu)(a.astype(float), b.astype(float)))
    close(Matern(width, nu=nu)(a), peer.Matern(width, nu=nu)(a.astype(float)))


def test_a_category_is_as_far_as_its_indicators(rng, x64):
    x = np.column_stack([rng.normal(size=8), rng.integers(3, size=8)])
    indicators = np.column_stack([x[:, 0], np.eye(3)[x[:, 1].astype(int)]])
    close(Matern([1.0, 2.0], categorical=[1])(x), peer.Matern([1.0, 2, 2, 2], nu=2.5)(indicators))


def test_sums_products_and_scales_are_scikit_learns(rng, dtype):
    t = (1990 + 10 * rng.random((12, 1))).astype(dtype)
    ours = 0.5 + 4.0 * Matern(30.0) * Periodic(period=1.0, width=0.8) + Matern(0.3, nu=0.5) * 2.0
    theirs = 0.5 + 4.0 * peer.Matern(30.0, nu=2.5) * peer.ExpSineSquared(0.8, 1.0) + 2.0 * peer.Matern(0.3, nu=0.5)
    close(ours(t), theirs(t.astype(float)))
    close(ours.diagonal(t), theirs.diag(t.astype(float)))
    close(sum([Matern(1.0), Matern(2.0)])(t), Matern(1.0)(t) + Matern(2.0)(t))


def test_tanimoto_is_one_less_jaccards_distance(rng, dtype):
    bits = rng.random((10, 64)) < 0.2
    bits[:2] = False
    close(Tanimoto()(bits.astype(dtype)), 1 - cdist(bits, bits, "jaccard"))


def test_features_and_compositions_follow_their_definitions(rng, x64):
    a, b = rng.normal(size=(2, 6, 2))
    phi = Polynomial(2)
    close(Features(phi)(a, b), np.asarray(phi(a)) @ np.asarray(phi(b)).T)
    close(Composed(Matern(2.0), jnp.tanh)(a, b), peer.Matern(2.0, nu=2.5)(np.tanh(a), np.tanh(b)))
    close(Composed(Matern(2.0), Columns(Identity(), [1]))(a, b), peer.Matern(2.0, nu=2.5)(a[:, 1:], b[:, 1:]))
    gaps = np.array([[np.nan, 1], [np.nan, np.nan], [0, 0]])
    close(Gaps([2.0, 3.0])(gaps), np.diag([2.0, 5, 0]))


def test_kernels_are_pytrees_with_exact_derivatives(rng, x64):
    x = rng.normal(size=(5, 2))

    def total(width):
        return (2.0 * Matern(width) * Periodic(width[0], width[1]) + Cauchy(width[1]))(x).sum()

    width = jnp.array([0.8, 1.3])
    close(jax.jit(jax.grad(total))(width), finite_differences(total, width), 1e4)
    close(jax.vmap(total)(jnp.stack([width, 2 * width])), [total(width), total(2 * width)])


def test_a_users_kernel_is_one_method_and_is_tuned(rng, x64):
    x = rng.uniform(-3, 3, (60, 1))
    y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=60)
    close(Cauchy(2.0).diagonal(x), np.ones(60))
    tuned = jlr.tune(jlr.Model(Cauchy(0.2)), x, y)

    def evidence(width):
        return jlr.log_evidence(jlr.Model(Cauchy(width), alpha=tuned.model.alpha, beta=tuned.model.beta), x, y)

    best = float(tuned.model.kernel.width)
    assert best > 0.5 and evidence(best) > max(evidence(0.97 * best), evidence(1.03 * best))
    assert 0.07 < float(tuned.model.beta) ** -0.5 < 0.13


def test_a_change_to_what_a_users_kernel_reads_is_seen():
    settings = {"scale": 1.0}

    class Line(Kernel):
        def covariance(self, a, b):
            return settings["scale"] * a @ b.T

    before = jlr.predict(jlr.Model(Line()), [2.0]).latent_variance
    settings["scale"] = 3.0
    np.testing.assert_allclose([before, jlr.predict(jlr.Model(Line()), [2.0]).latent_variance], [[4], [12]])


def test_mistakes_are_named(tmp_path):
    class Flat(Kernel):
        def covariance(self, a, b):
            return (a @ b.T).ravel()

    x = np.arange(4.0)
    for make, error, message in [
        (lambda: Matern(-1.0), ValueError, "width.*positive"),
        (lambda: Matern(1.0, nu=2), ValueError, "nu"),
        (lambda: -2.0 * Matern(1.0), ValueError, "scale.*positive"),
        (lambda: Matern(1.0) + Polynomial(1), TypeError, "kernels.Features"),
        (lambda: Matern([1.0, 2.0])(x), ValueError, "2"),
        (lambda: jlr.condition(jlr.Model(Flat()), x, x), ValueError, "covariance of the kernel Flat"),
        (lambda: jlr.condition(jlr.Model(Kernel()), x, x), NotImplementedError, "must define covariance"),
        (lambda: jlr.save(tmp_path / "a.npz", jlr.Model(Cauchy(1.0))), TypeError, "hold no code"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_kernels_ask_for_the_most_accurate_exponential():
    assert "HIGHEST" in jax.jit(Matern(1.0)).lower(jnp.ones((3, 2))).as_text()
