"""What `fit` and `suggest` say must be so: of seasons, exact labels, limits, failures and the gain."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import BayesianRidge

import jaxlinreg as jlr
from benchmarks import workloads

from .test_wild import problem, truth

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


def rms(errors):
    return np.sqrt(np.mean(np.square(np.asarray(errors))))


@pytest.mark.parametrize(("n_others", "size"), [(0, 3), (0, 1), (2, 3)])
def test_a_season_is_not_taken_for_noise(n_others, size, rng):
    def rising(x):
        return 350 + 1.8 * (x[:, 0] - 1990) + size * np.sin(2 * np.pi * x[:, 0])

    x = np.column_stack([1990 + np.arange(120) / 12, rng.random((120, n_others))])
    between = x[:-1] + 1 / 24
    belief = jlr.fit(x, rising(x) + 0.2 * rng.normal(size=120))
    assert rms(jlr.predict_mean(belief, between) - rising(between)) < 0.25


def test_a_line_in_the_largest_of_many_inputs_is_fitted_as_well_as_by_ridge():
    ratios = []
    for rng in map(np.random.default_rng, range(3)):
        x = rng.normal(size=(600, 400)) * 0.93 ** np.arange(400)
        y = x[:, :8] @ rng.normal(size=8) + 0.3 * rng.normal(size=600)
        ours = rms(jlr.predict_mean(jlr.fit(x[:90], y[:90]), x[90:]) - y[90:])
        ratios.append(ours / rms(BayesianRidge().fit(x[:90], y[:90]).predict(x[90:]) - y[90:]))
    assert max(ratios) < 1.05


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [5, 8, 9])
def test_a_few_labels_with_a_known_noise_are_fitted_and_exact_ones_interpolated(n):
    x = np.linspace(0, 1, n)
    y = np.sin(5 * x) + 0.3 * (-1) ** np.arange(n)
    assert np.abs(jlr.predict_mean(jlr.fit(x, y, noise=0.01), x) - y).max() < 0.05
    assert np.abs(jlr.predict_mean(jlr.fit(1.7e9 + 8 * x, y, noise=0), 1.7e9 + 8 * x) - y).max() < 1e-3


def test_intervals_allow_for_a_column_that_was_never_missing_before():
    x, y, asked = problem()
    for column in range(2):
        found = jlr.predict(jlr.fit(x, y, missing="fill"), np.where(np.arange(2) == column, np.nan, asked))
        assert np.mean(np.abs(found.mean - truth(asked)) < 1.96 * np.sqrt(found.variance)) >= 0.9


@pytest.mark.parametrize("n_classes", [30, 120])
def test_probabilities_are_near_the_accuracy_with_one_label_for_each_class(n_classes, rng):
    centres = rng.normal(size=(n_classes, 32))
    x, asked = centres + 0.2 * rng.normal(size=(2, n_classes, 32))
    found = jlr.classify(jlr.fit(x, np.arange(n_classes), classes=True), asked)
    assert (found.label == np.arange(n_classes)).all() and found.probabilities.max(1).mean() > 0.8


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


def test_labels_that_lie_on_a_limit_keep_it():
    x = np.arange(20.0)
    y = {"speed": x, "defects": 1.0 * (x > 12)}
    new = jlr.suggest(x, y, x + 0.5, 2, aim={"speed": "maximize"}, require={"defects": (None, 0)})
    assert new.best.x == 12


def test_picks_spread_along_a_front():
    largest_shares = []
    for rng in map(np.random.default_rng, range(4)):
        x, pool = rng.uniform(0, 10, (30, 2)), rng.uniform(0, 10, (2000, 2))
        y = {"yield": 70 - (x[:, 0] - 6) ** 2 - (x[:, 1] - 3) ** 2 / 2 + 2 * rng.normal(size=30), "cost": x[:, 0]}
        picks = jlr.suggest(x, y, pool, 8, aim={"yield": "maximize", "cost": "minimize"}).x[:, 0]
        largest_shares.append((np.abs(picks - picks[:, None]) < 0.75).sum(1).max())
    assert max(largest_shares) <= 4


def test_a_classifiers_findings_are_a_report():
    x, y, _ = problem()
    sides = np.where(y > 1, "high", "low")
    found = jlr.diagnostics.findings(jlr.fit(x, sides), x, sides)
    assert float(found.summary["Accuracy"].split("%")[0]) > 80
    assert "Accuracy" in jlr.diagnostics.report([found]) and "Accuracy" in jlr.diagnostics.as_text(found)


def test_a_range_bounds_predictions_and_the_gain_and_refuses_labels_outside_it():
    x, y, pool = problem()
    y = (60 * y + 10).clip(0, 100)
    free, bounded = (jlr.suggest(x, y, pool, 12, aim="maximize", label_range=own) for own in (None, (0, 100)))
    assert free.high.max() > 100 >= max(bounded.high.max(), bounded.best.high, bounded.best.prediction + bounded.gain)
    y[[4, 6]] = 101, -1
    with pytest.raises(jlr.diagnostics.RowError, match="outside 0 to 100") as caught:
        jlr.suggest(x, {"yield": y}, pool, 1, label_range={"yield": (0, 100)})
    assert caught.value.rows == [4, 6]


@pytest.mark.numerical
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("n", "input_offset", "label_offset"), [(1200, 0, 0), (100, 1.7e9, 0), (100, 0, 1.7e9)])
def test_jaxs_defaults_give_float64s_answer(n, input_offset, label_offset):
    x, y = (own.astype(float) for own in workloads.make_inputs(n + 200))
    x, y = x + input_offset, y + label_offset
    with jax.enable_x64(True):
        precise = jax.tree.map(np.asarray, jlr.predict(jlr.fit(x[:n], y[:n]), x[n:]))
    found = jlr.predict(jlr.fit(x[:n], y[:n]), x[n:])
    assert (np.abs(np.asarray(found.mean) - precise.mean) < 0.1 * np.sqrt(precise.latent_variance)).all()
    np.testing.assert_allclose(found.variance, precise.variance, rtol=0.02)


def test_a_fit_learns_far_from_its_first_labels_and_says_when_tracing_needs_float64():
    x, far = np.linspace(0, 3, 40), np.linspace(5, 8, 60)
    belief = jlr.condition(jlr.fit(x, np.sin(2 * x)), far, np.sin(2 * far))
    assert np.abs(jlr.predict_mean(belief, far) - np.sin(2 * far)).max() < 0.01
    with pytest.raises(TypeError, match="needs float64.*jax_enable_x64"):
        jax.jit(lambda at: jlr.predict_mean(belief, at))(far)
