"""Codes and slips do no harm, and true data is never thrown away."""

import numpy as np
import pandas as pd
import pytest

import jaxlinreg as jlr
from jaxlinreg._fit import fitted_output
from jaxlinreg._fit.doubtful import mark_slips, upper_cap
from jaxlinreg._preprocessing.missing_codes import is_missing_code
from jaxlinreg.diagnostics import LabelWarning, OutlierWarning, collecting

from .. import reference
from ..problems import problem, truth

pytestmark = pytest.mark.filterwarnings("error::jaxlinreg.diagnostics.LabelWarning")


def error(belief, asked):
    return np.sqrt(np.mean(np.square(np.asarray(jlr.predict_mean(belief, asked)) - truth(asked))))


def slips_in(x, y, categories=()):
    return np.flatnonzero(mark_slips(x.reshape(len(y), -1), y, np.zeros(len(y), bool), categories)).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("code", [999, -999, 9999, -999.9, 999.99, -999999, 2**31 - 1, 1e12, -1e27, 3.4e38])
def test_a_code_is_known_by_its_value_at_any_share(code, dtype, rng):
    for share in (0.02, 0.3, 0.9):
        is_missing = np.arange(200) < 200 * share
        values = np.where(is_missing, code, rng.uniform(0, 300, 200)).astype(dtype)
        np.testing.assert_array_equal(is_missing_code(values), is_missing)


def test_true_values_are_no_codes(rng):
    for values in (
        [199, 299, 499, 999],
        [997.8, 998.1, 998.2, 999],
        [0, 1, 2, 5, 100, 1000, 5000],
        [0, 1, 1000],
        [0, 2.4e9, 5e9],
        [999, 999],
        10.0 ** np.arange(-20, 20),
        np.append(-1, 1.7e12 + rng.uniform(0, 1e9, 20)),
        6e23 * np.exp(-np.square(np.linspace(-25, 25, 60))),
    ):
        assert not is_missing_code(np.array(values)).any(), values
    assert is_missing_code(np.append(-999, 1.7e12 + rng.uniform(0, 1e9, 20))).tolist() == [True] + [False] * 20


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("false", [[-999], [-999] * 12, [1e27], [3e12, 7e19, 1e30], [8], [1e6, -20]], ids=str)
def test_codes_and_slips_are_named_and_do_little_harm(false, seed):
    x, y, asked = problem(seed)
    rows = 3 * np.arange(len(false)) + 2
    clean = error(jlr.fit(np.delete(x, rows, 0), np.delete(y, rows)), asked)
    y[rows] = false
    with pytest.warns(LabelWarning, match="cannot explain") as caught:
        belief = jlr.fit(x, y)
    assert caught[0].message.rows == rows.tolist() and error(belief, asked) < 1.2 * clean


@pytest.mark.parametrize("n", [15, 40, 200, 2000])
def test_slipped_decimal_points_are_found_and_nothing_else_is(n):
    is_found = []
    for seed in range(40):
        x, y, _ = problem(seed, n)
        assert slips_in(x, y) == slips_in(x, np.exp(4 * x.sum(1))) == []
        rows = list(range(max(n // 100, 1)))
        y += 5
        y[rows] *= 10
        is_found.append(slips_in(x, y) == rows)
    assert np.mean(is_found) > 0.8


@pytest.mark.parametrize("n", [30, 60, 200, 1000])
def test_peaks_and_narrow_regimes_are_no_slips(n, rng):
    line = np.linspace(0, 1, n)
    for width in np.geomspace(1.2 / n, 0.1, 12):
        for noise in (0, 0.01):
            peak = np.exp(-np.square((line - rng.uniform(0.3, 0.7)) / width))
            assert slips_in(line, peak + noise * rng.normal(size=n)) == []
    x = rng.random((n + 70, 10))
    assert slips_in(x, x[:, 0] + 50 * (x[:, 1] > np.quantile(x[:, 1], 0.96))) == []


def test_a_label_whose_noise_is_given_is_kept():
    x, y, _ = problem()
    y[[3, 9]] = 100, -999
    np.testing.assert_allclose(jlr.predict_mean(jlr.fit(x, y, noise=0), x[[3, 9]]), [100, -999], rtol=0.01)


@pytest.mark.parametrize("name", ["airfoil", "concrete", "energy", "kin8nm", "naval", "power_plant", "yacht"])
def test_real_tables_lose_no_label(name, rng):
    x, y = reference.table(name)
    for rows in (rng.permutation(len(y))[:n] for n in (100, 300, len(y))):
        assert slips_in(x[rows], y[rows]) == [] and not is_missing_code(y[rows]).any()


def test_one_is_found_among_more_labels_than_are_factored_and_by_a_polynomial():
    x, y, asked = problem(n=250)
    y[[7, 200]] = -999
    for options in ({"n_centers": 100}, {"model": "quadratic"}):
        with pytest.warns(LabelWarning, match=r"Rows \[7, 200\]"):
            assert error(jlr.fit(x, y, **options), asked) < 0.2


@pytest.mark.parametrize("seed", range(4))
def test_jumps_and_true_extremes_are_kept(seed):
    x, _, _ = problem(seed)
    for y in (30 + 60 * (x[:, 0] > 0.7) + 5 * x[:, 1], 1 + 99 * (x[:, 0] > 0.85), np.exp(4 * x.sum(1))):
        assert np.abs(jlr.predict_mean(jlr.fit(x, y), x) - y)[y.argmax()] < 0.5 * y.max()


def test_both_sides_of_a_jump_get_picks():
    x, _, pool = problem()
    is_high = x[:, 0] > 0.7
    y = {"gain": 30 + 60 * is_high + 5 * x[:, 1], "loss": 1 + 99 * is_high + x[:, 1]}
    new = jlr.suggest(x, y, pool, 8, aim={"gain": "maximize", "loss": "minimize"})
    assert 0 < (new.x[:, 0] > 0.7).sum() < 8 and "failed" not in str(new.strategy)


@pytest.mark.parametrize("width", [0.02, 0.03, 0.04, 0.1])
@pytest.mark.slow
def test_a_smooth_peak_is_fitted_and_found(width):
    x = np.linspace(0, 1, 60)
    y = np.exp(-np.square((x - 0.5) / width))
    assert abs(jlr.predict_mean(jlr.fit(x, y), [0.5])[0] - 1) < 0.1
    new = jlr.suggest(x, y, np.linspace(0, 1, 500), 2, aim="maximize")
    assert np.abs(new.x - 0.5).max() < 0.01 and "failed" not in str(new.strategy)


@pytest.mark.parametrize("n", [10, 40, 120])
@pytest.mark.slow
def test_a_search_believes_good_news(n):
    for seed in range(4):
        x, y, pool = problem(seed, n)
        for sign, height in ((1, 8), (-1, 20), (1, 85), (-1, 1e4)):
            y[3] = height
            best = jlr.suggest(x, sign * y, pool, 4, aim="maximize" if sign > 0 else "minimize").best
            np.testing.assert_array_equal(best.x, x[3])
            assert sign * best.prediction > np.delete(y, 3).max()


def test_repeats_can_refute_good_news_and_a_criterion_gets_to_see_it():
    x, y, pool = problem()
    y[3] = 8
    with collecting(LabelWarning) as left_out:
        jlr.suggest(x, y, pool, 2, aim=jlr.criteria.UpperBound())
    assert left_out == []
    x[3:20] = x[y.argmin()]
    y[4:20] = y.min() + 0.05 * np.random.default_rng(0).normal(size=16)
    assert truth(jlr.suggest(x, y, pool, 2, aim="maximize").best.x[None]) > 1


@pytest.mark.parametrize("seed, n", [(0, 16), (1, 40), (2, 120)])
@pytest.mark.parametrize("levels", [list("abcz"), [1.0, 2.0, 4.0, 3.0]], ids=["text", "numbers"])
@pytest.mark.slow
def test_the_only_run_of_a_level_is_believed(seed, n, levels):
    rng = np.random.default_rng(seed)
    runs = pd.DataFrame({"heat": rng.uniform(20, 80, n), "solvent": rng.choice(levels[:3], n)})
    y = 10 + rng.normal(size=n)
    runs.loc[5, "solvent"], y[5] = levels[3], 72
    pool = pd.DataFrame({"heat": rng.uniform(20, 80, 200), "solvent": rng.choice(levels, 200)})
    assert jlr.suggest(runs, y, pool, 4, aim="maximize").best.x.name == 5
    assert abs(jlr.predict_mean(jlr.fit(runs, y), runs[5:6])[0] - 72) < 7


def test_events_that_the_inputs_cannot_explain_are_noise():
    coverages, means, deviations = [], [], []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x, y, asked = problem(seed)
        is_event = rng.permutation(40) < 10
        shifted = jlr.predict(jlr.fit(x, y + 5 * is_event), asked)
        errors = truth(asked) + 5 * (rng.random(500) < 0.25) - shifted.mean
        coverages.append(np.mean(np.abs(errors) < 1.96 * np.sqrt(shifted.variance)))
        rare = jlr.predict(jlr.fit(x, is_event + 0.01 * rng.normal(size=40)), asked)
        means.append(np.mean(rare.mean))
        deviations.append(np.mean(np.sqrt(rare.variance)))
    assert np.mean(coverages) > 0.9 and abs(np.mean(means) - 0.25) < 0.05 and 0.4 < np.mean(deviations) < 0.6


@pytest.mark.parametrize("n_settings", [24, 40, 100])
@pytest.mark.slow
def test_replicates_that_differ_are_noise(n_settings):
    x = np.repeat(problem(n=n_settings)[0], 5, axis=0)
    y = truth(x)
    y[::40] += 0.7
    with pytest.warns(jlr.AssumptionWarning, match="exact copies"):
        deviation = float(jlr.fit(x, y).model.beta) ** -0.5
    assert 0.7 < deviation / y.reshape(-1, 5).var(1, ddof=1).mean() ** 0.5 < 2


@pytest.mark.slow
def test_replicates_raise_the_noise_alone(monkeypatch):
    x, _, unseen = problem()
    x = np.repeat(x, 5, axis=0)
    y = truth(x)
    y[::40] += 0.7
    beliefs = []
    for least_factor in (0.0, 50.0):
        monkeypatch.setattr(fitted_output, "least_noise_factor", lambda tuned, factor=least_factor: factor)
        with pytest.warns(jlr.AssumptionWarning, match="exact copies"):
            beliefs.append(jlr.fit(x, y))
    plain, raised = (jlr.predict(belief, unseen) for belief in beliefs)
    np.testing.assert_allclose(raised.mean, plain.mean, rtol=1e-5)
    np.testing.assert_allclose(raised.latent_variance, plain.latent_variance, rtol=1e-4)
    assert beliefs[1].model.beta < beliefs[0].model.beta / 10


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*exact copies")
def test_a_few_replicates_do_not_widen_every_interval():
    # The noise is a small part of this table's intervals, and under 1% of these rows are replicates.
    table = np.random.default_rng(61).permutation(pd.read_csv(reference.shared("data/large/casp.csv.gz")).to_numpy())
    labelled, unseen = table[:6000], table[-2000:]
    prediction = jlr.predict(jlr.fit(labelled[:, :-1], labelled[:, -1]), unseen[:, :-1])
    assert 0.92 < np.mean(np.abs(prediction.mean - unseen[:, -1]) < 1.96 * prediction.std) < 0.975


@pytest.mark.parametrize("bad", [[20], [1e3, 4e4], [1e4, 3e5, 1e6, 7e7]], ids=str)
def test_diverged_trials_are_capped_and_do_no_harm(bad):
    regrets = []
    for seed in range(4):
        x, y, pool = problem(seed)
        y[: len(bad)] = -np.array(bad)
        new = jlr.suggest(x, -y, pool, 4, aim="minimize")
        regrets.append(truth(pool).max() - truth(new.x).max())
        assert f"{len(bad)} in all, are so much worse" in str(new.strategy) and (new.high - new.low).max() < 5
    assert np.mean(regrets) < 0.1


def test_a_cap_stays_bad_and_never_hides_a_limit_or_a_trade_off(rng):
    labels = np.append(rng.random(30), [1e4, 1e7])
    assert labels[:30].max() < upper_cap(labels) < 2 and 50 < upper_cap(labels, at_least=50) < 100
    assert upper_cap(labels[:30]) == upper_cap(10.0 ** (-9 * np.arange(30))) == np.inf
    x, _, pool = problem()
    is_dear = x[:, 0] > 0.75
    y = {"cost": 1 + x[:, 1] + 1e3 * is_dear, "purity": x[:, 0] + 0.01 * rng.normal(size=40)}
    new = jlr.suggest(x, y, pool, 2, aim={"cost": "minimize"}, require={"purity": (0.85, None)})
    assert (new.prediction[:, 0] > 300).all() and new.best.prediction > 300


@pytest.mark.filterwarnings("ignore::jaxlinreg.diagnostics.OutlierWarning")
@pytest.mark.slow
def test_a_rare_high_dose_is_a_level_like_the_others(rng):
    pool = np.column_stack([rng.random(2000), rng.choice([0, 1, 2, 5, 100], 2000, p=[0.2375] * 4 + [0.05])])
    x = pool[pool[:, 1] < 100][:40]
    y = np.sin(4 * x[:, 0]) + np.log1p(x[:, 1]) + 0.05 * rng.normal(size=40)
    assert 5 <= (jlr.suggest(x, y, pool, 100).x[:, 1] == 100).sum() <= 40


@pytest.mark.parametrize("aim", ["learn", "maximize"])
@pytest.mark.parametrize("code, unit", [(-999, 1), (9999, 300), (-999, 300), (999, 300)])
@pytest.mark.parametrize("is_labelled_too", [False, True])
@pytest.mark.slow
def test_codes_in_a_third_of_a_pool_leave_the_picks_of_the_clean_one(aim, code, unit, is_labelled_too, rng):
    x, y, pool = problem()
    x, pool = x * [unit, 1], pool * [unit, 1]
    is_clean = rng.random(500) > 0.3
    clean = jlr.suggest(x[is_labelled_too:], y[is_labelled_too:], pool, 6, aim=aim, mask=is_clean)
    pool[~is_clean, 0] = code
    x[:is_labelled_too, 0] = code
    with pytest.warns(OutlierWarning, match="codes") as caught, collecting(LabelWarning) as left_out:
        new = jlr.suggest(x, y, pool, 6, aim=aim)
    assert caught[0].message.rows == np.flatnonzero(~is_clean).tolist()
    assert [warning.rows for warning in left_out] == [[0]] * is_labelled_too
    np.testing.assert_array_equal(new.indices, clean.indices)
    assert aim == "learn" or new.gain == pytest.approx(clean.gain, rel=0.1)


@pytest.mark.slow
def test_a_code_among_the_inputs_of_fit_is_missing():
    x, y, asked = problem()
    x[[4, 7], 1] = -999
    with pytest.warns(LabelWarning, match=r"Rows \[4, 7\] of x"):
        assert error(jlr.fit(x, y), asked) < 0.06
    with pytest.warns(jlr.AssumptionWarning, match="count as gaps"):
        filled = jlr.fit(x, y, missing="fill")
    with_gaps = jlr.fit(np.where(x == -999, np.nan, x), y, missing="fill")
    np.testing.assert_array_equal(jlr.predict_mean(filled, asked), jlr.predict_mean(with_gaps, asked))
