"""What must hold of `fit` and `suggest` at any size, in any units, and on either side of each limit."""

import dataclasses
import pickle
import sys
import threading
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

import jaxlinreg as jlr
from benchmarks import campaigns, sweeps

from . import reference
from .test_suggest import FREE, POOL, Y, bowl, suggested

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


def wavy(x):
    return np.sin(5 * x[:, 0]) * np.cos(4 * x[:, 1]) + np.sin(3 * x.sum(1))


def error_and_coverage(posterior, x, y):
    found = jlr.predict(posterior, x)
    miss = np.asarray(found.mean) - y
    return np.sqrt(np.mean(miss**2)), np.mean(np.abs(miss) < 1.96 * np.sqrt(found.variance))


def dense_posterior(new, x, y, asked):
    """The mean and the covariance of the process that a belief's hyperparameters describe, and its noise."""
    model = new.belief.model
    kernel, noise, n = reference.default_kernel(model, np.concatenate([x, asked])), 1 / float(model.beta), len(x)
    gain = np.linalg.solve(kernel[:n, :n] + noise * np.eye(n), kernel[:n, n:])
    return y.mean() + (y - y.mean()) @ gain, kernel[n:, n:] - kernel[n:, :n] @ gain, noise


@pytest.mark.numerical
@pytest.mark.parametrize("aim", ["learn", "maximize"])
def test_picks_are_greedy_under_the_exact_process_far_past_its_features(dtype, rng, aim):
    x, pool = rng.random((20, 2)).astype(dtype), POOL.astype(dtype)
    y = (wavy(x) + 0.2 * rng.normal(size=20)).astype(dtype)
    new = jlr.suggest(x, y, pool, 400, aim=aim, sharpen=False)
    mean, covariance, noise = dense_posterior(new, x, y, np.concatenate([pool, x]))
    best, mean, covariance, free = mean[1000:].max(), mean[:1000], covariance[:1000, :1000], np.ones(1000, bool)
    for pick in new.indices:
        deviation = np.sqrt(covariance.diagonal())
        z = (mean - min(best, mean[free].max())) / deviation
        scores = deviation * (z * stats.norm.cdf(z) + stats.norm.pdf(z))
        if aim == "learn":
            scores = np.square(covariance).sum(1) / (deviation**2 + noise)
        assert free[pick] and scores[pick] > 0.97 * scores[free].max()
        covariance = covariance - np.outer(covariance[pick], covariance[pick]) / (covariance[pick, pick] + noise)
        free[pick], best = False, max(best, mean[pick])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("aim", ["learn", "maximize"])
def test_units_a_constant_column_and_one_more_pick_change_no_pick(seed, aim):
    rng = np.random.default_rng(seed)
    pool, k = rng.random((1000, 2)), int(rng.choice([4, 32, 64]))
    y = wavy(pool[:40]) + 0.1 * rng.normal(size=40)

    def picks(pool=pool, y=y, k=k, **options):
        return jlr.suggest(pool[:40], y, pool, k, aim=aim, mask=FREE, **options).indices.tolist()

    expected = picks()
    assert picks(k=k + 1)[:k] == picks(cost=np.full(1000, 1e-40)) == expected
    assert picks(pool=np.column_stack([pool, np.full(1000, 7.0)])) == expected
    # Rounding may swap two rows that all but tie, and the later picks then differ.
    assert picks(y=1e8 + y)[:4] == picks(pool=pool * [1e-35, 1])[:4] == expected[:4]


@pytest.mark.parametrize("n", [64, 256])
def test_one_more_label_moves_the_predictions_by_a_part_of_a_deviation(rng, n):
    y = wavy(POOL) + 0.1 * rng.normal(size=1000)
    before, after = (jlr.suggest(POOL[:count], y[:count], POOL, 5).belief for count in (n, n + 1))
    found = jlr.predict(before, POOL)
    assert np.std((jlr.predict(after, POOL).mean - found.mean) / np.sqrt(found.variance)) < 0.25


def test_rare_good_runs_get_the_same_predictions_for_any_k_or_a_constant_column(rng):
    pool = np.indices((8,) * 4).reshape(4, -1).T[rng.permutation(4096)[:1000]]
    y = np.append([1, 1], 0.01 * rng.normal(size=98))
    wider = np.column_stack([pool, np.ones(1000)])
    found = [
        jlr.suggest(own[:100], y, own, k, aim="maximize", categorical=range(4)).prediction[:32]
        for own, k in ((pool, 32), (pool, 33), (wider, 33))
    ]
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_absurd_labels_change_next_to_nothing(seed):
    rng = np.random.default_rng(seed)
    x, pool = rng.uniform(-1, 1, (35, 2)), 2 * POOL - 1
    y = np.square(x - [-0.4, 0.2]).sum(1)
    y[np.argsort(y)[-2:]] = 1e19, np.nan
    assert np.abs(jlr.suggest(x, y, pool, 4, aim="minimize").x - [-0.4, 0.2]).max() < 0.25
    sparse = np.maximum(np.append(bowl(POOL[:40]), 0) - 2.7, 0)
    sparse[40] = -999
    new = jlr.suggest(np.vstack([POOL[:40], [0, 1]]), sparse, POOL, 4, aim="maximize", mask=FREE)
    assert np.median(bowl(new.x)) > 2.9 and "count as failed" in str(new.strategy)


def test_intervals_cover_the_picks_of_a_log_normal_response():
    covered = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        y, rows = np.exp(bowl(POOL) + 0.3 * rng.normal(size=1000)), rng.permutation(1000)[:30]
        new = jlr.suggest(POOL[rows], y[rows], POOL, 4, aim="maximize", mask=~np.isin(np.arange(1000), rows))
        covered += list((new.low < y[new.indices]) & (y[new.indices] < new.high))
    assert np.mean(covered) >= 0.85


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


@pytest.mark.filterwarnings("error")
def test_learn_by_works_or_is_refused_in_its_own_terms():
    new = suggested(400, learn_by="variance")
    assert len(set(new.indices)) == 400 and "variance, as asked" in str(new.strategy)
    limited = suggested(y=np.column_stack([Y, POOL[:, 0]]), learn_by="coverage", require={1: (0.5, None)})
    assert (limited.x[:, 0] > 0.49).all()
    with pytest.raises(ValueError, match='learn_by="coverage" takes no cost'):
        suggested(learn_by="coverage", cost=np.ones(1000))
    with pytest.raises(ValueError, match='learn_by=.variance. is for aim="learn"'):
        suggested(learn_by="variance", aim="maximize")


def test_a_shortlist_holds_the_best_rows_of_a_large_pool_wherever_it_is(rng):
    pool = rng.random((60_000, 2), np.float32)
    new = suggested(40, pool=pool, mask=None, aim="maximize")
    assert np.median(bowl(new.x)) > np.quantile(bowl(pool), 0.99) and "most promising" in str(new.strategy)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    sharded = jax.device_put(pool, jax.NamedSharding(mesh, jax.P("rows")))
    again = suggested(40, pool=sharded, mask=None, aim="maximize")
    assert isinstance(again.x, jax.Array) and again.indices.tolist() == new.indices.tolist()


def test_a_sample_is_fair_to_a_pool_that_was_drawn_with_the_same_seed():
    pool = np.random.default_rng(0).random(8000)
    assert np.histogram(jlr.suggest([], [], pool, 20).x, 4, (0, 1))[0].min() >= 4


def test_a_batch_of_several_rounds_stays_spread_where_little_but_rounding_is_left(rng):
    pool = rng.random((3000, 2), np.float32)
    new = suggested(1100, pool=pool, mask=None)
    assert len(set(new.indices)) == 1100 and np.histogram2d(*new.x[1024:].T, 2)[0].min() > 5


def test_past_the_limit_of_a_process_the_nearest_labels_stand_for_them_all(monkeypatch, rng):
    y = (bowl(POOL) + 0.1 * rng.normal(size=1000)).astype(np.float32)
    exact = jlr.suggest(POOL[:250], y[:250], POOL[250:], 20, aim="maximize")
    for limit, shared in ((249, 15), (64, 5)):
        monkeypatch.setattr(sys.modules["jaxlinreg._recipes.suggest"], "PROCESS_ROWS", limit)
        new = jlr.suggest(POOL[:250], y[:250], POOL[250:], 20, aim="maximize")
        assert len({*new.indices} & {*exact.indices}) >= shared
        assert (new.low < bowl(new.x)).all() and (bowl(new.x) < new.high).all()


@pytest.mark.numerical
def test_intervals_stay_honest_where_labels_are_not_centres(rng):
    x = rng.random((2000, 4), np.float32)
    y = (wavy(x) + np.sin(6 * x[:, 2] * x[:, 3]) + 0.05 * rng.normal(size=2000)).astype(np.float32)
    first = jlr.fit(x[:100], y[:100], pool=x)
    more = jlr.condition(first, x[100:1000], y[100:1000])
    few_centres = jlr.fit(x[:250], y[:250], pool=x, n_centers=180)
    found = [error_and_coverage(own, x[1000:], y[1000:]) for own in (first, more, few_centres)]
    (error, *others), coverages = zip(*found, strict=True)
    assert max(others) < 0.85 * error and min(coverages) > 0.9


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


def test_past_the_rows_that_are_factored_the_mean_is_still_the_exact_one(rng):
    x = rng.random((1700, 3))
    y = wavy(x) + 0.1 * rng.normal(size=1700)
    exact, solved = (jlr.fit(x[:700], y[:700], n_centers=count) for count in (700, 200))
    difference = jlr.predict_mean(solved, x[700:]) - jlr.predict_mean(exact, x[700:])
    assert np.abs(difference).max() < 0.01
    assert 0.9 < error_and_coverage(solved, x[700:], y[700:])[1] < 0.99


@pytest.mark.numerical
@pytest.mark.slow
def test_fit_is_as_good_as_an_exact_process_near_a_thousand_labels():
    (row,) = sweeps.accuracy(0, [reference.shared("data/large/kin40k.csv.gz")], [(900, 1024)])
    assert row["error"] < 1.05 and 0.9 < row["coverage"] < 0.99


@pytest.mark.slow
def test_the_long_tail_of_a_skewed_input_does_not_send_the_line_far_off():
    (row,) = sweeps.accuracy(9, [reference.shared("data/large/casp.csv.gz")], [(184, 185)])
    assert row["error"] < 1.05


@pytest.mark.slow
def test_intervals_allow_for_many_widths_that_were_tuned_on_few_labels():
    table, pool, test = sweeps.split(reference.shared("data/large/pol.csv.gz"), 0)
    fits = [jlr.fit(table.x[rows], table.y[rows], pool=table.x[test]) for rows in pool[:1200].reshape(8, 150)]
    coverages = [error_and_coverage(fit, table.x[test], table.y[test])[1] for fit in fits]
    assert 0.93 < np.mean(coverages) < 0.97


@pytest.mark.slow
def test_data_with_next_to_no_noise_are_fitted_in_float64_and_warned_of_in_float32():
    table = campaigns.load("naval", reference.shared("data"))
    order = np.random.default_rng(0).permutation(len(table.y))
    table = campaigns.Table(table.x[order], table.y[order])
    with pytest.warns(jlr.PrecisionWarning, match="jax_enable_x64"):
        jlr.fit(table.x[:130], table.y[:130], pool=table.x)
    losses = []
    for rows in np.arange(120).reshape(4, 30):
        with jax.enable_x64(True):
            found = jlr.predict(jlr.fit(table.x[rows], table.y[rows], pool=table.x), table.x[-200:])
        ours = np.asarray(found.mean), np.sqrt(np.asarray(found.variance))
        exact = campaigns.ReferenceGP(table, rows).predict(np.arange(-200, 0))
        losses.append([-stats.norm.logpdf(table.y[-200:], *each).mean() for each in (ours, exact)])
    assert np.subtract(*np.mean(losses, axis=0)) < 0.5


def test_it_runs_where_a_tpu_is_the_only_device(monkeypatch):
    expected = suggested(aim="maximize")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "devices", None)
    assert bowl(suggested(aim="maximize").x).max() == pytest.approx(bowl(expected.x).max(), abs=0.01)


def test_an_additive_column_only_shifts(rng):
    pool = pd.DataFrame({"u": POOL[:, 0], "v": POOL[:, 1], "day": rng.choice(["mon", "tue"], 1000)})
    new = jlr.suggest(pool[:40], Y[:40] + 5 * (pool.day[:40] == "tue"), pool, 5, additive=["day"])
    monday, tuesday = (jlr.predict(new.belief, pool.assign(day=day)).mean for day in ("mon", "tue"))
    np.testing.assert_allclose(tuesday - monday, 5, atol=0.05)


def test_a_suggestion_explains_itself_and_can_be_pickled_or_read_under_jit():
    new = suggested(y=Y + 0.1 * np.sin(np.arange(len(Y)) ** 2), aim="maximize")
    assert [line.split(":")[0] for line in str(new.strategy).splitlines()[:4]] == [
        "Scale",
        "Model",
        "Criterion",
        "Shortlist",
    ]
    mean = jax.jit(lambda x: jlr.predict(new.belief, x).mean)(POOL[:3])
    copy = pickle.loads(pickle.dumps(dataclasses.replace(new, x=None)))
    np.testing.assert_allclose(jlr.predict(copy.belief, POOL[:3]).mean, mean, rtol=1e-3)
    assert copy.strategy == new.strategy and copy.gain == new.gain


def test_threads_leave_the_warning_filters_alone():
    before, found = suggested(aim="maximize").indices.tolist(), []
    filters = list(warnings.filters)
    threads = [threading.Thread(target=lambda: found.append(suggested(aim="maximize").indices.tolist())) for _ in "abc"]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert found == [before] * 3 and warnings.filters == filters


def test_a_late_batch_takes_the_good_rows_that_are_left_where_the_labels_crowd_at_the_top():
    x, value, y = sweeps.make_problem(2, 100_000)
    order = np.argsort(-value)
    done = np.union1d(np.arange(200), order[:1000:2])
    new = jlr.suggest(x[done], y[done], x, 256, aim="maximize", mask=sweeps.not_in(done, len(x)))
    assert np.isin(new.indices, order[:2000]).mean() > 0.7
