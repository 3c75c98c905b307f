"""What a Suggestion says: best, gain, chance and strategy."""

import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxlinreg as jlr

from ..problems import POOL, Y, bowl, limited, problem, suggested
from ..reference import shared

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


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


@pytest.mark.slow
def test_a_pickled_criterion_keeps_the_float64_of_the_beliefs_that_it_consults():
    x, y, pool = problem()
    y = {"f": y, "g": 1e9 + x[:, 0] + 0.1 * np.sin(np.arange(len(x)) ** 2)}
    new = jlr.suggest(x, y, pool, 2, aim="maximize", require={"g": (None, 1e9 + 0.5)})
    copy = pickle.loads(pickle.dumps(new))
    scores = [jlr.score(suggestion.belief, pool, criterion=suggestion.criterion) for suggestion in (new, copy)]
    assert scores[0].dtype == np.float64
    np.testing.assert_array_equal(*scores)


@pytest.mark.slow
def test_runs_of_an_old_substrate_set_nothing_to_beat(rng):
    past = pd.DataFrame({"substrate": ["old"] * 20 + ["new"] * 5, "heat": rng.random(25)})
    y = np.where(past.substrate == "old", 90, 50) * (1 - (past.heat - 0.6) ** 2) + rng.normal(size=25)
    pool = pd.DataFrame({"substrate": "new", "heat": np.linspace(0, 1, 50)})
    new = jlr.suggest(past, y, pool, 3, aim="maximize")
    assert new.best.x.substrate == "new" and new.gain > 0
    assert jlr.suggest(past[:20], y[:20], pool, 3, aim="maximize").best is None


def test_a_setting_that_mostly_crashes_is_not_adopted_and_nothing_but_crashes_gives_a_low_chance():
    x, y, pool = problem()
    crashing = np.vstack([x, np.tile([0.4, 1.0], (6, 1))])
    best = jlr.suggest(crashing, np.append(y, [2.1] + [np.nan] * 5), pool, 2, aim="maximize").best
    assert (best.x == x).all(1).any()
    assert (jlr.suggest(x, y * np.nan, pool, 2, aim="maximize").chance < 0.1).all()


def test_a_range_bounds_predictions_and_the_gain_and_refuses_labels_outside_it():
    x, y, pool = problem()
    y = (60 * y + 10).clip(0, 100)
    free, bounded = (jlr.suggest(x, y, pool, 12, aim="maximize", label_range=own) for own in (None, (0, 100)))
    assert free.high.max() > 100 >= max(bounded.high.max(), bounded.best.high, bounded.best.prediction + bounded.gain)
    y[[4, 6]] = 101, -1
    with pytest.raises(jlr.diagnostics.RowError, match="outside 0 to 100") as caught:
        jlr.suggest(x, {"yield": y}, pool, 1, label_range={"yield": (0, 100)})
    assert caught.value.rows == [4, 6]


@pytest.mark.parametrize("sharpen", [False, True])
@pytest.mark.slow
def test_the_belief_keeps_the_range_on_its_own_scale_and_picks_as_it_would_without(sharpen):
    x, y, pool = problem()
    y = {"f": (60 * y + 10).clip(0, 100), "g": (x[:, 0] - 0.1).clip(1e-3)}
    job = {"aim": "maximize", "require": {"g": (None, 0.02)}, "sharpen": sharpen}
    ranges = {"f": (0, 100), "g": (0, None)}
    free, bounded = (jlr.suggest(x, y, pool, 4, **job, label_range=ends) for ends in (None, ranges))
    unclipped, clipped = (np.asarray(jlr.predict_mean(new.belief, pool)) for new in (free, bounded))
    # The labels of f reach both ends of its range, which the warp therefore leaves where they are.
    assert unclipped[:, 0].max() > 100
    np.testing.assert_allclose(clipped[:, 0], unclipped[:, 0].clip(0, 100), 1e-5, 1e-5)
    for field in ("indices", "scores", "chance"):
        np.testing.assert_array_equal(getattr(bounded, field), getattr(free, field))
    again = [jlr.score(new.belief, pool, criterion=new.criterion) for new in (free, bounded)]
    np.testing.assert_array_equal(*again)


@pytest.mark.slow
def test_a_range_is_warped_as_the_labels_are():
    x = np.linspace(0, 1, 20)
    new = jlr.suggest(
        x, 10 * x + 0.05 * np.sin(np.arange(20) ** 2), [2.0], 1, aim="maximize", sharpen=True, label_range=(None, 10.5)
    )
    # Sharpening stretches the labels near the best, so the end of the range lies further out on the belief's scale.
    assert 10.6 < jlr.predict_mean(new.belief, [50.0])[0] < jlr.predict_joint(new.belief, [50.0]).mean[0]


def test_the_run_to_adopt_is_truly_better_than_the_one_with_the_best_label():
    by_model, by_label, covered, promised, delivered = [], [], [], [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.random((60, 2), np.float32)
        y = bowl(x) + 0.4 * rng.normal(size=60)
        new = jlr.suggest(x, y, POOL, 4, aim="maximize")
        by_model.append(bowl(new.best.x[None])[0])
        by_label.append(bowl(x)[y.argmax()])
        covered.append(new.best.low < by_model[-1] + 0.4 * rng.normal() < new.best.high)
        promised.append(new.gain)
        delivered.append(max(bowl(new.x).max() - by_model[-1], 0))
    assert 3 - np.mean(by_model) < 0.8 * (3 - np.mean(by_label)) and np.mean(covered) >= 0.85
    assert 1 / 4 < np.mean(promised) / np.mean(delivered) < 4


def test_the_run_to_adopt_keeps_the_limits_and_needs_one_aim(rng):
    keeping = POOL[:40][POOL[:40, 0] < 0.5]
    np.testing.assert_array_equal(limited(rng, (None, 0.5), 1).best.x, keeping[keeping.sum(1).argmax()])
    assert limited(rng, (2, None), 1).best is None
    assert jlr.suggest(POOL[:40], bowl(POOL[:40]), POOL, 1).gain is None


@pytest.mark.long
def test_the_gain_on_a_reaction_screen_is_about_what_comes():
    table = pd.read_csv(shared("data/direct_arylation.csv"))
    x, y, said, came = table.iloc[:, :-1], table.iloc[:, -1].to_numpy(), [], []
    for seed in range(16):
        rows = np.random.default_rng(seed).permutation(len(y))[:20]
        new = jlr.suggest(x.iloc[rows], y[rows], x, 12, aim="maximize")
        said.append(new.gain)
        came.append(max(y[new.indices].max() - y[new.best.x.name], 0))
    assert 1 / 1.5 < np.mean(said) / np.mean(came) < 1.5


@pytest.mark.parametrize("form", [np.array, pd.DataFrame, np.ndarray.tolist], ids=["array", "frame", "lists"])
def test_nothing_that_is_read_later_depends_on_the_callers_arrays(form):
    def read(new):
        return [np.array(new.best.x), new.best[1:], new.gain, new.prediction, jlr.predict_mean(new.belief, asked)]

    x, y, asked = problem()
    expected = read(jlr.suggest(form(x), y.copy(), form(asked), 4, aim="maximize"))
    runs, pool = form(x.copy()), form(asked.copy())
    new = jlr.suggest(runs, y, pool, 4, aim="maximize")
    y.sort()
    for table in (runs, pool):
        for row in table if isinstance(table, list) else [getattr(table, "iloc", table)]:
            row[:] = [0.0, 0.0]
    for actual, wanted in zip(read(new), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("offset", [273.15, 1.7e9])
@pytest.mark.long
def test_every_small_count_of_rows_gives_a_result(offset):
    rng = np.random.default_rng(0)
    pool = offset + np.arange(0.5, 60)
    for n in range(1, 41):
        x, y = offset + np.arange(float(n)), np.arange(n) + 0.01 * rng.normal(size=n)
        assert np.abs(jlr.predict_mean(jlr.fit(x, y), x) - y).max() < 0.5
        new = jlr.suggest(x, y, pool, n, aim="maximize")
        assert len(new.x) == n and np.isfinite([new.gain, new.best.prediction, *new.high]).all()
