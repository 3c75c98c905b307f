import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import RBF, Identity, Polynomial

from .. import reference
from ..reference import assert_greedy, close, finite_differences


@pytest.mark.parametrize("pick", [jlr.select, jlr.propose])
@pytest.mark.slow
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


MODEL = jlr.Model(Identity(), alpha=1.0, beta=100.0)


@pytest.fixture
def pool(dtype, rng):
    return rng.normal(size=(50, 4)).astype(dtype)


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.long
def test_nested_shortlists_with_a_basis_a_mask_and_k_far_above_m(dtype, rng, replace):
    x, mask = rng.uniform(-1, 1, (30_011, 2)).astype(dtype), rng.random(30_011) < 0.8
    selection = jlr.select(jlr.Model(Polynomial(3), beta=100), x, 150, mask=mask, replace=replace)
    assert_greedy(selection, Polynomial(3)(x), np.eye(10), 100, eligible=mask, replace=replace)
    assert (len(set(selection.indices.tolist())) < 150) == replace


@pytest.mark.parametrize("n", [1, 2, 2049])
def test_a_whole_pool_can_be_picked(rng, n):
    pool = rng.normal(size=(n, 3)).astype(np.float32)
    assert_greedy(jlr.select(MODEL, pool, n), pool, np.eye(3), 100)


def test_duplicates_and_ties_go_to_the_lowest_index():
    pool = [[3, 0], [3, 0], [0, 1]]
    assert jlr.select(MODEL, pool, 3).indices.tolist() == [0, 2, 1]
    assert jlr.select(MODEL, pool, 0).indices.shape == (0,)
    for level in (0, 1):
        assert jlr.select(MODEL, np.full((6000, 2), level), 600).indices.tolist() == list(range(600))


def test_a_weak_prior_and_little_noise_in_float32(rng):
    pool = rng.normal(size=(500, 8)).astype(np.float32)
    selection = jlr.select(jlr.Model(Identity(), alpha=1e-4, beta=1e4), pool, 12)
    assert (selection.scores > 0).all()
    assert_greedy(selection, pool, 1e-4 * np.eye(8), 1e4)


def test_scores_with_pending_rows(pool):
    precision = np.eye(4) + 100 * pool[:3].astype(float).T @ pool[:3]
    variances = reference.variances(pool, precision)
    close(jlr.score(MODEL, pool, pending=pool[:3]), variances)
    information = jlr.select(MODEL, pool, 6, criterion=jlr.criteria.DOptimal(), pending=pool[:3])
    chosen, best = reference.replay(pool, information.indices, precision, 100)
    close(chosen, best)
    close(information.scores, np.log1p(100 * chosen) / 2)


def test_pending_rows_can_make_a_flat_prior_proper():
    flat, grid = jlr.Model(Polynomial(2), alpha=0), np.linspace(-1, 1, 21)
    close(jlr.score(flat, grid, pending=[-1, 0, 1]), 1 - 1.5 * grid**2 + 1.5 * grid**4)
    with pytest.raises(jlr.NumericalError, match="do not determine"):
        jlr.score(flat, grid, pending=[-1, 1, 1])
    with pytest.raises(ValueError, match="flat"):
        jlr.select(flat, grid, 3)


def test_a_users_criterion_sees_each_pick(pool):
    def upper_bound(posterior, x):
        prediction = jlr.predict(posterior, x)
        return prediction.mean + 30 * jnp.sqrt(prediction.latent_variance)

    posterior = jlr.condition(MODEL, pool[:5], pool[:5, 0])
    mean, covariance = reference.posterior(pool[:5], pool[:5, 0], np.eye(4), 100)

    def dense(phi, precision):
        return phi @ mean + 30 * np.sqrt(reference.variances(phi, precision))

    selection = jlr.select(posterior, pool, 8, criterion=upper_bound)
    assert_greedy(selection, pool, np.linalg.inv(covariance), 100, scorer=dense)
    close(jlr.score(posterior, pool, criterion=upper_bound), dense(pool, np.linalg.inv(covariance)), slack=10)


def test_jit_and_vmap_report_each_fault_as_not_ok(pool):
    pools, masks = np.stack([pool] * 4), np.ones((4, 50), bool)
    pools[1:3, 7] = np.nan
    masks[2, 7] = masks[3, 2:] = False
    batch = jax.jit(jax.vmap(lambda pool, mask: jlr.select(MODEL, pool, 6, mask=mask)))(pools, masks)
    assert batch.ok.tolist() == [True, False, True, False]
    assert (batch.indices[1::2] == -1).all()
    assert np.isnan(batch.scores[1::2]).all()
    for i in (0, 2):
        assert_greedy(jax.tree.map(lambda leaf, i=i: leaf[i], batch), pool, np.eye(4), 100, eligible=masks[i])


def test_score_is_differentiable_in_the_pool_and_the_hyperparameters(x64, rng):
    point = np.append([0.5, 2.0, 30.0], rng.random(4))

    @jax.jit
    def total(point):
        model = jlr.Model(RBF([0.0, 0.5, 1.0], point[0]), alpha=point[1], beta=point[2])
        return jlr.score(model, point[3:], pending=[0.2, 0.9]).sum()

    close(jax.grad(total)(point), finite_differences(total, point), slack=1e4)


def test_new_values_of_the_same_shapes_do_not_compile_again(rng, compilations):
    def job(alpha):
        x = rng.normal(size=(77, 2))
        return jlr.select(jlr.condition(jlr.Model(RBF(x[:5], alpha), alpha=alpha), x[:9], x[:9, 0]), x, 4)

    job(1.0)
    assert compilations
    compilations.clear()
    job(2.0)
    assert not compilations


def test_features_of_a_large_pool_are_never_held_whole():
    model = jlr.Model(RBF(np.zeros((256, 8)), 1.0))
    pool = jax.ShapeDtypeStruct((2_000_000, 8), np.float32)
    program = jax.jit(lambda model, pool: jlr.select(model, pool, 1000)).lower(model, pool).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.25 * 2_000_000 * 256 * 4


@pytest.mark.parametrize(
    ("pool", "k", "options", "error", "message"),
    [
        ([1.0, np.nan, 2.0], 2, {}, ValueError, "Row 1 of the pool"),
        ([1.0, 2.0, -np.inf], 2, {}, ValueError, "Row 2 of the pool"),
        ([1.0, 2.0, 3.0], 4, {}, ValueError, "k=4 picks, but only 3 rows"),
        ([1.0, 2.0, 3.0], 2, {"mask": [True, False, False]}, ValueError, "k=2 picks, but only 1 rows"),
        ([1.0, 2.0, 3.0], 2, {"mask": [0, 1, 2]}, TypeError, "boolean mask"),
        ([1.0, 2.0, 3.0], 2, {"mask": [True]}, ValueError, r"mask of shape \(3,\)"),
        ([1.0, 2.0, 3.0], 2, {"pending": [[1.0, 2.0]]}, ValueError, "pending with 1 columns"),
        ([1.0, 2.0, 3.0], 2, {"pending": [1.0, np.nan]}, ValueError, "Row 1 of pending"),
        ([1.0, 2.0, 3.0], 2, {"criterion": "variance"}, TypeError, "Expected a criterion"),
        ([1.0, 2.0, 3.0], 2, {"criterion": lambda _, x: jnp.sqrt(2 - x[:, 0])}, ValueError, "NaN for row 2"),
        ([1.0, 2.0, 3.0], -1, {}, ValueError, "k >= 0"),
        ([1.0, 2.0, 3.0], 1.5, {}, TypeError, "integer for k"),
        ([], 1, {}, ValueError, "pool is empty"),
    ],
)
def test_bad_input_names_its_cause(pool, k, options, error, message):
    with pytest.raises(error, match=message):
        jlr.select(MODEL, pool, k, **options)
