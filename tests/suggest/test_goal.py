"""Aims, limits and failed runs."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxlinreg as jlr

from ..problems import POOL, SQUARE, bowl, limited, points, suggested

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.slow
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


@pytest.mark.long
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


@pytest.mark.slow
def test_labels_that_lie_on_a_limit_keep_it():
    x = np.arange(20.0)
    y = {"speed": x, "defects": 1.0 * (x > 12)}
    new = jlr.suggest(x, y, x + 0.5, 2, aim={"speed": "maximize"}, require={"defects": (None, 0)})
    assert new.best.x == 12


@pytest.mark.slow
def test_picks_spread_along_a_front():
    largest_shares = []
    for rng in map(np.random.default_rng, range(4)):
        x, pool = rng.uniform(0, 10, (30, 2)), rng.uniform(0, 10, (2000, 2))
        y = {"yield": 70 - (x[:, 0] - 6) ** 2 - (x[:, 1] - 3) ** 2 / 2 + 2 * rng.normal(size=30), "cost": x[:, 0]}
        picks = jlr.suggest(x, y, pool, 8, aim={"yield": "maximize", "cost": "minimize"}).x[:, 0]
        largest_shares.append((np.abs(picks - picks[:, None]) < 0.75).sum(1).max())
    assert max(largest_shares) <= 4


def test_rows_that_are_sure_to_break_a_limit_come_last_in_a_batch_of_any_size(rng):
    pool = POOL[40:100]
    keeping = np.flatnonzero(pool[:, 0] < 0.5)
    assert set(limited(rng, (None, 0.5), 8).indices) == set(keeping[np.argsort(-pool[keeping].sum(1))[:8]])
    assert set(limited(rng, (None, 0.5), 60).indices[: len(keeping)]) == set(keeping)


def test_a_limit_with_two_sides_is_one_interval(rng):
    y = {"f": bowl(POOL[:40]), "g": POOL[:40, 0] + 0.1 * rng.normal(size=40)}
    new = jlr.suggest(POOL[:40], y, POOL, 5, aim={"f": "maximize"}, require={"g": (0.5, 0.52)}, sharpen=False)
    label = stats.norm(new.prediction[:, 1], (new.high - new.low)[:, 1] / 3.92)
    np.testing.assert_allclose(new.chance, label.cdf(0.52) - label.cdf(0.5), rtol=0.01)
    np.testing.assert_allclose(np.exp(new.criterion.requiring[0].log_chance(new.x)), new.chance, rtol=0.05)


@pytest.mark.long
def test_it_keeps_away_from_failures_while_no_run_keeps_the_limits(rng):
    x = rng.random((12, 2)) * [0.7, 1]
    for _ in range(3):
        y = {"f": np.where(x[:, 0] > 0.8, np.nan, x[:, 1]), "g": np.where(x[:, 0] > 0.8, np.nan, x[:, 0])}
        new = jlr.suggest(x, y, SQUARE, 8, aim={"f": "minimize"}, require={"g": (0.9, None)})
        x = np.vstack([x, points(new.x)])
    assert (
        np.mean(x[12:20, 0] > 0.8) == 1
        and np.mean(x[20:, 0] > 0.8) <= 0.5
        and x[20:, 0].max() < 0.9
        and new.chance.max() < 0.5
    )


@pytest.mark.long
def test_picks_add_more_hypervolume_than_an_even_spread_along_the_predicted_front():
    def worth(x):
        return np.column_stack([70 - (x[:, 0] - 6) ** 2 - (x[:, 1] - 3) ** 2 / 2, -x[:, 0]])

    def volume(x):
        points = (worth(x) - [30, -6.6]).clip(0)
        first, second = points[np.argsort(-points[:, 0])].T
        return first @ np.diff(np.maximum.accumulate(second), prepend=0)

    grid = np.stack(np.meshgrid(*[np.linspace(0, 10, 11)] * 2), -1).reshape(-1, 2)
    leads, crowds = [], []
    for rng in map(np.random.default_rng, range(20)):
        x = rng.uniform(0, 10, (30, 2))
        y = {"yield": worth(x)[:, 0] + 2 * rng.normal(size=30), "u": x[:, 0]}
        new = jlr.suggest(x, y, grid, 8, aim={"yield": "maximize", "u": "minimize"})
        means = np.asarray(jlr.predict_mean(new.belief, grid)) * [1, -1]
        front = grid[~((means[:, None] > means).all(2)).any(0)]
        even = front[np.argsort(front[:, 0])][np.linspace(0, len(front) - 1, 8).round().astype(int)]
        leads.append(volume(np.vstack([x, new.x])) - volume(np.vstack([x, even])))
        crowds.append(np.unique(new.x[:, 0], return_counts=True)[1].max())
    assert np.mean(leads) > 0 and max(crowds) <= 4


def test_a_limit_is_judged_within_the_labels_that_are_possible(rng):
    y = {"f": bowl(POOL[:40]), "waste": (0.02 * rng.normal(size=40)).clip(0.001)}
    job = {"aim": {"f": "maximize"}, "label_range": {"waste": (0, None)}}
    assert jlr.suggest(POOL[:40], y, POOL, 3, require={"waste": (0, 0.5)}, **job).chance.min() > 0.99
    assert (jlr.suggest(POOL[:40], y, POOL, 3, require={"waste": (0, None)}, **job).chance == 1).all()
    with pytest.raises(ValueError, match="'waste', and label_range allows only 0 to inf"):
        jlr.suggest(POOL[:40], y, POOL, 3, require={"waste": (None, -0.001)}, **job)
