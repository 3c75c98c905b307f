"""The default model: seasons, lines, gaps and known noise."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import BayesianRidge

import jaxlinreg as jlr
from benchmarks import sweeps
from jaxlinreg._fit.default_kernel import COORDINATES
from jaxlinreg._fit.map_estimate import _NegativeLogPosterior

from .. import reference
from ..problems import POOL, Y, bowl, problem, truth

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.numerical
@pytest.mark.long
def test_fit_is_as_good_as_an_exact_process_near_a_thousand_labels():
    (row,) = sweeps.accuracy(0, [reference.shared("data/large/kin40k.csv.gz")], [(900, 1024)])
    assert row["error"] < 1.05 and 0.9 < row["coverage"] < 0.99


@pytest.mark.long
def test_the_long_tail_of_a_skewed_input_does_not_send_the_line_far_off():
    (row,) = sweeps.accuracy(9, [reference.shared("data/large/casp.csv.gz")], [(184, 185)])
    assert row["error"] < 1.05


@pytest.mark.slow
def test_an_additive_column_only_shifts(rng):
    pool = pd.DataFrame({"u": POOL[:, 0], "v": POOL[:, 1], "day": rng.choice(["mon", "tue"], 1000)})
    new = jlr.suggest(pool[:40], Y[:40] + 5 * (pool.day[:40] == "tue"), pool, 5, additive=["day"])
    monday, tuesday = (jlr.predict(new.belief, pool.assign(day=day)).mean for day in ("mon", "tue"))
    np.testing.assert_allclose(tuesday - monday, 5, atol=0.05)


def rms(errors):
    return np.sqrt(np.mean(np.square(np.asarray(errors))))


@pytest.mark.parametrize(("n_others", "size"), [(0, 3), (0, 1), (2, 3)])
@pytest.mark.slow
def test_a_season_is_not_taken_for_noise(n_others, size, rng):
    def rising(x):
        return 350 + 1.8 * (x[:, 0] - 1990) + size * np.sin(2 * np.pi * x[:, 0])

    x = np.column_stack([1990 + np.arange(120) / 12, rng.random((120, n_others))])
    between = x[:-1] + 1 / 24
    belief = jlr.fit(x, rising(x) + 0.2 * rng.normal(size=120))
    assert rms(jlr.predict_mean(belief, between) - rising(between)) < 0.25


@pytest.mark.slow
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


@pytest.mark.slow
def test_gaps_are_filled_on_request_and_their_absence_is_learnt_from(rng, tmp_path):
    table = pd.DataFrame({"u": POOL[:, 0], "v": POOL[:, 1], "kind": rng.choice(["a", "b", None], 1000)})
    table.loc[::4, "v"] = np.nan
    y = np.sin(3 * table.u) + 2 * table.v.isna() - 3 * table.kind.isna() + 0.05 * rng.normal(size=1000)
    with pytest.raises(ValueError, match='Row 0 of x has a missing value.*missing="fill"'):
        jlr.fit(table[:60], y[:60])
    jlr.save(tmp_path / "gaps", jlr.fit(table[:60], y[:60], missing="fill"))
    assert np.std(jlr.predict(jlr.load(tmp_path / "gaps"), table).mean - y) < 0.1
    new = jlr.suggest(table[:60], y[:60], table[60:], 5, aim="maximize", missing="fill")
    assert new.x.v.isna().all() and new.x.kind.notna().all()
    with pytest.raises(ValueError, match="Row 0 of x"):
        jlr.predict(new.belief, [[np.inf, 0, 0]])


@pytest.mark.parametrize("model", ["smooth", "quadratic"])
@pytest.mark.long
def test_known_noise_keeps_rough_labels_from_spoiling_good_ones(rng, model):
    noise = np.where(np.arange(60) % 2, 1.0, 0.02)
    y = bowl(POOL[:60]) + noise * rng.normal(size=60)
    told, untold = (jlr.fit(POOL[:60], y, model=model, noise=own) for own in (noise, None))
    assert np.std(jlr.predict(told, POOL).mean - bowl(POOL)) < 0.4 * np.std(jlr.predict(untold, POOL).mean - bowl(POOL))
    assert np.median(bowl(jlr.suggest(POOL[:60], y, POOL, 3, aim="maximize", noise=noise, model=model).x)) > 2.95


@pytest.mark.parametrize("column", ["u", "base"])
@pytest.mark.long
def test_a_row_with_a_gap_is_as_uncertain_as_that_input_matters(dtype, column):
    table = pd.DataFrame({"u": POOL[:, 0], "v": POOL[:, 1], "base": ["NaH", "KOH"] * 500})
    y = (10 * table.u + table.v + 5 * (table.base == "KOH") + 0.05 * np.sin(1e4 * table.u)).to_numpy()
    has_gap = np.arange(1000) % 7 == 0
    table.loc[has_gap, column] = None
    found = jlr.predict(jlr.fit(table[:100], y[:100], pool=table, missing="fill"), table)
    misses, deviations = np.abs(found.mean - y), np.sqrt(found.variance)
    for rows, most in ((has_gap, 4.5), (~has_gap, 0.15)):
        assert np.mean(misses[rows] < 1.96 * deviations[rows]) > 0.88 and np.median(deviations[rows]) < most
    new = jlr.suggest(table[:100], y[:100], table, 30, aim="maximize", mask=has_gap, missing="fill")
    assert np.mean((new.low < y[new.indices]) & (y[new.indices] < new.high)) > 0.8


@pytest.mark.long
def test_the_few_columns_that_matter_are_found_among_hundreds(rng):
    x = rng.random((900, 200))
    y = np.sin(5 * x[:, :4]).sum(1) + 0.1 * rng.normal(size=900)
    ours = rms(jlr.predict_mean(jlr.fit(x[:500], y[:500]), x[500:]) - y[500:])
    assert ours < 0.5 * rms(BayesianRidge().fit(x[:500], y[:500]).predict(x[500:]) - y[500:])


@pytest.mark.slow
def test_the_gradient_is_right_where_skewed_inputs_are_bent_least(x64, rng, monkeypatch):
    posteriors = []
    monkeypatch.setattr(_NegativeLogPosterior, "descend", lambda self, start: posteriors.append(self) or start)
    x = rng.lognormal(size=(60, 2))
    jlr.fit(x, np.sin(x).sum(1))
    posterior, position = posteriors[0], COORDINATES.index("input_warp")
    direction = np.eye(len(posterior.bounds))[position]
    least = posterior.bounds[position, 0]
    at_bound, inside = (posterior.evaluate(bend * direction)[0] for bend in (least, least + 1e-5))
    assert at_bound.gradient[position] == pytest.approx((inside.value - at_bound.value) / 1e-5, rel=0.01)
