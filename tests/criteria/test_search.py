"""Finding the best rows: the three search criteria, costs and budgets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import Identity, Polynomial
from jaxlinreg.criteria import (
    AOptimal,
    Coverage,
    DOptimal,
    ExpectedImprovement,
    Hypervolume,
    OneOf,
    Thompson,
    UpperBound,
)

from .. import reference
from ..problems import PLACES, log_improvement
from ..reference import close

MODEL = jlr.Model(Identity(), alpha=1.0, beta=25.0)


@pytest.fixture
def problem(rng):
    pool = rng.normal(size=(6000, 8)).astype(np.float32)
    y = (pool[:5] @ rng.normal(size=8)).astype(np.float32)
    mean, covariance = reference.posterior(pool[:5], y, np.eye(8), 25)
    return jlr.condition(MODEL, pool[:5], y), pool, pool @ mean, np.linalg.inv(covariance)


def dense_picks(pool, precision, k, rank, cost=1.0, budget=np.inf, noise_scale=None):
    """Greedy picks in float64. rank(precision, picks so far) gives every row's rank."""
    pool, precision, picks, cost = pool.astype(float), precision.copy(), [], np.broadcast_to(cost, len(pool))
    while (
        len(picks) < k and (free := (cost <= budget - cost[picks].sum()) & ~np.isin(np.arange(len(pool)), picks)).any()
    ):
        picks.append(int(np.where(free, rank(precision, picks), -np.inf).argmax()))
        precision += (
            25 * np.outer(pool[picks[-1]], pool[picks[-1]]) / (1 if noise_scale is None else noise_scale[picks[-1]])
        )
    return picks


@pytest.mark.parametrize(("place", "sign"), [("memory", 1), ("memory", -1), ("disk", 1), ("shards", -1)])
@pytest.mark.slow
def test_upper_bounds_equal_a_dense_replay(problem, place, sign):
    posterior, pool, mean, precision = problem
    selection = PLACES[place](posterior, pool, 40, criterion=UpperBound(2.0, minimize=sign < 0))
    scorer = lambda *both: sign * mean + 2 * np.sqrt(reference.variances(*both))  # noqa: E731
    reference.assert_greedy(selection, pool, precision, 25, scorer=scorer, tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.parametrize(
    ("best", "sign", "costs"), [(1.0, 1, False), (1.0, -1, True), (300.0, 1, False), (300.0, 1, True)]
)
@pytest.mark.long
def test_expected_improvement_equals_a_dense_replay_also_where_it_underflows(dtype, problem, rng, best, sign, costs):
    _, pool, mean, precision = problem
    weights = np.linalg.lstsq(pool.astype(float), mean)[0]
    posterior = jlr.Posterior(MODEL, *(jnp.asarray(a, dtype) for a in (weights, np.linalg.cholesky(precision).T)), True)
    cost = rng.uniform(1, 3, len(pool)) if costs else np.ones(len(pool))

    def rank(precision, picks):
        gap = sign * mean - max([best, *(sign * mean[picks])])
        return log_improvement(gap, np.sqrt(reference.variances(pool, precision))) - np.log(cost)

    criterion = ExpectedImprovement(sign * best, minimize=sign < 0)
    selection = jlr.select(posterior, pool, 15, criterion=criterion, cost=cost if costs else None)
    assert selection.indices.tolist() == dense_picks(pool, precision, 15, rank, cost)
    first = selection.indices[0]
    np.testing.assert_allclose(
        selection.scores[0], np.exp(rank(precision, [])[first]) * cost[first], rtol=1e-4, atol=1e-300
    )


@pytest.mark.parametrize("name", ["bound", "information", "trace", "function", "disk"])
@pytest.mark.slow
def test_costs_a_budget_and_noise_scales(problem, rng, name):
    posterior, pool, mean, precision = problem
    cost, scale = rng.uniform(1, 4, len(pool)).astype(np.float32), rng.uniform(0.5, 20, len(pool)).astype(np.float32)

    def rank(precision, _):
        variance = reference.variances(pool, precision)
        gain = np.square(np.linalg.solve(precision, pool.T)).sum(0) / (scale / 25 + variance)
        scores = {"bound": mean + variance**0.5, "information": np.log1p(25 * variance / scale), "function": variance}
        return scores.get(name, gain) / cost

    plain = lambda posterior, x: jlr.predict(posterior, x).latent_variance  # noqa: E731
    criterion = {"bound": UpperBound(), "information": DOptimal(), "function": plain}.get(name, AOptimal())
    options = {"criterion": criterion, "cost": cost, "budget": 20.0, "noise_scale": scale}
    selection = PLACES.get(name, jlr.select)(posterior, pool, 40, **options)
    assert selection.indices.tolist() == dense_picks(pool, precision, 40, rank, cost, 20, scale)
    assert selection.count == len(selection.scores) < 20


def test_under_jit_and_vmap_the_arrays_end_in_minus_one(problem):
    posterior, pool, *_ = problem

    def job(budget, kappa):
        return jlr.select(posterior, pool[:50], 4, criterion=UpperBound(kappa), cost=np.full(50, 0.1), budget=budget)

    batch = jax.jit(jax.vmap(job))(jnp.array([0.3, 0.05, 9, 9]), jnp.array([1.0, 1, 1, -1]))
    assert batch.count.tolist() == [3, 0, 4, 0] and batch.ok.tolist() == [True, True, True, False]
    assert batch.indices[:2].tolist() == [[*batch.indices[2, :3].tolist(), -1], [-1] * 4]


@pytest.mark.parametrize(
    ("place", "replace"), [("memory", False), ("memory", True), ("disk", False), ("shards", False)]
)
def test_each_of_thompsons_draws_takes_its_best_free_row(problem, rng, place, replace):
    (posterior, pool, *_), key = problem, jax.random.key(1)
    free = rng.random(len(pool)) < 0.9
    selection = PLACES[place](
        posterior, pool, 70, criterion=Thompson(key, minimize=True), mask=free.copy(), replace=replace
    )
    for pick, score, draw in zip(
        np.asarray(selection.indices), selection.scores, np.asarray(jlr.sample(key, posterior, 70)), strict=True
    ):
        assert pick == np.where(free, pool @ draw, np.inf).argmin()
        assert score == pytest.approx(-pool[pick] @ draw, rel=1e-4)
        free[pick] = replace


def test_thompsons_first_pick_follows_each_rows_chance_of_being_best(problem, rng):
    posterior, pool, mean, precision = problem
    rows, keys = pool[10:15], jax.random.split(jax.random.key(0), 4000)
    firsts = jax.vmap(lambda key: jlr.select(posterior, rows, 1, criterion=Thompson(key)).indices[0])(keys)
    draws = rng.multivariate_normal(mean[10:15], rows @ np.linalg.solve(precision, rows.T), 200_000)
    np.testing.assert_allclose(
        np.bincount(firsts, minlength=5) / 4000, np.bincount(draws.argmax(1), minlength=5) / 2e5, atol=0.025
    )


def test_new_settings_do_not_compile_again(problem, compilations):
    posterior, pool, *_ = problem
    for value in (1, 2):
        criteria = UpperBound(value), ExpectedImprovement(value + 0.5), Thompson(jax.random.key(value))
        compilations.clear()
        for criterion in criteria:
            jlr.select(posterior, pool[:40], 2, criterion=criterion)
    assert not compilations


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": Coverage(), "cost": [1, 1]}, "Coverage takes no cost or budget: it chooses a cluster"),
        ({"criterion": Thompson(jax.random.key(0)), "cost": [1, 1]}, "Thompson takes no cost"),
        ({"budget": 3}, "A budget needs cost="),
        ({"cost": [1, 0]}, "cost to be finite and positive; that of row 1"),
        ({"cost": [1]}, r"cost of shape \(2,\)"),
        ({"noise_scale": [np.nan, 1]}, "noise_scale to be finite and positive; that of row 0"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jlr.select(MODEL, [1.0, 2.0], 1, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda requiring: ExpectedImprovement(0.0, requiring=requiring),
        lambda requiring: Hypervolume(MODEL, {0: "maximize"}, [0.0], requiring=requiring),
    ],
    ids=["improvement", "hypervolume"],
)
def test_the_rows_of_a_one_of_are_read_as_the_pool_is(make):
    pool = [1.0, 2.0, 3.0]
    assert jlr.select(MODEL, pool, 1, criterion=make([OneOf([2.0])])).indices.tolist() == [1]
    with pytest.raises(ValueError, match="Expected rows with 1 columns"):
        jlr.select(MODEL, pool, 1, criterion=make([OneOf([[2.0, 1.0]])]))


def test_the_cheaper_of_two_rows_with_a_negative_bound_is_picked():
    belief = jlr.condition(MODEL, [1.0], [-9.0])
    assert jlr.select(belief, [1.0, 1.0], 1, criterion=UpperBound(), cost=[5, 1]).indices[0] == 1


@pytest.mark.slow
def test_a_backtest_takes_its_direction_from_inside_a_wrapper_and_refuses_a_front(rng):
    x = rng.uniform(-1, 1, 60)
    y = x + 0.1 * rng.normal(size=60)
    settings = {"initial": 8, "batch_size": 4, "rounds": 1, "repeats": 2, "test_fraction": 0}
    lowest = jlr.criteria.Constrained(UpperBound(minimize=True), [OneOf(x)])
    result = jlr.diagnostics.backtest(jax.random.key(0), MODEL, x, y, criteria=[lowest], **settings)
    assert (result.best["Constrained"][:, -1] < np.quantile(y, 0.1)).all()
    front = Hypervolume(jlr.condition(MODEL, x, y), {0: "minimize"}, y[:8])
    with pytest.raises(ValueError, match="cannot replay Hypervolume"):
        jlr.diagnostics.backtest(jax.random.key(0), MODEL, x, y, criteria=[front], **settings)


@pytest.mark.filterwarnings("ignore::jaxlinreg.PrecisionWarning")  # the labels have no noise
@pytest.mark.slow
def test_a_backtest_replays_a_search_with_fit(rng):
    x = rng.uniform(-1, 1, (400, 2))
    y = np.square(x - 0.3).sum(1)
    settings = {"initial": 8, "batch_size": 4, "rounds": 3, "repeats": 2, "test_fraction": 0}
    result = jlr.diagnostics.backtest(
        jax.random.key(0), jlr.fit, x, y, criteria=[ExpectedImprovement(0, minimize=True)], **settings
    )
    close(result.best["ExpectedImprovement"][:, -1], [y.min()] * 2)
    order = np.asarray(jax.random.permutation(jax.random.fold_in(jax.random.key(0), 0), 400))
    close(result.best["random"][0], [y[order[:n]].min() for n in result.n_labels])
    assert (
        result.hits["random"][0, -1]
        == (y[order[:20]] <= np.sort(y)[3]).sum()
        < result.hits["ExpectedImprovement"][0, -1]
    )


@pytest.mark.filterwarnings("ignore::jaxlinreg.PrecisionWarning")
@pytest.mark.parametrize("criterion", [UpperBound(), Thompson(jax.random.key(0))], ids=["bound", "draws"])
def test_a_large_offset_in_the_labels_changes_no_pick(criterion):
    pool = np.linspace(0, 1, 101, dtype=np.float32)
    for offset in (0, 101325, 1e6):
        model = jlr.Model(Polynomial(1), alpha=1e6, prior_mean=np.array([offset, 1], np.float32))
        assert jlr.select(model, pool, 3, criterion=criterion).indices.tolist() == [100, 99, 98]


def test_sizes_past_the_limits_and_a_bad_key_are_refused_at_once():
    with pytest.raises(ValueError, match="the limit is 2,147,483,646"):
        jlr.select(MODEL, np.broadcast_to(np.zeros(1), (2**31, 1)), 1)
    with pytest.raises(ValueError, match="Draw them in several batches"):
        jlr.sample(jax.random.key(0), MODEL, 10**10, n_inputs=2)
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        jlr.sample(0, MODEL, 1)
