import functools

import jax
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import Identity
from jaxlinreg.criteria import AOptimal, Coverage, IOptimal

from .. import reference
from ..reference import assert_greedy, close, finite_differences

MODEL = jlr.Model(Identity(), alpha=1.0, beta=100.0)


def brute_force(weighting, beta=100):
    return functools.partial(reference.trace_drops, beta=beta, weighting=weighting)


@pytest.fixture
def pool(dtype, rng):
    """Longer than the shortlists, so that some proposals are wrong."""
    return (rng.normal(size=(6007, 5)) * [1, 2, 3, 0.5, 1]).astype(dtype)


@pytest.mark.slow
def test_a_optimal_equals_brute_force(pool):
    selection = jax.jit(lambda pool: jlr.select(MODEL, pool, 40, criterion=AOptimal()))(pool)
    assert_greedy(selection, pool, np.eye(5), 100, scorer=brute_force(np.eye(5)))


@pytest.mark.slow
def test_i_optimal_over_the_pool_equals_brute_force(pool, rng):
    mask, phi = rng.random(len(pool)) < 0.7, pool.astype(float)
    scorer = brute_force(phi.T @ phi / len(phi))
    selection = jlr.select(MODEL, pool, 40, criterion=IOptimal(), mask=mask)
    assert_greedy(selection, pool, np.eye(5), 100, scorer=scorer, eligible=mask)
    close(jlr.score(MODEL, pool, criterion=IOptimal()), scorer(phi, np.eye(5)))


@pytest.mark.slow
def test_i_optimal_over_targets_with_repeats_under_vmap(dtype, rng):
    pool, targets = rng.normal(size=(6, 3)).astype(dtype), rng.normal(size=(2, 4, 3)).astype(dtype)
    batch = jax.vmap(lambda targets: jlr.select(MODEL, pool, 20, criterion=IOptimal(targets), replace=True))(targets)
    for i, phi in enumerate(targets.astype(float)):
        selection = jax.tree.map(lambda leaf, i=i: leaf[i], batch)
        assert_greedy(selection, pool, np.eye(3), 100, scorer=brute_force(phi.T @ phi / 4), replace=True)


def test_a_optimal_with_a_weak_prior_in_float32(rng):
    pool = rng.normal(size=(500, 8)).astype(np.float32)
    selection = jlr.select(jlr.Model(Identity(), alpha=1e-2, beta=1e4), pool, 20, criterion=AOptimal())
    assert_greedy(selection, pool, 1e-2 * np.eye(8), 1e4, scorer=brute_force(np.eye(8), 1e4))


def test_i_optimal_with_little_noise_and_some_duplicates(dtype, rng):
    beta = 1e4 if dtype == np.float32 else 1e6  # the dense reference loses digits beyond that
    phi = rng.normal(size=(300, 30)).astype(dtype).astype(float)[[*range(300), *range(100)]]
    selection = jlr.select(jlr.Model(Identity(), beta=beta), phi.astype(dtype), 20, criterion=IOptimal())
    assert_greedy(selection, phi, np.eye(30), beta, scorer=brute_force(phi.T @ phi / len(phi), beta))


def test_i_optimal_score_has_a_gradient(x64, rng):
    pool = rng.normal(size=(4, 2))
    total = jax.jit(lambda pool: jlr.score(MODEL, pool, criterion=IOptimal()).sum())
    close(jax.grad(total)(pool), finite_differences(total, pool), slack=1e4)


def test_coverage_equals_its_definition(pool, rng):
    pool, centres = pool[:700], rng.normal(size=(5, 5)).astype(pool.dtype)
    selection = jax.jit(lambda x: jlr.select(MODEL, x, 60, criterion=Coverage(centres[:3]), pending=centres[3:]))(pool)
    picks, scores = reference.lcmd(pool, centres, 60)
    assert selection.indices.tolist() == picks
    close(selection.scores, scores)
    close(jlr.score(MODEL, pool, criterion=Coverage(centres)), np.square(pool[:, None] - centres).sum(2).min(1), 1e4)


def test_coverage_with_no_centres_duplicates_and_a_masked_nan(rng):
    distinct = rng.normal(size=(6, 2)).astype(np.float32)
    pool = np.concatenate([distinct, distinct, [[np.nan, 0]]])
    picks = jlr.select(MODEL, pool, 12, criterion=Coverage(), mask=np.arange(13) < 12).indices.tolist()
    assert picks[:6] == reference.lcmd(pool[:12], [], 6)[0]
    assert sorted(picks) == list(range(12))


@pytest.mark.parametrize("criterion", [AOptimal(), IOptimal(), Coverage()])
def test_a_nan_in_the_pool_is_named(criterion):
    with pytest.raises(ValueError, match="Row 1 of the pool"):
        jlr.select(MODEL, [1.0, np.nan, 2.0], 2, criterion=criterion)
