"""The rows of a pool that `suggest` must not waste a pick on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg._runtime.processor import Processor, tracing_for
from jaxlinreg._suggest.domains.pool import PoolDomain

from ...problems import FREE, POOL, Y, suggested

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")

RNG = np.random.default_rng(0)
X, ROWS = RNG.random((40, 2)), RNG.random((500, 2))


def f(x):
    return np.sin(4 * x[:, 0]) + x[:, 1]


LABELS = f(X) + 0.05 * RNG.normal(size=40)
JOBS = [{"aim": "maximize"}, {}, {"learn_by": "variance"}]


def n_distinct(*tables):
    return len(np.unique(np.concatenate(tables), axis=0))


@pytest.mark.parametrize("job", JOBS, ids=str)
@pytest.mark.parametrize("copies", [1, 10])
@pytest.mark.long
def test_no_past_pending_or_picked_run_is_picked_again(job, copies):
    pool = np.tile(np.concatenate([X, ROWS]), (copies, 1))
    first = jlr.suggest(X, LABELS, pool, 6, **job).x
    second = jlr.suggest(X, LABELS, pool, 6, pending=first, **job).x
    assert n_distinct(X, first, second) == 52


@pytest.mark.parametrize("job", JOBS, ids=str)
@pytest.mark.slow
def test_copies_come_after_all_other_rows_and_in_turn(job):
    pool = np.concatenate([X[:2], ROWS[:3]]).repeat(3, axis=0)
    runs = jlr.suggest(X, LABELS, pool, 8, **job).indices // 3
    assert sorted(runs[:3]) == [2, 3, 4] and sorted(runs[3:]) == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_copies_are_found_on_a_device_and_the_cheapest_is_taken(dtype):
    pool = jnp.asarray(np.tile(np.concatenate([X, ROWS]), (8, 1)), dtype)
    cost = np.where(np.arange(len(pool)) // 540 == 5, 1, 1.01)
    new = jlr.suggest(X.astype(dtype), LABELS, pool, 6, aim="maximize", cost=cost)
    assert n_distinct(X.astype(dtype), new.x) == 46 and (cost[new.indices] == 1).all()


def test_with_replace_a_run_may_be_made_again():
    assert n_distinct(jlr.suggest(X, LABELS, np.tile(ROWS, (2, 1)), 10, aim="maximize", replace=True).x) < 5


def test_the_order_of_the_aims_and_limits_changes_nothing():
    y = {"rough": np.sin(15 * X[:, 0]) * X[:, 1], "smooth": X[:, 1] + X[:, 0]}
    for name, goal in {"aim": ["maximize", "minimize"], "require": [(2, None), (None, -1)]}.items():
        pairs = list(zip(y, goal, strict=True))
        picks = [jlr.suggest(X, y, ROWS, 6, **{"aim": "maximize", name: dict(own)}) for own in (pairs, pairs[::-1])]
        np.testing.assert_array_equal(picks[0].indices, picks[1].indices)


@pytest.mark.parametrize("job", JOBS, ids=str)
@pytest.mark.slow
def test_blank_rows_come_last(job):
    pool = ROWS.copy()
    pool[:10] = np.nan
    assert jlr.suggest(X, LABELS, pool, 10, missing="fill", **job).indices.min() >= 10
    assert sorted(jlr.suggest(X, LABELS, pool[8:14], 6, missing="fill", **job).indices[:4]) == [2, 3, 4, 5]


@pytest.mark.parametrize("job", [*JOBS, {"learn_by": "i-optimal"}], ids=str)
@pytest.mark.parametrize("codes", [[999, -999, 9999, -9999, 999], [2147483647]], ids=str)
@pytest.mark.slow
def test_codes_for_missing_values_leave_the_picks_and_the_model_of_the_clean_pool(job, codes):
    pool = np.concatenate([ROWS, ROWS[: len(codes)]])
    rows = np.arange(500, len(pool))
    pool[rows, rows % 2] = codes
    with pytest.warns(jlr.diagnostics.OutlierWarning, match=r"Rows \[500") as caught:
        found = jlr.suggest(X, LABELS, pool, 6, **job)
        belief = jlr.fit(X, LABELS, pool=pool)
    assert [warning.message.rows for warning in caught] == [rows.tolist()] * 2
    np.testing.assert_array_equal(found.indices, jlr.suggest(X, LABELS, ROWS, 6, **job).indices)
    np.testing.assert_array_equal(jlr.predict(belief, ROWS).mean, jlr.predict(jlr.fit(X, LABELS, pool=ROWS), ROWS).mean)


@pytest.mark.parametrize("n", [30, 500, 20_000])
@pytest.mark.slow
def test_long_tails_sparse_counts_and_log_grids_are_not_taken_for_codes(n):
    rng = np.random.default_rng(n)
    columns = [rng.lognormal(0, 2, n), rng.standard_t(3, n), rng.poisson(0.02, n), 10.0 ** rng.integers(-6, 6, n)]
    pool = np.column_stack(columns)
    with jlr.diagnostics.collecting(jlr.diagnostics.OutlierWarning) as found:
        jlr.fit(pool[:12], rng.normal(size=12), pool=pool)
    assert found == []


def test_a_negative_bound_favours_cheap_rows():
    belief = jlr.condition(jlr.Model(jlr.basis.Polynomial(1), alpha=1e-4, beta=100.0), X, LABELS - 10)
    cost = np.where(np.arange(500) % 2, 1.0, 20.0)
    picks = np.asarray(jlr.select(belief, ROWS, 5, criterion=jlr.criteria.UpperBound(), cost=cost).indices)
    means = np.asarray(jlr.predict(belief, ROWS).mean)
    assert (cost[picks] == 1).all() and means[picks].min() > np.quantile(means, 0.9)


@pytest.mark.parametrize("learn_by", ["variance", "i-optimal", "coverage"])
@pytest.mark.slow
def test_a_named_criterion_keeps_away_from_where_runs_fail(learn_by):
    limits = {} if learn_by != "variance" else {"cost": np.ones(500), "budget": 10}
    new = jlr.suggest(X, np.where(X[:, 0] > 0.6, np.nan, LABELS), ROWS, 10, learn_by=learn_by, **limits)
    assert len(new.x) == 10 and new.x[:, 0].max() < 0.7 and new.chance.min() > 0.4


def test_masked_rows_are_never_read():
    y = np.column_stack([Y, Y])[:40]
    y[::2, 0] = y[1::2, 1] = np.nan
    spoilt = np.where(FREE[:, None], POOL, [np.nan, 1e30]).astype(np.float32)
    clean, other = (suggested(y=y, pool=pool, aim="maximize").indices.tolist() for pool in (POOL, spoilt))
    assert clean == other


def test_a_budget_is_kept_to_the_last_unit():
    for cost, budget, count in (
        (1_000_001, 3_000_002, 2),
        (0.1, 0.3, 3),
        (np.float32(0.1), 0.3, 3),
        (10**9 + 1, 3e9, 2),
    ):
        assert len(suggested(cost=np.full(1000, cost), budget=budget).indices) == count
    model = jlr.Model(jlr.basis.Identity())
    assert jlr.select(model, POOL, 5, cost=np.full(1000, 1_000_001), budget=3_000_002).count == 2


def test_corrupt_rows_among_the_picks_are_named():
    pool = 4 + POOL
    pool[[100, 700], 0] = 0, 45
    with pytest.warns(jlr.diagnostics.OutlierWarning, match="2 of the 5 picks are outliers") as caught:
        jlr.suggest(pool[:40], Y[:40], pool, 5, mask=FREE)
    assert sorted(caught[0].message.rows) == [100, 700]


@pytest.mark.long
def test_a_pool_on_a_device_is_never_copied_to_the_host_for_its_categories(rng, monkeypatch):
    pool = np.column_stack([rng.random(50_000), rng.integers(3, size=50_000)]).astype(np.float32)
    y = np.sin(4 * pool[:40, 0]) + (pool[:40, 1] == 1)
    expected = jlr.suggest(pool[:40], y, pool, 5, aim="maximize", categorical=[1]).indices
    lengths, read = [], jlr.tables.Schema.encode
    monkeypatch.setattr(
        jlr.tables.Schema, "encode", lambda own, x, *rest: lengths.append(len(x)) or read(own, x, *rest)
    )
    new = jlr.suggest(pool[:40], y, jax.device_put(pool), 5, aim="maximize", categorical=[1])
    assert new.indices.tolist() == expected.tolist() and isinstance(new.x, jax.Array)
    assert max(lengths, default=0) < len(pool)


@pytest.mark.slow
@pytest.mark.parametrize("n_devices", [1, 4])
def test_an_accelerator_finds_the_copies_and_the_best_rows_that_the_host_does(n_devices, rng):
    mesh = jax.make_mesh((min(n_devices, jax.device_count()),), ("rows",))
    by_rows = jax.NamedSharding(mesh, jax.P("rows"))
    rows = rng.random((600, 2), np.float32)
    with_a_copy = np.concatenate([rows[:-1], rows[:1]])
    everything, all_but_one = np.ones(600, bool), np.arange(600) > 0
    jobs = [(rows, everything, X), (rows, everything, rows[5:7]), (with_a_copy, everything, X)]
    jobs += [(with_a_copy, all_but_one, np.tile(X, (2, 1))), (rows, all_but_one, rows[:1])]
    with tracing_for(Processor.ACCELERATOR):
        pools = [
            PoolDomain.of(jax.device_put(pool, by_rows), jlr.tables.Schema.of(pool), 5, 0, mask=mask, runs=[done])
            for pool, mask, done in jobs
        ]
        assert [pool.eligible.duplicates is not None for pool in pools] == [False, True, True, False, False]
        ranks = np.append([np.inf, np.nan, -np.inf], rng.normal(size=597)).astype(np.float32)
        best = pools[-1].eligible.best_of_all(jax.device_put(ranks, by_rows), 50)
    assert best.tolist() == sorted(3 + np.argsort(-ranks[3:])[:50])


@pytest.mark.parametrize("runs_dtype, pool_dtype", [(np.float32, np.float64), (np.float64, np.float32)])
def test_runs_in_another_precision_than_the_pool_count_as_copies(runs_dtype, pool_dtype):
    pool = np.concatenate([X, ROWS[:3]]).astype(pool_dtype)
    assert sorted(jlr.suggest(X.astype(runs_dtype), LABELS, pool, 3, aim="maximize").indices) == [40, 41, 42]


@pytest.mark.slow
def test_timestamps_that_one_table_has_lost_to_float32_are_refused_and_otherwise_told_apart():
    x, pool = ({"size": rows[:, 1], "time": 1.7e9 + 1000 * rows[:, 0]} for rows in (X, ROWS))
    rounded = jax.device_put(np.column_stack(list(pool.values())))
    with pytest.raises(ValueError, match="The pool holds column 'time' in float32"):
        jlr.suggest(x, LABELS, rounded, 5, aim="maximize")
    with pytest.raises(ValueError, match="x holds column 'time' in float32"):
        jlr.suggest(x | {"time": x["time"].astype(np.float32)}, LABELS, pool, 5, aim="maximize")
    times = 1.7e9 + np.arange(200.0)
    new = jlr.suggest(times[::10], -np.square(times[::10] - times[95]), times, 5, aim="maximize")
    assert np.abs(new.indices - 95).max() < 10
