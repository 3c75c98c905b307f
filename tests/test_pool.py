"""The rows of a pool that `suggest` must not waste a pick on."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr

RNG = np.random.default_rng(0)
X, POOL = RNG.random((40, 2)), RNG.random((500, 2))


def f(x):
    return np.sin(4 * x[:, 0]) + x[:, 1]


Y = f(X) + 0.05 * RNG.normal(size=40)
JOBS = [{"aim": "maximize"}, {}, {"learn_by": "variance"}]


def n_distinct(*tables):
    return len(np.unique(np.concatenate(tables), axis=0))


@pytest.mark.parametrize("job", JOBS, ids=str)
@pytest.mark.parametrize("copies", [1, 10])
def test_no_past_pending_or_picked_run_is_picked_again(job, copies):
    pool = np.tile(np.concatenate([X, POOL]), (copies, 1))
    first = jlr.suggest(X, Y, pool, 6, **job).x
    second = jlr.suggest(X, Y, pool, 6, pending=first, **job).x
    assert n_distinct(X, first, second) == 52


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_copies_come_after_all_other_rows_and_in_turn(job):
    pool = np.concatenate([X[:2], POOL[:3]]).repeat(3, axis=0)
    runs = jlr.suggest(X, Y, pool, 8, **job).indices // 3
    assert sorted(runs[:3]) == [2, 3, 4] and sorted(runs[3:]) == [0, 1, 2, 3, 4]


def test_copies_are_found_on_a_device_and_the_cheapest_is_taken(dtype):
    pool = jnp.asarray(np.tile(np.concatenate([X, POOL]), (8, 1)), dtype)
    cost = np.where(np.arange(len(pool)) // 540 == 5, 1, 1.01)
    new = jlr.suggest(X.astype(dtype), Y, pool, 6, aim="maximize", cost=cost)
    assert n_distinct(X.astype(dtype), new.x) == 46 and (cost[new.indices] == 1).all()


def test_with_replace_a_run_may_be_made_again():
    assert n_distinct(jlr.suggest(X, Y, np.tile(POOL, (2, 1)), 10, aim="maximize", replace=True).x) < 5


def test_the_order_of_the_aims_and_limits_changes_nothing():
    y = {"rough": np.sin(15 * X[:, 0]) * X[:, 1], "smooth": X[:, 1] + X[:, 0]}
    for name, goal in {"aim": ["maximize", "minimize"], "require": [(2, None), (None, -1)]}.items():
        pairs = list(zip(y, goal, strict=True))
        picks = [jlr.suggest(X, y, POOL, 6, **{"aim": "maximize", name: dict(own)}) for own in (pairs, pairs[::-1])]
        np.testing.assert_array_equal(picks[0].indices, picks[1].indices)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_blank_rows_come_last(job):
    pool = POOL.copy()
    pool[:10] = np.nan
    assert jlr.suggest(X, Y, pool, 10, missing="fill", **job).indices.min() >= 10
    assert sorted(jlr.suggest(X, Y, pool[8:14], 6, missing="fill", **job).indices[:4]) == [2, 3, 4, 5]


@pytest.mark.parametrize("job", [*JOBS, {"learn_by": "i-optimal"}], ids=str)
@pytest.mark.parametrize("codes", [[999, -999, 9999, -9999, 999], [2147483647]], ids=str)
def test_codes_for_missing_values_leave_the_picks_and_the_model_of_the_clean_pool(job, codes):
    pool = np.concatenate([POOL, POOL[: len(codes)]])
    rows = np.arange(500, len(pool))
    pool[rows, rows % 2] = codes
    with pytest.warns(jlr.diagnostics.OutlierWarning, match=r"Rows \[500") as caught:
        found = jlr.suggest(X, Y, pool, 6, **job)
        belief = jlr.fit(X, Y, pool=pool)
    assert [warning.message.rows for warning in caught] == [rows.tolist()] * 2
    np.testing.assert_array_equal(found.indices, jlr.suggest(X, Y, POOL, 6, **job).indices)
    np.testing.assert_array_equal(jlr.predict(belief, POOL).mean, jlr.predict(jlr.fit(X, Y, pool=POOL), POOL).mean)


@pytest.mark.parametrize("n", [30, 500, 20_000])
def test_long_tails_sparse_counts_and_log_grids_are_not_taken_for_codes(n):
    rng = np.random.default_rng(n)
    columns = [rng.lognormal(0, 2, n), rng.standard_t(3, n), rng.poisson(0.02, n), 10.0 ** rng.integers(-6, 6, n)]
    pool = np.column_stack(columns)
    with jlr.diagnostics.collecting(jlr.diagnostics.OutlierWarning) as found:
        jlr.fit(pool[:12], rng.normal(size=12), pool=pool)
    assert found == []


def test_a_negative_bound_favours_cheap_rows():
    belief = jlr.condition(jlr.Model(jlr.basis.Polynomial(1), alpha=1e-4, beta=100.0), X, Y - 10)
    cost = np.where(np.arange(500) % 2, 1.0, 20.0)
    picks = np.asarray(jlr.select(belief, POOL, 5, criterion=jlr.criteria.UpperBound(), cost=cost).indices)
    means = np.asarray(jlr.predict(belief, POOL).mean)
    assert (cost[picks] == 1).all() and means[picks].min() > np.quantile(means, 0.9)


@pytest.mark.parametrize("learn_by", ["variance", "i-optimal", "coverage"])
def test_a_named_criterion_keeps_away_from_where_runs_fail(learn_by):
    limits = {} if learn_by != "variance" else {"cost": np.ones(500), "budget": 10}
    new = jlr.suggest(X, np.where(X[:, 0] > 0.6, np.nan, Y), POOL, 10, learn_by=learn_by, **limits)
    assert len(new.x) == 10 and new.x[:, 0].max() < 0.7 and new.chance.min() > 0.4


def test_picks_for_a_rare_class_are_near_its_boundary():
    shares, distances = [], []
    for seed in range(100, 104):
        x = np.random.default_rng(seed).normal(size=(8000, 8))
        picks = jlr.suggest(x[:200], x[:200, 0] > 2, x, 20, aim="classify").x
        shares.append(np.mean(picks[:, 0] > 2))
        distances.append(np.abs(picks[:, 0] - 2))
    assert np.median(distances) < 0.5 and 0.3 < np.mean(shares) < 0.7
