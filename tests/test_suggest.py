"""jlr.suggest on pools. Most tests share one shape of problem, and so its compiled programs."""

import io
import sys
import time

import h5py
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import jaxlinreg as jlr
from benchmarks import campaigns
from jaxlinreg._recipes import scale

from . import reference

POOL = np.random.default_rng(0).random((1000, 2), np.float32)
FREE = np.arange(1000) >= 40


def bowl(x):
    return 3 - 4 * np.square(x - [0.7, 0.3]).sum(1)


Y = (bowl(POOL) + 0.01 * np.random.default_rng(1).normal(size=1000)).astype(np.float32)


def suggested(k=5, y=Y, pool=POOL, **options):
    return jlr.suggest(POOL[:40], y[:40], pool, k, **{"mask": FREE, **options})


@pytest.mark.parametrize(("aim", "sign"), [("maximize", 1), ("minimize", -1)])
@pytest.mark.parametrize("k", [5, 40])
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
    assert "indices=i64[5]" in repr(new)


def test_the_evidence_bends_labels_that_span_decades_and_leaves_a_noisy_bowl_alone():
    for y, is_sharpened in ((-np.exp(-8 * Y), True), (Y, False)):
        chosen, forced, other = (
            jlr.predict(suggested(y=y, aim="maximize", sharpen=flag).belief, POOL).mean
            for flag in (None, is_sharpened, not is_sharpened)
        )
        assert np.std(chosen - forced) < 0.5 * np.std(chosen - other)


def test_a_value_to_hit():
    assert np.abs(bowl(suggested(aim=2.0).x) - 2).max() < 0.05
    assert np.median(np.abs(bowl(suggested(40, aim=2.0).x) - 2)) < 0.08


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [1e27, np.inf, np.nan])
def test_a_search_goes_on_past_failed_runs_and_keeps_away(bad):
    # Without them, the best rows would be in the corner that fails.
    y = np.where(POOL.sum(1) > 1.4, bad, -POOL.sum(1)).astype(np.float32)
    sums = suggested(y=y, aim="minimize").x.sum(1)
    assert 1.1 < np.median(sums) < 1.5
    failed = suggested(y=np.where(np.isnan(y) | (y > 0), np.nan, y))
    assert np.isfinite(failed.prediction).all()


@pytest.mark.parametrize("bend", [-14, -2, 0, 2, 14])
def test_a_scale_rises_can_be_undone_and_has_the_slope_that_it_says(bend):
    own, labels = scale.Scale(3.0, 10.0, bend), np.linspace(-5, 20, 52)
    assert (np.diff(values := own.forward(labels)) > 0).all()
    np.testing.assert_allclose(own.back(values), labels, rtol=1e-6)
    np.testing.assert_allclose(own.slope(labels), (own.forward(labels + 1e-6) - values) / 1e-6, rtol=1e-3)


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


def test_several_aims_spread_along_the_front_and_limits_hold():
    y = pd.DataFrame({"near": bowl(POOL), "far": np.square(POOL - [0.2, 0.8]).sum(1), "x": POOL[:, 0]})
    aim = {"near": "maximize", "far": "minimize"}
    # The front is the segment between the two optima.
    for k in (5, 40):
        x = suggested(k, y, aim=aim).x
        assert np.quantile(np.abs(x.sum(1) - 1), 0.8) < 0.12 and np.ptp(x[:, 0]) > 0.25
    limited = suggested(y=y.drop(columns="far"), aim="maximize", require={"x": (0.3, 0.5)})
    assert (limited.chance > 0.2).all() and limited.scores.argmax() == 0
    assert limited.prediction.shape == (5, 2) and 0.4 < limited.x[0, 0] < 0.51
    learnt = suggested(y=y.drop(columns="far"), require={"x": (0.3, 0.5)})
    assert (np.abs(learnt.x[:, 0] - 0.4) < 0.11).all()


def test_with_no_feasible_run_the_likeliest_come_first():
    x = np.array([[0.1, 0.1], [0.1, 0.5], [0.5, 0.1], [0.5, 0.5], [0.3, 0.3], [0.2, 0.4]])
    y = {"y": [-0.21, -0.6, -0.59, -1.01, -0.6, -0.61], "g": [0.2, 0.61, 0.6, 0.99, 0.59, 0.6]}
    pool = np.array([[0.3, 1], [1, 0.3], [0, 1], [1, 1], [0.9, 0.9]])
    new = jlr.suggest(x, y, pool, 5, aim={"y": "maximize"}, require={"g": (1.6, None)})
    assert new.indices[:2].tolist() == [3, 4] and new.indices[-1] == 2


def test_every_form_of_a_pool_gives_the_same_picks_in_its_own_form(tmp_path):
    expected = suggested(aim="maximize").indices
    np.save(tmp_path / "pool.npy", POOL)
    with h5py.File(tmp_path / "pool.h5", "w") as file:
        on_disk = np.load(tmp_path / "pool.npy", mmap_mode="r"), file.create_dataset("pool", data=POOL)
        for pool in (*on_disk, jax.device_put(POOL), sparse.coo_array(POOL)):
            new = suggested(pool=pool, aim="maximize")
            np.testing.assert_array_equal(new.x.toarray() if sparse.issparse(new.x) else new.x, POOL[expected])
    frame = pd.DataFrame({"note": "x", "v": POOL[:, 1], "u": POOL[:, 0]}, index=np.arange(1000) + 7)
    new = jlr.suggest(frame[["u", "v"]][:40], {"y": Y[:40]}, frame, 5, aim={"y": "maximize"}, mask=FREE)
    assert new.x.equals(frame.iloc[expected]) and new.prediction.shape == (5, 1)


def test_a_large_pool_is_sampled_or_shortlisted_within_its_limits(rng):
    pool = rng.random((8000, 2), np.float32)
    groups, mask = np.minimum(np.arange(8000) // 10, 5), pool[:, 0] < 0.8
    for aim in ("learn", 2.5):
        new = suggested(6, pool=pool, aim=aim, mask=mask, groups=groups, per_group=1)
        assert sorted(groups[new.indices]) == list(range(6)) and mask[new.indices].all()
        assert (new.x == pool[new.indices]).all()
    assert np.abs(bowl(suggested(pool=pool, mask=None, aim=2.5).x) - 2.5).max() < 0.05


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
    screen, recipe = io.StringIO(), sys.modules["jaxlinreg._recipes.suggest"]
    choice = recipe.Choice
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("jaxlinreg._runtime.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr(recipe, "Choice", lambda *parts: time.sleep(0.4) or choice(*parts))
    suggested()
    assert ("Tuning" in screen.getvalue()) == terminal == screen.getvalue().endswith(" \r")


def test_select_warns_of_a_batch_that_outgrows_fits_model():
    belief = jlr.fit(POOL[:40], Y[:40], pool=POOL).to_weights()
    with pytest.warns(jlr.AssumptionWarning, match=f"400 picks for a model with {len(belief.mean)} features.*suggest"):
        jlr.select(belief, POOL, 400)


def test_a_real_protein_campaign_finds_far_more_than_random_picks_would():
    table = campaigns.load("gb1", reference.shared("data"))
    part = campaigns.Table(table.x[:25_000], table.y[:25_000], table.categorical)
    labels = campaigns._campaign(part, campaigns.Suggested, 0, 96, 96, 2)
    assert (labels >= np.sort(part.y)[-100]).sum() > 8  # as many random variants hold 1 of the best hundred


def test_a_large_batch_of_categories_does_not_take_rare_good_runs_for_noise(rng):
    pool = np.indices((8,) * 4).reshape(4, -1).T
    x = pool[rng.permutation(len(pool))[:100]]
    y = 0.01 * rng.normal(size=100)
    y[:2] = 1
    new = jlr.suggest(x, y, pool, 40, aim="maximize", categorical=range(4))
    np.testing.assert_allclose(jlr.predict(new.belief, x[:2]).mean, 1, atol=0.05)
    assert (new.x[:, None] == x[:2]).any(1).mean() > 0.6  # random rows would take 0.23 of their levels from those runs
