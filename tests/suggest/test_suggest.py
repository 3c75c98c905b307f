"""suggest on pools, at any size and in any units."""

import io
import sys
import threading
import time
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.spatial.distance import cdist

import jaxlinreg as jlr

from .. import reference
from ..problems import FREE, POOL, Y, bowl, suggested, wavy

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.parametrize(("aim", "sign"), [("maximize", 1), ("minimize", -1)])
@pytest.mark.parametrize("k", [5, 40])
@pytest.mark.slow
def test_a_search_finds_the_best_rows_and_reports_in_the_labels_units(aim, sign, k):
    y = 100 + 20 * sign * Y
    new = suggested(k, y, aim=aim)
    assert len(set(new.indices)) == k and FREE[new.indices].all() and (new.x == POOL[new.indices]).all()
    assert bowl(new.x).max() > np.quantile(bowl(POOL), 0.995) and np.median(bowl(new.x)) > np.quantile(Y, 0.9)
    assert (new.low < new.prediction).all() and (new.prediction < new.high).all()
    assert np.mean((new.low < y[new.indices]) & (y[new.indices] < new.high)) >= 0.8
    assert np.median(np.abs(new.prediction - y[new.indices])) < 0.5


def test_the_belief_and_the_criterion_that_it_returns_agree_on_its_first_pick():
    new = suggested(aim="maximize", sharpen=False)
    scores = np.asarray(jlr.score(new.belief, POOL, criterion=new.criterion))
    assert [new.scores[0], scores[new.indices[0]]] == pytest.approx([scores[FREE].max()] * 2, rel=0.05)
    np.testing.assert_allclose(new.prediction, jlr.predict(new.belief, new.x).mean, atol=4e-3)
    assert [int(line.split()[0]) for line in repr(new).splitlines()[2:]] == new.indices.tolist()


def test_with_no_labels_the_picks_spread_evenly():
    new = jlr.suggest([], [], POOL, 16)
    at_random = [cdist(POOL, POOL[i : i + 16]).min(1).max() for i in range(0, 800, 16)]
    assert cdist(POOL, new.x).min(1).max() < min(at_random) and np.isnan(new.prediction).all()
    later = jlr.suggest(POOL[:0], Y[:0], POOL, 16, aim="maximize", pending=new.x)
    assert cdist(later.x, new.x).min() > 0.05


def test_costs_a_budget_and_quotas(rng):
    cost, groups = np.where(POOL[:, 0] > 0.7, 30.0, 1.0), np.array(["a", "b", "c", "d"])[(4 * POOL[:, 1]).astype(int)]
    cheap = suggested(aim="maximize", cost=cost, budget=3.5)
    assert len(cheap.indices) == len(cheap.prediction) == 3 and (cheap.x[:, 0] <= 0.7).all()
    assert len(suggested(aim="maximize", cost=cost, budget=0.5).x) == 0
    assert sorted(groups[suggested(4, aim="maximize", groups=groups, per_group=1).indices]) == list("abcd")


@pytest.mark.parametrize("form", ["npy", "zarr", "hdf5"])
def test_a_pool_on_disk_gives_the_same_picks(saved_as, form):
    new = suggested(pool=saved_as(form, POOL), aim="maximize")
    np.testing.assert_array_equal(new.x, POOL[suggested(aim="maximize").indices])


def test_every_form_of_a_pool_gives_the_same_picks_in_its_own_form():
    expected = suggested(aim="maximize").indices
    for pool in (jax.device_put(POOL), sparse.coo_array(POOL)):
        new = suggested(pool=pool, aim="maximize")
        np.testing.assert_array_equal(new.x.toarray() if sparse.issparse(new.x) else new.x, POOL[expected])
    frame = pd.DataFrame({"note": "x", "v": POOL[:, 1], "u": POOL[:, 0]}, index=np.arange(1000) + 7)
    new = jlr.suggest(frame[["u", "v"]][:40], {"y": Y[:40]}, frame, 5, aim={"y": "maximize"}, mask=FREE)
    assert new.x.equals(frame.iloc[expected]) and new.prediction.shape == (5, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"aim": "maximise"}, ValueError, "Expected an aim of"),
        ({"aim": {"yield": "maximize"}}, ValueError, "aim names the output 'yield', which y lacks"),
        ({"require": {1: (0, 1)}}, ValueError, "require names the output 1"),
        ({"require": {0: (1, 0)}}, ValueError, "low < high"),
        ({"k": 961}, ValueError, "k=961 picks, but only 960 rows"),
        ({"k": 0}, ValueError, "k >= 1"),
        ({"mask": [True]}, ValueError, r"mask of shape \(1000,\)"),
        ({"budget": 3}, ValueError, "A budget needs cost="),
        ({"cost": POOL[:, 0] - 0.5}, ValueError, "finite and positive; that of row 4"),
        ({"groups": np.arange(1000) % 2, "per_group": 2}, ValueError, "k=5 picks, but the quota.*only 4"),
        ({"pool": np.where(np.arange(1000)[:, None] == 77, np.nan, POOL)}, ValueError, "Row 77 of the pool"),
        ({"pool": POOL[:, :1]}, ValueError, "pool with 2 columns"),
        ({"pending": [[np.nan, 1]]}, ValueError, "Row 0 of pending"),
        ({"y": Y[:39]}, ValueError, r"y of shape \(40,\)"),
        ({"y": np.array(["high", "low"] * 20), "aim": "maximize"}, TypeError, "Labels must be numbers"),
        ({"model": "cubic"}, ValueError, "for model; got 'cubic'"),
        ({"learn_by": "luck"}, ValueError, "for learn_by; got 'luck'"),
        ({"key": 0}, TypeError, r"jax\.random\.key"),
    ],
)
def test_bad_input_names_its_cause_before_any_tuning(options, error, message):
    stages = []
    with jlr.diagnostics.listening(lambda *note: stages.append(note)), pytest.raises(error, match=message):
        suggested(**options)
    assert stages == []


@pytest.mark.parametrize("terminal", [False, True])
def test_long_work_shows_progress_only_on_a_terminal(monkeypatch, terminal):
    screen, recipe = io.StringIO(), sys.modules["jaxlinreg._suggest.suggest"]
    build = recipe.build_acquisition
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("jaxlinreg._runtime.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr(recipe, "build_acquisition", lambda *parts: time.sleep(0.4) or build(*parts))
    suggested()
    assert ("Tuning" in screen.getvalue()) == terminal == screen.getvalue().endswith(" \r")


def test_select_warns_of_a_batch_that_outgrows_fits_model():
    belief = jlr.fit(POOL[:40], Y[:40], pool=POOL).to_weights()
    with pytest.warns(jlr.AssumptionWarning, match=f"400 picks for a model with {len(belief.mean)} features.*suggest"):
        jlr.select(belief, POOL, 400)


def dense_posterior(new, x, y, asked):
    """The mean and the covariance of the process that a belief's hyperparameters describe, and its noise."""
    model = new.belief.model
    kernel, noise, n = reference.default_kernel(model, np.concatenate([x, asked])), 1 / float(model.beta), len(x)
    gain = np.linalg.solve(kernel[:n, :n] + noise * np.eye(n), kernel[:n, n:])
    return y.mean() + (y - y.mean()) @ gain, kernel[n:, n:] - kernel[n:, :n] @ gain, noise


@pytest.mark.numerical
@pytest.mark.parametrize("aim", ["learn", "maximize"])
@pytest.mark.long
def test_picks_are_greedy_under_the_exact_process_far_past_its_features(dtype, rng, aim):
    x, pool = rng.random((20, 2)).astype(dtype), POOL.astype(dtype)
    y = (wavy(x) + 0.2 * rng.normal(size=20)).astype(dtype)
    new = jlr.suggest(x, y, pool, 400, aim=aim, sharpen=False)
    mean, covariance, noise = dense_posterior(new, x, y, np.concatenate([pool, x]))
    best, mean, covariance, free = mean[1000:].max(), mean[:1000], covariance[:1000, :1000], np.ones(1000, bool)
    for number, pick in enumerate(new.indices):
        deviation = np.sqrt(covariance.diagonal())
        best -= (number > 0) * (1 - 2 ** (-1 / 8)) * max(best - mean[free].max(), 0)
        z = (mean - best) / deviation
        scores = deviation * (z * stats.norm.cdf(z) + stats.norm.pdf(z))
        if aim == "learn":
            scores = np.square(covariance).sum(1) / (deviation**2 + noise)
        assert free[pick] and scores[pick] > 0.97 * scores[free].max()
        covariance = covariance - np.outer(covariance[pick], covariance[pick]) / (covariance[pick, pick] + noise)
        free[pick], best = False, max(best, mean[pick])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("aim", ["learn", "maximize"])
@pytest.mark.long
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
@pytest.mark.slow
def test_one_more_label_moves_the_predictions_by_a_part_of_a_deviation(rng, n):
    y = wavy(POOL) + 0.1 * rng.normal(size=1000)
    before, after = (jlr.suggest(POOL[:count], y[:count], POOL, 5).belief for count in (n, n + 1))
    found = jlr.predict(before, POOL)
    assert np.std((jlr.predict(after, POOL).mean - found.mean) / np.sqrt(found.variance)) < 0.25


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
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


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_learn_by_works_or_is_refused_in_its_own_terms():
    new = suggested(400, learn_by="variance")
    assert len(set(new.indices)) == 400 and "variance, as asked" in str(new.strategy)
    limited = suggested(y=np.column_stack([Y, POOL[:, 0]]), learn_by="coverage", require={1: (0.5, None)})
    assert (limited.x[:, 0] > 0.49).all()
    with pytest.raises(ValueError, match='learn_by="coverage" takes no cost'):
        suggested(learn_by="coverage", cost=np.ones(1000))
    with pytest.raises(ValueError, match='learn_by=.variance. is for aim="learn"'):
        suggested(learn_by="variance", aim="maximize")


def test_threads_leave_the_warning_filters_alone():
    before, found = suggested(aim="maximize").indices.tolist(), []
    filters = list(warnings.filters)
    threads = [threading.Thread(target=lambda: found.append(suggested(aim="maximize").indices.tolist())) for _ in "abc"]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert found == [before] * 3 and warnings.filters == filters


def test_picks_to_learn_go_where_the_function_is_hard():
    y = np.where(POOL[:, 0] > 0.7, np.sin(25 * POOL[:, 1]), 0) + 0.01 * Y
    assert np.mean(jlr.suggest(POOL[:200], y[:200], POOL[200:], 60).x[:, 0] > 0.6) > 0.65
