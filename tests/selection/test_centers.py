"""Criteria that need weights, on a Process, against the exact process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from sklearn.gaussian_process import kernels as peer

import jaxlinreg as jlr
from jaxlinreg._selection.pools import pool as pools
from jaxlinreg.criteria import IOptimal, Thompson
from jaxlinreg.kernels import Composed, Matern

from ..reference import process

pytestmark = [pytest.mark.numerical, pytest.mark.slow]

NOISE = 0.01
X = np.linspace(0, 1, 12, dtype=np.float32)[:, None]
Y = 1.5 * np.sin(6 * X[:, 0])
POOL = np.linspace(0, 2, 2000, dtype=np.float32)[:, None]
DRAWS = Thompson(jax.random.key(0))
PLACES = ["memory", "disk", "jit", "Auto", "Explicit", "Auto jit", "Explicit jit"]


class MaternOfOnesOwn(Matern):
    """Its draws need centres, since the library cannot know the spectrum of an override."""

    def covariance(self, a, b):
        return super().covariance(a, b)


def belief_on_half_of_the_pool(kernel=Matern):
    return jlr.condition(jlr.Model(kernel(0.4), beta=1 / NOISE), X, Y)


def assert_as_exact_draws(picks):
    """The share of picks beyond the labels is within four standard errors of that of exact draws."""
    grid = POOL[::10].astype(float)
    mean, covariance = process(peer.Matern(0.4, nu=2.5), X.astype(float), Y.astype(float), NOISE, grid)
    exact = np.mean(grid[np.random.default_rng(0).multivariate_normal(mean, covariance, 20_000).argmax(1)] > 1)
    assert abs(np.mean(np.asarray(picks) > 1) - exact) < 4 * np.sqrt(exact * (1 - exact) / len(picks))


@pytest.mark.parametrize(
    ("kernel", "place"),
    [*((MaternOfOnesOwn, place) for place in PLACES), *((Matern, place) for place in ("disk", "Auto", "Explicit jit"))],
)
def test_thompson_picks_as_exact_draws_do_among_the_eligible_rows(kernel, place):
    """Most of the pool is masked out, and is far away or NaN. A sample of centres must find the few other rows."""
    far = np.tile(POOL, (15 if kernel is MaternOfOnesOwn else 1, 1)) + 99
    pool = np.concatenate([np.full((1000, 1), np.nan, np.float32), POOL + 50, POOL, far])
    mask = pool[:, 0] <= 2
    belief = belief_on_half_of_the_pool(kernel)

    def picks(pool, mask, select=jlr.select, **options):
        return select(belief, pool, 300, criterion=DRAWS, mask=mask, replace=True, **options).indices

    arguments = pool, mask
    if (kind := place.split()[0]) in ("Auto", "Explicit"):
        mesh = jax.make_mesh((jax.device_count(),), ("rows",), axis_types=(getattr(AxisType, kind),))
        arguments = jax.device_put(arguments, NamedSharding(mesh, PartitionSpec("rows")))
    if place == "disk":
        indices = picks(*arguments, jlr.stream.select, chunk_size=len(pool) // 10)
    else:
        indices = (jax.jit(picks) if "jit" in place else picks)(*arguments)
    assert_as_exact_draws(pool[np.asarray(indices)])


@pytest.mark.long
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_thompson_proposes_as_exact_draws_do(transform):
    belief = belief_on_half_of_the_pool(MaternOfOnesOwn)
    propose = transform(lambda bounds: jlr.propose(belief, bounds, 150, criterion=DRAWS).points)
    assert_as_exact_draws(propose(jnp.array([[0.0, 2.0]])))


def test_i_optimal_is_as_good_just_past_the_size_at_which_it_is_exact(rng):
    x, pool = rng.random((30, 4), np.float32), rng.random((4097, 4), np.float32)
    belief = jlr.condition(jlr.Model(Matern(0.3), beta=1 / NOISE), x, x[:, 0])

    def mean_variance(rows):
        rows = rows.astype(float)
        return process(peer.Matern(0.3, nu=2.5), rows, rows[:, 0], NOISE, pool[::2])[1].diagonal().mean()

    def fall(n):
        picks = np.asarray(jlr.select(belief, pool[:n], 100, criterion=IOptimal()).indices)
        return mean_variance(x) - mean_variance(np.concatenate([x, pool[picks]]))

    assert fall(4097) > 0.97 * fall(4096)


def test_scores_for_targets_away_from_the_labels_and_the_pool_are_the_exact_ones(rng):
    pool, targets = rng.uniform(0, 2, (5000, 1)).astype(np.float32), np.float32([[2.1], [2.3], [2.6]])
    rows = np.concatenate([targets, pool[:300]]).astype(float)
    covariance = process(peer.Matern(0.4, nu=2.5), X.astype(float), Y.astype(float), NOISE, rows)[1]
    exact = np.square(covariance[:3, 3:]).mean(0) / (covariance.diagonal()[3:] + NOISE)
    scores = jlr.score(belief_on_half_of_the_pool(), pool, criterion=IOptimal(targets))
    np.testing.assert_allclose(scores[:300], exact, atol=0.01 * exact.max())


@pytest.mark.parametrize("value", [np.nan, -1.0])
@pytest.mark.parametrize("has_labels", [False, True])
def test_a_bad_row_is_reported_by_its_number_although_it_would_be_a_centre(value, has_labels):
    model = jlr.Model(Composed(Matern(0.4), jnp.sqrt), beta=1 / NOISE)
    belief = jlr.condition(model, X, Y) if has_labels else model
    pool = POOL[::400].copy()
    pool[3] = value
    with pytest.raises(ValueError, match="Row 3 of the pool"):
        jlr.select(belief, pool, 2, criterion=DRAWS)
    picks = jlr.select(belief, pool, 4, criterion=DRAWS, mask=np.arange(5) != 3).indices
    assert sorted(picks.tolist()) == [0, 1, 2, 4]


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_pool_of_copies_is_scored_exactly_although_its_centres_are_all_alike(has_labels):
    model = jlr.Model(Matern(0.4), beta=1 / NOISE)
    belief = jlr.condition(model, X, Y) if has_labels else model
    for row in np.float32([1.1, 1.3, 1.7]):
        variance = float(jlr.predict(belief, [row]).latent_variance[0])
        scores = jlr.score(belief, np.full(5000, row), criterion=IOptimal())
        np.testing.assert_allclose(scores, variance**2 / (variance + NOISE), rtol=0.01)


def test_i_optimal_picks_the_same_rows_when_their_features_are_too_many_to_keep(x64, rng, monkeypatch):
    x = rng.random((6000, 3))
    belief = jlr.condition(jlr.Model(Matern(0.3), beta=1 / NOISE), x[:20], np.sin(4 * x[:20]).sum(1))
    kept = jlr.select(belief, x, 40, criterion=IOptimal())
    monkeypatch.setattr(pools, "_KEPT_ENTRIES", 0)
    jax.clear_caches()
    remade = jlr.select(belief, x, 40, criterion=IOptimal())
    np.testing.assert_array_equal(remade.indices, kept.indices)
    np.testing.assert_allclose(remade.scores, kept.scores, rtol=1e-6)
